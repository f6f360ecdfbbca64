"""What Python does by itself to a traced value or a compiled list is right, or is refused."""

import collections
import contextlib
import itertools
import sys

import numpy as np
import pytest
import tqdm.contrib
from oracle import check, normal

import fusetrace as ft

X = normal(50)


def match_bool(x):
    total = 0.0
    for i in range(50):
        match i % 2 == 0:
            case True:
                total += x[i]
            case _:
                total -= x[i]
    return total


def match_tuple(x):
    total = 0.0
    for i in range(50):
        match (i % 2 == 0, i % 3 == 0):
            case (True, False):
                total += x[i]
    return total


def match_data(x):
    match int(x[0] * 3):
        case 0 | 1 if x[1] < 9:
            return x[2]
        case -2:
            return x[3]
    match x[0] > 0:
        case True:  # which a NumPy bool is not
            return x[5]
        case np.False_:
            return x[6]
    return x[4] * ((x[0] > 0) is np.True_)


def equal_lists(x):
    hits, nothing = [i for i in range(50) if x[i] > 10], []
    return (
        hits == nothing,
        hits != nothing,
        [v * 1 for v in x] == list(x),
        [[v * 1 for v in x]] <= [list(x * 0 + 1)[:0]],
    )


class History(list):
    pass


def list_subclass(x):
    history = History()
    for v in x:
        history.append(v)
    return history[0], len(history)


def exits(x):
    if x[0] > 100:
        sys.exit("too large")
    return x[0]


def narrow_numbers(x):
    level, tolerance = 200, 1e-50
    if x[0] > 100:
        level, tolerance = x.astype(np.uint8)[0], x.astype(np.float32)[0]
    return float(level + 100), float(1 / tolerance)


def product_of_a_written_array(x):
    a, total = np.arange(10.0), x[0]
    for p, q in itertools.product(a, a):
        a[5] = x[1]
        total += p * q
    return total


def suppressed(x):
    total = x[0]
    for i in range(100):
        with contextlib.suppress(ZeroDivisionError):
            total += 1 / i
    return total


class Level:
    def __init__(self, value):
        self.value = value
        self.call = self.select = 2.0

    def __bool__(self):
        return bool(self.value > 0)


def own_truth(x):
    chosen = Level(x[0]) if x[1] > -9 else None
    return (1.0 if Level(x[0]) else 2.0) * chosen.call * chosen.select


def best_so_far(x):
    best = None
    for v in x:
        if v > 0 and (best is None or v < best):
            best = v
    return best


def first_match(x):
    return (
        next((i for i, v in enumerate(x) if v > 1), -1),
        next((v for v in x if v > 99), None),
        next(v for v in x if v > 0),
    )


def suppressed_assignment(x):
    y = x[2]
    if x[0] > 0:
        y = x[1]
    with contextlib.suppress(KeyError):
        y = {}["missing"]
    return y


def keyed_extremes(x):
    rng = np.random.default_rng(1)
    return (
        max((n for n in range(8)), key=lambda _: rng.random()),  # which is called once for each item
        min((n for n in [None, 3]), key=lambda n: n or 0),
        max((v for v in x), key=lambda v: v if v > 0 else -2 * v),
        min((v for v in x if v > 99), key=abs, default=-1.0) + x[0],
    )


def numpy_integers(x):
    total, doubled = 0.0, []
    for n, v in enumerate(x, np.uint8(250)):
        total += n * v
        doubled.append(2 * v)
    for n, v in enumerate(x, (x > -99).sum(dtype=np.uint8) * 5):
        total += n * v
    return total, doubled.pop(np.int64(3))


def in_ranges(x):
    n = (x[0] * 0 + 101).astype(np.int8)
    return (
        [n in values for values in (range(-100, 120, 3), range(119, -300, -3), range(-99, 999, 300), range(0))],
        n.astype(np.uint8) in range(-5, 300),
        [v in range(-7, 5, 3) for v in (x[0] * 0 - 1, x[0] * 0 + np.nextafter(-1, 0))],
        x[0] * 1e-20 in range(-5, 5),
    )


def zip_with_a_bar(x):
    total, pairs = 0.0, [tqdm.contrib.tzip]
    for _ in pairs[0](range(100), range(50), disable=True):
        total += x[0]
    return total


