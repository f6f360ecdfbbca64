"""Calls of custom functions, and the tracing of their rules.

A call becomes one `custom_call`, which holds the graph of the function and a table of `Rules`. A rule is traced only
when a pass asks for it: most are never needed, and one that calls its own function would never end.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusetrace.ir.builder import cut, pick
from fusetrace.ir.custom_rules import CustomParams, Rules
from fusetrace.ir.errors import InvalidValueError, TracingError
from fusetrace.ir.graph import Flags, Graph, Operand, Operands
from fusetrace.ir.ops import movement
from fusetrace.ir.regions.custom import custom_call
from fusetrace.ir.rule_builders import Batching
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import ArrayType, is_inexact
from fusetrace.tracer.array import Tracer, VaryingSize
from fusetrace.tracer.capture.reach import Record, as_they_were, reach
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.region_trace import Body
from fusetrace.tracer.sizes import resolve, resolve_graph, same_shape
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Origin, Storage, current
from fusetrace.tracer.transforms.bodies import Call, Packed, as_traced
from fusetrace.tracer.transforms.derivatives import matching
from fusetrace.tracer.transforms.mapping import axes_for, checked_axis
from fusetrace.tracer.trees.structure import LEAF, FloatAttribute, flatten, flatten_like, is_array
from fusetrace.tracer.views import Picked

UserFunction: TypeAlias = Callable[..., object]


def call_custom(
    name: str, fun: UserFunction, rules: dict[str, UserFunction], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Emit a `custom_call` of `fun`. Its `rules`, by kind, are traced only when a transform asks for them."""
    if rules:
        args = _with_plain_floats(args)
    call, primals = Call(name), args[0] if len(args) == 1 else args
    leaves, structure = flatten(primals)
    is_data = [is_array(x) and not isinstance(x, VaryingSize) for x in leaves]
    arrays = [as_traced(x, f"the arguments of {name}") if flag else None for x, flag in zip(leaves, is_data)]
    inner = [leaf if x is None else call.enter(x, Origin("", outside=x.read())) for leaf, x in zip(leaves, arrays)]
    given = call.substitute(primals, structure, inner)
    outputs = call.run(fun, [given] if len(args) == 1 else given, kwargs, Packed.of)
    writes_floats = any(e.input is not None or is_inexact(x.dtype) for e in call.effects for x in e.values)
    if writes_floats and rules.keys() & {"jvp", "vjp"}:
        raise TracingError(
            f"{name} has a derivative rule, so it must not write to its inputs or to captured floats.", user_source()
        )

    # A rule is traced later, with its names as they are now; all that it may read must be an operand.
    tracers, records = reach([*rules.values(), *kwargs.values()] if rules else [])
    seen = [x.storage for x in tracers]
    body, operands = call.whole(outputs.values, [s for s in seen if s.trace.is_open and not s.why_unknown])
    inputs = Packed(structure, leaves, [None if x is None else x.form for x in arrays], operands[: len(call.sources)])
    tracer = _RuleTracer(call, rules, inputs, outputs, kwargs, records)
    table = Rules(
        len(inputs.values),
        len(outputs.values),
        functools.cache(tracer.jvp) if "jvp" in rules else None,
        functools.cache(tracer.vjp) if "vjp" in rules else None,
        tracer.vmap if "vmap" in rules else None,
        _origin(rules, [*pick(leaves, is_data, False), *kwargs.values()], records) if rules else None,
    )
    results, effects = cut(
        current().apply(custom_call, operands, CustomParams(body=body, name=name, rules=table)), table.results
    )
    call.commit(effects)
    if rules:
        return outputs.unpack(results)
    pairs = zip(outputs.leaves, flatten_like(outputs.structure, outputs.unpack(results), name))
    return outputs.structure.build(_alias(call, *pair) for pair in pairs)


def _with_plain_floats(args: tuple[object, ...]) -> tuple[object, ...]:
    """A rule takes the floats of an instance as settings, so no derivative by them is known."""
    leaves, structure = flatten(args, lambda x: isinstance(x, FloatAttribute))
    is_attribute = [isinstance(x, FloatAttribute) and inside for x, inside in zip(leaves, structure.in_instance())]
    if not any(is_attribute):
        return args
    plain: tuple[object, ...] = structure.build(
        x.value("a custom rule").item() if flag else x for x, flag in zip(leaves, is_attribute)
    )
    return plain


def _origin(rules: dict[str, UserFunction], statics: Sequence[object], records: Sequence[Record]) -> Hashable:
    """The code of some rules, and the plain values that they can reach."""
    values = [*statics, *[value for record in records for value in record.entries.values()]]
    codes = [getattr(x, "__code__", None) for x in (*rules.values(), *values) if not isinstance(x, Tracer)]
    return *filter(None, codes), *[repr(x) for x in values if type(x) in (bool, int, float, complex, str)]


def _alias(call: Call, inner: object, result: object) -> object:
    """`result`, but if the body returned a view of an input, the same view of the caller's array."""
    for (_, x), source in zip(call.inputs, call.sources):
        if (
            isinstance(inner, Tracer)
            and inner.storage is x.storage
            and x.form == "array"
            and not any(isinstance(v, Picked) for v in inner.views)
        ):
            return functools.reduce(Tracer.through, inner.views, source)
    return result


