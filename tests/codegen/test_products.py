"""Matrix products of every shape and layout, exact on whole numbers."""

import numpy as np
import pytest
from oracle import check, normal, sample
from plans import Plan

import fusetrace as ft
from fusetrace.codegen.cpu import gemm
from fusetrace.codegen.routines.microkernel import Tile

SHAPES = [
    (1, 300, 200),
    (200, 300, 1),
    (3, 70, 90),
    (5, 5, 100),
    (6, 16, 64),
    (37, 53, 41),
    (130, 2500, 75),
    (401, 33, 530),
    (90, 3, 90),
    (13, 20_011, 19),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_each_operand_as_it_is_and_transposed(m, k, n, dtype, every_width):
    a, b = sample(m, k, dtype=dtype), sample(k, n, dtype=dtype, seed=1)
    check(lambda a, b, at, bt: (a @ b, at.T @ b + 1, a @ bt.T, (at.T @ bt.T).T), a, b, a.T.copy(), b.T.copy())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w,
        lambda x, w: x.mT @ x,
        lambda x, w: w @ x.mT,
        lambda x, w: x[:, ::-2, 1:] @ w[1:, ::3],
        lambda x, w: np.einsum("bij,bik->jk", x, x),
        lambda x, w: np.einsum("bij,jk->kib", x, w),
        lambda x, w: np.einsum("bij,cij->bic", x, x),
        lambda x, w: np.tensordot(x[:, 1:], x[:, 1:], ((1, 0), (1, 0))),
        lambda x, w: np.tensordot(w, x[:, 1:], (0, 2)),
        lambda x, w: x.swapaxes(0, 1).reshape(30, -1) @ np.tile(w, (7, 1)),
        lambda x, w: (x @ w).reshape(7, 30, 2, 12).swapaxes(1, 2) * 2,
        lambda x, w: (x + 1) @ np.ones((24, 9)) + np.broadcast_to(w[0], (30, 24)) @ w[:, :9],
        lambda x, w: w.__imatmul__(w),
        lambda x, w: w.__isub__(x[0].T @ x[1]),
        lambda x, w: (x.astype("i4") @ w.astype("i2"), (x > 0) @ (w > 3), x.astype("f2") @ w.astype("f2")),
    ],
)
def test_batches_views_and_epilogues(function):
    check(function, sample(7, 30, 24), sample(24, 24, seed=1))


def test_a_batch_of_deep_products_with_an_epilogue():
    check(lambda x, bias: x.mT @ x * 2 + bias, sample(2, 30_001, 11), sample(11))


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    a, b = sample(13, 20) + 9, sample(20, 19) + 9
    a[-1, 3], b[4, -1] = np.nan, np.inf
    check(np.matmul, a, b)


def test_both_sides_repeat_the_same_elements():
    def f(v):
        rows, same = np.broadcast_to(v, (40, 40)), np.broadcast_to(v[1], (40, 40))
        return rows @ rows.T, same @ same

    check(f, sample(40))


@pytest.mark.parametrize("shape", [(131, 257), (1100, 301), (9000, 100)])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: a.T @ a,
        lambda a: a @ a.T if len(a) < 2000 else a[:500] @ a[:500].T,
        lambda a: (a.T @ a) * a[0] - np.arange(a.shape[1])[:, None],
        lambda a: a[:, 1:].T @ a[:, :-1],
        lambda a: np.stack([a, 2 * a]).mT @ np.stack([a, 2 * a]),
    ],
)
def test_a_matrix_times_its_own_transpose(function, shape, every_width):
    check(function, normal(*shape), rtol=1e-11, atol=1e-10)


def test_a_symmetric_product_of_any_size():
    compiled = ft.jit(lambda a: a.T @ a + 1, shapeless=True)
    for shape in ((200, 150), (3, 700), (700, 2)):
        np.testing.assert_allclose(compiled(a := normal(*shape)), a.T @ a + 1, atol=1e-10)


@pytest.mark.parametrize("steps", [range(40), range(41, 2, -1), range(1, 80, 2)], ids=str)
@pytest.mark.parametrize(
    ("product", "is_hoisted"),
    [
        (lambda a, b, i: a @ b[i], True),
        (lambda a, b, i: b[:, i] @ a, True),
        (lambda a, b, i: a[3:60:1, ::-2] @ b[i + 2, :45], True),
        (lambda a, b, i: a[:, i] @ a[:, i + 1 :], True),
        (lambda a, b, i: a[: 90 - i] @ b[89 - i], True),
        (lambda a, b, i: a[::-1][i:] @ b.reshape(2, 45, 90)[1, 3], False),
        (lambda a, b, i: a[:, :i] @ b[i, :i], False),
        (lambda a, b, i: a[i : i + 5] @ b[i], False),
        (lambda a, b, i: a @ b[i // 4], False),
    ],
)
def test_a_product_in_each_step(product, is_hoisted, steps):
    def stepped(a, b):
        total = np.zeros(90)
        for i in steps:
            result = product(a, b, i)
            total[: len(result)] = total[: len(result)] * 0.5 + result
        return total

    args = normal(90, 90), normal(90, 90, seed=1)
    check(stepped, *args, rtol=1e-11, atol=1e-11)
    assert ("tile_" in ft.lower(stepped, *args).dump("loops")) == is_hoisted


@pytest.mark.parametrize(("least_height", "is_wide"), [(gemm._LEAST_HEIGHT, True), (1, False)])
def test_a_thin_product_reads_long_runs_of_each_row(least_height, is_wide, monkeypatch):
    monkeypatch.setattr(gemm, "_LEAST_HEIGHT", least_height)
    plan = Plan(np.matmul, np.zeros((8, 30_000), np.float32), np.zeros((30_000, 10_000), np.float32))
    (call,) = plan.calls(Tile)
    assert (call.sizes[0] > 500) == is_wide
