"""Runs the user's loops: hands Python one item after another, until it pays to roll the rest or there is no other way.

A loop whose bounds or condition are data must be rolled, and an error in doing so is the user's to see. Any other is
rolled as a speculation, and unrolled if that fails. A short one is unrolled anyway, so that its steps can fuse and
its index stays a number.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

from fusetrace.ir.errors import Error, InternalError, TracingError
from fusetrace.ir.graph import Op
from fusetrace.ir.regions.cond import cond
from fusetrace.ir.regions.loop import while_
from fusetrace.ir.regions.scan import scan
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.control_flow.branches import Truth, revealed
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.iterables import Deferred, Steps, steps_of
from fusetrace.tracer.control_flow.rolling import NO_JUMP, LeaveToPython, LoopCode, PeelFirst, Rolling, Status
from fusetrace.tracer.control_flow.sequences import expanded
from fusetrace.tracer.control_flow.syntax.sites import LoopSite
from fusetrace.tracer.refusals.log import Attempt
from fusetrace.tracer.sizes import is_local, surely_at_least
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import MOST_OPERATIONS, MergeError, TooLargeError, Unrolled, current

_FEW_STEPS, _FEW_COPIES = 32, 64  # of an innermost loop, and of its body with all the unrolled loops around it
_FEW_OUTER_COPIES = 9  # of the body of any other
_DEEP_NEST = 3  # a loop around so many others is rolled however short, since their copies would multiply
_FEW_OPERATIONS = 2_000  # that the rest of a loop may record, and still be unrolled
_NESTED_SHARE = 8  # within a rolled loop only this part of them, since it all goes into one kernel
_FEW_INTERPRETED = 100_000  # the same without `jit`, where values are known and an unrolled loop can use them
_FEW_IN_REGIONS = 40  # the same for the operations within its branches and rolled loops
_WHILE_STEPS, _WHILE_OPERATIONS, _IDLE_STEPS = 8, 500, 10_000  # after which a `while` on plain values is rolled
_MOST_PEELED = 2  # first steps that are traced by themselves, since they differ from the rest
_LONG_STEPS, _LONG_OPERATIONS = 1_000, 20_000  # an unrolled loop past both is worth a warning


class Activation(Protocol):
    """What a loop needs of the frame that it runs in."""

    def status(self) -> Status:
        """End a step: whether no `break` or `return` has been made, and whether each has."""

    def set_status(self, status: Status) -> None:
        """Say which jumps have been made."""

    def code_of(self, site: LoopSite, test: Callable[[], object] | None) -> LoopCode:
        """The loop as functions."""

    def run_unless_broken(self, site: LoopSite, item: object) -> None:
        """Trace a step, in a branch on whether the loop has been left."""

    def test_unless_broken(self, test: Callable[[], object]) -> Truth:
        """The condition of a `while`, in such a branch."""

    def end_loop(self) -> None:
        """Go on after the loop."""


class Loop:
    """One run of a loop. Python's own `for` takes the items of the steps that are unrolled."""

    def __init__(self, frame: Activation, site: LoopSite, test: Callable[[], object] | None = None) -> None:
        self.frame, self.site, self.test = frame, site, test
        self.trace, self.context, self.source = current(), context(), user_source()
        self.done = self.peeled = 0
        self.first_op = len(self.trace.ops)
        self.reason = ""  # why it cannot be rolled
        if self.source:
            self.reason = self.trace.settings.unrolls.get(self.source) or self.context.must_unroll.get(self.source, "")
        self.error: Exception | None = None  # that stopped rolling it
        self.has_warned = False

    @property
    def recorded(self) -> int:
        """The operations of the unrolled steps."""
        return len(self.trace.ops) - self.first_op

    def over(self, iterable: object) -> Iterator[object]:
        """The items of a `for`."""
        steps, items, copies = steps_of(iterable), None, self.context.copies
        count = steps.limit if steps and isinstance(steps.limit, int) else None
        try:
            while (status := self.frame.status()).goes_on is not False:
                if steps and self._pays_to_roll(count, copies, status) and self._roll(steps.after(self.done), status):
                    break
                if steps and count is None and not self.error:  # a step is peeled
                    item = steps.at(self.done)
                else:
                    items = items or self._plain(iterable)
                    if (item := self._next(items, iterable, status)) is _END:
                        break
                self.context.copies = copies * (count or 1) if not self.peeled else copies
                if status.goes_on is True:
                    yield item
                else:
                    self.frame.run_unless_broken(self.site, item)
                self._count_step(count, steps is not None)
            self.frame.end_loop()
        finally:
            self.context.copies = copies
            self._report(steps is not None)

    def repeat(self) -> Iterator[None]:
        """A None for each step of a `while`."""
        assert self.test
        try:
            while (status := self.frame.status()).goes_on is not False:
                goes_on = self.frame.test_unless_broken(self.test)
                if isinstance(goes_on, Tracer) and self.trace.settings.is_interpreted and not self._is_long():
                    goes_on = goes_on if (known := revealed(self.trace, goes_on.read())) is None else known
                if goes_on is False:
                    break
                should_roll = not self.reason and (isinstance(goes_on, Tracer) or self._is_long())
                if should_roll and self._roll(None, status._replace(goes_on=goes_on)):
                    break
                if isinstance(goes_on, Tracer):
                    if (known := revealed(self.trace, goes_on.read())) is None:
                        self.reason, error = "", self.error
                        if error:
                            raise error
                        continue  # the reason dates from when its condition was known
                    if not known:
                        break
                self.frame.set_status(NO_JUMP)
                yield None
                self._count_step(None, True)
            self.frame.end_loop()
        finally:
            self._report(True)

    def _pays_to_roll(self, count: int | None, copies: int, status: Status) -> bool:
        """Whether to roll the rest of a `for` of `count` steps, which outer loops unroll into `copies`.

        Before the first step this goes by the counts, and later by what the steps have recorded.
        """
        if count is None:  # and so it is worth another try, whatever was found when it had a number of steps
            return self.error is None
        if self.reason or (left := count - self.done) < 2:
            return False
        if self.peeled or status.goes_on is not True:
            return True
        is_interpreted = self.trace.settings.is_interpreted
        if self.done == 1 and not is_interpreted and self._repeats_regions(left):
            return True
        if self.done:
            few = _FEW_OPERATIONS // (_NESTED_SHARE if self.trace.in_rolled_loop else 1)
            return self.recorded * left > self.done * (_FEW_INTERPRETED if is_interpreted else few)
        if self.site.inner_depth:
            is_deep = self.site.inner_depth + self.trace.in_rolled_loop >= _DEEP_NEST
            return (is_deep or count * copies > _FEW_OUTER_COPIES) and not is_interpreted
        return (count > _FEW_STEPS or count * copies > _FEW_COPIES) and not is_interpreted

    def _repeats_regions(self, steps: int) -> bool:
        """Whether so many more steps would repeat much code in branches or loops, across which nothing fuses."""
        own = [op for op in self.trace.ops[self.first_op :] if op.primitive in (cond, scan, while_)]
        return steps * sum(1 for op in own for region in op.regions for _ in region.walk()) > _FEW_IN_REGIONS

    def _is_long(self) -> bool:
        """Whether a `while` on plain values has been unrolled far enough to try rolling it."""
        if self.trace.settings.is_interpreted:
            return self.recorded > _FEW_INTERPRETED
        if self.peeled or self.done >= _IDLE_STEPS:
            return True
        return self.recorded >= (1 if self.done >= _WHILE_STEPS else _WHILE_OPERATIONS)

    def _roll(self, steps: Steps | None, status: Status) -> bool:
        """Try to roll what is left. If that fails, there is a `reason`, or else a step is to be peeled."""
        can_unroll = status.goes_on is True if steps is None else not is_local(steps.limit)
        can_peel = status.goes_on is True and self.peeled < _MOST_PEELED
        can_peel = can_peel and (steps is None or surely_at_least(steps.limit, 1))
        attempt, findings = Attempt(), self.trace.findings
        unrolled, copies, watches = len(findings.unrolled), self.context.copies, len(self.context.watches)
        self.frame.set_status(NO_JUMP)
        try:
            self.context.copies = 1
            code = self.frame.code_of(self.site, self.test)
            self.frame.set_status(Rolling(code, steps, status, can_unroll, can_peel).run())
            return True
        except PeelFirst:
            self.peeled += 1
        except LeaveToPython:
            self._give_up("it computes only constants", None)
        except (TooLargeError, InternalError, RecursionError):
            raise
        except Exception as error:
            if isinstance(error, MergeError) and not can_unroll:
                excerpt = self.source.excerpt() if self.source else ""
                error.add_note(f"This loop depends on data, and so cannot be unrolled:\n{excerpt}")
            self._give_up(_reason(error), error)
        finally:
            self.context.copies = copies
        attempt.abandon()
        del findings.unrolled[unrolled:], self.context.watches[watches:]
        self.frame.set_status(status)
        return False

    def _give_up(self, reason: str, error: Exception | None) -> None:
        self.reason, self.error = reason, error
        if self.source:
            self.context.must_unroll[self.source] = reason

    def _plain(self, iterable: object) -> Iterator[object]:
        """Python's iterator, past the steps that are done. If that needs values, why rolling failed says more."""
        attempt = Attempt()
        try:
            return itertools.islice(expanded(iterable), self.done, None)
        except TracingError:
            if self.error is None:
                raise
        attempt.abandon()
        raise self.error

    def _next(self, items: Iterator[object], iterable: object, status: Status) -> object:
        """After a `break` that may have been made, Python would not ask for more. So asking must have no effect."""
        before = len(self.trace.ops)
        item = next(items, _END)
        if status.goes_on is not True:
            is_shared = (
                iterable.holds_iterator()
                if isinstance(iterable, Deferred)
                else isinstance(iterable, Iterator) and not self.site.owns_iterable
            )
            if is_shared or any(map(_has_effect, self.trace.ops[before:])):
                raise MergeError(
                    "this loop may be left early, by data, and only Python can advance what it iterates over. "
                    "Loop over a range, an array or a list",
                    self.source,
                )
        return item

    def _count_step(self, count: int | None, could_roll: bool) -> None:
        self.done += 1
        if self.recorded < _LONG_OPERATIONS:
            return
        because = self.reason or ("" if could_roll else _NOT_ROLLABLE)
        # Later steps may be shorter, as in a triangular nest, so only a wide margin is sure.
        if because and count and not self.site.may_leave and self.recorded * count > 3 * MOST_OPERATIONS * self.done:
            raise TooLargeError(
                f"this loop of {count:,} steps would record far more than {MOST_OPERATIONS:,} operations. "
                f"It has to be unrolled, because {because}",
                self.source,
            )
        if because and (count or self.done) >= _LONG_STEPS and self.source and not self.has_warned:
            self.has_warned = True
            message = f"this long loop is unrolled, which makes compiling slow, because {because}"
            warnings.warn_explicit(message, UserWarning, *self.source)

    def _report(self, could_roll: bool) -> None:
        if self.done > self.peeled + 1 and self.recorded:
            reason = self.reason or ("it has few steps" if could_roll else _NOT_ROLLABLE)
            self.trace.findings.unrolled.append(Unrolled(self.source, self.done, reason))


_END = object()
_NOT_ROLLABLE = "it does not iterate over a range, an array or a list of numbers"


def _has_effect(op: Op) -> bool:
    return op.has_effect or op.primitive.writes_in_place


def _reason(error: Exception) -> str:
    """A clause to follow "because"."""
    if not isinstance(error, Error):
        has_text = all(isinstance(x, str) for x in error.args)  # a value of the abandoned step can no longer be read
        return f"a step for any index raises {type(error).__name__}" + (f": {error}" if has_text else "")
    place = str(error).removeprefix(error.message).strip().partition("\n")[0]
    first_sentence = error.message.partition(". ")[0]
    return f"{first_sentence} ({place})" if place and not isinstance(error, MergeError) else first_sentence
