"""Operations that combine the elements along axes."""

from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Operand, Primitive
from fusetrace.ir.ops import elementwise, movement
from fusetrace.ir.types import Array, ArrayType, DType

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
        limits: tuple[float, float] = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array(limits[combine == "minimum"], dtype)
    return np.array(getattr(np, combine).identity).astype(dtype)


def _check(primitive: Primitive, x: Operand, combine: str, axes: tuple[int, ...]) -> None:
    primitive.require(combine in COMBINERS and x.dtype.kind in COMBINERS[combine].kinds, "bad combiner")
    primitive.require(list(axes) == [a for a in range(len(x.shape)) if a in axes], "axes must ascend")


class Reduce(Primitive):
    """Combine all elements along `axes`, in any order, and drop those axes."""

    def infer(self, x: Operand, combine: str, axes: tuple[int, ...]) -> ArrayType:
        _check(self, x, combine, axes)
        return ArrayType(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))

    def evaluate(self, x: Array, combine: str, axes: tuple[int, ...]) -> Any:
        return getattr(np, combine).reduce(x, axes, x.dtype, initial=identity(combine, x.dtype))

    def simplify(self, b: Builder, x: Operand, combine: str, axes: tuple[int, ...]) -> Operand | None:
        if all(x.shape[axis] == 1 for axis in axes):
            return movement.reshape_to(b, x, self.infer(x, combine, axes).shape)
        return None


class Accumulate(Primitive):
    """The running combination along `axis`, from first to last."""

    def infer(self, x: Operand, combine: str, axis: int) -> ArrayType:
        _check(self, x, combine, (axis,))
        return x.type

    def evaluate(self, x: Array, combine: str, axis: int) -> Any:
        return getattr(np, combine).accumulate(x, axis, x.dtype)


reduce = Reduce("reduce")
accumulate = Accumulate("accumulate")
