"""Identities of `select` and of bools, of which Python's `and`, `or` and `not` leave many."""

from fusetrace.ir.graph import Constant, Operand, is_literal
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.ops.elementwise import Elementwise, bitwise_and, bitwise_or, invert, select
from fusetrace.ir.rewrites.rules import Rewriter, exact, is_exactly
from fusetrace.ir.types import BOOL


@exact(select)
def no_choice(b: Rewriter, _: Elementwise, condition: Operand, x: Operand, y: Operand) -> Operand | None:
    """`select(True, x, y)` and `select(c, x, x)` are `x`."""
    is_known = isinstance(condition, Constant) and is_literal(condition)
    if is_known or x.key == y.key:
        return movement.broadcast_to(b, y if is_exactly(condition, 0) else x, select.infer(condition, x, y).shape)
    return None


@exact(select)
def choice_of_bools(b: Rewriter, _: Elementwise, condition: Operand, x: Operand, y: Operand) -> Operand | None:
    """`select(c, True, y)` is `c | y`, and `select(c, x, False)` is `c & x`; likewise with `~c`."""
    if x.dtype != BOOL or not (is_literal(x) or is_literal(y) or x is condition or y is condition):
        return None
    if is_exactly(x, 1) or x is condition:
        return b.emit(bitwise_or, condition, y)
    if is_exactly(y, 0) or y is condition:
        return b.emit(bitwise_and, condition, x)
    opposite = b.emit(invert, condition)
    return b.emit(bitwise_and, opposite, y) if is_exactly(x, 0) else b.emit(bitwise_or, opposite, x)


@exact(bitwise_and, bitwise_or, elementwise.bitwise_xor)
def with_known_bool(b: Rewriter, primitive: Elementwise, *xs: Operand) -> Operand | None:
    """`c & True` is `c`, `c & False` is False, `c ^ True` is `~c`, and so on."""
    for known, other in (xs, xs[::-1]):
        if known.dtype == BOOL and is_literal(known):
            if is_exactly(known, primitive is bitwise_and):
                return other
            is_xor = primitive is elementwise.bitwise_xor
            return b.emit(invert, other) if is_xor else movement.broadcast_to(b, known, other.shape)
    return None
