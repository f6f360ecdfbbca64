"""Products that read float16, bfloat16, int8 and packed int4 weights at their own width."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same, check, sample
from plans import Plan

import fusetrace as ft

f32 = np.float32


def unpacked(q):
    return np.concatenate([q & 15, q >> 4], -1).astype(np.int8) - 8


def stored(kind, rows, width):
    """Narrow arrays, and the function that makes a float32 matrix of them. All sums over it are exact."""
    rng = np.random.default_rng(0)
    scales = f32(2) ** rng.integers(-2, 2, (rows, width // 32, 1)).astype(f32)
    small = lambda *shape: rng.integers(-127, 128, shape, np.int8)
    return {
        "float16": ((small(rows, width).astype(np.float16),), lambda w: w.astype(f32)),
        "bfloat16": ((small(rows, width).astype(bfloat16),), lambda w: w.astype(f32)),
        "int8 rows": ((small(rows, width), scales[:, 0].copy()), lambda q, s: q * s),
        "int8 blocks": ((small(rows, width // 32, 32), scales), lambda q, s: (q * s).reshape(rows, width)),
        "int4 blocks": (
            (small(rows, width // 32, 16).view(np.uint8), scales),
            lambda q, s: (unpacked(q) * s).reshape(rows, width),
        ),
        "with offsets": (
            (small(rows, width // 32, 32).view(np.uint8), scales, -64 * scales),
            lambda q, s, b: (q * s + b).reshape(rows, width),
        ),
    }[kind]


each_kind = pytest.mark.parametrize(
    "kind", ["float16", "bfloat16", "int8 rows", "int8 blocks", "int4 blocks", "with offsets"]
)


@each_kind
@pytest.mark.parametrize("count", [1, 3, 7, 70])
def test_values_on_either_side_and_either_way_round(kind, count):
    weights, widen = stored(kind, 101, 1120)
    x, y = sample(count, 1120, dtype=f32), sample(count, 101, dtype=f32)
    for product in (lambda w: x @ w.T, lambda w: w @ x.T, lambda w: y @ w, lambda w: w.T @ y.T):
        check(lambda weights, product=product: product(widen(*weights)), weights)


@each_kind
def test_with_other_vectors_and_varying_rows(kind, every_width):
    weights, widen = stored(kind, 700, 256)
    f = ft.jit(lambda x: x @ widen(*weights).T + 1, shapeless=True)
    for count in (5, 1, 48, 49, 0):
        x = sample(count, 256, dtype=f32)
        assert_same(f(x), x @ widen(*weights).T + 1)


@each_kind
@pytest.mark.parametrize("count", [1, 8, 200])
def test_the_wide_matrix_is_never_stored(kind, count):
    weights, widen = stored(kind, 4096, 1024)
    x = np.zeros((count, 1024), f32)
    for f in (lambda x, w: x @ widen(*w).T, lambda x, w: widen(*w) @ x.T):
        assert ft.lower(f, x, weights).peak_bytes < 4096 * 1024 // 2


def test_a_loop_does_not_widen_its_weights_beforehand():
    weights, widen = stored("int8 blocks", 2048, 2048)

    def repeated(x, weights):
        return ft.fori_loop(0, 100, lambda _, x: np.tanh(x @ widen(*weights).T), x)

    assert ft.lower(repeated, np.zeros(2048, f32), weights).peak_bytes < 2048 * 2048


def test_weights_that_are_written_afterwards_are_read_first():
    def f(x, w):
        wide = w.astype(f32)
        w += 1
        return x @ wide.T

    check(f, sample(20, 256, dtype=f32), sample(300, 256, dtype=np.int8))


def test_arithmetic_that_wraps_is_not_widened():
    q = np.arange(256, dtype=np.uint8)
    check(lambda q: ((q + 200).astype(f32), ((q >> 1) - 9).astype(f32), (q.astype(np.int8) >> 4).astype(f32)), q)


def test_float16_converts_with_one_instruction_where_there_is_one():
    assert "vcvtph2ps" in Plan(lambda w: w.astype(f32), np.ones(64, np.float16)).stages.assembly()
