"""The loop that runs while a condition holds.

    while(constants, carries) -> carries
    body(constants, carries)  -> carries        the first carry is the condition, which the body computes anew

Each rule opens with the operands of the loop that it makes, as those of `scan` do.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fusetrace.ir.builder import Builder, build, cut, merge, pick, types_of
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.graph import Constant, Flags, Graph, Op, Operand, Operands, Params, Tangents
from fusetrace.ir.interpreter import Bindings, Interpreter
from fusetrace.ir.ops import checks, elementwise, movement, sizing
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.params import replace_params
from fusetrace.ir.passes.dead_code import narrowed, remove_dead_code, used_params, with_params
from fusetrace.ir.region import Region, fixed_point, present
from fusetrace.ir.regions.carries import LoopParams, hoist, interleave
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.rule_builders import Batching, Splitter, Transposer
from fusetrace.ir.scopes import Local
from fusetrace.ir.transforms.batch import batch, borrow_inactive, choose, in_any_lane
from fusetrace.ir.transforms.jvp import jvp
from fusetrace.ir.transforms.residuals import Enclosure
from fusetrace.ir.transforms.split import split
from fusetrace.ir.types import BOOL, INT64, Array, ArrayType

T = TypeVar("T")
_TOO_LONG = CheckParams(error="ValueError", message="while_loop needs more than max_steps={} steps")


class WhileParams(LoopParams):
    """The parameters of `while`."""

    max_steps: int | None


class While(Region[WhileParams]):
    """`carries = body(constants, carries)` for as long as the first carry, a bool, holds.

    With `max_steps` it is a scan of that many steps that may do nothing, and so it has a transpose.
    """

    params_type = WhileParams

    def infer(self, *xs: Operand, body: Graph, constants: int, max_steps: int | None) -> list[ArrayType]:
        self.require(types_of(xs) == types_of(body.params), "operands must fit the body")
        self.require(types_of(xs[constants:]) == types_of(body.outputs), "the carries must keep their types")
        self.require(xs[constants].type == (BOOL, ()), "the first carry must be one bool")
        return types_of(body.outputs)

    def evaluate(
        self, *arrays: Array, body: Graph, constants: int, max_steps: int | None, bindings: Bindings
    ) -> list[Array]:
        (fixed, carry), step, steps = cut(arrays, constants), Interpreter(body), 0
        while carry[0]:
            if steps == max_steps:
                raise checks.failure(_TOO_LONG, [steps], None)
            carry, steps = step.iterate(fixed + carry, constants, len(carry), bindings), steps + 1
        return carry

    def has_effect(self, params: Params) -> bool:
        is_limited = isinstance(params, WhileParams) and params.max_steps is not None  # and so may raise
        return is_limited or super().has_effect(params)

    def simplify(self, b: Builder, *xs: Operand, **fields: Any) -> Operands | None:
        params = WhileParams(**fields)
        if params.max_steps is not None:
            return self._counted(b, xs, params)[:-1]
        operands, hoisted = hoist(b, xs, params)
        return None if hoisted is params else b.apply(self, operands, hoisted)

    def _counted(self, b: Builder, xs: Operands, params: WhileParams) -> Operands:
        """The loop's results, and then how many steps it took. A check in the body takes the place of `max_steps`."""

        def step(inner: Builder, inputs: list[Operand]) -> list[Operand]:
            *others, steps = inputs
            inner.source = b.source
            if params.max_steps is not None:
                limit = Constant(params.max_steps, INT64)
                inner.apply(checks.check, [inner.emit(elementwise.less, steps, limit), limit], _TOO_LONG)
            return [*inner.inline(params.body, others), inner.emit(elementwise.add, steps, Constant(1, INT64))]

        operands = [*xs, Constant(0, INT64)]
        counted = replace_params(params, body=build("body", types_of(operands), step), max_steps=None)
        return b.apply(self, operands, counted)

    def _as_scan(self, b: Builder, xs: Operands, params: WhileParams, max_steps: int) -> Operands:
        """A scan of `max_steps` steps, each of which runs the body if the condition holds, and else does nothing."""
        count = params.constants
        branches = CondParams(if_true=params.body, if_false=build("idle", types_of(xs), lambda _, ins: ins[count:]))
        step = build("body", types_of(xs), lambda inner, ins: inner.apply(cond, [ins[count], *ins], branches))
        loop = ScanParams(body=step, length=max_steps, reverse=False, constants=count, carries=len(xs) - count)
        results = b.apply(scan, xs, loop)
        b.apply(checks.check, [b.emit(elementwise.invert, results[0]), Constant(max_steps, INT64)], _TOO_LONG)
        return results

    def jvp(
        self, b: Builder, xs: Operands, ts: Tangents, params: WhileParams, reverse: bool
    ) -> tuple[Operands, Tangents]:
        """One loop that computes values and tangents together.

        before    constants,              carries
        after     constants, d_constants, carries, d_carries        d_: the tangents that may be nonzero
        """
        given = params.inputs(present(ts))

        def step(carried: list[bool]) -> tuple[Graph, Flags]:
            return params.body.recall(jvp, given.constants + carried, carried, reverse)

        def grouped(primals: Sequence[T], tangents: Sequence[T]) -> list[T]:
            return interleave(cut(primals, params.constants), cut(tangents, sum(given.constants)))

        body, carried, _ = fixed_point(given.carries, params.carry_count, step)
        body = with_params(body, grouped(*cut(body.params, len(xs))))
        tangents = [movement.or_zeros(b, t, x.type) for x, t in pick(zip(xs, ts), given.constants + carried)]
        joint = replace_params(params, body=body, constants=params.constants + sum(given.constants))
        carries, d_carries = cut(b.apply(self, grouped(xs, tangents), joint), params.carry_count)
        return carries, merge(carried, d_carries)

    def split(self, b: Splitter, xs: Operands, linear: Flags, params: WhileParams) -> Operands:
        """The split of a scan: of `max_steps` steps, or of as many as a first run of the loop counts.

            early    e_constants, e_carries, steps  ->  steps        e_: those that no late value reaches
            scan     constants,   carries           ->  carries

        A loop that cannot be counted, or run twice, stays late as a whole. It cannot be transposed, which is an error
        only if a cotangent reaches it.
        """
        if params.max_steps is not None:
            return self._as_scan(b, xs, params, params.max_steps)
        given = params.inputs(linear)

        def step(carried: list[bool]) -> tuple[Graph, Flags]:
            within = Enclosure((False,) * len(xs))
            halves = params.body.recall(split, given.constants + carried, carried, within=within, memory=b.memory)
            is_carry = [n < carried.count(False) for n in range(len(halves.early.outputs))]  # and not a residual
            return remove_dead_code(halves.early, is_carry), halves.late_outputs

        body, carried, _ = fixed_point(given.carries, params.carry_count, step)
        if carried[0]:  # the condition is late, so nothing is known early
            return b.apply_late(self, xs, params)
        early = replace_params(params, body=body, constants=given.constants.count(False))
        operands = pick(xs, given.constants + carried, False)
        if not self.is_pure(params):
            return merge(carried, pick(b.apply_late(self, xs, params), carried), b.apply_early(self, operands, early))
        steps = Local("steps")
        b.apply(sizing.bind_size, [self._counted(b, operands, early)[-1]], BindParams(symbol=steps))
        counts = {"constants": params.constants, "carries": params.carry_count}
        return b.apply(scan, xs, ScanParams(body=params.body, length=steps.size, reverse=False, index=None, **counts))

    def transpose(self, b: Transposer, xs: Operands, linear: Flags, cts: Tangents, params: WhileParams) -> None:
        raise InvalidValueError(
            "reverse mode runs a loop of unknown length once more, to count its steps, and so cannot go through one "
            "that calls back. Give while_loop a max_steps, use forward mode, or write a custom vjp rule.",
            b.source,
        )

    def batch(
        self, b: Builder, how: Batching, xs: Operands, batched: Flags, params: WhileParams
    ) -> tuple[Operands, Flags]:
        """If the condition is the same in all lanes, the same loop on a batched body. If not, with B the batch axis:

            before    constants,      condition,    carries
            after     constants, any, condition[B], carries[B]        any: whether some lane's condition holds

        A lane that has finished keeps its values, while the others go on.
        """
        given, operands = params.inputs(batched), params.inputs(xs)

        def batch_body(carried: list[bool]) -> tuple[Graph, Flags]:
            return params.body.recall(batch, how, given.constants + carried, carried)

        body, carried, _ = fixed_point(given.carries, params.carry_count, batch_body)
        if not carried[0]:
            starts = how.widen(b, operands.carries, given.carries, carried)
            return b.apply(self, operands.constants + starts, replace_params(params, body=body)), carried

        every = [True] * params.carry_count
        body, _ = batch_body(every)

        def step(inner: Builder, inputs: list[Operand]) -> list[Operand]:
            constants, _, old = cut(inputs, params.constants, 1)
            active = old[0]
            stepped = inner.inline(body, borrow_inactive(inner, how, active, constants + old, given.constants + every))
            new = [choose(inner, active, after, before) for after, before in zip(stepped, old)]
            return [in_any_lane(inner, new[0]), *new]

        starts = how.widen(b, operands.carries, given.carries, every)
        inputs = [*operands.constants, in_any_lane(b, starts[0]), *starts]
        return b.apply(self, inputs, replace_params(params, body=build("body", types_of(inputs), step)))[1:], every

    def prune(self, op: Op, used: Flags) -> Op:
        """The condition is live, and so is a carry that is used or that the body reads to compute a live one."""
        params = WhileParams.of(op)

        def step(carried: list[bool]) -> tuple[Graph, Flags]:
            body = params.body.recall(remove_dead_code, carried)
            return body, params.inputs(used_params(body)).carries

        body, carried, _ = fixed_point([True, *used[1:]], len(used), step)
        constants = params.inputs(used_params(body)).constants
        body = with_params(body, pick(body.params, constants + carried))
        return narrowed(op, constants + carried, carried, replace_params(params, body=body, constants=sum(constants)))

    def in_place(self, op: Op) -> Mapping[int, int]:
        first = WhileParams.of(op).constants
        return {n: first + n for n in range(len(op.results))}


while_ = While("while")
