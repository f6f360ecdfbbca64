"""The most used of SciPy's special functions, as formulas for real numbers.

Unlike SciPy's loops they run in vectors, in a C library and on a GPU, and need no rules for their derivatives.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, each
from fusetrace.tracer.numpy.typed import tnp
from fusetrace.tracer.numpy.ufuncs.formulas import FORMULAS

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_LARGE = 10  # from here on, the asymptotic series are exact to rounding
_TERMS = 28  # of a Taylor series whose terms fall by a factor of four
_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17  # where digamma is zero
_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def _special(name: str, in_float64: bool = False) -> Callable[[Callable[..., Tracer]], Callable[..., Tracer]]:
    """Register a formula, whose result gets the dtype of its operands even if it is computed `in_float64`."""

    def register(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
        def formula(*xs: Tracer) -> Tracer:
            result = function(*[cast(x, FLOAT64) if in_float64 else x for x in xs])
            return cast(result, xs[0].dtype)[()]

        FORMULAS[name] = formula
        return function

    return register


def _series(z: Tracer, coefficients: Sequence[float]) -> Tracer:
    """The polynomial with these coefficients, from the constant up."""
    total = cast(coefficients[-1], z.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = each(elementwise.product, total, z) + coefficient
    return total


@functools.cache
def _zeta(s: int, a: float) -> float:
    """The sum of `(a + k) ** -s` over all k, with Euler and Maclaurin's formula for its tail."""
    end = a + 20
    tail = [end ** (1 - s) / (s - 1), end**-s / 2]
    tail += [
        b * math.comb(s + 2 * j, 2 * j + 1) / (2 * j + 2) * end ** (-s - 2 * j - 1) for j, b in enumerate(_BERNOULLI)
    ]
    return math.fsum([(a + k) ** -s for k in range(20)] + tail)


def stirling_rest(x: Tracer) -> Tracer:
    """What Stirling's formula lacks of `gammaln(x)`, for a large `x`."""
    inverse = 1 / x
    return inverse * _series(inverse * inverse, [b / ((2 * j + 2) * (2 * j + 1)) for j, b in enumerate(_BERNOULLI)])


def _positive_gammaln(x: Tracer) -> Tracer:
    """A small `x` is moved by whole steps to within a half of 2, where the Taylor series has no constant term."""
    z = x - tnp.rint(x)
    taylor = z * _series(z, [1 - np.euler_gamma, *[(-1) ** k * _zeta(k, 2) / k for k in range(2, _TERMS)]])
    steps = tnp.where(tnp.rint(x) == 0, x * (x + 1), tnp.where(tnp.rint(x) == 1, x, 1))
    for k in range(2, _LARGE):
        steps = steps * tnp.where(tnp.rint(x) > k, z + k, 1)
    log = tnp.log(tnp.where(x < _LARGE, steps, x))
    stirling = (x - 0.5) * (log - 1) + (_LOG_ROOT_TAU - 0.5) + stirling_rest(x)
    return tnp.where(x < _LARGE, taylor + tnp.where(x < 2, -log, log), stirling)


@_special("gammaln", in_float64=True)
def gammaln(x: Tracer) -> Tracer:
    """The logarithm of the size of the gamma function, in float64."""
    mirrored = x < 0
    result = _positive_gammaln(tnp.where(mirrored, 1 - x, x))
    reflection = math.log(math.pi) - tnp.log(abs(tnp.sin(math.pi * (x - tnp.rint(x))))) - result
    return tnp.where(tnp.isinf(x), x, tnp.where(mirrored, reflection, result))


def _positive_digamma(x: Tracer) -> Tracer:
    """A small `x` is moved by whole steps to within a half of the root."""
    whole = tnp.floor(x)
    moved = x - (whole - 1)
    z = moved - _ROOT - _ROOT_REST
    # The nearest pole is taken out of the series, which then converges faster.
    taylor = z * (_series(z, [(-1) ** k * _zeta(k, _ROOT + 1) for k in range(2, _TERMS)]) + 1 / (_ROOT * moved))
    # The sum of the steps' reciprocals, as one fraction.
    above, below = tnp.where(whole == 0, -1.0, 0.0), tnp.where(whole == 0, x, 1)
    for k in range(1, _LARGE - 1):
        is_step = whole > k
        above = tnp.where(is_step, above * (x - k) + below, above)
        below = tnp.where(is_step, below * (x - k), below)
    inverse = 1 / x
    square = inverse * inverse
    far = tnp.log(x) - 0.5 * inverse - square * _series(square, [b / (2 * j + 2) for j, b in enumerate(_BERNOULLI)])
    return tnp.where(x < _LARGE, taylor + above / below, far)


