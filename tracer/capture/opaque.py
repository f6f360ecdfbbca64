"""Guards what the traced code reads from an *opaque* object: one of a library's, which the walk cannot look into.

The front end hands such an object's attributes and entries to a `Reader`. Each call's guards then make the same read,
and what it gives is captured as a global would be:

    os.environ["MODE"]        is compared with the text that it had
    local.weights             is a parameter of the graph

Calls cannot be made again, and are left to `library_calls.py`.
"""

import contextlib
import enum
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Protocol

from fusetrace.ir.errors import Source, TracingError
from fusetrace.tracer.capture.captures import Captures
from fusetrace.tracer.capture.guards import Place
from fusetrace.tracer.capture.inputs import is_foreign_array
from fusetrace.tracer.capture.originals import as_key, has_stand_ins, key_text
from fusetrace.tracer.capture.rebinding import SETTER, Rebinding
from fusetrace.tracer.capture.snapshots import is_output
from fusetrace.tracer.numpy.creation import MAKERS, stand_in
from fusetrace.tracer.numpy.dispatch import has_tracers
from fusetrace.tracer.process import ABSENT, on_exit
from fusetrace.tracer.sources import is_standard, package_of, user_source
from fusetrace.tracer.trace import MergeError, Snapshot, current
from fusetrace.tracer.trees.containers import DICTS, INSTANCES, Kind, is_pure_python
from fusetrace.tracer.trees.statics import ATOMS, KEYED

# The modules, classes and methods of these hold no settings worth a snapshot. Of Python's own, a few modules do.
STATELESS = frozenset(["numpy", "scipy", "numba", "jax", "jaxlib", "fusetrace", "logging"])
_STATE_OF_MODULES = {"os": ("environ",), "sys": ("argv", "modules"), "time": (), "numpy.random": ()}
_IMMUTABLE = ("jax", "jaxlib", "fusetrace")  # the packages whose opaque holders of data never change
_DATA_METHODS = ("__iter__", "__len__", "__array__", "__float__", "__index__")
_MOST_BYTES = 2**20  # of a buffer that each call compares


class Follow(Protocol):
    """Makes a read now and in the guards of each call, and gives what the trace is to use for its result."""

    def __call__(self, source: Place, read: Callable[..., object], path: str) -> object: ...


@dataclass(eq=False)
class Opaque:
    """An opaque object, and what the traced code has done with it."""

    place: Place  # where guards find it, whichever way it was reached
    attributes: dict[str, object]  # as they were at first
    read: set[str] = field(default_factory=set)  # the names of its attributes, and "[]" for any entry
    open_sets: int = 0  # of a context variable: how many more times it has been set than reset
    assigned: dict[tuple[Kind, Hashable], object] = field(default_factory=dict)


def is_value(obj: object) -> bool:
    """Whether `obj` is hashed by what it holds, which thus never changes, as with a path or a date."""
    cls = type(obj)
    is_compared = cls.__eq__ is not object.__eq__ or issubclass(cls, enum.Enum)
    with contextlib.suppress(TypeError):  # it cannot be hashed
        return is_compared and not is_foreign_array(obj) and hash(obj) != id(obj)
    return False


def is_third_party(module: object) -> bool:
    """Whether a module, given by name, is neither Python's own nor of one of the `STATELESS` packages."""
    return not (is_standard(module) or package_of(module) in STATELESS)


