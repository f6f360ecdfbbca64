"""Turns a graph into buffers and a sequence of loop nests, one for each value that is stored.

`inlining.py` has chosen those values, and `elements.py` writes the others into the nests that read them. Here the
broadcast gets no nest, and becomes the index `s[i]`:

    %e = exp(%x)                                       for i < 100: for j < 50: e[i, j] = exp(x[i, j])
    %s = reduce(%e, combine='add', axes=[1])      ->   for i < 100: for j < 50: s[i] add= e[i, j]
    %b = broadcast(%s, shape=[100, 50], axes=[0])
    %y = divide(%e, %b)                                for i < 100: for j < 50: y[i, j] = e[i, j] / s[i]

The graph is in SSA form, so a write makes a new value. Here it reuses the buffer of the old value if that is dead, and
otherwise starts from a copy. Besides nests, the steps are tiled products, control flow with steps of its own, and
fences that fusion does not cross.

A primitive whose elements can be computed one by one needs only a rule in `elements.py`. One that needs loops of its
own has a method of `_Lowering`, which is listed in `_RULES`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusetrace.codegen.loop_ir.control import Control, Fence
from fusetrace.codegen.loop_ir.dependence import Footprint, same_element_only
from fusetrace.codegen.loop_ir.loops import Address, Buffer, Call, Check, Counter, Index, Store, Temp, index_symbols
from fusetrace.codegen.loop_ir.nests import Nest, arrange, span
from fusetrace.codegen.loop_ir.products import Factor, TiledProduct, is_tiled, last_run
from fusetrace.codegen.lower import blocks
from fusetrace.codegen.lower.blocks import Block
from fusetrace.codegen.lower.counters import row_at, step_counter, without_indices
from fusetrace.codegen.lower.elements import Elements, picked_index, product_term, window_index
from fusetrace.codegen.lower.inlining import Overwrite, can_inline, choose_stored, overwrites
from fusetrace.codegen.lower.rotation import buffer_cycles, plan_rotation
from fusetrace.codegen.routines import ROUTINES
from fusetrace.codegen.routines.calling import RunRoutine
from fusetrace.ir.errors import Source
from fusetrace.ir.foreign.base import foreign_calls
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Primitive, Value
from fusetrace.ir.ops import checks, contraction, elementwise, indexing, movement, reduction, sizing
from fusetrace.ir.ops.contraction import ContractParams
from fusetrace.ir.ops.indexing import ConcatenateParams, GatherParams, ScatterParams, SliceParams
from fusetrace.ir.ops.reduction import AccumulateParams, ReduceParams
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.region import in_place_pairs
from fusetrace.ir.regions.carries import LoopParams
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.regions.loop import while_
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Shape, Size, Symbol, bounds_of
from fusetrace.ir.types import INT64, ArrayType

Step: TypeAlias = "Nest | TiledProduct | Fence | Control[Step]"


@dataclasses.dataclass
class LoweredGraph:
    """A program before fusion. `constants` are in the order of `Graph.constants`."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    steps: list[Step]


def lower(graph: Graph, written: Sequence[int], is_cpu: bool) -> LoweredGraph:
    """Lower `graph`, whose last outputs are stored back into the parameters at the positions `written`.

    For a CPU, a scatter's loops over its indices are serial, as repeated indices require. For a GPU they are free, and
    it must combine repeated indices atomically.
    """
    graph = without_indices(graph)
    inputs = [Buffer(x.type) for x in graph.params]
    constants: dict[Operand, Buffer] = {x: Buffer(x.type) for x in graph.constants()}
    tables = [op for op in graph.walk() if op.primitive is checks.check], foreign_calls(graph)
    numbers = {_row_key(op): n for table in tables for n, op in enumerate(table)}
    lowering = _Lowering(_Context(constants, {n: inputs[n] for n in written}, numbers, is_cpu), depth=0)
    results = lowering.run(blocks.of_function(graph, inputs, written))
    outputs = lowering.claim(results, taken={*inputs, *constants.values()})
    return LoweredGraph(inputs, outputs, list(constants.values()), lowering.steps)


