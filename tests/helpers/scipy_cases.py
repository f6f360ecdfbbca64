"""A call of each of SciPy's functions that has a rule, with each of its arguments. A parameter's name picks its array."""

import itertools

import numpy as np
import scipy.fft as sf
import scipy.interpolate as si
import scipy.linalg as sl
import scipy.ndimage as nd
import scipy.signal as ss
import scipy.sparse as sps
import scipy.sparse.linalg as spl
import scipy.spatial.distance as sd
import scipy.special as sp
import scipy.stats as st
from oracle import normal

_A = normal(5, 5) + 3 * np.eye(5)[[1, 0, 2, 4, 3]]
_P = _A @ _A.T + 0.01 * normal(5, 5, seed=1)  # positive definite by either triangle, which differ
ARRAYS = {
    "a": _A,
    "p": _P,
    "z": _A + 1j * normal(5, 5, seed=2),
    "h": _P + 0.3j * normal(5, 5, seed=3),
    "b": normal(5, 2, seed=4),
    "v": normal(5, seed=5),
    "w": normal(4, seed=6),
    "tall": normal(6, 3, seed=7),
    "stack": normal(2, 3, 3, seed=8) + 2 * np.eye(3),
    "band": normal(4, 5, seed=9),
    "x": normal(12, seed=10),
    "long": normal(150, seed=11),
    "m": normal(6, 7, seed=12),
    "k": normal(2, 3, seed=13),
    "cube": normal(3, 4, 5, seed=14),
    "u": np.array([0.31, 0.83, 0.47, 0.66]),
    "s": np.array(1.3),
    "points": 4 * normal(2, 9, seed=15) + 2,
    "data": normal(8, seed=16),
    "single": normal(6, 7, seed=17, dtype=np.float32),
    "pixels": np.arange(42, dtype=np.uint8).reshape(6, 7) * 5 % 23,
}
ROWS, COLUMNS = np.array([0, 0, 1, 3, 4, 4, 0, 2]), np.array([0, 3, 1, 3, 4, 0, 3, 2])  # one place is there twice
MATRICES = {
    f"{name}_{kind}": getattr(sps, f"{name}_{kind}")(sps.coo_array((ARRAYS["data"], (ROWS, COLUMNS))))
    for name in ("csr", "csc", "coo", "dia")
    for kind in ("array", "matrix")
}
S, M = MATRICES["csr_array"], MATRICES["csc_matrix"]
SOS, KNOTS, VALUES = ss.butter(4, 0.3, output="sos"), np.array([-1.5, -1, 0, 0.4, 1, 1.7]), normal(6, 2, seed=18)
NORMAL = st.multivariate_normal(ARRAYS["v"], _A @ _A.T)


def each(make, *choices):
    """A case for each combination of the choices."""
    return [make(*choice) for choice in itertools.product(*choices)]


def up_to_sign(pair):
    return pair[0], pair[1] * np.sign(pair[1][:1].real)


def written(function, x, *args, **kwargs):
    out = np.zeros_like(x)
    function(x, *args, output=out, **kwargs)
    return out


def coo(data, cls=sps.coo_array):
    return cls((data, (ROWS, COLUMNS)), shape=(5, 5))


