"""`ft.random`."""

import hashlib

import numpy as np
import pytest
import scipy.stats
from oracle import assert_same, without_source

import fusetrace as ft
from fusetrace.ir.ops.random import philox

P = np.array([0.5, 0, 0.3, 0.2, 0])


def everything(rng):
    return [
        rng.random(),
        rng.random((2, 3), np.float32),
        rng.uniform(-1, [1, 2]),
        rng.normal(1, 2, 67),
        rng.standard_normal(),
        rng.standard_normal(9, np.float32),
        rng.integers(5),
        rng.integers(-3, 3, 9, np.int8, endpoint=True),
        rng.integers(0, 2**64, 3, np.uint64),
        rng.permutation(9),
        rng.permutation(np.eye(3), 1),
        rng.choice(7),
        rng.choice([4, 5, 6], (2, 2)),
        rng.choice(9, 4, replace=False),
        rng.choice(5, 9, p=P),
        rng.choice(5, 3, False, P),
    ]


def test_the_published_answer_of_philox():
    low, high = philox(0x299F31D0_A4093822, 0x03707344_13198A2E, 0x85A308D3_243F6A88)
    assert (low, high) == (0x94FDCCEB_D16CFE09, 0x24126EA1_5001E420)


def test_a_seed_gives_the_same_bits_with_jit_and_in_every_release(every_width):
    plain, compiled, f = ft.random.default_rng(7), ft.random.default_rng(7), ft.jit(everything)
    first = everything(plain)
    assert_same([f(compiled), f(compiled)], [first, everything(plain)])
    assert hashlib.sha256(b"".join(x.tobytes() for x in first)).hexdigest()[:16] == "56132515d29c5564"


def test_distributions():
    rng, n = ft.random.default_rng(0), 200_000
    assert scipy.stats.kstest(rng.random(n), "uniform").pvalue > 0.01
    assert scipy.stats.kstest(rng.standard_normal(n), "norm").pvalue > 0.01
    assert scipy.stats.chisquare(np.bincount(rng.integers(7, size=n))).pvalue > 0.01
    assert abs((rng.integers(0, 3 * 2**61, n) < 2**61).mean() - 1 / 3) < 0.005
    np.testing.assert_allclose(np.bincount(rng.choice(5, n, p=P), minlength=5) / n, P, rtol=0.02)
    orders = ft.jit(ft.vmap(lambda _: rng.permutation(3) @ [9, 3, 1]))(np.zeros(6000))
    counts = np.unique(orders, return_counts=True)[1]
    assert len(counts) == 6 and scipy.stats.chisquare(counts).pvalue > 0.01


def test_every_call_and_every_lane_draws_anew(run):
    ft.random.seed(3)
    f = ft.vmap(ft.vmap(lambda x: x + ft.random.random(2) + ft.cond(x < 1, ft.random.normal, lambda: 0.0)))
    first, second = run(f, np.zeros((3, 4))), run(f, np.zeros((3, 4)))
    assert len(np.unique([first, second])) == 48
    ft.random.seed(3)
    assert_same(f(np.zeros((3, 4))), first)


def test_scan_draws_as_the_python_loop_does(run):
    rng, twin = ft.random.default_rng(1), ft.random.default_rng(1)
    drawn = run(lambda: ft.scan(lambda c, _: (c, rng.normal(size=2)), None, length=3)[1])
    assert_same([*drawn, rng.random()], [*[twin.normal(size=2) for _ in range(3)], twin.random()])


@pytest.mark.parametrize("mode", [ft.jacfwd, ft.jacrev])
def test_a_jacobian_is_of_one_draw(mode, run):
    rng = ft.random.default_rng(1)
    jacobian = run(mode(ft.checkpoint(lambda x: x.sum() * rng.random() + 0 * x)), np.ones(3))
    assert set(jacobian.ravel()) == {ft.random.default_rng(1).random()}


def test_a_generator_made_inside_starts_again_on_each_call():
    f = ft.jit(lambda seed: ft.random.default_rng(seed).random(2))
    assert_same([f(5), f(5), f(np.int64(5))], [ft.random.default_rng(5).random(2)] * 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.integers(3, 3),
        lambda r: r.normal(0, -1),
        lambda r: r.choice(2, 3, False),
        lambda r: r.choice(2, p=[1, 1]),
    ],
)
def test_bad_parameters(call, run):
    with pytest.raises(ValueError, match=r"test_random\.py"):
        run(call, ft.random.default_rng(0))


def test_a_mapped_draw_has_no_one_value():
    with pytest.raises(ft.TracingError, match="random draw under vmap"):
        ft.vmap(without_source(lambda x: x if ft.random.random() < 0.5 else -x))(np.ones(3))
    assert set(ft.vmap(lambda x: x if ft.random.random() < 0.5 else -x)(np.ones(99))) == {-1, 1}


def test_mapping_over_seeds_gives_each_seeds_bits(run):
    f = lambda seed: ft.random.default_rng(seed).random(2)
    assert_same(run(ft.vmap(f), np.array([0, 0, 1])), np.array([f(0), f(0), f(1)]))


def test_numpys_generator_draws_anew_without_jit():
    rng = np.random.default_rng(0)
    assert ft.grad(lambda x: x * rng.random())(1.0) == np.random.default_rng(0).random()
    _, draws = ft.scan(lambda c, _: (c, rng.random()), 0.0, length=2)
    assert draws.tolist() == np.random.default_rng(0).random(3)[1:].tolist()


def test_a_population_whose_length_depends_on_data():
    def draw(x, rng):
        return rng.choice(x[x > 0], 2), rng.choice(x[x > 0], 2, replace=False), rng.permutation(x[x > 0])

    compiled = ft.jit(draw)
    for x in (np.array([1.0, -2, 3, 4, -1, 5]), np.arange(-3.0, 3)):
        assert_same(compiled(x, ft.random.default_rng(0)), draw(x, ft.random.default_rng(0)))
    with pytest.raises(ValueError, match="cannot take"):
        compiled(np.arange(-4.0, 2), ft.random.default_rng(0))


@pytest.mark.parametrize("name", ["random", "uniform", "normal", "standard_normal", "exponential"])
@pytest.mark.parametrize("size", [None, (), 2])
def test_only_an_empty_size_gives_an_array_without_axes(name, size):
    got, want = (getattr(rng, name)(size=size) for rng in (ft.random.default_rng(0), np.random.default_rng(0)))
    assert (isinstance(got, np.ndarray), np.shape(got)) == (isinstance(want, np.ndarray), np.shape(want))
