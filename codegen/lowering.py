"""Turns a graph into buffers and a sequence of loop nests, one for each stored value."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from fusetrace.codegen.dependence import Footprint
from fusetrace.codegen.elements import Elements, picked_index, product_term, window_index
from fusetrace.codegen.inlining import IN_PLACE, can_inline, choose_stored, overwrites
from fusetrace.codegen.loops import Buffer, Check, Counter, Index, Load, Store, Temp, index_symbols
from fusetrace.codegen.nests import Nest, arrange, span
from fusetrace.codegen.products import Product, is_tiled
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Primitive, Value
from fusetrace.ir.ops import checks, contraction, indexing, movement, reduction
from fusetrace.ir.sizes import Shape, Size, Symbol
from fusetrace.ir.types import ArrayType


@dataclasses.dataclass
class Lowered:
    """A program before fusion. `constants` are in the order of `Graph.constants`."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    steps: list[Nest | Product]


def lower(graph: Graph, written: Sequence[int]) -> Lowered:
    """The last outputs of `graph` are stored back into the parameters whose positions are `written`."""
    count = len(graph.outputs) - len(written)
    producers = {x: op for op in graph.ops for x in op.results}
    results = [_without_reshape(x, producers) for x in graph.outputs[:count]]
    finals = {graph.params[position]: x for position, x in zip(written, graph.outputs[count:], strict=True)}
    ops, results, kept = _with_write_backs(graph.ops, results, finals)
    ops = _needed(ops, kept)

    inputs = [Buffer(x.type) for x in graph.params]
    constants: dict[Operand, Buffer] = {x: Buffer(x.type) for x in graph.constants()}
    buffers = dict(zip(graph.params, inputs)) | constants
    overwritten = overwrites(ops, kept | (buffers.keys() - finals.keys()))
    numbers = {op: n for n, op in enumerate(op for op in graph.walk() if op.primitive is checks.check)}
    lowering = _Lowering(buffers, numbers, overwritten)
    lowering.run(ops, choose_stored(ops, kept, overwritten))
    outputs = lowering.claim(results, taken={*inputs, *constants.values()})
    return Lowered(inputs, outputs, list(constants.values()), lowering.steps)


def _without_reshape(x: Operand, producers: Mapping[Value, Op]) -> Operand:
    """The value with the same bytes as `x`."""
    op = producers.get(x)  # type: ignore[call-overload]
    return op.operands[0] if op and op.primitive is movement.reshape else x


def _needed(ops: Sequence[Op], kept: set[Operand]) -> list[Op]:
    used = kept | {x for op in ops for x in op.operands}
    return [op for op in ops if op.has_effect or not used.isdisjoint(op.results)]


def _with_write_backs(
    ops: Sequence[Op], results: list[Operand], finals: Mapping[Value, Operand]
) -> tuple[list[Op], list[Operand], set[Operand]]:
    """Make each final value end up in its parameter's memory. Also returns what must be kept.

    A chain of in-place writes does that by itself. Any other value is written over the parameter, by
    an `update` that comes as soon as both the value is known and the parameter is no longer read.
    """
    # Old contents that outlive their parameter are copied first.
    old = {x: Value(x.type) for x in (*results, *finals.values()) if x in finals}
    ops = [_op(movement.reshape, [x], copy, shape=x.shape) for x, copy in old.items()] + list(ops)
    results = [old.get(x, x) for x in results]
    values = [old.get(x, x) for x in finals.values()]
    overwritten = overwrites(ops, {*results, *values})
    last_seen = {x: position for position, op in enumerate(ops) for x in (*op.operands, *op.results)}
    defined = {x: position for position, op in enumerate(ops) for x in op.results}
    kept = set(results)
    after: dict[int, list[Op]] = {}
    for param, value in zip(finals, values):
        end: Operand = param
        while end in overwritten:
            end = ops[overwritten[end]].result
        if end is not value:
            end = Value(param.type)
            write = _op(indexing.update, [param, value], end, window=indexing.whole(param.shape))
            after.setdefault(max(last_seen.get(param, -1), defined.get(value, -1)), []).append(write)  # type: ignore[call-overload]
        kept.add(end)
    merged = after.get(-1, []) + [new for n, op in enumerate(ops) for new in (op, *after.get(n, ()))]
    return merged, results, kept


def _op(primitive: Primitive, operands: Sequence[Operand], result: Value, **params: object) -> Op:
    return Op(primitive, tuple(operands), params, (result,), None)


