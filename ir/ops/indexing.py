"""Reading and writing parts of an array: by a fixed window, or by arrays of indices.

A write gives a new value. The back end does it in place when the old one is no longer needed.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Addend, Constant, Flags, Operand, Operands, Primitive, Tangents
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.ops.elementwise import Term
from fusetrace.ir.ops.movement import Linear, with_batch
from fusetrace.ir.params import Params
from fusetrace.ir.sizes import Shape, Size, bounds_of
from fusetrace.ir.types import INT64, Array, ArrayType, is_float

SCATTER_COMBINERS = ("add", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")


class Span(NamedTuple):
    """`length` positions along one axis: `start`, `start + step`, and so on."""

    start: Size
    length: Size
    step: int = 1

    def __repr__(self) -> str:
        stop = self.start + self.length * self.step
        shown = "" if bounds_of(stop)[1] < 0 else stop
        return f"{self.start}:{shown}" + (f":{self.step}" if self.step != 1 else "")


# One entry for each axis: a span keeps the axis, and a single position drops it.
Window: TypeAlias = tuple[Span | Size, ...]


def whole(shape: Shape) -> Window:
    """The window that takes everything."""
    return tuple(Span(0, size) for size in shape)


def is_whole(window: Window, shape: Shape) -> bool:
    """Whether `window` takes all of an array of `shape`."""
    return int not in map(type, window) and window == whole(shape)


def window_shape(window: Window) -> Shape:
    """The shape of what `window` takes."""
    return tuple([entry.length for entry in window if type(entry) is Span])


def ends_of(entry: Span | Size) -> tuple[Size, Size]:
    """The least and the greatest position of one axis of a window."""
    if not isinstance(entry, Span):
        return entry, entry
    last = entry.start + (entry.length - 1) * entry.step
    return (entry.start, last) if entry.step > 0 else (last, entry.start)


def compose(outer: Window, inner: Window) -> Window:
    """The one window that takes `x[outer][inner]`."""
    entries = iter(inner)

    def narrow(span: Span) -> Span | Size:
        entry = next(entries)
        if not isinstance(entry, Span):
            return span.start + entry * span.step
        return Span(span.start + entry.start * span.step, entry.length, entry.step * span.step)

    return tuple(narrow(entry) if isinstance(entry, Span) else entry for entry in outer)


def _may_fit(entry: Span | Size, size: Size) -> bool:
    """False if `entry` is sure to leave an axis of `size`. With varying sizes, each call checks the rest."""
    start, length, step = entry if isinstance(entry, Span) else (entry, 1, 1)
    if type(start) is type(length) is type(step) is type(size) is int and length > 0:
        return 0 <= start < size and 0 <= start + (length - 1) * step < size and step != 0
    ends = () if length == 0 else (start, start + (length - 1) * step)
    inside = all(bounds_of(end)[1] >= 0 and bounds_of(size - end)[1] > 0 for end in ends)
    return inside and step != 0 and bounds_of(length)[1] >= 0


def _window_type(primitive: Primitive, x: Operand, window: Window) -> ArrayType:
    fits = len(window) == len(x.shape) and all(map(_may_fit, window, x.shape))
    primitive.require(fits, "the window must lie inside the array")
    return ArrayType(x.dtype, window_shape(window))


def _numpy_index(window: Window) -> tuple[object, ...]:
    def as_slice(start: Size, length: Size, step: int) -> slice:
        stop = start + length * step
        return slice(start, stop if stop >= 0 else None, step) if length else slice(0, 0)

    return (*[as_slice(*entry) if isinstance(entry, Span) else entry for entry in window], ...)


class SliceParams(Params):
    """The parameters of `slice` and `update`."""

    window: Window


class Slice(Linear):
    """`x[window]`."""

    params_type = SliceParams
    is_view = True

    def infer(self, x: Operand, window: Window) -> ArrayType:
        return _window_type(self, x, window)

    def evaluate(self, x: Array, window: Window) -> Array:
        return x[_numpy_index(window)]  # type: ignore[index]

    def transpose(self, b: Builder, ct: Operand, xs: Operands, _: Flags, window: Window) -> list[Addend]:
        def add_to(total: Operand) -> Operand:
            return b.emit(update, total, b.emit(elementwise.add, b.emit(self, total, window=window), ct), window=window)

        return [ct if is_whole(window, xs[0].shape) else add_to]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, window: Window) -> Operand:
        return b.emit(self, xs[0], window=(Span(0, size), *window))


class Update(Linear):
    """`x` after `x[window] = new`."""

    params_type = SliceParams
    writes_in_place = True

    def infer(self, x: Operand, new: Operand, window: Window) -> ArrayType:
        self.require(new.type == _window_type(self, x, window), "the new part must fill the window")
        return x.type

    def evaluate(self, x: Array, new: Array, window: Window) -> Array:
        return self.write(x.copy(), new, window=window)

    def write(self, x: Array, new: Array, window: Window) -> Array:
        """Evaluate in place."""
        x[_numpy_index(window)] = new  # type: ignore[index]
        return x

    def transpose(self, b: Builder, ct: Operand, xs: Operands, _: Flags, window: Window) -> list[Addend]:
        part = b.emit(slice_, ct, window=window)  # read first, so that the write can be in place
        return [b.emit(self, ct, movement.full(b, part.type, 0), window=window), part]

    def batch(self, b: Builder, size: Size, xs: Operands, batched: Flags, window: Window) -> Operand:
        x, new = (with_batch(b, size, x, flag) for x, flag in zip(xs, batched))
        return b.emit(self, x, new, window=(Span(0, size), *window))


class ConcatenateParams(Params):
    """The parameters of `concatenate`."""

    axis: int


class Concatenate(Linear):
    """Join the operands along `axis`."""

    params_type = ConcatenateParams

    def infer(self, *pieces: Operand, axis: int) -> ArrayType:
        self.require(bool(pieces) and all(0 <= axis < len(x.shape) for x in pieces), "no such axis")
        others = {(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}
        self.require(len(others) == 1, "pieces must agree but for the axis")
        dtype, before, after = others.pop()
        return ArrayType(dtype, (*before, sum(x.shape[axis] for x in pieces), *after))

    def evaluate(self, *pieces: Array, axis: int) -> Array:
        return np.concatenate(pieces, axis)

    def transpose(self, b: Builder, ct: Operand, pieces: Operands, _: Flags, axis: int) -> list[Addend]:
        parts: list[Addend] = []
        start: Size = 0
        for piece in pieces:
            parts.append(take_span(b, ct, axis, Span(start, piece.shape[axis])))
            start += piece.shape[axis]
        return parts

    def batch(self, b: Builder, size: Size, pieces: Operands, batched: Flags, axis: int) -> Operand:
        return b.emit(self, *[with_batch(b, size, x, flag) for x, flag in zip(pieces, batched)], axis=axis + 1)


def take_span(b: Builder, x: Operand, axis: int, span: Span | Size) -> Operand:
    """A slice of `x` along one axis."""
    window = whole(x.shape)
    return b.emit(slice_, x, window=(*window[:axis], span, *window[axis + 1 :]))


def _picked_type(primitive: Primitive, x: Operand, indices: tuple[Operand, ...], axes: tuple[int, ...]) -> ArrayType:
    rest = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    primitive.require(0 < len(indices) == len(axes) == len(x.shape) - len(rest), "one index for each axis")
    shape = indices[0].shape
    primitive.require(all(i.type == (INT64, shape) for i in indices), "indices must be int64 of one shape")
    primitive.require(0 in shape or all(x.shape[axis] != 0 for axis in axes), "an indexed axis is empty")
    return ArrayType(x.dtype, shape + rest)


def _lead(x: Array, indices: tuple[Array, ...], axes: tuple[int, ...]) -> tuple[Array, tuple[Array, ...]]:
    """A view of `x` with `axes` first, and the indices clamped to them."""
    clamped = tuple(np.asarray(np.clip(i, 0, x.shape[axis] - 1)) for i, axis in zip(indices, axes))
    return np.moveaxis(x, axes, range(len(axes))), clamped


def _batched_indices(b: Builder, size: Size, indices: Operands, batched: Flags) -> list[Operand]:
    """The indices with the batch axis, after one that picks each lane's own part of the array."""
    spread = [with_batch(b, size, index, flag) for index, flag in zip(indices, batched)]
    return [movement.spread(b, b.emit(movement.iota, size=size), spread[0].shape), *spread]


