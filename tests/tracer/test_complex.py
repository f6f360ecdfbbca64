"""Complex arrays give NumPy's results."""

import numpy as np
import pytest
from oracle import assert_same, check, normal, plainly, sample

import fusetrace as ft

BOTH = pytest.mark.parametrize(("dtype", "rtol"), [(np.complex128, 1e-13), (np.complex64, 2e-5)])
UNARY = """negative positive conjugate absolute sign square reciprocal rint sqrt exp exp2 expm1 log log2 log10 log1p sin
cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh isnan isinf isfinite logical_not"""
BINARY = "add subtract multiply divide power equal not_equal less less_equal greater greater_equal maximum minimum fmax"


def points(*shape, dtype=np.complex128, seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 50)).astype(dtype)


def whole(*shape, dtype=np.complex128, seed=0):
    return (sample(*shape, seed=seed) + 1j * sample(*shape, seed=seed + 50)).astype(dtype)


def grid(values, dtype=np.complex128):
    return np.array([complex(x, y) for x in values for y in values], dtype)


def compare(names, *args, rtol, atol=0.0):
    results = ft.jit(lambda *xs: [getattr(np, name)(*xs) for name in names.split()])(*args)
    for name, got in zip(names.split(), results):
        np.testing.assert_allclose(got, plainly(getattr(np, name), *args), rtol, atol, err_msg=name, strict=True)


@BOTH
def test_ufuncs(dtype, rtol):
    z = np.concatenate([points(37, dtype=dtype) * 2, grid([-2, -0.5, -0.0, 0.0, 0.5, 3], dtype)])
    z = z[z != 0]  # what is left lies on both sides of every branch cut
    compare(UNARY, z, rtol=rtol)
    compare(BINARY, z, np.roll(z, 1), rtol=rtol)


@BOTH
def test_nothing_overflows_early(dtype, rtol):
    limits = np.finfo(dtype)
    z = grid([limits.max / 2, -limits.max / 3, limits.tiny * 8, -limits.tiny * 16, 1], dtype)
    compare("absolute sqrt log sign", z, rtol=rtol)
    compare("divide", z, z.conj(), rtol=rtol)
    compare("arctanh", np.array([1 + limits.tiny * 8j, 1e15j], dtype), rtol=rtol)
    compare("exp tanh", np.array([np.log(limits.max) + 0.2 + 0.8j, -1000 + 1j, 1000], dtype), rtol=rtol)


def test_infinities_and_nans():
    z = grid([-np.inf, -1, 0, 2, np.inf, np.nan])
    compare("absolute sqrt log sign isnan isinf isfinite", z, rtol=1e-15)
    compare("divide multiply equal less greater_equal maximum fmin", z[:, None], z, rtol=1e-15)


def test_powers():
    z = np.append(points(9), 0)
    check(lambda z: [z**n for n in (0, 1, 2, 3, 7, -2, 0.5, 2.5, 1j, 150)] + [2**z, z[0] ** 2], z, rtol=1e-12)
    check(lambda n: 1j**n, np.arange(-5, 9))


def test_promotion_and_scalars():
    def f(x, z, c, s):
        return x * 1j, z * c, z + x, x.astype(int) * c, s * x, s * c, c * c + 1, abs(c), c.imag, c.conjugate(), 1 / s

    check(f, sample(3, dtype=np.float32), whole(3, dtype=np.complex64), 3 + 4j, np.complex64(2j))
    with pytest.raises(ZeroDivisionError):
        ft.jit(lambda c: 1 / c)(0j)


def test_conversions():
    def f(z, x):
        made = np.array([z[0, 0], 1j, x[0]]), np.full(2, z[1, 1]), np.complex64(x[1]), np.ones_like(z) * 2j
        asked = np.iscomplexobj(z), np.iscomplexobj(x), np.isrealobj(z), np.isreal(z), np.iscomplex(z), x.imag
        return made, asked, z.astype(np.complex64), x.astype(complex), z.astype(bool), z.view(float), x.view(complex)

    check(f, whole(2, 3), sample(4))
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_same(ft.jit(lambda z: z.astype(np.float32))(whole(3)), whole(3).real.astype(np.float32))
    with pytest.raises(TypeError, match="Cannot cast"):
        ft.jit(lambda x: np.add(x, 1j, out=x))(sample(3))


def test_parts_are_views():
    def f(z, x):
        re, made = z.real, np.zeros(4, complex)
        z *= 1j
        z.imag[1, ::2] = x[:2]
        z.T.real[0] += 1
        z[2].real = x
        z.view(float)[0, 3] = 9
        made.imag = x
        made.real[[0, 2]] = x[:2]
        return re + 0, made

    check(f, whole(3, 4), sample(4))


