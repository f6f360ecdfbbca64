"""How SciPy's calls reach our rules, what those take, and what is refused."""

import functools
import inspect
import subprocess
import sys
import threading

import list_functions as table
import numpy as np
import pytest
import scipy
import scipy.linalg as sl
import scipy.sparse as sps
import scipy_cases
from oracle import assert_same, check, normal, plainly, without_source
from scipy.linalg import expm
from scipy_cases import ARRAYS, MATRICES, SOS

import fusetrace as ft
from fusetrace.tracer.numpy import dispatch

ENTRIES = [entry for entry in table.routed_functions() if entry.name.startswith("scipy")]
A, V, S = ARRAYS["a"], ARRAYS["v"], MATRICES["csr_array"]


def test_each_rule_and_each_of_its_arguments_has_a_case(monkeypatch):
    by_name, passed, guarded = {entry.name: entry for entry in ENTRIES}, set(), dispatch.guarded

    def spy(name, function, args, kwargs):
        if name in by_name:
            passed.update((name, key) for key in inspect.signature(function).bind(*args, **kwargs).arguments)
        return guarded(name, function, args, kwargs)

    monkeypatch.setattr(dispatch, "guarded", spy)
    for case in scipy_cases.CASES:
        ft.lower(case, *[ARRAYS[name] for name in inspect.signature(case).parameters])
    wanted = {(e.name, e.receiver(p).name) for e in ENTRIES for p in e.taken if p.name not in table.NO_EFFECT}
    assert not sorted(pair for pair in wanted - passed if pair[1] not in ("args", "kwds"))


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_a_rule_has_scipys_parameters_and_reads_them(entry):
    ours, theirs = ([p for p in given if p.kind in table.BY_POSITION] for given in (entry.ours, entry.theirs))
    assert all(own.name == other.name for own, other in zip(ours, theirs))
    for parameter in entry.taken:
        own = entry.receiver(parameter)
        if own.kind not in table.GATHERING and type(parameter.default) is not object:
            assert own.default == parameter.default, parameter.name
    source = inspect.getsource(entry.rule)
    assert not [p.name for p in entry.ours if source.count(p.name) < 2 and p.name not in (*table.NO_EFFECT, "self")]


def by_every_way(a, v):
    from scipy.special import j0

    ways = sl.solve(a, v), scipy.linalg.det(a), expm(a), j0(v), scipy.fft.dct(v), scipy.stats.norm(1, 2).pdf(v), S @ v
    return *ways, np.polynomial.Chebyshev(v)(v)


@pytest.mark.parametrize("function", [by_every_way, without_source(by_every_way)])
def test_each_way_to_name_a_function(function):
    check(function, A, V, rtol=1e-11)


def test_as_a_value():
    check(lambda a: [*map(sl.inv, [a]), functools.partial(sl.norm, axis=1)(a)], A, rtol=1e-12)
    assert_same(ft.jit(ft.vmap(expm))(A[None]), expm(A)[None], rtol=1e-11)


def test_other_threads_and_later_calls_see_scipy_as_it_is():
    before, seen = dict(vars(scipy.stats.rv_continuous)), []

    def f(v):
        density = scipy.stats.norm.pdf(v)
        (other := threading.Thread(target=lambda: seen.append(scipy.stats.norm.pdf.__module__))).start()
        other.join()
        return density

    ft.jit(f)(V)
    assert seen[0].startswith("scipy")
    assert (dict(vars(scipy.stats.rv_continuous)), type(scipy.stats)) == (before, type(sys))


def test_scipy_is_not_needed():
    program = "import fusetrace as ft, numpy as np; ft.jit(ft.grad(lambda a: np.linalg.cholesky(a).sum()))(np.eye(5))"
    program += "; ft.grad(lambda a: np.linalg.qr(a).R.sum())(np.eye(5))"
    subprocess.run([sys.executable, "-c", "import sys; sys.modules['scipy'] = None; " + program], check=True)


