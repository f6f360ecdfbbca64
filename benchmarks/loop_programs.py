"""Programs with Python's own loops and branches. Numba and fusetrace both get them as they stand."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer]
F = TypeVar("F", bound=Callable[..., object])


class LoopProgram(NamedTuple):
    """A function, and a maker of its arguments for a scale that is 1 in the benchmark and small in the tests."""

    function: Callable[..., object]
    arguments: Callable[[float], tuple[object, ...]]
    size: str
    is_smooth: bool  # in its first argument


LOOPS: dict[str, LoopProgram] = {}


def timed_on(size: str, arguments: Callable[[float], tuple[object, ...]], is_smooth: bool = True) -> Callable[[F], F]:
    """Adds a program to `LOOPS`."""

    def add(function: F) -> F:
        LOOPS[function.__name__] = LoopProgram(function, arguments, size, is_smooth)
        return function

    return add


def uniform(*shape: float, seed: int = 0) -> Floats:
    """Numbers from 0 to 1."""
    return np.random.default_rng(seed).random([round(n) for n in shape])


@timed_on("600 x 600", lambda s: (uniform(600 * s, 600 * s) + 600 * np.eye(round(600 * s)),))
def lu(matrix: Floats) -> Floats:
    """Gaussian elimination with partial pivoting."""
    factors, n = matrix.copy(), len(matrix)
    for column in range(n):
        best = column + np.abs(factors[column:, column]).argmax()
        if best > column:
            upper = factors[best].copy()
            factors[best] = factors[column]
            factors[column] = upper
        rest = column + 1
        for row in range(rest, n):
            ratio = factors[row, column] / factors[column, column]
            factors[row, column] = ratio
            factors[row, rest:] -= ratio * factors[column, rest:]
    return factors


@timed_on("150 x 150, to 1e-4", lambda s: (uniform(150 * s, 150 * s), 1e-4), is_smooth=False)
def gauss_seidel(start: Floats, tolerance: float) -> Floats:
    """Laplace's equation, one point at a time, until no point moves any more."""
    grid, largest = start.copy(), np.inf
    rows, columns = grid.shape
    while largest >= tolerance:
        largest = 0.0
        for y in range(1, rows - 1):
            for x in range(1, columns - 1):
                mean = (grid[y - 1, x] + grid[y + 1, x] + grid[y, x - 1] + grid[y, x + 1]) * 0.25
                largest = max(largest, abs(mean - grid[y, x]))
                grid[y, x] = mean
    return grid


@timed_on("2,000 by 1,900", lambda s: (uniform(2000 * s), uniform(1900 * s, seed=1)))
def time_warp(first: Floats, second: Floats) -> float:
    """The dynamic time warping distance of two series."""
    n, m = len(first), len(second)
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            gap = first[i - 1] - second[j - 1]
            table[i, j] = gap * gap + min(table[i - 1, j - 1], table[i - 1, j], table[i, j - 1])
    return float(table[n, m])


@timed_on(
    "700 x 600, 200 steps",
    lambda s: (np.linspace(-2, 0.6, round(700 * s)), np.linspace(-1.2, 1.2, round(600 * s)), 200),
    is_smooth=False,
)
def mandelbrot(reals: Floats, imaginaries: Floats, limit: int) -> Ints:
    """How many steps each point takes to escape."""
    counts = np.empty((len(imaginaries), len(reals)), np.int32)
    for row in range(len(imaginaries)):
        for column in range(len(reals)):
            re, im, count = 0.0, 0.0, 0
            while count < limit and re * re + im * im <= 4.0:
                re, im = re * re - im * im + reals[column], 2.0 * re * im + imaginaries[row]
                count += 1
            counts[row, column] = count
    return counts


