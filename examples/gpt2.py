"""GPT-2 in plain float32 NumPy, with the real distilgpt2 weights, with and without `@ft.jit`.

    pip install '.[examples]'
    python examples/gpt2.py "The best way to predict the future is to"

The first run downloads 350 MB from Hugging Face.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fusetrace as ft

MODEL = "distilbert/distilgpt2"
Array = np.ndarray[Any, Any]
Weights = dict[str, Array]


def layer_norm(x: Array, w: Weights, name: str) -> Array:
    """Normalize each row, then scale and shift it."""
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return scaled * w[f"{name}.weight"] + w[f"{name}.bias"]


def linear(x: Array, w: Weights, name: str) -> Array:
    """A dense layer."""
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def gelu(x: Array) -> Array:
    """The tanh form of GELU, which GPT-2 was trained with."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attention(x: Array, w: Weights, name: str, heads: int) -> Array:
    """Causal self-attention."""
    length, width = x.shape
    parts = np.split(linear(x, w, f"{name}.c_attn"), 3, axis=-1)
    q, k, v = (part.reshape(length, heads, -1).swapaxes(0, 1) for part in parts)
    scores = q @ k.swapaxes(1, 2) / math.sqrt(width // heads)
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    e = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (e / e.sum(-1, keepdims=True)) @ v
    return linear(mixed.swapaxes(0, 1).reshape(length, width), w, f"{name}.c_proj")


def features(w: Weights, ids: Array, layers: int, heads: int) -> Array:
    """For each position, what the model makes of the tokens up to it."""
    x = w["wte.weight"][ids] + w["wpe.weight"][: ids.shape[0]]
    for n in range(layers):
        x += attention(layer_norm(x, w, f"h.{n}.ln_1"), w, f"h.{n}.attn", heads)
        hidden = gelu(linear(layer_norm(x, w, f"h.{n}.ln_2"), w, f"h.{n}.mlp.c_fc"))
        x += linear(hidden, w, f"h.{n}.mlp.c_proj")
    return layer_norm(x, w, "ln_f")


@ft.jit
def forward(w: Weights, ids: Array, layers: int, heads: int) -> Array:
    """For each position, the logits of the next token."""
    return features(w, ids, layers, heads) @ w["wte.weight"].T


def generate(model: Callable[[Array], Array], prompt: list[int], count: int, window: int) -> list[int]:
    """The likeliest next token, `count` times. A window of fixed length needs only one compilation."""
    tokens = list(prompt)
    for _ in range(count):
        recent = tokens[-window:]
        logits = model(np.pad(recent, (0, window - len(recent))))
        tokens.append(int(logits[len(recent) - 1].argmax()))
    return tokens


def best_time(model: Callable[[Array], Array], ids: Array) -> float:
    """The fastest of several calls, in milliseconds, once the other side's threads have gone idle."""
    time.sleep(0.5)
    times = []
    for _ in range(7):
        start = time.perf_counter()
        model(ids)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def load() -> tuple[Weights, dict[str, Any], Any]:
    """The weights, configuration and tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    return weights, config, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def main() -> None:
    """Continue a prompt both ways, and time a forward pass both ways."""
    parser = argparse.ArgumentParser(description="Run distilgpt2 on NumPy and on fusetrace.")
    parser.add_argument("prompt", nargs="?", default="The best way to predict the future is to")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--window", type=int, default=128, help="the length of each forward pass")
    options = parser.parse_args()

    w, config, tokenizer = load()
    sizes = config["n_layer"], config["n_head"]
    models = {
        "NumPy": lambda ids: forward.__wrapped__(w, ids, *sizes),
        "fusetrace": lambda ids: forward(w, ids, *sizes),
    }
    prompt = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
    tokens = {name: generate(model, prompt, options.tokens, options.window) for name, model in models.items()}
    for name, model in models.items():
        milliseconds = best_time(model, np.resize(prompt, options.window))
        print(f"{name:>9}: {milliseconds:6.1f} ms for {options.window} tokens  {tokenizer.decode(tokens[name])!r}")
    if tokens["NumPy"] != tokens["fusetrace"]:
        raise SystemExit("The tokens differ.")
    print("The tokens are the same.")


if __name__ == "__main__":
    main()
