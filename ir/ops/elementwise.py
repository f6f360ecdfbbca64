"""Operations on each element alone.

Operands have the result's shape, or are scalar constants. There is no promotion and no other
broadcasting: the tracer writes both out. A primitive named after a ufunc means what that ufunc means.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Operand, Primitive, is_literal
from fusetrace.ir.ops import movement
from fusetrace.ir.types import BOOL, DTYPE_NAMES, Array, ArrayType, DType


class Elementwise(Primitive):
    """The family. `kinds` are the dtype kinds that it takes; all operands have one dtype."""

    def __init__(self, name: str, arity: int, kinds: str, function: Callable[..., Any] | None = None) -> None:
        super().__init__(name)
        self.arity, self.kinds = arity, kinds
        self.function = function or getattr(np, name)

    def infer(self, *operands: Operand, **params: Any) -> ArrayType:
        self.require(len(operands) == self.arity, f"takes {self.arity} operands")
        shapes = {x.shape for x in operands if not is_literal(x)}
        self.require(len(shapes) <= 1, "operands must have one shape")
        dtype = self.result_dtype(*[x.dtype for x in operands], **params)
        return ArrayType(dtype, shapes.pop() if shapes else ())

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        """The dtype of the result."""
        self.require(len(set(dtypes)) == 1, "operands must have one dtype")
        self.require(dtypes[0].kind in self.kinds, "operands have the wrong kind of dtype")
        return dtypes[0]

    def evaluate(self, *arrays: Array, **params: Any) -> Any:
        return self.function(*arrays, **params)

    def simplify(self, b: Builder, *operands: Operand, **params: Any) -> Operand | None:
        bare = [uniform_value(b, x) or x for x in operands]
        if any(new is not old for new, old in zip(bare, operands)):
            shape = self.infer(*operands, **params).shape
            return movement.broadcast_to(b, b.emit(self, *bare, **params), shape)
        return self.shortcut(b, *operands, **params)

    def shortcut(self, b: Builder, *operands: Any, **params: Any) -> Operand | None:
        """An identity of this primitive that holds for every value, NaN and -0.0 included."""
        return None


class Arithmetic(Elementwise):
    """A binary operation for which `x op neutral` is exactly `x`."""

    def __init__(self, name: str, kinds: str, neutral: float, commutes: bool = False) -> None:
        super().__init__(name, 2, kinds)
        self.neutral, self.commutes = neutral, commutes

    def shortcut(self, b: Builder, x: Operand, y: Operand) -> Operand | None:
        if is_literal(y) and y.key == Constant(self.neutral, y.dtype).key:
            return x
        if self.commutes and is_literal(x) and x.key == Constant(self.neutral, x.dtype).key:
            return y
        return None


class Comparison(Elementwise):
    """A binary operation that gives bools."""

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        super().result_dtype(*dtypes)
        return BOOL


class Select(Elementwise):
    """`select(condition, if_true, if_false)`."""

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        self.require(dtypes[0] == BOOL, "the condition must be bool")
        return super().result_dtype(*dtypes[1:])

    def shortcut(self, b: Builder, condition: Operand, x: Operand, y: Operand) -> Operand | None:
        if isinstance(condition, Constant) and is_literal(condition):
            return movement.broadcast_to(b, x if condition.array else y, x.shape or y.shape)
        return None


class Convert(Elementwise):
    """A cast to `dtype`, as `astype` does it."""

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        dtype: DType = params["dtype"]
        self.require(dtype in DTYPE_NAMES, "unknown dtype")
        return dtype

    def shortcut(self, b: Builder, x: Operand, dtype: DType) -> Operand | None:
        return x if x.dtype == dtype else None


class Bitcast(Convert):
    """The same bits, read as another dtype of the same size."""

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        dtype = super().result_dtype(*dtypes, **params)
        self.require(dtype.itemsize == dtypes[0].itemsize, "sizes must agree")
        self.require(BOOL not in (dtype, dtypes[0]), "a bool has no bits")
        return dtype


def uniform_value(b: Builder, x: Operand) -> Operand | None:
    """The scalar constant that `x` is a broadcast of, if any."""
    op = b.made_by(x, movement.broadcast)
    return op.operands[0] if op and is_literal(op.operands[0]) else None


def cast(b: Builder, x: Operand, dtype: DType) -> Operand:
    """`x` as `dtype`."""
    return x if x.dtype == dtype else b.emit(convert, x, dtype=dtype)


def _special(name: str) -> Callable[[Array], Array]:
    """A function that NumPy lacks: SciPy's if the user has loaded it, else Python's, which is slower."""

    def function(x: Array) -> Array:
        scalar_loop = np.vectorize(getattr(math, name), otypes=[np.float64])
        return np.asarray(getattr(sys.modules.get("scipy.special"), name, scalar_loop)(x), x.dtype)

    return function


def _integer_safe_power(x: Array, y: Array) -> Any:
    """`np.power`, but total: the tracer emits its own check for a negative integer exponent."""
    return np.power(x, np.maximum(y, 0) if y.dtype.kind == "i" else y)


ANY, NUMBERS, INTEGERS, BITS, FLOATS = "biuf", "iuf", "iu", "biu", "f"

add = Arithmetic("add", ANY, -0.0, commutes=True)
subtract = Arithmetic("subtract", NUMBERS, 0.0)
multiply = Arithmetic("multiply", ANY, 1, commutes=True)
divide = Arithmetic("divide", FLOATS, 1)
floor_divide = Elementwise("floor_divide", 2, NUMBERS)
remainder = Elementwise("remainder", 2, NUMBERS)
fmod = Elementwise("fmod", 2, NUMBERS)
power = Elementwise("power", 2, NUMBERS, _integer_safe_power)
maximum = Elementwise("maximum", 2, ANY)
minimum = Elementwise("minimum", 2, ANY)
negative = Elementwise("negative", 1, NUMBERS)
absolute = Elementwise("absolute", 1, ANY)
sign = Elementwise("sign", 1, NUMBERS)
copysign = Elementwise("copysign", 2, FLOATS)

floor = Elementwise("floor", 1, FLOATS)
ceil = Elementwise("ceil", 1, FLOATS)
trunc = Elementwise("trunc", 1, FLOATS)
rint = Elementwise("rint", 1, FLOATS)

sqrt = Elementwise("sqrt", 1, FLOATS)
cbrt = Elementwise("cbrt", 1, FLOATS)
hypot = Elementwise("hypot", 2, FLOATS)
exp = Elementwise("exp", 1, FLOATS)
exp2 = Elementwise("exp2", 1, FLOATS)
expm1 = Elementwise("expm1", 1, FLOATS)
log = Elementwise("log", 1, FLOATS)
log2 = Elementwise("log2", 1, FLOATS)
log10 = Elementwise("log10", 1, FLOATS)
log1p = Elementwise("log1p", 1, FLOATS)
sin = Elementwise("sin", 1, FLOATS)
cos = Elementwise("cos", 1, FLOATS)
tan = Elementwise("tan", 1, FLOATS)
arcsin = Elementwise("arcsin", 1, FLOATS)
arccos = Elementwise("arccos", 1, FLOATS)
arctan = Elementwise("arctan", 1, FLOATS)
arctan2 = Elementwise("arctan2", 2, FLOATS)
sinh = Elementwise("sinh", 1, FLOATS)
cosh = Elementwise("cosh", 1, FLOATS)
tanh = Elementwise("tanh", 1, FLOATS)
arcsinh = Elementwise("arcsinh", 1, FLOATS)
arccosh = Elementwise("arccosh", 1, FLOATS)
arctanh = Elementwise("arctanh", 1, FLOATS)
erf = Elementwise("erf", 1, FLOATS, _special("erf"))
erfc = Elementwise("erfc", 1, FLOATS, _special("erfc"))

bitwise_and = Elementwise("bitwise_and", 2, BITS)
bitwise_or = Elementwise("bitwise_or", 2, BITS)
bitwise_xor = Elementwise("bitwise_xor", 2, BITS)
invert = Elementwise("invert", 1, BITS)
left_shift = Elementwise("left_shift", 2, INTEGERS)
right_shift = Elementwise("right_shift", 2, INTEGERS)
gcd = Elementwise("gcd", 2, INTEGERS)
count_bits = Elementwise("count_bits", 1, "u", lambda x: np.bitwise_count(x).astype(x.dtype))

equal = Comparison("equal", 2, ANY)
not_equal = Comparison("not_equal", 2, ANY)
less = Comparison("less", 2, ANY)
less_equal = Comparison("less_equal", 2, ANY)

select = Select("select", 3, ANY, np.where)
convert = Convert("convert", 1, ANY, lambda x, dtype: x.astype(dtype))
bitcast = Bitcast("bitcast", 1, NUMBERS, lambda x, dtype: x.view(dtype))
