"""`scipy.linalg`: the solvers and factorizations. An `overwrite_` argument only permits, so it has no effect."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusetrace.ir.foreign.linalg import TRIANGULAR
from fusetrace.ir.types import FLOAT64, INT32, INT64, part_dtype
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import broadcast_shapes, cast, check, copied, iota, lift, only, plain
from fusetrace.tracer.numpy.dispatch import UnsupportedError
from fusetrace.tracer.numpy.functions.algebra.linalg import adjoint, factorize, shorter_side
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, NormOrder, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.scipy import exponential, special_matrices
from fusetrace.tracer.scipy.validation import finite, in_double, lapack_dtype, square
from fusetrace.tracer.sizes import at_least, same_size

__all__ = ["exponential", "special_matrices"]  # importing these registers their rules

_STRUCTURES = [
    *(None, "gen", "general", "banded", "diagonal", "tridiagonal", "upper triangular", "lower triangular"),
    *("sym", "symmetric", "her", "hermitian", "pos", "positive definite"),
]


def _offsets(a: Tracer) -> Tracer:
    """For each element, how far it lies above the diagonal."""
    return iota(a.shape[-1], 1, 2) - iota(a.shape[-2], 0, 2)


def _identity(a: Tracer) -> Tracer:
    return tnp.broadcast_to(cast(_offsets(a) == 0, a.dtype), a.shape)


def _system(a: ArrayLike, b: ArrayLike, check_finite: bool, rows: int = -2) -> tuple[Tracer, Tracer]:
    """Stacks of one shape and dtype, with a vector `b` as a column. `rows` is the axis of `a` that `b` must fit."""
    a, b = finite(a, check_finite), finite(b, check_finite)
    sides = b[:, None] if b.ndim == 1 else b
    if a.ndim < 2 or b.ndim == 0 or not same_size(a.shape[rows], sides.shape[-2]):
        raise ValueError(f"shapes of a {a.shape} and b {b.shape} are incompatible")
    dtype, lead = lapack_dtype(a, b), broadcast_shapes(a.shape[:-2], sides.shape[:-2])
    a, sides = (tnp.broadcast_to(cast(x, dtype), (*lead, *x.shape[-2:])) for x in (a, sides))
    return a, sides


def _shaped_like(x: Tracer, b: ArrayLike) -> Tracer:
    return copied(x[..., 0]) if lift(b).ndim == 1 else x


def _substitute(a: Tracer, b: Tracer, is_lower: bool, is_unit: bool = False) -> Tracer:
    """Solve with one triangle of `a`, whose diagonal counts as ones if it `is_unit`."""
    return factorize(next(name for name, kind in TRIANGULAR.items() if kind == (is_lower, is_unit)), a, b)[0]


def _checked_substitute(a: Tracer, b: Tracer, is_lower: bool) -> Tracer:
    check((tnp.diagonal(a, 0, -2, -1) != 0).all(), np.linalg.LinAlgError, "singular matrix: its diagonal has a zero")
    return _substitute(a, b, is_lower)


def _lower_factor(a: Tracer, lower: bool) -> Tracer:
    return factorize("cholesky", a if plain(lower) else adjoint(a))[0]


def _solve_cholesky(lower: Tracer, b: Tracer) -> Tracer:
    return _substitute(adjoint(lower), _substitute(lower, b, True), False)


def _structured(a: Tracer, b: Tracer, assume_a: str | None, lower: bool, transposed: bool) -> Tracer:
    """Solve with the elements of `a` that SciPy reads for this structure."""
    if assume_a not in _STRUCTURES:
        raise ValueError(f"{assume_a} is not a recognized matrix structure")
    kind, above = (assume_a or "gen")[:3], _offsets(a)
    if kind in ("sym", "her"):
        mirrored = a.mT if kind == "sym" else adjoint(a)
        a = tnp.where(above <= 0 if plain(lower) else above >= 0, a, mirrored)
        a = tnp.where(above == 0, a.real, a) if kind == "her" else a
    elif kind in ("dia", "tri"):
        a = tnp.where(abs(above) <= (kind == "tri"), a, 0)
    if kind == "pos":
        factor = _lower_factor(a, lower)
        return _solve_cholesky(factor.conj() if transposed else factor, b)
    a = a.mT if transposed else a
    if kind in ("upp", "low"):
        return _checked_substitute(a, b, (kind == "low") != transposed)
    return factorize("solve", a, b)[0]


@implements_scipy("linalg.solve")
def _solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Tracer:
    b = tnp.atleast_1d(lift(b))
    matrices, sides = _system(square(tnp.atleast_2d(lift(a))), b, check_finite)
    return _shaped_like(_structured(matrices, sides, assume_a, lower, bool(plain(transposed))), b)


@implements_scipy("linalg.inv")
def _inv(
    a: ArrayLike,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Tracer:
    a = square(finite(a, check_finite))
    return _structured(a, _identity(a), assume_a, lower, False)


@implements_scipy("linalg.det")
def _det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    a = square(finite(a, check_finite))
    return factorize("det", in_double(a))[0]


def _transposition(trans: int | str) -> int:
    kinds: dict[int | str, int] = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}
    if plain(trans) not in kinds:
        raise ValueError(f"trans must be one of {list(kinds)}")
    return kinds[plain(trans)]


@implements_scipy("linalg.solve_triangular")
def _solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    (matrices, sides), kind = _system(square(a), b, check_finite), _transposition(trans)
    matrices, is_lower = [matrices, matrices.mT, adjoint(matrices)][kind], bool(plain(lower)) != bool(kind)
    if plain(unit_diagonal):
        return _shaped_like(_substitute(matrices, sides, is_lower, is_unit=True), b)
    return _shaped_like(_checked_substitute(matrices, sides, is_lower), b)


@implements_scipy("linalg.cholesky")
def _cholesky(a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    factor = _lower_factor(square(tnp.atleast_2d(finite(a, check_finite))), lower)
    return factor if plain(lower) else copied(adjoint(factor), ordered=False)


@implements_scipy("linalg.cho_factor")
def _cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tracer, bool]:
    factor = _cholesky(a, lower, overwrite_a, check_finite)
    is_factor = _offsets(factor) <= 0 if plain(lower) else _offsets(factor) >= 0
    return tnp.where(is_factor, factor, cast(a, factor.dtype)), lower


@implements_scipy("linalg.cho_solve")
def _cho_solve(
    c_and_lower: tuple[ArrayLike, bool], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Tracer:
    factor, sides = _system(square(c_and_lower[0]), b, check_finite)
    return _shaped_like(_solve_cholesky(factor if plain(c_and_lower[1]) else adjoint(factor), sides), b)


def _matrices(a: ArrayLike, check_finite: bool) -> Tracer:
    a = finite(a, check_finite)
    if a.ndim < 2:
        raise ValueError("expected a matrix")
    return cast(a, lapack_dtype(a))


@implements_scipy("linalg.lu_factor")
def _lu_factor(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Tracer, Tracer]:
    lu, swaps = factorize("lu", _matrices(a, check_finite))
    return lu, cast(swaps, INT32)


@implements_scipy("linalg.lu_solve")
def _lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    (lu, x), kind = _system(square(lu_and_piv[0]), finite(b, check_finite), False), _transposition(trans)
    swaps = tnp.broadcast_to(cast(lu_and_piv[1], INT64), lu.shape[:-1])
    if not kind:
        return _shaped_like(_substitute(lu, _substitute(lu, factorize("swap_rows", x, swaps)[0], True, True), False), b)
    lu = lu.mT if kind == 1 else adjoint(lu)
    return _shaped_like(factorize("unswap_rows", _substitute(lu, _substitute(lu, x, True), False, True), swaps)[0], b)


@implements_scipy("linalg.lu")
def _lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Tracer, ...]:
    lu, swaps = factorize("lu", _matrices(a, check_finite))
    rows, size = lu.shape[-2], shorter_side(lu)
    lower = tnp.where(_offsets(lu) < 0, lu, _identity(lu))[..., :size]
    upper = copied(tnp.where(_offsets(lu) >= 0, lu, 0)[..., :size, :])
    if plain(permute_l):
        return factorize("unswap_rows", lower, swaps)[0], upper
    numbers = tnp.broadcast_to(cast(iota(rows, 0, 2), FLOAT64), (*lu.shape[:-1], 1))
    order = cast(factorize("unswap_rows", numbers, swaps)[0], INT32)
    permutation = copied(order[..., 0]) if plain(p_indices) else cast(order == iota(rows), part_dtype(lu.dtype))
    return permutation, copied(lower), upper


@implements_scipy("linalg.solve_banded")
def _solve_banded(
    l_and_u: Sequence[int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    (below, above), (diagonals, sides) = map(int, plain(l_and_u)), _system(ab, b, check_finite, rows=-1)
    if below + above + 1 != diagonals.shape[-2]:
        raise ValueError(f"l + u + 1 is {below + above + 1}, but ab has {diagonals.shape[-2]} rows")
    return _shaped_like(factorize("solve_banded", _band(diagonals, below, above), sides)[0], b)


def _band(diagonals: Tracer, below: int, above: int) -> Tracer:
    """LAPACK's storage as ours, which is by rows, and has as many diagonals on each side."""
    width, size = max(below, above), diagonals.shape[-1]
    offset = iota(2 * width + 1, 1, 2) - width
    column = iota(size, 0, 2) + offset
    is_stored = (offset >= -below) & (offset <= above) & (column >= 0) & (column < size)
    return tnp.where(
        is_stored, diagonals[..., tnp.clip(above - offset, 0, above + below), tnp.clip(column, 0, size - 1)], 0
    )