STRUCTURES = ["gen", "sym", "her", "pos", "diagonal", "tridiagonal", "upper triangular", "lower triangular"]
LINALG = [
    lambda a, v: sl.solve(a, v, overwrite_a=False, overwrite_b=False, check_finite=False),
    lambda stack, tall: sl.solve(stack, tall[:3], transposed=True),
    *each(lambda kind: lambda p, b: sl.solve(p, b, assume_a=kind), STRUCTURES),
    *each(lambda kind: lambda h, v: sl.solve(h, v, lower=True, assume_a=kind), STRUCTURES[1:4]),
    lambda a, v: sl.solve(a, v, assume_a="upper triangular", transposed=True),
    lambda z: sl.inv(z, check_finite=False),
    lambda p: sl.inv(p, assume_a="pos", lower=True),
    lambda stack, single: (sl.det(stack, check_finite=True), sl.det(single[:, :6]) > 0),
    *each(lambda t, low: lambda z, b: sl.solve_triangular(z, b, t, low), [0, "T", 2], [False, True]),
    lambda a, v: sl.solve_triangular(a, v, unit_diagonal=True, check_finite=False),
    lambda p, h: (sl.cholesky(p), sl.cholesky(h, lower=True, check_finite=False)),
    *each(
        lambda low: lambda h, b: sl.cho_solve(sl.cho_factor(h, low, check_finite=True), b, check_finite=True),
        [False, True],
    ),
    lambda p: np.triu(sl.cho_factor(p)[0]),
    lambda a, tall: (sl.lu_factor(a, check_finite=True), sl.lu_factor(tall), sl.lu_factor(tall.T)),
    *each(lambda t: lambda z, v: sl.lu_solve(sl.lu_factor(z), v, trans=t, check_finite=True), [0, 1, 2]),
    lambda stack, tall: (sl.lu(stack, check_finite=True), sl.lu(tall, permute_l=True), sl.lu(tall.T, p_indices=True)),
    *each(lambda sides: lambda band, b: sl.solve_banded(sides, band, b, check_finite=True), [(1, 2), (3, 0)]),
    lambda band, z: sl.solve_banded((1, 1), band[:3], z[0]),
    lambda tall: (
        sl.qr(tall, mode="economic", pivoting=False, check_finite=True),
        sl.qr(tall, mode="r"),
        sl.qr(tall)[1],
    ),
    lambda tall: (sl.svd(tall, full_matrices=False, check_finite=True), sl.svd(tall, compute_uv=False)),
    lambda z: sl.svdvals(z, check_finite=True),
    lambda p: up_to_sign(sl.eigh(p, lower=False, subset_by_index=[1, 3], check_finite=True)),
    lambda a, p: (up_to_sign(sl.eigh(a, p, driver="gvd")), sl.eigh(a, eigvals_only=True)),
    lambda a, p: sl.eigvalsh(a, p, lower=False, subset_by_index=[0, 1], check_finite=True, driver=None),
    lambda z: (sl.eig(z, check_finite=True), sl.eig(z, right=False)),
    lambda a: sl.eigvals(a, check_finite=True),
    lambda tall: (sl.pinv(tall, check_finite=True), sl.pinv(tall, atol=0.5, rtol=0.4, return_rank=True)),
    lambda tall, m: (
        sl.lstsq(tall, m[:, 0], cond=1e-9, check_finite=True)[::3],
        sl.lstsq(tall, m, lapack_driver="gelsd")[:2],
    ),
    lambda v, m: (np.float64(sl.norm(v * 1e200) / 1e200), sl.norm(m, 1, axis=0, keepdims=True, check_finite=True)),
    lambda a, stack: (sl.expm(a), sl.expm(stack * [[[0.01]], [[3.0]]]), sl.expm(a[:1, :1])),
    lambda z: sl.expm(z),
    lambda v, w, z: (sl.toeplitz(v, w), sl.toeplitz(z[0]), sl.circulant(w), sl.hankel(v, w), sl.hankel(w)),
    lambda k, v, s: sl.block_diag(k, v, [[1, 2]], s),
]
SPECIAL = [
    lambda m: (
        sp.logsumexp(m),
        sp.logsumexp(m * 500, axis=0, keepdims=True),
        sp.logsumexp(m[0] - [0, 50, 60, 70, 80, 90, 99] - m[0, 0]),
    ),
    lambda w, u: sp.logsumexp(w, b=(u - 0.6) * [1, 0, 1, 1], return_sign=True),
    lambda u: (sp.polygamma(0, u), sp.polygamma([1, 2, 3, 4], u), sp.multigammaln(u + 2, 3)),
    lambda u: (
        sp.factorial(u * 9 - 3),
        sp.comb(u * 9, 3),
        sp.zeta(2, u),
        sp.lambertw(u),
        sp.softmax(u),
        sp.log_softmax(u),
    ),
    lambda w: [f([0, 1, 2, 3], w) for f in (sp.spherical_jn, sp.spherical_yn, sp.spherical_in)],
]
NO_DERIVATIVE = [lambda w: [f(2, w, derivative=True) for f in (sp.spherical_jn, sp.spherical_yn, sp.spherical_in)]]
STATS = [
    lambda x, s: (st.norm.logpdf(x, loc=s, scale=s), st.norm(s, 2).cdf(x), st.gamma(a=s, scale=s).pdf(x=x)),
    lambda u, s: (st.norm.ppf(u, s, s), st.norm.isf(q=u), st.norm.sf(u), st.norm.logcdf(u), st.norm.logsf(u)),
    lambda s: [
        getattr(st.poisson, name)(np.arange(4), s, loc=1) for name in ("pmf", "logpmf", "cdf", "sf", "logcdf", "logsf")
    ],
    lambda b, v, p: (
        st.multivariate_normal.logpdf(b.T, v, p),
        st.multivariate_normal.pdf(v, cov=p, allow_singular=False),
    ),
    lambda v, p: (st.multivariate_normal.entropy(v, p), st.multivariate_normal(v, p).entropy()),
    lambda w, u, s: (st.multivariate_normal.logpdf(w, u, u, False), st.multivariate_normal.pdf(w, s, s)),
    lambda b, v, p: (
        st.multivariate_normal(v, p, allow_singular=False, seed=1).logpdf(b.T),
        st.multivariate_normal(cov=p).pdf(v),
    ),
    lambda v: (NORMAL.logpdf(v * 2), NORMAL.pdf(v * 2)),
    lambda u, w: (st.dirichlet.logpdf(u / u.sum(), abs(w)), st.dirichlet.pdf(u[:3] / 2, abs(w))),
]
_FOURIER, _TRIGONOMETRIC = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"], ["dct", "idct", "dst", "idst"]
FFT = [
    *each(lambda name: lambda m: getattr(sf, name)(m, n=9, axis=0, norm="ortho"), _FOURIER),
    *each(lambda name: lambda cube: getattr(sf, name + "2")(cube, s=(4, 6), axes=(2, 0), norm="forward"), _FOURIER),
    *each(lambda name: lambda k: getattr(sf, name + "n")(k, s=None, axes=None, norm=None), _FOURIER),
    *each(
        lambda name, kind: lambda w: [getattr(sf, name)(w, kind, norm=n) for n in (None, "ortho")],
        _TRIGONOMETRIC,
        [1, 2, 3, 4],
    ),
    *each(
        lambda name: (
            lambda a, z: (getattr(sf, name)(a, n=6, axis=0, norm="forward", orthogonalize=True), getattr(sf, name)(z))
        ),
        _TRIGONOMETRIC,
    ),
    *each(
        lambda name: lambda m: getattr(sf, name + "n")(m, 3, (3, 8), (1, 0), "ortho", orthogonalize=False),
        _TRIGONOMETRIC,
    ),
    lambda m: (sf.fftshift(m), sf.fftshift(m, axes=1), sf.ifftshift(m, axes=1)),
]
_MODES = ["full", "same", "valid"]
SIGNAL = [
    *each(
        lambda f, mode: lambda x, w: (f(x, w, mode), f(w, x, mode, method="fft")), [ss.convolve, ss.correlate], _MODES
    ),
    *each(lambda mode: lambda z, k: (ss.correlate(k, z, mode, "direct"), ss.fftconvolve(z, k, mode)), _MODES),
    lambda long: (ss.convolve(long, long), ss.convolve(long, long[:90], "same")),
    *each(lambda f: lambda m, k: f(m, k[:1], mode="same", axes=1), [ss.fftconvolve, ss.oaconvolve]),
    *each(lambda f, mode: lambda m, k: (f(m, k, mode), f(k, m, mode)), [ss.convolve2d, ss.correlate2d], _MODES),
    *each(
        lambda f: lambda m, k, s: [f(m, k, "same", way, s) for way in ("fill", "wrap", "symm")],
        [ss.convolve2d, ss.correlate2d],
    ),
    lambda x, w, u: (ss.lfilter(w, u[:2] + [1, 0], x), ss.lfilter(w, 2, x), ss.lfilter([1], [1, -0.5], x)),
    lambda m, w, cube: (ss.lfilter(w, [2, 0.3], m, axis=0, zi=m[:3]), ss.lfilter(w, [2], cube, 1, cube[:1, :3])),
    lambda long: ss.lfilter(long[:20], np.r_[1, long[20:30] / 30], long, zi=long[:19]),
    lambda m, z: (ss.sosfilt(SOS, m, axis=0, zi=np.stack([m[:2], m[2:4]])), ss.sosfilt(SOS, z)),
    lambda x, u: ss.sosfilt(np.r_[u[:3], 1, u[2:] / 2], x),
]
_BORDERS = ["reflect", "constant", "nearest", "mirror", "wrap"]
NDIMAGE = [
    *each(lambda f, mode: lambda m, k, s: f(m, k, None, mode, s, (-1, 1)), [nd.correlate, nd.convolve], _BORDERS),
    *each(lambda f: lambda cube, k: written(f, cube, k, axes=(0, 2)), [nd.correlate, nd.convolve]),
    *each(lambda f: lambda m, x: written(f, m, x, 0, mode="mirror", cval=0, origin=1), [nd.correlate1d, nd.convolve1d]),
    lambda m: written(nd.gaussian_filter1d, m, 0.8, 0, 3, mode="constant", cval=1, truncate=3),
    lambda m, s: (nd.gaussian_filter1d(m, s, radius=3), nd.gaussian_filter(m, s, radius=(1, 2))),
    lambda cube: written(
        nd.gaussian_filter, cube, (1, 0), (1, 0), mode=("wrap", "constant"), cval=2, truncate=2, axes=(2, 0)
    ),
    lambda m: written(nd.uniform_filter, m, (2, 3), mode="constant", cval=1, origin=(-1, 0), axes=(1, 0)),
    lambda m: written(nd.uniform_filter1d, m, 4, 0, mode="constant", cval=1, origin=1),
    *each(lambda f: lambda cube: written(f, cube, 1, mode="constant", cval=1), [nd.sobel, nd.prewitt]),
    lambda cube: written(nd.laplace, cube, mode=("constant", "wrap"), cval=1, axes=(0, 2)),
    *each(
        lambda f: lambda m: written(f, m, 0.7, mode=("constant", "wrap"), cval=1, axes=(0, 1), truncate=2, radius=None),
        [nd.gaussian_laplace, nd.gaussian_gradient_magnitude],
    ),
    lambda pixels, single: (nd.convolve(pixels, [[1, 2], [0, 1]]), nd.sobel(pixels, output=float), nd.laplace(single)),
    *each(
        lambda mode: (
            lambda m, points: [
                nd.map_coordinates(np.tile(m, (3, 2)), points * 3, None, order, mode, 0.5) for order in (0, 1, 3)
            ]
        ),
        [*_BORDERS, "grid-constant", "grid-wrap"],
    ),
    lambda m, points: [nd.map_coordinates(m, points / 2, order=order, prefilter=order != 4) for order in (2, 4, 5)],
    lambda pixels: nd.map_coordinates(pixels, ARRAYS["points"] / 2),
]
_METRICS = [
    "euclidean",
    "sqeuclidean",
    "cityblock",
    "chebyshev",
    "minkowski",
    "cosine",
    "correlation",
    "hamming",
    "canberra",
    "braycurtis",
]
SPATIAL = [
    *each(lambda metric: lambda tall, k, u: (sd.cdist(tall, k, metric), sd.pdist(tall, metric, w=u[:3])), _METRICS),
    *each(
        lambda metric: lambda tall, k: (sd.cdist(tall, k, metric), sd.pdist(tall, metric)),
        ["seuclidean", "mahalanobis"],
    ),
    lambda tall, k: (sd.cdist(tall, k, "minkowski", p=3, out=np.zeros((6, 2))), sd.pdist(tall, out=np.zeros(15))),
    lambda tall: (sd.squareform(sd.pdist(tall), force="tomatrix"), sd.squareform(sd.cdist(tall, tall), checks=True)),
]
SPLINES = [
    si.CubicSpline(KNOTS, VALUES),
    si.CubicSpline(KNOTS, VALUES[[0, 1, 2, 3, 4, 0]].T, axis=1, bc_type="periodic"),
    si.PchipInterpolator(KNOTS, VALUES[:, 0]),
    si.make_interp_spline(KNOTS, VALUES.T, axis=1),
    si.make_interp_spline(KNOTS, VALUES[:, 0], k=1),
]
TCK, SMOOTH = si.splrep(KNOTS, VALUES[:, 0]), si.UnivariateSpline(KNOTS, VALUES[:, 0], s=0.3)
TABLES = [
    si.interp1d(KNOTS, VALUES.T, fill_value="extrapolate"),
    si.interp1d(KNOTS, VALUES, "cubic", axis=0, bounds_error=False, fill_value=(1, 2)),
]
INTERPOLATE = [
    *each(
        lambda f: lambda cube: (f(cube[0]), f(cube[1], nu=1), np.nan_to_num(f(cube[2], 2, extrapolate=False))), SPLINES
    ),
    lambda x: [si.splev(x, TCK, der=1), *[si.splev(x, TCK, ext=ext) for ext in (1, 3)], SMOOTH(x, nu=1, ext="zeros")],
    *each(lambda f: lambda cube: f(cube[0]), TABLES),
]
SPARSE = [
    *each(lambda A: lambda v, b, z: (A @ v, A.dot(b), z @ A, A.T @ v, (A * 2 - A / 4) @ v), MATRICES.values()),
    *each(lambda cls: lambda data, b: coo(data, cls) @ b, [sps.coo_array, sps.csr_matrix, sps.csc_array]),
    lambda v, a, s: (
        M * v,
        v * M,
        (s * M).toarray(),
        (S * a).toarray(),
        (a * S).toarray(),
        S.multiply(v).toarray(),
        S + a,
        a - S,
    ),
    lambda data: (
        (coo(data) @ S.T + S).toarray(order="C"),
        (M @ -coo(data)).diagonal(k=-1),
        (sum([S, coo(data)]) - M).sum(),
    ),
    lambda data: (
        coo(data).tocsr(copy=True).data,
        coo(data).tocsc(copy=True).sum(axis=0),
        coo(data).tocoo(copy=True).copy().sum(1),
    ),
    lambda data: coo(data).transpose(copy=True).asformat("dia", copy=True).astype(complex).toarray(),
    lambda data, v: (
        sps.csr_array((data[:7], S.indices, S.indptr), (5, 5), float, True) @ v + sps.csc_matrix(coo(data)) @ v
    ),
    lambda v, w: sps.diags([w, v, -2.0], [-1, 0, 2], (5, 5), "csc", float) @ v,
    lambda v, w: sps.diags_array(w, offsets=1, shape=(4, 5), format="csr", dtype=complex) @ v,
    lambda w: sps.kron(sps.diags(w), S, format="csr").toarray(),
    lambda data, v, b: (spl.spsolve(coo(data).tocsr(), v), spl.spsolve(coo(data).tocsc(), b, permc_spec="COLAMD")),
    lambda v, z: spl.spsolve(M.T @ sps.diags(v) @ M, z[0]),
]
CASES = [*LINALG, *SPECIAL, *NO_DERIVATIVE, *STATS, *FFT, *SIGNAL, *NDIMAGE, *SPATIAL, *INTERPOLATE, *SPARSE]