def poisson_system(side: int) -> tuple[Floats, Floats, Ints, Ints]:
    """A right side, and the five-point Laplacian of a square grid in compressed rows."""
    one_axis = scipy.sparse.diags([2.01, -1.0, -1.0], [0, 1, -1], (side, side))
    matrix = scipy.sparse.csr_array(scipy.sparse.kronsum(one_axis, one_axis))
    return uniform(side * side), matrix.data, matrix.indices, matrix.indptr


@timed_on("40,000 unknowns", lambda s: poisson_system(round(200 * s)))
def conjugate_gradients(rhs: Floats, values: Floats, indices: Ints, offsets: Ints) -> Floats:
    """Solves a sparse system, with its product written as loops."""
    solution, image = np.zeros(len(rhs)), np.zeros(len(rhs))
    residual, direction = rhs.copy(), rhs.copy()
    squared = np.dot(residual, residual)
    for _ in range(10_000):
        for row in range(len(rhs)):
            entry = 0.0
            for at in range(offsets[row], offsets[row + 1]):
                entry += values[at] * direction[indices[at]]
            image[row] = entry
        length = squared / np.dot(direction, image)
        solution += length * direction
        residual -= length * image
        previous = squared
        squared = np.dot(residual, residual)
        if squared < 1e-20:
            break
        direction = residual + (squared / previous) * direction
    return solution


@timed_on("to time 300", lambda s: (np.array([2.0, 0.0, 1.5]), 300 * s * s))
def van_der_pol(settings: Floats, duration: float) -> Floats:
    """Heun's method, with a step that follows an estimate of the error."""
    damping = settings[2]

    def velocity(state: Floats) -> Floats:
        return np.array([state[1], damping * (1 - state[0] * state[0]) * state[1] - state[0]])

    state, now, step = settings[:2].copy(), 0.0, 2.0**-6
    while now < duration:
        step = min(step, duration - now)
        start = velocity(state)
        end = velocity(state + step * start)
        error = 0.5 * step * np.max(np.abs(end - start))
        if error > 1e-5:
            step *= 0.5
        else:
            state = state + 0.5 * step * (start + end)
            now += step
            if error < 1e-6:
                step *= 2
    return state


@timed_on("3,000 systems of 700", lambda s: (uniform(3000 * s, 700 * s), 0.4))
def tridiagonal(loads: Floats, coupling: float) -> Floats:
    """Thomas's algorithm, on each row apart."""
    systems, n = loads.shape
    solutions, gains = loads.copy(), np.zeros((systems, n))
    for s in range(systems):
        diagonal = 1 + 2 * coupling + loads[s, 0]
        gains[s, 0] = coupling / diagonal
        solutions[s, 0] /= diagonal
        for k in range(1, n):
            diagonal = 1 + 2 * coupling + loads[s, k] - coupling * gains[s, k - 1]
            gains[s, k] = coupling / diagonal
            solutions[s, k] = (solutions[s, k] + coupling * solutions[s, k - 1]) / diagonal
        for k in range(n - 1, 0, -1):
            solutions[s, k - 1] += gains[s, k - 1] * solutions[s, k]
    return solutions


@timed_on("50,000 x 8, 12 clusters", lambda s: (uniform(50_000 * s * s, 8), 12), is_smooth=False)
def k_means(points: Floats, clusters: int) -> Floats:
    """Up to 25 rounds of Lloyd's algorithm."""
    means, owners = points[:clusters].copy(), np.zeros(len(points), np.int64)
    for _ in range(25):
        changes = 0
        for n in range(len(points)):
            owner = np.argmin(np.sum((means - points[n]) ** 2, axis=1))
            if owner != owners[n]:
                changes += 1
                owners[n] = owner
        if changes == 0:
            break
        for cluster in range(clusters):
            owned = points[owners == cluster]
            if len(owned) > 0:
                means[cluster] = np.sum(owned, axis=0) / len(owned)
    return means


