"""Dependence analysis: which accesses can touch the same element. Every answer errs on the side of a conflict.

Two accesses to one buffer, of which one writes, conflict unless their ranges are `disjoint`, or they meet only in the
`same_iteration` of a loop that they are about to share. Distinct buffers never alias.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from fusetrace.codegen.loop_ir.loops import (
    Buffer,
    Call,
    Check,
    Counter,
    Index,
    Indirect,
    Statement,
    Temp,
    is_nest_counter,
)
from fusetrace.codegen.loop_ir.traversal import accesses, walk
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Poly, Size, Symbol, bounds_of, product, proved_negative, stride_of, substitute, terms_of
from fusetrace.ir.types import BOOL, INT64, ArrayType

# A dummy buffer that orders side effects. Checks write it and writes to arguments read it, so neither passes the other.
STATUS = Buffer(ArrayType(BOOL, ()))
_ANYWHERE = Indirect(Temp(INT64), frozenset(), (0, math.inf)).size


class Footprint:
    """The indices at which some statements read and write each buffer."""

    def __init__(self, body: Iterable[Statement] = ()) -> None:
        self.reads: dict[Buffer, set[Index]] = {}
        self.writes: dict[Buffer, set[Index]] = {}
        for statement, _ in walk(body):
            for buffer, at, writes in accesses(statement):
                if isinstance(statement, Call):  # which goes on from its pointers as far as it likes
                    at = tuple(_ANYWHERE if position == 0 else position for position in at)
                (self.writes if writes else self.reads).setdefault(buffer, set()).add(at)
            if isinstance(statement, Check):
                self.writes[STATUS] = {()}

    def add(self, other: "Footprint") -> None:
        """Include `other`."""
        for mine, theirs in ((self.reads, other.reads), (self.writes, other.writes)):
            for buffer, indices in theirs.items():
                mine.setdefault(buffer, set()).update(indices)

    def shares_with(self, other: "Footprint") -> bool:
        """Whether both touch some buffer that is more than a scalar, so that fusing them could save traffic."""
        mine = self.reads.keys() | self.writes.keys()
        return any(buffer in mine and buffer.type.size != 1 for buffer in (*other.reads, *other.writes))

    def depends_on(self, other: "Footprint") -> bool:
        """Whether one writes a buffer that the other touches, so that their order matters."""
        return not (
            self.writes.keys().isdisjoint(other.reads)
            and self.writes.keys().isdisjoint(other.writes)
            and self.reads.keys().isdisjoint(other.writes)
        )

    def conflict(self, other: "Footprint", harmless: Callable[[Index, Index], bool]) -> Buffer | None:
        """A buffer that one writes and the other touches, at two indices that may overlap and are not `harmless`."""
        pairs = (self.writes, other.reads), (self.writes, other.writes), (self.reads, other.writes)
        for mine, theirs in pairs:
            for buffer, indices in theirs.items():
                if not all(harmless(a, b) or disjoint(a, b) for a in mine.get(buffer, ()) for b in indices):
                    return buffer
        return None


def disjoint(a: Index, b: Index) -> bool:
    """Whether no iteration of one access touches an element of the other."""
    ranges = zip(map(bounds_of, a), map(bounds_of, b))
    return any(p[1] < q[0] or q[1] < p[0] for p, q in ranges) or any(map(_are_apart, a, b))


@functools.lru_cache(maxsize=4096)
def _are_apart(p: Size, q: Size) -> bool:
    """Whether two positions differ, given that a local symbol has the same value in both: `k` and `k + 1 + i` do."""
    if not locals_in((p, q)):
        return False
    # Two accesses may be in different iterations of a nest.
    own = [s for s in q.symbols if is_nest_counter(s)] if isinstance(q, Poly) else []
    gap = p - substitute(q, {c: Symbol(c.name, limit=c.limit).size for c in own})
    return proved_nonzero(gap)


def proved_nonzero(gap: Size) -> bool:
    """Whether the `gap` between two positions is always positive, or always negative."""
    return bool(proved_negative(gap) or proved_negative(-gap))


def same_element_only(a: Index, b: Index, loops: Sequence[Counter]) -> bool:
    """Whether two accesses within one nest of `loops` can touch an element only in the same iteration of all.

    A store may then overwrite what the nest loads, as in `a[i, k:] -= a[k, k:]`, whether or not `i` is `k`.
    """
    return a == b or all(same_iteration(a, b, [c]) for c in loops)


def same_iteration(a: Index, b: Index, loops: Sequence[Counter]) -> bool:
    """Whether two accesses can touch one element only in the same iteration of the last of `loops`.

    The other `loops` enclose that one, and stay in one iteration. This is the legality test of fusion: such a
    dependence has distance 0, so it survives when two loops over that counter become one. For a loop over `i`:

        a[i, j] and a[i, k]          yes: the first axis names the iteration
        a[8*i + j] twice, j < 8      yes: the inner loop stays within one stride
        a[i] and a[i + 1]            no: the next iteration touches it too
        a[j] twice                   no: every iteration touches it
    """
    return any(p == q and _identifies(p, tuple(loops)) for p, q in zip(a, b))


@functools.lru_cache(maxsize=4096)
def _identifies(position: Size, loops: Sequence[Counter]) -> bool:
    """Whether `position` differs in each iteration of the last of `loops`, whatever inner loops add."""
    stride = stride_of(position, loops[-1])
    if not isinstance(stride, int) or stride == 0:
        return False
    inner = substitute(position, dict.fromkeys(loops, 0))
    if locals_in(inner):  # a term that has no counter of a nest is the same in all iterations
        terms = [(c, atoms) for atoms, c in terms_of(inner).items()]
        inner = sum(
            c * product(atom.size for atom in atoms)
            for c, atoms in terms
            if any(is_nest_counter(symbol) for atom in atoms for symbol in atom.symbols)
        )
    low, high = bounds_of(inner)
    return high - low < abs(stride)
