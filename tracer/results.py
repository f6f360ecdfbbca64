"""What a traced call returns and assigns, as the graph's outputs and a `Finish` that puts them in their places."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, TypeGuard

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.ir.graph import Graph, Operand
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import Array, canonical, is_supported
from fusetrace.tracer.array import Form, Tracer
from fusetrace.tracer.capture.call_trace import CallTrace
from fusetrace.tracer.capture.callables import FUNCTIONS
from fusetrace.tracer.capture.guards import Guards, Place
from fusetrace.tracer.capture.inputs import Input
from fusetrace.tracer.capture.originals import stand_ins_in, with_originals
from fusetrace.tracer.capture.rebinding import SETTER, Rebinding
from fusetrace.tracer.capture.stand_ins import Reached
from fusetrace.tracer.control_flow.iterables import TracedRange
from fusetrace.tracer.numpy.base import lift
from fusetrace.tracer.numpy.dispatch import Overriding
from fusetrace.tracer.numpy.members.placeholders import UNKNOWN_TEXT
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Snapshot, Unrolled
from fusetrace.tracer.trees.containers import INSTANCES, Kind
from fusetrace.tracer.trees.structure import LEAF, Structure, flatten_result

_COPIED = (set, bytearray, np.ndarray)  # static results that one call could change for the next


@dataclass
class Finish:
    """Makes a call's return value, and its assignments, from the results and some registers' objects."""

    structure: Structure
    picks: list[int]  # for each leaf, its position among the objects given and then the `statics`
    statics: tuple[object, ...]
    numbers: list[int]  # the results that are Python numbers
    assignments: list[tuple[Kind, int, Hashable, Structure]]  # the container's position, the key, the value
    collect: Callable[[Sequence[object]], Sequence[object]] | None = None  # fetches results that the program allocated

    @property
    def is_trivial(self) -> bool:
        """Whether the one result is all there is to it."""
        has_more = self.statics or self.numbers or self.assignments or self.collect
        return self.structure is LEAF and self.picks == [0] and not has_more

    def __call__(self, *given: object) -> object:
        objects: list[Any] = [*(self.collect(given) if self.collect else given)]
        objects += [x.copy() if isinstance(x, _COPIED) else x for x in self.statics]
        for n in self.numbers:
            objects[n] = objects[n].item()
        leaves = map(objects.__getitem__, self.picks)
        result = self.structure.build(leaves)
        for kind, holder, key, structure in self.assignments:
            kind.put(objects[holder], key, structure.build(leaves))
        return result


@dataclass
class Traced:
    """A graph, and how calls map to it. Its last outputs are the new values of the `written` parameters."""

    graph: Graph
    written: list[int]
    guards: Guards
    inputs: list[Input]
    forms: list[Form]  # of the results
    exposed: list[int]  # the registers that `finish` takes after the results
    finish: Finish
    conditions: Sequence[Size] | None = None  # if sizes may vary, what must not be negative
    unrolled: Sequence[Unrolled] = ()
    snapshots: Sequence[Snapshot] = ()

    @property
    def leaves(self) -> list[Place]:
        """Where the call has each parameter."""
        return [x.place for x in self.inputs]

    @property
    def scalar_results(self) -> frozenset[int]:
        """The results that are no ndarrays."""
        return frozenset(n for n, form in enumerate(self.forms) if form != "array")

    def complete(self, arrays: Sequence[object]) -> Any:
        """What the traced call itself returns, given the graph's results."""
        results = [x[()] if form != "array" and type(x) is np.ndarray else x for form, x in zip(self.forms, arrays)]
        return self.finish(*results, *[self.guards.objects[register] for register in self.exposed])


def forget_unread(traced: Traced, trace: CallTrace) -> None:
    """Take back the guards on what the function has not read, with the parameters that only those lead to."""
    graph, inputs = traced.graph, traced.inputs
    used = {x for op in graph.ops for x in op.operands}.union(graph.outputs)
    # Checks name the arguments that they write by position, and varying sizes are taken from the parameters' shapes.
    keeps_all = bool(trace.settings.committed or trace.sizes)
    needed = [x for n, x in enumerate(inputs) if keeps_all or graph.params[n] in used or x.is_written or x.is_revealed]
    trace.captures.drop_unread_guards([*traced.exposed, *[x.place.register for x in needed]])
    kept = [n for n, x in enumerate(inputs) if not traced.guards.is_dropped([x.place.register])]
    if len(kept) < len(inputs):
        traced.graph = replace(graph, params=tuple(graph.params[n] for n in kept))
        traced.inputs, traced.written = [inputs[n] for n in kept], [kept.index(n) for n in traced.written]


def compact_guards(traced: Traced) -> None:
    """Close the gaps in the table of guards. No more can be added after that."""
    moved = traced.guards.compact()
    traced.exposed = [moved[register] for register in traced.exposed]
    for x in traced.inputs:
        x.place = x.place._replace(register=moved[x.place.register])


