"""`np.linalg` and `np.fft`, which call NumPy at run time."""

import numpy as np
import pytest
from numpy import fft
from numpy import linalg as la
from oracle import assert_same, check, normal

import fusetrace as ft
from fusetrace.ir.errors import InternalError
from fusetrace.ir.foreign import linalg
from fusetrace.ir.graph import Constant


def data(*shape, dtype=np.float64, seed=0):
    x = normal(*shape, seed=seed)
    return (x + 1j * normal(*shape, seed=seed + 9) if np.dtype(dtype).kind == "c" else 3 * x).astype(dtype)


def square(x):
    return x[..., :3, :]


def definite(x):
    return square(x) + 40 * np.eye(3, dtype=x.dtype)  # with triangles that differ


def all_of_linalg(x):
    a, p, wide = square(x), definite(x), x.mT
    return [
        *[la.solve(a, b) for b in (wide, x[0, 0], a[0])],
        *[f(a) for f in (la.inv, la.det, la.slogdet, la.eigh, la.eigvalsh, la.cond)],
        (la.cholesky(p), la.cholesky(p, upper=True), la.eigh(a, "U"), la.eigvalsh(a, UPLO="U")),
        *[la.qr(y, mode) for y in (x, wide) for mode in ("reduced", "complete", "r")],
        *[(la.svd(y), la.svd(y, False), la.svdvals(y), la.pinv(y), la.matrix_rank(y)) for y in (x, wide)],
        (
            la.svd(a, compute_uv=False, hermitian=True),
            la.svd(a, hermitian=True),
            la.pinv(a, hermitian=True),
            la.pinv(x, 0.6),
        ),
        (la.pinv(x / 2, rtol=None), la.matrix_rank(x, 2.0), la.matrix_rank(x, rtol=0.6), la.cond(a, 1), la.cond(x, -2)),
        *[la.norm(x, ord, (2, 1), keepdims=True) for ord in (2, -2, "nuc")],
        *[la.matrix_power(a, n) for n in (0, 1, 5, -2)],
        (la.lstsq(x[0], x[1]), la.lstsq(x[0], x[1, :, 0]), la.lstsq(wide[0], a[1], rcond=0.6), la.det(a[0])),
    ]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128, np.int32])
def test_linalg_values(dtype):
    tolerance = 1e-4 if dtype == np.float32 else 1e-11
    check(all_of_linalg, data(2, 5, 3, dtype=dtype), rtol=tolerance, atol=tolerance)


def all_of_fft(x):
    real = x.real
    return [
        *[f(x) for f in (fft.fft, fft.ifft, fft.irfft, fft.hfft, fft.fft2, fft.ifftn, fft.irfft2, fft.irfftn)],
        *[f(real) for f in (fft.rfft, fft.ihfft, fft.rfft2, fft.rfftn, fft.fftshift, fft.ifftshift)],
        *[f(real, n, 1, norm) for f in (fft.fft, fft.rfft, fft.irfft) for n, norm in ((3, "ortho"), (12, "forward"))],
        *[f(real, (3, -1), (2, 0), "ortho") for f in (fft.ifftn, fft.rfftn, fft.irfftn)],
        (fft.fftshift(x, 1), fft.ifftshift(x, (0, 1)), fft.fftn(x, axes=(1, 1)), fft.hfft(x, 7, norm="forward")),
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int16])
def test_fft_values(dtype):
    tolerance = 1e-5 if dtype == np.float32 else 1e-13
    check(all_of_fft, data(2, 5, 4, dtype=dtype), rtol=tolerance, atol=tolerance)


def projectors(vectors, count):
    """What does not depend on the phase of a vector, or on the basis of those past `count`."""
    first, rest = vectors[..., :count], vectors[..., count:]
    unique = first if vectors.dtype.kind == "f" else first[..., None, :] * first.conj()[..., None, :, :]
    return unique, rest @ rest.conj().mT


def svd(x, full):
    u, s, vh = la.svd(x, full)
    return projectors(u, 3), s, projectors(vh.mT, 3), u[..., :3] @ vh[..., :3, :]


def complete_qr(x):
    q, r = la.qr(x, "complete")
    return q[..., :3], projectors(q, 3), r


