"""The steps from an array's memory to a view of it. Each can be read through, and most written through.

The graph has no aliasing, so a view is kept as its recipe. For `v = x[1:].T`:

    reading v      transpose(slice(x))
    v[...] = y     x = update(x, transpose(y))     and every other view of x reads the new value
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TypeAlias

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.forking import cached_property
from fusetrace.ir.graph import Constant, Operand, Value
from fusetrace.ir.ops import complex_parts, elementwise, indexing, movement, reduction
from fusetrace.ir.ops.indexing import Span, Window
from fusetrace.ir.ops.windows import windows
from fusetrace.ir.sizes import Shape, Size
from fusetrace.ir.types import Array, ArrayType, DType, part_dtype
from fusetrace.ir.varying import sizes_in
from fusetrace.tracer.lengths import broadcast
from fusetrace.tracer.sizes import surely_at_least
from fusetrace.tracer.trace import current

Index: TypeAlias = Callable[[], Operand]  # reads a traced integer in the current trace


class View:
    """One step in a chain of views. A subclass without `write` makes an array read-only."""

    @cached_property
    def is_fixed(self) -> bool:
        """Whether it is the same in every call, so that it can be taken of a plain array."""
        return next(sizes_in(tuple(vars(self).values())), None) is None

    def result(self, of: ArrayType) -> ArrayType:
        """The type of the view."""
        raise NotImplementedError

    def read(self, b: Builder, x: Operand) -> Operand:
        """What the view of `x` holds."""
        raise NotImplementedError

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        """The array of `type` that held `old()`, once its view holds `new`."""
        raise NotImplementedError

    def of(self, array: Array) -> Array:
        """The same view of a plain array."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sliced(View):
    """Basic indexing."""

    window: Window

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(of.dtype, indexing.window_shape(self.window))

    def read(self, b: Builder, x: Operand) -> Operand:
        return b.emit(indexing.slice_, x, window=self.window)

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        return b.emit(indexing.update, old(), new, window=self.window)

    def of(self, array: Array) -> Array:
        return indexing.slice_.evaluate(array, self.window)


@dataclass(frozen=True)
class Transposed(View):
    """The axes in another order."""

    axes: tuple[int, ...]

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(of.dtype, tuple(of.shape[axis] for axis in self.axes))

    def read(self, b: Builder, x: Operand) -> Operand:
        return movement.permute(b, x, self.axes)

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        return movement.permute(b, new, movement.inverse_permutation(self.axes))

    def of(self, array: Array) -> Array:
        return array.transpose(self.axes)


@dataclass(frozen=True)
class Reshaped(View):
    """Another shape."""

    shape: Shape

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(of.dtype, self.shape)

    def read(self, b: Builder, x: Operand) -> Operand:
        return movement.reshape_to(b, x, self.shape)

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        return movement.reshape_to(b, new, type.shape)

    def of(self, array: Array) -> Array:
        return array.reshape(self.shape, copy=False)


