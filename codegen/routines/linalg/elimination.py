"""Gaussian elimination in its forms: LU, Cholesky, substitution, and the solve of a banded system.

None of these fails. A matrix that is singular or not positive definite leaves a 0 on the diagonal of its factor.
"""

from collections.abc import Iterator

from fusetrace.codegen.llvm.builder import I1, Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import (
    Cell,
    Number,
    backwards,
    choose,
    count_blocks,
    finishing_if,
    least,
    span,
    when,
)
from fusetrace.codegen.routines.language.subroutines import on_threads, subroutine
from fusetrace.codegen.routines.linalg import vectors
from fusetrace.codegen.routines.linalg.products import subtract_product

PANEL = 16  # the most columns that LU eliminates without halving them
_SMALL = 32  # the same for the rows of the others
_TASK_COLUMNS = 48  # of the right-hand sides


def _half(size: Val) -> Val:
    """Where to cut, at a whole number of vectors."""
    return ((size >> 1) + 7) & -8


def _subtract(c: Matrix, a: Matrix, b: Matrix, threads: Val, is_upper: bool = False) -> None:
    subtract_product(c, a, b, threads, c.f.constant(I1, is_upper))


def substitute(x: Matrix, a: Matrix, b: Matrix, *, is_lower: bool, is_unit: bool, threads: Val | None = None) -> None:
    """`a @ x = b`, for one triangle of `a`. If it `is_unit`, its diagonal is taken to hold ones."""
    with finishing_if(x.columns.eq(1)):
        unknowns = Vector(x.pointer, x.dtype, x.rows)
        for i, known in _rows_in_order(a, is_lower):
            rest = b[i, 0] - vectors.dot(a[i][known], unknowns[known])
            unknowns[i] = rest if is_unit else rest / a[i, i]
    vectors.copy(x, b)
    _substitute_in_place(x, a, is_lower, is_unit, threads)


def _rows_in_order(a: Matrix, is_lower: bool) -> Iterator[tuple[Val, slice]]:
    """Each row of a triangular system, with the unknowns that come before it."""
    for i in (span if is_lower else backwards)(0, a.rows):
        yield i, slice(None, i) if is_lower else slice(i + 1, None)


def _substitute_in_place(x: Matrix, a: Matrix, is_lower: bool, is_unit: bool, threads: Val | None) -> None:
    if threads is None:
        _by_rows(x, a, is_lower, is_unit)
        return
    tasks = count_blocks(x.columns, _TASK_COLUMNS)
    on_threads((a.rows > _SMALL).select(threads, 1), tasks, _some_columns, x, a, is_lower, is_unit, threads)


def _some_columns(task: Val, x: Matrix, a: Matrix, is_lower: bool, is_unit: bool, threads: Val) -> None:
    start = task * _TASK_COLUMNS
    _by_halves(x[:, start : least(x.columns, start + _TASK_COLUMNS)], a, is_lower, is_unit, threads)


@subroutine
def _by_rows(x: Matrix, a: Matrix, is_lower: bool, is_unit: bool) -> None:
    for i, known in _rows_in_order(a, is_lower):
        vectors.subtract_combination(x[i], a[i][known], x[known, :])
        if not is_unit:
            vectors.divide(x[i], a[i, i])


@subroutine
def _by_halves(x: Matrix, a: Matrix, is_lower: bool, is_unit: bool, threads: Val) -> None:
    with finishing_if(a.rows <= _SMALL):
        _by_rows(x, a, is_lower, is_unit)
    top, bottom = slice(None, _half(a.rows)), slice(_half(a.rows), None)
    first, second = (top, bottom) if is_lower else (bottom, top)
    _by_halves(x[first, :], a[first, first], is_lower, is_unit, threads)
    _subtract(x[second, :], a[second, first], x[first, :], threads)
    _by_halves(x[second, :], a[second, second], is_lower, is_unit, threads)


def swap_rows(x: Matrix, b: Matrix, swaps: Vector, *, is_inverse: bool) -> None:
    """`b`, after each row `i` in turn has been exchanged with the row `swaps[i]`, or with that undone."""
    vectors.copy(x, b)
    for i in (backwards if is_inverse else span)(0, swaps.length):
        other = swaps[i].re.intrinsic("umin", x.rows - 1)
        with when(other.ne(i)):
            vectors.swap(x[i], x[other])


def factor_lu(lu: Matrix, swaps: Vector, panel: Matrix, a: Matrix, threads: Val | None = None) -> None:
    """LU with partial pivoting, as LAPACK stores it. `panel` has room for `PANEL` columns, or all of a small one."""
    vectors.copy(lu, a)
    count, zero = swaps.length, swaps.length.like(0)
    if threads is None:
        _eliminate_panel(lu, swaps, panel, zero, count)
    else:
        _eliminate(lu, swaps, panel, zero, count, threads)
    with when(lu.columns > count):
        _substitute_in_place(lu[:, count:], lu[:, :count], True, True, threads)


@subroutine
def _eliminate(a: Matrix, swaps: Vector, panel: Matrix, start: Val, stop: Val, threads: Val) -> None:
    """Factor the columns from `start` to `stop`, from which all earlier ones have been eliminated."""
    with finishing_if(stop - start <= PANEL):
        _eliminate_panel(a, swaps, panel, start, stop)
    middle = start + _half(stop - start)
    left, right = slice(start, middle), slice(middle, stop)
    _eliminate(a, swaps, panel, start, middle, threads)
    _substitute_in_place(a[left, right], a[left, left], True, True, threads)
    _subtract(a[middle:, right], a[middle:, left], a[left, right], threads)
    _eliminate(a, swaps, panel, middle, stop, threads)


