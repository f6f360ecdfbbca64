"""Products that are computed in blocks of rows, as attention is, against the same function on NumPy."""

import numpy as np
import pytest
from oracle import assert_same, check, normal, plainly
from plans import Plan

import fusetrace as ft
from fusetrace import nn
from fusetrace.codegen.graph_passes import blocking
from fusetrace.codegen.graph_passes.blocking import chains

TOLERANCE = {"rtol": 1e-9, "atol": 1e-11}
Q, K, V = normal(3, 2, 3, 101, 6)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 24 rows of one or two heads."""
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 2 * 24 * 101 * 8)
    monkeypatch.setattr(chains, "_ROWS", 24)


def softmax(s, axis=-1):
    e = np.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def seen(n, k=0):
    return np.tri(n, k=k, dtype=bool)


def masked(mask, low=-np.inf):
    return lambda q, k, v: softmax(np.where(mask(q.shape[-2]), q @ k.mT / 2, low)) @ v


causal = masked(seen)
SKIPPING = {
    "causal": causal,
    "a later diagonal": masked(lambda n: seen(n, 30)),
    "a window": masked(lambda n: seen(n) & ~seen(n, -10)),
    "a large negative number": masked(seen, -1e9),
    "an added mask": lambda q, k, v: softmax(q @ k.mT + np.triu(np.full((101, 101), -np.inf), 1)) @ v,
    "no softmax": lambda q, k, v: np.tril(q @ k.mT) @ v,
    "the layer": lambda q, k, v: nn.scaled_dot_product_attention(q, k, v, is_causal=True),
    "shared heads": lambda q, k, v: nn.scaled_dot_product_attention(
        q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True
    ),
}
WHOLE_ROWS = {
    "no mask": lambda q, k, v: softmax(q @ k.mT) @ v,
    "a mask that only dims": masked(seen, -3.0),
    "a mask of -1e4, which large scores would pass": masked(seen, -1e4),
    "the other triangle": masked(lambda n: seen(n).T),
    "padding": lambda q, k, v: softmax(np.where(k[..., None, :, 0] > -1, q @ k.mT, -np.inf)) @ v,
    "over the first axis": lambda q, k, v: softmax(k @ q.mT, -2).mT @ v,
    "the hidden ones are counted": lambda q, k, v: np.exp(np.where(seen(101), q @ k.mT, 0)) @ v,
    "nearest neighbours": lambda q, k, v: ((q * q).sum(-1)[..., None] - 2 * q @ k.mT).min(-1),
    "sums both ways": lambda q, k, v: (np.exp(q @ k.mT).sum(-1), np.exp(q @ k.mT).sum(-2), np.exp(q @ k.mT).sum()),
}
ALL = SKIPPING | WHOLE_ROWS


def gradient(f):
    return ft.grad(lambda *args: sum(np.sin(x).sum() for x in ft.tree.leaves(f(*args))) + args[2].sum(), (0, 1, 2))


@pytest.mark.parametrize("name", ALL)
def test_values_and_what_is_skipped(name, small_blocks):
    primitives = Plan(ALL[name], Q, K, V).primitives
    assert ("scan" in primitives, "bind_size" in primitives) == (True, name in SKIPPING)
    check(ALL[name], Q, K, V, **TOLERANCE)


@pytest.mark.parametrize("name", ALL)
def test_gradients(name, small_blocks):
    assert "scan" in Plan(gradient(ALL[name]), Q, K, V).primitives
    assert_same(ft.jit(gradient(ALL[name]))(Q / 2, K, V), gradient(ALL[name])(Q / 2, K, V), 1e-7, 1e-8)


def test_two_layers_take_a_loop_each_way_and_all_four_skip(small_blocks):
    def model(q, k, v):
        x = causal(q, k, v) @ np.eye(6)[::-1]
        return causal(q + x, k + x, x) @ np.eye(6)[::-1]

    assert Plan(gradient(model), Q, K, V).primitives.count("bind_size") == 4
    assert_same(ft.jit(gradient(model))(Q, K, V), gradient(model)(Q, K, V), **TOLERANCE)


@pytest.mark.parametrize("name", ["causal", "a large negative number", "an added mask"])
@pytest.mark.parametrize(
    ("which", "value"), [(2, np.nan), (2, np.inf), (1, np.nan), (1, np.inf), (0, -1e12), (0, np.nan)]
)
def test_what_a_mask_does_not_hide_from_numpy_is_not_hidden(name, which, value, small_blocks):
    args = [abs(Q), abs(K), V.copy()]
    args[which][0, 1, 5 if which == 0 else 90] = value
    check(ALL[name], *args, **TOLERANCE)


@pytest.mark.parametrize(("subscripts", "rest"), [("abij,ij->abi", ()), ("abij,ijd->abid", (4,))])
def test_a_factor_with_rows_and_columns_counts_where_the_mask_is_zero(subscripts, rest, small_blocks):
    def f(q, k, weights):
        return np.einsum(subscripts, np.tril(q @ k.mT), weights)

    weights = np.ones((101, 101, *rest))
    assert "bind_size" in Plan(f, Q, K, weights).primitives
    check(f, Q, K, weights, **TOLERANCE)
    weights[2, 99] = np.inf
    assert np.isnan(ft.jit(f)(Q, K, weights)[:, :, 2]).all()
    check(f, Q, K, weights, **TOLERANCE)


def test_an_infinite_factor_that_comes_of_a_rows_own_sum_reaches_every_column(small_blocks):
    def f(q, k):
        s = np.tril(q @ k.mT)
        return np.einsum("abij,abi->abj", s, 1 / s.sum(-1))

    q = abs(Q)
    assert "bind_size" in Plan(f, q, K).primitives
    check(f, q, abs(K), **TOLERANCE)
    q[0, 0, 3] = 0
    assert np.isnan(ft.jit(f)(q, abs(K))[0, 0]).all()
    check(f, q, abs(K), **TOLERANCE)


def test_a_float32_that_overflows_is_not_hidden_by_a_factor_of_zero(small_blocks):
    def f(q, k):
        return (np.exp(np.tanh(q @ k.mT) * 100) * np.tri(101, dtype=np.float32)).sum(-1)

    q, k = np.zeros((2, *Q.shape), np.float32)
    q[..., 2, :] = k[..., 99, :] = 9
    assert np.isnan(ft.jit(f)(q, k)[..., 2]).all()
    check(f, q, k)


def left_padded(q, k):
    return softmax(np.where(seen(101) & (k[..., None, :, 0] < 50), q @ k.mT, -np.inf))


@pytest.mark.parametrize(
    "f",
    [
        lambda q, k, v: np.where((a := left_padded(q, k)) == a, a, 1 / 101) @ v,
        lambda q, k, v: left_padded(q, k).sum(-2),
        lambda q, k, v: left_padded(q, k).mT @ q,
        lambda q, k, v: np.where(seen(101), np.exp(q @ k.mT / 999), 0) / (k[..., :1] - 99) @ abs(v),
        gradient(lambda q, k, v: (left_padded(q, k) @ v)[..., 3:, :]),
    ],
)
def test_a_row_that_is_masked_whole_is_nan_in_every_column(f, small_blocks):
    padded = K.copy()
    padded[..., :3, 0] = 99
    for k in (K, padded):
        check(f, Q, k, V, **TOLERANCE)


def test_dropout_draws_the_same_numbers(small_blocks):
    def f(q, k, v):
        return nn.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)

    results = []
    for run in (gradient(f), ft.jit(gradient(f))):
        ft.random.seed(1)
        results.append(run(Q, K, V))
    assert_same(*results, **TOLERANCE)


@pytest.mark.parametrize("f", [causal, gradient(causal), SKIPPING["the layer"]], ids=["plain", "gradient", "layer"])
def test_varying_lengths(f, small_blocks):
    compiled = ft.jit(f, shapeless=True)
    assert "bind_size" in Plan(compiled, Q, K, V).primitives
    for length in (101, 2, 24, 25, 60):
        args = [x[:, :, :length] for x in (Q, K, V)]
        assert_same(compiled(*args), plainly(f, *args), **TOLERANCE)
    assert compiled.cache_info().traces == 1


def test_inside_a_loop(small_blocks):
    def f(q, k, v):
        return ft.fori_loop(0, 3, lambda _, v: causal(q + v, k, v), v)

    assert "bind_size" in Plan(f, Q, K, V).primitives
    check(f, Q, K, V, **TOLERANCE)


def test_scores_that_are_needed_whole_or_again_and_again_are_stored(small_blocks):
    def balanced(q, k, _):
        kernel, scales = np.exp(q @ k.mT / 9), np.ones(q.shape[:-1])
        for _ in range(5):
            scales = 1 / np.vecdot(kernel, 1 / (scales[..., None] * kernel).sum(-2)[..., None, :])
        return scales

    for f in (balanced, lambda q, k, v: softmax(q @ k.mT), lambda q, k, v: np.sort(q @ k.mT) @ v):
        assert any(x.shape == (2, 3, 101, 101) for op in Plan(f, Q, K, V).graph.ops for x in op.results)
        check(f, Q, K, V, **TOLERANCE)


@pytest.mark.parametrize("f", [causal, gradient(causal)], ids=["forward", "backward"])
def test_memory_is_linear_in_the_length(f):
    def planned(length):
        args = np.zeros((3, 1, 8, length, 64), np.float32)
        constants = Plan(f, *args).graph.constants()
        return ft.lower(f, *args).peak_bytes + sum(x.array.nbytes for x in constants)

    assert planned(8192) < 2.2 * planned(4096) < 2.2 * 96 * 2**20


def test_a_cache_is_read_up_to_its_position_and_compiles_once():
    def step(cache, x, position):
        cache[position] = x
        return softmax(cache[: position + 1] @ x) @ cache[: position + 1]

    compiled, caches = ft.jit(step), np.full((2, 5000, 8), np.nan)
    for position, x in enumerate(normal(40, 8)):
        assert_same(compiled(caches[0], x, np.int64(position)), step(caches[1], x, position), **TOLERANCE)
    assert compiled.cache_info().traces == 1
    extents = [loop.extent for loop in Plan(step, caches[0], x, np.int64(3)).loops()]
    assert max(extent for extent in extents if isinstance(extent, int)) < 100
