"""`c -= a @ b` for the blocks of a factorization, with the micro-kernel of every other matrix product.

Each task takes a block of `c`. It packs one panel of `b` at a time, negated, and runs down the rows of `a` where they
lie. A complex product is a real one of twice the width and depth, for which each element of `b` is packed as

     re  im
    -im  re
"""

from dataclasses import replace

from fusetrace.codegen.llvm.builder import VOID, Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector, target_of
from fusetrace.codegen.routines.language.numbers import Number, as_value, count_blocks, least, span, when
from fusetrace.codegen.routines.language.subroutines import on_threads, subroutine
from fusetrace.codegen.routines.linalg.vectors import clear, subtract_multiple
from fusetrace.codegen.routines.microkernel import Tile
from fusetrace.ir.types import FLOAT64

_PANEL_WORDS = 2048  # half of a first-level cache
_TASK_ROWS, _TASK_COLUMNS = 192, 96  # multiples of every tile's sides
_LEAST_SHARED = 2**18  # multiply-adds


@subroutine
def subtract_product(c: Matrix, a: Matrix, b: Matrix, threads: Val, is_upper: Val) -> None:
    """Only `b` may be transposed. If `c` `is_upper`, what lies below its diagonal may or may not be changed."""
    tasks = count_blocks(c.rows, _TASK_ROWS) * count_blocks(c.columns, _TASK_COLUMNS)
    is_small = c.rows * c.columns * a.columns < _LEAST_SHARED
    on_threads(is_small.select(1, threads), tasks, _block_of_product, c, a, b, is_upper)


def _block_of_product(task: Val, c: Matrix, a: Matrix, b: Matrix, is_upper: Val) -> None:
    f, parts = task.f, 2 if c.dtype.kind == "c" else 1
    tile = Tile.fitting(FLOAT64, _TASK_ROWS, _TASK_COLUMNS, target_of(f))
    width, depth = tile.columns // parts, _PANEL_WORDS // tile.columns // parts
    across = count_blocks(c.columns, _TASK_COLUMNS)
    top, left = task.binary("udiv", across) * _TASK_ROWS, task.binary("urem", across) * _TASK_COLUMNS
    panel = Matrix(f.stack(8 * _PANEL_WORDS), c.dtype, as_value(f, parts * depth), as_value(f, width), width)
    edge = Matrix(f.stack(8 * tile.rows * tile.columns), c.dtype, as_value(f, tile.rows), panel.columns, width)

    def multiply(sums: Matrix, rows: Matrix, resumes: int) -> None:
        strides = (as_value(f, x.row_stride) * parts for x in (sums, rows))
        pointers = sums.pointer, rows.pointer, panel.pointer
        f.call(tile.define(f.module), VOID, *pointers, *strides, rows.rows, rows.columns * parts, resumes)

    for k in span(0, a.columns, depth):
        terms = slice(k, least(a.columns, k + depth))
        for j in span(left, least(c.columns, left + _TASK_COLUMNS), width):
            end = least(c.columns, j + width)
            bottom = least(is_upper.select(least(c.rows, end), c.rows), top + _TASK_ROWS)
            with when(top < bottom):
                _pack(panel, b[terms, j:end], width)
            for i in span(top, bottom, tile.rows):
                strip = slice(i, least(bottom, i + tile.rows))
                sums, rows = c[strip, j:end], a[strip, terms]
                is_whole = sums.rows.eq(tile.rows) & sums.columns.eq(width)
                with when(is_whole):
                    multiply(sums, rows, 1)
                with when(~is_whole):
                    multiply(edge, rows, 0)
                    for row in span(0, sums.rows):
                        subtract_multiple(sums[row], sums[row].zero.filled(-1), edge[row])


def _pack(panel: Matrix, b: Matrix, width: int) -> None:
    """Fill the panel with `-b`, and with zeros beside it."""

    def put(k: Val, j: Val | int, x: Number) -> None:
        if x.im is None:
            panel[k].store(j, -x)
        else:
            panel[k * 2].store(j, -x)
            panel[k * 2 + 1].store(j, Number(x.im, -x.re))

    is_whole = b.columns.eq(width)
    with when(~is_whole):
        clear(replace(panel[0], length=b.rows * (width * (2 if b.dtype.kind == "c" else 1))))
    if isinstance(b.column_stride, int):
        with when(is_whole):
            for k in span(0, b.rows):
                put(k, 0, b[k].load(0, width))
    with when(~is_whole if isinstance(b.column_stride, int) else b.columns > 0):
        for j in span(0, b.columns):
            column: Vector = b.column(j)
            for k in span(0, b.rows):
                put(k, j, column[k])
