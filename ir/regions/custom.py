"""Calls of functions that have rules of their own. A checkpoint is one with no rules.

The node stays in the graph through every transform, so that none can lose a rule. A rule is inlined
where a transform uses it, and the body only once all transforms are done.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from fusetrace.ir.builder import Builder, are_floats, build, cut, merge, pick, types_of
from fusetrace.ir.custom_rules import NO_RULES, CustomParams, Lazy, Rules
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.graph import Flags, Graph, Operand, Operands, Params, Tangents
from fusetrace.ir.interpreter import Bindings, interpret
from fusetrace.ir.ops import elementwise, movement, reduction
from fusetrace.ir.params import NO_PARAMS, replace_params
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.hooks import observe
from fusetrace.ir.region import Region, present
from fusetrace.ir.rule_builders import Batching, NotLinearError, Splitter, Transposer
from fusetrace.ir.transforms.batch import batch
from fusetrace.ir.transforms.jvp import jvp
from fusetrace.ir.transforms.reverse import reverse, transposed
from fusetrace.ir.types import Array, ArrayType


def _lazily(rule: Lazy | None, change: Callable[[Graph], Graph]) -> Lazy | None:
    return functools.cache(lambda: change(rule())) if rule else None


class CustomCall(Region[CustomParams]):
    """`body(operands)`."""

    params_type = CustomParams
    is_transient = True

    def infer(self, *xs: Operand, body: Graph, name: str, rules: Rules) -> list[ArrayType]:
        self.require(types_of(xs) == types_of(body.params), "operands must fit the body")
        return types_of(body.outputs)

    def evaluate(self, *arrays: Array, body: Graph, name: str, rules: Rules, bindings: Bindings) -> list[Array]:
        return interpret(body, arrays, bindings)

    def expand(self, b: Builder, operands: Operands, params: CustomParams) -> Operands:
        return b.inline(params.body, operands)

    def jvp(
        self, b: Builder, xs: Operands, ts: Tangents, params: CustomParams, reverse: bool
    ) -> tuple[Operands, Tangents]:
        """The call itself, and then a `custom_tangent`, which in forward mode is expanded at once.

        results   = custom_call(operands)
        d_results = custom_tangent(operands, results, d_operands)
        """
        results, rules = b.apply(self, xs, params), params.rules
        covered = rules.arguments if rules.has_derivative else 0
        totals: list[Operand | None] = [None] * len(results)
        # The rules give the part that comes through the arguments, and the body the rest.
        for by_rule in (True, False):
            active = tuple(t is not None and (n < covered) == by_rule for n, t in enumerate(ts))
            if any(active):
                node = TangentParams(
                    body=params.body, name=params.name, rules=rules if by_rule else NO_RULES, active=active
                )
                operands = [*xs, *results, *filter(None, pick(ts, active))]
                parts = b.apply(custom_tangent, operands, node) if reverse else custom_tangent.expand(b, operands, node)
                totals = [
                    b.emit(elementwise.add, x, y) if x and y else x or y
                    for x, y in zip(totals, merge(are_floats(results), parts))
                ]
        return results, totals

    def split(self, b: Splitter, xs: Operands, linear: Flags, params: CustomParams) -> Operands:
        """Reached if a user's rule calls a custom function on a tangent. Only the body shows whether that is linear."""
        return b.inline(params.body, xs)

    def batch(
        self, b: Builder, how: Batching, xs: Operands, batched: Flags, params: CustomParams
    ) -> tuple[Operands, Flags]:
        body, rules = params.body, params.rules
        forced = [rules.has_derivative and n < rules.results for n in range(len(body.outputs))]
        if rules.vmap and any(batched[: rules.arguments]) and not any(batched[rules.arguments :]):
            body, flags = rules.vmap(how.size, tuple(batched))
            observe("vmap_rule", body)
        else:
            body, flags = batch(body, how, batched, forced)
        return b.apply(self, xs, replace_params(params, body=body, rules=_batched_rules(rules, how, batched))), flags


def _batched_rules(rules: Rules, how: Batching, batched: Flags) -> Rules:
    """The rules of a batched call. The cotangent of an argument that all lanes share is the sum of theirs."""
    own, every = list(batched[: rules.arguments]), [True] * rules.results

    def batch_vjp(rule: Graph) -> Graph:
        graph, _ = batch(rule, how, [*batched, *every, *every], [True] * rules.arguments)

        def body(b: Builder, inputs: list[Operand]) -> list[Operand]:
            pairs = zip(b.inline(graph, inputs), own)
            return [ct if flag else b.emit(reduction.reduce, ct, combine="add", axes=(0,)) for ct, flag in pairs]

        return build(rule.name, types_of(graph.params), body)

    batched_jvp = _lazily(rules.jvp, lambda rule: batch(rule, how, [*batched, *own], every)[0])
    return replace(rules, jvp=batched_jvp, vjp=_lazily(rules.vjp, batch_vjp), vmap=None)


