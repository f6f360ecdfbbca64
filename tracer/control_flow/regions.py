"""What branches and rolled loops share: tracing a block in a region of its own, and emitting what holds the regions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CellType

from fusetrace.ir.errors import InternalError, Source
from fusetrace.ir.exceptions import builtin_named
from fusetrace.ir.graph import Graph, Op, Operand, Operands
from fusetrace.ir.ops import sizing
from fusetrace.ir.ops.checks import FailureParams
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.regions.cond import CondParams
from fusetrace.ir.resize import Resizer
from fusetrace.ir.scopes import Local, free_locals
from fusetrace.ir.sizes import Size, Symbol, substitute
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.merging.state import State
from fusetrace.tracer.control_flow.merging.values import Horizon
from fusetrace.tracer.python.raising import raise_unless
from fusetrace.tracer.refusals.libraries import frames_of
from fusetrace.tracer.refusals.log import is_refusal
from fusetrace.tracer.region_trace import Body
from fusetrace.tracer.sources import is_machinery
from fusetrace.tracer.trace import MergeError, Storage, current

_MOST_NESTED = 32  # regions of one line within each other


def horizon_of(roots: Iterable[object], cells: Mapping[str, CellType]) -> Horizon:
    """Take the record for a region whose code is `roots`, and whose variables are `cells`, as errors name them."""
    names = {id(cell): name for name, cell in cells.items()}
    state = State([*roots, *cells.values()], names)
    state.refuse_iterators()
    return Horizon(state)


@contextlib.contextmanager
def tracing(body: Body, source: Source | None) -> Iterator[None]:
    """Around the block that `body` records."""
    regions = context().open_regions
    if regions.count(source) >= _MOST_NESTED:
        raise MergeError(
            f"a recursion on traced values is {_MOST_NESTED} calls deep, and may have no end that is known while "
            "tracing. Write it as a loop, or bound its depth by a Python int",
            source,
        )
    regions.append(source)
    try:
        with body.opened():
            yield
    finally:
        regions.pop()


def has_raised(block: Callable[[], object]) -> bool:
    """Run `block`. If it raises what the plain function would, make the program raise that here."""
    try:
        block()
    except (Exception, SystemExit) as error:
        is_ours = isinstance(error, Exception) and is_refusal(error)
        if is_ours or isinstance(error, InternalError | RecursionError | MemoryError | Warning):
            raise
        steps = frames_of(error.__traceback__) if error.__traceback__ else []
        places = [Source(step.frame.f_code.co_filename, step.line) for step in steps if not is_machinery(step.frame)]
        # The cause may be that a number is traced. But a use of None, as of a `best` that is not set yet, is meant.
        if current().could_retrace and isinstance(error, TypeError | AttributeError) and "NoneType" not in str(error):
            raise
        if is_handled(type(error)):
            raise MergeError(
                f"this raises {type(error).__name__} under a traced condition, and an `except` around it would catch "
                "that. Compiled code cannot catch: test with `if` instead",
                next(iter(places), None),
            ) from error
        raise_unless(False, error, next(iter(places), None))
        return True
    return False


def is_handled(kind: type[BaseException]) -> bool:
    """Whether an open `try` would catch an exception of this class."""
    caught = [x for handlers in context().handlers for x in handlers()]
    return any(x is None or issubclass(kind, x) for x in caught)  # type: ignore[arg-type]


def refuse_handled_checks(ops: Iterable[Op]) -> None:
    """In a loop that could be unrolled, where Python would make the test of a check, and an `except` might catch it."""
    for op in ops:
        for region in op.regions:
            refuse_handled_checks(region.ops)
        if isinstance(op.params, FailureParams) and is_handled(builtin_named(op.params.error)):
            raise MergeError(f"it may raise {op.params.error}, which an `except` would catch", op.source)


def cond_of(bodies: Sequence[Body], results: Sequence[Operands]) -> tuple[CondParams, list[Storage], list[Storage]]:
    """The `cond` with these two sides, the outer arrays that are its operands, and those that it writes.

    Each side takes all that either touches. It gives its `results`, and then the final value of all that either writes.
    """
    touched = list(dict.fromkeys(storage for body in bodies for storage in body.outer))
    written = list(dict.fromkeys(storage for body in bodies for storage in body.written()))
    graphs = [body.graph(body.ends(touched)[0], [*own, *body.ends(written)[1]]) for body, own in zip(bodies, results)]
    return CondParams(if_true=graphs[0], if_false=graphs[1]), touched, written


def write_back(storages: Sequence[Storage], values: Operands) -> None:
    """Give the outer arrays that a region has written their final values."""
    for storage, value in zip(storages, values, strict=True):
        current().write(storage, value)


class Emission:
    """The operations that put a branch or a loop into the trace, which may mention rooms that have no value yet.

    A *room* is the padded size of an array whose length differs between paths or steps. One with no provable bound
    is found by a *rehearsal*: a copy of the operations that runs first, and computes only the length.
    """

    def __init__(self, source: Source | None, emit: Callable[[], Operands]) -> None:
        self.source, body = source, Body("emission")
        with body.opened():
            body.source = source
            outputs = emit()
        self.graph = Graph(body.name, tuple(body.params), tuple(body.ops), tuple(outputs))
        self.operands = [current().read(storage) for storage in body.outer]
        body.release()

    def rehearsal(self, lengths: Mapping[Local, int]) -> Graph | None:
        """The graph of the outputs at the positions `lengths`. None if it needs their rooms, or repeats an effect."""
        wanted = Graph(
            "rehearsal", self.graph.params, self.graph.ops, [self.graph.outputs[n] for n in lengths.values()]
        )
        graph = remove_dead_code(wanted)
        is_pure = all(op.primitive.is_pure(op.params) for op in graph.ops)
        return graph if is_pure and free_locals(graph).isdisjoint(lengths) else None

    def finish(self, known: Mapping[Symbol, Size], lengths: Mapping[Local, int]) -> list[Operand]:
        """Emit it, with the rooms that are `known`, and with those that a rehearsal gives as `lengths`."""
        trace = current()
        if known:
            self.graph = Resizer(lambda size: substitute(size, known)).graph(self.graph)
        if lengths:
            if (rehearsal := self.rehearsal(lengths)) is None:
                raise MergeError("an array whose length has no bound is made beside a callback", self.source)
            for room, length in zip(lengths, trace.inline(rehearsal, self.operands)):
                trace.source = self.source
                trace.apply(sizing.bind_size, [length], BindParams(symbol=room))
        return trace.inline(self.graph, self.operands)
