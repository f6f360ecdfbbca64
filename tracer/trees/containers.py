"""The kinds of container that trees are made of: how each comes apart and goes back together."""

import collections
import dataclasses
import enum
import typing
from collections.abc import Callable, Hashable, Iterable, MutableSequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from fusetrace.ir.errors import InvalidTypeError
from fusetrace.tracer.sources import is_library, is_standard, package_of
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.statics import ATOMS
from fusetrace.tracer.trees.unopened import is_unopened, need

Entries: TypeAlias = dict[Any, Any]  # what the keys and values are depends on the kind


class Kind:
    """A kind of container, seen as a type, a dict of entries, and an `extra` for whatever else it takes to make one.

    `deque([a, b], maxlen=3)` has the entries `{0: a, 1: b}` and the extra 3. `kind_of` gives the kind of an object,
    and each kind's methods are called only with its own containers.
    """

    is_mutable = True

    def entries(self, obj: Any) -> Entries:
        """What `obj` holds, by key."""
        raise NotImplementedError

    def peek(self, obj: object) -> Entries:
        """`entries`, without telling the trace that they were read. It is for our own bookkeeping."""
        return self.entries(obj)

    def extra(self, obj: Any) -> object:
        """What it takes to make `obj` again, besides its type and entries. For most kinds that is nothing."""
        return None

    def make(self, cls: type, extra: object, entries: Entries) -> object:
        """A new container."""
        obj = self.empty(cls, extra)
        self.fill(obj, entries)
        return obj

    def empty(self, cls: type[object], extra: Any) -> object:
        """A mutable container with no entries. No code of the user's runs."""
        raise NotImplementedError

    def fill(self, obj: Any, entries: Entries) -> None:
        """Give an empty container its entries."""
        for key, value in entries.items():
            self.put(obj, key, value)

    def put(self, obj: Any, key: Any, value: object) -> None:
        """Set one entry."""
        obj[key] = value

    def remove(self, obj: Any, key: Any) -> None:
        """Delete one entry."""
        del obj[key]

    def label(self, key: Any) -> str:
        """How the user's code would reach an entry."""
        return f"[{key!r}]"


class Tuples(Kind):
    """Tuples and namedtuples."""

    is_mutable = False

    def entries(self, obj: tuple[object, ...]) -> Entries:
        return dict(zip(getattr(obj, "_fields", range(len(obj))), obj))

    def make(self, cls: type, extra: object, entries: Entries) -> object:
        return tuple.__new__(cls, entries.values())

    def label(self, key: Hashable) -> str:
        return f".{key}" if isinstance(key, str) else f"[{key}]"


@dataclasses.dataclass
class Splice:
    """Stands for several items in the entries of a list that is being made."""

    items: list[object]


class Lists(Kind):
    """Lists and deques. The extra is a deque's `maxlen`."""

    def entries(self, obj: Iterable[object]) -> Entries:
        return dict(enumerate(obj))

    def extra(self, obj: object) -> object:
        return getattr(obj, "maxlen", None)

    def empty(self, cls: type[object], extra: object) -> object:
        if cls is collections.deque:
            return collections.deque(maxlen=extra if isinstance(extra, int) else None)
        return cls.__new__(cls)

    def fill(self, obj: MutableSequence[object], entries: Entries) -> None:
        for value in entries.values():
            obj.extend(value.items if type(value) is Splice else [value])


class Dicts(Kind):
    """Dicts and their subclasses, in order.

    The extra of a subclass is a pair: its `default_factory`, and whether its entries are also its attributes.
    """

    def entries(self, obj: Entries) -> Entries:
        return dict(obj)

    def extra(self, obj: object) -> object:
        if type(obj) is dict:
            return None
        return obj.default_factory if isinstance(obj, collections.defaultdict) else None, _attributes(obj) is obj

    def empty(self, cls: type[object], extra: object) -> object:
        obj = cls.__new__(cls)
        if isinstance(extra, tuple):
            default_factory, is_own_dict = extra
            if default_factory and isinstance(obj, collections.defaultdict):
                obj.default_factory = default_factory
            if is_own_dict:
                object.__setattr__(obj, "__dict__", obj)
        return obj