def _eliminate_panel(a: Matrix, swaps: Vector, room: Matrix, start: Val, stop: Val) -> None:
    """The same, a column at a time. It works on a transposed copy, in which the columns run in vectors."""
    block = a[start:, start:stop]
    columns = room[: block.columns, : block.rows]
    vectors.copy(columns, block.T)
    for j in span(0, columns.rows):
        column = columns[j]
        for k in span(0, j):
            for i in span(k + 1, j):
                column[i] -= columns[k, i] * column[k]
        vectors.subtract_combination(column[j:], column[:j], columns[:j, j:])
        row = j + _largest(column[j:])
        swaps[start + j] = Number(start + row)
        with when(row.ne(j)):
            vectors.swap(columns.column(j), columns.column(row))
            with when(block.columns < a.columns):
                vectors.swap(a[start + j], a[start + row])
        with when(~column[j].is_zero()):
            vectors.divide(column[j + 1 :], column[j])
    vectors.copy(block, columns.T)


def _largest(x: Vector) -> Val:
    """The position of the first of the largest elements."""
    position, most = x.f.variable(x.length.like(0)), Cell(x[0].taxicab())
    for i in span(1, x.length):
        size = x[i].taxicab()
        position.set((size > most.value).select(i, position.get()))
        most.value = most.value.maximum(size)
    return position.get()


def factor_cholesky(lower: Matrix, a: Matrix, threads: Val | None = None) -> None:
    """From the lower triangle of `a`. Meanwhile the upper triangle holds the adjoint, whose rows run in vectors."""
    vectors.copy(lower, a.H)
    if threads is None:
        _cholesky_by_rows(lower)
    else:
        _cholesky_by_halves(lower, threads)
    for i in span(0, lower.rows):
        vectors.clear(lower[i][i + 1 :])


def _cholesky_by_rows(a: Matrix) -> None:
    for j in span(0, a.rows):
        # Starting up to a vector too early leaves no elements over. They are below the diagonal, and are set later.
        start = (a.columns - ((a.columns - j + (a[j].lanes - 1)) & -a[j].lanes)).intrinsic("smax", 0)
        vectors.subtract_combination(a[j][start:], a.column(j)[:j].conj(), a[:j, start:])
        root = a[j, j].real.maximum(0).sqrt()
        vectors.divide(a[j][start:], root)
        a[j, j] = root
    for i in span(1, a.rows):
        for j in span(0, i):
            a[i, j] = a[j, i].conj()


@subroutine
def _cholesky_by_halves(a: Matrix, threads: Val) -> None:
    with finishing_if(a.rows <= _SMALL):
        _cholesky_by_rows(a)
    first, second = slice(None, _half(a.rows)), slice(_half(a.rows), None)
    _cholesky_by_halves(a[first, first], threads)
    _substitute_in_place(a[first, second], a[first, first], True, False, threads)
    vectors.copy(a[second, first], a[first, second].H)
    _subtract(a[second, second], a[second, first], a[first, second], threads, is_upper=True)
    _cholesky_by_halves(a[second, second], threads)


def adjugate_of_upper(result: Matrix, weights: Vector, u: Matrix) -> None:
    """`det(u) * inv(u)` for the upper triangle of `u`, with no division, so that a singular one has it too.

    It is back substitution for `w[i, j] = inv(u)[i, j] * u[i, i] * ... * u[j, j]`. The rest of the diagonal comes last.
    """
    one = weights.zero.filled(1)
    vectors.set_identity(result)
    for i in backwards(0, u.rows):
        between = Cell(one)
        for k in span(i + 1, u.rows):
            weights[k] = u[i, k] * between.value
            between.value *= u[k, k]
        vectors.subtract_combination(result[i][i + 1 :], weights[i + 1 :], result[i + 1 :, i + 1 :])
    before = Cell(one)
    for i in span(0, u.rows):
        outside = Cell(before.value)
        for j in backwards(i, u.rows):
            result[i, j] *= outside.value
            outside.value *= u[j, j]
        before.value *= u[i, i]


def solve_banded(x: Matrix, pivots: Vector, rows: Matrix, band: Matrix, b: Matrix) -> None:
    """`a @ x = b` with partial pivoting, where `band[i, d]` is `a[i, i + d - width]`, and is 0 outside `a`.

    The `rows` are those of the band with `width` more columns, into which the swaps move elements.
    """
    size, width, zero = band.rows, band.columns >> 1, pivots.zero
    for i in span(0, size):
        for d in span(0, rows.columns):
            rows[i, d] = choose(d < band.columns, band[i, least(d, band.columns - 1)], zero)
    vectors.copy(x, b)
    a = Matrix(rows[0].address(width), rows.dtype, size, size, rows.columns - 1)  # the same memory, by true column
    for k in span(0, size):
        below, right = least(size, k + width + 1), least(size, k + band.columns)
        row = k + _largest(a.column(k)[k:below])
        with when(row.ne(k)):
            vectors.swap(a[k][k:right], a[row][k:right])
            vectors.swap(x[k], x[row])
        pivots[k] = pivot = a[k, k]
        for i in span(k + 1, below):
            factor = a[i, k] / pivot
            _subtract_short(a[i][k + 1 : right], factor, a[k][k + 1 : right])
            _subtract_short(x[i], factor, x[k])
    for k in backwards(0, size):
        for j in span(k + 1, least(size, k + band.columns)):
            _subtract_short(x[k], a[k, j], x[j])
        for column in span(0, x.columns):
            x[k, column] /= pivots[k]


def _subtract_short(y: Vector, factor: Number, x: Vector) -> None:
    """`y -= factor * x`, with no call for the few elements of a tridiagonal system."""
    with when(y.length > y.lanes):
        vectors.subtract_multiple(y, factor, x)
    with when(y.length <= y.lanes):
        for i in span(0, y.length):
            y[i] -= x[i] * factor
