"""Operations that rearrange elements without computing on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import PRIMITIVES, Addend, Constant, Flags, Operand, Operands, Primitive, Tangents
from fusetrace.ir.params import NO_PARAMS, Params
from fusetrace.ir.sizes import Shape, Size, product
from fusetrace.ir.types import INT64, Array, ArrayType, is_inexact


class Linear(Primitive):
    """A primitive that is linear in all its float operands together, and so is its own derivative."""

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand:
        inputs = [or_zeros(b, t, x.type) if is_inexact(x.dtype) else x for x, t in zip(operands, tangents)]
        return b.emit(self, *inputs, **params)


class BroadcastParams(Params):
    """The parameters of `broadcast`."""

    shape: Shape
    axes: tuple[int, ...]


class Broadcast(Linear):
    """Repeat `x` along new axes. Axis `i` of `x` becomes axis `axes[i]` of `shape`, in order."""

    params_type = BroadcastParams
    is_view = True
    is_free_to_recompute = True

    def infer(self, x: Operand, shape: Shape, axes: tuple[int, ...]) -> ArrayType:
        self.require(list(axes) == [a for a in range(len(shape)) if a in axes], "axes must ascend")
        self.require(x.shape == tuple(shape[axis] for axis in axes), "kept axes must keep their size")
        return ArrayType(x.dtype, shape)

    def evaluate(self, x: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        return np.broadcast_to(x.reshape([n if a in axes else 1 for a, n in enumerate(shape)]), shape)

    def transpose(self, b: Builder, ct: Operand, *_: object, shape: Shape, axes: tuple[int, ...]) -> list[Addend]:
        added = tuple(axis for axis in range(len(shape)) if axis not in axes)
        return [b.emit(PRIMITIVES["reduce"], ct, combine="add", axes=added)]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, shape: Shape, axes: tuple[int, ...]) -> Operand:
        return b.emit(self, xs[0], shape=(size, *shape), axes=(0, *shifted(axes)))


class ReshapeParams(Params):
    """The parameters of `reshape`."""

    shape: Shape


class Reshape(Linear):
    """The same elements in C order, under another shape."""

    params_type = ReshapeParams
    is_view = True
    is_free_to_recompute = True

    def infer(self, x: Operand, shape: Shape) -> ArrayType:
        self.require(product(shape) == x.type.size, "the size must not change")
        return ArrayType(x.dtype, shape)

    def evaluate(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x.reshape(shape)

    def transpose(self, b: Builder, ct: Operand, xs: Operands, _: Flags, shape: Shape) -> list[Addend]:
        return [reshape_to(b, ct, xs[0].shape)]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, shape: Shape) -> Operand:
        return reshape_to(b, xs[0], (size, *shape))


class TransposeParams(Params):
    """The parameters of `transpose`."""

    axes: tuple[int, ...]


class Transpose(Linear):
    """Axis `i` of the result is axis `axes[i]` of `x`."""

    params_type = TransposeParams
    is_view = True
    is_free_to_recompute = True

    def infer(self, x: Operand, axes: tuple[int, ...]) -> ArrayType:
        self.require(sorted(axes) == list(range(len(x.shape))), "axes must be a permutation")
        return ArrayType(x.dtype, tuple(x.shape[axis] for axis in axes))

    def evaluate(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes)

    def transpose(self, b: Builder, ct: Operand, *_: object, axes: tuple[int, ...]) -> list[Addend]:
        return [permute(b, ct, inverse_permutation(axes))]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, axes: tuple[int, ...]) -> Operand:
        return permute(b, xs[0], (0, *shifted(axes)))


class SizeParams(Params):
    """The parameters of `iota`, `count` and `nonzero`."""

    size: Size


class Iota(Primitive):
    """`0, 1, ..., size - 1` as int64."""

    params_type = SizeParams
    is_free_to_recompute = True

    def infer(self, size: Size) -> ArrayType:
        return ArrayType(INT64, (size,))

    def evaluate(self, size: int) -> Array:
        return np.arange(size, dtype=INT64)


class Count(Primitive):
    """A size, as one int64."""

    params_type = SizeParams
    is_free_to_recompute = True

    def infer(self, size: Size) -> ArrayType:
        return ArrayType(INT64, ())

    def evaluate(self, size: int) -> Array:
        return np.array(size, INT64)


class Barrier(Primitive):
    """The operands as they are. What reads a result is not merged with, or run before, what made any."""

    single_result = False

    def infer(self, *xs: Operand) -> list[ArrayType]:
        return [x.type for x in xs]

    def evaluate(self, *xs: Array) -> Sequence[Array]:
        return xs

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, results: Operands) -> Tangents:
        return tangents

    def batch(self, b: Builder, size: Size, xs: Operands, batched: Flags) -> tuple[Operands, Flags]:
        return b.apply(self, xs, NO_PARAMS), batched


barrier = Barrier("barrier")
broadcast = Broadcast("broadcast")
reshape = Reshape("reshape")
transpose = Transpose("transpose")
iota = Iota("iota")
count = Count("count")


def reshape_to(b: Builder, x: Operand, shape: Shape) -> Operand:
    """`x` under `shape`."""
    return x if x.shape == shape else b.emit(reshape, x, shape=shape)


def permute(b: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    """`x` with its axes in the order `axes`."""
    return x if list(axes) == sorted(axes) else b.emit(transpose, x, axes=tuple(axes))


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    """The order that undoes `axes`."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def broadcast_to(b: Builder, x: Operand, shape: Shape) -> Operand:
    """`x` broadcast by NumPy's rule: axes align at the end, and those of size 1 stretch."""
    if x.shape == shape:
        return x
    added = len(shape) - len(x.shape)
    axes = tuple(added + axis for axis, size in enumerate(x.shape) if size != 1 or shape[added + axis] == 1)
    squeezed = reshape_to(b, x, tuple(shape[axis] for axis in axes))
    return b.emit(broadcast, squeezed, shape=shape, axes=axes)


