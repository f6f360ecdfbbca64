"""Matches gradients to the arrays that they update."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fusetrace._parameters.paths import dotted, is_module, parameters_of
from fusetrace._parameters.state import live
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.types import dtype_kind, is_inexact
from fusetrace.tracer.refusals.advice import did_you_mean
from fusetrace.tracer.sources import user_source
from fusetrace.tree import flatten


class Leaf(NamedTuple):
    """An array of a tree. One that a Module ties has several paths."""

    paths: list[str]
    array: Any
    is_trainable: bool


class Pair(NamedTuple):
    """A parameter, which goes by the first of its paths, and its gradient."""

    paths: list[str]
    parameter: Any
    grad: Any


def pairs_of(model: Any, grads: Any) -> list[Pair]:
    """Each trainable array that has a gradient, once. Raises unless all of the gradients fit."""
    if grads is None:
        raise InvalidValueError("the gradients are None: pass those that nn.value_and_grad returns", user_source())
    leaves = list(_leaves(live(model)))
    given = {leaf.paths[0]: np.asarray(leaf.array) for leaf in _leaves(grads)}
    known = dict.fromkeys(path for leaf in leaves for path in leaf.paths)
    faults = [_unknown(path, list(known)) for path in given if path not in known]
    frozen = {id(leaf.array) for leaf in leaves if not leaf.is_trainable}
    pairs: dict[int, Pair] = {}
    for paths, array, _ in leaves:
        named = [path for path in paths if path in given]
        if not named or id(array) in frozen:
            continue
        if fault := _misfit(named, array, grad := given[named[0]]):
            faults.append(fault)
        elif earlier := pairs.get(id(array)):  # outside of a Module, each place has its own share of the gradient
            pairs[id(array)] = Pair(earlier.paths + paths, array, earlier.grad + grad)
        else:
            pairs[id(array)] = Pair(paths, array, grad)
    if faults:
        raise InvalidValueError(f"cannot apply the gradients: {'; '.join(faults)}", user_source())
    return list(pairs.values())


def _leaves(tree: Any) -> Iterator[Leaf]:
    parts, structure = flatten(tree, is_module)
    for keys, part in zip(structure.paths(), parts):
        if is_module(part):
            for p in parameters_of(part):
                yield Leaf([dotted((*keys, path)) for path in p.paths], p.array, p.is_trainable)
        else:
            is_trainable = is_inexact(part.dtype) if hasattr(part, "dtype") else isinstance(part, float | complex)
            yield Leaf([dotted(keys)], part, is_trainable)


def _unknown(path: str, known: list[str]) -> str:
    return f"the model has no parameter {path!r}{did_you_mean(path, known)}"


def _misfit(named: list[str], array: Any, grad: Any) -> str:
    if len(named) > 1:
        return f"{named[0]!r} and {named[1]!r} are one parameter, which takes one gradient"
    if not isinstance(array, np.ndarray) or (type(array) is np.ndarray and not array.flags.writeable):
        return f"{named[0]!r} cannot be updated in place, so make it a writable np.array"
    if grad.shape != array.shape:
        return f"{named[0]!r} has the shape {array.shape}, but its gradient has {grad.shape}"
    if array.dtype.kind == "c":
        return f"{named[0]!r} is complex, so keep its real and imaginary parts as two parameters"
    return "" if dtype_kind(grad.dtype) in "fiu" else f"the gradient of {named[0]!r} is {grad.dtype}"
