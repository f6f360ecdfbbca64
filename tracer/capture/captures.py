"""Walks the objects that a call is given or reads, before the function gets to see them.

Each array becomes a parameter of the graph, and everything else a guard. For

    def f(x): return x @ W * config.scale

`x` and `W` are parameters, so a later call reads the `W` of its own time. There are guards on the code of `f`, on the
type and attributes of `config` and on the value of `config.scale`, and a call that fails one is traced again.

The walk of the arguments stops at globals, at large containers and at libraries' objects. `reads.py` takes it up again
when the function reads from one of those. A class tells of no read, so there the walk goes by the names in the code.
"""

import gc
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import TypeVar

import numpy as np

from fusetrace.ir.errors import InvalidTypeError, Source
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.bytecode.names import Names
from fusetrace.tracer.capture.callables import (
    CLASSES,
    FROZEN_SETS,
    FUNCTIONS,
    MODULES,
    MOST_ENTRIES,
    SETS,
    Computed,
    any_kind_of,
)
from fusetrace.tracer.capture.guards import Place
from fusetrace.tracer.capture.inputs import Inputs, import_array, is_foreign_array, is_table, why_untraceable
from fusetrace.tracer.capture.lessons import Lessons
from fusetrace.tracer.capture.namespaces import Namespace, needs_namespace
from fusetrace.tracer.capture.numbers import Sighting
from fusetrace.tracer.capture.stand_ins import Reached, Role, StandIns
from fusetrace.tracer.capture.unread import Unread, is_large
from fusetrace.tracer.capture.walk import Walk, is_users_function
from fusetrace.tracer.numpy.array_likes import is_array_like, is_more_than_an_array
from fusetrace.tracer.numpy.creation import MAKERS, route_calls_on, stand_in
from fusetrace.tracer.process import ABSENT
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trees.containers import DICTS, INSTANCES, LISTS, TUPLES, Entries, Kind, Registered, slots_of
from fusetrace.tracer.trees.float_marks import is_marked, marked
from fusetrace.tracer.trees.statics import ATOMS, KEYED
from fusetrace.tracer.trees.structure import is_on_device
from fusetrace.tracer.trees.unopened import can_stand_for

T = TypeVar("T")

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Any other special method of a class counts as named, since an operator or a built-in function may call it.
_NEVER_CALLED_IMPLICITLY = (
    *_CONSTRUCTORS,
    *("__repr__", "__str__", "__eq__", "__hash__", "__del__"),
    *("__annotate__", "__annotate_func__"),  # from Python 3.14; its closure holds the whole dict of the class
)


