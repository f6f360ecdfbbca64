"""Reading and writing through an index.

`select` parts an index into a view and index arrays. Integers, slices, None and traced scalars make the view, as
in NumPy's basic indexing. Arrays of integers and masks then gather from the view or scatter into it, as in advanced
indexing:

    x[1:, i]        the view x[1:, i], even if `i` is traced. It needs no check if `i` is proved to be in range
    x[1:, rows]     the view x[1:, :], of which `rows` picks along axis 1
    x[1:, mask]     the view x[1:] with the mask's axes as one, along which the positions where it holds pick
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias, TypeGuard

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.ir.graph import Operand
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.ops.indexing import Span
from fusetrace.ir.sizes import Poly, Shape, Size, product
from fusetrace.ir.types import BOOL, INT64, ArrayType, is_float, is_inexact
from fusetrace.tracer.array import Tracer, VaryingSize, new
from fusetrace.tracer.numpy.base import (
    along,
    as_array,
    axis_argument,
    broadcast_shapes,
    cast,
    check,
    deliver,
    destination,
    flattened_or_axis,
    iota,
    lift,
    only,
    result_type,
    stretch,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, has_tracers, implements
from fusetrace.tracer.numpy.masks import is_left_to_program, positions, require_fit
from fusetrace.tracer.numpy.slicing import span_of
from fusetrace.tracer.numpy.typed import ArrayLike, Axis, Out, tnp
from fusetrace.tracer.numpy.ufuncs import serial
from fusetrace.tracer.numpy.ufuncs.calls import METHODS
from fusetrace.tracer.sizes import at_least, is_local, proves, resolve
from fusetrace.tracer.trace import current
from fusetrace.tracer.views import Picked, Reshaped, Sliced

_NOT_AN_INDEX = "only integers, slices, ellipsis, None and integer or boolean arrays are valid indices"

# One part of an index. A bool adds an axis of size 0 or 1, and a `Tracer` holds integers or is a mask.
Entry: TypeAlias = Tracer | Size | slice | EllipsisType | None


@dataclass
class Subscript:
    """What an index means: a view, of which `arrays` pick along some axes."""

    view: Tracer
    arrays: dict[int, Tracer]  # by the axis of the view
    position: int  # where the arrays' shape goes among the view's other axes
    is_element: bool  # whether NumPy gives a scalar, and not a view with no axes

    @property
    def picked_shape(self) -> Shape:
        """The shape that the index arrays broadcast to."""
        try:
            return broadcast_shapes(*[array.shape for array in self.arrays.values()])
        except ValueError:
            shapes = " ".join(str(array.shape) for array in self.arrays.values())
            raise IndexError(
                f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
            ) from None

    def gather(self) -> Tracer:
        """The chosen elements, as a new array."""
        indices, lead = self._indices(), range(len(self.picked_shape))
        value = current().emit(indexing.gather, self.view.read(), *indices, axes=tuple(self.arrays))
        result = new(value, self.view.is_ordered and list(self.arrays) == list(range(len(self.arrays))))
        return tnp.moveaxis(result, lead, [self.position + axis for axis in lead]) if self.position and lead else result

    def scatter(self, values: Tracer, combine: str | None = None) -> None:
        """Write the chosen elements."""
        rest = tuple(size for axis, size in enumerate(self.view.shape) if axis not in self.arrays)
        lead = range(len(self.picked_shape))
        spread = new(stretch(values, rest[: self.position] + self.picked_shape + rest[self.position :]))
        value = tnp.moveaxis(spread, [self.position + axis for axis in lead], lead).read()
        operands = [self.view.read(), value, *self._indices()]
        self.view.write(current().emit(indexing.scatter, *operands, axes=tuple(self.arrays), combine=combine))

    def _indices(self) -> list[Operand]:
        return [stretch(array, self.picked_shape) for array in self.arrays.values()]


def select(x: Tracer, index: object) -> Subscript:
    """Work out `x[index]`."""
    given = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    entries = _expand(x.shape, given)
    advanced = any(map(_is_advanced, entries))
    entries = list(_with_unproved_positions_traced(entries, x.shape))
    is_picked = not advanced and any(isinstance(entry, Tracer) for entry in entries)
    stored = list(x.shape)
    window: list[Span | Size] = []
    shape: list[Size] = []
    arrays: dict[int, Tracer] = {}
    for entry in entries:
        axis = len(window)
        if entry is Ellipsis:
            continue
        if entry is None:
            shape.append(1)
        elif _is_flag(entry):  # a new axis, of which the one element is picked once or never
            arrays[len(shape)] = lift(np.zeros(int(entry), INT64))
            shape.append(1)
        elif _is_mask(entry):
            covered = x.shape[axis : axis + entry.ndim]
            arrays[len(shape)] = positions(entry)
            window += indexing.whole(covered)
            shape.append(product(covered))
        elif isinstance(entry, slice):
            window.append(span := span_of(entry, x.shape[axis]))
            shape.append(span.length)
        elif isinstance(entry, Tracer) or is_picked:
            # An int beside a traced one is picked too, so that `x[0, i] = y` does not copy the row.
            arrays[len(shape)] = _in_range(entry, axis, x.shape[axis])
            if 0 not in arrays[len(shape)].shape and _is_empty(x.shape[axis]):
                stored[axis] = 1
            window.append(Span(0, stored[axis]))
            shape.append(stored[axis])
        else:
            window.append(_position(entry, axis, x.shape[axis]))
    if tuple(map(resolve, stored)) != x.shape:
        # An index into an empty axis fails its check, but only if this code runs, which a loop's body may never do.
        # Tracing goes on with an element that is never read.
        x = new(movement.full(current(), ArrayType(x.dtype, tuple(stored)), 0))
    view = as_array(x) if tuple(window) == indexing.whole(x.shape) else x.through(Sliced(tuple(window)))
    view = view.through(None if view.shape == tuple(shape) else Reshaped(tuple(shape)))
    if arrays and not advanced:
        view, arrays = view.through(Picked(tuple(arrays), tuple(array.read for array in arrays.values()))), {}
    is_element = not view.shape and not any(entry is Ellipsis for entry in given)
    return Subscript(view, arrays, _place_of_picked_axes(entries) if arrays else 0, is_element)


def _is_empty(size: Size) -> bool:
    return proves(0, size) if is_local(size) else size < 1


def _with_unproved_positions_traced(entries: Sequence[Entry], shape: Shape) -> Iterator[Entry]:
    """A local position, or one in an axis of local size, counts as data unless it is proved to be at a known end."""
    sizes = iter(shape)
    for entry in entries:
        for size in itertools.islice(sizes, _axes_taken(entry)):
            if isinstance(entry, Poly | int) and not isinstance(entry, Tracer) and is_local(entry, size):
                from_start = proves(entry, 0) and proves(size - 1, entry)
                if not (from_start or (proves(-1, entry) and proves(entry, -size))):
                    entry = lift(entry)
        yield entry


def _place_of_picked_axes(entries: Sequence[Entry]) -> int:
    """NumPy's rule: index arrays and ints that stand together keep their place, and otherwise their axes come first."""
    picks = [n for n, entry in enumerate(entries) if not (entry is None or entry is Ellipsis or type(entry) is slice)]
    are_adjacent = picks[-1] - picks[0] == len(picks) - 1
    return sum(entry is not Ellipsis for entry in entries[: picks[0]]) if are_adjacent else 0


