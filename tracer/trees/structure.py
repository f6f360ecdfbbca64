"""Nested containers as a flat list of leaves, and a structure that puts them back.

    leaves, structure = flatten({"w": a, "b": (x, None)})       [a, x] and dict(w=*, b=tuple(*, None))
    structure.build(iter([p, q]))                               {"w": p, "b": (q, None)}

Inside an instance of the user's only arrays are leaves; its numbers and strings belong to the structure. Inside a
module, an array or a submodule that occurs twice is a leaf once, and is *tied* to that first place elsewhere.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from fusetrace.ir.errors import InvalidValueError
from fusetrace.tracer.array import Tracer, stand_in_class
from fusetrace.tracer.concrete import reveal_changing
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active, current
from fusetrace.tracer.trees.containers import INSTANCES, LISTS, TUPLES, Kind, kind_of
from fusetrace.tracer.trees.float_marks import is_marked, marked
from fusetrace.tracer.trees.statics import static_key

Path: TypeAlias = tuple[Hashable, ...]  # the keys that lead from a container to something in it


class FloatAttribute(Tracer):
    """Stands for a Python float of an instance that is being differentiated. Like that float, it is no leaf there."""

    __slots__ = ()

    @staticmethod
    def of(x: Tracer) -> Tracer:
        """The same number."""
        attribute = object.__new__(_FLOAT_ATTRIBUTES[x.dtype.kind])
        Tracer.__init__(attribute, x.storage, x.form)
        return attribute


_FLOAT_ATTRIBUTES = {"f": stand_in_class(float, FloatAttribute), "c": stand_in_class(complex, FloatAttribute)}


@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """The shape of a tree without its leaves. Two are equal if they would rebuild equal containers."""

    count: int  # of leaves
    kind: Kind | None = None  # None for a leaf, and for a static value, which is in `extra`
    cls: type | None = None
    extra: object = None
    keys: tuple[Hashable, ...] = ()
    children: tuple[Structure, ...] = ()
    ties: tuple[tuple[Path, Path], ...] = ()  # places that hold the same object as an earlier place
    marks: tuple[int, ...] = ()  # the children that stand in place of an instance's Python floats; see `float_marks`

    def build(self, leaves: Iterator[object]) -> Any:
        """The tree, with as many of `leaves` as it takes."""
        if self.kind is None or self.cls is None:
            return next(leaves) if self.count else self.extra
        values = [next(leaves) if child is LEAF else child.build(leaves) for child in self.children]
        for n in self.marks:
            values[n] = marked(values[n])
        if self.cls is tuple:
            return tuple(values)
        entries = dict(zip(self.keys, values))
        tree = entries if self.cls is dict else self.kind.make(self.cls, self.extra, entries)
        for (*outer, key), first in self.ties:
            holder = _follow(tree, outer)
            _kind_of_container(holder).put(holder, key, _follow(tree, first))
        return tree

    def paths(self) -> Iterator[Path]:
        """The keys that lead to each leaf."""
        if self is LEAF:
            yield ()
        for key, child in zip(self.keys, self.children):
            yield from ((key, *path) for path in child.paths())

    def in_instance(self, classes: tuple[type, ...] = (object,)) -> list[bool]:
        """Which leaves are inside an instance of these classes, at any depth."""
        is_instance = self.kind is INSTANCES and issubclass(self.cls or object, classes)
        if self.kind is None or is_instance:
            return [is_instance] * self.count
        return [flag for child in self.children for flag in child.in_instance(classes)]

    def labels(self) -> list[str]:
        """How the user's code would reach each leaf, such as `['w'][0]`."""
        if self.kind is None:
            return [""] * self.count
        return [self.kind.label(key) + rest for key, child in zip(self.keys, self.children) for rest in child.labels()]

    def _key(self) -> tuple[object, ...]:
        extra = id(self.extra) if isinstance(self.extra, FloatAttribute) else static_key(self.extra)  # not by its value
        return self.count, self.cls, extra, self.keys, self.children, self.ties

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return False
        if is_marked(self.extra) or is_marked(other.extra):  # a gradient has the structure of its parameters
            return (self.count, self.cls) == (other.count, other.cls)
        return self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self.count, self.cls, self.children))

    def __repr__(self) -> str:
        if self.cls is None:
            return "*" if self.count else repr(self.extra)
        named = [
            f"{key}={child}" if isinstance(key, str) else repr(child) for key, child in zip(self.keys, self.children)
        ]
        return f"{self.cls.__name__}({', '.join(named)})"


