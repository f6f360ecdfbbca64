"""Long Python loops that write in place: right results, no copies, and code that does not grow with the loop."""

import numpy as np
import pytest
from loop_programs import LOOPS
from oracle import check, normal
from solvers import SOLVERS

import fusetrace as ft


@pytest.mark.parametrize("program", SOLVERS, ids=lambda program: program.__name__)
def test_solvers(program):
    check(program, *SOLVERS[program](), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", LOOPS)
def test_the_benchmark_loops(name):
    check(LOOPS[name].function, *LOOPS[name].arguments(0.04), rtol=1e-9, atol=1e-11)


def written_twice(a):
    for i in range(1, 30):
        a[i, 0] -= a[i, 1:] @ a[0, 1:]
        a[i, 0] /= a[i - 1, i]


def read_after_a_write(a):
    for i in range(30):
        row = a[i].copy()
        a[i] = a[i + 1] * 2
        a[i + 1, :5] = row[5:10]


def smoothed_in_turn(a):
    for _ in range(10):
        a[0, 1:-1] = (a[1, :-2] + a[1, 1:-1] + a[1, 2:]) / 3
        a[1, 1:-1] = (a[0, :-2] + a[0, 1:-1] + a[0, 2:]) / 3


@pytest.mark.parametrize(("program", "rows"), [(written_twice, 1), (read_after_a_write, 1), (smoothed_in_turn, 0)])
def test_writes_copy_nothing(program, rows):
    a = normal(40, 3000)
    assert ft.lower(program, a).peak_bytes <= rows * a[0].nbytes
    check(program, a, rtol=1e-10)


def test_code_does_not_grow_with_a_loop_over_windows():
    def convolve(x, w):
        out = np.empty((4, len(x[0]) - 2, len(x[0]) - 2, 8))
        for i, j in np.ndindex(out.shape[1:3]):
            out[:, i, j] = np.sum(x[:, i : i + 3, j : j + 3, None] * w, axis=(1, 2))
        return out

    small, large = (ft.lower(convolve, normal(4, n, n), normal(3, 3, 8)).dump("llvm").count("\n") for n in (42, 122))
    assert large < 1.2 * small
    check(convolve, normal(4, 18, 18), normal(3, 3, 8), rtol=1e-10, atol=1e-12)
