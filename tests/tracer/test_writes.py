"""In-place code: views, write-back to arguments, and arrays made inside the function."""

import functools

import numpy as np
import pytest
from oracle import check, sample

import fusetrace as ft

STATEMENTS = """
a[1] = v; a[:, 0] += 1; a[2, 3] = a[0, 0]
a[1:] = a[:-1]
a[::-1] += a
a[:, :4] += a[:, :4].T
row = a[0]; a += 1; r = row * 2; row[:] = 0
old = a.copy(); a[0] = 9; r = old
t = a[0] * 2; a[0] = 1; r = t + a[0]
x = a[0, 0]; a[0, 0] = 50; y = x; y += 1; r = x, y
a.T[1:3, 0] = 7; a.reshape(-1)[5] = 8; a.ravel()[::5] -= 1; a.flatten()[0] = 99
a[:, ::2].reshape(2, -1)[0] = 7; a[:, :5].reshape(-1)[0] = 8; a.T.ravel()[1] = 9
b = (a * 2).reshape(-1); b[3] = 0; r = b
for n in range(1, 4): a[n] += a[n - 1]
for row in a: row -= v
a[i] = v; a[i, i] += 10; a[:, i] *= 2
a[[1, 1], [2, 2]] = v[:2]; a[i] = a[i[::-1]]
row = a[i[0]]; row += 1; a[i[1]][2] = 5; r = row
a[a > 0] = 0; a[v[:4] < 0] = 3; a[np.arange(4) > 1] = v
a[0], a[1] = a[1], a[0]
a[...], v[...] = v, a[1].copy()
a.fill(2); np.copyto(a, v, where=v > 0); np.fill_diagonal(a, v); a.flat[::7] = 5
np.einsum("ii->i", a[:, :4])[...] = 0; np.split(a, 2)[1] *= 3; a.view("i8")[0] = 0
np.asarray(a)[0] = 1; np.array(a)[1] = 2; a.astype(float, copy=False)[2] = 3; np.ascontiguousarray(a)[3] = 4
np.put_along_axis(a, a.argmax(1)[:, None], -9, 1)
r = np.zeros(5); view = r[1:]; r[0] = 1; view[0] = a.sum(); view += 1
r = np.empty((2, 6)); r[0] = v; r[1] = r[0] * 2
r = zeros(6, "i4"); r[i] = a[0, :3]
r = np.arange(6.0) ** 2; r += v; r[i[0]] = 0
r = np.zeros_like(a); r[1:-1] = a[2:] - a[:-2]; a[:] = r
r = np.ndarray((2,), dtype=a.dtype); r[:] = v[:2]
k = np.ones(3); before = v[:3] * k; k[0] = 5; r = before, v[:3] * k
k = np.array([3, 1, 2]); k.sort(); r = v[: k[-1]] if k.sum() > 2 else None
""".strip().splitlines()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("statements", STATEMENTS, ids=lambda text: text[:30])
def test_statements(statements, order):
    scope = {"np": np, "zeros": np.zeros, "__name__": __name__}
    exec(f"def f(a, v, i):\n    r = None\n    {statements}\n    return r", scope)
    a = sample(6, 4).T if order == "F" else sample(4, 6)
    check(scope["f"], a, sample(6, seed=1), np.array([3, 0, -2]))


def test_a_write_that_depends_on_layout_follows_each_layout():
    @ft.jit
    def f(x):
        x.reshape(-1)[1] = 7

    c, fortran = np.zeros((2, 3)), np.zeros((2, 3), order="F")
    f(c), f(fortran)
    assert (c.sum(), fortran.sum()) == (7, 0)


def test_a_write_that_depends_on_an_unknown_layout_is_refused():
    def f(x):
        y = x.T * 2
        y.reshape(-1)[0] = 7
        return y

    with pytest.raises(ft.TracingError, match=r"view or a copy(.|\n)*y.reshape\(-1\)\[0\] = 7"):
        ft.jit(f)(np.ones((2, 3)))


def test_an_array_passed_twice_is_one_array():
    @ft.jit
    def f(a, b):
        a += 1
        return b * 1

    x, y = np.zeros(2), np.zeros(2)
    assert [f(x, y)[0], f(x, x)[0], f(x[:], x[:])[0], f(x, y)[0], x[0]] == [0, 2, 3, 0, 4]


def test_partly_overlapping_arguments_are_refused_only_if_written():
    @ft.jit
    def add(a, b):
        a += b

    x = np.arange(6.0)
    add(x[:3], x[3:])
    with pytest.raises(ValueError, match="writes to `a`, but it shares part of its memory with `b`"):
        add(x[:3], x[1:4])
    add(x[::2], x[1::2])
    assert x.tolist() == [8, 5, 10, 3, 9, 5]
    assert ft.jit(np.add)(x[:3], x[1:4]).tolist() == [13, 15, 13]


def test_a_read_only_argument_is_never_written():
    @ft.jit
    def clear(x):
        x[0] = 0

    clear(np.ones(2))
    frozen = np.ones(2)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match=r"read-only(.|\n)*x\[0\] = 0"):
        clear(frozen)


def test_a_failed_index_check_comes_before_the_write():
    def put(x, i):
        x[i] = 1

    x = np.zeros(100)
    with pytest.raises(IndexError, match="index 100 is out of bounds"):
        ft.jit(put)(x, np.arange(50, 101))
    assert x[-1] == 0


def test_an_array_made_by_a_cached_helper_works_after_the_trace():
    @functools.cache
    def table(n):
        return np.arange(n) * 2.0

    assert ft.jit(lambda x: x + table(3))(np.ones(3)).tolist() == [1, 3, 5]
    assert (table(3) + 1)[2] == np.asarray(table(3)).sum() - 1 == 5
    assert ft.jit(lambda i: table(3)[i])(np.array([2, 0])).tolist() == [4, 0]


def test_a_write_that_another_holder_would_miss_is_refused():
    def f(x):
        buffer = np.zeros(2)
        outside = buffer.__array__()
        buffer[0] = x[0]
        return outside

    with pytest.raises(ft.TracingError, match="also holds"):
        ft.jit(f)(np.ones(2))


def test_numpy_is_itself_again_after_a_trace():
    def f(x):
        assert np.sum is SUM and np.float32 is FLOAT32
        raise KeyError("mine")

    SUM, FLOAT32, ZEROS = np.sum, np.float32, np.zeros
    with pytest.raises(KeyError, match="mine"):
        ft.jit(f)(np.ones(2))
    assert type(np) is type(functools) and np.zeros is ZEROS
