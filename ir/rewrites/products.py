"""Finds the products in sums, and the cheapest way to the part of a product that is used."""

from collections.abc import Iterable, Mapping

from fusetrace.ir.graph import Constant, Op, Operand, Primitive
from fusetrace.ir.ops import elementwise, movement, reduction
from fusetrace.ir.ops.contraction import ContractParams, Labels, contract
from fusetrace.ir.ops.indexing import Span, Window, slice_, window_shape
from fusetrace.ir.ops.movement import BroadcastParams
from fusetrace.ir.rewrites.rules import Rewriter, reordering
from fusetrace.ir.sizes import Size, product, proved_negative
from fusetrace.ir.types import BOOL, FLOAT32, FLOAT64, is_half

_LEAST_SIDE = 16  # of a product that is worth tiles


@reordering(slice_)
def part_of_product(b: Rewriter, _: Primitive, x: Operand, window: Window) -> Operand | None:
    """`(a @ b)[-1]` is `a[-1] @ b`."""
    inner = b.only_made_for(x, contract)
    if inner is None or not proved_negative(2 * product(window_shape(window)) - x.type.size - 1):
        return None
    labels = ContractParams.of(inner).labels
    entries = dict(zip(labels.out, window))
    left, right = [
        b.emit(slice_, y, window=tuple(entries.get(label, Span(0, size)) for label, size in zip(own, y.shape)))
        for y, own in zip(inner.operands, labels)
    ]
    dropped = {label for label, entry in entries.items() if not isinstance(entry, Span)}
    return b.emit(contract, left, right, labels=Labels(*[tuple(n for n in own if n not in dropped) for own in labels]))


@reordering(slice_)
def diagonal_of_product(b: Rewriter, _: Primitive, x: Operand, window: Window) -> Operand | None:
    """`diag(a @ b)` takes each row of `a` with one column of `b`. The tracer reads a diagonal from the flat array."""
    flat = b.only_made_for(x, movement.reshape)
    inner = flat and b.only_made_for(flat.operands[0], contract)
    if not inner or len(inner.result.shape) != 2 or len(set(inner.result.shape)) != 1:
        return None
    labels, size = ContractParams.of(inner).labels, inner.result.shape[0]
    row, column = labels.out
    if window != ((0, size, size + 1),) or any(row in own and column in own for own in labels[:2]):
        return None
    left, right = (tuple(row if label == column else label for label in own) for own in labels[:2])
    return b.emit(contract, inner.operands[0], inner.operands[1], labels=Labels(left, right, (row,)))


@reordering(contract)
def cheaper_association(b: Rewriter, _: Primitive, *xs: Operand, labels: Labels) -> Operand | None:
    """`(a @ b) @ v` is `a @ (b @ v)`, if that takes under half the work."""
    for side, x in enumerate(xs):
        inner = b.only_made_for(x, contract)
        if inner is None or x.dtype == BOOL or is_half(x.dtype) or xs[0] is xs[1]:
            continue
        third, third_labels = xs[1 - side], labels[1 - side]
        factors = _relabelled(inner, labels[side], first_free=max(labels.left + labels.right, default=0) + 1)
        sizes = {n: size for y, own in (*factors, (third, third_labels)) for n, size in zip(own, y.shape)}
        present = _work(sizes, factors[0][1] + factors[1][1]) + _work(sizes, labels.left + labels.right)
        for (near, near_labels), (far, far_labels) in (factors, factors[::-1]):
            joined = dict.fromkeys(third_labels + near_labels if side else near_labels + third_labels)
            between = tuple(label for label in joined if label in far_labels + labels.out)
            is_cheaper = proved_negative(2 * (_work(sizes, joined) + _work(sizes, far_labels + between)) - present)
            if is_cheaper and not _comes_from_constants(b, x):  # those are multiplied once, while compiling
                first = b.emit(contract, near, third, labels=Labels(near_labels, third_labels, between))
                return b.emit(contract, far, first, labels=Labels(far_labels, between, labels.out))
    return None


def _comes_from_constants(b: Rewriter, x: Operand) -> bool:
    pending, seen = [x], {x}
    while pending:
        if not isinstance(value := pending.pop(), Constant):
            if (op := b.producers.get(value)) is None:
                return False
            pending += [y for y in op.operands if y not in seen]
            seen.update(op.operands)
    return True


