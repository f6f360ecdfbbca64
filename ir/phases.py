"""Lets each stage say what a compilation is doing, for whoever shows its progress."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Phase:
    """What one compilation is doing. Another thread may call `describe` at any time."""

    describe: Callable[[], str] = lambda: "tracing"


watched_phase: ContextVar[Phase | None] = ContextVar("watched_phase", default=None)


def enter_phase(phase: str | Callable[[], str]) -> None:
    """Say what this thread's compilation is doing now, or give a function that says so."""
    if watched := watched_phase.get():
        watched.describe = phase if callable(phase) else lambda: phase
