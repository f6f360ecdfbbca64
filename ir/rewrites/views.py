"""Identities of the operations that only move elements."""

import numpy as np

from fusetrace.ir.graph import Constant, Operand, Primitive
from fusetrace.ir.ops import elementwise, reduction, sizing
from fusetrace.ir.ops.indexing import (
    ConcatenateParams,
    SliceParams,
    Span,
    Window,
    compose,
    concatenate,
    ends_of,
    gather,
    is_whole,
    scatter,
    slice_,
    update,
    whole,
    window_shape,
)
from fusetrace.ir.ops.movement import (
    BroadcastParams,
    SizeParams,
    TransposeParams,
    broadcast,
    broadcast_to,
    count,
    iota,
    move_axis,
    reshape,
    reshape_to,
    transpose,
)
from fusetrace.ir.rewrites.rules import Rewriter, exact
from fusetrace.ir.sizes import Shape, Size, proved_negative
from fusetrace.ir.types import INT64, is_inexact

Axes = tuple[int, ...]


@exact(broadcast, reshape, sizing.cast_shape)
def same_shape(b: Rewriter, _: Primitive, x: Operand, shape: Shape, **__: object) -> Operand | None:
    """A view of `x` under its own shape is `x`."""
    return x if x.shape == shape else None


@exact(broadcast)
def broadcast_twice(b: Rewriter, _: Primitive, x: Operand, shape: Shape, axes: Axes) -> Operand | None:
    """Two broadcasts are one."""
    if inner := b.made_by(x, broadcast):
        kept = tuple(axes[axis] for axis in BroadcastParams.of(inner).axes)
        return b.emit(broadcast, inner.operands[0], shape=shape, axes=kept)
    return None


@exact(reshape)
def reshape_twice(b: Rewriter, _: Primitive, x: Operand, shape: Shape) -> Operand | None:
    """Two reshapes are one."""
    inner = b.made_by(x, reshape)
    return b.emit(reshape, inner.operands[0], shape=shape) if inner else None


@exact(transpose)
def transpose_twice(b: Rewriter, _: Primitive, x: Operand, axes: Axes) -> Operand | None:
    """Two transposes are one, and one that keeps the order is none."""
    if list(axes) == sorted(axes):
        return x
    if inner := b.made_by(x, transpose):
        return b.emit(transpose, inner.operands[0], axes=tuple(TransposeParams.of(inner).axes[a] for a in axes))
    return None


@exact(count)
def known_count(b: Rewriter, _: Primitive, size: Size) -> Operand | None:
    """A size that is a number is a constant."""
    return Constant(size, INT64) if isinstance(size, int) else None


@exact(reduction.reduce)
def one_term(b: Rewriter, _: Primitive, x: Operand, combine: str, axes: Axes) -> Operand | None:
    """A reduction over axes of length 1 only drops them. But a sum starts from 0.0, and so is never -0.0."""
    if any(x.shape[axis] != 1 for axis in axes):
        return None
    term = reshape_to(b, x, reduction.reduce.infer(x, combine, axes).shape)
    return b.emit(elementwise.add, term, Constant(0, x.dtype)) if combine == "add" and is_inexact(x.dtype) else term


@exact(concatenate)
def one_piece(b: Rewriter, _: Primitive, *pieces: Operand, axis: int) -> Operand | None:
    """Nothing is joined to it."""
    return pieces[0] if len(pieces) == 1 else None


@exact(slice_)
def slice_twice(b: Rewriter, _: Primitive, x: Operand, window: Window) -> Operand | None:
    """`x[2:][1:]` is `x[3:]`, and `x[:]` is `x`."""
    if is_whole(window, x.shape):
        return x
    inner = b.made_by(x, slice_)
    return b.emit(slice_, inner.operands[0], window=compose(SliceParams.of(inner).window, window)) if inner else None


@exact(slice_)
def slice_of_uniform(b: Rewriter, _: Primitive, x: Operand, window: Window) -> Operand | None:
    """Any part of a repeated scalar is that scalar, repeated."""
    inner = b.made_by(x, broadcast)
    return broadcast_to(b, inner.operands[0], window_shape(window)) if inner and not inner.operands[0].shape else None


