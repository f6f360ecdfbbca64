"""Layers that look up rows by their ids."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusetrace._transforms.derivatives import stop_gradient
from fusetrace.nn import _checks as checks
from fusetrace.nn import init
from fusetrace.nn._declarations import param
from fusetrace.nn._module import Module
from fusetrace.nn._precision import matmul, narrowed, widened


def _as_ids(user: object, given: ArrayLike) -> np.ndarray:
    ids: np.ndarray = checks.of_kind(user, "input", np.asarray(given), "iu", "integers").astype(np.int64)
    return ids


def row_ids(user: object, given: ArrayLike, rows: int) -> np.ndarray:
    """The input of a table as int64 ids, which must be from 0 to below `rows`."""
    ids = _as_ids(user, given)
    checks.positions(user, "the ids of its rows", ids, rows)
    return ids


def one_hot(tensor: ArrayLike, num_classes: int = -1) -> np.ndarray:
    """A new last axis, with a 1 at each id and zeros elsewhere. By default it is just long enough for the largest id.

    >>> one_hot(np.array([2, 0]), 3)
    array([[0, 0, 1],
           [1, 0, 0]])
    """
    ids = _as_ids("one_hot", tensor)
    count = ids.max(initial=0) + 1 if num_classes == -1 else checks.count("one_hot", "num_classes", num_classes)
    checks.positions("one_hot", "the classes", ids, count)
    hot: np.ndarray = ids[..., None] == np.arange(count)
    return hot.astype(np.int64)


class _Table(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None, dtype: DTypeLike) -> None:
        self.num_embeddings = checks.count(self, "num_embeddings", num_embeddings)
        self.embedding_dim = checks.count(self, "embedding_dim", embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise checks.refuse(self, f"has {num_embeddings} rows, so padding_idx cannot be {padding_idx}")
        self.padding_idx = None if padding_idx is None else int(padding_idx % num_embeddings)
        self.weight: np.ndarray = param((num_embeddings, embedding_dim), init.normal(), dtype)
        if padding_idx is not None:
            self.weight[padding_idx] = 0

    def _ids(self, input: ArrayLike) -> np.ndarray:
        return row_ids(self, input, self.weight.shape[0])


class Embedding(_Table):
    """The rows of `weight` that integers name. The row `padding_idx` starts as zeros and gets no gradient.

    >>> Embedding(10, 2, padding_idx=0)(np.array([0]))
    array([[0., 0.]], dtype=float32)

    A compiled step touches only the rows that were used, if the optimizer would leave the others as they are. So
    `sparse`, which asks PyTorch for that, changes nothing.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, dtype)

    def __call__(self, input: ArrayLike) -> np.ndarray:
        ids = self._ids(input)
        rows: np.ndarray = np.take(self.weight, ids, 0)
        if self.padding_idx is None:
            return rows
        return np.where(ids[..., None] == self.padding_idx, stop_gradient(rows), rows)

    def as_linear(self, input: ArrayLike) -> np.ndarray:
        """`input @ weight.T`, for a model whose output layer is its embedding. It keeps working after `quantize`."""
        return matmul(checks.shaped(self, "input", input, (..., self.weight.shape[1])), self.weight.T)


class EmbeddingBag(_Table):
    """The "sum", "mean" or "max" of the rows of each bag of ids. `padding_idx` is left out; an empty bag gives zeros.

    >>> bag = EmbeddingBag(3, 1, mode="sum").update({"weight": [[1.0], [10.0], [100.0]]})
    >>> bag(np.array([0, 1, 2, 2]), offsets=np.array([0, 2])).ravel()
    array([ 11., 200.], dtype=float32)

    `sparse` changes nothing, as for `Embedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.mode = checks.choice(self, "mode", mode, ("sum", "mean", "max"))
        self.include_last_offset = include_last_offset
        super().__init__(num_embeddings, embedding_dim, padding_idx, dtype)

    def __call__(
        self, input: ArrayLike, offsets: ArrayLike | None = None, per_sample_weights: ArrayLike | None = None
    ) -> np.ndarray:
        """`input` has a row for each bag, or one axis in which the bags start at `offsets`."""
        ids = self._ids(checks.shaped(self, "input", input, ("bags", "ids") if offsets is None else ("ids",)))
        rows = widened(np.take(self.weight, ids, 0))
        if per_sample_weights is not None:
            if self.mode != "sum":
                raise checks.refuse(self, "takes per_sample_weights only with mode='sum'")
            weights = checks.shaped(self, "per_sample_weights", per_sample_weights, ids.shape)
            rows = rows * weights.astype(rows.dtype)[..., None]
        is_counted = np.ones(ids.shape, bool) if self.padding_idx is None else ids != self.padding_idx
        combine, start = (np.maximum, -np.inf) if self.mode == "max" else (np.add, 0.0)
        if offsets is None:
            totals = combine.reduce(np.where(is_counted[..., None], rows, start), 1, initial=start)
            sizes = is_counted.sum(1)
        else:
            bags, count = self._bags(offsets, ids)
            totals, sizes = np.full((count + 1, rows.shape[1]), start, rows.dtype), np.zeros(count + 1, np.int64)
            bags = np.where(is_counted, bags, count)  # one more bag takes what is left out
            combine.at(totals, bags, rows)
            np.add.at(sizes, bags, 1)
            totals, sizes = totals[:count], sizes[:count]
        if self.mode == "mean":
            totals = totals / np.maximum(sizes, 1).astype(totals.dtype)[:, None]
        result: np.ndarray = narrowed(np.where(sizes[:, None] > 0, totals, 0), self.weight)
        return result

    def _bags(self, offsets: ArrayLike, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """The bag of each id, and the number of bags."""
        starts = checks.of_kind(self, "offsets", checks.shaped(self, "offsets", offsets, ("bags",)), "iu", "integers")
        are_in_order = (starts[:1] == 0).all() & (starts[1:] >= starts[:-1]).all() & (starts <= ids.shape[0]).all()
        checks.require(
            self, are_in_order, ValueError, "needs offsets that start at 0, never fall, and stay within the ids"
        )
        return np.searchsorted(starts, np.arange(ids.shape[0]), "right") - 1, starts.shape[0] - self.include_last_offset