class _Context(NamedTuple):
    """What all blocks of a program share."""

    constants: Mapping[Operand, Buffer]
    arguments: Mapping[int, Buffer]  # those that are written, by position
    table_rows: Mapping[Hashable, int]  # of the checks, and separately of the foreign calls, in the runtime's tables
    is_cpu: bool


class _Lowering:
    """Lowers one block: the function's body, or at a greater `depth` that of a loop or a branch."""

    def __init__(self, context: _Context, depth: int, counters: frozenset[Symbol] = frozenset()) -> None:
        self.context, self.depth = context, depth
        self.counters = counters  # of the loops around it
        self.buffers = dict(context.constants)
        self.inlined: dict[Operand, Op] = {}
        self.steps: list[Step] = []

    def run(self, block: Block) -> list[Operand]:
        """Lower a block, and return its results."""
        self.buffers |= block.buffers
        ops, results, kept = block.with_write_backs()
        overwritten = overwrites(ops, kept | (block.buffers.keys() - block.finals.keys()))
        stored = choose_stored(ops, kept, overwritten)
        for op in ops:
            if _is_safe_only_if_checked(op):
                self.steps.append(Fence("it may run only once a size has been checked"))
            if op not in stored:
                self.inlined[op.result] = op
                continue
            self.allocate(op, overwritten)
            if op.primitive in ROUTINES:
                self.routine(op)
            elif op.regions or not any(0 in x.shape for x in op.results):
                # A stored concatenation copies piece by piece, which needs no choice between them.
                if can_inline(op) and op.primitive is not indexing.concatenate:
                    self.map(op)
                else:
                    _RULES[op.primitive](self, op)
        return results

    def allocate(self, op: Op, overwritten: Mapping[Operand, Overwrite]) -> None:
        """Give each result of `op` a buffer: a dead operand's, a copy of the operand it starts as, or a new one."""
        starts = {op.results[result]: op.operands[operand] for result, operand in in_place_pairs(op).items()}
        reused = {overwritten[x].successor: x for x in op.operands if x in overwritten}
        for result in op.results:
            if result in reused:
                self.buffers[result] = self.buffers[reused[result]]
            elif result in starts:
                self.buffers[result] = self.copy(starts[result])
            else:
                self.buffers[result] = Buffer(result.type)

    def claim(self, results: Sequence[Operand], taken: set[Buffer]) -> list[Buffer]:
        """A buffer of its own for each result. One that is `taken`, by an argument or another result, is copied."""
        outputs = []
        for x in results:
            buffer = self.buffers.get(x)
            outputs.append(self.copy(x) if buffer is None or buffer in taken else buffer)
            taken.add(outputs[-1])
        return outputs

    def begin(self, shape: Shape) -> tuple[Elements, tuple[Counter, ...], Index]:
        """Start a nest over `shape`: its empty body, its counters, and the index that they make."""
        return Elements(self.inlined, self.buffers.__getitem__, self.counters), *span(shape)

    def finish(self, e: Elements, counters: tuple[Counter, ...], op: Op | None, serial: Iterable[Symbol] = ()) -> None:
        """Add the nest as a step, with its loops in their best order. `op` is None for a mere copy."""
        ops = list(dict.fromkeys([*reversed(e.ops), *([op] if op else [])]))
        self.steps.append(arrange(Nest(counters, tuple(e.body), ops, frozenset(serial))))

    def copy(self, x: Operand) -> Buffer:
        """A new buffer that holds `x`."""
        buffer = Buffer(x.type)
        self.write(x, buffer, lambda index: index, None)
        return buffer

    def write(self, x: Operand, buffer: Buffer, place: Callable[[Index], Index], op: Op | None) -> None:
        """Store each element of `x` at its `place`, by way of a copy if that would overwrite its inputs."""
        if 0 in x.shape:
            return
        e, counters, index = self.begin(x.shape)
        store = Store(buffer, place(index), e.element(x, index))
        if Footprint([store]).conflict(Footprint(e.body), functools.partial(same_element_only, loops=counters)):
            self.write(self.snapshot(x), buffer, place, op)
        else:
            e.body.append(store)
            self.finish(e, counters, op)

    def snapshot(self, x: Operand) -> Value:
        """A value that holds a copy of `x` as it is now."""
        value = Value(x.type)
        self.buffers[value] = self.copy(x)
        return value

    def map(self, op: Op) -> None:
        """`result[index] = ...`, by the same rule that would inline `op`."""
        e, counters, index = self.begin(op.result.shape)
        e.body.append(Store(self.buffers[op.result], index, e.run(e.rule_for(op, index))))
        self.finish(e, counters, op)

    def update(self, op: Op) -> None:
        self.write(op.operands[1], self.buffers[op.result], lambda i: window_index(SliceParams.of(op).window, i), op)

    def concatenate(self, op: Op) -> None:
        axis = ConcatenateParams.of(op).axis
        start: Size = 0
        for piece in op.operands:

            def place(index: Index, start: Size = start) -> Index:
                return (*index[:axis], index[axis] + start, *index[axis + 1 :])

            self.write(piece, self.buffers[op.result], place, op)
            start += piece.shape[axis]

    def scatter(self, op: Op, operands: Sequence[Operand] = ()) -> None:
        """`result[indices[i]] = new[i]`. If those read the result's own buffer, `operands` are copies of them."""
        new, *indices = operands or op.operands[1:]
        if 0 in new.shape:
            return
        buffer = self.buffers[op.result]
        e, counters, index = self.begin(new.shape)
        at = e.run(picked_index(e, op.result, indices, ScatterParams.of(op).axes, index, not self.context.is_cpu))
        value = e.element(new, index)
        if buffer in Footprint(e.body).reads:
            self.scatter(op, [self.snapshot(x) for x in (new, *indices)])
            return
        combine = ScatterParams.of(op).combine
        e.body.append(Store(buffer, at, value, reduction.COMBINERS[combine] if combine else None))
        # Only a counter that is itself a position, as a batch's is, keeps its iterations apart.
        picking = {c for c in index_symbols(index[: len(indices[0].shape)]) & set(counters) if c.size not in at}
        self.finish(e, counters, op, serial=picking if self.context.is_cpu else ())

    def reduce(self, op: Op) -> None:
        (x,), params = op.operands, ReduceParams.of(op)
        axes, combine = params.axes, params.combine
        e, counters, index = self.begin(x.shape)
        at = tuple(position for axis, position in enumerate(index) if axis not in axes)
        e.body.append(_reduction(self.buffers[op.result], at, e.element(x, index), combine, counters))
        self.finish(e, counters, op)

    def accumulate(self, op: Op) -> None:
        """`total add= x[i]; result[i] = total`, in a serial loop."""
        (x,), params = op.operands, AccumulateParams.of(op)
        axis, combine = params.axis, params.combine
        if x.shape[axis] == 1:
            self.write(x, self.buffers[op.result], lambda index: index, op)
            return
        e, counters, index = self.begin(x.shape)
        total = Buffer(ArrayType(x.dtype, x.shape[:axis] + x.shape[axis + 1 :]))
        store = _reduction(total, index[:axis] + index[axis + 1 :], e.element(x, index), combine, counters)
        # The first total is the first element itself, even if that is -0.0.
        e.body.append(store._replace(start=Constant(-0.0, x.dtype)) if combine == "add" else store)
        e.body.append(Store(self.buffers[op.result], index, e.load(total, store.at)))
        self.finish(e, counters, op, serial=store.over)

    def contract(self, op: Op) -> None:
        """A reduction of products, or if it is large enough, a `TiledProduct`."""
        labels = ContractParams.of(op).labels
        sizes = labels.sizes(*op.operands)
        every = labels.out + labels.summed
        e, counters, index = self.begin(tuple(sizes[label] for label in every))
        positions, buffer, at = dict(zip(every, index)), self.buffers[op.result], index[: len(labels.out)]
        if not is_tiled(op):
            e.body.append(_reduction(buffer, at, e.run(product_term(e, op, positions)), "add", counters))
            self.finish(e, counters, op)
            return

        def factor(x: Operand, own: Sequence[int]) -> Factor:
            part = self.begin(())[0]
            value = part.element(x, tuple(positions[label] for label in own))
            e.ops |= part.ops
            return Factor(tuple(part.body), value)

        left, right = map(factor, op.operands, labels)
        named = dict(zip([label for label in every if sizes[label] != 1], counters))
        kept = [label for label in labels.out if label in named]
        rows = tuple(named[label] for label in kept if label not in labels.right)
        columns = tuple(named[label] for label in kept if label not in labels.left)
        summed = tuple(named[label] for label in labels.summed if label in named)
        if counters.index(rows[-1]) > counters.index(columns[-1]):  # columns are the result's last axis
            rows, columns, left, right = columns, rows, right, left
        columns = last_run(columns, counters.index(rows[-1]), counters)
        batch = tuple(c for c in counters if c not in rows + columns + summed)
        result = Temp(op.result.dtype)
        epilogue = (Store(buffer, at, result),)
        self.steps.append(TiledProduct(batch, rows, columns, summed, left, right, result, epilogue, [*e.ops, op]))

    def routine(self, op: Op) -> None:
        """Call the routine of `op`. Its pointers do not tell fusion all that it touches, so fences surround it."""
        plan = ROUTINES[op.primitive](op)
        if _row_key(op) in self.context.table_rows:  # foreign code, which is found in a table of its own
            plan = plan._replace(sizes=(*plan.sizes, self.context.table_rows[_row_key(op)]))
        inputs = [self.buffers.get(x) or self.copy(x) for x in op.operands]
        outputs = [self.buffers[x] for x in op.results]
        e, counters, index = self.begin(plan.lead if plan.tasks is None else (*plan.lead, plan.tasks))
        row, task = index[: len(plan.lead)], index[len(plan.lead) :]

        def start(buffer: Buffer, lead: Index) -> Address:
            return Address(buffer, (*lead, *[0] * (buffer.type.ndim - len(lead))))

        written = [*[start(b, row) for b in outputs], *[start(Buffer(type), ()) for type in plan.scratch]]
        pointers, sizes = (*written, *[start(b, row) for b in inputs]), (*plan.sizes, *task)
        e.body.append(Call(plan.routine, pointers, sizes, plan.run_cost, len(written), plan.takes_threads))
        self.steps += [
            Fence(f"it calls {plan.routine if isinstance(op.primitive, RunRoutine) else op.primitive}"),
            Nest(counters, tuple(e.body), [op]),
            Fence("it follows a routine"),
        ]

    def control(
        self,
        op: Op,
        regions: Sequence[Block],
        predicate: Buffer | None = None,
        over: Counter | None = None,
        extent: Size = 0,
    ) -> Control[Step]:
        """A loop or a branch, with the steps of each of its `regions`."""
        bodies = []
        for block in regions:
            inner = _Lowering(self.context, self.depth + 1, self.counters | {over} if over else self.counters)
            inner.run(block)
            bodies.append(inner.steps)
        live = [self.buffers[x] for x in (*op.operands, *op.results) if x in self.buffers]
        if predicate:
            live.append(predicate)
        return Control(op, bodies, live, predicate, over, extent)

    def loop(self, op: Op) -> None:
        """A `scan` or a `while`. Carries that trade their memory run in copies, which then go back to their `homes`."""
        params, plan = LoopParams.of(op), plan_rotation(op) if self.context.is_cpu else {}
        homes = {op.results[n]: self.buffers[op.results[n]] for n in plan}
        self.buffers |= {x: self.copy(x) for x in homes}
        rotation = buffer_cycles(plan, [self.buffers[x] for x in op.results])
        if isinstance(params, ScanParams):
            step = step_counter(params, self.depth)
            block = blocks.of_loop(op, self.buffers, rotation, row_at(step, params))
            control = self.control(op, [block], over=step, extent=params.length)
        else:
            control = self.control(op, [blocks.of_loop(op, self.buffers, rotation, None)], self.buffers[op.results[0]])
        lines: dict[Operand, Source | None] = {x: inner.source for inner in params.body.ops for x in inner.results}
        control.carries = {self.buffers[x]: lines.get(end) for x, end in zip(op.results, params.body.outputs)}
        control.rotation, control.buffers = rotation, [*control.buffers, *rotation]
        self.steps += [control, Fence("the loop before it trades buffers")] if rotation else [control]
        for x, home in homes.items():
            self.write(x, home, lambda index: index, None)
            self.buffers[x] = home

    def barrier(self, op: Op) -> None:
        self.steps.append(Fence("a checkpoint's replay starts here"))

    def bind_size(self, op: Op) -> None:
        """Store the value, clamped to what is known of the symbol, and bind the symbol to that."""
        symbol, buffer = BindParams.of(op).symbol, Buffer(ArrayType(INT64, ()))
        (low, high), (e, counters, _) = symbol.bounds, self.begin(())
        value = e.element(op.operands[0], ())
        if symbol.limit is not None:
            value = e.compute(elementwise.minimum, INT64, value, e.position(symbol.limit - 1))
        if high < (math.inf if symbol.limit is None else bounds_of(symbol.limit)[1] - 1):
            value = e.compute(elementwise.minimum, INT64, value, e.position(int(high)))
        if low > -math.inf:
            value = e.compute(elementwise.maximum, INT64, value, e.position(int(low)))
        e.body.append(Store(buffer, (), value))
        self.finish(e, counters, op)
        self.steps += [Control(op, [], [buffer], buffer, binds=symbol), Fence("it needs a size that comes from data")]

    def cond(self, op: Op) -> None:
        branches = [blocks.of_branch(op, branch, self.buffers) for branch in CondParams.of(op).branches]
        self.steps.append(self.control(op, branches, predicate=self.buffers[op.operands[0]]))

    def check(self, op: Op) -> None:
        """A `Check`. If it is about to fail, the written arguments that are not in place are stored first."""
        commits = checks.commits_of(op)
        scalars = op.operands[: len(op.operands) - len(commits)]
        homes = self.context.arguments
        if moves := {homes[n]: x for n, x in commits.items() if n in homes and self.buffers.get(x) is not homes[n]}:
            scalars = tuple(map(self.snapshot, scalars))  # which may be read from the arguments
            self.store_unless(self.buffers[scalars[0]], moves, op)
        e, counters, _ = self.begin(())
        ok, *details = (e.element(x, ()) for x in scalars)
        e.body.append(Check(ok, tuple(details), self.context.table_rows[_row_key(op)]))
        self.finish(e, counters, op)

    def store_unless(self, ok: Buffer, moves: Mapping[Buffer, Operand], op: Op) -> None:
        """A branch that stores values into buffers if `ok` is false. One may lie in another's, as after a swap."""
        outside, self.steps = self.steps, []
        for buffer, x in zip(moves, [self.snapshot(x) if len(moves) > 1 else x for x in moves.values()]):
            self.write(x, buffer, lambda index: index, None)
        read = [b for nest in self.steps if isinstance(nest, Nest) for b in Footprint(nest.body).reads]
        outside.append(Control(op, [[], self.steps], [ok, *read, *moves], ok))
        self.steps = outside


