"""Chooses what the backward pass gets from the forward pass, and what it computes again.

Views are always repeated, since they cost nothing. A loop or a branch adds more reasons, as its residuals must leave
it, and a loop's are stacked for every step:

| A residual that | Is |
|---|---|
| is read from an array that stays as it is, such as `w[i]` | read again |
| is read from a part of a carry that nothing overwrites later (`lasting.py`) | read again, from the loop's result |
| is cheap arithmetic on such values, or on others that are saved anyway | computed again |
| has a shape that only the region knows, such as `f64[i]` | padded to its upper bound, and trimmed again |
| has no such bound, as the stacks of an inner `while` | computed again, from smaller values |
"""

import math
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, Value
from fusetrace.ir.ops import indexing, movement, sizing
from fusetrace.ir.ops.elementwise import Comparison, Elementwise
from fusetrace.ir.ops.indexing import SliceParams
from fusetrace.ir.scopes import Local, bound_by, bound_in, free_locals, locals_in, mentioned_in
from fusetrace.ir.sizes import Size, bounds_of, substitute, symbols_of
from fusetrace.ir.transforms.lasting import LastingReads
from fusetrace.ir.types import ArrayType

_USUAL_MEMORY = 512 * 2**20
_CHEAP, _MOST_REPEATED = 5, 16  # the cost of one operation, and of all behind one value, that beats a store and a load
_MOST_PADDED = 2**28  # bytes; a larger bound is likely to be far from the truth


def default_memory() -> int:
    """The bytes that loops may keep for the backward pass, unless a call says otherwise."""
    text = os.environ.get("FUSETRACE_GRADIENT_MEMORY", "").strip()
    if text and not text.isdecimal():
        raise InvalidValueError(f"FUSETRACE_GRADIENT_MEMORY must be a number of bytes, not {text!r}")
    return max(int(text), 1) if text else _USUAL_MEMORY  # the length of a block is found by dividing by it


class Enclosure(NamedTuple):
    """The loop or branch that a graph is the body of."""

    stable: tuple[bool, ...]  # the parameters that the backward pass has at no cost
    counter: Local | None = None  # the loop's index
    saves_only_params: bool = False  # as a checkpoint does
    is_loop: bool = False
    carries: range = range(0)  # the positions among the parameters of the carries whose final value that pass has
    is_reversed: bool = False  # whether the index counts down
    lends: bool = True  # whether loops within it may count on reading its arrays again


def typical(size: Size) -> float:
    """The upper bound of `size`, or if it has none, its value with 1024 for each symbol."""
    high = bounds_of(size)[1]
    return high if high < math.inf else bounds_of(substitute(size, dict.fromkeys(symbols_of(size), 1024)))[1]


