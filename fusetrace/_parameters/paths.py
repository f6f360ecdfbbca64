"""Finds the arrays and submodules of a Module by their dotted paths."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from fusetrace._jit.jitted import Jitted
from fusetrace._parameters.state import live
from fusetrace._transforms.custom import custom_function
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.types import is_inexact
from fusetrace.random import Generator
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trees.containers import INSTANCES, LISTS, TUPLES, Kind, kind_of
from fusetrace.tracer.trees.structure import is_on_device

Matcher = str | Iterable[str] | re.Pattern[str] | Callable[[str], object]
Keys = tuple[Any, ...]
M = TypeVar("M", bound="Model")


class Model(Protocol):
    """What this package needs of an `nn.Module`: above all, the paths of the arrays that it does not train."""

    _frozen: tuple[str, ...]
    _buffers: tuple[str, ...]

    def _matching(self, matcher: Matcher | None, strict: bool) -> "list[Parameter]": ...


class Position(NamedTuple):
    """Where a model holds something: by `keys` from the root, and by `name` from the nearest module."""

    keys: Keys
    owner: Model
    name: str
    value: Any

    @property
    def path(self) -> str:
        """The keys, dotted."""
        return dotted(self.keys)


class Parameter(NamedTuple):
    """One array of a model. A tied one has several places, and goes by the first."""

    array: Any
    places: list[Position]

    @property
    def path(self) -> str:
        """Its name."""
        return self.places[0].path

    @property
    def paths(self) -> list[str]:
        """All of its names."""
        return [place.path for place in self.places]

    @property
    def is_trainable(self) -> bool:
        """Whether it is a float that is neither frozen nor a buffer, in any of its places."""
        is_held = any(place.name in place.owner._frozen + place.owner._buffers for place in self.places)
        return is_inexact(self.array.dtype) and not is_held


def dotted(keys: Keys) -> str:
    """A path from its keys."""
    return ".".join(map(str, keys))


def is_module(obj: object) -> bool:
    """Whether `obj` is an `nn.Module`."""
    return hasattr(type(obj), "_frozen_leaves")


def contents(obj: Any) -> tuple[Kind | None, dict[Any, Any]]:
    """All that `obj` holds, private or not."""
    kind = None if isinstance(obj, Generator | np.ndarray) else kind_of(obj)
    return kind, kind.entries(obj) if kind else {}


def _public(obj: Any) -> dict[Any, Any]:
    """Where parameters may be. As in MLX, an attribute whose name starts with an underscore is private."""
    if isinstance(obj, Jitted) and is_module(obj.__wrapped__):  # type: ignore[attr-defined]
        advice = "Apply ft.jit to the whole model, or to the function that uses it."
        raise InvalidTypeError(f"a jitted submodule hides its parameters. {advice}", user_source())
    kind, entries = contents(obj)
    if kind is INSTANCES:
        entries = {key: x for key, x in entries.items() if key == "__wrapped__" or not key.startswith("_")}
    return entries


def reachable(root: Any, is_followed: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[Keys, Any]]:
    """Everything in `root` once, with its keys, through private attributes too."""
    seen: dict[int, Any] = {}

    def visit(obj: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
        if id(obj) not in seen and is_followed(obj):
            seen[id(obj)] = obj
            yield keys, obj
            for key, child in contents(obj)[1].items():
                yield from visit(child, keys if key == "__wrapped__" else (*keys, key))

    return visit(root, ())


def modules_below(model: M) -> list[M]:
    """`model` and its submodules, private ones too. A private reference back to a parent is not followed."""
    model = live(model)
    public = {id(place.value) for place in places(model)}

    def is_below(obj: Any) -> bool:
        return id(obj) in public or not is_module(obj) or all(place.value is not model for place in places(obj))

    return [obj for _, obj in reachable(model, is_below) if is_module(obj)]


def places(model: Model) -> Iterator[Position]:
    """Every array and module in `model`, itself included, in the order of their making."""

    def visit(obj: Any, keys: Keys, owner: Model, start: int, enclosing: tuple[int, ...]) -> Iterator[Position]:
        if id(obj) in enclosing:
            raise InvalidValueError(f"{type(model).__name__} contains itself at {dotted(keys)!r}", user_source())
        if is_module(obj) or isinstance(obj, np.ndarray) or is_on_device(obj):
            yield Position(keys, owner, dotted(keys[start:]), obj)
        owner, start = (obj, len(keys)) if is_module(obj) else (owner, start)
        for key, child in _public(obj).items():
            is_wrapper = isinstance(obj, custom_function)  # so that a checkpoint changes no path
            yield from visit(child, keys if is_wrapper else (*keys, key), owner, start, (*enclosing, id(obj)))

    return visit(model := live(model), (), model, 0, ())


def parameters_of(model: Model) -> list[Parameter]:
    """Each array once, buffers included."""
    found: dict[int, Parameter] = {}
    for place in places(model):
        if not is_module(place.value):
            found.setdefault(id(place.value), Parameter(place.value, [])).places.append(place)
    return list(found.values())


def nested(parameters: Iterable[Parameter]) -> dict[str, Any]:
    """The arrays as dicts within dicts. The position in a list is a key like any other."""
    tree: dict[str, Any] = {}
    for parameter in parameters:
        *outer, last = map(str, parameter.places[0].keys)
        branch = tree
        for key in outer:
            branch = branch.setdefault(key, {})
        branch[last] = parameter.array
    return tree


def by_path(tree: Any, prefix: Keys = ()) -> dict[str, Any]:
    """The leaves of nested dicts and lists, whose keys may be dotted already, or the arrays of a Module."""
    if is_module(tree):
        return {dotted(prefix + p.places[0].keys): p.array for p in parameters_of(tree)}
    kind = kind_of(tree := dict(tree) if isinstance(tree, Mapping) else tree)  # PyTorch's state dict has attributes
    is_numbers = kind in (LISTS, TUPLES) and len(tree) and not any(map(_is_tree_or_array, tree))
    if kind is None or is_numbers:
        return {} if tree is None else {dotted(prefix): tree}
    return {path: x for key, part in kind.entries(tree).items() for path, x in by_path(part, (*prefix, key)).items()}


def _is_tree_or_array(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return not x or any(map(_is_tree_or_array, x))
    return not isinstance(x, int | float)


def replace_arrays(obj: Any, new: dict[int, Any]) -> Any:
    """Put other arrays in place of those with these ids, under private names too. What cannot change is made again.

    `new` also gains the containers that were visited, which ends cycles.
    """
    kind, entries = contents(obj)
    if id(obj) in new or not kind:
        return new.get(id(obj), obj)
    if kind.is_mutable:
        new[id(obj)] = obj
    changed = {key: x for key, old in entries.items() if (x := replace_arrays(old, new)) is not old}
    if changed and not kind.is_mutable:
        return kind.make(type(obj), kind.extra(obj), entries | changed)
    for key, x in changed.items():
        kind.put(obj, key, x)
    return obj


def predicate(matcher: Matcher | None) -> Callable[[str], object]:
    """A test of paths, from an exact path, a list of them, a compiled regex or a function. None matches all."""
    if matcher is None:
        return lambda _: True
    if isinstance(matcher, re.Pattern):
        return matcher.search
    if callable(matcher):
        return matcher
    paths = [matcher] if isinstance(matcher, str) or not isinstance(matcher, Iterable) else list(matcher)
    if not all(isinstance(path, str) for path in paths):
        kinds = "a path, a list of paths, a compiled regex or a function of a path"
        raise InvalidTypeError(f"a matcher is {kinds}, not {matcher!r}", user_source())
    return frozenset(paths).__contains__
