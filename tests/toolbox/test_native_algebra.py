"""Our own linear algebra and FFTs: their accuracy on hard inputs, and where they run."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from oracle import assert_same, check, normal

import fusetrace as ft
from fusetrace.ir.foreign.numpy_calls import NumPyCall
from fusetrace.runtime.support import num_threads

EPS, la = np.finfo(float).eps, np.linalg


@pytest.fixture(autouse=True)
def _no_call_enters_python(monkeypatch):
    monkeypatch.setattr(NumPyCall, "call", None)


def matrix(*shape, is_complex=False, seed=0):
    return normal(*shape, seed=seed) + (1j * normal(*shape, seed=seed + 1) if is_complex else 0)


def graded(size, is_complex, condition=1e14):
    """A matrix with this condition number, and a positive definite one."""
    u, v = (la.qr(matrix(size, size, is_complex=is_complex, seed=seed))[0] for seed in (0, 2))
    values = np.geomspace(1, 1 / condition, size)
    return u * values @ v, u * values @ u.conj().T


def is_rounding(error, size):
    return la.norm(error, 2) < 4 * (1 + size**0.5) * EPS * 2


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("size", [2, 4, 7, 25, 33, 211])
def test_ill_conditioned_matrices_have_small_residuals(size, is_complex):
    (a, positive), b, one = graded(size, is_complex), matrix(size, 51, seed=5), np.eye(size)
    x, column, inverse, lower, (q, r), (w, v), (u, s, vh), (sign, logarithm) = ft.jit(
        lambda a, p: (
            la.solve(a, b),
            la.solve(a.T, b[:, 0]),
            la.inv(a),
            la.cholesky(p),
            la.qr(a),
            la.eigh(p),
            la.svd(a),
            la.slogdet(a),
        )
    )(a, positive)
    assert is_rounding((a @ x - b) / la.norm(x, 2), size)
    assert is_rounding((a.T @ column - b[:, 0]) / la.norm(column), size)
    assert is_rounding((a @ inverse - one) / la.norm(inverse, 2), size)
    for product, original in [
        (lower @ lower.conj().T, positive),
        (q @ r, a),
        (v * w @ v.conj().T, positive),
        (u * s @ vh, a),
    ]:
        assert is_rounding(product - original, size)
    assert all(is_rounding(basis @ basis.conj().T - one, size) for basis in (q, v, u, vh))
    assert_same((lower, r), (np.tril(lower), np.triu(r)))
    np.testing.assert_allclose((sign, logarithm), la.slogdet(a), atol=0.05)


@pytest.mark.parametrize("shape", [(3, 2), (5, 9), (9, 5), (7, 6), (6, 7), (1, 6), (70, 40), (40, 70)])
def test_the_factors_have_lapacks_signs(shape):
    a = matrix(3, *shape, is_complex=shape[0] in (5, 7, 40))
    square = a[:, : min(shape), : min(shape)]
    check(lambda a, s: (la.qr(a), la.qr(a, "complete"), la.svd(a), la.eigh(s), la.eigh(s, "U")), a, square, atol=1e-11)
    check(lambda a: scipy.linalg.lu_factor(a), a[0], atol=1e-11)


def test_every_vector_width(every_width):
    a, z = normal(75, 75), matrix(45, 45, is_complex=True)
    check(
        lambda a, z: (la.solve(a, a.T), la.cholesky(z @ z.conj().T), np.fft.fft2(z), np.fft.rfft(a.ravel()[:960])),
        a,
        z,
        atol=1e-9,
    )


@pytest.mark.parametrize("size", [3, 6])
def test_extreme_scales_and_degenerate_matrices(size):
    factors = lambda a: (la.qr(a).R, la.eigvalsh(a), la.svdvals(a), la.slogdet(a).logabsdet)
    compiled, a = ft.jit(factors), normal(size, size)
    for scale in (1e-300, 1e-160, 1e160, 1e300):
        assert_same(compiled(a * scale), factors(a * scale), rtol=1e-12)
    for a in (np.zeros((size, size)), np.eye(size), np.ones((size, size)), np.eye(size, k=1), -np.eye(size)[::-1]):
        assert_same(compiled(a)[1:], factors(a)[1:], atol=1e-14)
    scales = np.diag([1e200, 1e200, 1e-300, 1, 1, 1][:size])
    assert ft.jit(la.det)(scales) == pytest.approx(1e100)
    cofactors = ft.jit(ft.grad(la.det))(np.eye(size, k=1))
    assert_same(cofactors, (-1.0) ** (size - 1) * np.eye(size, k=1 - size))


@pytest.mark.parametrize("size", [2, 9, 40])
@pytest.mark.parametrize(
    "function, value, words",
    [(la.inv, 1, "Singular"), (la.cholesky, -1, "not positive"), (la.svdvals, np.nan, "not converge")],
)
def test_one_bad_matrix_raises(size, function, value, words):
    stack = np.stack([np.eye(size), np.full((size, size), value)])
    with pytest.raises(la.LinAlgError, match=f"(?s){words}.*test_native_algebra.py"):
        ft.jit(lambda a: function(a))(stack)


@pytest.mark.parametrize("size", [1, 2, 6, 8, 14, 17, 96, 143, 1009, 2 * 1009, 3**7, 2**15, 3 * 5 * 7 * 11 * 17])
def test_transforms_are_as_accurate_as_numpys(size):
    z = matrix(size, 3, is_complex=True)
    transforms = lambda z: (
        np.fft.fft(z[:, 0]),
        np.fft.ifft(z, axis=0),
        np.fft.rfft(z[:, 1].real),
        np.fft.irfft(z[:, 2], size),
    )
    for ours, exact in zip(ft.jit(transforms)(z), transforms(z.astype(np.clongdouble))):
        assert la.norm((ours - exact).astype(complex)) < 3 * EPS * la.norm(ours)


def test_sizes_that_vary_share_one_trace():
    f = lambda a: (
        la.solve(a, a[0]),
        la.cholesky(a @ a.T),
        la.qr(a).R,
        la.eigvalsh(a),
        np.fft.irfft(np.fft.rfft(a), len(a)),
    )
    compiled = ft.jit(f, shapeless=True)
    for size in (5, 2, 60):
        assert_same(compiled(normal(size, size)), f(normal(size, size)), atol=1e-9)
    assert compiled.cache_info().traces == 1


def test_results_do_not_depend_on_the_threads():
    sparse = scipy.sparse.random_array((300, 300), density=0.5, format="csc", rng=0)
    f, a = ft.jit(lambda a: (la.inv(a), la.qr(a), np.fft.fft2(a), sparse @ a[0], sparse.T @ a)), normal(300, 300)
    before = num_threads()
    try:
        results = [(ft.set_num_threads(count), f(a))[1] for count in (1, 3)]
    finally:
        ft.set_num_threads(before)
    assert_same(*results)
    assert_same(results[0][3:], (sparse @ a[0], sparse.T @ a), atol=1e-11)


@pytest.mark.needs("cc")
def test_in_a_c_library(tmp_path):
    def everything(a):
        spectra = la.eigvalsh(a), la.svdvals(a), la.pinv(a[:5]), np.fft.irfft2(np.fft.rfft2(a), a.shape)
        return la.solve(a, a.T), la.det(a[None, :3, :3]), la.qr(a).R, scipy.linalg.expm(a / 9), *spectra

    ft.compile_library(tmp_path / "f.so", everything, a := normal(67, 67))
    assert_same(ft.load_library(tmp_path / "f.so")(a), everything(a), atol=1e-10)


def test_tiny_ones_fuse_and_factors_are_shared():
    def tiny(a, b):
        return la.solve(a + 1, b) * la.det(a + 1)[:, None, None] + la.cholesky(a @ a.mT)[..., :1]

    assert "factor_" not in ft.lower(tiny, normal(999, 3, 3), normal(999, 3, 1)).dump("loops")
    likelihood = lambda a, b: b @ la.solve(a, b) + la.slogdet(a).logabsdet
    assert ft.lower(ft.value_and_grad(likelihood), normal(9, 9), normal(9)).dump("loops").count("factor_lu") == 1


def test_a_routine_reads_the_whole_of_what_a_loop_writes():
    def running(a):
        for t in range(len(a) - 1):
            a[t + 1] = np.sort(a)[-1] + t

    check(running, normal(600))
