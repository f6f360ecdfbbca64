"""Each ufunc on operands that already have the dtypes of its loop. Most are one primitive."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from fusetrace.ir.graph import PRIMITIVES, Constant
from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT64,
    float_limits,
    is_float,
    is_half,
)
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import apply, cast, check, each
from fusetrace.tracer.numpy.typed import ArrayLike, tnp

Formula: TypeAlias = Callable[..., Tracer | tuple[Tracer, ...]]
F = TypeVar("F", bound=Formula)

FORMULAS: dict[str, Formula] = {
    name: functools.partial(each, primitive)
    for name, primitive in PRIMITIVES.items()
    if isinstance(primitive, elementwise.Elementwise)
}


def _formula(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        FORMULAS.update(dict.fromkeys(names, function))
        return function

    return register


def _in_float32(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
    """A formula of several steps, which for a half rounds only at the end."""

    def widened(*xs: Tracer) -> Tracer:
        return cast(function(*[cast(x, FLOAT32) if is_half(x.dtype) else x for x in xs]), xs[0].dtype)

    return widened


def _bits(x: Tracer, kind: str = "i") -> Tracer:
    """The bits of `x`, as signed or unsigned integers of its size."""
    return apply(elementwise.bitcast, x, dtype=np.dtype(f"{kind}{x.dtype.itemsize}"))


def _same(x: Tracer) -> Tracer:
    """A copy of `x`, since a ufunc never returns its operand."""
    return new(x.read(), x.is_ordered)


def _rounding(name: str) -> Callable[..., Tracer]:
    return lambda x: each(PRIMITIVES[name], x) if is_float(x.dtype) else _same(x)


def _comparison(name: str, swapped: bool = False) -> Callable[..., Tracer]:
    def compare(x: Tracer, y: Tracer) -> Tracer:
        x, y = (y, x) if swapped else (x, y)
        if x.dtype == y.dtype:
            return each(PRIMITIVES[name], x, y)
        # An int64 and a uint64: a negative value is below all of the other's.
        ufunc = getattr(np, name)
        negative, answer = (x < 0, ufunc(0, 1)) if x.dtype == INT64 else (y < 0, ufunc(1, 0))
        return _choose(negative, answer, each(PRIMITIVES[name], cast(x, UINT64), cast(y, UINT64)))

    return compare


def _logical(name: str) -> Callable[..., Tracer]:
    return lambda *xs: each(PRIMITIVES[name], *[cast(x, BOOL) for x in xs])


def _choose(condition: Tracer, x: ArrayLike, y: ArrayLike) -> Tracer:
    """`np.where`, but with a scalar for a result that has no axes, as a ufunc gives."""
    return tnp.where(condition, x, y)[()]


FORMULAS.update(
    {name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{name: _comparison(name) for name in ("equal", "not_equal", "less", "less_equal")},
    greater=_comparison("less", swapped=True),
    greater_equal=_comparison("less_equal", swapped=True),
    logical_and=_logical("bitwise_and"),
    logical_or=_logical("bitwise_or"),
    logical_xor=_logical("bitwise_xor"),
    logical_not=_logical("invert"),
    positive=_same,
    conjugate=_same,
    fabs=FORMULAS["absolute"],
    square=lambda x: x * x,
    divmod=lambda x, y: (x // y, x % y),
    fmax=lambda x, y: _choose(x != x, y, _choose(y != y, x, tnp.maximum(x, y))),
    fmin=lambda x, y: _choose(x != x, y, _choose(y != y, x, tnp.minimum(x, y))),
    clip=lambda x, low, high: tnp.minimum(tnp.maximum(x, low), high),
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf if is_float(x.dtype) else x != x,
    isfinite=lambda x: abs(x) < math.inf if is_float(x.dtype) else x == x,
    signbit=lambda x: _bits(x) < 0,
    heaviside=lambda x, at_zero: _choose(x == 0, at_zero, _choose(x < 0, 0, tnp.sign(x))),
    lcm=lambda x, y: abs(x) // tnp.gcd(x, y) * abs(y),
    bitwise_count=lambda x: cast(each(elementwise.count_bits, _bits(abs(x), "u")), UINT8),
    **dict.fromkeys(["deg2rad", "radians"], _in_float32(lambda x: x * (math.pi / 180))),
    **dict.fromkeys(["rad2deg", "degrees"], _in_float32(lambda x: x * (180 / math.pi))),
)


@_formula("reciprocal")
def _reciprocal(x: Tracer) -> Tracer:
    return 1 / x if is_float(x.dtype) else cast(1 / cast(x, FLOAT64), x.dtype)


@_formula("power", "float_power")
def _power(x: Tracer, y: Tracer) -> Tracer:
    exponent = y.read()
    known = exponent.array.item() if isinstance(exponent, Constant) and not y.shape else None
    if x.dtype.kind == "i":
        message = "Integers to negative integer powers are not allowed."
        if known is not None and known < 0:
            raise ValueError(message)
        if known is None and 0 not in x.shape + y.shape:
            check(y.min() >= 0, ValueError, message)
    # The exponents that NumPy too computes in another way.
    if known in (1, 2):
        return x * x if known == 2 else _same(x)
    if known == -1 or (known == 0.5 and x.shape):
        return 1 / x if known == -1 else tnp.sqrt(x)
    return each(elementwise.power, x, y)


def _log_sum(exp: Callable[[Tracer], Tracer], scale: float) -> Callable[..., Tracer]:
    """`log(exp(x) + exp(y))` without overflow, in the base of `exp`, whose natural logarithm is `1 / scale`."""

    def log_sum(x: Tracer, y: Tracer) -> Tracer:
        # Chosen by one comparison, so that the derivative is right where the two are equal.
        larger, smaller = _choose(x > y, x, y), _choose(x > y, y, x)
        gap = _choose(tnp.isinf(x) & (x == y), 0, smaller - larger)
        return larger + tnp.log1p(exp(gap)) * scale

    return _in_float32(log_sum)


FORMULAS.update(logaddexp=_log_sum(tnp.exp, 1), logaddexp2=_log_sum(tnp.exp2, 1 / math.log(2)))


@_formula("expit")
def _expit(x: Tracer) -> Tracer:
    """Through an exponential that cannot overflow, so that the derivative is finite too."""
    e = tnp.exp(_choose(x < 0, x, -x))
    return _choose(x < 0, e, 1) / (1 + e)


@_formula("modf")
def _modf(x: Tracer) -> tuple[Tracer, Tracer]:
    whole = tnp.trunc(x)
    return tnp.copysign(_choose(tnp.isinf(x), 0, x - whole), x), whole


def _exponent(x: Tracer) -> Tracer:
    """The exponent that `frexp` gives a float64, as a float64."""
    tiny = abs(x) < 2.0**-1000  # a subnormal has no exponent in its bits until it is scaled up
    biased = (_bits(_choose(tiny, x * 2.0**100, x)) >> 52) & 0x7FF
    return _choose((x != 0) & tnp.isfinite(x), cast(biased - _choose(tiny, 1122, 1022), FLOAT64), 0)


def _scaled(x: Tracer, exponent: Tracer) -> Tracer:
    """`x * 2**exponent`, in two steps so that each factor is a float64."""
    half = tnp.trunc(exponent * 0.5)
    return x * tnp.exp2(half) * tnp.exp2(exponent - half)


@_formula("frexp")
def _frexp(x: Tracer) -> tuple[Tracer, Tracer]:
    wide = cast(x, FLOAT64)
    exponent = _exponent(wide)
    return cast(_scaled(wide, -exponent), x.dtype), cast(exponent, INT32)


@_formula("ldexp")
def _ldexp(x: Tracer, n: Tracer) -> Tracer:
    wide = cast(x, FLOAT64)
    exponent = _exponent(wide)
    return cast(_scaled(_scaled(wide, -exponent), tnp.clip(exponent + n, -1100, 1100)), x.dtype)


@_formula("nextafter")
def _nextafter(x: Tracer, y: Tracer) -> Tracer:
    bits = _bits(x)
    moved = apply(elementwise.bitcast, _choose((x < y) == (x > 0), bits + 1, bits - 1), dtype=x.dtype)
    moved = _choose(x == 0, tnp.copysign(float_limits(x.dtype).smallest_subnormal, y), moved)
    moved = _choose(tnp.isnan(x) | tnp.isnan(y), math.nan, _choose(x == y, x if x.dtype == FLOAT16 else y, moved))
    return each(elementwise.graft, moved, x)  # with the derivative of `x`, which the bit casts lost


@_formula("spacing")
def _spacing(x: Tracer) -> Tracer:
    away = math.inf if x.dtype == FLOAT16 else cast(_choose(x < 0, -math.inf, math.inf), x.dtype)
    return _choose(tnp.isinf(x), math.nan, tnp.nextafter(x, away) - x)
