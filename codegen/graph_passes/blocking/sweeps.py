"""Writes a sweep as loops. Each sink's result is a carry, and each step computes its block of it on demand."""

import functools
from collections.abc import Callable, Mapping, Sequence

from fusetrace.codegen.graph_passes.axes import Axes, can_follow, on_blocks, operand_axes
from fusetrace.codegen.graph_passes.blocking.chains import Sink, Sweep
from fusetrace.codegen.graph_passes.blocking.masks import LARGEST, LARGEST_SHARED, Shared, diagonals_of, find_diagonal
from fusetrace.ir.builder import Builder, build, cut, pick, types_of
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, Value
from fusetrace.ir.ops import elementwise, indexing, movement, reduction, sizing
from fusetrace.ir.ops.contraction import contract
from fusetrace.ir.ops.indexing import Span, Window
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.ops.windows import windows
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.regions.loop import WhileParams, while_
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Size, bounds_of, ceil_div, minimum
from fusetrace.ir.types import BOOL, ArrayType

_DEEPEST = 32  # operations in front of the chain that a step computes for itself
_TRUE, _FALSE = Constant(True, BOOL), Constant(False, BOOL)


def emit_sweep(b: Builder, sweep: Sweep, new: Mapping[Operand, Operand]) -> Operands:
    """The results of the sinks of `sweep`. `new` has the value in `b` for each earlier one of the old graph."""
    chain, b.source = sweep.chain, sweep.sinks[-1].op.source
    indices, spans = [], {}
    for axis, length in chain.lengths.items():
        size = chain.shape[axis]
        indices.append(index := Local("block", limit=ceil_div(size, length)))
        start = index.size * length
        spans[axis] = Span(start, length if size % length == 0 else minimum(length, size - start))
    step = _Step(sweep, spans, new)
    step.source = b.source
    diagonal = find_diagonal(sweep) if chain.rows in spans else None
    if diagonal is None:
        loops = step.loops(indices, [])
        return loops(b, [*step.given, *_starts(sweep, b)])
    may_skip = _are_at_most(b, [new.get(x, x) for x in diagonal.bounded], LARGEST)
    step.stop_at_diagonal(diagonal.offset, step.param(may_skip.type))  # which is thus its first parameter
    loops = step.loops(indices, diagonal.shared)
    if not diagonal.shared:
        return loops(b, [may_skip, *step.given, *_starts(sweep, b)])

    def attempt(b: Builder, params: Operands) -> Operands:
        """If a sweep that skips finds an assumption broken, it clears its results for a second that does not skip."""
        b.source = step.source
        given, (_, skips), starts = cut(params, len(step.given), 2)
        *results, holds = loops(b, [skips, *given, *starts, _TRUE])
        again = b.emit(elementwise.bitwise_and, skips, b.emit(elementwise.invert, holds))
        clear = build("clear", types_of(results), lambda inner, _: _starts(sweep, inner))
        keep = build("keep", types_of(results), lambda _, xs: xs)
        return [again, _FALSE, *b.apply(cond, [again, *results], CondParams(if_true=clear, if_false=keep))]

    operands = [*step.given, _TRUE, may_skip, *_starts(sweep, b)]
    params = WhileParams(body=build("attempt", types_of(operands), attempt), constants=len(step.given), max_steps=None)
    return b.apply(while_, operands, params)[2:]


def _starts(sweep: Sweep, b: Builder) -> Operands:
    """What each sink gives for no elements."""
    identities = [Constant(reduction.identity(sink.combine, sink.op.result.dtype)) for sink in sweep.sinks]
    return [movement.broadcast_to(b, x, sink.op.result.shape) for x, sink in zip(identities, sweep.sinks)]


def _are_at_most(b: Builder, arrays: Sequence[Operand], most: float) -> Operand:
    """Whether no element exceeds `most` in size, or is NaN."""
    holds: Operand = _TRUE
    for x in arrays:
        while view := b.made_by(x, movement.transpose):
            x = view.operands[0]
        sizes, axes = b.emit(elementwise.absolute, x), tuple(range(len(x.shape)))
        largest = b.emit(reduction.reduce, sizes, combine="maximum", axes=axes)
        holds = b.emit(elementwise.bitwise_and, holds, b.emit(elementwise.less_equal, largest, Constant(most, x.dtype)))
    return holds


