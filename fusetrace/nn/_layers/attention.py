"""Attention, and the rotation that tells it positions."""

from typing import Any

import numpy as np

from fusetrace._transforms.derivatives import stop_gradient
from fusetrace.nn import _checks as checks
from fusetrace.nn import init
from fusetrace.nn._declarations import param
from fusetrace.nn._layers.basic import Linear, affine, dropout
from fusetrace.nn._module import Module
from fusetrace.nn._precision import matmul, mean_of, narrowed, widened


def _mask(user: object, name: str, mask: Any, *patterns: checks.Pattern) -> Any:
    return checks.of_kind(user, name, checks.shaped(user, name, mask, *patterns), "bf", "bools or floats")


def _future(queries: int, keys: int) -> Any:
    """True where a key comes after its query."""
    return np.arange(keys) > np.arange(queries)[:, None]


def _weights(query: Any, key: Any, scale: Any, masks: list[Any]) -> Any:
    """The softmax of the scores. A float mask is added to them, and a bool one hides those where it is True."""
    if isinstance(scale, np.generic):  # as `1 / np.sqrt(n)` is, which would make all that follows float64
        scale = scale.astype(np.result_type(widened(query).dtype, 1.0))
    scores = (widened(query) * scale) @ np.swapaxes(key, -1, -2)
    for mask in masks:
        scores = np.where(mask, -np.inf, scores) if mask.dtype == bool else scores + mask.astype(scores.dtype)
    # A query that may see no key gets zeros, since one NaN would reach every gradient.
    peak = stop_gradient(scores).max(-1, keepdims=True)
    is_blind = peak == -np.inf
    powers = np.exp(scores - np.where(is_blind, 0, peak))
    return narrowed(powers / np.where(is_blind, 1, powers.sum(-1, keepdims=True)), query)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, for arrays of shape (..., length, features).

    Here, unlike in `MultiheadAttention`, a bool mask is True where a key may be seen. `scale` is by default
    `features ** -0.5`. With `enable_gqa`, the axis before the length counts heads, and each head of `key` and `value`
    serves a group of neighbouring ones of `query`.

    >>> x = np.array([[1.0], [3.0]])
    >>> scaled_dot_product_attention(0 * x, x, x, is_causal=True).ravel()
    array([1., 2.])
    """
    user = "scaled_dot_product_attention"
    query = checks.shaped(user, "query", query, (..., "queries", "features"))
    key = checks.shaped(user, "key", key, (..., "keys", query.shape[-1]))
    value = checks.shaped(user, "value", value, (..., key.shape[-2], "features"))
    masks = [_future(query.shape[-2], key.shape[-2])] if is_causal else []
    if attn_mask is not None:
        mask = _mask(user, "attn_mask", attn_mask, (...,))
        masks.append(~mask if mask.dtype == bool else mask)
    if enable_gqa:
        query, key, value, *masks = _in_groups(user, query, key, value, masks)
    weights = _weights(query, key, query.shape[-1] ** -0.5 if scale is None else scale, masks)
    output = matmul(dropout(weights, dropout_p), value)
    if not enable_gqa:
        return output
    *batch, groups, heads, length, features = output.shape
    return output.reshape(*batch, groups * heads, length, features)


def _in_groups(
    user: str, query: np.ndarray, key: np.ndarray, value: np.ndarray, masks: list[np.ndarray]
) -> list[np.ndarray]:
    """All of these with their heads as (groups, heads of a group), so that the keys and values broadcast uncopied."""
    if min(query.ndim, key.ndim, value.ndim) < 3 or any(query.shape[-3] % x.shape[-3] for x in (key, value)):
        shapes = ", ".join(str(x.shape) for x in (query, key, value))
        raise checks.refuse(
            user, f"needs (..., heads, length, features), with a multiple of heads in query, not {shapes}"
        )
    heads = query.shape[-3]
    if key.shape[-3] != value.shape[-3]:
        key, value = (np.repeat(x, heads // x.shape[-3], -3) for x in (key, value))
    groups = key.shape[-3]

    def split(x: np.ndarray) -> np.ndarray:
        if x.ndim <= 2:
            return x
        is_shared = x.shape[-3:-2] == (1,)
        return x.reshape(*x.shape[:-3], *((1, 1) if is_shared else (groups, heads // groups)), *x.shape[-2:])

    return [split(query), key[..., None, :, :], value[..., None, :, :], *map(split, masks)]


class MultiheadAttention(Module):
    """Attention with `num_heads` heads, between projections of (length, batch, features), or of (length, features).

    >>> x = np.ones((5, 2, 8), np.float32)
    >>> output, weights = MultiheadAttention(8, 4)(x, x, x, is_causal=True)
    >>> output.shape, weights.shape
    ((5, 2, 8), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.embed_dim = width = checks.count(self, "embed_dim", embed_dim)
        self.num_heads = checks.count(self, "num_heads", num_heads)
        if width % num_heads:
            raise checks.refuse(self, f"cannot split an embed_dim of {width} into {num_heads} equal heads")
        self.kdim = width if kdim is None else checks.count(self, "kdim", kdim)
        self.vdim = width if vdim is None else checks.count(self, "vdim", vdim)
        self.head_dim, self.dropout = width // self.num_heads, checks.fraction(self, "dropout", dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        is_packed = self.kdim == self.vdim == width
        self.in_proj_weight = param((3 * width, width), init.xavier_uniform(), dtype) if is_packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else param((width, inputs), init.xavier_uniform(), dtype)
            for inputs in (width, self.kdim, self.vdim)
        )
        self.in_proj_bias = param(3 * width, 0, dtype) if bias else None
        self.bias_k, self.bias_v = (
            param((1, 1, width), init.xavier_normal(), dtype) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(width, width, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias[...] = 0

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """The output, and the weights, or None without `need_weights`.

        A bool mask hides keys where it is True, and a float one is added to the scores. `is_causal` hides
        the keys that come after each query, and needs no mask.
        """
        query, key, value = self._batch_first(query, key, value)
        masks = self._masks(query, key, key_padding_mask, attn_mask, is_causal)
        query, key, value = self._projected(query, key, value)
        key, value = self._extended(key, self.bias_k), self._extended(value, self.bias_v)
        if extra := (self.bias_k is not None) + self.add_zero_attn:
            masks = [np.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, extra)]) for mask in masks]
        weights = _weights(self._heads(query), self._heads(key), self.head_dim**-0.5, masks)
        weights = dropout(weights, self.dropout, self.training)
        output = self.out_proj(np.swapaxes(matmul(weights, self._heads(value)), -2, -3).reshape(query.shape))
        output = output if self.batch_first else np.swapaxes(output, 0, -2)
        return output, (mean_of(weights, -3) if average_attn_weights else weights) if need_weights else None

    def _batch_first(self, query: Any, key: Any, value: Any) -> list[Any]:
        """The inputs as (..., length, features), where the batch axis may be missing."""

        def layout(batch: tuple[Any, ...], length: Any, features: int) -> checks.Pattern:
            return (*batch, length, features) if self.batch_first else (length, *batch, features)

        width = self.embed_dim
        query = checks.shaped(self, "query", query, layout(("batch",), "length", width), ("length", width))
        batch, axis = (query.shape[:-2], -2) if self.batch_first else (query.shape[1:-1], 0)
        key = checks.shaped(self, "key", key, layout(batch, "length", self.kdim))
        value = checks.shaped(self, "value", value, layout(batch, key.shape[axis], self.vdim))
        return [np.swapaxes(x, axis, -2) for x in (query, key, value)]

    def _masks(self, query: Any, key: Any, padding: Any, attn_mask: Any, is_causal: bool) -> list[Any]:
        """Each mask, such that it broadcasts to (..., heads, queries, keys)."""
        batch, sizes = query.shape[:-2], (query.shape[-2], key.shape[-2])
        masks = [_future(*sizes)] if is_causal else []
        if padding is not None:
            masks.append(_mask(self, "key_padding_mask", padding, (*batch, sizes[1]))[..., None, None, :])
        if attn_mask is not None:
            mask = _mask(self, "attn_mask", attn_mask, sizes, ((batch[0] if batch else 1) * self.num_heads, *sizes))
            masks.append(mask if mask.ndim == 2 else mask.reshape(*batch, self.num_heads, *sizes))
        return masks

    def _projected(self, *inputs: Any) -> list[Any]:
        apart = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        weights = apart if self.in_proj_weight is None else np.split(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else np.split(self.in_proj_bias, 3)
        return list(map(affine, inputs, weights, biases))

    def _extended(self, x: Any, learned: Any) -> Any:
        """Keys or values, with the positions that `add_bias_kv` and `add_zero_attn` put at the end."""
        shape = (*x.shape[:-2], 1, self.embed_dim)
        extra = [] if learned is None else [np.broadcast_to(learned[0], shape)]
        if self.add_zero_attn:
            extra.append(np.zeros(shape, x.dtype))
        return np.concatenate([x, *extra], -2) if extra else x

    def _heads(self, x: Any) -> Any:
        return np.swapaxes(x.reshape(*x.shape[:-1], self.num_heads, self.head_dim), -2, -3)


class RotaryEmbedding(Module):
    """Turns pairs of the first `dim` features of (..., length, features) by angles that grow with the position.

    Pair `i` turns by `position * base ** (-2 * i / dim)`. It is features `i` and `i + dim // 2`, as in GPT-NeoX,
    or with `interleaved`, `2 * i` and `2 * i + 1`, as in GPT-J. There are no parameters.

    >>> RotaryEmbedding(2)(np.array([[1.0, 0.0]]), offset=1).round(4)
    array([[0.5403, 0.8415]])
    """

    def __init__(self, dim: int, base: float = 10000.0, interleaved: bool = False) -> None:
        self.dim, self.base, self.interleaved = checks.count(self, "dim", dim), float(base), interleaved
        if dim % 2 or base <= 0:
            raise checks.refuse(self, f"needs an even dim and a base above 0, not {dim} and {base}")

    def __call__(self, input: Any, offset: Any = 0) -> Any:
        """`offset` is the first position. Under `jit`, it is traced once it has changed."""
        x = checks.shaped(self, "input", input, (..., "length", "features"))
        checks.of_kind(self, "input", x, "f", "floats")
        if x.shape[-1] < self.dim:
            raise checks.refuse(self, f"turns {self.dim} features, and the input has the shape {x.shape}")
        positions = np.arange(x.shape[-2]) + checks.shaped(self, "offset", offset, ())
        # In float64, since a float32 angle at a far position is off by much more than the result's last bit.
        angles = positions[:, None] * self.base ** (np.arange(0, self.dim, 2) / -self.dim)
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        half, axis = self.dim // 2, -1 if self.interleaved else -2
        pairs = x[..., : self.dim].reshape(*x.shape[:-1], *((half, 2) if self.interleaved else (2, half)))
        a, b = np.unstack(pairs, axis=axis)
        turned = np.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(*x.shape[:-1], self.dim)
        return turned if x.shape[-1] == self.dim else np.concatenate([turned, x[..., self.dim :]], -1)
