"""Limits the size of gradients."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fusetrace.ir.errors import InvalidTypeError
from fusetrace.ir.types import is_float
from fusetrace.optim._checks import number
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trees.structure import flatten, flatten_for_user, unflatten

T = TypeVar("T")


def clip_grad_norm(grads: T, max_norm: float) -> tuple[T, Any]:
    """The gradients, scaled together so that their Euclidean norm is at most `max_norm`, and the norm that they had.

    >>> clipped, norm = clip_grad_norm({"w": np.array([3.0, 4.0])}, 1.0)
    >>> clipped["w"].round(3), float(norm)
    (array([0.6, 0.8]), 5.0)
    """
    floats = [x for x in map(np.asarray, flatten_for_user(grads)[0]) if is_float(x.dtype)]
    squares = [np.square(x.astype(np.promote_types(x.dtype, np.float32), copy=False)).sum() for x in floats]
    norm = np.sqrt(sum(squares, np.float32(0)))
    scale = np.minimum(number("max_norm", max_norm) / (norm + 1e-6), 1)
    return _each_float(lambda x: x * scale, grads), norm


def clip_grad_value(grads: T, clip_value: float) -> T:
    """The gradients, with each element brought within `clip_value` of 0.

    >>> clip_grad_value([np.array([-3.0, 0.5])], 1.0)
    [array([-1. ,  0.5])]
    """
    limit = number("clip_value", clip_value)
    return _each_float(lambda x: np.clip(x, -limit, limit), grads)


def _each_float(function: Callable[[Any], Any], tree: T) -> T:
    leaves, structure = flatten(tree)
    arrays = list(map(np.asarray, leaves))
    if any(x.dtype.kind == "c" for x in arrays):
        raise InvalidTypeError("cannot clip a complex gradient: clip its real and imaginary parts", user_source())
    changed = [np.asarray(function(x), x.dtype) if is_float(x.dtype) else x for x in arrays]
    return unflatten(structure, changed)  # type: ignore[no-any-return]