def _row_key(op: Op) -> Hashable:
    """What tells the rows of a table apart, even once `op` has been given other operands."""
    return op.primitive, id(op.params), op.source, op.results


def _is_safe_only_if_checked(op: Op) -> bool:
    """Whether `op` would leave its array if it ran in front of a check that fails. Clamping needs an element."""
    if isinstance(op.params, GatherParams):
        sizes = [op.operands[0].shape[axis] for axis in op.params.axes]
        return any(locals_in(size) and bounds_of(size)[0] < 1 for size in sizes)
    return op.primitive is sizing.cast_shape


def _reduction(buffer: Buffer, at: Index, value: Temp | Constant, combine: str, counters: Sequence[Counter]) -> Store:
    """`buffer[at] combine= value`, which runs over those of the `counters` that `at` does not use."""
    start = Constant(reduction.identity(combine, buffer.type.dtype))
    over = frozenset(counters) - index_symbols(at)
    return Store(buffer, at, value, reduction.COMBINERS[combine], over, start)


_RULES: dict[Primitive, Callable[[_Lowering, Op], None]] = {
    indexing.update: _Lowering.update,
    indexing.scatter: _Lowering.scatter,
    indexing.concatenate: _Lowering.concatenate,
    reduction.reduce: _Lowering.reduce,
    reduction.accumulate: _Lowering.accumulate,
    contraction.contract: _Lowering.contract,
    checks.check: _Lowering.check,
    movement.barrier: _Lowering.barrier,
    sizing.bind_size: _Lowering.bind_size,
    scan: _Lowering.loop,
    while_: _Lowering.loop,
    cond: _Lowering.cond,
}
