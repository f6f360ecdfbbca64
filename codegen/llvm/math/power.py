"""`x**y` for floats, as `exp(y * log(x))` with a logarithm precise enough to survive the product."""

import math

from fusetrace.codegen.llvm.builder import F32, F64, Val
from fusetrace.codegen.llvm.math import coefficients
from fusetrace.codegen.llvm.math.vector_math import FORMATS, corrected_exp, decompose, exp, log, polynomial

Pair = tuple[Val, Val]  # a float64, and what rounding it lost
_TWO_THIRDS = 2 / 3, 3.700743415417188e-17


def power(x: Val, y: Val, has_fma: bool) -> Val:
    """`x**y`, with C's special cases."""
    if y.number is not None and (result := _by_constant(x, y.number)) is not None:
        return result
    x, y = y.like(x), x.like(y)
    size = x.intrinsic("fabs")
    if x.type.bits == 32:
        magnitude = exp(log(size.cast("fpext", F64)) * y.cast("fpext", F64)).cast("fptrunc", F32)
    else:
        magnitude = _positive_power(size, y, has_fma)
    magnitude = (size.eq(1) & y.eq(y)).select(1, magnitude)
    whole = y.intrinsic("trunc").eq(y)
    odd = whole & (y * 0.5).intrinsic("trunc").ne(y * 0.5)
    result = odd.select(magnitude.intrinsic("copysign", x), magnitude)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return (y.eq(0) | x.eq(1)).select(1, result)


def _by_constant(x: Val, y: float) -> Val | None:
    """The common exponents that a few roundings can reach within the error bound."""
    if y == 2:
        return x * x
    if y == 3:
        return x * x * x
    if y == 4:
        return (x * x) * (x * x)
    if y == -2:
        return 1 / x / x
    if y in (-0.5, 1.5, -1.5):
        x = x.eq(-math.inf).select(math.inf, x + 0.0)  # pow treats -inf and -0.0 as positive; sqrt does not
        root = x.intrinsic("sqrt")
        if y == -0.5:
            return 1 / root
        return x * root if y == 1.5 else 1 / x / root
    return None


def _positive_power(x: Val, y: Val, has_fma: bool) -> Val:
    high, low = _precise_log(x, has_fma)
    high = ((x > 0) & (x < math.inf)).select(high, x.eq(0).select(-math.inf, x))
    product, lost = _product(high, y, has_fma)
    # Beyond the range of exp the correction is meaningless, and may be NaN.
    return corrected_exp(product, (product.intrinsic("fabs") < 1000).select(low.fma(y, lost), 0))


def _precise_log(x: Val, has_fma: bool) -> Pair:
    """`log(x)` in double-double arithmetic: `k ln 2 + 2 atanh(s)`, where `x = m * 2**k` and `s = (m-1) / (m+1)`."""
    m, k = decompose(x)
    f = m - 1
    divisor, divisor_low = _sum(f.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    back, back_low = _product(s, divisor, has_fma)
    s_low = ((f - back) - back_low - s * divisor_low) * inverse

    z, z_low = _product(s, s, has_fma)
    cube, cube_low = _product(z, s, has_fma)
    cube_low = (z * 3).fma(s_low, z_low.fma(s, cube_low))
    factor, factor_low = _sum(s.like(_TWO_THIRDS[0]), z * polynomial(z, coefficients.LOG_PRECISE[64]))
    tail, tail_low = _product(cube, factor, has_fma)
    tail_low = cube.fma(factor_low + _TWO_THIRDS[1], cube_low.fma(factor, tail_low))

    ln2, ln2_low = FORMATS[64].ln2
    head, head_low = _sum(k * ln2, s + s)
    total, total_low = _sum(head, tail)
    return _sum(total, k.fma(ln2_low, s_low.fma(2, tail_low) + (head_low + total_low)))


def _sum(larger: Val, smaller: Val) -> Pair:
    """The rounded sum and its exact error (Fast2Sum)."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _product(a: Val, b: Val, has_fma: bool) -> Pair:
    """The rounded product and its error: by one FMA, or else from the operands' halves (Dekker's method)."""
    product = a * b
    if has_fma:
        return product, a.intrinsic("fma", b, -product)
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2


def _halves(x: Val) -> Pair:
    """The upper 26 bits of the significand, and the rest."""
    high = (x.bitcast() & -(1 << 27)).bitcast(F64)
    return high, x - high
