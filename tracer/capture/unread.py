"""Takes back the guards on the attributes that a function has not read.

The walk must replace an instance's arrays before the function runs, and so visits all of its attributes:

    class Model:
        def __init__(self):
            self.w, self.losses = np.ones(3), []

        @ft.jit
        def scale(self, x):  # `losses` may grow between calls, at no cost and with no new trace
            return x * self.w

That no code names an attribute proves nothing, as `vars(self)` shows. So its instance is watched while the function
runs. One that is named keeps its guards, since the watch sees neither other threads nor assignments.
"""

from collections.abc import Collection, Iterator

import numpy as np

from fusetrace.tracer.capture.callables import MOST_ENTRIES
from fusetrace.tracer.capture.stand_ins import Reached
from fusetrace.tracer.process import Override
from fusetrace.tracer.sources import is_library
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.containers import kind_of

_READS_EVERYTHING = frozenset(["__dict__", "__getstate__", "__reduce__", "__reduce_ex__"])


class Unread:
    """The attributes of one call's instances that have not been read so far."""

    def __init__(self) -> None:
        self._rows: dict[Reached, dict[str, int]] = {}  # the row that steps to each
        self._unwatched: list[Reached] = []
        self._watched: set[type] = set()

    def add(self, instance: Reached, attribute: str, row: int) -> None:
        """Begin with an attribute, if its class can be watched."""
        cls = type(instance.place.obj)
        if not (is_library(cls.__module__) or "__getattribute__" in vars(cls)):
            if instance not in self._rows:
                self._unwatched.append(instance)
            self._rows.setdefault(instance, {})[attribute] = row

    def watch(self, named: Collection[str]) -> None:
        """Until the scope ends, tell the trace of each read from the instances whose attributes are not all `named`."""
        while self._unwatched:
            instance = self._unwatched.pop()
            cls = type(instance.place.obj)
            if cls not in self._watched and any(name not in named for name in self._rows[instance]):
                self._watched.add(cls)
                _watch_class(cls)

    def note_read(self, instance: Reached, attribute: str) -> None:
        """Strike out an attribute."""
        if attribute in _READS_EVERYTHING and instance in self._rows:
            self._rows[instance].clear()
        self._rows.get(instance, {}).pop(attribute, None)

    def rows(self, named: Collection[str]) -> Iterator[int]:
        """The rows that lead to the attributes that are neither read nor `named`."""
        if "__getattribute__" not in named:  # `object.__getattribute__(self, name)` gets past the watch
            yield from (row for rows in self._rows.values() for name, row in rows.items() if name not in named)


def _watch_class(cls: type) -> None:
    def __getattribute__(instance: object, name: str) -> object:
        if trace := active():
            trace.root.note_read(instance, name)
        return super(cls, instance).__getattribute__(name)  # type: ignore[arg-type]

    Override.install(cls, "__getattribute__", __getattribute__)


def is_large(obj: object, known: Collection[int]) -> bool:
    """Whether `obj` holds many entries, at any depth. The search ends at an array, which makes it a model's part.

    It does not enter the objects whose ids are in `known`, which the walk has met already.
    """
    seen, stack, count = set[int](), [obj], 0
    while stack:
        obj = stack.pop()
        if isinstance(obj, np.ndarray):
            return False
        if id(obj) in seen or id(obj) in known:
            continue
        seen.add(id(obj))
        if isinstance(obj, dict | list | tuple | set | frozenset) and len(obj) > MOST_ENTRIES:
            return True
        if kind := kind_of(obj):
            entries = kind.peek(obj)
            stack += entries.values()
            count += len(entries)
            if count > MOST_ENTRIES:
                return True
    return False
