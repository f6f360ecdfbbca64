"""Solves for the heat in a plate with sparse matrices, and recovers its conductivity from that by the gradient."""

import timeit

import numpy as np
import scipy.optimize
import scipy.sparse

import fusetrace as ft

SIDE, PATCHES = 48, 4
steps = scipy.sparse.eye_array(SIDE + 1, SIDE) - scipy.sparse.eye_array(SIDE + 1, SIDE, k=-1)
across = scipy.sparse.eye_array(SIDE)
# From the cells to the differences across their faces, and to the means on those. The rim is held at 0.
SLOPES = scipy.sparse.vstack([scipy.sparse.kron(steps, across), scipy.sparse.kron(across, steps)], format="csr")
MEANS = scipy.sparse.diags_array(1 / abs(SLOPES).sum(axis=1)) @ abs(SLOPES)
HEATING = np.full(SIDE**2, 1 / SIDE**2)


def temperature(log_conductivity):
    """The steady state, by conjugate gradients."""
    cells = np.exp(np.kron(log_conductivity, np.ones((SIDE // PATCHES, SIDE // PATCHES))))
    matrix = SLOPES.T @ scipy.sparse.diags_array(MEANS @ cells.ravel()) @ SLOPES
    matrix = matrix.tocsr()
    u, residual, direction = np.zeros(SIDE**2), HEATING, HEATING
    while residual @ residual > 1e-24:
        image = matrix @ direction
        length = residual @ residual / (direction @ image)
        u, before, residual = u + length * direction, residual, residual - length * image
        direction = residual + (residual @ residual) / (before @ before) * direction
    return u


@ft.jit
def misfit_and_gradient(guess, measured):
    """For the optimizer."""
    return ft.value_and_grad(lambda x: np.sum((temperature(x.reshape(PATCHES, PATCHES)) - measured) ** 2))(guess)


truth = np.random.default_rng(0).normal(0, 0.4, (PATCHES, PATCHES))
measured, start = temperature(truth), np.zeros(truth.size)
options = {"ftol": 1e-14, "gtol": 1e-9}
found = scipy.optimize.minimize(misfit_and_gradient, start, (measured,), "L-BFGS-B", jac=True, options=options).x
np.testing.assert_allclose(found, truth.ravel(), atol=1e-3)
print(f"{truth.size} conductivities recovered to within {abs(found - truth.ravel()).max():.0e}")

calls = lambda: temperature(truth), lambda: misfit_and_gradient(found, measured)
solve, gradient = (min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
print(f"a gradient is {(truth.size + 1) * solve / gradient:.0f}x as fast as by differences with NumPy and SciPy")
