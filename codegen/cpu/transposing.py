"""Packs a panel of a matrix whose terms, and not its columns, are contiguous."""

from typing import NamedTuple

from fusetrace.codegen.cpu.conversions import register_type
from fusetrace.codegen.cpu.microkernel import Tile
from fusetrace.codegen.llvm import I64, PTR, VOID, Module, Type, Val
from fusetrace.ir.types import DTYPE_NAMES

_PIECE_BYTES = 16  # shuffles within pieces of this size are the cheap ones


class TransposingPack(NamedTuple):
    """The routine `pack(panel, source, column_stride, columns, terms)`. Columns past the last repeat it."""

    tile: Tile

    def __str__(self) -> str:
        return f"pack_{DTYPE_NAMES[self.tile.dtype]}_{self.tile.columns}"

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if str(self) not in module.functions:
            f = module.function(str(self), VOID, [PTR, PTR, I64, I64, I64])
            with f.count(0, self.tile.columns, self.tile.lanes) as first:
                self._write(first, *f.params)
            f.ret()
        return str(self)

    def _write(self, first: Val, panel: Val, source: Val, stride: Val, columns: Val, terms: Val) -> None:
        """One vector's worth of columns."""
        f, tile, element = panel.f, self.tile, register_type(self.tile.dtype)
        side = _PIECE_BYTES // tile.dtype.itemsize
        starts = [source.at((first + n).intrinsic("smin", columns - 1) * stride, element) for n in range(tile.lanes)]
        panel, whole = panel.at(first, element), terms & -side
        with f.count(0, whole, side) as k:
            pieces = [start.at(k, element).load(Type(element.name, side)) for start in starts]
            for n, vector in enumerate(_transposed([_joined(pieces[n::side]) for n in range(side)])):
                panel.at(k * tile.columns, element).at(n * tile.columns, element).store(vector)
        with f.count(whole, terms) as k:
            panel.at(k * tile.columns, element).store(
                f.vector([start.at(k, element).load(element) for start in starts])
            )


def _joined(pieces: list[Val]) -> Val:
    while len(pieces) > 1:
        pieces = [a.shuffle(range(2 * a.type.lanes), b) for a, b in zip(pieces[::2], pieces[1::2])]
    return pieces[0]


def _transposed(rows: list[Val]) -> list[Val]:
    """Transposes the square in each piece of the vectors, by rounds of interleaving."""
    side, lanes = len(rows), rows[0].type.lanes

    def interleaved(a: Val, b: Val, start: int) -> Val:
        return a.shuffle([n // side * side + start + n % side // 2 + n % 2 * lanes for n in range(lanes)], b)

    for _ in range(side.bit_length() - 1):
        rows = [interleaved(a, b, start) for a, b in zip(rows, rows[side // 2 :]) for start in (0, side // 2)]
    return rows
