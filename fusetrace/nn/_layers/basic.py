"""Linear maps, embeddings, dropout and reshaping."""

import math
from typing import Any

import numpy as np

from fusetrace import random
from fusetrace._transforms.derivatives import stop_gradient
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


class Embedding(Module):
    """The rows of `weight` that integers name. The row `padding_idx` starts as zeros and gets no gradient.

    >>> Embedding(10, 2, padding_idx=0)(np.array([0]))
    array([[0., 0.]], dtype=float32)
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: Any = np.float32
    ) -> None:
        self.num_embeddings = checks.count(self, "num_embeddings", num_embeddings)
        self.embedding_dim = checks.count(self, "embedding_dim", embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise checks.refuse(self, f"has {num_embeddings} rows, so padding_idx cannot be {padding_idx}")
        self.padding_idx = None if padding_idx is None else int(padding_idx % num_embeddings)
        self.weight = param((num_embeddings, embedding_dim), init.normal(), dtype)
        if padding_idx is not None:
            self.weight[padding_idx] = 0

    def __call__(self, input: Any) -> Any:
        ids = checks.of_kind(self, "input", np.asarray(input), "iu", "integers").astype(np.int64)
        checks.positions(self, "the ids of its rows", ids, self.weight.shape[0])
        rows = np.take(self.weight, ids, 0)
        if self.padding_idx is None:
            return rows
        return np.where(ids[..., None] == self.padding_idx, stop_gradient(rows), rows)


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """If `training`, zero each element with probability `p`, and scale up the rest so that the mean stays."""
    p = checks.fraction("dropout", "p", p)
    if not training or p == 0:
        return input
    is_kept = random.random(input.shape, np.float32) >= p
    return stored(np.where(is_kept, input * (1 / (1 - p) if p < 1 else 0.0), 0), input, inplace)


class Dropout(Module):
    """`dropout` as a layer, which does nothing after `eval()`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = checks.fraction(self, "p", p), inplace

    def __call__(self, input: Any) -> Any:
        return dropout(input, self.p, self.training, self.inplace)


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