@implements_scipy("linalg.qr")
def _qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Tracer, ...]:
    only("mode", mode, ["full", "r", "economic"])
    only("pivoting", pivoting, [False])
    q, r = tnp.linalg.qr(_matrices(a, check_finite), "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


@implements_scipy("linalg.svd")
def _svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Tracer | tuple[Tracer, ...]:
    only("lapack_driver", lapack_driver, ["gesdd"])
    if not plain(compute_uv):
        return _svdvals(a, overwrite_a, check_finite)
    return tuple(factorize("svd_full" if plain(full_matrices) else "svd", _matrices(a, check_finite)))


@implements_scipy("linalg.svdvals")
def _svdvals(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    return factorize("svdvals", _matrices(a, check_finite))[0]


@implements_scipy("linalg.eigh")
def _eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
    driver: str | None = None,
) -> Tracer | tuple[Tracer, Tracer]:
    only("type", type, [1])
    only("driver", driver, [None, "evd", "gvd"])
    a = square(finite(a, check_finite))
    a, factor = a if plain(lower) else adjoint(a), None
    if b is not None:
        a, metric = _system(a, square(b), check_finite)
        factor = _lower_factor(metric, lower)
        whole = tnp.where(_offsets(a) <= 0, a, adjoint(a))
        a = _substitute(factor, adjoint(_substitute(factor, whole, True)), True)
    first, last = (0, a.shape[-1] - 1) if subset_by_index is None else plain(subset_by_index)
    if subset_by_index is not None and not 0 <= first <= last < a.shape[-1]:
        raise ValueError(f"the indices ({first}, {last}) are not those of eigenvalues, or not in order")
    if plain(eigvals_only):
        return copied(factorize("eigvalsh", a)[0][..., first : last + 1])
    w, v = (copied(x[..., first : last + 1]) for x in factorize("eigh", a))
    return w, v if factor is None else _substitute(adjoint(factor), v, False)


@implements_scipy("linalg.eigvalsh")
def _eigvalsh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    lower: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
    driver: str | None = None,
) -> Tracer | tuple[Tracer, Tracer]:
    return _eigh(
        a,
        b,
        lower=lower,
        eigvals_only=True,
        type=type,
        check_finite=check_finite,
        subset_by_index=subset_by_index,
        driver=driver,
    )


