"""The formulas of `scipy.stats`, for a location of 0 and a scale of 1. They need to hold only within the support."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.scipy.special import ufuncs as sp

Formula: TypeAlias = Callable[..., Tracer]  # of the point, and then the shape parameters
_LOG_2, _LOG_PI, _LOG_ROOT_TAU, _ROOT_HALF = math.log(2), math.log(math.pi), 0.5 * math.log(math.tau), math.sqrt(0.5)


class Distribution(NamedTuple):
    """The formulas of one family. One that is None is made from the others, or else refused; see `stats.py`."""

    log_density: Formula
    cdf: Formula | None = None
    sf: Formula | None = None
    ppf: Formula | None = None
    isf: Formula | None = None
    logcdf: Formula | None = None
    logsf: Formula | None = None
    support: Callable[..., tuple[ArrayLike, ArrayLike]] = lambda *_: (-np.inf, np.inf)
    is_open: bool = False  # whether the density is 0 at the ends of the support, whatever its formula gives
    density: Formula | None = None  # where the exponential of `log_density` would lose digits or a slope
    is_valid: Formula | None = None  # of the shapes; by default each must be positive


def _positive(*_: Tracer) -> tuple[ArrayLike, ArrayLike]:
    return 0, np.inf


def _symmetric(
    log_density: Formula, cdf: Formula, ppf: Formula | None = None, logcdf: Formula | None = None
) -> Distribution:
    return Distribution(
        log_density,
        cdf,
        sf=lambda x, *shapes: cdf(-x, *shapes),
        ppf=ppf,
        isf=ppf and (lambda q, *shapes: -ppf(q, *shapes)),
        logcdf=logcdf,
        logsf=logcdf and (lambda x, *shapes: logcdf(-x, *shapes)),
    )


def _by_hazard(
    log_density: Formula, hazard: Formula, inverse: Formula, start: float = 0, is_open: bool = False
) -> Distribution:
    """A distribution from its cumulative hazard, which is `-logsf`, and the inverse of that."""
    return Distribution(
        log_density,
        cdf=lambda *args: -tnp.expm1(-hazard(*args)),
        sf=lambda *args: tnp.exp(-hazard(*args)),
        ppf=lambda q, *shapes: inverse(-tnp.log1p(-q), *shapes),
        isf=lambda q, *shapes: inverse(-tnp.log(q), *shapes),
        logsf=lambda *args: -hazard(*args),
        support=lambda *_: (start, np.inf),
        is_open=is_open,
    )


def _normal(x: Tracer) -> Tracer:
    return -0.5 * x * x - _LOG_ROOT_TAU


def _gamma(x: Tracer, a: Tracer) -> Tracer:
    return sp.xlogy(a - 1, x) - x - sp.gammaln(a)


def _student(x: Tracer, df: Tracer) -> Tracer:
    finite = tnp.where(tnp.isinf(df), 1, df)
    constant = tnp.log(sp.poch(0.5 * finite, 0.5)) - 0.5 * (tnp.log(finite) + _LOG_PI)
    return tnp.where(tnp.isinf(df), _normal(x), constant - 0.5 * (finite + 1) * tnp.log1p(x * x / finite))


def _log_normal_mass(low: Tracer, high: Tracer) -> Tracer:
    """The logarithm of the normal probability between two points, from the tail in which it does not cancel."""
    low, high = tnp.where(low > 0, -high, low), tnp.where(low > 0, -low, high)
    return sp.log_ndtr(high) + tnp.log(-tnp.expm1(sp.log_ndtr(low) - sp.log_ndtr(high)))


def _log_choose(n: Tracer, k: Tracer) -> Tracer:
    return sp.gammaln(n + 1) - (sp.gammaln(k + 1) + sp.gammaln(n - k + 1))


def _stirling_error(n: Tracer) -> Tracer:
    """`log(n!)` less Stirling's approximation of it."""
    r = 1 / (n * n)
    series = (1 / 12 - (1 / 360 - (1 / 1260 - r / 1680) * r) * r) / n
    return tnp.where(n > 25, series, sp.gammaln(n + 1) - (n + 0.5) * tnp.log(n) + n - _LOG_ROOT_TAU)