class GatherParams(Params):
    """The parameters of `gather`."""

    axes: tuple[int, ...]


class Gather(Linear):
    """Index `axes` of `x` by arrays of one shape, which leads the result's.

    Indices are clamped, so that no graph can read outside an array. The tracer emits a check first.
    """

    params_type = GatherParams

    def infer(self, x: Operand, *indices: Operand, axes: tuple[int, ...]) -> ArrayType:
        return _picked_type(self, x, indices, axes)

    def evaluate(self, x: Array, *indices: Array, axes: tuple[int, ...]) -> Array:
        view, clamped = _lead(x, indices, axes)
        return view[clamped]

    def transpose(self, b: Builder, ct: Operand, xs: Operands, linear: Flags, axes: tuple[int, ...]) -> list[Addend]:
        if any(linear[1:]):
            return [None] * len(xs)
        return [lambda total: b.emit(scatter, total, ct, *xs[1:], axes=axes, combine="add"), *[None] * len(axes)]

    def batch(self, b: Builder, size: Size, xs: Operands, batched: Flags, axes: tuple[int, ...]) -> Operand:
        x, *indices = xs
        if not any(batched[1:]):
            return movement.move_axis(b, b.emit(self, *xs, axes=movement.shifted(axes)), len(indices[0].shape), 0)
        lanes, *indices = _batched_indices(b, size, indices, batched[1:])
        if not batched[0]:
            return b.emit(self, x, *indices, axes=axes)
        return b.emit(self, x, lanes, *indices, axes=(0, *movement.shifted(axes)))


