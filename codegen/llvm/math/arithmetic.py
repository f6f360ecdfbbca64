"""The LLVM code of each elementwise primitive, for any number of lanes, with NumPy's corner cases."""

import functools
import operator
from collections.abc import Callable, Sequence

from fusetrace.codegen.llvm.builder import I1, Type, Val
from fusetrace.codegen.llvm.math import conversions, vector_math
from fusetrace.codegen.llvm.math.libm import call_libm
from fusetrace.codegen.llvm.math.power import power
from fusetrace.codegen.target import Target
from fusetrace.ir.graph import Primitive
from fusetrace.ir.ops.random import philox
from fusetrace.ir.types import DType, dtype_kind, is_float

Rules = dict[str, Callable[..., Val]]


def compute(primitive: Primitive, args: Sequence[Val], source: DType, result: DType, target: Target) -> Val:
    """`primitive` of `args`, the last of which has the dtype `source`."""
    name = primitive.name
    if name in ("convert", "bitcast"):
        return (conversions.convert if name == "convert" else conversions.bitcast)(args[0], source, result)
    if not is_float(source) or name in _COMMON:
        return RULES[dtype_kind(source)][name](*args)
    value = power(args[0], args[1], target.has_fma) if name == "power" else RULES["f"][name](*args)
    return conversions.rounded(value, result)


def _intrinsic(name: str) -> Callable[..., Val]:
    return lambda x, *others: x.intrinsic(name, *others)


def _instruction(name: str, result: Type | None = None) -> Callable[..., Val]:
    return lambda x, y: x.binary(name, y, result)


def _float_divmod(x: Val, y: Val) -> tuple[Val, Val]:
    """Python's `divmod`, which starts from the exact remainder."""
    rest = call_libm("fmod", x, y)
    wraps = rest.ne(0) & ((y < 0) ^ (rest < 0))
    quotient = (x - rest) / y - wraps.select(1, x.like(0))
    floor = quotient.intrinsic("floor")
    floor = (quotient - floor > 0.5).select(floor + 1, floor)
    floor = quotient.eq(0).select(x.like(0).intrinsic("copysign", x / y), floor)
    remainder = rest.eq(0).select(x.like(0).intrinsic("copysign", y), wraps.select(rest + y, rest))
    return y.eq(0).select(x / y, floor), remainder


def _signed_divmod(x: Val, y: Val) -> tuple[Val, Val]:
    """Floor division, which gives 0 for a divisor of 0, and wraps for the least integer over -1."""
    rest = _signed_fmod(x, y)
    wraps = rest.ne(0) & ((rest ^ y) < 0)
    quotient = x.binary("sdiv", _safe_divisor(y)) - wraps.resize(x.type)
    return y.eq(0).select(0, y.eq(-1).select(-x, quotient)), wraps.select(rest + y, rest)


def _signed_fmod(x: Val, y: Val) -> Val:
    return x.binary("srem", _safe_divisor(y))


def _safe_divisor(y: Val) -> Val:
    """A constant stays one, so that LLVM can divide by multiplying."""
    if y.number is not None:
        return y.like(1) if y.number in (0, -1) else y
    return (y.eq(0) | y.eq(-1)).select(1, y)


def _unsigned_division(instruction: str) -> Callable[[Val, Val], Val]:
    def divide(x: Val, y: Val) -> Val:
        if y.number:
            return x.binary(instruction, y)
        return y.eq(0).select(0, x.binary(instruction, y.eq(0).select(1, y)))

    return divide


def _shift(instruction: str) -> Callable[[Val, Val], Val]:
    """A count past the width shifts everything out, where LLVM's result would be poison."""

    def shift(x: Val, count: Val) -> Val:
        if count.number is not None and 0 <= count.number < x.type.bits:
            return x.binary(instruction, count)
        shifted = x.binary(instruction, count.intrinsic("umin", x.type.bits - 1))
        return shifted if instruction == "ashr" else count.binary("icmp ult", x.type.bits, I1).select(shifted, 0)

    return shift


def _until_zero(state: list[Val], step: Callable[..., list[Val]]) -> Val:
    """The first value of `state`, after repeating `step` until the last is zero in every lane."""
    lanes = max(x.type.lanes for x in state)
    f = state[0].f
    variables = [f.variable(x.spread(lanes)) for x in state]
    with f.forever():
        values = [variable.get() for variable in variables]
        f.leave_if(~values[-1].ne(0).any())
        for variable, value in zip(variables, step(*values)):
            variable.set(value)
    return variables[0].get()


