"""Operations that combine the elements along axes."""

import operator
from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Addend, Flags, Operand, Operands, Primitive
from fusetrace.ir.ops import elementwise, indexing, movement
from fusetrace.ir.ops.elementwise import Term
from fusetrace.ir.ops.indexing import Span, take_span
from fusetrace.ir.params import Params
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Size, bounds_of, minimum, product
from fusetrace.ir.types import LARGEST, Array, ArrayType, DType, dtype_kind, is_float

# The associative and commutative primitives, which a reduction may apply in any order.
COMBINERS = {
    primitive.name: primitive
    for primitive in (
        elementwise.add,
        elementwise.multiply,
        elementwise.maximum,
        elementwise.minimum,
        elementwise.bitwise_and,
        elementwise.bitwise_or,
        elementwise.bitwise_xor,
    )
}


def identity(combine: str, dtype: DType) -> Array:
    """The value that `combine` starts from."""
    if combine in ("maximum", "minimum"):
        limits: tuple[float, float] = (-np.inf, np.inf) if is_float(dtype) else (False, True)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array(limits[combine == "minimum"], dtype)
    return np.array(getattr(np, combine).identity).astype(dtype)


def _check(primitive: Primitive, x: Operand, combine: str, axes: tuple[int, ...]) -> None:
    primitive.require(combine in COMBINERS and dtype_kind(x.dtype) in COMBINERS[combine].kinds, "bad combiner")
    primitive.require(list(axes) == [a for a in range(len(x.shape)) if a in axes], "axes must ascend")


class ReduceParams(Params):
    """The parameters of `reduce`."""

    combine: str
    axes: tuple[int, ...]


class Reduce(Primitive):
    """Combine all elements along `axes`, in any order, and drop those axes."""

    params_type = ReduceParams

    def infer(self, x: Operand, combine: str, axes: tuple[int, ...]) -> ArrayType:
        _check(self, x, combine, axes)
        return ArrayType(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))

    def evaluate(self, x: Array, combine: str, axes: tuple[int, ...]) -> Any:
        return getattr(np, combine).reduce(x, axes, x.dtype, initial=identity(combine, x.dtype))

    def jvp(
        self, b: Builder, xs: Operands, ts: Operands, result: Operand, combine: str, axes: tuple[int, ...]
    ) -> Operand | None:
        def total(x: Operand) -> Term:
            return Term(b, b.emit(self, x, combine="add", axes=axes))

        if combine == "add" or 0 in xs[0].shape:
            return total(ts[0]).value
        if combine == "multiply":  # as running products, which need no division and so are right at zeros
            order = [*axes, *[a for a in range(len(xs[0].shape)) if a not in axes]]
            shape = (product(xs[0].shape[axis] for axis in axes), *result.shape)
            x, t = (movement.reshape_to(b, movement.permute(b, part[0], order), shape) for part in (xs, ts))
            if not isinstance(shape[0], int):
                others = Term(b, _before(b, x)) * Term(b, _reversed(b, _before(b, _reversed(b, x, 0)), 0))
                return b.emit(self, Term(b, t).scale(others).value, combine="add", axes=(0,))
            return take_span(b, _running_tangent(b, x, t, combine, 0), 0, shape[0] - 1)
        wins = Term(
            b, elementwise.cast(b, b.emit(elementwise.equal, xs[0], _restore(b, result, xs[0], axes)), result.dtype)
        )
        return total(Term(b, ts[0]).scale(wins).value).scale(1 / total(wins.value)).value

    def transpose(
        self, b: Builder, ct: Operand, xs: Operands, _: Flags, combine: str, axes: tuple[int, ...]
    ) -> list[Addend]:
        return [_restore(b, ct, xs[0], axes) if combine == "add" else None]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, combine: str, axes: tuple[int, ...]) -> Operand:
        return b.emit(self, xs[0], combine=combine, axes=movement.shifted(axes))


def _restore(b: Builder, reduced: Operand, x: Operand, axes: tuple[int, ...]) -> Operand:
    kept = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
    return b.emit(movement.broadcast, reduced, shape=x.shape, axes=kept)


def _reversed(b: Builder, x: Operand, axis: int) -> Operand:
    return take_span(b, x, axis, Span(x.shape[axis] - 1, x.shape[axis], -1))


def _before(b: Builder, x: Operand) -> Operand:
    """The product of the elements before each, along the first axis."""
    shifted = b.emit(indexing.concatenate, movement.full(b, ArrayType(x.dtype, (1, *x.shape[1:])), 1), x, axis=0)
    return b.emit(accumulate, take_span(b, shifted, 0, Span(0, x.shape[0])), combine="multiply", axis=0)


def _running_tangent(b: Builder, x: Operand, t: Operand, combine: str, axis: int) -> Operand:
    """Differentiates a running total as it is done in parallel: each round combines over twice the distance."""
    size = x.shape[axis]
    if not locals_in(size):
        size = operator.index(size)
    for power in range(int(min(bounds_of(size)[1], LARGEST) - 1).bit_length() if size != 0 else 0):
        distance = minimum(2**power, size)
        xs, ts = ([take_span(b, v, axis, Span(start, size - distance)) for start in (0, distance)] for v in (x, t))
        combined = b.emit(COMBINERS[combine], *xs)
        tails = combined, COMBINERS[combine].jvp(b, xs, ts, combined)
        x, t = (
            b.emit(indexing.concatenate, take_span(b, v, axis, Span(0, distance)), tail, axis=axis)
            for v, tail in zip((x, t), tails)
            if tail
        )
    return t


class AccumulateParams(Params):
    """The parameters of `accumulate`."""

    combine: str
    axis: int


class Accumulate(Primitive):
    """The running combination along `axis`, from first to last."""

    params_type = AccumulateParams

    def infer(self, x: Operand, combine: str, axis: int) -> ArrayType:
        _check(self, x, combine, (axis,))
        return x.type

    def evaluate(self, x: Array, combine: str, axis: int) -> Any:
        return getattr(np, combine).accumulate(x, axis, x.dtype)

    def jvp(self, b: Builder, xs: Operands, ts: Operands, result: Operand, combine: str, axis: int) -> Operand:
        return (
            b.emit(self, ts[0], combine=combine, axis=axis)
            if combine == "add"
            else _running_tangent(b, xs[0], ts[0], combine, axis)
        )

    def transpose(self, b: Builder, ct: Operand, *_: object, combine: str, axis: int) -> list[Addend]:
        total = b.emit(self, _reversed(b, ct, axis), combine=combine, axis=axis)
        return [_reversed(b, total, axis) if combine == "add" else None]

    def batch(self, b: Builder, size: Size, xs: Operands, _: Flags, combine: str, axis: int) -> Operand:
        return b.emit(self, xs[0], combine=combine, axis=axis + 1)


reduce = Reduce("reduce")
accumulate = Accumulate("accumulate")


def least(b: Builder, x: Operand) -> Operand:
    """The minimum of all elements. For bools, that is whether all hold."""
    return b.emit(reduce, x, combine="minimum", axes=tuple(range(len(x.shape))))