def _deviance(count: Tracer, mean: Tracer) -> Tracer:
    gap = count - mean
    return count * tnp.where(abs(gap) < 0.5 * mean, tnp.log1p(gap / mean), tnp.log(count / mean)) - gap


def _binomial(hits: Tracer, misses: Tracer, p: Tracer) -> Tracer:
    """The probability of so many `hits` and `misses` in any order, if a hit has the probability `p`.

    The logarithms of large factorials would cancel, so this is Loader's saddle-point form, whose terms are small.
    Where `p` is 0 or 1 it is a product of powers, since a logarithm has no slope there.
    """
    n = hits + misses
    errors = _stirling_error(n) - _stirling_error(hits) - _stirling_error(misses)
    log = errors - _deviance(hits, n * p) - _deviance(misses, n * (1 - p)) + 0.5 * tnp.log(n / hits / misses)
    log = tnp.where((hits == 0) | (misses == 0), sp.xlogy(hits, p) + sp.xlog1py(misses, -p), log - _LOG_ROOT_TAU)
    ways = tnp.exp(tnp.minimum(_log_choose(n, hits), 700))  # more would overflow, and is multiplied by 0
    return tnp.where((p == 0) | (p == 1), ways * p**hits * (1 - p) ** misses, tnp.exp(log))


def _poisson(k: Tracer, mu: Tracer) -> Tracer:
    return tnp.where(mu == 0, mu**k * tnp.exp(-mu - sp.gammaln(k + 1)), tnp.exp(_gamma(mu, k + 1)))


def _log_beta(x: Tracer, a: Tracer, b: Tracer) -> Tracer:
    return sp.xlog1py(b - 1, -x) + sp.xlogy(a - 1, x) - sp.betaln(a, b)


def _beta(x: Tracer, a: Tracer, b: Tracer) -> Tracer:
    return tnp.where((a > 1) & (b > 1), (a + b - 1) * _binomial(a - 1, b - 1, x), tnp.exp(_log_beta(x, a, b)))


def _is_probability(p: Tracer) -> Tracer:
    return (p >= 0) & (p <= 1)


def _is_count(n: Tracer) -> Tracer:
    return (n >= 0) & (n == tnp.floor(n))


