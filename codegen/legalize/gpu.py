"""Makes an optimized graph fit for a GPU, or says which of its operations cannot run there.

In `x[i] = v`, the last write to a repeated index must win, but a GPU's threads write in any order. So each write first
finds the position of the winner for its element, and writes that value. Racing writes then all store the same:

    %y = scatter(%x, %v, %i)   ->   %last = scatter(zeros, iota, %i, combine='maximum')
                                    %winner = gather(%last, %i)
                                    %w = gather(%v, %winner)
                                    %y = scatter(%x, %w, %i)

A scatter that combines, as the first one here does, needs no such help: it runs with atomics.
"""

from fusetrace.codegen.loop_ir.costs import estimate, is_unbounded
from fusetrace.codegen.routines import sorting
from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import TracingError
from fusetrace.ir.foreign.base import what_needs_python
from fusetrace.ir.graph import Constant, Graph, Operand, Operands, Params, Primitive, map_regions
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.ops.indexing import ScatterParams, gather, scatter
from fusetrace.ir.ops.reduction import reduce
from fusetrace.ir.types import INT64, ArrayType

_PAIRS_PER_PLACE = 16  # comparisons that cost about as much as an entry of a table


def for_gpu(graph: Graph) -> Graph:
    """`graph`, with scatters whose result does not depend on the order of their writes."""
    for op in graph.walk():
        if what := "sorting" if op.primitive in sorting.PLANS else what_needs_python(op):
            advice = "Do that part in a function of its own, on the CPU."
            raise TracingError(f'device="cuda" has no version of {what}. {advice}', op.source)
    return _LastWriteWins().rebuild(graph) if any(op.primitive is scatter for op in graph.walk()) else graph


class _LastWriteWins(Builder):
    """Rebuilds a graph so that the writes of a plain scatter to one element all have the last one's value."""

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        if isinstance(params, ScatterParams) and params.combine is None and operands[2].type.size not in (0, 1):
            x, new, *indices = operands
            operands = [x, self.winning(x, new, indices, params.axes), *indices]
        return super().apply(primitive, operands, map_regions(params, lambda region: _LastWriteWins().rebuild(region)))

    def winning(self, x: Operand, new: Operand, indices: Operands, axes: tuple[int, ...]) -> Operand:
        """`new`, with each entry replaced by the last one that has the same indices."""
        shape, count = indices[0].shape, indices[0].type.size
        places = ArrayType(INT64, tuple(x.shape[axis] for axis in axes))
        is_few = not is_unbounded(count) and estimate(count) ** 2 <= _PAIRS_PER_PLACE * estimate(places.size)
        winners = self.by_pairs(indices) if is_few else self.by_table(places, indices)
        return self.emit(gather, movement.reshape_to(self, new, (count, *new.shape[len(shape) :])), winners, axes=(0,))

    def by_table(self, places: ArrayType, indices: Operands) -> Operand:
        """The position of each write's winner, from a table with an entry for each of the `places` written to."""
        axes, numbers = tuple(range(places.ndim)), movement.numbered(self, indices[0].shape)
        last = self.emit(scatter, movement.full(self, places, 0), numbers, *indices, axes=axes, combine="maximum")
        return self.emit(gather, last, *indices, axes=axes)

    def by_pairs(self, indices: Operands) -> Operand:
        """The same by comparing every pair of indices, so that a few writes to a large array need no large table."""
        count = indices[0].type.size

        def along(axis: int, x: Operand) -> Operand:
            return self.emit(
                movement.broadcast, movement.reshape_to(self, x, (count,)), shape=(count, count), axes=(axis,)
            )

        rivals = along(1, self.emit(movement.iota, size=count))
        for index in indices:
            is_same = self.emit(elementwise.equal, along(0, index), along(1, index))
            rivals = self.emit(elementwise.select, is_same, rivals, Constant(0, INT64))
        return movement.reshape_to(self, self.emit(reduce, rivals, combine="maximum", axes=(1,)), indices[0].shape)
