"""Dynamic time warping as a Numba kernel with its own vjp, inside a compiled gradient."""

import numpy as np

import fusetrace as ft


@ft.kernel(out=lambda cost: (ft.Spec((), cost.dtype), ft.Spec(cost.shape, cost.dtype)))
def cheapest_path(cost: np.ndarray, total: np.ndarray, path: np.ndarray) -> None:
    """The least sum of `cost` from the first corner to the last, and ones along its path."""
    i, j = cost.shape
    best = np.full((i + 1, j + 1), np.inf)
    best[0, 0] = 0
    for row in range(i):
        for column in range(j):
            before = min(best[row, column], best[row, column + 1], best[row + 1, column])
            best[row + 1, column + 1] = cost[row, column] + before
    total[()] = best[i, j]
    while i > 0 and j > 0:  # how many steps this takes depends on the data
        path[i - 1, j - 1] = 1
        if best[i - 1, j - 1] <= min(best[i - 1, j], best[i, j - 1]):
            i, j = i - 1, j - 1
        elif best[i - 1, j] <= best[i, j - 1]:
            i -= 1
        else:
            j -= 1


@cheapest_path.vjp
def cheapest_path_vjp(
    cost: np.ndarray, cotangents: tuple[np.ndarray, ...], outputs: tuple[np.ndarray, ...]
) -> np.ndarray:
    """Only the costs on the path count, and a small change leaves the path where it is."""
    return cotangents[0] * outputs[1]


def distance(weights: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """How far a sum of two sine waves is from `signal`, whatever its pace."""
    model = np.sin(np.outer(np.linspace(0, np.pi, 60), [1, 2])) @ weights
    return cheapest_path((model[:, None] - signal) ** 2)[0]


times = np.pi * np.linspace(0, 1, 80) ** 1.5
signal, weights = np.sin(times) + 0.8 * np.sin(2 * times), np.array([0.7, 0.3])
gradient = ft.jit(ft.grad(distance))

differences = [(distance(weights + h, signal) - distance(weights - h, signal)) / 2e-7 for h in 1e-7 * np.eye(2)]
np.testing.assert_allclose(gradient(weights, signal), differences, rtol=1e-5)
before = distance(weights, signal)
for _ in range(200):
    weights -= 0.005 * gradient(weights, signal)
assert distance(weights, signal) < before / 100
print("weights =", weights.round(3))