class TangentParams(CustomParams):
    """The parameters of `custom_tangent`. `active` marks the operands of the call that have a tangent."""

    active: tuple[bool, ...]


class CustomTangent(Region[TangentParams]):
    """The tangents of a custom call's float results, given its operands, its results and the `active` tangents.

    It lives only between differentiating and transposing, so that each mode can use its own rule.
    """

    params_type = TangentParams

    def infer(self, *xs: Operand, body: Graph, name: str, rules: Rules, active: Flags) -> list[ArrayType]:
        expected = [*body.params, *body.outputs, *pick(body.params, active)]
        self.require(types_of(xs) == types_of(expected), "operands must fit the body")
        return types_of(pick(body.outputs, are_floats(body.outputs)))

    def has_effect(self, params: Params) -> bool:
        return False  # the call itself has them

    def expand(self, b: Builder, operands: Operands, params: TangentParams) -> Operands:
        body, rules, active = params.body, params.rules, params.active
        xs, results, given = cut(operands, len(body.params), len(body.outputs))
        floats = are_floats(results)
        if not rules.has_derivative:
            joint = remove_dead_code(jvp(body, active, floats)[0], [False] * len(results) + [True] * sum(floats))
            return b.apply(custom_call, xs + given, CustomParams(body=joint, name=params.name, rules=NO_RULES))
        tangents = [movement.or_zeros(b, t, x.type) for x, t in zip(xs[: rules.arguments], merge(active, given))]
        if rules.jvp:
            parts = b.inline(observe("jvp_rule", rules.jvp()), xs + tangents)
        else:
            parts = _run_transposed(b, params, "vjp", xs + results[: rules.results], tangents, active)
        return pick(parts, floats[: rules.results])

    def split(self, b: Splitter, xs: Operands, linear: Flags, params: TangentParams) -> Operands:
        return b.apply_late(self, xs, params)

    def transpose(self, b: Transposer, xs: Operands, linear: Flags, cts: Tangents, params: TangentParams) -> None:
        body, rules, active = params.body, params.rules, params.active
        operands, results, tangents = cut(xs, len(body.params), len(body.outputs))
        cotangents = merge(are_floats(results), cts)
        if rules.has_derivative:
            results = results[: rules.results]
            given = [movement.or_zeros(b, ct, x.type) for x, ct in zip(results, cotangents)]
            if rules.vjp:
                parts = b.inline(observe("vjp_rule", rules.vjp()), operands + results + given)
            else:
                parts = _run_transposed(b, params, "jvp", operands, given, present(cotangents))
            parts = pick(parts, active[: rules.arguments])
        else:
            parts = b.inline(_replay(body, active, present(cotangents)), operands + list(filter(None, cotangents)))
        for tangent, part in zip(tangents, parts, strict=True):
            b.add(tangent, part)


def _replay(body: Graph, active: Flags, given: Flags) -> Graph:
    """The body's backward pass, which first computes the body again, but only once the cotangents are there."""
    forward, backward = reverse(body, active, given)

    def replay(b: Builder, inputs: list[Operand]) -> list[Operand]:
        xs, cotangents = cut(b.apply(movement.barrier, inputs, NO_PARAMS), len(body.params))
        return b.inline(backward, b.inline(forward, xs)[len(body.outputs) :] + cotangents)

    return observe(
        "replay", remove_dead_code(build(body.name, types_of([*body.params, *pick(body.outputs, given)]), replay))
    )


def _run_transposed(
    b: Builder, params: TangentParams, kind: str, known: list[Operand], inputs: list[Operand], used: Flags
) -> list[Operand]:
    """Apply the transpose of the rule `kind`, which is linear in all that follows the `known` parameters."""
    rule: Graph = getattr(params.rules, kind)()
    used = list(used[: len(inputs)])
    mode, what, other = ("reverse", "tangents", "vjp") if kind == "jvp" else ("forward", "cotangents", "jvp")
    need = f"{mode} mode through `{params.name}` needs a {other} rule, because its {kind} rule"
    complaint = f"{need} is not linear in its {what}"
    try:
        graph = transposed(remove_dead_code(rule, used), [n >= len(known) for n in range(len(rule.params))], complaint)
    except NotLinearError as error:
        raise InvalidValueError(f"{complaint}: {error}") from None
    except InvalidValueError as error:
        raise InvalidValueError(f"{need} cannot be transposed: {error}") from None
    return b.inline(observe(f"transposed_{kind}_rule", graph), known + pick(inputs, used))


custom_call = CustomCall("custom_call")
custom_tangent = CustomTangent("custom_tangent")
