"""Linear maps, dropout and reshaping."""

import math
from typing import Any

import numpy as np

from fusetrace import random
from fusetrace.nn import _checks as checks
from fusetrace.nn import init
from fusetrace.nn._declarations import param
from fusetrace.nn._layers.activations import stored
from fusetrace.nn._module import Module
from fusetrace.nn._precision import matmul


def affine(x: Any, weight: Any, bias: Any) -> Any:
    """The last axis of `x` through a weight of shape (outputs, inputs), plus a bias if there is one."""
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T) + bias


class Linear(Module):
    """`x @ weight.T + bias`, along the last axis.

    >>> Linear(3, 2)(np.ones((5, 3), np.float32)).shape
    (5, 2)
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = np.float32) -> None:
        self.in_features = checks.count(self, "in_features", in_features)
        self.out_features = checks.count(self, "out_features", out_features)
        start = init.uniform(-(in_features**-0.5), in_features**-0.5)
        self.weight = param((out_features, in_features), start, dtype)
        self.bias = param(out_features, start, dtype) if bias else None

    def __call__(self, input: Any) -> Any:
        return affine(checks.shaped(self, "input", input, (..., self.weight.shape[1])), self.weight, self.bias)


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """If `training`, zero each element with probability `p`, and scale up the rest so that the mean stays."""
    p = checks.fraction("dropout", "p", p)
    if not training or p == 0:
        return input
    is_kept = random.random(input.shape, np.float32) >= p
    return stored(_thinned(input, is_kept, p), input, inplace)


def _thinned(x: np.ndarray, is_kept: np.ndarray, p: float) -> np.ndarray:
    return np.where(is_kept, x * (1 / (1 - p) if p < 1 else 0.0), 0)


class Dropout(Module):
    """`dropout` as a layer, which does nothing after `eval()`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = checks.fraction(self, "p", p), inplace

    def __call__(self, input: Any) -> Any:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    """Dropout of whole channels, for (batch, channels, height, width) or (batch, channels, length)."""

    def __call__(self, input: np.ndarray) -> np.ndarray:
        x: np.ndarray = checks.shaped(
            self, "input", input, ("batch", "channels", "height", "width"), ("batch", "channels", "length")
        )
        if not self.training or self.p == 0:
            return input
        is_kept = random.random((*x.shape[:2], *[1] * (x.ndim - 2)), np.float32) >= self.p
        dropped: np.ndarray = stored(_thinned(x, is_kept, self.p), input, self.inplace)
        return dropped


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`, both included.

    >>> Flatten()(np.ones((2, 3, 4))).shape
    (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def __call__(self, input: Any) -> Any:
        x = checks.shaped(self, "input", input, (...,))
        shape = x.shape or (1,)
        first, last = (dim + len(shape) if dim < 0 else dim for dim in (self.start_dim, self.end_dim))
        if not 0 <= first <= last < len(shape):
            raise checks.refuse(self, f"cannot join axes {self.start_dim} to {self.end_dim} of the shape {x.shape}")
        return x.reshape(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


class Identity(Module):
    """Returns its input. It stands in for a layer that is left out, and so takes any arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, input: Any) -> Any:
        return input
