"""Forward-mode differentiation. Each operation is followed by those that compute its tangent:

    func f(%x: f32[4]) {              func f(%x: f32[4], %dx: f32[4]) {
      %1: f32[4] = sin(%x)              %2: f32[4] = sin(%x)
      return %1                =>       %3: f32[4] = cos(%x)
    }                                   %4: f32[4] = scale(%dx, %3)
                                        return %2, %4
                                      }

A tangent that is known to be zero is None, and costs nothing. Rules multiply with `scale`, which is zero where either
factor is, so that the NaN of a branch that was not selected stays out.
"""

from fusetrace.ir.builder import Builder, are_floats, merge, pick
from fusetrace.ir.graph import Flags, Graph, Op, Operand, Operands, Tangents
from fusetrace.ir.ops.movement import or_zeros
from fusetrace.ir.provenance import in_derivative
from fusetrace.ir.region import Region, either, present
from fusetrace.ir.transforms.roots import corrected_tangent


def jvp(graph: Graph, active: Flags, forced: Flags | None = None, reverse: bool = False) -> tuple[Graph, list[bool]]:
    """A graph that also takes tangents for the `active` parameters, and which outputs it also gives them for.

    Those are the outputs whose tangent is not known to be zero, and the `forced` ones. With `reverse`,
    the result is meant to be transposed, so custom functions leave their choice of rule until then.
    """
    b = Builder()
    values: dict[Operand, Operand] = {x: b.param(x.type, x.name) for x in graph.params}
    seeds = merge(active, [b.param(x.type, f"d{x.name}" if x.name else "") for x in pick(graph.params, active)])
    # Keyed by the values of the new graph, since `corrected_tangent` follows their producers.
    tangents: dict[Operand, Operand | None] = dict(zip(values.values(), seeds))
    for op in graph.ops:
        b.source = op.source
        operands = [values.get(x, x) for x in op.operands]
        results, derived = _apply(b, op, operands, [tangents.get(x) for x in operands], reverse)
        if op.primitive.single_result and derived[0]:
            derived = [corrected_tangent(b, b.producers[results[0]], derived[0], tangents)]
        values.update(zip(op.results, results, strict=True))
        tangents.update(zip(results, derived, strict=True))
    outputs = [values.get(x, x) for x in graph.outputs]
    flags = present([tangents.get(x) for x in outputs])
    flags = either(flags, forced or flags)
    return b.finish(graph.name, outputs + [or_zeros(b, tangents.get(x), x.type) for x in pick(outputs, flags)]), flags


def _apply(b: Builder, op: Op, xs: Operands, ts: Tangents, reverse: bool) -> tuple[Operands, Tangents]:
    primitive = op.primitive
    if not any(ts) or not any(are_floats(op.results)):
        return b.apply(primitive, xs, op.params), [None] * len(op.results)
    if isinstance(primitive, Region):
        return primitive.jvp(b, xs, ts, op.params, reverse)
    results = b.apply(primitive, xs, op.params)
    b.source = in_derivative(op.source, "backward" if reverse else "forward", primitive.name)
    if primitive.single_result:
        return results, [primitive.jvp(b, xs, ts, results[0], **vars(op.params))]
    return results, primitive.jvp(b, xs, ts, results, **vars(op.params))
