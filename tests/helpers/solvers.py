"""Long Python loops that write in place, with small arguments."""

import numpy as np
from oracle import normal


def lu(a):
    """Doolittle's factorization, without pivoting."""
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, a.shape[0]):
            a[i, j] -= a[i, :i] @ a[:i, j]


def cholesky(a):
    """The lower factor, row by row."""
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


def gauss_seidel(u, source):
    """Three sweeps of Poisson's equation, one point at a time."""
    for _ in range(3):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - source[i, j])


def triangular_solve(lower, b):
    """Forward substitution."""
    x = np.zeros_like(b)
    for i in range(b.shape[0]):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def adi(u):
    """Implicit diffusion in alternating directions, by Thomas's algorithm on all lines at once."""
    n, r = u.shape[0], 0.4
    gain, rest = np.zeros_like(u), np.zeros_like(u)
    for step in range(30):
        v = u if step % 2 else u.T
        for j in range(1, n - 1):
            pivot = 1 + 2 * r - r * gain[1:-1, j - 1]
            gain[1:-1, j] = r / pivot
            rest[1:-1, j] = (r * (v[:-2, j] + v[2:, j]) + (1 - 2 * r) * v[1:-1, j] + r * rest[1:-1, j - 1]) / pivot
        for j in range(n - 2, 0, -1):
            v[1:-1, j] = gain[1:-1, j] * v[1:-1, j + 1] + rest[1:-1, j]


def cavity_flow(u, v, p):
    """Flow under a moving lid, with a pressure solve in each step."""
    h, dt, viscosity = 2 / (u.shape[0] - 1), 0.001, 0.1
    for _ in range(50):
        u0, v0 = u.copy(), v.copy()
        divergence = (u0[1:-1, 2:] - u0[1:-1, :-2] + v0[2:, 1:-1] - v0[:-2, 1:-1]) / (2 * h * dt)
        for _ in range(20):
            old = p.copy()
            p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - h * h * divergence) / 4
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[:, 0] = p[:, 1]
            p[-1, :] = 0
        for w, w0, slope in ((u, u0, p[1:-1, 2:] - p[1:-1, :-2]), (v, v0, p[2:, 1:-1] - p[:-2, 1:-1])):
            mid = w0[1:-1, 1:-1]
            carried = u0[1:-1, 1:-1] * (mid - w0[1:-1, :-2]) + v0[1:-1, 1:-1] * (mid - w0[:-2, 1:-1])
            spread = w0[1:-1, 2:] + w0[1:-1, :-2] + w0[2:, 1:-1] + w0[:-2, 1:-1] - 4 * mid
            w[1:-1, 1:-1] = mid + dt * (viscosity * spread / (h * h) - carried / h - slope / (2 * h))
        u[-1, :] = 1


def dominant(n):
    """A symmetric matrix that needs no pivoting."""
    a = normal(n, n)
    return a + a.T + 2 * n * np.eye(n)


SOLVERS = {
    lu: lambda: (dominant(14),),
    cholesky: lambda: (dominant(19),),
    gauss_seidel: lambda: (normal(7, 7), normal(7, 7) ** 2),
    triangular_solve: lambda: (dominant(300), normal(300)),
    adi: lambda: (normal(15, 15),),
    cavity_flow: lambda: tuple(np.zeros((9, 9)) for _ in range(3)),
}
