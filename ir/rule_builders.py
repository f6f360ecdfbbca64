"""What the transforms hand to the rules of a region.

A transform calls a region's rule, and the rule runs that transform on the region's graphs. These classes are all that
the two have in common, so they lie below both.
"""

from typing import NamedTuple

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import InvalidValueError, Source
from fusetrace.ir.graph import Addend, Constant, Flags, Operand, Operands, Params, Primitive
from fusetrace.ir.ops import checks, elementwise, movement, reduction
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.provenance import in_derivative
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import INT64, ArrayType

# Their result is all zeros just if their operand is. Any other is tested when the program runs, which is also right.
_KEEP_ZERO = (movement.broadcast, movement.reshape, movement.transpose, elementwise.convert, elementwise.negative)


class Batching(NamedTuple):
    """The size of a batch, and whether each element `draws` its own random numbers."""

    size: Size
    draws: bool

    def type(self, of: ArrayType, is_batched: bool = True) -> ArrayType:
        """The type of a value in the batch."""
        return ArrayType(of.dtype, (self.size, *of.shape)) if is_batched else of

    def widen(self, b: Builder, xs: Operands, batched: Flags, wanted: Flags) -> list[Operand]:
        """`xs`, with the batch axis wherever it is `wanted`."""
        return [
            movement.with_batch(b, self.size, x, has or not wants)
            for x, has, wants in zip(xs, batched, wanted, strict=True)
        ]


class Splitter(Builder):
    """Builds two graphs at once: the late one in itself, and the `early` one, whose values the late one may read.

    A loop may save about `memory` bytes for the late graph. The whole may be the body of a region, and so `is_nested`.

    The late part of a loop can read a constant array again, and need not save what each step read of it. That is free
    if the array is `stable`. Any other becomes a residual of the enclosing region, which is allowed if that `lends`.
    """

    def __init__(self, memory: int, is_nested: bool, lends: bool) -> None:
        super().__init__()
        self.memory, self.is_nested, self.lends = memory, is_nested, lends
        self.stable: set[Operand] = set()
        self.early = Builder()
        self.late: set[Operand] = set()

    def apply_early(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        """Add an operation to the early graph."""
        self.early.source = self.source
        return self.early.apply(primitive, operands, params)

    def apply_late(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        """Add an operation to the late graph, whole."""
        results = Builder.apply(self, primitive, operands, params)
        self.late.update(results)
        return results


class NotLinearError(InvalidValueError):
    """A graph that should be linear in some parameters is not."""


class Transposer(Builder):
    """Builds a transposed graph, and keeps the running sum of the cotangent of each `linear` value.

    Transposing `t + c` drops `c` if that is not linear. The graphs of `jvp` have only zeros there, but a user's rule
    may be affine by mistake. So with a `complaint`, which opens the error, such a term is checked to be zero.
    """

    def __init__(self, complaint: str) -> None:
        super().__init__()
        self.complaint = complaint
        self.linear: set[Operand] = set()
        self.sums: dict[Operand, Operand] = {}

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        self.source = in_derivative(self.source, "backward")
        return super().apply(primitive, operands, params)

    def add(self, x: Operand, addend: Addend) -> None:
        """Add to the cotangent of `x`."""
        if addend is None:
            return
        if x not in self.linear:
            if self.complaint:
                self._require_zero(x)
        elif not isinstance(addend, Operand):
            self.sums[x] = addend(self.take(x))
        else:
            self.sums[x] = self.emit(elementwise.add, self.sums[x], addend) if x in self.sums else addend

    def take(self, x: Operand) -> Operand:
        """The cotangent of `x` so far, which starts again from zero."""
        return movement.or_zeros(self, self.sums.pop(x, None), x.type)

    def _require_zero(self, x: Operand) -> None:
        while (op := self.producers.get(x)) and op.primitive in _KEEP_ZERO:
            x = op.operands[0]
        cause = "it adds a term that does not depend on them"
        if not isinstance(x, Constant):  # such as the result of a loop, which only running can tell
            ok = reduction.least(self, self.emit(elementwise.equal, x, Constant(0, x.dtype)))
            failure = CheckParams(error="ValueError", message=f"{self.complaint}: {cause}")
            self.apply(checks.check, [ok, Constant(0, INT64)], failure)
        elif x.array.any():
            raise NotLinearError(cause, self.source)


def not_linear(name: str, source: Source | None) -> NotLinearError:
    """The error for an operation that is not linear in an operand that it should be linear in."""
    return NotLinearError(f"it applies `{name}` to them", source)
