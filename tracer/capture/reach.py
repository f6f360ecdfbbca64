"""Finds the traced arrays and the containers that a function can reach, without changing or guarding any.

A transform uses this in the middle of a trace, where the function's arrays are traced already. Comparing the
records before and after a call shows what the function has assigned.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

from fusetrace.tracer.array import Tracer
from fusetrace.tracer.bytecode.names import Names
from fusetrace.tracer.capture.callables import CLASSES, NAMESPACES, SETS, any_kind_of
from fusetrace.tracer.capture.namespaces import Namespace, present
from fusetrace.tracer.capture.walk import Walk
from fusetrace.tracer.trees.containers import INSTANCES, Entries, Kind
from fusetrace.tracer.trees.statics import ATOMS


class Record(NamedTuple):
    """Some entries of a mutable container, as they were."""

    obj: Any
    kind: Kind
    entries: Entries

    def now(self) -> Entries:
        """The same entries as they are now; for a container, with those that were added."""
        if self.kind is NAMESPACES:
            return {name: self.obj.get(name) for name in self.entries}
        return self.kind.peek(self.obj)

    def rebound(self) -> Entries:
        """The entries that hold something else now."""
        if self.kind is SETS:  # whose keys are only positions in its present order
            return {}
        now = self.now()
        return {key: now[key] for key, old in self.entries.items() if now.get(key, old) is not old}


@contextmanager
def as_they_were(records: Iterable[Record]) -> Iterator[None]:
    """Put back, for a while, the entries that were rebound since."""
    changes = [(record, key, value) for record in records for key, value in record.rebound().items()]
    for (obj, kind, entries), key, _ in changes:
        kind.put(obj, key, entries[key])
    try:
        yield
    finally:
        for (obj, kind, _), key, value in changes:
            kind.put(obj, key, value)


def reach(roots: Iterable[object]) -> tuple[list[Tracer], list[Record]]:
    """What can be reached from `roots` through containers, closures and the names in the user's code."""
    walk = Reach(roots)
    walk.run()
    return walk.tracers, walk.records


class Reach(Walk[object]):
    """Its nodes are the objects themselves. A visit only adds one to a work list, so any depth will do."""

    def __init__(self, roots: Iterable[object]) -> None:
        super().__init__()
        self.pending = list(roots)
        self.tracers: list[Tracer] = []
        self.records: list[Record] = []
        self.seen: dict[int, object] = {}  # it keeps each object alive, so that no other gets its id

    def run(self) -> None:
        while self.pending:
            obj = self.pending.pop()
            if id(obj) in self.seen:
                continue
            self.seen[id(obj)] = obj
            if isinstance(obj, Tracer):
                self.tracers.append(obj)
            elif kind := any_kind_of(obj):
                self.expand(obj, obj, kind)
            else:
                self.meet_opaque(obj)

    def meet_opaque(self, obj: object) -> None:
        """Be told of an object that the walk does not look into."""

    def visit(self, node: object) -> object:
        if type(node) not in ATOMS:
            self.pending.append(node)
        return node

    def entries(self, node: object, kind: Kind) -> Iterable[tuple[Hashable, object]]:
        entries = kind.peek(node)
        if kind.is_mutable:
            self.records.append(Record(node, kind, entries))
        return entries.items()

    def link(self, holder: object, key: Hashable, entry: object) -> None:
        pass

    def leads_to_class(self, kind: Kind) -> bool:
        # A callback is refused if it reaches a traced array, and may hold a named tuple without calling its methods.
        return kind is INSTANCES

    def follow_attributes(self, node: object, kind: Kind) -> None:
        if kind is CLASSES:  # all of them, which costs no guards here
            self.pending += kind.peek(node).values()
        else:
            self.pending += map(vars(node).get, present(vars(node), self.attributes))

    def follow_globals(self, node: object, function: FunctionType, names: Names) -> None:
        if type(function.__globals__) is not Namespace:
            self.follow_code(function, names)
            return
        entries = {name: function.__globals__.get(name) for name in names.globals}
        self.pending += entries.values()
        self.records.append(Record(function.__globals__, NAMESPACES, entries))

    def follow_code(self, function: FunctionType, names: Names) -> None:
        """A function that runs in a trace with its real globals uses only code from them, and no data."""
        self.pending += [x for x in map(function.__globals__.get, names.globals) if isinstance(x, FunctionType | type)]

    def follow_class(self, cls: type) -> None:
        self.pending.append(cls)
