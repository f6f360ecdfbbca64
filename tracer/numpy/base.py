"""What every NumPy function needs: taking in array-likes, promotion, broadcasting and `out=`."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusetrace.ir.errors import TracingError
from fusetrace.ir.graph import Constant, Operand, Primitive, is_literal
from fusetrace.ir.ops import checks, elementwise, movement
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.sizes import Poly, Shape, Size
from fusetrace.ir.types import FLOAT32, INT64, LARGEST, UINT64, DType, canonical, dtype_kind, is_half, is_supported
from fusetrace.tracer.array import PYTHON_TYPES, Tracer, VaryingSize, as_number, new
from fusetrace.tracer.concrete import NoValueError, evaluate, is_knowable
from fusetrace.tracer.lengths import bound_size, broadcast, common_size, conform, stretches, widest
from fusetrace.tracer.numpy.dispatch import UnsupportedError, has_tracers
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Axis, Casting, DTypeLike, Numeric, Out, tnp
from fusetrace.tracer.sizes import resolve
from fusetrace.tracer.trace import OUTSIDE, Storage, current


def supported(dtype: DTypeLike | None) -> DType:
    """`dtype` in native byte order, if it can be traced."""
    return _supported(np.dtype(dtype))


@functools.cache
def _supported(dtype: DType) -> DType:
    if not is_supported(result := canonical(dtype)):
        raise UnsupportedError(f"with dtype {result}")
    return result


def lift(x: ArrayLike) -> Tracer:
    """`x` as a traced array. A plain one is taken as it is now."""
    if isinstance(x, Tracer):
        return x
    if type(x) is Poly:
        return lift(as_number(x))
    if isinstance(x, list | tuple) and has_tracers(x):
        return tnp.stack([lift(item) for item in x])
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise UnsupportedError(f"with a {type(x).__name__}")
    array = np.asarray(x)
    array = np.asarray(array, supported(array.dtype))
    if not isinstance(x, np.ndarray):
        return new(current().snapshot(array))
    return Tracer(Storage(OUTSIDE, array, array.strides))


def is_python_number(x: object) -> bool:
    """Whether `x` is a Python number or stands for one, and so adapts to the other operand's dtype."""
    return x.form == "python" if isinstance(x, Tracer) else type(x) in (bool, int, float, complex)


def is_plain_number(x: object) -> TypeGuard[float]:
    """Whether `x` is a Python number that is not traced. NumPy's subclasses, such as `np.float64`, are not."""
    return type(x) in (bool, int, float, complex)


def lift_unless_number(x: ArrayLike) -> Numeric:
    """`lift(x)`, unless `x` is a Python number, which must go on promoting weakly."""
    return x if is_plain_number(x) else lift(x)


def result_type(*xs: ArrayLike) -> DType:
    """The dtype that `xs` promote to."""

    def model(x: ArrayLike) -> DType | complex:
        if isinstance(x, Tracer):
            return promotes_as(x)
        return type(x)() if is_plain_number(x) else lift(x).dtype

    return supported(np.result_type(*map(model, xs)))


def promotes_as(x: Tracer) -> DType | complex:
    """What `np.result_type` takes in place of `x`: its dtype, or a Python number of its type."""
    model: DType | complex = PYTHON_TYPES[dtype_kind(x.dtype)]() if x.form == "python" else x.dtype
    return model


def working_dtype(dtype: DType) -> DType:
    """The dtype in which to add up `dtype`. That is float32 for float16, as in NumPy, and for bfloat16."""
    return FLOAT32 if is_half(dtype) else dtype


def cast(x: ArrayLike, dtype: DType) -> Tracer:
    """`x` as a traced array of `dtype`, which is `x` itself if it is one. A Python int must fit."""
    x = as_number(x)
    if type(x) in (bool, int, float, complex):
        with np.errstate(over="ignore"):
            return new(Constant(x, dtype))
    x = lift(x)
    if x.dtype == dtype and x.form != "python":
        return x
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        _warn_of_lost_part(x)
    if x.form == "python" and x.dtype == INT64 and dtype.kind in "iu" and dtype != INT64:
        wide, limits = new(x.read()), np.iinfo(dtype)
        fits = (wide >= limits.min) & (wide <= limits.max)
        check(fits, OverflowError, f"Python integer {{}} out of bounds for {dtype}", wide)
    return new(elementwise.cast(current(), x.read(), dtype), x.is_ordered)


def _warn_of_lost_part(x: Tracer) -> None:
    if x.form == "python":
        raise TypeError("a Python complex cannot become a real number; take its .real")
    message, source = "Casting complex values to real discards the imaginary part", current().source
    warnings.warn_explicit(message, np.exceptions.ComplexWarning, *((source.file, source.line) if source else ("", 0)))


def real_only(*xs: Tracer) -> None:
    """Refuse complex arrays."""
    if any(x.dtype.kind == "c" for x in xs):
        raise UnsupportedError("with complex numbers")


