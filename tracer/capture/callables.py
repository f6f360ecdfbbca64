"""Functions, and the scopes that they read, seen as containers, so that one walk covers them too.

Each `Kind` says how its objects come apart into entries, and how to make a copy that has other entries.
"""

import functools
import weakref
from collections.abc import Hashable
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from fusetrace.ir.types import Array
from fusetrace.tracer.capture.namespaces import ModuleStandIn, Namespace
from fusetrace.tracer.process import ABSENT, Override
from fusetrace.tracer.sources import is_standard, package_of
from fusetrace.tracer.trees.containers import INSTANCES, Entries, Kind, is_pure_python, is_users, kind_of
from fusetrace.tracer.trees.unopened import is_unopened

MOST_ENTRIES = 256  # of a container that counts as small; guarding so many takes about 10 microseconds


class Sets(Kind):
    """Sets, which are no trees, but may hold objects that get stand-ins."""

    def entries(self, obj: set[object]) -> Entries:
        return dict(enumerate(obj))

    def empty(self, cls: type, extra: object) -> set[object]:
        return set()

    def fill(self, obj: set[object], entries: Entries) -> None:
        obj.update(entries.values())

    def remove(self, obj: set[object], key: Hashable) -> None:
        obj.pop()  # any item, since a set's entries are only ever removed all together


class FrozenSets(Sets):
    """Frozen sets."""

    is_mutable = False

    def make(self, cls: type, extra: object, entries: Entries) -> frozenset[object]:
        return frozenset(entries.values())


class Attributes(Kind):
    """An immutable object that is made from some of its attributes. Its `extra` is the object itself."""

    is_mutable = False

    def __init__(self, *names: str) -> None:
        self.names = names

    def entries(self, obj: object) -> Entries:
        return {name: getattr(obj, name) for name in self.names}

    def extra(self, obj: object) -> object:
        return obj

    def make(self, cls: type, extra: object, entries: Entries) -> object:
        if cls in (BuiltinMethodType, MethodWrapperType):
            return getattr(entries["__self__"], entries["__name__"])
        if cls is MethodType and type(entries["__func__"]).__name__ == "cython_function_or_method":
            return getattr(entries["__self__"], entries["__func__"].__name__)  # its own would refuse a stand-in
        if cls is functools.partial:
            return cls(entries["func"], *entries["args"], **entries["keywords"])
        if cls is np.vectorize:
            return cls(**entries)
        if cls.__module__ == "functools":  # a descriptor around `func`
            vars(copy := cls(entries["func"])).update(entries)
            return copy
        return cls(*entries.values())

    def label(self, key: str) -> str:
        return "" if key.startswith("__") else f".{key}"


class Functions(Attributes):
    """Plain functions. The walk adds the `__globals__` entry, for the user's own."""

    def entries(self, obj: object) -> Entries:
        return {name: value for name, value in super().entries(obj).items() if value or name == "__dict__"}

    def make(self, cls: type, extra: object, entries: Entries) -> FunctionType:
        assert isinstance(extra, FunctionType)
        parts = {name: entries.get(name, getattr(extra, name)) for name in (*self.names, "__globals__")}
        copy = FunctionType(extra.__code__, parts.pop("__globals__"), extra.__name__, None, parts.pop("__closure__"))
        for name, value in parts.items():
            setattr(copy, name, value)
        copy.__qualname__, copy.__module__, copy.__doc__ = extra.__qualname__, extra.__module__, extra.__doc__
        for name in ("__annotate__" if hasattr(extra, "__annotate__") else "__annotations__", "__type_params__"):
            if getattr(extra, name, None):
                setattr(copy, name, getattr(extra, name))
        return copy


class Cells(Kind):
    """The cells of closures."""

    def entries(self, obj: CellType) -> Entries:
        try:
            return {"cell_contents": obj.cell_contents}
        except ValueError:
            return {}

    def empty(self, cls: type, extra: object) -> CellType:
        return CellType()

    def put(self, obj: CellType, key: Hashable, value: object) -> None:
        obj.cell_contents = value

    def remove(self, obj: CellType, key: Hashable) -> None:
        del obj.cell_contents

    def label(self, key: Hashable) -> str:
        return ""


class Namespaces(Kind):
    """The globals of a module. The entries of their stand-in are those that have been read or assigned."""

    def entries(self, obj: dict[str, object]) -> Entries:
        return obj.held() if type(obj) is Namespace else dict(obj)

    def label(self, key: Hashable) -> str:
        return str(key)


class Modules(Attributes):
    """Modules, whose one entry is their namespace."""

    def make(self, cls: type, extra: object, entries: Entries) -> object:
        module = ModuleStandIn()
        module.__dict__ = entries["__dict__"]
        return module


class Computed(Kind):
    """A kind whose entries no key or attribute leads to, so that a guard has to call `entries`."""

    is_mutable = False


class WeakReferences(Computed):
    """The one entry is what the reference gives."""

    def entries(self, obj: "weakref.ref[object]") -> Entries:
        return {"()": obj()}

    def make(self, cls: type, extra: object, entries: Entries) -> object:
        return weakref.ref(entries["()"])

    def label(self, key: str) -> str:
        return key


