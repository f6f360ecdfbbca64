"""One call of a converted function: what its code calls, and the jumps that it may have made.

A `break`, `continue` or `return` in a traced block cannot be made, since the other path goes on. It sets flags
instead. Those are cells like any variable, so a merge turns them into traced bools:

| Jump | `jumped` | `broke` | `returned` | Is over at |
|---|---|---|---|---|
| `continue` | True | | | the end of the step |
| `break` | True | True | | the end of the loop |
| `return` | True | True | True | the end of the function, which gives its `result` |
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.capture.call_trace import current_captures
from fusetrace.tracer.capture.callables import CELLS
from fusetrace.tracer.control_flow import comparisons, sequences
from fusetrace.tracer.control_flow.branches import Truth, branch, decide, negate, select, truth
from fusetrace.tracer.control_flow.calls import Converter
from fusetrace.tracer.control_flow.context import Context, context
from fusetrace.tracer.control_flow.folds import Collector, collector_for
from fusetrace.tracer.control_flow.iterables import Deferred, can_defer
from fusetrace.tracer.control_flow.loops import Loop
from fusetrace.tracer.control_flow.merging.one_of import OneOf, alternatives_of, selector_of
from fusetrace.tracer.control_flow.merging.state import DEAD, UNBOUND
from fusetrace.tracer.control_flow.regions import refuse_handled_checks
from fusetrace.tracer.control_flow.rolling import NO_JUMP, LoopCode, Status
from fusetrace.tracer.control_flow.syntax.sites import FRAME, ComprehensionSite, JumpSite, LoopSite, Site
from fusetrace.tracer.control_flow.syntax.units import Unit, cells_of, function_of
from fusetrace.tracer.python import raising
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.unopened import is_unopened, need

F = TypeVar("F", bound=Callable[..., object])
S = TypeVar("S")


class _Jump(NamedTuple):
    site: JumpSite
    value: object


class Operators:
    """The half of a frame that serves the expressions of `syntax/expressions.py`. They work outside a trace too."""

    def __init__(self) -> None:
        self.context = context() if active() else Context()
        self.opaque = current_captures().opaques.by_id if active() else {}

    def call(self, function: object) -> object:
        """What to call for `function`."""
        return _converter.callee(function, self.context.has_proxies) if active() else function

    def deferring(self, function: Callable[..., object]) -> object:
        """`call`, for a result that only a `for` will see."""
        return functools.partial(Deferred, function) if active() and can_defer(function) else self._plain_call(function)

    def _plain_call(self, function: Callable[..., object]) -> object:
        """`call`, with any `Deferred` among the arguments replaced by its result."""
        callee: Any = self.call(function)
        return functools.partial(_call_with_made, callee) if active() else callee

    def indexed(self, x: object) -> object:
        """What to subscript for `x`. A list or a plain array cannot take a traced index, nor any array a `OneOf`."""
        needs_help = type(x) in (list, tuple, np.ndarray) or (self.context.has_proxies and isinstance(x, Tracer))
        return sequences.Subscripted(x) if needs_help and active() else self.owner(x)

    def owner(self, x: object) -> object:
        """What to take an attribute, an entry or the length from for `x`."""
        return current_captures().opaques.reader(x) if id(x) in self.opaque and active() else x

    def compared(self, x: object) -> object:
        """What to put on the left of `==` or `<` for `x`."""
        return comparisons.Compared(x) if type(x) in (list, tuple) and active() else x  # type: ignore[arg-type]

    def both(self, first: object, second: Callable[[], object]) -> object:
        """`first and second()`."""
        return select(first, second, lambda: False if first.__class__ is bool else first)

    def either(self, first: object, second: Callable[[], object]) -> object:
        """`first or second()`."""
        return select(first, lambda: True if first.__class__ is bool else first, second)

    def chain(self, left: object, *links: tuple[Callable[[], object], Callable[[object, object], object]]) -> object:
        """`left < a() < b()`, where each link has an operand and its comparison with the one before."""
        (operand, comparison), rest = links[0], links[1:]
        result = comparison(left, right := operand())
        return self.both(result, lambda: self.chain(right, *rest)) if rest else result

    def bound(self, value: object, name: str) -> object:
        """The value of a variable that only some paths may have assigned."""
        if type(value) is not OneOf or not any(x is UNBOUND for x in alternatives_of(value)):
            return value
        selector, alternatives = selector_of(value), list(alternatives_of(value))
        position = next(n for n, x in enumerate(alternatives) if x is UNBOUND)
        message = f"cannot access local variable {name!r} where it is not associated with a value"
        raising.raise_unless(selector != position, UnboundLocalError(message))
        del alternatives[position]
        return OneOf(selector - (selector > position), alternatives) if len(alternatives) > 1 else alternatives[0]

    def assign(self, closure: FunctionType, name: str, value: object) -> object:
        """`name := value`, for a variable that is in `closure`, or else is global."""
        if cell := cells_of(closure).get(name):
            cell.cell_contents = value
        else:
            closure.__globals__[name] = value
        return value

    def single(self, subject: object) -> object:
        """The subject of a `match` that Python runs. Its patterns would look at a proxy or a traced bool itself."""
        if type(subject) is OneOf:
            OneOf.refuse(subject, "`match`")
        if is_unopened(subject):
            need(subject)
        if isinstance(subject, Tracer) and (subject.form, subject.dtype.kind) == ("python", "b"):
            return bool(subject)
        if type(subject) in (list, tuple) and active():
            items = list(map(self.single, sequences.expanded(subject)))
            return subject if all(map(operator.is_, items, subject)) else type(subject)(items)  # type: ignore[call-overload, call-arg]
        return subject

    def exception(self, make: Callable[[], object]) -> object:
        """What a `raise` raises. If that is left to the program, so is the text of its traced values."""
        is_for_program = self.context.open_regions and not self.context.handlers
        with raising.formatting_at_run_time() if is_for_program else contextlib.nullcontext():
            return make()

    def assertion(self) -> type[AssertionError]:
        """What an `assert` raises."""
        return AssertionError

    @contextlib.contextmanager
    def trying(self, caught: Callable[[], tuple[object, ...]]) -> Iterator[None]:
        """Around the body of a `try`, whose handlers catch these classes. None stands for all."""
        trace = active()
        first = len(trace.ops) if trace else 0
        self.context.handlers.append(caught)
        try:
            yield
            if trace and trace.could_retrace:
                refuse_handled_checks(trace.ops[first:])
        except TypeError:
            if trace:  # C code may have balked at an `Unopened`, and a handler would hide that
                current_captures().wanted_whole.extend(current_captures().unopened)
            raise
        finally:
            self.context.handlers.remove(caught)

    choose = staticmethod(select)
    truth = staticmethod(truth)
    negate = staticmethod(negate)
    compare = staticmethod(comparisons.compare)
    expanded = staticmethod(sequences.expanded)
    interpolate = staticmethod(raising.interpolate)


def _spoken(variable: str) -> str:
    """What an error calls a variable. Those that the rewriting adds, such as `<total>`, are not the user's."""
    return f"`{variable}`" if variable.isidentifier() else "in this line"


