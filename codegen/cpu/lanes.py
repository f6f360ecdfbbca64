"""Outer-loop vectorization: runs independent steps in lanes, with all the branches and loops that they hold.

    for t < 3000:                                 masked for t < 3000 by 8:
      for k < 699:                                  for k < 699:
        x[t, k + 1] /= 1 + x[t, k]        ->          x[t, k + 1] /= 1 + x[t, k]

The inner loop cannot run in vectors, and waits for each division. Eight rows at a time share that wait. A sum of
floats within a step keeps its order. If the outer loop is the one that walks memory in order, this also does the work
of an interchange, on a tile as wide as the lanes.

`choose_lanes` picks the loops by an estimate of the cycles with and without. `privatize_lanes` later gives each lane
its own local buffers, and `llvm/masking.py` writes the branches as masks.
"""

import math

from fusetrace.codegen.cpu.vectorize import can_vectorize
from fusetrace.codegen.loop_ir.costs import KERNEL_LIMIT, code_size, estimate, is_unbounded
from fusetrace.codegen.loop_ir.loops import (
    Bind,
    Body,
    Buffer,
    Call,
    Compute,
    If,
    Indirect,
    Load,
    Loop,
    Position,
    Scalar,
    Statement,
    Store,
)
from fusetrace.codegen.loop_ir.traversal import map_loops, operands_of, readdress, walk
from fusetrace.codegen.passes.shrink_buffers import uses_of
from fusetrace.codegen.target import Target
from fusetrace.ir.foreign.special import SpecialFunction
from fusetrace.ir.sizes import Size, Symbol, atoms_of, stride_of, symbols_of
from fusetrace.ir.types import ArrayType, is_float

_GATHER, _SCATTER = 1.2, 1.5  # the cycles to load or store one lane by itself
_MISPREDICTION = 3.0  # the cycles that a branch loses, on average
_FOLD = 8.0  # the cycles to combine the lanes of a reduction
_STREAMED_BYTE = 0.3  # the cycles to fetch a byte that is in no cache
_CACHES_IN_A_STREAM = 16  # the last-level cache is about so many times a core's own
_WAITING = 3  # how much longer arithmetic takes in a serial loop, where each step needs the one before
_IDLE = 1.6  # how much longer lanes take in a loop that some of them leave early
_STEPS_FROM_DATA = 16  # of a loop whose extent comes from data
_WORTH = 0.75  # a loop is masked if it then takes less than this share of its cycles
_MOST_LANE_BYTES = 2**18  # of the local buffers of all lanes together


def choose_lanes(body: Body, target: Target) -> Body:
    """`body`, in which the loops that gain most from lanes are masked."""
    if not any(loop.number is not None and loop.role == "free" for _, path in walk(body) for loop in path):
        return body
    return _Chooser(body, target).best(body, is_serial=False)[0]


def privatize_lanes(body: Body) -> Body:
    """`body`, in which the local buffers of each masked loop have room for all lanes."""

    def privatized(loop: Loop) -> Loop:
        if loop.mode != "masked":
            return loop
        own = _own_buffers(loop, body)
        wide = {b: Buffer(ArrayType(b.type.dtype, (b.type.size, loop.widths[0])), "lanes") for b in own}
        return loop._replace(body=readdress(loop.body, lambda buffer, at: (wide.get(buffer, buffer), at)))

    return map_loops(body, privatized)


def _own_buffers(loop: Loop, body: Body) -> set[Buffer]:
    """The local buffers that `body` uses only within `loop`."""
    everywhere = uses_of(body)
    return {b for b, uses in uses_of(loop.body).items() if b.space == "local" and len(uses) == len(everywhere[b])}


def _steps(loop: Loop) -> float:
    return _STEPS_FROM_DATA if is_unbounded(loop.extent) else min(estimate(loop.extent), 2**20)


