"""The distributions of `ft.random` beyond the uniform and the normal: their laws, and their bits under `jit`."""

import numpy as np
import pytest
import scipy.stats as st
from oracle import assert_same

import fusetrace as ft

COUNT = 20_000
LAWS = [
    ("standard_exponential", (), st.expon),
    ("exponential", (2.5,), st.expon(0, 2.5)),
    ("rayleigh", (2,), st.rayleigh(0, 2)),
    ("weibull", (1.7,), st.weibull_min(1.7)),
    ("pareto", (3,), st.lomax(3)),
    ("lognormal", (1, 0.5), st.lognorm(0.5, 0, np.e)),
    ("laplace", (1, 2), st.laplace(1, 2)),
    ("logistic", (1, 2), st.logistic(1, 2)),
    ("gumbel", (1, 2), st.gumbel_r(1, 2)),
    ("triangular", (1, 2, 5), st.triang(0.25, 1, 4)),
    ("standard_cauchy", (), st.cauchy),
    ("standard_gamma", (0.05,), st.gamma(0.05)),
    ("gamma", (7.5, 2), st.gamma(7.5, 0, 2)),
    ("chisquare", (3,), st.chi2(3)),
    ("standard_t", (2.5,), st.t(2.5)),
    ("f", (3, 7), st.f(3, 7)),
    ("beta", (0.4, 3), st.beta(0.4, 3)),
    ("geometric", (0.1,), st.geom(0.1)),
    *[("poisson", (mean,), st.poisson(mean)) for mean in (0.3, 9.9, 10, 1e6)],
    *[("binomial", pair, st.binom(*pair)) for pair in ((12, 0.3), (40, 0.74), (10**9, 3e-9), (10**6, 0.4))],
    ("negative_binomial", (3, 0.2), st.nbinom(3, 0.2)),
]


@pytest.mark.parametrize("name, parameters, law", LAWS, ids=[row[0] for row in LAWS])
def test_law_and_bits(name, parameters, law):
    draw = lambda rng: getattr(rng, name)(*parameters, size=COUNT)
    x = draw(ft.random.default_rng(1))
    assert_same(ft.jit(draw)(ft.random.default_rng(1)), x)
    below = law.cdf(x - 1) if x.dtype.kind == "i" else law.cdf(x)
    uniform = below + (law.cdf(x) - below) * np.random.default_rng(0).random(COUNT)
    assert st.kstest(uniform, "uniform").pvalue > 1e-3
    assert getattr(ft.random, name)(*parameters).shape == ()


def test_vectors():
    def draws(rng):
        order = np.arange(9)
        rng.shuffle(order)
        normal = rng.multivariate_normal([1, 2], [[2, 1], [1, 3]], COUNT)
        return rng.dirichlet([1, 2, 5], COUNT), rng.multinomial(40, [0.1, 0, 0.6, 0.3], COUNT), normal, order

    shares, counts, normal, order = ft.jit(draws)(ft.random.default_rng(2))
    assert_same((shares, counts, normal, order), draws(ft.random.default_rng(2)), rtol=1e-11)
    np.testing.assert_allclose(np.cov(shares.T), st.dirichlet([1, 2, 5]).cov(), atol=1e-3)
    np.testing.assert_allclose(counts.mean(0), [4, 0, 24, 12], rtol=0.01)
    np.testing.assert_allclose(np.cov(normal.T), [[2, 1], [1, 3]], atol=0.08)
    assert (counts.sum(1) == 40).all()
    assert sorted(order) == list(range(9)) != order.tolist()


def test_edges_and_lanes():
    rng = ft.random.default_rng(3)
    assert rng.binomial([0, 5, 5, 500], [0.5, 0, 1, 1]).tolist() == [0, 0, 5, 500]
    assert (rng.poisson(0), rng.geometric(1)) == (0, 1)
    lanes = ft.jit(ft.vmap(lambda a: rng.gamma(a)))(np.full(COUNT, 2.0))
    assert st.kstest(lanes, st.gamma(2).cdf).pvalue > 1e-3
    with pytest.raises(ValueError, match="shape must be positive"):
        ft.jit(lambda a: rng.gamma(a))(-np.ones(2))


def test_a_scale_has_a_derivative_and_a_shape_has_none():
    draw = lambda shape, scale: ft.random.default_rng(4).gamma(shape, scale)
    assert ft.grad(draw, 1)(2.0, 3.0) == pytest.approx(draw(2.0, 1.0))
    with pytest.raises(ft.Error, match="no derivative by its shape"):
        ft.grad(draw)(2.0, 3.0)