def _call_with_made(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*[x.made() if isinstance(x, Deferred) else x for x in args], **kwargs)


class Frame(Operators):
    """The half that serves statements. `variables` is a lambda whose closure has all of the function's."""

    def __init__(self, unit: Unit, variables: FunctionType) -> None:
        super().__init__()
        self.unit, self.cells, self.module = unit, cells_of(variables), variables.__globals__
        self.jumped, self.broke, self.returned = CellType(False), CellType(False), CellType(False)
        self.value = CellType(DEAD)  # of a traced `return`
        self.was_left: Truth = False  # whether the latest loop ended by a jump

    def branch(self, number: int, test: object) -> bool | None:
        """Which side of an `if` Python is to run, or None if both have been traced."""
        if type(test) is bool or type(test := decide(test)) is bool:
            return test
        site = self._site(number, Site)
        return self._branch(site, test, functools.partial(self._run, site, 0), functools.partial(self._run, site, 1))

    @contextlib.contextmanager
    def entering(self, manager: AbstractContextManager[object], live: tuple[str, ...]) -> Iterator[object]:
        """What a `with` enters for `manager`. The variables `live` are read after it.

        Liveness takes it that no exception is suppressed, and so may have let go of a value that is then needed.
        """
        self.context.open_managers += 1
        try:
            with self._as_try(manager) if type(manager) is contextlib.suppress else manager as value:
                yield value
                return
        finally:
            self.context.open_managers -= 1
        for name in live:
            if name in self.cells and any(x is DEAD for x in CELLS.entries(self.cells[name]).values()):
                message = f"this `with` has suppressed an exception, so `{name}` needs a value that a compiled"
                raise TracingError(f"{message} branch or loop has not kept. Use `try` and `except`.", user_source())

    @contextlib.contextmanager
    def _as_try(self, manager: contextlib.suppress) -> Iterator[None]:
        with manager, self.trying(lambda: vars(manager)["_exceptions"]):
            yield

    def proceeds(self, number: int) -> bool:
        """Whether Python is to run the rest of a block."""
        jumped = self.jumped.cell_contents
        return not jumped if type(jumped) is bool else self._unless(jumped, self._site(number, Site), is_jump=True)

    def completed(self, number: int) -> bool:
        """Whether Python is to run the `else` of the loop that has just ended."""
        left = self.was_left
        return not left if type(left) is bool else self._unless(left, self._site(number, Site), is_jump=False)

    def iterate(self, number: int, iterable: Any) -> Iterator[object]:
        """The items for which Python is to run the body of a `for`."""
        self.was_left = False
        return Loop(self, self._site(number, LoopSite)).over(iterable) if active() else iter(iterable)

    def repeat(self, number: int, test: Callable[[], object]) -> Iterator[object]:
        """As many items as Python is to run the body of a `while` for."""
        self.was_left = False
        if not active():
            return iter(lambda: bool(test()), False)
        return Loop(self, self._site(number, LoopSite), test).repeat()

    def jump(self, number: int, value: object) -> _Jump:
        """What a traced block returns in place of making a jump."""
        return _Jump(self._site(number, JumpSite), value)

    def result(self) -> object:
        """What the function returns, if it gets to its end by a traced `return`."""
        return None if self.value.cell_contents is DEAD else self.value.cell_contents

    def listing(self, number: int, closure: FunctionType, iterable: Callable[[], object]) -> Callable[[], object]:
        """The function that gives the value of a list comprehension."""
        return functools.partial(self._comprehension(number, closure), iterable(), Collector(), [])

    def consuming(
        self,
        function: Any,
        number: int,
        closure: FunctionType,
        iterable: Callable[[], object],
        generator: Callable[[], object],
    ) -> Callable[..., object]:
        """`function`, with a generator expression for its first argument."""

        def consume(*args: object, **kwargs: object) -> object:
            collector = collector_for(function, args, _converter.with_converted_key(kwargs)) if active() else None
            if collector is None:
                return self.call(function)(generator(), *args, **kwargs)  # type: ignore[operator]
            return collector.finish(self._comprehension(number, closure)(iterable(), collector, collector.start()))

        return consume

    # What `loops.Activation` asks for

    def status(self) -> Status:
        """End a step: whether no `break` or `return` has been made, and whether each has."""
        self.jumped.cell_contents = broke = self.broke.cell_contents
        return NO_JUMP if broke is False else Status(negate(broke), broke, self.returned.cell_contents)

    def set_status(self, status: Status) -> None:
        """Say which jumps have been made."""
        self.jumped.cell_contents = self.broke.cell_contents = status.broke
        self.returned.cell_contents = status.returned

    def end_loop(self) -> None:
        """Go on after a loop, where only a `return` is still pending."""
        self.was_left, returned = self.broke.cell_contents, self.returned.cell_contents
        self.set_status(Status(False, returned, returned))

    def code_of(self, site: LoopSite, test: Callable[[], object] | None) -> LoopCode:
        """A loop as functions."""

        def step(item: object) -> Status:
            self._run(site, 0, item)
            status = self.status()
            goes_on = self.test_unless_broken(test) if test and status.goes_on is not False else status.goes_on
            self.set_status(NO_JUMP)
            return status._replace(goes_on=goes_on)

        self._kill(site, site.live[0])
        counters = [self.cells[name] for name in sorted(site.assigned & site.at_head & self.unit.locals)]
        return LoopCode(user_source(), step, [self._block(site, 0), test], self._cells_of(site), counters)

    def run_unless_broken(self, site: LoopSite, item: object) -> None:
        """Trace a step, in a branch on whether the loop has been left."""

        def step() -> None:
            self.set_status(NO_JUMP)
            self._run(site, 0, item)

        taken = self._branch(site, negate(self.broke.cell_contents), step, lambda: None, item)
        if taken:
            step()
        elif taken is False:
            self.broke.cell_contents = True

    def test_unless_broken(self, test: Callable[[], object]) -> Truth:
        """The condition of a `while`, in such a branch."""
        return truth(select(self.broke.cell_contents, lambda: False, lambda: truth(test())))

    def _site(self, number: int, kind: type[S]) -> S:
        site = self.unit.sites.all[number]
        assert isinstance(site, kind)
        return site

    def _comprehension(self, number: int, closure: FunctionType) -> FunctionType:
        unit = self.unit.comprehension(self._site(number, ComprehensionSite), closure.__code__.co_freevars)
        return _converter.of_unit(unit, cells_of(closure), self.module)

    def _unless(self, has_left: Truth, site: Site, is_jump: bool) -> bool:
        """A block that runs unless a jump has been made, or for `completed`, unless one has ended the loop."""

        def run() -> None:
            self.set_status(NO_JUMP)
            self._run(site, 0)

        def skip() -> None:
            self.jumped.cell_contents = is_jump or self.jumped.cell_contents
            self._kill(site, site.live[1])

        taken = self._branch(site, negate(has_left), run, skip)
        if taken:
            self.set_status(NO_JUMP)
        elif taken is False:
            skip()
        return bool(taken)

    def _branch(
        self, site: Site, test: Any, then: Callable[[], None], otherwise: Callable[[], None], *more: object
    ) -> bool | None:
        code = [self._block(site, n) for n in range(len(site.blocks))]
        return branch(test, [then, otherwise], [*code, *more], self._cells_of(site), user_source())

    def _cells_of(self, site: Site) -> dict[str, CellType]:
        """The variables of a site and the frame's own, each under what an error would call it."""
        flags = {f"the flag {n}": cell for n, cell in enumerate([self.jumped, self.broke, self.returned])}
        variables = {_spoken(name): self.cells[name] for name in sorted(site.names & self.cells.keys())}
        return {**flags, "the value that is returned": self.value, **variables}

    def _block(self, site: Site, number: int) -> FunctionType:
        return function_of(self.unit.block(site, number), {**self.cells, FRAME: CellType(self)}, self.module)

    def _run(self, site: Site, number: int, item: object = None) -> None:
        """Run a block of a site, and note the jump that it makes."""
        jump = self._block(site, number)(item)
        self._kill(site, site.live[number] if jump is None else jump.site.live)
        if jump is not None:
            kind = jump.site.kind
            self.set_status(Status(False, kind != "continue", kind == "return"))
            self.jumped.cell_contents = True
            if kind == "return":
                self.value.cell_contents = jump.value

    def _kill(self, site: Site, live: frozenset[str]) -> None:
        """Mark the variables that will not be read again, so that they need no merging."""
        for name in (site.names & self.unit.locals) - live - self.unit.captured:
            self.cells[name].cell_contents = DEAD


_converter = Converter(Frame)


def converted(function: F) -> F:
    """What to call for `function`, which may be any callable. Outside a trace, that is itself.

    Only converted code converts what it calls. So wherever our own code calls the user's, as a layer calls its
    activation, it must call `converted(function)`, or an `if` on data is refused there.
    """
    callee: F = _converter.callee(function) if active() else function
    return callee


def converted_later(function: FunctionType) -> Callable[..., object]:
    """For a method that Python calls by itself, such as `__add__`: one that converts `function` if it is called."""

    def method(*args: object, **kwargs: object) -> object:
        return converted(function)(*args, **kwargs)

    return functools.update_wrapper(method, function)
