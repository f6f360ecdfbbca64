"""Tells the user of the values that a trace has taken from something that no guard can check.

Reading a clock or an iterator again would change it, or give another answer each time. So the value is a *snapshot*.

| Kind | Comes from | Is |
|---|---|---|
| constant | a library's function, which is taken to depend on its arguments alone | listed by `summary()` |
| mutable | what may answer otherwise later: a clock, a file, an iterator, a library's object | warned of too |
| random | a generator of random numbers that is not traced | the same, also in a `vmap` or a loop with no `jit` |
| kept | a traced array that went where the program cannot put each call's value | the same |
"""

import io
import sys
import warnings
from collections.abc import Iterable

from fusetrace.ir.errors import Source
from fusetrace.tracer.trace import Findings, Snapshot

_WARNINGS = {
    "mutable": "{} is read only while the function is traced, so later calls reuse what it gave then. "
    "Read it outside the compiled function, and pass the value as an argument.",
    "random": "{} is drawn from only while the function is traced, so every call, step or lane would reuse the same "
    "numbers. Draw from a generator of NumPy's in your own code, or use ft.random.",
    "kept": "{} is given a traced array, which has no value outside its trace. Return the array, or use ft.callback.",
}
_shown: dict[str | tuple[str, type[Warning], int], int] = {}  # for Python's rule of one warning for each place


def is_output(obj: object) -> bool:
    """Whether `obj` is a file that cannot be read."""
    return isinstance(obj, io.IOBase) and (obj.closed or not obj.readable() or obj in (sys.stdout, sys.stderr))


def due_warnings(findings: Findings, is_for_calls: bool) -> Iterable[Snapshot]:
    """The snapshots to warn of. An export is meant to freeze what it reads. One warning serves for all draws."""
    draws = [x for x in findings.snapshots if x.kind == "random" and findings.is_repeated]
    return draws[:1] + [x for x in findings.snapshots if x.kind in ("mutable", "kept") and is_for_calls]


def warn_of(snapshot: Snapshot) -> None:
    """Warn at the snapshot's own line."""
    file, line = snapshot.source or ("<unknown>", 0)
    text = _WARNINGS[snapshot.kind].format(f"`{snapshot.origin}`")
    warnings.warn_explicit(f"{text}\n{Source(file, line).excerpt()}", UserWarning, file, line, registry=_shown)
