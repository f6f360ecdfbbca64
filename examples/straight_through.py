"""Trains weights that are rounded to whole numbers, by passing the gradient straight through the rounding."""

import numpy as np

import fusetrace as ft

quantize = ft.custom_vjp(np.round, lambda w, cotangent, output: cotangent)

rng = np.random.default_rng(0)
truth = rng.integers(-3, 4, 8)
x = rng.standard_normal((500, 8))
y = x @ truth


@ft.jit
def step(w: np.ndarray) -> None:
    """One step of descent, in place."""
    w -= 0.05 * ft.grad(lambda w: np.mean((x @ quantize(w) - y) ** 2))(w)


w = np.zeros(8)
for _ in range(200):
    step(w)
np.testing.assert_array_equal(quantize(w), truth)
print("The rounded weights are the true ones:", quantize(w))