@dataclass
class _RuleTracer:
    """Traces the rules of one call, with the names that they use bound as they were at that call."""

    call: Call
    rules: dict[str, UserFunction]
    inputs: Packed
    outputs: Packed
    kwargs: dict[str, object]
    records: list[Record]
    _vmaps: list[tuple[Size, Flags, Graph, Flags]] = field(default_factory=list)

    def trace(self, kind: str, run: Callable[[Body, str], Operands], state: Sequence[Storage] = ()) -> Graph:
        """The graph of a rule. The captured arrays come right after the arguments, as they do in the call."""
        body, what = Body(f"{self.call.name}.{kind}"), f"the {kind} rule of {self.call.name}"
        captured, _ = body.ends(list(self.call.outer))
        with body.opened(), as_they_were(self.records):
            outputs = [*run(body, what), *body.ends(state)[1]]
        if set(body.written()) - set(state) or any(x.storage.value is not param for param, x in body.inputs):
            raise TracingError(f"{what} writes to its inputs or to outer state, or draws random numbers", user_source())
        if len(body.outer) > len(self.call.outer):
            raise TracingError(
                f"{what} reads a traced array that it does not name. Pass that as an argument.", user_source()
            )
        arguments, others = cut([param for param, _ in body.inputs], len(self.inputs.values))
        return body.graph(arguments + captured + others, outputs)

    def given(self, body: Body, model: Packed, keep_others: bool = True, types: Sequence[ArrayType] = ()) -> object:
        """A tree like `model`, of new parameters."""
        forms, origin = [form for form in model.forms if form], Origin("an argument of a rule")
        parts = [
            body.parameter(type, form, origin) for type, form in zip(types or [x.type for x in model.values], forms)
        ]
        return model.filled(parts, keep_others)

    def jvp(self) -> Graph:
        def run(body: Body, what: str) -> Operands:
            result = converted(self.rules["jvp"])(
                self.given(body, self.inputs), self.given(body, self.inputs, False), **self.kwargs
            )
            return _checked(self.outputs, result, what)

        return self.trace("jvp", run)

    def vjp(self) -> Graph:
        def run(body: Body, what: str) -> Operands:
            primals, outputs = self.given(body, self.inputs), self.given(body, self.outputs)
            return _checked(
                self.inputs,
                converted(self.rules["vjp"])(primals, self.given(body, self.outputs, False), outputs, **self.kwargs),
                what,
            )

        return self.trace("vjp", run)

    def vmap(self, size: Size, batched: Flags) -> tuple[Graph, Flags]:
        """The graph of the vmap rule, and which of its outputs are batched. It is traced once for each such request."""
        for known_size, known_batched, graph, flags in self._vmaps:
            if known_batched == batched and resolve(known_size) == resolve(size):
                return resolve_graph(graph, self.call.sizes), flags
        graph, flags = self._trace_vmap(size, batched)
        self._vmaps.append((size, batched, graph, flags))
        return graph, flags

    def _trace_vmap(self, size: Size, batched: Flags) -> tuple[Graph, Flags]:
        how = Batching(size, True)

        def run(body: Body, what: str) -> Operands:
            inputs = self.given(
                body, self.inputs, types=[how.type(x.type, flag) for x, flag in zip(self.inputs.values, batched)]
            )
            axes = self.inputs.filled([0 if flag else None for flag in batched[: len(self.inputs.values)]], False)
            result = converted(self.rules["vmap"])(inputs, axes, **self.kwargs)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise InvalidValueError(f"{what} must return a pair (outputs, out_axes)", user_source())
            kept, structure = list(map(bool, self.outputs.forms)), self.outputs.structure
            parts = pick(flatten_like(structure, result[0], f"the result of {what}", lenient=True), kept)
            out_axes = pick(axes_for(structure, result[1], f"the out_axes of {what}"), kept)
            names = pick(structure.labels(), kept)
            return [
                _batched(how, model, part, axis, f"the result{name} of {what}")
                for model, part, axis, name in zip(self.outputs.values, parts, out_axes, names)
            ]

        state = self.call.written()
        if len(state) < sum(len(effect.values) for effect in self.call.effects):
            raise TracingError(f"{self.call.name} has a vmap rule, so it must not write to its inputs", user_source())
        return self.trace("vmap", run, state), [True] * len(self.outputs.values) + [False] * len(state)


def _checked(model: Packed, result: object, what: str) -> list[Operand]:
    """What a derivative rule returned, as one value for each of `model`'s. A lone array may come in a tuple."""
    if model.structure is LEAF and (type(result) is tuple or type(result) is list) and len(result) == 1:
        (result,) = result
    return matching(model, result, f"the result of {what}")


def _batched(how: Batching, model: Operand, part: object, axis: int | None, what: str) -> Operand:
    """One result of a vmap rule, with its batch axis first."""
    if not is_array(part):
        raise InvalidValueError(f"{what} should be one array, but is {flatten(part)[1]}", user_source())
    trace, x = current(), as_traced(part, what).read()
    moved = (
        movement.with_batch(trace, how.size, x, False)
        if axis is None
        else movement.move_axis(trace, x, checked_axis(axis, len(x.shape), what), 0)
    )
    if moved.dtype != model.dtype or not same_shape(moved.shape, how.type(model.type).shape):
        message = f"{what} is {x.type} with the batch on axis {axis}, but should be {how.size} of {model.type}"
        raise InvalidValueError(message, user_source())
    return moved