class ScatterParams(GatherParams):
    """The parameters of `scatter`."""

    combine: str | None


class Scatter(Linear):
    """`x` after writing `new` where `gather` would read.

    With a `combine` (one of `SCATTER_COMBINERS`) repeated indices accumulate; with None the last one wins.
    """

    params_type = ScatterParams
    writes_in_place = True

    def infer(
        self, x: Operand, new: Operand, *indices: Operand, axes: tuple[int, ...], combine: str | None
    ) -> ArrayType:
        self.require(new.type == _picked_type(self, x, indices, axes), "one new element for each index")
        self.require(combine is None or combine in SCATTER_COMBINERS, "unknown way to combine")
        self.require(not is_float(x.dtype) or "bitwise" not in str(combine), "floats have no bits")
        self.require(x.dtype.kind != "c" or combine in (None, "add"), "complex numbers can only be added")
        return x.type

    def evaluate(self, x: Array, new: Array, *indices: Array, axes: tuple[int, ...], combine: str | None) -> Array:
        return self.write(x.copy(), new, *indices, axes=axes, combine=combine)

    def write(self, x: Array, new: Array, *indices: Array, axes: tuple[int, ...], combine: str | None) -> Array:
        """Evaluate in place."""
        view, clamped = _lead(x, indices, axes)
        if combine is None:
            view[clamped] = new
        else:
            getattr(np, combine).at(view, clamped, new)
        return x

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand:
        given = ScatterParams(**params)
        if given.combine in (None, "add"):
            return super().jvp(b, operands, tangents, result, **params)
        # Whatever ties for an element's extreme shares it equally.
        indices, axes = operands[2:], given.axes
        extremes = result, b.emit(gather, result, *indices, axes=axes)
        wins = [elementwise.cast(b, b.emit(elementwise.equal, *pair), result.dtype) for pair in zip(operands, extremes)]
        parts = [b.emit(elementwise.scale, movement.or_zeros(b, t, win.type), win) for t, win in zip(tangents, wins)]
        total, count = (Term(b, b.emit(self, *pair, *indices, axes=axes, combine="add")) for pair in (parts, wins))
        return total.scale(1 / count).value

    def transpose(
        self, b: Builder, ct: Operand, xs: Operands, linear: Flags, axes: tuple[int, ...], combine: str | None
    ) -> list[Addend]:
        indices = xs[2:]
        others: list[Addend] = [None] * len(indices)
        if combine not in (None, "add") or any(linear[2:]):
            return [None, None, *others]
        part = b.emit(gather, ct, *indices, axes=axes)
        if combine == "add":
            return [ct, part, *others]
        if indices[0].type.size != 1:  # of several writes to one place, only the last reaches the result
            last = movement.spread(b, self._is_last(b, tuple(ct.shape[axis] for axis in axes), indices), part.shape)
            part = b.emit(elementwise.select, last, part, Constant(0, part.dtype))
        return [b.emit(self, ct, movement.full(b, part.type, 0), *indices, axes=axes, combine=None), part, *others]

    def _is_last(self, b: Builder, shape: Shape, indices: Operands) -> Operand:
        """Which of the writes are not overwritten by a later one to the same place."""
        order, axes = movement.numbered(b, indices[0].shape), tuple(range(len(shape)))
        winners = b.emit(self, movement.full(b, ArrayType(INT64, shape), 0), order, *indices, axes=axes, combine=None)
        return b.emit(elementwise.equal, b.emit(gather, winners, *indices, axes=axes), order)

    def batch(
        self, b: Builder, size: Size, xs: Operands, batched: Flags, axes: tuple[int, ...], combine: str | None
    ) -> Operand:
        x, new = (with_batch(b, size, x, flag) for x, flag in zip(xs[:2], batched))
        if not any(batched[2:]):
            new = movement.move_axis(b, new, 0, len(xs[2].shape))
            return b.emit(self, x, new, *xs[2:], axes=movement.shifted(axes), combine=combine)
        indices = _batched_indices(b, size, xs[2:], batched[2:])
        return b.emit(self, x, new, *indices, axes=(0, *movement.shifted(axes)), combine=combine)


concatenate = Concatenate("concatenate")
slice_ = Slice("slice")
update = Update("update")
gather = Gather("gather")
scatter = Scatter("scatter")
