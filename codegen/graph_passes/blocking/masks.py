"""Finds the columns that a triangular mask hides, so that a block of rows can stop short of them.

The elements past a diagonal are *hidden* if every sink would give the same result without them. Interval arithmetic
proves that, with one range for all of them:

    select(mask, s, -inf)   is -inf there, which no maximum notices
    exp(s - max)            is 0, and so adds nothing to the sum
    e / sum                 is 0, and so adds nothing to the product with `v`

The proof makes assumptions, which the program tests. If one fails, it takes all columns.

- A mask of -1e9 hides only scores that are far smaller than that, and 0 times an infinity in `v` is not 0. So the
  operands of the products must be at most `LARGEST`. That is tested before the loop.
- A row that is masked whole has the maximum -inf, and then NaN in every column. So what a row shares must be at most
  `LARGEST_SHARED`, and not 0 if it divides. That is tested in each step.

`intervals.py` gives a float a range only if it is finite, and a mask is often -inf. So arithmetic has rules of its own
here, which allow infinite ends and give up where the result may be NaN.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusetrace.codegen.graph_passes.axes import Axes, can_follow, operand_axes
from fusetrace.codegen.graph_passes.blocking.chains import Sink, Sweep
from fusetrace.codegen.graph_passes.intervals import EITHER, FALSE, OF_BOOLS, TRUE, Range, join, negative
from fusetrace.codegen.lower.inlining import summed_size
from fusetrace.ir.graph import Constant, Op, Operand
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.ops.contraction import contract
from fusetrace.ir.ops.movement import SizeParams
from fusetrace.ir.sizes import Size, Symbol, bounds_of, proved_negative, stride_of, substitute
from fusetrace.ir.types import BOOL, FLOAT32, FLOAT64, INT64, Array

LARGEST, LARGEST_SHARED = 1024.0, 1e15  # the square of either fits a float32
_ANY = Range(-math.inf, math.inf)  # the only range whose values may be NaN
_ZERO, _LOWEST = Range(0, 0), Range(-math.inf, -math.inf)
_LARGEST_FLOAT32 = float(np.finfo(FLOAT32).max)
_LONGEST_PROOF = 160  # operations between a sink and the mask
_ROW, _COLUMN = Symbol("row"), Symbol("column")


class Shared(NamedTuple):
    """A value that is the same in all columns of a row."""

    value: Operand
    axes: Axes
    divides: bool


class Diagonal(NamedTuple):
    """The elements with `column > row + offset` are hidden, if the assumptions about `bounded` and `shared` hold."""

    offset: Size
    bounded: list[Operand]
    shared: list[Shared]


def diagonals_of(array: Array) -> Array | None:
    """The value on each diagonal of a matrix, from the bottom left, if no diagonal has two. Leading axes of 1 aside."""
    if array.ndim < 2 or min(array.shape[-2:]) < 2 or array.size != math.prod(array.shape[-2:]):
        return None
    matrix = array.reshape(array.shape[-2:])
    bits = matrix.view(f"u{array.itemsize}") if array.itemsize <= 8 else matrix
    is_constant = all(np.array_equal(above[:-1], below[1:]) for above, below in itertools.pairwise(bits))
    return np.concatenate([matrix[:0:-1, 0], matrix[0]]) if is_constant else None


def find_diagonal(sweep: Sweep) -> Diagonal | None:
    """The diagonal past which all is hidden from the sinks of `sweep`."""
    chain = sweep.chain
    sinks = [sink for sink in chain.sinks if sink in sweep.sinks or chain.is_repeated(sink)]
    survey = _Proof(sweep, 0)  # only collects the offsets that are worth a try
    for sink in sinks:
        survey.of_member(sink, is_hidden=True)
    for offset in sorted(survey.offsets, key=lambda offset: bounds_of(offset)[0]):
        proof = _Proof(sweep, offset)
        if proved_negative(offset) is False and all(map(proof.ignores_hidden, sinks)):
            return Diagonal(offset, list(proof.bounded), list(proof.shared))
    return None


class _Proof:
    """The ranges of values in two regions: the hidden one, and the *edge*, which is the last diagonal before that."""

    def __init__(self, sweep: Sweep, offset: Size) -> None:
        self.sweep, self.chain, self.offset = sweep, sweep.chain, offset
        self.offsets: dict[Size, None] = {}  # of the diagonals that it has met, as an ordered set
        self.bounded: dict[Operand, None] = {}
        self.shared: dict[Shared, None] = {}
        self.known: dict[tuple[Operand, Axes, bool], Range] = {}
        self.depth = 0

    def of_member(self, sink: Sink, is_hidden: bool) -> Range:
        axes = tuple(None if size == 1 else axis for axis, size in enumerate(self.chain.shape))
        return self.of(sink.member, axes, is_hidden)

    def ignores_hidden(self, sink: Sink) -> bool:
        hidden = self.of_member(sink, is_hidden=True)
        if sink.combine == "maximum":
            is_below_edge = hidden.high <= self.of_member(sink, is_hidden=False).low and hidden.high < math.inf
            return hidden == _LOWEST or (is_below_edge and self.chain.columns not in sink.result)
        if sink.op.primitive is contract:  # a hidden 0 adds nothing only if its other factor is finite
            factor, axes = sink.op.operands[1 - sink.side], sink.operands[1 - sink.side]
            if not (self.bound(factor) or self.share(factor, axes, divides=False)):
                return False
        return sink.combine == "add" and hidden == _ZERO

    def bound(self, x: Operand) -> bool:
        """Assume that `x` is at most `LARGEST`, if it is known before the loop and can thus be tested."""
        if x in self.sweep.waiting or x in self.chain.members:
            return False
        self.bounded[x] = None
        return True

    def of(self, x: Operand, axes: Axes, is_hidden: bool) -> Range:
        if (key := (x, axes, is_hidden)) not in self.known:
            self.depth += 1
            found = self.compute(*key) if self.depth < _LONGEST_PROOF else _ANY
            found = _overflowed(found) if x.dtype == FLOAT32 else found
            self.known[key] = EITHER if found == _ANY and x.dtype == BOOL else found
            self.depth -= 1
        return self.known[key]

    def compute(self, x: Operand, axes: Axes, is_hidden: bool) -> Range:
        if x.dtype not in (BOOL, FLOAT32, FLOAT64):
            return _ANY
        if isinstance(x, Constant):
            return self.of_constant(x.array, axes, is_hidden)
        for sink in self.chain.sinks:
            if sink.op.result is x:  # a row's maximum is at least its element on the edge
                is_of_row = sink.combine == "maximum" and sink.result == axes and self.chain.columns not in axes
                return Range(self.of_member(sink, is_hidden=False).low, math.inf) if is_of_row else _ANY
        op = self.chain.producers.get(x)
        if op is None or not can_follow(op):
            return _ANY
        if op.primitive is contract:
            most = bounds_of(summed_size(op))[1] * LARGEST**2
            return Range(-most, most) if x in self.chain.members and all(map(self.bound, op.operands)) else _ANY
        if op.operands[0].dtype == INT64 and op.primitive in (elementwise.less, elementwise.less_equal):
            return self.of_comparison(op, axes, is_hidden)
        operands = list(zip(op.operands, operand_axes(op, axes)))
        ranges = [self.of(y, own, is_hidden) for y, own in operands]
        if op.primitive.is_view:
            return ranges[0]
        if op.primitive is elementwise.divide and ranges[0] == _ZERO and self.assume(*operands[1], divides=True):
            return _ZERO
        for n, (low, high) in enumerate(ranges):
            if low < high and max(-low, high) == math.inf and self.assume(*operands[n], divides=False):
                ranges[n] = Range(max(low, -LARGEST_SHARED), min(high, LARGEST_SHARED))
        found = _RULES[op.primitive.name](*ranges) if op.primitive.name in _RULES else _ANY
        is_truth_test = op.primitive is elementwise.convert and x.dtype == BOOL  # which changes the value
        return found if found and not is_truth_test and found.low <= found.high else _ANY

    def assume(self, x: Operand, axes: Axes, divides: bool) -> bool:
        """Assume that `x` is an ordinary number, if it is broadcast along each row, so that testing that is cheap."""
        op = self.chain.producers.get(x)
        if op is None or op.primitive is not movement.broadcast:
            return False
        return self.share(op.operands[0], operand_axes(op, axes)[0], divides)

    def share(self, x: Operand, axes: Axes, divides: bool) -> bool:
        """Have each step test its block of `x`, unless that would need the columns that the step skips."""
        if self.chain.columns in axes:
            return False
        self.shared[Shared(x, axes, divides)] = None
        return True

    def of_constant(self, array: Array, axes: Axes, is_hidden: bool) -> Range:
        if axes[-2:] == (self.chain.rows, self.chain.columns) and (values := diagonals_of(array)) is not None:
            main = array.shape[-2] - 1
            self.offsets |= {int(n) - main: None for n in np.flatnonzero(values != values[-1])[-1:]}
            edge = main + self.offset if isinstance(self.offset, int) else -1
            array = values if edge < 0 else values[edge + 1 :] if is_hidden else values[edge : edge + 1]
        return Range(float(array.min()), float(array.max())) if array.size and not np.isnan(array).any() else _ANY

    def of_comparison(self, op: Op, axes: Axes, is_hidden: bool) -> Range:
        """A test of positions, such as `np.arange(n) <= np.arange(n)[:, None]`."""
        a, b = (self.position(x, own) for x, own in zip(op.operands, operand_axes(op, axes)))
        if a is None or b is None:
            return EITHER
        gap = a - b - (op.primitive is elementwise.less_equal)  # it holds where this is negative
        slope, rest = stride_of(gap, _COLUMN), substitute(gap, {_ROW: 0, _COLUMN: 0})
        if slope not in (1, -1) or stride_of(gap, _ROW) != -slope:
            return EITHER
        self.offsets[-rest - 1 if slope == 1 else rest] = None
        past = 1 + Symbol("past").size if is_hidden else 0
        holds = proved_negative(slope * (self.offset + past) + rest)
        return EITHER if holds is None else TRUE if holds else FALSE

    def position(self, x: Operand, axes: Axes, depth: int = 8) -> Size | None:
        """An integer array as a polynomial in the row and the column, if it is one."""
        along = {self.chain.rows: _ROW.size, self.chain.columns: _COLUMN.size}
        if isinstance(x, Constant):
            return None if x.shape else int(x.array)
        op = self.chain.producers.get(x)
        if op is None or not depth:
            return None
        if op.primitive in (movement.iota, movement.count):
            return SizeParams.of(op).size if not axes else None if axes[0] is None else along.get(axes[0])
        if not (op.primitive in (elementwise.add, elementwise.subtract) or (op.primitive.is_view and can_follow(op))):
            return None
        first, *others = (self.position(y, own, depth - 1) for y, own in zip(op.operands, operand_axes(op, axes)))
        if first is None or not others:
            return first
        return None if others[0] is None else first + others[0] * (1 if op.primitive is elementwise.add else -1)


def _overflowed(a: Range) -> Range:
    """The range of a float32, given one that was worked out in float64."""
    return Range(*[end * math.inf if abs(end) > _LARGEST_FLOAT32 else end for end in a])


def _corners(combine: Callable[[float, float], float]) -> Callable[[Range, Range], Range]:
    """The rule of an operation that is monotonic in each operand. It knows nothing if the result may be NaN."""

    def rule(a: Range, b: Range) -> Range:
        corners = [combine(p, q) for p in a for q in b]
        return _ANY if _ANY in (a, b) or any(map(math.isnan, corners)) else Range(min(corners), max(corners))

    return rule


_multiply = _corners(lambda p, q: p * q)


def _divide(a: Range, b: Range) -> Range:
    return _multiply(a, Range(1 / b.high, 1 / b.low)) if b.low > 0 or b.high < 0 else _ANY


def _select(condition: Range, a: Range, b: Range) -> Range | None:
    return a if condition == TRUE else b if condition == FALSE else join(a, b)


def _exp(a: Range) -> Range:
    return _ANY if a == _ANY else Range(*[math.exp(end) if end < 700 else math.inf for end in a])


_RULES: dict[str, Callable[..., Range | None]] = {
    "add": _corners(lambda p, q: p + q),
    "subtract": _corners(lambda p, q: p - q),
    "multiply": _multiply,
    # Here it comes of a derivative's `scale`, which is zero where either factor is.
    "product": lambda a, b: _ZERO if _ZERO in (a, b) else _multiply(a, b),
    "divide": _divide,
    "negative": negative,
    "exp": _exp,
    "tanh": lambda a: _ANY if a == _ANY else Range(-1, 1),
    "convert": lambda a: a,
    "select": _select,
    # The orderings are left out, since their rules take no account of NaN.
    **{name: OF_BOOLS[name] for name in ("equal", "invert", "bitwise_and", "bitwise_or")},
}
