"""Replaces what only the transforms needed.

`inline_calls` expands the transient primitives: a custom call becomes its body, and `stop_gradient` its operand.

`lower_scales` turns `scale`, which is zero where either factor is, into a plain product. That is wrong only if a zero
meets an infinity or a NaN, and matters only for a *masking* zero, which stands for a branch that was not selected or
an element that was not read. So a forward analysis finds the values that may hold one, and only those are tested:

    %3: f32[4] = select(%c, %t, 0.0:f32)          %3: f32[4] = select(%c, %t, 0.0:f32)
    %4: f32[4] = scale(%3, %s)              =>    %4: bool[4] = equal(%3, 0.0:f32)
                                                  %5: f32[4] = select(%4, 0.0:f32, %s)
                                                  %6: f32[4] = product(%3, %5)
"""

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, Params, Primitive, map_regions
from fusetrace.ir.ops import elementwise, indexing
from fusetrace.ir.resize import with_fresh_locals
from fusetrace.ir.scopes import has_locals
from fusetrace.ir.types import BOOL, is_inexact

# Where the zeros that must stop a NaN come from: branches not selected, and elements not read.
_MAKE_ZEROS = (elementwise.select, indexing.update, indexing.scatter, indexing.concatenate)
# Derivatives never pass through these, so a zero that comes out of one masks nothing.
_HIDE_ZEROS = (elementwise.exp, elementwise.tanh, elementwise.log, elementwise.sqrt, elementwise.sin, elementwise.cos)


def inline_calls(graph: Graph) -> Graph:
    """`graph` without transient primitives."""
    # A checkpoint's replay binds the same symbols as its call, and inlining puts the two into one scope.
    return _without_calls(with_fresh_locals(graph) if has_locals(graph) else graph)


def _without_calls(graph: Graph) -> Graph:
    return _Expander().rebuild(graph)


class _Expander(Builder):
    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        if primitive.is_transient:
            return primitive.expand(self, operands, params)
        return super().apply(primitive, operands, map_regions(params, _without_calls))


def lower_scales(graph: Graph, masked_params: bool = False) -> Graph:
    """`graph` with each `scale` as a product, which tests a factor only if that may hold a masking zero."""
    b = _ScaleLowering()
    arguments = [b.param(x.type, x.name) for x in graph.params]
    b.masked.update(arguments if masked_params else ())
    return b.finish(graph.name, b.inline(graph, arguments))


def _makes_zeros(op: Op) -> bool:
    from_bool = op.primitive is elementwise.convert and op.operands[0].dtype == BOOL
    return from_bool or op.primitive in _MAKE_ZEROS or any(_makes_zeros(x) for graph in op.regions for x in graph.ops)


class _ScaleLowering(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.masked: set[Operand] = set()

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        masked = any(map(self.may_mask, operands)) or _makes_zeros(Op(primitive, tuple(operands), params, (), None))
        if primitive is elementwise.scale:
            primitive, operands = elementwise.product, [self.guarded(*operands), self.guarded(*operands[::-1])]
        params = map_regions(params, lambda region: lower_scales(region, masked))
        results = super().apply(primitive, operands, params)
        if masked and primitive not in _HIDE_ZEROS:
            self.masked.update(x for x in results if is_inexact(x.dtype))
        return results

    def may_mask(self, x: Operand) -> bool:
        return x in self.masked or (isinstance(x, Constant) and is_inexact(x.dtype) and not x.shape and not x.array)

    def guarded(self, x: Operand, other: Operand) -> Operand:
        """`x`, but zero where `other` is a masking zero."""
        is_finite = isinstance(x, Constant) and not x.shape and abs(x.array) < float("inf")
        if is_finite or other not in self.masked:
            return x
        zero = Constant(0, x.dtype)
        return self.emit(elementwise.select, self.emit(elementwise.equal, other, zero), zero, x)
