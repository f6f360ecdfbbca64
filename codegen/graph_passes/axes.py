"""Follows some numbered axes backwards through an operation: which part of each operand one block of the result needs.

For `contract(q, k, 'ad,bd->ab')` with the axes `(0, 1)`, `q` has the axes `(0, None)` and `k` has `(1, None)`.
"""

from collections.abc import Mapping
from typing import TypeAlias

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Op, Operand, Operands
from fusetrace.ir.ops.contraction import ContractParams, contract
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.ops.movement import BroadcastParams, TransposeParams, broadcast, reshape, reshape_to, transpose
from fusetrace.ir.ops.reduction import ReduceParams, reduce
from fusetrace.ir.sizes import Shape

Axes: TypeAlias = tuple[int | None, ...]


def can_follow(op: Op) -> bool:
    """Whether any block of the result can be computed from blocks of the operands, by the same operation."""
    if op.primitive is reshape:
        return _long(op.result.shape) == _long(op.operands[0].shape)
    return isinstance(op.primitive, Elementwise) or op.primitive in (broadcast, transpose, reduce, contract)


def operand_axes(op: Op, axes: Axes) -> list[Axes]:
    """The axes of each operand, given those of the result. What `op` sums over is needed whole."""
    shape = op.operands[0].shape
    if op.primitive is broadcast:
        return [tuple(axes[axis] for axis in BroadcastParams.of(op).axes)]
    if op.primitive is transpose:
        return [tuple(axes[TransposeParams.of(op).axes.index(axis)] for axis in range(len(shape)))]
    if op.primitive is reshape:
        long = iter([axis for axis, size in zip(axes, op.result.shape) if size != 1])
        return [tuple(None if size == 1 else next(long) for size in shape)]
    if op.primitive is reduce:
        kept = iter(axes)
        return [tuple(None if axis in ReduceParams.of(op).axes else next(kept) for axis in range(len(shape)))]
    if op.primitive is contract:
        return by_label(op, dict(zip(ContractParams.of(op).labels.out, axes)))[:2]
    return [axes if x.shape else () for x in op.operands]


def on_blocks(b: Builder, op: Op, operands: Operands, shape: Shape) -> Operand:
    """The block of the result of `op` that has this `shape`, from the blocks of its `operands`."""
    if op.primitive is broadcast:
        return b.emit(broadcast, operands[0], shape=shape, axes=BroadcastParams.of(op).axes)
    return (
        reshape_to(b, operands[0], shape) if op.primitive is reshape else b.apply(op.primitive, operands, op.params)[0]
    )


def by_label(op: Op, axis_of: Mapping[int, int | None]) -> list[Axes]:
    """The axes of both operands of a product and of its result, given the axis that some of its labels stand for."""
    return [tuple(map(axis_of.get, labels)) for labels in ContractParams.of(op).labels]


def _long(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
