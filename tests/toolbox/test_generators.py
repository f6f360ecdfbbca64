"""NumPy's own generators in compiled code: NumPy's numbers, and the state that NumPy would leave."""

import threading

import numpy as np
import pytest
import scipy.stats
from numpy.random import randn
from oracle import assert_same, without_source

import fusetrace as ft
from fusetrace.ir.foreign.draws import Draw
from fusetrace.ir.foreign.generator_states import KINDS

P = np.array([0.2, 0.5, 0.3])
COV = np.array([[2.0, 0.3, 0.3], [0.3, 2, 0.3], [0.3, 0.3, 2]])


def shuffled(rng, x):
    rng.shuffle(y := np.outer(x, x))
    return y


OF_BOTH = [
    lambda rng, x: (rng.random(), rng.random((2, 3)), rng.uniform(x, 4), rng.uniform(size=())),
    lambda rng, x: (rng.standard_normal(), rng.normal(x, x, (5, 3)), rng.normal(), rng.standard_normal(3)),
    lambda rng, x: (rng.standard_exponential(2), rng.exponential(x), rng.standard_gamma(x), rng.gamma(x, 2, (2, 3))),
    lambda rng, x: (rng.laplace(x, 2), rng.gumbel(1, x), rng.logistic(x), rng.rayleigh(x), rng.standard_cauchy(2)),
    lambda rng, x: (
        rng.beta(x, 2),
        rng.chisquare(df=x),
        rng.f(x, 3),
        rng.standard_t(x[0]),
        rng.pareto(x),
        rng.weibull(x),
    ),
    lambda rng, x: (rng.poisson(x * 40), rng.poisson(), rng.binomial([3, 300, 300], x), rng.geometric(x[0], 2)),
    lambda rng, x: (rng.power(x), rng.triangular(0, x, 1), rng.vonmises(x, 1), rng.wald(x, 1), rng.zipf(x + 2)),
    lambda rng, x: (rng.noncentral_f(2, 3, x), rng.noncentral_chisquare(2, x), rng.logseries(x)),
    lambda rng, x: (rng.negative_binomial(3, x), rng.hypergeometric(5, 6, [1, 2])),
    lambda rng, x: (rng.permutation(9), rng.permutation(x), shuffled(rng, x)),
    lambda rng, x: (rng.choice(7), rng.choice(x), rng.choice(x, (2, 2)), rng.choice(3, 4, p=x), rng.choice(x, p=x)),
    lambda rng, x: (rng.choice(9, 4, replace=False), rng.choice(x, 2, False, x)),
    lambda rng, x: (rng.dirichlet(x, 2), rng.multinomial(9, x), rng.multinomial(9, x, (2, 2))),
]
OF_GENERATOR = [
    lambda rng, x: (
        rng.integers(5),
        rng.integers(-3, 2**40, 4),
        rng.integers([1, 2], 4, endpoint=True),
        rng.integers(1),
    ),
    lambda rng, x: (
        rng.integers(0, 256, 5, np.uint8),
        rng.integers(2, size=3, dtype=bool),
        rng.integers(2**63, dtype="u8"),
    ),
    lambda rng, x: (rng.random(3, np.float32), rng.standard_normal(dtype="f"), rng.standard_gamma(2, 2, np.float32)),
    lambda rng, x: (
        rng.standard_exponential(2, method="inv"),
        rng.random(out=np.empty(2)),
        rng.choice(np.outer(x, x), 2, axis=1),
    ),
]
OF_LEGACY = [
    lambda rng, x: (rng.rand(), rng.rand(2, 3), rng.randn(3), rng.randn(), rng.randint(9), rng.randint(2, 2**40, 5))
]
NEARLY = [  # our `exp` and our products may round otherwise
    lambda rng, x: (rng.lognormal(x, 2), rng.multivariate_normal(x, COV, 4), rng.multivariate_normal(x, np.eye(3)))
]


def state(rng):
    return repr(rng.bit_generator.state if hasattr(rng, "bit_generator") else rng.get_state(legacy=False))


def agree(function, make, *args, rtol=0.0, transform=ft.jit):
    compiled = transform(function)
    for seed in (1, 2):
        ours, numpys = make(seed), make(seed)
        for _ in range(2):
            assert_same(compiled(ours, *args), function(numpys, *args), rtol)
            assert state(ours) == state(numpys)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    "case, make",
    [
        *[(case, np.random.default_rng) for case in OF_BOTH + OF_GENERATOR + NEARLY],
        *[(case, np.random.RandomState) for case in OF_BOTH + OF_LEGACY + NEARLY],
    ],
)
def test_methods(case, make):
    agree(case, make, P, rtol=1e-13 if case in NEARLY else 0)