def _relabelled(op: Op, out: tuple[int, ...], first_free: int) -> list[tuple[Operand, tuple[int, ...]]]:
    """The operands of a product with their labels, renamed so that those of its result are `out`."""
    labels = ContractParams.of(op).labels
    names = dict(zip(labels.out, out)) | {label: first_free + n for n, label in enumerate(labels.summed)}
    return [(x, tuple(names[label] for label in own)) for x, own in zip(op.operands, labels)]


def _work(sizes: Mapping[int, Size], labels: Iterable[int]) -> Size:
    return product(sizes[label] for label in set(labels))


@reordering(reduction.reduce)
def sum_of_products(b: Rewriter, _: Primitive, x: Operand, combine: str, axes: tuple[int, ...]) -> Operand | None:
    """`(a[:, :, None] * b).sum(1)` is `a @ b`."""
    terms = b.only_made_for(x, elementwise.multiply)
    if combine != "add" or terms is None or x.dtype not in (FLOAT32, FLOAT64):
        return None
    first, second = (b.made_by(y, movement.broadcast) for y in terms.operands)
    if not (first and second):
        return None
    left, right = BroadcastParams.of(first).axes, BroadcastParams.of(second).axes
    if not set(axes) <= set(left) & set(right) or len({*left, *right}) < len(x.shape):
        return None
    sides = set(left) - set(right), set(right) - set(left), axes
    if not all(proved_negative(_LEAST_SIDE - 1 - _work(dict(enumerate(x.shape)), side)) for side in sides):
        return None
    out = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
    return b.emit(contract, first.operands[0], second.operands[0], labels=Labels(left, right, out))


@reordering(contract)
def late_normalization(b: Rewriter, _: Primitive, x: Operand, y: Operand, labels: Labels) -> Operand | None:
    """`(e / total[:, None]) @ v` is `e @ v / total[:, None]`, if that divides far fewer elements.

    `e` must be a softmax's `np.exp(s - s.max(...))`. With other powers, `e @ v` may overflow or underflow.
    """
    quotient = b.only_made_for(x, elementwise.divide)
    spread = quotient and b.made_by(quotient.operands[1], movement.broadcast)
    if not (quotient and spread and _is_power_below_peak(b, quotient.operands[0])):
        return None
    if x.dtype not in (FLOAT32, FLOAT64):
        return None
    own, shape = [labels.left[axis] for axis in BroadcastParams.of(spread).axes], contract.infer(x, y, labels).shape
    axes = tuple(labels.out.index(label) for label in own if label in labels.out)
    is_fewer = proved_negative(2 * product(shape) - x.type.size) is not False
    has_terms = proved_negative(-_work(labels.sizes(x, y), labels.summed))  # else the result is 0, and not 0 / 0
    if len(axes) < len(own) or list(axes) != sorted(axes) or not is_fewer or not has_terms:
        return None
    sums = b.emit(contract, quotient.operands[0], y, labels=labels)
    return b.emit(elementwise.divide, sums, b.emit(movement.broadcast, spread.operands[0], shape=shape, axes=axes))


def _is_power_below_peak(b: Rewriter, x: Operand) -> bool:
    """Whether `x` is `exp(s - peak)`, where `peak` is a maximum of `s`, but for rows that a `where` sets apart."""
    power = b.made_by(x, elementwise.exp)
    difference = power and b.made_by(power.operands[0], elementwise.subtract)
    if not difference:
        return False
    scores, peak = difference.operands
    while op := b.producers.get(peak):
        if op.primitive is reduction.reduce:
            source = op.operands[0]
            held = b.made_by(source, elementwise.stop_gradient)
            return reduction.ReduceParams.of(op).combine == "maximum" and scores in (source, held and held.operands[0])
        if op.primitive is elementwise.select:
            peak = op.operands[2] if _comes_from_constants(b, op.operands[1]) else op.operands[1]
        elif op.primitive in (movement.broadcast, movement.reshape, elementwise.stop_gradient):
            peak = op.operands[0]
        else:
            break
    return False
