"""Layers whose weights take 8 or 4 bits. They are plain NumPy, which compiled code reads at that width."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusetrace._parameters.paths import replace_arrays
from fusetrace.ir.errors import TracingError
from fusetrace.nn import _checks as checks
from fusetrace.nn import init
from fusetrace.nn._declarations import param
from fusetrace.nn._layers.basic import Linear
from fusetrace.nn._layers.embedding import Embedding, row_ids
from fusetrace.nn._module import Module
from fusetrace.nn._precision import widened
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active

M = TypeVar("M", bound=Module)
_Initializer = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
_BLOCK_SIZE = 2**20  # elements that are rounded at once, which bounds the floats in memory


class _Matrix(NamedTuple):
    """Each group of a row is `levels * scale + bias`. With 4 bits, its first half is in the bytes' low bits."""

    weight: np.ndarray  # uint8[rows, groups, bytes]
    scales: np.ndarray  # [rows, groups], in the dtype of the original
    biases: np.ndarray


def _from_weight(user: object, weight: np.ndarray, group_size: int, bits: int) -> _Matrix:
    """The nearest matrix to `weight`."""
    _check_format(user, weight.shape[1], group_size, bits)
    return _joined([_rounded(user, weight[rows], group_size, bits) for rows in _blocks(*weight.shape)])


def _drawn(
    user: object, shape: tuple[int, int], start: _Initializer, dtype: DTypeLike, group_size: int, bits: int
) -> _Matrix:
    """A random matrix, which never exists in floats as a whole."""
    _check_format(user, shape[1], group_size, bits)
    blocks = (start((rows.stop - rows.start, shape[1]), dtype) for rows in _blocks(*shape))
    return _joined([_rounded(user, block, group_size, bits) for block in blocks])


def _check_format(user: object, columns: int, group_size: int, bits: int) -> None:
    if bits not in (4, 8):
        raise checks.refuse(user, f"takes 4 or 8 bits, not {bits!r}")
    if checks.count(user, "group_size", group_size) % 2 or columns % group_size:
        raise checks.refuse(user, f"needs an even group_size that divides the {columns} columns, not {group_size}")


