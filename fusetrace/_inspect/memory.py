"""How many bytes a group moves, and how many are live during each launch."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType

from fusetrace._inspect.labels import Bytes
from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.loop_ir.loops import (
    Body,
    Buffer,
    Call,
    Counter,
    Index,
    Store,
    enclose,
    index_symbols,
    whole_loop,
)
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.program import Planned, Program, ScheduledGroup
from fusetrace.codegen.loop_ir.traversal import accesses, walk
from fusetrace.ir.sizes import Shape, Size, Symbol, substitute, symbols_of

_NO_SIZES: Mapping[Symbol, Size] = MappingProxyType({})
_Touched = dict[tuple[Buffer, Index], Bytes]


def bytes_moved(group: ScheduledGroup, sizes: Mapping[Symbol, Size] = _NO_SIZES) -> tuple[Bytes, Bytes]:
    """What one run of `group` reads and writes. An element counts once, and what stays in the group not at all.

    `sizes` has the values of the sizes that vary, if they are known.
    """
    in_memory = {buffer for launch in group.launches for buffer in launch.buffers}
    reads: _Touched = {}
    writes: _Touched = {}
    for statement, path in walk(_loops(group.group.code)):
        updates = isinstance(statement, Store) and statement.combine is not None and statement.start is None
        for buffer, at, is_write in accesses(statement):
            if buffer in in_memory:
                counters = index_symbols(at)
                amount = _bytes(buffer, tuple(loop.extent for loop in path if loop.counter in counters), sizes)
                if isinstance(statement, Call):  # a routine gets a pointer, and covers all that follows
                    amount = _bytes(buffer, buffer.type.shape, sizes)
                if (updates or not is_write) and (buffer, at) not in writes:
                    reads[buffer, at] = amount
                if is_write:
                    writes[buffer, at] = amount
    return _total(reads, sizes), _total(writes, sizes)


def live_bytes(program: Program) -> list[Bytes]:
    """For each launch, the size of the temporaries that hold a value while it runs."""
    count = len(program.launches)
    changes, varying = [0] * (count + 1), [0] * (count + 1)
    for buffer, (start, stop) in _lifetimes(program).items():
        size = _bytes(buffer, buffer.type.shape)
        for position, sign in ((start, 1), (stop, -1)):
            changes[position] += sign * size.count
            varying[position] += sign * size.is_estimate
    return [Bytes(n, v > 0) for n, v in zip(itertools.accumulate(changes[:count]), itertools.accumulate(varying))]


def _loops(code: Body | TiledProduct) -> Body:
    """A product touches the same elements as this one nest does."""
    if not isinstance(code, TiledProduct):
        return code
    counters = code.batch + code.rows + code.columns + code.summed
    return enclose([whole_loop(c) for c in counters], (*code.left.body, *code.right.body, *code.epilogue))


def _bytes(buffer: Buffer, extents: Shape, sizes: Mapping[Symbol, Size] = _NO_SIZES) -> Bytes:
    extents = tuple(substitute(extent, sizes) for extent in extents)
    varies = any(not isinstance(symbol, Counter) for extent in extents for symbol in symbols_of(extent))
    return Bytes(math.prod(map(estimate, extents)) * buffer.type.dtype.itemsize, varies)


def _total(touched: _Touched, sizes: Mapping[Symbol, Size]) -> Bytes:
    """The accesses to one buffer may overlap, as a stencil's do, so they count for no more than all of it."""
    sums: dict[Buffer, Bytes] = collections.defaultdict(Bytes)
    for (buffer, _), amount in touched.items():
        sums[buffer] += amount
    return sum((min(amount, _bytes(buffer, buffer.type.shape, sizes)) for buffer, amount in sums.items()), Bytes())


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    """The range of launches over which each temporary is needed."""
    passed = {*program.inputs, *program.outputs, *program.constants}
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffers, start, stop in _needs(program.steps, 0):
        for buffer in set(buffers) - passed:
            first, last = spans.get(buffer, (start, stop))
            spans[buffer] = min(first, start), max(last, stop)
    return spans


def _needs(steps: Sequence[Planned], position: int) -> Iterator[tuple[list[Buffer], int, int]]:
    """Buffers with a range of launches that needs them. Those of a loop or branch are needed all through it."""
    for step in steps:
        if isinstance(step, Control):
            start = position
            for need in _needs([inner for body in step.bodies for inner in body], start):
                yield need
                position = need[2]
            yield step.buffers, start, position
        else:
            for launch in step.launches:
                yield launch.buffers, position, position + 1
                position += 1