@exact(slice_)
def slice_of_update(b: Rewriter, _: Primitive, x: Operand, window: Window) -> Operand | None:
    """Reading what has just been written gives what was written."""
    inner = b.made_by(x, update)
    return inner.operands[1] if inner and SliceParams.of(inner).window == window else None


@exact(slice_)
def slice_of_concatenation(b: Rewriter, _: Primitive, x: Operand, window: Window) -> Operand | None:
    """A slice that lies within one piece reads that piece."""
    if (inner := b.made_by(x, concatenate)) is None:
        return None
    axis = ConcatenateParams.of(inner).axis
    entry = window[axis]
    for piece in inner.operands:
        if _lies_within(entry, piece.shape[axis]):
            return b.emit(slice_, piece, window=(*window[:axis], entry, *window[axis + 1 :]))
        size = piece.shape[axis]
        entry = entry._replace(start=entry.start - size) if isinstance(entry, Span) else entry - size
    return None


@exact(update)
def whole_or_no_update(b: Rewriter, _: Primitive, x: Operand, new: Operand, window: Window) -> Operand | None:
    """Writing everything leaves `new`. Writing nothing, or what is there already, leaves `x`."""
    if is_whole(window, x.shape):
        return new
    if (old := b.made_by(new, slice_)) and old.operands[0] is x and SliceParams.of(old).window == window:
        return x
    return x if 0 in new.shape else None


@exact(gather)
def regular_gather(b: Rewriter, _: Primitive, x: Operand, *indices: Operand, axes: Axes) -> Operand | None:
    """`v[k + arange(4)]` is `v[k:k + 4]`, if that is proved to lie within `v`."""
    if (window := _as_window(b, x, indices, axes)) is None:
        return None
    part = b.emit(slice_, x, window=window)
    return move_axis(b, part, axes[0], 0) if indices[0].shape else part


@exact(scatter)
def regular_scatter(
    b: Rewriter, _: Primitive, x: Operand, new: Operand, *indices: Operand, axes: Axes, combine: str | None
) -> Operand | None:
    """The same for a write, whose positions are then known to differ."""
    if combine not in (None, "add") or (window := _as_window(b, x, indices, axes)) is None:
        return None
    new = move_axis(b, new, 0, axes[0]) if indices[0].shape else new
    new = b.emit(elementwise.add, b.emit(slice_, x, window=window), new) if combine else new
    return b.emit(update, x, new, window=window)


def _as_window(b: Rewriter, x: Operand, indices: tuple[Operand, ...], axes: Axes) -> Window | None:
    """The window of `x` that scalar indices pick, or one evenly spaced vector of them."""
    if indices[0].shape and (len(indices) > 1 or len(indices[0].shape) > 1):
        return None
    window = list(whole(x.shape))
    for axis, index in zip(axes, indices):
        line = _line_of(b, index)
        if line is None or (index.shape and not line[1]):
            return None
        window[axis] = Span(line[0], index.shape[0], line[1]) if index.shape else line[0]
        if not _lies_within(window[axis], x.shape[axis]):
            return None
    return tuple(window)


def _line_of(b: Rewriter, index: Operand) -> tuple[Size, int] | None:
    """The first element and the step of a scalar or a vector of int64s, if they are evenly spaced."""
    if isinstance(index, Constant):
        numbers = index.array.ravel()
        steps = np.diff(numbers)
        is_even = numbers.size and abs(int(numbers[0])) < 2**48 and (steps == steps[:1]).all()
        return (int(numbers[0]), int(steps[0]) if steps.size else 0) if is_even else None
    if op := b.made_by(index, count):
        return SizeParams.of(op).size, 0
    if b.made_by(index, iota):
        return 0, 1
    if op := b.made_by(index, broadcast):
        return _line_of(b, op.operands[0])
    if (op := b.made_by(index, elementwise.add)) and index.shape and not b.made_by(op.operands[0], elementwise.add):
        first, second = (None if b.made_by(x, elementwise.add) else _line_of(b, x) for x in op.operands)
        return (first[0] + second[0], first[1] + second[1]) if first and second else None
    return None


def _lies_within(entry: Span | Size, size: Size) -> bool:
    return all(proved_negative(end) is False and proved_negative(end - size) for end in ends_of(entry))
