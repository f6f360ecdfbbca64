"""What happens after every pass: verification and dumps, where they are switched on."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from fusetrace.ir.graph import Graph
from fusetrace.ir.printer import format_graph
from fusetrace.ir.verifier import verify

verify_passes = False  # the tests set this
_dump_numbers = itertools.count()


class Dump(NamedTuple):
    """What one pass made of one function or kernel. `step` is as "simplify.ir" or "fuse.loops"."""

    function: str
    step: str
    text: Callable[[], str]


_collected: ContextVar[list[Dump] | None] = ContextVar("collected", default=None)


def observe(step: str, graph: Graph) -> Graph:
    """Return `graph`, which `step` has just made."""
    if verify_passes:
        verify(graph)
    if is_dumping():
        dump(graph.name, f"{step}.ir", functools.partial(format_graph, graph))
    return graph


def is_dumping() -> bool:
    """Whether FUSETRACE_DUMP, or `collecting_dumps`, asks for the text of each stage."""
    return bool(os.environ.get("FUSETRACE_DUMP")) or _collected.get() is not None


@contextlib.contextmanager
def collecting_dumps() -> Iterator[list[Dump]]:
    """The dumps of the passes that run within this block."""
    dumps: list[Dump] = []
    token = _collected.set(dumps)
    try:
        yield dumps
    finally:
        _collected.reset(token)


def dump(function: str, step: str, text: Callable[[], str]) -> None:
    """Give `text` to those who ask. In the folder that FUSETRACE_DUMP names, files sort in the order of writing."""
    if (collected := _collected.get()) is not None:
        collected.append(Dump(function, step, text))
    if folder := os.environ.get("FUSETRACE_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        name = re.sub(r"\W", "", function)[:80]
        path = Path(folder, f"{os.getpid()}-{next(_dump_numbers):04}-{name}-{step}")
        path.write_text(text() + "\n", encoding="utf-8")