def order_of_a_dict(x):
    queue, entries = collections.OrderedDict(a=x[0], b=x[1]), {"a": x[0], "b": x[1]}
    for _ in range(101):
        queue.move_to_end(next(iter(queue)))
    for _ in range(101):
        first = next(iter(entries))
        entries[first] = entries.pop(first) + 1
    return list(queue.values()), list(entries.values())


def called_by_numpy(x):
    rows = np.apply_along_axis(lambda row: row[0] if row[1] > 0 else -row[0], 1, x.reshape(25, 2))
    return rows, np.piecewise(x, [x > 0], [lambda v: v * float(x[0]), 0])


@pytest.mark.parametrize(
    "function",
    [
        *(match_bool, match_tuple, match_data, equal_lists, list_subclass, exits, narrow_numbers),
        *(product_of_a_written_array, suppressed, own_truth, best_so_far, first_match),
        suppressed_assignment,
        keyed_extremes,
        *(numpy_integers, in_ranges, zip_with_a_bar),
        order_of_a_dict,
        called_by_numpy,
    ],
)
def test_as_in_python(function):
    check(function, X, rtol=1e-13)
    check(function, X[::-1].copy(), rtol=1e-13)


def test_a_branch_on_data_cannot_reorder_a_dict():
    def reinsert(x):
        entries = {"a": x[0], "b": x[1]}
        if x[0] > 99:
            entries["a"] = entries.pop("a")
        return list(entries.values())

    with pytest.raises(ft.TracingError, match="order of a dict's keys"):
        ft.jit(reinsert)(X)


def test_an_exit_on_data_happens_when_the_program_runs():
    with pytest.raises(SystemExit, match="too large"):
        ft.jit(exits)(X + 200)


def test_the_text_of_one_of_several_values_is_no_key():
    def lookup(x):
        trend = "up" if x[0] > 0 else "down"
        return {"k_up": 1.0}.get(f"k_{trend}", 0.0) if x[1] > 5 else {"k_up": 1.0, "k_down": 2.0}[f"k_{trend}"]

    with pytest.raises(ft.TracingError, match="using its text"):
        ft.jit(lookup)(X)


def test_an_int_and_a_float_compare_exactly():
    def compare(k):
        return int(k) == float(k), int(k) > float(k), float(k) >= int(k)

    for k in (2**53 + 1, 2**63 - 1, -(2**53) - 1, 7):
        check(compare, np.array(k))


def test_an_int_that_changes_stays_constant_where_only_python_can_be_right():
    def careful(x, k):
        try:
            return x * (1 / (k - 3))
        except ZeroDivisionError:
            return x

    for function in (careful, lambda x, k: x * 2 ** -(k % 5)):
        compiled = ft.jit(function)
        for k in (1, 2, 3, 4):
            np.testing.assert_array_equal(compiled(X, k), function(X, k))


class Quiet:
    def __enter__(self):
        return 3.0

    def __exit__(self, kind, error, traceback):
        return kind is KeyError


def test_a_manager_of_the_users_that_suppresses():
    def f(x, table):
        y = x[2]
        if x[0] > 0:
            y = x[1]
        with Quiet() as factor:
            y = factor * table["key"]
        return y

    assert ft.jit(f)(np.arange(3.0), {"key": 2.0}) == 6
    with pytest.raises(ft.TracingError, match="suppressed an exception, so `y` needs"):
        ft.jit(f)(np.arange(3.0), {})


def test_a_range_with_a_bar_is_rolled():
    def f(x):
        for _ in tqdm.trange(1000, disable=True):
            x = x / 2 + 1
        return x

    assert ft.lower(f, np.ones(3)).dump("traced").count("divide") == 1


def test_a_return_that_a_manager_suppresses():
    def f(x):
        y = x
        if x.sum() > 0:
            y = y + 1
        with Quiet():
            return {}["key"]
        return y

    with pytest.raises(ft.TracingError, match="suppressed an exception, so `y` needs"):
        ft.jit(f)(np.arange(3.0))


def test_an_exit_stack_in_a_branch_or_a_loop():
    def in_loop(x):
        y = x + 1
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                stack.callback(y.__iadd__, 1)
        return y

    def in_branch(x):
        with contextlib.ExitStack() as stack:
            if x.sum() < 0:
                stack.callback(x.fill, 0)

    assert ft.jit(in_loop)(np.zeros(2)).tolist() == [101, 101]
    with pytest.raises(ft.TracingError, match="it changes what the ExitStack holds"):
        ft.jit(in_branch)(np.ones(2))
