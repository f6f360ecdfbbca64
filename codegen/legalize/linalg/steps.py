"""The steps that linear algebra is made of, as calls of routines on stacks of float64 or complex128 matrices."""

import math
from collections.abc import Callable, Hashable, Sequence

from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.routines.calling import call
from fusetrace.codegen.routines.linalg import eigenvalues, elimination, reflections, singular_values
from fusetrace.codegen.routines.ufunc_loops import generalized_ufunc
from fusetrace.codegen.target import Target
from fusetrace.ir.builder import Builder
from fusetrace.ir.foreign.matrices import Matrix
from fusetrace.ir.graph import Constant, Operand, Operands
from fusetrace.ir.ops import elementwise, indexing, movement, reduction
from fusetrace.ir.ops.elementwise import Term, cast
from fusetrace.ir.sizes import Size, bounds_of, maximum
from fusetrace.ir.types import FLOAT64, INT64, ArrayType, DType

_SMALL = 32  # up to so many rows and columns, a routine needs no products and no threads
_MOST_ROTATED = 25  # LAPACK too finds the vectors of such a matrix by rotations, and has better ways for a larger one
_LAPACK = "numpy.linalg._umath_linalg."


class Steps:
    """Emits them for matrices like `model`, the lesser of whose sides is `size`."""

    def __init__(self, b: Builder, model: Operand, size: Size, target: Target) -> None:
        self.b, self.size, self.target = b, size, target
        self.dtype, self.lead, self.sides = model.dtype, model.shape[:-2], model.shape[-2:]
        self.is_large = not target.is_gpu and bounds_of(size)[1] > _SMALL

    def stack_of(self, *shape: Size, dtype: DType | None = None) -> ArrayType:
        """The type that has an array of this shape for each matrix."""
        return ArrayType(dtype or self.dtype, (*self.lead, *shape))

    def room(self, *shape: Size, dtype: DType | None = None) -> ArrayType:
        """The type of a scratch array."""
        return ArrayType(dtype or self.dtype, shape)

    def _call(
        self,
        function: Callable[..., None],
        operands: Operands,
        results: Sequence[ArrayType],
        work: Sequence[Size],
        scratch: Sequence[ArrayType] = (),
        **options: Hashable,
    ) -> Operands:
        """The product of `work` is about the number of multiply-adds."""
        cost = 500 + math.prod(map(estimate, work)) * self.dtype.itemsize // 4
        stacked, is_large = len(self.lead), self.is_large
        return call(
            self.b,
            function,
            operands,
            results,
            cost,
            options=options,
            stacked=stacked,
            scratch=scratch,
            is_large=is_large,
        )

    def transposed(self, a: Operand) -> Operand:
        """Each matrix."""
        return Matrix(self.b, a).T.value

    def factor_lu(self, a: Operand) -> Operands:
        """The factors in one matrix, and the row that each was exchanged with."""
        panel = self.room(elimination.PANEL if self.is_large else self.size, self.sides[0])
        results = [a.type, self.stack_of(self.size, dtype=INT64)]
        return self._call(elimination.factor_lu, [a], results, [*self.sides, self.size], [panel])

    def swap_rows(self, x: Operand, swaps: Operand, is_inverse: bool = False) -> Operand:
        """Make those exchanges, or undo them."""
        return self._call(elimination.swap_rows, [x, swaps], [x.type], x.shape[-2:], is_inverse=is_inverse)[0]

    def substitute(self, a: Operand, x: Operand, is_lower: bool, is_unit: bool = False) -> Operand:
        """Solve with one triangle of `a`."""
        work = self.size, *x.shape[-2:]
        return self._call(elimination.substitute, [a, x], [x.type], work, is_lower=is_lower, is_unit=is_unit)[0]

    def factor_cholesky(self, a: Operand) -> Operand:
        """Its diagonal has a 0 if `a` is not positive definite."""
        return self._call(elimination.factor_cholesky, [a], [a.type], [self.size] * 3)[0]

    def adjugate_of_upper(self, u: Operand) -> Operand:
        """`det(u) * inv(u)`."""
        return self._call(elimination.adjugate_of_upper, [u], [u.type], [self.size] * 3, [self.room(self.size)])[0]

    def solve_banded(self, band: Operand, x: Operand) -> Operands:
        """The solution, and the pivots."""
        rows, width = band.shape[-2:]
        results, work = [x.type, self.stack_of(rows)], [rows, width + 8, width + x.shape[-1]]
        return self._call(elimination.solve_banded, [band, x], results, work, [self.room(rows, width + width // 2)])

    def factor_qr(self, a: Operand, count: Size) -> Operands:
        """With `count` columns in `q`."""
        (rows, columns), block = a.shape[-2:], reflections.BLOCK
        blocks = self.room(rows + block + maximum(columns, count) if self.is_large else 0, block)
        scratch = [self.room(columns, rows), self.room(count, rows), self.room(self.size), blocks]
        results = [self.stack_of(rows, count), self.stack_of(count, columns)]
        return self._call(reflections.factor_qr, [a], results, [4, rows, columns + count, self.size], scratch)

    @property
    def prefers_lapack(self) -> bool:
        """Whether eigenvalues and singular values are best left to NumPy's."""
        return self.target.has_numpy and bounds_of(self.size)[1] > _MOST_ROTATED

    def lapack(self, name: str, a: Operand, results: Sequence[ArrayType]) -> Operands:
        """Whether it has converged, and the results."""
        flagged = [self.stack_of(dtype=INT64), *results]
        return self._call(generalized_ufunc, [a], flagged, [40, *self.sides, self.size], ufunc=_LAPACK + name)

    def eigh(self, a: Operand, has_vectors: bool, from_end: bool = False) -> Operands:
        """Whether it has converged, the values, and the vectors."""
        n = self.size
        wanted, values = n if has_vectors else 0, self.stack_of(n, dtype=FLOAT64)
        scratch = [self.room(n, n), self.room(n, wanted), self.room(n, dtype=FLOAT64), self.room(2, n)]
        results = [self.stack_of(dtype=INT64), values, self.stack_of(n, wanted)]
        return self._call(eigenvalues.eigh, [a], results, [40, n, n, n + 4], scratch, from_end=from_end)

    def svd(self, a: Operand, count: Size, is_adjoint: bool) -> Operands:
        """Whether it has converged, and `u.T`, `s` and `v.T` of a matrix that is not wide. `u` has `count` columns."""
        (m, n), has_vectors = a.shape[-2:], count != 0
        left, right = self.stack_of(count or n, m * has_vectors), self.stack_of(n, n * has_vectors)
        results = [self.stack_of(dtype=INT64), left, self.stack_of(n, dtype=FLOAT64), right]
        scratch = [self.room(n, m), self.room(n, n), self.room(n, dtype=FLOAT64), self.room(3, m)]
        return self._call(singular_values.svd, [a], results, [60, m, n, n + 4], scratch, is_adjoint=is_adjoint)

    def _over_pivots(self, combine: str, x: Term) -> Term:
        return Term(self.b, self.b.emit(reduction.reduce, x.value, combine=combine, axes=(0,)))

    def _pivots(self, a: Operand) -> Term:
        """The diagonals, along the first axis."""
        positions, axis = self.b.emit(movement.iota, size=self.size), len(self.lead)
        return Term(self.b, self.b.emit(indexing.gather, a, positions, positions, axes=(axis, axis + 1)))

    def has_zero_pivot(self, a: Operand) -> Term:
        """For each matrix."""
        return self._over_pivots("maximum", self._pivots(a).equal(0))

    def parity(self, swaps: Operand) -> Term:
        """The determinant of the exchanges."""
        moved = movement.move_axis(self.b, swaps, len(self.lead), 0)
        own = movement.spread(self.b, self.b.emit(movement.iota, size=self.size), moved.shape)
        signs = self.b.emit(
            elementwise.select, self.b.emit(elementwise.equal, moved, own), Constant(1.0), Constant(-1.0)
        )
        return Term(self.b, cast(self.b, self._over_pivots("multiply", Term(self.b, signs)).value, self.dtype))

    def sign_and_logarithm(self, lu: Operand, swaps: Operand) -> tuple[Term, Term]:
        """Of the determinant."""
        signs, logarithms = polar(self._pivots(lu))
        return self._over_pivots("multiply", signs) * self.parity(swaps), self._over_pivots("add", logarithms)

    def determinant(self, lu: Operand, swaps: Operand) -> Term:
        """By way of its logarithm, as in NumPy, since a product of the pivots could overflow on the way."""
        sign, logarithm = self.sign_and_logarithm(lu, swaps)
        return sign * Term(self.b, cast(self.b, logarithm.exp().value, self.dtype))


def magnitude(x: Term) -> Term:
    """Of a real or a complex number."""
    return x.modulus() if x.is_complex else x.absolute()


def polar(x: Term) -> tuple[Term, Term]:
    """`x / abs(x)`, which is 0 at 0, and `log(abs(x))`."""
    size = magnitude(x)
    if not x.is_complex:
        return x.sign(), size.log()
    divisor = size.unless(size.equal(0), 1)
    return x.real().divide(divisor).complex(x.imag().divide(divisor)), size.log()
