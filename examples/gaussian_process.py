"""Fits a Gaussian process with `scipy.optimize.minimize`, which a compiled `value_and_grad` drives."""

import numpy as np
import scipy.optimize

import fusetrace as ft


def negative_log_likelihood(logs: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Up to a constant, given the logarithms of the amplitude, the length scale and the noise."""
    amplitude, length, noise = np.exp(logs)
    covariance = amplitude**2 * np.exp(-(((x[:, None] - x) / length) ** 2) / 2) + noise**2 * np.eye(len(x))
    lower = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(lower, y)
    return whitened @ whitened / 2 + np.log(np.diag(lower)).sum()


x = np.linspace(0, 10, 80)
y = np.sin(x) + 0.1 * np.random.default_rng(0).standard_normal(len(x))
objective = ft.jit(ft.value_and_grad(negative_log_likelihood))
result = scipy.optimize.minimize(objective, np.zeros(3), (x, y), "L-BFGS-B", jac=True, bounds=[(-4, 2)] * 3)

assert result.success and objective.cache_info().traces == 1
np.testing.assert_allclose(np.exp(result.x[2]), 0.1, atol=0.02)
print("amplitude, length scale, noise =", np.exp(result.x).round(3), f"after {result.nfev} calls")
