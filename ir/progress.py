"""Shows what a long compilation is doing, on a terminal or in a notebook, and nowhere else.

    fusetrace: compiling step, 7 s: generating machine code

The line appears after a few seconds, and is erased at the end. A thread writes it, since LLVM reports nothing itself.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TextIO

_DELAY, _INTERVAL = 2.0, 0.5  # seconds
_LONGEST_NAME = 24  # so that the line fits 80 columns, as it must for a carriage return to find its start


class _Line:
    def __init__(self, name: str, stream: TextIO) -> None:
        self.name, self.stream = "".join(filter(str.isprintable, name))[:_LONGEST_NAME], stream
        self.phase: Callable[[], str] = lambda: "tracing"
        self.ended, self.width = threading.Event(), 0

    def run(self) -> None:
        start, pause = time.monotonic(), _DELAY
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
            while not self.ended.wait(pause):
                self.write(f"fusetrace: compiling {self.name}, {time.monotonic() - start:.0f} s: {self.phase()}")
                pause = _INTERVAL
            if self.width:
                self.write("", end="\r")

    def write(self, text: str, end: str = "") -> None:
        print(f"\r{text:<{self.width}}", end=end, file=self.stream, flush=True)
        self.width = max(self.width, len(text))


_line: ContextVar[_Line | None] = ContextVar("line", default=None)


@contextlib.contextmanager
def showing_progress(name: str) -> Iterator[None]:
    """Around the compiling of the function `name`."""
    if _line.get() or not _is_watched(sys.stderr):
        yield
        return
    line = _Line(name, sys.stderr)
    writer, token = threading.Thread(target=line.run, name="fusetrace progress", daemon=True), _line.set(line)
    try:
        with contextlib.suppress(RuntimeError):  # no thread can be started, as when Python is shutting down
            writer.start()
        yield
    finally:
        line.ended.set()
        _line.reset(token)
        if writer.is_alive():
            writer.join()


def enter_phase(phase: str | Callable[[], str]) -> None:
    """Say what this thread's compilation is doing now, or give a function that says so."""
    if line := _line.get():
        line.phase = phase if callable(phase) else lambda: phase


def _is_watched(stream: TextIO | None) -> bool:
    try:
        return stream is not None and (type(stream).__module__.startswith("ipykernel") or stream.isatty())
    except (AttributeError, ValueError):  # it is a program's own object, or is closed
        return False
