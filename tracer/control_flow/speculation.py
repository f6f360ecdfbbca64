"""Decides whether a call has to be traced again, with fewer rolled loops or fewer traced Python numbers.

A loop that cannot be rolled is unrolled on the spot. But rolling may also spoil what comes after it: a number that
Python needs is traced, or a list is no longer a plain one.
"""

import traceback

from fusetrace.ir.errors import Error, Source, TracingError
from fusetrace.ir.graph import Graph, Operand
from fusetrace.tracer.capture.inputs import Inputs
from fusetrace.tracer.capture.rebinding import UnforeseenChangeError
from fusetrace.tracer.control_flow.context import Context
from fusetrace.tracer.control_flow.overflow import overflowing
from fusetrace.tracer.control_flow.syntax.units import why_unconverted
from fusetrace.tracer.trace import MOST_OPERATIONS, MergeError, TooLargeError, Trace

_WORTH_A_GUESS = 100_000  # operations to record, on the chance that an error has to do with rolling
_MOST_WITH_BRANCHES = 20_000  # the same for a loop that branches on data, whose copies LLVM takes far longer over


def after_error(trace: Trace, error: BaseException) -> dict[Source, str]:
    """The loops to unroll, each with the reason, given that tracing has ended in `error`."""
    if isinstance(error, TooLargeError) or not isinstance(error, Error | TypeError | AttributeError):
        return {}
    if isinstance(error, UnforeseenChangeError) and error.region not in trace.settings.unrolls:
        return {error.region: error.message.partition(". ")[0]}
    message = error.message if isinstance(error, Error) else str(error)
    most = MOST_OPERATIONS if isinstance(error, MergeError) else _WORTH_A_GUESS
    return dict.fromkeys(_speculated(trace, most), f"what comes after it fails otherwise: {message.partition('. ')[0]}")


def after_success(trace: Trace, graph: Graph) -> dict[Source, str]:
    """The same, given the graph that tracing has made."""
    loops = _speculated(trace, MOST_OPERATIONS)
    causes = overflowing(graph, loops, {}) if loops else set()
    return {source: "one of its ints may need more than 64 bits" for source in loops if source in causes}


def has_met_proxies(trace: Trace) -> bool:
    """Whether proxies came up unexpectedly. The first may have gone to a callee that was chosen before it existed."""
    context = trace.findings.front_end
    return isinstance(context, Context) and context.has_proxies and not trace.settings.expects_proxies


def constants_after_error(inputs: Inputs) -> set[str]:
    """The changing numbers to try as constants. Ints go first, since Python needs their values more often."""
    ints = {x.place.path for x, magnitude in inputs.changing.items() if magnitude}
    return ints or {x.place.path for x in inputs.changing}


def constants_after_success(inputs: Inputs, graph: Graph) -> set[str]:
    """The changing numbers whose value was needed, or from which an int of more than 64 bits may be computed."""
    magnitudes: dict[Operand, float] = {
        param: magnitude for x, param in zip(inputs.all, graph.params) if (magnitude := inputs.changing.get(x))
    }
    causes = overflowing(graph, (), magnitudes) if magnitudes else set()
    pairs = [(x, param) for x, param in zip(inputs.all, graph.params) if x in inputs.changing]
    return {x.place.path for x, param in pairs if x.is_revealed or param in causes}


def _speculated(trace: Trace, most_operations: int) -> list[Source]:
    context = trace.findings.front_end
    if not isinstance(context, Context):
        return []
    return [
        source
        for source, work in context.speculated.items()
        if work <= (_MOST_WITH_BRANCHES if source in context.branching else most_operations)
        and source not in trace.settings.unrolls
    ]


def check_copies(trace: Trace) -> None:
    """Raise if a container that a merge has copied has changed since."""
    if isinstance(trace.findings.front_end, Context):
        for test in trace.findings.front_end.watches:
            test()


def explain_unconverted(trace: Trace, error: BaseException) -> None:
    """Add a note to a refusal that came from within a function whose control flow was not converted."""
    if isinstance(error, TracingError) and isinstance(context := trace.findings.front_end, Context):
        running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        for function in context.unconverted:
            if function.__code__ in running:
                error.add_note(
                    f"`{function.__name__}` is traced without its `if`, `while` and `for`, and so is all that it "
                    f"calls, because {why_unconverted(function)}."
                )
