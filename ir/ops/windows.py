"""Overlapping windows along an axis, which is the view that convolution and pooling read."""

from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Addend, Constant, Flags, Operand, Operands, Primitive
from fusetrace.ir.ops import elementwise, indexing, movement
from fusetrace.ir.ops.elementwise import Term
from fusetrace.ir.ops.indexing import Span, take_span
from fusetrace.ir.params import Params
from fusetrace.ir.sizes import Size, bounds_of
from fusetrace.ir.types import INT64, Array, ArrayType

_MOST_SLICES = 32  # a longer window is transposed by a scatter, which is slower but is one operation


class WindowsParams(Params):
    """The parameters of `windows`."""

    axis: int
    count: Size
    length: Size
    step: int
    dilation: int


class Windows(movement.Linear):
    """`result[..., i, ..., k] = x[..., i * step + k * dilation, ...]`, for `count` windows of `length`."""

    params_type = WindowsParams
    is_view = True
    is_free_to_recompute = True

    def infer(self, x: Operand, axis: int, count: Size, length: Size, step: int, dilation: int) -> ArrayType:
        self.require(0 <= axis < len(x.shape) and step > 0 and dilation > 0, "no such axis, or no step")
        last = (count - 1) * step + (length - 1) * dilation
        fits = 0 in (count, length) or bounds_of(x.shape[axis] - last)[1] > 0
        self.require(fits, "the windows must lie inside the array")
        return ArrayType(x.dtype, (*x.shape[:axis], count, *x.shape[axis + 1 :], length))

    def evaluate(self, x: Array, axis: int, count: int, length: int, step: int, dilation: int) -> Array:
        shape, strides = [*x.shape, length], [*x.strides, x.strides[axis] * dilation]
        shape[axis], strides[axis] = count, x.strides[axis] * step
        return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)

    def transpose(
        self,
        b: Builder,
        ct: Operand,
        xs: Operands,
        _: Flags,
        axis: int,
        count: Size,
        length: Size,
        step: int,
        dilation: int,
    ) -> list[Addend]:
        whole = indexing.whole(xs[0].shape)
        if dilation == 1 and step == length:  # they lie side by side
            shape = (*ct.shape[:axis], count * length, *ct.shape[axis + 1 : -1])
            joined = movement.reshape_to(b, movement.move_axis(b, ct, len(whole), axis + 1), shape)
            window = (*whole[:axis], Span(0, shape[axis]), *whole[axis + 1 :])
            return indexing.slice_.transpose(b, joined, xs, [True], window)
        if isinstance(length, int) and length <= _MOST_SLICES:
            return [lambda total: _add_slices(b, total, ct, axis, count, length, step, dilation)]
        return [lambda total: _add_scattered(b, total, ct, axis, count, length, step, dilation)]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, axis: int, **params: Any) -> Operand:
        return b.emit(self, xs[0], axis=axis + 1, **params)


def _add_slices(
    b: Builder, total: Operand, ct: Operand, axis: int, count: Size, length: int, step: int, dilation: int
) -> Operand:
    whole = indexing.whole(total.shape)
    for k in range(length):
        window = (*whole[:axis], Span(k * dilation, count, step), *whole[axis + 1 :])
        part = b.emit(elementwise.add, b.emit(indexing.slice_, total, window=window), take_span(b, ct, len(whole), k))
        total = b.emit(indexing.update, total, part, window=window)
    return total


def _add_scattered(
    b: Builder, total: Operand, ct: Operand, axis: int, count: Size, length: Size, step: int, dilation: int
) -> Operand:
    def multiples(n: int, of: int) -> Term:
        return Term(b, movement.positions_along(b, shape, n)) * Term(b, Constant(of, INT64))

    shape, last = (count, length), len(total.shape)
    parts = movement.permute(b, ct, [axis, last, *[n for n in range(last) if n != axis]])
    positions = multiples(0, step) + multiples(1, dilation)
    return b.emit(indexing.scatter, total, parts, positions.value, axes=(axis,), combine="add")


windows: Primitive = Windows("windows")
