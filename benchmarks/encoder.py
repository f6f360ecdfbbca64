"""all-MiniLM-L6-v2 in plain NumPy, compiled once for every batch and length, against ONNX Runtime in float32."""

import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from contestants import typical_seconds
from scipy.special import erf

import fusetrace as ft

LAYERS, HEADS, EPSILON = 6, 12, 1e-12
SHAPES = [(1, 8), (1, 32), (32, 128)]
Weights = dict[str, np.ndarray]


def linear(x: np.ndarray, w: Weights, name: str) -> np.ndarray:
    """A dense layer."""
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def layer_norm(x: np.ndarray, w: Weights, name: str) -> np.ndarray:
    """Normalize each row, then scale and shift it."""
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + EPSILON)
    return scaled * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]


def attention(x: np.ndarray, mask: np.ndarray, w: Weights, name: str) -> np.ndarray:
    """Self-attention to the tokens at which `mask` is 1."""
    batch, length, width = x.shape
    q, k, v = (
        linear(x, w, f"{name}.{part}").reshape(batch, length, HEADS, width // HEADS).swapaxes(1, 2)
        for part in ("query", "key", "value")
    )
    scores = np.where(mask[:, None, None] == 1, q @ k.swapaxes(2, 3) / math.sqrt(width // HEADS), -np.inf)
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return (e / e.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(batch, length, width)


def encode(w: Weights, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The last hidden state of each token."""
    x = w["embeddings.word_embeddings.weight"][ids] + w["embeddings.token_type_embeddings.weight"][0]
    x = layer_norm(x + w["embeddings.position_embeddings.weight"][: ids.shape[1]], w, "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        mixed = attention(x, mask, w, f"{layer}.attention.self")
        x = layer_norm(x + linear(mixed, w, f"{layer}.attention.output.dense"), w, f"{layer}.attention.output")
        h = linear(x, w, f"{layer}.intermediate.dense")
        h = 0.5 * h * (1 + erf(h * math.sqrt(0.5)))
        x = layer_norm(x + linear(h, w, f"{layer}.output.dense"), w, f"{layer}.output")
    return x


def load() -> tuple[Weights, Callable[[np.ndarray, np.ndarray], Any]]:
    """The published weights, and ONNX Runtime's function of the ids and the mask."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)

    def run(ids: np.ndarray, mask: np.ndarray) -> Any:
        return session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]

    return weights, run


def main() -> None:
    """Print a row for each shape. The two take turns, with a pause in which the other's threads stop spinning."""
    w, theirs = load()
    ours = ft.jit(lambda ids, mask: encode(w, ids, mask), shapeless=True)
    ours(*np.ones((2, 3, 5), np.int64))
    print("| Batch x length | ONNX Runtime | fusetrace | Speed-up |\n|---|--:|--:|--:|")
    for shape in SHAPES:
        ids, mask = np.random.default_rng(0).integers(1000, 30000, shape), np.ones(shape, np.int64)
        np.testing.assert_allclose(ours(ids, mask), theirs(ids, mask), atol=1e-4)
        best = [math.inf, math.inf]
        for side in (0, 1) * 3:
            time.sleep(0.3)
            call = functools.partial((theirs, ours)[side], ids, mask)
            best[side] = min(best[side], typical_seconds(call))
        print(
            f"| {shape[0]} x {shape[1]} | {best[0] * 1e3:.2f} ms | {best[1] * 1e3:.2f} ms | {best[0] / best[1]:.2f}x |"
        )
    if ours.cache_info().traces != 1:
        raise SystemExit(f"It compiled again, because {ours.cache_info().last_retrace}.")


if __name__ == "__main__":
    main()
