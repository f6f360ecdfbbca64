"""Operations that rearrange elements without computing on them."""

from collections.abc import Sequence

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Operand, Primitive
from fusetrace.ir.sizes import Shape, Size, product
from fusetrace.ir.types import INT64, Array, ArrayType


class Broadcast(Primitive):
    """Repeat `x` along new axes. Axis `i` of `x` becomes axis `axes[i]` of `shape`, in order."""

    def infer(self, x: Operand, shape: Shape, axes: tuple[int, ...]) -> ArrayType:
        self.require(list(axes) == [a for a in range(len(shape)) if a in axes], "axes must ascend")
        self.require(x.shape == tuple(shape[axis] for axis in axes), "kept axes must keep their size")
        return ArrayType(x.dtype, shape)

    def evaluate(self, x: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        return np.broadcast_to(x.reshape([n if a in axes else 1 for a, n in enumerate(shape)]), shape)

    def simplify(self, b: Builder, x: Operand, shape: Shape, axes: tuple[int, ...]) -> Operand | None:
        if x.shape == shape:
            return x
        if inner := b.made_by(x, self):
            kept = tuple(axes[axis] for axis in inner.params["axes"])
            return b.emit(self, inner.operands[0], shape=shape, axes=kept)
        return None


class Reshape(Primitive):
    """The same elements in C order, under another shape."""

    def infer(self, x: Operand, shape: Shape) -> ArrayType:
        self.require(product(shape) == x.type.size, "the size must not change")
        return ArrayType(x.dtype, shape)

    def evaluate(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x.reshape(shape)

    def simplify(self, b: Builder, x: Operand, shape: Shape) -> Operand | None:
        if x.shape == shape:
            return x
        inner = b.made_by(x, self)
        return b.emit(self, inner.operands[0], shape=shape) if inner else None


class Transpose(Primitive):
    """Axis `i` of the result is axis `axes[i]` of `x`."""

    def infer(self, x: Operand, axes: tuple[int, ...]) -> ArrayType:
        self.require(sorted(axes) == list(range(len(x.shape))), "axes must be a permutation")
        return ArrayType(x.dtype, tuple(x.shape[axis] for axis in axes))

    def evaluate(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes)

    def simplify(self, b: Builder, x: Operand, axes: tuple[int, ...]) -> Operand | None:
        if list(axes) == sorted(axes):
            return x
        if inner := b.made_by(x, self):
            return b.emit(self, inner.operands[0], axes=tuple(inner.params["axes"][a] for a in axes))
        return None


class Concatenate(Primitive):
    """Join the operands along `axis`."""

    def infer(self, *pieces: Operand, axis: int) -> ArrayType:
        self.require(bool(pieces) and all(0 <= axis < len(x.shape) for x in pieces), "no such axis")
        others = {(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}
        self.require(len(others) == 1, "pieces must agree but for the axis")
        dtype, before, after = others.pop()
        return ArrayType(dtype, (*before, sum(x.shape[axis] for x in pieces), *after))

    def evaluate(self, *pieces: Array, axis: int) -> Array:
        return np.concatenate(pieces, axis)

    def simplify(self, b: Builder, *pieces: Operand, axis: int) -> Operand | None:
        return pieces[0] if len(pieces) == 1 else None


class Iota(Primitive):
    """`0, 1, ..., size - 1` as int64."""

    def infer(self, size: Size) -> ArrayType:
        return ArrayType(INT64, (size,))

    def evaluate(self, size: int) -> Array:
        return np.arange(size, dtype=INT64)


broadcast = Broadcast("broadcast")
reshape = Reshape("reshape")
transpose = Transpose("transpose")
concatenate = Concatenate("concatenate")
iota = Iota("iota")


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
