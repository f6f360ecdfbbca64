"""A branch on a traced value: traces both sides from the same state, and merges what they leave into a `cond`.

if x > 0:                    %y, %log = cond(%p, %x, %log) {
    y = 2 * x        ->        if_true: return multiply(2, %x), update(%log, ...)
    log[0] = y                 if_false: return 0.0, %log
else:                        }
    y = 0
"""

from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any

from fusetrace.ir.builder import cut
from fusetrace.ir.errors import Source, TracingError
from fusetrace.ir.graph import Operand, Operands
from fusetrace.ir.regions.cond import cond
from fusetrace.tracer.array import Tracer, VaryingSize, as_number
from fusetrace.tracer.concrete import NoValueError, evaluate, is_knowable, reveal_changing, would_be_knowable
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.merging.merger import Merger
from fusetrace.tracer.control_flow.merging.one_of import OneOf, for_each
from fusetrace.tracer.control_flow.merging.patterns import Built
from fusetrace.tracer.control_flow.merging.runs import has_run, length_of
from fusetrace.tracer.control_flow.merging.state import DEAD, ITEMS, Changes
from fusetrace.tracer.control_flow.merging.values import Horizon
from fusetrace.tracer.control_flow.regions import Emission, cond_of, has_raised, horizon_of, tracing, write_back
from fusetrace.tracer.lengths import require_equal
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.numpy.members.conversions import as_python, has_value
from fusetrace.tracer.python import numbers
from fusetrace.tracer.refusals.log import Attempt
from fusetrace.tracer.region_trace import Body
from fusetrace.tracer.sizes import is_local
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import TooLargeError, Trace, active, current

Truth = bool | Tracer  # a `Tracer` here is a Python bool


def truth(x: Any) -> Truth:
    """`bool(x)`, which stays traced if `x` is."""
    if type(x) is bool:
        return x
    if isinstance(x, VaryingSize):
        return truth(x != 0)
    if isinstance(x, Tracer) and not x.is_concrete and active():
        return x if (x.form, x.dtype.kind) == ("python", "b") else guarded("a condition", _traced_truth, [x], {})
    if type(x) is OneOf:
        return truth(for_each(x, truth))
    if type(method := getattr(type(x), "__bool__", None)) is FunctionType:
        answer = method(x)  # which Python would refuse if it is traced
        if answer.__class__ is not bool:
            raise TypeError(f"__bool__ should return bool, returned {answer.__class__.__name__}")
        return truth(answer)
    return truth(as_number(length_of(x))) if has_run(x) else bool(x)


def _traced_truth(x: Tracer) -> Tracer:
    if is_local(x.size):
        require_equal(x.size, 1, ValueError, "The truth value of an array with other than one element is ambiguous")
        x = x.ravel()[0]
    return as_python(numbers.truth(x))


def negate(x: object) -> Truth:
    """`not x`."""
    is_true = truth(x)
    return not is_true if type(is_true) is bool else is_true ^ True


def decide(x: object) -> Truth:
    """`truth(x)`, but plain if the value can be had: one side is then enough, and the trace rests on that value.

    Within a rolled loop it is not asked for, since the loop may go on to change what it comes from.
    """
    is_true = truth(x)
    if isinstance(is_true, Tracer) and not current().in_rolled_loop and has_value(is_true, is_discrete=True):
        return bool(is_true)
    return is_true


def revealed(trace: Trace, test: Operand) -> bool | None:
    """The value of a condition, if there is any way to have it while tracing. What it comes from is then guarded."""
    try:
        return bool(evaluate(trace, test)) if is_knowable(trace, test) else None
    except NoValueError:
        return None


def select(test: object, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
    """`then() if test else otherwise()`."""
    taken: Truth | None = decide(test)
    if isinstance(taken, Tracer):
        result = CellType(DEAD)
        sides = [lambda side=side: setattr(result, "cell_contents", side()) for side in (then, otherwise)]
        taken = branch(taken, sides, [then, otherwise], {"the value of this expression": result}, user_source())
        if taken is None:
            return result.cell_contents
    return then() if taken else otherwise()


OneOf.select = select


def branch(
    test: Tracer,
    sides: Sequence[Callable[[], object]],
    code: Sequence[object],
    cells: Mapping[str, CellType],
    source: Source | None,
) -> bool | None:
    """Record `sides[0]() if test else sides[1]()`, which run `code` on the variables `cells`.

    It returns None if both sides are recorded. Otherwise the caller is to run the side that it returns: the first
    side only raises, or the two cannot be merged and the value of `test` can be had after all.
    """
    attempt, horizon = Attempt(), None
    try:
        horizon = horizon_of(code, cells)
        return _Branch(test, horizon, source).record(sides)
    except TracingError as error:
        if isinstance(error, TooLargeError) or (value := revealed(current(), test.read())) is None:
            raise
    attempt.abandon()
    if horizon:
        horizon.state.revalidate()
    return value


class _Branch:
    def __init__(self, test: Tracer, horizon: Horizon, source: Source | None) -> None:
        self.test, self.horizon, self.source = test, horizon, source
        self.bodies = [Body(name, runs_as_is=True) for name in ("if_true", "if_false")]

    def record(self, sides: Sequence[Callable[[], object]]) -> bool | None:
        first = self.trace(self.bodies[0], sides[0])
        second = None if first is None else self.trace(self.bodies[1], sides[1])
        if second is None and context().open_managers:  # one of which might suppress what is raised
            self.prefer_python()
        if first is None:
            self.emit([[], []], None)
            return False
        if second is None:  # nothing is read after a raise, but the contents of a list cannot be `DEAD`
            second = dict.fromkeys(first, DEAD) | {slot: slot.before for slot in first if slot.key is ITEMS}
        context().branches += 1
        merger = Merger(self.horizon, [first, second], self.source)
        if merger.has_promoted and not context().may_promote:
            self.prefer_python()
        leaves = []
        for path, body in enumerate(self.bodies):
            with body.opened():
                leaves.append(merger.take(path)[0])
        merger.install(Built(self.emit(leaves, merger)))
        return None

    def prefer_python(self) -> None:
        """Leave this branch to Python after all, if it is compiled only because a number or an array keeps changing.

        In `k = 200 if n > 0 else 0.5`, Python's `k` is an int or a float, while the compiled one is always a float.
        The first trace takes `n` as a constant and so gets Python's result, and later calls must get the same. So
        this reveals `n`, which starts the trace again with `n` as a constant.
        """
        trace, test = current(), self.test.read()
        if trace.settings.changing and not trace.in_rolled_loop and would_be_knowable(trace, test):
            reveal_changing(trace, test)

    def trace(self, body: Body, side: Callable[[], object]) -> Changes | None:
        """What one side changes, or None if it raises."""
        try:
            with tracing(body, self.source):
                raises = has_raised(side)
        finally:
            changes = self.horizon.state.restore()
        return None if raises else changes

    def emit(self, leaves: Sequence[Operands], merger: Merger | None) -> Operands:
        """Add the `cond`, and carry out its writes. Returns its other results."""
        params, touched, written = cond_of(self.bodies, leaves)

        def emit() -> Operands:
            operands = [self.test.read(), *map(current().read, touched)]
            current().source = self.source
            return current().apply(cond, operands, params)

        outputs = Emission(self.source, emit).finish({}, merger.unbounded) if merger and merger.unbounded else emit()
        results, finals = cut(outputs, len(leaves[0]))
        write_back(written, finals)
        for body in self.bodies:
            body.release()
        return results
