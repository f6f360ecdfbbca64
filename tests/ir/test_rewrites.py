"""Each rewrite rule fires on its case, and gives what the interpreter gives without it, on the most awkward values."""

import itertools

import numpy as np
import pytest
from plans import Plan

import fusetrace as ft
from fusetrace._jit.jitted import trace
from fusetrace.ir.builder import build
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.ops import elementwise, indexing, movement
from fusetrace.ir.passes import simplify
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.expand import inline_calls
from fusetrace.ir.rewrites.rules import RULES
from fusetrace.ir.types import ArrayType

BY_NAME = {rule.rewrite.__name__: rule for rules in RULES.values() for rule in rules}
FLOATS, INTEGERS, BOOLS = [np.float16, np.float32, np.float64], [np.int8, np.uint8, np.int64, np.uint64], [np.bool_]
NUMBERS = FLOATS + INTEGERS


def awkward(dtype):
    """Eight values."""
    if dtype is np.bool_:
        return np.arange(8) % 3 == 0
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        return np.array([np.nan, -0.0, 0.0, np.inf, -np.inf, limits.max, limits.smallest_subnormal * 3, -1.5], dtype)
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, 0, 1, limits.min + 1, limits.max - 1, 7, limits.max // 2 + 1], dtype)


def emitting(make):
    """A case that the tracer would not record as it stands."""
    return lambda x, y: build("case", [ArrayType(x.dtype, x.shape)] * 2, lambda b, xs: [make(b, *xs)])


def twice(primitive, first, second):
    return emitting(lambda b, x, _: b.emit(primitive, b.emit(primitive, x, **first), **second))


def written(x, y):
    x = x.copy()
    x[2:5] = y[:3]
    return x


def scattered(x, y):
    x = x.copy()
    x[:, np.array([5, 3, 1])] = y[:, :3]
    return x


# Each takes two arrays of 8 x 8, which hold all pairs of awkward values.
CASES = {
    "before_broadcast": (NUMBERS, [lambda x, y: np.broadcast_to(x[:, 0], (3, 8)) + np.broadcast_to(y[0], (3, 8))]),
    "plus_zero": (NUMBERS, [lambda x, _: (x - 0, x + x.dtype.type(-0.0), x + 0, 0 - x, x - x.dtype.type(-0.0))]),
    "times_zero": (INTEGERS, [lambda x, _: (x * 0, 0 * x, x.astype(float) * 0)]),
    "by_one": (NUMBERS, [lambda x, _: (x * 1, 1 * x, x / 1, 1 / x)]),
    "by_power_of_two": (FLOATS, [lambda x, _: (x / 4, x / -0.5, x / 2**14, x / 3)]),
    "undone": (NUMBERS, [lambda x, y: (np.negative(-x), np.invert(~(x < y)))]),
    "same_dtype": (NUMBERS, [emitting(lambda b, x, _: b.emit(elementwise.convert, x, dtype=x.dtype))]),
    "no_choice": (NUMBERS, [lambda x, y: np.where(x < y, x, x)]),
    "choice_of_bools": (
        BOOLS,
        [lambda x, y: [np.where(x, *pair) for pair in itertools.permutations([True, False, x, y], 2)]],
    ),
    "with_known_bool": (BOOLS, [lambda x, _: [(x & k, k | x, x ^ k) for k in (False, True)]]),
    "same_shape": (NUMBERS, [emitting(lambda b, x, _: b.emit(movement.reshape, x, shape=x.shape))]),
    "broadcast_twice": (
        NUMBERS,
        [twice(movement.broadcast, {"shape": (8, 2, 8), "axes": (0, 2)}, {"shape": (3, 8, 2, 8), "axes": (1, 2, 3)})],
    ),
    "reshape_twice": (NUMBERS, [twice(movement.reshape, {"shape": (4, 16)}, {"shape": (64,)})]),
    "transpose_twice": (NUMBERS, [lambda x, _: (x.reshape(2, 4, 8).transpose(1, 2, 0) * 1).transpose(0, 2, 1)]),
    "known_count": (NUMBERS, [emitting(lambda b, *_: b.emit(movement.count, size=5))]),
    "one_term": (NUMBERS, [lambda x, _: x[:, 1:2].max(1), lambda x, _: x[..., None].sum(-1, dtype=x.dtype)]),
    "one_piece": (NUMBERS, [emitting(lambda b, x, _: b.emit(indexing.concatenate, x, axis=1))]),
    "slice_twice": (NUMBERS, [lambda x, _: (x[::-1, 2:] * 1)[1::2, 3]]),
    "slice_of_uniform": (NUMBERS, [lambda x, _: np.full((4, 4), x[1, 1]).copy()[1:]]),
    "slice_of_update": (NUMBERS, [lambda x, y: written(x, y)[2:5]]),
    "slice_of_concatenation": (
        NUMBERS,
        [lambda x, y: [np.concatenate([x, y])[k] for k in (slice(9, 12), slice(7, 9), 8, 7, slice(15, 8, -2))]],
    ),
    "whole_or_no_update": (
        NUMBERS,
        [emitting(lambda b, x, y: b.emit(indexing.update, x, y, window=indexing.whole(x.shape)))],
    ),
    "regular_gather": (
        NUMBERS,
        [lambda x, _: (x[np.arange(1, 8, 3)], x[:, np.array([6, 4, 2])], x[np.array([1, 2, 4])])],
    ),
    "regular_scatter": (NUMBERS, [scattered]),
}


