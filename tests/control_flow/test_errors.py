"""After an error at run time, the arguments hold the writes that Python would have made, and no others."""

import copy

import numpy as np
import pytest

import fusetrace as ft


def overwritten_later(a, b, k):
    a[:] = b * 2
    b[k] = 1
    a[:] = 0


def computed_before_and_assigned_after(a, b, k):
    new = a - 0.5 * b
    assert k < 4
    a[:] = new


def copy_of_an_argument_that_is_replaced(a, b, k):
    other = a.copy()
    other[0] = 7
    value = other[k]
    a[:] = value


def contents_swapped(a, b, k):
    a[:], b[:] = b.copy(), a.copy()
    assert k < 4, f"{a[0]}"
    a += b


def written_in_the_branch_that_raises(a, b, k):
    if k > 3:
        b[1:] = a[:-1]
        raise KeyError(int(k))
    a *= 3


def written_later_in_the_step(a, b, k):
    u, v = a, b
    for step in range(100):
        assert step < 50 or k < 4
        u[:] = v[::-1] + step
        u, v = v, u


def in_a_fori_loop(a, b, k):
    def step(i, total):
        total = total + b[k * (i // 50)]
        a[:] = a[::-1] + 1
        return total

    return ft.fori_loop(0, 100, step, b[0])


@pytest.mark.parametrize("dtype, size", [(np.float64, 4), (np.complex64, 4), (np.float32, 200_000)])
@pytest.mark.parametrize(
    "function",
    [
        overwritten_later,
        computed_before_and_assigned_after,
        copy_of_an_argument_that_is_replaced,
        contents_swapped,
        written_in_the_branch_that_raises,
        written_later_in_the_step,
    ],
)
def test_arguments_after_an_error(function, dtype, size):
    compiled, a = ft.jit(function), np.arange(size).astype(dtype)
    args = [a, a[::-1] * (2j if dtype is np.complex64 else 2), np.array(size)]
    got, want = copy.deepcopy(args), copy.deepcopy(args)
    for call, arrays in ((function, want), (compiled, got)):
        with pytest.raises((IndexError, AssertionError, KeyError)):
            call(*arrays)
    np.testing.assert_array_equal(got[:2], want[:2])
    for call, arrays in ((function, want), (compiled, got)):
        call(*arrays[:2], np.array(2))
    np.testing.assert_array_equal(got[:2], want[:2])


def test_in_a_fori_loop():
    with pytest.raises(IndexError):
        ft.jit(in_a_fori_loop)(a := np.arange(4.0), np.ones(4), np.array(4))
    assert a.tolist() == [50, 51, 52, 53]


def test_an_exception_that_is_certain_has_its_values():
    def fails(x):
        raise ValueError(f"at {x[1]}")

    with pytest.raises(ValueError, match=r"^at 1\.0"):
        ft.jit(fails)(np.arange(3.0))


def test_a_message_shows_the_values_before_the_arguments_are_stored():
    with pytest.raises(AssertionError, match=r"^5\.0"):
        ft.jit(contents_swapped)(np.zeros(4), np.full(4, 5.0), np.array(4))


def test_every_step_raises_with_a_variable_of_the_loop():
    def f(x, divisor):
        last = 0
        for _ in range(100):
            if divisor == 0:
                raise KeyError(last)
            last = 7 // divisor
        return x + last

    with pytest.raises(KeyError, match="0"):
        ft.jit(f)(np.ones(3), 0)
