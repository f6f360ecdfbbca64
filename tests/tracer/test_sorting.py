"""Sorting, searching and quantiles."""

import numpy as np
import pytest
from oracle import DTYPES, assert_same, check, normal, sample

import fusetrace as ft

METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation
interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased""".split()  # noqa: SIM905


def any_bits(shape, dtype):
    """Values from the whole range, and ties. Floats include infinities, and zeros and NaNs of both signs."""
    rng = np.random.default_rng(0)
    x = sample(*shape, dtype=dtype)
    if x.dtype != bool:
        x = np.where(
            rng.random(shape) < 0.3, x, rng.integers(256, size=(*shape, x.itemsize), dtype="u1").view(dtype)[..., 0]
        )
    if x.dtype.kind == "f":
        x.flat[::7] = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], x.flat[::7].size)
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_of_every_length_sort_stably(dtype):
    arrays = [any_bits(shape, dtype) for shape in [(3, 0), (0, 3), (2, 1), (50, 24), (9, 25), (3, 700), (20_000,)]]
    results = ft.jit(lambda xs: [(np.sort(x), np.argsort(x), np.sort(x, stable=True)) for x in xs])(arrays)
    for x, (values, order, stable) in zip(arrays, results):
        want = np.argsort(x, kind="stable")
        assert_same((values, order), (np.take_along_axis(x, want, -1), want))
        assert stable.tobytes() == np.take_along_axis(x, want, -1).tobytes()


def test_rows_sort_in_parallel_and_skewed_keys_sort():
    skewed = np.repeat(np.uint64(1) << np.arange(64, dtype="u8"), 30)[::-1]
    check(lambda *xs: [(np.sort(x), x.argsort(stable=True)) for x in xs], normal(300, 500), normal(2, 10**5), skewed)


def test_forms_of_sorting():
    def f(a, b):
        b[1:].sort(0)
        b.T[0].sort(kind="mergesort")
        orders = np.argsort(a, None, "stable"), a.argsort(1, stable=True), np.argsort(a[0, 0, 0])
        parts = np.partition(b, 2)[:, 2], np.take_along_axis(b, b.argpartition([1, -1]), 1)[:, 1]
        return np.sort(a, 0), np.sort(a, None), np.sort([b[0, 0], 1, 0]), orders, parts, np.lexsort(a, 0)

    check(f, sample(3, 4, 5), normal(4, 5))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_searching(dtype):
    def f(table, v, unsorted):
        found = [np.searchsorted(table[:n], v, side) for n in (0, 1, 2, 21, 32) for side in ("left", "right")]
        others = table.searchsorted(1.5), np.searchsorted([0, 2.5], v), np.isin(v, table), np.isin(v, [], invert=True)
        return found, others, np.searchsorted(unsorted, v, sorter=unsorted.argsort(stable=True))

    x = any_bits((32,), dtype)
    check(f, np.sort(x), any_bits((4, 16), dtype), x)


def test_digitize_and_interp():
    def f(x, xp, fp):
        bins = [np.digitize(x, edges, right) for edges in (xp, xp[::-1], [1, 1], []) for right in (False, True)]
        lines = np.interp(x, xp, fp), np.interp(x, xp, xp**2, -1, fp[0]), np.interp(x[0], [0, 1], [3, 5])
        return bins, lines, np.interp(x, xp[:1], fp[:1], 7), np.interp(x[:20], xp[:4], xp[3:], period=-3.7)

    xp = np.array([-2, -1, 0, 0.5, 0.5, 2, 3], "f4")
    x = np.concatenate([normal(30) * 2, xp, [np.nan, np.inf, -np.inf]])
    for fp in (normal(7), np.array([1, np.inf, np.inf, 2, 3, np.nan, 4])):
        check(f, x, xp, fp, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["int16", "float16", "float32", "float64"])
def test_medians_and_quantiles(dtype):
    def f(a, q, out):
        np.median(a, 1, out, keepdims=True)
        medians = np.median(a), np.median(a, (2, 0)), np.median(a, -1), np.median(a[:, :0], 1), np.median(a > 0, 0)
        plain = np.quantile(a, 0.3, 1), np.quantile(a, q, (0, 1), keepdims=True), np.quantile(a, 1, 2)
        skipping = np.nanmedian(a, 1), np.nanmedian(a), np.nanquantile(a, q[0], 0), np.nanpercentile(a, 40, 1)
        return medians, plain, skipping, np.percentile(a[1], [25, 100])

    a = (normal(3, 4, 5) * 50).astype(dtype)
    if a.dtype.kind == "f":
        a[0, :, 1] = a[2, 1, 3] = np.nan
    rtol = 0 if a.dtype.kind == "i" else np.finfo(dtype).eps
    check(f, a, np.array([[0, 0.5], [0.77, 1]]), np.zeros((3, 1, 5)), rtol=rtol)


def test_every_method_of_quantiles():
    def f(a, q, w):
        weighted = [
            g(a, q, 1, method="inverted_cdf", weights=w) for g, w in ((np.quantile, w), (np.nanquantile, [w] * 3))
        ]
        return [g(a, q, 1, method=method) for method in METHODS for g in (np.quantile, np.nanquantile)], weighted

    a = normal(3, 8)
    a[1, 2] = np.nan
    check(f, a, np.arange(33) / 32, np.array([0, 1, 2, 0, 3, 1, 1, 0]))


def test_sizes_may_vary():
    def f(x, v):
        return np.sort(x, 0), x.argsort(), np.median(x, 1), np.quantile(v, 0.3), np.interp(x, np.sort(v), v)

    compiled = ft.jit(f, shapeless=True)
    for args in [(normal(5, 7), normal(9)), (normal(40, 3000), normal(100)), (normal(6, 4), normal(4))]:
        assert_same(compiled(*args), f(*args), rtol=1e-13)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: np.sort(x, kind="best"), "sort kind"),
        (lambda x: np.partition(x, 3), "out of bounds"),
        (lambda x: np.searchsorted(x, 1, "middle"), "side"),
        (lambda x: np.searchsorted(x, 1, sorter=x.argsort() + 1), "out of range"),
        (lambda x: np.digitize(1, x), "monotonically"),
        (lambda x: np.quantile(x, x), r"range \[0, 1\]"),
        (lambda x: np.quantile(x, 0.5, weights=x), "inverted_cdf"),
    ],
)
def test_bad_arguments(f, message):
    for function in (f, ft.jit(f)):
        with pytest.raises(ValueError, match=message):
            function(np.array([1.0, 3, 2]))


@pytest.mark.parametrize("rank", [0, 49, 700, 15_000, -700, -50, -1])
@pytest.mark.parametrize("order", ["random", "rising", "few values"])
def test_partition_of_a_long_row(rank, order):
    x = np.random.default_rng(0).standard_normal(30_001).astype(np.float32)
    x = {"random": x, "rising": np.sort(x), "few values": x.round()}[order]
    values, positions = ft.jit(lambda x: (np.partition(x, rank), np.argpartition(x, rank)))(x)
    assert (values == x[positions]).all() and len(set(positions)) == len(x)
    assert values[:rank].max(initial=-9) <= values[rank] == np.sort(x)[rank] == values[rank:].min()
