"""Trees: nested tuples, lists, dicts, namedtuples, registered classes and instances of your own classes.

None is a tree with no leaves, and dicts keep their order. Inside an instance only arrays are
leaves; its other attributes belong to the structure.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from fusetrace.ir.errors import InvalidValueError
from fusetrace.tracer.control_flow.frame import converted as _converted
from fusetrace.tracer.trees import containers as _containers
from fusetrace.tracer.trees import structure as _tree
from fusetrace.tracer.trees.structure import Structure

__all__ = ["Structure", "flatten", "leaves", "map", "paths", "register", "unflatten"]

_T = TypeVar("_T")


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` and its structure. Whatever `is_leaf` accepts is not looked into.

    >>> flatten({"w": 1.0, "b": [2.0, None]})
    ([1.0, 2.0], dict(w=*, b=list(*, None)))
    """
    return _tree.flatten_for_user(tree, is_leaf)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves.

    >>> unflatten(flatten({"w": 1.0})[1], [5.0])
    {'w': 5.0}
    """
    return _tree.unflatten(structure, leaves)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of `tree`, in order."""
    return _tree.flatten_for_user(tree, is_leaf)[0]


def map(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """A tree like `tree`, with `function` of the matching leaves of all the trees.

    A Python float in an instance stays as it is. The derivatives by it are mapped if all the trees are gradients.

    >>> map(lambda w, g: w - g, {"w": 3.0}, {"w": 1.0})
    {'w': 2.0}
    """
    first, structure = _tree.flatten(tree, is_leaf)
    if others and any(structure.in_instance()):
        for other in others:
            structure = _tree.with_settings_of(other, structure)
        if structure.count != len(first):
            first = _tree.flatten_like(structure, tree, "the tree", lenient=True)
    columns = [first, *[_tree.flatten_like(structure, other, "the tree", may_be_gradient=True) for other in others]]
    callee = _converted(function)
    return structure.build(callee(*row) for row in zip(*columns))


def paths(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """The dotted path of each leaf.

    >>> paths({"layers": [{"w": 1.0}], "b": 2.0})
    ['layers.0.w', 'b']
    """
    return [".".join(str(key) for key in path) for path in flatten(tree, is_leaf)[1].paths()]


def register(
    cls: type[_T],
    flatten: Callable[[_T], tuple[Iterable[Any], Hashable]],
    unflatten: Callable[[Any, tuple[Any, ...]], _T],
) -> None:
    """Say how instances of `cls` come apart, if that is not simply by their attributes.

    `flatten(obj)` returns `(children, static)`, and `unflatten(static, children)` makes an instance.
    """
    if cls.__module__ == "builtins":
        raise InvalidValueError(f"the built-in {cls.__name__} cannot be registered")
    _containers.KINDS[cls] = _containers.Registered(flatten, unflatten)
