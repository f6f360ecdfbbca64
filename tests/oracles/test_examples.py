"""The examples that train. Each checks its own result."""

import runpy
from pathlib import Path

import numpy as np
from oracle import assert_same, normal

import fusetrace as ft

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_digits(capsys):
    runpy.run_path(EXAMPLES / "digits.py", run_name="__main__")
    assert "gives the same logits" in capsys.readouterr().out


def test_finetuning_a_tiny_gpt2(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(EXAMPLES / "finetune_gpt2.py")
    block = example["Block"](12, 3).parameters()
    shapes = {"wte": {"weight": np.empty((31, 12))}, "wpe": {"weight": np.empty((9, 12))}, "ln_f": block["ln_1"]}
    shapes["h"] = [block] * 3
    pairs = enumerate(zip(ft.tree.paths(shapes), ft.tree.leaves(shapes)))
    weights = {path: normal(*x.shape, dtype="f4", seed=n) / 3 for n, (path, x) in pairs}

    model, ids = example["GPT2"](weights, 3, 3), np.arange(18).reshape(2, 9)
    assert_same(model(ids)[1], example["gpt2"].forward.__wrapped__(weights, ids[1], 3, 3), rtol=1e-4, atol=1e-5)
    losses = example["finetune"](model, ids, blocks=2, steps=6, lr=0.01)
    assert losses == sorted(losses, reverse=True)
    assert model.lm_head["weight"] is model.wte.weight
    assert_same(model.wte.weight, weights["wte.weight"])
