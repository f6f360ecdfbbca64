"""Loops of the program for the rules that need one, since their number of steps is large or is not known."""

from collections.abc import Callable
from typing import TypeVar

from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.dispatch import LOOPS
from fusetrace.tracer.trace import current

Carry = TypeVar("Carry")
Rows = TypeVar("Rows", Tracer, list[Tracer])
T = TypeVar("T")


def scan(
    step: Callable[[Carry, Rows], tuple[Carry, T]], start: Carry, rows: Rows, name: str, reverse: bool = False
) -> tuple[Carry, T]:
    """`ft.scan`, with a step for each row of an array, or of each array of a list."""

    def body(carry: Carry, row: Rows) -> tuple[Carry, T]:
        _mark_as_rule()
        return step(carry, row)

    last, stacked = LOOPS["scan"](body, start, rows, None, reverse, name)
    return last, stacked


def while_loop(
    test: Callable[[Carry], Tracer | bool], step: Callable[[Carry], Carry], start: Carry, name: str
) -> Carry:
    """`ft.while_loop`."""

    def body(carry: Carry) -> Carry:
        _mark_as_rule()
        return step(carry)

    last: Carry = LOOPS["while"](test, body, start, None, name)
    return last


def _mark_as_rule() -> None:
    """A loop's body has a trace of its own, which would take the body for the user's code."""
    current().in_numpy = True
