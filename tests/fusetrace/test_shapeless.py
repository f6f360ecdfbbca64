"""One compilation for all sizes, and no size that is frozen silently."""

import itertools
import math
import sys

import numpy as np
import pytest
from oracle import assert_same, normal, plainly, sample

import fusetrace as ft

W = normal(6, 40)
TABLE = normal(100, 6)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def in_place(x):
    x[:, 0] += x.sum(1)
    out = np.zeros((x.shape[0] + 2, x.shape[1]))
    out[1:-1] = x
    return out


def recur(x):
    return ft.scan(lambda h, row: (np.tanh(h + row), h.sum()), np.zeros(x.shape[1]), x)


@ft.custom_function
def doubled(x):
    return x * x.shape[0]


@doubled.vjp
def _(x, g, y):
    return g * 7 * x.shape[0]


PROGRAMS = {
    "softmax": softmax,
    "sizes are numbers": lambda x: (x / (x.shape[0] + 1), x.size, np.shape(x), x.astype("f4") * x.shape[1] ** -0.5),
    "moments": lambda x: (x.sum(), x.sum(0), x.var(1), np.cumsum(x, 0), x.argmax(1)),
    "reshape": lambda x: (x.reshape(-1) * 2, x.T.reshape(np.prod(x.shape)), x[:, None].reshape(x.shape)),
    "products": lambda x: (x @ x.T, x.T @ x, x @ x[:, :, None].sum(0), np.einsum("ij,ik,il->jkl", x, x, x)),
    "made inside": lambda x: np.where(np.tri(*x.shape, dtype=bool), x, np.arange(x.shape[1])) + np.ones_like(x),
    "joined": lambda x: (np.concatenate([x, x * 2]), np.pad(x, 1), np.roll(x, 1, 1), np.stack([x, x], -1)[::-1]),
    "in place": in_place,
    "gradient": ft.grad(lambda x: (softmax(x @ x.T @ x / 50) * x).sum() + x.prod(1).sum()),
    "vmap": ft.vmap(lambda row: np.outer(row, row).sum(0)),
    "scan": recur,
    "gradient of scan": ft.grad(lambda x: recur(x)[1].sum()),
    "fori_loop": ft.grad(lambda x: ft.fori_loop(0, x.shape[1], lambda i, s: s + (x[:, i] ** 2).sum(), 0.0)),
    "rule and checkpoint": ft.grad(lambda x: ft.checkpoint(softmax)(doubled(x) / 99)[:, 0].sum()),
    "jacobian": lambda x: ft.jacrev(softmax)(x.sum(0)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compilation_serves_all_sizes(name):
    function, compiled = PROGRAMS[name], ft.jit(PROGRAMS[name], shapeless=True)
    for shape in [(3, 3), (0, 5), (1, 1), (2, 1), (1, 2), (67, 2), (2, 67), (1031, 131), (3, 3)]:
        got, want = normal(*shape), normal(*shape)
        assert_same((compiled(got), got), (plainly(function, want), want), rtol=1e-8, atol=1e-9)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    "sizes", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (2, 2, 2), (67, 600, 35), (700, 5, 1100)]
)
def test_products_of_any_size(sizes, every_width):
    def products(a, b):
        return np.maximum(a @ b, 1), b.T @ a.T, np.ascontiguousarray(a.T).T @ np.ascontiguousarray(b.T).T

    compiled, (m, k, n) = ft.jit(products, shapeless=True), sizes
    compiled(sample(5, 5, dtype="f4"), sample(5, 5, dtype="f4"))
    args = sample(m, k, dtype="f4"), sample(k, n, dtype="f4", seed=1)
    assert_same(compiled(*args), products(*args))
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(x),
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: x * math.sqrt(x.shape[0]),
        lambda x: x * int(x.shape[0] * 0.5),
        lambda x: x + 1 if x.shape[0] == 3 else x,
        lambda x: x + 1 if x.shape != (4, 6) else x,
        lambda x: x + 1 if x.shape[0] > 3 else x,
        lambda x: x + 1 if x.shape[0] % 2 else x,
        lambda x: x + 1 if x.size else x,
        lambda x: x * {3: 1.0}.get(x.shape[0], 2.0),
        lambda x: x * len(f"{x.shape[0] * 3}"),
        lambda x: (x[:2], x[3:], x[-4:-1], x[::2], x[: x.shape[0] // 2]),
        lambda x: np.squeeze(x),
        lambda x: x / 1000 ** x.shape[0] + 2 ** -x.shape[0] + x.shape[0] ** 30 / (1 << 9 * x.shape[0]),
        lambda x: x / (x.shape[0] * 10**20 + 1),
        lambda x: np.pad(x, ((0, -x.shape[0] % 4), (0, 0))),
        lambda x: x + TABLE[: x.shape[0]],
        lambda x: x + np.arange(600.0).reshape(100, 6)[: x.shape[0]],
        lambda x: np.fft.fftfreq(x.shape[0] + 1)[1:] @ x,
        lambda x: np.roll(x, 3, 0),
        lambda x: x.reshape(-1, 2, 3) + x.reshape(-1, 3).sum(),
    ],
)
def test_a_size_is_never_frozen_silently(function):
    for first in (1, 3):
        compiled = ft.jit(function, shapeless=True)
        for rows in (first, 4, 0, 1, 2, 3, 9):
            assert_same(compiled(sample(rows, 6)), function(sample(rows, 6)), rtol=1e-13, atol=1e-13)


