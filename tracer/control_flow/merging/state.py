"""A record of all that a block of code can reach, to see what it changes and to take that back.

Writes to traced arrays are not part of it: a nested trace records those itself. What is left is assignment, to a
*slot*: a variable, an attribute, an entry of a dict, or the whole of a list. Other changes cannot be merged, and are
refused.
"""

import collections
import contextlib
import functools
import io
import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusetrace.tracer.bytecode.names import Names
from fusetrace.tracer.capture.call_trace import current_captures
from fusetrace.tracer.capture.callables import CELLS, CLASSES, NAMESPACES, SETS
from fusetrace.tracer.capture.namespaces import Namespace, present
from fusetrace.tracer.capture.reach import Reach
from fusetrace.tracer.sources import package_of, user_source
from fusetrace.tracer.trace import MergeError, current
from fusetrace.tracer.trees.containers import DICTS, INSTANCES, LISTS, Entries, Kind
from fusetrace.tracer.trees.statics import static_key
from fusetrace.tracer.trees.unopened import is_unopened


class _Mark:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


DEAD = _Mark("<dead>")  # in a variable that is never read again, and so may take any value in a merge
UNBOUND = _Mark("<unbound>")  # the value of a slot that does not exist
ITEMS = _Mark("<items>")  # the key of a list's only slot


class Items(tuple[object, ...]):
    """What a list holds, as the value of its slot."""

    __slots__ = ()


@dataclass(eq=False)
class Holder:
    """A mutable container, and its `entries` at the time of the record."""

    obj: Any
    kind: Kind
    entries: Entries
    name: str  # of the variable, for a cell

    def now(self) -> Entries:
        """The entries as they are now. Of a module, only those count that the code names."""
        if self.kind is NAMESPACES:
            return {name: self.obj.get(name, UNBOUND) for name in self.entries}
        return self.kind.peek(self.obj)

    def has_moved_keys(self) -> bool:
        """Whether a dict has an order that no assigning, adding and deleting of slots would give it."""
        now = self.now()
        kept = [key for key in self.entries if key in now]
        return list(now)[: len(kept)] != kept

    def restore_order(self) -> None:
        """Give a dict its old order. An entry that was deleted and put back has moved to the end."""
        if self.has_moved_keys():
            now = self.now()
            self.obj.clear()
            self.kind.fill(self.obj, {key: now[key] for key in (*self.entries, *now) if key in now})


class Slot(NamedTuple):
    """A place that holds a value."""

    holder: Holder
    key: Hashable

    @property
    def before(self) -> object:
        """Its value at the time of the record."""
        entries = self.holder.entries
        return Items(entries.values()) if self.key is ITEMS else entries.get(self.key, UNBOUND)

    def put(self, value: object) -> None:
        """Assign to it."""
        obj, kind = self.holder.obj, self.holder.kind
        if isinstance(value, Items):
            obj.clear()
            obj.extend(value)
        elif value is not UNBOUND:
            kind.put(obj, self.key, value)
        elif self.holder.now().get(self.key, UNBOUND) is not UNBOUND:
            kind.remove(obj, self.key)

    def __str__(self) -> str:
        holder = self.holder
        if holder.kind is CELLS:
            return holder.name or "a variable of a closure"
        if self.key is ITEMS:
            return f"the {type(holder.obj).__name__}" + (f" {holder.name}" if holder.name else "")
        if holder.kind is NAMESPACES:
            return f"`{self.key}`"
        return f"the {'attribute' if holder.kind is INSTANCES else 'entry'} {self.key!r}"


Changes: TypeAlias = dict[Slot, object]


class _Outside(NamedTuple):
    """State that is no slot: how to describe it, how to read it, and how to put back what was read."""

    what: str
    get: Callable[[], object]
    set: Callable[[Any], object]


