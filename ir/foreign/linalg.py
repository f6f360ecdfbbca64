"""Linear algebra on stacks of matrices. The interpreter calls LAPACK, and the back end has its own code for most.

The derivatives of the factorizations come from differentiating what defines each: `A = L L^H`, `A V = V W`,
`A = Q R` and `A = U S V^H`. A complex vector keeps the phase that LAPACK gives it, and the extra columns of a
complete basis are taken not to turn within their own span.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.foreign import bands, determinants
from fusetrace.ir.foreign.matrices import Matrix
from fusetrace.ir.foreign.numpy_calls import NumPyCall, NumPyParams
from fusetrace.ir.graph import Addend, Flags, Operand, Operands, Tangents
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import FLOAT32, FLOAT64, INT64, Array, ArrayType, complex_dtype, is_half, is_inexact, part_dtype

# The solves with one triangle: whether that is the lower, and whether its diagonal is taken to hold ones.
TRIANGULAR = {
    "solve_lower": (True, False),
    "solve_upper": (False, False),
    "solve_unit_lower": (True, True),
    "solve_unit_upper": (False, True),
}
_UNDOING = {"swap_rows": "unswap_rows", "unswap_rows": "swap_rows"}
_BANDED = ("solve_banded", "solve_banded_or_nan")
# Each of these applies one linear map to every column of its second operand.
_LINEAR_IN_COLUMNS = ("solve", "solve_or_nan", "det_hessian", *TRIANGULAR, *_BANDED)
# Relative to the largest eigenvalue or singular value, the least gap that a derivative may divide by. It magnifies
# rounding by `eps / gap`, which these keep below 2% and 1e-5.
_LEAST_GAP = {FLOAT32: 2.0**-17, FLOAT64: 2.0**-35}


class LinalgFunction(NamedTuple):
    """In the `signature`, a letter is one of the last axes, and `k` is the parameter `size`. An array has the dtype of
    the first, unless it is marked as real by `!`, as complex by `*`, or as int64 by `#`.

    `jvp` takes `k`, the operands, their tangents, of which some may be None, and the results.
    """

    signature: str
    run: Callable[..., Any]
    jvp: Callable[..., Sequence[Matrix | None]]
    raises: bool = True


class LinalgParams(NumPyParams):
    """The parameters of `linalg`."""

    size: Size


class Linalg(NumPyCall):
    """A function of `FUNCTIONS`. `size` is the lesser of the first operand's rows and columns."""

    params_type = LinalgParams

    def infer_call(self, *xs: Operand, name: str, size: Size) -> list[ArrayType]:
        self.require(name in FUNCTIONS, "unknown function")
        inputs, outputs = (side.split(",") for side in FUNCTIONS[name].signature.split("->"))
        self.require(len(xs) == len(inputs) and len(xs[0].shape) >= 2, "has the wrong operands")
        dtype, lead = xs[0].dtype, xs[0].shape[:-2]
        self.require(is_inexact(dtype) and not is_half(dtype) and size in xs[0].shape[-2:], "takes other matrices")
        sizes = {axis: n for x, axes in zip(xs, inputs) for axis, n in zip(axes, x.shape[len(lead) :])} | {"k": size}

        def type_of(axes: str) -> ArrayType:
            marked = {"!": part_dtype(dtype), "*": complex_dtype(part_dtype(dtype)), "#": INT64}
            return ArrayType(marked.get(axes[-1:], dtype), (*lead, *[sizes.get(a, -1) for a in axes.strip("!*#")]))

        self.require([(x.dtype, x.shape) for x in xs] == list(map(type_of, inputs)), "operands must fit each other")
        self.require(name not in _BANDED or xs[0].shape[-1] % 2 == 1, "a band has as many diagonals on each side")
        return list(map(type_of, outputs))

    def run(self, arrays: Sequence[Array], types: Sequence[ArrayType], params: LinalgParams) -> Any:
        return FUNCTIONS[params.name].run(*arrays)

    def has_effect(self, params: LinalgParams) -> bool:
        return FUNCTIONS[params.name].raises

    def jvp(self, b: Builder, xs: Operands, ts: Tangents, results: Operands, name: str, size: Size) -> Tangents:
        stacked = len(xs[0].shape) - 2
        parts = FUNCTIONS[name].jvp(size, *[x and Matrix.of(b, x, stacked) for x in (*xs, *ts, *results)])
        return [movement.reshape_to(b, t.value, x.shape) if t else None for t, x in zip(parts, results, strict=True)]

    def transpose(self, b: Builder, ct: Operand, xs: Operands, linear: Flags, name: str, size: Size) -> list[Addend]:
        if name in _UNDOING:
            return [*b.apply(self, [ct, xs[1]], LinalgParams(name=_UNDOING[name], size=size)), None]
        if name not in _LINEAR_IN_COLUMNS or linear[0]:
            return [None] * len(xs)
        if name == "det_hessian":  # which is symmetric
            return [None, *b.apply(self, [xs[0], ct], LinalgParams(name=name, size=size))]
        a, sides = Matrix(b, xs[0]), Matrix(b, ct)
        if name in _BANDED:
            return [None, _apply("solve_banded_or_nan", size, bands.transposed(a), sides)[0].value]
        if name in TRIANGULAR:
            is_lower, is_unit = TRIANGULAR[name]
            return [None, _substitute(a.T, sides, not is_lower, is_unit).value]
        return [None, _solve(a.T, sides).value]

    def batch(
        self, b: Builder, count: Size, xs: Operands, batched: Flags, name: str, size: Size
    ) -> tuple[Operands, Flags]:
        params = LinalgParams(name=name, size=size)
        if params.name in _LINEAR_IN_COLUMNS and not batched[0]:  # one factorization, for more columns
            last = len(xs[1].shape) - 1
            sides = movement.move_axis(b, xs[1], 0, last)
            joined = movement.reshape_to(b, sides, (*sides.shape[:-2], sides.shape[-2] * count))
            (x,) = b.apply(self, [xs[0], joined], params)
            return [movement.move_axis(b, movement.reshape_to(b, x, sides.shape), last, 0)], [True]
        results = b.apply(self, [movement.with_batch(b, count, x, flag) for x, flag in zip(xs, batched)], params)
        return results, [True] * len(results)


