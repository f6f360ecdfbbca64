"""Takes the capture walk up again in the middle of a trace, at each read from something that it had stopped at.

    def f(x):
        from config import SETTINGS       the import gives a stand-in for the module, and SETTINGS is read from that
        return x * table(3) * WORDS["a"]  the cache is asked again by each call's guards, and so is the large dict

So a trace rests on the globals that were really read, absent ones included, and on no others.
"""

import builtins
import contextlib
import functools
import importlib
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import TypeVar, cast

import numpy as np

from fusetrace.ir.errors import NestingError
from fusetrace.ir.foreign import generator_states
from fusetrace.tracer import routing
from fusetrace.tracer.bytecode.instructions import running
from fusetrace.tracer.capture.callables import CLASSES, FUNCTIONS, MODULES, NAMESPACES, any_kind_of
from fusetrace.tracer.capture.captures import Captures
from fusetrace.tracer.capture.generators import Generators, is_generator
from fusetrace.tracer.capture.guards import Place
from fusetrace.tracer.capture.inputs import Inputs
from fusetrace.tracer.capture.lessons import Lessons
from fusetrace.tracer.capture.library_calls import LibraryCalls, with_sharing
from fusetrace.tracer.capture.namespaces import Namespace, module_of
from fusetrace.tracer.capture.opaque import Opaque, Opaques, Reader, is_value
from fusetrace.tracer.capture.originals import OBJECT_KEY, as_key, has_stand_ins, key_text
from fusetrace.tracer.capture.reach import reach
from fusetrace.tracer.capture.stand_ins import Reached, Role
from fusetrace.tracer.numpy.creation import has_rule, stand_in
from fusetrace.tracer.process import ABSENT, hide_overrides, scoped
from fusetrace.tracer.sources import user_frame, user_source
from fusetrace.tracer.trace import active, restore_active_on_exit, suspended
from fusetrace.tracer.trees.statics import ATOMS, KEYED
from fusetrace.tracer.trees.unopened import Access, unopened

T = TypeVar("T")

# Code that has none of these names does not get far if it reads an attribute that is absent.
_ASK_FOR_ATTRIBUTES = {"getattr", "hasattr", "vars", "dir", "__dict__", "AttributeError", "Exception"}
_CACHED_FUNCTION = type(functools.cache(id))


