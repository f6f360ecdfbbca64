"""Matrix products that are large enough to run in register tiles, and the elementwise work that can join them.

Such a product has no loops until its target tiles it. It is kept as two *factors*, the statements that give one element
of each operand, and an epilogue: the statements that run on each finished sum. At first that is one store, and fusion
appends to it. A factor is most often one load. If the operand is stored narrow, as quantized weights are, it also has a
*prologue*, which widens each element on its way into a tile.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusetrace.codegen.loop_ir.costs import SHORT_AXIS, estimate
from fusetrace.codegen.loop_ir.dependence import Footprint
from fusetrace.codegen.loop_ir.loops import (
    Address,
    Body,
    Buffer,
    Compute,
    Counter,
    Load,
    Scalar,
    Store,
    Temp,
    counter,
    enclose,
    whole_loop,
)
from fusetrace.codegen.loop_ir.nests import Nest
from fusetrace.codegen.loop_ir.traversal import same_level, substitute_body
from fusetrace.ir.graph import Constant, Op
from fusetrace.ir.layout import flat_index, split_index
from fusetrace.ir.ops import elementwise
from fusetrace.ir.ops.contraction import ContractParams
from fusetrace.ir.sizes import Shape, Size, Symbol, product, stride_of
from fusetrace.ir.types import FLOAT32, FLOAT64, ArrayType

_LEAST_TILED = 2048  # multiply-adds; a smaller product does not repay packing

Finish = Callable[[Size, Size], Body]  # what to do with the sum at a row and column


class Factor(NamedTuple):
    """Straight statements that set `value` to one element of an operand."""

    body: Body
    value: Scalar

    @property
    def has_prologue(self) -> bool:
        """Whether there is more to it than one load."""
        return len(self.body) > 1

    @property
    def load(self) -> Load:
        """The load of its largest array, which decides the order in which it is best read."""
        return max((s for s in self.body if isinstance(s, Load)), key=lambda s: estimate(s.buffer.type.size))

    @property
    def address(self) -> Address:
        """Where that load reads."""
        return Address(self.load.buffer, self.load.at)


@dataclass(eq=False)
class TiledProduct:
    """`result = sum(left * right)` over `summed`, then `epilogue`, for every batch, row and column."""

    batch: tuple[Counter, ...]
    rows: tuple[Counter, ...]
    columns: tuple[Counter, ...]
    summed: tuple[Counter, ...]
    left: Factor
    right: Factor
    result: Temp
    epilogue: Body
    ops: Sequence[Op]

    @property
    def sides(self) -> Shape:
        """M, N and K: the numbers of rows, of columns and of terms in each sum."""
        return tuple(product(c.limit for c in side) for side in (self.rows, self.columns, self.summed))

    def at(self, m: Size = 0, n: Size = 0, k: Size = 0) -> dict[Symbol, Size]:
        """The values of the product's own counters at a row, column and term."""
        values: dict[Symbol, Size] = {}
        for side, position in ((self.rows, m), (self.columns, n), (self.summed, k)):
            values |= zip(side, split_index(position, tuple(c.limit for c in side)))
        return values

    @property
    def footprint(self) -> Footprint:
        """What the factors and the epilogue touch."""
        return Footprint([*self.left.body, *self.right.body, *self.epilogue])

    def read(self, operand: Factor, m: Size = 0, n: Size = 0, k: Size = 0) -> Factor:
        """An operand at a row, column and term."""
        return operand._replace(body=substitute_body(operand.body, self.at(m, n, k)))

    def strides(self, operand: Factor, terms: int | None = None) -> list[Size | None]:
        """The operand's strides along rows, columns, and all terms or the first so many."""
        m, n, k = self.sides
        sides = [counter("m", m), counter("n", n), counter("k_", terms or k)]
        buffer, at = self.read(operand, *[c.size for c in sides]).address
        return [stride_of(flat_index(at, buffer.type.shape), c) for c in sides]

    def is_symmetric(self) -> bool:
        """Whether one operand is the other's transpose, as in `a.T @ a`."""
        m, n, k = self.sides
        position, term = counter("m", m).size, counter("k_", k).size
        left, right = self.read(self.left, m=position, k=term), self.read(self.right, n=position, k=term)
        return m == n and left.address == right.address and not (left.has_prologue or right.has_prologue)

    def as_loops(self) -> Body:
        """What this product means, as plain loops. Dumps and the verifier see it so; a target tiles it instead."""
        dtype = self.result.dtype
        term = Temp(dtype)
        total = Buffer(ArrayType(dtype, ()), "local")
        adding: Body = (
            *self.left.body,
            *self.right.body,
            Compute(term, elementwise.product, (self.left.value, self.right.value)),
            Store(total, (), term, elementwise.add, frozenset(self.summed), Constant(0, dtype)),
        )
        summing = enclose([whole_loop(c)._replace(role="reduce") for c in self.summed], adding)
        headers = [whole_loop(c) for c in self.batch + self.rows + self.columns]
        return enclose(headers, [*summing, Load(self.result, total, ()), *self.epilogue])

    def as_epilogue(self, nest: Nest) -> Nest | None:
        """`nest` over this product's counters, or None unless it is elementwise on the product's result.

        A load matches the counters: if the product stores `c[m, n]` and `nest` loads `c[j, i]`, then `j` is `m`
        and `i` is `n`.
        """
        counters = self.batch + self.rows + self.columns
        if product(c.limit for c in nest.counters) != product(c.limit for c in counters):
            return None
        if any(nest.role(c) != "free" for c in nest.counters):
            return None
        written = {s.buffer: s.at for s in same_level(self.epilogue) if isinstance(s, Store)}
        mine: dict[Size, Counter] = {c.size: c for c in counters}
        theirs: dict[Size, Counter] = {c.size: c for c in nest.counters}
        loads = [s for s in same_level(nest.body) if isinstance(s, Load) and s.buffer in written]
        for load in loads:
            pairs = [(theirs.get(a), mine.get(b)) for a, b in zip(load.at, written[load.buffer])]
            values: dict[Symbol, Size] = {a: b.size for a, b in pairs if a and b and a.limit == b.limit}
            if len(set(values.values())) == len(nest.counters) == len(counters):
                return nest.renamed(counters, values)
        return None

    def can_take(self, epilogue: Nest) -> bool:
        """Whether `epilogue` may run on each tile as soon as it is done."""
        footprint = Footprint(epilogue.body)
        if Footprint(self.left.body + self.right.body).depends_on(footprint):
            return False
        return Footprint(self.epilogue).conflict(footprint, operator.eq) is None


def last_run(columns: tuple[Counter, ...], last_row: int, order: Sequence[Counter]) -> tuple[Counter, ...]:
    """The counters that count as a product's columns; the rest of `columns` then count as its batch.

    `order` has the result's axes, and `last_row` is the position there of the last row axis. The columns after it are
    contiguous in the result, so tiles over those alone store whole vectors. They are chosen if they fill the tiles.
    """
    run = tuple(c for c in columns if order.index(c) > last_row)
    length = estimate(product(c.limit for c in run))
    return run if length >= 256 or length % 64 == 0 else columns


def is_tiled(op: Op) -> bool:
    """Whether a contraction becomes a `TiledProduct`. Small, thin and integer ones are ordinary loops."""
    labels = ContractParams.of(op).labels
    sizes = labels.sizes(*op.operands)
    rows = [label for label in labels.out if label not in labels.right]
    columns = [label for label in labels.out if label not in labels.left]
    sides = [math.prod(estimate(sizes[label]) for label in side) for side in (rows, columns, labels.summed)]
    return op.result.dtype in (FLOAT32, FLOAT64) and min(sides) > SHORT_AXIS and math.prod(sides) >= _LEAST_TILED
