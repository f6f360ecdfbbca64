"""The innermost loop of a matrix product, which keeps a tile of sums in vector registers.

This is the micro-kernel of a BLIS-style GEMM. It is written straight in LLVM IR, since it must use nearly every
register. With AVX2, a float64 tile has 6 rows of 2 vectors:

    for k < terms:
      right[0], right[1] = panel[k, 0:4], panel[k, 4:8]
      for r < 6, unrolled:
        sums[r, 0] = fma(left[r, k], right[0], sums[r, 0])
        sums[r, 1] = fma(left[r, k], right[1], sums[r, 1])
"""

import math
from typing import NamedTuple

from fusetrace.codegen.llvm.builder import I64, PTR, VOID, Module, Type, Val
from fusetrace.codegen.llvm.math.conversions import register_type
from fusetrace.codegen.target import Target
from fusetrace.ir.types import DTYPE_NAMES, DType

_MOST_ROWS = 8  # each needs a pointer in an integer register
_MOST_VECTORS = 4
_UNROLLED_SUMS = 48  # the multiply-adds that hide a loop's own instructions; more would only slow compilation


class Tile(NamedTuple):
    """The routine `tile(sums, left, panel, sums_stride, row_stride, rows, terms, resumes)`.

    It multiplies `rows` rows of the left operand by a packed panel, and stores a whole tile of sums,
    or adds to it if `resumes` is not 0. Rows past the last repeat it, so an edge needs no other code.
    """

    dtype: DType
    rows: int
    vectors: int
    lanes: int
    term_stride: int = 1

    @property
    def columns(self) -> int:
        """The width of the tile, and of a panel."""
        return self.vectors * self.lanes

    @classmethod
    def fitting(cls, dtype: DType, m: int, n: int, target: Target, row: int = 0) -> "Tile":
        """The tile that covers an `m` by `n` result in the least time.

        If the right operand's columns are contiguous only `row` at a time, panels in step with that pack faster.
        """
        lanes = target.vector_bytes // dtype.itemsize

        def time(tile: Tile) -> float:
            # It takes about ten sums to keep two FMA units busy, and loads are not quite free.
            step = max(tile.rows * tile.vectors, 10) + tile.rows / 4 + tile.vectors / 2
            packing = 0 if row % tile.columns == 0 or tile.columns % row == 0 else 4 * tile.vectors
            return (math.ceil(m / tile.rows) * step + packing) * math.ceil(n / tile.columns)

        spare = 1 if target.has_fma else 2  # for the left element, and without FMA for a product
        tiles = []
        for vectors in range(1, min(target.vector_registers // 5, _MOST_VECTORS) + 1):
            # The registers hold the sums, and one more row of vectors for the panel.
            most_rows = min((target.vector_registers - spare) // vectors - 1, _MOST_ROWS)
            strips = math.ceil(m / most_rows)
            tiles.append(cls(dtype, math.ceil(m / strips), vectors, lanes))  # strips of nearly equal height
        return min(tiles, key=time)

    def __str__(self) -> str:
        return f"tile_{DTYPE_NAMES[self.dtype]}_{self.rows}x{self.columns}_{self.term_stride}".replace("-", "minus")

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if str(self) not in module.functions:
            f = module.function(str(self), VOID, [PTR] * 3 + [I64] * 5)
            self._write(*f.params)
            f.ret()
        return str(self)

    def _write(self, sums: Val, left: Val, panel: Val, *sizes: Val) -> None:
        sums_stride, row_stride, rows, terms, resumes = sizes
        f, element = sums.f, register_type(self.dtype)
        vector = Type(element.name, self.lanes)
        starts = [left.at((rows - 1).intrinsic("smin", r) * row_stride, element) for r in range(self.rows)]
        totals = [[f.variable(f.constant(vector, 0)) for _ in range(self.vectors)] for _ in starts]

        def add_term(k: Val, offset: int) -> None:
            packed = panel.at(k * self.columns, element).at(offset * self.columns, element)
            rights = [packed.at(v * self.lanes, element).load(vector) for v in range(self.vectors)]
            for start, row in zip(starts, totals):
                factor = start.at(k * self.term_stride, element).at(offset * self.term_stride, element).load(element)
                for right, total in zip(rights, row):
                    total.set(right.fma(factor, total.get()))

        copies = 4 if 4 * self.rows * self.vectors <= _UNROLLED_SUMS else 2
        unrolled = terms & -copies  # rounded down to a multiple
        with f.count(0, unrolled, copies) as k:
            for offset in range(copies):
                add_term(k, offset)
        with f.count(unrolled, terms) as k:
            add_term(k, 0)

        places = [
            (sums.at(sums_stride * r, element).at(v * self.lanes, element), total)
            for r, row in enumerate(totals)
            for v, total in enumerate(row)
        ]
        with f.when(resumes.ne(0)):
            for place, total in places:
                total.set(total.get() + place.load(vector))
        for place, total in places:
            place.store(total.get())
