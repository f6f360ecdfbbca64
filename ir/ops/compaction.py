"""Compaction: the positions at which a mask holds, as many as there turn out to be. `x[m]` gathers from those.

For a mask of 100 elements:

    %1: i64[100] = convert(%m, dtype=i64)
    %2: i64[] = reduce(%1, combine='add', axes=[0])
    bind_size(%2, symbol=k < 101)
    %3: i64[k] = nonzero(%m, size=k)
    %4: f64[k] = gather(%x, %3, axes=[0])
"""

from collections.abc import Mapping

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Flags, Op, Operand, Operands, Primitive
from fusetrace.ir.ops import elementwise, indexing, movement, reduction
from fusetrace.ir.ops.indexing import Span
from fusetrace.ir.ops.movement import SizeParams
from fusetrace.ir.ops.reduction import ReduceParams
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import BOOL, INT64, Array, ArrayType


class Nonzero(Primitive):
    """The first `size` positions at which each row of `mask` holds, and then zeros if there are fewer.

    It is a primitive so that `ir.passes.predication` can recognize it. The back end gets a running sum and a scatter.
    """

    params_type = SizeParams
    is_transient = True

    def infer(self, mask: Operand, size: Size) -> ArrayType:
        self.require(mask.dtype == BOOL and bool(mask.shape), "takes rows of bools")
        return ArrayType(INT64, (*mask.shape[:-1], size))

    def evaluate(self, mask: Array, size: int) -> Array:
        positions = np.zeros((*mask.shape[:-1], size), INT64)
        for row in np.ndindex(mask.shape[:-1]):
            found = np.flatnonzero(mask[row])[:size]
            positions[row][: len(found)] = found
        return positions

    def batch(self, b: Builder, lanes: Size, xs: Operands, _: Flags, size: Size) -> Operand:
        return b.emit(self, xs[0], size=size)

    def expand(self, b: Builder, operands: Operands, params: SizeParams) -> Operands:
        """Each position is written to the slot of its rank, or to a spare last slot, so that there is no branch."""
        (mask,), size = operands, params.size
        *rows, positions = (movement.positions_along(b, mask.shape, axis) for axis in range(len(mask.shape)))
        spare = movement.broadcast_to(b, b.emit(movement.count, size=size), mask.shape)
        slots = b.emit(elementwise.select, mask, ranks(b, mask), spare)
        table, axes = movement.full(b, ArrayType(INT64, (*mask.shape[:-1], size + 1)), 0), tuple(range(len(mask.shape)))
        table = b.emit(indexing.scatter, table, positions, *rows, slots, axes=axes, combine=None)
        return [indexing.take_span(b, table, len(rows), Span(0, size))]


nonzero = Nonzero("nonzero")


def count_selected(b: Builder, mask: Operand) -> Operand:
    """How many elements of a mask with one axis hold."""
    return b.emit(reduction.reduce, elementwise.cast(b, mask, INT64), combine="add", axes=(0,))


def counted_mask(count: Operand, producers: Mapping[Operand, Op]) -> Operand | None:
    """The mask for which `count_selected` emits `count`, if there is one."""
    total = producers.get(count)
    if total is None or total.params != ReduceParams(combine="add", axes=(0,)):
        return None
    ones = producers.get(total.operands[0])
    is_converted = ones is not None and ones.primitive is elementwise.convert
    return ones.operands[0] if ones and is_converted and ones.operands[0].dtype == BOOL else None


def ranks(b: Builder, mask: Operand) -> Operand:
    """Where `mask` holds, how many elements before it in its row do."""
    totals = b.emit(reduction.accumulate, elementwise.cast(b, mask, INT64), combine="add", axis=len(mask.shape) - 1)
    return b.emit(elementwise.subtract, totals, Constant(1, INT64))