class Reads(Captures):
    """The whole walk of one call: before its function runs, and while it does."""

    def __init__(self, inputs: Inputs, lessons: Lessons, may_skip: bool) -> None:
        super().__init__(inputs, lessons, may_skip)
        self.is_walking = True  # the user's code that the walk itself sets off, such as a `__hash__`, is not followed
        self.failure: Exception | None = None  # of the walk, which the function's own `except` must not hide
        self.pinned: set[int] = set()  # the registers of objects that were found by their identity, and not by a path
        self.unopened: list[str] = []  # the paths of the large containers that have stand-ins
        self.wanted_whole: list[str] = []  # and of those among them that the function turned out to need
        self.generators = Generators(self, self._visit_root)
        self.opaques = Opaques(self, self.follow, self._as_loaded)
        self.library_calls = LibraryCalls(self.opaques, self.generators, self._import_module)
        self._thread = threading.get_ident()
        self._read_by_threads: list[tuple[Namespace, str]] = []  # those that the function has handed work to
        self._own_caches: dict[object, Callable[..., object]] = {}
        self._namespaces: list[Namespace] = []
        self._absent: set[tuple[Reached, str]] = set()
        self._followed: dict[Hashable, Reached] = {}  # the latest result of each read, which a loop may repeat

    def walk(self, visit: Callable[[], Sequence[Reached]]) -> list[object]:
        """Go on from the nodes that `visit` gives, and return what the trace is to use for them."""
        was_walking, self.is_walking = self.is_walking, True
        try:
            stand_ins = self.replace(visit())
            while self.to_fetch:
                self._fetch(*self.to_fetch.pop())
            return stand_ins
        except RecursionError:
            self.failure = too_deep(f"the objects along `{max(self.guards.reasons, key=len)[:60]}...`")
            raise self.failure from None
        except Exception as error:
            self.failure = error
            raise
        finally:
            self.is_walking = was_walking

    def _visit_root(self, place: Place) -> object:
        return self.walk(lambda: [self.visit(Reached(place, Role.CAPTURED, ""))])[0]

    def capture(self, obj: T, path: str) -> T:
        """What the trace should use in place of `obj`, which is the same object in every call."""
        if self.is_made_here(obj):
            return obj
        if node := self.reached.get(id(obj)):
            self.pinned.add(node.place.register)
            if node.seen is not node.place.obj or not node.is_replaced:  # nothing is left to make
                return cast(T, node.seen)
        (found,) = self.walk(lambda: [node or self.visit(Reached(self.guards.root(obj, path), Role.CAPTURED, path))])
        if not node and type(found) is FunctionType and id(found.__globals__) in self.reached:
            self._note_region(self.reached[id(found.__globals__)])
        return cast(T, found)  # a stand-in passes for its original

    def visit(self, node: Reached) -> Reached:
        obj = node.place.obj
        self.generators.unseen.notice(obj)
        routing.meet(obj)
        if generator_states.kind_of(obj) and id(obj) not in self.reached and id(obj) not in self.generators.streams:
            self.generators.arrive(node)
            return node
        return super().visit(node)

    def numpy_submodule(self, module: object) -> object:
        """What the running instruction gets for `np.random`, whose functions draw, or for `np.polynomial`."""
        if module is not sys.modules.get("numpy.random"):
            routing.meet(module)
            return module
        if id(module) not in self.opaques.by_id:
            self.opaques.add(self.guards.root(module, "np.random"))
            self.generators.unseen.add_global()
        return self._as_loaded(module, "random")

    def close(self) -> None:
        """Cut the functions that outlive the trace loose from it."""
        for namespace in self._namespaces:
            namespace.close()

    def _is_own_read(self) -> bool:
        """Whether the traced code is the one that reads, as opposed to the walk, another thread or a later caller."""
        return not self.is_walking and (trace := active()) is not None and trace.root is self.inputs.trace

    # Globals

    def namespace(self, table: dict[str, object]) -> Reached:
        module = module_of(table)
        if id(module) not in self.reached:
            node = Reached(self.guards.root(module, ""), Role.CAPTURED, "", NAMESPACES, region=self.open_region())
            self._namespaces.append(namespace := Namespace(module, self, {"__import__": self._import, "id": self._id}))
            node.replace_by(namespace)
            self.reached[id(module)] = self.reached[id(namespace)] = node
        return self.reached[id(module)]

    def read_numbers_first(self) -> None:
        """Fetch the globals that led an earlier trace to numbers, which this one may have to take as parameters."""
        for (_, name), module in list(self.lessons.numbered.items()):
            self._fetch(self.namespace(module), name)

    def fetch(self, namespace: Namespace, name: str) -> object:
        if not self._is_own_read():
            if threading.get_ident() != self._thread:
                self._read_by_threads.append((namespace, name))
            return namespace.module.get(name, ABSENT)
        scope = self.reached[id(namespace)]
        if name in scope.contents:  # the function has deleted it
            return ABSENT
        value = self._fetch(scope, name)
        return value if name in scope.contents or value is ABSENT else self._as_loaded(value, name)

    def guard_threads_reads(self) -> None:
        """Another thread has had these globals themselves, so the trace rests on the contents of their arrays too."""
        for array in reach([namespace.get(name) for namespace, name in self._read_by_threads])[0]:
            array.value("another thread's read")

    def fetch_names(self, namespace: Namespace) -> Iterable[str]:
        names = tuple(namespace.module)
        if self._is_own_read():
            self.guards.test(self.reached[id(namespace)].place, "keys", names, "a module has other globals")
        return names

    def _fetch(self, scope: Reached, name: str) -> object:
        if name not in scope.entries and (scope, name) not in self._absent:
            numbers = len(self.numbers)
            found = self.walk(lambda: list(filter(None, [self.look_up(scope, scope.place, name)])))
            if len(self.numbers) > numbers:
                self.lessons.numbered[id(scope.place.obj), name] = scope.place.obj
            if not found:
                self._absent.add((scope, name))
            elif not self._depends_on_load(found[0]):
                scope.contents[name] = scope.seen[name] = found[0]
        return scope.entries[name].seen if name in scope.entries else ABSENT

    def _depends_on_load(self, obj: object) -> bool:
        """Whether `_as_loaded` may replace `obj`. A `Namespace` does not keep such a global, and so sees each load."""
        return has_rule(obj) or id(obj) in self.opaques.by_id or self.library_calls.is_watched(obj)

    def _as_loaded(self, obj: object, name: str | None = None) -> object:
        """What the running instruction gets for `obj`. It keeps its identity unless it is called or read from at once.

        NumPy would not dispatch `norm([x[0], x[1]])`, and in code without source the front end sees no call.
        """
        if not self._depends_on_load(obj) or (frame := user_frame()) is None:
            return obj
        bytecode, index = running(frame)
        load, *after = bytecode.instructions[index : index + 3]
        if not load.name.startswith("LOAD_") or name not in (None, load.argument):
            return obj
        if bytecode.is_called(index):
            if has_rule(obj):
                return stand_in(obj, only_traced=not routing.is_routed(obj))
            return self.library_calls.watched(obj)
        user = next((x.name for x in after if x.name != "COPY"), "")  # which `obj.count += 1` makes
        return self.opaques.reader(obj) if user in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") else obj

    def _id(self, obj: object) -> int:
        """Stands in for `id`, and gives that of the caller's object, since tables are often keyed by it."""
        if node := self.reached.get(id(obj)):
            self.guards.test(node.place, "is", node.place.obj, "is another object, and tracing needs its id")
        return id(self.original(obj))

    # Imports

    def _import(
        self,
        name: str,
        table: dict[str, object] | None = None,
        _: object = None,
        parts: Sequence[str] = (),
        level: int = 0,
    ) -> object:
        """Stands in for `__import__`. `parts` are the names after `from module import`."""
        importer = None if table is None else module_of(table)
        module = self._imported(name, lambda: builtins.__import__(name, importer, None, parts, level))
        if parts and id(module) not in self.reached and self._is_own_read():
            return Reader(self.opaques, self.opaques.by_id.get(id(module)) or Opaque(Place(module, 0, name), {}))
        return module

    def _import_module(self, name: str, package: str | None = None) -> object:
        return self._imported(name, lambda: importlib.import_module(name, package))

    def _imported(self, name: str, load: Callable[[], ModuleType]) -> object:
        if not self._is_own_read():
            return load()
        modules = self.guards.root(sys.modules, "sys.modules")
        try:
            module = _untraced(load)
        except ImportError:
            if name not in sys.modules:
                self.guards.test(modules, "lacks", name, f"now has {name!r}")
            raise
        if any_kind_of(module) is MODULES and sys.modules.get(module.__name__) is module:
            return self.follow(modules, operator.itemgetter(module.__name__), module.__name__)
        return self.capture(module, module.__name__)

    # Large containers, caches and opaque objects

    def follow(self, source: Place, read: Callable[..., object], path: str, role: Role = Role.CAPTURED) -> object:
        """Make a read that changes nothing, now and in the guards of each call. Gives the stand-in for its result."""
        try:
            obj, is_shared = with_sharing(lambda: _untraced(lambda: read(source.obj)))
        except (AttributeError, LookupError) as error:
            failing = self.guards.step(source, "apply", functools.partial(_error_of, read), type(error), path)
            self.guards.test(failing, "is", type(error), "is no longer missing")
            raise
        key = id(source.obj), path, read if OBJECT_KEY in path else None
        if key not in self._followed or self._followed[key].place.obj is not obj:
            place = self.guards.step(source, "apply", read, obj, path)
            if not (is_shared or _is_looked_into(obj)):
                self.guards.same_type(place)
                self.opaques.add(place, is_fresh=True)
                return obj
            self.walk(lambda: [self._visit_followed(key, Reached(place, role, ""))])
        self._note_region(self._followed[key])
        return self._followed[key].seen

    def _visit_followed(self, key: Hashable, node: Reached) -> Reached:
        self._followed[key] = node = self.visit(node)
        return node

    def _note_region(self, node: Reached) -> None:
        """A loop or a branch could not know of what it reads this way, and so cannot merge a change to it."""
        pending, seen = [node] if (region := self.open_region()) else [], set[Reached]()
        while pending:
            if (node := pending.pop()) not in seen and node.kind not in (None, FUNCTIONS, CLASSES):
                seen.add(node)
                node.region = region
                pending += node.entries.values()

    def leave_unopened(self, node: Reached) -> None:
        place = node.place

        def follow(read: Callable[..., object], label: str) -> object:
            return self.follow(place, read, place.path + label, node.role)

        self.unopened.append(place.path)
        node.replace_by(
            unopened(Access(place.obj, follow, lambda: self.wanted_whole.append(place.path), self._is_own_read))
        )
        self.reached[id(node.stand_in)] = node
        if type(place.obj) is not tuple:
            self.reached[id(place.obj)] = node

    def meet_opaque(self, node: Reached) -> None:
        obj = node.place.obj
        if type(obj) is _CACHED_FUNCTION:
            node.replace_by(_CachedFunction(obj, functools.partial(self._ask_cache, obj, node.place.path)))
            self.reached[id(obj)] = self.reached[id(node.stand_in)] = node
        elif is_generator(obj):
            self.generators.unseen.add(obj, node.place.path)
        else:
            # A bit generator, which a `Generator` may be put around.
            if type(obj).__module__.startswith("numpy.random"):
                self.reached[id(obj)] = node
            self.opaques.add(node.place)

    def _ask_cache(self, cached: Callable[..., object], path: str, /, *args: object, **kwargs: object) -> object:
        """Asking a cache again changes nothing. It is filled outside the trace, so that it keeps no traced array."""
        if not self._is_own_read():
            return cached(*args, **kwargs)
        keys, keywords = [as_key(x, self) for x in args], {name: as_key(x, self) for name, x in kwargs.items()}
        if has_stand_ins([keys, keywords], self):  # no other call can have such a key
            own = self._own_caches.setdefault(cached, functools.cache(self.capture(vars(cached)["__wrapped__"], path)))
            return own(*args, **kwargs)
        read = operator.methodcaller("__call__", *keys, **keywords)
        with self._assignments_shown():
            return self.follow(self.guards.root(cached, path), read, path + key_text((*keys, *keywords.items())))

    @contextlib.contextmanager
    def _assignments_shown(self) -> Iterator[None]:
        """Around code that runs on the real globals. It sees the plain values assigned so far, and may assign."""
        before = [(x, dict(x.module)) for x in self._namespaces]
        for namespace, _ in before:
            fetched = self.reached[id(namespace)].contents
            assigned = {name: x for name, x in namespace.held().items() if fetched.get(name, ABSENT) is not x}
            namespace.module.update({name: x for name, x in assigned.items() if not has_stand_ins(x, self)})
        shown = [dict(namespace.module) for namespace, _ in before]
        try:
            yield
        finally:
            for (namespace, old), given in zip(before, shown):
                for name, value in list(namespace.module.items()):
                    if value is not given.get(name, ABSENT):
                        self._fetch_anew(namespace, name)
                    elif name not in old:
                        del namespace.module[name]
                    elif value is not old[name]:
                        namespace.module[name] = old[name]

    def _fetch_anew(self, namespace: Namespace, name: str) -> None:
        """The guard on the old value stays, so the trace serves this call alone."""
        scope = self.reached[id(namespace)]
        self._absent.discard((scope, name))
        for table in (namespace, scope.contents, scope.entries):
            dict.pop(table, name, None)

    # Finishing

    def drop_unread_guards(self, needed: Iterable[int]) -> None:
        """Take back the guards on what was never read, but for the ways to the `needed` registers."""
        self.opaques.guard_unseen_reads()
        absent = [] if self.reads & _ASK_FOR_ATTRIBUTES else self.bare_functions
        self.guards.forget([*self.unread.rows(self.attributes), *self.unneeded, *absent], [*needed, *self.pinned])

    def note_snapshots(self) -> None:
        """Add to the findings the snapshots that show only once the function has run."""
        draws = self.generators.snapshots()
        self.inputs.trace.findings.snapshots |= dict.fromkeys([*self.opaques.snapshots(), *draws])


