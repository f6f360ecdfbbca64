"""Keeps a write such as `u.ravel()[i] = x` in place, in the body of a loop or a branch.

A buffer has one shape, so an array that is reshaped, written and reshaped back is copied twice in each step.
When few elements are written, it is cheaper to work out where they lie in the array as it is:

    %3: f32[400] = reshape(%u, shape=[400])
    %4: f32[400] = scatter(%3, %x, %i, axes=[0], combine=None)
    %5: f32[20,20] = reshape(%4, shape=[20, 20])
    =>
    %3: i64[400] = iota(size=400)
    %4: i64[] = gather(%3, %i, axes=[0])
    %5: i64[] = remainder(%4, 20:i64)
    %6: i64[] = floor_divide(%4, 20:i64)
    %7: f32[20,20] = scatter(%u, %x, %6, %5, axes=[0, 1], combine=None)
"""

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Graph, Op, Operand, Operands
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.ops.indexing import GatherParams, ScatterParams, SliceParams, gather, scatter, slice_, update
from fusetrace.ir.ops.movement import reshape
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.region import in_place_pairs
from fusetrace.ir.sizes import Shape, Size, bounds_of

_READS, _WRITES = (slice_, gather), (update, scatter)
_ELEMENT_COST = 32  # so many elements can be copied in the time that it takes to locate one


def write_through_reshapes(body: Graph) -> Graph:
    """`body`, in which small writes to a reshaped parameter go to the parameter itself."""
    chosen = _choose(body) if any(op.primitive is reshape for op in body.ops) else None
    if not chosen:
        return body
    b = Builder()
    env: dict[Operand, Operand] = {x: b.param(x.type, x.name) for x in body.params}
    for op in body.ops:
        b.source = op.source
        operands = [env.get(x, x) for x in op.operands]
        inner = b.made_by(operands[0], reshape) if operands else None
        if inner and op.primitive is reshape:
            env[op.result] = movement.reshape_to(b, inner.operands[0], op.result.shape)
        elif inner and op in chosen:
            env[op.result] = _redirect(b, op, inner.operands[0], operands[1:])
        else:
            env.update(zip(op.results, b.apply(op.primitive, operands, op.params)))
    return remove_dead_code(b.finish(body.name, [env.get(x, x) for x in body.outputs]))


def _choose(body: Graph) -> set[Op]:
    """The accesses to redirect. Reads go too, since one that outlives a write would keep a copy of the whole view."""
    origins: dict[Operand, Operand] = {x: x for x in body.params}  # the parameter that a value is a version of
    accesses: dict[Operand, list[Op]] = {x: [] for x in body.params}
    for op in body.ops:
        origin = origins.get(op.operands[0]) if op.primitive in _READS + _WRITES else None
        if origin and origin.shape != op.operands[0].shape:
            accesses[origin].append(op)
        pairs = {0: 0} if op.primitive is reshape else in_place_pairs(op)
        origins |= {op.results[n]: origins[x] for n, at in pairs.items() if (x := op.operands[at]) in origins}

    chosen: set[Op] = set()
    for param in {origins[x] for x in body.outputs if x in origins and origins[x].shape == x.shape}:
        writes = [op for op in accesses[param] if op.primitive in _WRITES]
        if writes and _is_few(sum(op.operands[1].type.size for op in writes), param):
            reads = [op for op in accesses[param] if op.primitive in _READS and _is_few(op.result.type.size, param)]
            chosen.update(writes, reads)
    return chosen


def _is_few(elements: Size, array: Operand) -> bool:
    return bounds_of(array.type.size - _ELEMENT_COST * elements)[1] > 0


def _redirect(b: Builder, op: Op, array: Operand, others: Operands) -> Operand:
    """The result of a read or write, whose first operand is `array` reshaped and whose other ones are `others`."""
    view_shape, is_write = op.operands[0].shape, op.primitive in _WRITES
    numbers = movement.numbered(b, view_shape)
    if op.primitive in (slice_, update):
        positions = b.emit(slice_, numbers, window=SliceParams.of(op).window)
    else:
        positions = b.emit(gather, numbers, *(others[1:] if is_write else others), axes=GatherParams.of(op).axes)
    indices, axes = _unravel(b, positions, array.shape), tuple(range(len(array.shape)))
    if not is_write:
        return b.emit(gather, array, *indices, axes=axes)
    combine = ScatterParams.of(op).combine if op.primitive is scatter else None
    written = b.emit(scatter, array, others[0], *indices, axes=axes, combine=combine)
    return movement.reshape_to(b, written, view_shape)


def _unravel(b: Builder, positions: Operand, shape: Shape) -> list[Operand]:
    """For each axis of `shape`, the indices of these positions in C order."""
    indices: list[Operand] = []
    for size in reversed(shape[1:]):
        count = movement.size_operand(b, size)
        divisor = movement.broadcast_to(b, count, positions.shape)
        indices.insert(0, b.emit(elementwise.remainder, positions, divisor))
        positions = b.emit(elementwise.floor_divide, positions, divisor)
    return [positions, *indices]
