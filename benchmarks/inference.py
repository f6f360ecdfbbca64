"""What running a language model needs: narrow weights, attention, sampling, embeddings, and decoding from C."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contestants import seconds
from ml_dtypes import bfloat16
from programs import noise

import fusetrace as ft
from fusetrace import nn, optim

ROWS, WIDTH, TOKENS = 49_152, 1_536, 4_096
Call = Callable[[], object]


def compared(theirs: Call, ours: Call) -> str:
    """Two times and their ratio. The two take turns, with a pause in which the other's threads stop spinning."""
    best = [np.inf, np.inf]
    for side in (0, 1) * 5:
        time.sleep(0.1)
        best[side] = min(best[side], *[seconds((theirs, ours)[side]) for _ in range(3)])
    return f"{best[0] * 1e3:.2f} | {best[1] * 1e3:.2f} | {best[0] / best[1]:.2f}x"


def narrow_products() -> None:
    """One row, and 64, times weights of each width, against our own product with float32 ones."""
    wide, scales = noise(ROWS, WIDTH), noise(ROWS, WIDTH // 32, 1)
    levels = (wide * 30).astype(np.int8)
    nibbles = levels.view(np.uint8)[:, ::2].reshape(ROWS, -1, 16).copy()
    kinds = {
        "float16": ([wide.astype(np.float16)], lambda w: w.astype(np.float32)),
        "bfloat16": ([wide.astype(bfloat16)], lambda w: w.astype(np.float32)),
        "int8, a scale a row": ([levels, scales[:, 0].copy()], np.multiply),
        "int8 in blocks of 32": ([levels.reshape(ROWS, -1, 32), scales], lambda q, s: (q * s).reshape(ROWS, WIDTH)),
        "int4 in blocks of 32": (
            [nibbles, scales],
            lambda q, s: ((np.concatenate([q & 15, q >> 4], -1).astype(np.int8) - 8) * s).reshape(ROWS, WIDTH),
        ),
    }
    reference = ft.jit(lambda x, w: x @ w.T)
    for name, (stored, widen) in kinds.items():
        ours = ft.jit(lambda x, stored, widen=widen: x @ widen(*stored).T)
        for x in (noise(1, WIDTH), noise(64, WIDTH)):
            wanted = x @ widen(*stored).T
            np.testing.assert_allclose(ours(x, stored), wanted, atol=1e-5 * abs(wanted).max())
            figures = compared(partial(reference, x, wide), partial(ours, x, stored))
            print(f"| {name}, {len(x)} x {WIDTH} x {ROWS} | our float32 | {figures} |")


def attention() -> None:
    """Causal attention over 8 heads of 64, written out in NumPy, and its gradient."""

    def causal(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        scores = np.where(np.tri(TOKENS, dtype=bool), q @ k.mT * 0.125, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True) @ v

    arrays = list(noise(3, 1, 8, TOKENS, 64))
    plain, tracked = ([torch.from_numpy(x).requires_grad_(flag) for x in arrays] for flag in (False, True))
    fused = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    cases = {
        "causal attention": (lambda: fused(*plain), causal),
        "its gradient": (
            lambda: torch.stack(torch.autograd.grad(fused(*tracked).square().sum(), tracked)),
            ft.grad(lambda *xs: np.square(causal(*xs)).sum(), (0, 1, 2)),
        ),
    }
    for name, (theirs, function) in cases.items():
        ours, planned = partial(ft.jit(function), *arrays), ft.lower(function, *arrays).peak_bytes
        np.testing.assert_allclose(ours(), theirs(), atol=1e-3)
        print(f"| {name}, {TOKENS} tokens, in {planned / 1e6:.0f} MB | PyTorch | {compared(theirs, ours)} |")


def top_k() -> None:
    """The largest 50 logits."""

    def largest(x: np.ndarray) -> np.ndarray:
        return np.sort(x[np.argpartition(x, -50)[-50:]])

    theirs, ours = (partial(f, noise(ROWS)) for f in (largest, ft.jit(largest)))
    np.testing.assert_array_equal(ours(), theirs())
    print(f"| top 50 of {ROWS} | NumPy | {compared(theirs, ours)} |")


def embedding_step() -> None:
    """SGD on a table of a million rows, against PyTorch's sparse gradient."""
    ids, table = np.random.default_rng(0).integers(0, 10**6, TOKENS), torch.nn.Embedding(10**6, 64, sparse=True)
    model = nn.Embedding(10**6, 64).update({"weight": table.weight.detach().numpy()})
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    ours = partial(model.train_step(optim.SGD(lr=0.1), lambda model, ids: np.square(model(ids)).sum()), ids)

    def theirs() -> None:
        optimizer.zero_grad()
        table(torch.from_numpy(ids)).square().sum().backward()
        optimizer.step()

    theirs(), ours()
    np.testing.assert_allclose(model.weight[ids], table.weight.detach()[ids], atol=1e-6)
    print(f"| embedding step, {TOKENS} of 1,000,000 rows | PyTorch | {compared(theirs, ours)} |")


def decoding() -> None:
    """SmolLM2-135M in int8 from C, against what memory allows: a plain sum of as many bytes as its weights have."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import smollm_library

    model, vocabulary = smollm_library.published()
    model = model.in_int8()
    nbytes = sum(x.nbytes for x in ft.tree.leaves(model.w))
    total, sums, rates = partial(ft.jit(np.sum), np.ones(nbytes // 4, np.float32)), [], []
    with tempfile.TemporaryDirectory() as folder:
        program, _ = smollm_library.build(Path(folder), model, vocabulary), total()
        for _ in range(9):
            sums.append(1 / seconds(total, 100))
            report = subprocess.run([program, "Why is the sky blue?", "100", "0"], capture_output=True, text=True)
            rates.append(float(re.findall(r"100 tokens, at ([\d.]+)", report.stderr)[0]))
        size, limit, rate = Path(folder, "libllm.so").stat().st_size, np.median(sums), np.median(rates)
    print("\n| Library | Weights | A plain sum | Limit | Decoding | Of the limit |\n|--:|--:|--:|--:|--:|--:|")
    sizes = f"{size / 1e6:.0f} MB | {nbytes / 1e6:.0f} MB | {limit * nbytes / 1e9:.1f} GB/s"
    print(f"| {sizes} | {limit:.0f} tokens/s | {rate:.0f} tokens/s | {rate / limit:.0%} |")


if __name__ == "__main__":
    print("| Work | Against | Its time, ms | Ours, ms | Speed-up |\n|---|---|--:|--:|--:|")
    for measure in (narrow_products, attention, top_k, embedding_step, decoding):
        measure()
