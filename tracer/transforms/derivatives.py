"""Forward mode, reverse mode and Jacobians, between the user's trees and the passes of `ir.transforms`.

`Differentiated` traces the function once, to a graph `(variables, captures) -> (results, aux, effects)`. Then:

    push_forward      emits its `jvp`
    value_and_grad    emits the forward half of its `reverse`, and then the backward half on the cotangent 1
    jacobian          batches one of those over all unit vectors

A Python float in an instance may be a variable or a mere setting. It is differentiated if it can be. If the function
takes its value, as `math.sqrt` does, it is *lost*, and its derivative is None.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fusetrace.ir.builder import Builder, are_floats, build, cut, pick, types_of
from fusetrace.ir.errors import Error, InvalidTypeError, InvalidValueError
from fusetrace.ir.graph import Flags, Graph, Operand, Operands
from fusetrace.ir.ops import elementwise, indexing, movement
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.hooks import observe
from fusetrace.ir.transforms.jvp import jvp
from fusetrace.ir.transforms.reverse import reverse
from fusetrace.ir.types import ArrayType, is_inexact
from fusetrace.tracer.array import Form, Tracer, new
from fusetrace.tracer.capture.call_trace import name_of
from fusetrace.tracer.concrete import OptionalVariable
from fusetrace.tracer.numpy.base import cast, check, is_python_number
from fusetrace.tracer.numpy.dispatch import HOLDERS
from fusetrace.tracer.sizes import Sizes, resolve_graph, run_pass, same_shape
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Origin, current
from fusetrace.tracer.transforms.bodies import Call, Packed, as_traced, like
from fusetrace.tracer.transforms.float_attributes import flatten_with_floats
from fusetrace.tracer.transforms.mapping import batched
from fusetrace.tracer.transforms.variables import Argnums, Variables
from fusetrace.tracer.trees.structure import LEAF, FloatAttribute, flatten, flatten_like, is_array

T = TypeVar("T")
_REAL_RESULT = (
    "Return its .real, .imag or abs(), or use ft.vjp. For a holomorphic function, that of .real is the derivative."
)
_NO_TANGENT = (
    "a float of an instance has a tangent, but the derivative by it is lost, as in float() or math.sqrt. "
    "Use NumPy's functions on it, or give it the tangent 0.0"
)
_REAL_VARIABLES = "Pass its real and imaginary parts as two arguments, or use ft.jvp."


def _frozen(tree: object) -> set[int]:
    """The ids of the arrays that the modules in `tree` do not train."""

    def is_module(obj: object) -> bool:
        return hasattr(type(obj), "_frozen_leaves")

    return {id(leaf) for part in flatten(tree, is_module)[0] if is_module(part) for leaf in part._frozen_leaves()}


def _holding_still(graph: Graph, frozen: Flags) -> Graph:
    """`graph`, with no derivative by these of its first parameters."""

    def body(b: Builder, xs: list[Operand]) -> list[Operand]:
        flags = _padded(frozen, len(xs))
        return b.inline(graph, [b.emit(elementwise.stop_gradient, x) if flag else x for x, flag in zip(xs, flags)])

    return build(graph.name, types_of(graph.params), body)


def matching(model: Packed, tree: object, what: str) -> list[Operand]:
    """The tangents or cotangents in `tree`, one for each of `model`'s values. None stands for zeros."""
    trace, parts = current(), flatten_like(model.structure, tree, what, lenient=True)
    paths = model.structure.labels()
    result = []
    rows = zip(parts, paths, model.leaves, model.structure.in_instance())
    for x, (part, path, primal, in_instance) in zip(model.values, pick(rows, list(map(bool, model.forms)))):
        if part is None or not is_inexact(x.dtype) or (in_instance and _is_copied(part, primal, what + path)):
            result.append(movement.full(trace, x.type, 0))
            continue
        shape = as_traced(part, what).array_type.shape if is_array(part) or is_python_number(part) else None
        if shape is None or not same_shape(shape, x.shape):
            other = "a number" if is_python_number(part) else flatten(part)[1]
            found = f"has shape {shape}" if is_array(part) else f"is {other}"
            raise InvalidValueError(f"{what}{path} should be one array of shape {x.shape}, but {found}", user_source())
        result.append(cast(part, x.dtype).read())
    return result


def _is_copied(tangent: object, primal: object, path: str) -> bool:
    """Whether an instance's Python float merely came along with the structure, as through `tree.map(zeros_like, p)`."""
    if type(tangent) not in (float, complex) or type(primal) is not type(tangent):
        return tangent is primal and isinstance(primal, FloatAttribute)
    if tangent == primal == 1:  # the one value that is as likely to be meant
        warnings.warn(
            f"{path} equals its primal, and so counts as 0. For the tangent 1, write np.float64(1).", stacklevel=2
        )
    return tangent == primal


