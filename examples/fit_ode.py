"""Recovers a pendulum's stiffness and damping from its path, by differentiating through a Runge-Kutta solver."""

import numpy as np

import fusetrace as ft

STEP, STEPS = 0.01, 300


def path(p: np.ndarray) -> np.ndarray:
    """The angle at each step."""

    def slope(state: np.ndarray) -> np.ndarray:
        return np.array([state[1], -p[0] * np.sin(state[0]) - p[1] * state[1]])

    def advance(state: np.ndarray, _: None) -> tuple[np.ndarray, np.ndarray]:
        k1 = slope(state)
        k2 = slope(state + STEP / 2 * k1)
        k3 = slope(state + STEP / 2 * k2)
        k4 = slope(state + STEP * k3)
        return state + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4), state[0]

    return ft.scan(advance, np.array([1.0, 0.0]), length=STEPS)[1]


observed = path(np.array([4.0, 0.3]))
gradient = ft.jit(ft.grad(lambda p: np.mean((path(p) - observed) ** 2)))
p = np.array([3.0, 1.0])
for _ in range(1000):
    p -= gradient(p)
np.testing.assert_allclose(p, [4, 0.3], atol=1e-3)
print(f"stiffness {p[0]:.3f}, damping {p[1]:.3f}")
