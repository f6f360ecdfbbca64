"""Gives a nest of loops the transpose of a matrix whose columns it reads over and over.

    for i in range(n):                               t = a.T.copy()
        for k in range(m):                           for i in range(n):
            c[i, :i] += a[i, k] * a[:i, k]    =>         for k in range(m):
                                                             c[i, :i] += a[i, k] * t[k, :i]

The elements of a column are loaded one by one, and those of a row in vectors. A loop whose steps write to different
places keeps its columns: neighbouring steps may run in lanes, which then read rows.
"""

from dataclasses import replace

from fusetrace.codegen.graph_passes.region_pass import RegionPass
from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.ir.graph import Graph, Op, Operand, Operands, Params, Primitive, Value, map_regions
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.ops.indexing import SliceParams, Span
from fusetrace.ir.params import replace_params
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.sizes import symbols_of
from fusetrace.ir.types import ArrayType

_LEAST_LENGTH = 16  # of a column that is worth vectors
_LEAST_READS = 8  # of each element, to pay for the copy


def transpose_columns(graph: Graph) -> Graph:
    """`graph`, in which such nests read rows."""
    return _Transposer(scan).run(graph)


class _Transposer(RegionPass):
    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        if isinstance(loop := params, ScanParams):
            for matrix, param in list(zip(operands[: loop.constants], loop.body.params)):
                if len(matrix.shape) == 2 and _reads(loop, param) >= _LEAST_READS * max(1, estimate(matrix.type.size)):
                    operands = [self.emit(movement.transpose, matrix, axes=(1, 0)), *operands]
                    params = loop = _with_rows(loop, param)
                    self.has_changed = True
        return super().apply(primitive, operands, map_regions(params, self.region))


def _is_column(op: Op, loop: ScanParams, matrix: Operand) -> bool:
    """Whether `op`, in the body of `loop`, reads a column that would be better as a row."""
    if op.primitive is not indexing.slice_ or op.operands[0] is not matrix:
        return False
    span, position = SliceParams.of(op).window
    if not isinstance(span, Span) or isinstance(position, Span) or estimate(span.length) < _LEAST_LENGTH:
        return False
    windows = [SliceParams.of(x).window for x in loop.body.walk() if x.primitive is indexing.update]
    starts = [entry.start if isinstance(entry, Span) else entry for window in windows for entry in window]
    has_own_places = len(loop.body.outputs) > loop.carries or any(loop.index in symbols_of(x) for x in starts)
    return loop.index in symbols_of(position) and not has_own_places


def _passed_on(op: Op, matrix: Operand) -> tuple[ScanParams, Operand] | None:
    """The inner loop that `op` is, and its parameter for `matrix`, if that is among its constants."""
    if not isinstance(inner := op.params, ScanParams) or matrix not in op.operands[: inner.constants]:
        return None
    return inner, inner.body.params[op.operands.index(matrix)]


def _reads(loop: ScanParams, matrix: Operand) -> int:
    """About how many elements all steps read in such columns of `matrix`, a constant of the body."""
    in_a_step = 0
    for op in loop.body.ops:
        if _is_column(op, loop, matrix):
            in_a_step += estimate(op.result.type.size)
        elif inner := _passed_on(op, matrix):
            in_a_step += _reads(*inner)
    return estimate(loop.length) * in_a_step


def _with_rows(loop: ScanParams, matrix: Operand) -> ScanParams:
    """`loop` with a new first constant, the transpose of `matrix`, from which it takes those columns."""
    transposed, ops = Value(ArrayType(matrix.dtype, matrix.shape[::-1])), []
    for op in loop.body.ops:
        if _is_column(op, loop, matrix):
            window = SliceParams.of(op).window[::-1]
            op = Op(op.primitive, (transposed,), SliceParams(window=window), op.results, op.source)
        elif (inner := _passed_on(op, matrix)) and _reads(*inner):
            op = Op(op.primitive, (transposed, *op.operands), _with_rows(*inner), op.results, op.source)
        ops.append(op)
    body = replace(loop.body, params=(transposed, *loop.body.params), ops=tuple(ops))
    return replace_params(loop, body=body, constants=loop.constants + 1)