DIFFERENTIABLE = {
    "solve": lambda x: (la.solve(square(x), x.mT), la.solve(np.eye(5) + 1, x), la.solve(square(x), np.ones(3))),
    "inv": lambda x: (la.inv(square(x)), la.det(square(x)), la.slogdet(square(x))),
    "cholesky": lambda x: (la.cholesky(definite(x)), la.cholesky(definite(x), upper=True)),
    "eigh": lambda x: (la.eigvalsh(square(x)), (e := la.eigh(square(x), "U"))[0], projectors(e[1], 3)),
    "qr": lambda x: (la.qr(x), la.qr(x.mT), complete_qr(x)),
    "svd": lambda x: (svd(x, True), svd(x.mT, True), svd(square(x), False), la.svdvals(x)),
    "pinv": lambda x: (la.pinv(x), la.pinv(x.mT), la.pinv(x[..., :2] @ x[..., 3:, :], 1e-9)),
    "phases": lambda x: (la.eigh(square(x)), la.eigh(square(x), "U"), la.svd(x, False), la.svd(x.mT, False)),
    "cutoff": lambda x: (la.pinv(x, 0.6), la.lstsq(x[0].T, x[1, 0], 0.6)[0], la.lstsq(x[0], x[1])[:2]),
    "fft": lambda x: (fft.ifft2(x), fft.rfftn(x.real), fft.rfft(x.real, 4), fft.irfft(x, 5, 1, "ortho"), fft.hfft(x)),
}


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_to_second_order(name, dtype):
    x, t = data(2, 2, 5, 3), data(2, 2, 5, 3, seed=1)

    def loss(x):
        leaves = ft.tree.leaves(DIFFERENTIABLE[name](x[0] if dtype == np.float64 else x[0] + 1j * x[1]))
        return sum((y * y * data(*y.shape, dtype=y.dtype, seed=n)).real.sum() for n, y in enumerate(leaves))

    def slope(f):
        return (f(x + 1e-6 * t) - f(x - 1e-6 * t)) / 2e-6

    gradient = ft.grad(loss)
    first = [ft.jvp(loss, (x,), (t,))[1], (gradient(x) * t).sum()]
    assert_same(first, [slope(loss)] * 2, rtol=1e-6)
    second = [ft.jvp(gradient, (x,), (t,))[1], ft.vjp(gradient, (x,), t)[1][0]]
    assert_same(second, [want := slope(gradient)] * 2, atol=1e-6 * abs(want).max())


def test_derivatives_where_matrices_are_degenerate():
    singular = np.array([[[1.0, 2.0], [2.0, 4.0]], [[1.0, 2.0], [3.0, 4.0]]])
    cofactors = singular[:, ::-1, ::-1] * [[1, -1], [-1, 1]]
    assert_same(ft.jit(ft.grad(lambda a: la.det(a).sum()))(singular), cofactors, rtol=1e-14)
    for f in (lambda a: la.eigh(a).eigenvalues, lambda a: la.svd(a).S):
        assert_same(ft.grad(lambda a: f(a).sum())(np.eye(3)), np.eye(3), atol=1e-15)  # noqa: B023
    check(lambda a: (la.cond(a, 1), la.slogdet(a), la.matrix_rank(a)), singular, rtol=1e-14)


def test_derivatives_of_very_small_and_large_matrices():
    assert_same(ft.grad(la.det)(np.diag([1e-200, 1e-200, 1])), np.diag([1e-200, 1e-200, 0]), rtol=1e-12, atol=0)
    gradient, a = ft.jit(ft.grad(lambda a: la.svd(a).U[0, 0] ** 2)), data(3, 3)
    for scale in (1e-200, 1e200):
        assert_same(gradient(a * scale) * scale, gradient(a), rtol=1e-9)


def test_pinv_has_second_derivatives_at_repeated_singular_values():
    got, want = (ft.hessian(lambda a: f(a)[0, 1])(np.eye(2)) for f in (la.pinv, la.inv))  # noqa: B023
    assert_same(got, want, atol=1e-14)


def test_lstsq_fits_an_ill_conditioned_matrix():
    a = np.vander(times := np.linspace(0, 1, 30), 16)
    assert_same(a @ ft.jit(la.lstsq)(a, np.sin(3 * times))[0], np.sin(3 * times), atol=1e-13)


def test_a_named_result_of_constants_takes_a_traced_index():
    check(lambda n: la.eigh(np.diag(np.arange(3.0))).eigenvalues[n], np.int64(1))


def test_a_batch_calls_numpy_once():
    def f(a, b):
        return la.solve(a[0], b), la.solve(a, b), fft.rfft(b, axis=0), la.qr(b).R

    a, b = data(2, 3, 3), data(4, 3, 2, seed=1)
    mapped = ft.vmap(f, (None, 0))
    assert_same(ft.jit(mapped)(a, b), tuple(map(np.stack, zip(*[f(a, one) for one in b]))), rtol=1e-12)
    assert "scan" not in str(ft.lower(mapped, a, b))


