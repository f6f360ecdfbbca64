"""Finds what a traced function did to the containers that it was given, besides writing to arrays.

`state["mean"] = x.mean()` puts a traced array into a dict, or into its stand-in. That assignment is undone, and
becomes a `Rebinding`, which every call repeats with its own result. So do `del state["old"]` and `history.append(x)`.

A plain value in a container that has no stand-in may be another thread's. It stays where it is, and the trace then
serves this call alone. The next one gives that container a stand-in, which only the traced code can change.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from fusetrace.ir.errors import Source, TracingError
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.capture.callables import CELLS, CLASSES, NAMESPACES, SETS
from fusetrace.tracer.capture.captures import Captures
from fusetrace.tracer.capture.guards import Place
from fusetrace.tracer.capture.originals import as_key, has_stand_ins, stand_ins_in
from fusetrace.tracer.capture.stand_ins import Reached, Role
from fusetrace.tracer.process import ABSENT
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import MergeError, Snapshot
from fusetrace.tracer.trees.containers import DICTS, LISTS, TUPLES, Entries, Kind


class Rebinding(NamedTuple):
    """A change that every call must repeat, as `kind.put(holder, key, value)`."""

    holder: Place
    kind: Kind
    key: Hashable
    value: object


class UnforeseenChangeError(MergeError):
    """A traced loop or branch has changed a container that it came by through an import, a cache or a library."""

    def __init__(self, what: str, region: Source) -> None:
        advice = "Put that in a variable before the loop or the branch."
        super().__init__(f"a loop or a branch changes {what}, which it comes upon only as it runs. {advice}", region)
        self.region = region


class _Setter(Kind):
    """Assigns to an attribute of an object that is no container."""

    def put(self, obj: object, key: str, value: object) -> None:
        setattr(obj, key, value)

    def remove(self, obj: object, key: str) -> None:
        delattr(obj, key)


SETTER = _Setter()


class Keys(NamedTuple):
    """The entries that a container loses, and those that it then gains at its end."""

    removed: tuple[Hashable, ...]
    added: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return repr((*self.added, *self.removed)[0])


class _Refill(Kind):
    """Changes the structure of a container of some `kind`. The value is a list, with an item for each added key."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def put(self, obj: object, key: Keys, value: object) -> None:
        assert isinstance(value, list)
        for removed in reversed(key.removed):
            self.kind.remove(obj, removed)
        self.kind.fill(obj, dict(zip(key.added, value)))


def undo_assignments(captures: Captures) -> None:
    """Undo the changes of a function that did not return, which would leave traced arrays in the user's objects."""
    if not captures.are_assignments_undone:
        with contextlib.suppress(TracingError):  # the error that stopped the function says more
            collect_rebindings(captures)
        undo_the_rest(captures)


def undo_the_rest(captures: Captures) -> None:
    """Undo the changes that were left as they are, since the function is to run again."""
    while captures.left_as_is:
        captures.left_as_is.pop()()


def collect_rebindings(captures: Captures) -> list[Rebinding]:
    """Undo the function's changes, and return those that each call makes once it has run.

    Bookkeeping, such as a counter or a log of text, is a Python side effect: it stays done, and is not guarded.
    """
    containers = [node for node in dict.fromkeys(captures.reached.values()) if node.kind and node.kind.is_mutable]
    # A class's entries are read before its overrides are withdrawn, since those are what the function found there.
    changes = [_Changes(captures, node) for node in containers]
    for withdraw in captures.stand_ins.overrides:
        withdraw()
    found = [(x.node, rebinding) for x in changes for rebinding in x.undo()]
    captures.are_assignments_undone = True
    for x in changes:
        x.check()
    _guard_against_sharing(captures, [(node, rebinding.key) for node, rebinding in found], containers)
    return [rebinding._replace(key=_plain(rebinding.key, captures)) for _, rebinding in found]


def _plain(key: Hashable, captures: Captures) -> Hashable:
    if isinstance(key, Keys):
        return Keys(*[tuple(_plain(x, captures) for x in keys) for keys in key])
    return as_key(key, captures)


def _guard_against_sharing(
    captures: Captures, changed: Sequence[tuple[Reached, Hashable]], containers: Sequence[Reached]
) -> None:
    """Another container that has such an entry must not, in a later call, be the one that is changed."""
    for holder, key in dict.fromkeys(changed):
        for other in containers:
            if other is not holder and other.kind is holder.kind and (isinstance(key, Keys) or key in other.entries):
                failure = f"is now the same object as {other.place.path}"
                captures.guards.test(holder.place, "differs", other.place.register, failure)


