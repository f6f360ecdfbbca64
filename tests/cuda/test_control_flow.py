"""Python's loops and branches, and shapes from data, within kernels or with the host driving the GPU."""

import functools

import numpy as np
import pytest
import random_row_loops
from oracle import check, normal
from plans import Plan

import fusetrace as ft
from fusetrace.codegen.target import CUDA


def triangle(x):
    y = x.copy()
    for step in range(40):
        i = step % len(y)
        y[i] = np.tanh(y[:i] @ x[:i] + y[i])
    return y


def converge(x):
    peaks = []
    while np.abs(x).max() > 0.1:
        x = np.sin(x) * 0.7 if x[0] > 0 else x * 0.5
        peaks.append(x.max())
    return np.array(peaks)


def selected(x):
    return np.cumsum(x[x > 0])


@pytest.mark.parametrize("f", [triangle, converge, selected])
def test_values_and_gradients(f, gpu):
    slope = ft.grad(lambda x: f(x).sum())
    compiled = [ft.jit(g, device="cuda") for g in (f, slope)]
    for x in (normal(6), normal(6, seed=1)):
        for ours, plain in zip(compiled, (f, slope)):
            np.testing.assert_allclose(np.asarray(ours(x)), plain(x), rtol=1e-10, atol=1e-13, strict=True)


def escape_times(points):
    counts = np.zeros(points.shape, np.int64)
    for row in range(len(points)):
        for column in range(points.shape[1]):
            z = 0.0
            while abs(z) < 2 and counts[row, column] < 30:
                z = z * z + points[row, column] if z < 0 else np.sin(np.sin(z)) * 2 + points[row, column]
                counts[row, column] += 1
    return counts


def sorted_rows(x):
    y = x.copy()
    for row in range(len(y)):
        for last in range(1, y.shape[1]):
            for n in range(last, 0, -1):
                if y[row, n - 1] <= y[row, n]:
                    break
                y[row, n - 1], y[row, n] = y[row, n], y[row, n - 1]
    return y


@pytest.mark.parametrize("f", [escape_times, sorted_rows])
def test_independent_steps_get_a_thread_each_with_their_loops_and_branches(f, gpu):
    plan = Plan(f, x := normal(70, 40), target=CUDA)
    assert len(plan.program.steps) == len(plan.groups) <= 2
    assert plan.launches[-1].tasks >= 70 and any(loop.mode == "endless" for loop in plan.loops())
    check(f, x, device="cuda")


def test_steps_that_may_fail_report_the_first_failure(gpu):
    def look_up(table, ids):
        found = np.zeros(len(ids))
        for n in range(len(ids)):
            if ids[n] % 2:
                found[n] = table[ids[n]]
        return found

    with pytest.raises(IndexError, match="index 11 "):
        ft.jit(look_up, device="cuda")(np.ones(10), np.arange(100))


def test_a_long_loop_around_a_product_runs_its_epilogue_once(gpu):
    def summed_states(h, w):
        total = np.zeros_like(h)
        for _ in range(64):  # steps enough to be tried with a thread for each
            z = h @ w
            total += z
            h = np.tanh(z)
        return total

    check(summed_states, normal(16, 16), normal(16, 16, seed=1) / 8, rtol=1e-9, atol=1e-12, device="cuda")


@pytest.mark.parametrize("seed", range(12))
def test_random_loops_over_rows(seed, gpu, monkeypatch):
    monkeypatch.setattr(ft, "jit", functools.partial(ft.jit, device="cuda"))
    assert random_row_loops.run(3 * seed + 1) == "agrees"
