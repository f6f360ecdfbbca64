"""Clips each example's gradient before averaging, as differentially private training does."""

import numpy as np

import fusetrace as ft

Params = dict[str, np.ndarray]


def loss(p: Params, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The loss of one example."""
    return (np.tanh(x @ p["hidden"]) @ p["out"] - y) ** 2


def clipped_gradient(p: Params, x: np.ndarray, y: np.ndarray) -> Params:
    """One example's gradient, scaled down to a norm of at most 1."""
    gradient = ft.grad(loss)(p, x, y)
    norm = np.sqrt(sum((g * g).sum() for g in gradient.values()))
    return ft.tree.map(lambda g: g / np.maximum(norm, 1), gradient)


@ft.jit
def mean_gradient(p: Params, xs: np.ndarray, ys: np.ndarray) -> Params:
    """The whole batch at once."""
    return ft.tree.map(lambda g: g.mean(0), ft.vmap(clipped_gradient, (None, 0, 0))(p, xs, ys))


rng = np.random.default_rng(0)
p = {"hidden": rng.standard_normal((10, 20)), "out": rng.standard_normal(20)}
xs, ys = rng.standard_normal((64, 10)), rng.standard_normal(64)
one_by_one = np.mean([clipped_gradient(p, x, y)["out"] for x, y in zip(xs, ys)], 0)
np.testing.assert_allclose(mean_gradient(p, xs, ys)["out"], one_by_one)
print("vmap(grad) agrees with a Python loop over", len(xs), "examples.")
