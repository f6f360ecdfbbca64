"""The discrete Fourier transform of a length with only small prime factors, by Stockham's passes.

Real and imaginary parts are separate arrays, so a pass is plain arithmetic on vectors. One of radix `r` turns `s`
interleaved transforms of length `r * m` into `r * s` of length `m`, and the last leaves the result in order:

    y[s * (r * p + k) + u] = twiddle[k, p] * butterfly(x[s * (p + m * j) + u] for j < r)[k]       p < m, u < s

For a transform down the columns of a matrix, each lane has a column. Else they run along `u`, and at first along `p`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fusetrace.codegen.llvm.builder import Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import Number, as_value, least, span
from fusetrace.codegen.routines.language.subroutines import subroutine
from fusetrace.ir.types import Array

RADICES = (8, 4, 2, 3, 5, 7, 11, 13)


class _Real(Protocol):
    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: float, /) -> Self: ...
    def __neg__(self) -> Self: ...


T = TypeVar("T", bound=_Real)


class Point(Generic[T]):
    """A complex number whose parts are values of a routine or of a graph, so that both can use `butterfly`."""

    def __init__(self, re: T, im: T) -> None:
        self.re, self.im = re, im

    def __add__(self, other: "Point[T]") -> "Point[T]":
        return Point(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Point[T]") -> "Point[T]":
        return Point(self.re - other.re, self.im - other.im)

    def __mul__(self, factor: float) -> "Point[T]":
        return Point(self.re * factor, self.im * factor)

    def turned(self) -> "Point[T]":
        """Times `-1j`."""
        return Point(self.im, -self.re)


def roots_of_unity(powers: Array, size: int) -> Array:
    """`exp(-2j * pi * powers / size)`. Quarter turns are taken out first, since a large angle would lose digits."""
    quarters = (8 * (powers % size) + size) // (2 * size)
    angle = (4 * (powers % size) - quarters * size) * (math.pi / 2) / size
    roots: Array = (np.cos(angle) - 1j * np.sin(angle)) * np.array([1, -1j, -1, 1j])[quarters % 4]
    return roots


def butterfly(x: Sequence[Point[T]]) -> list[Point[T]]:
    """The transform of a few points, whose number is odd or is one of the `RADICES`."""
    size, half = len(x), len(x) // 2
    if size % 2 == 0:
        even, odd = butterfly(x[::2]), butterfly(x[1::2])
        for k in range(1, half):
            eighths = 8 * k // size
            odd[k] = odd[k].turned() if eighths >= 2 else odd[k]
            odd[k] = (odd[k] + odd[k].turned()) * math.sqrt(0.5) if eighths % 2 else odd[k]
        return [*[a + b for a, b in zip(even, odd)], *[a - b for a, b in zip(even, odd)]]
    # The frequencies `k` and `-k` share a sum over cosines and one over sines.
    pairs = [(x[j] + x[-j], x[j] - x[-j]) for j in range(1, half + 1)]
    result = [sum((both for both, _ in pairs), x[0])] * size
    for k in range(1, half + 1):
        roots = roots_of_unity(k * np.arange(1, half + 1), size).tolist()
        cosines = sum((both * root.real for (both, _), root in zip(pairs, roots)), x[0])
        first, *others = (gap * -root.imag for (_, gap), root in zip(pairs, roots))
        sines = sum(others, first).turned()
        result[k], result[-k] = cosines + sines, cosines - sines
    return result


def radices_of(size: int) -> tuple[int, ...] | None:
    """Those of the passes, or None if `size` has a larger prime factor."""
    found = []
    for radix in RADICES:
        while size % radix == 0 and not (radix == 8 and size % 32 == 16):  # two of 4 are faster than 8 and 2
            found.append(radix)
            size //= radix
    return tuple(found) if size == 1 else None


def twiddles_for(radices: Sequence[int]) -> Array:
    """Those of all passes, one after another, with a row for each part."""
    sizes = [math.prod(radices[n:]) for n in range(len(radices))]
    tables = [roots_of_unity(np.outer(np.arange(1, r), np.arange(n // r)), n).ravel() for r, n in zip(radices, sizes)]
    roots = np.concatenate(tables)
    return np.stack([roots.real, roots.imag])


class _Signal(NamedTuple):
    """A row for each point, and a column for each of the transforms that are done together."""

    re: Matrix
    im: Matrix

    def load(self, point: Val, column: Val | int, lanes: int) -> Point[Number]:
        return Point(self.re[point].load(column, lanes), self.im[point].load(column, lanes))

    def store(self, point: Val, column: Val | int, x: Point[Number]) -> None:
        self.re[point].store(column, x.re)
        self.im[point].store(column, x.im)


def transform(
    out_re: Vector,
    out_im: Vector,
    room: Matrix,
    re: Vector,
    im: Vector,
    twiddles: Matrix,
    *,
    size: int,
    columns: int,
    width: int,
    task: Val,
) -> None:
    """Of `width` columns of one matrix of a flattened stack. `room` has four rows, with space in each for as many."""
    f, radices, blocks = task.f, radices_of(size), -(-columns // width)
    assert radices
    # The last block overlaps the one before it. Both then store the same numbers there.
    first = task.binary("udiv", blocks) * (size * columns) + least(task.binary("urem", blocks) * width, columns - width)

    def signal(parts: Sequence[Vector], start: Val | int, stride: int) -> _Signal:
        sizes = as_value(f, size), as_value(f, width), 1 if columns == 1 else as_value(f, stride)
        return _Signal(*[Matrix(part.address(start), part.dtype, *sizes) for part in parts])

    source, done, used = signal([re, im], first, columns), 1, 0
    for n, radix in enumerate(radices):
        spare = signal([room[n % 2 * 2], room[n % 2 * 2 + 1]], 0, width)
        target = signal([out_re, out_im], first, columns) if n == len(radices) - 1 else spare
        left = size // done // radix
        run = width if columns > 1 else done if done > 1 else left
        lanes = 1 << (min(run, re.lanes).bit_length() - 1)
        table = twiddles[:, used:] if left > 1 else None
        if columns == done == 1:
            _first_pass(*target, *source, table, as_value(f, left), radix, lanes)
        else:
            _pass(*target, *source, table, as_value(f, left), as_value(f, done), radix, lanes, columns > 1)
        source, done, used = target, done * radix, used + (radix - 1) * left


def _overlapping(count: Val, lanes: int) -> Iterator[Val]:
    """The starts of vectors that cover `count` elements. A pass is not in place, so the last may repeat some."""
    for i in span(0, count, lanes):
        yield least(i, count - lanes)


def _factors(twiddles: Matrix | None, p: Val, left: Val, radix: int, lanes: int) -> list[Number]:
    if twiddles is None:
        return []
    return [Number(*[twiddles[part].load(left * k + p, lanes).re for part in (0, 1)]) for k in range(radix - 1)]


def _twiddled(points: list[Point[Number]], factors: Sequence[Number]) -> list[Point[Number]]:
    for k, factor in enumerate(factors, 1):
        points[k] = Point(*map(Number, (Number(points[k].re.re, points[k].im.re) * factor).parts))
    return points


@subroutine
def _first_pass(
    out_re: Matrix, out_im: Matrix, re: Matrix, im: Matrix, twiddles: Matrix | None, left: Val, radix: int, lanes: int
) -> None:
    def interleaved(parts: Sequence[Number]) -> Number:
        joined = left.f.joined([x.re for x in parts])
        return Number(joined.shuffle([k * lanes + lane for lane in range(lanes) for k in range(radix)]))

    for p in _overlapping(left, lanes):
        points = butterfly([_Signal(re, im).load(left * j + p, 0, lanes) for j in range(radix)])
        points = _twiddled(points, _factors(twiddles, p, left, radix, lanes))
        result = Point(interleaved([x.re for x in points]), interleaved([x.im for x in points]))
        _Signal(out_re, out_im).store(p * radix, 0, result)


@subroutine
def _pass(
    out_re: Matrix,
    out_im: Matrix,
    re: Matrix,
    im: Matrix,
    twiddles: Matrix | None,
    left: Val,
    done: Val,
    radix: int,
    lanes: int,
    has_columns: bool,
) -> None:
    for p in span(0, left):
        factors = _factors(twiddles, p, left, radix, 1)
        for u in span(0, done) if has_columns else _overlapping(done, lanes):
            for column in _overlapping(re.columns, lanes) if has_columns else [0]:
                legs = [_Signal(re, im).load(done * p + u + done * left * j, column, lanes) for j in range(radix)]
                for k, x in enumerate(_twiddled(butterfly(legs), factors)):
                    _Signal(out_re, out_im).store(done * p * radix + u + done * k, column, x)
