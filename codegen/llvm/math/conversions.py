"""How each dtype is held in registers and in memory, and the casts between dtypes.

A bool is an i1 in registers. A *half*, which is a float16 or a bfloat16, is held as the float32 of the same value and
is rounded after every operation, as NumPy does. Where the CPU has no instruction for that, integer code converts it,
so no target needs a runtime library.
"""

from fusetrace.codegen.llvm.builder import F32, F64, I1, I8, I16, I32, I64, Type, Val
from fusetrace.ir.types import BOOL, FLOAT64, DType, is_bfloat16, is_float, is_half

_EXPONENT_GAP = (127 - 15) << 23
_INFINITY = 0xFF << 23
_HALF = Type("half")


def register_type(dtype: DType) -> Type:
    """The type that computes with `dtype`."""
    if is_float(dtype):
        return F64 if dtype == FLOAT64 else F32
    return I1 if dtype == BOOL else Type(f"i{8 * dtype.itemsize}")


def memory_type(dtype: DType) -> Type:
    """The type that stores `dtype`."""
    return I8 if dtype == BOOL else I16 if is_half(dtype) else register_type(dtype)


def from_memory(x: Val, dtype: DType) -> Val:
    """A loaded value, ready for arithmetic."""
    return x.ne(0) if dtype == BOOL else _widened(x, dtype) if is_half(dtype) else x


def to_memory(x: Val, dtype: DType) -> Val:
    """A value, ready to be stored."""
    return x.resize(I8) if dtype == BOOL else _narrowed(x, dtype) if is_half(dtype) else x


def rounded(x: Val, dtype: DType) -> Val:
    """The result of arithmetic, in the precision of `dtype`."""
    return _widened(_narrowed(x, dtype), dtype) if is_half(dtype) else x


def bitcast(x: Val, source: DType, result: DType) -> Val:
    """The same bits as another dtype."""
    return from_memory(to_memory(x, source).bitcast(memory_type(result)), result)


def convert(x: Val, source: DType, result: DType) -> Val:
    """`x.astype(result)`."""
    type = register_type(result)
    if source == result:
        return x
    if result == BOOL:
        return x.ne(0)
    if not is_float(source):
        if not is_float(result):
            return x.resize(type, signed=source.kind == "i")
        operator = "sitofp" if source.kind == "i" else "uitofp"
        if is_bfloat16(result) and source.itemsize >= 4:  # by way of float32 it would be rounded twice
            return convert(_fitting_a_double(x, source).cast(operator, F64), FLOAT64, result)
        return rounded(x.cast(operator, type), result)
    if not is_float(result):
        return _to_integer(x, result)
    if source == FLOAT64 and is_half(result):
        return rounded(_round_to_odd(x), result)
    return rounded(x.cast("fpext" if type.bits > x.type.bits else "fptrunc", type), result)


def _to_integer(x: Val, result: DType) -> Val:
    """Goes through a wider signed integer, so that values a little out of range wrap, as in NumPy."""

    def cut(operator: str, type: Type) -> Val:
        value = x.cast(operator, type)
        return x.f.pure(value.type, f"freeze {value}", value)  # out of range, it would be poison

    if result.kind == "u" and result.itemsize == 8:
        return (x < 0).select(cut("fptosi", I64), cut("fptoui", I64))
    wide = I64 if result.itemsize + (result.kind == "u") > 4 else I32
    return cut("fptosi", wide).resize(register_type(result))


def _round_to_odd(x: Val) -> Val:
    """A float32 that rounds to the same half as the float64 `x`, which the nearest may not."""
    bits, dropped = x.bitcast(), (1 << 29) - 1
    sticky = (bits & dropped).ne(0).resize(I64) << 29
    return ((bits & ~dropped) | sticky).bitcast(F64).cast("fptrunc", F32)


def _fitting_a_double(x: Val, dtype: DType) -> Val:
    """An integer of at most 53 significant bits that rounds to the same half as `x`."""
    if dtype.itemsize < 8:
        return x
    size = x.intrinsic("abs", extra="i1 false") if dtype.kind == "i" else x
    return (size >> 53).eq(0).select(x, (x & ~0x7FF) | ((x & 0x7FF).ne(0).resize(I64) << 11))


def _has_instructions(x: Val) -> bool:
    """Whether the target that `x` is being written for converts float16 in hardware."""
    return x.f.module.target is not None and x.f.module.target.converts_float16


def _widened(bits: Val, dtype: DType) -> Val:
    """The float32 of a half's bits."""
    if is_bfloat16(dtype):
        wide = (bits.resize(I32) << 16).bitcast(F32)
    else:
        wide = bits.bitcast(_HALF).cast("fpext", F32) if _has_instructions(bits) else _widen_half(bits)
    # A value that is only moved then costs no conversion, and keeps all its bits, even as a signalling NaN.
    if (key := ("narrowed", dtype, wide.text)) not in bits.f.known:
        bits.f.remember(key, bits)
    return wide


def _narrowed(x: Val, dtype: DType) -> Val:
    """The bits of the half nearest to a float32, with ties to even."""
    if (origin := x.f.known.get(("narrowed", dtype, x.text))) is not None:
        return origin
    if is_bfloat16(dtype):
        bits = x.bitcast()
        nearest = bits + 0x7FFF + ((bits >> 16) & 1)
        return (x.ne(x).select(bits | (1 << 22), nearest) >> 16).resize(I16)  # a NaN must not carry into infinity
    return x.cast("fptrunc", _HALF).bitcast(I16) if _has_instructions(x) else _narrow_half(x)


def _widen_half(half: Val) -> Val:
    """The float32 of a float16's bits: move the fields up and rebias the exponent, with subnormals and NaN apart."""
    bits = half.resize(I32)
    size = (bits & 0x7FFF) << 13
    denormal = (size + (_EXPONENT_GAP + (1 << 23))).bitcast(F32) - 2.0**-14
    finite = (size < (1 << 23)).select(denormal.bitcast(), size + _EXPONENT_GAP)
    return ((size >= (31 << 23)).select(size | _INFINITY, finite) | ((bits & 0x8000) << 16)).bitcast(F32)


def _narrow_half(x: Val) -> Val:
    """The bits of the float16 nearest to a float32, with ties to even."""
    bits = x.bitcast()
    size = bits & 0x7FFFFFFF
    # Beside 0.5 the last bit of a float32 is worth the least float16, so the addition rounds.
    denormal = (size.bitcast(F32) + 0.5).bitcast() - (126 << 23)
    normal = (size - _EXPONENT_GAP + 0xFFF + ((size >> 13) & 1)) >> 13
    finite = (size < _EXPONENT_GAP + (1 << 23)).select(denormal, normal.intrinsic("smin", 0x7C00))
    nan = ((size >> 13) & 0x3FF).intrinsic("smax", 1) | 0x7C00
    return ((size > _INFINITY).select(nan, finite) | ((bits >> 16) & 0x8000)).resize(I16)