class Differentiated:
    """A call, traced with some of its arguments as the variables."""

    def __init__(
        self,
        fun: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        argnums: Argnums | None,
        has_aux: bool,
        argnames: Sequence[str] = (),
    ) -> None:
        self.call = call = Call(name_of(fun))
        given: dict[int | str, object] = dict([*enumerate(args), *kwargs.items()])
        keys = Variables(fun, len(args), kwargs, argnums, argnames)
        chosen = keys.take(given)
        leaves, structure = flatten_with_floats(chosen)
        self._optional: dict[int, OptionalVariable] = {}  # by position among the inputs
        inner = call.substitute(chosen, structure, list(map(self._variable, leaves, structure.in_instance())))
        given |= keys.places(inner)
        self.inputs = Packed(structure, leaves, [x.form for x in call.sources], [x.read() for x in call.sources])

        def pack(result: object) -> tuple[Packed, Packed]:
            value, aux = result, None
            if has_aux:
                if not (isinstance(result, tuple | list) and len(result) == 2):
                    message = f"with has_aux=True, {call.name} must return a pair (value, aux)"
                    raise InvalidTypeError(message, user_source())
                value, aux = result
            return Packed.of_leaves(*flatten_with_floats(value)), Packed.of(aux, is_array)

        self.outputs, self._aux = call.run(
            fun, [given[n] for n in range(len(args))], {key: given[key] for key in kwargs}, pack
        )
        self.graph, self.operands = call.whole(self.outputs.values + self._aux.values)
        if frozen := _frozen(chosen):
            self.graph = _holding_still(self.graph, [id(leaf) in frozen for leaf in leaves])
        # Which parameters have a tangent, and which outputs have a cotangent.
        self.active = _padded(are_floats(self.inputs.values), len(self.graph.params))
        self.given = _padded(are_floats(self.outputs.values), len(self.graph.outputs))
        self.aux: object = None  # set by `finish`

    def _variable(self, leaf: object, in_instance: bool) -> object:
        """What the function gets in place of a leaf."""
        x = as_traced(leaf, "an argument that is differentiated")
        if in_instance and _is_attribute(leaf):
            origin = self._optional[len(self.call.inputs)] = OptionalVariable("", outside=x.read())
            origin.is_lost = not is_inexact(x.dtype)
            variable = self.call.enter(x, origin)
            return leaf if origin.is_lost else FloatAttribute.of(variable)
        if not is_inexact(x.dtype) and not in_instance:
            advice = "Pass floats (1.0, not 1; x.astype(float)), or choose the arguments with argnums."
            raise InvalidTypeError(
                f"cannot differentiate with respect to a value of dtype {x.dtype}. {advice}", user_source()
            )
        return self.call.enter(x, Origin("", outside=x.read(), is_differentiated=True))

    @property
    def lost(self) -> list[bool]:
        """For each input, whether it is a number of an instance by which no derivative is known."""
        return [n in self._optional and self._optional[n].is_lost for n in range(len(self.inputs.values))]

    def lose_complex_attributes(self) -> None:
        """For a transform that needs real variables, to which they can only be settings."""
        for n, origin in self._optional.items():
            origin.is_lost |= self.inputs.values[n].dtype.kind == "c"

    def _derive(self, transform: Callable[[Graph], T]) -> T:
        """An instance's floats may be mere settings, so if a callback or a loop cannot follow them, they are lost."""
        try:
            return run_pass(transform, self.graph, self.call.sizes)
        except Error:
            if not self._optional:
                raise
        for origin in self._optional.values():
            origin.is_lost = True
        return run_pass(transform, _holding_still(self.graph, self.lost), self.call.sizes)

    def finish(self, values: Operands) -> object:
        """The function's result, given the graph's outputs. This makes its effects happen."""
        results, aux, effects = cut(values, len(self.outputs.values), len(self._aux.values))
        self.call.commit(effects)
        self.aux = self._aux.unpack(aux)
        return _with_constants(self.outputs, results)

    def forward(self) -> Graph:
        """The graph with tangents: in for each float variable, and out for each float output."""
        joint, flags = self._derive(lambda graph: jvp(graph, self.active, self.given))
        return observe("jvp", remove_dead_code(joint, [True] * len(flags) + pick(self.given, flags)))

    def pull_back(self, memory: int | None = None) -> tuple[object, "Pullback"]:
        """The function's result, and the map from its cotangents to those of the variables."""
        forward, backward = self._derive(lambda graph: reverse(graph, self.active, self.given, memory))
        values, residuals = cut(current().inline(forward, self.operands), len(self.graph.outputs))
        inputs, outputs = _without_arrays(self.inputs), _without_arrays(self.outputs)
        shapes = _Backward(backward, self.call.sizes, inputs, outputs, self.lost)
        return self.finish(values), Pullback(list(map(new, residuals)), list(map(new, _patterns(self.inputs))), shapes)


