"""SmolLM2-135M-Instruct in plain NumPy, from its published bfloat16 weights, with a cache and top-k and top-p sampling.

    pip install '.[examples]'
    python examples/smollm.py "Why is the sky blue?"

The first run downloads 270 MB from Hugging Face. It also checks the likeliest tokens against NumPy's in float32.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import fusetrace as ft

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TOP_K = 40
Array = np.ndarray
Position = int | np.int64  # as a NumPy integer it is traced from the first call on
Step = Callable[[Array, Position, Array], Array]


class Int8(NamedTuple):
    """A matrix as bytes, with a scale for each row."""

    levels: Array
    scales: Array

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """The nearest to `matrix`."""
        scales = np.abs(wide := matrix.astype(np.float32)).max(1, keepdims=True) / 127
        return cls(np.rint(wide / np.where(scales == 0, 1, scales)).astype(np.int8), scales)


def widened(weight: Array | Int8, rows: Array | slice = slice(None)) -> Array:
    """A weight, or some of its rows, as float32. Compiled code widens each element only as it reads it."""
    if isinstance(weight, Int8):
        return weight.levels[rows] * weight.scales[rows]
    return weight[rows].astype(np.float32, copy=False)


@dataclass
class Model:
    """A model of the Llama family whose output layer is its embedding."""

    w: dict[str, Array | Int8]
    layers: int
    heads: int
    cached_heads: int  # each serves a group of the others
    head_size: int
    epsilon: float
    rotation_base: float
    stop: int  # the token that ends an answer

    def in_int8(self) -> Self:
        """The same model with a byte for each weight of its matrices."""
        return replace(self, w={name: Int8.of(x) if x.ndim == 2 else x for name, x in self.w.items()})

    def in_float32(self) -> Self:
        """The same model with wide weights, on which NumPy is fastest."""
        return replace(self, w={name: widened(x) for name, x in self.w.items()})

    def new_cache(self, length: int) -> Array:
        """Room for each layer's keys and values of so many tokens."""
        return np.zeros((self.layers, 2, self.cached_heads, length, self.head_size), np.float32)

    def __call__(self, ids: Array, position: Position, cache: Array) -> Array:
        """The logits of the token after `ids`, which join the `position` tokens that the cache holds."""
        places = position + np.arange(ids.shape[0])
        angles = places[:, None] * self.rotation_base ** (np.arange(0, self.head_size, 2) / -self.head_size)
        turns = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        x = widened(self.w["embed_tokens"], ids)
        for n in range(self.layers):
            layer = f"layers.{n}."
            x = x + self.attention(
                self.norm(x, layer + "input_layernorm"), layer + "self_attn.", turns, position, cache[n]
            )
            h = self.norm(x, layer + "post_attention_layernorm")
            gate, up = self.linear(h, layer + "mlp.gate_proj"), self.linear(h, layer + "mlp.up_proj")
            x = x + self.linear(gate / (1 + np.exp(-gate)) * up, layer + "mlp.down_proj")
        return self.linear(self.norm(x[-1], "norm"), "embed_tokens")

    def linear(self, x: Array, name: str) -> Array:
        """A dense layer."""
        return x @ widened(self.w[name]).T

    def norm(self, x: Array, name: str) -> Array:
        """Each row over its root mean square, and scaled."""
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * widened(self.w[name])

    def attention(self, x: Array, name: str, turns: tuple[Array, Array], position: Position, cache: Array) -> Array:
        """Causal attention to the new tokens and to those in the cache."""
        count, end = x.shape[0], position + x.shape[0]
        q, k, v = (
            self.linear(x, f"{name}{part}_proj").reshape(count, -1, self.head_size).swapaxes(0, 1) for part in "qkv"
        )
        cache[0, :, position:end], cache[1, :, position:end] = rotated(k, *turns), v
        keys, values = cache[:, :, None, :end]
        q = rotated(q, *turns).reshape(self.cached_heads, -1, count, self.head_size) * self.head_size**-0.5
        is_seen = np.arange(keys.shape[2]) <= position + np.arange(count)[:, None]
        scores = np.where(is_seen, q @ keys.mT, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (e / e.sum(-1, keepdims=True)) @ values
        return self.linear(
            mixed.reshape(self.heads, count, self.head_size).swapaxes(0, 1).reshape(count, self.heads * self.head_size),
            f"{name}o_proj",
        )


def rotated(x: Array, cos: Array, sin: Array) -> Array:
    """Pairs of features, turned by angles that tell their position."""
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def sample(logits: Array, temperature: float, top_p: float, fraction: float) -> np.intp:
    """A token from the likeliest `TOP_K`, and among those from the fewest that are `top_p` of their probability.

    `fraction` is a random number from 0 to 1. At a temperature of 0, the likeliest token always wins.
    """
    best = np.argpartition(logits, -TOP_K)[-TOP_K:]
    best = best[np.argsort(-logits[best])]
    odds = np.exp((logits[best] - logits[best[0]]) / np.maximum(temperature, 1e-9))
    totals = np.cumsum(odds)
    kept = np.where(totals - odds < top_p * totals[-1], totals, totals[0]).max()
    return best[np.searchsorted(totals, fraction * kept)]


def generate(step: Step, cache: Array, prompt: Sequence[int], choose: Callable[[Array], int]) -> Iterator[int]:
    """The tokens after `prompt`, until the cache is full."""
    ids, position = np.array(prompt), 0
    while position + len(ids) <= cache.shape[3]:
        token = int(choose(step(ids, np.int64(position), cache)))
        yield token
        ids, position = np.array([token]), position + len(ids)


def load() -> tuple[Model, Any]:
    """The published model and its tokenizer."""
    import ml_dtypes  # noqa: F401 (it tells NumPy of bfloat16, which the file has)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("model.").removesuffix(".weight"): array for name, array in stored.items()}
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    heads = config["num_attention_heads"]
    sizes = config["num_hidden_layers"], heads, config["num_key_value_heads"], config["hidden_size"] // heads
    model = Model(weights, *sizes, config["rms_norm_eps"], config["rope_theta"], config["eos_token_id"])
    return model, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def main() -> None:
    """Answer a question, and compare the likeliest answer with NumPy's."""
    parser = argparse.ArgumentParser(description="Run SmolLM2-135M-Instruct.")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--top-p", type=float, default=0.9)
    options = parser.parse_args()

    model, tokenizer = load()
    prompt, rng = tokenizer.encode(CHAT.format(options.prompt)).ids, np.random.default_rng()
    compiled, cache = ft.jit(model), model.new_cache(len(prompt) + options.tokens - 1)

    def answer(step: Step, choose: Callable[[Array], int]) -> list[int]:
        return list(itertools.takewhile(model.stop.__ne__, generate(step, cache, prompt, choose)))

    print(
        tokenizer.decode(answer(compiled, lambda x: sample(x, options.temperature, options.top_p, rng.random()))), "\n"
    )
    likeliest = []
    for name, step in {"fusetrace, bfloat16": compiled, "NumPy, float32": model.in_float32()}.items():
        start = time.perf_counter()
        likeliest.append(answer(step, np.argmax))
        print(f"{name:>19}: {len(likeliest[-1]) / (time.perf_counter() - start):.0f} tokens a second")
    if likeliest[0] != likeliest[1]:
        raise SystemExit("The likeliest tokens differ.")
    print(f"The {len(likeliest[0])} likeliest tokens are the same, from {compiled.cache_info().traces} traces.")


if __name__ == "__main__":
    main()
