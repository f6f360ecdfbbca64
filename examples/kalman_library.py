"""Fits a Kalman filter's noise by the gradient of its likelihood, and then ships the filter as a C library."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.optimize

import fusetrace as ft

MOTION = scipy.linalg.block_diag([[1, 0.1], [0, 0.98]], [[1, 0.1], [0, 0.98]])  # a position and a speed on each axis
SENSOR, PUSHED = np.eye(4)[::2], np.array([0, 1.0, 0, 1])
TRUE_NOISE = np.array([0.2, 0.5])  # of the pushes, and of the sensor


def kalman(log_noise, readings):
    """The negative log-likelihood of the readings, and the state after each."""
    push, sensor = np.exp(2 * log_noise)
    mean, spread, cost, track = np.zeros(4), np.eye(4), 0.0, []
    for reading in readings:
        mean, spread = MOTION @ mean, MOTION @ spread @ MOTION.T + np.diag(push * PUSHED)
        surprise = reading - SENSOR @ mean
        factor = scipy.linalg.cho_factor(SENSOR @ spread @ SENSOR.T + sensor * np.eye(2))
        gain = scipy.linalg.cho_solve(factor, SENSOR @ spread).T
        cost += surprise @ scipy.linalg.cho_solve(factor, surprise) / 2 + np.log(np.diag(factor[0])).sum()
        mean, spread = mean + gain @ surprise, spread - gain @ SENSOR @ spread
        track.append(mean)
    return cost, np.array(track)


@ft.jit
def cost_and_gradient(log_noise, readings):
    """For the optimizer."""
    return ft.value_and_grad(lambda p: kalman(p, readings)[0])(log_noise)


rng, states = np.random.default_rng(0), [np.zeros(4)]
for _ in range(2000):
    states.append(MOTION @ states[-1] + rng.normal(0, TRUE_NOISE[0] * PUSHED))
readings = rng.normal(np.array(states[1:]) @ SENSOR.T, TRUE_NOISE[1])

fitted = scipy.optimize.minimize(cost_and_gradient, np.zeros(2), (readings,), jac=True, method="L-BFGS-B").x
np.testing.assert_allclose(np.exp(fitted), TRUE_NOISE, rtol=0.1)
print(f"noise {np.exp(fitted).round(3)}, where the truth is {TRUE_NOISE}")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "libtrack.so"
    ft.compile_library(path, lambda readings: kalman(fitted, readings)[1], readings, name="track")
    track = ft.load_library(path)
    np.testing.assert_allclose(track(readings)[0], kalman(fitted, readings)[1], atol=1e-9)
    plain, native = (
        min(timeit.repeat(f, number=1, repeat=3)) for f in (lambda: kalman(fitted, readings), lambda: track(readings))
    )
print(f"the C library filters {len(readings):,} readings {plain / native:.0f}x as fast as NumPy and SciPy")
