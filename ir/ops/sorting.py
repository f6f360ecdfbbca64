"""Sorting along the last axis, in NumPy's order: ascending, with NaN last."""

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Flags, Operand, Operands, Primitive
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import INT64, Array, ArrayType


class Sort(Primitive):
    """The elements of each row in order. Zeros of both signs may come in any order."""

    def infer(self, x: Operand) -> ArrayType:
        self.require(bool(x.shape) and x.dtype.kind in "biuf", "takes rows of real numbers")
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


def take_in_rows(b: Builder, x: Operand, positions: Operand) -> Operand:
    """From each row of `x`, the elements that the same row of `positions` names."""
    rows = [
        b.emit(movement.broadcast, b.emit(movement.iota, size=size), shape=positions.shape, axes=(axis,))
        for axis, size in enumerate(x.shape[:-1])
    ]
    return b.emit(indexing.gather, x, *rows, positions, axes=tuple(range(len(x.shape))))


sort = Sort("sort")
argsort = Argsort("argsort")
