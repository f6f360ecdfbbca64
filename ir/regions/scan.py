"""The loop with a fixed number of steps.

    scan(constants, carries, xs) -> carries, ys
    body(constants, carries, x)  -> carries, y        x and y are one row of xs and ys

The body may mention the loop's `index`, a size that counts the rows. A reversed loop thus counts it down.

Each rule opens with the operands and results of the loop that it makes, in that form. `d_a` is the tangent of `a`, and
`ct_a` its cotangent. A list of flags is named after its group, as `.constants`, `.carries` or `.xs` of a `LoopInputs`.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fusetrace.ir.builder import Builder, cut, merge, pick, types_of
from fusetrace.ir.graph import Flags, Graph, Op, Operand, Operands, Tangents
from fusetrace.ir.interpreter import Bindings, Interpreter
from fusetrace.ir.ops import movement
from fusetrace.ir.params import replace_params
from fusetrace.ir.passes.dead_code import narrowed, remove_dead_code, used_params, with_params
from fusetrace.ir.region import Region, either, fixed_point, present
from fusetrace.ir.regions.blocks import block_length, in_blocks
from fusetrace.ir.regions.carries import LoopParams, hoist, interleave
from fusetrace.ir.rule_builders import Batching, Splitter, Transposer
from fusetrace.ir.scopes import Local, free_locals
from fusetrace.ir.sizes import Size, bounds_of, substitute
from fusetrace.ir.transforms.batch import batch
from fusetrace.ir.transforms.jvp import jvp
from fusetrace.ir.transforms.residuals import Enclosure, typical_bytes
from fusetrace.ir.transforms.split import Split, split
from fusetrace.ir.transforms.transpose import transpose
from fusetrace.ir.types import Array, ArrayType

T = TypeVar("T")


class ScanParams(LoopParams):
    """The parameters of `scan`."""

    length: Size
    reverse: bool
    carries: int
    index: Local | None = None  # the number of the row that a step works on; its limit is `length`, unless that is 0

    @property
    def carry_count(self) -> int:
        return self.carries


class Scan(Region[ScanParams]):
    """`body(constants, carries, x) -> (carries, y)` for each of `length` steps, along the first axis of xs and ys."""

    params_type = ScanParams

    def infer(
        self,
        *xs: Operand,
        body: Graph,
        length: Size,
        reverse: bool,
        constants: int,
        carries: int,
        index: Local | None = None,
    ) -> list[ArrayType]:
        fixed, carried, sliced = cut(types_of(body.params), constants, carries)
        outputs, ys = cut(types_of(body.outputs), carries)
        stacked = Batching(length, False).type
        self.require(types_of(xs) == [*fixed, *carried, *map(stacked, sliced)], "operands must fit the body")
        self.require((len(fixed), len(carried)) == (constants, carries) and bounds_of(length)[1] >= 0, "bad counts")
        self.require(outputs == carried, "the carries must keep their types")
        return [*carried, *map(stacked, ys)]

    def evaluate(
        self,
        *arrays: Array,
        body: Graph,
        length: int,
        reverse: bool,
        constants: int,
        carries: int,
        bindings: Bindings,
        index: Local | None = None,
    ) -> list[Array]:
        fixed, carry, xs = cut(arrays, constants, carries)
        ys = [np.empty([length, *[substitute(n, bindings) for n in y.shape]], y.dtype) for y in body.outputs[carries:]]
        step = Interpreter(body)
        for n in range(length)[:: -1 if reverse else 1]:
            inputs, scope = [*fixed, *carry, *[x[n, ...] for x in xs]], {**bindings, index: n} if index else bindings
            carry, y = cut(step.iterate(inputs, constants, carries, scope), carries)
            for stack, value in zip(ys, y):
                stack[n] = value
        return carry + ys

    def simplify(self, b: Builder, *xs: Operand, **fields: Any) -> Operands | None:
        params = ScanParams(**fields)
        if params.length == 0:
            empty = params.outputs(self.infer(*xs, **fields)).ys
            return params.inputs(xs).carries + [movement.full(b, type, 0) for type in empty]
        operands, hoisted = hoist(b, xs, params)
        return None if hoisted is params else b.apply(self, operands, hoisted)

    def jvp(
        self, b: Builder, xs: Operands, ts: Tangents, params: ScanParams, reverse: bool
    ) -> tuple[Operands, Tangents]:
        """One loop that computes values and tangents together.

            before    constants,              carries,            xs        ->  carries,            ys
            after     constants, d_constants, carries, d_carries, xs, d_xs  ->  carries, d_carries, ys, d_ys

        Only tangents that may be nonzero are there. A carry that gets one in a later step starts with zeros.
        """
        given = params.inputs(present(ts))
        y_count = len(params.body.outputs) - params.carries

        def step(carried: list[bool]) -> tuple[Graph, Flags]:
            return params.body.recall(jvp, given.constants + carried + given.xs, carried + [False] * y_count, reverse)

        body, carried, has_tangent = fixed_point(given.carries, params.carries, step)
        counts = sum(given.constants), sum(carried)  # of d_constants and d_carries

        # `jvp` puts all tangents after all primals, but a loop needs each in its group.
        primals, d_primals = cut(body.params, len(xs))
        carries, ys, d_carries, d_ys = cut(body.outputs, params.carries, y_count, sum(carried))
        inputs = interleave(params.inputs(primals), cut(d_primals, *counts))
        body = replace(body, params=inputs, outputs=carries + d_carries + ys + d_ys)

        active = given.constants + carried + given.xs
        tangents = [movement.or_zeros(b, t, x.type) for x, t in pick(zip(xs, ts), active)]
        joint = replace_params(
            params, body=body, constants=params.constants + sum(given.constants), carries=params.carries + sum(carried)
        )
        results = b.apply(self, interleave(params.inputs(xs), cut(tangents, *counts)), joint)
        carries, d_carries, ys, d_ys = cut(results, params.carries, sum(carried), y_count)
        return carries + ys, merge(has_tangent, d_carries + d_ys)

    def split(
        self, b: Splitter, xs: Operands, linear: Flags, params: ScanParams, is_checkpoint: bool = False
    ) -> Operands:
        """Two loops, of which the first saves for every step what the second needs.

            early    e_constants,              e_carries, e_xs        ->  e_carries, e_ys, stacks
            late     r_constants, l_constants, l_carries, l_xs, r_xs  ->  l_carries, l_ys

            e_, l_         the early and the late members of a group. A carry is late if any step makes it so
            stacks         the residuals that the body computes, with a row for each step
            r_constants    the residuals that are early constants, or for which an early result can stand
            r_xs           the other residuals: the stacks, and early xs, which need no second copy

        Invariants are hoisted first, so that none is stacked. If the stacks would be too large, the loop is cut into
        blocks. A loop over those `is_checkpoint`: it stacks only its carries, and the late one runs each block again.
        """
        xs, params = hoist(b, xs, params)  # which changes the operands, so `linear` no longer fits them
        given = params.inputs([x in b.late for x in xs])
        halves, carried, is_late_result = _split_body(b, xs, params, is_checkpoint)
        is_late = given.constants + carried + given.xs
        early_operands, early_count = pick(xs, is_late, False), is_late_result.count(False)

        early = replace_params(params, constants=given.constants.count(False), carries=carried.count(False))
        bound = early.inputs(list(zip(halves.early.params, early_operands)))
        at_hand: dict[Operand, Operand] = dict(bound.constants + bound.xs)
        is_stacked = [x not in at_hand and n not in halves.finals for n, x in enumerate(halves.residuals)]
        sizes = typical_bytes(pick(halves.residuals, is_stacked)), typical_bytes([x for x, _ in bound.carries])
        if (
            not is_checkpoint
            and self.is_pure(params)
            and (steps := block_length(params.length, *sizes, b.memory, b.is_nested))
        ):
            return self._split_in_blocks(b, xs, params, steps)
        early = replace_params(early, body=remove_dead_code(halves.early, [True] * early_count + is_stacked))
        early_results, stacks = cut(b.apply_early(self, early_operands, early), early_count)
        if not any(is_late_result):
            return early_results

        at_hand |= {halves.residuals[n]: early_results[result] for n, result in halves.finals.items()}
        saved = merge(is_stacked, stacks, [at_hand[x] for x in pick(halves.residuals, is_stacked, False)])
        is_constant = [x.type == value.type for x, value in zip(halves.residuals, saved)]

        def arranged(residuals: Sequence[T], others: Sequence[T]) -> list[T]:
            return [*pick(residuals, is_constant), *others, *pick(residuals, is_constant, False)]

        body = with_params(halves.late, arranged(*cut(halves.late.params, len(saved))))
        late = replace_params(
            params, body=body, constants=sum(is_constant) + sum(given.constants), carries=sum(carried)
        )
        return merge(is_late_result, b.apply_late(self, arranged(saved, pick(xs, is_late)), late), early_results)

    def _split_in_blocks(self, b: Splitter, xs: Operands, params: ScanParams, steps: int) -> Operands:
        """The split of the same loop, written as one over blocks of `steps`. See `blocks.py`."""
        given = params.inputs(xs)
        stacks = [Batching(params.length, False).type(y.type) for y in params.outputs(params.body.outputs).ys]
        fixed, carried = given.constants + given.xs, given.carries + [movement.full(b, type, 0) for type in stacks]

        def loop(body: Graph, length: Size, index: Local) -> ScanParams:
            return ScanParams(
                body=body, length=length, reverse=False, constants=len(fixed), carries=len(carried), index=index
            )

        def inner(b: Builder, operands: Operands, body: Graph, length: Size, index: Local) -> Operands:
            return b.apply(self, operands, loop(body, length, index))

        rows, operands = params.index or Local("row", limit=params.length), fixed + carried
        outer = loop(*in_blocks(params, rows, params.length, params.reverse, steps, operands, inner))
        return self.split(b, operands, [x in b.late for x in operands], outer, is_checkpoint=True)

    def transpose(self, b: Transposer, xs: Operands, linear: Flags, cts: Tangents, params: ScanParams) -> None:
        """A loop that runs the other way.

        before    r_constants, l_constants, carries,     l_xs, r_xs   ->  carries,          ys
        after     r_constants, sums,        ct_carries,  r_xs, ct_ys  ->  sums, ct_carries, ct_l_xs

        l_, r_    the linear members of a group, and the residuals. All carries are linear
        sums      the cotangents of l_constants. They are carries, so that each step adds to them in place
        """
        is_linear, operands, count = params.inputs(linear), params.inputs(xs), params.carries
        ct_carries, ct_ys = params.outputs(cts)
        body = transpose(
            params.body,
            linear=is_linear.constants + [True] * count + is_linear.xs,
            given=[True] * count + present(ct_ys),
            summed=is_linear.constants + [False] * (count + len(is_linear.xs)),
            complaint=b.complaint,
        )
        # `transpose` puts all residuals first, but the rows of r_xs belong after the carries.
        counts = is_linear.constants.count(False), is_linear.xs.count(False), sum(is_linear.constants) + count
        constants, residual_rows, carries, ct_rows = cut(body.params, *counts)
        body = remove_dead_code(with_params(body, constants + carries + residual_rows + ct_rows))
        backward = replace_params(
            params, body=body, reverse=not params.reverse, constants=len(constants), carries=len(carries)
        )

        linear_constants = pick(operands.constants, is_linear.constants)
        inputs = pick(operands.constants, is_linear.constants, False)
        inputs += [b.take(x) for x in linear_constants]
        inputs += [movement.or_zeros(b, ct, x.type) for ct, x in zip(ct_carries, operands.carries)]
        inputs += [*pick(operands.xs, is_linear.xs, False), *filter(None, ct_ys)]
        targets = [*linear_constants, *operands.carries, *pick(operands.xs, is_linear.xs)]
        for x, ct in zip(targets, b.apply(self, inputs, backward), strict=True):
            b.add(x, ct)

    def batch(
        self, b: Builder, how: Batching, xs: Operands, batched: Flags, params: ScanParams
    ) -> tuple[Operands, Flags]:
        """The same loop on a batched body. With B the batch axis and T the steps:

            outside    constants[B], carries[B], xs[B, T]  ->  carries[B], ys[B, T]
            the loop   constants[B], carries[B], xs[T, B]  ->  carries[B], ys[T, B]

        A carry that any step makes batched is broadcast before the first.
        """
        given, operands = params.inputs(batched), params.inputs(xs)
        y_count = len(params.body.outputs) - params.carries

        def step(carried: list[bool]) -> tuple[Graph, Flags]:
            return params.body.recall(batch, how, given.constants + carried + given.xs, carried + [False] * y_count)

        def swap_axes(values: Operands, flags: Flags) -> list[Operand]:
            return [movement.move_axis(b, x, 0, 1) if flag else x for x, flag in zip(values, flags, strict=True)]

        body, carried, has_axis = fixed_point(given.carries, params.carries, step)
        starts = how.widen(b, operands.carries, given.carries, carried)
        inputs = operands.constants + starts + swap_axes(operands.xs, given.xs)
        carries, ys = params.outputs(b.apply(self, inputs, replace_params(params, body=body)))
        return carries + swap_axes(ys, params.outputs(has_axis).ys), has_axis

    def prune(self, op: Op, used: Flags) -> Op:
        """A carry is live if its result is used, or if the body reads it to compute something live."""
        params = ScanParams.of(op)
        used_carries, used_ys = params.outputs(used)

        def step(carried: list[bool]) -> tuple[Graph, Flags]:
            body = params.body.recall(remove_dead_code, carried + used_ys)
            return body, params.inputs(used_params(body)).carries

        body, carried, _ = fixed_point(used_carries, params.carries, step)
        read = params.inputs(used_params(body))
        kept = read.constants + either(carried, read.carries) + read.xs
        body = with_params(body, pick(body.params, kept))
        pruned = replace_params(params, body=body, constants=sum(read.constants), carries=sum(carried))
        if params.index and params.index not in body.recall(free_locals):
            pruned = replace_params(pruned, index=None)
        return narrowed(op, kept, carried + used_ys, pruned)

    def in_place(self, op: Op) -> Mapping[int, int]:
        params = ScanParams.of(op)
        return {n: params.constants + n for n in range(params.carries)}


def _split_body(
    b: Splitter, xs: Operands, params: ScanParams, is_checkpoint: bool
) -> tuple[Split, list[bool], list[bool]]:
    """The halves of a step, and which of the carries and of all the results are late.

    An inner loop saves nothing of an array that it can read again. But if this loop then has to stack that whole array,
    it may take less to have the inner one save what it reads.
    """
    given, y_count = params.inputs([x in b.late for x in xs]), len(params.body.outputs) - params.carries
    constants = [b.lends or x in b.stable or not x.shape for x in params.inputs(xs).constants]
    stable = (*constants, *[False] * params.carries, *[True] * len(given.xs))
    has_finals = b.lends and not is_checkpoint  # whether the late loop may read the results of the early one
    finals = range(params.constants, params.constants + params.carries) if has_finals else range(0)

    def step(lends: bool, carried: list[bool]) -> tuple[Split, Flags]:
        late, forced = given.constants + carried + given.xs, carried + [False] * y_count
        within = Enclosure(
            stable,
            counter=params.index,
            saves_only_params=is_checkpoint,
            is_loop=True,
            carries=finals,
            is_reversed=params.reverse,
            lends=lends,
        )
        halves = params.body.recall(split, late, forced, within=within, memory=b.memory)
        return halves, halves.late_outputs

    def stacked(halves: Split) -> list[Operand]:
        fixed = halves.early.params[: given.constants.count(False)]
        return [x for n, x in enumerate(halves.residuals) if n not in halves.finals and x not in fixed]

    tries = [fixed_point(given.carries, params.carries, functools.partial(step, True))]
    arrays = {x.type for x in params.inputs(xs).carries + params.inputs(xs).constants if x.shape}
    if (
        not is_checkpoint
        and any(op.regions for op in params.body.ops)
        and any(x.type in arrays for x in stacked(tries[0][0]))
    ):
        tries.append(fixed_point(given.carries, params.carries, functools.partial(step, False)))
    return min(tries, key=lambda tried: typical_bytes(stacked(tried[0])))


scan = Scan("scan")
