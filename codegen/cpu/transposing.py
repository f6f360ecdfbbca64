"""Tiles the loops that read an array across its rows, as `x.T + 1` does.

Such a vector loop takes one element from each cache line, and the line is gone before the next row needs its
neighbour. Both loops are cut into tiles of 64, and each tile of the operand is first transposed into a local buffer by
vector shuffles, after which all accesses are contiguous:

    for i < 256:                               for i0 < 4:
      vector for j < 256 by 16:                  for j0 < 4:
        y[256*i + j] = x[256*j + i] + 1   ->       pack_f64_64(&tile[0], &x[16384*j0 + 64*i0], 256, 64, 64)
                                                   for i1 < 64:
                                                     vector for j1 < 64 by 16:
                                                       y[16384*i0 + 256*i1 + 64*j0 + j1] = tile[64*i1 + j1] + 1

An access that the routine cannot copy, such as a store, stays as it is, and still gains from the tiles. Matrix
products pack a transposed operand with the same routine.
"""

import math
from typing import NamedTuple

from fusetrace.codegen.llvm.builder import I64, PTR, VOID, Module, Type, Val
from fusetrace.codegen.llvm.math.conversions import register_type
from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.loop_ir.loops import Address, Body, Buffer, Call, Load, Loop, Statement, Store, enclose
from fusetrace.codegen.loop_ir.traversal import buffers_of, map_loops, strip
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import Symbol, atoms_of, stride_of, substitute
from fusetrace.ir.types import ArrayType, DType, dtype_name

_PIECE_BYTES = 16  # shuffles within pieces of this size are the cheap ones
_TILE = 64


def tile_transposes(body: Body, target: Target) -> Body:
    """Tile each pair of loops whose inner one is a long vector loop that goes across the rows of an array."""
    return map_loops(body, lambda outer: _tiled(outer, target))


def _tiled(outer: Loop, target: Target) -> Loop:
    inner, *others = outer.body
    if others or not isinstance(inner, Loop) or (outer.mode, inner.mode) != ("plain", "vector"):
        return outer
    is_whole = inner.extent == inner.counter.limit and outer.role == inner.role == "free"
    if not is_whole or estimate(inner.extent) < 4 * _TILE or not any(_crosses(s, outer, inner) for s in inner.body):
        return outer
    column_tiles, columns = strip(inner, math.lcm(inner.widths[0], _TILE))
    row_tiles, rows = strip(outer._replace(body=(columns,)), _TILE)
    assert isinstance(rows.body[0], Loop)
    columns, written = rows.body[0], buffers_of(outer.body, written=True)
    copies, body = [], []
    for s in columns.body:
        if isinstance(s, Load) and _crosses(s, rows, columns) and _can_copy(s) and s.buffer not in written:
            copy, s = _through_copy(s, rows, columns, target)
            copies.append(copy)
        body.append(s)
    (tiles,) = enclose([row_tiles, column_tiles], [*copies, *enclose([rows, columns], body)])
    assert isinstance(tiles, Loop)
    return tiles


def _crosses(s: Statement, rows: Loop, columns: Loop) -> bool:
    """Whether `s` is contiguous along the outer loop `rows`, and takes long strides along the inner one."""
    if not isinstance(s, Load | Store):
        return False
    across = stride_of(s.at[0], columns.counter)
    return stride_of(s.at[0], rows.counter) == 1 and across is not None and estimate(across) > 32


def _can_copy(s: Load) -> bool:
    """Whether the routine can copy what `s` reads: elements of 4 or 8 bytes, at an affine index."""
    return s.buffer.type.dtype.itemsize >= 4 and all(isinstance(atom, Symbol) for atom in atoms_of(s.at[0]))


def _through_copy(s: Load, rows: Loop, columns: Loop, target: Target) -> tuple[Call, Load]:
    """The call that transposes the tile that `s` reads, and the load that replaces `s`."""
    dtype, width = s.buffer.type.dtype, int(columns.counter.limit)
    tile = Buffer(ArrayType(dtype, (_TILE, width)), "local")
    corner = Address(s.buffer, (substitute(s.at[0], {rows.counter: 0, columns.counter: 0}),))
    sizes = (substitute(s.at[0], {rows.counter: 0, columns.counter: 1}) - corner.at[0], columns.extent, rows.extent)
    routine = TransposingPack(dtype, width, target.vector_bytes // dtype.itemsize)
    copy = Call(routine, (Address(tile, (0,)), corner), sizes, estimate(tile.type.nbytes))
    return copy, Load(s.result, tile, (rows.counter.size * width + columns.counter.size,))


class TransposingPack(NamedTuple):
    """The routine `pack(panel, source, column_stride, columns, terms)`, which transposes a block into a panel.

    It sets `panel[k, n] = source[n * column_stride + k]` for `k < terms`. Each row of the panel has `self.columns`
    elements, and those past the `columns` that the source has repeat its last one.
    """

    dtype: DType
    columns: int
    lanes: int

    def __str__(self) -> str:
        return f"pack_{dtype_name(self.dtype)}_{self.columns}"

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if str(self) not in module.functions:
            f = module.function(str(self), VOID, [PTR, PTR, I64, I64, I64])
            with f.count(0, self.columns, self.lanes) as first:
                self._write(first, *f.params)
            f.ret()
        return str(self)

    def _write(self, first: Val, panel: Val, source: Val, stride: Val, columns: Val, terms: Val) -> None:
        """One vector's worth of columns."""
        f, element = panel.f, register_type(self.dtype)
        side = _PIECE_BYTES // self.dtype.itemsize
        starts = [source.at((first + n).intrinsic("smin", columns - 1) * stride, element) for n in range(self.lanes)]
        panel, whole = panel.at(first, element), terms & -side  # rounded down to a multiple
        with f.count(0, whole, side) as k:
            pieces = [start.at(k, element).load(Type(element.name, side)) for start in starts]
            for n, vector in enumerate(_transposed([f.joined(pieces[n::side]) for n in range(side)])):
                panel.at(k * self.columns, element).at(n * self.columns, element).store(vector)
        with f.count(whole, terms) as k:
            panel.at(k * self.columns, element).store(
                f.vector([start.at(k, element).load(element) for start in starts])
            )


def _transposed(rows: list[Val]) -> list[Val]:
    """Transposes the square in each 16-byte piece of the vectors, by rounds of interleaving, as `unpcklps` does."""
    side, lanes = len(rows), rows[0].type.lanes

    def interleaved(a: Val, b: Val, start: int) -> Val:
        return a.shuffle([n // side * side + start + n % side // 2 + n % 2 * lanes for n in range(lanes)], b)

    for _ in range(side.bit_length() - 1):
        rows = [interleaved(a, b, start) for a, b in zip(rows, rows[side // 2 :]) for start in (0, side // 2)]
    return rows