class _Lowering:
    def __init__(
        self, buffers: dict[Operand, Buffer], check_numbers: Mapping[Op, int], overwritten: dict[Operand, int]
    ) -> None:
        self.buffers, self.check_numbers, self.overwritten = buffers, check_numbers, overwritten
        self.inlined: dict[Operand, Op] = {}
        self.steps: list[Nest | Product] = []

    def run(self, ops: Sequence[Op], stored: set[Op]) -> None:
        for position, op in enumerate(ops):
            if op not in stored:
                self.inlined[op.result] = op
                continue
            if op.primitive in IN_PLACE:
                x = op.operands[0]
                self.buffers[op.result] = self.buffers[x] if self.overwritten.get(x) == position else self.copy(x)
            else:
                self.buffers.update((x, Buffer(x.type)) for x in op.results)
            if not any(0 in x.shape for x in op.results):
                (_Lowering.map if can_inline(op) else _RULES[op.primitive])(self, op)

    def claim(self, results: Sequence[Operand], taken: set[Buffer]) -> list[Buffer]:
        """A buffer of its own for each result."""
        outputs = []
        for x in results:
            buffer = self.buffers.get(x)
            outputs.append(self.copy(x) if buffer is None or buffer in taken else buffer)
            taken.add(outputs[-1])
        return outputs

    def begin(self, shape: Shape) -> tuple[Elements, tuple[Counter, ...], Index]:
        return Elements(self.inlined, self.buffers.__getitem__), *span(shape)

    def finish(self, e: Elements, counters: tuple[Counter, ...], op: Op | None, serial: Iterable[Symbol] = ()) -> None:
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
        if Footprint([store]).conflict(Footprint(e.body), operator.eq):
            self.write(self.snapshot(x), buffer, place, op)
        else:
            e.body.append(store)
            self.finish(e, counters, op)

    def snapshot(self, x: Operand) -> Value:
        value = Value(x.type)
        self.buffers[value] = self.copy(x)
        return value

    def map(self, op: Op) -> None:
        e, counters, index = self.begin(op.result.shape)
        e.body.append(Store(self.buffers[op.result], index, e.run(e.rule_for(op, index))))
        self.finish(e, counters, op)

    def update(self, op: Op) -> None:
        self.write(op.operands[1], self.buffers[op.result], lambda i: window_index(op.params["window"], i), op)

    def concatenate(self, op: Op) -> None:
        axis = op.params["axis"]
        start: Size = 0
        for piece in op.operands:

            def place(index: Index, start: Size = start) -> Index:
                return (*index[:axis], index[axis] + start, *index[axis + 1 :])

            self.write(piece, self.buffers[op.result], place, op)
            start += piece.shape[axis]

    def scatter(self, op: Op, operands: Sequence[Operand] = ()) -> None:
        new, *indices = operands or op.operands[1:]
        if 0 in new.shape:
            return
        buffer = self.buffers[op.result]
        e, counters, index = self.begin(new.shape)
        at = e.run(picked_index(e, op.result, indices, op.params["axes"], index))
        value = e.element(new, index)
        if buffer in Footprint(e.body).reads:
            self.scatter(op, [self.snapshot(x) for x in (new, *indices)])
            return
        e.body.append(Store(buffer, at, value, reduction.COMBINERS.get(op.params["combine"])))
        self.finish(e, counters, op, serial=index_symbols(index[: len(indices[0].shape)]) & set(counters))

    def reduce(self, op: Op) -> None:
        (x,), axes, combine = op.operands, op.params["axes"], op.params["combine"]
        e, counters, index = self.begin(x.shape)
        at = tuple(position for axis, position in enumerate(index) if axis not in axes)
        e.body.append(_reduction(self.buffers[op.result], at, e.element(x, index), combine, counters))
        self.finish(e, counters, op)

    def accumulate(self, op: Op) -> None:
        (x,), axis, combine = op.operands, op.params["axis"], op.params["combine"]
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
        labels = op.params["labels"]
        sizes = labels.sizes(*op.operands)
        every = labels.out + labels.summed
        e, counters, index = self.begin(tuple(sizes[label] for label in every))
        term = e.run(product_term(e, op, dict(zip(every, index))))
        buffer, at = self.buffers[op.result], index[: len(labels.out)]
        if not is_tiled(op):
            e.body.append(_reduction(buffer, at, term, "add", counters))
            self.finish(e, counters, op)
            return
        left, right = (s for s in e.body if isinstance(s, Load))
        named = dict(zip([label for label in every if sizes[label] != 1], counters))
        rows, columns = (tuple(named[n] for n in labels.out if n in named and n not in o) for o in labels[1::-1])
        summed = tuple(named[label] for label in labels.summed if label in named)
        batch = tuple(c for c in counters if c not in rows + columns + summed)
        if counters.index(rows[-1]) > counters.index(columns[-1]):  # columns are the result's last axis
            rows, columns, left, right = columns, rows, right, left
        result = Temp(op.result.dtype)
        epilogue = (Store(buffer, at, result),)
        self.steps.append(Product(batch, rows, columns, summed, left, right, result, epilogue, [*e.ops, op]))

    def check(self, op: Op) -> None:
        e, counters, _ = self.begin(())
        ok, detail = (e.element(x, ()) for x in op.operands)
        e.body.append(Check(ok, detail, self.check_numbers[op]))
        self.finish(e, counters, op)


def _reduction(buffer: Buffer, at: Index, value: Temp | Constant, combine: str, counters: Sequence[Counter]) -> Store:
    start = Constant(reduction.identity(combine, buffer.type.dtype))
    over = frozenset(counters) - index_symbols(at)
    return Store(buffer, at, value, reduction.COMBINERS[combine], over, start)


_RULES: dict[Primitive, Callable[[_Lowering, Op], None]] = {
    indexing.update: _Lowering.update,
    indexing.scatter: _Lowering.scatter,
    movement.concatenate: _Lowering.concatenate,
    reduction.reduce: _Lowering.reduce,
    reduction.accumulate: _Lowering.accumulate,
    contraction.contract: _Lowering.contract,
    checks.check: _Lowering.check,
}