@timed_on("50,000 steps, 4 states", lambda s: (np.array([0.05, 0.7]), np.cumsum(uniform(50_000 * s, 2) - 0.5, 0)))
def kalman(variances: Floats, positions: Floats) -> float:
    """The misfit of a constant-velocity model to a track."""
    advance, observe = np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4)
    process, sensor = variances[0] * np.eye(4), variances[1] * np.eye(2)
    mean, covariance, misfit = np.zeros(4), np.eye(4), 0.0
    for position in positions:
        mean = advance @ mean
        covariance = advance @ covariance @ advance.T + process
        surprise = position - observe @ mean
        spread = observe @ covariance @ observe.T + sensor
        gain = np.linalg.solve(spread, observe @ covariance).T
        mean = mean + gain @ surprise
        covariance = covariance - gain @ observe @ covariance
        misfit += np.log(np.linalg.det(spread)) + surprise @ np.linalg.solve(spread, surprise)
    return misfit


@timed_on("300 x 300, 3,000 steps", lambda s: (0.2 + 0.05 * uniform(300 * s, 300 * s), round(3000 * s)))
def wave(stiffness: Floats, steps: int) -> Floats:
    """What a microphone records of a pulse, by leapfrog on three arrays that take turns."""
    past, present, future = np.zeros_like(stiffness), np.zeros_like(stiffness), np.zeros_like(stiffness)
    recording = np.empty(steps)
    for step in range(steps):
        middle = present[1:-1, 1:-1]
        curvature = present[:-2, 1:-1] + present[2:, 1:-1] + present[1:-1, :-2] + present[1:-1, 2:] - 4 * middle
        future[1:-1, 1:-1] = 2 * middle - past[1:-1, 1:-1] + stiffness[1:-1, 1:-1] * curvature
        if step < 20:
            future[3, 3] += np.sin(0.3 * step)
        past, present, future = present, future, past
        recording[step] = present[5, 5]
    return recording


@timed_on("500,000", lambda s: (uniform(500_000 * s * s),), is_smooth=False)
def heap_sort(unsorted: Floats) -> Floats:
    """Scalar code whose branches cannot be predicted."""
    heap = unsorted.copy()

    def sink(parent: int, size: int) -> None:
        while parent < size // 2:
            child = 2 * parent + 1
            if child + 1 < size and heap[child + 1] > heap[child]:
                child += 1
            if heap[child] <= heap[parent]:
                break
            heap[child], heap[parent] = heap[parent], heap[child]
            parent = child

    for parent in range(len(heap) // 2 - 1, -1, -1):
        sink(parent, len(heap))
    for size in range(len(heap) - 1, 0, -1):
        heap[size], heap[0] = heap[0], heap[size]
        sink(0, size)
    return heap


@timed_on("1,500 x 24", lambda s: (uniform(1500 * s, 24),))
def gaussian_kernel(points: Floats) -> Floats:
    """The similarity of each pair of points."""
    count, dimensions = points.shape
    similarity = np.zeros((count, count))
    for a in range(count):
        for b in range(count):
            distance = 0.0
            for axis in range(dimensions):
                offset = points[a, axis] - points[b, axis]
                distance += offset * offset
            similarity[a, b] = np.exp(-distance)
    return similarity


@timed_on(
    "128 x 128 spins, 2,000,000 flips",
    lambda scale: (np.where(uniform(128, 128) < 0.5, -1, 1), np.random.default_rng(1), round(2e6 * scale**2)),
    is_smooth=False,
)
def ising(start: Ints, rng: np.random.Generator, flips: int) -> Ints:
    """Metropolis's walk over the states of a magnet, with NumPy's own random numbers."""
    spins, side = start.copy(), len(start)
    for _ in range(flips):
        row, column = rng.integers(0, side), rng.integers(0, side)
        vertical = spins[row - 1, column] + spins[(row + 1) % side, column]
        rise = 2 * spins[row, column] * (vertical + spins[row, column - 1] + spins[row, (column + 1) % side])
        if rise <= 0 or rng.random() < np.exp(rise / -2.3):
            spins[row, column] *= -1
    return spins
