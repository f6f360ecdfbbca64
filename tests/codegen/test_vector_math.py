"""Our elementary functions stay within 4 ULP, whatever the vector width, with and without FMA."""

import functools

import mpmath
import numpy as np
import pytest
import scipy.special
from oracle import plainly

import fusetrace as ft
from fusetrace.codegen.llvm.math import coefficients, vector_math

FUNCTIONS = [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log1p, np.tanh, np.sin, np.cos, scipy.special.erf]
FUNCTIONS += [np.sinh, np.cosh, np.arcsin, np.arccos, np.arctan]
pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@functools.cache
def sweep(dtype, count):
    """Every exponent, the ranges where formulas change, and the points nearest to the zeros of sine."""
    rng, bits = np.random.default_rng(0), np.dtype(f"u{np.dtype(dtype).itemsize}")
    anything = rng.integers(0, np.iinfo(bits).max, count, bits).view(dtype)
    ranges = [rng.uniform(-end, end, count) for end in (0.01, 1, 2, 7, 105, 750, 4e4, 2e6)]
    return np.concatenate(
        [anything, *[x.astype(dtype) for x in (*ranges, rng.integers(0, 10**6, count) * (np.pi / 2))]]
    )


def exact(function, *xs):
    """The result in more precision: long double where that is wider, else mpmath for a part of the points."""
    if xs[0].dtype == np.float32:
        return slice(None), plainly(lambda: function(*[x.astype(np.float64) for x in xs]))
    if function is not scipy.special.erf and np.finfo(np.longdouble).nmant > 60:
        return slice(None), plainly(lambda: function(*[x.astype(np.longdouble) for x in xs]))
    own = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2)}
    precise = own.get(function.__name__) or getattr(mpmath, function.__name__.replace("arc", "a"))
    rough = plainly(function, *xs)[::100]
    with mpmath.workprec(120):
        points = zip(rough, *[x[::100] for x in xs])
        return slice(None, None, 100), np.array(
            [float(precise(*map(mpmath.mpf, x))) if 0 < abs(y) < np.inf else y for y, *x in points]
        )


def assert_within_4_ulp(got, function, *xs):
    part, want = exact(function, *xs)
    got, rounded = got[part], plainly(want.astype, got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert (abs(got[finite] - want[finite]) / np.spacing(abs(rounded[finite]))).max() <= 4


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_error_bound(function, dtype, every_width):
    x = sweep(dtype, 50_000)
    assert_within_4_ulp(ft.jit(lambda x: function(x))(x), function, x)


@pytest.mark.parametrize("function", [np.arctan2, np.hypot], ids=lambda f: f.__name__)
def test_functions_of_two(function, dtype, every_width):
    x, compiled, limits = sweep(dtype, 20_000), ft.jit(lambda x, y: function(x, y)), np.finfo(dtype)
    for y in (np.roll(x, 1), plainly(np.multiply, x, np.random.default_rng(1).uniform(-3, 3, len(x)).astype(dtype))):
        assert_within_4_ulp(compiled(x, y), function, x, y)
    edges = np.array([0, limits.smallest_subnormal, 1, limits.max, np.inf, np.nan], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid([*edges, *-edges], [*edges, *-edges]))
    got, want = compiled(x, y), plainly(function, x, y)
    np.testing.assert_allclose(got, want, rtol=2 * limits.eps)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_power_over_the_whole_range_of_results(dtype, every_width):
    rng, limit = np.random.default_rng(0), np.log(np.finfo(dtype).max) * 1.1
    x = np.concatenate([rng.uniform(0.5, 2, 100_000), np.exp(rng.uniform(-limit, limit, 100_000) / 1.2)]).astype(dtype)
    y = (rng.uniform(-limit, limit, len(x)) / np.log(x)).astype(dtype)
    assert_within_4_ulp(ft.jit(np.power)(x, y), np.power, x, y)


@pytest.mark.parametrize("exponent", [3, 4, -2, -0.5, 1.5, -1.5, 2.2])
def test_power_by_a_constant(exponent, dtype):
    x = np.concatenate([sweep(dtype, 5000), np.array([0, -0.0, np.inf, -np.inf], dtype)])
    assert_within_4_ulp(ft.jit(lambda x: x**exponent)(x), np.power, x, np.full_like(x, exponent))


def test_a_result_does_not_depend_on_its_place_in_the_array(dtype):
    every = ft.jit(lambda x: [function(x) for function in FUNCTIONS])
    x = sweep(dtype, 7)[:67]
    for whole, part in zip(every(x), every(x[-3:]), strict=True):
        np.testing.assert_array_equal(whole[-3:], part)


def test_exp_has_a_quick_path_that_gives_the_same_bits(dtype):
    x = np.linspace(-1, 1, 20_000, dtype=dtype) * np.log(np.finfo(dtype).max) * 0.97
    beside_rare_ones = np.stack([x, np.full_like(x, -np.inf)], 1)
    np.testing.assert_array_equal(ft.jit(np.exp)(beside_rare_ones)[:, 0], ft.jit(np.exp)(x))
    rare_branches = [ft.lower(f, x).dump("llvm").count("!prof") for f in (np.exp, np.exp2)]
    assert rare_branches[0] > rare_branches[1]


def test_a_long_polynomial_waits_for_few_of_its_steps(dtype):
    class Depth(int):
        def like(self, _):
            return Depth(0)

        def __mul__(self, other):
            return Depth(max(self, other) + 1)

        def fma(self, *others):
            return Depth(max(self, *others) + 1)

    terms = coefficients.ERF[np.finfo(dtype).bits]
    assert vector_math.polynomial(Depth(0), terms) <= max(8, len(terms) // 4 + 4)
