"""Narrow weights, attention in blocks, and the debugging of NaNs, on a GPU."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same, check, normal
from plans import Plan

import fusetrace as ft
from fusetrace import nn, optim
from fusetrace.codegen.graph_passes import blocking
from fusetrace.codegen.graph_passes.blocking import chains
from fusetrace.codegen.target import CUDA


@pytest.mark.parametrize("resident", [np.asarray, ft.device_put], ids=["host", "device"])
def test_bfloat16_is_bit_identical(gpu, resident):
    def f(a, b):
        return a + b, a * b, a / b, a.astype(np.float32), (a.astype(np.float64) / 3).astype(bfloat16), a < b

    a, b = normal(2, 300).astype(bfloat16)
    a[:3] = np.nan, np.inf, 1e-39
    results = ft.jit(f, device="cuda")(resident(a), resident(b))
    with np.errstate(all="ignore"):
        assert_same(tuple(map(np.asarray, results)), f(a, b), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("bits", ["bfloat16", "float16", 8, 4])
def test_narrow_weights(gpu, bits, rows):
    model = nn.Sequential(nn.Linear(96, 75))
    model = nn.quantize(model, bits) if bits in (4, 8) else model.astype(bfloat16 if bits == "bfloat16" else bits)
    check(model, normal(rows, 96, dtype=np.float32), device="cuda", atol=1e-5)


def attention(q, k, v, is_seen):
    scores = np.where(np.tri(70, dtype=bool) & is_seen, q @ k.mT, -np.inf)
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("f", [attention, ft.grad(lambda *xs: np.sin(attention(*xs)).sum(), (0, 1, 2))])
def test_attention_in_blocks(gpu, f, padding, monkeypatch):
    monkeypatch.setattr(blocking, "_GPU_BLOCK_BYTES", 24 * 70 * 8)
    monkeypatch.setattr(chains, "_ROWS", 24)
    args = *normal(3, 2, 70, 8), np.arange(70) >= padding
    assert {"scan", "bind_size"} <= set(Plan(f, *args, target=CUDA).primitives)
    check(f, *args, device="cuda", rtol=1e-9, atol=1e-11)


def test_an_embeddings_step(gpu):
    models = [nn.Embedding(50, 8, dtype=np.float64).update({"weight": normal(50, 8)}) for _ in range(2)]
    steps = [m.train_step(optim.SparseAdam(0.1), lambda m, ids: np.sin(m(ids)).sum(), compile=False) for m in models]
    for step in (ft.jit(steps[0], device="cuda"), steps[1]):
        step(np.array([3, 7, 3]))
    assert_same(models[0].weight, models[1].weight)


@pytest.mark.parametrize("resident", [np.asarray, ft.device_put], ids=["host", "device"])
def test_debug_nans(gpu, resident):
    f = ft.jit(np.sqrt, device="cuda")
    with ft.debug_nans():
        assert_same(np.asarray(f(resident(np.ones(3)))), np.ones(3))
        with pytest.raises(FloatingPointError, match=r"sqrt\(-1.0\) at \[1\]"):
            f(resident(np.array([1.0, -1.0, 1.0])))
