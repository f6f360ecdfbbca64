"""Three of the programs as parallel loops for Numba, written as someone who wants speed would write them."""

from typing import Any

import numba
import numpy as np

kernel = numba.njit(parallel=True, fastmath=True, error_model="numpy")


@kernel
def softmax(x: Any) -> Any:
    """Row by row."""
    out = np.empty_like(x)
    for i in numba.prange(len(x)):
        top, total = x[i].max(), np.float32(0)
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


@kernel
def nbody(position: Any, mass: Any) -> Any:
    """With each coordinate contiguous, so that the inner loop vectorizes."""
    x, y, z = position[:, 0].copy(), position[:, 1].copy(), position[:, 2].copy()
    out = np.empty_like(position)
    for i in numba.prange(len(mass)):
        ax = ay = az = 0.0
        for j in range(len(mass)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            square = dx * dx + dy * dy + dz * dz + 0.01
            pull = mass[j] / (square * np.sqrt(square))
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az
    return out


@kernel
def smooth(u: Any) -> Any:
    """One step of the stencil."""
    out = np.empty((u.shape[0] - 2, u.shape[1] - 2))
    for i in numba.prange(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = 0.2 * (u[i + 1, j + 1] + u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])
    return out


KERNELS = {"softmax": softmax, "nbody": nbody, "stencil": lambda u: smooth(smooth(u))}
