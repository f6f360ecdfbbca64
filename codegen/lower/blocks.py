"""Prepares a region for lowering: a function's body, a loop's step, or a branch.

A region is a function of values, but its caller expects some results in given buffers: a written argument in the
caller's array, and a loop's new carry where the old one was. A `Block` is the region's operations with explicit writes
that put them there, so that lowering needs no special case. For the step of `scan(lambda c, x: (c + x, c), ...)`:

    step(%c, %x):                  %ys2 = update(%ys, %c, window=[t, ...])
      %n = add(%c, %x)       ->    %x = slice(%xs, window=[t, ...])
      return %n, %c                %n = add(%c, %x)
                                   %c2 = update(%c, %n, window=[...])

Each `update` is the last use of its target, and so happens in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusetrace.codegen.loop_ir.loops import Buffer
from fusetrace.codegen.lower.inlining import overwrites
from fusetrace.ir.builder import cut
from fusetrace.ir.graph import Graph, Op, Operand, Primitive, Value, is_literal
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.params import NO_PARAMS
from fusetrace.ir.region import in_place_pairs, reusing_pairs
from fusetrace.ir.regions.carries import LoopParams
from fusetrace.ir.sizes import Size


@dataclass
class Block:
    """Straight-line operations, tied to the buffers around them.

    `buffers` holds the buffer of each parameter. `finals` maps a parameter to the value that must be in its buffer at
    the end. `results` are the values that are returned in buffers of their own.
    """

    ops: list[Op]
    buffers: dict[Operand, Buffer] = field(default_factory=dict)
    finals: dict[Operand, Operand] = field(default_factory=dict)
    results: list[Operand] = field(default_factory=list)

    def bind(self, param: Value, operand: Operand, buffers: Mapping[Operand, Buffer]) -> None:
        """Let `param` be an operand from outside."""
        if is_literal(operand):
            self.ops.insert(0, _same(operand, param))
        else:
            self.buffers[param] = buffers[operand]

    def carry(self, param: Operand, final: Operand, buffer: Buffer) -> None:
        """Let `param` start in `buffer`, and `final` end there."""
        self.buffers[param] = buffer
        if final is not param:
            self.finals[param] = final

    def with_write_backs(self) -> tuple[list[Op], list[Operand], set[Operand]]:
        """The operations with the writes that `finals` need, the results, and the values that outlive the block.

        A chain of in-place writes leaves its value in the parameter's buffer by itself. Any other value is written
        there by an `update`, as soon as it is known and the parameter is no longer read.
        """
        # Old contents that outlive their parameter are copied first.
        old = {x: Value(x.type) for x in (*self.results, *self.finals.values()) if x in self.finals}
        ops = [_same(x, copy) for x, copy in old.items()] + [new for op in self.ops for new in _without_barrier(op)]
        results = [old.get(x, x) for x in self.results]
        values = [old.get(x, x) for x in self.finals.values()]
        overwritten = overwrites(ops, {*results, *values})
        last_seen = {x: position for position, op in enumerate(ops) for x in (*op.operands, *op.results)}
        defined: dict[Operand, int] = {x: position for position, op in enumerate(ops) for x in op.results}
        kept = set(results)
        after: dict[int, list[Op]] = {}  # the writes that follow the operation at each position; -1 is the start
        for param, value in zip(self.finals, values):
            end = param  # the last value that its buffer holds
            while end in overwritten:
                end = overwritten[end].successor
            if end is not value:
                write = _op(indexing.update, [param, value], Value(param.type), window=indexing.whole(param.shape))
                after.setdefault(max(last_seen.get(param, -1), defined.get(value, -1)), []).append(write)
                end = write.result
            kept.add(end)
        ops = _with_writes(ops, after)
        used = kept | {x for op in ops for x in op.operands}
        return [op for op in ops if op.primitive is not movement.reshape or op.result in used], results, kept


def of_function(graph: Graph, inputs: Sequence[Buffer], written: Sequence[int]) -> Block:
    """A whole program, whose last outputs go back into the parameters at the positions `written`."""
    results, finals = cut(graph.outputs, len(graph.outputs) - len(written))
    # A result needs only the right bytes, in whatever shape.
    reshaped: dict[Operand, Operand] = {
        op.result: op.operands[0] for op in graph.ops if op.primitive is movement.reshape
    }
    block = Block(list(graph.ops), dict(zip(graph.params, inputs)), results=[reshaped.get(x, x) for x in results])
    for position, final in zip(written, finals, strict=True):
        block.carry(graph.params[position], final, inputs[position])
    return block


def of_loop(op: Op, buffers: Mapping[Operand, Buffer], rotation: Mapping[Buffer, Buffer], row: Size | None) -> Block:
    """One step of a loop. A scan's works on one `row` of its xs and ys.

    It leaves the next value of each carry in `rotation` in the buffer that this names.
    """
    params = LoopParams.of(op)
    body, count = params.body, params.carry_count
    constants, carries, xs = params.inputs(body.params)
    block = Block(list(body.ops))
    for param, operand in zip(constants, op.operands):
        block.bind(param, operand, buffers)
    holders: dict[Buffer, Operand] = {buffers[result]: param for param, result in zip(carries, op.results)}
    block.buffers |= {param: buffer for buffer, param in holders.items()}
    for final, result in zip(body.outputs[:count], op.results):
        home = rotation.get(buffers[result], buffers[result])
        block.carry(holders.get(home) or Value(result.type), final, home)
    if row is None:
        return block
    for param, operand in zip(xs, op.operands[len(constants) + count :]):
        block.buffers[stack := Value(operand.type)] = buffers[operand]
        block.ops.insert(0, _op(indexing.slice_, [stack], param, window=(row, *indexing.whole(param.shape))))
    for y, result in zip(body.outputs[count:], op.results[count:]):
        stack, filled = Value(result.type), Value(result.type)
        block.carry(stack, filled, buffers[result])
        position = next((n + 1 for n, inner in enumerate(block.ops) if y in inner.results), 0)
        block.ops.insert(position, _op(indexing.update, [stack, y], filled, window=(row, *indexing.whole(y.shape))))
    return block


def of_branch(op: Op, graph: Graph, buffers: Mapping[Operand, Buffer]) -> Block:
    """One branch of a `cond`."""
    block = Block(list(graph.ops))
    reused = {n: at for n, at in reusing_pairs(op).items() if buffers[op.results[n]] is buffers.get(op.operands[at])}
    pairs = {**in_place_pairs(op), **reused}
    for position, param in enumerate(graph.params, 1):
        if position not in pairs.values():
            block.bind(param, op.operands[position], buffers)
    for n, (result, output) in enumerate(zip(op.results, graph.outputs)):
        block.carry(graph.params[pairs[n] - 1] if n in pairs else Value(result.type), output, buffers[result])
    return block


def _with_writes(ops: Sequence[Op], after: Mapping[int, Sequence[Op]]) -> list[Op]:
    """`ops` with the writes `after` some of them.

    Later operations read a written value from its new place. If it were inlined into them, they would need its
    inputs, which the write may have destroyed.
    """
    result: list[Op] = []
    written: dict[Operand, Operand] = {}

    def add_writes(position: int) -> None:
        for write in after.get(position, ()):
            result.append(write)
            if write.result.shape:
                written[write.operands[1]] = write.result

    add_writes(-1)
    for position, op in enumerate(ops):
        if not (written.keys().isdisjoint(op.operands) or op.regions or in_place_pairs(op)):
            op = replace(op, operands=tuple(written.get(x, x) for x in op.operands))
        result.append(op)
        add_writes(position)
    return result


def _without_barrier(op: Op) -> list[Op]:
    """A barrier as plain copies and a bare marker, which becomes a fence. It has kept CSE away by now."""
    if op.primitive is not movement.barrier:
        return [op]
    return [Op(op.primitive, (), NO_PARAMS, (), op.source), *map(_same, op.operands, op.results)]


def _same(x: Operand, result: Value) -> Op:
    """`result = x`. The graph has no such primitive, but a reshape to the same shape does it."""
    return _op(movement.reshape, [x], result, shape=x.shape)


def _op(primitive: Primitive, operands: Sequence[Operand], result: Value, **params: object) -> Op:
    return Op(primitive, tuple(operands), primitive.params_type(**params), (result,), None)