class _Changes:
    """What has happened to one container."""

    def __init__(self, captures: Captures, node: Reached) -> None:
        assert node.kind is not None
        self.captures, self.node, self.kind, self.obj = captures, node, node.kind, node.place.obj
        self.before, self.now = node.contents, node.kind.peek(node.seen)
        self.changed = {key: x for key, x in self.now.items() if self.before.get(key, ABSENT) is not x}
        self.is_state = False  # whether some change is more than bookkeeping
        self.error: TracingError | None = None

    def undo(self) -> Iterator[Rebinding]:
        """Take the changes back, and yield those that each call makes."""
        keeps_keys = list(self.now) == list(self.before) and not (self.changed and self.kind is SETS)
        if keeps_keys or self.kind in (NAMESPACES, CLASSES, CELLS):
            for key in [*self.changed, *[key for key in self.before if key not in self.now]]:
                yield from self._undo_assignment(key, self.now.get(key, ABSENT))
        else:
            yield from self._undo_restructuring()

    def check(self) -> None:
        """Refuse what cannot be repeated. It is called once everything is undone."""
        if self.error:
            raise self.error
        if self.is_state and self.node.region:
            what = f"`{self.node.place.path}`" if self.node.place.path else "a global"
            raise UnforeseenChangeError(what, self.node.region)

    def _undo_assignment(self, key: Hashable, value: object) -> Iterator[Rebinding]:
        captures, node = self.captures, self.node
        old, is_own = node.entries.get(captures.original(key)), has_stand_ins(value, captures)
        if self.kind is CLASSES and not is_own and key not in captures.attributes:
            return  # no traced code names it
        if old and node.may_tally(value) and not (is_own or value is ABSENT) and _is_bookkeeping(captures, old):
            captures.guards.drop(old.rows)
            self.kind.put(self.obj, captures.original(key), value)
            return
        self.is_state = True
        if not node.is_replaced:
            previous = old.place.obj if old else self.before.get(key, ABSENT)
            undo = functools.partial(_assign, self.kind, self.obj, key, previous)
            if not is_own and captures.lessons.is_for_calls:
                self._leave_as_is(undo)
                return
            undo()
        if value is ABSENT:
            yield Rebinding(node.place, _Refill(self.kind), Keys((key,), ()), [])
        else:
            yield Rebinding(node.place, self.kind, key, value)

    def _undo_restructuring(self) -> Iterator[Rebinding]:
        captures, node = self.captures, self.node
        is_own = has_stand_ins([*self.changed, *self.changed.values()], captures)
        if not (is_own or node.is_item) and _is_bookkeeping(captures, node):
            captures.guards.drop(node.rows)
            return
        if not node.is_replaced:
            undo = functools.partial(_Refill(self.kind).put, self.obj, *_difference(self.kind, self.now, self.before))
            if not is_own and (captures.lessons.is_for_calls or node.role is Role.CAPTURED):
                self.is_state = True
                self._leave_as_is(undo)
                return
            undo()
        keys, values = _difference(self.kind, self.before, self.now)
        if self.kind is LISTS and not keys.removed and _is_log(captures, node):
            captures.unneeded += [n for n in node.rows[1:] if captures.guards.rows[n][1] == node.place.register]
            values = self._with_values(values)
        else:
            self.is_state = True
        yield Rebinding(node.place, _Refill(self.kind), keys, values)

    def _with_values(self, items: list[object]) -> list[object]:
        """The items for a log, without those whose values ended with a branch or a loop."""
        trace, kept = self.captures.inputs.trace, []
        for item in items:
            arrays = [x for x in stand_ins_in(item, self.captures) if isinstance(x, Tracer) and not x.is_concrete]
            ended = [x.storage.trace for x in arrays if x.storage.trace is not trace]
            if not ended:
                kept.append(item)
            elif any(inner.in_rolled_loop for inner in ended):
                message = f"a loop appends traced values to `{self.node.place.path}`, which is the caller's list"
                self.error = MergeError(f"{message}. Return a list that the function makes.", user_source())
            else:
                snapshot = Snapshot(getattr(ended[0], "source", None), self.node.place.path, "kept")
                trace.findings.snapshots[snapshot] = None
        return kept

    def _leave_as_is(self, undo: Callable[[], None]) -> None:
        """Keep a change that may be another thread's, and let the trace serve this call alone."""
        place, captures = self.node.place, self.captures
        captures.left_as_is.append(undo)
        captures.lessons.copied.add(place.path)
        captures.guards.fail(place, "changed while the function was traced")


def _assign(kind: Kind, obj: object, key: Hashable, value: object) -> None:
    if value is not ABSENT:
        kind.put(obj, key, value)
    elif key in kind.peek(obj):
        kind.remove(obj, key)


def _difference(kind: Kind, before: Entries, after: Entries) -> tuple[Keys, list[object]]:
    """What turns the entries `before` into those `after`, with the values to add. Their common start stays."""
    common = 0
    for old, new in zip(before.items(), after.items() if kind is not SETS else ()):
        if old[1] is not new[1] or not (old[0] is new[0] or old[0] == new[0]):
            break
        common += 1
    return Keys(tuple(before)[common:], tuple(after)[common:]), list(after.values())[common:]


def _is_log(captures: Captures, node: Reached) -> bool:
    """Whether the code only counts in `node` or appends to it."""
    return node.name in captures.tallies and node.name not in captures.reads and len(node.holders) <= 1


def _is_bookkeeping(captures: Captures, node: Reached) -> bool:
    return node.role is Role.CAPTURED and _is_log(captures, node) and _is_plain_data(node)


def _is_plain_data(node: Reached) -> bool:
    if node.is_replaced or len(node.holders) > 1 or node.kind not in (None, TUPLES, LISTS, DICTS, SETS):
        return False
    return all(map(_is_plain_data, node.entries.values()))