def _blocks(rows: int, columns: int) -> list[slice]:
    step = max(_BLOCK_SIZE // columns, 1)
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def _joined(blocks: list[_Matrix]) -> _Matrix:
    return _Matrix(*map(np.concatenate, zip(*blocks)))


def _rounded(user: object, block: np.ndarray, group_size: int, bits: int) -> _Matrix:
    groups, top = widened(block).reshape(len(block), -1, group_size), 2**bits - 1
    biases, highest = groups.min(-1), groups.max(-1)
    if not (np.isfinite(biases).all() and np.isfinite(highest).all()):
        raise checks.refuse(user, "cannot take a weight that is not finite")
    scales = (highest / top - biases / top).astype(block.dtype)
    steps = groups - biases[..., None]
    steps /= np.where(scales == 0, 1, widened(scales))[..., None]
    levels = np.rint(steps, out=steps).clip(0, top, out=steps).astype(np.uint8)
    packed = levels if bits == 8 else levels[..., : group_size // 2] | (levels[..., group_size // 2 :] << 4)
    return _Matrix(packed, scales, biases.astype(block.dtype))


class _Quantized(Module):
    def _hold(self, matrix: _Matrix, group_size: int, bits: int) -> None:
        self.group_size, self.bits = group_size, bits
        self.weight, self.scales, self.biases = matrix
        self._buffers = _Matrix._fields

    def _scaled(self, packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Groups of weights, still without their biases."""
        levels = packed if self.bits == 8 else np.concatenate([packed & 15, packed >> 4], -1)
        scaled: np.ndarray = levels * widened(scales)[..., None]
        return scaled

    def _times(self, input: ArrayLike) -> np.ndarray:
        """`input @ matrix.T`. The biases are a small product of their own, which keeps them out of the long sums."""
        rows, groups = self.scales.shape
        given = checks.shaped(self, "input", input, (..., groups * self.group_size))
        x = widened(given)
        y = x @ self._scaled(self.weight, self.scales).reshape(rows, groups * self.group_size).T
        y = y + x.reshape(*x.shape[:-1], groups, self.group_size).sum(-1) @ widened(self.biases).T
        result: np.ndarray = y.astype(np.result_type(given.dtype, self.scales.dtype), copy=False)
        return result


class QuantizedLinear(_Quantized):
    """A frozen `Linear` whose weight has `bits` for each element, and a scale and a bias for each group of a row."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        group_size: int = 32,
        bits: int = 8,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.out_features = checks.count(self, "out_features", out_features)
        self.in_features = checks.count(self, "in_features", in_features)
        start = init.uniform(-(in_features**-0.5), in_features**-0.5)
        self._hold(_drawn(self, (out_features, in_features), start, dtype, group_size, bits), group_size, bits)
        self.bias: np.ndarray | None = param(out_features, start, dtype) if bias else None
        self.freeze()

    @classmethod
    def from_linear(cls, layer: Linear, group_size: int = 32, bits: int = 8) -> Self:
        """The nearest to `layer`."""
        return cls._of(layer, _from_weight(cls.__name__, layer.weight, group_size, bits), group_size, bits)

    @classmethod
    def _of(cls, layer: Linear, matrix: _Matrix, group_size: int, bits: int) -> Self:
        new = cls.__new__(cls)
        new.out_features, new.in_features = layer.weight.shape
        new._hold(matrix, group_size, bits)
        new.bias = layer.bias
        return new.freeze().train(layer.training)

    def __call__(self, input: ArrayLike) -> np.ndarray:
        return self._times(input) if self.bias is None else self._times(input) + self.bias


class QuantizedEmbedding(_Quantized):
    """An `Embedding` whose table is stored as the weight of a `QuantizedLinear` is."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        group_size: int = 32,
        bits: int = 8,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_embeddings = checks.count(self, "num_embeddings", num_embeddings)
        self.embedding_dim = checks.count(self, "embedding_dim", embedding_dim)
        shape = (num_embeddings, embedding_dim)
        self._hold(_drawn(self, shape, init.normal(), dtype, group_size, bits), group_size, bits)

    @classmethod
    def from_embedding(cls, layer: Embedding, group_size: int = 32, bits: int = 8) -> Self:
        """The nearest to `layer`."""
        return cls._of(layer, _from_weight(cls.__name__, layer.weight, group_size, bits), group_size, bits)

    @classmethod
    def _of(cls, layer: Embedding, matrix: _Matrix, group_size: int, bits: int) -> Self:
        new = cls.__new__(cls)
        new.num_embeddings, new.embedding_dim = layer.weight.shape
        new._hold(matrix, group_size, bits)
        return new.train(layer.training)

    def __call__(self, input: ArrayLike) -> np.ndarray:
        ids = row_ids(self, input, self.num_embeddings)
        packed, scales, biases = (np.take(x, ids, 0) for x in (self.weight, self.scales, self.biases))
        rows: np.ndarray = self._scaled(packed, scales) + widened(biases)[..., None]
        return rows.reshape(*ids.shape, self.embedding_dim).astype(scales.dtype, copy=False)

    def as_linear(self, input: ArrayLike) -> np.ndarray:
        """`input @ table.T`, for a model whose output layer is its embedding."""
        return self._times(input)


def quantize(
    model: M, bits: int = 8, group_size: int = 32, class_predicate: Callable[[str, Module], object] | None = None
) -> M:
    """Replace each `Linear` and `Embedding` in `model` by a quantized one, or those that `class_predicate` accepts.

    >>> from fusetrace import nn
    >>> quantize(nn.Sequential(nn.Linear(64, 3)), bits=4).parameters()["0"]["weight"].shape
    (3, 2, 16)

    The predicate takes a layer's path and the layer. Tied weights stay tied, and subclasses stay as they are. If one
    layer cannot be quantized, none is. To load a quantized model's file, quantize a new model and load into that.
    A new layer's `weight` holds packed bytes, so use `embedding.as_linear(x)` in place of `x @ embedding.weight.T`.
    """
    if active():
        raise TracingError("nn.quantize changes a model's layers. Call it outside of traced functions.", user_source())
    if not isinstance(model, Module) or type(model) in (Linear, Embedding):
        advice = "For a layer alone, use QuantizedLinear.from_linear or QuantizedEmbedding.from_embedding."
        raise checks.refuse("quantize", f"takes a Module that holds layers, not {type(model).__name__}. {advice}")
    matrices: dict[int, _Matrix] = {}
    new: dict[int, object] = {}
    for path, layer in model.named_modules():
        if type(layer) not in (Linear, Embedding) or (class_predicate and not class_predicate(path, layer)):
            continue
        assert isinstance(layer, Linear | Embedding)
        if id(layer.weight) not in matrices:
            matrices[id(layer.weight)] = _from_weight(f"quantizing {path!r}", layer.weight, group_size, bits)
        if isinstance(layer, Linear):
            new[id(layer)] = QuantizedLinear._of(layer, matrices[id(layer.weight)], group_size, bits)
        else:
            new[id(layer)] = QuantizedEmbedding._of(layer, matrices[id(layer.weight)], group_size, bits)
    replace_arrays(model, new)
    return model
