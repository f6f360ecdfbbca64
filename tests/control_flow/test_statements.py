"""Python's own control flow gives Python's results, from loops that are rolled."""

import itertools
import math
import signal
import threading

import numba
import numpy as np
import pytest
from oracle import assert_same, check, normal

import fusetrace as ft
from fusetrace._jit.jitted import trace


def operations(f, *args):
    return len(list(trace(f, args, {}).graph.walk()))


def check_rolled(f, *args, rtol=0.0):
    check(f, *args, rtol=rtol)
    assert operations(f, *args) < 400


def test_a_break_on_data_needs_one_trace():
    @ft.jit
    def count(xs, limit):
        total = 0
        for n, x in enumerate(xs):  # noqa: B007
            total += x
            if total > limit:
                break
        return n

    assert [count(np.array([1.0, 2, 3, 4]), limit) for limit in (2.5, 0.0, 99.0)] == [1, 0, 3]
    assert count.cache_info().traces == 1


def test_and_short_circuits():
    def leading(x):
        k = 0
        while k < len(x) and x[k] > 0:
            k += 1
        return k

    check(leading, np.ones(4))
    check(leading, np.array([1.0, -1, 1]))


def test_a_python_int_becomes_a_float():
    def highest(xs):
        peak = 0
        for v in xs:
            if v > peak:
                peak = v
        return peak

    check(highest, np.array([0.25, 0.75, 0.5]))


def test_a_python_int_becomes_an_array():
    def column_sums(rows):
        total = 0
        for row in rows:
            total = total + row
        return total

    check_rolled(column_sums, normal(100_000, 3))


@pytest.mark.parametrize("steps", [1000, 1001])
def test_swapped_arguments_are_written_as_python_writes_them(steps):
    def relax(u, v):
        for _ in range(steps):
            v[1:] = 0.5 * (u[1:] + u[:-1])
            u, v = v, u

    check_rolled(relax, normal(9), normal(9, seed=1))


def test_a_write_reaches_the_array_that_a_branch_chose():
    def alternate(a, b):
        for k in range(999):
            source = a if k % 2 else b
            source[k % 3] += k

    check_rolled(alternate, normal(3), normal(3, seed=1))


@pytest.mark.parametrize("keep", [np.copy, lambda u: u], ids=["copies", "the array itself"])
def test_a_history(keep):
    def record(u):
        history = []
        for _ in range(5000):
            history.append(keep(u))
            u *= 0.999
        return np.array(history)

    check_rolled(record, normal(3))


def test_a_history_is_returned_from_within_its_loop():
    def converge(x):
        sums = []
        for _ in range(1000):
            x = x * 0.9
            sums.append(x[0])
            if x[0] < 0.1:
                return x, np.array(sums)
        return x, np.array(sums)

    for start in (1.0, 1e99):
        check_rolled(converge, np.full(2, start))


def test_a_list_grows_under_nested_conditions():
    def collect(x, n):
        found = [0.5]
        if x[0] > 0:
            for i in range(n):
                for j in range(40):
                    if x[(i + j) % 7] > 1:
                        break
                    found.append(x[j % 7])
        return np.array(found)

    for seed in range(4):
        check(collect, normal(7, seed=seed), np.int64(5))


def test_short_loops_that_branch_on_data_are_rolled():
    def collect(x):
        found = [0.5]
        for i in range(6):
            for j in range(8):
                if x[i] > x[j]:
                    found.append(np.sin(x[i] - x[j]) * 2 + x[0])
        return np.array(found)

    check(collect, normal(8), rtol=1e-13)
    assert not trace(collect, (normal(8),), {}).unrolled


def test_an_int_past_64_bits_is_still_pythons():
    def scaled(x):
        f = 1
        for k in range(1, 500):
            f *= k
        return x * (f % 1009)

    check(scaled, normal(3))


def test_a_traced_int_never_wraps():
    @ft.jit
    def factorial(n):
        f = 1
        for k in range(1, n + 1):
            f *= k
        return f

    assert factorial(np.int64(20)) == math.factorial(20)
    with pytest.raises(OverflowError):
        factorial(np.int64(21))