def _streaming(loop: Loop, target: Target) -> float:
    """The cycles that `loop` waits for memory, if it reads far more than the cache holds.

    Lanes of an outer loop share each element that they all read, and so pass over it once for many steps.
    """
    loads = {(s.buffer, s.at) for s, _ in walk(loop.body) if isinstance(s, Load) and s.buffer.space == "memory"}
    step_bytes = sum(b.type.dtype.itemsize for b, (at,) in loads if loop.counter in symbols_of(at))
    is_streamed = step_bytes * estimate(loop.extent) > _CACHES_IN_A_STREAM * target.cache_bytes
    return _steps(loop) * step_bytes * _STREAMED_BYTE if is_streamed and not is_unbounded(loop.extent) else 0


def _enters_a_while(s: If) -> bool:
    """Whether `s` is the first test of a `while`, which nearly always holds."""
    return not s.otherwise and any(isinstance(inner, Loop) and inner.mode == "endless" for inner in s.then)


def _has_no_vector_form(s: Compute) -> bool:
    """The dearest primitives call the C library, and x86 divides integers one by one."""
    return s.primitive.cost >= (60 if is_float(s.result.dtype) else 20)


class _Chooser:
    """Goes through a kernel's `whole` body from the inside out, and masks each loop that it estimates to gain."""

    def __init__(self, whole: Body, target: Target) -> None:
        self.whole, self.target = whole, target

    def lanes(self, body: Body) -> int:
        """How many of the widest floats that `body` loads fit in a vector. With none, it counts in int64s."""
        sizes = [s.result.dtype.itemsize for s, _ in walk(body) if isinstance(s, Load) and is_float(s.result.dtype)]
        return self.target.vector_bytes // max(4, *sizes) if sizes else self.target.vector_bytes // 8

    def best(self, body: Body, is_serial: bool) -> tuple[Body, float]:
        """`body` with its best choices, and the cycles that it then takes."""
        result: list[Statement] = []
        cycles: float = 0
        for s in body:
            if isinstance(s, Loop):
                s, cost = self.best_loop(s, is_serial)
            elif isinstance(s, If):
                (then, first), (otherwise, second) = (self.best(side, is_serial) for side in (s.then, s.otherwise))
                cost = (first if _enters_a_while(s) else (first + second) / 2) + _MISPREDICTION
                s = If(s.condition, then, otherwise)
            elif isinstance(s, Compute):
                cost = s.primitive.cost * (_WAITING if is_serial and is_float(s.result.dtype) else 1) / 2
            else:
                # What is always read or written at position 0 is taken for a scalar, which LLVM keeps in a register.
                is_in_memory = isinstance(s, Load | Store) and s.buffer.space != "register" and s.at[0] != 0
                cost = 0.5 if is_in_memory else 0
            result.append(s)
            cycles += cost
        return tuple(result), cycles

    def best_loop(self, loop: Loop, is_serial: bool) -> tuple[Loop, float]:
        lanes, steps = self.lanes(loop.body), _steps(loop)
        if can_vectorize(loop):
            step = _InLanes(loop, set(), lanes).cycles(loop.body)
            cycles = step * lanes * math.ceil(steps / lanes) + _FOLD * (loop.role == "reduce")
            return loop, cycles + _streaming(loop, self.target)
        body, step = self.best(loop.body, is_serial if loop.mode == "unrolled" else loop.role == "serial")
        if loop.role == "free" and loop.number is not None and steps >= lanes and self.can_mask(loop, lanes):
            in_lanes = _InLanes(loop, _own_buffers(loop, self.whole), lanes)
            masked = in_lanes.cycles(loop.body) * lanes * math.ceil(steps / lanes)
            if masked < _WORTH * step * steps:
                return loop._replace(mode="masked", widths=(_width(loop, lanes, in_lanes),)), masked
        return loop._replace(body=body), step * steps

    def can_mask(self, loop: Loop, lanes: int) -> bool:
        """Whether `loop` is small enough for two vectors of `lanes`, and holds only what can run under a mask."""
        lane_bytes = sum(estimate(b.type.nbytes) for b in _own_buffers(loop, self.whole))
        if code_size(loop.body) > 2 * KERNEL_LIMIT or 2 * lanes * lane_bytes > _MOST_LANE_BYTES:
            return False
        return all(_suits_masks(s, loop) for s, _ in walk(loop.body))


