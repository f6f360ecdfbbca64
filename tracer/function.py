"""Traces one call of a Python function, from its arguments to the graph and all that goes with it.

1. The capture walk turns the arrays that the call reaches into parameters, and writes guards on the rest.
2. The function runs on stand-ins, and each NumPy call adds operations to the graph.
3. What it returned, wrote and assigned becomes the graph's outputs, with a `Finish` that puts them back in place.
"""

import dis
import functools
import inspect
import operator
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from fusetrace.ir.errors import Error, InternalError, NestingError, TracingError
from fusetrace.ir.graph import Graph, Operand
from fusetrace.ir.passes.hooks import observe
from fusetrace.ir.passes.predication import predicate_selections
from fusetrace.ir.resize import Resizer
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import DTYPE_NAMES, Array
from fusetrace.tracer.array import Form, Tracer, restore_getattr
from fusetrace.tracer.capture.call_trace import CallTrace, name_of
from fusetrace.tracer.capture.callables import FUNCTIONS
from fusetrace.tracer.capture.guards import Guards, Place
from fusetrace.tracer.capture.inputs import Input
from fusetrace.tracer.capture.numbers import History, NumbersChanged
from fusetrace.tracer.capture.rebinding import Rebinding, collect_rebindings, undo_assignments
from fusetrace.tracer.capture.stand_ins import Reached, Role
from fusetrace.tracer.capture.unread import SkippedAttributeRead
from fusetrace.tracer.control_flow import speculation
from fusetrace.tracer.control_flow.frame import converted, converted_later
from fusetrace.tracer.control_flow.iterables import TracedRange
from fusetrace.tracer.control_flow.sequences import expand_all
from fusetrace.tracer.guesses import Guesses
from fusetrace.tracer.numpy.base import lift
from fusetrace.tracer.numpy.creation import FROZEN_RANDOM, watching_numpy
from fusetrace.tracer.numpy.dispatch import Overriding, has_tracers
from fusetrace.tracer.numpy.members.placeholders import UNKNOWN_TEXT
from fusetrace.tracer.process import on_exit, scoped
from fusetrace.tracer.python.raising import raise_unless
from fusetrace.tracer.refusals.log import run_watched
from fusetrace.tracer.sizes import Sizes, run_pass
from fusetrace.tracer.sources import is_standard, package_of, user_source
from fusetrace.tracer.trace import Settings, Unrolled, restore_active_on_exit
from fusetrace.tracer.trees.containers import INSTANCES, Kind, is_users
from fusetrace.tracer.trees.structure import LEAF, Structure, flatten_result

_COPIED = (set, bytearray, np.ndarray)  # static results that one call could change for the next


class _Setter(Kind):
    """Assigns to an attribute of an object that is no container: the `shape` of a caller's array."""

    def put(self, obj: object, key: str, value: object) -> None:
        setattr(obj, key, value)


_SETTER = _Setter()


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


