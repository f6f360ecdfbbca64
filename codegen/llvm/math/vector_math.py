"""Elementary functions for any number of lanes of float32 or float64.

Each is within 4 ULP with or without FMA, and no lane's result depends on its neighbours.
Selects keep underflowing arithmetic off the common paths, since denormals are slow on some CPUs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusetrace.codegen.llvm.builder import F32, F64, Type, Val
from fusetrace.codegen.llvm.math import coefficients
from fusetrace.codegen.llvm.math.libm import call_libm


class Format(NamedTuple):
    """The constants of one precision."""

    mantissa: int
    bias: int
    ln2: tuple[float, float]  # the first part is short, so that its multiples are exact
    exp_range: tuple[float, float]  # exp is 0 below it and infinite above
    saturation: float  # from here on, exp(-x) is lost beside 1

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves it in the low bits."""
        return 1.5 * 2.0**self.mantissa


FORMATS = {
    32: Format(23, 127, (0.693145751953125, 1.428606820309417e-06), (-104.0, 89.0), 19.0),
    64: Format(52, 1023, (0.6931471803691238, 1.9082149292705877e-10), (-746.0, 710.0), 39.0),
}
LOG2_E = 1 / math.log(2)
# pi/2 in pieces of 33 bits, whose multiples are exact up to _LARGEST_ANGLE, and then the rest.
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
_EIGHTH_TURN = (0.78515625, 0.00024191339744830962)  # pi/4 in two parts, of which the first has exact multiples
_LARGEST_ANGLE = {32: 2.0**15, 64: 2.0**20}


def polynomial(x: Val, terms: Sequence[float]) -> Val:
    """Horner's rule. A long one takes its high terms in fours, by Estrin's scheme, which quarters the wait."""
    if len(terms) <= 8:
        return _horner(x, terms)
    square = x * x
    fours = _in_pairs(square, _in_pairs(x, [x.like(term) for term in terms[2:]]))
    result = fours.pop()
    while fours:
        result = result.fma(square * square, fours.pop())
    return result.fma(x, terms[1]).fma(x, terms[0])