class _Step(Builder):
    """The body of the innermost loop. Its parameters so far stand for the values `given` from outside."""

    def __init__(self, sweep: Sweep, spans: dict[int, Span], new: Mapping[Operand, Operand]) -> None:
        super().__init__()
        self.sweep, self.chain, self.spans, self.new = sweep, sweep.chain, spans, new
        self.given: dict[Operand, Value] = {}
        self.blocks: dict[tuple[Operand, Axes], Operand] = {}

    def take(self, x: Operand) -> Operand:
        """A value from outside, whole."""
        if not isinstance(x, Constant) and x not in self.given:
            self.given[x] = self.param(x.type)
        return self.given.get(x, x)

    def loops(self, indices: Sequence[Local], shared: Sequence[Shared]) -> Callable[[Builder, Operands], Operands]:
        """End the step. The result emits the loops around it, given the step's parameters and the first carries.

        Those are the sinks' results, and then, if any values are `shared`, whether the assumptions about them held.
        """
        carries = [Value(sink.op.result.type) for sink in self.sweep.sinks]
        ends = list(map(self.advanced, self.sweep.sinks, carries))
        if shared:
            carries.append(Value(ArrayType(BOOL, ())))
            ends.append(self.emit(elementwise.bitwise_and, carries[-1], self.are_ordinary(shared)))
        body = Graph("block", (*self.params, *carries), tuple(self.ops), ends)

        def loop(index: Local, body: Graph, b: Builder, operands: Operands) -> Operands:
            assert index.limit is not None
            counts = {"constants": len(self.params), "carries": len(carries)}
            params = ScanParams(body=body, length=index.limit, reverse=False, index=index, **counts)
            return b.apply(scan, operands, params)

        for index in reversed(indices[1:]):
            body = build("blocks", types_of(body.params), functools.partial(loop, index, body))
        return functools.partial(loop, indices[0], body)

    def are_ordinary(self, shared: Sequence[Shared]) -> Operand:
        """Whether this block's part of each value, and the reciprocal of one that divides, is small enough."""
        blocks = [self.block(x.value, x.axes) for x in shared]
        divisors = pick(blocks, [x.divides for x in shared])
        reciprocals = [self.emit(elementwise.divide, Constant(1, x.dtype), x) for x in divisors]
        return _are_at_most(self, blocks + reciprocals, LARGEST_SHARED)

    def stop_at_diagonal(self, offset: Size, may_skip: Operand) -> None:
        """Take only the columns that some row of this block sees, unless the operands rule that out."""
        rows, columns = self.spans[self.chain.rows], self.chain.shape[self.chain.columns]
        width = Local("width", low=min(1, bounds_of(columns)[0]), limit=columns + 1)
        choices = [self.emit(movement.count, size=size) for size in (rows.start + rows.length + offset, columns)]
        self.apply(sizing.bind_size, [self.emit(elementwise.select, may_skip, *choices)], BindParams(symbol=width))
        self.spans[self.chain.columns] = Span(0, width.size)

    def window(self, x: Operand, axes: Axes) -> Window:
        return tuple(self.spans[axis] if axis in self.spans else Span(0, size) for axis, size in zip(axes, x.shape))

    def advanced(self, sink: Sink, carry: Operand) -> Operand:
        """The result of `sink` so far, once this block is in it."""
        part, window = self.part(sink), self.window(carry, sink.result)
        if not self.chain.is_complete(sink):
            old = self.emit(indexing.slice_, carry, window=window)
            part = self.emit(reduction.COMBINERS[sink.combine], old, part)
        return self.emit(indexing.update, carry, part, window=window)

    def part(self, sink: Sink) -> Operand:
        """What `sink` gives for this block."""
        if (key := (sink.op.result, sink.result)) not in self.blocks:
            operands = [self.block(x, axes) for x, axes in zip(sink.op.operands, sink.operands)]
            self.blocks[key] = self.repeat(sink.op, operands, sink.result)
        return self.blocks[key]

    def block(self, x: Operand, axes: Axes, depth: int = 0) -> Operand:
        """The part of `x` that belongs to this block."""
        op, is_own = self.chain.producers.get(x), x in self.chain.members or x in self.sweep.waiting
        if sink := self.sweep.finished(x, axes):
            return self.part(sink)
        if op and (is_own or (depth < _DEEPEST and self.is_better_repeated(op, axes))):
            if (x, axes) not in self.blocks:
                pairs = zip(op.operands, operand_axes(op, axes))
                operands = [self.block(y, own, 0 if is_own else depth + 1) for y, own in pairs]
                self.blocks[x, axes] = self.repeat(op, operands, axes)
            return self.blocks[x, axes]
        return self.emit(indexing.slice_, self.whole(x), window=self.window(x, axes)) if x.shape else self.whole(x)

    def is_better_repeated(self, op: Op, axes: Axes) -> bool:
        """Whether each step does `op` on its own blocks: a view is free, and a mask would be as large as a member."""
        if not can_follow(op) or op.primitive in (contract, reduction.reduce):
            return False
        return op.primitive.is_view or {self.chain.rows, self.chain.columns} <= set(axes)

    def repeat(self, op: Op, operands: Operands, axes: Axes) -> Operand:
        """`op` on blocks of its operands."""
        self.source = op.source
        return on_blocks(self, op, operands, indexing.window_shape(self.window(op.result, axes)))

    def whole(self, x: Operand) -> Operand:
        """All of `x`, as a view where that saves storing it. A constant mask keeps one value for each diagonal."""
        if isinstance(x, Constant) and (diagonals := diagonals_of(x.array)) is not None:
            rows, columns = x.shape[-2:]
            shifts = self.emit(windows, Constant(diagonals), axis=0, count=rows, length=columns, step=1, dilation=1)
            matrix = self.emit(indexing.slice_, shifts, window=(Span(rows - 1, rows, -1), Span(0, columns)))
            return movement.reshape_to(self, matrix, x.shape)
        op = self.chain.producers.get(x)
        if op and op.primitive.is_free_to_recompute:
            return self.apply(op.primitive, list(map(self.whole, op.operands)), op.params)[0]
        return self.take(self.new.get(x, x))