def _is_advanced(entry: Entry) -> bool:
    return entry.form == "array" or entry.dtype == BOOL if isinstance(entry, Tracer) else _is_flag(entry)


def _is_flag(entry: object) -> TypeGuard[bool]:
    return type(entry) is bool


def _entry(entry: Any) -> Entry:
    """One part of an index, as None, Ellipsis, a slice, an int, a bool or a traced array."""
    if entry is None or entry is Ellipsis or type(entry) in (slice, int, bool, Poly):
        basic: Entry = entry
        return basic
    if isinstance(entry, VaryingSize):
        return entry.count
    if not has_tracers(entry):
        if isinstance(entry, np.bool_):
            return bool(entry)
        if hasattr(entry, "__index__") and not isinstance(entry, np.ndarray):
            return operator.index(entry)
        array = np.asarray(entry)  # an empty list becomes floats, and yet is a valid index
        entry = array.astype(INT64) if array.size == 0 and array is not entry else array
    if getattr(entry, "dtype", INT64).kind not in "biu":
        raise IndexError(_NOT_AN_INDEX)
    index = lift(entry)
    if is_float(index.dtype):  # a list of traced floats, which had no dtype until now
        raise IndexError(_NOT_AN_INDEX)
    is_known_flag = index.array_type == (BOOL, ()) and not is_left_to_program(index)
    return bool(index.value("a boolean index")) if is_known_flag else index


