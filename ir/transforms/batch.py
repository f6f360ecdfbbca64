"""Vectorizes a graph along a new first axis, as `vmap` does. With `%x` batched by 8:

    func f(%x: f32[4], %w: f32[4]) {
      %2: f32[4] = multiply(%x, %w)
      %3: f32[] = reduce(%2, combine='add', axes=[0])
    =>
    func f(%x: f32[8,4], %w: f32[4]) {
      %2: f32[8,4] = broadcast(%w, shape=[8, 4], axes=[1])
      %3: f32[8,4] = multiply(%x, %2)
      %4: f32[8] = reduce(%3, combine='add', axes=[1])

The batch axis is always the first, and a value that does not depend on the batch does not get it. One position along
that axis is a *lane*.

An array cannot have another shape in each lane. So a graph in which a size comes from batched data is not vectorized:
a loop runs it for one lane after another.
"""

from fusetrace.ir.builder import Builder, build, pick
from fusetrace.ir.errors import TracingError
from fusetrace.ir.graph import PRIMITIVES, Constant, Flags, Graph, Op, Operand, Operands
from fusetrace.ir.ops import elementwise, indexing, movement, random, reduction
from fusetrace.ir.ops.random import LanesParams
from fusetrace.ir.passes.dead_code import with_params
from fusetrace.ir.region import Region, either
from fusetrace.ir.rule_builders import Batching
from fusetrace.ir.scopes import bound_by, locals_in
from fusetrace.ir.sizes import bounds_of
from fusetrace.ir.types import INT64


def batch(graph: Graph, how: Batching, batched: Flags, forced: Flags | None = None) -> tuple[Graph, list[bool]]:
    """A graph whose `batched` parameters have the batch axis, and which outputs have it. The `forced` do."""
    b = Builder()
    values: dict[Operand, Operand] = {
        x: b.param(how.type(x.type, flag), x.name) for x, flag in zip(graph.params, batched, strict=True)
    }
    has_axis: dict[Operand, bool] = dict(zip(graph.params, batched))
    for op in graph.ops:
        b.source = op.source
        if op.primitive.binds_size and has_axis.get(op.operands[0]):
            return _lane_by_lane(graph, how, batched, op), [True] * len(graph.outputs)
        results, flags = _apply(
            b, how, op, [values.get(x, x) for x in op.operands], [has_axis.get(x, False) for x in op.operands]
        )
        values.update(zip(op.results, results, strict=True))
        has_axis.update(zip(op.results, flags, strict=True))
    found = [has_axis.get(x, False) for x in graph.outputs]
    wanted = either(found, forced or found)
    return b.finish(graph.name, how.widen(b, [values.get(x, x) for x in graph.outputs], found, wanted)), wanted


def _lane_by_lane(graph: Graph, how: Batching, batched: Flags, binding: Op) -> Graph:
    """A `scan` whose body is `graph`, and whose xs are the batched parameters."""
    if not locals_in(tuple(x.shape for x in graph.outputs)).isdisjoint(bound_by(graph.ops)):
        advice = "Reduce it within the mapped function, or keep its shape with np.where."
        raise TracingError(f"a result of vmap has a length that differs between the lanes. {advice}", binding.source)
    if how.draws and any(map(_draws, graph.ops)):
        raise TracingError(
            "under vmap, random draws cannot stand beside a size that differs between the lanes", binding.source
        )
    scan = PRIMITIVES["scan"]  # by name, since `ir.regions` imports the transforms
    body = with_params(graph, pick(graph.params, batched, False) + pick(graph.params, batched))
    params = scan.params_type(
        body=body, length=how.size, reverse=False, constants=list(batched).count(False), carries=0
    )

    def loop(b: Builder, xs: list[Operand]) -> Operands:
        b.source = binding.source
        return b.apply(scan, pick(xs, batched, False) + pick(xs, batched), params)

    return build(graph.name, [how.type(x.type, flag) for x, flag in zip(graph.params, batched)], loop)


def _apply(b: Builder, how: Batching, op: Op, xs: Operands, batched: Flags) -> tuple[Operands, Flags]:
    primitive = op.primitive
    if not any(batched) and not (how.draws and _draws(op)):
        return b.apply(primitive, xs, op.params), [False] * len(op.results)
    if isinstance(primitive, Region):
        return primitive.batch(b, how, xs, batched, op.params)
    if primitive.single_result:
        return [primitive.batch(b, how.size, xs, batched, **vars(op.params))], [True]
    results, flags = primitive.batch(b, how.size, xs, batched, **vars(op.params))
    return results, flags


def _draws(op: Op) -> bool:
    """Whether `op` makes random numbers that must differ between lanes, even if no operand does."""
    if op.primitive is random.lanes:
        return LanesParams.of(op).maps > 0
    return any(_draws(inner) for region in op.regions for inner in region.ops)


def borrow_inactive(b: Builder, how: Batching, active: Operand, xs: Operands, batched: Flags) -> list[Operand]:
    """`xs`, in which each lane that is not `active` has the values of one that is.

    Such a lane then fails no check, loops no longer, and makes no NaN that the active one does not.
    """
    if bounds_of(how.size)[1] < 1 or (not locals_in(how.size) and not how.size > 0):
        return list(xs)
    positions = b.emit(elementwise.select, active, b.emit(movement.iota, size=how.size), Constant(0, INT64))
    lender = b.emit(reduction.reduce, positions, combine="maximum", axes=(0,))

    def borrow(x: Operand) -> Operand:
        lent = movement.with_batch(b, how.size, b.emit(indexing.gather, x, lender, axes=(0,)), False)
        return choose(b, active, x, lent)

    return [borrow(x) if flag else x for x, flag in zip(xs, batched, strict=True)]


def choose(b: Builder, chosen: Operand, x: Operand, y: Operand) -> Operand:
    """In each lane, `x if chosen else y`."""
    return b.emit(elementwise.select, movement.spread(b, chosen, x.shape), x, y)


def in_any_lane(b: Builder, active: Operand) -> Operand:
    """Whether a lane is active."""
    return b.emit(reduction.reduce, active, combine="maximum", axes=(0,))
