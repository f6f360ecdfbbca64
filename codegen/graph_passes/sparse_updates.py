"""Updates only the rows of a table that a lookup has used, if the update would leave the others as they are.

The gradient of `table[ids]` is a scatter into zeros, as large as the table. An optimizer then goes over all of it:

    g = zeros_like(table); g[ids] += d              g = for each of `ids`, the sum of its rows of `d`
    table = table - lr * g                    =>    new = table[ids] - lr * g
                                                    if lr * 0 != 0: table = table - lr * 0
                                                    table[ids] = new

Each value that comes of the gradient row by row is split into the *used* rows, which are computed, and the *rest*. The
rest of each must be one number throughout, or be what some table holds already. So momentum and weight decay, which
move every row, stay dense. Equal ids are added up in their order, so the result has the same bits either way.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fusetrace.codegen.graph_passes.axes import can_follow, on_blocks, operand_axes
from fusetrace.codegen.graph_passes.region_pass import in_regions
from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.ir.builder import Builder, build, types_of
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, is_literal
from fusetrace.ir.ops import elementwise, indexing, movement, reduction, sorting
from fusetrace.ir.ops.contraction import contract
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.ops.indexing import ScatterParams
from fusetrace.ir.ops.reduction import ReduceParams
from fusetrace.ir.passes.folding import fold
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.rewrites.rules import is_exactly
from fusetrace.ir.types import BOOL, INT64, is_float

_LEAST_BYTES = 2**20  # a smaller table is swept faster than its ids are sorted
_ROWS_PER_ID = 8


def sparsify_updates(graph: Graph) -> Graph:
    """`graph` with such updates, or `graph` itself if it has none."""
    if not any(op.primitive is indexing.scatter and _is_sparse(op) for op in graph.walk()):
        return graph
    graph = in_regions(graph, sparsify_updates)
    for op in graph.ops:
        if op.primitive is indexing.scatter and _is_sparse(op) and (update := _Update(graph, op)).is_possible():
            return sparsify_updates(update.rewritten())
    return graph


def _is_sparse(op: Op) -> bool:
    """Whether a scatter adds to a few rows of a large table of floats."""
    params, table, ids = ScatterParams.of(op), op.result, op.operands[2]
    is_large = is_float(table.dtype) and estimate(table.type.nbytes) >= _LEAST_BYTES
    has_few_ids = estimate(table.shape[0]) >= _ROWS_PER_ID * estimate(ids.type.size)
    return (params.axes, params.combine) == ((0,), "add") and is_large and has_few_ids


class _Unchanged(NamedTuple):
    """The rest of a value is that of `table`, provided that each scalar in `tests` has the truth beside it."""

    table: Operand
    tests: tuple[tuple[Operand, bool], ...] = ()


class _Update:
    """All that is computed row by row from one gradient."""

    def __init__(self, graph: Graph, scatter: Op) -> None:
        self.graph, self.gradient = graph, scatter
        self.producers: dict[Operand, Op] = {x: op for op in graph.ops for x in op.results}
        self.scatters = [scatter]  # one for each lookup, in order
        self.members: dict[Operand, Op] = {scatter.result: scatter}
        self.uniform: set[Operand] = {scatter.result}  # the members whose rest is one number
        self.totals: list[Op] = []  # sums over all of a member, as for a norm
        self.results: list[Operand] = []  # the members that anything else reads
        self.last = 0  # the position of the last member

    def is_possible(self) -> bool:
        """Find the members, and tell whether all that reads them from outside can do without the dense gradient."""
        while (op := self.producers.get(self.scatters[0].operands[0])) and op.primitive is indexing.scatter:
            self.scatters.insert(0, op)
        start = self.scalar_of(self.scatters[0].operands[0])
        if not (start and is_exactly(start, 0) and all(map(_is_sparse, self.scatters))):
            return False
        read: dict[Operand, int] = dict.fromkeys(self.graph.outputs, len(self.graph.ops))  # where each first is
        for position, op in enumerate(self.graph.ops):
            if self.members.keys().isdisjoint(op.operands):
                continue
            if self.is_by_rows(op):
                self.members[op.result], self.last = op, position
                if all(x in self.uniform or self.scalar_of(x) for x in op.operands):
                    self.uniform.add(op.result)
            elif self.is_total(op):
                self.totals.append(op)
            else:
                read |= {x: min(position, read.get(x, position)) for x in op.operands}
        self.results = [x for x in self.members if x in read]
        return bool(self.results) and all(read[x] > self.last and self.unchanged_table(x) for x in self.results)

    def scalar_of(self, x: Operand) -> Operand | None:
        """The scalar that `x` is, or repeats."""
        op = self.producers.get(x)
        return (
            x if not x.shape else self.scalar_of(op.operands[0]) if op and op.primitive is movement.broadcast else None
        )

    def is_of_one_array(self, op: Op) -> bool:
        """Whether `op` is elementwise work on one array, such as `0.9 * mean`, which is cheap to do for each reader."""
        return isinstance(op.primitive, Elementwise) and sum(not self.scalar_of(x) for x in op.operands) == 1

    def is_by_rows(self, op: Op) -> bool:
        """Whether each row of the result comes of the same row of the members, and is uniform if that is."""
        if not can_follow(op) or op.primitive is contract or op.result.shape[:1] != self.gradient.result.shape[:1]:
            return False
        if op.primitive is reduction.reduce and ReduceParams.of(op).combine in ("add", "multiply", "bitwise_xor"):
            return False
        axes = operand_axes(op, (0, *[None] * (len(op.result.shape) - 1)))
        return 0 not in op.result.shape and all(own[:1] == (0,) for own in axes if own)

    def is_total(self, op: Op) -> bool:
        """Whether `op` adds up a member whose rest is known to be 0."""
        is_sum = op.primitive is reduction.reduce and ReduceParams.of(op).combine == "add" and not op.result.shape
        rest = self.folded_rest(op.operands[0]) if is_sum else None
        return rest is not None and not rest.array

    def folded_rest(self, x: Operand, unknown: float | None = None) -> Constant | None:
        """The number in the rest of `x`, if constants decide it, with `unknown` for each other scalar."""
        if x is self.gradient.result:
            return Constant(0, x.dtype)
        if x not in self.uniform:
            scalar = self.scalar_of(x)
            return (
                scalar if isinstance(scalar, Constant) else Constant(unknown, x.dtype) if scalar and unknown else None
            )
        op = self.members[x]
        rests = {y: rest for y in dict.fromkeys(op.operands) if (rest := self.folded_rest(y, unknown))}
        if len(rests) < len(set(op.operands)):
            return None
        operands = [rests[y] for y in op.operands]
        return fold(op.primitive, operands, op.params) if isinstance(op.primitive, Elementwise) else operands[0]

    def unchanged_table(self, x: Operand) -> _Unchanged | None:
        """`unchanged`, if `x` has the table's own dtype."""
        found = self.unchanged(x)
        return found if found and found.table.type == x.type else None

    def unchanged(self, x: Operand) -> _Unchanged | None:
        """The table whose rest `x` has, if the scalars turn out right."""
        op = self.producers.get(x)
        if x in self.uniform or self.scalar_of(x):
            return None
        if op and op.primitive is elementwise.convert and is_float(x.dtype):
            found = self.unchanged(op.operands[0])
            is_exact = found and (found.table.dtype == x.dtype or found.table.dtype.itemsize < x.dtype.itemsize)
            return found if is_exact else None if x in self.members else _Unchanged(x)
        if op is None or x not in self.members:
            return _Unchanged(x)
        # By position, the operand that is passed on, and the one that must be 0, or true, for that.
        choices = {
            elementwise.subtract: [(0, 1, False)],
            elementwise.add: [(0, 1, False), (1, 0, False)],
            elementwise.select: [(1, 0, True), (2, 0, False)],
        }
        for kept, tested, truth in choices.get(op.primitive, []) if isinstance(op.primitive, Elementwise) else []:
            # The program makes the test. This only tells whether it passes for ordinary scalars.
            likely = self.folded_rest(op.operands[tested], unknown=1) if op.operands[tested] in self.uniform else None
            if likely and bool(likely.array) == truth and (found := self.unchanged(op.operands[kept])):
                return _Unchanged(found.table, (*found.tests, (op.operands[tested], truth)))
        return None

    def rewritten(self) -> Graph:
        """The graph in which the members are dead."""
        b = Builder()
        new: dict[Operand, Operand] = {x: b.param(x.type, x.name) for x in self.graph.params}
        rows: _UsedRows | None = None
        for position, op in enumerate(self.graph.ops):
            b.source = op.source
            new |= zip(op.results, b.replay(op, [new.get(x, x) for x in op.operands]))
            if op is self.gradient:
                rows = _UsedRows(b, self, new)
            if rows and op in self.totals:
                new[op.result] = rows.total(op.operands[0])
            if rows and position == self.last:
                new |= zip(self.results, rows.updated())
        return b.finish(self.graph.name, [new.get(x, x) for x in self.graph.outputs])


