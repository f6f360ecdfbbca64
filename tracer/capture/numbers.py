"""Notices the Python numbers that change between the calls of one function, so that they stop causing traces.

    step(cache, pos=0)        `pos` is a constant of the first trace
    step(cache, pos=1)        it has changed while no array's type has, so it is a parameter of the second
    step(cache, pos=2)        which this call uses

A number goes by its path from the arguments or the globals. It stays a constant if a trace turns out to need its value.

A captured array whose value a trace has read, as for an `if`, counts as one such number: the hash of its bytes.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

_MOST_CHANGING = 256  # more than that are data in a list, and as parameters would make each call slow
_BITS = (20, 40, 63)  # an int is guarded to stay within one of these, which bounds what is computed from it


class Sighting(NamedTuple):
    """The numbers that one call reaches."""

    arrays: Hashable  # the types of the arrays beside them
    values: Mapping[str, float]


class NumbersChanged(Exception):
    """Starts a trace again, before any of the function has run, with more numbers as parameters."""


class History:
    """What the traces of one function have seen of its numbers."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, Mapping[str, float]] = {}
        self._changed: set[str] = set()
        self.needed: set[str] = set()  # those that must be constants

    @property
    def changing(self) -> frozenset[str]:
        """The paths of the numbers to trace."""
        return frozenset(self._changed - self.needed)

    def notice(self, sighting: Sighting) -> bool:
        """Compare with the latest trace for the same types of arrays. Returns whether more numbers are `changing`."""
        before, latest = self.changing, self._latest.get(sighting.arrays, {})
        changed = {path for path, x in sighting.values.items() if _differs(latest.get(path, x), x)}
        if len(changed | self._changed) <= _MOST_CHANGING:
            self._changed |= changed
        return self.changing != before

    def remember(self, sighting: Sighting) -> None:
        """Keep the numbers that a finished trace rests on."""
        self.notice(sighting)
        self._latest[sighting.arrays] = sighting.values


def _differs(a: float, b: float) -> bool:
    return a != b and (a == a or b == b)


def bits_for(number: int) -> int | None:
    """The width that an int is traced with, or None if it is too large to be traced."""
    return next((bits for bits in _BITS if number.bit_length() <= bits), None)


def as_int64(bits: int, number: object) -> np.int64 | None:
    """What a call passes for a Python int, or None if it is no int of that width."""
    return np.int64(number) if type(number) is int and number.bit_length() <= bits else None