def _suits_masks(s: Statement, loop: Loop) -> bool:
    if isinstance(s, Load | Store):  # if the counter picks a register, `promote` has counted on its being unrolled
        return s.buffer.space != "register" or loop.counter not in symbols_of(s.at[0])
    if isinstance(s, Compute):  # SciPy's loops take no mask, and may be slow on what an idle lane holds
        return not isinstance(s.primitive, SpecialFunction)
    return not isinstance(s, Call)


def _width(loop: Loop, lanes: int, in_lanes: "_InLanes") -> int:
    """Two vectors at a time hide latency. But lanes that lie apart are streams, and a cache follows only so many."""
    is_wide = not in_lanes.streams and _steps(loop) >= 8 * lanes and code_size(loop.body) <= KERNEL_LIMIT // 2
    return lanes * (2 if is_wide else 1)


class _InLanes:
    """Estimates the cycles of one step of `loop` if it runs in `lanes`, and so finds what differs between them."""

    def __init__(self, loop: Loop, own: set[Buffer], lanes: int) -> None:
        self.counter, self.own, self.lanes = loop.counter, own, lanes
        self.varying: set[Scalar | Symbol | Buffer] = set(own)
        self.streams = 0  # the accesses within inner loops whose lanes are not neighbours

    def is_scattered(self, size: Size) -> bool:
        """Whether `size` differs between the lanes by way of data, and not only of the counter."""
        indirect = [atom.temp for atom in atoms_of(size) if isinstance(atom, Indirect)]
        return not self.varying.isdisjoint([*symbols_of(size), *indirect])

    def varies(self, size: Size) -> bool:
        return self.is_scattered(size) or self.counter in symbols_of(size)

    def note(self, s: Statement) -> bool:
        """Whether `s` reads something that differs between the lanes. If so, what it sets counts as `varying` too."""
        varies = not self.varying.isdisjoint(operands_of(s))
        if isinstance(s, Load | Store):
            varies |= self.varies(s.at[0]) or s.buffer in self.varying
        elif isinstance(s, Position):
            varies |= self.varies(s.value)
        if not varies:
            return False
        if isinstance(s, Load | Position | Compute):
            self.varying.add(s.result)
        elif isinstance(s, Bind):
            self.varying.add(s.symbol)
        elif isinstance(s, Store) and s.buffer.space == "register":
            self.varying.add(s.buffer)
        return True

    def cycles(self, body: Body, is_nested: bool = False) -> float:
        return sum(self.statement(s, is_nested) for s in body)

    def statement(self, s: Statement, is_nested: bool) -> float:
        if isinstance(s, Loop):
            idle = _IDLE if s.mode == "endless" or self.varies(s.extent) else 1
            return _steps(s) * idle * self.cycles(s.body, is_nested or s.mode != "unrolled")
        if isinstance(s, If):
            return self.cycles(s.then + s.otherwise, is_nested) + 1 / self.lanes
        varies = self.note(s)
        if isinstance(s, Compute):
            return s.primitive.cost / (2 if varies and _has_no_vector_form(s) else self.lanes)
        if not isinstance(s, Load | Store) or s.buffer.space == "register":
            return 0
        if isinstance(s, Load) and s.buffer in self.own and s.buffer.type.size == 1:  # which is in a register
            return 0
        strides = (0,) if s.buffer in self.own else (0, 1, -1)
        if not self.is_scattered(s.at[0]) and stride_of(s.at[0], self.counter) in strides:
            return 1 / self.lanes
        self.streams += is_nested
        return _GATHER if isinstance(s, Load) else _SCATTER