def _is_plain(leaf: object) -> TypeGuard[Array | np.generic]:
    """Whether a leaf is an ndarray or a NumPy scalar, and of no subclass."""
    return type(leaf) is np.ndarray or (isinstance(leaf, np.generic) and type(leaf) is canonical(leaf.dtype).type)


class Results:
    """Sorts the leaves of what a call returns and assigns into results, the caller's objects and statics."""

    def __init__(self, trace: CallTrace) -> None:
        self.trace = trace
        self.tracers: list[Tracer] = []
        self.exposed: list[int] = []  # the registers of the caller's objects
        self.statics: list[object] = []
        self.picks: list[tuple[Sequence[object], int]] = []  # for each leaf, which of those lists, and where in it
        self.assigned: dict[int, int] = {}  # by id, the position of each array that is assigned

    def traced(self, name: str, result: object, rebindings: Sequence[Rebinding]) -> Traced:
        """End the graph with the results, and then the final values of the arguments that were written."""
        structure = self.add(result, is_assigned=False)
        assignments = [(r.kind, self.expose(r.holder), r.key, self.add(r.value, is_assigned=True)) for r in rebindings]
        for array_id in self.trace.findings.reshaped:
            if node := self.trace.captures.reached.get(array_id):  # the array is the caller's
                shape = tuple(map(operator.index, node.seen.array_type.shape))
                assignments.append((SETTER, self.expose(node.place), "shape", self.add(shape, is_assigned=True)))
        trace, count = self.trace, len(self.tracers)
        for obj in self.statics:
            trace.captures.generators.refuse_escape(obj)
        outputs: list[Operand] = [x.read() for x in self.tracers]
        written = trace.inputs.written()
        outputs += [trace.read(trace.inputs.all[n].tracer.storage) for n in written]
        starts = {id(self.tracers): 0, id(self.exposed): count, id(self.statics): count + len(self.exposed)}
        finish = Finish(
            structure,
            [starts[id(group)] + n for group, n in self.picks],
            tuple(self.statics),
            [n for n, x in enumerate(self.tracers) if x.form == "python"],
            [(kind, count + holder, key, value) for kind, holder, key, value in assignments],
        )
        graph, forms = trace.finish(name, outputs), [x.form for x in self.tracers]
        return Traced(
            graph,
            written,
            trace.guards,
            trace.inputs.all,
            forms,
            self.exposed,
            finish,
            unrolled=trace.findings.unrolled,
        )

    def expose(self, place: Place) -> int:
        """Have each call pass `Finish` its own object at `place`. Returns its position among those."""
        self.exposed.append(place.register)
        return len(self.exposed) - 1

    def add(self, tree: object, is_assigned: bool) -> Structure:
        """Sort the leaves of a tree.

        Instances, and all that is assigned, keep their identity. Arrays that are returned are always new.
        """

        def callers_object(obj: object) -> Reached | None:
            node = self.trace.captures.reached.get(id(obj))
            is_kept = node and (is_assigned or not node.is_replaced or node.kind in (FUNCTIONS, INSTANCES))
            return node if is_kept else None

        leaves, structure = flatten_result(tree, lambda obj: callers_object(obj) is not None)
        for leaf in leaves:
            if node := callers_object(leaf):
                self.picks.append((self.exposed, self.expose(node.place)))
            elif isinstance(leaf, Tracer) or (_is_plain(leaf) and is_supported(leaf.dtype)):
                position = self.assigned.setdefault(id(leaf), len(self.tracers)) if is_assigned else len(self.tracers)
                if position == len(self.tracers):
                    self.tracers.append(lift(leaf))
                self.picks.append((self.tracers, position))
            elif isinstance(leaf, TracedRange):
                self.picks.append((self.statics, len(self.statics)))
                self.statics.append(leaf.plain())
            elif isinstance(leaf, Overriding):
                type(leaf).refuse(leaf, "returning it")
            elif isinstance(leaf, str) and UNKNOWN_TEXT in leaf:
                raise TracingError(
                    f"the result {leaf!r} is the text of a traced array. Return the array, and format it outside.",
                    user_source(),
                )
            else:
                self.picks.append((self.statics, len(self.statics)))
                self.statics.append(self.lasting(leaf, is_assigned) if type(leaf) is FunctionType else leaf)
        return structure

    def lasting(self, function: FunctionType, is_assigned: bool) -> FunctionType:
        """A function that the traced code has made, as one that reads the caller's own objects."""
        function = with_originals(function, self.trace.captures)
        if is_assigned and any(isinstance(x, Tracer) for x in stand_ins_in(function, self.trace.captures)):
            message = (
                f"the function stores `{function.__name__}`, which refers to a traced array that ends with the trace"
            )
            raise TracingError(f"{message}. Store the array itself.", user_source())
        return function
