"""Programs with linear algebra or FFTs, in float64. They are raced against JAX and NumPy."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from programs import Program, entry, noise

Floats: TypeAlias = NDArray[np.inexact]
Made: TypeAlias = tuple[Callable[..., object], tuple[Floats, ...]]
ALGEBRA: dict[str, Program] = {}


def _doubles(*shape: int, seed: int = 0) -> Floats:
    return noise(*shape, seed=seed, dtype=np.float64)


def _covariances(count: int, size: int) -> Floats:
    roots = _doubles(count, size, size)
    return np.eye(size) + roots @ roots.mT / size


def _repeated(lib: SimpleNamespace, step: Callable[[Floats], Floats], state: Floats, count: int) -> Floats:
    """Python's loop, but for JAX, which would unroll it."""
    if lib.xp is not np:
        return lib.scan(lambda x, _: (step(x), None), state, None, count)[0]
    for _ in range(count):
        state = step(state)
    return state


@entry(ALGEBRA)
def small_solves(lib: SimpleNamespace) -> Made:
    """50,000 systems of 3 x 3, each scaled by its determinant."""
    la = lib.xp.linalg
    return lambda a, b: la.det(a)[:, None] * la.solve(a, b)[..., 0], (_covariances(50_000, 3), _doubles(50_000, 3, 1))


@entry(ALGEBRA)
def cholesky_stack(lib: SimpleNamespace) -> Made:
    """2,000 factors of 20 x 20."""
    return lib.xp.linalg.cholesky, (_covariances(2000, 20),)


@entry(ALGEBRA)
def riccati(lib: SimpleNamespace) -> Made:
    """2,000 steps of a Kalman filter's covariance, with 6 states and 2 sensors."""
    xp = lib.xp

    def settle(start: Floats, motion: Floats, sensor: Floats) -> Floats:
        def step(spread: Floats) -> Floats:
            ahead = motion @ spread @ motion.T + 0.1 * xp.eye(6)
            gain = ahead @ sensor.T @ xp.linalg.inv(sensor @ ahead @ sensor.T + xp.eye(2))
            return ahead - gain @ sensor @ ahead

        return _repeated(lib, step, start, 2000)

    return settle, (np.eye(6), 0.3 * _doubles(6, 6), _doubles(2, 6, seed=1))


@entry(ALGEBRA)
def gaussian_process(lib: SimpleNamespace) -> Made:
    """The gradient of the marginal likelihood of 500 points."""
    xp = lib.xp

    def cost(settings: Floats, points: Floats, values: Floats) -> Floats:
        distances = xp.sum((points[:, None] - points) ** 2, axis=-1)
        factor = xp.linalg.cholesky(settings[0] * xp.exp(-distances / settings[1]) + settings[2] * xp.eye(500))
        return 2 * xp.sum(xp.log(xp.diag(factor))) + xp.sum(xp.linalg.solve(factor, values) ** 2)

    return lib.grad(cost), (np.array([1, 2, 0.5]), _doubles(500, 3), _doubles(500, seed=1))


@entry(ALGEBRA)
def burgers(lib: SimpleNamespace) -> Made:
    """1,000 spectral steps on 128 points."""
    xp = lib.xp

    def evolve(u: Floats, waves: Floats) -> Floats:
        damping = xp.exp(waves**2 / -1000)

        def step(spectrum: Floats) -> Floats:
            return damping * (spectrum - waves * 0.001j * xp.fft.rfft(xp.fft.irfft(spectrum) ** 2))

        return xp.fft.irfft(_repeated(lib, step, xp.fft.rfft(u), 1000))

    return evolve, (_doubles(128), np.arange(65) / 4)


@entry(ALGEBRA)
def poisson(lib: SimpleNamespace) -> Made:
    """One spectral solve on 400 x 400 points."""
    fft = lib.xp.fft
    return lambda u, waves: fft.irfft2(fft.rfft2(u**2) / waves), (_doubles(400, 400), 1 + _doubles(400, 201) ** 2)