@pytest.mark.parametrize("name", ["csr_array", "csc_matrix", "coo_array"])
def test_a_sparse_matrix_that_is_passed_or_captured_may_change(name):
    matrix = MATRICES[name].copy()
    passed, captured = ft.jit(lambda a, v: a.T @ (a @ v)), ft.jit(lambda v: matrix.T @ (matrix @ v))
    for _ in range(2):
        assert_same((passed(matrix, V), captured(V)), (matrix.T @ (matrix @ V),) * 2, rtol=1e-14)
        matrix.data *= 2
        indices = matrix.col if matrix.format == "coo" else matrix.indices
        indices[0] = 4
    assert passed.cache_info().traces == captured.cache_info().traces == 1


def test_the_derivative_of_a_sparse_matrix_has_its_pattern():
    x = np.arange(1.0, S.shape[1] + 1)
    expected = (S != 0).toarray() * x
    _, pullback = ft.pullback(lambda m: (m @ x).sum(), S)
    for _ in range(2):
        np.testing.assert_allclose(pullback(1.0)[0].toarray(), expected)
    _, tangent = ft.jvp(lambda t: S * t**2, (3.0,), (1.0,))
    np.testing.assert_allclose(tangent.toarray(), 6 * S.toarray())
    with pytest.raises(TypeError, match="a Jacobian cannot be a sparse matrix"):
        ft.jacrev(lambda m: m @ x)(S)


def test_a_sparse_matrix_can_be_returned_and_differentiated_by():
    doubled = ft.jit(lambda a: a * 2)(S)
    assert type(doubled) is type(S)
    assert_same(doubled.toarray(), 2 * S.toarray())
    gradient = ft.jit(ft.grad(lambda a: V @ (a @ V)))(S)
    assert_same(gradient.toarray(), np.outer(V, V) * (S.toarray() != 0), rtol=1e-14)


@pytest.mark.parametrize("shape", [(5, 5), (3, 6), (6, 3)])
def test_diagonals_may_be_passed(shape):
    x = np.arange(2.0 * shape[1]).reshape(-1, 2)
    x[-1] = np.inf
    product = ft.jit(lambda a, x: (a @ x, a @ x[:, 0]))
    for offsets in ([-1, 0, 2], [1, -2, 7]):
        a = sps.dia_array((np.arange(1.0, 13).reshape(3, 4), offsets), shape)
        assert_same(product(a, x), (a @ x, a @ x[:, 0]))


def test_scipy_may_put_a_captured_matrix_in_order():
    check(lambda x: x * sps.linalg.norm(S), np.ones(2))


def test_nan_where_scipy_passes_over_it():
    x = np.array([1.0, np.nan, 3, 4, 5])
    check(lambda x, w: scipy.ndimage.correlate(x, w), x, np.array([0.0, 1, 0]))
    check(lambda x: scipy.spatial.distance.cdist(x[None], np.zeros((1, 5)), "chebyshev"), x)


@pytest.mark.parametrize("cov", [np.diag([1, 1e-14]), np.array([[1, 1 - 3e-10], [1 - 3e-10, 1]])])
def test_a_covariance_that_scipy_calls_singular(cov):
    def logpdf(c):
        return scipy.stats.multivariate_normal.logpdf(np.ones(2), cov=c)

    for function in (logpdf, ft.jit(logpdf)):
        with pytest.raises(np.linalg.LinAlgError):
            function(cov)


def test_a_new_pattern_is_traced_again():
    matrix = S.copy()
    f = ft.jit(lambda v: (matrix @ sps.diags_array(v) @ matrix).toarray())
    for column in (0, 2):
        matrix.indices[0] = column
        assert_same(f(V), f.__wrapped__(V), rtol=1e-14)


def test_damaged_indices_stay_within_the_arrays():
    for name in ("csr_array", "csc_array"):
        matrix = MATRICES[name].copy()
        matrix.indices[:], matrix.indptr[2] = 2**30, -7
        assert np.isfinite(ft.jit(lambda a, v: a @ v)(matrix, V)).all()


