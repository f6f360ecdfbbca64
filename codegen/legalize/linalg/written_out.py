"""The steps for tiny matrices, on one value for each element and with `select` for the choice of pivots.

That is elementwise arithmetic, so it fuses with what is around it, and a stack of matrices runs in vectors.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from fusetrace.codegen.legalize.linalg.steps import Steps, magnitude, polar
from fusetrace.codegen.target import Target
from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Operand, Operands
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.ops.elementwise import Term, cast
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import INT64

LARGEST = {"f": 4, "c": 2}  # by the kind of dtype; more would be slow to compile


class WrittenOut(Steps):
    """A `Term` has the shape of the stack. In a right-hand side it is a row, and has one more axis."""

    def __init__(self, b: Builder, model: Operand, size: Size, target: Target) -> None:
        super().__init__(b, model, size, target)
        self.pieces: dict[Operand, list[Operand]] = {}  # of each array that was joined here

    def _join(self, pieces: Sequence[Operand]) -> Operand:
        """Along a new axis after those of the stack."""
        axis = len(self.lead)
        slabs = [movement.reshape_to(self.b, x, (*self.lead, 1, *x.shape[axis:])) for x in pieces]
        self.pieces[joined := self.b.emit(indexing.concatenate, *slabs, axis=axis)] = list(pieces)
        return joined

    def _split(self, x: Operand) -> list[Term]:
        axis = len(self.lead)
        pieces = self.pieces.get(x) or [indexing.take_span(self.b, x, axis, i) for i in range(int(x.shape[axis]))]
        return [Term(self.b, piece) for piece in pieces]

    def _vector(self, terms: Iterable[Term]) -> Operand:
        return self._join([x.value for x in terms])

    def _matrix(self, rows: Iterable[Iterable[Term]]) -> Operand:
        return self._join([*map(self._vector, rows)])

    def _elements(self, a: Operand) -> list[list[Term]]:
        return [self._split(row.value) for row in self._split(a)]

    def _constant(self, value: float) -> Term:
        return Term(self.b, movement.full(self.b, self.stack_of(), value))

    def _widened(self, x: Term) -> Term:
        return Term(self.b, cast(self.b, x.value, self.dtype))

    def _along(self, x: Term, row: Term) -> Term:
        return Term(self.b, movement.spread(self.b, x.value, row.value.shape))

    def _diagonal(self, a: Operand) -> list[Term]:
        return [row[k] for k, row in enumerate(self._elements(a))]

    def transposed(self, a: Operand) -> Operand:
        return self._matrix(zip(*self._elements(a)))

    def factor_lu(self, a: Operand) -> Operands:
        rows, swaps = self._elements(a), []
        for k in range(int(self.size)):
            chosen, most = Term(self.b, movement.full(self.b, self.stack_of(dtype=INT64), k)), _taxicab(rows[k][k])
            for i in range(k + 1, len(rows)):
                is_larger = most.less(size := _taxicab(rows[i][k]))
                chosen, most = chosen.unless(is_larger, i), most.unless(is_larger, size)
            swaps.append(chosen)
            for i in range(k + 1, len(rows)):
                for j in range(len(rows[k])):
                    rows[k][j], rows[i][j] = _swapped(rows[k][j], rows[i][j], chosen.equal(i))
            pivot = rows[k][k].unless(rows[k][k].equal(0), 1)
            for row in rows[k + 1 :]:
                row[k] = row[k].divide(pivot)
                row[k + 1 :] = [x - row[k] * y for x, y in zip(row[k + 1 :], rows[k][k + 1 :])]
        return [self._matrix(rows), self._vector(swaps)]

    def swap_rows(self, x: Operand, swaps: Operand, is_inverse: bool = False) -> Operand:
        if swaps not in self.pieces:  # the user's may exchange a row with an earlier one
            return super().swap_rows(x, swaps, is_inverse)
        rows, chosen = self._split(x), self._split(swaps)
        for k in range(len(chosen))[:: -1 if is_inverse else 1]:
            for i in range(k + 1, len(rows)):
                rows[k], rows[i] = _swapped(rows[k], rows[i], self._along(chosen[k].equal(i), rows[k]))
        return self._vector(rows)

    def substitute(self, a: Operand, x: Operand, is_lower: bool, is_unit: bool = False) -> Operand:
        triangle, rows = self._elements(a), self._split(x)
        order = range(len(rows))[:: 1 if is_lower else -1]
        for count, i in enumerate(order):
            for j in order[:count]:
                rows[i] -= self._along(triangle[i][j], rows[j]) * rows[j]
            rows[i] = rows[i] if is_unit else rows[i].divide(self._along(triangle[i][i], rows[i]))
        return self._vector(rows)

    def factor_cholesky(self, a: Operand) -> Operand:
        rows = self._elements(a)
        for i, row in enumerate(rows):
            for j in range(i + 1):
                rest = functools.reduce(operator.sub, [x * _conj(y) for x, y in zip(row[:j], rows[j])], row[j])
                row[j] = rest.divide(rows[j][j]) if j < i else self._widened(_real(rest).maximum(0).sqrt())
            row[i + 1 :] = [self._constant(0)] * (len(row) - i - 1)
        return self._matrix(rows)

    def adjugate_of_upper(self, u: Operand) -> Operand:
        rows, pivots, zero, one = self._elements(u), self._diagonal(u), self._constant(0), self._constant(1)
        size = len(rows)
        scaled = [[one if i == j else zero for j in range(size)] for i in range(size)]
        for i, j in itertools.product(reversed(range(size)), range(size)):
            for k in range(i + 1, j + 1):
                scaled[i][j] -= _product([rows[i][k], *pivots[i + 1 : k], scaled[k][j]])
        return self._matrix(
            [_product([x, *pivots[:i], *pivots[j + 1 :]]) if i <= j else x for j, x in enumerate(row)]
            for i, row in enumerate(scaled)
        )

    def factor_qr(self, a: Operand, count: Size) -> Operands:
        columns = [list(column) for column in zip(*self._elements(a))]
        height, reflections = len(columns[0]), []
        for k in range(int(self.size)):
            first, *rest = columns[k][k:]
            others = [*map(magnitude, rest), *([first.imag().absolute()] if first.is_complex else [])]
            if not others:
                break
            beside = functools.reduce(lambda x, y: x.hypot(y), others)
            is_done, image = beside.equal(0), self._widened(-_real(first).hypot(beside).copysign(_real(first)))
            tau = (image - first).divide(image).unless(is_done, 0)
            v = [x.divide((first - image).unless(is_done, 1)) for x in rest]
            columns[k][k:] = [image.unless(is_done, first), *[self._constant(0)] * len(rest)]
            for column in columns[k + 1 :]:
                column[k:] = _reflected(column[k:], v, _conj(tau))
            reflections.append((k, v, tau))
        basis = [[self._constant(i == j) for i in range(height)] for j in range(int(count))]
        for k, v, tau in reversed(reflections):
            for column in basis[k:]:
                column[k:] = _reflected(column[k:], v, tau)
        return [self._matrix(zip(*basis)), self._matrix(list(zip(*columns))[: int(count)])]

    def has_zero_pivot(self, a: Operand) -> Term:
        return functools.reduce(lambda x, y: x.bitwise_or(y), [x.equal(0) for x in self._diagonal(a)])

    def parity(self, swaps: Operand) -> Term:
        sign = self._constant(1)
        for k, chosen in enumerate(self._split(swaps)[:-1]):
            sign = sign.unless(chosen.not_equal(k), -sign)
        return sign

    def sign_and_logarithm(self, lu: Operand, swaps: Operand) -> tuple[Term, Term]:
        signs, logarithms = zip(*map(polar, self._diagonal(lu)))
        return _product([self.parity(swaps), *signs]), functools.reduce(operator.add, logarithms)

    def determinant(self, lu: Operand, swaps: Operand) -> Term:
        """The largest pivot is multiplied by the smallest first, so that nothing overflows unless the result does."""
        x = self._diagonal(lu)
        if len(x) > 2:
            for i, j in [(0, j) for j in range(1, len(x))] + [(j, 1) for j in range(2, len(x))]:
                x[i], x[j] = _swapped(x[i], x[j], _taxicab(x[i]).less(_taxicab(x[j])))
            x = [x[0] * x[1], _product(x[2:])]
        return (_product(x) * self.parity(swaps)).unless(self.has_zero_pivot(lu), 0)


def _swapped(x: Term, y: Term, condition: Term) -> tuple[Term, Term]:
    return x.unless(condition, y), y.unless(condition, x)


def _product(factors: Iterable[Term]) -> Term:
    return functools.reduce(operator.mul, factors)


def _conj(x: Term) -> Term:
    return x.conjugate() if x.is_complex else x


def _real(x: Term) -> Term:
    return x.real() if x.is_complex else x


def _taxicab(x: Term) -> Term:
    return x.real().absolute() + x.imag().absolute() if x.is_complex else x.absolute()


def _reflected(column: Sequence[Term], v: Sequence[Term], tau: Term) -> list[Term]:
    """`(I - tau * v * v^H) @ column`, where `v` is given without its leading 1."""
    first, *rest = column
    factor = tau * functools.reduce(operator.add, [_conj(y) * x for x, y in zip(rest, v)], first)
    return [first - factor, *[x - factor * y for x, y in zip(rest, v)]]
