"""Traces a call into a graph that stands alone: captured arrays become constants, and all rules are traced."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusetrace._export import trees
from fusetrace._export.signature import Leaf, Signature, as_input, readings, type_of
from fusetrace._export.spec import Spec
from fusetrace._jit.tracing import checked_trace
from fusetrace.ir.builder import Builder, cut
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError, TracingError
from fusetrace.ir.files.close_rules import close_rules
from fusetrace.ir.graph import Constant, Graph, Operand
from fusetrace.ir.ops import elementwise, indexing
from fusetrace.ir.passes.dead_code import remove_dead_code, used_params
from fusetrace.ir.sizes import Size, symbols_of
from fusetrace.ir.types import UINT64, ArrayType
from fusetrace.tracer.capture.call_trace import name_of
from fusetrace.tracer.capture.inputs import Input, import_array
from fusetrace.tracer.results import Traced
from fusetrace.tracer.sizes import Sizes
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.structure import flatten

STATE = ArrayType(UINT64, (2,))  # of a generator
_KEY_STEP = 0x9E3779B97F4A7C15  # sets the streams of several generators apart


class Frozen(NamedTuple):
    """A function for one signature."""

    signature: Signature
    graph: Graph


def freeze(
    fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], shapeless: bool, with_rules: bool = True
) -> Frozen:
    """Trace the first reading of the arguments that works."""
    if not callable(fun):
        raise InvalidTypeError(f"expected a function, not {fun!r}", user_source())
    if active():
        raise TracingError("a function cannot be exported from inside one that is being traced", user_source())
    calls = list(readings(args, kwargs))
    first, *unpacked = [call for call in calls if binds(fun, *call)] or calls[:1]
    try:
        return _Freezer(fun, *first, shapeless, with_rules).frozen()
    except Exception:
        for call in unpacked:
            with contextlib.suppress(Exception):
                return _Freezer(fun, *call, shapeless, with_rules).frozen()
        raise


def binds(fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `fun` can take these arguments, as far as its signature tells."""
    try:
        inspect.signature(fun).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # it has no signature to ask
    return True


