"""Traces one call of a Python function, from its arguments to the graph and all that goes with it.

1. The capture walk turns the arrays of the arguments into parameters, and writes guards on the rest.
2. The function runs on stand-ins. Each NumPy call adds to the graph, and each global is walked as it is read.
3. What it returned, wrote and assigned becomes the graph's outputs, with a `Finish` that puts them back in place.
"""

import dis
import functools
import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence

from fusetrace.ir.errors import Error, InternalError, TracingError
from fusetrace.ir.graph import Graph
from fusetrace.ir.passes.hooks import observe
from fusetrace.ir.passes.predication import predicate_selections
from fusetrace.ir.resize import Resizer
from fusetrace.ir.types import Array
from fusetrace.tracer.array import restore_getattr
from fusetrace.tracer.capture import snapshots
from fusetrace.tracer.capture.call_trace import CallTrace, name_of
from fusetrace.tracer.capture.guards import Place
from fusetrace.tracer.capture.lessons import Lessons
from fusetrace.tracer.capture.numbers import NumbersChanged
from fusetrace.tracer.capture.rebinding import Rebinding, collect_rebindings, undo_assignments, undo_the_rest
from fusetrace.tracer.capture.stand_ins import Reached, Role
from fusetrace.tracer.control_flow import speculation
from fusetrace.tracer.control_flow.context import open_region
from fusetrace.tracer.control_flow.frame import converted, converted_later
from fusetrace.tracer.control_flow.sequences import expand_all
from fusetrace.tracer.guesses import Guesses
from fusetrace.tracer.numpy.creation import watching_numpy
from fusetrace.tracer.numpy.dispatch import has_tracers
from fusetrace.tracer.numpy.members.placeholders import UNKNOWN_TEXT
from fusetrace.tracer.process import on_exit, scoped
from fusetrace.tracer.python.raising import raise_unless
from fusetrace.tracer.refusals.log import run_watched
from fusetrace.tracer.results import Finish, Results, Traced, compact_guards, forget_unread
from fusetrace.tracer.sizes import Sizes, run_pass
from fusetrace.tracer.sources import is_standard, package_of
from fusetrace.tracer.trace import Settings, restore_active_on_exit
from fusetrace.tracer.trees.containers import is_users
from fusetrace.tracer.trees.structure import Structure
from fusetrace.tracer.trees.unopened import ContainerNeeded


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
    lessons: Lessons | None = None,
    run_partly: Callable[[Traced], object] | None = None,
    commits: bool = False,
    is_exported: bool = False,
) -> Traced:
    """Trace `function(*args, **kwargs)`.

    - `static`: the positions and keywords of the arguments that count as captured.
    - `once`: the trace is run only this once, and so may depend on any value.
    - `sizes`: lets the sizes of the arguments vary.
    - `maps`: the number of vmaps that the call counts as inside of.
    - `complete`: changes the graph while the trace is still open, and so while rules can still be traced.
    - `device_view`: lets arrays on a GPU stay there; see `Inputs`.
    - `skips_unread`: leaves out the attributes and the large containers' entries that the function does not read.
    - `lessons`: those of the function's earlier traces, to which this one's are added.
    - `run_partly`: if the function raises, this is given the trace so far to run. An earlier check, such as that of an
      index, may fail there, and Python would have raised that error instead.
    - `commits`: a check that fails leaves the arguments as Python would.
    - `is_exported`: the graph is for a file or a library.
    """
    restore_getattr()
    lessons = lessons or Lessons()
    numbers = lessons.numbers
    begun: dict[CallTrace, Traced] = {}  # for `run_partly`

    def record(trace: CallTrace) -> Traced:
        trace.sizes, trace.maps = sizes, maps
        trace.inputs.device_view = device_view
        restore_active_on_exit()
        on_exit(trace.captures.close)
        with trace.opened():
            try:
                result, rebindings = scoped(lambda: _call(trace, function, static, complete is not None))
            except Exception as error:
                if run_partly and not sizes and not isinstance(error, TracingError | InternalError | RecursionError):
                    if _is_users_raise(error) and _shows_traced_values(error):  # which the program fills in
                        raise_unless(False, error)
                    if any(op.has_effect for op in trace.ops):  # an earlier check may fail first
                        begun[trace] = _checks_so_far(trace, name_of(function))
                raise
            traced = Results(trace).traced(name_of(function), result, rebindings)
            traced.graph = run_pass(complete, traced.graph, sizes) if complete else traced.graph
        return traced

    settings = Settings(
        _home_packages(function), once, device_view is not None, is_exported, defers_masks=not (once or sizes)
    )
    guesses = Guesses(settings._replace(changing=numbers.changing), lessons, commits)
    while True:
        trace = CallTrace(args, kwargs, guesses.settings, lessons, skips_unread)
        trace.captures.stand_ins.convert, trace.captures.open_region = converted_later, open_region
        try:
            traced = scoped(functools.partial(record, trace))
            if not guesses.revise_after_success(trace, traced.graph):
                break
        except NumbersChanged:
            guesses.settings = guesses.settings._replace(changing=numbers.changing)
        except (Exception, ContainerNeeded) as error:
            undo_the_rest(trace.captures)
            if not guesses.revise_after_error(trace, error):
                speculation.explain_unconverted(trace, error)
                if run_partly and trace in begun:
                    run_partly(begun[trace])
                raise
        undo_the_rest(trace.captures)
        if sizes:
            sizes.reset()
    numbers.needed |= numbers.changing - guesses.settings.changing
    forget_unread(traced, trace)
    numbers.remember(trace.captures.sighting())
    _report_snapshots(traced, trace)
    compact_guards(traced)
    if sizes:
        sizes.close()
        traced.graph, traced.conditions = Resizer(sizes.resolve).graph(traced.graph), sizes.conditions
    traced.graph = predicate_selections(traced.graph)
    observe("traced", traced.graph)
    return traced