class Instances(Kind):
    """Instances of the user's classes, whose entries are their attributes."""

    def entries(self, obj: object) -> Entries:
        if trace := active():
            trace.root.note_read(obj, "__dict__")
        return self.peek(obj)

    def peek(self, obj: object) -> Entries:
        slots = {name: slot.__get__(obj) for name, slot in slots_of(type(obj)).items() if _is_set(slot, obj)}
        return slots | _attributes(obj)

    def empty(self, cls: type[object], extra: object) -> object:
        return SimpleNamespace.__new__(cls) if issubclass(cls, SimpleNamespace) else object.__new__(cls)

    def put(self, obj: object, key: str, value: object) -> None:
        if slot := slots_of(type(obj)).get(key):
            slot.__set__(obj, value)
        else:
            _attributes(obj)[key] = value

    def remove(self, obj: object, key: str) -> None:
        object.__delattr__(obj, key)

    def label(self, key: Hashable) -> str:
        return f".{key}"


@dataclasses.dataclass
class Registered(Kind):
    """A class that was given to `ft.tree.register`, with its own way to come apart."""

    flatten: Callable[[Any], tuple[Iterable[object], Hashable]]
    unflatten: Callable[[Any, tuple[Any, ...]], Any]
    is_mutable = False

    def entries(self, obj: object) -> Entries:
        return dict(enumerate(self.flatten(obj)[0]))

    def extra(self, obj: object) -> object:
        return self.flatten(obj)[1]

    def make(self, cls: type, extra: object, entries: Entries) -> object:
        return self.unflatten(extra, tuple(entries.values()))


TUPLES, LISTS, DICTS, INSTANCES = Tuples(), Lists(), Dicts(), Instances()
KINDS: dict[type, Kind] = {
    tuple: TUPLES,
    list: LISTS,
    collections.deque: LISTS,
    dict: DICTS,
    SimpleNamespace: INSTANCES,
}
_PLAIN_STANDARD_CLASSES = {
    ("argparse", "Namespace"),
    *[("collections", name) for name in ("UserDict", "UserList", "ChainMap")],
}
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class that is written in Python has
_LEAF_TYPES = ATOMS | {np.ndarray}


def kind_of(obj: object) -> Kind | None:
    """The kind of container that `obj` is, if it is one."""
    cls = type(obj)
    if cls in _LEAF_TYPES or cls in KINDS:
        return KINDS.get(cls)
    if is_unopened(obj):
        return kind_of(need(obj))
    for base in (tuple, list, dict):
        if issubclass(cls, base) and not hasattr(cls, "n_fields"):  # as `sys.version_info` has
            if _attributes(obj) and _attributes(obj) is not obj:
                raise InvalidTypeError(
                    f"a {cls.__name__} has attributes besides its items: give the class to ft.tree.register"
                )
            return KINDS[base]
    return INSTANCES if _is_transparent(obj) else None


def is_users(module: object) -> bool:
    """Whether a module, given by name, is the user's own or in the package that is being traced."""
    trace = active()
    return not is_library(module) or bool(trace and package_of(module) in trace.settings.packages)


def _is_transparent(obj: object) -> bool:
    """Whether `obj` counts as a container: all of its state is in its attributes, and they are the user's data."""
    cls = type(obj)
    if issubclass(cls, enum.Enum) or not is_pure_python(cls):
        return False
    if is_users(cls.__module__) or (cls.__module__, cls.__name__) in _PLAIN_STANDARD_CLASSES:
        return True
    if is_standard(cls.__module__) or package_of(cls.__module__) in ("numpy", "fusetrace"):
        return bool(getattr(cls, "_holds_arrays", False))
    return dataclasses.is_dataclass(cls) or any(isinstance(x, np.ndarray) for x in _attributes(obj).values())


def is_pure_python(cls: type) -> bool:
    """Whether no base class is written in C, and so has state of its own."""
    bases = [base for base in cls.__mro__ if base not in (object, SimpleNamespace, typing.Generic)]
    return bool(bases) and not any(map(_is_written_in_c, bases))


def _is_written_in_c(cls: type) -> bool:
    return not cls.__flags__ & _HEAP_TYPE or type(vars(cls).get("__new__")) is type(len)


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """The descriptors of the `__slots__` of a class and its bases."""
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return {name: x for base in bases for name, x in vars(base).items() if type(x) is MemberDescriptorType}


def _is_set(slot: MemberDescriptorType, obj: object) -> bool:
    try:
        slot.__get__(obj)
    except AttributeError:
        return False
    return True


def _attributes(obj: object) -> Entries:
    return object.__getattribute__(obj, "__dict__") if type(obj).__dictoffset__ else {}