LEAF = Structure(1)
TIED = Structure(0, extra="tied")  # an array or a submodule that a module holds in an earlier place too


def _kind_of_container(obj: object) -> Kind:
    kind = kind_of(obj)
    assert kind is not None
    return kind


def _follow(tree: object, path: Iterable[Hashable]) -> object:
    for key in path:
        tree = _kind_of_container(tree).entries(tree)[key]
    return tree


def is_on_device(obj: Any) -> bool:
    """Whether `obj` is an array in a CUDA GPU's memory."""
    if isinstance(obj, Tracer | np.ndarray | np.generic):
        return False
    if hasattr(type(obj), "__dlpack_device__"):
        with contextlib.suppress(BufferError, RuntimeError, ValueError):  # one that is nowhere, as on PyTorch's "meta"
            return obj.__dlpack_device__()[0] in (2, 13)  # ordinary and managed memory
        return False
    interface = "__cuda_array_interface__"
    return not isinstance(obj, type) and (hasattr(type(obj), interface) or interface in getattr(obj, "__dict__", ()))


def is_array(x: object) -> bool:
    """Whether `x` is an array or a NumPy scalar, traced or not, or a traced Python number."""
    return isinstance(x, Tracer | np.ndarray | np.generic) or is_on_device(x)


def flatten(tree: object, is_leaf: Callable[[object], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves and structure of `tree`. None has no leaves, and inside an instance only arrays are leaves."""
    walk = _Walk(is_leaf)
    return walk.leaves, walk.visit(tree, False, None)


def flatten_result(tree: object, is_leaf: Callable[[object], bool]) -> tuple[list[Any], Structure]:
    """As `flatten`, for what a call returns. There a traced number of an instance becomes a Python number again."""
    walk = _Walk(is_leaf)
    walk.needs_numbers = False
    return walk.leaves, walk.visit(tree, False, None)


def flatten_for_user(tree: object, is_leaf: Callable[[object], bool] | None = None) -> tuple[list[object], Structure]:
    """As `flatten`, but what stands in place of an instance's Python float is no more a leaf than that float is."""
    walk = _Walk(is_leaf, hides_marked=True)
    return walk.leaves, walk.visit(tree, False, None)


def with_settings_of(other: object, structure: Structure, in_instance: bool = False) -> Structure:
    """The structure of a gradient, with the Python numbers of `other` in place of the derivatives by them.

    Mapping over a gradient and its parameters then leaves those numbers as they are, whichever tree comes first.
    """
    if structure.kind is None or type(other) is not structure.cls:
        return structure
    entries, in_instance = structure.kind.entries(other), in_instance or structure.kind is INSTANCES
    children = []
    for n, (key, child) in enumerate(zip(structure.keys, structure.children)):
        part = entries.get(key)
        is_lost = in_instance and (child.count, child.kind) == (0, None) and child.extra is None
        is_setting = type(part) in (int, float, complex) or isinstance(part, FloatAttribute)
        keeps = is_setting and (is_lost or n in structure.marks)
        children.append(Structure(0, extra=part) if keeps else with_settings_of(part, child, in_instance))
    return replace(structure, count=sum(child.count for child in children), children=tuple(children))


class _Walk:
    """One depth-first walk of a tree, which collects its `leaves` and returns its structure."""

    def __init__(self, is_leaf: Callable[[object], bool] | None, hides_marked: bool = False) -> None:
        self.is_leaf, self.hides_marked = is_leaf, hides_marked
        # An instance's number is no leaf, and must not become one just because it has changed between calls.
        self.needs_numbers = (trace := active()) is not None and bool(trace.settings.changing)
        self.leaves: list[object] = []
        self.enclosing: set[int] = set()  # the ids of the containers that the walk is inside of
        self.firsts: dict[int, Path] = {}  # within the outermost module, where each array and submodule is first
        self.ties: list[tuple[Path, Path]] = []

    def visit(self, obj: object, in_instance: bool, path: Path | None) -> Structure:
        """The `path` counts from the outermost module, and is None outside of one."""
        if self.needs_numbers and in_instance and isinstance(obj, Tracer) and obj.form == "python":
            reveal_changing(current(), obj.read())
        is_float = in_instance and (isinstance(obj, FloatAttribute) or (self.hides_marked and is_marked(obj)))
        is_data = is_array(obj) and not is_float
        chosen = is_data or (self.is_leaf is not None and self.is_leaf(obj))
        kind = None if chosen or is_float else kind_of(obj)
        if kind is None:
            if not chosen and (obj is None or in_instance):
                return Structure(0, extra=obj)
            self.leaves.append(obj)
            return LEAF
        if id(obj) in self.enclosing:
            raise InvalidValueError(f"a {type(obj).__name__} contains itself, so it is not a tree")
        is_outermost = path is None and _ties_arrays(obj)
        if is_outermost:
            path, self.firsts, self.ties = (), {}, []
        self.enclosing.add(id(obj))
        entries, in_instance = kind.entries(obj), in_instance or kind is INSTANCES
        if path is None:
            children = tuple([self.visit(child, in_instance, None) for child in entries.values()])
        else:
            children = tuple([self.visit_once(child, (*path, key), kind) for key, child in entries.items()])
        self.enclosing.remove(id(obj))
        count, ties = sum(child.count for child in children), tuple(self.ties) if is_outermost else ()
        marks = tuple(n for n, child in enumerate(entries.values()) if is_marked(child)) if in_instance else ()
        return Structure(count, kind, type(obj), kind.extra(obj), tuple(entries), children, ties, marks)

    def visit_once(self, obj: object, path: Path, holder: Kind) -> Structure:
        """`visit` inside a module, where an array or a submodule that was met before is tied to that place."""
        is_shareable = isinstance(obj, np.ndarray) or is_on_device(obj) or _ties_arrays(obj)
        can_tie = is_shareable and id(obj) not in self.enclosing
        if not can_tie or self.firsts.setdefault(id(obj), path) is path:
            return self.visit(obj, True, path)
        if not holder.is_mutable:
            place = ".".join(map(str, path))
            raise InvalidValueError(f"`{place}` is tied to another entry, and so must be in a list, not a tuple")
        self.ties.append((path, self.firsts[id(obj)]))
        return TIED


def _ties_arrays(obj: object) -> bool:
    return hasattr(type(obj), "_ties_arrays")


def unflatten(structure: Structure, leaves: Iterable[object]) -> Any:
    """The inverse of `flatten`."""
    given = list(itertools.islice(leaves, structure.count + 1))
    if len(given) != structure.count:
        found = "more" if len(given) > structure.count else len(given)
        raise InvalidValueError(f"the tree {structure} takes {structure.count} leaves, but got {found}")
    return structure.build(iter(given))


def match_entries(structure: Structure, obj: object, what: str, lenient: bool) -> list[object]:
    """The entries of `obj`, in the order of the keys of `structure`. If `lenient`, tuples and lists are alike."""
    assert structure.kind is not None
    may_be_either = lenient and structure.kind in (TUPLES, LISTS)
    if may_be_either and (type(obj) is tuple or type(obj) is list) and len(obj) == len(structure.keys):
        return list(obj)
    entries = structure.kind.entries(obj) if type(obj) is structure.cls else None
    if entries is None or entries.keys() != set(structure.keys):
        raise InvalidValueError(f"{what} should be like {structure}, but is {flatten(obj)[1]}", user_source())
    return [entries[key] for key in structure.keys]


def flatten_like(
    structure: Structure, tree: object, what: str, lenient: bool = False, may_be_gradient: bool = False
) -> list[Any]:
    """The part of `tree` at each leaf of `structure`. Dict entries match by key, in any order.

    If `lenient`, None stands for a whole subtree of None. A tree that `may_be_gradient` may have an array or None
    in place of a number that belongs to the structure.
    """
    if structure is LEAF or (lenient and tree is None):
        return [tree] * structure.count
    if structure.kind is None:
        is_number = isinstance(structure.extra, int | float | complex)
        is_derivative = may_be_gradient and is_number and (tree is None or is_array(tree))
        is_accepted = lenient or is_derivative or structure is TIED or tree is structure.extra
        if not is_accepted and static_key(tree) != static_key(structure.extra):
            raise InvalidValueError(f"{what} should be {structure}, but is {tree!r}", user_source())
        return []
    parts = zip(structure.keys, structure.children, match_entries(structure, tree, what, lenient))
    return [
        leaf
        for key, child, part in parts
        for leaf in flatten_like(child, part, what + structure.kind.label(key), lenient, may_be_gradient)
    ]