linalg = Linalg("linalg")


def _apply(name: str, size: Size, *xs: Matrix) -> list[Matrix]:
    results = xs[0].b.apply(linalg, [x.value for x in xs], LinalgParams(name=name, size=size))
    return [Matrix.of(xs[0].b, x, len(xs[0].lead)) for x in results]


def _solve(a: Matrix, b: Matrix) -> Matrix:
    return _apply("solve_or_nan", a.rows, a, b)[0]


def _substitute(a: Matrix, b: Matrix, is_lower: bool, is_unit: bool = False) -> Matrix:
    return _apply(next(name for name, kind in TRIANGULAR.items() if kind == (is_lower, is_unit)), a.rows, a, b)[0]


def _over_upper(x: Matrix, upper: Matrix) -> Matrix:
    """`x @ inv(upper)`."""
    return _substitute(upper.T, x.T, is_lower=True).T


def _run_triangular(is_lower: bool, is_unit: bool, a: Array, b: Array) -> Array:
    """NumPy has no such solve, but its LU of an upper triangle exchanges no rows, and so changes nothing."""
    if is_lower:
        return _run_triangular(False, is_unit, a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]
    upper = np.triu(a, 1) + np.eye(a.shape[-1], dtype=a.dtype) if is_unit else np.triu(a)
    x: Array = _or_nan(np.linalg.solve)(upper, b)
    return x


