"""Loops on threads and in lanes keep Python's results and errors, and `summary()` says how each runs."""

import signal
import threading

import numpy as np
import pytest
from loop_cases import escape, filter_rows, likelihood, recurrence, sweeps
from mutations import fenced
from oracle import assert_same, check, normal
from plans import Plan

import fusetrace as ft
from fusetrace.codegen.target import host


def slow_rows(x, limits):
    """Each row fails after a number of steps of its own."""
    out = np.zeros(len(x))
    for i in range(len(x)):
        z, n = x[i], 0
        while n < 300:
            assert n != limits[i], f"row {i} at {n}"
            z, n = z / (2 + z * z), n + 1
        out[i] = z
    return out


@pytest.mark.parametrize("first", [0, 3, 17, 1500, 2998])
def test_the_first_step_that_fails_is_reported_even_if_later_ones_fail_sooner(first):
    x, limits = normal(3001), np.zeros(3001, int)
    limits[:first], limits[first] = -1, 299
    plan = Plan(slow_rows, x, limits, target=host())
    assert plan.is_threaded
    assert plan.loops("masked")
    with pytest.raises(AssertionError, match=f"^row {first} at 299"):
        ft.jit(slow_rows)(x, limits)


def orbits(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        assert x[i] != 7, "seven"
        z = x[i]
        while z < 2:
            z = np.sin(z)
        out[i] = z
    return out


def test_an_endless_step_does_not_hide_the_error_of_an_earlier_one():
    x = np.full(3000, 3.0)
    x[1400], x[1401:] = 7, 1
    assert Plan(orbits, x).is_threaded
    with pytest.raises(AssertionError, match="seven"):
        ft.jit(orbits)(x)


@pytest.mark.parametrize("endless", [0, 2999])
def test_ctrl_c_stops_an_endless_step_on_any_thread(endless):
    compiled, x = ft.jit(orbits), np.full(3000, 3.0)
    compiled(x)
    x[endless] = 1
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    timer.join()
    assert compiled(np.full(3000, 4.0))[-1] == 4


def test_a_float_total_keeps_its_order():
    def total(x):
        result = 0.0
        for v in x:
            result += (v / 3 + 1) / (v / 7 + 9) / 11 / (v / 13 + 5)
        return result

    x = normal(100_000) * 10.0 ** (np.arange(100_000) % 9)
    assert Plan(total, x).is_threaded
    check(total, x)


def test_sparse_rows_of_any_length():
    def product(data, columns, starts, x):
        y = np.empty(len(starts) - 1)
        for i in range(len(y)):
            y[i] = 0
            for k in range(starts[i], starts[i + 1]):
                y[i] += data[k] * x[columns[k]]
        return y

    rng = np.random.default_rng(0)
    starts = np.r_[0, rng.integers(0, 6, 2000).cumsum()]
    args = normal(starts[-1]), rng.integers(-50, 50, starts[-1]), starts, normal(50)
    assert Plan(product, *args).is_threaded
    check(product, *args)


ROUND = ft.callback(np.round, out=lambda x: ft.Spec(x.shape, x.dtype))


def roundings(a):
    for i in range(len(a)):
        a[i] = ROUND(a[i])


@pytest.mark.parametrize(
    "function, shape, words",
    [
        (sweeps, (301, 200), "on threads and in vectors"),
        (sweeps, (301, 200), "two steps may touch the same element of the f64[301,200] that is written at line"),
        (likelihood, (999,), "passes from step to step"),
        (likelihood, (999,), "part all but its running totals runs"),
        (filter_rows, (1001, 90), "in order, on one tile of its arrays at a time"),
        (roundings, (99, 2, 2), "which only one thread can do"),
        (escape, (40,), "each step decides whether there is another"),
        (recurrence, (99,), "runs in order"),
    ],
)
def test_the_summary_says_how_each_loop_runs(function, shape, words):
    assert words in " ".join(ft.lower(function, normal(*shape)).summary().split())


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_matrices_agree_with_lapack(size, dtype):
    def everything(a, b):
        return np.linalg.solve(a, b), np.linalg.inv(a), np.linalg.det(a), *np.linalg.slogdet(a)

    a, b = normal(50, size, size, dtype=dtype), normal(50, size, 3, dtype=dtype, seed=1)
    a[0] = np.eye(size)[::-1]
    for args in ((a, b), (a[1] * dtype(1e-9), b[1])):
        for got, want in zip(ft.jit(everything)(*args), everything(*args), strict=True):
            assert_same(got, want, atol=np.linalg.cond(a).max() * np.finfo(dtype).eps * np.abs(want).max())
    a[7, -1] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        ft.jit(everything)(a, b)


@pytest.mark.parametrize("size", [100, 70_001])
@pytest.mark.parametrize(
    "element",
    [
        lambda x, codes, table, i: x[i] - x[i - 1],
        lambda x, codes, table, i: x[(i + 1) % len(x)] + x[max(i - 2, 0)],
        lambda x, codes, table, i: table[codes[i]],
        lambda x, codes, table, i: table[int(x[i] > 0)],
        lambda x, codes, table, i: table.reshape(64, 4)[i % 64, codes[i] & 3],
        lambda x, codes, table, i: (table[:3] * x[i])[codes[i] % 3],
    ],
)
def test_an_index_that_needs_no_check_still_differs_in_each_lane(element, size):
    def looked_up(x, codes, table):
        out, one_hot = np.empty_like(x), np.zeros((len(x), 4))
        for i in range(len(x)):
            out[i] = element(x, codes, table, i)
            one_hot[i, codes[i] % 4] = 1
        return out, one_hot

    check(looked_up, normal(size), np.random.default_rng(0).integers(0, 256, size, np.uint8), normal(256))


def test_a_value_that_really_reaches_the_bound_of_a_counter():
    def count(steps):
        x, near = 1, 0
        for _ in range(steps):
            near += x + 5 > 2**62
            x = ((x * 2) & (2**62 - 1)) + 1
        return near

    assert ft.jit(count)(np.int64(70)) == count(70) == 9


def test_a_shrinking_array_is_rolled_if_data_ends_the_loop():
    def smoothed(x):
        for _ in range(300):
            x = 0.5 * (x[1:] + x[:-1])
            if abs(x).max() < 0.4:
                break
        return x

    assert len(Plan(smoothed, normal(400)).primitives) < 100
    check(smoothed, normal(400))


def down_the_columns(a, picks):
    out = np.zeros(a.shape)
    for j in range(a.shape[1]):
        total = a[picks[j], j]
        for i in range(len(a)):
            out[i, j] = total = total / 2 + a[i, j]
    return out


@pytest.mark.parametrize("columns", [33, 47, 161])
def test_the_idle_lanes_of_the_last_step_touch_nothing(columns):
    a, picks = np.random.default_rng(0).random((40, columns)), np.arange(columns) % 40
    f = ft.jit(down_the_columns)
    assert "masked for" in ft.lower(f, a, picks).dump("loops")
    np.testing.assert_array_equal(f(fenced(a), fenced(picks)), down_the_columns(a, picks))
    picks[-1] = 40
    with pytest.raises(IndexError, match="40"):
        f(a, picks)
