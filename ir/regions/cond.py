"""The branch.

    cond(predicate, operands) -> results
    if_true(operands), if_false(operands) -> results        both take every operand, and give the same types

Each rule opens with the operands and results of the branch that it makes. `d_a` is the tangent of `a`, and `ct_a` its
cotangent.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from fusetrace.ir.accesses import origins_of
from fusetrace.ir.builder import Builder, build, cut, merge, pick, types_of
from fusetrace.ir.graph import Constant, Flags, Graph, Op, Operand, Operands, Params, Tangents
from fusetrace.ir.interpreter import Bindings, interpret
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.passes.dead_code import narrowed, remove_dead_code, used_params, with_params
from fusetrace.ir.region import Region, either, in_place_pairs, present, reusing_pairs
from fusetrace.ir.rule_builders import Batching, Splitter, Transposer, not_linear
from fusetrace.ir.transforms.batch import batch, borrow_inactive, choose, in_any_lane
from fusetrace.ir.transforms.jvp import jvp
from fusetrace.ir.transforms.residuals import Enclosure
from fusetrace.ir.transforms.split import Split, split
from fusetrace.ir.transforms.transpose import transpose
from fusetrace.ir.types import BOOL, Array, ArrayType

T = TypeVar("T")


class CondParams(Params):
    """The parameters of `cond`."""

    if_true: Graph
    if_false: Graph

    @property
    def branches(self) -> tuple[Graph, Graph]:
        """Both graphs, the true one first."""
        return self.if_true, self.if_false


def _agreeing(
    params: CondParams, change: Callable[[Graph, Flags | None], tuple[T, Flags]]
) -> tuple[list[T], list[bool]]:
    """Both branches transformed by `change`, which flags their outputs, so that they agree in those flags.

    If an output has a tangent in one branch, say, the other is transformed again and forced to give one too.
    """
    tries = [change(branch, None) for branch in params.branches]
    flags = either(tries[0][1], tries[1][1])
    agreed = [
        made if list(own) == flags else change(branch, flags)[0] for branch, (made, own) in zip(params.branches, tries)
    ]
    return agreed, flags


def _with_branches(graphs: Iterable[Graph]) -> CondParams:
    if_true, if_false = graphs
    return CondParams(if_true=if_true, if_false=if_false)


class Cond(Region[CondParams]):
    """`if_true(operands) if predicate else if_false(operands)`. The predicate is the first operand."""

    params_type = CondParams

    def infer(self, predicate: Operand, *xs: Operand, if_true: Graph, if_false: Graph) -> list[ArrayType]:
        self.require(predicate.type == (BOOL, ()), "the predicate must be one bool")
        self.require(types_of(xs) == types_of(if_true.params) == types_of(if_false.params), "operands must fit")
        self.require(types_of(if_true.outputs) == types_of(if_false.outputs), "the branches must agree")
        return types_of(if_true.outputs)

    def evaluate(
        self, predicate: Array, *arrays: Array, if_true: Graph, if_false: Graph, bindings: Bindings
    ) -> list[Array]:
        return interpret(if_true if predicate else if_false, arrays, bindings)

    def simplify(
        self, b: Builder, predicate: Operand, *xs: Operand, if_true: Graph, if_false: Graph
    ) -> Operands | None:
        return b.inline(if_true if predicate.array else if_false, xs) if isinstance(predicate, Constant) else None

    def jvp(
        self, b: Builder, xs: Operands, ts: Tangents, params: CondParams, reverse: bool
    ) -> tuple[Operands, Tangents]:
        """One branch that computes values and tangents together.

        predicate, operands, d_operands  ->  results, d_results
        """
        graphs, flags = _agreeing(params, lambda graph, forced: graph.recall(jvp, present(ts[1:]), forced, reverse))
        results, tangents = cut(b.apply(self, [*xs, *filter(None, ts)], _with_branches(graphs)), len(flags))
        return results, merge(flags, tangents)

    def split(self, b: Splitter, xs: Operands, linear: Flags, params: CondParams) -> Operands:
        """Two branches on the same predicate.

        early    predicate, e_operands                                       ->  e_results, r_true, r_false
        late     predicate, e_operands, r_true, r_false, l_operands          ->  l_results

        e_, l_             the early and the late members of a group
        r_true, r_false    the residuals that each side computes. The side that runs gives zeros for the other's
        """
        predicate = xs[0]
        if linear[0]:
            return b.apply_late(self, xs, params)

        def split_branch(graph: Graph, forced: Flags | None) -> tuple[Split, Flags]:
            within = Enclosure(tuple(x in b.stable for x in xs[1:]), lends=b.lends)
            halves = graph.recall(split, linear[1:], forced, within=within, memory=b.memory)
            return halves, halves.late_outputs

        sides, is_late_result = _agreeing(params, split_branch)
        early_operands, early_count = pick(xs[1:], linear[1:], False), is_late_result.count(False)
        # The other residuals are early operands, which the late branch is given anyway.
        is_computed = [[x not in side.early.params for x in side.residuals] for side in sides]
        saved_types = [types_of(pick(side.residuals, flags)) for side, flags in zip(sides, is_computed)]

        def early(n: int, inner: Builder, inputs: list[Operand]) -> list[Operand]:
            results, residuals = cut(inner.inline(sides[n].early, inputs), early_count)
            own = pick(residuals, is_computed[n])
            zeros = [movement.full(inner, type, 0) for type in saved_types[1 - n]]
            return results + (own + zeros if n == 0 else zeros + own)

        def late(n: int, inner: Builder, inputs: list[Operand]) -> list[Operand]:
            given, *saved, tangents = cut(inputs, len(early_operands), *map(len, saved_types))
            at_hand = dict(zip(sides[n].early.params, given))
            residuals = merge(is_computed[n], saved[n], [at_hand[x] for x in sides[n].residuals if x in at_hand])
            return inner.inline(sides[n].late, residuals + tangents)

        def branches(body: Callable[[int, Builder, list[Operand]], list[Operand]], inputs: Operands) -> CondParams:
            names = enumerate(("if_true", "if_false"))
            return _with_branches(build(name, types_of(inputs), functools.partial(body, n)) for n, name in names)

        outputs = b.apply_early(self, [predicate, *early_operands], branches(early, early_operands))
        early_results, saved = cut(outputs, early_count)
        inputs = early_operands + saved + pick(xs, linear)
        return merge(is_late_result, b.apply_late(self, [predicate, *inputs], branches(late, inputs)), early_results)

    def transpose(self, b: Transposer, xs: Operands, linear: Flags, cts: Tangents, params: CondParams) -> None:
        """A branch between the transposes of the two sides.

        before    predicate, residuals, l_operands        ->  results
        after     predicate, residuals, sums, ct_results  ->  sums

        sums      the cotangents so far of the linear operands that have one, to which the side adds in place
        """
        if linear[0]:
            raise not_linear("cond", b.source)
        sums = [b.sums.pop(x, None) if flag else None for x, flag in zip(xs[1:], linear[1:])]
        graphs = [transpose(branch, linear[1:], present(cts), present(sums), b.complaint) for branch in params.branches]
        operands = [*pick(xs, linear, False), *filter(None, sums), *filter(None, cts)]
        for x, ct in zip(pick(xs, linear), b.apply(self, operands, _with_branches(graphs)), strict=True):
            b.add(x, ct)

    def batch(
        self, b: Builder, how: Batching, xs: Operands, batched: Flags, params: CondParams
    ) -> tuple[Operands, Flags]:
        """If the predicate is the same in all lanes, a branch between the batched sides. If not:

        yes     = cond(any(predicate),  operands)        if_true, or else zeros
        no      = cond(any(~predicate), operands)        if_false, or else zeros
        results = select(predicate, yes, no)
        """
        graphs, flags = _agreeing(params, lambda graph, forced: graph.recall(batch, how, batched[1:], forced))
        if not batched[0]:
            return b.apply(self, xs, _with_branches(graphs)), flags
        chosen = xs[0], b.emit(elementwise.invert, xs[0])
        yes, no = (self._for_lanes(b, how, active, graph, xs[1:], batched[1:]) for active, graph in zip(chosen, graphs))
        # What both branches merely pass on stays as it is, and so may stay unbatched.
        passed = zip(*[branch.recall(_origins, _passed_on) for branch in params.branches])
        sources = [first if first == second else None for first, second in passed]
        both = zip(*[how.widen(b, side, flags, [True] * len(flags)) for side in (yes, no)])
        results = [xs[n] if n else choose(b, xs[0], *pair) for n, pair in zip(sources, both)]
        return results, [batched[n] if n else True for n in sources]

    def _for_lanes(
        self, b: Builder, how: Batching, active: Operand, graph: Graph, xs: Operands, batched: Flags
    ) -> Operands:
        """Run a batched branch if any lane takes it."""
        skipped = build("skipped", types_of(xs), lambda b, _: [movement.full(b, x.type, 0) for x in graph.outputs])
        operands = [in_any_lane(b, active), *borrow_inactive(b, how, active, xs, batched)]
        return b.apply(self, operands, CondParams(if_true=graph, if_false=skipped))

    def prune(self, op: Op, used: Flags) -> Op:
        graphs = [branch.recall(remove_dead_code, used) for branch in CondParams.of(op).branches]
        kept = either(*map(used_params, graphs))
        return narrowed(op, [True, *kept], used, _with_branches(with_params(g, pick(g.params, kept)) for g in graphs))

    def in_place(self, op: Op) -> Mapping[int, int]:
        """The results that, in both branches, are one operand or the result of writes to it."""
        starts = zip(*[branch.recall(_origins, in_place_pairs) for branch in CondParams.of(op).branches])
        return {n: first for n, (first, second) in enumerate(starts) if first and first == second}

    def replaces(self, op: Op) -> Mapping[int, int]:
        """The arrays that a branch passes on or computes from one operand, as after `w -= g`."""
        taken, pairs = self.in_place(op), {}
        free = set(range(1, len(op.operands))) - set(taken.values())
        # What one side passes on is the better guess: it is the old value of the same variable.
        ways = (in_place_pairs, _written_or_recomputed)
        starts = zip(*[branch.recall(_origins, way) for way in ways for branch in CondParams.of(op).branches])
        for n, candidates in enumerate(starts):
            position = next((position for position in candidates if position in free), None)
            if position and n not in taken and op.results[n].shape:
                pairs[n] = position
                free.remove(position)
        return pairs


def _origins(branch: Graph, descent: Callable[[Op], Mapping[int, int]]) -> list[int | None]:
    """`origins_of`, as positions among the operands of the `cond`. The predicate is first, so they start at 1."""
    return [None if n is None else n + 1 for n in origins_of(branch, descent)]


def _passed_on(op: Op) -> Mapping[int, int]:
    """No result of an operation is merely an operand that is passed on."""
    return {}


def _written_or_recomputed(op: Op) -> Mapping[int, int]:
    """The target of an operator such as `-=` is its first operand."""
    if isinstance(op.primitive, elementwise.Elementwise) and op.operands[0].type == op.result.type:
        return {0: 0}
    return reusing_pairs(op)


cond = Cond("cond")
