"""The product of a sparse matrix and a dense one."""

from collections.abc import Sequence

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.graph import Addend, Constant, Flags, Operand, Operands, Params, Primitive, Tangents
from fusetrace.ir.ops import elementwise, indexing, movement, reduction
from fusetrace.ir.ops.elementwise import Term, cast
from fusetrace.ir.ops.indexing import Span
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import BOOL, INT32, INT64, Array, ArrayType, is_half

MAPPED_INDICES = "vmap can map the values of a sparse matrix, but not its indices"
_TRANSPOSED = {"csr": "csc", "csc": "csr", "coo": "coo"}


class SparseParams(Params):
    """The parameters of `sparse_product`: the format, and the number of rows."""

    name: str
    size: Size


class SparseProduct(Primitive):
    """`a @ x`, where `a` is SciPy's `(data, indptr, indices)`, or for "coo" its `(data, row, col)`.

    Indices are clamped, so that no matrix can read or write outside an array.
    """

    params_type = SparseParams

    def infer(self, data: Operand, major: Operand, minor: Operand, x: Operand, name: str, size: Size) -> ArrayType:
        self.require(name in _TRANSPOSED and len(x.shape) == 2 and len(data.shape) == 1, "takes a format and a matrix")
        self.require(data.dtype == x.dtype != BOOL and not is_half(x.dtype), "takes numbers of one dtype")
        self.require(major.dtype == minor.dtype in (INT32, INT64), "takes indices of one dtype")
        starts = {"csr": size + 1, "csc": x.shape[0] + 1, "coo": data.shape[0]}[name]
        self.require((major.shape, minor.shape) == ((starts,), data.shape), "the indices must fit the data")
        return ArrayType(x.dtype, (size, x.shape[1]))

    def evaluate(self, data: Array, major: Array, minor: Array, x: Array, name: str, size: int) -> Array:
        if name != "coo":
            major = np.searchsorted(major[1:], np.arange(min(major[-1], len(data))), "right")
        rows, columns = (minor[: len(major)], major) if name == "csc" else (major, minor[: len(major)])
        result = np.zeros((size, x.shape[1]), x.dtype)
        if result.size and x.size:
            np.add.at(result, rows.clip(0, size - 1), data[: len(major), None] * x.take(columns, 0, mode="clip"))
        return result

    def jvp(self, b: Builder, xs: Operands, ts: Tangents, result: Operand, name: str, size: Size) -> Operand:
        (data, major, minor, x), (d_data, _, _, dx) = xs, ts
        pairs = [pair for pair in ((d_data, x), (data, dx)) if pair[0] and pair[1]]
        first, *second = (b.emit(self, a, major, minor, y, name=name, size=size) for a, y in pairs if a and y)
        return b.emit(elementwise.add, first, *second) if second else first

    def transpose(self, b: Builder, ct: Operand, xs: Operands, linear: Flags, name: str, size: Size) -> list[Addend]:
        data, major, minor, x = xs
        if linear[0] == linear[3]:
            return [None] * 4
        if linear[3]:
            indices = (minor, major) if name == "coo" else (major, minor)
            return [None, None, None, b.emit(self, data, *indices, ct, name=_TRANSPOSED[name], size=x.shape[0])]
        rows, columns, is_entry = coordinates(b, name, major, minor)
        terms = Term(b, _rows_at(b, ct, rows)).scale(Term(b, _rows_at(b, x, columns)))
        totals = Term(b, b.emit(reduction.reduce, terms.value, combine="add", axes=(1,)))
        return [(totals.unless(is_entry.invert(), 0) if is_entry else totals).value, None, None, None]

    def batch(self, b: Builder, count: Size, xs: Operands, batched: Flags, name: str, size: Size) -> Operand:
        data, major, minor, x = xs
        if batched[1] or batched[2]:
            raise InvalidValueError(MAPPED_INDICES, b.source)
        x = movement.move_axis(b, movement.with_batch(b, count, x, batched[3]), 0, 1)
        if batched[0]:
            result = by_scatter(b, [movement.move_axis(b, data, 0, 1), major, minor, x], name, size)
        else:  # the lanes are more columns
            wide = movement.reshape_to(b, x, (x.shape[0], count * x.shape[2]))
            result = b.emit(self, data, major, minor, wide, name=name, size=size)
        return movement.move_axis(b, movement.reshape_to(b, result, (size, *x.shape[1:])), 1, 0)


def _rows_at(b: Builder, x: Operand, positions: Operand) -> Operand:
    return b.emit(indexing.gather, x, positions, axes=(0,))


def coordinates(b: Builder, name: str, major: Operand, minor: Operand) -> tuple[Operand, Operand, Term | None]:
    """The row and the column of each element of the data, and whether it is an entry: there may be room to spare."""
    major, minor = cast(b, major, INT64), cast(b, minor, INT64)
    if name == "coo":
        return major, minor, None
    (count,), lines = minor.shape, major.shape[0] - 1
    ends = indexing.take_span(b, major, 0, Span(1, lines))
    zeros, ones = movement.full(b, ArrayType(INT64, (count + 1,)), 0), movement.full(b, ends.type, 1)
    marks = b.emit(indexing.scatter, zeros, ones, ends, axes=(0,), combine="add")
    line = b.emit(reduction.accumulate, indexing.take_span(b, marks, 0, Span(0, count)), combine="add", axis=0)
    is_entry = Term(b, line).less(Term(b, movement.broadcast_to(b, b.emit(movement.count, size=lines), (count,))))
    return (line, minor, is_entry) if name == "csr" else (minor, line, is_entry)


def by_scatter(b: Builder, xs: Sequence[Operand], name: str, size: Size) -> Operand:
    """The product, made of other primitives. The data may have more axes, which are then the next of `x`."""
    data, major, minor, x = xs
    rows, columns, is_entry = coordinates(b, name, major, minor)
    picked = _rows_at(b, x, columns)
    terms = b.emit(elementwise.product, movement.spread(b, data, picked.shape), picked)
    if is_entry:
        terms = b.emit(elementwise.select, movement.spread(b, is_entry.value, terms.shape), terms, Constant(0, x.dtype))
    zeros = movement.full(b, ArrayType(x.dtype, (size, *x.shape[1:])), 0)
    return b.emit(indexing.scatter, zeros, terms, rows, axes=(0,), combine="add")


sparse_product = SparseProduct("sparse_product")
