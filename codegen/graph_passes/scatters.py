"""Cuts a long scatter that accumulates, such as a histogram, into parts that threads can share.

    counts[bins[i]] += w[i]                 parts[p, bins[p, i]] += w[p, i]         for each p apart
                                     =>     counts += parts.sum(0)

The number of parts follows from the sizes alone, so no result depends on the number of threads.
"""

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, map_regions
from fusetrace.ir.ops import indexing, movement, reduction
from fusetrace.ir.ops.indexing import ScatterParams, Span, scatter
from fusetrace.ir.params import NO_PARAMS
from fusetrace.ir.types import is_half

_MOST_PARTS = 16
_LEAST_UPDATES = 2**14  # of one part
_UPDATES_PER_ELEMENT = 4  # of a part's own table, which has to be filled and added


def split_scatters(graph: Graph) -> Graph:
    """`graph`, in which each such scatter has a first axis of parts."""
    return _Splitter().rebuild(graph) if any(_parts(op) > 1 for op in graph.walk()) else graph


def _parts(op: Op) -> int:
    if not (isinstance(op.params, ScatterParams) and op.params.combine and op.operands[2].shape):
        return 1
    table, updates, rows = op.result.type.size, op.operands[1].type.size, op.operands[2].shape[0]
    if not (isinstance(table, int) and isinstance(updates, int)) or is_half(op.result.dtype):
        return 1
    return min(_MOST_PARTS, int(rows), updates // max(_LEAST_UPDATES, _UPDATES_PER_ELEMENT * table))


class _Splitter(Builder):
    def replay(self, op: Op, operands: Operands) -> Operands:
        if (parts := _parts(op)) < 2:
            return self.apply(op.primitive, operands, map_regions(op.params, split_scatters))
        (x, *given), params = operands, ScatterParams.of(op)
        assert params.combine
        rows, rest = divmod(int(given[0].shape[0]), parts)

        def cut(y: Operand) -> Operand:
            return movement.reshape_to(self, self.rows(y, 0, parts * rows), (parts, rows, *y.shape[1:]))

        new, *indices = map(cut, given)
        own = movement.spread(self, self.emit(movement.iota, size=parts), indices[0].shape)
        start = Constant(-0.0 if params.combine == "add" else reduction.identity(params.combine, x.dtype), x.dtype)
        empty = movement.broadcast_to(self, start, (parts, *x.shape))
        axes = (0, *movement.shifted(params.axes))
        tables = self.emit(scatter, empty, new, own, *indices, axes=axes, combine=params.combine)
        for part in range(parts):
            x = self.apply(
                reduction.COMBINERS[params.combine], [x, indexing.take_span(self, tables, 0, part)], NO_PARAMS
            )[0]
        return self.apply(scatter, [x, *[self.rows(y, parts * rows, rest) for y in given]], params) if rest else [x]

    def rows(self, x: Operand, start: int, count: int) -> Operand:
        return indexing.take_span(self, x, 0, Span(start, count))
