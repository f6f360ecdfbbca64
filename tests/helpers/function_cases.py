"""Calls of NumPy's functions and ndarray's methods. Each line is held against NumPy in each of `DTYPES`.

To cover a new function or parameter, add a line to `ARGUMENTS`. It can use these arrays:
a: (4, 6), b: (6, 5), c: (2, 3, 4), v: (6,), s: a scalar, i: three indices below 4, one of them negative,
and in floating point, m: (4, 4), which is positive definite, and u: (6,), which rises from 0.1 to 0.9.
"""

import inspect

import numpy as np
import scipy.special
from oracle import sample

DTYPES = ["float64", "float32", "int32", "uint8"]


def function_of(line):
    return eval(f"lambda a, b, c, v, s, i, m, u: ({line})", {"np": np, "special": scipy.special, "__name__": __name__})


def arrays_of(dtype):
    a, b, c, v = [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate([(4, 6), (6, 5), (2, 3, 4), (6,)])]
    real = "float32" if dtype == "float32" else "float64"
    m, u = (a.astype(real) @ a.T / 8 + np.diag([9, 7, 5, 3])).astype(real), np.linspace(0.1, 0.9, 6, dtype=real)
    return a, b, c, v, np.dtype(dtype).type(3), np.array([3, 0, -2]), m, u


# The forms that people write most.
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