class Opaques:
    """The opaque objects that one call has come upon. `follow` and `as_loaded` are methods of `Reads`."""

    def __init__(self, captures: Captures, follow: Follow, as_loaded: Callable[[object], object]) -> None:
        self.captures, self.guards, self.follow, self.as_loaded = captures, captures.guards, follow, as_loaded
        self.by_id: dict[int, Opaque] = {}
        # Each path that has led to one, with the line that took it and the object's attributes at that time.
        self._arrivals: list[tuple[Place, Source | None, dict[str, object]]] = []

    def add(self, place: Place, is_fresh: bool = False) -> None:
        """Take in an object. One that `is_fresh` is made anew by each read, so its identity is not guarded."""
        obj = place.obj
        if isinstance(obj, ModuleType | type):
            name = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            has_state, attributes = is_third_party(name) or (name in _STATE_OF_MODULES and obj is sys.modules[name]), {}
        else:
            package = package_of(type(obj).__module__)
            is_stateless = callable(obj) and (package in (*STATELESS, "builtins", "operator") or inspect.isroutine(obj))
            has_state = not (is_stateless or is_value(obj) or is_output(obj) or is_foreign_array(obj))
            attributes = dict(object.__getattribute__(obj, "__dict__")) if type(obj).__dictoffset__ else {}
            if package in ("numpy", "scipy") and is_pure_python(type(obj)):
                self._guard_parameters(place)
            elif not (is_stateless or self._guard_buffer(place)):
                self._arrivals.append((place, user_source(), attributes))
        if has_state and id(obj) not in self.by_id:
            self.by_id[id(obj)] = Opaque(place if is_fresh else self.guards.root(obj, place.path), attributes)

    def _guard_parameters(self, place: Place) -> None:
        """The methods of a spline or a distribution depend on its attributes alone, so they need no snapshot."""
        table = self.guards.apply(place, INSTANCES.peek)
        for name, value in table.obj.items():
            if name == "_delegate_to":  # where SciPy 1.18 keeps those of a spline
                self._guard_parameters(self.guards.step(table, "lookup", name, value, place.path))
            elif not name.startswith("__") and (type(value) in (*ATOMS, tuple, dict) or isinstance(value, KEYED)):
                entry = self.guards.step(table, "lookup", name, value, f"{place.path}.{name}")
                if getattr(value, "nbytes", 0) <= _MOST_BYTES:
                    self.guards.same_value(entry, "changed")
                else:
                    self.guards.test(entry, "is", value, "changed")

    def _guard_buffer(self, place: Place) -> bool:
        """Compare the bytes of an `array.array`, say, which NumPy may read without the front end seeing it."""
        with contextlib.suppress(TypeError, ValueError), memoryview(place.obj) as view:
            if view.nbytes <= _MOST_BYTES:
                self.guards.same_value(self.guards.apply(place, _contents), "has other contents")
                return True
        return False

    def reader(self, obj: object) -> object:
        """What to take an attribute or an entry from in place of `obj`, which may be anything."""
        opaque = self.by_id.get(id(obj))
        return obj if opaque is None else Reader(self, opaque)

    def attribute(self, opaque: Opaque, name: str) -> object:
        """`getattr`."""
        obj, path = opaque.place.obj, f"{opaque.place.path}.{name}"
        opaque.read.add(name)
        if (SETTER, name) in opaque.assigned:
            return opaque.assigned[SETTER, name]
        if isinstance(obj, ModuleType) and not is_third_party(obj.__name__):
            is_state = name in _STATE_OF_MODULES.get(obj.__name__, ())
        else:  # a method is no state, but what a call of it gives may be
            cls = obj if type(obj) is type else type(obj)
            is_state = name in opaque.attributes or not callable(getattr(cls, name, None))
        value = self.follow(opaque.place, operator.attrgetter(name), path) if is_state else getattr(obj, name)
        return stand_in(value) if id(value) in MAKERS else self.as_loaded(value)

    def entry(self, opaque: Opaque, key: object) -> object:
        """`obj[key]`."""
        opaque.read.add("[]")
        if has_tracers(key := as_key(key, self.captures)):
            current().findings.snapshots[Snapshot(user_source(), f"{opaque.place.path}[...]", "mutable")] = None
            return opaque.place.obj[key]
        if isinstance(key, Hashable) and type(key) is not slice and (DICTS, key) in opaque.assigned:
            return opaque.assigned[DICTS, key]
        return self.follow(opaque.place, operator.itemgetter(key), f"{opaque.place.path}[{key_text(key)}]")

    def assign(self, opaque: Opaque, kind: Kind, key: Hashable, value: object) -> None:
        """Set an attribute or an entry, which every call then does. The object itself never gets a stand-in."""
        obj, is_outermost = opaque.place.obj, current() is self.captures.inputs.trace
        if self.captures.open_region():
            message = f"it assigns to `{opaque.place.path}`, which is a library's {type(obj).__name__}"
            raise MergeError(f"{message}. Assign to a variable, and store that afterwards.", user_source())
        if has_stand_ins(value, self.captures):
            if not is_outermost:
                message = f"a transform assigns a traced value to `{opaque.place.path}`"
                raise TracingError(f"{message}, which is a {type(obj).__name__}. Return it instead.", user_source())
        elif is_outermost and self.captures.lessons.is_for_calls and type(key) in (str, int):
            on_exit(functools.partial(_put_back, obj, kind, key, _peek(obj, kind, key)))
            kind.put(obj, key, value)  # for the object's own methods to see
        else:
            kind.put(obj, key, value)
            if type(key) in (str, int):
                opaque.assigned.pop((kind, key), None)
            return
        opaque.assigned[kind, key] = value

    def rebindings(self) -> list[Rebinding]:
        """The assignments that each call makes once it has run."""
        every = self.by_id.values()
        return [Rebinding(x.place, kind, key, value) for x in every for (kind, key), value in x.assigned.items()]

    def guard_unseen_reads(self) -> None:
        """Code that the front end did not convert may have read the plain attributes that it names."""
        for place, _, attributes in self._arrivals:
            seen = self.by_id[id(place.obj)].read if id(place.obj) in self.by_id else set()
            for name in sorted(self.captures.attributes.intersection(attributes) - seen):
                if type(value := attributes[name]) in ATOMS or isinstance(value, KEYED):
                    attribute = self.guards.step(place, "attribute", name, value, f"{place.path}.{name}")
                    self.guards.same_value(attribute, "changed")

    def snapshots(self) -> Iterator[Snapshot]:
        """The holders of data that were used as a whole, such as an iterator in a `for` or a table in arithmetic."""
        for place, source, _ in self._arrivals:
            obj, opaque = place.obj, self.by_id.get(id(place.obj))
            is_data = any(hasattr(type(obj), name) for name in _DATA_METHODS) and not callable(obj)
            is_fixed = is_value(obj) or is_output(obj) or package_of(type(obj).__module__) in _IMMUTABLE
            is_accounted_for = opaque is not None and bool(opaque.read or opaque.assigned)
            if is_data and not (is_fixed or is_accounted_for or self.guards.is_dropped([place.register])):
                yield Snapshot(source, place.path, "mutable")


