"""Tells the user of the values that a trace has taken from something that no guard can check.

Reading a clock or an iterator again would change it, or give another answer each time. So the value is a *snapshot*.

| Kind | Comes from | Is |
|---|---|---|
| constant | a library's function, which is taken to depend on its arguments alone | listed by `summary()` |
| mutable | what may answer otherwise later: a clock, a file, an iterator, a library's object | warned of too |
| random | a generator of random numbers | the same, also in a `vmap` or a loop with no `jit` |
| kept | a traced array that went where the program cannot put each call's value | the same |
"""

import functools
import io
import pickle
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Literal

from fusetrace.ir.errors import Source
from fusetrace.tracer.sources import is_library, package_of
from fusetrace.tracer.trace import Findings, Snapshot

# By package and name, the functions of Python and of the array libraries that read the world outside the program.
_WORLD = re.compile(
    r"(time|os|posix|genericpath|glob|uuid|secrets|socket|subprocess|getpass|urllib|shelve|_?sqlite3)\.(?!fspath)\w+"
    r"|_?io\.open|builtins\.input|posixpath\.(expand\w+|abspath)|datetime\.(now|utcnow|today)|_?decimal\.getcontext"
    r"|pathlib\.(read_\w+|open|exists|is_file|is_dir|stat|iterdir|r?glob|cwd)"
    r"|numpy\.(load|loadtxt|genfromtxt|fromfile|memmap)|scipy\.(loadmat|mmread|load_npz)|pandas\.read_\w+"
)
_SEEDED = re.compile(r"numpy\.(default_rng|RandomState|SeedSequence|PCG64\w*|MT19937|Philox|SFC64)|random\.\w*Random")
_PLAIN = frozenset([int, float, str, tuple, list, dict])
_NEVER_DRAW = ("builtins", "math", "functools", "numpy", "fusetrace")  # `np.random` is seen when it is read
_WARNINGS = {
    "mutable": "{} is read only while the function is traced, so later calls reuse what it gave then. "
    "Read it outside the compiled function, and pass the value as an argument.",
    "random": "{} is drawn from only while the function is traced, so every call, step or lane would reuse the same "
    "numbers. Use ft.random, which draws anew on each call.",
    "kept": "{} is given a traced array, which has no value outside its trace. Return the array, or use ft.callback.",
}
_shown: dict[str | tuple[str, type[Warning], int], int] = {}  # for Python's rule of one warning for each place


@functools.cache
def source_of(package: str, name: str) -> Literal["world", "seeded"] | None:
    """Whether a function reads the outside world, or makes a generator that does so unless it is given a seed."""
    return (
        "world"
        if _WORLD.fullmatch(f"{package}.{name}")
        else "seeded"
        if _SEEDED.fullmatch(f"{package}.{name}")
        else None
    )


def is_output(obj: object) -> bool:
    """Whether `obj` is a file that cannot be read."""
    return isinstance(obj, io.IOBase) and (obj.closed or not obj.readable() or obj in (sys.stdout, sys.stderr))


def is_generator(obj: object) -> bool:
    """Whether `obj` is one of NumPy's or Python's generators of random numbers."""
    is_numpys = type(obj).__module__.startswith("numpy.random") and hasattr(type(obj), "random")
    return is_numpys or issubclass(type(obj), random.Random)


class Generators:
    """Finds out which generators a trace draws from, by whatever way it does so."""

    def __init__(self) -> None:
        self.first_draw: Source | None = None  # of those that the front end has seen
        self._states: dict[int, tuple[str, Callable[[], object], object]] = {}
        self.is_watching = False

    def meet(self, obj: object) -> None:
        """Take the global generators' states, which is slow, once the trace has come upon a library that may draw."""
        if self.is_watching or type(obj) in _PLAIN:
            return
        is_named = type(obj) is FunctionType or issubclass(type(obj), ModuleType | type)
        module = obj.__name__ if isinstance(obj, ModuleType) else (obj if is_named else type(obj)).__module__
        if is_library(module) and (package_of(module) not in _NEVER_DRAW or "random" in str(module)):
            self.add_global()

    def add(self, generator: object, path: str) -> None:
        """Note the state that one has now."""
        if id(generator) not in self._states:
            self._states[id(generator)] = path, (state := _state_of(generator)), state()

    def add_global(self) -> None:
        """Those behind `random.random`, `np.random.rand` and SciPy's `rvs`."""
        self.is_watching = True
        self.add(random.random.__self__, "random")  # type: ignore[attr-defined]
        if generator := getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
            self.add(generator, "np.random")

    def drawn_from(self) -> list[str]:
        """The paths of those whose state has changed."""
        return [path for path, state, before in self._states.values() if state() != before]


def _state_of(generator: object) -> Callable[[], object]:
    if isinstance(generator, random.SystemRandom):
        return object  # it has no state, and so always counts as drawn from
    if isinstance(generator, random.Random):
        return generator.getstate
    bits = getattr(generator, "bit_generator", None)
    return lambda: pickle.dumps(bits.state if bits else generator.get_state(legacy=False))  # type: ignore[attr-defined]


def due_warnings(findings: Findings, is_for_calls: bool) -> Iterable[Snapshot]:
    """The snapshots to warn of. An export is meant to freeze what it reads. One warning serves for all draws."""
    draws = [x for x in findings.snapshots if x.kind == "random" and findings.is_repeated]
    return draws[:1] + [x for x in findings.snapshots if x.kind in ("mutable", "kept") and is_for_calls]


def warn_of(snapshot: Snapshot) -> None:
    """Warn at the snapshot's own line."""
    file, line = snapshot.source or ("<unknown>", 0)
    text = _WARNINGS[snapshot.kind].format(f"`{snapshot.origin}`")
    warnings.warn_explicit(f"{text}\n{Source(file, line).excerpt()}", UserWarning, file, line, registry=_shown)


def package_and_name(function: object) -> tuple[str, str]:
    """Where a function or a class comes from. A method that is written in C has only its owner to tell that."""
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or (owner if isinstance(owner, type) else type(owner)).__module__
    return package_of(module), getattr(function, "__name__", "")