def test_errors_at_run_time():
    def unused(a):
        la.cholesky(a)

    for f, message in ((lambda a: la.inv(a), "Singular matrix"), (unused, "not positive definite")):
        for transformed in (ft.jit(f), lambda a: ft.vmap(f)(a[None])):  # noqa: B023
            with pytest.raises(la.LinAlgError, match=rf"(?s){message}.*test_linalg_and_fft.py") as caught:
                transformed(np.zeros((2, 2)))
            assert isinstance(caught.value, ft.Error)
    with pytest.raises(la.LinAlgError, match="rank 1"):
        ft.jit(la.lstsq)(np.ones((3, 2)), np.ones(3))


def test_a_loop_that_never_runs_raises_nothing():
    f = ft.jit(lambda a, x: ft.while_loop(lambda x: x[0] < 0, lambda x: la.inv(a) @ x, x))
    assert_same(f(np.zeros((2, 2)), np.ones(2)), np.ones(2))


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (la.inv, la.LinAlgError),
        (lambda x: la.svd(x[0]), la.LinAlgError),
        (lambda x: la.solve(square(x), x), ValueError),
        (lambda x: la.pinv(x.astype(np.float16)), TypeError),
        (lambda x: la.qr(x, "raw"), ft.TracingError),
        (lambda x: fft.fft(x, 0), ValueError),
        (lambda x: fft.fft(x, norm="none"), ValueError),
        (lambda x: fft.rfft(x * 1j), TypeError),
    ],
)
def test_errors_while_tracing(f, error):
    with pytest.raises(error) as caught:
        ft.jit(f)(data(5, 3))
    assert isinstance(caught.value, ft.Error)


def test_varying_sizes_and_files(tmp_path):
    def f(x):
        spectrum = fft.fftshift(fft.rfft(x, axis=0), 0)
        return (la.svd(x, False).U[0] ** 2).sum() + la.slogdet(x.T @ x)[1] + abs(spectrum[0]).sum()

    both = ft.jit(ft.value_and_grad(f), shapeless=True)
    ft.export_function(tmp_path / "f.ftfn", f, data(7, 3), shapeless=True)
    stored = ft.value_and_grad(ft.import_function(tmp_path / "f.ftfn").call)
    for x in (data(7, 3), data(10, 4)):
        assert_same([both(x), stored(x)], [(f(x), ft.grad(f)(x))] * 2, rtol=1e-9)
    assert both.cache_info().traces == 1
    with pytest.raises(ft.TracingError, match=r"(?s)cannot call np.fft.rfft.*test_linalg_and_fft.py"):
        ft.compile_library(tmp_path / "f.so", lambda x: fft.rfft(x, axis=0).real, ft.Spec(("n", 3), float))


def test_derivatives_of_wide_matrices_with_varying_sizes():
    gradient = ft.grad(lambda a: la.pinv(a, 0.6).sum() + la.lstsq(a, a[:, 0] ** 2)[0].sum())
    compiled = ft.jit(gradient, shapeless=True)
    for a in (data(2, 4), data(3, 5), data(0, 3)):
        assert_same(compiled(a), gradient(a), rtol=1e-9)


def test_a_file_can_name_only_the_listed_functions(tmp_path, monkeypatch):
    ft.export_function(tmp_path / "f.ftfn", la.det, np.eye(2))
    monkeypatch.delitem(linalg.FUNCTIONS, "det")
    with pytest.raises(ValueError, match="unknown function"):
        ft.import_function(tmp_path / "f.ftfn")
    for name, shape in (("test", (2, 2)), ("inv", (2, 3)), ("solve", (2, 2))):
        with pytest.raises(InternalError):
            linalg.linalg.infer(Constant(np.ones(shape)), name=name, size=2)


def test_complex_arrays_reach_kernels_and_callbacks():
    def turn(z, by, out):
        for index in np.ndindex(z.shape):
            out[index] = z[index] * by

    like = lambda z, *_: ft.Spec(z.shape, z.dtype)
    kernel, callback = ft.kernel(turn, out=like), ft.callback(np.conjugate, out=like)
    check(lambda z: callback(kernel(z + 1, z[0, 0])) - 1j, data(2, 3, dtype=np.complex64))


