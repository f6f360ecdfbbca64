"""What the iterations for eigenvalues and for singular values share: rotations, and a band that has two ends."""

from dataclasses import replace
from typing import NamedTuple

from fusetrace.codegen.llvm.builder import Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import Number, choose, when
from fusetrace.codegen.routines.linalg import vectors

EPSILON, TINY = 2.0**-53, 2.0**-1022


class Rotation(NamedTuple):
    """Of two neighbouring rows."""

    cosine: Number
    sine: Number

    def turn(self, rows: Matrix, i: Val) -> None:
        """Apply it to the rows `i` and `i + 1`. Rows with no columns stand for vectors that are not wanted."""
        with when(rows.columns > 0):
            vectors.rotate(rows[i], rows[i + 1], *self)


def rotation(x: Number, y: Number) -> tuple[Rotation, Number]:
    """The rotation that takes `(x, y)` to `(length, 0)`, and that length, which has the sign of `x`."""
    length = x.hypot(y).with_sign_of(choose(x.is_zero(), x.like(1), x))
    is_needless = y.is_zero()
    turn = Rotation(choose(is_needless, x.like(1), x / length), choose(is_needless, x.like(0), y / length))
    return turn, choose(is_needless, x, length)


def run_of(x: Vector, start: Val, stop: Val, is_reversed: Val) -> Vector:
    """`x[start:stop]`, or that from its end. A sweep in either direction is then the same code."""
    part = x[start:stop]
    first = part.address(is_reversed.select(part.length - 1, 0))
    return replace(part, pointer=first, stride=is_reversed.select(-1, start.like(1)))


def rows_of(a: Matrix, start: Val, stop: Val, is_reversed: Val) -> Matrix:
    """The same for rows."""
    part = a[start:stop, :]
    first = part[is_reversed.select(part.rows - 1, 0)].pointer
    return replace(part, pointer=first, row_stride=is_reversed.select(-1, start.like(1)) * a.row_stride)
