"""Finds the chains of a graph, chooses their blocks, and deals their sinks out to as few sweeps as it can."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusetrace.codegen.graph_passes.axes import Axes, by_label, can_follow, operand_axes
from fusetrace.codegen.loop_ir.costs import estimate, is_unbounded
from fusetrace.codegen.loop_ir.products import is_tiled
from fusetrace.ir.graph import Graph, Op, Operand
from fusetrace.ir.ops.contraction import ContractParams, contract
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.ops.movement import TransposeParams, transpose
from fusetrace.ir.ops.reduction import ReduceParams, reduce
from fusetrace.ir.sizes import Shape, Size, substitute, symbols_of

_GROWTH = 4  # how much larger a member is than the operands of its product, and than the result of a sink
_ROWS = 192  # of a block: whole tiles, enough to repay fetching the other operand, and few enough to follow a diagonal
_MOST_OPERATIONS = 128  # in a chain, and beside it in a sweep; the walks over those are recursive


class Sink(NamedTuple):
    """An operation that sums over a member, with the axes of its operands and of its result."""

    op: Op
    member: Operand
    side: int  # which operand is the member, or a transpose of it
    operands: list[Axes]
    result: Axes

    @property
    def combine(self) -> str:
        """What joins its results for two blocks."""
        return ReduceParams.of(self.op).combine if self.op.primitive is reduce else "add"


@dataclass(eq=False)
class Chain:
    """`lengths` has the length of a block along each axis that is cut. That of the `columns` never is."""

    shape: Shape
    members: set[Operand]
    sinks: list[Sink]
    producers: Mapping[Operand, Op]  # of the whole graph
    rows: int
    columns: int
    lengths: dict[int, int]

    def is_complete(self, sink: Sink) -> bool:
        """Whether one block gives a part of the result of `sink` its final value."""
        return self.lengths.keys() <= set(sink.result) and self.columns not in sink.result

    def is_repeated(self, sink: Sink) -> bool:
        """Whether each sweep computes `sink` for itself.

        The gradient of a maximum compares the elements with it, and another sweep might round those differently.
        """
        return sink.combine in ("maximum", "minimum") and self.is_complete(sink)


@dataclass(eq=False)
class Sweep:
    """The `sinks` of one loop. What is `waiting` depends on them, so the loop computes whatever it needs of that."""

    chain: Chain
    sinks: list[Sink] = field(default_factory=list)
    waiting: dict[Operand, Op] = field(default_factory=dict)

    def finished(self, x: Operand, axes: Axes) -> Sink | None:
        """The sink that gives all of this block of `x` within the loop, if there is one."""
        for sink in self.chain.sinks:
            if sink.op.result is x and sink.result == axes and self.chain.is_complete(sink):
                return sink if x in self.waiting or self.chain.is_repeated(sink) else None
        return None

    def can_take(self, sink: Sink) -> bool:
        """Whether each block of `sink` needs no more of the sinks so far than the same block."""
        own = {earlier.op.result for earlier in self.sinks}
        stack, seen = list(zip(sink.op.operands, sink.operands)), set()
        while stack:
            if (request := stack.pop()) in seen or request[0] not in self.waiting:
                continue
            seen.add(request)
            if request[0] not in own:
                op = self.waiting[request[0]]
                stack += zip(op.operands, operand_axes(op, request[1]))
            elif not self.finished(*request):
                return False
        return True


def find_chains(graph: Graph, block_bytes: int) -> list[Chain]:
    """The chains that are larger than a block, and of which nothing but sinks reads any member."""
    seeds = [op.result for op in graph.ops if _is_seed(op, block_bytes)]
    if not seeds:
        return []
    producers: dict[Operand, Op] = {x: op for op in graph.ops for x in op.results}
    readers: dict[Operand, list[Op]] = collections.defaultdict(list)
    groups: dict[Operand, set[Operand]] = {seed: {seed} for seed in seeds}
    for op in graph.ops:
        for x in dict.fromkeys(op.operands):
            readers[x].append(op)
        if isinstance(op.primitive, Elementwise) and (parts := [groups[x] for x in op.operands if x in groups]):
            joined = max(parts, key=len)
            for x in [op.result, *[x for part in parts if part is not joined for x in part]]:
                joined.add(x)
                groups[x] = joined

    def sinks_of(x: Operand, member: Operand, axes: Axes) -> list[Sink | None]:
        """For each reader of a member, or of a transpose `x` of it. None stands for one that needs it whole."""
        found: list[Sink | None] = [None] if x in graph.outputs else []
        for op in readers[x]:
            if op.primitive is transpose:
                found += sinks_of(op.result, member, tuple(axes[axis] for axis in TransposeParams.of(op).axes))
            elif not (isinstance(op.primitive, Elementwise) and x is member):
                found.append(_sink(op, x, member, axes))
        return found

    chains, position = [], {op: n for n, op in enumerate(graph.ops)}
    for members in {id(members): members for members in groups.values()}.values():
        shape = next(iter(members)).shape
        axes = tuple(None if size == 1 else axis for axis, size in enumerate(shape))
        found = [sink for x in members for sink in sinks_of(x, x, axes)]
        sinks = sorted(filter(None, found), key=lambda sink: position[sink.op])
        is_closed = len({sink.op for sink in sinks}) == len(found)
        if is_closed and sinks and len(members) <= _MOST_OPERATIONS:
            summed = [axis for axis in axes if axis is not None and axis not in sinks[0].result]
            rows = max(axis for axis in axes if axis is not None and axis != summed[-1])
            elements = block_bytes // max(x.dtype.itemsize for x in members)
            if lengths := _block_lengths(shape, rows, summed[-1], elements):
                chains.append(Chain(shape, members, sinks, producers, rows, summed[-1], lengths))
    return chains


def _is_seed(op: Op, block_bytes: int) -> bool:
    if op.primitive is not contract:
        return False
    may_be_large = estimate(op.result.type.nbytes) >= 2 * block_bytes or len(_varying(op.result)) > 1
    return may_be_large and is_tiled(op) and _dwarfs(op.result, op.operands)


def _varying(x: Operand) -> list[Size]:
    return list(filter(is_unbounded, x.shape))


def _dwarfs(member: Operand, others: Sequence[Operand]) -> bool:
    """Whether `member` is far larger than the `others`, or grows with the square of a size while they do not."""
    is_square, *are_square = (len(set(sizes)) < len(sizes) for sizes in map(_varying, [member, *others]))
    is_larger = any(
        measure(member.type.size) >= _GROWTH * sum(measure(x.type.size) for x in others)
        for measure in (estimate, _in_example)
    )
    return is_larger or (is_square and not any(are_square))


def _in_example(size: Size) -> int:
    """`size` in the call that was traced."""
    return estimate(substitute(size, {x: x.example for x in symbols_of(size) if x.example is not None}))


def _sink(op: Op, x: Operand, member: Operand, axes: Axes) -> Sink | None:
    if op.primitive is reduce:
        sink = Sink(op, member, 0, [axes], tuple(a for n, a in enumerate(axes) if n not in ReduceParams.of(op).axes))
    elif op.primitive is contract and op.operands[0] is not op.operands[1]:
        side = op.operands.index(x)
        *operands, result = by_label(op, dict(zip(ContractParams.of(op).labels[side], axes)))
        sink = Sink(op, member, side, operands, result)
    else:
        return None
    return sink if _dwarfs(member, op.results) else None


def _block_lengths(shape: Shape, rows: int, columns: int, elements: int) -> dict[int, int]:
    """Blocks of about so many `elements`: some rows, and as much of each other axis as then fits, from the last."""
    others = [axis for axis, size in enumerate(shape) if axis not in (rows, columns) and size != 1]
    if any(map(is_unbounded, shape)):  # all may turn out small, and each further cut would then leave the threads idle
        return {rows: _ROWS} if estimate(shape[rows]) > _ROWS else {}
    lengths = {rows: max(_ROWS, elements // math.prod(estimate(shape[n]) for n in (*others, columns)) // _ROWS * _ROWS)}
    room = elements // (min(lengths[rows], estimate(shape[rows])) * estimate(shape[columns]))
    for axis in reversed(others):
        size = estimate(shape[axis])
        lengths[axis] = math.ceil(size / math.ceil(size / max(room, 1)))
        room //= size
    return {axis: lengths[axis] for axis in (*others, rows) if lengths[axis] < estimate(shape[axis])}


def schedule(graph: Graph, chains: Sequence[Chain]) -> list[Op | Sweep]:
    """The operations in order, with sweeps in place of the sinks. A sweep is put off for as long as it can grow."""
    sinks = {sink.op: (chain, sink) for chain in chains for sink in chain.sinks}
    members = set().union(*[chain.members for chain in chains])
    steps: list[Op | Sweep] = []
    sweep: Sweep | None = None

    def close() -> None:
        nonlocal sweep
        if sweep:
            steps.extend([sweep, *[op for op in sweep.waiting.values() if op not in sinks]])
        sweep = None

    for op in graph.ops:
        if op in sinks:
            chain, sink = sinks[op]
            if sweep and not (sweep.chain is chain and sweep.can_take(sink)):
                close()
            sweep = sweep or Sweep(chain)
            sweep.sinks.append(sink)
            sweep.waiting[op.result] = op
        elif not sweep or sweep.waiting.keys().isdisjoint(op.operands):
            steps.append(op)
        # Any other product is better done for all rows at once.
        elif can_follow(op) and (op.primitive is not contract or op.result in members) and _has_room(sweep):
            sweep.waiting[op.result] = op
        else:
            close()
            steps.append(op)
    close()
    return steps


def _has_room(sweep: Sweep) -> bool:
    return len(sweep.waiting) < _MOST_OPERATIONS
