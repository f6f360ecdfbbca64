"""Shows what a long compilation is doing, on a terminal or in a notebook, and nowhere else.

    fusetrace: compiling step, 7 s: generating machine code

The line appears after a few seconds, and is erased at the end. A thread writes it, since LLVM reports nothing itself.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from fusetrace.ir.phases import Phase, watched_phase

_DELAY, _INTERVAL = 2.0, 0.5  # seconds
_LONGEST_NAME = 24  # so that the line fits 80 columns, as it must for a carriage return to find its start


class _Line:
    def __init__(self, name: str, stream: TextIO) -> None:
        self.name, self.stream = "".join(filter(str.isprintable, name))[:_LONGEST_NAME], stream
        self.phase = Phase()
        self.ended, self.width = threading.Event(), 0

    def run(self) -> None:
        start, pause = time.monotonic(), _DELAY
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
            while not self.ended.wait(pause):
                self.write(
                    f"fusetrace: compiling {self.name}, {time.monotonic() - start:.0f} s: {self.phase.describe()}"
                )
                pause = _INTERVAL
            if self.width:
                self.write("", end="\r")

    def write(self, text: str, end: str = "") -> None:
        print(f"\r{text:<{self.width}}", end=end, file=self.stream, flush=True)
        self.width = max(self.width, len(text))


@contextlib.contextmanager
def showing_progress(name: str) -> Iterator[None]:
    """Around the compiling of the function `name`."""
    if watched_phase.get() or not _is_watched(sys.stderr):
        yield
        return
    line = _Line(name, sys.stderr)
    writer = threading.Thread(target=line.run, name="fusetrace progress", daemon=True)
    token = watched_phase.set(line.phase)
    try:
        with contextlib.suppress(RuntimeError):  # no thread can be started, as when Python is shutting down
            writer.start()
        yield
    finally:
        line.ended.set()
        watched_phase.reset(token)
        if writer.is_alive():
            writer.join()


def _is_watched(stream: TextIO | None) -> bool:
    try:
        return stream is not None and (type(stream).__module__.startswith("ipykernel") or stream.isatty())
    except (AttributeError, ValueError):  # it is a program's own object, or is closed
        return False
