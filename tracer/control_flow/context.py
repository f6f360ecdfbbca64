"""What the front end keeps track of while one call is traced."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType

from fusetrace.ir.errors import Source
from fusetrace.tracer.trace import active, current


@dataclass
class Context:
    """That of the current call comes from `context()`."""

    handlers: list[Callable[[], tuple[object, ...]]] = field(default_factory=list)  # what each open `try` catches
    open_managers: int = 0  # how many `with` statements are running
    may_promote: bool = False  # see `allowing_promotion`
    open_regions: list[Source | None] = field(default_factory=list)  # the branches and loops that are being traced
    copies: int = 1  # how often the open loops that are being unrolled repeat what is traced now
    has_proxies: bool = False  # whether some object of the user's may be a `OneOf`, or hold a `Run`
    # The loops that were rolled and need not have been, with the operations that unrolling each would record.
    speculated: dict[Source, float] = field(default_factory=dict)
    branches: int = 0  # how many have been traced
    branching: set[Source] = field(default_factory=set)  # the rolled loops that hold one
    must_unroll: dict[Source, str] = field(default_factory=dict)  # those that need no second try, and why
    unconverted: set[FunctionType] = field(default_factory=set)  # the user's functions that ran as they are
    watches: list[Callable[[], None]] = field(default_factory=list)  # each raises if a copied container has changed


def context() -> Context:
    """The context of the call that is being traced."""
    findings = current().findings
    if not isinstance(findings.front_end, Context):
        findings.front_end = Context(has_proxies=current().settings.expects_proxies)
    return findings.front_end


def open_region() -> Source | None:
    """The line of the outermost branch or loop that is being traced, if there is one."""
    trace = active()
    front_end = trace and trace.findings.front_end
    return next(iter(front_end.open_regions), None) if isinstance(front_end, Context) else None


@contextlib.contextmanager
def allowing_promotion() -> Iterator[None]:
    """Lets a branch on a changing number be compiled even if its sides give numbers of different types.

    Elsewhere `0 if step < 9 else 1 / step` is left to Python, at the cost of a trace for each `step`. This is for a
    function whose result is converted to float64 anyway, as a schedule's is.
    """
    state = context() if active() else Context()
    outer, state.may_promote = state.may_promote, True
    try:
        yield
    finally:
        state.may_promote = outer