def full(b: Builder, type: ArrayType, value: float) -> Operand:
    """An array of `type` that holds `value` everywhere."""
    return broadcast_to(b, Constant(value, type.dtype), type.shape)


def size_operand(b: Builder, size: Size) -> Operand:
    """`size` as an int64 scalar."""
    return Constant(size, INT64) if isinstance(size, int) else b.emit(count, size=size)


def or_zeros(b: Builder, x: Operand | None, type: ArrayType) -> Operand:
    """`x`, or zeros in place of None."""
    return full(b, type, 0) if x is None else x


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes, once there is a new first one."""
    return tuple(axis + 1 for axis in axes)


def move_axis(b: Builder, x: Operand, source: int, destination: int) -> Operand:
    """`x` with one axis in another place."""
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return permute(b, x, [*order[:destination], source, *order[destination:]])


def with_batch(b: Builder, size: Size, x: Operand, is_batched: bool) -> Operand:
    """`x` with a first axis of `size`, unless it has it."""
    return x if is_batched else b.emit(broadcast, x, shape=(size, *x.shape), axes=shifted(range(len(x.shape))))


def spread(b: Builder, x: Operand, shape: Shape) -> Operand:
    """`x` repeated along new last axes, up to `shape`."""
    return x if x.shape == shape else b.emit(broadcast, x, shape=shape, axes=tuple(range(len(x.shape))))


def positions_along(b: Builder, shape: Shape, axis: int) -> Operand:
    """Each element's position along one axis, as `np.indices(shape)[axis]`."""
    return b.emit(broadcast, b.emit(iota, size=shape[axis]), shape=shape, axes=(axis,))


def numbered(b: Builder, shape: Shape) -> Operand:
    """Each element's position in C order."""
    return reshape_to(b, b.emit(iota, size=product(shape)), shape)
