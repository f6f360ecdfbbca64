"""NumPy's functions and ndarray's methods, each in the forms that people write."""

import numpy as np
import pytest
from oracle import check, sample

# a: (4, 6), b: (6, 5), c: (2, 3, 4), v: (6,), s: a scalar, i: three indices below 4
EXPRESSIONS = """
a.sum(), a.sum(0), np.sum(c, (0, -1), keepdims=True), a.sum(dtype="f8"), a.sum(1, initial=2), s.sum()
a.sum(where=a > 0), a.max(1, where=a > 0, initial=0), a.mean(0, where=v >= v), c.sum(())
v[:3].prod(), np.prod(c, 0), a.max(), np.amin(c, 1), a.any(0), np.all(c, keepdims=True), np.ptp(a, 1)
a.argmax(), a.argmin(0), np.argmax(c, -1, keepdims=True), c.argmin(keepdims=True), s.argmax()
a.mean(), c.mean((0, 2)), a.var(1), np.var(a, ddof=1), a.std(0, keepdims=True), np.mean([a, a * 3], 0)
np.average(a, 1, v * v + 1), np.average(a), np.average(a, weights=a * a, returned=True), np.count_nonzero(a, 1)
a.cumsum(), a.cumsum(0), np.cumsum(c, -1), np.cumprod(c, 0), s.cumsum(), a[:1].cumsum(0)
np.diff(a), np.diff(a, 2, 0), np.diff(v, prepend=v[0]), np.diff(a > 0), np.trace(a), c.trace(1, 1, 2)
np.linalg.norm(a), np.linalg.norm(a, axis=1), np.linalg.norm(v, 1), np.linalg.norm(a, np.inf), np.linalg.norm(v, 3)
a @ b, v @ b, a @ v, v @ v, c @ a, b.T @ a.T, c[:, None] @ c.mT, np.matmul(a, b)
a.dot(b), np.dot(c, a), np.dot(a.T, c.mT), np.dot(s, a), np.dot(v, v), np.inner(a, a), np.vdot(a, a), np.outer(v, a)
np.tensordot(a, b, 1), np.tensordot(a, a), np.tensordot(c, a, (2, 0)), np.tensordot(v, v, 0), np.vecdot(a, v)
np.kron(a, v), np.cross(a[:, :3], v[:3]), np.linalg.multi_dot([a, b, b.T])
np.einsum("ij,jk", a, b), np.einsum("ij->", a), np.einsum("ji", a), np.einsum("ii", a[:, :4]), np.einsum("ii->i", a[:, :4])
np.einsum("abi,ij,jk->kab", c, a, b, optimize=True), np.einsum("...i,ij->...j", c, a), np.einsum("i,j,i->j", v, v, v)
np.einsum(a, [0, 1], v, [1], [0]), np.einsum("ij,ij->i", a, a[:1]), np.einsum("ij,kl->", a, b), np.einsum(",i", s, v)
a.reshape(3, -1), a.T.reshape(-1), np.reshape(c, (4, 6), order="F"), a.ravel("F"), c.flatten(), s.reshape(1, 1)
c.T, c.transpose(1, 0, 2), c.swapaxes(0, -1), np.moveaxis(c, 0, -1), np.squeeze(a[:1]), np.expand_dims(v, (0, -1))
np.atleast_1d(s), np.atleast_2d(v), np.atleast_3d(v, a), np.broadcast_to(v, (2, 6)), np.broadcast_arrays(a, v)
np.flip(c), np.fliplr(a), np.flipud(a), np.rot90(a), np.rot90(c, 3, (2, 1)), np.roll(a, 5), np.roll(a, (1, -2), (0, 1))
np.concatenate([a, b.T]), np.concatenate((a, v), None), np.stack([v, v * 2], -1), np.hstack([v, s]), np.vstack([a, v])
np.dstack([a, a]), np.column_stack([v, b]), np.append(a, v), np.block([[a, a], [v, v]]), np.concatenate(c), np.stack([v, [1] * 6])
np.split(a, 2), np.split(v, [1, 4, 9]), np.array_split(v, 4), np.hsplit(a, 3), np.vsplit(a, [1]), np.dsplit(c, 2), np.unstack(c)
np.tile(v, 2), np.tile(a, (2, 1, 2)), np.repeat(a, 2), a.repeat(3, 0), np.repeat(v[:3], [2, 0, 1]), np.meshgrid(v, a[:, 0])
np.pad(a, 1), np.pad(a, ((1, 2), (0, 3)), constant_values=(1, 2)), np.pad(v, (2, 0), constant_values=s)
[np.pad(a, ((2, 9), (1, 0)), mode) for mode in ("edge", "reflect", "symmetric", "wrap", "maximum", "mean")]
np.where(a > 0, a, 0), np.where(v, 1, 2.5), np.where(s > 0, s, s), np.select([a > 1, a > 0], [a, v], 3)
np.clip(a, 1, 3), a.clip(max=2), np.clip(a, v, None), np.clip(a, 0.5, 300), np.round(a / 4, 1), (a * 7).round(-1)
np.isclose(a, v), np.nan_to_num(a / v), np.sinc(a / 8), a.real, a.imag, a.conj(), a == None, 3 in a[:0]
np.tril(a), np.triu(c, 1), np.diag(v), np.diag(v, -1), np.diag(a, 1), c.diagonal(-1, 2, 1)
np.zeros_like(a), np.ones_like(v, "f4"), np.full_like(a, s), np.full((2, 3), s), np.empty_like(a).shape, np.linspace(s, 9, 4)
np.array([s, 1, v[0]]), np.array([[s, s], v[:2]], "f4"), np.asarray(a), np.array(v, ndmin=2), np.copy(s), np.ascontiguousarray(a.T)
np.float32(s), np.float64(v), s.astype("f4"), a.astype(bool), a.view(f"u{a.itemsize}"), a.flat[7], a.flat[3:9]
np.take(a, i), a.take(i, 1), np.take(v, i * 5, mode="wrap"), np.take(v, i[0]), np.take_along_axis(a, a.argmax(1)[:, None], 1)
np.shape(a), np.ndim(c), np.size(a, 1), a.size, a.nbytes, len(a), np.result_type(a, 1.0) == (a * 1.0).dtype, list(c), sum(a)
isinstance(a, np.ndarray), isinstance(s, np.generic), np.isscalar(s), np.isscalar(a), isinstance(a[0, 0], float)
a[1], a[-1, 2], a[1:3, ::-2], c[..., 1], c[None, 0, :, None], a[5:], v[...], s[...], s[()], a[1, ..., 2], v[np.int64(2)]
a[i], a[:, i], a[i, i], a[i[:, None], i], a[i[0]], a[i[0], i[1]], a[[0, -1]], a[[]], a[np.ix_([1, 2], [0, 5])]
c[0, :, i], c[:, 1, i], c[i % 2, :, i], c[i % 2, ..., i], c[:, i % 3, ..., i], c[None, i % 2, None, 0], c[i[0] % 2, :, [1, 2]]
a[np.arange(4) > 1], c[np.ones((2, 3), bool), 1], a[:, np.arange(6) % 2 == 0], a[True], a[False, 1], a[np.arange(4), a.argmax(1)]
np.arange(8.0)[i], np.eye(4)[i], np.take([5, 6, 7, 8], i), np.linspace(0, 1, 6).dot(v), np.fft.fftfreq(6) * v
""".strip().splitlines()


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "uint8"])
@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda text: text[:24])
def test_expression(expression, dtype):
    function = eval(f"lambda a, b, c, v, s, i: ({expression})", {"np": np, "__name__": __name__})
    arrays = [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate([(4, 6), (6, 5), (2, 3, 4), (6,)])]
    tolerance = 1e-6 if dtype == "float32" else 1e-14
    check(function, *arrays, np.dtype(dtype).type(3), np.array([3, 0, -2]), rtol=tolerance, atol=tolerance)


def test_reductions_write_to_out():
    def f(x, out):
        x.sum(0, out=out[0])
        np.mean(x, 0, out=out[1])
        np.cumsum(x[0], out=out[2])
        np.matmul(x.T, x[:, 0], out=out[3])
        np.clip(out, -3, 3, out=out)

    check(f, sample(4, 5), np.zeros((4, 5)))


def test_half_precision_sums_do_not_stall():
    check(lambda x: (x.sum(), x.mean(), x @ x, x.var()), np.ones(5000, np.float16))