class State(Reach):
    """All that `roots` lead to. `names` has the variable of some cells, by their ids."""

    def __init__(self, roots: Iterable[object], names: dict[int, str]) -> None:
        super().__init__(roots)
        self.captures, self.findings = current_captures(), current().findings
        self.holders: list[Holder] = []
        self._namespaces: dict[int, tuple[dict[str, object], set[str] | None]] = {}
        self._outside = _global_generators()
        self._iterators: list[object] = []
        self.run()
        self._add_holders(names)
        self._before = [x.get() for x in self._outside]
        self._invalidated = len(self.findings.invalidated)

    def is_old(self, obj: object) -> bool:
        """Whether `obj` was there at the time of the record."""
        return id(obj) in self.seen

    def is_callers(self, obj: object) -> bool:
        """Whether `obj` came from outside the traced call."""
        return id(obj) in self.captures.reached

    def changes(self) -> Changes:
        """The slots that have other values now."""
        found: Changes = {}
        for holder in self.holders:
            before, now = holder.entries, holder.now()
            keys = [key for key in {**before, **now} if before.get(key, UNBOUND) is not now.get(key, UNBOUND)]
            if keys and holder.kind is LISTS:
                found[Slot(holder, ITEMS)] = Items(now.values())
            else:
                found |= {Slot(holder, key): now.get(key, UNBOUND) for key in keys if not self._is_tally(holder, key)}
        return found

    def restore(self) -> Changes:
        """Take back all changes, and return those of the slots. Any other is an error."""
        changes = self.changes()
        dicts = [holder for holder in self.holders if holder.kind is DICTS]
        has_moved_keys = any(holder.has_moved_keys() for holder in dicts)
        for slot in changes:
            slot.put(slot.before)
        for holder in dicts:
            holder.restore_order()
        changed = [(x, old) for x, old in zip(self._outside, self._before) if static_key(x.get()) != static_key(old)]
        for x, old in changed:
            x.set(old)
        if changed:
            raise MergeError(f"it changes {changed[0][0].what}, which compiled code cannot do", user_source())
        if has_moved_keys:
            raise MergeError("it changes the order of a dict's keys, which compiled code cannot do", user_source())
        return changes

    @contextlib.contextmanager
    def before_writes(self) -> Iterator[None]:
        """Around code that reads arrays as they were at the record, even those that a write has made unknown."""
        reasons = {storage: storage.why_unknown for storage in self.findings.invalidated}
        self.revalidate()
        yield
        for storage, reason in reasons.items():
            if reason and not storage.why_unknown:
                storage.why_unknown = reason
                self.findings.invalidated.append(storage)

    def revalidate(self) -> None:
        """Take back the writes since the record, as far as they have made other arrays unknown."""
        while len(self.findings.invalidated) > self._invalidated:
            self.findings.invalidated.pop().why_unknown = None

    def refuse_iterators(self) -> None:
        """An iterator may be advanced, and there is no telling whether it was."""
        attributes = [(key, x) for h in self.holders if h.kind is INSTANCES for key, x in h.entries.items()]
        unnamed = {id(x) for key, x in attributes if key not in self.attributes}
        for iterator in self._iterators:
            if id(iterator) not in unnamed:
                raise MergeError(f"it uses a {type(iterator).__name__}, which only Python can advance", user_source())

    def _is_tally(self, holder: Holder, key: Hashable) -> bool:
        """A global or nonlocal that is only added to counts traces, and is left to do so."""
        node = self.captures.reached.get(id(holder.obj))
        name = str(key) if holder.kind is NAMESPACES else node.name if node and holder.kind is not INSTANCES else ""
        value = holder.entries.get(key, 0)
        return type(value) in (int, float) and (not node or node.may_tally(value)) and current().root.is_log(name)

    def _add_holders(self, names: dict[int, str]) -> None:
        held = {id(x): names[id(s.obj)] for s in self.records if id(s.obj) in names for x in s.entries.values()}
        for obj, kind, entries in self.records:
            node = self.captures.reached.get(id(obj))
            if (
                node
                and kind in (LISTS, SETS)
                and not (node.is_replaced or node.is_item)
                and current().root.is_log(node.name)
            ):
                continue
            if kind is SETS:
                self._outside.append(_Outside("a set", obj.copy, _refilling(obj)))
            else:
                self.holders.append(Holder(obj, kind, entries, names.get(id(obj)) or held.get(id(obj), "")))
        for table, named in self._namespaces.values():
            keys = present(table, self.attributes) if named is None else named
            self.holders.append(Holder(table, NAMESPACES, {key: table.get(key, UNBOUND) for key in keys}, ""))

    def follow_globals(self, node: object, function: FunctionType, names: Names) -> None:
        if type(table := function.__globals__) is not Namespace:
            self.follow_code(function, names)
            return
        if (named := self._namespaces.setdefault(id(table), (table, set()))[1]) is not None:
            named.update(names.globals)
        self.pending += [table[name] for name in names.globals if name in table]

    def follow_attributes(self, node: object, kind: Kind) -> None:
        super().follow_attributes(node, kind)
        if isinstance(node, type):
            self._outside.append(_attributes_of(node, CLASSES, f"an attribute of the class {node.__name__}"))
        else:
            self._namespaces.setdefault(id(vars(node)), (vars(node), None))

    def meet_opaque(self, obj: object) -> None:
        if is_unopened(obj):  # a change to what it holds is refused when the trace ends
            return
        package = package_of(type(obj).__module__)
        if isinstance(obj, np.ndarray):
            if obj.flags.writeable:
                self._outside.append(_Outside("an array that is not traced", obj.copy, lambda old: np.copyto(obj, old)))
        elif generator := _generator(obj):
            self._outside.append(generator)
        elif isinstance(obj, Iterator) and not isinstance(obj, io.IOBase):
            self._iterators.append(obj)
        elif isinstance(obj, bytearray):
            self._outside.append(_Outside("a bytearray", obj.copy, lambda old: obj.__setitem__(slice(None), old)))
        elif package == "fusetrace":
            if (function := getattr(obj, "__dict__", {}).get("__wrapped__")) is not None:  # it is jitted
                self.pending.append(self.captures.capture(function, getattr(function, "__name__", "")))
        elif type(obj).__dictoffset__ and not (callable(obj) or isinstance(obj, ModuleType | io.IOBase)):
            self._outside.append(_attributes_of(obj, INSTANCES, f"a {type(obj).__name__} of {package}"))
            self._outside += [  # such as the callbacks of an `ExitStack`, or the items of a `Queue`
                _Outside(f"what the {type(obj).__name__} holds", x.__len__, functools.partial(_restore, x, x.copy()))
                for x in vars(obj).values()
                if type(x) is collections.deque
            ]