@_special("psi", in_float64=True)
def _digamma(x: Tracer) -> Tracer:
    mirrored, angle = x < 0, math.pi * (x - tnp.rint(x))
    result = _positive_digamma(tnp.where(mirrored, 1 - x, x))
    cotangent = tnp.where(angle == 0, np.nan, tnp.cos(angle) / tnp.sin(angle))
    return tnp.where(mirrored, result - math.pi * cotangent, result)


def _times_log(x: Tracer, y: Tracer, log: Tracer) -> Tracer:
    """Zero times an infinity is zero. Times anything else it is a product, so that it has a derivative."""
    return tnp.where((x == 0) & ~tnp.isfinite(log) & (y == y), 0, x * log + 0.0)


_special("xlogy")(lambda x, y: _times_log(x, y, tnp.log(y)))
_special("xlog1py")(lambda x, y: _times_log(x, y, tnp.log1p(y)))
_special("entr")(lambda x: tnp.where(x < 0, -np.inf, _times_log(-x, x, tnp.log(x))))
_special("log_expit")(lambda x: tnp.where(x < 0, x, 0) - tnp.log1p(tnp.exp(tnp.where(x < 0, x, -x))))


@_special("rel_entr", in_float64=True)
def _rel_entr(x: Tracer, y: Tracer) -> Tracer:
    ratio = x / y
    far = tnp.where((ratio > 1e-300) & (ratio < 1e300), tnp.log(ratio), tnp.log(x) - tnp.log(y))
    inside = x * tnp.where((ratio > 0.5) & (ratio < 2), tnp.log1p((x - y) / y), far)
    inside = each(elementwise.graft, inside, x * (tnp.log(x) - tnp.log(y)))  # whose steps have no small quotient
    edge = tnp.where((x == 0) & (y >= 0), 0, np.inf)
    return tnp.where(((x > 0) & (y > 0)) | (x != x) | (y != y), tnp.where(x * y != x * y, np.nan, inside), edge)


@_special("logit")
def _logit(x: Tracer) -> Tracer:
    """Near a half the quotient is near 1, and its logarithm would lose digits."""
    return tnp.where(abs(x - 0.5) < 0.25, tnp.log1p((2 * x - 1) / (1 - x)), tnp.log(x / (1 - x)))


@_special("ndtr", in_float64=True)
def _ndtr(x: Tracer) -> Tracer:
    return 0.5 * each(elementwise.erfc, x * -math.sqrt(0.5))


@_special("log_ndtr", in_float64=True)
def _log_ndtr(x: Tracer) -> Tracer:
    tail = _ndtr(tnp.where(x < 0, x, -x))
    square = x * x
    rest = _series(1 / square, [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(12)])
    far = -0.5 * square - _LOG_ROOT_TAU + tnp.log(rest / -x)  # where the tail itself would underflow
    return tnp.where(x < -20, far, tnp.where(x < 0, tnp.log(tail), tnp.log1p(-tail)))


@_special("kl_div", in_float64=True)
def _kl_div(x: Tracer, y: Tracer) -> Tracer:
    edge = tnp.where((x == 0) & (y >= 0), y, np.inf)
    return tnp.where(((x > 0) & (y > 0)) | (x != x) | (y != y), x * tnp.log(x / y) - x + y, edge)


@_special("huber")
def _huber(delta: Tracer, r: Tracer) -> Tracer:
    return tnp.where(delta < 0, np.inf, tnp.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta)))


@_special("pseudo_huber", in_float64=True)
def _pseudo_huber(delta: Tracer, r: Tracer) -> Tracer:
    ratio = r / delta
    value = delta * delta * each(elementwise.expm1, 0.5 * tnp.log1p(ratio * ratio))
    return tnp.where(delta < 0, np.inf, tnp.where((delta == 0) | ((r == 0) & (delta != delta)), 0, value))
