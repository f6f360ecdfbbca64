"""The solve of a sparse system, by SciPy's SuperLU at run time."""

import importlib
from collections.abc import Callable, Sequence

import numpy as np

from fusetrace.ir.builder import Builder, build
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.foreign.numpy_calls import NumPyCall, NumPyParams
from fusetrace.ir.graph import Addend, Flags, Operand, Operands, Tangents
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.ops.sparse import MAPPED_INDICES, sparse_product
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import Array, ArrayType, is_half, is_inexact

_OPPOSITE = {"plain": "transposed", "transposed": "plain"}
Solver = Callable[[Array, str], Array]


class SparseSolve(NumPyCall):
    """`x` with `a @ x = b`, or `a.T @ x = b` if its `name` is "transposed". `a` is `(data, row, col)`.

    A singular matrix gives NaN, as in SciPy. The latest factors are kept, since a time step or a derivative needs them
    again.
    """

    _latest: tuple[Sequence[Array], int, Solver | None] = (), 0, None

    def infer_call(self, data: Operand, rows: Operand, columns: Operand, b: Operand, name: str) -> list[ArrayType]:
        self.require(name in _OPPOSITE and is_inexact(data.dtype) and not is_half(data.dtype), "takes other data")
        self.require(len(b.shape) == 2, "takes columns")
        return [sparse_product.infer(data, rows, columns, b, "coo", b.shape[0])]

    def run(self, arrays: Sequence[Array], types: Sequence[ArrayType], params: NumPyParams) -> Array:
        *matrix, b = arrays
        known, size, solver = self._latest
        is_same = size == len(b) and all(x.dtype == y.dtype and np.array_equal(x, y) for x, y in zip(known, matrix))
        if not (known and is_same):
            solver = _factored(len(b), *matrix)
            self._latest = [x.copy() for x in matrix], len(b), solver
        return solver(b, "N" if params.name == "plain" else "T") if solver else np.full_like(b, np.nan)

    def describe(self, params: NumPyParams) -> str:
        return "scipy.sparse.linalg.spsolve"

    def jvp(self, b: Builder, xs: Operands, ts: Tangents, results: Operands, name: str) -> Tangents:
        (data, rows, columns, sides), change = xs, ts[3]
        if ts[0]:
            indices = (rows, columns) if name == "plain" else (columns, rows)
            moved = b.emit(sparse_product, ts[0], *indices, results[0], name="coo", size=sides.shape[0])
            change = b.emit(elementwise.subtract, change, moved) if change else b.emit(elementwise.negative, moved)
        return [change and b.apply(self, [data, rows, columns, change], NumPyParams(name=name))[0]]

    def transpose(self, b: Builder, ct: Operand, xs: Operands, linear: Flags, name: str) -> list[Addend]:
        if linear[0]:
            return [None] * 4
        return [None, None, None, *b.apply(self, [*xs[:3], ct], NumPyParams(name=_OPPOSITE[name]))]

    def batch(self, b: Builder, count: Size, xs: Operands, batched: Flags, name: str) -> tuple[Operands, Flags]:
        (data, rows, columns, sides), params = xs, NumPyParams(name=name)
        if batched[1] or batched[2]:
            raise InvalidValueError(MAPPED_INDICES, b.source)
        sides = movement.with_batch(b, count, sides, batched[3])
        if not batched[0]:  # one factorization, for more columns
            moved = movement.move_axis(b, sides, 0, 1)
            wide = movement.reshape_to(b, moved, (moved.shape[0], count * moved.shape[2]))
            (x,) = b.apply(self, [data, rows, columns, wide], params)
            return [movement.move_axis(b, movement.reshape_to(b, x, moved.shape), 1, 0)], [True]
        types = [rows.type, columns.type, *[ArrayType(x.dtype, x.shape[1:]) for x in (data, sides)]]
        body = build("spsolve", types, lambda inner, ys: inner.apply(self, [ys[2], ys[0], ys[1], ys[3]], params))
        loop = ScanParams(body=body, length=count, reverse=False, constants=2, carries=0)
        return b.apply(scan, [rows, columns, data, sides], loop), [True]


def _factored(size: int, data: Array, rows: Array, columns: Array) -> Solver | None:
    matrix = importlib.import_module("scipy.sparse").csc_array((data, (rows, columns)), (size, size))
    try:
        solver: Solver = importlib.import_module("scipy.sparse.linalg").splu(matrix).solve
    except RuntimeError:  # "Factor is exactly singular"
        return None
    return solver


sparse_solve = SparseSolve("sparse_solve")