def test_loops_over_objects_and_keys_are_unrolled():
    def by_name(x, weights):
        for n in range(100):
            x = x * weights[f"h.{n}"]
        return x

    def by_item(x, weights):
        for w in weights.values():
            x = x * w
        return x

    weights = {f"h.{n}": normal(2, seed=n) for n in range(100)}
    for f in (by_name, by_item):
        check(f, normal(2), weights)
        assert [loop.steps for loop in trace(f, (normal(2), weights), {}).unrolled] == [100]


def test_slices_by_the_index():
    def term(a, b, k):
        return a[k, :k] @ b[:k] + b[k : k + 3].sum()

    def plain(a, b):
        total = 0.0
        for k in range(90):
            total += term(a, b, k)
        return total

    args = normal(90, 90), normal(90)
    check_rolled(plain, *args, rtol=1e-11)
    explicit = ft.jit(lambda a, b: ft.fori_loop(0, 90, lambda k, total: total + term(a, b, k), 0.0))
    assert explicit(*args) == pytest.approx(plain(*args), rel=1e-11)


@pytest.mark.parametrize("at", range(3))
def test_min_and_max_treat_nan_as_python_does(at):
    x = np.array([2.0, 1.0, 3.0])
    x[at] = np.nan
    check(lambda x: min(x[0], x[1], x[2]), x)
    check(lambda x: float(max(1.0, x.max())), x)


def test_an_assertion_fails_at_its_step():
    @ft.jit
    def grow(u):
        for t in range(1000):
            u = u * 1e40
            assert np.isfinite(u).all(), f"step {t}"
        return u

    with pytest.raises(AssertionError, match=r"^step 7"):
        grow(np.ones(2))


def test_a_raise_on_every_path_reports_values_and_changes_nothing():
    @ft.jit
    def spoil(x):
        assert x[1] == 0
        x[0] = 5
        raise KeyError("late", x.sum())

    x = np.zeros(2)
    with pytest.raises(KeyError) as caught:
        spoil(x)
    assert (caught.value.args, x.tolist()) == (("late", 5), [0, 0])
    with pytest.raises(AssertionError):
        spoil(np.ones(2))


@pytest.mark.parametrize(
    "pairs",
    [lambda: np.ndindex(30, 40), lambda: itertools.product(range(30), range(0, 80, 2)), lambda: enumerate(range(1200))],
)
def test_an_iterator_that_a_helper_makes_gives_pythons_items(pairs):
    def weighted(x):
        for i, j in itertools.islice(pairs(), 50):
            x = x + i - 0.5 * j
        return x

    check(weighted, normal(2))


def test_other_iterables_are_rolled():
    def weighted(m):
        total = 0.0
        for i, j in np.ndindex(m.shape):
            total += m[i, j] * i
        for i, j in itertools.product(range(30), range(0, 40, 2)):
            total -= m[i, j]
        for i in numba.prange(40):
            total += m[0, i]
        for a, b in zip(m[0], reversed(m[1])):
            total += a * b
        return total

    check_rolled(weighted, normal(30, 40), rtol=1e-12)


def test_sizes_of_new_arrays_may_be_data():
    def made(k):
        n = k.sum()
        return np.zeros((n, 2)), np.arange(1, n, 2), np.linspace(0, 1, n), np.full(n, 7)

    for k in ([0, 0], [1, 0], [4, 5]):
        check(made, np.array(k), rtol=1e-15)


def sweeps_with_branches(u, steps):
    energy = 0.0
    for t in range(steps):
        for i in range(1, len(u)):
            if u[i] > u[i - 1]:
                u[i] -= 0.1 * math.sin(t)
        energy += u @ u
    return energy


def swapped_stencils(u, steps):
    new = u.copy()
    for _ in range(steps):
        new[1:-1] = u[1:-1] + 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u, new = new, u
    return u


def scalar_recurrence(u, steps):
    x = u[0]
    for _ in range(steps):
        x = math.cos(x) * 0.9 + 0.1
    return x


def until_small(u, steps):
    for step in range(steps):
        u *= 0.99
        if abs(u).max() < 1e-300:
            return step
    return -1