def expanded_det(a):
    """By minors, whose derivatives are those of a polynomial."""
    rest = lambda j: np.delete(a[1:], j, 1)
    return a[0, 0] if len(a) == 1 else sum((-1) ** j * a[0, j] * expanded_det(rest(j)) for j in range(len(a)))


NEARLY_SINGULAR = np.arange(1, 10).reshape(3, 3) / 10
SECOND_ORDERS = [ft.hessian, lambda f: ft.jit(ft.jacrev(ft.grad(f))), lambda f: ft.jacrev(ft.jacfwd(f))]


@pytest.mark.parametrize(
    "a",
    [
        NEARLY_SINGULAR,
        NEARLY_SINGULAR + 1e-11 * data(3, 3),
        NEARLY_SINGULAR.astype(np.float32),
        np.arange(16.0).reshape(4, 4),
        np.ones((3, 3)),
        np.zeros((2, 2)),
        np.zeros((1, 1)),
        np.eye(3),
    ],
)
def test_det_has_second_derivatives_everywhere(a):
    want, tolerance = ft.hessian(expanded_det)(a), 200 * np.finfo(a.dtype).eps
    for second in SECOND_ORDERS:
        assert_same(second(la.det)(a), want, atol=tolerance * max(1, abs(want).max()))


def test_second_derivatives_of_det_do_not_depend_on_units():
    units = np.outer([1e30, 1, 1e-30], [1e-9, 1e9, 1])
    got = ft.hessian(lambda a: la.det(a * units))(NEARLY_SINGULAR)
    assert_same(got, ft.hessian(expanded_det)(NEARLY_SINGULAR), atol=1e-14)


def test_second_and_third_derivatives_of_det():
    assert ft.hessian(la.det)(NEARLY_SINGULAR)[1, 0, 2, 1] == pytest.approx(0.3)
    turned = lambda det: lambda a: det(a * (1 + 2j) + 1j * a[::-1]).imag
    assert_same(*[ft.hessian(turned(det))(NEARLY_SINGULAR) for det in (la.det, expanded_det)], atol=1e-13)
    stack = np.stack([NEARLY_SINGULAR, data(3, 3)])
    assert_same(*[ft.vmap(ft.hessian(det))(stack) for det in (la.det, expanded_det)], atol=1e-13)
    for outer in (ft.jacfwd, ft.jacrev):
        got, want = (outer(ft.hessian(lambda a: det(a * a)))(data(3, 3)) for det in (la.det, expanded_det))  # noqa: B023
        assert_same(got, want, atol=1e-11 * abs(want).max())
    assert np.isnan(ft.jacfwd(ft.hessian(la.det))(NEARLY_SINGULAR)).all()


def cube_by_eigh(a):
    w, v = la.eigh((a + a.T) / 2)
    return (v * w**3) @ v.T


def cube_by_svd(a):
    u, s, vh = la.svd((a + a.T) / 2)
    return (u * s**3) @ vh


@pytest.mark.parametrize("cube", [cube_by_eigh, cube_by_svd])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float32, 5e-2)])
def test_derivatives_through_close_values_are_right_or_not_finite(cube, dtype, tolerance):
    weights, basis = normal(3, 3, dtype=dtype), la.qr(normal(3, 3, seed=1)).Q
    matrices = [0.2 * np.eye(3) + 0.1]
    matrices += [q * [0.2, 0.2 + gap, 0.5] @ q.T for q in (np.eye(3), basis) for gap in (0, 1e-15, 1e-10, 1e-6, 1e-2)]
    for mode in (ft.grad, ft.jacfwd, *SECOND_ORDERS):
        ours = mode(lambda a: (cube(a) * weights).sum())
        exact = mode(lambda a: (la.matrix_power((a + a.T) / 2, 3) * weights).sum())
        for a in matrices:
            got, want = ours(a.astype(dtype)), exact(a.astype(dtype))
            assert not (np.isfinite(got) & (abs(got - want) > tolerance)).any()
        assert np.isfinite(got).all()  # at the widest gap


@pytest.mark.parametrize("mode", [ft.grad, ft.jacfwd, lambda f: ft.jit(ft.grad(f))])
def test_a_vector_apart_from_repeated_values_has_its_derivative(mode):
    a, t = 0.2 * np.eye(3) + 0.1, data(3, 3)
    for f in (lambda a: la.eigh(a).eigenvectors[0, -1] ** 2, lambda a: la.svd(a).U[0, 0] ** 2):
        assert (mode(f)(a) * t).sum() == pytest.approx((f(a + 1e-7 * t) - f(a - 1e-7 * t)) / 2e-7, rel=1e-6)
