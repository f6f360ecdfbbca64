"""The blocks that transformers repeat, and stacks of them."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fusetrace.nn import _checks as checks
from fusetrace.nn._layers.activations import gelu, relu
from fusetrace.nn._layers.attention import MultiheadAttention
from fusetrace.nn._layers.basic import Dropout, Linear
from fusetrace.nn._layers.normalization import LayerNorm
from fusetrace.nn._module import Module
from fusetrace.tracer.control_flow.frame import converted

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"relu": relu, "gelu": gelu}


Mask = ArrayLike | None


class _Layer(Module):
    """Attention and then two linear layers, each part with a residual and a LayerNorm."""

    _has_memory: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Any], Any] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype)
        if self._has_memory:
            self.multihead_attn = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
            )
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype) for _ in range(2))
        self.dropout, self.dropout1, self.dropout2 = (Dropout(dropout) for _ in range(3))
        if self._has_memory:
            self.norm3, self.dropout3 = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype), Dropout(dropout)
        if not callable(activation):
            activation = _ACTIVATIONS[checks.choice(self, "activation", activation, _ACTIVATIONS)]
        self.activation, self.norm_first = activation, norm_first

    def _feed_forward(self, x: np.ndarray) -> np.ndarray:
        y: np.ndarray = self.linear2(self.dropout(converted(self.activation)(self.linear1(x))))
        return y

    def _through(self, name: str, given: ArrayLike, *parts: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The input after each part in turn, of which the first has `norm1` and `dropout1`, and so on."""
        x: np.ndarray = checks.shaped(self, name, given, (..., "any", self.self_attn.embed_dim))
        for number, part in enumerate(parts, 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = x + dropout(part(norm(x))) if self.norm_first else norm(x + dropout(part(x)))
        return x


def _attending(
    attention: MultiheadAttention, memory: ArrayLike | None, mask: Mask, padding: Mask, is_causal: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Attention from an input to `memory`, or to itself."""

    def attend(x: np.ndarray) -> np.ndarray:
        source = x if memory is None else memory
        output: np.ndarray = attention(x, source, source, padding, False, mask, is_causal=is_causal)[0]
        return output

    return attend


class TransformerEncoderLayer(_Layer):
    """Self-attention and then two linear layers, each part with a residual and a LayerNorm after it, or before.

    `activation` is "relu", "gelu", a function or a module.

    >>> TransformerEncoderLayer(8, 2, 16, batch_first=True)(np.ones((3, 5, 8), np.float32)).shape
    (3, 5, 8)
    """

    _has_memory = False

    def __call__(
        self, src: ArrayLike, src_mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool = False
    ) -> np.ndarray:
        """The masks and `is_causal` are those of `MultiheadAttention`."""
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._through("src", src, attend, self._feed_forward)


class TransformerDecoderLayer(_Layer):
    """A `TransformerEncoderLayer` that also attends to `memory`, an encoder's output, after its self-attention.

    >>> TransformerDecoderLayer(8, 2, 16)(np.ones((5, 3, 8), np.float32), np.ones((7, 3, 8), np.float32)).shape
    (5, 3, 8)
    """

    _has_memory = True

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> np.ndarray:
        """The masks are those of `MultiheadAttention`, for each of the two."""
        to_itself = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        return self._through("tgt", tgt, to_itself, to_memory, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not isinstance(layer, Module):
            raise checks.refuse(self, f"takes a layer to copy, not {layer!r}")
        self.num_layers = checks.count(self, "num_layers", num_layers)
        self.layers, self.norm = [copy.deepcopy(layer) for _ in range(num_layers)], norm

    def _through(self, x: ArrayLike, *others: object) -> np.ndarray:
        for layer in self.layers:
            x = layer(x, *others)
        return np.asarray(x if self.norm is None else self.norm(x))


class TransformerEncoder(_Stack):
    """`num_layers` copies of a layer, which all start with its weights, and then `norm` if there is one.

    >>> encoder = TransformerEncoder(TransformerEncoderLayer(8, 2, 16), 3)
    >>> encoder.parameter_paths()[0]
    'layers.0.linear1.bias'

    The last two options steer PyTorch's nested tensors, and change nothing here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def __call__(
        self, src: ArrayLike, mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool | None = None
    ) -> np.ndarray:
        """Each layer gets the masks."""
        return self._through(src, mask, src_key_padding_mask, bool(is_causal))


class TransformerDecoder(_Stack):
    """As `TransformerEncoder`, for a `TransformerDecoderLayer`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> np.ndarray:
        """Each layer gets `memory` and the masks."""
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._through(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)
