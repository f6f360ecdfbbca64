"""Operations between sizes and data: a size that comes from a value, and a shape that only the run can confirm."""

from collections.abc import Collection, Sequence
from typing import Any

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.graph import Addend, Flags, Operand, Operands, Primitive
from fusetrace.ir.interpreter import Bindings
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.ops.movement import Linear
from fusetrace.ir.params import Params
from fusetrace.ir.scopes import Local, upper_bound
from fusetrace.ir.sizes import Shape, Size, Symbol, substitute
from fusetrace.ir.types import INT64, Array, ArrayType


class BindParams(Params):
    """The parameters of `bind_size`."""

    symbol: Local


class BindSize(Primitive):
    """Let `symbol` be the integer `x` for the rest of the graph. See `ir.scopes`.

    `x` is clamped to the symbol's bounds and limit, so that what has been proved of the symbol holds for any data.
    Whoever makes the symbol sees to it that this range is not empty.
    """

    params_type = BindParams
    single_result = False
    binds_size = True

    def infer(self, x: Operand, symbol: Local) -> list[ArrayType]:
        self.require(x.type == (INT64, ()), "takes one int64")
        return []

    def evaluate(self, x: Array, symbol: Local, bindings: Bindings) -> list[Array]:
        low, high = symbol.bounds
        if symbol.limit is not None:
            high = min(high, int(substitute(symbol.limit, bindings)) - 1)
        bindings[symbol] = int(max(low, min(int(x), high)))
        return []


class CastShapeParams(Params):
    """The parameters of `cast_shape`."""

    shape: Shape
    message: str


class CastShape(Linear):
    """`x` under a `shape` that is not proved to be its own. If it is not, this raises ValueError with `message`."""

    params_type = CastShapeParams
    is_view = True

    def infer(self, x: Operand, shape: Shape, message: str) -> ArrayType:
        self.require(len(shape) == len(x.shape), "the number of axes must not change")
        return ArrayType(x.dtype, shape)

    def evaluate(self, x: Array, shape: tuple[int, ...], message: str) -> Array:
        if x.shape != shape:
            raise InvalidValueError(message)
        return x

    def transpose(self, b: Builder, ct: Operand, xs: Operands, _: Flags, shape: Shape, message: str) -> list[Addend]:
        return [b.emit(self, ct, shape=xs[0].shape, message=message)]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, shape: Shape, message: str) -> Operand:
        return b.emit(self, xs[0], shape=(size, *shape), message=message)

    def has_effect(self, params: Any) -> bool:
        return True


bind_size = BindSize("bind_size")
cast_shape = CastShape("cast_shape")


def padded_shape(shape: Shape, symbols: Collection[Symbol]) -> Shape | None:
    """The room that an array of `shape` needs for any values of `symbols`, or None if that has no bound."""
    bounds = [upper_bound(size, symbols) for size in shape]
    return None if None in bounds else tuple(bound for bound in bounds if bound is not None)


def padded(b: Builder, x: Operand, room: Shape) -> Operand:
    """`x` in the first corner of an array of zeros with the shape `room`, in which it must fit."""
    if x.shape == room:
        return x
    return b.emit(indexing.update, movement.full(b, ArrayType(x.dtype, room), 0), x, window=indexing.whole(x.shape))


def trimmed(b: Builder, x: Operand, shape: Sequence[Size]) -> Operand:
    """The inverse of `padded`."""
    return x if x.shape == tuple(shape) else b.emit(indexing.slice_, x, window=indexing.whole(tuple(shape)))
