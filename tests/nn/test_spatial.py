"""What convolution and pooling promise besides PyTorch's numbers."""

import dataclasses

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import nn
from fusetrace.codegen import pipeline


def test_no_patches_are_stored_in_either_direction(monkeypatch):
    cpu = dataclasses.replace(pipeline.host(), cache_bytes=2**19)  # a thread's scratch memory grows with its cache
    monkeypatch.setattr(pipeline, "host", lambda: cpu)
    layer, x = nn.Conv2d(32, 32, 5, padding=2), np.ones((16, 32, 40, 40), np.float32)
    gradient = ft.grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1))
    assert ft.lower(layer, x).peak_bytes < 1.5 * x.nbytes  # the padded input; its patches would be 25 times it
    assert ft.lower(gradient, layer, x).peak_bytes < 6 * x.nbytes


def test_an_exported_model_takes_any_batch_and_image(tmp_path):
    parts = nn.Conv2d(2, 6, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.ConvTranspose2d(6, 5, 2, 2), nn.AdaptiveAvgPool2d(1)

    def model(x):
        for part in parts:
            x = part(x)
        return x.sum() + (x * x).sum()

    ft.export_function(tmp_path / "f.ftfn", model, np.ones((2, 2, 20, 20), np.float32), shapeless=True)
    stored = ft.import_function(tmp_path / "f.ftfn").call
    compiled = ft.jit(ft.value_and_grad(stored), shapeless=True)
    for shape in [(3, 2, 17, 40), (1, 2, 5, 6), (0, 2, 9, 9)]:
        x = normal(*shape, dtype="f4")
        assert_same(compiled(x), ft.value_and_grad(model)(x), rtol=1e-4, atol=1e-6)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_vmap(in_axes):
    layers, xs = [nn.Conv1d(4, 6, 3, groups=2) for _ in range(3)], normal(3, 5, 4, 9, dtype="f4")
    stacked = ft.tree.map(lambda *arrays: np.stack(arrays), *layers)
    args = [many if axis == 0 else one for many, one, axis in zip((stacked, xs), (layers[0], xs[0]), in_axes)]
    want = [layers[n * (in_axes[0] == 0)](xs[n * (in_axes[1] == 0)]) for n in range(3)]
    assert_same(ft.jit(ft.vmap(lambda layer, x: layer(x), in_axes))(*args), np.stack(want), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Conv2d(3, 8, 3)(np.ones((1, 9, 9, 3))), r"takes the shape \(\[batch,\] 3, height, width\)"),
        (lambda: nn.Conv2d(3, 8, 5)(np.ones((3, 4, 9))), "too small"),
        (lambda: nn.Conv2d(3, 8, 3, groups=2), "multiples of groups"),
        (lambda: nn.Conv2d(3, 8, (3, 3, 3)), "kernel_size must be"),
        (lambda: nn.Conv1d(3, 8, 3, 2, "same"), "stride of 1"),
        (lambda: nn.Conv1d(3, 8, 3, padding="full"), "padding must be"),
        (lambda: nn.MaxPool2d(2, padding=2), "at most half"),
        (lambda: nn.AvgPool2d(3)(np.ones((1, 2, 2))), "too small"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_the_mean_of_a_long_bin_of_bfloat16():
    pool, x = nn.AdaptiveAvgPool1d(1), np.ones((1, 4096), bfloat16)
    for got in (pool(x), ft.jit(pool)(x)):
        assert (got.dtype, got.item()) == (bfloat16, 1)
