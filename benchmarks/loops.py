"""Python's loops under a bare `ft.jit` and a bare `numba.njit`: `loops.py [--gradients] [PROGRAM...]`."""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numba
import numpy as np
from loop_programs import LOOPS, Floats, LoopProgram

import fusetrace as ft

_ROUNDS = 7


class Timing(NamedTuple):
    """What one compiled function gives, and the seconds that it takes."""

    result: Floats
    run: float
    compilation: float


def race(functions: Sequence[Callable[..., object]], args: tuple[object, ...]) -> list[Timing]:
    """The functions take turns, and each keeps its best time. The rest of its first call is compilation."""
    results, times = [], np.empty((_ROUNDS, len(functions)))
    own = [copy.deepcopy(args) for _ in functions]  # since a generator among them moves on
    for turn, n in np.ndindex(times.shape):
        start = time.perf_counter()
        result = functions[n](*own[n])
        times[turn, n] = time.perf_counter() - start
        if turn == 0:
            results.append(np.asarray(result))
    return [Timing(result, row[1:].min(), row[0] - row[1:].min()) for result, row in zip(results, times.T)]


def run_row(program: LoopProgram) -> tuple[list[str], float, float]:
    """The cells of a row, Numba's time over ours, and our compilation over Numba's."""
    ours, theirs = race([ft.jit(program.function), numba.njit(program.function)], program.arguments(1))
    np.testing.assert_allclose(ours.result, theirs.result, rtol=1e-7, atol=1e-9)
    gain = theirs.run / ours.run
    times = [f"{ours.run * 1e3:,.1f}", f"{theirs.run * 1e3:,.1f}"]
    compilations = [f"{ours.compilation:.1f}", f"{theirs.compilation:.1f}"]
    return [program.size, *times, f"{gain:.2f}x", *compilations], gain, ours.compilation / theirs.compilation


def gradient_row(program: LoopProgram) -> tuple[list[str], float, float]:
    """The cells of a row, and the gradient's time and compilation over those of Numba's forward run."""
    point, *others = args = program.arguments(1)
    weights = np.random.default_rng(0).standard_normal(np.shape(ft.jit(program.function)(*args)))
    gradient = ft.jit(ft.grad(lambda *args: np.sum(program.function(*args) * weights)))
    forward = numba.njit(program.function)
    ours, theirs = race([gradient, forward], args)

    # No one step suits them all: a short one meets rounding, and a long one another branch.
    direction = np.random.default_rng(1).standard_normal(ours.result.shape)
    differences = [
        np.sum((forward(point + h * direction, *others) - forward(point - h * direction, *others)) * weights) / (2 * h)
        for h in (1e-5, 1e-7, 1e-9)
    ]
    if not np.isclose(differences, np.sum(ours.result * direction), rtol=1e-3, atol=0).any():
        raise SystemExit(f"the gradient of {program.function.__name__} differs from Numba's central differences")
    cost, megabytes = ours.run / theirs.run, ft.lower(gradient, *args).peak_bytes / 1e6
    cells = [f"{ours.run * 1e3:,.1f}", f"{cost:.2f}x", f"{megabytes:,.0f}", f"{ours.compilation:.1f}"]
    return cells, cost, ours.compilation / theirs.compilation


def main() -> None:
    """Prints one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(LOOPS))
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    if options.gradients:
        row, headings = gradient_row, ["Gradient, ms", "Over Numba's forward run", "Planned MB", "Compilation, s"]
    else:
        row, headings = run_row, ["Size", "fusetrace, ms", "Numba, ms", "Speed-up", "Compilation, s", "Numba's, s"]
    print(f"| Program | {' | '.join(headings)} |\n|---{'|--:' * len(headings)}|")
    race([ft.jit(lambda x: -x), numba.njit(lambda x: -x)], (np.ones(2),))  # so that starting up is in no row
    ratios = []
    for name in options.programs:
        if LOOPS[name].is_smooth or not options.gradients:
            cells, *figures = row(LOOPS[name])
            ratios.append(figures)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    run, compilation = map(geometric_mean, zip(*ratios))
    print(f"\nGeometric means: {run:.2f}x, and compilation takes {compilation:.2f} of Numba's time.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FUSETRACE_CACHE_DIR"]:
        main()
