"""The memory that loops may keep for the backward pass."""

import numpy as np

import fusetrace as ft


def test_the_environment_may_allow_no_memory(monkeypatch):
    def decay(x):
        for _ in range(2000):
            x = np.sin(x)
        return x.sum()

    x = np.linspace(0.1, 1, 50)
    y, wanted = x, np.ones(50)
    for _ in range(2000):
        y, wanted = np.sin(y), wanted * np.cos(y)
    monkeypatch.setenv("FUSETRACE_GRADIENT_MEMORY", "0")
    np.testing.assert_allclose(ft.jit(ft.grad(decay))(x), wanted, rtol=1e-9)
    assert ft.lower(ft.grad(decay), x).peak_bytes == ft.lower(ft.grad(decay, memory=0), x).peak_bytes
