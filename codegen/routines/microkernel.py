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

from fusetrace.codegen.llvm.addressing import prefetch
from fusetrace.codegen.llvm.builder import I64, PTR, VOID, Module, Type, Val
from fusetrace.codegen.llvm.math.conversions import register_type
from fusetrace.codegen.target import Target
from fusetrace.ir.types import DType, dtype_name

_MOST_ROWS = 8  # each needs a pointer in an integer register
_MOST_VECTORS = 4
_UNROLLED_SUMS = 48  # the multiply-adds that hide a loop's own instructions; more would only slow compilation


class Tile(NamedTuple):
    """The routine `tile(sums, left, panel, sums_stride, row_stride, rows, terms, resumes)`.

    It multiplies `rows` rows of the left operand by a packed panel, and stores a whole tile of sums,
    or adds to it if `resumes` is not 0. Rows past the last repeat it, so an edge needs no other code.

    One that `prefetches` also takes an address after the panel, and a number of bytes last. With each term it asks for
    memory that much further on from that address.
    """

    dtype: DType
    rows: int
    vectors: int
    lanes: int
    term_stride: int = 1
    prefetches: bool = False

    @property
    def columns(self) -> int:
        """The width of the tile, and of a panel."""
        return self.vectors * self.lanes

    @staticmethod
    def widths(dtype: DType, target: Target) -> list[int]:
        """The numbers of columns that a tile can have."""
        most = min(target.vector_registers // 5, _MOST_VECTORS)
        return [vectors * target.vector_bytes // dtype.itemsize for vectors in range(1, most + 1)]

    @classmethod
    def fitting(cls, dtype: DType, m: int, n: int, target: Target, row: int = 0, columns: int = 0) -> "Tile":
        """The tile that covers an `m` by `n` result in the least time, with this many `columns` unless that is 0.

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
        for vectors in [width // lanes for width in ([columns] if columns else cls.widths(dtype, target))]:
            # The registers hold the sums, and one more row of vectors for the panel.
            most_rows = min((target.vector_registers - spare) // vectors - 1, _MOST_ROWS)
            strips = math.ceil(m / most_rows)
            tiles.append(cls(dtype, math.ceil(m / strips), vectors, lanes))  # strips of nearly equal height
        return min(tiles, key=time)

    def __str__(self) -> str:
        name = f"tile_{dtype_name(self.dtype)}_{self.rows}x{self.columns}_{self.term_stride}".replace("-", "minus")
        return f"{name}_ahead" if self.prefetches else name

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if str(self) not in module.functions:
            pointers = 4 if self.prefetches else 3
            f = module.function(str(self), VOID, [PTR] * pointers + [I64] * (pointers + 2))
            self._write(f.params[:pointers], f.params[pointers:])
            f.ret()
        return str(self)

    def _write(self, pointers: list[Val], sizes: list[Val]) -> None:
        (sums, left, panel), (sums_stride, row_stride, rows, terms, resumes) = pointers[:3], sizes[:5]
        f, element = sums.f, register_type(self.dtype)
        vector = Type(element.name, self.lanes)
        starts = [left.at((rows - 1).intrinsic("smin", r) * row_stride, element) for r in range(self.rows)]
        totals = [[f.variable(f.constant(vector, 0)) for _ in range(self.vectors)] for _ in starts]

        def add_term(k: Val, offset: int) -> None:
            if self.prefetches:
                prefetch(pointers[-1].at(k * sizes[-1]).at(sizes[-1] * offset), is_near=False)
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

        self.store([[total.get() for total in row] for row in totals], sums, sums_stride, resumes)

    def store(self, totals: list[list[Val]], sums: Val, sums_stride: Val, resumes: Val) -> None:
        """Write the vectors of each row to the tile of `sums`, or add them to it."""
        f, element = sums.f, register_type(self.dtype)
        places = [
            (sums.at(sums_stride * r, element).at(v * self.lanes, element), f.variable(total))
            for r, row in enumerate(totals)
            for v, total in enumerate(row)
        ]
        with f.when(resumes.ne(0)):
            for place, total in places:
                total.set(total.get() + place.load(total.type))
        for place, total in places:
            place.store(total.get())


class DotTile(NamedTuple):
    """The same sums as `tile` gives, from a right operand that is not packed, and whose terms are contiguous.

    The routine takes the tile's pointers and sizes, with the operand's first column for the panel, and then that
    operand's stride and its number of columns. Its vectors run along the terms, of which it needs whole vectors, so
    each sum has a vector of its own and ends in adding up the lanes. That costs less than packing, if the rows are few.
    """

    tile: Tile

    def __str__(self) -> str:
        return f"dot_{self.tile}"

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if str(self) not in module.functions:
            pointers = 4 if self.tile.prefetches else 3
            f = module.function(str(self), VOID, [PTR] * pointers + [I64] * (pointers + 4))
            self._write(f.params[:pointers], f.params[pointers:])
            f.ret()
        return str(self)

    def _write(self, pointers: list[Val], sizes: list[Val]) -> None:
        (sums, left, right), (sums_stride, row_stride, rows, terms, resumes) = pointers[:3], sizes[:5]
        tile, f, element, (column_stride, columns) = self.tile, sums.f, register_type(self.tile.dtype), sizes[-2:]
        vector = Type(element.name, tile.lanes)
        starts = [left.at((rows - 1).intrinsic("smin", r) * row_stride, element) for r in range(tile.rows)]
        waiting = f.stack(tile.rows * tile.columns * tile.lanes * tile.dtype.itemsize)  # by row, and then by column
        hint = f.variable(pointers[-1])
        with f.count(0, tile.columns, tile.vectors) as first:
            numbers = [(first + n).intrinsic("smin", columns - 1) for n in range(tile.vectors)]
            totals = [[f.variable(f.constant(vector, 0)) for _ in numbers] for _ in starts]
            with f.count(0, terms, tile.lanes) as k:
                if tile.prefetches:
                    prefetch(hint.get(), is_near=False)
                    hint.set(hint.get().at(sizes[5]))
                rights = [right.at(n * column_stride, element).at(k, element).load(vector) for n in numbers]
                for start, row in zip(starts, totals):
                    factor = start.at(k, element).load(vector)
                    for column, total in zip(rights, row):
                        total.set(column.fma(factor, total.get()))
            for r, row in enumerate(totals):
                for n, total in enumerate(row):
                    waiting.at(first, vector).at(r * tile.columns + n, vector).store(total.get())
        with f.count(0, tile.rows) as row_number:
            parts = [
                waiting.at(row_number * tile.columns, vector).at(n, vector).load(vector) for n in range(tile.columns)
            ]
            folded = [_sums_of_lanes(parts[n : n + tile.lanes]) for n in range(0, tile.columns, tile.lanes)]
            tile.store([folded], sums.at(sums_stride * row_number, element), sums_stride, resumes)


def _sums_of_lanes(vectors: list[Val]) -> Val:
    """The vector whose lane `n` is the sum of the lanes of `vectors[n]`. Each round adds neighbouring lanes."""
    evens, odds = (range(first, 2 * len(vectors), 2) for first in (0, 1))
    while len(vectors) > 1:
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
