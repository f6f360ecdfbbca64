"""Replaces each `sparse_product` by a call of its routine, in as many tasks as the work is worth.

    %y = sparse_product(%data, %indptr, %indices, %x, name='csc')   =>   %parts = routine(..., tasks=2)
                                                                         %y = reduce(%parts, combine='add', axes=[0])

On a GPU it becomes a gather and a scatter, which has atomics there.
"""

from fusetrace.codegen.legalize.expansion import Expansion
from fusetrace.codegen.loop_ir.costs import PARALLEL_COST, TASK_COST, estimate
from fusetrace.codegen.routines import sparse as routines
from fusetrace.codegen.routines.calling import call
from fusetrace.codegen.target import Target
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands
from fusetrace.ir.ops import movement, reduction
from fusetrace.ir.ops.sparse import SparseParams, by_scatter, sparse_product
from fusetrace.ir.sizes import bounds_of
from fusetrace.ir.types import INT64, ArrayType

_MOST_TASKS, _MOST_PARTS = 64, 8
_ENTRY_COST = 12  # of an entry, apart from its columns


def expand_sparse(graph: Graph, target: Target) -> Graph:
    """`graph` without `sparse_product`."""
    return _Expander(target).run(graph)


class _Expander(Expansion):
    def takes(self, op: Op) -> bool:
        return op.primitive is sparse_product

    def expand(self, op: Op, operands: Operands) -> Operands:
        params = SparseParams.of(op)
        data, x, size = operands[0], operands[3], params.size
        if 0 in (size, *x.shape, *data.shape):
            return [movement.full(self, ArrayType(x.dtype, (size, x.shape[1])), 0)]
        if self.target.is_gpu or min(bounds_of(size)[0], bounds_of(x.shape[0])[0]) < 1:
            return [by_scatter(self, operands, params.name, size)]
        return [self.by_routine(operands, params)]

    def by_routine(self, operands: Operands, params: SparseParams) -> Operand:
        data, x, size, name = operands[0], operands[3], params.size, params.name
        entries, columns = estimate(data.shape[0]), x.shape[1]
        cost = entries * (_ENTRY_COST + 2 * estimate(columns))
        # A part is cleared and added as a whole, so it must get a few entries for each of its rows.
        most = _MOST_TASKS if name == "csr" else min(_MOST_PARTS, entries // (2 * estimate(size)))
        tasks = max(min(cost // TASK_COST, most), 1) if cost >= PARALLEL_COST else 1
        given, options = [*operands, Constant(tasks, INT64)], {"is_vector": columns == 1}
        if name == "csr":
            result = ArrayType(x.dtype, (size, columns))
            return call(self, routines.gather_rows, given, [result], cost // tasks, options=options, tasks=tasks)[0]
        result, options = ArrayType(x.dtype, (tasks * size, columns)), {"is_coo": name == "coo", **options}
        (parts,) = call(self, routines.scatter_entries, given, [result], cost // tasks, options=options, tasks=tasks)
        stacked = movement.reshape_to(self, parts, (tasks, size, columns))
        return self.emit(reduction.reduce, stacked, combine="add", axes=(0,))
