"""Views of memory that are indexed and sliced as NumPy's are, with no checks and no negative indices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self, overload

from fusetrace.codegen.llvm.builder import Function, Type, Val
from fusetrace.codegen.llvm.math.conversions import memory_type
from fusetrace.codegen.routines.language.numbers import Count, Number, as_value, span
from fusetrace.codegen.target import Target
from fusetrace.ir.types import DType, part_dtype


def target_of(f: Function) -> Target:
    """The machine that `f` is being written for."""
    assert f.module.target
    return f.module.target


@dataclass(frozen=True)
class _View:
    """Memory with elements of `dtype`. Those of a view that `is_conjugated` are read as their conjugates."""

    pointer: Val
    dtype: DType
    is_conjugated: bool = field(default=False, kw_only=True)

    @property
    def f(self) -> Function:
        """The function that it is in."""
        return self.pointer.f

    def conj(self) -> Self:
        """The same memory, to be read as its conjugate."""
        return replace(self, is_conjugated=self.dtype.kind == "c" and not self.is_conjugated)


@dataclass(frozen=True)
class Vector(_View):
    """`length` elements, `stride` elements apart."""

    length: Val
    stride: Count = 1

    @property
    def lanes(self) -> int:
        """How many elements fill a register, or for complex ones two. It is 1 unless they are known to be adjacent."""
        is_adjacent = isinstance(self.stride, int) and self.stride == 1
        return max(target_of(self.f).vector_bytes // part_dtype(self.dtype).itemsize, 1) if is_adjacent else 1

    @property
    def zero(self) -> Number:
        """Of this dtype."""
        zero = self.f.constant(self._part, 0)
        return Number(zero, zero if self.dtype.kind == "c" else None)

    @property
    def _part(self) -> Type:
        return memory_type(part_dtype(self.dtype))

    def address(self, i: Count) -> Val:
        """Of an element."""
        offset = as_value(self.f, i)
        offset = offset if isinstance(self.stride, int) and self.stride == 1 else offset * self.stride
        return self.pointer.at(offset * 2 if self.dtype.kind == "c" else offset, self._part)

    def load(self, i: Count, lanes: int = 1) -> Number:
        """So many elements from `i` on."""
        if self.dtype.kind != "c":
            return Number(self.address(i).load(Type(self._part.name, lanes)))
        both = self.address(i).load(Type(self._part.name, 2 * lanes))
        x = Number(*[both.shuffle(range(part, 2 * lanes, 2)) for part in (0, 1)])
        return x.conj() if self.is_conjugated else x

    def store(self, i: Count, x: Number) -> None:
        """Set as many elements from `i` on as `x` has lanes."""
        if self.dtype.kind != "c":
            self.address(i).store(x.re)
            return
        lanes, imaginary = x.re.type.lanes, x.re.like(0 if x.im is None else x.im)
        self.address(i).store(x.re.shuffle([n + part * lanes for n in range(lanes) for part in (0, 1)], imaginary))

    @overload
    def __getitem__(self, i: Count) -> Number: ...
    @overload
    def __getitem__(self, i: slice) -> Vector: ...
    def __getitem__(self, i: Count | slice) -> Number | Vector:
        if not isinstance(i, slice):
            return self.load(i)
        start, length = _bounds(i, self.length)
        return replace(self, pointer=self.address(start), length=length)

    def __setitem__(self, i: Count, x: Number | float) -> None:
        self.store(i, self.zero.like(x))


@dataclass(frozen=True)
class Matrix(_View):
    """`a[i]` is a row, `a[i, j]` an element, and `a[i:j, k:]` a block."""

    rows: Val
    columns: Val
    row_stride: Count
    column_stride: Count = 1

    @property
    def T(self) -> Matrix:
        """The transpose, in the same memory."""
        sizes = self.columns, self.rows, self.column_stride, self.row_stride
        return Matrix(self.pointer, self.dtype, *sizes, is_conjugated=self.is_conjugated)

    @property
    def H(self) -> Matrix:
        """The conjugate transpose, in the same memory."""
        return self.T.conj()

    def column(self, j: Count) -> Vector:
        """`a[:, j]`."""
        return self.T[j]

    @overload
    def __getitem__(self, at: Count) -> Vector: ...
    @overload
    def __getitem__(self, at: tuple[Count, Count]) -> Number: ...
    @overload
    def __getitem__(self, at: tuple[slice, slice]) -> Matrix: ...
    def __getitem__(self, at: Count | tuple[Count, Count] | tuple[slice, slice]) -> Vector | Number | Matrix:
        if not isinstance(at, tuple):
            start = Vector(self.pointer, self.dtype, self.rows, self.row_stride).address(at)
            return Vector(start, self.dtype, self.columns, self.column_stride, is_conjugated=self.is_conjugated)
        i, j = at
        if isinstance(i, slice) and isinstance(j, slice):
            (top, rows), (left, columns) = _bounds(i, self.rows), _bounds(j, self.columns)
            return replace(self, pointer=self[top].address(left), rows=rows, columns=columns)
        assert not (isinstance(i, slice) or isinstance(j, slice))
        return self[i][j]

    def __setitem__(self, at: tuple[Count, Count], x: Number | float) -> None:
        self[at[0]][at[1]] = x


def _bounds(part: slice, length: Val) -> tuple[Count, Val]:
    """Where a slice starts, and its length."""
    stop = length if part.stop is None else as_value(length.f, part.stop)
    return (0, stop) if part.start is None else (part.start, stop - part.start)


def stretches(*vectors: Vector, registers: int = 1) -> Iterator[tuple[Count, Val, int]]:
    """Cuts vectors of one length into a `(start, stop, lanes)` for each width, of which the first fills `registers`."""
    lanes, length = min(x.lanes for x in vectors), vectors[0].length
    start: Count = 0
    for width in dict.fromkeys([lanes * registers if lanes > 1 else 1, lanes, 1]):
        stop = length if width == 1 else length & -width
        yield start, stop, width
        start = stop


def chunks(*vectors: Vector, registers: int = 1) -> Iterator[tuple[Val, int]]:
    """The loops over the `stretches`: each position, with the lanes to take there."""
    for start, stop, lanes in stretches(*vectors, registers=registers):
        for i in span(start, stop, lanes):
            yield i, lanes