def _padded(flags: Flags, length: int) -> list[bool]:
    return [*flags, *[False] * (length - len(flags))]


def _without_arrays(packed: Packed) -> Packed:
    return Packed(packed.structure, [None] * len(packed.leaves), packed.forms, [Operand(x.type) for x in packed.values])


def _is_attribute(leaf: object) -> bool:
    """Whether a leaf inside an instance is one that only `flatten_with_floats` finds."""
    return type(leaf) in (int, float, complex) or isinstance(leaf, FloatAttribute)


def _with_constants(model: Packed, values: Operands) -> object:
    """A function's result. The plain floats of its instances stay so, and it has the structure that it was given."""
    strong = iter(flatten_like(model.structure, model.unpack(values, strong=True), "the result", lenient=True))
    return model.structure.build(
        leaf if inside and is_python_number(leaf) and not isinstance(leaf, Tracer) else value
        for leaf, inside, value in zip(model.leaves, model.structure.in_instance(), strong)
    )


def _are_patterns(model: Packed) -> list[bool]:
    """Which values say where a library object's floats are, as a sparse matrix's indices do."""
    held = pick(model.structure.in_instance(tuple(HOLDERS)), [form is not None for form in model.forms])
    return [inside and not is_inexact(x.dtype) for inside, x in zip(held, model.values)]


def _patterns(model: Packed) -> list[Operand]:
    return pick(model.values, _are_patterns(model))


def _with_zeros(model: Packed, derived: Operands, patterns: Operands, lost: Flags = ()) -> object:
    """A tree like `model`, with `derived` for its floats, zeros for its other arrays, and None for what is `lost`.

    It keeps its `patterns`: the derivative of a sparse matrix has entries where the matrix has.
    """
    given, kept = iter(derived), iter(patterns)
    values = [
        next(given) if is_inexact(x.dtype) else next(kept) if is_pattern else movement.full(current(), x.type, 0)
        for x, is_pattern in zip(model.values, _are_patterns(model))
    ]
    forms: list[Form] = ["array" if form == "array" else "scalar" for form in model.forms if form]
    return model.filled(_unless_lost(list(map(like, values, forms)), lost))


def _unless_lost(parts: Sequence[object], lost: Flags) -> list[object]:
    return [None if flag else part for part, flag in zip(parts, _padded(lost, len(parts)))]


@dataclass(eq=False, repr=False)
class _Backward:
    """What a pullback needs besides arrays. Its graph takes the residuals, and then the cotangents."""

    graph: Graph
    sizes: Sizes | None  # of the trace that made the graph, which the pullback may outlive
    inputs: Packed
    outputs: Packed
    lost: Flags


class Pullback:
    """A tree of residuals, so that it can leave the trace that made it."""

    _holds_arrays = True

    def __init__(self, residuals: Sequence[object], patterns: Sequence[object], backward: _Backward) -> None:
        self.residuals, self.patterns, self.backward = residuals, patterns, backward

    def saved(self) -> list[Operand]:
        """The residuals' values."""
        return [as_traced(x, "a residual").read() for x in self.residuals]

    def apply(self, cotangents: object) -> Any:
        """The cotangents of the variables."""
        outputs = self.backward.outputs
        seeds = pick(matching(outputs, cotangents, "cotangents"), are_floats(outputs.values))
        graph = resolve_graph(self.backward.graph, self.backward.sizes)
        derived = current().inline(graph, self.saved() + seeds)
        patterns = [as_traced(x, "a residual").read() for x in self.patterns]
        return _with_zeros(self.backward.inputs, derived, patterns, self.backward.lost)


def value_and_grad(traced: Differentiated, memory: int | None = None) -> tuple[object, object]:
    """The value of a scalar function, and its gradient."""
    outputs = traced.outputs
    if outputs.structure is not LEAF or not outputs.values or outputs.values[0].shape or not traced.given[0]:
        found = outputs.values[0].type if outputs.structure is LEAF and outputs.values else outputs.structure
        advice = "Sum it, return (value, aux) with has_aux=True, or use ft.jacrev or ft.vjp."
        raise InvalidTypeError(
            f"a gradient needs one float, but {traced.call.name} returns {found}. {advice}", user_source()
        )
    _require_real(outputs.values, f"a gradient needs a real result, but {traced.call.name} returns", _REAL_RESULT)
    value, pullback = traced.pull_back(memory)
    return value, pullback.apply(1.0)