class _UsedRows:
    """Emits the used rows of values, one for each id. The ids are sorted, and equal ones get equal rows."""

    def __init__(self, b: Builder, update: _Update, new: dict[Operand, Operand]) -> None:
        self.b, self.update, self.new = b, update, new
        table = update.gradient.result
        lookups = [[new.get(x, x) for x in op.operands[1:]] for op in update.scatters]
        ids = b.emit(indexing.concatenate, *[movement.reshape_to(b, x, (x.type.size,)) for _, x in lookups], axis=0)
        parts = [movement.reshape_to(b, x, (own.type.size, *table.shape[1:])) for x, own in lookups]
        order, places = b.emit(sorting.argsort, ids), b.emit(movement.iota, size=ids.shape[0])
        self.ids = self.pick(ids, order)
        before = self.pick(self.ids, b.emit(elementwise.subtract, places, Constant(1, INT64)))
        starts = b.emit(elementwise.select, b.emit(elementwise.equal, self.ids, before), Constant(0, INT64), places)
        first = b.emit(reduction.accumulate, starts, combine="maximum", axis=0)  # of the run of equal ids
        added = self.pick(b.emit(indexing.concatenate, *parts, axis=0), order)
        sums = b.emit(indexing.scatter, movement.full(b, added.type, 0), added, first, axes=(0,), combine="add")
        self.is_first = b.emit(elementwise.equal, first, places)
        self.rows: dict[Operand, Operand] = {table: self.pick(sums, first)}
        self.rests: dict[Operand, Operand] = {table: Constant(0, table.dtype)}

    def pick(self, x: Operand, positions: Operand) -> Operand:
        return self.b.emit(indexing.gather, x, positions, axes=(0,))

    def used(self, x: Operand) -> Operand:
        """`x[ids]`."""
        if x not in self.rows:
            b, shape = self.b, (self.ids.shape[0], *x.shape[1:])
            op = self.update.producers.get(x)
            if scalar := self.update.scalar_of(x):
                self.rows[x] = x if is_literal(x) else movement.broadcast_to(b, self.new.get(scalar, scalar), shape)
            elif op is None or not (x in self.update.members or self.update.is_of_one_array(op)):
                self.rows[x] = self.pick(self.new.get(x, x), self.ids)
            else:
                self.rows[x] = on_blocks(b, op, list(map(self.used, op.operands)), shape)
        return self.rows[x]

    def rest(self, x: Operand) -> Operand:
        """The scalar in the rest of a uniform `x`."""
        if x not in self.rests:
            if scalar := self.update.scalar_of(x):
                return self.new.get(scalar, scalar)
            op = self.update.members[x]
            operands = list(map(self.rest, op.operands))
            is_elementwise = isinstance(op.primitive, Elementwise)
            self.rests[x] = self.b.apply(op.primitive, operands, op.params)[0] if is_elementwise else operands[0]
        return self.rests[x]

    def total(self, x: Operand) -> Operand:
        b, rows = self.b, self.used(x)
        once = b.emit(elementwise.select, movement.spread(b, self.is_first, rows.shape), rows, Constant(0, x.dtype))
        return b.emit(reduction.reduce, once, combine="add", axes=tuple(range(len(rows.shape))))

    def updated(self) -> Operands:
        """The results: the tables, after a dense pass over the rest if a test fails, with the used rows written."""
        b, update = self.b, self.update
        rows = list(map(self.used, update.results))
        found = [unchanged for x in update.results if (unchanged := update.unchanged_table(x))]
        tests = [
            b.emit(elementwise.equal, elementwise.cast(b, self.rest(x), BOOL), Constant(truth, BOOL))
            for unchanged in found
            for x, truth in unchanged.tests
        ]
        holds = functools.reduce(functools.partial(b.emit, elementwise.bitwise_and), tests)
        given = _inputs(update, [unchanged.table for unchanged in found])

        def as_they_are(_: Builder, xs: Sequence[Operand]) -> Operands:
            return [xs[given.index(unchanged.table)] for unchanged in found]

        branches = [
            build("rest", types_of(given), f) for f in (as_they_are, functools.partial(_dense_rest, update, given))
        ]
        tables = b.apply(
            cond, [holds, *[self.new.get(x, x) for x in given]], CondParams(if_true=branches[0], if_false=branches[1])
        )
        return [b.emit(indexing.scatter, *pair, self.ids, axes=(0,), combine=None) for pair in zip(tables, rows)]