# Each takes two arrays of 32 x 32.
def below_a_guarded_peak(scores):
    """As in the layers' attention."""
    peak = ft.stop_gradient(scores).max(1, keepdims=True)
    return np.exp(scores - np.where(peak == -np.inf, 0, peak))


PRODUCTS = {
    "part_of_product": [lambda a, b: (a @ b)[-1], lambda a, b: (a @ b)[2:9:3, 5], lambda a, b: (a.T @ b)[:, :4]],
    "diagonal_of_product": [lambda a, b: np.trace(a @ b), lambda a, b: np.diag(a @ b.T)],
    "cheaper_association": [lambda a, b: a @ b @ b[0], lambda a, b: a[0] @ (a @ b), lambda a, b: a @ b @ b[:, :2]],
    "late_normalization": [
        lambda a, b: np.exp((s := a * 0) - s.max(1, keepdims=True)) / 2.0 ** b[:, :1] @ b[:, :4],
        lambda a, b: below_a_guarded_peak(a * 0) / 2.0 ** b[:, :1] @ b[:, :4],
    ],
    "sum_of_products": [lambda a, b: (a[:, :, None] * b).sum(1), lambda a, b: (a[:, None] * b).sum(-1)],
}


def results_with_and_without(name, case, arrays, monkeypatch):
    """Raises unless the rule fires."""
    graph = case(*arrays) if case.__qualname__.startswith("emitting") else inline_calls(trace(case, arrays, {}).graph)
    rule, fired = BY_NAME[name], []

    def watched(*args, **params):
        fired.append(result := rule.rewrite(*args, **params))
        return result

    table = {p: [x._replace(rewrite=watched) if x == rule else x for x in rules] for p, rules in RULES.items()}
    monkeypatch.setattr(simplify, "RULES", table)
    simpler = remove_dead_code(simplify.simplify(remove_dead_code(graph)))
    assert any(fired)
    with np.errstate(all="ignore"):
        return zip(interpret(simpler, arrays), interpret(graph, arrays), strict=True)


def test_every_rule_has_a_case_of_its_kind():
    assert {name for name, rule in BY_NAME.items() if rule.is_exact} == CASES.keys()
    assert {name for name, rule in BY_NAME.items() if not rule.is_exact} == PRODUCTS.keys()


@pytest.mark.parametrize("name", CASES)
def test_an_exact_rule_keeps_every_bit(name, monkeypatch):
    for dtype, case in itertools.product(*CASES[name]):
        arrays = tuple(np.meshgrid(awkward(dtype), awkward(dtype)))
        for got, want in results_with_and_without(name, case, arrays, monkeypatch):
            assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_reordering_rule_gives_the_same_sum(name, monkeypatch):
    """Small whole floats add up exactly in any order, and so do integers that wrap."""
    rng = np.random.default_rng(0)
    floats = rng.choice([-2.0, -0.0, 0.0, 1.0, 3.0], (2, 32, 32))
    with_nan = np.where(rng.random(floats.shape) < 0.002, np.nan, floats)
    wrapping = (
        [] if name in ("sum_of_products", "late_normalization") else [rng.choice(awkward(np.int64), floats.shape)]
    )
    for case, arrays in itertools.product(PRODUCTS[name], [floats, with_nan, *wrapping]):
        for got, want in results_with_and_without(name, case, tuple(arrays), monkeypatch):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_product_that_is_used_whole_is_computed_once():
    def both(a, b):
        whole = a @ b
        return whole[0], whole @ b[0], whole

    assert ft.lower(both, np.ones((32, 32)), np.eye(32)).dump("optimized").count("contract") == 2


def test_operands_in_either_order_are_one_operation():
    assert ft.lower(lambda a, b: (a + b) / (b + a), np.ones(3), np.ones(3)).dump("optimized").count("add") == 1


def test_a_window_from_a_loop_index_is_a_slice():
    plan = Plan(lambda v: ft.fori_loop(0, 40, lambda k, t: t + v[k + np.arange(4)].sum(), 0.0), np.ones(50))
    assert not {"gather", "check"} & set(plan.primitives)


@pytest.mark.parametrize(("score", "value"), [(83, 100), (-100, 0.001)])
def test_powers_far_from_one_are_normalized_before_their_product(score, value):
    def f(s, v):
        e = np.exp(s)
        return e / e.sum(1, keepdims=True) @ v

    s, v = np.full((64, 64), score, np.float32), np.full((64, 4), value, np.float32)
    np.testing.assert_allclose(ft.jit(f)(s, v), value, rtol=1e-5)
