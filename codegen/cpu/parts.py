"""Runs of positions along one side of a tiled product, and the loops that cut them up."""

from typing import NamedTuple

from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.loop_ir.loops import Loop, counter
from fusetrace.ir.sizes import Size, ceil_div, maximum, minimum


class Part(NamedTuple):
    """A run of `length` positions from `start`, which is never longer than `limit`."""

    start: Size
    length: Size
    limit: Size

    @property
    def stop(self) -> Size:
        """The position after the last."""
        return self.start + self.length

    def below(self, position: Size) -> "Part":
        """The piece that comes before `position`."""
        return self._replace(length=maximum(minimum(self.length, position - self.start), 0))

    def above(self, position: Size) -> "Part":
        """The piece that comes after `position`."""
        start = maximum(self.start, position + 1)
        return Part(start, maximum(self.stop - start, 0), self.limit)

    def cut(self, name: str, size: int) -> tuple[Loop, "Part"]:
        """The header of a loop over pieces of `size`, and the piece in each iteration."""
        piece = counter(name, ceil_div(self.limit, size))
        offset = piece.size * size if piece.bounds[1] > 0 else 0
        length = size if self.length % size == 0 else minimum(size, self.length - offset)
        return Loop(piece, ceil_div(self.length, size), ()), Part(self.start + offset, length, size)

    def each(self, name: str) -> tuple[Loop, Size]:
        """The header of a loop over the positions, and the position in each iteration."""
        position = counter(name, self.limit)
        return Loop(position, self.length, ()), self.start + position.size


def in_one_step(loop: Loop, total: Size) -> Loop:
    """`loop`, a piece of `total`, with its whole extent as its vector width."""
    return in_steps(loop, estimate(loop.counter.limit), total)


def in_steps(loop: Loop, width: int, total: Size) -> Loop:
    """`loop` with its vector widths chosen, knowing that it is a piece of `total` cut at multiples."""
    tail = total % width if isinstance(total, int) else 1
    return loop._replace(widths=(width, tail) if tail else (width,))