def _run_lu(a: Array) -> tuple[Array, Array]:
    """NumPy has no LU. Only SciPy's functions lead here."""
    lapack, lu = importlib.import_module("scipy.linalg.lapack"), a.copy()
    swaps = np.zeros((*a.shape[:-2], min(a.shape[-2:])), INT64)
    for at in np.ndindex(a.shape[:-2]) if a.size else ():
        lu[at], swaps[at], _ = lapack.get_lapack_funcs("getrf", [a])(a[at])
    return lu, swaps


def _run_swaps(step: int, x: Array, swaps: Array) -> Array:
    order = np.broadcast_to(np.arange(x.shape[-2]), x.shape[:-1]).copy()
    for i in range(swaps.shape[-1])[::step]:
        other = swaps[..., i, None].clip(0, x.shape[-2] - 1)
        moved = np.take_along_axis(order, other, -1)
        np.put_along_axis(order, other, order[..., i, None], -1)
        order[..., i, None] = moved
    return np.take_along_axis(x, order[..., None], -2)


def _or_nan(function: Callable[..., Any]) -> Callable[..., Any]:
    """For derivatives, in which a singular matrix gives NaN, as a division by zero would."""

    def lenient(a: Array, *others: Array) -> Any:
        try:
            return function(a, *others)
        except np.linalg.LinAlgError:
            is_singular = (np.linalg.slogdet(a).sign == 0)[..., None, None]
            regular = np.where(is_singular, np.eye(a.shape[-1], dtype=a.dtype), a)
            return np.where(is_singular, np.nan, function(regular, *others))

    return lenient


def _cofactors(a: Array) -> Array:
    return determinants.cofactors(a, _or_nan(np.linalg.inv)(a))