def _in_pairs(x: Val, terms: list[Val]) -> list[Val]:
    """The terms of the same polynomial in `x * x`."""
    return [high.fma(x, low) for low, high in zip(terms[::2], terms[1::2])] + terms[len(terms) // 2 * 2 :]


def _horner(x: Val, terms: Sequence[float]) -> Val:
    result = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        result = result.fma(x, term)
    return result


def at_most(x: Val, limit: float) -> Val:
    """`min(x, limit)`, which keeps NaN."""
    return (x > limit).select(limit, x)


def _reduce_by_ln2(x: Val, offset: int) -> tuple[Val, Val]:
    """`r` and the bits of `n + offset`, where `x = n ln 2 + r` and `r` is small."""
    form = FORMATS[x.type.bits]
    shifted = x.fma(LOG2_E, form.rounder + offset)
    n = shifted - (form.rounder + offset)
    return n.fma(-form.ln2[1], n.fma(-form.ln2[0], x)), shifted.bitcast()


def _small_exp(r: Val) -> Val:
    return r.fma(r.fma(polynomial(r, coefficients.EXP[r.type.bits]), 1), 1)


def _small_expm1(r: Val) -> Val:
    return (r * r).fma(polynomial(r, coefficients.EXP[r.type.bits]), r)


def _power_of_two(biased: Val, type: Type) -> Val:
    return (biased << FORMATS[type.bits].mantissa).bitcast(type)


def _scale(small: Val, twice_biased: Val) -> Val:
    """`small * 2**n`. In two steps, it overflows and underflows as the true result does."""
    half = twice_biased >> 1
    return small * _power_of_two(half, small.type) * _power_of_two(twice_biased - half, small.type)


def exp(x: Val) -> Val:
    """`e**x`. While the result is a normal number, `n` can simply be added to the exponent, for the same bits."""
    form = FORMATS[x.type.bits]
    r, n = _reduce_by_ln2(x, 0)
    small = _small_exp(r)

    def at_the_ends() -> Val:
        vanishes, overflows = x < form.exp_range[0], x > form.exp_range[1]
        scaled = _scale(vanishes.select(0, small), vanishes.select(0, n) + 2 * form.bias)
        return overflows.select(math.inf, scaled)

    is_normal = x.intrinsic("fabs") < (form.bias - 2) * math.log(2)
    return _unless_rare(~is_normal, "exp", x, (small.bitcast() + (n << form.mantissa)).bitcast(x.type), at_the_ends)


def corrected_exp(x: Val, correction: Val) -> Val:
    """`e**(x + correction)`, for a correction near the last bit of `x`."""
    form = FORMATS[x.type.bits]
    vanishes = x < form.exp_range[0]
    r, n = _reduce_by_ln2(at_most(vanishes.select(0, x), form.exp_range[1]), 2 * form.bias)
    return vanishes.select(0, _scale(_small_exp(r + correction), n))


def exp2(x: Val) -> Val:
    """`2**x`, exact for integers."""
    form = FORMATS[x.type.bits]
    vanishes = x < -(form.bias + form.mantissa + 1)
    x = at_most(vanishes.select(0, x), form.bias + 2)
    shifted = x + (form.rounder + 2 * form.bias)
    r = (x - (shifted - (form.rounder + 2 * form.bias))) * math.log(2)
    return vanishes.select(0, _scale(_small_exp(r), shifted.bitcast()))


def _moderate_expm1(x: Val) -> Val:
    """`e**x - 1`, where `e**x` is a normal number."""
    r, n = _reduce_by_ln2(x, FORMATS[x.type.bits].bias)
    scale = _power_of_two(n, x.type)
    return scale.fma(_small_expm1(r), scale - 1)


def expm1(x: Val) -> Val:
    """`e**x - 1`."""
    form = FORMATS[x.type.bits]
    clamped = at_most((x < -form.saturation).select(-form.saturation, x), form.exp_range[1])
    r, n = _reduce_by_ln2(clamped, form.bias - 1)
    half_scale = _power_of_two(n, x.type)  # the whole would overflow before the result does
    result = half_scale.fma(_small_expm1(r), half_scale - 0.5) * 2
    return (x.intrinsic("fabs") < 2.0 ** -(form.mantissa + 1)).select(x, result)


def tanh(x: Val) -> Val:
    """The hyperbolic tangent."""
    size = x.intrinsic("fabs")
    e = _moderate_expm1(at_most(size + size, FORMATS[x.type.bits].saturation))
    return (e / (e + 2)).intrinsic("copysign", x)


def _half_exp(size: Val) -> Val:
    """`e**size / 2`, which is finite a little further than `e**size` is."""
    form = FORMATS[size.type.bits]
    r, n = _reduce_by_ln2(at_most(size, form.exp_range[1] + 1), 2 * form.bias - 1)
    return _scale(_small_exp(r), n)


def sinh(x: Val) -> Val:
    """The hyperbolic sine."""
    size, saturation = x.intrinsic("fabs"), FORMATS[x.type.bits].saturation
    e = _moderate_expm1(at_most(size, saturation))
    return (size > saturation).select(_half_exp(size), (e + e / (e + 1)) * 0.5).intrinsic("copysign", x)


def cosh(x: Val) -> Val:
    """The hyperbolic cosine."""
    half = _half_exp(x.intrinsic("fabs"))
    return half + 0.25 / half


def erf(x: Val) -> Val:
    """The error function."""
    size = at_most(x.intrinsic("fabs"), {32: 4, 64: 6}[x.type.bits])
    exponent = size.fma(polynomial(size, coefficients.ERF[x.type.bits]), size)
    return _moderate_expm1(-exponent).intrinsic("copysign", x)


def _split_exponent(x: Val) -> tuple[Val, Val]:
    """The bits of `m` and of `k + bias`, where the normal number `x = m * 2**k` and `m` is near 1."""
    form = FORMATS[x.type.bits]
    one = form.bias << form.mantissa
    root_half = one - round((2 - math.sqrt(2)) * 2**form.mantissa)
    shifted = x.bitcast() + (one - root_half)
    return (shifted & ((1 << form.mantissa) - 1)) + root_half, shifted >> form.mantissa


def _unbias(biased: Val, type: Type) -> Val:
    """A biased exponent as a float, without the conversion from int64 that most CPUs lack."""
    form = FORMATS[type.bits]
    big = (form.bias + form.mantissa) << form.mantissa
    return (biased | big).bitcast(type) - (2.0**form.mantissa + form.bias)


def decompose(x: Val) -> tuple[Val, Val]:
    """`m` near 1 and the integer `k` with `x = m * 2**k`, for positive finite `x`."""
    form = FORMATS[x.type.bits]
    denormal = x < 2.0 ** (1 - form.bias)
    m, biased = _split_exponent(denormal.select(x * 2.0**form.mantissa, x))
    return m.bitcast(x.type), _unbias(biased, x.type) - denormal.select(form.mantissa, x.like(0))


def _small_log1p(f: Val) -> Val:
    """`log(1 + f)` for a small `f`, by the series of `2 atanh(s)` with `s = f / (f + 2)`."""
    s = f / (f + 2)
    z = s * s
    return s.fma(z.fma(polynomial(z, coefficients.LOG[f.type.bits]), -f), f)


def _add_ln2(k: Val, rest: Val) -> Val:
    high, low = FORMATS[k.type.bits].ln2
    return k.fma(high, k.fma(low, rest))


def _log_limits(x: Val, result: Val) -> Val:
    """`result`, except where `x` is not positive and finite."""
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log(x: Val) -> Val:
    """The natural logarithm."""
    m, k = decompose(x)
    return _log_limits(x, _add_ln2(k, _small_log1p(m - 1)))


def log2(x: Val) -> Val:
    """The binary logarithm, exact for powers of two."""
    m, k = decompose(x)
    return _log_limits(x, _small_log1p(m - 1).fma(LOG2_E, k))


def log1p(x: Val) -> Val:
    """`log(1 + x)`. The exponent comes from the rounded sum, and the mantissa from `x` itself."""
    form = FORMATS[x.type.bits]
    rounded = x + 1
    _, biased = _split_exponent(rounded)
    scale = _power_of_two(2 * form.bias + 2 - biased, x.type)  # 4 / 2**k, which is normal
    f = (x * scale).fma(0.25, scale.fma(0.25, -1))
    return x.eq(0).select(x, _log_limits(rounded, _add_ln2(_unbias(biased, x.type), _small_log1p(f))))


def _quarter_turns(x: Val) -> tuple[Val, Val]:
    """`r` and the bits of `n`, where `x = n pi/2 + r` and `r` is small."""
    form = FORMATS[x.type.bits]
    shifted = x.fma(2 / math.pi, form.rounder)
    n = (shifted - form.rounder).cast("fpext", F64)
    r = x.cast("fpext", F64)
    for piece in _HALF_PI if x.type.bits == 64 else (_HALF_PI[0], math.fsum(_HALF_PI[1:])):
        r = n.fma(-piece, r)
    return (r if x.type.bits == 64 else r.cast("fptrunc", F32)), shifted.bitcast()


def _sine(x: Val, turns: int, name: str) -> Val:
    """`sin(x + turns * pi/2)`. The sine and cosine of one value share all but the last steps."""
    bits = x.type.bits
    r, n = _quarter_turns(x)
    n += turns
    z = r * r
    sine = r * z.fma(polynomial(z, coefficients.SIN[bits]), 1)
    cosine = z.fma(polynomial(z, coefficients.COS[bits]), 1)
    size = (n & 1).eq(0).select(sine, cosine)
    result = (size.bitcast() ^ ((n & 2) << (bits - 2))).bitcast(x.type)
    rare = x.intrinsic("fabs") > _LARGEST_ANGLE[bits]
    return _unless_rare(rare, name, x, result, lambda: rare.select(call_libm(name, x), result))


def _unless_rare(rare: Val, name: str, x: Val, result: Val, thorough: Callable[[], Val]) -> Val:
    """The `result` of the function `name`, or if any lane is `rare`, the `thorough` one.

    A branch is no pure instruction, so the builder is told of the outcome, for a later `name` of `x` to reuse.
    """
    f, key = x.f, (name, x.text)
    if key not in f.known:
        outcome = f.variable(result)
        with f.when(rare.any(), rarely=True):
            outcome.set(thorough())
        f.remember(key, outcome.get())
    return f.known[key]


def sin(x: Val) -> Val:
    """The sine."""
    return _sine(x, 0, "sin")


def cos(x: Val) -> Val:
    """The cosine."""
    return _sine(x, 1, "cos")


def hypot(x: Val, y: Val) -> Val:
    """The length of `(x, y)`. A power of two first moves very large or small sides to where their squares are safe."""
    x, y = x.intrinsic("fabs"), y.intrinsic("fabs")
    longer, bias = (x > y).select(x, y), FORMATS[x.type.bits].bias
    is_large, is_small = longer > 2.0 ** (bias * 7 // 16), longer < 2.0 ** -(bias // 3)
    down, up = 2.0 ** -(bias * 5 // 8), 2.0 ** (bias * 3 // 4)
    scale, back = (is_large.select(a, is_small.select(b, x.like(1))) for a, b in ((down, up), (1 / down, 1 / up)))
    a, b = x * scale, y * scale
    return (x.eq(math.inf) | y.eq(math.inf)).select(math.inf, a.fma(a, b * b).intrinsic("sqrt") * back)


def arctan2(y: Val, x: Val) -> Val:
    """The angle of `(x, y)`, as a number of eighth turns and what a short polynomial adds to them."""
    across, up = x.intrinsic("fabs"), y.intrinsic("fabs")
    is_steep = up > across
    low, high = is_steep.select(across, up), is_steep.select(up, across)
    is_diagonal = (low > high * math.tan(math.pi / 8)) | low.eq(math.inf) & high.eq(math.inf)
    half = (high > 1).select(0.5, x.like(1))  # so that the sum cannot overflow
    a, b = low * half, high * half
    t = low.eq(high).select(0, is_diagonal.select(a - b, low) / is_diagonal.select(a + b, high))
    rest = t.fma(t * t * polynomial(t * t, coefficients.ATAN[x.type.bits]), t)
    eighths = is_diagonal.select(1, x.like(0))
    for is_mirrored, mirror in ((is_steep, 2), (x.bitcast() < 0, 4)):
        eighths, rest = is_mirrored.select(mirror - eighths, eighths), is_mirrored.select(-rest, rest)
    return eighths.fma(_EIGHTH_TURN[0], eighths.fma(_EIGHTH_TURN[1], rest)).intrinsic("copysign", y)


def arctan(x: Val) -> Val:
    """The inverse tangent."""
    return arctan2(x, x.like(1))


def arcsin(x: Val) -> Val:
    """The inverse sine."""
    return arctan2(x, _other_side(x))


def arccos(x: Val) -> Val:
    """The inverse cosine."""
    return arctan2(_other_side(x), x)


def _other_side(x: Val) -> Val:
    """`sqrt(1 - x*x)`, factored where the subtraction would cancel."""
    return (x.intrinsic("fabs") < 0.5).select(x.fma(-x, 1), (1 - x) * (x + 1)).intrinsic("sqrt")
