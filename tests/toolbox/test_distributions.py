"""Each distribution of `scipy.stats` that has formulas, on ordinary and edge values, with its derivatives."""

import numpy as np
import pytest
import scipy.stats
from oracle import assert_same, plainly

import fusetrace as ft
from fusetrace.tracer.scipy.distributions import CONTINUOUS, DISCRETE

SHAPES = {
    **dict.fromkeys(["t", "gamma", "chi2", "invgamma", "weibull_min", "pareto", "poisson", "vonmises"], (2.7,)),
    **dict.fromkeys(["beta", "f"], (2.5, 3.5)),
    **dict.fromkeys(["lognorm", "bernoulli", "geom"], (0.6,)),
    **{"truncnorm": (-0.7, 2.5), "binom": (7.0, 0.3), "nbinom": (2.5, 0.4), "betabinom": (7.0, 1.5, 2.5)},
}
POINTS = np.array([-np.inf, -30, -1, -0.0, 1e-9, 0.2, 0.5, 0.9, 1, 2, 2.5, 7, 8, 30, np.nan])
every_distribution = pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])


def methods_of(name):
    formulas = (CONTINUOUS | DISCRETE)[name]
    methods = ["pmf", "logpmf"] if name in DISCRETE else ["pdf", "logpdf"]
    return methods + ["cdf", "sf", "logcdf", "logsf"] * bool(formulas.cdf) + ["ppf", "isf"] * bool(formulas.ppf)


@every_distribution
def test_values(name):
    def every_method(x, *parameters):
        return {method: getattr(getattr(scipy.stats, name), method)(x, *parameters) for method in methods_of(name)}

    shapes, compiled = SHAPES.get(name, ()), ft.jit(every_method)
    placings = [(0.0,), (1.0,)] if name in DISCRETE else [(0.0, 1.0), (0.3, 1.7), (0.0, -1.0)]
    invalid = [(*shapes[:-1], -2.0, *placings[0])] if shapes else []
    # With an invalid chance, SciPy's `sf` of a count that is too large is 0, and not NaN.
    invalid = [] if name in ("bernoulli", "binom") else invalid
    for parameters in [*[(*shapes, *placing) for placing in placings], *invalid]:
        got, want = compiled(POINTS, *parameters), plainly(every_method, POINTS, *parameters)
        for method in want:
            # Past these, SciPy's own formulas cancel, or subtract one infinity from another.
            kept = (
                np.ones(len(POINTS), bool) if method in ("cdf", "sf", "ppf") else ~(abs(POINTS) > 20) & (POINTS != 1e-9)
            )
            assert_same({method: got[method][kept]}, {method: want[method][kept]}, rtol=1e-10, atol=1e-15)


@every_distribution
def test_derivatives(name):
    shapes, family = np.array(SHAPES.get(name, ())), getattr(scipy.stats, name)
    is_moved = np.arange(len(shapes)) >= (name in ("binom", "betabinom"))  # their `n` must stay whole

    def values(step):
        moved = [x + step * (n + 1) if flag else x for n, (x, flag) in enumerate(zip(shapes, is_moved))]
        if name in DISCRETE:
            return np.array(
                [getattr(family(*moved), method)(0.0 if name == "bernoulli" else 2.0) for method in methods_of(name)]
            )
        frozen = family(*moved, loc=step - 0.9 * (name == "pareto"), scale=1.3 + step)
        return np.array([getattr(frozen, method)(0.7 - 3 * step) for method in methods_of(name)])

    np.testing.assert_allclose(ft.jacrev(values)(0.0), (values(1e-6) - values(-1e-6)) / 2e-6, rtol=1e-6, atol=1e-8)


def test_a_point_outside_the_support_adds_no_nan_to_a_gradient():
    mixture = lambda scale: scipy.stats.gamma.pdf(np.array([-1.0, 2]), 2.5, scale=scale).sum()
    assert ft.jit(ft.grad(mixture))(1.5) == pytest.approx((mixture(1.5 + 1e-6) - mixture(1.5 - 1e-6)) / 2e-6)


@pytest.mark.parametrize("n", [30.0, 1e4, 1e8, 1e12])
def test_densities_keep_their_digits_for_large_counts(n):
    def densities(n, p):
        stats, k = scipy.stats, np.floor(n * p + np.sqrt(n) * np.array([-1, 0, 0.5]))
        few = stats.binom.pmf(np.arange(4), n, 2 / n)
        return stats.binom.pmf(k, n, p), few, stats.nbinom.pmf(n - k, k, p), stats.beta.pdf(p, k, n - k)

    assert_same(ft.jit(densities)(n, 0.5), densities(n, 0.5), rtol=1e-8)


@pytest.mark.parametrize(
    "name, shapes, at, slopes",
    [
        ("poisson", (), 0.0, [-1, 1, 0, 0]),
        ("binom", (3,), 0.0, [-3, 3, 0, 0]),
        ("binom", (3,), 1.0, [0, 0, -3, 3]),
        ("bernoulli", (), 0.0, [-1, 1, 0, 0]),
        ("geom", (), 1.0, [0, 1, -1, 0]),
        ("nbinom", (2,), 1.0, [2, -2, 0, 0]),
    ],
)
def test_a_probability_has_its_slope_at_the_end_of_a_parameters_range(name, shapes, at, slopes):
    pmf = getattr(scipy.stats, name).pmf
    for jacobian in (ft.jacfwd, ft.jacrev):
        np.testing.assert_allclose(ft.jit(jacobian(lambda p: pmf(np.arange(4), *shapes, p)))(at), slopes, rtol=1e-13)
