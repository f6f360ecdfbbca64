"""Errors are ours and NumPy's at once, and name the cause and the user's line."""

import array
import math
import pickle
import queue

import numpy as np
import pytest
from oracle import without_source

import fusetrace as ft
from fusetrace.tracer import trace


def hidden():
    """A plain array, even in a trace: one that a library makes."""
    return pickle.loads(ONES)


ONES = pickle.dumps(np.ones(3))
CASES = [
    (lambda x: {int(x.sum()): 1}, ft.TracingError, "hashing.*comes from `x`"),
    (lambda x: math.sqrt(-x[0, 0]), ValueError, "math domain error|nonnegative"),
    (lambda x: x.item(0, 0, 0), ValueError, "number of indices"),
    (lambda x: x.sum(x.argmax()), ft.TracingError, "a size.*Python int"),
    (lambda x: np.zeros(x.argmax() - 1), ValueError, "negative dimensions"),
    (lambda x: np.roots(x[0]), ft.TracingError, "cannot trace np.roots"),
    (lambda x: np.roots(x), ft.TracingError, "cannot trace np.roots"),
    (lambda x: np.frompyfunc(abs, 1, 1)(x), ft.TracingError, "cannot trace abs"),
    (lambda x: x.tobytes(), ft.TracingError, "cannot trace ndarray.tobytes"),
    (lambda x: np.maximum.accumulate(x * 1j), ft.TracingError, "with complex numbers"),
    (lambda x: np.pad(x, 1, "median"), ft.TracingError, "np.pad with mode='median'"),
    (lambda x: np.full(3, x.sum(), like=x), ft.TracingError, "np.full with the argument 'like'"),
    (lambda x: hidden().__getitem__(x.argmax(0)), ft.TracingError, "np.array"),
    (lambda x: hidden().__iadd__(x[0]), ft.TracingError, "plain array"),
    (lambda x: hidden().__setitem__(0, x[0, 0]), ft.TracingError, "needs the value"),
    (lambda x: x + x.T, ValueError, r"shapes \(2, 3\) \(3, 2\)"),
    (lambda x: x @ x, ValueError, "not aligned"),
    (lambda x: x.reshape(4), ValueError, "cannot reshape"),
    (lambda x: np.concatenate([x, x.T]), ValueError, "must match"),
    (lambda x: x[2], IndexError, "index 2 is out of bounds for axis 0 with size 2"),
    (lambda x: x[0, 0, 0], IndexError, "too many"),
    (lambda x: x[x], IndexError, "valid indices"),
    (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
    (lambda x: x & x, TypeError, "bitwise_and"),
    (lambda x: x.astype(int).__iadd__(0.5), TypeError, "same_kind"),
    (lambda x: x.astype("u1") + 256, OverflowError, "256"),
    (lambda x: x.astype(int) ** -x.astype(int), ValueError, "negative integer powers"),
    (lambda x: (x[:, x.argmax() + 7], x)[1], IndexError, "index 7 is out of bounds for axis 1 with size 3"),
]


@pytest.mark.parametrize(("function", "kind", "message"), CASES)
def test_error(function, kind, message):
    with pytest.raises(kind, match=message) as caught:
        ft.jit(function)(np.ones((2, 3)))
    assert isinstance(caught.value, ft.Error)
    assert f'test_errors.py", line {function.__code__.co_firstlineno}\n' in str(caught.value)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (np.ma.ones(2), "MaskedArray"),
        (np.ones((1, 1)).view(np.matrix), "matrix"),
        (np.array(["a"]), "dtype <U1"),
        (np.ones(1, "m8[s]"), "timedelta"),
        (array.array("d", [1.0]), r"Convert it with np\.array"),
    ],
)
def test_arguments_that_cannot_be_traced(argument, message):
    with pytest.raises(TypeError, match=f"`x` .*{message}"):
        ft.jit(lambda x: x)(argument)


def test_a_leaked_array_says_so():
    kept, outlet = [], queue.SimpleQueue()
    with pytest.warns(UserWarning, match=r"`outlet.put\(\)` is given a traced array"):
        ft.jit(lambda x: (None, outlet.put(x * 2))[0])(np.ones(2))
    kept.append(outlet.get())
    with pytest.raises(ft.TracingError, match="outside the trace"):
        kept[0] + 1
    with pytest.raises(ft.TracingError, match="outside the trace"):
        ft.jit(lambda x: x + kept[0])(np.ones(2))


def test_an_endless_trace_is_refused(monkeypatch):
    @without_source
    def f(x):
        while True:
            x = x + 1

    monkeypatch.setattr(trace, "MOST_OPERATIONS", 1000)
    with pytest.raises(ft.TracingError, match=r"ft\.scan"):
        ft.jit(f)(np.ones(2))
