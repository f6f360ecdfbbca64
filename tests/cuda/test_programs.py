"""Programs give NumPy's results on the GPU, and stay within their memory."""

import random

import contestants
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from oracle import DTYPES, assert_same, check, normal, plainly, sample
from random_programs import random_program

import fusetrace as ft
from fusetrace import nn


def on_gpu(function, *args, **tolerances):
    check(function, *args, device="cuda", **tolerances)


def like_the_cpu(function, *args, rtol=1e-9, atol=1e-11):
    """For what NumPy cannot run alone."""
    assert_same(ft.jit(function, device="cuda")(*args), ft.jit(function)(*args), rtol, atol)


@pytest.mark.parametrize(
    ("first", "count", "large"), [(0, 50, False), (50, 50, False), (100, 50, False), (0, 20, True), (20, 20, True)]
)
def test_random_programs(gpu, first, count, large):
    compared = 0
    for seed in range(first, first + count):
        source, program, makers = random_program(random.Random(seed), large)
        wanted, given = ([make() for make in makers] for _ in range(2))
        try:
            assert_same(plainly(ft.jit(program, device="cuda"), *given), plainly(program, *wanted))
            assert_same(given, wanted)
            compared += 1
        except Exception as error:
            error.add_note(f"seed {seed}:\n{source}")
            if "view or a copy" not in str(error):
                raise
    assert compared > 0.8 * count


SHAPES = [(7,), (100_003,), (3, 5000), (5000, 3), (300, 301), (2100, 40), (9, 70, 33), (0, 50), (40, 1, 600)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reductions_along_every_axis(gpu, shape):
    def totals(x):
        every = [None, *range(x.ndim), (0, -1)][: x.ndim + 2 * (x.ndim > 1)]
        rows = (x - x.max(-1, keepdims=True, initial=0)).sum(0), np.cumsum(x, 0), np.cumsum(x, -1)
        return [(x.sum(axis), x.min(axis, initial=9), (x > 3).any(axis)) for axis in every], rows

    on_gpu(totals, sample(*shape))


def test_long_sums_are_accurate(gpu):
    x = np.full((2, 500_000), 0.1, np.float32)
    for total in ft.jit(lambda x: (x.sum() / 2, x.sum(1), x.T.copy().sum(0)), device="cuda")(x):
        np.testing.assert_allclose(total, 50_000, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "k", "n"), [(32, 16, 32), (70, 33, 45), (5, 3000, 7), (40, 1100, 130), (1300, 20, 1290)])
def test_products(gpu, m, k, n, dtype):
    def products(a, b, c):
        return np.maximum(a @ b + c, 0), b.T @ a.T if m < 1000 else None

    on_gpu(products, sample(m, k, dtype=dtype), sample(k, n, dtype=dtype, seed=1), sample(n, dtype=dtype))


def test_batched_products_and_convolutions(gpu):
    on_gpu(lambda a, b: np.einsum("bij,bkj->bik", a, b), sample(5, 37, 21), sample(5, 19, 21, seed=1))
    gradient = ft.grad(lambda w, x: (nn.MaxPool2d(2)(nn.conv2d(x, w, None, 1, 1)) ** 2).sum(), (0, 1))
    like_the_cpu(gradient, normal(8, 6, 3, 3), normal(3, 6, 12, 10))


def test_terms_past_the_end_add_no_nan(gpu):
    a, b = np.ones((20, 17)), np.ones((17, 20))
    a[3, -1] = np.inf
    on_gpu(np.matmul, a, b)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [3, 300, 20_000])
def test_repeated_indices(gpu, dtype, count):
    def scattered(x, i, v):
        last, largest, total = x.copy(), x.copy(), x.copy()
        last[i] = v
        np.maximum.at(largest, i, v)
        np.add.at(total, i[:300], v[:300])
        return last, largest, total, x[i]

    indices = np.random.default_rng(0).integers(-11, 11, count)
    on_gpu(scattered, sample(11, 5, dtype=dtype), indices, sample(count, 5, dtype=dtype, seed=1))