def walk(rng, steps):
    x, kept = 0.0, []
    for _ in range(steps):
        if rng.random() < 0.5:
            x += rng.normal()
        while rng.integers(0, 3):
            x -= 0.25
        kept.append(x)
    return np.array(kept)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rolled_loop_draws_from_each_bit_generator_without_python(kind, monkeypatch):
    monkeypatch.setattr(Draw, "run", None)
    agree(walk, lambda seed: np.random.Generator(getattr(np.random, kind)(seed)), 700)
    assert ft.lower(walk, np.random.default_rng(0), 700).num_kernels < 8


def test_sizes_may_vary_or_come_from_data():
    agree(lambda rng: rng.normal(size=rng.integers(1, 9)), np.random.default_rng)
    f, ours, numpys = ft.jit(lambda rng, x: rng.normal(x), shapeless=True), *map(np.random.default_rng, (0, 0))
    for size in (3, 8, 3):
        assert_same(f(ours, np.ones(size)), numpys.normal(np.ones(size)))
    assert f.cache_info().traces == 1


RNG = np.random.default_rng(0)
bound = RNG.standard_normal


def from_everywhere(x):
    from numpy import random

    draws = np.random.rand(2), randn(), random.normal(x), RNG.random(), bound(2), np.random.ranf()
    return *draws, scipy.stats.norm.rvs(x, 2), scipy.stats.gamma(2, scale=x).rvs((2, 3), random_state=RNG)


def typed_at_a_prompt(x):
    return np.random.normal(x), randn(2), RNG.random()


@pytest.mark.parametrize("function", [from_everywhere, without_source(typed_at_a_prompt)])
def test_captured_and_global_generators(function):
    def three_calls(f):
        np.random.seed(3)
        RNG.bit_generator.state = np.random.default_rng(4).bit_generator.state
        return [f(P) for _ in range(3)], np.random.randn(), RNG.random()

    assert_same(three_calls(compiled := ft.jit(function)), three_calls(function))
    assert compiled.cache_info().traces == 1


def test_rvs():
    def draws(rng, x):
        st = scipy.stats
        return (
            [d.rvs(size=3, random_state=rng) for d in (st.uniform(x, 2), st.expon, st.t(3), st.cauchy, st.beta(x, 2))],
            [
                st.poisson.rvs(x[0], random_state=rng),
                st.bernoulli.rvs(x, random_state=rng),
                st.norm.rvs(x, random_state=7),
            ],
            st.multivariate_normal.rvs(x, COV, 2, rng),
            st.multivariate_normal(x, COV * x[0]).rvs(random_state=rng),
        )

    agree(draws, np.random.default_rng, P, rtol=1e-12)


def test_a_seed_inside_the_function(tmp_path):
    def legacy(x):
        np.random.seed(5)
        return np.random.normal(x)

    compiled = ft.jit(legacy)
    for _ in range(2):
        assert_same((compiled(P), np.random.randn()), (legacy(P), np.random.randn()))
    looped = lambda x: x + walk(np.random.default_rng(5), 300)[-1]
    assert_same([ft.jit(looped)(P) for _ in range(2)], [looped(P)] * 2)
    constant = lambda x: x + np.random.default_rng(5).normal(size=3)
    ft.export_function(tmp_path / "f.ftfn", constant, P)
    assert_same(ft.import_function(tmp_path / "f.ftfn")(P)[0], constant(P))


def test_a_generator_without_a_seed_is_new_in_each_call():
    f = ft.jit(lambda: np.random.default_rng().random(4))
    assert len({*f(), *f(), *f()}) == 12
    assert f.cache_info().traces == 1


def noisy(scale, rng):
    x = np.ones(3)
    for _ in range(200):
        x = np.sin(x) + rng.normal(0.1 * scale, scale, 3)
    return x.sum()


@pytest.mark.parametrize(
    "gradient",
    [ft.grad(noisy), ft.jit(ft.grad(noisy)), ft.jit(ft.grad(noisy, memory=0)), ft.jit(ft.grad(ft.checkpoint(noisy)))],
)
def test_the_backward_pass_sees_the_same_draws(gradient):
    ours, numpys = np.random.default_rng(1), np.random.default_rng(1)
    difference = (noisy(0.1 + 1e-7, numpys) - noisy(0.1 - 1e-7, np.random.default_rng(1))) / 2e-7
    assert gradient(0.1, ours) == pytest.approx(difference, rel=1e-6)
    assert state(ours) == state(numpys)


