"""Writes the statements that compute one element of a value, with its producers inlined.

A rule says what element `index` of a result is in terms of elements of the operands. The recursion ends at stored
values, which are loaded. Views cost nothing, since each only changes the index. For element `[i, j]` of `%y`:

    %t = transpose(%x, axes=[1, 0])          t0 = x[j, i + 1]
    %s = slice(%t, window=[1:9, 0:7])   ->   t1 = exp(t0)
    %y = exp(%s)

Each element is computed once in a nest, however often it is asked for.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TypeAlias, TypeVar

from fusetrace.codegen.loop_ir.loops import (
    Buffer,
    Compute,
    Index,
    Indirect,
    Load,
    Position,
    Scalar,
    Simple,
    Temp,
    index_symbols,
)
from fusetrace.ir.graph import Constant, Op, Operand, Primitive, is_literal
from fusetrace.ir.layout import flat_index, split_index
from fusetrace.ir.ops import contraction, elementwise, indexing, movement, reduction, sizing, windows
from fusetrace.ir.ops.contraction import ContractParams
from fusetrace.ir.ops.indexing import ConcatenateParams, GatherParams, SliceParams, Span, Window
from fusetrace.ir.ops.movement import BroadcastParams, SizeParams, TransposeParams
from fusetrace.ir.ops.reduction import ReduceParams
from fusetrace.ir.ops.windows import WindowsParams
from fusetrace.ir.sizes import Size, Symbol, bounds_of, maximum, minimum, proved_negative
from fusetrace.ir.types import BOOL, INT64, DType

# A rule yields each element that it needs, is sent its scalar, and returns its own result. Running
# these from a stack, in place of recursion, lets a chain of operations be of any length.
Request: TypeAlias = tuple[Operand, Index]
Rule: TypeAlias = Generator[Request, Scalar, Scalar]
T = TypeVar("T")


class Elements:
    """The body of one loop nest, as it grows. What it loads may change with the counters of the `steps` around it."""

    def __init__(
        self, inlined: Mapping[Operand, Op], buffer_of: Callable[[Operand], Buffer], steps: frozenset[Symbol]
    ) -> None:
        self.inlined, self.buffer_of, self.steps = inlined, buffer_of, steps
        self.body: list[Simple] = []
        self.ops: dict[Op, None] = {}  # those that have been inlined, as an ordered set
        self.positions: dict[Scalar, Size] = {}
        self.known: dict[Request, Scalar] = {}

    def element(self, x: Operand, index: Index) -> Scalar:
        """`x[index]`."""
        request = x, index
        waiting: list[tuple[Request, Rule]] = []  # each rule waits for the answer of the one after it
        while True:
            answer = self.known.get(request) or self._stored(*request)
            if answer is None:
                waiting.append((request, self.rule_for(self.inlined[request[0]], request[1])))
            # Hand the answer back up, until some rule asks for another element.
            while True:
                if not waiting:
                    assert answer is not None
                    return answer
                asked, rule = waiting[-1]
                try:
                    request = next(rule) if answer is None else rule.send(answer)
                    break
                except StopIteration as finished:
                    answer = self.known[asked] = finished.value
                    waiting.pop()

    def run(self, rule: Generator[Request, Scalar, T]) -> T:
        """What `rule` returns, once its requests are met."""
        try:
            request = next(rule)
            while True:
                request = rule.send(self.element(*request))
        except StopIteration as finished:
            result: T = finished.value
            return result

    def rule_for(self, op: Op, index: Index) -> Rule:
        """The rule that computes `op.result[index]` from the operands."""
        self.ops[op] = None
        return _RULES.get(op.primitive, _elementwise)(self, op, index)

    def compute(self, primitive: Primitive, dtype: DType, *args: Scalar) -> Temp:
        """Add an arithmetic statement."""
        result = Temp(dtype)
        self.body.append(Compute(result, primitive, args))
        return result

    def load(self, buffer: Buffer, index: Index) -> Temp:
        """Add a read of memory."""
        result = Temp(buffer.type.dtype)
        self.body.append(Load(result, buffer, index))
        return result

    def position(self, value: Size) -> Scalar:
        """`value` as an int64 scalar."""
        if isinstance(value, int):
            return Constant(value, INT64)
        result = Temp(INT64)
        self.body.append(Position(result, value))
        self.positions[result] = value
        return result

    def _stored(self, x: Operand, index: Index) -> Scalar | None:
        """`x[index]` as a literal or a load, or None if `x` is inlined."""
        if x in self.inlined:
            return None
        if isinstance(x, Constant) and is_literal(x):
            return x
        self.known[x, index] = result = self.load(self.buffer_of(x), index)
        return result


@functools.lru_cache(maxsize=4096)  # the steps of an unrolled loop take the same windows again and again
def window_index(window: Window, index: Index) -> Index:
    """Where element `index` of a window lies in the whole array."""
    positions = iter(index)
    return tuple(e.start + next(positions) * e.step if isinstance(e, Span) else e for e in window)


def picked_index(
    e: Elements, x: Operand, indices: Iterable[Operand], axes: tuple[int, ...], index: Index, is_atomic: bool = False
) -> Generator[Request, Scalar, Index]:
    """Where element `index` of a gather or scatter lies in `x`.

    The indices are clamped, so that the access is safe wherever it is moved. Raising IndexError is left to a `check`.
    One that only counts becomes a plain position, unless the access `is_atomic`, which a GPU tells by its index.
    """
    lead = len(index) - (len(x.shape) - len(axes))
    picked: dict[int, Size] = {}
    for axis, array in zip(axes, indices, strict=True):
        last = x.shape[axis] - 1
        raw = yield array, index[:lead]
        known = None if is_atomic else e.positions.get(raw)
        if known is not None and bounds_of(known)[0] >= 0 and proved_negative(known - last - 1):
            picked[axis] = known
            continue
        below = e.compute(elementwise.minimum, INT64, raw, e.position(last))
        clamped = e.compute(elementwise.maximum, INT64, below, e.position(0))
        picked[axis] = Indirect(clamped, index_symbols(index[:lead]) | e.steps, (0, bounds_of(last)[1])).size
    rest = iter(index[lead:])
    return tuple(picked[axis] if axis in picked else next(rest) for axis in range(len(x.shape)))


def product_term(e: Elements, op: Op, positions: Mapping[int, Size]) -> Rule:
    """One term of a contraction, given the position along each label."""
    labels = ContractParams.of(op).labels
    left = yield op.operands[0], tuple(positions[label] for label in labels.left)
    right = yield op.operands[1], tuple(positions[label] for label in labels.right)
    return e.compute(elementwise.product, op.result.dtype, left, right)


def _elementwise(e: Elements, op: Op, index: Index) -> Rule:
    args = []
    for x in op.operands:
        args.append((yield x, index if x.shape else ()))
    return e.compute(op.primitive, op.result.dtype, *args)


def _broadcast(e: Elements, op: Op, index: Index) -> Rule:
    return (yield op.operands[0], tuple(index[axis] for axis in BroadcastParams.of(op).axes))


def _reshape(e: Elements, op: Op, index: Index) -> Rule:
    """Goes through the flat index, unless the reshape only adds or drops axes of size 1."""
    (x,) = op.operands
    kept = [(position, size) for position, size in zip(index, op.result.shape) if size != 1]
    sizes = tuple(size for size in x.shape if size != 1)
    positions = tuple(position for position, _ in kept)
    if sizes != tuple(size for _, size in kept):
        positions = split_index(flat_index(positions, tuple(size for _, size in kept)), sizes)
    remaining = iter(positions)
    return (yield x, tuple(0 if size == 1 else next(remaining) for size in x.shape))


def _same_element(e: Elements, op: Op, index: Index) -> Rule:
    return (yield op.operands[0], index)


def _transpose(e: Elements, op: Op, index: Index) -> Rule:
    return (yield op.operands[0], tuple(index[a] for a in movement.inverse_permutation(TransposeParams.of(op).axes)))


def _slice(e: Elements, op: Op, index: Index) -> Rule:
    return (yield op.operands[0], window_index(SliceParams.of(op).window, index))


def _windows(e: Elements, op: Op, index: Index) -> Rule:
    params, at = WindowsParams.of(op), list(index[:-1])
    at[params.axis] = at[params.axis] * params.step + index[-1] * params.dilation
    return (yield op.operands[0], tuple(at))


def _concatenate(e: Elements, op: Op, index: Index) -> Rule:
    """Reads every piece that the position may lie in, at the position clamped to that piece, and selects one.

    `cpu/partition.py` later cuts the loop at the seams, which removes the clamps and the choice.
    """
    axis, chosen = ConcatenateParams.of(op).axis, None
    position = index[axis]
    for piece in op.operands:
        size = piece.shape[axis]
        if size != 0 and bounds_of(position)[1] >= 0 and bounds_of(position - size)[0] < 0:
            value = yield piece, (*index[:axis], _clamped(position, size - 1), *index[axis + 1 :])
            if chosen is not None:
                has_begun = Temp(BOOL)
                e.body.append(Position(has_begun, _clamped(position + 1, 1)))  # 1 if position >= 0, else 0
                value = e.compute(elementwise.select, op.result.dtype, has_begun, value, chosen)
            chosen = value
        position -= size
    assert chosen is not None
    return chosen


def _clamped(position: Size, last: Size) -> Size:
    return 0 if last == 0 else maximum(minimum(position, last), 0)


def _iota(e: Elements, op: Op, index: Index) -> Rule:
    yield from ()  # a rule is a generator, even if it asks for nothing
    return e.position(index[0])


def _count(e: Elements, op: Op, index: Index) -> Rule:
    yield from ()
    return e.position(SizeParams.of(op).size)


def _gather(e: Elements, op: Op, index: Index) -> Rule:
    x, *indices = op.operands
    at = yield from picked_index(e, x, indices, GatherParams.of(op).axes, index)
    return (yield x, at)


def _short_reduce(e: Elements, op: Op, index: Index) -> Rule:
    """A reduction of a few terms, written out: `x[i, 0] + x[i, 1] + x[i, 2]`."""
    (x,), axes = op.operands, ReduceParams.of(op).axes
    kept = iter(index)
    if any(x.shape[a] == 0 for a in axes):  # the others may be of any length
        return _fold(e, ReduceParams.of(op).combine, op.result.dtype, [])
    choices = [range(size) if a in axes else [next(kept)] for a, size in enumerate(x.shape)]
    terms = []
    for at in itertools.product(*choices):
        terms.append((yield x, at))
    return _fold(e, ReduceParams.of(op).combine, op.result.dtype, terms)


def _short_contract(e: Elements, op: Op, index: Index) -> Rule:
    """A contraction of a few terms, written out."""
    labels = ContractParams.of(op).labels
    sizes = labels.sizes(*op.operands)
    if any(sizes[label] == 0 for label in labels.summed):
        return _fold(e, "add", op.result.dtype, [])
    terms = []
    for summed in itertools.product(*[range(sizes[label]) for label in labels.summed]):
        terms.append((yield from product_term(e, op, dict(zip(labels.out + labels.summed, index + summed)))))
    return _fold(e, "add", op.result.dtype, terms)


def _fold(e: Elements, combine: str, dtype: DType, terms: list[Scalar]) -> Scalar:
    if not terms:
        return Constant(reduction.identity(combine, dtype))
    primitive = reduction.COMBINERS[combine]
    return functools.reduce(lambda a, b: e.compute(primitive, dtype, a, b), terms)


_RULES: dict[Primitive, Callable[[Elements, Op, Index], Rule]] = {
    movement.broadcast: _broadcast,
    movement.reshape: _reshape,
    movement.transpose: _transpose,
    sizing.cast_shape: _same_element,
    movement.iota: _iota,
    movement.count: _count,
    indexing.slice_: _slice,
    indexing.gather: _gather,
    indexing.concatenate: _concatenate,
    windows.windows: _windows,
    reduction.reduce: _short_reduce,
    contraction.contract: _short_contract,
}