EDGES = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e300, -1e-300, 1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [scipy.special.logsumexp(x[part]) for part in ([0, 3], [2, 3], [3, 3], [4, 0], [5, 5], slice(0))],
        lambda x: (scipy.special.factorial(x), scipy.special.comb(x, 1), scipy.special.polygamma(1, abs(x))),
        lambda x: (
            scipy.signal.lfilter([1, 2], [1, 0.5], x),
            scipy.signal.sosfilt(SOS, x),
            scipy.signal.convolve(x, [1.0, 2]),
        ),
        lambda x: scipy.ndimage.convolve(np.tile(x, (2, 1)), [[0, 1, 0], [0, 2, 0]]),
        lambda x: scipy.ndimage.map_coordinates(V, x[None], order=1, cval=7),
        lambda x: [scipy.spatial.distance.cdist(x[:, None], x[:, None], name) for name in ("sqeuclidean", "cityblock")],
        lambda x: [spline(x[[0, 1, 4, 7]]) for spline in scipy_cases.SPLINES],
        lambda x: (S @ x[:5], sps.csr_array((3, 8)) @ x, S @ np.zeros((5, 0)) * x[0], (S != 0) @ (x[:5] > 0)),
        lambda x: (expm(np.diag(x[:2])), expm(np.array([[1, 1e8], [0, -1]]) * x[7]), expm(np.full((2, 2), x[4]))),
        lambda x: (sl.solve(np.eye(0), x[:0]), sl.det(np.eye(0) * x[0]), sl.toeplitz(x), sl.cholesky(np.eye(0) * x[0])),
    ],
)
def test_edge_values(function):
    assert_same(ft.jit(function)(EDGES), plainly(function, EDGES), rtol=1e-12)


@pytest.mark.parametrize(
    "function, kind",
    [
        (lambda a: sl.solve(a * np.nan, a), ValueError),
        (lambda a: sl.solve(a * 0, a), sl.LinAlgError),
        (lambda a: sl.solve_triangular(a - np.diag(np.diag(a)), a), sl.LinAlgError),
        (lambda a: sl.solve_banded((1, 1), a[:3] * 0, a), sl.LinAlgError),
        (lambda a: sl.solve_banded((1, 1), a, a), ValueError),
        (lambda a: sl.cho_factor(-a @ a.T), sl.LinAlgError),
        (lambda a: sl.inv(a[:2]), ValueError),
        (lambda a: scipy.signal.lfilter([1], a[0] * 0, a), ValueError),
        (lambda a: scipy.signal.sosfilt(SOS * a[0, 0], a), ValueError),
        (lambda a: scipy.signal.convolve(a, a[0]), ValueError),
        (lambda a: scipy.stats.multivariate_normal.logpdf(a, a[0], -a @ a.T), ValueError),
        (lambda a: scipy.stats.dirichlet.logpdf(a[0], abs(a[0])), ValueError),
        (lambda a: scipy.stats.gamma.pdf(a), TypeError),
        (lambda a: scipy.spatial.distance.cdist(a, a[:, :2]), ValueError),
        (lambda a: scipy.interpolate.interp1d([0, 1], [0, 1])(a), ValueError),
        (lambda a: S @ a[:2], ValueError),
    ],
)
def test_what_scipy_refuses_is_refused(function, kind):
    with pytest.raises(kind):
        function(A)
    with pytest.raises(kind, match=r"test_routing\.py"):
        ft.jit(function)(A)


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda a: sl.sqrtm(a), "scipy.linalg.sqrtm"),
        (lambda a: sl.qr(a, pivoting=True), "scipy.linalg.qr with pivoting=True"),
        (lambda a: sl.eigh(a, subset_by_value=(0, 1)), "scipy.linalg.eigh with the argument 'subset_by_value'"),
        (lambda a: scipy.stats.kappa4.pdf(a, 1, 1), "of the distribution kappa4"),
        (lambda a: scipy.stats.vonmises.cdf(a, 1), "cdf of the distribution vonmises"),
        (lambda a: scipy.ndimage.median_filter(a, 3), "scipy.ndimage.median_filter"),
        (lambda a: scipy.optimize.brentq(lambda x: x - a[0, 0], -9, 9), "scipy.optimize.brentq"),
        (lambda a: scipy.interpolate.CubicSpline(np.arange(5), a), "scipy.interpolate.CubicSpline"),
        (lambda a: sps.csr_array(a), "from a dense array"),
        (lambda a: sps.linalg.cg(S, a[0]), "scipy.sparse.linalg.cg"),
        (lambda a: (S * a[0, 0]).max(), "max of a SciPy sparse matrix"),
    ],
)
def test_anything_else_is_named_with_the_way_out(function, words):
    with pytest.raises(ft.TracingError, match=f"(?s){words}.*ft.callback.*test_routing.py"):
        ft.jit(function)(normal(5, 5))