# The other functions, and every other parameter. `out` is tried by itself wherever a function takes it.
ARGUMENTS = """
np.all(a, 1, where=v > 0), np.any(a, 0, keepdims=True, where=a > 2), a.all(1, bool, None, True, where=v > 0), a.any(1, bool, keepdims=True, where=v > 0)
[f(a, 1, None, True, 2, v > 0) for f in (np.max, np.amax, np.min, np.amin)], a.min(1), np.max(a), np.amax(a), np.min(a), np.amin(a), np.ptp(a, 0, keepdims=True)
[f(c, 1, "f8", None, True, 2, c > 0) for f in (np.sum, np.prod)], np.sum(a, keepdims=np._NoValue), np.count_nonzero(a, keepdims=True)
np.mean(a, 1, "f8", None, True, where=v >= v), np.cumsum(a, 1, "f4"), np.cumprod(c, 1, "f8"), c.cumprod(0), np.trace(c, 1, 2, 1, "f8"), np.argmin(a, 1, keepdims=True)
[(f(a, 1, "f8", None, 1, True, where=v != v[0]), f(a, 0, mean=v[None] * 1.0, correction=2)) for f in (np.var, np.std)]
np.average(a, 0, keepdims=True), np.diff(a, 1, 0, append=v[None]), np.linalg.norm(c, 1, (2, 0), True), np.ediff1d(a), np.ediff1d(v, s, a[0])
[(f(v), f(c, axis=1, dtype="f8", include_initial=True), f(a, axis=0, include_initial=True)) for f in (np.cumulative_sum, np.cumulative_prod)]
np.add(a, v, a * 1.0, where=a > 0), np.add(a, v, dtype="i2", casting="unsafe", order="C"), np.add.outer(v, v, dtype="f8")
np.add.reduce(a, 1, "f8", None, True, 2, v > 0), np.add.reduce(a, 0), np.add.accumulate(a, 1, "f8"), np.add.at(x := a.copy(), i, v), x
np.matmul(a, b, dtype="f8"), np.vecdot(a, a, axis=0, dtype="f8"), np.linalg.matmul(a, b), np.linalg.vecdot(a, a, axis=0), np.linalg.outer(v, v)
[np.matvec(a, v), np.matvec(a, v, dtype="f8"), np.vecmat(v, b), np.vecmat(v, b, dtype="f8")] if hasattr(np, "matvec") else None
np.einsum("ij,j", a, v, dtype="f4", casting="unsafe", order="C"), np.linalg.tensordot(a, b, axes=1), np.linalg.trace(c, offset=1, dtype="f8")
np.cross(a[:3, :4], c[0].T, 0, 1, 0), np.cross(a[:3], a[1:], axis=0), np.linalg.cross(a[:3], a[1:], axis=0), np.linalg.diagonal(c, offset=1)
np.linalg.vector_norm(c), np.linalg.vector_norm(c, axis=(2, 0), keepdims=True, ord=1), np.linalg.matrix_norm(c), np.linalg.matrix_norm(c, keepdims=True, ord=1)
np.transpose(c, (1, 0, 2)), np.swapaxes(c, 0, 1), np.linalg.matrix_transpose(c), np.rollaxis(c, 2), np.rollaxis(c, 0, -1), a[:1].squeeze(0), np.flip(c, 1)
np.reshape(a, -1, copy=True), a.reshape(6, 4, order="F", copy=True), np.ravel(a, "F"), a.flatten("F"), np.diagonal(c, 1, 2, 0), np.unstack(a, axis=1)
np.split(a, 2, 1), np.array_split(a, 4, 1), np.lib.stride_tricks.sliding_window_view(a, 2, 1), np.meshgrid(v, i, copy=False, indexing="ij"), np.meshgrid(v, i, sparse=True)
[f([a, a], 1, dtype="i2", casting="unsafe") for f in (np.concatenate, np.stack)], [f([a, a], dtype="i2", casting="unsafe") for f in (np.hstack, np.vstack)]
np.append(a, a, 1), np.repeat(a, 2, 1), np.resize(a, (5, 7)), np.resize(v, 2), np.resize(v[:0], 2), np.diagflat(c[0, :2, :2], 1), np.tril(a, 1)
np.delete(a, 1), np.delete(a, [0, -1], 1), np.delete(a, np.s_[::2], 0), np.delete(v, np.arange(6) > 3), np.compress([1, 0, 1], a, 0), a.compress([0, 1], 1)
np.insert(a, 2, s), np.insert(a, 1, v, 0), np.insert(a, [1], a[:, :2], 1), np.insert(v, [4, 0, 4], a[0, :3]), np.insert(a, np.s_[1:3], 7, 1), np.insert(a, 1, a[:2, :4], 1)
np.choose(i % 3, [v[:3], s, a[0, :3]]), np.choose(i, a[:2, :3], mode="wrap"), i.choose(v[:3], s, mode="clip"), np.choose(i[1], v), a.take(i * 9, 0, mode="clip")
np.put(x := a.copy(), i, v[:2]), x.put(i * 9, s, "wrap"), x, np.put(y := v.copy(), i * 9, a[0], "clip"), y, np.put_along_axis(z := a.copy(), a.argmax(1)[:, None], s, 1), z
np.putmask(x := a.copy(), a > 1, v[:5]), x, np.place(y := a.copy(), a > 1, v[:5]), y, np.copyto(z := a.copy(), u * 9, "unsafe", a > 0), z
np.fill_diagonal(x := a.copy(), v[:3]), x, (y := v.copy("F")).fill(s), y, a.conjugate(), np.real(a), np.imag(a), np.isrealobj(a), np.iscomplexobj(a), np.iterable(a)
np.unravel_index(i + 2, (2, 3)), np.unravel_index(i[0], (2, 3), "F"), np.ravel_multi_index((i + 2, 1), (6, 2)), np.ravel_multi_index((i, i), (2, 3), ("wrap", "clip"), "F")
a[np.ix_(i, i)], m[np.diag_indices_from(m)], a[np.tril_indices_from(a, 1)], a[np.triu_indices_from(a, 2)]
np.array(a, "f8", copy=None, order="F"), [f(a, "f8", "F", device="cpu", copy=True) for f in (np.asarray, np.asanyarray)], np.asarray_chkfinite(a, "f8", "C")
np.ascontiguousarray(a, "f8"), np.asfortranarray(a, "f8"), np.copy(a, "F"), np.from_dlpack(a, device="cpu", copy=True)
np.astype(a, "f8", copy=False, device="cpu"), a.astype("f8", "F", "safe", True, False)
np.bool(abs(v)), np.int8(abs(v)), np.int16(abs(v)), np.int32(abs(v)), np.int64(abs(v)), np.uint8(abs(v)), np.uint16(abs(v)), np.uint32(abs(v)), np.uint64(abs(v)), np.float16(abs(v)), np.complex64(abs(v)), np.complex128(abs(v))
np.zeros_like(a, "f4", "F", shape=(2, 3), device="cpu"), np.ones_like(a, "f4", "F", shape=3, device="cpu"), np.empty_like(a, "f4", "C", shape=(0, 2), device="cpu")
np.full_like(a, s, "f4", "F", shape=(2, 3), device="cpu"), np.full((2, 3), s, "f4", "F", device="cpu"), np.linspace(v, 9, 4, False, True, "f4", 1, device="cpu")
np.logspace(u, 2, 3), np.logspace(0, u, 4, False, u + 1, "f8", 1), np.geomspace(u, s, 4), np.geomspace(-u, -9, 3, False, "f8", -1), np.vander(v), np.vander(v, 3, True)
np.unwrap(u * 40), np.unwrap(a, None, 0, period=4) if a.dtype.kind != "u" else None, np.unwrap(a * 1.0, 5.5, period=3.0), np.fix(a / 3), np.isposinf(a / v), np.isneginf(a / v)
np.clip(a, min=1, max=v), np.clip(a, 1, 2, dtype="f8"), a.clip(1, 2, dtype="f8"), np.around(a / 4, 1), np.isclose(a, v, 0.3, 0.5), np.isclose(a / v, a / v, equal_nan=True)
np.nan_to_num(a / v, False, 1, 2, 3), np.array_equal(a, a) & np.True_, np.array_equal(a, v), np.array_equal(a * u / 0, a * u / 0, True) & np.True_
np.apply_along_axis(lambda x, k, by: np.outer(x, x[:2]) * k + by, 1, c, 2, by=s), np.apply_along_axis(np.sum, 0, a), np.apply_along_axis(np.max, 0, v)
np.piecewise(a, [a > 2, a == 1], [lambda x, k, by: x * k + by, 7, lambda x, k, by: x - x.min()], 2, by=1), np.piecewise(v, v > 1, [np.square])
np.angle(a + 1j * v), np.angle(a, True), np.isreal(a + 1j * v), np.iscomplex(a + 1j * v), a.view(dtype=f"i{a.itemsize}"), a.all(0)
np.sort(a, 0, "stable"), np.sort(v, stable=True), np.argsort(a, 0, "stable"), a.argsort(stable=True), np.argsort(u, stable=True), (x := a.copy()).sort(0, "stable"), x.sort(stable=True), x
np.partition(a, 1, 0)[1], np.argpartition(u[:, None], 0, 0)[0], u[u.argpartition(2)[2]], np.lexsort((a, a[::-1]), 0), np.isin(a, v, invert=True, kind="sort")
np.searchsorted(v, a, "right", v.argsort()), u.searchsorted(0.3), np.digitize(v, u, True), np.interp(m / 8, u, v, 1, 2), np.interp(m / 8, u, v, period=1)
[f(a, 1, keepdims=True) for f in (np.median, np.nanmedian)], [f(a, [0.25, 0.5], 1, method="hazen", keepdims=True) for f in (np.quantile, np.nanquantile, np.percentile, np.nanpercentile)]
[f(v, 0.5, method="inverted_cdf", weights=u) for f in (np.quantile, np.nanquantile, np.percentile, np.nanpercentile)]
np.histogram2d(v, v[::-1], [3, [-4, 0, 5]], [(-4, 5), None], True, v * v + 1), np.histogramdd(b[:, :2], 3, [(-4, 5)] * 2, True, v * v + 1)
np.packbits(a > 0, 1, "little"), np.packbits(c > 1), np.unpackbits(np.packbits(a > 0, 0), 0, -3, "little"), np.add.reduceat(a, [0, 3, 1], 1, float)
np.bincount(abs(i), v[:3], 5), np.histogram(a, 4, (-4, 5), True, a * a), np.histogram_bin_edges(a, 4, (0, s), a)
np.cov(a.T, v, False, True, 2, [1, 2, 1, 3, 1, 1], u, dtype="f8"), np.corrcoef(a.T, v, False, dtype="f8")
[f(a, 1, "f8", None, True, 2, v > 0) for f in (np.nansum, np.nanprod)], [f(a, 0, "f8") for f in (np.nancumsum, np.nancumprod)], np.nanmean(a, 1, "f8", None, True, where=u > 0.3)
[f(a, 1, None, True, 2, v > 0) for f in (np.nanmax, np.nanmin)], [f(a, 1, keepdims=True) for f in (np.nanargmax, np.nanargmin)], [f(a, 0) for f in (np.nanmax, np.nanmin, np.nanmean, np.nansum, np.nanprod)]
[(f(a, 1, "f8", None, 1, True, where=u > 0.3), f(a, 0, mean=v[None] * 0, correction=2)) for f in (np.nanvar, np.nanstd)]
np.gradient(a, s, axis=1, edge_order=2), np.trapezoid(a, u), np.trapezoid(a, dx=s, axis=0), np.convolve(v, a[:, 0], "same"), np.correlate(v, a[:, 0], "full"), np.polyval(v[:3], a)
np.allclose(a, v, 0.1, 9, True), np.fill_diagonal(x := b.copy(), s, True), x, np.r_[v, s], np.c_[v, b], np.mgrid[0:s:3j], np.ogrid[:2, 0:s:3j]
np.linalg.solve(m, a), np.linalg.inv(m), np.linalg.det(m), np.linalg.slogdet(m), np.linalg.cholesky(m, upper=True), np.linalg.eigh(m, "U"), np.linalg.eigvalsh(m, "U")
np.linalg.qr(m, "r"), np.linalg.svd(m, False, False, True), np.linalg.svdvals(m), np.linalg.pinv(m, 0.1, True), np.linalg.pinv(m, rtol=0.1), np.linalg.lstsq(m, u[:4], 0.1)
np.linalg.cond(m, 1), np.linalg.matrix_rank(m, 7.0, True), np.linalg.matrix_rank(m, rtol=0.5), np.linalg.matrix_power(m, -2)
np.linalg.tensorsolve(m.reshape(2, 2, 4), u[:4], (0, 1)), np.linalg.tensorinv(m.reshape(4, 2, 2), 1), np.fft.fftshift(a, 1), np.fft.ifftshift(b, 1)
[f(a, 5, 0, "ortho") for f in (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft, np.fft.hfft, np.fft.ihfft)]
[f(c, (3, 4), (2, 0), "ortho") for f in (np.fft.fft2, np.fft.ifft2, np.fft.rfft2, np.fft.irfft2, np.fft.fftn, np.fft.ifftn, np.fft.rfftn, np.fft.irfftn)]
np.round(np.polyfit(u, b, 2, 1e-9, False, u, True)[1], 3), np.round(np.polyfit(u, v, 1), 3), np.round(np.linalg.eig(m)[0].real.max(), 3), np.round(np.linalg.eigvals(m).real.min(), 3)
special.erf(u), special.erfc(u), special.expit(u), special.logit(u / 2), special.log_expit(u), special.ndtr(u), special.log_ndtr(u)
special.gammaln(u), special.digamma(u), special.xlogy(u, u), special.xlog1py(u, u), special.entr(u), special.rel_entr(u, 2)
""".strip().splitlines()

