"""Stands in for a large container, so that a call pays only for the entries that it reads.

The capture walk guards every entry of a container, on every call. It leaves a large one unopened instead:

    WORDS = {word: n for n, word in enumerate(dictionary)}

    def f(x): return x[WORDS["the"]]          guards the one entry
    def g(x): return x[max(WORDS.values())]   stops the trace, which starts again with `WORDS` opened

The stand-in is no subclass of the container, since C code would read that without telling us.
"""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Reversible
from typing import NamedTuple, TypeGuard, cast

from fusetrace.tracer.trees.statics import ATOMS

_MOST_READS = 256  # a function that makes more is reading the whole
_WHOLE_USES = (
    *("iter", "reversed", "setitem", "delitem", "setattr", "delattr", "hash", "repr", "str", "format"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *[side + name for side in ("", "r", "i") for name in ("add", "sub", "mul", "matmul", "or", "and", "xor")],
)
# `callable(c)` and `isinstance(c, Iterator)` ask the stand-in's own class, so it must lack what a dict or a list lacks.
_NOT_IMITATED = ("__call__", "__next__", "__enter__", "__exit__", "__float__", "__index__")


class ContainerNeeded(BaseException):
    """Stops a trace. It is no `Exception`, so that it passes through the function's own handlers."""


class Access(NamedTuple):
    """The ways to the container."""

    container: object
    follow: Callable[[Callable[..., object], str], object]  # applies a function to it, now and in each call's guards
    note_need: Callable[[], None]
    is_traced: Callable[[], bool]  # not so in another thread, or once the trace has ended


class Unopened:
    """Serves `c[key]`, `c.get(key)`, `key in c` and `len(c)` for plain keys. Any other use needs the container."""

    __slots__ = ("_access", "_reads")

    def __init__(self, access: Access) -> None:
        object.__setattr__(self, "_access", access)
        object.__setattr__(self, "_reads", 0)

    def __getattribute__(self, name: str) -> object:
        if name == "__class__":
            return type(_access(self).container)
        is_get = name == "get" and type(_access(self).container) is dict
        return functools.partial(_get, self) if is_get else getattr(need(self), name)

    def __getitem__(self, key: object) -> object:
        return _read(self, operator.itemgetter(key), key, "[{}]")

    def __contains__(self, key: object) -> object:
        if type(_access(self).container) not in (dict, set, frozenset):  # a search reads every item
            return key in need(self)
        return _read(self, operator.methodcaller("__contains__", key), key, ".__contains__({})")

    def __len__(self) -> int:
        return operator.index(_read(self, len, None, ".__len__()"))  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(_read(self, bool, None, ".__bool__()"))


def unopened(access: Access) -> Unopened:
    """The stand-in for a container."""
    return _class_for(type(access.container))(access)  # type: ignore[arg-type]


@functools.cache
def _class_for(real_type: type) -> type[Unopened]:
    """`isinstance(c, Hashable)` also asks the stand-in's own class, where None says that a method is missing."""
    protocols = {"__hash__": Hashable, "__reversed__": Reversible}
    lacking = [name for name, protocol in protocols.items() if not issubclass(real_type, protocol)]
    return type("Unopened", (Unopened,), {"__slots__": (), **dict.fromkeys(lacking)})


def is_unopened(obj: object) -> TypeGuard[Unopened]:
    """Whether `obj` is such a stand-in. `isinstance` would also ask for its `__class__`."""
    return issubclass(type(obj), Unopened)


def can_stand_for(container: object) -> bool:
    """Whether an `Unopened` has the special methods that it takes to pass for `container`."""
    return not any(name in vars(base) for base in type(container).__mro__ for name in _NOT_IMITATED)


def need(container: Unopened) -> Collection[object]:
    """Stop the trace, since it cannot do without the whole of the container. Code outside the trace gets that."""
    access = _access(container)
    access.note_need()
    if access.is_traced():
        raise ContainerNeeded
    return cast(Collection[object], access.container)


def _whole_use(name: str) -> Callable[..., object]:
    return lambda self, *args: getattr(need(self), name)(*args)


for _name in _WHOLE_USES:
    setattr(Unopened, f"__{_name}__", _whole_use(f"__{_name}__"))


def _access(container: Unopened) -> Access:
    access: Access = object.__getattribute__(container, "_access")
    return access


def _get(container: Unopened, key: object, default: object = None, /) -> object:
    return default if key not in container else container[key]  # noqa: SIM401  # this is `get`


def _read(container: Unopened, read: Callable[..., object], key: object, label: str) -> object:
    object.__setattr__(container, "_reads", count := object.__getattribute__(container, "_reads") + 1)
    access = _access(container)
    is_keyed = type(access.container) in (dict, list, tuple, set, frozenset) and _is_plain(key)
    if count > _MOST_READS or not (is_keyed and access.is_traced()):
        return read(need(container))
    return access.follow(read, label.format(repr(key)))


def _is_plain(key: object) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in ATOMS