@implements_scipy("linalg.eig")
def _eig(
    a: ArrayLike,
    b: None = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer | tuple[Tracer, ...]:
    only("b", b, [None])
    only("left", left, [False])
    a = square(finite(a, check_finite))
    return tuple(factorize("eig", a)) if plain(right) else factorize("eigvals", a)[0]


@implements_scipy("linalg.eigvals")
def _eigvals(
    a: ArrayLike, b: None = None, overwrite_a: bool = False, *, overwrite_b: bool = False, check_finite: bool = True
) -> Tracer:  # releases differ in the order of the last two
    only("b", b, [None])
    return factorize("eigvals", square(finite(a, check_finite)))[0]


@implements_scipy("linalg.pinv")
def _pinv(
    a: ArrayLike,
    *,
    atol: ArrayLike | None = None,
    rtol: ArrayLike | None = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Tracer | tuple[Tracer, Tracer]:
    a = _matrices(a, check_finite)
    real, longer = part_dtype(a.dtype), a.shape[-2] + a.shape[-1] - shorter_side(a)
    cutoff = cast(longer, real) * float(np.finfo(real).eps) if rtol is None else cast(rtol, real)
    (s,) = factorize("svdvals", a)
    largest = s.max(-1, initial=0)
    check(
        (cutoff >= 0).all() & (lift(0 if atol is None else atol) >= 0).all(),
        ValueError,
        "atol and rtol must be positive",
    )
    cutoff = tnp.broadcast_to(cutoff if atol is None else cutoff + cast(atol, real) / largest, a.shape[:-2])
    (inverse,) = factorize("pinv", a, cutoff)
    return (inverse, (s > (cutoff * largest)[..., None]).sum(-1)) if plain(return_rank) else inverse


@implements_scipy("linalg.lstsq")
def _lstsq(
    a: ArrayLike,
    b: ArrayLike,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Tracer, ...]:
    only("lapack_driver", lapack_driver, [None, "gelsd"])
    a, b = finite(a, check_finite), finite(b, check_finite)
    if a.ndim != 2:
        raise UnsupportedError("with a stack of matrices")
    dtype = lapack_dtype(a, b)
    x, residuals, rank, s = tnp.linalg.lstsq(
        cast(a, dtype), cast(b, dtype), np.finfo(dtype).eps if cond is None else cond
    )
    return x, residuals[0] if b.ndim == 1 and not at_least(a.shape[1], a.shape[0]) else residuals, cast(rank, INT64), s


@implements_scipy("linalg.norm")
def _norm(
    a: ArrayLike, ord: NormOrder = None, axis: Axes | None = None, keepdims: bool = False, check_finite: bool = True
) -> Tracer:
    a = finite(a, check_finite)
    if a.ndim == 1 and a.size != 0 and a.dtype.kind in "fc" and ord in (None, 2) and axis is None and not keepdims:
        unit = tnp.exp2(tnp.floor(tnp.log2(abs(a).max(initial=0))))  # BLAS's norm does not overflow
        unit = tnp.where((unit > 0) & (unit < np.inf), unit, 1)
        return tnp.linalg.norm(a / unit, None, None) * unit
    return tnp.linalg.norm(a, ord, axis, keepdims)
