"""A Python number that keeps changing stops causing traces, and never changes a result."""

import contextlib
import dataclasses

import numpy as np
import pytest
from oracle import assert_same, normal

import fusetrace as ft


def traces_for(f, calls, **options):
    compiled = ft.jit(f, **options)
    for args in calls:
        assert_same(compiled(*args), f(*args), rtol=1e-12)
    return compiled.cache_info().traces


def test_a_cache_is_sliced_by_its_position():
    cache, query = normal(4, 1000), normal(4)
    assert traces_for(lambda cache, q, pos: q @ cache[:, : pos + 1], [(cache, query, n) for n in range(1000)]) == 2


def test_the_number_of_steps():
    def record(x, steps):
        out, times = np.zeros((steps, 3)), np.linspace(0, 1, steps)
        for t in range(steps):
            out[t] = x = x * 0.9 + times[t]
        return out

    assert traces_for(record, [(normal(3), steps) for steps in (3, 5, 0, 1, 70)]) == 2


def test_a_float_that_is_tested():
    assert traces_for(lambda x, t: x if t < 1 else -x, [(normal(2), n / 4) for n in range(9)]) == 2


@dataclasses.dataclass
class Clock:
    u: np.ndarray
    t: float = 0
    ticks: int = 0

    def step(self):
        self.u += self.t
        self.t += 0.25
        self.ticks += 1


@pytest.mark.parametrize("is_passed", [True, False])
def test_an_instances_numbers_advance(is_passed):
    clock, plain = Clock(np.zeros(2)), Clock(np.zeros(2))
    step = ft.jit(Clock.step if is_passed else lambda: clock.step())
    for _ in range(30):
        step(*[clock] * is_passed)
        plain.step()
    assert_same(vars(clock), vars(plain))
    assert step.cache_info().traces == 2


def test_a_number_that_tracing_needs_stays_a_constant():
    calls = [(normal(6), rows, scale) for rows in (1, 2, 3) for scale in (1, 2, 3, 4)]
    assert traces_for(lambda x, rows, scale: x.reshape(rows, -1) * scale, calls) == 4


def test_ints_past_64_bits_stay_right():
    assert traces_for(lambda x, n: x * (3**n % 7), [(normal(2), n) for n in (1, 2, 50)]) == 3
    assert traces_for(lambda x, n: x * (n % 7), [(normal(2), n) for n in (1, 2, 3, 2**30, 2**70)]) == 4


def test_a_static_argument_is_never_traced():
    assert traces_for(lambda x, n: x * n, [(normal(2), n) for n in range(4)], static_argnums=1) == 4


def test_a_number_that_changes_with_the_shapes_stays_a_constant():
    assert traces_for(lambda x, n: x[:n], [(normal(n), n) for n in (2, 3)] + [(normal(3), n) for n in (2, 1)]) == 3


def test_an_instances_number_does_not_become_a_leaf():
    def total(clock):
        return sum(np.sum(x) for x in ft.tree.leaves(clock))

    assert traces_for(total, [(Clock(np.ones(2), t),) for t in (1.0, 2.0, 3.0)]) == 3


def test_an_if_on_a_captured_array_that_keeps_changing():
    level = np.zeros(3)

    def f(x):
        return x if level.sum() < 10 else -x

    compiled = ft.jit(f)
    for _ in range(8):
        level += 1
        assert compiled(2.0) == f(2.0)
    assert compiled.cache_info().traces == 3


def test_a_changing_array_stays_a_constant_if_its_value_is_needed():
    sizes = np.zeros(1, int)

    def reshaped(x):
        return x.reshape(sizes[0], -1)

    def either(x):
        return x[:2] if sizes[0] > 2 else "short"

    for f in (reshaped, either):
        compiled = ft.jit(f)
        for sizes[0] in (1, 2, 3, 4, 2, 6, 1):
            np.testing.assert_array_equal(compiled(np.arange(12.0)), f(np.arange(12.0)), strict=True)


class Quiet:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return kind is ValueError


def promoting(x, sign):
    return x + (200 if sign > 0 else 0.5)


def suppressing(x, sign):
    with Quiet():
        if sign > 0:
            raise ValueError
        x = x + 1
    return x


def stacking(x, sign):
    y = x + 1
    with contextlib.ExitStack() as stack:
        if sign > 0:
            stack.callback(y.fill, 0)
    return y


@pytest.mark.parametrize("f", [promoting, suppressing, stacking])
def test_a_result_does_not_depend_on_the_calls_before_it(f):
    x, level = np.array([100], np.uint8), np.zeros(1)
    by_number, by_array = ft.jit(f), ft.jit(lambda x: f(x, level[0]))
    for sign in (1, -1, 2, -2, 3, -3):
        level[0] = sign
        assert_same(by_number(x, sign), f(x, sign))
        assert_same(by_array(x), f(x, sign))
