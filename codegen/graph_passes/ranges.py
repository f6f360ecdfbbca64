"""Value range propagation: removes the checks that cannot fail, and the handling of indices that are never negative.

    %2: i64[] = remainder(%k, 8:i64)
    %3: bool[] = less(%2, 8:i64)                        %2: i64[] = remainder(%k, 8:i64)
    check(%3, %2, error='IndexError')            =>     %3: f64[] = gather(%x, %2, axes=[0])
    %4: i64[] = select(less(%2, 0), add(%2, 8), %2)
    %5: f64[] = gather(%x, %4, axes=[0])

One forward walk gives each integer a range (`intervals.py`). A condition narrows the ranges of what it compares: after
a check of it, within a branch on it, and in the next step of a `while`. A loop's body is walked until its carries have
a fixed point, with widening. Gathers still clamp their indices, so no mistake here could reach outside an array.
"""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace

from fusetrace.codegen.graph_passes import intervals
from fusetrace.codegen.graph_passes.intervals import FALSE, TRUE, Range, join, meet, unwrapped, widest
from fusetrace.ir.graph import Constant, Graph, Op, Operand
from fusetrace.ir.ops import checks, elementwise, indexing, movement, reduction
from fusetrace.ir.ops.movement import BroadcastParams, SizeParams
from fusetrace.ir.ops.reduction import ReduceParams
from fusetrace.ir.params import replace_params
from fusetrace.ir.regions.carries import LoopParams
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.regions.loop import while_
from fusetrace.ir.sizes import bounds_of
from fusetrace.ir.types import INT64

Ranges = Sequence[Range | None]
_VISITS = 12  # of each operation on average; after that, loops stop looking for a fixed point
_WIDENINGS = 4  # walks of a loop's body, after which nothing is assumed of its carries
_INDEX = 2**40  # more than any index, and yet far from overflowing in arithmetic
_DEPTH = 6  # of the operations behind a condition that it narrows
_ORDERS = elementwise.less, elementwise.less_equal
_SHIFTS = elementwise.add, elementwise.subtract


def propagate_ranges(graph: Graph) -> Graph:
    """`graph`, with constants for the values that have only one. What that makes unused is left in it."""
    budget = _Budget(_VISITS * sum(1 for _ in graph.walk()) + 2000)
    walk = _Walk(graph, [None] * len(graph.params), budget)
    return walk.graph if walk.has_changed else graph


@dataclass
class _Budget:
    """How many more operations the walks of all regions may visit."""

    visits: int


class _Facts:
    """The ranges that hold at one point of a graph."""

    def __init__(self, known: MutableMapping[Operand, Range | None], producers: dict[Operand, Op]) -> None:
        self.known, self.producers = known, producers

    def of(self, x: Operand) -> Range | None:
        if isinstance(x, Constant) and x not in self.known:
            self.known[x] = intervals.of_constant(x)
        return self.known.get(x) or widest(x.dtype)

    def latest(self, x: Operand, depth: int = 2) -> Range | None:
        """`of`, with what has become known of the operands since `x` was computed."""
        old, op = self.of(x), self.producers.get(x)
        if not (depth and old and op and op.primitive in (*_SHIFTS, elementwise.multiply)):
            return old
        new = self.without_wrapping(op, [self.latest(y, depth - 1) for y in op.operands])
        return meet(old, new) if new else old

    def without_wrapping(self, op: Op, given: Ranges | None = None) -> Range | None:
        operands = list(map(self.of, op.operands)) if given is None else given
        known = [x for x in operands if x]
        return unwrapped(op.primitive.name, op.result.dtype, known) if len(known) == len(operands) else None

    def as_shift(self, x: Operand) -> tuple[Operand, int]:
        """`x` as a value plus a number."""
        op = self.producers.get(x)
        if op and op.primitive in _SHIFTS and x.dtype.kind == "i" and self.without_wrapping(op):
            base, step = op.operands
            if isinstance(step, Constant) and not step.shape:
                return base, int(step.array) * (1 if op.primitive is elementwise.add else -1)
        return x, 0

    def given(self, condition: Operand, holds: bool) -> "_Facts":
        """The facts where `condition` is known. These stay as they are."""
        facts = _Facts(ChainMap({}, self.known), self.producers)
        facts.narrow(condition, TRUE if holds else FALSE)
        return facts

    def narrow(self, x: Operand, to: Range, depth: int = _DEPTH) -> None:
        """Learn that all of `x` lies within `to`, and what follows for the values that it comes from."""
        if isinstance(x, Constant) or x.dtype.kind not in "biu" or not (old := self.of(x)) or to.holds(old):
            return
        if (new := meet(old, to)).low > new.high:  # only for an empty array, or on a path that is never taken
            return
        self.known[x] = new
        if depth and (op := self.producers.get(x)):
            for operand, bounds in self._implied(op, new):
                self.narrow(operand, bounds, depth - 1)

    def _implied(self, op: Op, result: Range) -> list[tuple[Operand, Range]]:
        primitive, xs = op.primitive, op.operands
        if not xs or not (first := self.of(xs[0])):
            return []
        if primitive is reduction.reduce:
            sides = {"minimum": Range(result.low, first.high), "maximum": Range(first.low, result.high)}
            side = sides.get(ReduceParams.of(op).combine)
            return [(xs[0], side)] if side and not op.result.shape else []
        if op.result.dtype.kind != "b":
            base, step = self.as_shift(op.result)
            is_widening = primitive is elementwise.convert and self.without_wrapping(op)
            return [(xs[0], Range(result.low - step, result.high - step))] if base is xs[0] or is_widening else []
        if primitive is elementwise.invert:
            return [(xs[0], FALSE if result == TRUE else TRUE)]
        if (primitive, result) in ((elementwise.bitwise_and, TRUE), (elementwise.bitwise_or, FALSE)):
            return [(x, result) for x in xs]
        if primitive in _ORDERS and (second := self.of(xs[1])):
            # `a < b` fails just if `b <= a` holds.
            (a, small), (b, large) = [(xs[0], first), (xs[1], second)][:: 1 if result == TRUE else -1]
            gap = int((primitive is elementwise.less) == (result == TRUE))
            return [(a, Range(small.low, large.high - gap)), (b, Range(small.low + gap, large.high))]
        return []