class _CachedFunction:
    """Stands in for what `functools.cache` and `lru_cache` make."""

    def __init__(self, cached: Callable[..., object], ask: Callable[..., object]) -> None:
        self._cached, self._ask = cached, ask

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._ask(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> object:
        return getattr(self._cached, name)


def _untraced(body: Callable[[], T]) -> T:
    """Run code whose results outlive the trace, and which must therefore see none of it."""

    def run() -> T:
        restore_active_on_exit()
        hide_overrides()
        with suspended():
            return body()

    return scoped(run)


def _error_of(read: Callable[[object], object], obj: object) -> type | None:
    try:
        read(obj)
    except (AttributeError, LookupError) as error:
        return type(error)
    return None


def _is_looked_into(obj: object) -> bool:
    """Whether the guards on `obj` would pass for another object like it."""
    is_data = type(obj) in ATOMS or isinstance(obj, (np.ndarray, *KEYED)) or is_value(obj)
    return is_data or any_kind_of(obj) is not None or generator_states.kind_of(obj) is not None


def too_deep(what: str) -> NestingError:
    """The error for `what`, which has overflowed Python's stack."""
    return NestingError(
        f"{what} are nested too deeply to compile within Python's recursion limit of {sys.getrecursionlimit():,} "
        "frames, of which each level takes several. Flatten them, or raise the limit with sys.setrecursionlimit.",
        user_source(),
    )