def test_threads_that_share_a_generator_get_different_numbers():
    f, rng, results = ft.jit(lambda rng: rng.random(50_000)), np.random.Generator(np.random.MT19937(0)), []
    threads = [threading.Thread(target=lambda: results.extend(f(rng) for _ in range(10))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(np.sort(results, None), np.sort(np.random.Generator(np.random.MT19937(0)).random(2_000_000)))


def returned(x):
    rng = np.random.default_rng(0)
    return rng.gamma(x), rng


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda _: ft.vmap(lambda x: x + RNG.random())(P), "under vmap.*ft.random"),
        (lambda _: ft.jit(ft.vmap(lambda x: x + np.random.rand()))(P), "under vmap.*ft.random"),
        (lambda path: ft.export_function(path / "f.ftfn", lambda x: RNG.normal(x), P), "in a file.*ft.random"),
        (lambda path: ft.compile_library(path / "f.so", lambda x: np.random.normal(x), P), "library.*ft.random"),
        (lambda _: ft.jit(ft.grad(lambda a: RNG.gamma(a)))(2.0), "no derivative"),
        (lambda _: ft.jit(lambda x: RNG.normal(0, -x))(P), "scale < 0"),
        (lambda _: ft.jit(lambda x: RNG.poisson(-x))(P), "lam < 0"),
        (lambda _: ft.jit(lambda x: RNG.wald(-x, 1))(P), "mean <= 0"),
        (lambda _: ft.jit(lambda x: RNG.integers(3, 3))(P), "low >= high"),
        (lambda _: ft.jit(lambda x: RNG.choice(3, p=x * 2))(P), "sum to 1"),
        (lambda _: ft.jit(lambda x: RNG.shuffle([x, x]))(P), "shuffle of a list"),
        (lambda _: ft.jit(lambda x: RNG.bit_generator.state)(P), "show its state"),
        (lambda _: ft.jit(lambda x: RNG.spawn(1))(P), "cannot trace np.random's spawn"),
        (lambda _: ft.jit(returned)(P), "cannot be returned"),
    ],
)
def test_errors(call, words, tmp_path):
    with pytest.raises(ft.Error, match=f"(?s){words}.*test_generators.py"):
        call(tmp_path)


@pytest.mark.parametrize("draw", [lambda rng, a: rng.gamma(a, size=9).sum(), lambda rng, a: rng.beta(a, 2)])
def test_a_shape_has_no_derivative_without_jit_either(draw):
    with pytest.raises(ft.Error, match="no derivative by this parameter"):
        ft.grad(lambda a: draw(np.random.default_rng(0), a))(2.0)


def test_a_count_is_a_constant_without_jit():
    slope = ft.grad(lambda a, rng: a * rng.binomial(30, a / 4))(2.0, np.random.default_rng(0))
    assert slope == np.random.default_rng(0).binomial(30, 0.5)
    with pytest.raises(TypeError, match="Cannot cast"):
        ft.jit(lambda n, rng: rng.binomial(n, 0.5))(np.array([2.5, 3]), np.random.default_rng(0))


@pytest.mark.parametrize("scale", [0.0, 2.0])
def test_rvs_draws_nothing_for_a_scale_of_zero(scale):
    agree(lambda rng, s: scipy.stats.norm.rvs(P, s, size=3, random_state=rng), np.random.default_rng, np.full(3, scale))
    agree(lambda rng, x: scipy.stats.norm.rvs(x, scale, size=3, random_state=rng), np.random.default_rng, P)


def test_an_empty_range_will_do_if_nothing_is_drawn():
    def resampled(rng, x):
        kept = x[x > 1]
        return rng.choice(kept, kept.size), rng.integers(0, kept.size, kept.size), rng.integers(0, 0, 0), rng.random()

    compiled = ft.jit(resampled)
    for x in (P, 4 * P):
        assert_same(compiled(np.random.default_rng(0), x), resampled(np.random.default_rng(0), x))


def test_a_bound_does_not_wrap():
    with pytest.raises(ValueError, match="high is out of bounds for uint64"):
        ft.jit(lambda rng, n: rng.integers(0, n, 3, np.uint64))(np.random.default_rng(0), np.int64(-2))


def test_a_random_state_takes_no_dtype():
    with pytest.raises(TypeError, match="takes no dtype"):
        ft.jit(lambda rng: rng.standard_normal(3, np.float32))(np.random.RandomState(0))


def test_vectorize_draws_once_more_to_find_its_dtype():
    agree(lambda rng, x: np.vectorize(lambda q: q + rng.normal())(x), np.random.default_rng, P)
