"""Identities of elementwise arithmetic."""

from fusetrace.ir.graph import PRIMITIVES, Constant, Operand, is_literal
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.ops.elementwise import Elementwise, Signed, uniform_value
from fusetrace.ir.ops.movement import BroadcastParams
from fusetrace.ir.rewrites.rules import Rewriter, exact, is_exactly
from fusetrace.ir.types import DType, is_float

_ELEMENTWISE = [primitive for primitive in PRIMITIVES.values() if isinstance(primitive, Elementwise)]
_MULTIPLICATIONS = elementwise.multiply, elementwise.product, elementwise.scale


@exact(*_ELEMENTWISE)
def before_broadcast(b: Rewriter, primitive: Elementwise, *xs: Operand, **params: DType) -> Operand | None:
    """`f(broadcast(x), broadcast(y))` is `broadcast(f(x, y))`, and a uniform operand is a scalar constant."""
    sources = {x: b.made_by(x, movement.broadcast) for x in xs if not is_literal(x)}
    if not any(sources.values()):
        return None
    bare = [uniform_value(b, x) or x for x in xs]
    if any(new is not old for new, old in zip(bare, xs)):
        return movement.broadcast_to(b, b.emit(primitive, *bare, **params), primitive.infer(*xs, **params).shape)
    first, *others = [BroadcastParams.of(op) if op else None for op in sources.values()]
    if first is None or any(way != first for way in others):
        return None
    small = [op.operands[0] if (op := sources.get(x)) else x for x in xs]
    return b.emit(movement.broadcast, b.emit(primitive, *small, **params), shape=first.shape, axes=first.axes)


@exact(elementwise.add, elementwise.subtract)
def plus_zero(b: Rewriter, primitive: Signed, *xs: Operand) -> Operand | None:
    """`x + -0.0` and `x - 0.0` are `x`. With the other zero they are not, for `x` may be -0.0."""
    for n, x in enumerate(xs):
        if primitive.signs[1 - n] > 0 and is_exactly(x, -0.0 * primitive.signs[n]):
            return xs[1 - n]
    return None


@exact(*_MULTIPLICATIONS)
def times_zero(b: Rewriter, primitive: Elementwise, x: Operand, y: Operand) -> Operand | None:
    """`k * 0` is 0 for an integer, and `scale(x, 0)` for anything."""
    if (x.dtype.kind in "iu" or primitive is elementwise.scale) and (is_exactly(x, 0) or is_exactly(y, 0)):
        return movement.full(b, primitive.infer(x, y), 0)
    return None


@exact(*_MULTIPLICATIONS, elementwise.divide, elementwise.power)
def by_one(b: Rewriter, primitive: Elementwise, x: Operand, y: Operand) -> Operand | None:
    """`x * 1`, `1 * x`, `x / 1` and `x ** 1` are `x`."""
    if is_exactly(y, 1):
        return x
    return y if primitive in _MULTIPLICATIONS and is_exactly(x, 1) else None


@exact(elementwise.divide)
def by_power_of_two(b: Rewriter, _: Elementwise, x: Operand, y: Operand) -> Operand | None:
    """`x / 4.0` is `x * 0.25`, since that reciprocal is exact."""
    if isinstance(y, Constant) and not y.shape and is_float(y.dtype) and abs(y.array.item()) in _POWERS_OF_TWO:
        return b.emit(elementwise.multiply, x, Constant(1 / y.array, y.dtype))
    return None


_POWERS_OF_TWO = frozenset(2.0**n for n in range(-14, 15))  # which even float16 holds


@exact(elementwise.negative, elementwise.invert)
def undone(b: Rewriter, primitive: Elementwise, x: Operand) -> Operand | None:
    """`-(-x)` and `~~x` are `x`."""
    inner = b.made_by(x, primitive)
    return inner.operands[0] if inner else None


@exact(elementwise.convert, elementwise.bitcast)
def same_dtype(b: Rewriter, _: Elementwise, x: Operand, dtype: DType) -> Operand | None:
    """A cast to the dtype that `x` has does nothing."""
    return x if x.dtype == dtype else None