# The lengths of these results depend on the values.
SELECTING = """
np.nonzero(a), a.nonzero(), np.flatnonzero(v), np.argwhere(c > 0), np.argwhere(s), np.extract(a > 0, a), np.compress(v, a, 1)
np.unique(a, True, True, True), np.unique(c > 2, True, True, True, 1), np.unique(v / v, equal_nan=False), np.unique(s)
np.unique_all(a), np.unique_counts(a), np.unique_inverse(a), np.sort(np.unique_values(a)), np.trim_zeros(v // 3, "b")
np.union1d(a, i), np.intersect1d(a[0], v, False, True), np.setdiff1d(a, v), np.setxor1d(a[0], v)
""".strip().splitlines()
if "sorted" in inspect.signature(np.unique).parameters:  # from NumPy 2.3
    SELECTING.append("np.sort(np.unique(a, sorted=False)), np.trim_zeros(a // 4, axis=1)")
elif "axis" in inspect.signature(np.trim_zeros).parameters:
    SELECTING.append("np.trim_zeros(a // 4, axis=1)")

# These need no traced array, so their rules run only when a size varies. Here n is such a size.
SIZED = """
np.zeros(n, a.dtype, "F", device="cpu"), np.ones((n, 2), a.dtype, "F", device="cpu"), np.empty((n, 0), a.dtype, "C", device="cpu"), np.ndarray((n, 0), a.dtype)
np.arange(n), np.arange(1, n, 2, dtype=a.dtype, device="cpu"), np.eye(n, 3, 1, a.dtype, "F", device="cpu"), np.tri(n, 3, -1, a.dtype), np.identity(n, a.dtype)
""".strip().splitlines()
SIZED = [f"(lambda n: ({line}))(a.shape[0])" for line in SIZED]