def _is_mask(entry: object) -> TypeGuard[Tracer]:
    return isinstance(entry, Tracer) and entry.dtype == BOOL


def _axes_taken(entry: Entry) -> int:
    if _is_mask(entry):
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis or _is_flag(entry) else 1


def _expand(shape: Shape, given: list[Entry]) -> list[Entry]:
    """An entry for every axis: slices follow the Ellipsis, and known masks become arrays of positions."""
    if (ellipses := sum(entry is Ellipsis for entry in given)) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    counts = [_axes_taken(entry) for entry in given]
    if (spare := len(shape) - sum(counts)) < 0:
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, but {sum(counts)} were indexed"
        )
    entries: list[Entry] = []
    axis = 0
    for entry, count in zip(given, counts):
        if _is_mask(entry):
            require_fit(entry, shape[axis : axis + count])
            entries += [entry] if is_left_to_program(entry) else map(lift, np.nonzero(entry.value("a boolean index")))
        else:
            entries += [entry, *[slice(None)] * spare] if entry is Ellipsis else [entry]
        axis += spare if entry is Ellipsis else count
    return entries if ellipses else entries + [slice(None)] * spare


def _out_of_range(axis: int, size: Size) -> str:
    return f"index {{}} is out of bounds for axis {axis}" + (f" with size {size}" if isinstance(size, int) else "")


def _position(entry: Size, axis: int, size: Size) -> Size:
    if not (at_least(entry, -size) and at_least(size - 1, entry)):
        raise IndexError(_out_of_range(axis, size).format(entry))
    return entry if at_least(entry, 0) else entry + size


def _in_range(index: Tracer | Size, axis: int, size: Size) -> Tracer:
    """`index` as int64 counted from the start, with a check that it is in range."""
    if not isinstance(index, Tracer):
        return cast(_position(index, axis, size), INT64)
    if 0 in index.shape:
        return cast(index, INT64)
    if isinstance(index, VaryingSize):
        return _size_in_range(index, axis, size)
    if index.is_concrete and not is_local(size):
        known = index.as_concrete().astype(INT64)
        for extreme in (known.max(), known.min()):
            _position(int(extreme), axis, size)
        if isinstance(size, int) or known.min() >= 0:
            return lift(np.where(known < 0, known + (size if isinstance(size, int) else 0), known))
    index = cast(index, INT64)
    low, high = (index.min(initial=0), index.max(initial=-1)) if index.varies else (index.min(), index.max())
    check((low >= -size) & (high < size), IndexError, _out_of_range(axis, size), tnp.where(high >= size, high, low))
    return tnp.where(index < 0, index + size, index)[()]


def _size_in_range(index: VaryingSize, axis: int, size: Size) -> Tracer:
    """`_in_range`, without the steps that the bounds of the index make needless."""
    value, position = cast(index, INT64), index.count
    tests = [] if proves(position, -size) else [value >= -size]
    tests += [] if proves(size - 1, position) else [value < size]
    for ok in tests:
        check(ok, IndexError, _out_of_range(axis, size), value)
    return value if proves(position, 0) else tnp.where(value < 0, value + size, value)[()]


def getitem(x: Tracer, index: object) -> Tracer | np.generic:
    """`x[index]`. An element of a concrete array is NumPy's own scalar."""
    chosen = select(x, index)
    if chosen.arrays:
        return chosen.gather()
    if not chosen.is_element:
        return chosen.view
    return chosen.view.as_concrete().flat[0] if chosen.view.is_concrete else new(chosen.view.read())


def setitem(x: ArrayLike, index: object, value: ArrayLike) -> None:
    """`x[index] = value`."""
    x = destination(x)
    if x.form != "array":
        raise TypeError(f"'{x.__class__.__name__}' object does not support item assignment")
    is_plain_list = isinstance(value, list | tuple) and not has_tracers(value)
    value = cast(np.array(value, x.dtype) if is_plain_list else value, x.dtype)
    if _is_mask(index) and not value.shape and index.ndim <= x.ndim:  # a fill, which any mask can do in the program
        require_fit(index, x.shape[: index.ndim])
        tnp.copyto(x, value, where=index.reshape(index.shape + (1,) * (x.ndim - index.ndim)))
        return
    chosen = select(x, index)
    if chosen.arrays:
        chosen.scatter(value)
    elif chosen.is_element and value.array_type.size != 1 and not is_local(value.array_type.size):
        raise ValueError("setting an array element with a sequence.")
    elif not (value.storage is x.storage and value.views == chosen.view.views):  # as ends `x[i] += y`
        chosen.view.write(stretch(value, chosen.view.shape))