@pytest.mark.parametrize("simulate", [sweeps_with_branches, swapped_stencils, scalar_recurrence, until_small])
def test_the_code_does_not_depend_on_the_number_of_steps(simulate):
    def size(steps):
        return operations(simulate, normal(50), steps), ft.lower(simulate, normal(50), steps).dump("llvm").count("\n")

    assert size(1000) == size(1_000_000)


def test_a_window_around_the_index_is_unrolled_within_a_rolled_loop():
    def smooth(x):
        y = np.zeros_like(x)
        for i in range(1, len(x) - 1):
            for weight, j in enumerate(reversed(range(i - 1, i + 2))):
                y[i] += weight * x[j]
        return y

    check(smooth, normal(500))
    assert operations(smooth, normal(500)) == operations(smooth, normal(5000))


def test_an_array_that_is_written_and_then_shrinks_is_rolled():
    def survivors(z, steps):
        z = z * 1
        for _ in range(steps):
            z *= 1.5
            z = z[abs(z) < 50]
        return z

    check(survivors, normal(40) * 1e-6, 40)
    assert operations(survivors, normal(40), 40) == operations(survivors, normal(40), 400)


def test_a_list_of_python_and_numpy_numbers_is_a_table():
    def knapsack(weights, values):
        best = [0] * 51
        best[50] = values[0]
        return best[weights[0]] + best[weights[1]]

    check(knapsack, np.array([50, 3]), np.array([7, 8]))


def test_a_list_of_unknown_length_is_reversed():
    def digits(n):
        found = []
        while n > 0:
            found.append(n % 10)
            n = n // 10
        backwards = np.array(list(reversed(found)))
        found.reverse()
        return backwards, np.array(found)

    check(digits, np.array(90210))


def test_an_earlier_check_fails_before_an_error_that_is_certain():
    def overrun(x):
        assert x[0] > 0, "first"
        return x[9]

    with pytest.raises(AssertionError, match="first"):
        ft.jit(overrun)(np.zeros(3))


def test_a_returned_list_keeps_one_bound_from_step_to_step():
    def early(x, n):
        log = [0.5]
        for _ in range(n[0]):
            for v in x:
                if v > 2:
                    return np.array(log)
                if v > 0:
                    log.append(log[-1] + v)
        return np.array(log)

    check(early, np.array([1.0, -1, 0.5, 0.25, 3, 1]), np.array([2]))


def test_a_long_unrolled_loop_warns_with_its_line_and_the_reason():
    def keyed(x, steps):
        for n in range(steps):
            x = np.sin(np.cos(x * 2 + 1) * 3 - x) * {n: 0.5}[n] + np.tanh(x)
        return x

    with pytest.warns(UserWarning, match="unrolled.*hashing") as caught:
        trace(keyed, (normal(2), 3000), {})
    assert caught[0].lineno == keyed.__code__.co_firstlineno + 1
    with pytest.raises(ft.TracingError, match="far more than 1,000,000 operations"):
        trace(keyed, (normal(2), 10**6), {})


def test_ctrl_c_stops_an_endless_loop():
    @ft.jit
    def orbit(x):
        while x[0] < 2:
            x[0] = np.sin(x[0])

    orbit(np.array([3.0]))
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        orbit(np.ones(1))
    timer.join()


def test_methods_closures_and_comprehensions_are_converted():
    class Clamp:
        def __call__(self, v):
            return 0.0 if v < 0 else v

    def total(x):
        clamp, count = Clamp(), 0

        def note(v):
            nonlocal count
            if v > 0:
                count += 1
            return v

        return sum(clamp(note(v)) for v in x), np.array([v for v in x if v > 1]), count

    x = normal(200)
    assert_same(ft.jit(total)(x), total(x), rtol=1e-13)


def test_keywords_in_a_call_of_an_imported_modules_function():
    """From Python 3.13 they are compiled otherwise than in a method's call, which must not pass for edited source."""

    def upright(x):
        if np.sum(x, axis=0) > 0:
            return x + 0
        return -x

    assert ft.jit(upright)(np.array([1.0, -3])).tolist() == [-1, 3]
