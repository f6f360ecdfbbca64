"""Arithmetic on float64 with no rounding error, for the places where Python rounds only once."""

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import FLOAT64, INT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import apply, cast, iota
from fusetrace.tracer.numpy.loops import scan
from fusetrace.tracer.numpy.typed import tnp

_DIGIT_BITS = 32
_DIGIT = 2**_DIGIT_BITS - 1
_SPARE_DIGITS = 2  # zeros at the low end, so that any digit has two below it
_DIGITS = _SPARE_DIGITS + 68  # enough for the 2098 bits that floats span, and the carries of a long sum


def two_sum(a: Tracer, b: Tracer) -> tuple[Tracer, Tracer]:
    """`a + b`, and what it lost by rounding (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def two_product(a: Tracer, b: Tracer) -> tuple[Tracer, Tracer]:
    """`a * b`, and what it lost by rounding (Dekker). The second is NaN if a factor is above 2**996."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _halves(x: Tracer) -> tuple[Tracer, Tracer]:
    """Two floats of 26 bits that add up to `x`."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def exact_sum(x: Tracer) -> Tracer:
    """The sum of a vector of finite floats, rounded once. It has no derivative.

    Every float is a whole multiple of 2**-1074. So they are added as one long integer, in digits of 32 bits.
    """
    bits = apply(elementwise.bitcast, x, dtype=INT64)
    exponent, sign = (bits >> 52) & 0x7FF, tnp.where(bits < 0, -1, 1)
    mantissa = (bits & (2**52 - 1)) + tnp.where(exponent > 0, 2**52, 0)
    place, shift = tnp.divmod(tnp.maximum(exponent, 1) - 1, cast(_DIGIT_BITS, INT64))
    low, high = (mantissa & _DIGIT) << shift, (mantissa >> _DIGIT_BITS) << shift
    sums = iota(_DIGITS) * 0
    for n, piece in enumerate((low & _DIGIT, (low >> _DIGIT_BITS) + (high & _DIGIT), high >> _DIGIT_BITS)):
        tnp.add.at(sums, place + (_SPARE_DIGITS + n), piece * sign)
    is_negative = _carried(sums)[0] < 0
    size = _rounded(_carried(tnp.where(is_negative, -sums, sums))[1])
    return tnp.where(is_negative, -size, size)[()]


def _carried(sums: Tracer) -> tuple[Tracer, Tracer]:
    """The last carry, which is -1 for a negative number, and the digits."""

    def step(carry: Tracer, digit: Tracer) -> tuple[Tracer, Tracer]:
        return (carry + digit) >> _DIGIT_BITS, (carry + digit) & _DIGIT

    return scan(step, cast(0, INT64), sums, "carry")


def _rounded(digits: Tracer) -> Tracer:
    """The top three digits make two exact floats. Any digit below them only breaks a tie, so it counts as a half."""
    places = iota(_DIGITS)
    top = tnp.where(digits != 0, places, _SPARE_DIGITS).max()
    first, second, third = (digits[top - n] for n in range(3))
    has_more = ((digits != 0) & (places < top - 2)).any()
    high = cast((first << 16) + (second >> 16), FLOAT64) * 2.0**48
    low = cast(((second & 0xFFFF) << _DIGIT_BITS) + third, FLOAT64) + has_more * 0.5
    return tnp.ldexp(high + low, (top - 2 - _SPARE_DIGITS) * _DIGIT_BITS - 1074)
