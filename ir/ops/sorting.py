"""Sorting along the last axis, in NumPy's order: ascending, with NaN last."""

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Flags, Operand, Operands, Primitive
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import INT64, Array, ArrayType, dtype_kind


class Sort(Primitive):
    """The elements of each row in order. Zeros of both signs may come in any order."""

    def infer(self, x: Operand) -> ArrayType:
        self.require(bool(x.shape) and dtype_kind(x.dtype) in "biuf", "takes rows of real numbers")
        return x.type

    def evaluate(self, x: Array) -> Array:
        return np.sort(x)

    def jvp(self, b: Builder, xs: Operands, ts: Operands, result: Operand) -> Operand:
        return ts[0] if 0 in result.shape else take_in_rows(b, ts[0], b.emit(argsort, *xs))

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags) -> Operand:
        return b.emit(self, *xs)


class Argsort(Sort):
    """The positions that put each row in order. Equal elements keep theirs."""

    def infer(self, x: Operand) -> ArrayType:
        return ArrayType(INT64, super().infer(x).shape)

    def evaluate(self, x: Array) -> Array:
        return np.argsort(x, kind="stable")


class Partition(Primitive):
    """The elements of each row, with those of the `ranks` where sorting would put them, and none on the wrong side.

    Each row has its own ranks. The order between them is open, so sorting in full will do.
    """

    def infer(self, x: Operand, ranks: Operand) -> ArrayType:
        self.require(ranks.dtype == INT64 and bool(ranks.shape) and ranks.shape[:-1] == x.shape[:-1], "takes ranks")
        return sort.infer(x)

    def evaluate(self, x: Array, ranks: Array) -> Array:
        return np.sort(x)

    def jvp(self, b: Builder, xs: Operands, ts: Operands, result: Operand) -> Operand:
        return ts[0] if 0 in result.shape else take_in_rows(b, ts[0], b.emit(argpartition, *xs))

    def batch(self, b: Builder, size: Size, xs: Operands, batched: Flags) -> Operand:
        return b.emit(self, *[movement.with_batch(b, size, x, flag) for x, flag in zip(xs, batched)])


class Argpartition(Partition):
    """The positions that put each row in the very order that `partition` does."""

    def infer(self, x: Operand, ranks: Operand) -> ArrayType:
        return ArrayType(INT64, super().infer(x, ranks).shape)

    def evaluate(self, x: Array, ranks: Array) -> Array:
        return np.argsort(x, kind="stable")


def take_in_rows(b: Builder, x: Operand, positions: Operand) -> Operand:
    """From each row of `x`, the elements that the same row of `positions` names."""
    rows = [movement.positions_along(b, positions.shape, axis) for axis in range(len(x.shape) - 1)]
    return b.emit(indexing.gather, x, *rows, positions, axes=tuple(range(len(x.shape))))


sort = Sort("sort")
argsort = Argsort("argsort")
partition = Partition("partition")
argpartition = Argpartition("argpartition")
