"""Reading and writing parts of an array: by a fixed window, or by arrays of indices.

A write gives a new value. The back end does it in place when the old one is no longer needed.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Operand, Primitive
from fusetrace.ir.ops import movement
from fusetrace.ir.ops.reduction import COMBINERS
from fusetrace.ir.sizes import Shape, Size, bounds_of
from fusetrace.ir.types import INT64, Array, ArrayType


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


def window_shape(window: Window) -> Shape:
    """The shape of what `window` takes."""
    return tuple(entry.length for entry in window if isinstance(entry, Span))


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
    start, length, step = entry if isinstance(entry, Span) else Span(entry, 1)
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


class Slice(Primitive):
    """`x[window]`."""

    def infer(self, x: Operand, window: Window) -> ArrayType:
        return _window_type(self, x, window)

    def evaluate(self, x: Array, window: Window) -> Array:
        return x[_numpy_index(window)]  # type: ignore[index]

    def simplify(self, b: Builder, x: Operand, window: Window) -> Operand | None:
        if window == whole(x.shape):
            return x
        if inner := b.made_by(x, self):
            return b.emit(self, inner.operands[0], window=compose(inner.params["window"], window))
        if (inner := b.made_by(x, movement.broadcast)) and not inner.params["axes"]:
            return movement.broadcast_to(b, inner.operands[0], window_shape(window))
        if (inner := b.made_by(x, update)) and inner.params["window"] == window:
            return inner.operands[1]
        return None


class Update(Primitive):
    """`x` after `x[window] = new`."""

    def infer(self, x: Operand, new: Operand, window: Window) -> ArrayType:
        self.require(new.type == _window_type(self, x, window), "the new part must fill the window")
        return x.type

    def evaluate(self, x: Array, new: Array, window: Window) -> Array:
        return self.write(x.copy(), new, window=window)

    def write(self, x: Array, new: Array, window: Window) -> Array:
        """Evaluate in place."""
        x[_numpy_index(window)] = new  # type: ignore[index]
        return x

    def simplify(self, b: Builder, x: Operand, new: Operand, window: Window) -> Operand | None:
        if window == whole(x.shape):
            return new
        if (old := b.made_by(new, slice_)) and old.operands[0] is x and old.params["window"] == window:
            return x
        if (inner := b.made_by(x, self)) and inner.params["window"] == window:
            return b.emit(self, inner.operands[0], new, window=window)
        return x if 0 in new.shape else None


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


class Gather(Primitive):
    """Index `axes` of `x` by arrays of one shape, which leads the result's.

    Indices are clamped, so that no graph can read outside an array. The tracer emits a check first.
    """

    def infer(self, x: Operand, *indices: Operand, axes: tuple[int, ...]) -> ArrayType:
        return _picked_type(self, x, indices, axes)

    def evaluate(self, x: Array, *indices: Array, axes: tuple[int, ...]) -> Array:
        view, clamped = _lead(x, indices, axes)
        return view[clamped]


class Scatter(Primitive):
    """`x` after writing `new` where `gather` would read.

    With a `combine` (one of `COMBINERS`) repeated indices accumulate; with None the last one wins.
    """

    def infer(
        self, x: Operand, new: Operand, *indices: Operand, axes: tuple[int, ...], combine: str | None
    ) -> ArrayType:
        self.require(new.type == _picked_type(self, x, indices, axes), "one new element for each index")
        self.require(combine is None or combine in COMBINERS, "unknown way to combine")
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


slice_ = Slice("slice")
update = Update("update")
gather = Gather("gather")
scatter = Scatter("scatter")
