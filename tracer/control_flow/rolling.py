"""Rolls a loop: traces its body for any step, and emits a `scan`, or a `while` if it may end early.

What a step changes must be carried to the next, but that shows only by tracing one. So the body is traced until the
patterns of the changed slots reach a fixed point:

    total, u = 0, u0                    round 1   total: a Python int    u: u0 itself
    for x in xs:                        round 2   total: f64             u: f64[50], which may be u0
        total += x; u = step(u)         and that round ends in the same patterns

Arrays that the body writes in place are carried too, as in any nested trace.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CellType
from typing import NamedTuple

from fusetrace.ir.builder import cut
from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands
from fusetrace.ir.ops import elementwise, movement, sizing
from fusetrace.ir.ops.movement import SizeParams
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.regions.loop import WhileParams, while_
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Size, bounds_of, substitute, symbols_of
from fusetrace.ir.types import BOOL, INT64, ArrayType
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.control_flow.branches import Truth
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.iterables import Steps
from fusetrace.tracer.control_flow.list_room import ListRoom
from fusetrace.tracer.control_flow.merging.merger import LoopNeeds, Merger
from fusetrace.tracer.control_flow.merging.patterns import Built, Number
from fusetrace.tracer.control_flow.merging.state import Changes, Slot
from fusetrace.tracer.control_flow.merging.values import is_number
from fusetrace.tracer.control_flow.regions import (
    Emission,
    has_raised,
    horizon_of,
    refuse_handled_checks,
    tracing,
    write_back,
)
from fusetrace.tracer.numpy.base import lift
from fusetrace.tracer.refusals.log import Attempt
from fusetrace.tracer.region_trace import Body
from fusetrace.tracer.sizes import largest, proves, resolve, typical
from fusetrace.tracer.trace import MergeError, Origin, Storage, current
from fusetrace.tracer.trees.structure import flatten

_MOST_ROUNDS = 16
_MOST_KEPT = 4  # of the last items of a list, outside its run
_USUAL_STEPS = 100  # of a loop that may end at any step
_MOST_CONSTANT_WORK = 50_000  # operations, for a loop on constants alone to be left to Python


class Status(NamedTuple):
    """Where a loop stands, before a step or after it."""

    goes_on: Truth
    broke: Truth
    returned: Truth


NO_JUMP = Status(True, False, False)


@dataclass
class LoopCode:
    """One of the user's loops. `step` takes the item of a `for`, and runs `code` on the variables `cells`."""

    source: Source | None
    step: Callable[[object], Status]
    code: Sequence[object]
    cells: Mapping[str, CellType]
    counters: Sequence[CellType]  # those that a step assigns, and that the next may read


class PeelFirst(Exception):
    """The first step differs from the others, and is best traced by itself."""


class LeaveToPython(Exception):
    """The loop computes only constants, and few enough."""


class _Round(NamedTuple):
    body: Body
    head: Built
    params: list[Operand]  # for the leaves
    status: Status


