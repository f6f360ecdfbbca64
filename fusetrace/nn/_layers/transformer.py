"""The block that transformers repeat."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace.nn import _checks as checks
from fusetrace.nn._layers.activations import gelu, relu
from fusetrace.nn._layers.attention import MultiheadAttention
from fusetrace.nn._layers.basic import Dropout, Linear
from fusetrace.nn._layers.normalization import LayerNorm
from fusetrace.nn._module import Module

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"relu": relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    """Self-attention and then two linear layers, each part with a residual and a LayerNorm after it, or before.

    `activation` is "relu", "gelu", a function or a module.

    >>> TransformerEncoderLayer(8, 2, 16, batch_first=True)(np.ones((3, 5, 8), np.float32)).shape
    (3, 5, 8)
    """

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
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype) for _ in range(2))
        self.dropout, self.dropout1, self.dropout2 = (Dropout(dropout) for _ in range(3))
        if not callable(activation):
            activation = _ACTIVATIONS[checks.choice(self, "activation", activation, _ACTIVATIONS)]
        self.activation, self.norm_first = activation, norm_first

    def __call__(
        self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Any:
        """The masks and `is_causal` are those of `MultiheadAttention`."""

        def attend(x: Any) -> Any:
            output, _ = self.self_attn(
                x, x, x, src_key_padding_mask, need_weights=False, attn_mask=src_mask, is_causal=is_causal
            )
            return self.dropout1(output)

        def feed_forward(x: Any) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x = checks.shaped(self, "src", src, (..., "any", self.self_attn.embed_dim))
        for part, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x
