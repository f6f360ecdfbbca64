"""Forms of SciPy's calls that a case in `scipy_cases.py` cannot hold, since they do not batch or have no derivative."""

import numpy as np
import pytest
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