def _restore(queue: collections.deque[object], items: Iterable[object], _: object) -> None:
    queue.clear()
    queue.extend(items)


def _refilling(obj: set[object]) -> Callable[[set[object]], None]:
    return lambda old: obj.symmetric_difference_update(obj ^ old)


def _attributes_of(obj: object, kind: Kind, what: str) -> _Outside:
    """New attributes do not count, since they are most often caches."""
    before = kind.peek(obj)

    def rebound() -> list[str]:
        now = kind.peek(obj)
        return [name for name, x in before.items() if now.get(name, UNBOUND) is not x]

    def restore(_: object) -> None:
        for name in rebound():
            kind.put(obj, name, before[name])

    return _Outside(what, rebound, restore)


def _generator(obj: object) -> _Outside | None:
    what = "the state of a random number generator"
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return _Outside(what, lambda: _Whole(obj.getstate()), lambda old: obj.setstate(old.value))
    if package_of(type(obj).__module__) != "numpy":
        return None
    if bits := getattr(obj, "bit_generator", None):
        return _Outside(what, lambda: bits.state, lambda old: setattr(bits, "state", old))
    get_state = getattr(obj, "get_state", None)
    return _Outside(what, lambda: get_state(legacy=False), obj.set_state) if get_state else None  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Whole:
    """A long tuple that is compared in one step."""

    value: object


def _global_generators() -> list[_Outside]:
    """Those behind `random.random` and `np.random.rand`, which code can reach by any name."""
    numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return list(filter(None, [_generator(random.random.__self__), _generator(numpy)]))  # type: ignore[attr-defined]
