"""Vectorizes a graph along a new first axis."""

from typing import NamedTuple

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Flags, Graph, Op, Operand, Operands, Params, Primitive
from fusetrace.ir.ops import checks, elementwise, movement, random
from fusetrace.ir.regions.base import Region, either
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import BOOL, ArrayType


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


def batch(graph: Graph, how: Batching, batched: Flags, forced: Flags | None = None) -> tuple[Graph, list[bool]]:
    """A graph whose `batched` parameters have the batch axis, and which outputs have it. The `forced` do."""
    b = Builder()
    values: dict[Operand, Operand] = {
        x: b.param(how.type(x.type, flag), x.name) for x, flag in zip(graph.params, batched, strict=True)
    }
    has_axis: dict[Operand, bool] = dict(zip(graph.params, batched))
    for op in graph.ops:
        b.source = op.source
        results, flags = _apply(
            b, how, op, [values.get(x, x) for x in op.operands], [has_axis.get(x, False) for x in op.operands]
        )
        values.update(zip(op.results, results, strict=True))
        has_axis.update(zip(op.results, flags, strict=True))
    found = [has_axis.get(x, False) for x in graph.outputs]
    wanted = either(found, forced or found)
    return b.finish(graph.name, how.widen(b, [values.get(x, x) for x in graph.outputs], found, wanted)), wanted


def _apply(b: Builder, how: Batching, op: Op, xs: Operands, batched: Flags) -> tuple[Operands, Flags]:
    primitive = op.primitive
    if not any(batched) and not (how.draws and _draws(op)):
        return b.apply(primitive, xs, op.params), [False] * len(op.results)
    if isinstance(primitive, Region):
        return primitive.vectorize(b, how, xs, batched, op.params)
    result = primitive.batch(b, how.size, xs, batched, **op.params)
    return ([result], [True]) if primitive.single_result else result  # type: ignore[no-any-return,unused-ignore]


def _draws(op: Op) -> bool:
    return op.primitive is random.lanes or any(_draws(inner) for region in op.regions for inner in region.ops)


class _Masker(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.active: Operand | None = self.param(ArrayType(BOOL, ()))

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        active = self.active
        if active is None or not (isinstance(primitive, Region) or primitive is checks.check):
            return super().apply(primitive, operands, params)
        self.active = None  # what follows is masked already
        if isinstance(primitive, Region):
            results = primitive.mask(self, active, operands, params)
        else:
            ok = self.emit(elementwise.bitwise_or, operands[0], self.emit(elementwise.invert, active))
            results = self.apply(primitive, [ok, operands[1]], params)
        self.active = active
        return results


def masked(graph: Graph) -> Graph:
    """`graph` with a new first parameter, a bool. Unless that holds, no check fails and no loop goes on."""
    return _Masker().rebuild(graph)
