"""Constant folding, each primitive's own identities, and common subexpressions, in one sweep."""

from collections.abc import Hashable, Sequence

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Graph, Operand, Params, Primitive, Value
from fusetrace.ir.interpreter import evaluate
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.regions.base import Region
from fusetrace.ir.sizes import bounds_of
from fusetrace.ir.varying import sizes_in

_VIEWS = (movement.reshape, movement.transpose, indexing.slice_)
_LARGE = 2**12


def simplify(graph: Graph) -> Graph:
    """A graph with the same results. What it makes unused is left for `remove_dead_code`."""
    return Simplifier().rebuild(graph)


class Simplifier(Builder):
    """A builder that adds an operation only if it has no cheaper way to the same results."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Hashable, Sequence[Operand]] = {}

    def apply(self, primitive: Primitive, operands: Sequence[Operand], params: Params) -> Sequence[Operand]:
        key = (primitive, *[x.key for x in operands], *params.items())
        if (results := self.seen.get(key)) is None or not primitive.is_pure(params):
            results = self.seen[key] = self._cheapest(primitive, operands, params)
        return results

    def _cheapest(self, primitive: Primitive, operands: Sequence[Operand], params: Params) -> Sequence[Operand]:
        if isinstance(primitive, Region):
            params = {name: remove_dead_code(simplify(p)) if isinstance(p, Graph) else p for name, p in params.items()}
        if folded := _fold(primitive, operands, params):
            return [folded]
        simpler = primitive.simplify(self, *operands, **params)
        if simpler is None:
            return super().apply(primitive, operands, params)
        return [simpler] if primitive.single_result else list(simpler)


def _fold(primitive: Primitive, operands: Sequence[Operand], params: Params) -> Constant | None:
    """The result, if the operands are constants and it takes no more memory than they do."""
    if Value in map(type, operands) or not primitive.single_result or primitive is movement.broadcast:
        return None
    arrays = [x.array for x in operands if isinstance(x, Constant)]
    if any(True for _ in sizes_in(tuple(params.values()))):
        return None
    if primitive in _VIEWS and arrays[0].size > _LARGE:  # weights, which would then be kept twice
        return None
    if bounds_of(primitive.infer(*operands, **params).size)[1] > sum(array.size for array in arrays):
        return None
    return Constant(evaluate(primitive, arrays, params)[0])