def _contents(buffer: bytes) -> bytes:
    return memoryview(buffer).tobytes()


def _peek(obj: object, kind: Kind, key: Hashable) -> object:
    with contextlib.suppress(LookupError, AttributeError):
        return getattr(obj, str(key)) if kind is SETTER else obj[key]  # type: ignore[index]
    return ABSENT


def _put_back(obj: object, kind: Kind, key: Hashable, old: object) -> None:
    if old is not ABSENT:
        kind.put(obj, key, old)
    elif _peek(obj, kind, key) is not ABSENT:
        kind.remove(obj, key)


class Reader:
    """Stands for an opaque object for the length of one expression, such as `obj.name`, `obj[key]` or `key in obj`."""

    __slots__ = ("_parts",)

    def __init__(self, opaques: Opaques, opaque: Opaque) -> None:
        object.__setattr__(self, "_parts", (opaques, opaque))

    def __getattribute__(self, name: str) -> object:
        if name == "__class__":  # which any `isinstance` asks for
            return _parts(self)[1].place.obj.__class__
        return Opaques.attribute(*_parts(self), name)

    def __getitem__(self, key: object) -> object:
        return Opaques.entry(*_parts(self), key)

    def __setattr__(self, name: str, value: object) -> None:
        Opaques.assign(*_parts(self), SETTER, name, value)

    def __setitem__(self, key: object, value: object) -> None:
        opaques, opaque = _parts(self)
        opaques.assign(opaque, DICTS, as_key(key, opaques.captures), value)

    def __delattr__(self, name: str) -> None:
        _parts(self)[1].assigned.pop((SETTER, name), None)
        delattr(_parts(self)[1].place.obj, name)

    def __delitem__(self, key: Hashable) -> None:
        _parts(self)[1].assigned.pop((DICTS, key), None)
        del _parts(self)[1].place.obj[key]

    def __contains__(self, key: object) -> object:
        opaques, opaque = _parts(self)
        if not hasattr(type(opaque.place.obj), "__contains__"):  # Python would iterate
            return key in opaque.place.obj
        opaque.read.add("[]")
        read = operator.methodcaller("__contains__", key := as_key(key, opaques.captures))
        return opaques.follow(opaque.place, read, f"{key_text(key)} in {opaque.place.path}")

    def __len__(self) -> int:
        opaques, opaque = _parts(self)
        return operator.index(opaques.follow(opaque.place, len, f"len({opaque.place.path})"))  # type: ignore[arg-type]


def _parts(reader: Reader) -> tuple[Opaques, Opaque]:
    parts: tuple[Opaques, Opaque] = object.__getattribute__(reader, "_parts")
    return parts
