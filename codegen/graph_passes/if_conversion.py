"""If-conversion: a branch whose sides are a few scalar operations runs both, and selects.

    %2: f64[] = cond(%p, %x)
      if_true(%3) { return multiply(%3, 2.0) }      =>      %2: f64[] = multiply(%x, 2.0)
      if_false(%4) { return %4 }                            %3: f64[] = select(%p, %2, %x)

That saves a jump which data would mispredict, and leaves the loop around it straight, so that it can run in vectors.
A side that only raises becomes a check of the predicate.
"""

from fusetrace.codegen.graph_passes.region_pass import RegionPass
from fusetrace.ir.graph import Constant, Graph, Op, Operands, Params, Primitive, Value, map_regions
from fusetrace.ir.ops import checks, elementwise, indexing, movement
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.types import BOOL, ArrayType

_MOST_COST = 12  # of both sides together, in cheap instructions


def convert_branches(graph: Graph) -> Graph:
    """`graph` without its small branches."""
    return _Converter(cond).run(graph)


class _Converter(RegionPass):
    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        params = map_regions(params, self.region)
        if not (isinstance(params, CondParams) and _is_small(params)):
            return super().apply(primitive, operands, params)
        self.has_changed, (predicate, *xs) = True, operands
        unless = self.emit(elementwise.invert, predicate), predicate
        sides = [self.inline(_failing_unless(side), [ok, *xs]) for side, ok in zip(params.branches, unless)]
        return [x if x is y else self.emit(elementwise.select, predicate, x, y) for x, y in zip(*sides)]


def _is_small(params: CondParams) -> bool:
    ops = [op for side in params.branches for op in side.ops]
    if not all(map(_can_always_run, ops)) or sum(op.primitive.cost for op in ops) > _MOST_COST:
        return False
    # Only scalars are selected. An array must be the same parameter on both sides, passed on unchanged.
    first, second = (
        [side.params.index(x) if x in side.params else None for x in side.outputs] for side in params.branches
    )
    return all(not x.shape or (a is not None and a == b) for x, a, b in zip(params.if_true.outputs, first, second))


def _can_always_run(op: Op) -> bool:
    if op.primitive is checks.check:
        return isinstance(op.operands[0], Constant) and not op.operands[0].array
    is_plain = isinstance(op.primitive, elementwise.Elementwise) or op.primitive in (movement.count, indexing.slice_)
    return is_plain and not op.result.shape


def _failing_unless(side: Graph) -> Graph:
    """`side` with a new first parameter, which its checks test in place of False."""
    ok = Value(ArrayType(BOOL, ()))
    ops = [
        Op(op.primitive, (ok, *op.operands[1:]), op.params, (), op.source) if op.has_effect else op for op in side.ops
    ]
    return Graph(side.name, (ok, *side.params), ops, side.outputs)
