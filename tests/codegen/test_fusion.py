"""What fuses, and what memory a program plans for."""

import re

import numpy as np
import pytest
from contestants import PROGRAMS, contestant
from oracle import check, normal, sample, without_source

import fusetrace as ft


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, g):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g


def gravity(pos, m):
    d = pos[None] - pos[:, None]
    r2 = (d * d).sum(-1) + 0.01
    return (d * (m / (r2 * np.sqrt(r2)))[..., None]).sum(1)


def smooth_twice(u):
    for _ in range(2):
        u = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def momentum(w, v, g):
    v *= 0.9
    v += g
    w -= 0.1 * v


def adam(w, m, v, g):
    m[...] = 0.9 * m + 0.1 * g
    v[...] = 0.99 * v * v + 0.01 * (g * g)
    w -= m / (np.sqrt(v) + 1e-8)


ROWS, ROW = (500, 300), (300,)
CASES = {  # a function, its arguments' shapes, its kernels, and the arrays of the first shape that it stores
    "elementwise": (lambda x: 0.5 * x * (1 + np.tanh(0.8 * (x + 0.04 * x**3))), [ROWS], 1, 0),
    "two outputs": (lambda x: (np.exp(x) + 1, np.exp(x) * x), [ROWS], 1, 0),
    "views": (lambda x: (x.T[::2] * 2).reshape(-1, 10)[::-1] + 1, [ROWS], 1, 0),
    "sum of products": (lambda x, y: (x * np.sin(y)).sum(), [ROWS, ROWS], 1, 0),
    "softmax": (softmax, [ROWS], 1, 0),
    "softmax of a batch": (softmax, [(7, 100, 200)], 1, 0),
    "softmax of a small batch": (softmax, [(3, 5, 259, 259)], 1, 0),
    "transpose": (lambda x: x.T * 2, [(1001, 333)], 1, 0),
    "transpose and original": (lambda x: x + x.T, [(333, 333)], 1, 0),
    "sum of matrix products": (lambda x, w: sum(x @ w[n] for n in range(6)), [ROWS, (6, 300, 300)], 6, 2),
    "layer norm": (layer_norm, [ROWS, ROW], 1, 0),
    "rows and columns": (lambda x: (softmax(x).sum(0), x.sum(1)), [ROWS], 1, 0),
    "argmax": (lambda x: x.argmax(1), [ROWS], 1, 0),
    "column centring": (lambda x: x - x.mean(0), [ROWS], 3, 0),
    "pairs": (gravity, [(700, 3), (700,)], 1, 0),
    "stencil": (smooth_twice, [(700, 700)], 1, 0),
    "in place": (momentum, [ROWS] * 3, 1, 0),
    "written and read again": (adam, [ROWS] * 4, 1, 0),
    "stack": (lambda x: np.stack([np.sin(x), np.cos(x)], -1), [ROWS], 1, 0),
    "dense layer": (lambda x, w, b: np.maximum(x @ w.T + b, 0), [ROWS, (300, 300), ROW], 1, 0),
    "two layers": (lambda x, w: np.tanh(np.tanh(x @ w) @ w), [ROWS, (300, 300)], 2, 1),
    "eight layers": (lambda x, w: [x := np.tanh(x @ w / 20) for _ in range(8)][-1], [ROWS, (300, 300)], 8, 2),
    "matrix-vector and back": (lambda x, w: np.tanh(x @ w) @ x, [ROWS, ROW], 1, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels_and_memory(name):
    function, shapes, kernels, stored = CASES[name]
    args = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    lowered = ft.lower(function, *args)
    assert lowered.num_kernels == kernels
    assert stored * args[0].nbytes <= lowered.peak_bytes < stored * args[0].nbytes + 1_000_000
    check(function, *args, rtol=1e-9, atol=1e-9)


def test_equal_kernels_are_compiled_once():
    def layers(x, ws):
        for w in ws:
            x = softmax(x @ w)
        return x

    def functions(count):
        return ft.lower(layers, normal(*ROWS), [normal(300, 300) for _ in range(count)]).dump("llvm").count("\ndefine ")

    assert functions(12) == functions(2)


def test_a_refused_fusion_gives_its_reason():
    text = ft.lower(lambda x: x - x.sum(0), normal(*ROWS)).dump("loops")
    assert "a new group because it needs the loop before it to have finished" in text


KERNELS = {
    "tiny_call": 1,
    "gelu": 1,
    "softmax": 1,
    "layernorm_grad": 1,
    "black_scholes_greeks": 1,
    "nbody": 1,
    "stencil": 1,
    "logistic_grad": 2,
    "pendulum_grad": 4,
    "mlp_step": 12,
    "per_example_grad_norms": 7,
    "transformer_grad": 30,
    "matmul": 1,
    "mixture_grad": 3,
    "pair_potential_grad": 2,
    "column_scores": 5,
    "wide_loss_grad": 1,
    "recurrent_grad": 9,
    "gated_block_grad": 7,
    "periodic_diffusion": 2,
    "image_filter": 1,
    "symmetrize": 1,
    "attention": 3,
    "resnet18": 53,
    "cnn_step": 24,
    "small_solves": 2,
    "cholesky_stack": 3,
    "riccati": 1,
    "gaussian_process": 18,
    "burgers": 1,
    "poisson": 9,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_benchmarks_fusions_and_results(name):
    """Without `jit`, a program runs on NumPy."""
    function, args = PROGRAMS[name](contestant("fusetrace"))
    assert ft.lower(function, *args).num_kernels == KERNELS[name]
    for got, want in zip(*map(ft.tree.leaves, (ft.jit(function)(*args), function(*args))), strict=True):
        assert np.linalg.norm(got - want) <= (1e-9 if want.dtype == float else 2e-4) * np.linalg.norm(want)


@pytest.mark.parametrize("rows", [8, 35, 1001, 9002])
@pytest.mark.parametrize("columns", [5, 32, 67])
def test_rows_in_blocks_and_side_by_side(rows, columns, every_width):
    def f(x, w):
        x[1:] += x[:-1] * w
        return (x @ w) // 3 @ x, np.sqrt(abs(x).sum(1, keepdims=True)) * x, x[2:] - x[1:-1] + x[:-2], (x * w).max(0)

    check(f, sample(rows, columns), sample(columns, seed=1))


def laplacian(u):
    return sum(np.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1)) - 2 * u.ndim * u


def blur(mode):
    def f(u):
        p = np.pad(u, 2, mode)
        return p[:-4, 2:-2] + p[4:, 1:-3] * p[2:-2, :-4] - p[1:-3, 4:]

    return f


FOLDED = {
    "ring": (laplacian, (300_001,)),
    "torus": (laplacian, (403, 301)),
    "three axes": (laplacian, (41, 53, 67)),
    "sum of a ring": (lambda u: (laplacian(u) * u).sum(), (300_001,)),
    "column sums": (lambda u: laplacian(u).sum(0), (403, 301)),
    "points on a ring": (lambda u: np.roll(u, 1, 0) * u, (50_001, 3)),
    "far shifts": (lambda u: np.roll(u, 1000) - np.roll(u, -70_000), (300_001,)),
    "halves": (lambda u: u + 2 * np.concatenate([-u[:, 150:], u[:, :150]], 1), (403, 301)),
    "backwards in steps": (lambda u: np.roll(u, 5)[::-3] * 2, (300_001,)),
    "transposed": (lambda u: np.roll(u, (2, 3), (0, 1)).T + 1, (403, 301)),
    "flattened": (lambda u: np.roll(u, 7) + u, (403, 301)),
    "picked": (lambda u: np.roll(u, 7)[(u * 70_000).astype(int)] + 1, (300_001,)),
    **{mode: (blur(mode), (403, 301)) for mode in ("constant", "edge", "reflect", "wrap")},
}


@pytest.mark.parametrize("name", FOLDED)
def test_concatenation_folds_into_indices(name, every_width):
    function, shape = FOLDED[name]
    assert ft.lower(function, sample(*shape)).peak_bytes < sample(*shape).nbytes // 4
    check(function, sample(*shape))


@pytest.mark.parametrize(("size", "step"), [(5, 1), (9, 1), (16, 1), (23, 2), (30, 1)])
def test_convolution_patches_are_not_copied(size, step, every_width):
    def convolve(x, w):
        patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::step, ::step]
        return np.maximum(np.einsum("nchwij,ocij->nohw", patches, w), 0)

    x, w = sample(200, 16, size, size, dtype=np.float32), sample(24, 16, 3, 3, dtype=np.float32)
    lowered = ft.lower(convolve, x, w)
    assert lowered.num_kernels == 1
    assert lowered.peak_bytes < 1_100_000
    check(convolve, x, w)


@without_source
def lu(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j] * (1 - 1 / (i + j + 50))


def test_an_unrolled_loop_becomes_a_table_of_calls():
    def matrix(n):
        return normal(n, n) + n * np.eye(n)

    lowered = ft.lower(lu, matrix(60))
    assert lowered.dump("llvm").count("\n") < lowered.dump("optimized").count("\n") / 3
    check(lu, matrix(30), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64, np.float16, np.float32])