class Residuals:
    """What the graph `late` needs of the values that `early` has built.

    `early` must give the `values`, and `late` must take them as `params` and run the `prologue` before its own
    operations. `finals` maps some of the values, which are versions of a carry, to its last version in the step.
    Those need no stack, since the loop's result will do for them.

    It starts from the values that `late` reads, which are `needed`. A backward sweep over `early` then chooses the
    operations to repeat, and each of those replaces its results in that set by its operands.
    """

    def __init__(
        self,
        early: Builder,
        late: Graph,
        needed: set[Operand],
        stable: Collection[Operand],
        within: Enclosure | None,
        lasting: LastingReads,
    ) -> None:
        self.early, self.within, self.needed = early, within, needed
        self.symbols = set(free_locals(late)) if early.bound else set()  # the local symbols that `late` needs
        # The symbols that cannot leave the region, and so cannot be in the shape of a residual.
        self.own = early.bound | ({within.counter} if within and within.counter else set())
        self.stable = set(stable)
        self.cheap: dict[Operand, int] = dict.fromkeys(stable, 0)  # what it costs to compute each from those
        for op in early.ops:
            if op.primitive.is_view and op.operands[0] in self.stable:
                self.stable.add(op.result)
            if within and within.is_loop:
                self._note_if_cheap(op, lasting)
        repeated = {op for op in reversed(early.ops) if self._repeat(op)}
        readers = [*[op for op in early.ops if op in repeated], *late.ops]
        self.finals = {
            x: carry.last
            for x, carry in lasting.carries.items()
            if x in needed and x not in late.outputs and lasting.serves(x, [op for op in readers if x in op.operands])
        }
        self.values: list[Operand] = [x for x in early.params if x in needed]
        self.params: list[Value] = [x for x in early.params if x in needed]
        self.prologue: list[Op] = []
        for op in list(early.ops):
            if op in repeated:
                self.prologue.append(op)
            elif op.primitive.binds_size and not self.symbols.isdisjoint(bound_in(op.params)):
                self._save(early.emit(movement.count, size=bound_by([op])[0].size))  # which keeps the binding alive
            else:
                for x in op.results:
                    if x in needed:
                        self._save(x)

    def _note_if_cheap(self, op: Op, lasting: LastingReads) -> None:
        if op.primitive is indexing.slice_ and lasting.serves(op.operands[0], [op]):
            self.cheap[op.result] = 0
        elif _is_repeatable(op) and all(x in self.cheap or isinstance(x, Constant) for x in op.operands):
            own_cost = 0 if op.primitive.is_view else op.primitive.cost
            cost = own_cost + sum(self.cheap.get(x, 0) for x in set(op.operands))
            if cost <= _MOST_REPEATED:
                self.cheap[op.result] = cost

    def _adds_nothing(self, op: Op) -> bool:
        """Whether the operands of cheap arithmetic, but for those saved anyway, are no larger than its result."""
        if not (isinstance(op.primitive, Elementwise) and _is_repeatable(op) and op.primitive.cost <= _CHEAP):
            return False
        new = {x for x in op.operands if not (isinstance(x, Constant) or x in self.cheap or x in self.needed)}
        return sum(x.dtype.itemsize for x in new) <= op.result.dtype.itemsize

    def _repeat(self, op: Op) -> bool:
        """Whether `late` computes `op` again. If so, it needs the operands in place of the results."""
        wanted = [x for x in op.results if x in self.needed]
        if self.own:
            self.symbols |= locals_in(tuple(x.shape for x in wanted))
        if op.primitive.binds_size:
            is_repeated = self.within is not None and not self.symbols.isdisjoint(bound_in(op.params))
        else:
            is_repeated = bool(wanted) and self._is_better_repeated(op, wanted)
        if is_repeated:
            self.needed.difference_update(wanted)
            self.needed.update(x for x in op.operands if not isinstance(x, Constant))
            self.symbols |= mentioned_in(op.params) if self.own else set()
        return is_repeated

    def _is_better_repeated(self, op: Op, wanted: Sequence[Value]) -> bool:
        if op.primitive.is_free_to_recompute:
            return True
        if op.primitive in (indexing.slice_, indexing.gather) and op.operands[0] in self.stable:
            return op.primitive is indexing.slice_ or bool(op.result.shape and self.within)
        if self.within is None:
            return False
        if self.within.is_loop and (wanted[0] in self.cheap or self._adds_nothing(op)):
            return True
        if self.within.saves_only_params or any(self._room(x) is None for x in wanted):
            if not op.primitive.is_pure(op.params):
                raise InvalidValueError(
                    "the backward pass of this loop would have to call back a second time", op.source
                )
            return True
        return False

    def _room(self, x: Operand) -> ArrayType | None:
        """The type to which `x` is padded to leave the region, or None if that has no bound or is too large."""
        if self.own.isdisjoint(locals_in(x.shape)):
            return x.type
        shape = sizing.padded_shape(x.shape, self.own)
        room = None if shape is None else ArrayType(x.dtype, shape)
        return room if room and typical(room.nbytes) <= _MOST_PADDED else None

    def _save(self, x: Operand) -> None:
        """Make `x` a residual. If it must be padded, the prologue trims it again."""
        assert isinstance(x, Value)
        room = self._room(x) if self.within else x.type
        assert room is not None
        self.values.append(sizing.padded(self.early, x, room.shape))
        self.params.append(x if room == x.type else Value(room))
        if room != x.type:
            window = SliceParams(window=indexing.whole(x.shape))
            self.prologue.append(Op(indexing.slice_, (self.params[-1],), window, (x,), None))


def _is_repeatable(op: Op) -> bool:
    """Floats are not compared again, since a repeated product might be fused with a sum in another way."""
    if isinstance(op.primitive, Comparison):
        return op.operands[0].dtype.kind in "biu"
    is_plain = op.primitive.is_view or op.primitive.is_free_to_recompute or op.primitive is indexing.gather
    return (is_plain or isinstance(op.primitive, Elementwise)) and not op.has_effect


def typical_bytes(values: Operands) -> float:
    """About how much memory `values` take."""
    return sum(typical(x.type.nbytes) for x in values)