def _report_snapshots(traced: Traced, trace: CallTrace) -> None:
    """List the snapshots for `summary()`, and warn once of each that may go stale."""
    lessons = trace.captures.lessons
    trace.captures.note_snapshots()
    traced.snapshots = sorted(trace.findings.snapshots, key=lambda x: x.source or ("", 0))
    for snapshot in snapshots.due_warnings(trace.findings, lessons.is_for_calls):
        if snapshot not in lessons.warned:
            snapshots.warn_of(snapshot)
            lessons.warned.add(snapshot)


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
    trace: CallTrace, function: Callable[..., object], static: Collection[int | str], expands_lists: bool
) -> tuple[object, list[Rebinding]]:
    """Run `function` on stand-ins for the call's arguments. Gives its result, and the assignments that it made.

    If it `expands_lists`, the result's lists get their real items in place of the front end's proxies.
    """
    captures, args, kwargs = trace.captures, trace.guards.args, trace.guards.kwargs

    def visit_call() -> list[Reached]:
        arguments = list(_visit_arguments(trace, parameter_names(function), static))
        root = Reached(trace.guards.root(function, name_of(function)), Role.CAPTURED, name_of(function))
        return [*arguments, captures.visit(root)]

    *values, stand_in = captures.walk(visit_call)
    on_exit(functools.partial(undo_assignments, captures))
    captures.sighting()  # which fixes the types of arrays that the numbers are compared under
    captures.read_numbers_first()
    if captures.lessons.numbers.notice(captures.sighting()):
        raise NumbersChanged
    watching_numpy.hold()
    captures.is_walking = False
    assert callable(stand_in)
    result = run_watched(trace, converted(stand_in), values[: len(args)], dict(zip(kwargs, values[len(args) :])))
    captures.guard_threads_reads()
    if captures.failure:
        raise captures.failure
    speculation.check_copies(trace)
    if expands_lists:
        expand_all(result)
    return result, [*collect_rebindings(captures), *captures.opaques.rebindings()]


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
