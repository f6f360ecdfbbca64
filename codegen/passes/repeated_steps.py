"""Keeps the compile time of a long unrolled loop flat, by making its steps come out as equal kernels.

Without its source, `for k in range(1, 120): x[k] = f(x[k - 1])` makes 119 nests. Fusion would fill each group to the
limit, and a group would then start at any point of the loop's body. Few groups would be alike, and all the code would
be compiled. This module tells fusion where to stop, so that `merge_kernels` finds one kernel for all steps:

    kernel0: steps 1 to 15            kernel0(x, n0): x[i + n0 + 40] = f(x[i + n0])
    kernel1: steps 16 to 30     ->    launched with n0 = 0, 40, 80, ...
    ...

The loop itself is gone by now, so a step is recognised by how often its operations recur. `repeated_kinds` keeps two
steps from sharing a loop, and `regular_starts` says where to cut when small neighbours are packed into one group.
Neither does anything in a short program, where fewer launches are worth more than less code.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fusetrace.codegen.loop_ir.costs import KERNEL_LIMIT
from fusetrace.codegen.loop_ir.nests import Nest

_LONG_BLOCK = 8 * KERNEL_LIMIT  # from this code size on, compile time counts for more than launches
_LOOP_COPIES = 6  # about how often unrolling and tails repeat a statement of a loop
_OFTEN = 16  # a kind of piece that occurs more often is a step of a loop
_FEW_LENGTHS = 8  # with more lengths of runs, as in a triangular loop, a group takes 1, 2, 4... steps


class Piece(NamedTuple):
    """What could be a group by itself: a fused loop, or scalar code. Those of one `kind` have the same primitives."""

    kind: Hashable
    code_size: int
    has_loop: bool


def repeated_kinds(nests: Sequence[Nest]) -> dict[Nest, Hashable]:
    """The kind of each nest that is a step of a long Python loop. Two nests of one kind should not fuse.

    A kind is the depth of the nest with the primitive and source line of each of its operations.
    """
    if sum(len(nest.body) for nest in nests) < _LONG_BLOCK // _LOOP_COPIES:
        return {}
    kinds = {
        nest: (len(nest.counters), *[(op.primitive, op.source) for op in nest.ops]) for nest in nests if nest.counters
    }
    counts = collections.Counter(kinds.values())
    return {nest: kind for nest, kind in kinds.items() if counts[kind] > _OFTEN}


def regular_starts(pieces: Sequence[Piece]) -> set[int]:
    """The positions of the pieces that must start a group.

    Pieces that recur about equally often are taken to belong to one Python loop, and a group starts wherever such a
    run does: for `B A A A B A A A A A`, at each `B` and at the `A` after it. A long run is cut into equal lengths.
    """
    if sum(piece.code_size * (_LOOP_COPIES if piece.has_loop else 1) for piece in pieces) < _LONG_BLOCK:
        return set()
    counts = collections.Counter(piece.kind for piece in pieces)

    def level(position: int) -> tuple[int, bool] | None:
        """Equal for the pieces of one Python loop, and None for those of none."""
        count = counts[pieces[position].kind]
        return (count.bit_length(), pieces[position].has_loop) if count > _OFTEN else None

    runs = [(key, list(run)) for key, run in itertools.groupby(range(len(pieces)), level)]
    is_ragged = len({len(run) for key, run in runs if key}) > _FEW_LENGTHS
    starts = {run[0] for _, run in runs}
    for key, run in runs:
        if key is None:
            continue
        fitting = KERNEL_LIMIT * len(run) // max(1, sum(pieces[n].code_size for n in run))
        # Several loops in one kernel would each need parameters for their extents and offsets.
        most = 1 if pieces[run[0]].has_loop else max(1, fitting)
        starts.update(run[n] for n in _cuts(len(run), most, is_ragged))
    return starts


def _cuts(count: int, most: int, powers_of_two: bool) -> Iterator[int]:
    """The start of each chunk, when `count` pieces are taken at `most` so many at a time."""
    start = 0
    while start < count:
        yield start
        length = min(most, count - start)
        if powers_of_two:
            length = 1 << (length.bit_length() - 1)
        start += length