def test_a_few_repeated_indices_into_a_large_array(gpu):
    def assign(x, i, j, v):
        x[i, j] = v

    on_gpu(assign, np.zeros((90, 80, 2)), np.array([[3, 3, 3], [7, -87, 7]]), np.array([1, 2, 1]), normal(2, 3, 2))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_arithmetic_is_bit_identical(gpu, dtype):
    x, y, z = (normal(5000, seed=n).astype(dtype) for n in range(3))
    x[:6] = [np.nan, np.inf, -0.0, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max, 1]
    on_gpu(
        lambda x, y, z: (x * y + z, x * y - z, x / y, np.sqrt(x), x % y, x // y, np.maximum(x, y), np.rint(x)), x, y, z
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_is_within_4_ulp(gpu, dtype):
    names = "exp expm1 log log1p log10 sin cos tan arcsin arctan sinh tanh arcsinh arccosh arctanh cbrt"
    functions = [*[getattr(np, name) for name in names.split()], scipy.special.erf, lambda x: abs(x) ** (x / 1e8)]
    x = np.concatenate([normal(2000) * scale for scale in (0.3, 5, 1e7)]).astype(dtype)
    wide = np.longdouble if dtype is np.float64 else np.float64
    results = ft.jit(lambda x: [f(x) for f in functions], device="cuda")(x)
    for got, f in zip(results, functions):
        want = plainly(lambda f=f: f(x.astype(np.float64 if f in functions[-2:] else wide)).astype(dtype))
        np.testing.assert_array_max_ulp(got[np.isfinite(want)], want[np.isfinite(want)], 4)
        np.testing.assert_array_equal(got[~np.isfinite(want)], want[~np.isfinite(want)])


@pytest.mark.parametrize("size", [1, 100, 30_000])
def test_control_flow(gpu, size):
    def step(x, t):
        return np.roll(x, 1) / (1 + abs(x).max()) + t, x.sum()

    def flow(x):
        scanned = ft.value_and_grad(lambda x: ft.scan(step, x, np.arange(5.0))[1].sum())(x)
        halved = ft.while_loop(lambda x: abs(x).max() > 0.01, lambda x: x / 2, x)
        grown = ft.while_loop(lambda x: x.sum() < 1e6, lambda x: x * 3, abs(x) + 1)
        branches = [ft.cond(sign * x[0] > 0, np.sin, lambda x: x - x.mean(), x) for sign in (1, -1)]
        return scanned, halved, grown, branches, ft.fori_loop(0, 9, lambda i, x: x * 0.5 + i, x)

    like_the_cpu(flow, normal(size))


@pytest.mark.parametrize("size", [3, 500, 50_000])
def test_a_failed_check_stops_the_program(gpu, size):
    @ft.jit(device="cuda")
    def f(x, i):
        x += 1
        picked = x[i]
        x += 10
        return ft.while_loop(lambda x: x.sum() < 1e7, lambda x: x * 2, x + picked)

    x = np.zeros(size)
    with pytest.raises(IndexError, match=rf"(?s){size} is out of bounds.*x\[i\]"):
        f(x, np.int64(size))
    assert x.max() <= 1
    assert f(x, np.int64(-1)).sum() >= 1e7


def test_varying_sizes(gpu):
    def f(x, w):
        y = np.exp(x - x.max(1, keepdims=True, initial=0))
        return y / (1 + y.sum(1, keepdims=True)), x.sum(0), x.sum(), x @ w, x.T @ x, np.cumsum(x, 0)

    compiled = ft.jit(f, shapeless=True, device="cuda")
    for rows, columns in [(9, 7), (0, 5), (5, 0), (1, 1), (2, 300), (3001, 18)]:
        x, w = normal(rows, columns), normal(columns, 6)
        assert_same(compiled(x, w), f(x, w), 1e-9, 1e-9)
    assert compiled.cache_info().traces == 1


def test_complex_numbers_and_random_draws(gpu):
    z = normal(40, 40) + 1j * normal(40, 40, seed=1)
    on_gpu(lambda z: (z @ z.conj().T, abs(z).sum(0), np.exp(z) / z), z, rtol=1e-10, atol=1e-12)
    ours, theirs = ft.random.default_rng(1), ft.random.default_rng(1)
    draw = ft.jit(lambda: ours.random(1000), device="cuda")
    for _ in range(2):
        assert_same(draw(), theirs.random(1000))


def test_any_grid_does_the_whole_kernel(simulated):
    simulated.most_blocks = 3
    on_gpu(lambda x: (x * 2, x - x.sum(1, keepdims=True), x.sum(0), x @ x.T), sample(150, 400))


def test_rows_too_long_for_shared_memory(gpu):
    like_the_cpu(lambda x: scipy.special.softmax(np.tanh(x), 1), normal(66, 6000))


@pytest.mark.gpu
@pytest.mark.parametrize("name", contestants.PROGRAMS)
def test_the_benchmark_programs(real, name):
    function, args = contestants.PROGRAMS[name](contestants.contestant("fusetrace"))
    for got, want in zip(*[ft.tree.leaves(ft.jit(function, device=device)(*args)) for device in ("cuda", "cpu")]):
        assert np.linalg.norm(got - want) <= 1e-3 * np.linalg.norm(want)


def test_a_reduction_in_parts_starts_within_its_task(gpu):
    """Each thread's position depends on the length of its part, and so on the counter of the tasks."""
    x = normal(3, 70, 90)
    assert_same(ft.jit(lambda x: x[:2, ::2].max(), device="cuda", shapeless=True)(x), x[:2, ::2].max())


@pytest.mark.parametrize("size", [3, 6])
def test_small_linear_algebra_and_ffts(gpu, size):
    def everything(a):
        la, positive = np.linalg, a @ a.mT + np.eye(size)
        return la.solve(a, positive), la.det(a), la.cholesky(positive), la.qr(a), la.eigh(a), la.svd(a), np.fft.rfft2(a)

    on_gpu(everything, normal(40, size, size), rtol=1e-9, atol=1e-9)


def test_a_sparse_product(gpu):
    matrix = scipy.sparse.random_array((30, 20), density=0.2, format="csr", rng=0)
    on_gpu(lambda x: matrix.T @ (matrix @ x), normal(20, 2), rtol=1e-12)


def test_numpys_generators_point_to_ours(gpu):
    with pytest.raises(ft.TracingError, match=r"on a GPU.*ft\.random"):
        ft.jit(lambda x: x + np.random.rand(), device="cuda")(normal(3))
