"""Interval arithmetic: the range of a result, given those of the operands.

Integers and bools always have a range. A float64 has one only if it is known to be finite, as one converted from an
integer is. The range of an array holds for each of its elements.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusetrace.ir.graph import Constant
from fusetrace.ir.types import FLOAT64, DType, is_float


class Unreached(int):
    """A bound that a counter would take years to reach, so that one more small step leaves it as it is.

    Any other arithmetic on it gives a plain int. So a rule that passes a bound on unchanged adds 0 to it, unless its
    result is as much a counter as its operand.
    """


COUNTER_BOUNDS = Unreached(-(2**62)), Unreached(2**62)
COUNTER_START, COUNTER_STEP = 2**60, 16  # the largest magnitudes with which that holds


class Range(NamedTuple):
    """The least and the greatest value. It is empty on a path that is never taken."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        """The greatest absolute value."""
        return max(-self.low, self.high)

    def holds(self, other: "Range") -> bool:
        """Whether all of `other` lies in this."""
        return self.low <= other.low and other.high <= self.high


FALSE, TRUE, EITHER = Range(0, 0), Range(1, 1), Range(0, 1)


@functools.cache
def widest(dtype: DType) -> Range | None:
    """What is known of any value of `dtype`."""
    if dtype.kind in "iu":
        return Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return EITHER if dtype.kind == "b" else None


def of_constant(x: Constant) -> Range | None:
    """The range of a constant. Large tables of floats are not worth a look."""
    if x.dtype.kind in "biu" and x.array.size:
        return Range(int(x.array.min()), int(x.array.max()))
    is_finite = x.dtype == FLOAT64 and not x.shape and math.isfinite(x.array)
    return Range(float(x.array), float(x.array)) if is_finite else widest(x.dtype)


def join(*ranges: Range | None) -> Range | None:
    """The least range that holds all of these."""
    known = [x for x in ranges if x is not None]
    if len(known) < len(ranges):
        return None
    return Range(_outermost(min, [x.low for x in known]), _outermost(max, [x.high for x in known]))


def _outermost(choose: Callable[[Sequence[float]], float], bounds: Sequence[float]) -> float:
    """The least or the greatest of `bounds`. It stays `Unreached` only if no other value may really lie near it."""
    bound = choose(bounds)
    if isinstance(bound, Unreached) and any(abs(x) > COUNTER_START and not isinstance(x, Unreached) for x in bounds):
        return int(bound)
    return bound


def are_same(a: Range | None, b: Range | None) -> bool:
    """Whether two ranges are equal, also in which of their bounds are `Unreached`."""
    return a == b and all(isinstance(p, Unreached) == isinstance(q, Unreached) for p, q in zip(a or (), b or ()))


def meet(a: Range, b: Range) -> Range:
    """What lies in both."""
    return Range(max(a.low, b.low), min(a.high, b.high))


def unwrapped(name: str, dtype: DType, xs: Sequence[Range]) -> Range | None:
    """The range of the elementwise primitive `name`. None if it has no rule, or its result may wrap or be infinite."""
    rule = (OF_BOOLS if dtype.kind == "b" else _OF_INTEGERS if dtype.kind in "iu" else _OF_NUMBERS).get(name)
    if rule is None or dtype.kind == "c" or (is_float(dtype) and dtype != FLOAT64):
        return None
    if dtype == FLOAT64:  # rounding is monotonic, so the ends are those that floats give
        result = rule(*[Range(float(x.low), float(x.high)) for x in xs])
        return result if result and math.isfinite(result.magnitude) else None
    result, limits = rule(*xs), widest(dtype)
    return result if result and limits and limits.holds(result) else None


def _add(a: Range, b: Range) -> Range:
    def end(p: float, q: float) -> float:
        for far, step in ((p, b), (q, a)):
            if isinstance(far, Unreached) and step.magnitude <= COUNTER_STEP:
                return far
        return p + q

    return Range(end(a.low, b.low), end(a.high, b.high))


def negative(a: Range) -> Range:
    """The range of `-a`."""
    return Range(-a.high, -a.low)


def _multiply(a: Range, b: Range) -> Range:
    corners = [p * q for p in a for q in b]
    return Range(min(corners), max(corners))


def _floor_divide(a: Range, b: Range) -> Range | None:
    corners = [p // q for p in a for q in b] if min(b) > 0 else []
    return Range(min(corners), max(corners)) if corners else None


def _and(a: Range, b: Range) -> Range | None:
    highs = [x.high for x in (a, b) if x.low >= 0]
    return Range(0, int(min(highs))) if highs else None


def _less(a: Range, b: Range) -> Range:
    return TRUE if a.high < b.low else FALSE if a.low >= b.high else EITHER


def _equal(a: Range, b: Range) -> Range:
    return FALSE if a.high < b.low or b.high < a.low else TRUE if len({*a, *b}) == 1 else EITHER


def _not(a: Range) -> Range:
    return Range(1 - a.high, 1 - a.low)


_Rules = dict[str, Callable[..., Range | None]]
_OF_NUMBERS: _Rules = {
    "add": _add,
    "subtract": lambda a, b: _add(a, negative(b)),
    "negative": negative,
    "multiply": _multiply,
    "absolute": lambda a: Range(max(a.low + 0, -a.high, 0), a.magnitude + 0),
    "convert": lambda a: a,
}
_OF_INTEGERS: _Rules = _OF_NUMBERS | {
    "convert": lambda a: None if isinstance(a.low, float) else a,
    "minimum": lambda a, b: Range(min(a.low, b.low) + 0, min(a.high, b.high) + 0),
    "maximum": lambda a, b: Range(max(a.low, b.low) + 0, max(a.high, b.high) + 0),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: Range(0, b.high - 1) if b.low > 0 else None,
    "bitwise_and": _and,
    "right_shift": lambda a, b: Range(0, int(a.high) >> int(b.low)) if a.low >= 0 and 0 <= b.low < 64 else None,
}
OF_BOOLS: _Rules = {
    "less": _less,
    "less_equal": lambda a, b: _not(_less(b, a)),
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "invert": _not,
    "bitwise_and": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high)),
    "bitwise_or": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high)),
}