class Captures(Walk[Reached]):
    """The walk of one call. If it `may_skip`, a large container stays unopened unless the `lessons` say otherwise."""

    def __init__(self, inputs: Inputs, lessons: Lessons, may_skip: bool) -> None:
        super().__init__()
        self.inputs, self.guards, self.lessons, self.may_skip = inputs, inputs.guards, lessons, may_skip
        self.reached: dict[int, Reached] = {}  # by the id of the object, and by that of its stand-in
        self.stand_ins = StandIns(self.reached)
        self.unread = Unread()
        self.numbers: list[Reached] = []  # the Python ints and floats that could be traced if they changed
        self.in_static_argument = False
        self.open_region: Callable[[], Source | None] = lambda: None  # the outermost traced loop or branch
        self._array_types: Hashable = None
        # The unions of the fields of `Names`, over the code met so far.
        self.reads: set[str] = set(lessons.no_logs)
        self.tallies: set[str] = set()
        self._classes: list[tuple[Reached, Place]] = []  # with their dicts
        self._searched: Hashable = None
        self.bare_functions: list[int] = []  # the rows that lead to the attributes of functions that have none
        self.unneeded: list[int] = []  # rows that the function has turned out not to depend on
        self.are_assignments_undone = False
        self.left_as_is: list[Callable[[], None]] = []  # each undoes a change that may be another thread's
        self.to_fetch: list[tuple[Reached, str]] = []  # the globals whose reads no `Namespace` will see

    @abstractmethod
    def namespace(self, table: dict[str, object]) -> Reached:
        """The node for a module's globals, which its functions share."""

    @abstractmethod
    def leave_unopened(self, node: Reached) -> None:
        """Give a large container a stand-in that guards the entries that are read."""

    @abstractmethod
    def meet_opaque(self, node: Reached) -> None:
        """Be told of an object that may have state, and that the walk cannot look into."""

    def replace(self, roots: Iterable[Reached]) -> list[object]:
        """Finish the walk so far, and give the stand-ins for `roots`."""
        if self._searched != self._progress():
            self._search_classes()
            for scope, _ in self._classes:
                self.stand_ins.update_class(scope)
        self.unread.watch(self.attributes)
        return [self.stand_ins.of(node) for node in roots]

    def sighting(self) -> Sighting:
        """The numbers met so far, without the tallies that nothing is guarded on."""
        if self._array_types is None:  # as they are before the function runs, when the next call will compare them
            arrays = [x.param.type for x in self.inputs.all if x.tracer.form == "array"]
            self._array_types = tuple((x.dtype, *[n if type(n) is int else None for n in x.shape]) for x in arrays)
        guarded = [node.place for node in self.numbers if not self.guards.is_dropped(node.rows)]
        values = {place.path: place.obj for place in guarded}
        values |= {x.place.path: hash(x.place.obj.tobytes()) for x in self.inputs.captured if x.is_revealed}
        return Sighting(self._array_types, values)

    def original(self, obj: T) -> T:
        """The caller's object that `obj` stands in for."""
        node = self.reached.get(id(obj))
        return obj if node is None else node.place.obj

    # Arriving at an object

    def visit(self, node: Reached) -> Reached:
        """Guard on an object and on all that it reaches."""
        place, obj, guards = node.place, node.place.obj, self.guards
        if known := self.reached.get(id(obj)):
            if known.kind is CLASSES:
                self.attributes.update(_CONSTRUCTORS)  # it was met as the class of an instance, and is now named
            if obj is known.place.obj:
                guards.test(place, "same", known.place.register, f"is no longer the same object as {known.place.path}")
            return known
        start = len(guards.rows)
        if type(obj) in (int, float) and not self.in_static_argument:
            self.numbers.append(node)
        if isinstance(obj, Tracer) or self.is_made_here(obj):
            guards.test(place, "is", obj, "changed")
        elif (tracer := self._as_input(place, node.role)) is not None:
            if is_marked(obj):
                guards.same_value(guards.apply(place, is_marked), "is no longer the derivative by a float")
                marked(tracer)
            node.replace_by(tracer)
            self.reached.setdefault(id(tracer), node)
        elif self._stays_unopened(node):
            guards.same_type(place)
            self.leave_unopened(node)
        elif kind := any_kind_of(obj):
            # The contents come first: if the walk is cut short, a container must not seem to have been empty.
            node.kind, node.contents = kind, kind.entries(obj)
            if kind is not TUPLES:  # whether two tuples are one object is an accident, and must not be guarded
                self.reached[id(obj)] = node
            node.region = self.open_region()
            node.is_replaced = kind.is_mutable and kind is not CLASSES and place.path in self.lessons.copied
            self._guard_container(place, kind)
            self.expand(node, obj, kind)
        else:
            self._keep_static(node)
        node.rows = range(start, len(guards.rows))
        return node

    def is_made_here(self, obj: object) -> bool:
        """Whether `obj` is a function that the traced code has defined, and that thus reaches only stand-ins."""
        return type(obj) is FunctionType and type(obj.__globals__) is Namespace and id(obj.__globals__) in self.reached

    def _stays_unopened(self, node: Reached) -> bool:
        """A long container may be read by key. An attribute that no code names is not likely to be read at all."""
        obj = node.place.obj
        if not self.may_skip or node.role is Role.ARGUMENT or type(obj) in ATOMS:
            return False
        is_long = type(obj) in (dict, list, tuple, set, frozenset) and len(obj) > MOST_ENTRIES
        is_skipped = is_long or (node.is_attribute and node.name not in self.attributes and is_large(obj, self.reached))
        return is_skipped and can_stand_for(obj) and not self.lessons.is_opened(node.place.path)

    def _as_input(self, place: Place, role: Role) -> Tracer | None:
        """The traced array for the object at `place`, if it is to be a parameter of the graph."""
        obj = place.obj
        is_changing = type(obj) in (int, float) and place.path in self.inputs.trace.settings.changing
        if is_changing and not self.in_static_argument:
            return self.inputs.add_changing(place)
        if type(obj) in (float, complex):
            return self.inputs.add(place, may_be_static=True) if role is Role.ARGUMENT else None
        on_device = False
        if not isinstance(obj, np.ndarray | np.generic):
            if is_more_than_an_array(obj) or (role is Role.CAPTURED and is_array_like(obj)):
                route_calls_on(type(obj))
                return None
            if role is Role.ARGUMENT and is_table(obj):
                message = f"the argument `{place.path}` is a {type(obj).__name__}, whose methods are not an ndarray's"
                raise InvalidTypeError(f"{message}. Pass its `.to_numpy()`.", user_source())
            on_device = is_on_device(obj)
            if not on_device and (role is Role.CAPTURED or not is_foreign_array(obj) or is_table(obj)):
                return None
            self.guards.same_type(place)
            device_view = self.inputs.device_view if on_device else None
            place = self.guards.apply(place, device_view or import_array)
        if not (reason := why_untraceable(place.obj)):
            is_readable = role is Role.CAPTURED and not on_device
            if is_readable and not self.in_static_argument:
                return self.inputs.add_captured(place)
            return self.inputs.add(place, may_be_static=is_readable)
        if role is Role.ARGUMENT and not isinstance(obj, str | bytes):
            raise InvalidTypeError(f"the argument `{place.path}` {reason}", user_source())
        return None

    def _guard_container(self, place: Place, kind: Kind) -> None:
        """Guard on what kind of thing an object is, apart from its entries."""
        obj, guards = place.obj, self.guards
        if kind is CLASSES:
            guards.test(place, "is", obj, "is another class")
            self.attributes.update(_CONSTRUCTORS)  # the code names the class, and so may call it
            return
        if not (kind is FUNCTIONS and guards.is_root(place)):
            guards.same_type(place)
        if kind is MODULES:
            guards.test(place, "is", obj, "is another module")
        elif kind is FUNCTIONS:
            # Another function with the same code will do, such as a lambda that is made anew for each call.
            for name in ("__code__",) if guards.is_root(place) else ("__code__", "__globals__"):
                part = guards.step(place, "attribute", name, getattr(obj, name))
                guards.test(part, "is", part.obj, "is another function")

    def _keep_static(self, node: Reached) -> None:
        """Guard on a value that the walk does not look into."""
        place, obj = node.place, node.place.obj
        what = "module" if issubclass(type(obj), ModuleType) else type(obj).__name__
        failure = f"is no longer {reprlib.repr(obj) if type(obj) in ATOMS else 'the same ' + what}"
        if type(obj) in (int, float, str, bytes) or isinstance(obj, KEYED):
            self.guards.same_value(place, failure)
        elif isinstance(obj, Hashable):
            self.guards.test(place, "equal", obj, failure)
        elif node.role is Role.ARGUMENT:
            raise InvalidTypeError(
                f"the argument `{place.path}` is a {type(obj).__name__}, which is no array or known container, and "
                f"cannot be hashed as a static value. {_advice_for_unhashable(obj)}",
                user_source(),
            )
        else:
            self.guards.test(place, "is", obj, failure)
        if id(obj) in MAKERS:
            node.replace_by(stand_in(obj))
        elif not (type(obj) in ATOMS or isinstance(obj, KEYED)):
            self.meet_opaque(node)
            self.follow_class(type(obj))

    # Going on from it

    def entries(self, node: Reached, kind: Kind) -> Iterable[tuple[Hashable, Reached]]:
        return self._function_parts(node) if kind is FUNCTIONS else self._container_entries(node, kind)

    def link(self, holder: Reached, key: Hashable, entry: Reached) -> None:
        holder.entries[key] = entry
        entry.add_holder(holder)

    def follow_attributes(self, node: Reached, kind: Kind) -> None:
        obj = node.place.obj
        if kind is MODULES:
            self.link(node, "__dict__", self.namespace(vars(obj)))
            return
        (table,) = gc.get_referents(vars(obj))  # the dict behind the read-only proxy
        node.contents = CLASSES.entries(obj)
        self._classes.append((node, place := self.guards.root(table, obj.__name__)))
        # The code may rely on an attribute being absent, or on one being inherited.
        self.guards.test(place, "keys", tuple(node.contents), "has other attributes")
        special = {name for name, x in node.contents.items() if name.startswith("__") and isinstance(x, FunctionType)}
        self.attributes |= special.difference(_NEVER_CALLED_IMPLICITLY)

    def follow_globals(self, node: Reached, function: FunctionType, names: Names) -> None:
        self.reads |= names.reads
        self.tallies |= names.tallies
        namespace = self.namespace(function.__globals__)
        self.to_fetch += [(namespace, name) for name in names.deleted]
        if type(function.__globals__) is Namespace or needs_namespace(function):
            self.link(node, "__globals__", namespace)
        else:
            self.to_fetch += [(namespace, name) for name in names.globals]

    def follow_class(self, cls: type) -> None:
        if id(cls) not in self.reached and any_kind_of(cls):
            self.reached[id(cls)] = node = Reached(self.guards.root(cls, cls.__name__), Role.CAPTURED, "", CLASSES)
            self.expand(node, cls, CLASSES)

    def _container_entries(self, node: Reached, kind: Kind) -> Iterator[tuple[Hashable, Reached]]:
        role = Role.ATTRIBUTE if kind is INSTANCES and node.role is Role.ARGUMENT else node.role
        for key, place in self._step_to_entries(node, kind):
            entry = Reached(place, role, str(key) if kind is INSTANCES else node.name, is_attribute=kind is INSTANCES)
            if kind is INSTANCES and self.may_skip:
                self.unread.add(node, entry.name, place.register)
            yield key, entry
            if type(key) not in ATOMS:
                key_place = self.guards.root(key, f"a key of {node.place.path}")
                node.keys[key] = self.visit(Reached(key_place, Role.CAPTURED, ""))
                node.keys[key].add_holder(node)

    def _step_to_entries(self, node: Reached, kind: Kind) -> Iterator[tuple[Hashable, Place]]:
        """Guard on the keys of a container, and step to each entry: by position, by key or as an attribute."""
        guards, place, obj, entries = self.guards, node.place, node.place.obj, node.contents
        source, step = place, "attribute"
        if isinstance(kind, Registered | Computed):
            guards.same_value(guards.apply(place, kind.extra), "has other static data")
        if kind in (TUPLES, LISTS, SETS, FROZEN_SETS):
            source, step = place if isinstance(obj, tuple | list) else guards.apply(place, list), "item"
            guards.test(source, "length", len(entries), f"no longer has {len(entries)} items")
        elif (
            kind is DICTS
            or isinstance(kind, Registered | Computed)
            or (kind is INSTANCES and not _has_only_full_slots(obj, entries))
        ):
            step = "lookup"
            if kind is INSTANCES and type(obj).__dictoffset__ and not slots_of(type(obj)):
                source = guards.step(place, "attribute", "__dict__", vars(obj))
            elif type(obj) is not dict:
                source = guards.apply(place, kind.entries)
            guards.test(source, "keys", tuple(entries), f"has other {'attributes' if kind is INSTANCES else 'keys'}")
        for n, (key, entry) in enumerate(entries.items()):
            yield key, guards.step(source, step, n if step == "item" else key, entry, place.path + kind.label(key))

    def _function_parts(self, node: Reached) -> Iterator[tuple[Hashable, Reached]]:
        """The defaults and attributes of the user's function. The closure, of any function, is visited here."""
        place, function = node.place, node.place.obj
        for key, part in node.contents.items():
            if key == "__closure__":
                self.link(node, key, self._closure(self.guards.step(place, "attribute", key, part), function))
            elif is_users_function(function):
                path = f"{function.__name__}.{key}"
                entry = Reached(self.guards.step(place, "attribute", key, part, path), Role.CAPTURED, node.name)
                if key == "__dict__" and not part:
                    self.bare_functions.append(entry.place.register)
                yield key, entry

    def _closure(self, place: Place, function: FunctionType) -> Reached:
        """The tuple of cells, each of which goes by the name of its variable."""
        closure = Reached(place, Role.CAPTURED, "", TUPLES)
        for n, (name, cell) in enumerate(zip(function.__code__.co_freevars, place.obj)):
            cell_place = self.guards.step(place, "item", n, cell, name)
            self.link(closure, n, self.visit(Reached(cell_place, Role.CAPTURED, name)))
        return closure

    def look_up(self, scope: Reached, table: Place, name: str) -> Reached | None:
        """Visit an entry of a module or a class, whose dict is at `table`. One that is absent must stay so."""
        assert scope.kind is not None
        path = table.path + scope.kind.label(name)
        obj = (scope.contents if scope.kind is CLASSES else table.obj).get(name, ABSENT)
        if obj is ABSENT:
            self.guards.test(table._replace(path=path), "lacks", name, "is now defined")
            return None
        place = self.guards.step(table, "lookup", name, obj, path)
        scope.entries[name] = Reached(table, Role.CAPTURED, name)  # for a function that names itself
        self.link(scope, name, node := self.visit(Reached(place, Role.CAPTURED, name)))
        return node

    # Finishing

    def _search_classes(self) -> None:
        """Visit the named attributes of classes, to a fixed point: a method may name further ones."""
        while self._searched != self._progress():
            self._searched = self._progress()
            for scope, table in list(self._classes):
                for name in [name for name in scope.contents if name not in scope.entries and self._is_named(name)]:
                    self.look_up(scope, table, name)

    def _progress(self) -> tuple[int, ...]:
        return len(self.attributes), len(self._classes), len(self.reads)

    def _is_named(self, attribute: str) -> bool:
        """Whether the code may read this attribute of a class."""
        if attribute in self.attributes:
            return True
        if attribute in _CONSTRUCTORS:  # as by `type(self)(...)` or `dataclasses.replace(self)`
            return bool(self.reads & {"type", "__class__", "replace"})
        return bool(self.reads & {"getattr", "vars", "attrgetter", "__dict__"}) and not attribute.startswith("__")


def _advice_for_unhashable(obj: object) -> str:
    """A typed container, such as Numba's, cannot hold traced values, so registering its class would not help."""
    if isinstance(obj, Mapping):
        return "Convert it with dict(...)."
    if isinstance(obj, Sequence):
        return "Convert it with np.array(...) if it holds numbers, and otherwise with list(...)."
    return "Pass the arrays that it holds, or give its class to ft.tree.register."


def _has_only_full_slots(obj: object, entries: Entries) -> bool:
    """Whether `obj` can gain no attribute, so that no guard needs to list them."""
    return not type(obj).__dictoffset__ and len(entries) == len(slots_of(type(obj)))