def _integer_power(x: Val, y: Val) -> Val:
    def step(result: Val, base: Val, left: Val) -> list[Val]:
        return [(left & 1).ne(0).select(result * base, result), base * base, left >> 1]

    return _until_zero([x.like(1), x, y], step)


def _gcd(x: Val, y: Val) -> Val:
    return _until_zero([x, y], lambda a, b: [b.eq(0).select(a, b), _unsigned_division("urem")(a, b)])


def _signed_abs(x: Val) -> Val:
    return x.intrinsic("abs", extra="i1 false")


_COMMON: Rules = {"select": Val.select, "equal": Val.eq, "not_equal": Val.ne}
_ORDERED: Rules = {"less": operator.lt, "less_equal": operator.le}
_RING: Rules = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "product": operator.mul,
    "negative": operator.neg,
}
_BITS: Rules = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}
_UNSIGNED_ORDER: Rules = {
    "less": _instruction("icmp ult", I1),
    "less_equal": _instruction("icmp ule", I1),
    "absolute": lambda x: x,
}
_BOOL: Rules = {
    "add": operator.or_,
    "maximum": operator.or_,
    "multiply": operator.and_,
    "product": operator.and_,
    "minimum": operator.and_,
}
_UNSIGNED: Rules = {
    "floor_divide": _unsigned_division("udiv"),
    "remainder": _unsigned_division("urem"),
    "fmod": _unsigned_division("urem"),
    "power": _integer_power,
    "maximum": _intrinsic("umax"),
    "minimum": _intrinsic("umin"),
    "sign": lambda x: x.intrinsic("umin", 1),
    "left_shift": _shift("shl"),
    "right_shift": _shift("lshr"),
    "gcd": _gcd,
    "philox_low": lambda *words: philox(*words)[0],
    "philox_high": lambda *words: philox(*words)[1],
    "count_bits": _intrinsic("ctpop"),
}
_SIGNED: Rules = {
    "floor_divide": lambda x, y: _signed_divmod(x, y)[0],
    "remainder": lambda x, y: _signed_divmod(x, y)[1],
    "fmod": _signed_fmod,
    "power": lambda x, y: _integer_power(x, y.intrinsic("smax", 0)),
    "maximum": _intrinsic("smax"),
    "minimum": _intrinsic("smin"),
    "absolute": _signed_abs,
    "sign": lambda x: x.intrinsic("smin", 1).intrinsic("smax", -1),
    "left_shift": _shift("shl"),
    "right_shift": _shift("ashr"),
    "gcd": lambda x, y: _gcd(_signed_abs(x), _signed_abs(y)),
}
# The functions that have vector code in `vector_math`, and those that call the C library for each lane.
_OWN = "exp exp2 expm1 log log2 log1p sinh cosh tanh erf sin cos arcsin arccos arctan arctan2 hypot"
_LIBM = "fmod cbrt log10 tan arcsinh arccosh arctanh erfc"
_FLOAT: Rules = {
    # LLVM fuses a multiplication and an addition only if both allow it, and `multiply` does not.
    "add": _instruction("fadd contract"),
    "subtract": _instruction("fsub contract"),
    "product": _instruction("fmul contract"),
    "divide": operator.truediv,
    "floor_divide": lambda x, y: _float_divmod(x, y)[0],
    "remainder": lambda x, y: _float_divmod(x, y)[1],
    # The inner select is one instruction that gives `y` if either is NaN.
    "maximum": lambda x, y: x.ne(x).select(x, (x > y).select(x, y)),
    "minimum": lambda x, y: x.ne(x).select(x, (x < y).select(x, y)),
    "absolute": _intrinsic("fabs"),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x + 0.0)),
    "rint": _intrinsic("roundeven"),
    **{name: _intrinsic(name) for name in ("copysign", "floor", "ceil", "trunc", "sqrt")},
    **{name: getattr(vector_math, name) for name in _OWN.split()},
    **{name: functools.partial(call_libm, name.replace("arc", "a")) for name in _LIBM.split()},
}

# By the kind of the operands' dtype.
RULES: dict[str, Rules] = {
    "b": _COMMON | _BITS | _UNSIGNED_ORDER | _BOOL,
    "u": _COMMON | _RING | _BITS | _UNSIGNED_ORDER | _UNSIGNED,
    "i": _COMMON | _RING | _BITS | _ORDERED | _SIGNED,
    "f": _COMMON | _RING | _ORDERED | _FLOAT,
}