def _require_real(values: Operands, need: str, advice: str) -> None:
    """One direction does not give the whole derivative of a complex value."""
    for x in values:
        if x.dtype.kind == "c":
            raise InvalidTypeError(f"{need} {x.dtype}. {advice}", user_source())


def push_forward(traced: Differentiated, tangents: object) -> tuple[object, object]:
    """The function's result, and its tangent."""
    given, graph = matching(traced.inputs, tangents, "tangents"), traced.forward()
    for tangent in pick(given, traced.lost):
        check(new(tangent) == 0, ValueError, _NO_TANGENT)
    seeds = pick(given, are_floats(traced.inputs.values))
    values, derived = cut(current().inline(graph, traced.operands + seeds), len(traced.graph.outputs))
    patterns = pick(values[: len(traced.outputs.values)], _are_patterns(traced.outputs))
    return traced.finish(values), _with_zeros(traced.outputs, derived, patterns)


def _on_basis(graph: Graph, known: Operands, axes: Operands) -> tuple[list[Operand], list[list[Operand]]]:
    """Run `graph`, whose last parameters are like `axes`, on every unit vector at once.

    Returns its outputs, and for each of `axes`, their parts for its unit vectors, with its shape in front.
    """
    trace = current()
    total = sum(x.type.size for x in axes)
    starts = [sum(x.type.size for x in axes[:n]) for n in range(len(axes))]
    basis = []
    for x, start in zip(axes, starts):
        shape = (total, *x.shape)
        row = new(movement.spread(trace, trace.emit(movement.iota, size=total), shape))
        basis.append(cast(row == new(movement.numbered(trace, x.shape)) + start, x.dtype).read())
    graph, flags = batched(graph, total, [False] * len(known) + [True] * len(axes), draws=False)
    results = trace.inline(observe("vmap", graph), [*known, *basis])
    wide = [movement.with_batch(trace, total, y, flag) for y, flag in zip(results, flags)]
    parts = [
        [indexing.take_span(trace, y, 0, indexing.Span(start, x.type.size)) for y in wide]
        for x, start in zip(axes, starts)
    ]
    return results, [[movement.reshape_to(trace, y, x.shape + y.shape[1:]) for y in own] for x, own in zip(axes, parts)]


def jacobian(traced: Differentiated, forward: bool) -> object:
    """For each output, a tree of its derivatives by each variable, with the output's axes first."""
    trace, count = current(), len(traced.graph.outputs)
    if _patterns(traced.inputs) or _patterns(traced.outputs):
        message = "a Jacobian cannot be a sparse matrix. Pass or return its `.data` instead, or use ft.grad or ft.vjp."
        raise InvalidTypeError(message, user_source())
    xs = pick(traced.inputs.values, are_floats(traced.inputs.values))
    ys = pick(traced.outputs.values, are_floats(traced.outputs.values))
    if forward:
        traced.lose_complex_attributes()
        variables = pick(traced.inputs.values, traced.lost, False)
        _require_real(variables, "jacfwd and hessian need real variables, but one is", _REAL_VARIABLES)
        values, columns = _on_basis(traced.forward(), traced.operands, xs)
        traced.finish(values[:count])
        blocks = [[_rotated(column[count + n], len(x.shape)) for x, column in zip(xs, columns)] for n in range(len(ys))]
    else:
        _require_real(traced.outputs.values, f"jacrev needs real results, but {traced.call.name} returns", _REAL_RESULT)
        pullback = traced.pull_back()[1]
        blocks = _on_basis(pullback.backward.graph, pullback.saved(), ys)[1]
    rows = iter(blocks)

    def row(y: Operand) -> object:
        own = iter(next(rows) if is_inexact(y.dtype) else ())
        zeros = (ArrayType(x.dtype, y.shape + x.shape) for x in traced.inputs.values)
        found = (next(own, None) if is_inexact(x.dtype) else None for x in traced.inputs.values)
        parts = [like(movement.or_zeros(trace, *pair), "scalar") for pair in zip(found, zeros)]
        return traced.inputs.filled(_unless_lost(parts, traced.lost))

    return traced.outputs.filled(list(map(row, traced.outputs.values)))


def _rotated(x: Operand, count: int) -> Operand:
    """`x` with its first `count` axes last."""
    return movement.permute(current(), x, [*range(count, len(x.shape)), *range(count)])


def stop_gradient(leaf: object) -> object:
    """A leaf with the same value and no derivative."""
    if not isinstance(leaf, Tracer) or leaf.is_concrete:
        return leaf
    current().source = user_source()
    held = new(current().emit(elementwise.stop_gradient, leaf.read()), leaf.is_ordered, leaf.form)
    return FloatAttribute.of(held) if isinstance(leaf, FloatAttribute) else held
