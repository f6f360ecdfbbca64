"""Makes an optimized graph fit for a GPU, or says which of its operations cannot run there."""

from fusetrace.codegen.routines import ROUTINES
from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import TracingError
from fusetrace.ir.foreign.base import Foreign
from fusetrace.ir.graph import Graph, Operand, Operands, Params, Primitive
from fusetrace.ir.ops import movement
from fusetrace.ir.ops.indexing import gather, scatter
from fusetrace.ir.types import INT64, ArrayType


def for_gpu(graph: Graph) -> Graph:
    """`graph`, with scatters whose result does not depend on the order of their writes."""
    for op in graph.walk():
        if op.primitive in ROUTINES:
            what = op.primitive.describe(op.params) if isinstance(op.primitive, Foreign) else "sorting"
            advice = "Do that part in a function of its own, on the CPU."
            raise TracingError(f'device="cuda" has no version of {what}. {advice}', op.source)
    return _Settling().rebuild(graph) if any(op.primitive is scatter for op in graph.walk()) else graph


class _Settling(Builder):
    """Of several writes to one element the last must win. So each first finds the winner, and writes its value."""

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        if primitive is scatter and params["combine"] is None and operands[2].type.size not in (0, 1):
            x, new, *indices = operands
            operands = [x, self.winning(x, new, indices, params["axes"]), *indices]
        params = {name: _Settling().rebuild(p) if isinstance(p, Graph) else p for name, p in params.items()}
        return super().apply(primitive, operands, params)

    def winning(self, x: Operand, new: Operand, indices: Operands, axes: tuple[int, ...]) -> Operand:
        shape, all_axes = indices[0].shape, tuple(range(len(axes)))
        nobody = movement.full(self, ArrayType(INT64, tuple(x.shape[axis] for axis in axes)), 0)
        last = self.emit(scatter, nobody, movement.numbered(self, shape), *indices, axes=all_axes, combine="maximum")
        rows = movement.reshape_to(self, new, (indices[0].type.size, *new.shape[len(shape) :]))
        return self.emit(gather, rows, self.emit(gather, last, *indices, axes=all_axes), axes=(0,))
