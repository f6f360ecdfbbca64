"""Places the buffers between kernels in one arena, where those never live together share space."""

import bisect
from collections.abc import Iterable, Sequence

from fusetrace.codegen.costs import estimate
from fusetrace.codegen.loops import Buffer

ALIGNMENT = 64


def padded_bytes(buffer: Buffer) -> int:
    """The bytes of `buffer`, rounded up to whole cache lines."""
    return -(-estimate(buffer.type.nbytes) // ALIGNMENT) * ALIGNMENT


def plan_arena(steps: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer and the size of the arena, given the buffers that each step uses."""
    last_step = {buffer: n for n, step in enumerate(steps) for buffer in step}
    arena = _Arena()
    offsets: dict[Buffer, int] = {}
    for n, step in enumerate(steps):
        for buffer in sorted(step, key=padded_bytes, reverse=True):
            if buffer not in offsets:
                offsets[buffer] = arena.take(padded_bytes(buffer))
        for buffer in step:
            if last_step[buffer] == n:
                arena.give(offsets[buffer], padded_bytes(buffer))
    return offsets, arena.size


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []  # (start, end), in order, and never touching

    def take(self, size: int) -> int:
        """The start of the tightest gap that fits, or else of new space at the end."""
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
            self.gaps.remove((start, end))
            self.give(start + size, end - start - size)
            return start
        start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give(self, start: int, size: int) -> None:
        if not size:
            return
        end = start + size
        at = bisect.bisect(self.gaps, (start, end))
        if at < len(self.gaps) and self.gaps[at][0] == end:
            end = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            at -= 1
            start = self.gaps.pop(at)[0]
        self.gaps.insert(at, (start, end))
