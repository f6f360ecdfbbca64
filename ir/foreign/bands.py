"""Banded matrices, stored by rows: `band[i, d]` is `a[i, i + d - width]`, and is 0 where that lies outside `a`."""

import importlib

import numpy as np

from fusetrace.ir.foreign.matrices import Matrix
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops import elementwise, indexing, movement
from fusetrace.ir.ops.contraction import Labels, contract
from fusetrace.ir.ops.elementwise import Term
from fusetrace.ir.types import Array


def _places(band: Matrix) -> tuple[Term, Term]:
    """For each element of one band, its column in the matrix, and its diagonal."""
    b, shape = band.b, (band.rows, band.columns)
    row, diagonal = (Term(b, movement.positions_along(b, shape, axis)) for axis in (0, 1))
    return row + diagonal - int(band.columns) // 2, diagonal


def transposed(band: Matrix) -> Matrix:
    """The band of the transposed matrix."""
    b, axis, (column, diagonal) = band.b, len(band.lead), _places(band)
    picked = b.emit(
        indexing.gather, band.value, column.value, (int(band.columns) - 1 - diagonal).value, axes=(axis, axis + 1)
    )
    size = Term(b, movement.broadcast_to(b, b.emit(movement.count, size=band.rows), column.value.shape))
    is_inside = movement.spread(b, column.less(size).bitwise_and(column.less(0).invert()).value, picked.shape)
    kept = b.emit(elementwise.select, is_inside, picked, Constant(0, picked.dtype))
    return Matrix(b, movement.permute(b, kept, [*range(2, axis + 2), 0, 1]))


def product(band: Matrix, x: Matrix) -> Matrix:
    """`a @ x`."""
    *lead, row, diagonal, column = range(len(band.lead) + 3)
    neighbours = band.b.emit(indexing.gather, x.value, _places(band)[0].value, axes=(len(lead),))
    labels = Labels((*lead, row, diagonal), (row, diagonal, *lead, column), (*lead, row, column))
    return Matrix(band.b, band.b.emit(contract, band.value, neighbours, labels=labels))


def solve(band: Array, b: Array, raises: bool = False) -> Array:
    """`a @ x = b`, for the interpreter, which only SciPy's functions lead to. A singular matrix may give NaN."""
    (size, count), x = band.shape[-2:], np.empty_like(b)
    width, routine = count // 2, importlib.import_module("scipy.linalg.lapack").get_lapack_funcs("gbsv", [band])
    rows = np.arange(size) + np.arange(-width, width + 1)[:, None]
    for at in np.ndindex(band.shape[:-2]) if b.size else ():
        by_columns = band[at][rows.clip(0, size - 1), np.arange(count)[::-1, None]]
        *_, solution, info = routine(
            width, width, np.concatenate([np.zeros_like(by_columns[:width]), by_columns]), b[at]
        )
        if info and raises:
            raise np.linalg.LinAlgError("Singular matrix")
        x[at] = np.nan if info else solution
    return x