CONTINUOUS = {
    "norm": _symmetric(_normal, sp.ndtr, sp.ndtri, sp.log_ndtr),
    "t": _symmetric(_student, lambda x, df: sp.stdtr(df, x), lambda q, df: sp.stdtrit(df, q)),
    "logistic": _symmetric(lambda x: sp.log_expit(x) + sp.log_expit(-x), sp.expit, sp.logit, sp.log_expit),
    "laplace": _symmetric(
        lambda x: -abs(x) - _LOG_2,
        lambda x: tnp.where(x > 0, 1 - 0.5 * tnp.exp(-x), 0.5 * tnp.exp(x)),
        lambda q: tnp.where(q > 0.5, -tnp.log(2 * (1 - q)), tnp.log(2 * q)),
    ),
    "cauchy": _symmetric(
        lambda x: -_LOG_PI - 2 * tnp.log(tnp.hypot(x, 1)),
        lambda x: tnp.arctan2(1, -x) / math.pi,
        lambda q: tnp.sin(math.pi * (q - 0.5)) / tnp.sin(math.pi * tnp.minimum(q, 1 - q)),
    ),
    "uniform": Distribution(tnp.zeros_like, lambda x: x, ppf=lambda q: q, support=lambda: (0, 1)),
    "expon": _by_hazard(lambda x: -x, lambda x: x, lambda h: h),
    "rayleigh": _by_hazard(
        lambda x: tnp.log(x) - 0.5 * x * x, lambda x: 0.5 * x * x, lambda h: tnp.sqrt(2 * h), is_open=True
    ),
    "weibull_min": _by_hazard(
        lambda x, c: tnp.log(c) + sp.xlogy(c - 1, x) - x**c, lambda x, c: x**c, lambda h, c: h ** (1 / c)
    ),
    "pareto": _by_hazard(
        lambda x, b: tnp.log(b) - (b + 1) * tnp.log(x),
        lambda x, b: b * tnp.log(x),
        lambda h, b: tnp.exp(h / b),
        start=1,
    ),
    "gamma": Distribution(
        _gamma,
        lambda x, a: sp.gammainc(a, x),
        lambda x, a: sp.gammaincc(a, x),
        lambda q, a: sp.gammaincinv(a, q),
        lambda q, a: sp.gammainccinv(a, q),
        support=_positive,
    ),
    "chi2": Distribution(
        lambda x, df: _gamma(x / 2, df / 2) - _LOG_2,
        lambda x, df: sp.gammainc(df / 2, x / 2),
        lambda x, df: sp.gammaincc(df / 2, x / 2),
        lambda q, df: 2 * sp.gammaincinv(df / 2, q),
        lambda q, df: 2 * sp.gammainccinv(df / 2, q),
        support=_positive,
    ),
    "invgamma": Distribution(
        lambda x, a: -(a + 1) * tnp.log(x) - sp.gammaln(a) - 1 / x,
        lambda x, a: sp.gammaincc(a, 1 / x),
        lambda x, a: sp.gammainc(a, 1 / x),
        lambda q, a: 1 / sp.gammainccinv(a, q),
        lambda q, a: 1 / sp.gammaincinv(a, q),
        support=_positive,
        is_open=True,
    ),
    "beta": Distribution(
        _log_beta,
        lambda x, a, b: sp.betainc(a, b, x),
        lambda x, a, b: sp.betaincc(a, b, x),
        lambda q, a, b: sp.betaincinv(a, b, q),
        lambda q, a, b: sp.betainccinv(a, b, q),
        support=lambda a, b: (0, 1),
        density=_beta,
    ),
    "f": Distribution(
        lambda x, n, m: (
            sp.xlogy(n / 2 - 1, x)
            + n / 2 * tnp.log(n / m)
            - (n + m) / 2 * tnp.log1p(n * x / m)
            - sp.betaln(n / 2, m / 2)
        ),
        lambda x, n, m: sp.betainc(n / 2, m / 2, n * x / (m + n * x)),
        lambda x, n, m: sp.betainc(m / 2, n / 2, m / (m + n * x)),
        support=_positive,
    ),
    "lognorm": Distribution(
        lambda x, s: _normal(tnp.log(x) / s) - tnp.log(s * x),
        lambda x, s: sp.ndtr(tnp.log(x) / s),
        lambda x, s: sp.ndtr(-tnp.log(x) / s),
        lambda q, s: tnp.exp(s * sp.ndtri(q)),
        lambda q, s: tnp.exp(-s * sp.ndtri(q)),
        lambda x, s: sp.log_ndtr(tnp.log(x) / s),
        lambda x, s: sp.log_ndtr(-tnp.log(x) / s),
        support=_positive,
        is_open=True,
    ),
    "halfnorm": Distribution(
        lambda x: _normal(x) + _LOG_2,
        lambda x: sp.erf(x * _ROOT_HALF),
        lambda x: sp.erfc(x * _ROOT_HALF),
        lambda q: sp.erfinv(q) / _ROOT_HALF,
        lambda q: -sp.ndtri(q / 2),
        support=_positive,
    ),
    "halfcauchy": Distribution(
        lambda x: _LOG_2 - _LOG_PI - tnp.log1p(x * x),
        lambda x: tnp.arctan2(x, 1) * (2 / math.pi),
        lambda x: tnp.arctan2(1, x) * (2 / math.pi),
        lambda q: tnp.tan(math.pi / 2 * q),
        lambda q: 1 / tnp.tan(math.pi / 2 * q),
        support=_positive,
    ),
    "gumbel_r": Distribution(
        lambda x: -x - tnp.exp(-x),
        lambda x: tnp.exp(-tnp.exp(-x)),
        lambda x: -tnp.expm1(-tnp.exp(-x)),
        lambda q: -tnp.log(-tnp.log(q)),
        lambda q: -tnp.log(-tnp.log1p(-q)),
        logcdf=lambda x: -tnp.exp(-x),
    ),
    "truncnorm": Distribution(
        lambda x, a, b: _normal(x) - _log_normal_mass(a, b),
        lambda x, a, b: tnp.exp(_log_normal_mass(a, x) - _log_normal_mass(a, b)),
        lambda x, a, b: tnp.exp(_log_normal_mass(x, b) - _log_normal_mass(a, b)),
        support=lambda a, b: (a, b),
        is_valid=lambda a, b: a < b,
    ),
    "vonmises": Distribution(
        lambda x, kappa: -2 * kappa * tnp.sin(x / 2) ** 2 - tnp.log(math.tau * sp.i0e(kappa)),
        is_valid=lambda kappa: kappa >= 0,
    ),
}
DISCRETE = {
    "bernoulli": Distribution(
        lambda k, p: sp.xlogy(k, p) + sp.xlog1py(1 - k, -p),
        lambda k, p: 1 - p,
        lambda k, p: p,
        support=lambda p: (0, 1),
        density=lambda k, p: tnp.where(k == 1, p, 1 - p),
        is_valid=_is_probability,
    ),
    "binom": Distribution(
        lambda k, n, p: _log_choose(n, k) + sp.xlogy(k, p) + sp.xlog1py(n - k, -p),
        lambda k, n, p: sp.betaincc(k + 1, n - k, p),
        lambda k, n, p: sp.betainc(k + 1, n - k, p),
        support=lambda n, p: (0, n),
        density=lambda k, n, p: _binomial(k, n - k, p),
        is_valid=lambda n, p: _is_count(n) & _is_probability(p),
    ),
    "poisson": Distribution(
        lambda k, mu: _gamma(mu, k + 1),
        lambda k, mu: sp.gammaincc(k + 1, mu),
        lambda k, mu: sp.gammainc(k + 1, mu),
        support=_positive,
        density=_poisson,
        is_valid=lambda mu: mu >= 0,
    ),
    "geom": Distribution(
        lambda k, p: sp.xlog1py(k - 1, -p) + tnp.log(p),
        lambda k, p: -tnp.expm1(k * tnp.log1p(-p)),
        lambda k, p: tnp.exp(k * tnp.log1p(-p)),
        logsf=lambda k, p: k * tnp.log1p(-p),
        support=lambda p: (1, np.inf),
        density=lambda k, p: (1 - p) ** (k - 1) * p,
        is_valid=lambda p: (p > 0) & (p <= 1),
    ),
    "nbinom": Distribution(
        lambda k, n, p: _log_choose(n + k - 1, k) + n * tnp.log(p) + sp.xlog1py(k, -p),
        lambda k, n, p: sp.betainc(n, k + 1, p),
        lambda k, n, p: sp.betaincc(n, k + 1, p),
        support=_positive,
        density=lambda k, n, p: n / (n + k) * _binomial(n, k, p),
        is_valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
    "betabinom": Distribution(
        lambda k, n, a, b: _log_choose(n, k) + sp.betaln(k + a, n - k + b) - sp.betaln(a, b),
        support=lambda n, a, b: (0, n),
        is_valid=lambda n, a, b: _is_count(n) & (a > 0) & (b > 0),
    ),
}