def apply(primitive: Primitive, *xs: Tracer, **params: object) -> Tracer:
    """A primitive's result, as a new array."""
    value = current().emit(primitive, *[x.read() for x in xs], **params)
    return new(value, all(x.is_ordered for x in xs))


def each(primitive: Primitive, *xs: Tracer) -> Tracer:
    """An elementwise primitive of arrays that broadcast together."""
    if isinstance(primitive, elementwise.Elementwise) and "c" not in primitive.kinds:
        real_only(*xs)
    trace, shape = current(), broadcast_shapes(*[x.array_type.shape for x in xs])
    operands = [x if is_literal(x) else broadcast(trace, x, shape) for x in map(Tracer.read, xs)]
    return new(trace.emit(primitive, *operands), all(x.is_ordered for x in xs))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` stretch to. With local sizes, it is stretching that checks them."""
    if len(distinct := set(shapes) - {()}) == 1 and Poly not in map(type, only_shape := distinct.pop()):
        return only_shape
    result: list[Size] = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        if Poly in map(type, sizes):
            sizes = [size for size in map(resolve, sizes) if size != 1]
        length = widest(sizes)
        if not all(stretches(size, length) for size in sizes):
            raise ValueError(f"operands could not be broadcast together with shapes {' '.join(map(str, shapes))}")
        result.append(length)
    return tuple(map(resolve, result) if Poly in map(type, result) else result)


def broadcasts_to(shape: Shape, to: Shape) -> bool:
    """Whether an array of `shape` can be stretched to the shape `to`."""
    return len(shape) <= len(to) and all(map(stretches, reversed(shape), reversed(to)))


def matched(message: str, *parts: tuple[Tracer, Sequence[int]]) -> list[Tracer]:
    """Arrays, each with some axes that must have the sizes of the others'. If not, that is ValueError(message).

    Local sizes that are not proved equal are checked by the program, and the arrays come back with the simplest.
    """
    shapes = [[x.array_type.shape[axis] for axis in axes] for x, axes in parts]
    if all(shape == shapes[0] for shape in shapes):
        return [x for x, _ in parts]
    common: Sequence[Size] = shapes[0]
    for shape in shapes[1:]:
        sizes = [size for size in map(common_size, common, shape) if size is not None]
        if not len(sizes) == len(shape) == len(common):
            raise ValueError(message)
        common = sizes
    return [_with_sizes(x, {axis % x.ndim: size for axis, size in zip(axes, common)}, message) for x, axes in parts]


def alike(message: str, *xs: Tracer) -> list[Tracer]:
    """`matched`, for all axes."""
    return matched(message, *[(x, range(x.ndim)) for x in xs])


def _with_sizes(x: Tracer, sizes: dict[int, Size], message: str) -> Tracer:
    own = tuple(map(resolve, x.array_type.shape))
    shape = tuple(resolve(sizes.get(axis, size)) for axis, size in enumerate(own))
    return x if shape == own else new(conform(current(), x.read(), shape, message), x.is_ordered)


def stretch(x: Tracer, shape: Shape) -> Operand:
    """The value of `x`, to be assigned to an array of `shape`."""
    own = x.array_type.shape
    extra = max(0, len(own) - len(shape))  # leading axes, which assignment drops if their size is 1
    if not all(map(stretches, reversed(own), (*reversed(shape), *[1] * extra))):
        raise ValueError(f"could not broadcast input array from shape {own} into shape {shape}")
    trace, value = current(), x.read()
    if extra:
        value = movement.reshape_to(trace, broadcast(trace, value, (*[1] * extra, *own[extra:])), own[extra:])
    return broadcast(trace, value, shape)


def destination(out: object) -> Tracer:
    """`out`, which is about to be written, and so must be traced."""
    if isinstance(out, Tracer):
        return out
    if not isinstance(out, np.ndarray):
        raise TypeError("return arrays must be of ArrayType")
    raise TracingError(
        "cannot write a traced value into a plain array that the trace does not know, such as one from a cache "
        "or a library. Use `a = a + b` in place of `a += b`, or make the array yours first with `np.array(a)`.",
        current().source,
    )


def deliver(result: Tracer, out: Out | tuple[Out, ...], casting: Casting = "same_kind") -> Tracer:
    """`result`, or `out` once it holds it."""
    if out is None:
        return result
    target = destination(out[0] if type(out) is tuple else out)
    message = f"the output has shape {target.shape}, and the result has shape {result.shape}"
    if target.ndim != result.ndim or None in map(common_size, target.shape, result.shape):
        raise ValueError(message)
    check_cast(result.dtype, target.dtype, casting)
    target.write(conform(current(), cast(result, target.dtype).read(), target.shape, message))
    return target


def check_cast(source: DType, result: DType, casting: Casting) -> None:
    """Refuse what the `casting` rule forbids."""
    if not np.can_cast(source, result, casting):
        raise TypeError(f"Cannot cast array data from {source!r} to {result!r} according to the rule {casting!r}")


def check(ok: Tracer, error: type[Exception], message: str, detail: ArrayLike = 0) -> None:
    """Make the program raise `error` unless the scalar `ok` holds. `{}` in `message` is the integer `detail`."""
    current().apply(
        checks.check, [ok.read(), cast(detail, INT64).read()], CheckParams(error=error.__name__, message=message)
    )


def as_array(x: Tracer) -> Tracer:
    """`x` as an ndarray, even if it has no axes."""
    return x if x.form == "array" else x.through(None)


def copied(x: Tracer, ordered: bool = True) -> Tracer:
    """A new ndarray with the contents of `x`."""
    return new(x.read(), ordered, "array")


def plain(x: object) -> Any:
    """An argument that shapes the result, with each traced part replaced by its value, or by its size if it varies.

    It keeps its form, be that a number, an array or nested lists, so only the caller knows its type.
    """
    if isinstance(x, VaryingSize):
        return x.count
    if isinstance(x, Tracer):
        return x.value("a size, axis or count", "Pass it as a Python int, whose value tracing can read.")[()]
    return type(x)(map(plain, x)) if type(x) is list or type(x) is tuple else x


def is_integer(x: Tracer) -> bool:
    """Whether Python takes `x` where it needs an integer."""
    return not x.ndim and (x.dtype.kind in "iu" or (x.dtype.kind, x.form) == ("b", "python"))


def known_integer(x: object) -> Size | Tracer:
    """An integer argument as a size, unless it depends on data: then it stays the traced number that it is.

    A value that can be known, such as an element of a captured array, is revealed, and the trace rests on it.
    """
    if not isinstance(x, Tracer) or isinstance(x, VaryingSize) or x.is_concrete or not is_integer(x):
        return size_argument(x)
    try:
        return int(evaluate(current(), x.read())) if is_knowable(current(), x.read()) else x
    except NoValueError:
        return x


def saturated(x: Size | Tracer) -> Tracer:
    """An integer as an int64. One that is too large for that becomes `LARGEST`, which no size exceeds."""
    if isinstance(x, Tracer) and x.dtype == UINT64:
        x = tnp.minimum(x, LARGEST)
    return cast(x, INT64)


def size_from_data(x: Tracer, name: str = "n") -> Size:
    """`max(x, 0)` as a size, for a traced integer `x`. Equal values give one symbol."""
    owner, value = x.storage.trace, x.storage.value
    if value and x.form != "array" and x.dtype == INT64 and owner.is_open and owner.root is current().root:
        # A number never changes. So it is bound where it was made, and all the loops that use it share the symbol.
        return bound_size(value, name, owner=owner)
    return bound_size(saturated(x).read(), name)


def shape_argument(shape: object) -> Shape:
    """A shape given as one size or as a sequence."""
    given = plain(shape)
    is_sequence = isinstance(given, list | tuple) or (type(given) is not Poly and np.ndim(given))
    return tuple(map(size_argument, given if is_sequence else [given]))


def shape_to_make(shape: object) -> Shape:
    """As `shape_argument`, for a new array, whose sizes may also come from data."""
    given = shape if type(shape) in (list, tuple) else [shape] if isinstance(shape, Tracer) and not shape.ndim else None
    return shape_argument(shape if given is None else list(map(length_to_make, given)))  # type: ignore[call-overload]


def length_to_make(length: object, message: str = "negative dimensions are not allowed") -> Size:
    """As `size_argument`, but one that comes from data is bound, and checked to be not negative."""
    known = known_integer(length)
    if not isinstance(known, Tracer):
        return known
    check(known >= 0, ValueError, message, known)
    return size_from_data(known)


def size_argument(size: object) -> Size:
    """One size, which may vary."""
    size = plain(size)
    return resolve(size) if type(size) is Poly else operator.index(size)


def axes_argument(axis: Axes | None, ndim: int) -> tuple[int, ...]:
    """Axes given as one, as a sequence, or as None for all."""
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(plain(axis), ndim)


def axis_argument(axis: object, ndim: int) -> int:
    """One axis."""
    return axes_argument(operator.index(plain(axis)), ndim)[0]


def flattened_or_axis(a: Tracer, axis: Axis | None) -> tuple[Tracer, int]:
    """An array and the axis to work along, where None stands for the only axis of the flattened array."""
    return (a.flatten(), 0) if axis is None else (a, axis_argument(axis, a.ndim))


def along(axis: int, index: object) -> tuple[object, ...]:
    """The index that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def iota(size: Size, axis: int = 0, ndim: int = 1) -> Tracer:
    """`np.arange(size)` along one of `ndim` axes, which takes no memory."""
    trace = current()
    shape = tuple(size if a == axis else 1 for a in range(ndim))
    return new(movement.reshape_to(trace, trace.emit(movement.iota, size=size), shape))


def only(name: str, value: object, allowed: Sequence[object]) -> None:
    """Refuse the values of an argument that have no traced version."""
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in allowed):
        raise UnsupportedError(f"with {name}={value!r}")
