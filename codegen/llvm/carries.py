"""Scalar replacement: keeps the small arrays of a serial loop in registers for as long as it runs.

Otherwise each step would wait for its own stores to come back from memory, and longest where it reads as one vector
what it wrote as scalars.

    for t < 1000:                         v = m0[0:4]
      vector for i < 4 by 4:      ->      for t < 1000:
        t0 = m0[i]                          v = f(v)
        m0[i] = f(t0)                     m0[0:4] = v
"""

import collections
import itertools
from collections.abc import Iterator

from fusetrace.codegen.llvm.builder import Type, Val
from fusetrace.codegen.llvm.math.conversions import memory_type
from fusetrace.codegen.loop_ir.loops import Buffer, Load, Loop, Path, Store
from fusetrace.codegen.loop_ir.traversal import accesses, branches, buffers_of, walk
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import Size, stride_of, substitute, symbols_of

Run = tuple[int, int]  # the start and stop of neighbouring elements


class CarriedBuffer:
    """A buffer as variables. It is cut at both ends of every access, so that each access covers whole variables.

    Accesses to `[0:4]` and to `[1]`, for example, make the variables `[0:1]`, `[1:2]` and `[2:4]`.
    """

    def __init__(self, buffer: Buffer, pointer: Val, runs: set[Run]) -> None:
        self.pointer, self.element = pointer, memory_type(buffer.type.dtype)
        ends = sorted({end for run in runs for end in run})
        used = [(a, b) for a, b in itertools.pairwise(ends) if any(start <= a < stop for start, stop in runs)]
        self.parts = {
            (a, b): pointer.f.variable(pointer.at(a, self.element).load(Type(self.element.name, b - a)))
            for a, b in used
        }

    def read(self, start: int, count: int) -> Val:
        """`count` elements from `start`."""
        return self.pointer.f.joined([self.parts[run].get() for run in self._covering(start, count)])

    def write(self, start: int, value: Val) -> None:
        """Replace the elements from `start`."""
        for a, b in self._covering(start, value.type.lanes):
            self.parts[a, b].set(value if b - a == value.type.lanes else value.shuffle(range(a - start, b - start)))

    def _covering(self, start: int, count: int) -> list[Run]:
        runs = [(a, b) for a, b in self.parts if start <= a < start + count]
        assert (runs[0][0], runs[-1][1]) == (start, start + count), "`holdable` foresaw this access"
        return runs

    def release(self) -> None:
        """Put the elements back in memory."""
        for (start, _), part in self.parts.items():
            self.pointer.at(start, self.element).store(part.get())


def holdable(loop: Loop, target: Target) -> dict[Buffer, set[Run]]:
    """The small buffers that `loop` writes and only touches at constant positions, with the runs that it touches."""
    runs: dict[Buffer, set[Run | None]] = collections.defaultdict(set)
    room = target.vector_bytes * target.vector_registers // 2
    small = [b for b in buffers_of(loop.body, True) if isinstance(b.type.nbytes, int) and b.type.nbytes <= room]
    # Holding a buffer loads it in front of the loop, which would take a guarded load out of its branch.
    guarded = {b for branch in branches(loop.body) for b in buffers_of(branch)}
    for statement, path in walk(loop.body):
        for buffer, at, _ in accesses(statement):
            if buffer in small and buffer not in guarded and buffer.space not in ("register", "lanes"):
                runs[buffer].update(_runs(at[0], path) if isinstance(statement, Load | Store) else [None])
    return {buffer: set(filter(None, found)) for buffer, found in runs.items() if None not in found}


def _runs(at: Size, path: Path) -> Iterator[Run | None]:
    """What each copy of an access touches, or None if that is not known when compiling."""
    loops = [loop for loop in path if loop.counter in symbols_of(at)]
    choices = [_steps(loop, at) for loop in loops]
    if not all(choices):  # the position changes within a real loop
        yield None
        return
    for steps in itertools.product(*choices):
        start = substitute(at, {loop.counter: first for loop, (first, _) in zip(loops, steps)})
        width = max((width for _, width in steps), default=1)
        yield (start, start + width) if isinstance(start, int) else None


def _steps(loop: Loop, at: Size) -> list[tuple[int, int]]:
    """The first iteration and the width of each copy of the body, or nothing if the loop is not straight code."""
    if loop.mode == "unrolled" and isinstance(loop.extent, int):
        return [(n, 1) for n in range(loop.extent)]
    if loop.mode == "vector" and loop.extent == sum(loop.widths) and stride_of(at, loop.counter) == 1:
        match loop.widths:
            case (only,):
                return [(0, only)]
            case (wide, tail) if wide > tail:
                return [(0, wide), (wide, tail)]
    return []
