"""Operations on each element alone.

Operands have the result's shape, or are scalar constants. There is no promotion and no other
broadcasting: the tracer writes both out. A primitive named after a ufunc means what that ufunc means.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import (
    PRIMITIVES,
    Addend,
    Constant,
    Flags,
    Operand,
    Operands,
    Params,
    Primitive,
    Tangents,
    is_literal,
)
from fusetrace.ir.ops import movement
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import (
    BOOL,
    FLOAT32,
    INEXACT,
    Array,
    ArrayType,
    DType,
    dtype_kind,
    float_limits,
    is_half,
    is_inexact,
    is_supported,
)


class Term:
    """An operand with arithmetic, for writing rules. `x.name(y)` is the primitive `name` of `x` and `y`."""

    def __init__(self, b: Builder, value: Operand) -> None:
        self.b, self.value = b, value

    @property
    def is_complex(self) -> bool:
        """Whether the dtype is."""
        return self.value.dtype.kind == "c"

    def __getattr__(self, name: str) -> Callable[..., "Term"]:
        return lambda *others: self.apply(name, self, *others)

    def apply(self, name: str, *args: "Term | float") -> "Term":
        """A primitive of terms, and of numbers that take this term's dtype."""
        operands = [x.value if isinstance(x, Term) else Constant(x, self.value.dtype) for x in args]
        return Term(self.b, self.b.emit(PRIMITIVES[name], *operands))

    def unless(self, condition: "Term", other: "Term | float") -> "Term":
        """This, but `other` where `condition` holds."""
        return self.apply("select", condition, other, self)

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Term":
        return self.apply("subtract", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("product", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.apply("divide", other, self)

    def __neg__(self) -> "Term":
        return self.apply("negative", self)


# A partial derivative, as a function of the operands and then the result. None is zero everywhere.
Partial = Callable[..., Term] | None


class Elementwise(Primitive):
    """A function of one element of each operand, all of one dtype, whose kind is among `kinds`.

    There is one of the `partials` for each operand. `function` evaluates it, and is by default NumPy's of that name.
    """

    param_names: ClassVar[frozenset[str]] = frozenset()

    def __init__(
        self, name: str, kinds: str, *partials: Partial, function: Callable[..., Any] | None = None, cost: int = 1
    ) -> None:
        super().__init__(name)
        self.kinds, self.partials, self.cost = kinds, partials, cost
        self.function = function or getattr(np, name)

    def infer(self, *operands: Operand, **params: Any) -> ArrayType:
        self.require(len(operands) == len(self.partials), "has the wrong number of operands")
        self.require(params.keys() == self.param_names, "has the wrong parameters")
        shapes = {x.shape for x in operands if not is_literal(x)}
        self.require(len(shapes) <= 1, "operands must have one shape")
        dtype = self.result_dtype(*[x.dtype for x in operands], **params)
        return ArrayType(dtype, shapes.pop() if shapes else ())

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        """The dtype of the result."""
        self.require(len(set(dtypes)) == 1, "operands must have one dtype")
        self.require(dtype_kind(dtypes[0]) in self.kinds, "operands have the wrong kind of dtype")
        return dtypes[0]

    def evaluate(self, *arrays: Array, **params: Any) -> Any:
        return self.function(*arrays, **params)

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand | None:
        point = [*operands, result]
        if is_half(result.dtype) and not isinstance(self, Multiplication | Steered):  # too narrow for a rule's steps
            point = [Constant(x.array, FLOAT32) if isinstance(x, Constant) else cast(b, x, FLOAT32) for x in operands]
            point.append(b.emit(self, *point, **params))
        terms = [Term(b, movement.broadcast_to(b, x, result.shape)) for x in point]
        parts = []
        for tangent, partial in zip(tangents, self.partials):
            if tangent and partial is _one:
                parts.append(tangent)
            elif tangent and partial:
                parts.append(b.emit(scale, tangent, cast(b, partial(*terms).value, result.dtype)))
        return functools.reduce(functools.partial(b.emit, add), parts) if parts else None

    def batch(self, b: Builder, size: Size, operands: Operands, batched: Flags, **params: Any) -> Operand:
        spread = [movement.with_batch(b, size, x, flag or is_literal(x)) for x, flag in zip(operands, batched)]
        return b.emit(self, *spread, **params)


class Signed(Elementwise):
    """A sum of the operands, each with a sign."""

    def __init__(self, name: str, kinds: str, *signs: int) -> None:
        super().__init__(name, kinds, *[_one] * len(signs))
        self.signs = signs

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand:
        present = [(t, sign) for t, sign in zip(tangents, self.signs) if t]
        if len(present) == len(tangents):
            return b.emit(self, *[t for t, _ in present])
        return _signed(b, *present[0])

    def transpose(self, b: Builder, ct: Operand, *_: object) -> list[Addend]:
        return [_signed(b, ct, sign) for sign in self.signs]


class Multiplication(Elementwise):
    """A multiplication. Its derivatives are `scale`."""

    def __init__(self, name: str, kinds: str, function: Callable[..., Any] = np.multiply) -> None:
        super().__init__(name, kinds, lambda x, y, _: y, lambda x, y, _: x, function=function)

    def transpose(self, b: Builder, ct: Operand, xs: Operands, linear: Flags) -> list[Addend]:
        return [b.emit(scale, ct, xs[1 - n]) if linear[n] and not linear[1 - n] else None for n in (0, 1)]


class Division(Elementwise):
    """A division, which is linear in its dividend."""

    def transpose(self, b: Builder, ct: Operand, xs: Operands, linear: Flags) -> list[Addend]:
        if linear[1]:
            return [None, None]
        return [b.emit(scale, ct, (1 / Term(b, movement.broadcast_to(b, xs[1], ct.shape))).value), None]


class Steered(Elementwise):
    """The first operand, with the derivative of the second, or with none if there is no second."""

    is_transient = True

    def expand(self, b: Builder, operands: Operands, params: Params) -> Operands:
        return [movement.broadcast_to(b, operands[0], self.infer(*operands).shape)]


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

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand:
        return b.emit(self, operands[0], *[t or Constant(0, result.dtype) for t in tangents[1:]])

    def transpose(self, b: Builder, ct: Operand, xs: Operands, linear: Flags) -> list[Addend]:
        zero = Constant(0, ct.dtype)
        return [None] * 3 if linear[0] else [None, b.emit(self, xs[0], ct, zero), b.emit(self, xs[0], zero, ct)]


class ConvertParams(Params):
    """The parameters of `convert` and `bitcast`."""

    dtype: DType


class Convert(Elementwise):
    """A cast to `dtype`, as `astype` does it."""

    params_type = ConvertParams
    param_names = frozenset({"dtype"})

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        dtype = ConvertParams(**params).dtype
        self.require(is_supported(dtype), "unknown dtype")
        self.require(dtypes[0].kind != "c" or dtype.kind == "c", "would drop an imaginary part")
        return dtype

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand | None:
        return tangents[0] and cast(b, tangents[0], result.dtype)

    def transpose(self, b: Builder, ct: Operand, xs: Operands, _: Flags, dtype: DType) -> list[Addend]:
        return [cast(b, ct, xs[0].dtype) if is_inexact(xs[0].dtype) and is_inexact(dtype) else None]


class Bitcast(Convert):
    """The same bits, read as another dtype of the same size."""

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        dtype = super().result_dtype(*dtypes, **params)
        self.require(dtype.itemsize == dtypes[0].itemsize, "sizes must agree")
        self.require(BOOL not in (dtype, dtypes[0]), "a bool has no bits")
        self.require("c" not in (dtype.kind, dtypes[0].kind), "a complex number has two parts")
        return dtype


def uniform_value(b: Builder, x: Operand) -> Operand | None:
    """The scalar constant that `x` is a broadcast of, if any."""
    op = b.made_by(x, movement.broadcast)
    return op.operands[0] if op and is_literal(op.operands[0]) else None


def cast(b: Builder, x: Operand, dtype: DType) -> Operand:
    """`x` as `dtype`."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = b.emit(not_equal, x, Constant(0, x.dtype)) if dtype == BOOL else b.emit(PRIMITIVES["real"], x)
    return x if x.dtype == dtype else b.emit(convert, x, dtype=dtype)


def _signed(b: Builder, x: Operand, sign: int) -> Operand:
    return x if sign > 0 else b.emit(negative, x)


def _one(*terms: Term) -> Term:
    """Marks a partial derivative of 1, which needs no multiplication."""
    return terms[0] * 0 + 1


def _share(x: Term, y: Term, result: Term) -> Term:
    """The part of a maximum or minimum that is owed to `x`. A tie is shared equally."""
    return x.apply("select", x.equal(result), x.apply("select", x.equal(y), 0.5, 1), 0)


def _power_by_base(x: Term, y: Term, result: Term) -> Term:
    """`y * x**(y - 1)`. At `0**0` the exponent is made harmless, so that higher orders are finite too."""
    lowered = y - 1
    if uniform_value(y.b, y.value) is None:
        lowered = lowered.unless(y.equal(0).bitwise_and(x.equal(0)), 1)
    return y.scale(x.power(lowered))


def _cosine(side: Term, length: Term) -> Term:
    return side.divide(length.unless(length.equal(0), 1))


def _over_squared_length(part: Term, x: Term, y: Term) -> Term:
    """`part / (x*x + y*y)`, in units of the larger of `x` and `y`, so that no square overflows or underflows."""
    largest = float(float_limits(x.value.dtype).max)
    unit = x.absolute().maximum(y.absolute()).minimum(largest).stop_gradient()  # it cancels
    x, y = x.divide(unit), y.divide(unit)
    return part.divide(unit).divide(x * x + y * y).divide(unit)


def _from_one(x: Term) -> tuple[Term, Term]:
    """`1 - x` and `1 + x`, written so that a zero imaginary part keeps its sign, which picks the side of a cut."""
    return -(x - 1), x - -1


def _arcsin_slope(x: Term) -> Term:
    below, above = _from_one(x)
    return 1 / (below.sqrt() * above.sqrt()) if x.is_complex else 1 / ((1 - x) * above).sqrt()


def _arctanh_slope(x: Term) -> Term:
    return (1 / (1 - x)).divide(x + 1)


def _arctan_slope(x: Term, _: Term) -> Term:
    if x.is_complex:
        return _arctanh_slope(_times_i(x))
    one = Term(x.b, movement.full(x.b, x.value.type, 1))
    return _over_squared_length(one, x, one)


def _complex_tanh_slope(z: Term) -> Term:
    """`1 - tanh(z)**2` would round the real part of a small slope away, and leave the imaginary one."""
    decay = (z.unless(z.real().less(0), -z) * -2).exp()
    return (decay * 4).divide(decay + 1).divide(decay + 1)


def _times_i(z: Term) -> Term:
    return (-z.imag()).complex(z.real())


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
ALL, ALL_NUMBERS = ANY + "c", NUMBERS + "c"  # with the complex numbers

add = Signed("add", ALL, 1, 1)
subtract = Signed("subtract", ALL_NUMBERS, 1, -1)
negative = Signed("negative", ALL_NUMBERS, -1)
multiply = Multiplication("multiply", ALL)
product = Multiplication("product", ALL)  # may be fused with an addition, which `multiply` never is
# Zero where either factor is zero, whatever the other: an unselected branch then adds no NaN to a gradient.
scale = Multiplication("scale", INEXACT, lambda x, y: np.where((x == 0) | (y == 0), 0, x * y))
divide = Division("divide", INEXACT, lambda x, y, z: 1 / y, lambda x, y, z: -(z * (1 / y)), cost=5)
floor_divide = Elementwise("floor_divide", NUMBERS, None, None, cost=20)
remainder = Elementwise("remainder", NUMBERS, _one, lambda x, y, z: -x.floor_divide(y), cost=20)
fmod = Elementwise("fmod", NUMBERS, _one, lambda x, y, z: (z - x).divide(y).rint(), cost=20)
power = Elementwise(
    "power",
    ALL_NUMBERS,
    _power_by_base,
    lambda x, y, z: z * x.unless(x.equal(0), 1).log(),
    function=_integer_safe_power,
    cost=60,
)
maximum = Elementwise("maximum", ANY, _share, lambda x, y, z: _share(y, x, z))
minimum = Elementwise("minimum", ANY, _share, lambda x, y, z: _share(y, x, z))
absolute = Elementwise("absolute", ANY, lambda x, y: x.sign())
sign = Elementwise("sign", NUMBERS, None, cost=5)
copysign = Elementwise("copysign", FLOATS, lambda x, y, z: x.sign() * z.sign(), None)

floor = Elementwise("floor", FLOATS, None)
ceil = Elementwise("ceil", FLOATS, None)
trunc = Elementwise("trunc", FLOATS, None)
rint = Elementwise("rint", FLOATS, None)

sqrt = Elementwise("sqrt", INEXACT, lambda x, y: (1 / y) * 0.5, cost=5)
cbrt = Elementwise("cbrt", FLOATS, lambda x, y: (1 / 3) / (y * y), cost=60)
hypot = Elementwise("hypot", FLOATS, lambda x, y, z: _cosine(x, z), lambda x, y, z: _cosine(y, z), cost=20)
exp = Elementwise("exp", INEXACT, lambda x, y: y, cost=20)
exp2 = Elementwise("exp2", INEXACT, lambda x, y: y * math.log(2), cost=20)
expm1 = Elementwise("expm1", INEXACT, lambda x, y: x.exp(), cost=20)
log = Elementwise("log", INEXACT, lambda x, y: 1 / x, cost=20)
log2 = Elementwise("log2", INEXACT, lambda x, y: (1 / math.log(2)) / x, cost=20)
log10 = Elementwise("log10", INEXACT, lambda x, y: (1 / math.log(10)) / x, cost=60)
log1p = Elementwise("log1p", INEXACT, lambda x, y: 1 / (x + 1), cost=20)
sin = Elementwise("sin", INEXACT, lambda x, y: x.cos(), cost=30)
cos = Elementwise("cos", INEXACT, lambda x, y: -x.sin(), cost=30)
tan = Elementwise("tan", INEXACT, lambda x, y: _complex_tanh_slope(_times_i(x)) if x.is_complex else y * y + 1, cost=60)
arcsin = Elementwise("arcsin", INEXACT, lambda x, y: _arcsin_slope(x), cost=30)
arccos = Elementwise("arccos", INEXACT, lambda x, y: -_arcsin_slope(x), cost=30)
arctan = Elementwise("arctan", INEXACT, _arctan_slope, cost=30)
arctan2 = Elementwise(
    "arctan2",
    FLOATS,
    lambda x, y, z: _over_squared_length(y, x, y),
    lambda x, y, z: -_over_squared_length(x, x, y),
    cost=30,
)
sinh = Elementwise("sinh", INEXACT, lambda x, y: x.cosh(), cost=30)
cosh = Elementwise("cosh", INEXACT, lambda x, y: x.sinh(), cost=20)
tanh = Elementwise("tanh", INEXACT, lambda x, y: _complex_tanh_slope(x) if x.is_complex else 1 - y * y, cost=20)
arcsinh = Elementwise(
    "arcsinh", INEXACT, lambda x, y: _arcsin_slope(_times_i(x)) if x.is_complex else 1 / x.hypot(1), cost=60
)
arccosh = Elementwise("arccosh", INEXACT, lambda x, y: 1 / ((x - 1).sqrt() * (x - -1).sqrt()), cost=60)
arctanh = Elementwise("arctanh", INEXACT, lambda x, y: _arctanh_slope(x), cost=60)
erf = Elementwise(
    "erf", FLOATS, lambda x, y: (-(x * x)).exp() * (2 / math.sqrt(math.pi)), function=_special("erf"), cost=30
)
erfc = Elementwise(
    "erfc", FLOATS, lambda x, y: (-(x * x)).exp() * (-2 / math.sqrt(math.pi)), function=_special("erfc"), cost=60
)

bitwise_and = Elementwise("bitwise_and", BITS, None, None)
bitwise_or = Elementwise("bitwise_or", BITS, None, None)
bitwise_xor = Elementwise("bitwise_xor", BITS, None, None)
invert = Elementwise("invert", BITS, None)
left_shift = Elementwise("left_shift", INTEGERS, None, None)
right_shift = Elementwise("right_shift", INTEGERS, None, None)
gcd = Elementwise("gcd", INTEGERS, None, None, cost=60)
count_bits = Elementwise("count_bits", "u", None, function=lambda x: np.bitwise_count(x).astype(x.dtype))

equal = Comparison("equal", ALL, None, None)
not_equal = Comparison("not_equal", ALL, None, None)
less = Comparison("less", ANY, None, None)
less_equal = Comparison("less_equal", ANY, None, None)

select = Select("select", ALL, None, None, None, function=np.where)
convert = Convert("convert", ALL, None, function=lambda x, dtype: x.astype(dtype))
bitcast = Bitcast("bitcast", NUMBERS, None, function=lambda x, dtype: x.view(dtype))
stop_gradient = Steered("stop_gradient", ALL, None, function=lambda x: x)
graft = Steered("graft", INEXACT, None, _one, function=lambda x, y: np.broadcast_arrays(x, y)[0])