class Rolling:
    """One try at rolling a loop from the status `start`. A `while` has no `steps`.

    If it `can_unroll`, any exception of the body is raised. If not, one that Python would raise is left to the program.
    """

    def __init__(self, loop: LoopCode, steps: Steps | None, start: Status, can_unroll: bool, can_peel: bool) -> None:
        self.loop, self.steps, self.start, self.can_unroll, self.can_peel = loop, steps, start, can_unroll, can_peel
        self.horizon = horizon_of([*loop.code, *(steps.lists if steps else ())], loop.cells)
        self.index = None if steps is None else Local("i", limit=1 if proves(0, steps.limit) else resolve(steps.limit))
        slots = [Slot(h, "cell_contents") for h in self.horizon.state.holders if any(h.obj is x for x in loop.counters)]
        self.needs = LoopNeeds([slot for slot in slots if is_number(slot.before)], may_resize=not can_unroll)
        self.paths: list[Changes] = [{}]  # the way in, and then each round
        self.branches_before = context().branches
        self.changing: list[Storage] = []  # outer arrays whose first value must not be revealed

    def run(self) -> Status:
        """Emit the loop, and return its status at the end. After an exception, nothing has changed."""
        try:
            while (status := self._emit(*self._fixed_point())) is None:
                pass
        except BaseException:
            self.horizon.state.revalidate()
            raise
        return status

    def _fixed_point(self) -> tuple[Merger, _Round]:
        """Trace steps until one ends in the patterns that it started from, and return those and that step."""
        previous: tuple[object, _Round] | None = None
        for _ in range(_MOST_ROUNDS):
            attempt = Attempt()
            try:
                merger = Merger(self.horizon, self.paths, self.loop.source, self.needs)
                if self.can_peel and (merger.has_choice or self._rounds_a_start(merger)):
                    raise PeelFirst
                if previous and previous[0] == merger.signature:
                    return merger, previous[1]
                previous = merger.signature, self._trace(merger)
                if self._learns_from(previous[1].body):
                    previous = None
            except MergeError:
                if not (self._bounds_counts() or self._keeps_more(only_aliased=True)):
                    if self.can_peel:
                        raise PeelFirst from None
                    raise
                attempt.abandon()
                previous = None
        raise MergeError("the types or shapes of its variables never settle", self.loop.source)

    def _rounds_a_start(self, merger: Merger) -> bool:
        """Whether a Python number would not survive being given the type that it has after a step."""
        numbers = [(slot.before, x.dtype) for slot, x in merger.patterns.items() if isinstance(x, Number)]
        plain = [(x, dtype) for x, dtype in numbers if type(x) is int or (type(x) is float and not math.isnan(x))]
        return any(x != Constant(x, dtype).array.item() for x, dtype in plain)

    def _trace(self, merger: Merger) -> _Round:
        """Trace one step, from the state that `merger` describes."""
        state, body, attempt = self.horizon.state, Body("step", runs_as_is=True), Attempt()
        body.in_rolled_loop, body.could_retrace = True, body.could_retrace or self.can_unroll
        statuses: list[Status] = []
        state.revalidate()

        def step() -> None:
            item = self.steps.at(self.index.size) if self.steps and self.index else None
            statuses.append(self.loop.step(item))

        try:
            with tracing(body, self.loop.source):
                for storage in self.changing:
                    body.adopt(storage, what="an array that the loop writes to")
                origin = Origin("a variable that the loop changes")
                params: list[Operand] = [body.input(type, "", origin) for type in merger.types]
                merger.install(head := Built(params, is_head=True))
                if self.can_unroll:
                    step()
                elif has_raised(step):
                    statuses.append(Status(False, False, False))
                attempt.raise_if_refused()
        finally:
            changes = state.restore()
        if any(slot.holder.obj is items for slot in changes for items in (self.steps.lists if self.steps else ())):
            raise MergeError("it changes the list that it iterates over", self.loop.source)
        for storage in body.outer:
            if storage.why_unknown:  # the next step would read it
                raise storage.why_unknown.error()
        self.paths.append(changes)
        self.needs.may_resize |= isinstance(statuses[0].goes_on, Tracer)  # unrolling would not fix the shapes either
        return _Round(body, head, params, statuses[0])

    def _learns_from(self, body: Body) -> bool:
        """Whether the round has rested on something that holds only in the first step, and so must be done again."""
        revealed = [storage for storage in body.written() if body.outer[storage][0] in body.knowledge.known]
        self.changing += revealed
        return self._keeps_more(only_aliased=False) or bool(revealed)

    def _bounds_counts(self) -> bool:
        """Start again with a bound on the length of each list, if that may give one to an array made from it."""
        unbounded = [x for x in self.needs.used if self.needs.lacks_bound and not x.bounds_count]
        for reservation in unbounded:
            reservation.bounds_count, self.paths = True, [{}]
        return bool(unbounded)

    def _keeps_more(self, only_aliased: bool) -> bool:
        """Keep more of the last items of a list out of its run, and return whether any list now does.

        They are kept if the body reads them, as in `history[-2]`. With `only_aliased`, one more is kept if an array of
        the run is also in a variable, so that it keeps its identity.
        """
        has_changed = False
        for reservation in self.needs.reservations.values():
            wanted = reservation.wanted if not only_aliased else reservation.keep + reservation.is_aliased
            if reservation.keep < wanted <= _MOST_KEPT:
                if wanted > reservation.available and self.can_peel:
                    raise PeelFirst
                if wanted <= reservation.available:
                    reservation.keep, has_changed = wanted, True
        return has_changed

    def _emit(self, merger: Merger, last: _Round) -> Status | None:
        """Emit the loop whose body is `last`. None if it turns out that a step must be traced once more.

        A loop that `is_counted` has no early exit, and is a `scan`. Any other is a `while`, with flags for its status:

            (arrays that it only reads, flags, leaves, arrays that it writes) -> (flags, leaves, arrays that it writes)
        """
        body, source = last.body, self.loop.source
        with body.opened():
            body.source = source
            ends, end_sizes = merger.take(len(self.paths) - 1, last.params)
        is_counted = self.steps is not None and last.status.broke is self.start.broke is False
        flags, flag_ends = ([], []) if is_counted else self._add_flags(body, last.status)
        written = body.written()
        constants = [storage for storage in body.outer if storage not in written]
        (carried, finals), fixed = body.ends(written), body.ends(constants)[0]
        graph = body.graph([*fixed, *flags, *last.params, *carried], [*flag_ends, *ends, *finals])  # type: ignore[list-item]
        self._judge(merger, body, graph, is_counted)
        start_sizes: dict[int, Size] = {}

        def emit() -> Operands:
            starts, sizes = merger.take(0)
            start_sizes.update(sizes)
            operands = [*map(current().read, constants), *([] if is_counted else self._first_flags()), *starts]
            operands += map(current().read, written)
            current().source = source
            if not is_counted:
                return current().apply(while_, operands, WhileParams(body=graph, constants=len(fixed), max_steps=None))
            counts = {"constants": len(fixed), "carries": len(graph.outputs)}
            params = ScanParams(body=graph, length=self._length, reverse=False, index=self.index, **counts)
            return current().apply(scan, operands, params)

        with self.horizon.state.before_writes():
            emission = Emission(source, emit)
        room = ListRoom(merger, self._length if self.steps else None, is_counted, len(flags))
        if not room.plan(emission, start_sizes, last.head.sizes, end_sizes):
            return None
        status, results, finals = cut(emission.finish(room.known, room.rehearsed), len(flags), len(ends))
        write_back(written, finals)
        has_a_step = self.start.goes_on is True and (self.steps is None or proves(self.steps.limit, 1))
        if has_a_step:
            results = [self._after_last_step(body, end, is_counted) or x for x, end in zip(results, ends)]
        merger.install(room.built(results), only_path=len(self.paths) - 1 if has_a_step else None)
        body.release()
        if is_counted:
            return Status(False, False, False)
        flags_by_time = zip(self.start[1:], last.status[1:], status[1:])
        return Status(
            False, *[False if first is end is False else new(x, form="python") for first, end, x in flags_by_time]
        )

    @property
    def _length(self) -> Size:
        assert self.steps
        return largest(self.steps.limit, 0)

    def _add_flags(self, body: Body, status: Status) -> tuple[list[Operand], list[Operand]]:
        """The parameters and the outputs for the status of a `while`. If it stands for a `for`, it counts the steps."""
        origin = Origin("whether the loop goes on")
        params: list[Operand] = [body.input(ArrayType(BOOL, ()), "", origin) for _ in status]
        with body.opened():
            ends = [lift(flag).read() for flag in status]
            if self.index:
                params.append(count := body.input(ArrayType(INT64, ()), "", origin))
                body.ops.insert(0, Op.of(sizing.bind_size, [count], BindParams(symbol=self.index), self.loop.source))
                ends.append(body.emit(elementwise.add, count, Constant(1, INT64)))
                ends[0] = self._and_within(ends[0], ends[-1])
        return params, ends

    def _first_flags(self) -> list[Operand]:
        starts = [lift(flag).read() for flag in self.start]
        return [self._and_within(starts[0], zero := Constant(0, INT64)), *starts[1:], zero] if self.index else starts

    def _and_within(self, goes_on: Operand, count: Operand) -> Operand:
        trace = current()
        is_within = trace.emit(elementwise.less, count, trace.emit(movement.count, size=self._length))
        return trace.emit(elementwise.bitwise_and, goes_on, is_within)

    def _after_last_step(self, body: Body, end: Operand, is_counted: bool) -> Operand | None:
        """The value of a leaf after the loop, if that is known without running it."""
        if isinstance(end, Constant) and not end.shape:
            return end
        if is_counted and self.index and (op := body.made_by(end, movement.count)):
            size = substitute(SizeParams.of(op).size, {self.index: self._length - 1})
            if not self.horizon.inner_symbols(size):
                return movement.size_operand(current(), size)
        return None

    def _judge(self, merger: Merger, body: Body, graph: Graph, is_counted: bool) -> None:
        """Raise if the loop should be unrolled after all. Otherwise note what unrolling it later would cost."""
        if body.could_retrace and context().handlers:
            refuse_handled_checks(graph.ops)
        if self.can_unroll and self.loop.source:
            steps = _most_steps(self._length) if self.steps else _USUAL_STEPS
            work = (steps if is_counted else min(steps, _USUAL_STEPS)) * _unrolled_size(graph)
            starts = flatten([slot.before for slot in merger.patterns])[0]
            is_constant = all(x.is_concrete for x in starts if isinstance(x, Tracer)) and not current().in_rolled_loop
            is_constant &= all(storage.concrete is not None for storage in body.outer) and self.start.goes_on is True
            if is_constant and work <= _MOST_CONSTANT_WORK and not (self.steps and symbols_of(self.steps.limit)):
                raise LeaveToPython
            speculated = context().speculated
            speculated[self.loop.source] = speculated.get(self.loop.source, 0) + work
            if context().branches > self.branches_before:
                context().branching.add(self.loop.source)
        current().findings.is_repeated = True


def _most_steps(length: Size) -> float:
    return min(bounds_of(length)[1], max(typical(length), 1))


def _unrolled_size(graph: Graph) -> float:
    """About how many operations `graph` would have with all its loops unrolled."""
    total: float = len(graph.ops)
    for op in graph.ops:
        if isinstance(op.params, ScanParams):
            steps = _most_steps(op.params.length)
        else:
            steps = _USUAL_STEPS if op.primitive is while_ else 1
        total += steps * sum(map(_unrolled_size, op.regions))
    return total