class _Walk(_Facts):
    """One walk of a region, given the ranges of its parameters. `graph` is the region with what that has shown."""

    def __init__(self, graph: Graph, params: Ranges, budget: _Budget) -> None:
        super().__init__(dict(zip(graph.params, params)), {})
        self.budget, self.has_changed, self.always_fails = budget, False, False
        self.ops: list[Op] = []
        self.same: dict[Operand, Operand] = {}
        budget.visits -= len(graph.ops)
        for op in graph.ops:
            if not self.same.keys().isdisjoint(op.operands):
                op = replace(op, operands=tuple(self.same.get(x, x) for x in op.operands))
            self.ops.append(self.visit(op))
        self.graph = replace(graph, ops=tuple(self.ops), outputs=tuple(self.same.get(x, x) for x in graph.outputs))

    def visit(self, op: Op) -> Op:
        if isinstance(op.params, LoopParams):
            return self.loop(op, op.params)
        if op.primitive is cond:
            return self.branch(op)
        if op.primitive is checks.check:
            self.always_fails |= self.of(op.operands[0]) == FALSE
            self.narrow(op.operands[0], TRUE)
        if not op.primitive.single_result:
            return op
        result = op.result
        self.producers[result] = op
        self.known[result] = bounds = self.range_of(op)
        if bounds and bounds.low == bounds.high and result.dtype.kind in "biu" and op.operands:
            if op.primitive is movement.broadcast and isinstance(op.operands[0], Constant):
                return op
            self.has_changed, number = True, Constant(bounds.low, result.dtype)
            if result.shape:
                return Op(movement.broadcast, (number,), BroadcastParams(shape=result.shape, axes=()), op.results, None)
            self.same[result] = number
        elif (chosen := self.chosen(op)) and chosen.type == result.type:
            self.has_changed, self.same[result] = True, chosen
        return op

    def range_of(self, op: Op) -> Range | None:
        primitive, xs = op.primitive, op.operands
        if primitive in (movement.count, movement.iota):
            low, high = bounds_of(SizeParams.of(op).size)
            bounds = Range(low, high) if primitive is movement.count else Range(0, max(high - 1, 0))
            return Range(*map(int, meet(bounds, Range(-(2**63), 2**63 - 1))))
        if op.result.dtype.kind not in "biu" and not any(x.dtype.kind in "iu" or self.known.get(x) for x in xs):
            return None  # as for most floats
        if primitive.is_view or primitive is indexing.gather:
            return self.of(xs[0])
        if primitive in (indexing.concatenate, indexing.update):
            return join(*map(self.of, xs))
        if primitive is reduction.reduce:
            is_extreme = ReduceParams.of(op).combine in ("minimum", "maximum")
            return self.of(xs[0]) if is_extreme and bounds_of(xs[0].type.size)[0] > 0 else None
        if primitive is elementwise.select:
            return self.range_of_choice(*xs) if op.result.dtype.kind in "iu" else None
        if primitive in _ORDERS:
            (a, first), (b, second) = map(self.as_shift, xs)
            if a is b and a.dtype.kind == "i":
                return TRUE if first + (primitive is elementwise.less) <= second else FALSE
            return self.without_wrapping(op, list(map(self.latest, xs)))
        return self.without_wrapping(op) if isinstance(primitive, elementwise.Elementwise) else None

    def range_of_choice(self, condition: Operand, x: Operand, y: Operand) -> Range | None:
        """Each side counts only where it is chosen. For arrays that is at the same position, as `latest` reads them."""
        producer = self.producers.get(condition)
        if producer and producer.primitive in _ORDERS:
            return join(self.given(condition, True).latest(x), self.given(condition, False).latest(y))
        return join(self.of(x), self.of(y))

    def chosen(self, op: Op) -> Operand | None:
        """The operand that the result is known to be."""
        if op.primitive is elementwise.select:
            return {TRUE: op.operands[1], FALSE: op.operands[2]}.get(self.of(op.operands[0]) or intervals.EITHER)
        if op.primitive in (elementwise.minimum, elementwise.maximum) and op.result.dtype.kind in "iu":
            for x, y in (op.operands, op.operands[::-1]):
                if (small := self.of(x)) and (large := self.of(y)) and small.high <= large.low:
                    return x if op.primitive is elementwise.minimum else y
        return None

    def region(self, graph: Graph, params: Ranges) -> "_Walk":
        return _Walk(graph, params, self.budget)

    def branch(self, op: Op) -> Op:
        predicate, *operands = op.operands
        sides = [
            self.region(graph, list(map(self.given(predicate, holds).latest, operands)))
            for graph, holds in zip(op.regions, (True, False))
        ]
        ends = [side for side in sides if not side.always_fails] or sides
        if len(ends) == 1:
            self.narrow(predicate, TRUE if ends[0] is sides[0] else FALSE)
        self.known.update(zip(op.results, map(join, *[map(side.of, side.graph.outputs) for side in ends])))
        self.has_changed |= any(side.has_changed for side in sides)
        return replace(op, params=CondParams(if_true=sides[0].graph, if_false=sides[1].graph))

    def loop(self, op: Op, params: LoopParams) -> Op:
        constants, starts, xs = params.inputs(op.operands)
        fixed, rows = list(map(self.of, constants)), list(map(self.of, xs))

        def at_head(facts: _Facts, carries: Sequence[Operand]) -> list[Range | None]:
            facts = facts.given(carries[0], True) if op.primitive is while_ else facts
            return [facts.latest(x) if x.type == (INT64, ()) else widest(x.dtype) for x in carries]

        def step(heads: Ranges) -> tuple[_Walk, list[Range | None]]:
            body = self.region(params.body, [*fixed, *heads, *rows])
            return body, list(map(join, entry, at_head(body, body.graph.outputs[: len(starts)])))

        heads = entry = at_head(self, starts)
        for attempt in range(_WIDENINGS + 1):
            if attempt == _WIDENINGS or self.budget.visits < 0:
                heads = [widest(x.dtype) for x in starts]
            body, ends = step(heads)
            widened = [_widened(old, new) for old, new in zip(heads, ends)]
            if all(map(intervals.are_same, widened, heads)):
                break
            heads = widened
        if ends != heads and self.budget.visits > 0:  # one round of narrowing
            body, _ = step(ends)
        finals = list(map(body.of, body.graph.outputs))
        self.known.update(zip(op.results, [*map(join, map(self.of, starts), finals), *finals[len(starts) :]]))
        self.has_changed |= body.has_changed
        return replace(op, params=replace_params(params, body=body.graph))


def _widened(old: Range | None, new: Range | None) -> Range | None:
    """The next guess for a carry that has grown: first an index, which its uses bound, and then a counter."""
    both = join(old, new)
    if old is None or both is None:
        return None

    def end(before: float, after: float, sign: int) -> float:
        if after == before:
            return after  # which may have turned out to be within reach
        if abs(after) <= intervals.COUNTER_START:
            return sign * _INDEX if abs(after) < _INDEX else intervals.COUNTER_BOUNDS[sign > 0]
        return 2**63 - 1 if sign > 0 else -(2**63)

    return Range(end(old.low, both.low, -1), end(old.high, both.high, 1))