@BOTH
def test_reductions(dtype, rtol):
    def f(z):
        sums = z.sum(), z.sum(0), z.mean(1), z.cumsum(1), np.trace(z), np.diff(z), np.average(z, 0, abs(z))
        products = z.prod(), z.prod(1), z.cumprod(0), z[:0].prod(0)
        sizes = z.var(), z.std(0, ddof=1), np.linalg.norm(z), np.linalg.norm(z, 1, 0), np.angle(z), np.angle(z, True)
        rough = z.round()
        order = rough.max(), rough.min(0), rough.argmax(1), rough.any(), np.count_nonzero(rough), np.isclose(z, rough)
        return sums, products, sizes, order, np.nan_to_num(z)

    check(f, points(5, 7, dtype=dtype), rtol=rtol)


@pytest.mark.parametrize("n", [3, 20])
def test_products(n):
    def f(a, b, x):
        vectors = np.vdot(a, b), np.dot(a[0], b[1]), np.vecdot(a, b), np.outer(a[0], x[0]), a @ b[0]
        return a @ b, a.conj().T @ x, x @ b, np.einsum("ij,kj,k->i", a, b, x[0]), vectors

    check(f, whole(n, n), whole(n, n, seed=1), sample(n, n))


def test_indexing_and_joining():
    table = whole(6, seed=3)

    def f(z, at):
        fresh = z * 2
        for target in (z, fresh):
            kept = target[0].copy()
            target[0], target[1, 1:] = target[2] * 1j, target[1, :-1]
            target[at, 2] = kept[:3] * table[at]
            np.add.at(target, at, 1j)
            target[target.real > 1] *= 1 - 1j
        joined = np.concatenate([z, z]), np.stack([z, fresh, z.real], 1), np.pad(z, 1), np.where(z.imag > 0, z, 1j)
        return joined, z[at], z.T.reshape(-1), np.lib.stride_tricks.sliding_window_view(z, 2, 1).sum(-1), np.triu(z)

    check(f, whole(4, 5), np.array([3, 0, 3]))
    check(lambda z: z * z, whole(6, 6)[::2].T)


def test_small_writes_are_in_place():
    def f(total, a):
        for n in range(6):
            old = total[n, 1].copy()
            total[n, 1] += a[n] @ a[n + 1]
            total[n + 1, 2, 0, 0] = old[1, 1] * total[n, 0, 0, 0]
            total.imag[n, 3] = 1

    args = whole(200, 50, 4, 4), whole(7, 4, 4)
    check(f, *args)
    assert ft.lower(f, *args).peak_bytes < 2**14


def test_a_chain_is_one_kernel():
    lowered = ft.lower(lambda z, w: np.exp(z * w) / (w + 1j) + abs(z), points(10**5), points(10**5))
    assert (lowered.num_kernels, lowered.peak_bytes) == (1, 0)


def test_mandelbrot():
    def f(x, y):
        c = x + y[:, None] * 1j
        z, counts = np.zeros(c.shape, np.complex128), np.zeros(c.shape, np.int64)
        for n in range(12):
            inside = np.less(abs(z), 2.0)
            counts[inside] = n
            z[inside] = z[inside] ** 2 + c[inside]
        return z, counts

    check(f, np.linspace(-2, 0.7, 31), np.linspace(-1.2, 1.2, 23), rtol=1e-11)


def test_fft_by_stages():
    def f(x, y):
        rows, columns = np.mgrid[0:2, 0:2]
        butterfly = np.exp(-2j * np.pi * rows * columns / 2)
        y[:] = x
        for stage in range(5):
            done, left = 2**stage, 2 ** (4 - stage)
            i, j = np.mgrid[0:2, 0:done]
            twiddles = np.empty((2, done, left), np.complex128)
            twiddles[:] = np.exp(-2j * np.pi * i * j / (2 * done))[..., None]
            turned = np.transpose(np.reshape(y, (done, 2, left)), (1, 0, 2)) * twiddles
            y[:] = np.reshape(butterfly @ np.reshape(turned, (2, 16)), 32)

    x, y = points(32), np.zeros(32, complex)
    ft.jit(f)(x, y)
    assert_same(y, np.fft.fft(x), rtol=1e-13)


@BOTH
def test_exp_of_infinite_parts(dtype, rtol):
    z = grid([0.0, 1, -2.5, np.inf, -np.inf, np.nan], dtype)
    got, expected = ft.jit(lambda z: np.exp(z))(z), plainly(np.exp, z)
    np.testing.assert_allclose([got.real, got.imag], [expected.real, expected.imag], rtol)


def test_sorting():
    def f(z):
        return np.sort(z, None), np.sort(z, 0), np.argsort(z, stable=True), np.lexsort((z.real[::-1], z))

    values = grid([1, np.nan, -2, 1, np.inf, 0.5])
    z = np.random.default_rng(0).permutation(values).reshape(4, 9)
    parts = lambda results: [(x.real.copy(), x.imag.copy()) for x in results]
    assert_same(parts(ft.jit(f)(z)), parts(f(z)))
    slopes = ft.jit(ft.grad(lambda x: np.sort(x * (1 + 2j))[0].imag))(np.array([3.0, 1, 2]))
    assert_same(slopes, np.array([0.0, 2, 0]))
