"""Forms of SciPy's calls that a case in `scipy_cases.py` cannot hold, since they do not batch or have no derivative."""

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.sparse
from oracle import check, normal

import fusetrace as ft

IMAGE = normal(5, 6)
MATRIX = scipy.sparse.csr_array(np.triu(normal(4, 4)))


@pytest.mark.parametrize("name", ["gaussian_laplace", "gaussian_gradient_magnitude"])
@pytest.mark.parametrize(("sigma", "axes"), [(0.7, (1,)), ((0.5, 1.0), (1, 0))])
def test_gaussian_derivatives_along_some_axes(name, sigma, axes):
    function = getattr(scipy.ndimage, name)
    check(lambda x: function(x, sigma, axes=axes), IMAGE, atol=1e-12)


def test_a_traced_sigma_of_zero_leaves_its_axis():
    check(lambda x, sigma: scipy.ndimage.gaussian_filter(x, sigma, radius=2), IMAGE, np.array([0.0, 1.0]), atol=1e-12)


@pytest.mark.parametrize("data", [np.array([0.6, 0.6, 1.0]), np.ones(3, bool), np.full(3, 100, np.int8)])
def test_repeated_entries_are_summed_in_the_given_dtype(data):
    check(lambda data: scipy.sparse.csr_array((data, ([0, 0, 1], [1, 1, 0])), dtype=int).toarray(), data)


def test_a_sparse_matrix_times_a_selection():
    def product(x):
        return MATRIX @ x[x > 0]

    check(product, np.array([1.0, -1, 2, 3, 4]), atol=1e-12)
    with pytest.raises(ValueError, match="dimension mismatch"):
        ft.jit(product)(np.ones(5))


def test_dot_of_a_sparse_matrix_and_a_number():
    check(lambda x: MATRIX.dot(x).toarray(), np.float64(3))


def test_the_norm_of_an_empty_selection():
    check(lambda x: scipy.linalg.norm(x[x > 10]), IMAGE[0])


@pytest.mark.parametrize("knots", [[0, 0, 0, 1, 2, 2, 2, 2], [0, 0, 0, 0, 1, 2, 2, 2]])
@pytest.mark.parametrize("order", [0, 1])
def test_a_spline_with_too_many_knots_at_an_end(knots, order):
    spline = scipy.interpolate.BSpline(knots, np.arange(1.0, 6), 2)
    points = np.array([-1, 0, 0.5, 2, 3])
    check(lambda x: (spline(x, order), scipy.interpolate.splev(x, spline.tck, order)), points, atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*poorly conditioned")
def test_a_fit_through_selected_points():
    def fit(x, y):
        series = np.polynomial.polynomial.polyfit(x[x > 0], y[x > 0], 1)
        return np.polyfit(x[x > 0], y[x > 0], 2, w=x[x > 0]), series

    y = normal(6)
    for x in ([1, -2, 3, 4, -1, 5], [1, 2, 3, 4, 5, 6], [-1, -1, 2, -1, -1, -1]):
        check(fit, np.array(x, float), y, atol=1e-9)
    with pytest.raises(TypeError, match="non-empty"):
        ft.jit(fit)(-np.ones(6), y)


def test_a_function_that_needs_a_fixed_shape_names_the_line():
    def solve(a, b):
        return np.linalg.svd(a[b > 0], compute_uv=False)

    with pytest.raises(ft.TracingError, match=r"(?s)np.linalg.svd cannot be traced here.*a\[b > 0\]"):
        ft.jit(solve)(normal(6, 2), normal(6))