def _least_squares(a: Array, b: Array, cutoff: Array) -> Any:
    """`pinv(a) @ b`, a factor at a time, since forming the product first loses the fit of an ill-conditioned `a`."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    weights = np.divide(1, s, out=np.zeros_like(s), where=s > cutoff[..., None] * s[..., :1])
    return vh.conj().mT @ (weights[..., None] * (u.conj().mT @ b))


def _change(db: Matrix | None, moved: Matrix | None) -> Matrix | None:
    """`db - da @ x`, which is the right-hand side for the tangent of `x`."""
    return db if moved is None else -moved if db is None else db - moved


def _solve_jvp(k: Size, a: Matrix, b: Matrix, da: Matrix | None, db: Matrix | None, x: Matrix) -> list[Matrix | None]:
    change = _change(db, da and da @ x)
    return [change and _solve(a, change)]


def _triangular_jvp(
    is_lower: bool, is_unit: bool, k: Size, a: Matrix, b: Matrix, da: Matrix | None, db: Matrix | None, x: Matrix
) -> list[Matrix | None]:
    change = _change(db, da and da.triangle(is_lower, has_diagonal=not is_unit) @ x)
    return [change and _substitute(a, change, is_lower, is_unit)]


def _banded_jvp(k: Size, a: Matrix, b: Matrix, da: Matrix | None, db: Matrix | None, x: Matrix) -> list[Matrix | None]:
    change = _change(db, da and bands.product(da, x))
    return [change and _apply("solve_banded_or_nan", k, a, change)[0]]


def _swaps_jvp(name: str, k: Size, x: Matrix, swaps: Matrix, dx: Matrix, _: None, result: Matrix) -> list[Matrix]:
    vector = movement.reshape_to(x.b, swaps.value, (*x.lead, swaps.columns))
    return [Matrix(x.b, x.b.apply(linalg, [dx.value, vector], LinalgParams(name=name, size=k))[0])]


def _lu_jvp(k: Size, a: Matrix, da: Matrix, lu: Matrix, swaps: Matrix) -> list[Matrix | None]:
    """From `P da = dL U + L dU`, first for the leading square, and then for the rows or columns past it."""
    (moved,) = _swaps_jvp("swap_rows", k, a, swaps, da, None, a)
    square = lu.first_columns(k).T.first_columns(k).T
    lower, upper = square.below() + square.filled(1).on_diagonal(), square.triangle(is_lower=False)
    top = _substitute(square, moved.T.first_columns(k).T, is_lower=True, is_unit=True)
    mixed = _over_upper(top.first_columns(k), square)
    d_upper = mixed.triangle(is_lower=False) @ upper
    result = lower @ mixed.below() + d_upper
    if a.columns != k:
        result = result.beside(top.later_columns(k) - mixed.below() @ lu.later_columns(k))
    if a.rows != k:
        rest = moved.T.later_columns(k).T - lu.T.later_columns(k).T @ d_upper
        result = result.T.beside(_over_upper(rest, square).T).T
    return [result, None]


def _inv_jvp(k: Size, a: Matrix, da: Matrix, x: Matrix) -> list[Matrix]:
    return [-(x @ da @ x)]


def _det_jvp(k: Size, a: Matrix, da: Matrix, det: Matrix) -> list[Matrix]:
    return [(_apply("det_gradient", a.rows, a)[0] * da).total()]


def _cofactors_jvp(k: Size, a: Matrix, da: Matrix, c: Matrix) -> list[Matrix]:
    return _apply("det_hessian", k, a, da.reshaped(*a.lead, k * k, 1))


def _det_hessian_jvp(
    k: Size, a: Matrix, directions: Matrix, da: Matrix | None, moved: Matrix | None, products: Matrix
) -> list[Matrix | None]:
    by_directions = moved and _apply("det_hessian", k, a, moved)[0]
    if da is None:
        return [by_directions]
    # With p the transposed inverse, a product is det * g, where g = <p, e> p - p e^T p for its direction e.
    count, (inverse,), (det,) = directions.columns, _apply("inv_if_accurate", k, a), _apply("det", k, a)
    e, h = (x.T.reshaped(*a.lead, count, k, k) for x in (directions, products))
    p, da, det = (x.repeated(count) for x in (inverse.T, da, det))
    dp = -(p @ da.T @ p)
    dg = (dp * e).total() * p + (p * e).total() * dp - dp @ e.T @ p - p @ e.T @ dp
    by_matrix = ((p * da).total() * h + det * dg).reshaped(*a.lead, count, k * k).T
    return [by_matrix + by_directions if by_directions else by_matrix]


def _slogdet_jvp(k: Size, a: Matrix, da: Matrix, sign: Matrix, log: Matrix) -> list[Matrix | None]:
    trace = _solve(a, da).on_diagonal().total()
    return [(trace - trace.real) * sign if a.is_complex else None, trace.real]


def _cholesky_jvp(k: Size, a: Matrix, da: Matrix, lower: Matrix) -> list[Matrix]:
    p = _substitute(lower, _substitute(lower, da.hermitian(), is_lower=True).H, is_lower=True)
    return [(lower @ (p.below() + p.on_diagonal() * p.filled(0.5))).where(elementwise.less_equal)]


def _over_gaps(x: Matrix, values: Matrix, rates: Matrix, vectors: Matrix) -> Matrix:
    """`x / (values[column] - values[row])`, with 0 on the diagonal, and NaN where a gap is too small to divide by.

    A derivative through the `vectors` is a sum of such terms, which cancel. Across a gap that rounding made or blurs,
    it would be finite and wrong. `x` is a tangent, and `rates` is that of `values`.
    """
    gaps, least, largest = values - values.T, _LEAST_GAP[values.value.dtype], values.absolute().largest()
    for_first, for_second = (gaps.absolute().nan_up_to(largest * largest.filled(n)) for n in (least, least**0.5))
    # A second derivative divides twice, and so needs a wider gap. `trap` is 0, but across a narrower gap its derivative
    # is NaN in each direction that parts the two values or turns their vectors into each other.
    overlap = vectors.held().H @ vectors
    turn = overlap.real + overlap.imag if overlap.is_complex else overlap
    trap = gaps.filled(0).with_derivative_of(for_second * (gaps + turn))
    return (x * (gaps.reciprocal() + for_first + trap) + rates * trap).where(elementwise.not_equal)


def _diagonal(left: Matrix, right: Matrix) -> Matrix:
    """Of `left.H @ right`, as a row, without the rest of that product."""
    return (left.H.T * right).column_sums()


def _phase_drift(vectors: Matrix, change: Matrix, last: bool = False) -> Matrix:
    """How fast `change` turns the first or last element of each column, which LAPACK keeps real.

    An element near zero is left out: dividing by it would spoil even what does not depend on the phase.
    """
    element, moved = ((x.T.later_columns(x.rows - 1) if last else x.T.first_columns(1)).T for x in (vectors, change))
    element = element.real
    is_clear = (element * element).exceeds(element.filled(element.eps**0.5))
    divisor = element + element.filled(1) - is_clear
    return (moved - moved.real) * (is_clear * divisor.reciprocal())


def _eigh_jvp(k: Size, a: Matrix, da: Matrix, w: Matrix, v: Matrix, upper: bool = False) -> list[Matrix]:
    moved = da.hermitian() @ v
    dw = _diagonal(v, moved).real
    dv = v @ _over_gaps(v.H @ moved, w, dw, v)
    return [dw, dv - v * _phase_drift(v, dv, upper) if v.is_complex and v.rows != 0 else dv]


def _eigvalsh_jvp(k: Size, a: Matrix, da: Matrix, w: Matrix) -> list[Matrix]:
    _, v = _apply("eigh", a.rows, a)
    return [_diagonal(v, da.hermitian() @ v).real]


def _eig_jvp(k: Size, a: Matrix, da: Matrix, w: Matrix, v: Matrix) -> list[Matrix]:
    """Each vector keeps its length of 1, and its largest element stays real."""
    mixed = _solve(v, da.astype(v) @ v)
    gaps, largest = w - w.T, w.absolute().largest()
    unclear = gaps.absolute().nan_up_to(largest * largest.filled(_LEAST_GAP[largest.value.dtype]))
    dv = v @ (mixed * (gaps.reciprocal() + unclear)).where(elementwise.not_equal)
    dv = dv - v * _diagonal(v, dv).real
    sizes = v.absolute().held()
    real_sizes = sizes * (sizes.filled(1) - v.imag.absolute().exceeds(sizes.filled(0)))
    pinned = v * (sizes.filled(1) - real_sizes.column_maxima().exceeds(real_sizes))
    turn = _diagonal(pinned, dv)
    return [mixed.on_diagonal().column_sums(), dv - v * ((turn - turn.real) * _diagonal(pinned, v).reciprocal())]


def _eigvals_jvp(k: Size, a: Matrix, da: Matrix, w: Matrix) -> list[Matrix]:
    _, v = _apply("eig", k, a)
    return [_solve(v, da.astype(v) @ v).on_diagonal().column_sums()]


def _completed(basis: Matrix, change: Matrix) -> Matrix:
    """The tangent of a unitary `basis`, given that of its first columns."""
    if basis.columns == (count := change.columns):
        return change
    return change.beside(-(basis.first_columns(count) @ (change.H @ basis.later_columns(count))))


def _qr_jvp(k: Size, a: Matrix, da: Matrix, basis: Matrix, whole: Matrix) -> list[Matrix]:
    q, r = basis.first_columns(k), whole.T.first_columns(k).T
    moved = _over_upper(da.first_columns(k), r.first_columns(k))
    c = q.H @ moved
    turn = c.below() - c.below().H
    turn = turn + (c - c.real).on_diagonal() if c.is_complex else turn  # the diagonal of R stays real
    dq = q @ (turn - c) + moved
    dr = (q.H @ da - turn @ r).T.where(elementwise.less_equal)
    return [_completed(basis, dq), (dr if whole.rows == k else dr.beside(whole.T.later_columns(k).filled(0))).T]


def _svd_jvp(k: Size, a: Matrix, da: Matrix, left: Matrix, s: Matrix, right: Matrix) -> list[Matrix]:
    u, v = left.first_columns(k), right.H.first_columns(k)
    moved = da @ v
    p, ds, over_s = u.H @ moved, _diagonal(u, moved).real, s.reciprocal()
    share = s * (s + s.T).where(elementwise.not_equal, 1).reciprocal()  # the squares of `s` may overflow
    turn = _over_gaps(p * share + (p * share).H, s, ds, v)
    du = u @ (turn + (p - p.real).on_diagonal() * over_s if p.is_complex else turn)
    dv = v @ _over_gaps(share.T * p + (share.T * p).H, s, ds, v)
    du = du if a.rows == k else du + _outside(u, moved * over_s)
    dv = dv if a.columns == k else dv + _outside(v, (da.H @ u) * over_s)
    if p.is_complex and k != 0:
        drift = _phase_drift(v, dv) if a.columns == k else _phase_drift(u, du)
        du, dv = du - u * drift, dv - v * drift
    return [_completed(left, du), ds, _completed(right.H, dv).H]


def _outside(basis: Matrix, x: Matrix) -> Matrix:
    """The part of `x` that is orthogonal to the columns of `basis`."""
    return x - basis @ (basis.H @ x)


def _svdvals_jvp(k: Size, a: Matrix, da: Matrix, s: Matrix) -> list[Matrix]:
    u, _, vh = _apply("svd", k, a)
    return [_diagonal(u, da @ vh.H).real]


def _pinv_jvp(
    k: Size, a: Matrix, cutoff: Matrix, da: Matrix | None, _: Matrix | None, p: Matrix
) -> list[Matrix | None]:
    """Right while the rank stays the same."""
    if da is None:
        return [None]
    if a.columns != k:  # no product is then as large as the longer side squared
        return [part and part.H for part in _pinv_jvp(k, a.H, cutoff, da.H, None, p.H)]
    pulled, pushed = p @ p.H @ da.H, da.H @ p.H @ p
    return [pulled - pulled @ a @ p + pushed - p @ a @ pushed - p @ da @ p + _past_cutoff(a, cutoff, da)]


def _past_cutoff(a: Matrix, cutoff: Matrix, da: Matrix) -> Matrix:
    """What singular values that are dropped, but are not zero, add to the tangent of `pinv` of a tall matrix."""
    (s,) = _apply("svdvals", a.columns, a)
    largest = s.on_diagonal().total()  # the first, if there is one
    is_kept = s.exceeds(cutoff * largest)
    is_cut = (s.filled(1) - is_kept) * s.exceeds(largest * s.filled(16 * s.eps))
    # With none, factor zeros instead, so that repeated singular values leave the higher derivatives finite.
    u, s, vh = _apply("svd", a.columns, a * is_cut.total().exceeds(largest.filled(0)))
    pairs = is_kept.T * is_cut
    rest = pairs.filled(1) - pairs
    high, low = pairs * s.T + rest, pairs * s
    ratio = low * high.reciprocal()
    weight = ratio * (high - low).reciprocal() * (high + low).reciprocal()
    e, other = u.H @ da @ vh.H, weight * ratio
    return vh.H @ ((weight + weight.T) * e + (other + other.T) * e.H) @ u.H


def _lstsq_jvp(
    k: Size, a: Matrix, b: Matrix, cutoff: Matrix, da: Matrix | None, db: Matrix | None, _: Matrix | None, x: Matrix
) -> list[Matrix | None]:
    params = LinalgParams(name="pinv", size=k)
    p = Matrix(a.b, a.b.apply(linalg, [a.value, movement.reshape_to(a.b, cutoff.value, a.lead)], params)[0])
    (dp,) = _pinv_jvp(k, a, cutoff, da, None, p)
    return [db and p @ db] if dp is None else [dp @ b if db is None else dp @ b + p @ db]


FUNCTIONS = {
    "solve": LinalgFunction("kk,kr->kr", np.linalg.solve, _solve_jvp),
    "solve_or_nan": LinalgFunction("kk,kr->kr", _or_nan(np.linalg.solve), _solve_jvp, raises=False),
    **{
        name: LinalgFunction(
            "kk,kr->kr",
            functools.partial(_run_triangular, *kind),
            functools.partial(_triangular_jvp, *kind),
            raises=False,
        )
        for name, kind in TRIANGULAR.items()
    },
    "solve_banded": LinalgFunction("nd,nr->nr", functools.partial(bands.solve, raises=True), _banded_jvp),
    "solve_banded_or_nan": LinalgFunction("nd,nr->nr", bands.solve, _banded_jvp, raises=False),
    "lu": LinalgFunction("mn->mn,k#", _run_lu, _lu_jvp, raises=False),
    **{
        name: LinalgFunction(
            "mr,p#->mr", functools.partial(_run_swaps, step), functools.partial(_swaps_jvp, name), raises=False
        )
        for name, step in (("swap_rows", 1), ("unswap_rows", -1))
    },
    "eig": LinalgFunction("kk->k*,kk*", np.linalg.eig, _eig_jvp),
    "eigvals": LinalgFunction("kk->k*", np.linalg.eigvals, _eigvals_jvp),
    "inv": LinalgFunction("kk->kk", np.linalg.inv, _inv_jvp),
    "inv_or_nan": LinalgFunction("kk->kk", _or_nan(np.linalg.inv), _inv_jvp, raises=False),
    "inv_if_accurate": LinalgFunction("kk->kk", determinants.accurate_inverse, _inv_jvp, raises=False),
    "det": LinalgFunction("kk->", np.linalg.det, _det_jvp, raises=False),
    "det_gradient": LinalgFunction("kk->kk", _cofactors, _cofactors_jvp, raises=False),
    "det_hessian": LinalgFunction("kk,mr->mr", determinants.hessian_products, _det_hessian_jvp, raises=False),
    "slogdet": LinalgFunction("kk->,!", np.linalg.slogdet, _slogdet_jvp, raises=False),
    "cholesky": LinalgFunction("kk->kk", np.linalg.cholesky, _cholesky_jvp),
    "eigh": LinalgFunction("kk->k!,kk", np.linalg.eigh, _eigh_jvp),
    # The same as "eigh", but with the signs that LAPACK gives the vectors when it reads the other triangle.
    "eigh_upper": LinalgFunction(
        "kk->k!,kk", lambda a: np.linalg.eigh(a.mT.conj(), "U"), functools.partial(_eigh_jvp, upper=True)
    ),
    "eigvalsh": LinalgFunction("kk->k!", np.linalg.eigvalsh, _eigvalsh_jvp),
    "qr": LinalgFunction("mn->mk,kn", np.linalg.qr, _qr_jvp),
    "qr_complete": LinalgFunction("mk->mm,mk", functools.partial(np.linalg.qr, mode="complete"), _qr_jvp),  # tall only
    "svd": LinalgFunction("mn->mk,k!,kn", functools.partial(np.linalg.svd, full_matrices=False), _svd_jvp),
    # The same as "svd", but never by our own code, since a random draw depends on the very basis that LAPACK picks.
    "svd_of_numpy": LinalgFunction("mn->mk,k!,kn", functools.partial(np.linalg.svd, full_matrices=False), _svd_jvp),
    "svd_full": LinalgFunction("mn->mm,k!,nn", np.linalg.svd, _svd_jvp),
    "svdvals": LinalgFunction("mn->k!", np.linalg.svdvals, _svdvals_jvp),
    "pinv": LinalgFunction("mn,!->nm", np.linalg.pinv, _pinv_jvp),
    "lstsq": LinalgFunction("mn,mr,!->nr", _least_squares, _lstsq_jvp),
}
