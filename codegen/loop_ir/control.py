"""Loops and branches around launches, which the program's entry runs.

They keep one form through the back end, while the steps within them change: nests after lowering, groups after fusion,
and groups with their launches in the end. Control flow within one kernel is a `Loop` or an `If` instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from fusetrace.codegen.loop_ir.loops import Buffer, Counter
from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Op
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Size, Symbol

T = TypeVar("T")


class Fence(NamedTuple):
    """A step that does nothing, but that nothing is moved across."""

    reason: str


@dataclass(eq=False)
class Control(Generic[T]):
    """What the entry decides for itself, around steps of type `T`.

    | Form         | Has                    | `scalar`                 | `bodies`    |
    |--------------|------------------------|--------------------------|-------------|
    | counted loop | `counter` and `extent` | None                     | one         |
    | while loop   |                        | tested before every step | one         |
    | branch       |                        | tested once              | true, false |
    | binding      | the symbol it `binds`  | that symbol's value      | none        |
    """

    op: Op
    bodies: list[list[T]]
    buffers: list[Buffer]  # those that it shares with what is around it
    scalar: Buffer | None = None
    counter: Counter | None = None
    extent: Size = 0
    binds: Local | None = None  # for the steps after it
    carries: dict[Buffer, Source | None] = field(default_factory=dict)  # of a loop, each with the line that writes it
    rotation: dict[Buffer, Buffer] = field(default_factory=dict)  # after a step, each key takes its value's memory
    dependence: str = ""  # why the steps of a loop must run in order, once fusion has looked

    @property
    def is_while(self) -> bool:
        """Whether it repeats while `scalar` holds."""
        return self.counter is None and len(self.bodies) == 1


def controls(steps: Iterable[object]) -> Iterator[Control[Any]]:
    """The control flow in `steps`, at any depth."""
    for step in steps:
        if isinstance(step, Control):
            yield step
            for body in step.bodies:
                yield from controls(body)


def symbols_bound_by(steps: Iterable[object]) -> list[Symbol]:
    """The counters and bound sizes of `steps`, at any depth. A kernel takes them as size parameters."""
    return list(dict.fromkeys(symbol for c in controls(steps) for symbol in (c.counter, c.binds) if symbol))


def leaves(steps: Iterable[T | Control[Any]]) -> Iterator[T]:
    """All that is not control flow in `steps`, at any depth, in the order of the program's text."""
    for step in steps:
        if isinstance(step, Control):
            for body in step.bodies:
                yield from leaves(body)
        else:
            yield step