def test_a_varying_size_never_broadcasts():
    add = ft.jit(np.add, shapeless=True)
    for shapes, traces in [(((3, 1), (3, 4)), 1), (((5, 1), (5, 2)), 1), (((5, 2), (5, 2)), 2), (((1, 2), (5, 2)), 3)]:
        assert_same(add(*[sample(*s) for s in shapes]), np.add(*[sample(*s) for s in shapes]))
        assert add.cache_info().traces == traces
    assert "the sizes no longer fit" in add.cache_info().last_retrace
    with pytest.raises(ValueError, match=r"\(2, 3\) \(2, 4\)"):
        add(sample(2, 3), sample(2, 4))


def test_errors_are_numpys():
    f = ft.jit(lambda x, i: x.max(0) @ W + x[i].sum(), shapeless=True)
    f(sample(3, 6), np.array([0]))
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        f(sample(2, 6), np.array([0, 3]))
    with pytest.raises(ValueError, match="zero-size"):
        f(sample(0, 6), np.array([0]))
    with pytest.raises(ValueError, match="not aligned"):
        f(sample(2, 5), np.array([0]))


def test_the_function_runs_once_and_later_calls_are_hits():
    calls = []

    def heads(x, w):
        calls.append(1)
        return (x @ w).reshape(x.shape[0], 4, -1).sum(1)

    compiled = ft.jit(heads, shapeless=True)
    for rows in [*range(1, 100), 1]:
        assert compiled(sample(rows, 3), sample(3, 4 * rows)).shape == (rows, rows)
    assert (len(calls), compiled.cache_info().hits) == (1, 99)


def test_long_sums_stay_accurate():
    f = ft.jit(lambda x: (x.sum(), x.sum(0)), shapeless=True)
    f(np.ones((2, 2), np.float32))
    x = np.full((3_000_001, 2), 0.1, np.float32)
    assert_same(f(x), (np.float32(600_000.2), np.full(2, 300_000.1, np.float32)), rtol=1e-6)
    assert f.cache_info().traces == 1


def test_draws():
    rng = ft.random.default_rng(3)
    f = ft.jit(lambda x: x + rng.normal(size=x.shape), shapeless=True)
    got, same = [f(np.zeros(n)) for n in (3, 0, 70)], ft.random.default_rng(3)
    assert_same(got, [same.normal(size=n) for n in (3, 0, 70)])
    assert f.cache_info().traces == 1


def test_new_sizes_run_no_python():
    f = ft.jit(lambda x, y: (x.reshape(-1, 4) @ y).sum(0), shapeless=True)
    f(np.ones(8), np.ones((4, 3)))
    arguments, called = [(np.ones(4 * n), np.ones((4, n + 1))) for n in range(1, 200)], []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    totals = list(itertools.starmap(f, arguments))
    sys.setprofile(None)
    assert (called, f.cache_info().traces) == ([], 1)
    assert all(x.tolist() == [4 * n] * (n + 1) for n, x in enumerate(totals, 1))


@pytest.mark.parametrize("example", [3, 20, 500])
def test_rows_of_every_length(example, every_width):
    def f(x, total):
        total += x[0]
        e = np.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True), (x > 0).sum(1), x.argmax(1), x @ x[0], x.min(), x[:, ::-1] * 2

    compiled = ft.jit(f, shapeless=True)
    for width in [example, *range(2, 70), 1025, 1031]:
        x, totals = np.random.default_rng(width).standard_normal((9, width)), np.ones((2, width))
        assert_same((compiled(x, totals[0]), totals[0]), (f(x, totals[1]), totals[1]), rtol=1e-10)
    assert compiled.cache_info().traces == 1