class Dispatchers(Computed):
    """The functions that `singledispatch` makes. A copy must not share the cache that leads to the implementations."""

    def entries(self, obj: "functools._SingleDispatchCallable[object]") -> Entries:
        return dict(obj.registry)

    def make(self, cls: type, extra: object, entries: Entries) -> object:
        copy = functools.singledispatch(entries[object])
        for served, implementation in entries.items():
            copy.register(served, implementation)
        return copy


class ObjectArrays(Computed):
    """Arrays of dtype object. The extra is the shape."""

    is_mutable = True

    def entries(self, obj: Array) -> Entries:
        return dict(enumerate(obj.flat))

    def extra(self, obj: Array) -> object:
        return obj.shape

    def empty(self, cls: type, extra: tuple[int, ...]) -> object:
        return np.empty(extra, object)

    def put(self, obj: Array, key: int, value: object) -> None:
        obj[np.unravel_index(key, obj.shape)] = value


class Classes(Kind):
    """A class cannot be copied, so while it is traced, an attribute is replaced for the tracing thread alone."""

    def entries(self, obj: type) -> Entries:
        own = {name: x for name, x in vars(obj).items() if not (isinstance(x, Override) and x.original is ABSENT)}
        return {name: x.chosen() if isinstance(x, Override) else x for name, x in own.items()}

    def put(self, obj: type, key: str, value: object) -> None:
        type.__setattr__(obj, key, value)

    def remove(self, obj: type, key: str) -> None:
        type.__delattr__(obj, key)

    def label(self, key: str) -> str:
        return f".{key}"


FUNCTIONS = Functions("__closure__", "__defaults__", "__kwdefaults__", "__dict__")
CELLS, NAMESPACES, MODULES, CLASSES = Cells(), Namespaces(), Modules("__dict__"), Classes()
SETS, FROZEN_SETS = Sets(), FrozenSets()
_DISPATCHERS, _OBJECT_ARRAYS = Dispatchers(), ObjectArrays()
_DISPATCHER_CODE = functools.singledispatch(id).__code__  # type: ignore[attr-defined]
_BY_TYPE: dict[type, Kind] = {
    weakref.ref: WeakReferences(),
    MethodWrapperType: Attributes("__self__", "__name__"),
    functools.partialmethod: Attributes("func", "args", "keywords"),
    functools.singledispatchmethod: Attributes("func", "dispatcher"),
    functools.cached_property: Attributes("func", "attrname"),  # noqa: TID251  # the user's, and none of ours
    np.vectorize: Attributes("pyfunc", "otypes", "excluded", "cache", "signature"),
    CellType: CELLS,
    set: SETS,
    frozenset: FROZEN_SETS,
    MethodType: Attributes("__func__", "__self__"),
    BuiltinMethodType: Attributes("__self__", "__name__"),
    functools.partial: Attributes("func", "args", "keywords"),
    staticmethod: Attributes("__func__"),
    classmethod: Attributes("__func__"),
    property: Attributes("fget", "fset", "fdel"),
}


def is_dispatcher(obj: object) -> bool:
    """Whether `obj` is a function that `functools.singledispatch` has made."""
    return type(obj) is FunctionType and obj.__code__ is _DISPATCHER_CODE


def any_kind_of(obj: Any) -> Kind | None:
    """The kind of anything that a walk looks into: a container, or the user's function, class or module."""
    cls = type(obj)
    if is_unopened(obj):
        return None
    if cls is np.ndarray:
        return _OBJECT_ARRAYS if obj.dtype == object else None
    if cls is FunctionType:
        if is_dispatcher(obj):
            return _DISPATCHERS
        return FUNCTIONS if obj.__closure__ or is_users(obj.__globals__.get("__name__")) else None
    if cls is BuiltinMethodType and (obj.__self__ is None or isinstance(obj.__self__, ModuleType | type)):
        return None
    if issubclass(cls, type):
        return CLASSES if is_users(obj.__module__) else None
    if issubclass(cls, ModuleType | ModuleStandIn):
        return MODULES if is_users(obj.__name__) else None
    return _BY_TYPE.get(cls) or kind_of(obj) or (INSTANCES if _is_model(obj) else None)


def _is_model(obj: object) -> bool:
    """Whether `obj` is a library's small object with arrays somewhere inside, as a scikit-learn pipeline is."""
    pending, has_array = [obj] if _is_third_partys(type(obj)) else [], False
    for count, part in enumerate(pending):
        if count > MOST_ENTRIES:
            return False
        has_array |= isinstance(part, np.ndarray)
        if type(part) in (list, tuple, dict):
            pending += part.values() if type(part) is dict else part  # type: ignore[arg-type]
        elif _is_third_partys(type(part)):
            pending += INSTANCES.peek(part).values()
    return has_array


def _is_third_partys(cls: type) -> bool:
    is_excluded = is_standard(cls.__module__) or package_of(cls.__module__) in ("numpy", "scipy", "fusetrace")
    return not (is_excluded or hasattr(cls, "__array__")) and is_pure_python(cls)