def _at(ufunc: np.ufunc, a: ArrayLike, indices: object, *operands: ArrayLike) -> None:
    """`ufunc.at`: a scatter that combines, if there is one for this ufunc, and otherwise a loop over the indices."""
    a, others = destination(a), [cast(x, x.dtype) for x in map(lift, operands)]
    if ufunc.nout != 1 or len(others) != ufunc.nin - 1:
        raise ValueError("needs a ufunc with one result, and all of its operands")
    if ufunc is np.subtract and a.dtype != BOOL:
        ufunc, others = np.add, [-cast(others[0], result_type(a, *others))]
    chosen = select(a, indices)
    if not chosen.arrays:
        ufunc(chosen.view, *others, out=chosen.view, casting="unsafe")
    elif ufunc.__name__ in indexing.SCATTER_COMBINERS and _keeps_kind(ufunc, a, *operands):
        chosen.scatter(cast(others[0], a.dtype), ufunc.__name__)
    else:
        places = iota(a.size).reshape(a.shape)[indices]
        terms = [new(stretch(x, places.shape)).flatten() for x in (places, *others)]
        a[...] = serial.apply_at(ufunc, a.flatten(), *terms).reshape(a.shape)


def _keeps_kind(ufunc: np.ufunc, a: Tracer, b: ArrayLike) -> bool:
    """Whether `b` can be converted to the dtype of `a` first. An integer that wraps would change its order."""
    if ufunc in (np.maximum, np.minimum) and not is_float(a.dtype):
        return a.dtype.kind != "c" and bool(result_type(a, b) == a.dtype)
    return bool(np.can_cast(result_type(a, b), a.dtype, "same_kind"))


METHODS["at"] = _at


@implements(np.take)
def _take(a: ArrayLike, indices: ArrayLike, axis: Axis | None = None, out: Out = None, mode: str = "raise") -> Tracer:
    only("mode", mode, ["raise", "wrap", "clip"])
    a, indices = lift(a), lift(indices)
    a, axis = flattened_or_axis(a, axis)
    if is_inexact(indices.dtype) and 0 not in indices.shape:
        raise TypeError("indices must be integers")
    indices = cast(indices, INT64)
    if mode == "wrap":
        indices = indices % a.shape[axis]
    elif mode == "clip":
        indices = indices.clip(0, a.shape[axis] - 1)
    return deliver(new(select(a, along(axis, as_array(indices))).gather().read()), out)


def _along_axis(arr: Tracer, indices: Tracer, axis: Axis) -> tuple[Tracer, ...]:
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    axis = axis_argument(axis, arr.ndim)
    return tuple(indices if n == axis else iota(size, n, arr.ndim) for n, size in enumerate(arr.shape))


@implements(np.take_along_axis)
def _take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: Axis | None = -1) -> Tracer:
    arr = lift(arr).flatten() if axis is None else lift(arr)
    return arr[_along_axis(arr, lift(indices), axis or 0)]


@implements(np.put_along_axis)
def _put_along_axis(arr: Tracer, indices: ArrayLike, values: ArrayLike, axis: Axis | None) -> None:
    if axis is None:
        raise UnsupportedError("with axis=None")
    setitem(arr, _along_axis(arr, lift(indices), axis), values)


class Flat:
    """`x.flat`."""

    def __init__(self, array: Tracer) -> None:
        self.array = array

    def __len__(self) -> int:
        return operator.index(self.array.size)

    def __iter__(self) -> Iterator[Tracer]:
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index: object) -> Tracer:
        return self.array.flatten()[index]

    def __setitem__(self, index: object, value: ArrayLike) -> None:
        flat = self.array.flatten()
        flat[index] = value
        self.array[...] = flat.reshape(self.array.shape)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TracingError("`x.flat` of a traced array can only be indexed or iterated. Use `x.ravel()`.")
