"""Constant folding, the rules of `ir.rewrites`, and common subexpression elimination, in one sweep.

    %1: f32[] = subtract(3.0:f32, 2.0:f32)
    %2: f32[4] = broadcast(%1, shape=[4], axes=[])          %1: f32[4] = broadcast(1.0:f32, shape=[4], axes=[])
    %3: f32[4] = multiply(%x, %2)                     =>    %2: f32[4] = exp(%x)
    %4: f32[4] = exp(%3)                                    %3: f32[4] = add(%2, %2)
    %5: f32[4] = exp(%x)
    %6: f32[4] = add(%4, %5)

What a rule emits goes through the same builder, so it is simplified in turn.
"""

import collections
from collections.abc import Hashable, Sequence

from fusetrace.ir.graph import Graph, Op, Operand, Operands, Params, Primitive, map_regions
from fusetrace.ir.ops import checks, elementwise
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.folding import fold
from fusetrace.ir.region import Region
from fusetrace.ir.rewrites.rules import RULES, Rewriter

_COMMUTATIVE = frozenset(
    [
        *(elementwise.add, elementwise.multiply, elementwise.product, elementwise.equal, elementwise.not_equal),
        *(elementwise.bitwise_and, elementwise.bitwise_or, elementwise.bitwise_xor),
    ]
)


def simplify(graph: Graph) -> Graph:
    """A graph with the same results. What it makes unused is left for `remove_dead_code`."""
    return Simplifier().rebuild(graph)


class Simplifier(Rewriter):
    """A builder that adds an operation only if it has no cheaper way to the same results."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Hashable, Sequence[Operand]] = {}
        self._old_readers: collections.Counter[Operand] = collections.Counter()

    def inline(self, graph: Graph, arguments: Operands) -> list[Operand]:
        self._old_readers.update([*graph.outputs, *[x for op in graph.ops for x in op.operands]])
        return super().inline(graph, arguments)

    def replay(self, op: Op, operands: Operands) -> Operands:
        results = super().replay(op, operands)
        for old, new in zip(op.results, results):
            # If the operation was simplified to its own operand, that has lost it as a reader.
            self.readers[new] += self._old_readers[old] - (1 if new in operands else 0)
        return results

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        key = _key(primitive, operands, params)
        results = self.seen.get(key)
        if results is None or not primitive.is_pure(params):
            results = self.seen[key] = self._cheapest(primitive, operands, params)
        return results

    def _cheapest(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        if isinstance(primitive, Region):
            params = map_regions(params, lambda region: remove_dead_code(simplify(region)))
        if folded := fold(primitive, operands, params):
            return [folded]
        for rule in RULES.get(primitive, ()):
            if cheaper := rule.rewrite(self, primitive, *operands, **params.__dict__):
                return [cheaper]
        results = primitive.simplify(self, *operands, **params.__dict__)
        return super().apply(primitive, operands, params) if results is None else list(results)


def _key(primitive: Primitive, operands: Operands, params: Params) -> Hashable:
    """Equal for operations of which the first can stand for the second."""
    if primitive is checks.check:  # once a condition has held, no check of it fails, whatever that would say
        return primitive, operands[0].key
    if primitive in _COMMUTATIVE and operands[0].dtype.kind != "c":  # whose products may be fused either way
        return primitive, frozenset([x.key for x in operands])
    return (primitive, *[x.key for x in operands], *params.__dict__.items())
