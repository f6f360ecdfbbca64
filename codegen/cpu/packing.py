"""Copies blocks of a tiled product's operands into the order that its micro-kernel reads.

`gemm.py` explains the words: panel, strip, tile and term.

Packing goes through an operand's index expressions and its prologue, so views and narrow weights cost no further copy:

    panels[panel, kk, nn] = convert(w[8*panel + nn, kk]) * scales[8*panel + nn]
"""

import math
from typing import Literal

from fusetrace.codegen.cpu.parts import Part, in_one_step
from fusetrace.codegen.cpu.transposing import TransposingPack
from fusetrace.codegen.loop_ir.loops import (
    Address,
    Body,
    Buffer,
    Call,
    Counter,
    Loop,
    Prefetch,
    Store,
    counter,
    enclose,
    if_positive,
    whole_loop,
)
from fusetrace.codegen.loop_ir.products import Factor, TiledProduct
from fusetrace.codegen.loop_ir.traversal import sizes_of
from fusetrace.codegen.routines.microkernel import Tile
from fusetrace.ir.graph import Constant
from fusetrace.ir.sizes import Binary, Size, atoms_of, stride_of
from fusetrace.ir.types import ArrayType

DEPTHS = (1024, 512, 256, 128, 64)  # a longer run of sums would lose accuracy
PACK_COST = 6  # of an element, in multiply-adds
_ROWS_AHEAD = 8  # how far packing prefetches
_PACKED_STRIPS = 8  # the strips of the left operand that are packed together, to use whole cache lines


def _positions(operand: Factor) -> list[Size]:
    return [size for statement in operand.body for size in sizes_of(statement)]


def block_terms(of: TiledProduct) -> int:
    """How many terms a prologue takes as one block, with one scale: 32, if it has an index `k // 32`. Else 1."""
    positions = [p for operand in (of.left, of.right) if operand.has_prologue for p in _positions(operand)]
    divisions = [atom for p in positions for atom in atoms_of(p) if isinstance(atom, Binary) and atom.operator != "min"]
    terms = math.lcm(*[x.b for x in divisions if isinstance(x.b, int) and of.summed[-1] in x.symbols])
    return terms if terms <= DEPTHS[2] and of.sides[2] % terms == 0 else 1


class Packing:
    """Writes the copies for one product, in blocks of `depth` terms."""

    def __init__(self, of: TiledProduct, tile: Tile, depth: int) -> None:
        self.of, self.tile, self.depth, self.dtype = of, tile, depth, of.result.dtype
        self.m, self.n, self.k = of.sides
        self.block_terms = block_terms(of)

    def ahead(self, operand: Factor, m: Size = 0, n: Size = 0, k: Size = 0) -> list[Prefetch]:
        """A hint for a later term, if the operand's rows run across the terms."""
        *across, term_stride = self.of.strides(operand)
        is_useful = 1 in across and term_stride is not None
        return [Prefetch(*self.of.read(operand, m, n, k + _ROWS_AHEAD).address)] if is_useful else []

    def left_batch(self) -> list[Counter]:
        """The batch axes along which the left operand varies. It is packed only once for the others."""
        return [c for c in self.of.batch if any(stride_of(p, c) != 0 for p in _positions(self.of.left))]

    def packed_index(self, strip: Part, k: Size, row: Size) -> tuple[Size, ...]:
        return (*[c.size for c in self.left_batch()], strip.start // self.tile.rows, k, row)

    def pack_left(self, packed: Buffer) -> tuple[list[Loop], Body]:
        """The tasks that copy the left operand to `packed[strip, term, row]`, the order that the micro-kernel reads."""
        blocks, block = Part(0, self.m, self.m).cut("mb", _PACKED_STRIPS * self.tile.rows)
        term_blocks, run = Part(0, self.k, self.k).cut("kb", DEPTHS[0])
        terms, k = run.each("kk")
        strips, strip = block.cut("strip", self.tile.rows)
        rows, m = strip.each("mm")
        element = self.of.read(self.of.left, m=m, k=k)
        store = Store(packed, self.packed_index(strip, k, m - strip.start), element.value)
        hints = self.ahead(self.of.left, m=m, k=k)
        body = enclose([terms, strips, in_one_step(rows, self.m)], [*hints, *element.body, store])
        return [*map(whole_loop, self.left_batch()), blocks, term_blocks], body

    def widen(self, side: Literal["m", "n"], rows: Part, terms: Part) -> tuple[Body, Address]:
        """Run a prologue along the terms of some `rows` of the left operand, or columns of the right, into a buffer."""
        operand = self.of.left if side == "m" else self.of.right
        wide = Buffer(ArrayType(self.dtype, (rows.limit, self.depth)), "local")
        (row_loop, row), (term_loop, k) = rows.each(2 * side), terms.each("kk")
        headers = [row_loop, term_loop]
        if self.block_terms > 1 and self.depth % self.block_terms == 0:  # a loop for each block saves the divisions
            blocks, block = terms.cut("k0", self.block_terms)
            term_loop, k = block.each("k1")
            headers = [row_loop, blocks, term_loop]
        element = self.of.read(operand, k=k, **{side: row})
        store = Store(wide, (row - rows.start, k - terms.start), element.value)
        return enclose(headers, [*element.body, store]), Address(wide, (0, 0))

    def pack_right(self, panels: Buffer, columns: Part, terms: Part) -> Body:
        """Copy a block of the right operand to `panels[panel, term, column]`."""
        term_loop, k = terms.each("kk")
        panel_loop, panel = columns.cut("panel", self.tile.columns)
        _, column_stride, term_stride = self.of.strides(self.of.right)
        is_widened = self.of.right.has_prologue and column_stride != 1
        if column_stride is not None and (is_widened or term_stride == 1):
            widening: Body = ()
            source = self.of.read(self.of.right, n=panel.start, k=terms.start).address
            if is_widened:
                (widening, source), column_stride = self.widen("n", panel, terms), self.depth
            pointers = Address(panels, (panel_loop.counter.size, 0, 0)), source
            sizes = column_stride, panel.length, terms.length
            run_cost = PACK_COST * self.tile.columns * self.depth
            routine = TransposingPack(self.dtype, self.tile.columns, self.tile.lanes)
            return enclose([panel_loop], [*widening, Call(routine, pointers, sizes, run_cost)])
        # Whole panels are copied by code that knows their width, and what is left of the block by other code.
        width, whole = self.tile.columns, columns.length // self.tile.columns
        lane = counter("nn", width)

        def copy(panel: Size, count: Size) -> Body:
            n, at = columns.start + panel * width + lane.size, (panel, k - terms.start, lane.size)
            element = self.of.read(self.of.right, n=n, k=k)
            body = *self.ahead(self.of.right, n=n, k=k), *element.body, Store(panels, at, element.value)
            return enclose([Loop(lane, count, ())], body)

        panel_loop = panel_loop._replace(extent=whole)
        outer = [term_loop, panel_loop] if column_stride == 1 else [panel_loop, term_loop]
        full = enclose(outer, copy(panel_loop.counter.size, width))
        if self.n % width == 0:
            return full
        # The lanes past the last column are never stored, but leftover denormals there would be slow.
        zero = Store(panels, (whole, k - terms.start, lane.size), Constant(0, self.dtype))
        rest = enclose([term_loop], enclose([whole_loop(lane)], [zero]) + copy(whole, self.n % width))
        return full + if_positive(columns.length % width, rest)
