"""Finds the values that are an array of narrower elements, widened: quantized weights, or those in 16 bits.

    %1: f32[512,64] = convert(%q, dtype=f32)
    %2: f32[512,64] = broadcast(%scales, axes=[0])
    %3: f32[512,64] = multiply(%1, %2)

With int8s in `%q`, `%1` and `%3` are such values. To store either would take four times the memory of `%q`, and four
times as long to read, so each reader had better widen the elements for itself.
"""

from collections.abc import Iterable

from fusetrace.ir.graph import Graph, Op, Operand
from fusetrace.ir.ops.contraction import contract
from fusetrace.ir.ops.elementwise import Elementwise, convert, divide
from fusetrace.ir.ops.indexing import concatenate
from fusetrace.ir.ops.movement import broadcast
from fusetrace.ir.scopes import mentioned_in
from fusetrace.ir.sizes import bounds_of
from fusetrace.ir.types import is_float

_LARGE_BYTES = 2**20  # a smaller array stays in cache, even if it is wide
_MOST_STEPS = 4  # cheap operations after the conversion: enough for a zero point, a scale and an offset


def widened_values(ops: Iterable[Op]) -> set[Operand]:
    """The results that come of a widening conversion, by views, and by cheap arithmetic with what is broadcast."""
    steps: dict[Operand, int] = {}
    repeated: set[Operand] = set()
    for op in ops:
        arrays = [x for x in op.operands if x.shape and x not in repeated]
        if op.primitive is broadcast and op.result.type.size != op.operands[0].type.size:
            repeated.add(op.result)
        elif len(arrays) != 1 or not op.primitive.single_result:
            continue
        elif op.primitive is convert and _widens(op):
            steps[op.result] = 0
        elif arrays[0] in steps and op.primitive.is_view:
            steps[op.result] = steps[arrays[0]]
        elif steps.get(arrays[0], _MOST_STEPS) < _MOST_STEPS and _is_cheap(op):
            steps[op.result] = steps[arrays[0]] + 1
    return set(steps)


def _widens(op: Op) -> bool:
    return is_float(op.result.dtype) and op.operands[0].dtype.itemsize <= min(2, op.result.dtype.itemsize // 2)


def _is_cheap(op: Op) -> bool:
    return isinstance(op.primitive, Elementwise) and op.primitive.cost <= divide.cost


def widening_of_weights(graph: Graph, constants: int) -> frozenset[Op]:
    """The operations that widen large weights for a product, in the body of a loop whose first parameters are constant.

    They are the same in every step, but each step is faster if it repeats them than if it reads their wide result.
    """
    varying: set[Operand] = set(graph.params[constants:])
    for op in graph.ops:
        if not varying.isdisjoint(op.operands) or mentioned_in(op.params):
            varying.update(op.results)
    widened = {x for x in widened_values(graph.ops) - varying if bounds_of(x.type.nbytes)[1] >= _LARGE_BYTES}
    wanted = {x for op in graph.ops if op.primitive is contract and op.result in varying for x in op.operands} & widened
    found = set()
    for op in reversed(graph.ops if wanted else ()):
        if not wanted.isdisjoint(op.results) and (op.primitive.is_view or op.primitive is concatenate or _is_cheap(op)):
            found.add(op)
            wanted.update(x for x in op.operands if x in widened or (x.dtype.kind in "iu" and x.dtype.itemsize == 1))
    return frozenset(found)
