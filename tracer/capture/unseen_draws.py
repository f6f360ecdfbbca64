"""Notices the random numbers that a trace would freeze: Python's, or those that a library draws for itself.

A draw that is traced leaves its generator as it is until the program runs. So one whose state has changed by the end of
the trace was drawn from behind our back, and becomes a snapshot, which warns.
"""

import pickle
import random
import sys
from collections.abc import Callable, Container
from types import FunctionType, ModuleType

from fusetrace.ir.errors import Source
from fusetrace.tracer.sources import is_library, package_of, user_source
from fusetrace.tracer.trace import Snapshot

_PLAIN = frozenset([int, float, str, tuple, list, dict])
_NEVER_DRAW = ("builtins", "math", "functools", "numpy", "fusetrace")  # `np.random` is seen when it is read


class UnseenDraws:
    """The states that generators had when one trace came upon them."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[str, Callable[[], object], object]] = {}  # by id: the path, its reader, the state
        self._first_draw: Source | None = None
        self._is_watching = False  # the global generators

    def notice(self, obj: object) -> None:
        """Take the global generators' states, which is slow, once the trace has come upon a library that may draw."""
        if self._is_watching or type(obj) in _PLAIN:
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
        """Those behind `random.random` and `np.random.rand`."""
        self._is_watching = True
        self.add(random.random.__self__, "random")  # type: ignore[attr-defined]
        if generator := getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
            self.add(generator, "np.random")

    def note_draw(self) -> None:
        """The running line may draw. The first such line is the one that a warning names."""
        self._first_draw = self._first_draw or user_source()

    def snapshots(self, exempt: Container[int]) -> list[Snapshot]:
        """One for each generator whose state has changed, unless its id is `exempt`."""
        changed = [path for key, (path, state, old) in self._states.items() if key not in exempt and state() != old]
        return [Snapshot(self._first_draw or user_source(), path, "random") for path in changed]


def _state_of(generator: object) -> Callable[[], object]:
    if isinstance(generator, random.SystemRandom):
        return object  # it has no state, and so always counts as drawn from
    if isinstance(generator, random.Random):
        return generator.getstate
    bits = getattr(generator, "bit_generator", None)
    return lambda: pickle.dumps(bits.state if bits else generator.get_state(legacy=False))  # type: ignore[attr-defined]
