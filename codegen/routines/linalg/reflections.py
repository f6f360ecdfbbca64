"""Householder's reflections, and QR by them.

A reflection is `H = I - tau * v * v^H`, where `v` starts with 1. These routines keep each column of a matrix as a row,
so that it runs in vectors: `columns[j]` is column `j`.
"""

from dataclasses import replace

from fusetrace.codegen.llvm.builder import I1, Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import Cell, Number, backwards, choose, count_blocks, least, span, when
from fusetrace.codegen.routines.language.subroutines import subroutine, with_result
from fusetrace.codegen.routines.linalg import vectors
from fusetrace.codegen.routines.linalg.products import subtract_product

BLOCK = 24  # reflections that are applied to a large matrix at once


@with_result
def make_reflection(x: Vector) -> Number:
    """The `tau` for which `H^H @ x` is 0 but for a real first element. That replaces `x[0]`, and `v` the rest."""
    first, rest, tau = x[0], vectors.norm(x[1:]), Cell(x.zero)
    with when(~rest.is_zero() if first.im is None else ~rest.is_zero() | first.im.ne(0)):
        image = -abs(first).hypot(rest).with_sign_of(first.real)
        tau.value = (image - first) / image
        vectors.divide(x[1:], first - image)
        x[0] = image
    return tau.value


@subroutine
def reflect(columns: Matrix, v: Vector, tau: Number) -> None:
    """Multiply each of the `columns` by `H`. The first element of `v` is taken for 1."""
    with when(~tau.is_zero()):
        for j in span(0, columns.rows):
            x = columns[j]
            factor = tau * (x[0] + vectors.dot(v[1:].conj(), x[1:]))
            x[0] -= factor
            vectors.subtract_multiple(x[1:], factor, v[1:])


def multiply_out(columns: Matrix, reflections: Matrix, taus: Vector) -> None:
    """Multiply the identity in `columns` by `H_0 @ H_1 @ ...`, where the `v` of `H_k` is `reflections[k][k:]`."""
    for k in backwards(0, taus.length):
        reflect(columns[k:, k:], reflections[k][k:], taus[k])


def factor_qr(
    q: Matrix,
    r: Matrix,
    columns: Matrix,
    basis: Matrix,
    taus: Vector,
    room: Matrix,
    a: Matrix,
    threads: Val | None = None,
) -> None:
    """`a = q @ r`, with as many columns in `q` as it has room for.

    `columns` and `basis` are for the transposes of `a` and `q`. `room` has `BLOCK` columns, and a row for each row and
    column of the larger of those, and for each reflection of a block.
    """
    vectors.copy(columns, a.T)
    vectors.set_identity(basis)
    if threads is None:
        _triangulate(columns, taus)
        multiply_out(basis, columns, taus)
    else:
        for start in span(0, taus.length, BLOCK):
            stop = least(taus.length, start + BLOCK)
            panel = columns[start:stop, start:]
            _triangulate(panel, taus[start:stop])
            _reflect_block(columns[stop:, start:], panel, taus[start:stop], room, threads, threads.f.constant(I1, 1))
        for block in backwards(0, count_blocks(taus.length, BLOCK)):
            part = slice(block * BLOCK, least(taus.length, block * BLOCK + BLOCK))
            later = slice(part.start, None)
            _reflect_block(
                basis[later, later], columns[part, later], taus[part], room, threads, threads.f.constant(I1, 0)
            )
    vectors.copy(q, basis.T)
    vectors.copy(r, columns[:, : r.rows].T)
    for i in span(0, r.rows):
        vectors.clear(r[i][: least(i, r.columns)])


def _triangulate(columns: Matrix, taus: Vector) -> None:
    for k in span(0, taus.length):
        taus[k] = tau = make_reflection(columns[k][k:])
        reflect(columns[k + 1 :, k:], columns[k][k:], tau.conj())


@subroutine
def _reflect_block(columns: Matrix, panel: Matrix, taus: Vector, room: Matrix, threads: Val, is_adjoint: Val) -> None:
    """Multiply each of the `columns` by the product of a panel's reflections, or by its adjoint.

    That subtracts `weights @ v`, where a column's weight for one reflection is `tau` times the overlap of its `v` with
    what the earlier ones have left of the column. So two large products do the work, with a substitution in between.
    """
    count, is_upper = panel.rows, threads.f.constant(I1, 0)
    with when(columns.rows > 0):
        v = Matrix(room.pointer, room.dtype, count, panel.columns, panel.columns)
        overlaps = room[panel.columns : panel.columns + count, :count]
        weights = room[panel.columns + count : panel.columns + count + columns.rows, :count]
        vectors.copy(v, panel)
        for k in span(0, count):
            vectors.clear(v[k][:k])
            v[k, k] = 1
        vectors.clear(replace(overlaps[0], length=(count + columns.rows) * room.columns))
        subtract_product(overlaps, v, v.H, threads, is_upper)  # both come out negated
        subtract_product(weights, columns, v.H, threads, is_upper)
        for step in span(0, count):
            k = is_adjoint.select(step, count - 1 - step)
            later = slice(is_adjoint.select(k + 1, 0), is_adjoint.select(count, k))
            tau = choose(is_adjoint, taus[k].conj(), taus[k])
            for j in span(0, columns.rows):
                weights[j, k] = weight = -tau * weights[j, k]
                vectors.subtract_multiple(weights[j][later], weight, overlaps[k][later])
        subtract_product(columns, weights, v, threads, is_upper)
