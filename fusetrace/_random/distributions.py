"""The distributions of `ft.random` that are made from its uniform and normal ones. Do not change a formula."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from fusetrace._random import exact, rejection
from fusetrace._random.arguments import as_array, finished, require, shape_of
from fusetrace._random.rejection import Pair, open_fraction
from fusetrace._transforms.control import scan
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.ops.random import without_derivative
from fusetrace.ir.types import Array
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy import base
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.sources import user_source

Size: TypeAlias = int | Sequence[int] | None
_LARGEST_MEAN = 1e12  # past which the tests of the rejection samplers lose too many digits


def _real(x: ArrayLike) -> Array:
    return cast(Array, as_array(x).astype(np.float64))


def _not_negative(name: str, x: ArrayLike) -> Array:
    require(~((array := _real(x)) < 0), f"{name} < 0")
    return array


def _shape_parameter(name: str, x: ArrayLike) -> Array:
    """A positive shape parameter. A derivative by it would be biased, and so raises."""
    array: Array | Tracer = _real(x)
    require((array > 0) & (array < np.inf), f"{name} must be positive and finite")
    if isinstance(array, Tracer):
        array = guarded("ft.random", base.apply, (without_derivative, array), {})
    return cast(Array, array)


def _probability(p: ArrayLike) -> Array:
    require(((chance := _real(p)) >= 0) & (chance <= 1), "p < 0, p > 1 or p is NaN")
    return chance


def _done(x: Array, size: Size) -> Array:
    return cast(Array, finished(x, size))


class Distributions:
    """The methods of `Generator` that have NumPy's names and arguments, and need only its words."""

    def _words(self, size: Size) -> Pair:
        raise NotImplementedError

    def _fractions(self, size: Size, *parameters: Array) -> Array:
        return open_fraction(self._words(shape_of(size, *parameters))[0])

    def _normal(self, size: Size, *parameters: Array) -> Array:
        return rejection.box_muller(*map(open_fraction, self._words(shape_of(size, *parameters))))

    def _exponential(self, size: Size, *parameters: Array) -> Array:
        return -exact.log(self._fractions(size, *parameters))

    def _log_gamma(self, shape: Array, size: Size, *others: Array) -> Array:
        with np.errstate(all="ignore"):
            return rejection.log_gamma(self._words(shape_of(size, shape, *others)), shape)

    def standard_exponential(self, size: Size = None) -> Array:
        """Exponential floats with mean 1."""
        return _done(self._exponential(size), size)

    def exponential(self, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Exponential floats with mean `scale`."""
        scale = _not_negative("scale", scale)
        return _done(scale * self._exponential(size, scale), size)

    def rayleigh(self, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """The lengths of vectors of two normal floats with standard deviation `scale`."""
        scale = _not_negative("scale", scale)
        return _done(scale * np.sqrt(2 * self._exponential(size, scale)), size)

    def weibull(self, a: ArrayLike, size: Size = None) -> Array:
        """Weibull floats with shape `a` and scale 1."""
        require((a := _real(a)) > 0, "a <= 0")
        return _done(exact.exp(exact.log(self._exponential(size, a)) / a), size)

    def pareto(self, a: ArrayLike, size: Size = None) -> Array:
        """Lomax floats with shape `a`, which start at 0, as NumPy's do."""
        require((a := _real(a)) > 0, "a <= 0")
        return _done(exact.exp(self._exponential(size, a) / a) - 1, size)

    def lognormal(self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: Size = None) -> Array:
        """Floats whose logarithm is normal, with this `mean` and the standard deviation `sigma`."""
        mean, sigma = _real(mean), _not_negative("sigma", sigma)
        return _done(exact.exp(mean + sigma * self._normal(size, mean, sigma)), size)

    def laplace(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Floats around `loc`, whose distance from it is exponential with mean `scale`."""
        loc, scale = _real(loc), _not_negative("scale", scale)
        u = self._fractions(size, loc, scale)
        return _done(loc + scale * np.copysign(exact.log(2 * np.minimum(u, 1 - u)), u - 0.5), size)

    def logistic(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Logistic floats around `loc`."""
        loc, scale = _real(loc), _not_negative("scale", scale)
        u = self._fractions(size, loc, scale)
        return _done(loc + scale * exact.log(u / (1 - u)), size)

    def gumbel(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Gumbel floats with mode `loc`. The `argmax` of logits plus these is a draw from their softmax."""
        loc, scale = _real(loc), _not_negative("scale", scale)
        return _done(loc - scale * exact.log(self._exponential(size, loc, scale)), size)

    def triangular(self, left: ArrayLike, mode: ArrayLike, right: ArrayLike, size: Size = None) -> Array:
        """Floats from `left` to `right`, whose density rises straight to `mode` and then falls."""
        left, mode, right = map(_real, (left, mode, right))
        require((left <= mode) & (mode <= right) & (left < right), "left, mode and right must be in order")
        u, width = self._fractions(size, left, mode, right), right - left
        rising, falling = left + np.sqrt(u * width * (mode - left)), right - np.sqrt((1 - u) * width * (right - mode))
        return _done(np.where(u * width < mode - left, rising, falling), size)

    def standard_cauchy(self, size: Size = None) -> Array:
        """Cauchy floats around 0, with scale 1."""
        return _done(self._normal(size) / self._normal(size), size)

    def standard_gamma(self, shape: ArrayLike, size: Size = None) -> Array:
        """Gamma floats with scale 1."""
        return _done(exact.exp(self._log_gamma(_shape_parameter("shape", shape), size)), size)

    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Gamma floats with mean `shape * scale`."""
        scale = _not_negative("scale", scale)
        return _done(scale * exact.exp(self._log_gamma(_shape_parameter("shape", shape), size, scale)), size)

    def chisquare(self, df: ArrayLike, size: Size = None) -> Array:
        """Sums of the squares of `df` normal floats."""
        return _done(2 * exact.exp(self._log_gamma(_shape_parameter("df", df) / 2, size)), size)

    def standard_t(self, df: ArrayLike, size: Size = None) -> Array:
        """Student's t, with `df` degrees of freedom."""
        half = _shape_parameter("df", df) / 2
        return _done(self._normal(size, half) * np.sqrt(half) * exact.exp(-0.5 * self._log_gamma(half, size)), size)

    def f(self, dfnum: ArrayLike, dfden: ArrayLike, size: Size = None) -> Array:
        """Fisher's F: the ratio of two chi-square floats, each over its degrees of freedom."""
        n, m = _shape_parameter("dfnum", dfnum) / 2, _shape_parameter("dfden", dfden) / 2
        return _done(m / n * exact.exp(self._log_gamma(n, size, m) - self._log_gamma(m, size, n)), size)

    def beta(self, a: ArrayLike, b: ArrayLike, size: Size = None) -> Array:
        """Floats between 0 and 1 with mean `a / (a + b)`."""
        a, b = _shape_parameter("a", a), _shape_parameter("b", b)
        log_odds = self._log_gamma(a, size, b) - self._log_gamma(b, size, a)
        lesser = exact.exp(-abs(log_odds))
        return _done(np.where(log_odds < 0, lesser, 1) / (1 + lesser), size)

    def dirichlet(self, alpha: ArrayLike, size: Size = None) -> Array:
        """Vectors of shares that add up to 1, along a last axis like that of `alpha`."""
        alpha = _shape_parameter("alpha", alpha)
        logs = self._log_gamma(alpha, (*shape_of(size, alpha[..., 0]), alpha.shape[-1]))
        weights = exact.exp(logs - logs.max(-1, keepdims=True))
        return cast(Array, weights / np.cumsum(weights, -1)[..., -1:])

    def multivariate_normal(self, mean: ArrayLike, cov: ArrayLike, size: Size = None) -> Array:
        """Normal vectors, by the Cholesky factor of `cov`. Unlike the others', their last bits depend on the CPU."""
        mean, cov = _real(mean), _real(cov)
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise InvalidValueError("mean must be a vector, and cov a square matrix of its length", user_source())
        return mean + self._normal((*shape_of(size), *mean.shape)) @ np.linalg.cholesky(cov).T

    def geometric(self, p: ArrayLike, size: Size = None) -> Array:
        """The numbers of trials up to the first success, which has the probability `p` in each."""
        require((chance := _probability(p)) > 0, "p must not be 0")
        trials = np.where(chance == 1, 1, np.ceil(-self._exponential(size, chance) / exact.log1m(chance)))
        return _done(np.clip(trials, 1, 2.0**62).astype(np.int64), size)

    def poisson(self, lam: ArrayLike = 1.0, size: Size = None) -> Array:
        """Counts with mean `lam`, which is at most 1e12."""
        require(((lam := _real(lam)) >= 0) & (lam <= _LARGEST_MEAN), "lam must be from 0 to 1e12")
        with np.errstate(all="ignore"):
            return _done(rejection.poisson(self._words(shape_of(size, lam)), lam), size)

    def binomial(self, n: ArrayLike, p: ArrayLike, size: Size = None) -> Array:
        """The numbers of successes in `n` trials, at most 1e12, with the probability `p` in each."""
        n, p = _real(n), _probability(p)
        require((n >= 0) & (n <= _LARGEST_MEAN) & (n == np.floor(n)), "n must be a whole number from 0 to 1e12")
        with np.errstate(all="ignore"):
            return _done(rejection.binomial(self._words(shape_of(size, n, p)), n, p), size)

    def negative_binomial(self, n: ArrayLike, p: ArrayLike, size: Size = None) -> Array:
        """The numbers of failures before `n` successes."""
        require((chance := _probability(p)) > 0, "p must not be 0")
        return self.poisson(self.gamma(n, (1 - chance) / chance, size), size)

    def multinomial(self, n: ArrayLike, pvals: ArrayLike, size: Size = None) -> Array:
        """How often each outcome occurs in `n` trials, along a last axis. The last takes what is left."""
        chances = _probability(pvals)
        left = 1 - (np.cumsum(chances, -1) - chances)
        require(left > -1e-12, "sum(pvals[:-1]) > 1.0")
        with np.errstate(all="ignore"):
            shares = np.moveaxis(np.where(left > chances, chances / left, 1), -1, 0)
        trials = as_array(n).astype(np.int64)
        trials = trials + np.zeros(shape_of(size, trials, shares[0]), np.int64)

        def take(rest: Array, share: Array) -> Pair:
            count = self.binomial(rest, share, rest.shape)
            return rest - count, count

        last, counts = scan(take, trials, shares[:-1])
        return np.moveaxis(np.concatenate([counts, last[None]]), 0, -1)
