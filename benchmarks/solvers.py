"""Long Python loops that write in place, under a bare `ft.jit` and a bare `numba.njit`: `solvers.py [PROGRAM...]`."""

import os
import sys
import tempfile
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
from contestants import seconds
from programs import noise

import fusetrace as ft


def lu(a: Any) -> None:
    """Doolittle's factorization, without pivoting."""
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, a.shape[0]):
            a[i, j] -= a[i, :i] @ a[:i, j]


def cholesky(a: Any) -> None:
    """The lower factor, row by row."""
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


def gauss_seidel(u: Any, source: Any) -> None:
    """Three sweeps of Poisson's equation, one point at a time."""
    for _ in range(3):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - source[i, j])


def triangular_solve(lower: Any, b: Any) -> Any:
    """Forward substitution."""
    x = np.zeros_like(b)
    for i in range(b.shape[0]):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def adi(u: Any) -> None:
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


def cavity_flow(u: Any, v: Any, p: Any) -> None:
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


def dominant(n: int) -> Any:
    """A symmetric matrix that needs no pivoting."""
    a = noise(n, n, dtype=float)
    return a + a.T + 2 * n * np.eye(n)


# Each takes a scale, which is 1 in the benchmark and small in the tests.
SOLVERS: dict[Callable[..., Any], Callable[[float], tuple[Any, ...]]] = {
    lu: lambda scale: (dominant(int(94 * scale)),),
    cholesky: lambda scale: (dominant(int(130 * scale)),),
    gauss_seidel: lambda scale: tuple(noise(*[int(48 * scale)] * 2, seed=n, dtype=float) for n in (0, 1)),
    triangular_solve: lambda scale: (dominant(int(2000 * scale)), noise(int(2000 * scale), dtype=float)),
    adi: lambda scale: (noise(*[int(100 * scale)] * 2, dtype=float),),
    cavity_flow: lambda scale: tuple(np.zeros([int(61 * scale)] * 2) for _ in range(3)),
}


def timed(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[float, Any]:
    """The seconds of a call on copies of the arguments, and all that it computed."""
    given, results = [x.copy() for x in args], []
    return seconds(lambda: results.append(function(*given))), np.concatenate([*given, *filter(np.ndim, results)], None)


def row(program: Callable[..., Any]) -> tuple[str, list[float]]:
    """A line of the table, and the two speed-ups."""
    import numba

    args, contenders = SOLVERS[program](1), [program, ft.jit(program), numba.njit(program)]
    firsts = [timed(f, args) for f in contenders]
    if not all(np.allclose(result, firsts[0][1], rtol=1e-9, atol=1e-9) for _, result in firsts):
        raise SystemExit(f"{program.__name__} differs from NumPy")
    plain, *compiled = np.min([[timed(f, args)[0] for f in contenders] for _ in range(9)], 0)
    gains, operations = [plain / t for t in compiled], str(ft.lower(program, *args)).count("\n") - 2
    cells = [
        f"{operations:,}",
        f"{plain * 1e3:.1f}",
        *[f"{g:.1f}x" for g in gains],
        *[f"{t:.1f}" for t, _ in firsts[1:]],
    ]
    return f"| {program.__name__} | {' | '.join(cells)} |", gains


if __name__ == "__main__":
    print(
        "| Program | Operations | NumPy, ms | fusetrace | Numba | Our first call, s | Numba's, s |\n|---"
        + "|--:" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as os.environ["FUSETRACE_CACHE_DIR"]:
        ft.jit(np.negative)(1.0)
        rows = [row(program) for program in SOLVERS if program.__name__ in (sys.argv[1:] or [program.__name__])]
    ours, numbas = (geometric_mean(gains) for gains in zip(*[gains for _, gains in rows]))
    print(
        *[line for line, _ in rows],
        f"\nOver NumPy, as geometric means: {ours:.1f}x, and Numba {numbas:.1f}x.",
        sep="\n",
    )
