"""Real and complex numbers with one set of operators, and the control flow around them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from fusetrace.codegen.llvm.builder import I64, Function, Val

Count: TypeAlias = Val | int


@dataclass(eq=False)
class Number:
    """A scalar or a vector of lanes, which is real unless it has an `im`. LLVM may fuse its products with its sums."""

    re: Val
    im: Val | None = None

    @property
    def f(self) -> Function:
        """The function that it is in."""
        return self.re.f

    @property
    def parts(self) -> list[Val]:
        """The real part, and the imaginary one if there is one."""
        return [self.re] if self.im is None else [self.re, self.im]

    def like(self, other: Number | float) -> Number:
        """`other`, where a Python number becomes a real constant of this precision."""
        return other if isinstance(other, Number) else Number(self.re.like(other))

    def filled(self, value: float) -> Number:
        """A constant that has an imaginary part if this has."""
        return Number(self.re.like(value), None if self.im is None else self.im.like(0))

    def __add__(self, other: Number | float) -> Number:
        y = self.like(other)
        if self.im is None or y.im is None:
            return Number(_fusible("add", self.re, y.re), y.im if self.im is None else self.im)
        return Number(_fusible("add", self.re, y.re), _fusible("add", self.im, y.im))

    def __neg__(self) -> Number:
        return Number(*[-part for part in self.parts])

    def __sub__(self, other: Number | float) -> Number:
        return self + -self.like(other)

    def __mul__(self, other: Number | float) -> Number:
        y = self.like(other)
        if y.im is None:
            return Number(*[_fusible("mul", part, y.re) for part in self.parts])
        if self.im is None:
            return y * self
        return self * y.real + Number(-self.im, self.re) * Number(y.im)

    def __truediv__(self, other: Number | float) -> Number:
        y = self.like(other)
        if y.im is None:
            return Number(*[part / y.re for part in self.parts])
        unit = y.taxicab()  # so that no square overflows
        y = y / unit
        return self * y.conj() / y.squared() / unit

    def __lt__(self, other: Number | float) -> Val:
        return self.re < self.like(other).re

    def __le__(self, other: Number | float) -> Val:
        return self.re <= self.like(other).re

    def __gt__(self, other: Number | float) -> Val:
        return self.re > self.like(other).re

    def __ge__(self, other: Number | float) -> Val:
        return self.re >= self.like(other).re

    def __abs__(self) -> Number:
        return Number(self.re.intrinsic("fabs")) if self.im is None else self.real.hypot(Number(self.im))

    @property
    def real(self) -> Number:
        """The real part."""
        return Number(self.re)

    def is_zero(self) -> Val:
        """Whether both parts are 0."""
        return self.re.eq(0) if self.im is None else self.re.eq(0) & self.im.eq(0)

    def conj(self) -> Number:
        """The complex conjugate."""
        return self if self.im is None else Number(self.re, -self.im)

    def taxicab(self) -> Number:
        """`abs(re) + abs(im)`, by which LAPACK chooses pivots."""
        return abs(self) if self.im is None else abs(self.real) + abs(Number(self.im))

    def squared(self) -> Number:
        """`abs(self) ** 2`."""
        return (self * self.conj()).real

    def sqrt(self) -> Number:
        """Of a real number."""
        return Number(self.re.intrinsic("sqrt"))

    def with_sign_of(self, other: Number) -> Number:
        """`copysign`."""
        return Number(self.re.intrinsic("copysign", other.re))

    def sign(self) -> Number:
        """1 or -1, by the sign bit."""
        return self.like(1).with_sign_of(self)

    def maximum(self, other: Number | float) -> Number:
        """The greater of two real numbers, or this one if either is NaN."""
        return choose(self < other, self.like(other), self)

    def minimum(self, other: Number | float) -> Number:
        """The lesser of two real numbers, or this one if either is NaN."""
        return choose(self > other, self.like(other), self)

    def safe_scales(self) -> tuple[Number, Number]:
        """A power of two by which a float64 of this size can be scaled and then squared, and its reciprocal."""

        def power(exponent: int) -> Number:
            unless_small = choose(self > 2.0**400, self.like(2.0**-exponent), self.like(1))
            return choose(self < 2.0**-400, self.like(2.0**exponent), unless_small)

        return power(600), power(-600)

    def hypot(self, other: Number) -> Number:
        """Of two real numbers."""
        there, back = abs(self).maximum(abs(other)).safe_scales()
        return ((self * there).squared() + (other * there).squared()).sqrt() * back

    def total(self) -> Number:
        """The sum of the lanes, as a tree."""
        if (half := self.re.type.lanes // 2) == 0:
            return self
        low, high = (Number(*[x.shuffle(range(start, start + half)) for x in self.parts]) for start in (0, half))
        return (low + high).total()

    def spread(self, lanes: int) -> Number:
        """A scalar in each of so many lanes."""
        return Number(*[part.spread(lanes) for part in self.parts])


def _fusible(operator: str, x: Val, y: Val) -> Val:
    return x.binary(f"f{operator} contract" if x.type.is_float else operator, y)


def choose(condition: Val, if_true: Number, if_false: Number) -> Number:
    """One of two numbers, which are both real or both complex. Both are computed."""
    return Number(*[condition.select(x, y) for x, y in zip(if_true.parts, if_false.parts, strict=True)])


class Cell:
    """A number that can be assigned to in a loop or a branch."""

    def __init__(self, initial: Number) -> None:
        self._parts = [initial.f.variable(part) for part in initial.parts]

    @property
    def value(self) -> Number:
        """What it holds at this point."""
        return Number(*[part.get() for part in self._parts])

    @value.setter
    def value(self, new: Number) -> None:
        for part, x in zip(self._parts, new.parts, strict=True):
            part.set(x)


def as_value(f: Function, count: Count) -> Val:
    """A count as an i64."""
    return count if isinstance(count, Val) else f.constant(I64, count)


def least(x: Val, y: Count) -> Val:
    """Of two counts."""
    return x.intrinsic("smin", y)


def count_blocks(size: Val, block: int) -> Val:
    """How many blocks of this length cover `size` elements."""
    return (size + (block - 1)).binary("udiv", block)


def span(start: Count, stop: Val, step: int = 1) -> Iterator[Val]:
    """`for i in range(start, stop, step)`."""
    with stop.f.count(start, stop, step) as i:
        yield i


def backwards(start: Count, stop: Val) -> Iterator[Val]:
    """`for i in reversed(range(start, stop))`."""
    for done in span(0, stop - start):
        yield stop - 1 - done


def when(condition: Val) -> contextlib.AbstractContextManager[None]:
    """`if condition`."""
    return condition.f.when(condition)


def leave_if(condition: Val) -> None:
    """`if condition: break`."""
    condition.f.leave_if(condition)


@contextlib.contextmanager
def finishing_if(condition: Val) -> Iterator[None]:
    """`if condition: ...; return`, in a subroutine that has no result."""
    with when(condition):
        yield
        condition.f.ret()
