"""Takes a product with a matrix that no step changes out of its loop, and does it for all steps at once.

    for t in range(n):                             inputs = x @ w.T
        h = tanh(w @ x[t] + u @ h)        =>       for t in range(n):
                                                       h = tanh(inputs[t] + u @ h)

A matrix-vector product reads the whole matrix for two operations on each element, and a tiled product is many times
as fast. So this pays even if each step uses only a part of the matrix, as in `a[:, i] @ a[:, i:]`.
"""

from dataclasses import replace
from typing import NamedTuple

from fusetrace.codegen.graph_passes.region_pass import RegionPass
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, Params, Primitive, Value, map_regions
from fusetrace.ir.ops import indexing
from fusetrace.ir.ops.contraction import ContractParams, Labels, contract
from fusetrace.ir.ops.indexing import SliceParams, Span, Window
from fusetrace.ir.params import replace_params
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.sizes import Size, Symbol, bounds_of, stride_of, substitute
from fusetrace.ir.types import FLOAT32, FLOAT64, ArrayType

_LEAST_SIDE = 32  # steps, terms and results; a smaller matrix stays in the nearest cache anyway
_MOST_GROWTH = 2  # the results of all steps take at most this many times the memory of the operands
_STEP = Symbol("step")  # stands for the index of a loop in the windows of its xs


def hoist_step_products(graph: Graph) -> Graph:
    """`graph`, in which such products are done in front of their loops."""
    return _Hoister(scan).run(graph)


class _Part(NamedTuple):
    """A window of an array from outside the loop."""

    array: Operand
    window: Window


class _Hoister(RegionPass):
    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        params = map_regions(params, self.region)
        if not (isinstance(params, ScanParams) and isinstance(params.length, int) and params.length >= _LEAST_SIDE):
            return super().apply(primitive, operands, params)
        body, parts = params.body, _parts(params, operands)
        ops, rows, stacks = list[Op](), list[Value](), list[Operand]()
        for op in body.ops:
            if op.primitive is contract and (hoisted := self.for_all_steps(op, parts, params)):
                stack, span = hoisted
                stacks.append(stack)
                rows.append(Value(ArrayType(stack.dtype, stack.shape[1:])))
                op = Op(indexing.slice_, (rows[-1],), SliceParams(window=(span,)), op.results, op.source)
            ops.append(op)
        if stacks:
            self.has_changed = True
            params = replace_params(params, body=replace(body, params=(*body.params, *rows), ops=tuple(ops)))
        return super().apply(primitive, [*operands, *stacks], params)

    def for_all_steps(self, op: Op, parts: dict[Operand, _Part], loop: ScanParams) -> tuple[Operand, Span] | None:
        """The products of all steps as rows, and the span of a row that `op` gives. None unless that pays."""
        pairs = sorted(zip(op.operands, ContractParams.of(op).labels), key=lambda pair: len(pair[1]))
        (vector, terms), (matrix, axes) = pairs
        if len(op.result.shape) != 1 or len(terms) != 1 or len(axes) != 2 or terms[0] not in axes:
            return None
        if op.result.dtype not in (FLOAT32, FLOAT64) or vector not in parts or matrix not in parts:
            return None
        vectors, shared = _of_all_steps(parts[vector], loop), _whatever_the_step(parts[matrix], axes.index(terms[0]))
        if vectors is None or shared is None:
            return None
        (matrix_part, span), (vector_part, step_axis) = shared, vectors
        shapes = [indexing.window_shape(part.window) for part in (vector_part, matrix_part)]
        width = int(shapes[1][1 - axes.index(terms[0])])
        length, steps = int(vector.shape[0]), int(loop.length)
        is_worth_it = min(width, length) >= _LEAST_SIDE and 2 * bounds_of(span.length)[1] > width
        if not is_worth_it or steps * width > _MOST_GROWTH * length * (steps + width):
            return None
        step = max(axes) + 1
        left, right = (self.emit(indexing.slice_, x.array, window=x.window) for x in (vector_part, matrix_part))
        own = (terms[0], step) if step_axis else (step, terms[0])
        labels = Labels(own, axes, (step, *ContractParams.of(op).labels.out))
        return self.emit(contract, left, right, labels=labels), span


def _parts(params: ScanParams, operands: Operands) -> dict[Operand, _Part]:
    """The values of a step that are windows of arrays from outside."""
    given, own = params.inputs(operands), params.inputs(params.body.params)
    outside: dict[Operand, Operand] = dict(zip(own.constants, given.constants))
    outside |= {x: x for op in params.body.ops for x in op.operands if isinstance(x, Constant)}
    parts = {x: _Part(array, indexing.whole(x.shape)) for x, array in outside.items()}
    for op in params.body.ops:
        if op.primitive is indexing.slice_ and op.operands[0] in outside:
            parts[op.result] = _Part(outside[op.operands[0]], SliceParams.of(op).window)
    return parts | {x: _Part(array, (_STEP.size, *indexing.whole(x.shape))) for x, array in zip(own.xs, given.xs)}


def _is_fixed(entry: Span | Size) -> bool:
    return all(isinstance(size, int) for size in (entry if isinstance(entry, Span) else [entry]))


def _of_all_steps(vector: _Part, loop: ScanParams) -> tuple[_Part, int] | None:
    """The vectors of all steps as a matrix, and its axis over the steps, if one position of the window counts them."""
    moving = [axis for axis, entry in enumerate(vector.window) if not _is_fixed(entry)]
    if len(moving) != 1 or isinstance(position := vector.window[moving[0]], Span):
        return None
    index = _STEP if position == _STEP.size else loop.index
    if index is None:
        return None
    start, stride = substitute(position, {index: 0}), stride_of(position, index)
    if not (isinstance(start, int) and isinstance(stride, int) and stride):
        return None
    before, after = vector.window[: moving[0]], vector.window[moving[0] + 1 :]
    window = (*before, Span(start, loop.length, stride), *after)
    return _Part(vector.array, window), sum(isinstance(entry, Span) for entry in before)


def _whatever_the_step(matrix: _Part, summed: int) -> tuple[_Part, Span] | None:
    """A matrix that holds that of every step, and the span of its results that a step takes."""
    spans = [axis for axis, entry in enumerate(matrix.window) if isinstance(entry, Span)]
    kept = spans[1 - summed]
    span, size = matrix.window[kept], matrix.array.shape[kept]
    assert isinstance(span, Span)
    if not all(_is_fixed(entry) for axis, entry in enumerate(matrix.window) if axis != kept) or not _is_fixed(size):
        return None
    if _is_fixed(span):
        return matrix, Span(0, span.length)
    return _Part(matrix.array, (*matrix.window[:kept], Span(0, size), *matrix.window[kept + 1 :])), span