def parameter_names(function: Callable[..., object]) -> list[str]:
    """The names of the parameters that can be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def trace_call(
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    static: Collection[int | str] = (),
    once: bool = False,
    sizes: Sizes | None = None,
    maps: int = 0,
    complete: Callable[[Graph], Graph] | None = None,
    device_view: Callable[..., Array] | None = None,
    skips_unread: bool = False,
    history: History | None = None,
    run_partly: Callable[[Traced], object] | None = None,
    commits: bool = False,
) -> Traced:
    """Trace `function(*args, **kwargs)`.

    - `static`: the positions and keywords of the arguments that count as captured.
    - `once`: the trace is run only this once, and so may depend on any value.
    - `sizes`: lets the sizes of the arguments vary.
    - `maps`: the number of vmaps that the call counts as inside of.
    - `complete`: changes the graph while the trace is still open, and so while rules can still be traced.
    - `device_view`: lets arrays on a GPU stay there; see `Inputs`.
    - `skips_unread`: leaves out the large attributes that the function does not read; see `capture/unread.py`.
    - `history`: the numbers of the function's earlier traces, to which this one's are added.
    - `run_partly`: gets the checks that the function made before it came to an exception, which may fail first.
    - `commits`: a check that fails leaves the arguments as Python would.
    """

    restore_getattr()
    numbers = history or History()
    begun: dict[CallTrace, Traced] = {}

    def record(trace: CallTrace) -> Traced:
        trace.sizes, trace.maps = sizes, maps
        trace.inputs.device_view = device_view
        restore_active_on_exit()
        with trace.opened():
            try:
                result, rebindings = scoped(lambda: _call(trace, function, static, numbers, complete is not None))
            except Exception as error:
                if run_partly and not sizes and not isinstance(error, TracingError | InternalError | RecursionError):
                    if _is_users_raise(error) and _shows_traced_values(error):  # which the program fills in
                        raise_unless(False, error)
                    if any(op.has_effect for op in trace.ops):  # an earlier check may fail first
                        begun[trace] = _checks_so_far(trace, name_of(function))
                raise
            traced = _Results(trace).traced(name_of(function), result, rebindings)
            traced.graph = run_pass(complete, traced.graph, sizes) if complete else traced.graph
        return traced

    settings = Settings(_home_packages(function), once, device_view is not None, defers_masks=not (once or sizes))
    guesses = Guesses(settings._replace(changing=numbers.changing), skips_unread, commits)
    while True:
        trace = CallTrace(args, kwargs, guesses.settings)
        trace.captures.skipping.is_allowed = guesses.skips_unread
        trace.captures.stand_ins.convert = converted_later
        try:
            traced = scoped(functools.partial(record, trace))
            if not guesses.revise_after_success(trace, traced.graph):
                break
        except NumbersChanged:
            guesses.settings = guesses.settings._replace(changing=numbers.changing)
        except (Exception, SkippedAttributeRead) as error:
            if not guesses.revise_after_error(trace, error):
                speculation.explain_unconverted(trace, error)
                if run_partly and trace in begun:
                    run_partly(begun[trace])
                raise
        sizes = sizes and sizes.anew()
    numbers.needed |= numbers.changing - guesses.settings.changing
    numbers.remember(trace.captures.sighting())
    if sizes:
        sizes.close()
        traced.graph, traced.conditions = Resizer(sizes.resolve).graph(traced.graph), sizes.conditions
    traced.graph = predicate_selections(traced.graph)
    observe("traced", traced.graph)
    return traced


def _is_users_raise(error: Exception) -> bool:
    """Whether `error` comes from a `raise` or an `assert` in the user's code, and so is part of what that means."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_explicit = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    return is_explicit and not isinstance(error, Error) and is_users(frame.f_globals.get("__name__"))


def _shows_traced_values(error: Exception) -> bool:
    return has_tracers(error.args) or any(isinstance(x, str) and UNKNOWN_TEXT in x for x in error.args)


def _checks_so_far(trace: CallTrace, name: str) -> Traced:
    """What has been traced, without its results and writes. Those would be only a part of the call's changes."""
    finish = Finish(Structure(0), [], (), [], [])
    return Traced(trace.finish(name, []), [], trace.guards, trace.inputs.all, [], [], finish)


def _home_packages(function: object) -> frozenset[str]:
    """The package that a callable comes from, whose code is the user's even if it is installed."""
    while callable(inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None)):
        function = inner
    module = getattr(function, "__module__", None)
    if not module or is_standard(module):
        return frozenset()
    return frozenset([package_of(module)]) - {"numpy", "scipy", "fusetrace"}


def _call(
    trace: CallTrace,
    function: Callable[..., object],
    static: Collection[int | str],
    numbers: History,
    has_plain_lists: bool,
) -> tuple[object, list[Rebinding]]:
    """Run `function` on stand-ins for the call's arguments. Gives its result, and the assignments that it made."""
    args, kwargs = trace.guards.args, trace.guards.kwargs
    try:
        arguments = list(_visit_arguments(trace, parameter_names(function), static))
        stand_in = trace.captures.capture(function, name_of(function))
        values = trace.captures.replace(arguments)
    except RecursionError:
        path = max(trace.guards.reasons, key=len)
        raise too_deep(f"the objects along `{path[:60]}...`") from None
    on_exit(functools.partial(undo_assignments, trace.captures))
    if numbers.notice(trace.captures.sighting()):
        raise NumbersChanged
    trace.captures.skipping.watch()
    watching_numpy.hold()
    result = _run(trace, converted(stand_in), values[: len(args)], dict(zip(kwargs, values[len(args) :])))
    speculation.check_copies(trace)
    if has_plain_lists:
        expand_all(result)
    return result, collect_rebindings(trace.captures)


