"""`scipy.linalg.expm`, by Al-Mohy and Higham's scaling and squaring (2009) with the Padé approximant of degree 13."""

import math

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, each, iota, lift
from fusetrace.tracer.numpy.functions.algebra.linalg import factorize
from fusetrace.tracer.numpy.loops import scan, while_loop
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.scipy.validation import in_double, square

_DEGREE = 13
_COEFFICIENTS = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]
_REACH = 4.25  # up to this size of a matrix, the approximant is exact to rounding
_FIRST_ERROR_TERM = 1 / (math.comb(2 * _DEGREE, _DEGREE) * math.factorial(2 * _DEGREE + 1))


def _norm(a: Tracer) -> Tracer:
    """The 1-norm, with two axes of 1. It only chooses among equal results, so it has no derivative."""
    return abs(each(elementwise.stop_gradient, a)).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)


def _halvings(a: Tracer) -> Tracer:
    """How often to halve `a`. The norms of its powers say more than its own, and a needless squaring costs digits."""
    size = _norm(a)
    unit = each(elementwise.stop_gradient, a) / tnp.where(size > 0, size, 1)
    second = unit @ unit
    fourth = second @ second
    growth = tnp.maximum(_norm(fourth) ** (1 / 4), _norm(fourth @ second) ** (1 / 6))
    # Rounding errors grow with the powers of `abs(a)`, which may be far larger.
    magnitudes, ones = abs(unit), tnp.ones_like(unit, FLOAT64, shape=(*a.shape[:-2], 1, a.shape[-1]))
    sums, _ = scan(lambda row, _: (row @ magnitudes, None), ones, [iota(2 * _DEGREE + 1)], "expm")
    rounding = (sums.max(-1, keepdims=True, initial=0) * (_FIRST_ERROR_TERM * 2.0**53)) ** (1 / (2 * _DEGREE))
    count = tnp.ceil(tnp.log2(size * tnp.maximum(growth / _REACH, rounding)))
    return tnp.where(tnp.isfinite(count), tnp.maximum(count, 0), 0)


@implements_scipy("linalg.expm")
def _expm(A: ArrayLike) -> Tracer:
    given = lift(A)
    given = square(given.reshape(1, 1) if given.ndim < 2 and given.size == 1 else given)
    a, dtype = in_double(given), given.dtype if lift(A).dtype.kind in "fc" else FLOAT64
    if a.shape[-1] == 1:
        return cast(tnp.exp(a), dtype)
    count = _halvings(a)
    a = a * tnp.exp2(-count)
    identity = cast(iota(a.shape[-1], 0, 2) == iota(a.shape[-1], 1, 2), a.dtype)
    second = a @ a
    fourth = second @ second
    sixth = fourth @ second

    def polynomial(c: list[float]) -> Tracer:
        """`c[0] + c[1] * a**2 + ... + c[6] * a**12`, with one more product."""
        low = identity * c[0] + second * c[1] + fourth * c[2] + sixth * c[3]
        return low + sixth @ (second * c[4] + fourth * c[5] + sixth * c[6])

    even, odd = polynomial(_COEFFICIENTS[::2]), a @ polynomial(_COEFFICIENTS[1::2])
    (result,) = factorize("solve_or_nan", even - odd, even + odd)

    def squared(state: tuple[Tracer, Tracer]) -> tuple[Tracer, Tracer]:
        x, left = state
        return tnp.where(left > 0, x @ x, x), left - 1

    result, _ = while_loop(lambda state: (state[1] > 0).any(), squared, (result, count), "expm")
    return cast(result, dtype)