def test_shared_kernels_take_sizes_and_constants(dtype):
    def f(x):
        totals = []
        for n in range(5, 45):
            part = x[n : 3 * n, : n * n * 2]
            totals += [np.maximum(part * np.asarray(n % 7 - 3).astype(dtype), part[::-1]).max(0)[n], part.min()]
        return totals

    check(f, sample(140, 4000, dtype=dtype))


@pytest.mark.parametrize("size", [3, 6, 16])
def test_small_carries_stay_in_registers(size, every_width):
    def step(y):
        return y + np.stack([y[(n + 1) % size] - y[n] for n in range(size)]) / 7

    loops = (
        lambda y: ft.fori_loop(0, 1000, lambda _, y: step(y), y),
        lambda y: ft.while_loop(lambda s: s[0] < 1000, lambda s: (s[0] + 1, step(s[1])), (0, y))[1],
    )
    for loop in loops:
        check(loop, normal(size, dtype=np.float32))
        text = ft.lower(loop, normal(size, dtype=np.float32)).dump("llvm")
        (body,) = [m[2] for m in re.finditer(r"(?s)\n(b\d+):\n(?=(.*?label %\1,))", text) if "fdiv" in m[2]]
        assert not re.search(r"(load|store) .*float.*, ptr %v", body.split("br i1")[0])