def too_deep(what: str) -> NestingError:
    """The error for `what`, which has overflowed Python's stack."""
    return NestingError(
        f"{what} are nested too deeply to compile within Python's recursion limit of {sys.getrecursionlimit():,} "
        "frames, of which each level takes several. Flatten them, or raise the limit with sys.setrecursionlimit.",
        user_source(),
    )


def _visit_arguments(trace: CallTrace, names: Sequence[str], static: Collection[int | str]) -> Iterator[Reached]:
    """Guard on how the arguments are passed, and walk each. `names` are those of the positional parameters."""
    guards = trace.guards
    args, kwargs = Place(guards.args, 0, "the call"), Place(guards.kwargs, 1, "the call")
    guards.test(args, "length", len(args.obj), "has another number of arguments")
    guards.test(kwargs, "keys", tuple(kwargs.obj), "has other keywords")
    places: dict[int | str, Place] = {}
    for n, x in enumerate(args.obj):
        places[n] = guards.step(args, "item", n, x, names[n] if n < len(names) else f"args[{n}]")
    for keyword, x in kwargs.obj.items():
        places[keyword] = guards.step(kwargs, "lookup", keyword, x, keyword)
    for key, place in places.items():
        is_static = key in static or (isinstance(key, int) and key - len(args.obj) in static)
        trace.captures.in_static_argument = is_static
        yield trace.captures.visit(Reached(place, Role.CAPTURED if is_static else Role.ARGUMENT, ""))
    trace.captures.in_static_argument = False


def _run(
    trace: CallTrace, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Call the function, and warn if it draws random numbers that the program would repeat."""
    generators = {place.path: (place.obj, pickle.dumps(place.obj)) for place in trace.captures.generators}
    result = run_watched(trace, function, args, kwargs)
    for path, (generator, state) in generators.items():
        if trace.findings.is_repeated and pickle.dumps(generator) != state:
            warnings.warn(f"`{path}` was drawn from. {FROZEN_RANDOM}", stacklevel=5)
    return result


def _is_plain(leaf: object) -> TypeGuard[Array | np.generic]:
    """Whether a leaf is an ndarray or a NumPy scalar, and of no subclass."""
    return type(leaf) is np.ndarray or (isinstance(leaf, np.generic) and type(leaf) is np.dtype(leaf.dtype.str).type)


class _Results:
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
        assignments = [
            (r.holder.kind, self.expose(r.holder), r.key, self.add(r.value, is_assigned=True)) for r in rebindings
        ]
        for array_id in self.trace.findings.reshaped:
            if node := self.trace.captures.reached.get(array_id):  # the array is the caller's
                shape = tuple(map(operator.index, node.seen.array_type.shape))
                assignments.append((_SETTER, self.expose(node), "shape", self.add(shape, is_assigned=True)))
        trace, count = self.trace, len(self.tracers)
        outputs: list[Operand] = [x.read() for x in self.tracers]
        written = trace.inputs.written()
        outputs += [trace.read(trace.inputs.all[n].tracer.storage) for n in written]
        starts = {id(self.tracers): 0, id(self.exposed): count, id(self.statics): count + len(self.exposed)}
        finish = Finish(
            structure,
            [starts[id(group)] + n for group, n in self.picks],
            tuple(self.statics),
            [n for n, x in enumerate(self.tracers) if x.form == "python"],
            [(kind, count + holder, key, value) for kind, holder, key, value in assignments if kind],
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

    def expose(self, node: Reached) -> int:
        """Have each call pass `Finish` its own object for `node`. Returns its position among those."""
        self.exposed.append(node.place.register)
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
                self.picks.append((self.exposed, self.expose(node)))
            elif isinstance(leaf, Tracer) or (_is_plain(leaf) and leaf.dtype in DTYPE_NAMES):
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
                self.statics.append(leaf)
        return structure
