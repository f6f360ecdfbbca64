"""The functions of `np.linalg` that need LAPACK, and those that are written with them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import EllipsisType
from typing import SupportsIndex

import numpy as np

from fusetrace.ir.foreign.linalg import LinalgParams, linalg
from fusetrace.ir.sizes import Size, product
from fusetrace.ir.types import FLOAT16, FLOAT64, INT32, DType, part_dtype
from fusetrace.tracer.array import Tracer, as_number, new
from fusetrace.tracer.numpy.base import (
    as_array,
    axes_argument,
    broadcast_shapes,
    cast,
    check,
    copied,
    iota,
    lift,
    only,
    plain,
)
from fusetrace.tracer.numpy.dispatch import implements
from fusetrace.tracer.numpy.releases import HAS_COMPLEX_CONDITION_NUMBERS
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, NormOrder, tnp
from fusetrace.tracer.sizes import at_least, same_size
from fusetrace.tracer.trace import current

# NumPy does not export the classes of its results.
_RESULTS: list[Callable[..., tuple[Tracer, ...]]] = [
    getattr(np.linalg._linalg, f"{name}Result") for name in ("Eig", "Eigh", "QR", "Slogdet", "SVD")
]
_EigResult, _EighResult, _QRResult, _SlogdetResult, _SVDResult = _RESULTS


def _common_dtype(*xs: Tracer) -> DType:
    if any(x.dtype == FLOAT16 for x in xs):
        raise TypeError("array type float16 is unsupported in linalg")
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else FLOAT64 for x in xs])


def _matrices(a: ArrayLike, square: bool = False) -> Tracer:
    """`a` as a stack of matrices, of a dtype that LAPACK has."""
    a = lift(a)
    _check_shape(a, square)
    return cast(a, _common_dtype(a))


def _check_shape(a: Tracer, square: bool) -> None:
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    if square and not same_size(*a.shape[-2:]):
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")


def _sides(a: Tracer) -> tuple[Size, Size]:
    """The shorter and the longer side of the matrices."""
    rows, columns = a.shape[-2:]
    return (columns, rows) if at_least(rows, columns) else (rows, columns)


def shorter_side(a: Tracer) -> Size:
    """The smaller of the last two sizes of `a`."""
    return _sides(a)[0]


def factorize(name: str, *xs: Tracer) -> list[Tracer]:
    """The results of a function of `ir/foreign/linalg.py`."""
    params = LinalgParams(name=name, size=shorter_side(xs[0]))
    return [new(x) for x in current().apply(linalg, [x.read() for x in xs], params)]


def adjoint(a: Tracer) -> Tracer:
    """The conjugate transpose of each matrix."""
    return tnp.matrix_transpose(tnp.conjugate(a) if a.dtype.kind == "c" else a)


def _hermitian(a: ArrayLike) -> Tracer:
    """The matrices that the lower triangles of `a` stand for."""
    a = _matrices(a, square=True)
    row, column = iota(a.shape[-1], 0, 2), iota(a.shape[-1], 1, 2)
    return tnp.where(row > column, a, tnp.where(row == column, tnp.real(a), adjoint(a)))


@implements(np.linalg.solve)
def _solve(a: ArrayLike, b: ArrayLike) -> Tracer:
    a, b = _matrices(a, square=True), lift(b)
    sides = b[:, None] if b.ndim == 1 else b
    if b.ndim == 0 or not same_size(sides.shape[-2], a.shape[-1]):
        raise ValueError(f"the right-hand side of shape {b.shape} does not fit a matrix of shape {a.shape}")
    dtype = _common_dtype(a, b)
    lead = broadcast_shapes(a.shape[:-2], sides.shape[:-2])
    (x,) = factorize("solve", *[tnp.broadcast_to(cast(x, dtype), (*lead, *x.shape[-2:])) for x in (a, sides)])
    return x[..., 0] if b.ndim == 1 else x


implements(np.linalg.inv)(lambda a: factorize("inv", _matrices(a, square=True))[0])
implements(np.linalg.det)(lambda a: factorize("det", _matrices(a, square=True))[0])
implements(np.linalg.slogdet)(lambda a: _SlogdetResult(*factorize("slogdet", _matrices(a, square=True))))
implements(np.linalg.svdvals)(lambda x, /: factorize("svdvals", _matrices(x))[0])


@implements(np.linalg.tensorsolve)
def _tensorsolve(a: ArrayLike, b: ArrayLike, axes: Axes | None = None) -> Tracer:
    a, b = lift(a), lift(b)
    moved = () if axes is None else axes_argument(axes, a.ndim)
    a = tnp.transpose(a, [*[axis for axis in range(a.ndim) if axis not in moved], *moved])
    shape = a.shape[b.ndim :]
    return _solve(a.reshape(product(a.shape[: b.ndim]), product(shape)), b.flatten()).reshape(shape)


@implements(np.linalg.tensorinv)
def _tensorinv(a: ArrayLike, ind: SupportsIndex = 2) -> Tracer:
    a, ind = lift(a), operator.index(plain(ind))
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    rows, columns = a.shape[:ind], a.shape[ind:]
    return tnp.linalg.inv(a.reshape(product(rows), product(columns))).reshape(columns + rows)


@implements(np.linalg.cholesky)
def _cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tracer:
    a = _matrices(a, square=True)
    return copied(adjoint(_cholesky(adjoint(a)))) if plain(upper) else factorize("cholesky", a)[0]


def _triangle(a: ArrayLike, uplo: str) -> Tracer:
    """Matrices whose lower triangles hold the triangles `uplo` of the Hermitian matrices `a`."""
    if uplo.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = _matrices(a, square=True)
    return a if uplo.upper() == "L" else adjoint(a)


@implements(np.linalg.eigh)
def _eigh(a: ArrayLike, UPLO: str = "L") -> tuple[Tracer, ...]:
    a = _triangle(a, UPLO)
    return _EighResult(*factorize("eigh" if UPLO.upper() == "L" else "eigh_upper", a))


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": factorize("eigvalsh", _triangle(a, UPLO))[0])


def _finite_matrices(a: ArrayLike) -> Tracer:
    a = _matrices(a, square=True)
    check(tnp.isfinite(a).all(), np.linalg.LinAlgError, "Array must not contain infs or NaNs")
    return a


# Their results are always complex, since a dtype cannot depend on the values.
implements(np.linalg.eig)(lambda a: _EigResult(*factorize("eig", _finite_matrices(a))))
implements(np.linalg.eigvals)(lambda a: factorize("eigvals", _finite_matrices(a))[0])


@implements(np.linalg.qr)
def _qr(a: ArrayLike, mode: str = "reduced") -> Tracer | tuple[Tracer, ...]:
    only("mode", mode, ["reduced", "complete", "r"])
    a = _matrices(a)
    q, r = factorize("qr_complete" if mode == "complete" and shorter_side(a) != a.shape[-2] else "qr", a)
    return r if mode == "r" else _QRResult(q, r)


def _singular_values(a: ArrayLike, hermitian: bool = False) -> Tracer:
    return factorize("svdvals", _hermitian(a) if plain(hermitian) else _matrices(a))[0]


@implements(np.linalg.svd)
def _svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Tracer | tuple[Tracer, ...]:
    if not plain(compute_uv):
        return _singular_values(a, hermitian)
    a = _hermitian(a) if plain(hermitian) else _matrices(a)
    if hermitian:
        w, v = _eigh(a)
        order = tnp.argsort(abs(w), stable=True)[..., ::-1]
        w, v = tnp.take_along_axis(w, order, -1), tnp.take_along_axis(v, order[..., None, :], -1)
        return _SVDResult(v, abs(w), adjoint(tnp.where(w[..., None, :] < 0, -v, v)))
    return _SVDResult(*factorize("svd_full" if plain(full_matrices) else "svd", a))


def _usual_cutoff(a: Tracer, dtype: DType) -> Tracer:
    """The fraction of the largest singular value below which NumPy takes the others for zero."""
    return cast(as_number(_sides(a)[1]), FLOAT64) * float(np.finfo(dtype).eps)


@implements(np.linalg.pinv)
def _pinv(
    a: ArrayLike,
    rcond: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | EllipsisType | None = ...,
) -> Tracer:
    a = _hermitian(a) if plain(hermitian) else _matrices(a)
    if rcond is not None and rtol is not ...:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    if rcond is None:
        rcond = 1e-15 if rtol is ... else rtol  # NumPy's defaults differ for an `rtol` left out and one of None
    if rcond is None:
        rcond = _usual_cutoff(a, a.dtype)
    return factorize("pinv", a, tnp.broadcast_to(cast(rcond, part_dtype(a.dtype)), a.shape[:-2]))[0]


@implements(np.linalg.lstsq)
def _lstsq(a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None = None) -> tuple[Tracer, ...]:
    a, b = _matrices(a), lift(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or not same_size(a.shape[0], b.shape[0]):
        raise np.linalg.LinAlgError(f"Incompatible dimensions {a.shape} and {b.shape}")
    dtype = _common_dtype(a, b)
    a, b = (cast(x, np.result_type(dtype, FLOAT64)) for x in (a, b))  # as NumPy does
    rcond = cast(_usual_cutoff(a, FLOAT64) if rcond is None else rcond, FLOAT64)
    rcond = tnp.where((rcond <= 0) | (rcond >= 1), np.finfo(FLOAT64).eps / 2, rcond)  # as LAPACK does
    s, (x,) = _singular_values(a), factorize("lstsq", a, b[:, None] if b.ndim == 1 else b, rcond)
    x = x[:, 0] if b.ndim == 1 else x
    rank, errors = (s > rcond * s.max(initial=0)).sum(), b - a @ x
    residuals = tnp.atleast_1d(tnp.real(errors * tnp.conjugate(errors)).sum(0))
    if at_least(a.shape[1], a.shape[0]):
        residuals = residuals[:0]
    else:
        message = "np.linalg.lstsq got a matrix of rank {}, for which its residuals would have another shape"
        check(rank == as_number(a.shape[1]), np.linalg.LinAlgError, f"{message}. Use np.linalg.pinv(a) @ b.", rank)
    return cast(x, dtype), copied(cast(residuals, part_dtype(dtype))), cast(rank, INT32), cast(s, part_dtype(dtype))


@implements(np.linalg.matrix_rank)
def _matrix_rank(
    A: ArrayLike, tol: ArrayLike | None = None, hermitian: bool = False, *, rtol: ArrayLike | None = None
) -> Tracer:
    if rtol is not None and tol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if (a := lift(A)).ndim < 2:
        return new(cast((a != 0).any(), np.dtype(int)).read(), form="python")
    s = _singular_values(a, hermitian)
    if tol is None:
        tol = s.max(-1, initial=0) * (cast(_usual_cutoff(a, s.dtype), s.dtype) if rtol is None else lift(rtol))
    return (s > as_array(lift(tol))[..., None]).sum(-1)


@implements(np.linalg.cond)
def _cond(x: ArrayLike, p: NormOrder = None) -> Tracer:
    x, p = _matrices(x, square=p not in (None, 2, -2)), plain(p)
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        s = _singular_values(x)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        ratio = tnp.linalg.norm(x, p, (-2, -1)) * tnp.linalg.norm(factorize("inv_or_nan", x)[0], p, (-2, -1))
        ratio = cast(ratio, x.dtype) if HAS_COMPLEX_CONDITION_NUMBERS else ratio
    return tnp.where(tnp.isnan(ratio) & ~tnp.isnan(x).any((-2, -1)), np.inf, ratio)[()]


@implements(np.linalg.matrix_power, aliases=True)
def _matrix_power(a: ArrayLike, n: SupportsIndex) -> Tracer:
    a, n = lift(a), operator.index(plain(n))
    _check_shape(a, square=True)
    if n == 0:
        return copied(tnp.broadcast_to(cast(iota(a.shape[-1], 0, 2) == iota(a.shape[-1], 1, 2), a.dtype), a.shape))
    return _power(a if n > 0 else tnp.linalg.inv(a), abs(n))


def _power(a: Tracer, n: int) -> Tracer:
    """By repeated squaring."""
    if n == 1:
        return a
    rest = _power(a @ a, n // 2)
    return a @ rest if n % 2 else rest


def singular_norm(x: Tracer, ord: NormOrder, axes: tuple[int, ...]) -> Tracer:
    """The matrix norms 2, -2 and "nuc"."""
    s = _singular_values(tnp.moveaxis(x, axes, (-2, -1)))
    if ord == "nuc":
        return s.sum(-1)
    return s.max(-1, initial=0) if ord == 2 else s.min(-1)