class _Freezer:
    def __init__(
        self, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], shapeless: bool, with_rules: bool
    ) -> None:
        self.name, self.sizes = name_of(fun), Sizes(shapeless, may_freeze=False)
        leaves, self.structure = flatten((args, kwargs), lambda x: isinstance(x, Spec))
        self.leaves = [self.stand_in(leaf if isinstance(leaf, Spec) else as_input(leaf)) for leaf in leaves]
        args, kwargs = self.structure.build(iter(self.leaves))
        # One vmap is left open, so that draws can later be told from those of a generator that the function made.
        complete = close_rules if with_rules else None
        view = import_array if with_rules else None  # a file suits any device, and a library only the CPU
        self.traced: Traced = checked_trace(
            fun, args, kwargs, sizes=self.sizes, maps=1, complete=complete, device_view=view, is_exported=True
        )

    def stand_in(self, leaf: Any) -> Any:
        """An object of its own for each input, since one that is given twice is still two."""
        if isinstance(leaf, Spec):
            try:
                array = np.empty([1 if isinstance(size, str) else size for size in leaf.shape], leaf.dtype)
            except (MemoryError, ValueError):
                advice = "Give a large size a name, as in ft.Spec(('n', 3), dtype), and it is taken from each call."
                raise OutOfMemoryError(f"{leaf} is too large for this machine. {advice}", user_source()) from None
            self.sizes.given[id(array)] = leaf.shape
            return array
        if isinstance(leaf, np.ndarray) and (kind := type_of(leaf)):
            return np.empty(leaf.shape, kind.dtype)
        if type(leaf) is complex:
            return complex(leaf.real, leaf.imag)
        return leaf * 1.0 if type(leaf) is float else leaf

    def frozen(self) -> Frozen:
        traced, unclaimed = self.traced, dict(enumerate(self.traced.inputs))
        nodes: list[trees.Node] = []
        positions: list[int] = []
        for leaf in self.leaves:
            position = next((n for n, x in unclaimed.items() if x.place.obj is leaf), None)
            if position is None or unclaimed.pop(position).is_revealed:
                nodes.append(trees.static(leaf))
            else:
                nodes.append(["array", len(positions)])
                positions.append(position)
        # Generators come in the order of their first use. The parameters are appended for one that no operation reads.
        uses = [x for op in traced.graph.ops for x in op.operands] + list(traced.graph.params)
        generators = [n for n in traced.written if n not in positions]
        generators.sort(key=lambda n: uses.index(traced.graph.params[n]))
        self.refuse_effects([traced.inputs[n] for n in generators])
        graph = self.closed(positions, generators)
        signature = Signature(
            self.name,
            trees.describe(self.structure, iter(nodes)),
            trees.describe(traced.finish.structure, map(self.result, traced.finish.picks)),
            [Leaf(x.name, traced.inputs[n].tracer.form, x.type) for n, x in zip(positions, graph.params)],
            [Leaf(f"out{n}", form, x.type) for n, (form, x) in enumerate(zip(traced.forms, graph.outputs))],
            [positions.index(n) for n in traced.written if n in positions],
            bool(generators),
            self.passed_sizes(),
            list(traced.conditions or ()),
        )
        if not trees.can_build(signature.results):
            message = (
                f"the keys and static values that {self.name} returns must be None, bools, ints, floats or strings"
            )
            raise InvalidTypeError(message, user_source())
        if not signature.is_solvable:
            raise InvalidValueError(f"the sizes of {signature} cannot be told from its arguments", user_source())
        return Frozen(signature, graph)

    def refuse_effects(self, written: Sequence[Input]) -> None:
        if x := next((x for x in written if not x.tracer.storage.is_counter), None):
            message = f"{self.name} writes to `{x.place.path}`, which it captures, and which would be a constant."
            raise TracingError(f"{message} Pass it as an argument, or put a model in eval mode.", user_source())
        if self.traced.finish.assignments:
            *_, key, _ = self.traced.finish.assignments[0]
            message = f"{self.name} assigns to the entry {key!r} of its caller's, which an exported function cannot."
            raise TracingError(f"{message} Write into the array with `a[...] = value`, or return it.", user_source())

    def result(self, pick: int) -> trees.Node:
        count, exposed = len(self.traced.forms), self.traced.exposed
        if pick < count:
            return ["array", pick]
        objects = [*map(self.traced.guards.objects.__getitem__, exposed), *self.traced.finish.statics]
        if type(value := objects[pick - count]) not in (type(None), bool, int, float, complex, str):
            kind = type(value).__name__
            raise InvalidTypeError(f"{self.name} returns a {kind}, which cannot be exported", user_source())
        return trees.static_result(value)

    def passed_sizes(self) -> dict[str, Size]:
        """Those that the user named, and each other that is not known from the ones before it."""
        named = {size for shape in self.sizes.given.values() for size in shape}
        passed: dict[str, Size] = {}
        for name, size in self.sizes.named.items():
            if name in named or symbols_of(size).difference(*map(symbols_of, passed.values())):
                passed[name] = size
        return passed

    def closed(self, positions: Sequence[int], generators: Sequence[int]) -> Graph:
        """The graph with only the arguments as parameters, and one state for all of its generators."""
        traced, b, graph = self.traced, Builder(), remove_dead_code(self.traced.graph)
        given: dict[int, Operand] = {n: b.param(graph.params[n].type, graph.params[n].name) for n in positions}
        if generators:
            state = b.param(STATE, "rng")
            for k, n in enumerate(generators):
                given[n] = b.emit(elementwise.add, state, Constant([k * _KEY_STEP % 2**64, 0], UINT64))
        for n, (x, is_used) in enumerate(zip(traced.inputs, used_params(graph))):
            if n not in given:
                given[n] = Constant(np.array(x.place.obj, x.param.dtype, order="C")) if is_used else x.param
        results, finals = cut(b.inline(graph, [given[n] for n in range(len(given))]), len(traced.forms))
        final = dict(zip(traced.written, finals))
        outputs = results + [final[n] for n in traced.written if n in positions]
        return b.finish(self.name, outputs + ([_joined(b, [final[n] for n in generators])] if generators else []))


def _joined(b: Builder, states: Sequence[Operand]) -> Operand:
    """The first generator's key, and the furthest count of all."""
    furthest = functools.reduce(functools.partial(b.emit, elementwise.maximum), states)
    key, count = (indexing.take_span(b, x, 0, indexing.Span(n, 1)) for n, x in enumerate((states[0], furthest)))
    return b.emit(indexing.concatenate, key, count, axis=0)
