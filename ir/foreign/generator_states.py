"""The state of one of NumPy's generators as an array of words, which is the C struct inside its object.

So a compiled program advances the very memory that NumPy does. Where things lie is measured on a spare generator.
"""

import functools
import struct
import threading
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from fusetrace.ir.types import UINT64, Array

# The annotations are text, since importing `np.random` takes time.
Generator: TypeAlias = "np.random.Generator | np.random.RandomState"
KINDS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_ALIGNMENT = 16  # of 128-bit integers, which a copy must keep


class Layout(NamedTuple):
    """Of a kind of bit generator."""

    offset: int  # of the first word in the object
    words: int
    start: int  # the word at which the struct starts
    pointers: dict[int, int]  # the words that point into it, with the byte that each points at


class StateMemory:
    """Some words of an object. As the base of an array it keeps that alive, and has the lock that guards it."""

    def __init__(self, owner: object, offset: int, count: int, lock: threading.Lock) -> None:
        self.owner, self.lock = owner, lock
        self.__array_interface__ = {
            "shape": (count,),
            "typestr": UINT64.str,
            "data": (id(owner) + offset, False),
            "version": 3,
        }


def bits_of(generator: Generator) -> "np.random.BitGenerator":
    """The source of its bits."""
    return generator._bit_generator  # type: ignore[union-attr]


def is_legacy(generator: object) -> bool:
    """Whether it is a `RandomState`, as the one behind `np.random.rand` is."""
    return type(generator).__name__ == "RandomState"


def kind_of(obj: object) -> str | None:
    """The name of its bit generator, if `obj` is a generator whose state we know."""
    if type(obj).__name__ not in ("Generator", "RandomState") or not type(obj).__module__.startswith("numpy.random"):
        return None
    cls = type(bits_of(cast(Generator, obj)))
    return cls.__name__ if cls.__name__ in KINDS and cls is getattr(np.random, cls.__name__) else None


@functools.cache
def layout_of(kind: str) -> Layout:
    """The struct is the last field of the object, with those that it points to."""
    bits = getattr(np.random, kind)(0)
    start = bits.ctypes.state_address - id(bits)
    offset = start - start % _ALIGNMENT
    count = (type(bits).__basicsize__ - offset) // 8
    targets = [word - id(bits) - offset for word in np.asarray(StateMemory(bits, offset, count, bits.lock)).tolist()]
    return Layout(offset, count, (start - offset) // 8, {n: x for n, x in enumerate(targets) if 0 <= x < 8 * count})


@functools.cache
def _normal_offset() -> int:
    """A `RandomState` makes normal numbers in pairs. It has a word that says if it has one left, and one for that."""
    spare, mark = np.random.RandomState(0), 0.1234567
    spare.set_state((*spare.get_state()[:3], 1, mark))  # type: ignore[index, arg-type]
    words = np.asarray(StateMemory(spare, 0, type(spare).__basicsize__ // 8, threading.Lock()))
    return words.tobytes().index(struct.pack("d", mark)) - 8


def state_of(generator: Generator) -> Array:
    """The words of its bit generator."""
    bits = bits_of(generator)
    layout = layout_of(type(bits).__name__)
    return np.asarray(StateMemory(bits, layout.offset, layout.words, bits.lock))


def spare_normal_of(generator: Generator) -> Array:
    """The two further words of a `RandomState`."""
    return np.asarray(StateMemory(generator, _normal_offset(), 2, bits_of(generator).lock))


def states_of(generator: Generator) -> list[Array]:
    """All that a draw may change."""
    return [state_of(generator), *([spare_normal_of(generator)] if is_legacy(generator) else [])]


class _Spares(threading.local):
    def __init__(self) -> None:
        self.by_kind: dict[tuple[str, bool], Generator] = {}


_spares = _Spares()


def spare_generator(kind: str, is_legacy: bool) -> Generator:
    """One that this thread may set to any state."""
    if (kind, is_legacy) not in _spares.by_kind:
        cls = np.random.RandomState if is_legacy else np.random.Generator
        _spares.by_kind[kind, is_legacy] = cls(getattr(np.random, kind)(0))
    return _spares.by_kind[kind, is_legacy]


def copy_state(kind: str, target: Array, source: Array) -> None:
    """All words but those that depend on where the object lies."""
    layout = layout_of(kind)
    kept = [*range(layout.start), *layout.pointers]
    addresses = target[kept]
    target[...] = source
    target[kept] = addresses
