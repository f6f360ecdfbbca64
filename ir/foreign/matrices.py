"""Stacks of matrices with operators, for writing the derivatives of linear algebra."""

from __future__ import annotations

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import PRIMITIVES, Constant, Operand, Primitive
from fusetrace.ir.ops import elementwise, indexing, movement, reduction
from fusetrace.ir.ops.contraction import Labels, contract
from fusetrace.ir.sizes import Size


class Matrix:
    """An operand whose last two axes are rows and columns. A vector is one row, and a number is 1 by 1."""

    def __init__(self, b: Builder, value: Operand) -> None:
        self.b, self.value = b, value
        self.lead, (self.rows, self.columns) = value.shape[:-2], value.shape[-2:]
        self.is_complex = value.dtype.kind == "c"

    @staticmethod
    def of(b: Builder, x: Operand, stacked: int) -> Matrix:
        """A matrix, vector or number for each index of the first `stacked` axes."""
        return Matrix(b, movement.reshape_to(b, x, (*x.shape[:stacked], *(1, 1, *x.shape[stacked:])[-2:])))

    def _emit(self, primitive: Primitive, *operands: Operand, **params: object) -> Matrix:
        return Matrix(self.b, self.b.emit(primitive, *operands, **params))

    def _with(self, primitive: Primitive, other: Matrix) -> Matrix:
        """An elementwise primitive, for which one row or column is repeated, and a real operand made complex."""
        dtype = (self if self.is_complex else other).value.dtype
        shape = tuple(q if p == 1 else p for p, q in zip(self.value.shape, other.value.shape))
        operands = (elementwise.cast(self.b, x.value, dtype) for x in (self, other))
        return self._emit(primitive, *[movement.broadcast_to(self.b, x, shape) for x in operands])

    def _reduced(self, combine: str, *axes: int) -> Matrix:
        """A reduction of each matrix, whose rows are axis 0 and whose columns are axis 1."""
        stacked = len(self.lead)
        result = self.b.emit(reduction.reduce, self.value, combine=combine, axes=tuple(stacked + n for n in axes))
        return Matrix.of(self.b, result, stacked)

    def __add__(self, other: Matrix) -> Matrix:
        return self._with(elementwise.add, other)

    def __sub__(self, other: Matrix) -> Matrix:
        return self._with(elementwise.subtract, other)

    def __mul__(self, other: Matrix) -> Matrix:
        """Zero where either is, so that a vector that is not used adds no NaN."""
        return self._with(elementwise.scale, other)

    def times(self, other: Matrix) -> Matrix:
        """The plain product of the elements, for values and not derivatives."""
        return self._with(elementwise.multiply, other)

    def __neg__(self) -> Matrix:
        return self._emit(elementwise.negative, self.value)

    def __matmul__(self, other: Matrix) -> Matrix:
        *lead, i, j, k = range(len(self.lead) + 3)
        return self._emit(contract, self.value, other.value, labels=Labels((*lead, i, k), (*lead, k, j), (*lead, i, j)))

    def filled(self, number: float) -> Matrix:
        """As many of `number`."""
        return Matrix(self.b, movement.full(self.b, self.value.type, number))

    @property
    def eps(self) -> float:
        """The relative precision of the elements."""
        return float(np.finfo(self.value.dtype).eps)

    def reciprocal(self) -> Matrix:
        """Of each element."""
        return self._emit(elementwise.divide, Constant(1, self.value.dtype), self.value)

    def absolute(self) -> Matrix:
        """Of each element."""
        return self._emit(PRIMITIVES["modulus"] if self.is_complex else elementwise.absolute, self.value)

    def astype(self, model: Matrix) -> Matrix:
        """With the dtype of `model`."""
        return Matrix(self.b, elementwise.cast(self.b, self.value, model.value.dtype))

    def column_maxima(self) -> Matrix:
        """Of real elements, as one row."""
        return self._reduced("maximum", 0)

    def held(self) -> Matrix:
        """The same values, with no derivative."""
        return self._emit(elementwise.stop_gradient, self.value)

    def largest(self) -> Matrix:
        """Of all real elements."""
        return self._reduced("maximum", 0, 1)

    def nan_up_to(self, limit: Matrix) -> Matrix:
        """0 where a real element is greater than `limit`, and otherwise NaN."""
        zero, nan = (Constant(number, self.value.dtype) for number in (0, np.nan))
        return self._emit(elementwise.select, limit._with(elementwise.less, self).value, zero, nan)

    def with_derivative_of(self, other: Matrix) -> Matrix:
        """The same values, but with the derivative that `other` has."""
        return self._with(elementwise.graft, other)

    def reshaped(self, *shape: Size) -> Matrix:
        """The same elements, in a stack of this shape."""
        return Matrix(self.b, movement.reshape_to(self.b, self.value, shape))

    def repeated(self, count: Size) -> Matrix:
        """Each matrix so many times, along a new last axis of the stack."""
        single = self.reshaped(*self.lead, 1, self.rows, self.columns).value
        return Matrix(self.b, movement.broadcast_to(self.b, single, (*self.lead, count, self.rows, self.columns)))

    @property
    def T(self) -> Matrix:
        """The transpose."""
        return Matrix(self.b, movement.move_axis(self.b, self.value, len(self.lead), len(self.lead) + 1))

    @property
    def H(self) -> Matrix:
        """The conjugate transpose."""
        return self._emit(PRIMITIVES["conjugate"], self.T.value) if self.is_complex else self.T

    @property
    def real(self) -> Matrix:
        """The real part."""
        return self._emit(PRIMITIVES["real"], self.value) if self.is_complex else self

    @property
    def imag(self) -> Matrix:
        """The imaginary part of a complex matrix."""
        return self._emit(PRIMITIVES["imag"], self.value)

    def first_columns(self, count: Size) -> Matrix:
        """The first `count` columns."""
        return Matrix(self.b, indexing.take_span(self.b, self.value, len(self.lead) + 1, indexing.Span(0, count)))

    def later_columns(self, start: Size) -> Matrix:
        """The columns from `start` on."""
        span = indexing.Span(start, self.columns - start)
        return Matrix(self.b, indexing.take_span(self.b, self.value, len(self.lead) + 1, span))

    def beside(self, other: Matrix) -> Matrix:
        """These columns, and then those of `other`."""
        return self._emit(indexing.concatenate, self.value, other.value, axis=len(self.lead) + 1)

    def where(self, comparison: Primitive, otherwise: float = 0) -> Matrix:
        """The elements for which `comparison(column, row)` holds."""
        b, shape = self.b, self.value.shape
        row, column = (movement.positions_along(b, shape, len(self.lead) + axis) for axis in (0, 1))
        other = Constant(otherwise, self.value.dtype)
        return self._emit(elementwise.select, b.emit(comparison, column, row), self.value, other)

    def exceeds(self, other: Matrix) -> Matrix:
        """1 where a real element is greater than that of `other`, and otherwise 0."""
        flags = other._with(elementwise.less, self).value
        return Matrix(self.b, elementwise.cast(self.b, flags, self.value.dtype))

    def below(self) -> Matrix:
        """With zeros on the diagonal and above it."""
        return self.where(elementwise.less)

    def triangle(self, is_lower: bool, has_diagonal: bool = True) -> Matrix:
        """With zeros outside one triangle."""
        comparison = elementwise.less_equal if has_diagonal else elementwise.less
        return self.where(comparison) if is_lower else self.T.where(comparison).T

    def on_diagonal(self) -> Matrix:
        """With zeros off the diagonal."""
        return self.where(elementwise.equal)

    def column_sums(self) -> Matrix:
        """As one row."""
        return self._reduced("add", 0)

    def total(self) -> Matrix:
        """The sum of all elements."""
        return self.column_sums().T.column_sums()

    def hermitian(self) -> Matrix:
        """The matrix that LAPACK sees when it reads only the lower triangle."""
        return self.below() + self.below().H + self.real.on_diagonal()
