"""Finds the reads of a loop's carries that no later write disturbs. The backward pass repeats those on the final array.

    for i in range(n):
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])

The old `a[i, i]` is overwritten, and so is saved. But `a[i, :i]` lasts to the end of the loop, and takes no memory.
"""

import functools
from collections.abc import Iterable, Sequence

from fusetrace.ir.accesses import accesses_by, are_apart, in_earlier_step, moved
from fusetrace.ir.graph import Op, Operand
from fusetrace.ir.ops.indexing import Window
from fusetrace.ir.region import in_place_pairs
from fusetrace.ir.scopes import Local, bound_in

_MOST_WRITES = 64  # to one carry, in a step that is worth the proofs


class Carry:
    """An array that a loop's body, `ops`, only writes to in place. Each write makes a new *version* of `param`."""

    def __init__(self, param: Operand, ops: Sequence[Op]) -> None:
        self.writes: list[Window] = []
        self.versions: dict[Operand, int] = {param: 0}  # each with the number of writes before it
        self.last = param
        for op in ops:
            if self.last not in op.operands:
                continue
            for result, n in in_place_pairs(op).items():
                if op.operands[n] is self.last:
                    self.writes += [window for window, writes in accesses_by(op, n) if writes]
                    self.last = op.results[result]
                    self.versions[self.last] = len(self.writes)
                    break


class LastingReads:
    """Answers for one step of a loop, given its `carries` with their next values, and the operations around them."""

    def __init__(
        self, carries: Iterable[tuple[Operand, Operand]], ops: Sequence[Op], index: Local | None, is_reversed: bool
    ) -> None:
        self.index, self.is_reversed = index, is_reversed
        self.carries: dict[Operand, Carry] = {}  # by each of their versions
        for param, end in carries:
            if param.shape and (carry := Carry(param, ops)).last is end and len(carry.writes) <= _MOST_WRITES:
                self.carries |= dict.fromkeys(carry.versions, carry)
        self.own = frozenset(_symbols_bound_by(ops) if self.carries else ())

    def serves(self, version: Operand, readers: Sequence[Op]) -> bool:
        """Whether the final array has all that `readers` read of `version`."""
        if (carry := self.carries.get(version)) is None:
            return False
        own = self.own.union(_symbols_bound_by(readers))
        uses = [(op, n) for op in readers for n, x in enumerate(op.operands) if x is version]
        windows = {window for op, n in uses for window, _ in accesses_by(op, n)}
        return all(self._lasts(window, carry, carry.versions[version], own) for window in windows)

    def _lasts(self, window: Window, carry: Carry, written: int, inner: frozenset[Local]) -> bool:
        """Whether the rest of this step, after its first `written` writes, and all later steps leave `window` alone."""
        return all(_are_apart(write, window, None, inner) for write in carry.writes[written:]) and all(
            _are_apart(*((write, window) if self.is_reversed else (window, write)), self.index, inner)
            for write in carry.writes
        )


def _symbols_bound_by(ops: Sequence[Op]) -> set[Local]:
    nested = [inner for op in ops for region in op.regions for inner in region.walk()]
    return {symbol for op in (*ops, *nested) if not op.primitive.single_result for symbol in bound_in(op.params)}


@functools.lru_cache(maxsize=1024)
def _are_apart(earlier: Window, later: Window, index: Local | None, own: frozenset[Local]) -> bool:
    """Whether `earlier`, in any step before `index` or with None in the same step, shares nothing with `later`."""
    return are_apart(moved(earlier, in_earlier_step(index, own)), later)
