"""Derivatives through a root at zero, where the chain rule would multiply an infinite slope by a zero one.

`sqrt(x)` does have an infinite slope at 0. But `sqrt((d * d).sum())` cannot go below 0, so there it is at a minimum,
and has the slope 0, as `abs` has. That covers `std`, the norms, and distances that are written out.
There the chain rule's tangent, `%9`, is masked:

    %2: f32[4] = multiply(%x, %x)
    %6: f32[4] = sqrt(%2)
    %10: bool[4] = equal(%2, 0.0:f32)
    %11: bool[4] = equal(%6, 0.0:f32)
    %12: bool[4] = bitwise_and(%10, %11)
    %13: f32[4] = select(%12, 0.0:f32, %9)
"""

from collections.abc import Mapping

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Op, Operand
from fusetrace.ir.ops import complex_parts, contraction, elementwise, indexing, movement, reduction
from fusetrace.ir.ops.contraction import ContractParams
from fusetrace.ir.ops.elementwise import Term, uniform_value
from fusetrace.ir.types import is_float

_MOST_STEPS = 512  # of one proof, so that a long chain with a root at each step takes linear time
_ROOTS = (elementwise.sqrt, elementwise.cbrt, elementwise.power)
_PRODUCTS = (elementwise.multiply, elementwise.product)
_NEVER_NEGATIVE = (elementwise.absolute, elementwise.hypot, elementwise.exp, complex_parts.modulus)
# Not negative if their first operand is not, as is true of every view too.
_LIKE_FIRST = {*_ROOTS, elementwise.convert, reduction.reduce, reduction.accumulate, indexing.gather}
# Not negative if none of their operands is.
_LIKE_ALL = {*_PRODUCTS, elementwise.add, elementwise.divide, elementwise.select, contraction.contract}
_LIKE_ALL |= {elementwise.minimum, indexing.concatenate, indexing.update}


def corrected_tangent(b: Builder, op: Op, tangent: Operand, tangents: Mapping[Operand, Operand | None]) -> Operand:
    """The tangent of the result of `op`, given that of the chain rule. All of these are in `b`."""
    if not is_float(op.result.dtype):
        return tangent
    if op.primitive in _PRODUCTS and op.operands[0] is op.operands[1]:
        # `norm(x) ** 2` is smooth at 0, and the root's kink would lose its second derivative.
        root = b.made_by(op.operands[0], elementwise.sqrt)
        return (root and tangents.get(root.operands[0])) or tangent
    weights = _weights_of_squares(b, op.operands[0]) if _may_be_steep(b, op) else None
    if weights is None:
        return tangent
    at_minimum = Term(b, op.operands[0]).equal(0).bitwise_and(Term(b, op.result).equal(0))
    for weight in weights:
        # A weight that is being differentiated may turn negative from 0.
        holds = b.emit(
            elementwise.less if tangents.get(weight) else elementwise.less_equal, Constant(0, weight.dtype), weight
        )
        all_hold = reduction.least(b, holds)
        at_minimum = at_minimum.bitwise_and(Term(b, movement.broadcast_to(b, all_hold, op.result.shape)))
    return Term(b, tangent).unless(at_minimum, 0).value


def _number(b: Builder, x: Operand) -> float | None:
    """The one value that all of `x` is known to have."""
    x = uniform_value(b, x) or x
    return float(x.array) if isinstance(x, Constant) and not x.shape else None


def _may_be_steep(b: Builder, op: Op) -> bool:
    """Whether `op` is a root of what can be 0. The common `sqrt(variance + 1e-5)` is not, and so pays nothing."""
    if op.primitive not in _ROOTS or (op.primitive is elementwise.power and (_number(b, op.operands[1]) or 0) >= 1):
        return False
    total = b.made_by(op.operands[0], elementwise.add)
    return total is None or not any((_number(b, x) or 0) > 0 for x in total.operands)


def _weights_of_squares(b: Builder, x: Operand) -> list[Operand] | None:
    """The arrays that must not be negative for `x` to stay at or above 0 nearby, or None if that cannot be shown.

    For `(w * d**2).sum() / n` they are `w` and `n`.
    """
    weights: list[Operand] = []
    has_square, stack, seen = False, [x], set[Operand]()
    while stack:
        x = stack.pop()
        if x in seen or x.dtype.kind in "bu" or (isinstance(x, Constant) and not (x.array < 0).any()):
            continue
        seen.add(x)
        if len(seen) > _MOST_STEPS or x.dtype.kind == "c":
            return None
        op = b.producers.get(x)
        if op and _is_never_negative(b, op):
            has_square = True
        elif op and (op.primitive.is_view or op.primitive in _LIKE_FIRST):
            stack.append(op.operands[0])
        elif op and op.primitive in _LIKE_ALL:
            stack += op.operands
        else:
            weights.append(x)
    return weights if has_square else None


def _is_never_negative(b: Builder, op: Op) -> bool:
    if op.primitive in _PRODUCTS:
        return b.is_same_value(op.operands[0], op.operands[1])
    if op.primitive is contraction.contract:
        labels = ContractParams.of(op).labels
        return labels.left == labels.right and b.is_same_value(op.operands[0], op.operands[1])
    if op.primitive is elementwise.power:
        return (exponent := _number(b, op.operands[1])) is not None and exponent % 2 == 0
    if op.primitive is elementwise.maximum:
        return any(_number(b, x) == 0 for x in op.operands)
    return op.primitive in _NEVER_NEGATIVE
