"""Writes out the solves, inverses and determinants of small matrices, which then fuse and need no call.

It is LU with partial pivoting, on one value for each element, and with `select` for the swaps. So a stack of matrices
runs in vectors. A matrix that is nearly singular or not finite still goes to LAPACK, which thereby decides what raises:

    %x = linalg(%a, %b, name='solve')      =>      %x, %regular = ...       arithmetic on a[0, 0], a[0, 1] and so on
                                                   %y = cond(%regular) { %x } else { linalg(%a, %b, name='solve') }
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from fusetrace.ir.builder import Builder, build, types_of
from fusetrace.ir.foreign.linalg import LinalgParams, linalg
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, map_regions
from fusetrace.ir.ops import elementwise, indexing, movement, reduction
from fusetrace.ir.ops.elementwise import Term, cast
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.types import FLOAT64

_LARGEST = 4
_LEAST_PIVOT = 2.0**-30  # relative to the largest element
_MAGNITUDE = 2.0**200  # of that element or its reciprocal, so that no determinant leaves the range of floats


def write_out_small_matrices(graph: Graph) -> Graph:
    """`graph`, with arithmetic in front of each call of LAPACK that it can spare."""
    return _Writer().rebuild(graph) if any(map(_is_small, graph.walk())) else graph


def _is_small(op: Op) -> bool:
    if not (isinstance(op.params, LinalgParams) and op.params.name in _FUNCTIONS):
        return False
    return isinstance(op.params.size, int) and 0 < op.params.size <= _LARGEST and op.operands[0].dtype.kind == "f"


class _Writer(Builder):
    def replay(self, op: Op, operands: Operands) -> Operands:
        if not _is_small(op):
            return self.apply(op.primitive, operands, map_regions(op.params, write_out_small_matrices))
        wide = [cast(self, x, FLOAT64) for x in operands]  # as NumPy computes
        factors = _Factors(self, wide[0])
        made = _FUNCTIONS[LinalgParams.of(op).name](factors, *wide[1:])
        inputs = [*operands, *[cast(self, x, operands[0].dtype) for x in made]]
        keeping = build("regular", types_of(inputs), lambda _, xs: xs[len(operands) :])
        calling = build("lapack", types_of(inputs), functools.partial(_call, op))
        return self.apply(cond, [factors.are_regular(), *inputs], CondParams(if_true=keeping, if_false=calling))


def _call(op: Op, b: Builder, xs: Operands) -> Operands:
    b.source = op.source
    return b.apply(linalg, xs[: len(op.operands)], op.params)


class _Factors:
    """The LU factors of a stack of matrices. Each `Term` has the shape of the stack."""

    def __init__(self, b: Builder, a: Operand) -> None:
        self.b, self.lead, self.size = b, a.shape[:-2], int(a.shape[-1])
        rows = [
            [Term(b, b.emit(indexing.slice_, a, window=(*indexing.whole(self.lead), i, j))) for j in range(self.size)]
            for i in range(self.size)
        ]
        self.largest = functools.reduce(lambda x, y: x.maximum(y), [x.absolute() for row in rows for x in row])
        self.swaps: list[tuple[int, int, Term]] = []
        for k in range(self.size):
            for i in range(k + 1, self.size):
                self.swaps.append((k, i, is_larger := rows[k][k].absolute().less(rows[i][k].absolute())))
                for j in range(self.size):
                    rows[k][j], rows[i][j] = _swapped(rows[k][j], rows[i][j], is_larger)
            for i in range(k + 1, self.size):
                rows[i][k] = rows[i][k].divide(rows[k][k])
                rows[i][k + 1 :] = [x - rows[i][k] * y for x, y in zip(rows[i][k + 1 :], rows[k][k + 1 :])]
        self.rows, self.pivots = rows, [rows[k][k] for k in range(self.size)]

    def are_regular(self) -> Operand:
        tests = [(self.largest * _LEAST_PIVOT).less(pivot.absolute()) for pivot in self.pivots]
        tests += [self.largest.less(_MAGNITUDE), self.largest.apply("less", 1 / _MAGNITUDE, self.largest)]
        each = functools.reduce(lambda x, y: x.bitwise_and(y), tests).value
        return self.b.emit(reduction.reduce, each, combine="minimum", axes=tuple(range(len(self.lead))))

    def solve(self, sides: Operand) -> Operand:
        b, axis, shape = self.b, len(self.lead), (*self.lead, sides.shape[-1])

        def spread(x: Term) -> Term:
            return Term(b, movement.spread(b, x.value, shape))

        x = [Term(b, indexing.take_span(b, sides, axis, i)) for i in range(self.size)]
        for k, i, is_larger in self.swaps:
            x[k], x[i] = _swapped(x[k], x[i], spread(is_larger))
        for i in range(self.size):
            x[i] = functools.reduce(operator.sub, [spread(self.rows[i][j]) * x[j] for j in range(i)], x[i])
        for i in reversed(range(self.size)):
            known = [spread(self.rows[i][j]) * x[j] for j in range(i + 1, self.size)]
            x[i] = functools.reduce(operator.sub, known, x[i]).divide(spread(self.pivots[i]))
        rows = [movement.reshape_to(b, row.value, (*self.lead, 1, shape[-1])) for row in x]
        return b.emit(indexing.concatenate, *rows, axis=axis)

    def inverse(self) -> Operand:
        identity = Constant(np.eye(self.size))
        return self.solve(movement.broadcast_to(self.b, identity, (*self.lead, *identity.shape)))

    def determinant(self) -> Term:
        result = functools.reduce(operator.mul, self.pivots)
        for _, _, is_larger in self.swaps:
            result = result.unless(is_larger, -result)
        return result

    def cofactors(self) -> Operand:
        transposed = movement.move_axis(self.b, self.inverse(), len(self.lead), len(self.lead) + 1)
        determinants = movement.spread(self.b, self.determinant().value, transposed.shape)
        return self.b.emit(elementwise.multiply, determinants, transposed)


def _swapped(x: Term, y: Term, condition: Term) -> tuple[Term, Term]:
    return x.unless(condition, y), y.unless(condition, x)


def _sign_and_logarithm(factors: _Factors) -> list[Operand]:
    determinant = factors.determinant()
    return [determinant.sign().value, determinant.absolute().log().value]


_FUNCTIONS: dict[str, Callable[..., Sequence[Operand]]] = {
    **dict.fromkeys(["solve", "solve_or_nan"], lambda factors, sides: [factors.solve(sides)]),
    **dict.fromkeys(["inv", "inv_or_nan"], lambda factors: [factors.inverse()]),
    "det": lambda factors: [factors.determinant().value],
    "det_gradient": lambda factors: [factors.cofactors()],
    "slogdet": _sign_and_logarithm,
}