@dataclass(frozen=True)
class Reinterpreted(View):
    """The same bits as another real dtype. If its size differs, so does the length of the last axis."""

    dtype: DType

    def result(self, of: ArrayType) -> ArrayType:
        last = [size * of.dtype.itemsize // self.dtype.itemsize for size in of.shape[-1:]]
        return ArrayType(self.dtype, (*of.shape[:-1], *last))

    def read(self, b: Builder, x: Operand) -> Operand:
        return _same_bytes(b, x, self.result(x.type))

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        return _same_bytes(b, new, type)

    def of(self, array: Array) -> Array:
        return array.view(self.dtype)


def _same_bytes(b: Builder, x: Operand, type: ArrayType) -> Operand:
    """A wide element is cut into narrow ones by shifts, or joined from them, with its low bytes first."""
    source, target = (np.dtype(f"u{y.itemsize}") for y in (x.dtype, type.dtype))
    if source != target:
        wide, narrow = (source, target) if source.itemsize > target.itemsize else (target, source)
        pieces = (*(x if wide == source else type).shape, wide.itemsize // narrow.itemsize)
        shifts = movement.broadcast_to(b, Constant(8 * np.arange(0, wide.itemsize, narrow.itemsize), wide), pieces)
        x = b.emit(elementwise.bitcast, x, dtype=source)
        if wide == source:
            x = b.emit(elementwise.right_shift, movement.spread(b, x, pieces), shifts)
            x = movement.reshape_to(b, elementwise.cast(b, x, target), type.shape)
        else:
            x = b.emit(elementwise.left_shift, elementwise.cast(b, movement.reshape_to(b, x, pieces), wide), shifts)
            x = b.emit(reduction.reduce, x, combine="add", axes=(len(pieces) - 1,))
    return b.emit(elementwise.bitcast, x, dtype=type.dtype)


@dataclass(frozen=True)
class Component(View):
    """The "real" or "imag" part of a complex array."""

    name: str

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(part_dtype(of.dtype), of.shape)

    def read(self, b: Builder, x: Operand) -> Operand:
        return b.emit(getattr(complex_parts, self.name), x)

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        parts = [new if name == self.name else Component(name).read(b, old()) for name in ("real", "imag")]
        return b.emit(complex_parts.complex_, *parts)

    def of(self, array: Array) -> Array:
        return array.real if self.name == "real" else array.imag


@dataclass(frozen=True)
class Interleaved(View):
    """Complex numbers as their parts in turn along the last axis, or the reverse, as `dtype` says."""

    dtype: DType

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(
            self.dtype, (*of.shape[:-1], of.shape[-1] // 2 if self.dtype.kind == "c" else of.shape[-1] * 2)
        )

    def read(self, b: Builder, x: Operand) -> Operand:
        shape, last = self.result(x.type).shape, len(x.shape) - 1
        if self.dtype.kind == "c":
            parts = [indexing.take_span(b, x, last, Span(start, shape[-1], 2)) for start in (0, 1)]
            return b.emit(complex_parts.complex_, *parts)
        columns = [movement.reshape_to(b, Component(name).read(b, x), (*x.shape, 1)) for name in ("real", "imag")]
        return movement.reshape_to(b, b.emit(indexing.concatenate, *columns, axis=last + 1), shape)

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        return Interleaved(type.dtype).read(b, new)

    def of(self, array: Array) -> Array:
        return array.view(self.dtype)


@dataclass(frozen=True)
class Stretched(View):
    """Broadcasting, which is only ever read."""

    shape: Shape

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(of.dtype, self.shape)

    def read(self, b: Builder, x: Operand) -> Operand:
        return broadcast(b, x, self.shape)

    def of(self, array: Array) -> Array:
        return np.broadcast_to(array, self.shape)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Windowed(View):
    """Overlapping windows along an axis, which are only ever read. Each lies along a new last axis."""

    axis: int
    count: Size
    length: Size
    step: int = 1
    dilation: int = 1

    def result(self, of: ArrayType) -> ArrayType:
        return windows.infer(Value(of), **self._params)  # type: ignore[no-any-return]

    def read(self, b: Builder, x: Operand) -> Operand:
        return b.emit(windows, x, **self._params)

    def of(self, array: Array) -> Array:
        return windows.evaluate(array, **self._params)  # type: ignore[no-any-return]

    def sliced(self, window: Window) -> tuple[Sliced, Windowed] | None:
        """A slice of these windows, as other windows of a slice. Its derivative then visits none that were skipped."""
        along, within = window[self.axis], window[-1]
        if not (isinstance(along, Span) and isinstance(within, Span)):
            return None
        for span in (along, within):
            if not (type(span.step) is int and span.step > 0 and surely_at_least(span.length, 1)):
                return None
        step, dilation = along.step * self.step, within.step * self.dilation
        start = along.start * self.step + within.start * self.dilation
        covered = Span(start, (along.length - 1) * step + (within.length - 1) * dilation + 1)
        axis = len(indexing.window_shape(window[: self.axis]))
        inner = Sliced((*window[: self.axis], covered, *window[self.axis + 1 : -1]))
        return inner, Windowed(axis, along.length, within.length, step, dilation)

    @property
    def _params(self) -> dict[str, Size]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Diagonal(View):
    """The diagonal of the last two axes, which have one size."""

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(of.dtype, of.shape[:-1])

    def read(self, b: Builder, x: Operand) -> Operand:
        flat, window = self._flat(b, x)
        return b.emit(indexing.slice_, flat, window=window)

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        flat, window = self._flat(b, old())
        return movement.reshape_to(b, b.emit(indexing.update, flat, new, window=window), type.shape)

    def of(self, array: Array) -> Array:
        diagonal: Array = np.einsum("...ii->...i", array)
        return diagonal

    def _flat(self, b: Builder, x: Operand) -> tuple[Operand, Window]:
        """`x` with its last two axes as one, and the strided window that the diagonal is there."""
        size = x.shape[-1]
        flat = movement.reshape_to(b, x, (*x.shape[:-2], size * size))
        return flat, (*indexing.whole(x.shape[:-2]), Span(0, size, size + 1))  # type: ignore[arg-type]  # the step may vary


@dataclass(frozen=True)
class Picked(View):
    """Indexing by traced integers, which the functions in `indices` read."""

    axes: tuple[int, ...]
    indices: tuple[Index, ...]
    is_fixed = False

    def result(self, of: ArrayType) -> ArrayType:
        return ArrayType(of.dtype, tuple(size for axis, size in enumerate(of.shape) if axis not in self.axes))

    def read(self, b: Builder, x: Operand) -> Operand:
        return b.emit(indexing.gather, x, *[index() for index in self.indices], axes=self.axes)

    def write(self, b: Builder, type: ArrayType, old: Callable[[], Operand], new: Operand) -> Operand:
        return b.emit(indexing.scatter, old(), new, *[index() for index in self.indices], axes=self.axes, combine=None)

    def of(self, array: Array) -> Array:
        """Some such view, which is good for its strides."""
        return array[(*[0 if axis in self.axes else slice(None) for axis in range(array.ndim)], ...)]  # type: ignore[no-any-return,index,unused-ignore]

    def moved_before(self, last: Sliced | Transposed | Picked) -> list[View]:
        """The same as `last` and then this, starting with a `Picked`. `x[1:][i] = y` then does not copy `x[1:]`."""
        if isinstance(last, Picked):
            kept = [axis for axis in range(len(last.axes) + max(self.axes) + 1) if axis not in last.axes]
            return [_picked(dict(zip(last.axes, last.indices)) | {kept[a]: x for a, x in zip(self.axes, self.indices)})]
        if isinstance(last, Transposed):
            rest = [axis for n, axis in enumerate(last.axes) if n not in self.axes]
            picked = _picked({last.axes[axis]: index for axis, index in zip(self.axes, self.indices)})
            return [picked, Transposed(tuple(map(sorted(rest).index, rest)))]
        spans = [(axis, entry) for axis, entry in enumerate(last.window) if isinstance(entry, Span)]
        shifted = {spans[a][0]: functools.partial(_within, spans[a][1], x) for a, x in zip(self.axes, self.indices)}
        picked, window = _positions_picked(last.window, shifted)
        return [picked, *([Sliced(window)] if window else [])]


def _picked(indices: Mapping[int, Index]) -> Picked:
    axes = tuple(sorted(indices))
    return Picked(axes, tuple(indices[axis] for axis in axes))


def _positions_picked(window: Window, indices: Mapping[int, Index]) -> tuple[Picked, Window]:
    """`indices` and the single positions of `window` as one view, and the spans that are left for the other axes."""
    every = {
        axis: lambda entry=entry: movement.size_operand(current(), entry)
        for axis, entry in enumerate(window)
        if not isinstance(entry, Span)
    }
    rest = tuple(entry for axis, entry in enumerate(window) if axis not in every and axis not in indices)
    return _picked({**every, **indices}), rest


def _within(span: Span, index: Index) -> Operand:
    """Where an index into `span` lies on the whole axis."""
    trace = current()
    offset = index()
    if span.step != 1:
        offset = trace.emit(elementwise.multiply, offset, movement.size_operand(trace, span.step))
    return offset if span.start == 0 else trace.emit(elementwise.add, offset, movement.size_operand(trace, span.start))


def extend(views: Sequence[View], view: View) -> tuple[View, ...]:
    """The chain of `views` and then `view`, simplified.

    Steps of one kind merge, and slices move to the front, so that a write touches little: `x.T[0]` becomes `x[:, 0]`.
    """
    last = views[-1] if views else None
    if isinstance(view, Sliced | Transposed | Picked) and isinstance(last, Component):
        return (*extend(views[:-1], view), last)
    if isinstance(view, Picked) and isinstance(last, Sliced | Transposed | Picked):
        return functools.reduce(extend, view.moved_before(last), tuple(views[:-1]))
    if (
        isinstance(view, Sliced)
        and isinstance(last, Picked)
        and len(view.window) > len(indexing.window_shape(view.window))
    ):
        picked, rest = _positions_picked(view.window, {})
        return (*extend(views, picked), *([Sliced(rest)] if rest else []))
    if isinstance(view, Sliced) and isinstance(last, Sliced):
        return (*views[:-1], Sliced(indexing.compose(last.window, view.window)))
    if isinstance(view, Sliced) and isinstance(last, Transposed):
        window = tuple(view.window[axis] for axis in movement.inverse_permutation(last.axes))
        kept = [axis for axis, entry in zip(last.axes, view.window) if isinstance(entry, Span)]
        return extend(extend(views[:-1], Sliced(window)), Transposed(tuple(map(sorted(kept).index, kept))))
    if isinstance(view, Sliced) and isinstance(last, Windowed) and (turned := last.sliced(view.window)):
        return (*extend(views[:-1], turned[0]), turned[1])
    if isinstance(view, Transposed) and isinstance(last, Transposed):
        return extend(views[:-1], Transposed(tuple(last.axes[axis] for axis in view.axes)))
    if isinstance(view, Transposed) and list(view.axes) == sorted(view.axes):
        return tuple(views)
    return (*views, view)