def _is_recomputed(update: _Update, x: Operand) -> bool:
    """Whether the dense pass makes `x` for itself, so that it need not be stored."""
    op = update.producers.get(x)
    return x in update.members or (
        op is not None and (op.primitive is movement.broadcast or update.is_of_one_array(op))
    )


def _inputs(update: _Update, tables: Operands) -> list[Operand]:
    """What the dense pass reads."""
    found: dict[Operand, None] = dict.fromkeys(tables)
    stack = [x for op in update.members.values() if op is not update.gradient for x in op.operands]
    while stack:
        if (x := stack.pop()) not in update.members and not isinstance(x, Constant):
            if x.shape and x not in found and _is_recomputed(update, x):
                stack += update.producers[x].operands
            else:
                found[x] = None
    return list(found)


def _dense_rest(update: _Update, given: Operands, b: Builder, params: Operands) -> Operands:
    """The results for a gradient of zeros."""
    gradient = update.gradient.result
    made = dict(zip(given, params)) | {gradient: movement.full(b, gradient.type, 0)}

    def make(x: Operand) -> Operand:
        if x not in made and not isinstance(x, Constant):
            op = update.producers[x]
            made[x] = b.apply(op.primitive, list(map(make, op.operands)), op.params)[0]
        return made.get(x, x)

    return list(map(make, update.results))
