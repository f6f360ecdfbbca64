"""The globals that a traced function runs with, which see each name that it really reads.

Python asks a subclass of dict for its globals by `__getitem__`, and stores straight into it. So a `Namespace` starts
empty, fetches each name from the module when it is first read, and keeps the function's own assignments apart from
those that other threads make meanwhile. No source is needed for that, and no guess at what the code will read:

    def f(x): return x * (W if TRAINING else globals()["V"])       reads TRAINING and V, and W is never looked at
"""

import builtins
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from types import CodeType, FunctionType, ModuleType
from typing import Protocol

from fusetrace.tracer.bytecode.names import names_in
from fusetrace.tracer.process import ABSENT
from fusetrace.tracer.trees.containers import is_users

_SEE_GLOBALS = ("globals", "eval", "exec", "id", "__import__")  # the built-ins that read globals, or that we replace
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_DEEPEST_CALLS = 2  # that are searched, which keeps the search short

# Python reads and writes these without asking the subclass. They say which module this is, and are no state.
PYTHONS_OWN = frozenset(
    ["__name__", "__file__", "__package__", "__spec__", "__loader__", "__builtins__", "__warningregistry__"]
)


class Fetcher(Protocol):
    """Gives what the trace is to use for a module's globals."""

    def fetch(self, namespace: "Namespace", name: str) -> object:
        """The value of a name that `namespace` does not hold, or `ABSENT`."""

    def fetch_names(self, namespace: "Namespace") -> Iterable[str]:
        """All names of the module."""


class Namespace(dict[str, object]):
    """Stands in for the globals `module`. Its built-in functions are the module's, but for the `replacements`."""

    def __init__(self, module: dict[str, object], fetcher: Fetcher, replacements: Mapping[str, object]) -> None:
        super().__init__({name: module[name] for name in PYTHONS_OWN if name in module})
        self.module = module
        self.fetcher: Fetcher | None = fetcher
        own = module.get("__builtins__", builtins)
        self._real_builtins: Mapping[str, object] = own if isinstance(own, dict) else vars(own)
        self["__builtins__"] = self._builtins = _Builtins(self.get, {**self._real_builtins, **replacements})

    def close(self) -> None:
        """Let go of the trace. A function that outlives it then reads the module itself."""
        self.fetcher = None
        self._builtins.update(self._real_builtins)
        for name in self.held():
            super().pop(name, None)

    def held(self) -> dict[str, object]:
        """What has been read or assigned so far."""
        return {name: x for name, x in super().items() if name not in PYTHONS_OWN}

    def get(self, name: str, default: object = None) -> object:
        value = super().get(name, ABSENT)
        if value is ABSENT and name not in PYTHONS_OWN:
            value = self.fetcher.fetch(self, name) if self.fetcher else self.module.get(name, ABSENT)
        return default if value is ABSENT else value

    def __missing__(self, name: str) -> object:
        if (value := self.get(name, ABSENT)) is ABSENT:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name, ABSENT) is not ABSENT

    def setdefault(self, name: str, default: object = None) -> object:
        return self[name] if name in self else super().setdefault(name, default)

    def pop(self, name: str, *default: object) -> object:
        value = self.get(name, ABSENT)
        return super().pop(name, *(default if value is ABSENT else [value]))

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __len__(self) -> int:
        return len(self.copy())

    def __bool__(self) -> bool:
        return True

    def copy(self) -> dict[str, object]:
        """All of the module's globals, which thereby count as read."""
        names = [*(self.fetcher.fetch_names(self) if self.fetcher else self.module), *super().keys()]
        return {name: self[name] for name in names if name in self}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return self.copy().keys()

    def values(self) -> ValuesView[object]:  # type: ignore[override]
        return self.copy().values()

    def items(self) -> ItemsView[str, object]:  # type: ignore[override]
        return self.copy().items()


class _Builtins(dict[str, object]):
    """A class body and `eval` look into the globals without asking a subclass. They ask the built-ins next, though."""

    def __init__(self, get_global: Callable[[str, object], object], functions: Mapping[str, object]) -> None:
        super().__init__(functions)
        self.get_global = get_global

    def __getitem__(self, name: str) -> object:
        value = self.get_global(name, ABSENT)
        return super().__getitem__(name) if value is ABSENT else value


class ModuleStandIn:
    """A module whose `__dict__` is a `Namespace`."""

    __class__ = ModuleType  # type: ignore[assignment]

    def __getattr__(self, name: str) -> object:
        if (value := vars(self).get(name, ABSENT)) is not ABSENT:
            return value
        if callable(fallback := vars(self).get("__getattr__")):
            return fallback(name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __dir__(self) -> Iterable[str]:
        return list(vars(self))


def module_of(table: dict[str, object]) -> dict[str, object]:
    """The real globals behind a function's."""
    return table.module if type(table) is Namespace else table


def present(table: dict[str, object], names: Iterable[str]) -> list[str]:
    """Those of `names` that some globals have. None counts as read for that."""
    return sorted(name for name in names if name in module_of(table) or dict.__contains__(table, name))


def needs_namespace(function: FunctionType, enclosing: frozenset[FunctionType] = frozenset()) -> bool:
    """Whether a function's globals may hold state. Many name only NumPy, and need no copy that `is` could tell."""
    names = names_in(function.__code__)

    def is_fixed(name: str) -> bool:
        obj = function.__globals__.get(name, ABSENT)
        if type(obj) is FunctionType and is_users(obj.__globals__.get("__name__")):
            return obj in enclosing or not (
                obj.__closure__ or _has_parts(obj) or needs_namespace(obj, enclosing | {obj})
            )
        if issubclass(type(obj), ModuleType):
            return getattr(obj, "__name__", None) in ("numpy", "math", "fusetrace")
        return name not in _SEE_GLOBALS if obj is ABSENT else issubclass(type(obj), type)

    if len(enclosing) > _DEEPEST_CALLS or _makes_closures(function.__code__):
        return True
    return not (names.only_reads and all(map(is_fixed, names.globals)))


def _makes_closures(code: CodeType) -> bool:
    """Only its globals tell that a closure was made while tracing, and that its cells are not the caller's."""
    inner = [x for x in code.co_consts if isinstance(x, CodeType)]
    return any((x.co_freevars and x.co_name not in _COMPREHENSIONS) or _makes_closures(x) for x in inner)


def _has_parts(function: FunctionType) -> bool:
    """Whether a function may hold arrays itself, and so be copied."""
    return bool(function.__defaults__ or function.__kwdefaults__ or vars(function))
