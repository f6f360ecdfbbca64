"""Differentiates the solution of Kepler's equation by the implicit function theorem, not through its solver."""

import numpy as np

import fusetrace as ft


def residual(anomaly: np.ndarray, mean: np.ndarray, eccentricity: np.ndarray) -> np.ndarray:
    """Zero at the solution."""
    return anomaly - eccentricity * np.sin(anomaly) - mean


@ft.custom_function
def solve(mean: np.ndarray, eccentricity: np.ndarray) -> np.ndarray:
    """Newton's method, for as many steps as it takes."""
    slope = ft.grad(residual)
    return ft.while_loop(
        lambda e: abs(residual(e, mean, eccentricity)) > 1e-13,
        lambda e: e - residual(e, mean, eccentricity) / slope(e, mean, eccentricity),
        mean,
    )


@solve.vjp
def solve_vjp(primals: tuple[np.ndarray, ...], cotangent: np.ndarray, solution: np.ndarray) -> tuple[np.ndarray, ...]:
    """The residual stays zero, so the solution moves by -(dr/dp) / (dr/de)."""
    by_solution, *by_primals = ft.grad(residual, (0, 1, 2))(solution, *primals)
    return tuple(-cotangent * part / by_solution for part in by_primals)


means = np.linspace(0.1, 3, 5)
solutions, slopes = ft.jit(ft.vmap(ft.value_and_grad(solve), (0, None)))(means, 0.6)
np.testing.assert_allclose(slopes, 1 / (1 - 0.6 * np.cos(solutions)))
print("dE/dM =", slopes.round(4))
