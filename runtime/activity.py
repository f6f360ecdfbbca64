"""Tells the native entry point that a trace is open, without loading it.

While one is, every call goes by way of Python, which knows if it is part of that trace.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_traces: list[None] = []
_listeners: list[Callable[[int], None]] = []


def listen(listener: Callable[[int], None]) -> None:
    """Call `listener` with the number of open traces, now and whenever it changes."""
    _listeners.append(listener)
    _announce()


@contextmanager
def tracing() -> Iterator[None]:
    """Around a trace."""
    _traces.append(None)
    _announce()
    try:
        yield
    finally:
        _traces.pop()
        _announce()


def _announce() -> None:
    for listener in _listeners:
        listener(len(_traces))
