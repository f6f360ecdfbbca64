"""Rewrites complex values as real ones, so that nothing after it sees a complex dtype.

A complex array has one of two *forms*. It is *apart*, as two real arrays, or *interleaved*, as one with a last axis
of 2, which is how NumPy stores it. For `np.conj(z)`:

    func(%z: c128[8]):             func(%z: f64[8,2]):
      %1 = conjugate(%z)     ->      %re = slice(%z, window=[0:8, 0])
      return %1                      %im = slice(%z, window=[0:8, 1])
                                     %1 = negative(%im)
                                     return concatenate(reshape(%re), reshape(%1), axis=1)

Arithmetic (`complex_math.py`) gives parts, which fuse like any real values. Arguments, constants and the results of
routines are interleaved. Views, writes and loops keep the form that their array has, so that a small write never
converts a large array. A form is named by its `count` of real values: 2 for apart, and 1 for interleaved or real.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusetrace.codegen.legalize.complex_math import FORMULAS, Pair
from fusetrace.codegen.loop_ir.costs import is_short
from fusetrace.codegen.lower.inlining import summed_size
from fusetrace.codegen.routines import ROUTINES
from fusetrace.codegen.routines.calling import RoutineParams
from fusetrace.ir.builder import Builder, build, cut
from fusetrace.ir.errors import TracingError
from fusetrace.ir.foreign.base import ForeignParams
from fusetrace.ir.foreign.special import SpecialFunction
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, Params, Primitive, Value
from fusetrace.ir.ops import checks, contraction, elementwise, indexing, movement, reduction, windows
from fusetrace.ir.ops.contraction import ContractParams
from fusetrace.ir.ops.elementwise import Elementwise, Term
from fusetrace.ir.ops.indexing import SliceParams, Span
from fusetrace.ir.ops.movement import BroadcastParams, ReshapeParams, TransposeParams
from fusetrace.ir.ops.reduction import AccumulateParams, ReduceParams
from fusetrace.ir.ops.sizing import CastShapeParams, cast_shape
from fusetrace.ir.params import NO_PARAMS, replace_params
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.simplify import Simplifier
from fusetrace.ir.regions.carries import LoopParams
from fusetrace.ir.regions.cond import CondParams, cond
from fusetrace.ir.regions.loop import while_
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.sizes import product
from fusetrace.ir.types import FLOAT32, FLOAT64, ArrayType, part_dtype

# The real values that stand for one: two if it is complex and apart, and otherwise one.
Reals: TypeAlias = Sequence[Operand]
_BOTH = Span(0, 2)
_SIGNS = {dtype: Constant([-1, 1], dtype) for dtype in (FLOAT32, FLOAT64)}


def without_complex(graph: Graph) -> Graph:
    """An optimized `graph` on real values, with its complex parameters and outputs interleaved."""
    if not _has_complex(graph):
        return graph
    return remove_dead_code(_rewrite(graph, [1] * len(graph.params), [1] * len(graph.outputs))[0])


def _is_complex(x: Operand) -> bool:
    return x.dtype.kind == "c"


def _has_complex(graph: Graph) -> bool:
    if any(map(_is_complex, (*graph.params, *graph.outputs))):
        return True
    return any(_touches_complex(op) for op in graph.ops)


def _touches_complex(op: Op) -> bool:
    return any(map(_is_complex, op.operands + op.results)) or any(map(_has_complex, op.regions))


def _types(x: Operand, count: int) -> list[ArrayType]:
    """The types of the `count` values that hold `x`."""
    if not _is_complex(x):
        return [x.type]
    return [ArrayType(part_dtype(x.dtype), x.shape if count == 2 else (*x.shape, 2))] * count


def _rewrite(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> tuple[Graph, list[int]]:
    """`graph` on real values, and the form of each of its outputs.

    `inputs` gives the form of each parameter, and `outputs` those of the first outputs. The others keep what they have.
    """
    b = _Rewriter()
    for x, count in zip(graph.params, inputs, strict=True):
        b.reals[x] = [b.param(type, x.name) for type in _types(x, count)]
    b.run(graph.ops)
    counts = [*outputs, *[len(b.get(x)) for x in graph.outputs[len(outputs) :]]]
    return b.finish(graph.name, b.flat(graph.outputs, counts)), counts


class _Rewriter(Simplifier):
    """Builds the real graph. A rule takes an old operation, and returns the `Reals` for each of its results."""

    def __init__(self) -> None:
        super().__init__()
        self.reals: dict[Operand, Reals] = {}
        self.converted: dict[Operand, Reals] = {}  # the other form, once it has been needed

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        # Only arithmetic is simplified: merging slices could make an array outlive a write to it.
        if isinstance(primitive, Elementwise) or primitive is movement.broadcast:
            return super().apply(primitive, operands, params)
        return Builder.apply(self, primitive, operands, params)

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.source = op.source
            if not _touches_complex(op) and op.primitive is not cond:
                results = self.unchanged(op)
            elif op.primitive in ROUTINES:
                results = self.routine(op)
            elif isinstance(op.primitive, SpecialFunction):
                results = self.special(op, op.primitive)
            elif op.primitive in _RULES:
                results = _RULES[op.primitive](self, op)
            elif op.primitive.name in FORMULAS:
                results = self.formula(op)
            else:
                raise TracingError(f"`{op.primitive}` takes no complex numbers: apply it to each part.", op.source)
            self.reals.update(zip(op.results, results, strict=True))

    def get(self, x: Operand, count: int = 0) -> Reals:
        """`x` as `count` values, or in the form that it has."""
        if x not in self.reals:
            assert isinstance(x, Constant)
            self.reals[x] = _constant(x)
        reals = self.reals[x]
        if count in (0, len(reals)):
            return reals
        if x not in self.converted:
            if count == 2:
                self.converted[x] = [indexing.take_span(self, reals[0], len(x.shape), n) for n in (0, 1)]
            else:
                columns = [movement.reshape_to(self, part, (*x.shape, 1)) for part in reals]
                self.converted[x] = [self.emit(indexing.concatenate, *columns, axis=len(x.shape))]
        return self.converted[x]

    def flat(self, xs: Operands, counts: Sequence[int] | None = None) -> list[Operand]:
        """The real values for all of `xs`, in the forms `counts` or in those that they have."""
        return [part for x, count in zip(xs, counts or [0] * len(xs), strict=True) for part in self.get(x, count)]

    def term(self, x: Operand) -> Pair | Term:
        """`x` as an argument of a formula."""
        if _is_complex(x):
            return Pair(*[Term(self, part) for part in self.get(x, 2)])
        return Term(self, self.get(x)[0])

    def unchanged(self, op: Op) -> list[Reals]:
        self.ops.append(Op(op.primitive, tuple(self.flat(op.operands)), op.params, op.results, op.source))
        return [[x] for x in op.results]

    def routine(self, op: Op) -> list[Reals]:
        """A routine takes pointers, so its arrays are interleaved. Its parameters record which were complex."""
        operands = tuple(self.flat(op.operands, [1] * len(op.operands)))
        results = tuple(Value(_types(x, 1)[0]) for x in op.results)
        params: Params
        if isinstance(op.params, RoutineParams):
            arrays = [_types(Value(ArrayType(*x)), 1)[0] for x in zip(op.params.dtypes, op.params.shapes)]
            dtypes, shapes = tuple(x.dtype for x in arrays), tuple(x.shape for x in arrays)
            params = replace_params(op.params, dtypes=dtypes, shapes=shapes)
        else:
            params = replace_params(ForeignParams.of(op), interleaved=tuple(map(_is_complex, op.results + op.operands)))
        self.ops.append(Op(op.primitive, operands, params, results, op.source))
        return [[x] for x in results]

    def special(self, op: Op, function: SpecialFunction) -> list[Reals]:
        """Each part of the result is a function of the operands' parts."""
        parts = self.flat(op.operands, [1 + _is_complex(x) for x in op.operands])
        return [[self.emit(function.on_parts(n), *parts) for n in range(1 + _is_complex(op.result))]]

    def check(self, op: Op) -> list[Reals]:
        """The arrays that a check commits have the form of the arguments that they go to."""
        self.apply(op.primitive, self.flat(op.operands, [1] * len(op.operands)), op.params)
        return []

    def formula(self, op: Op) -> list[Reals]:
        """An elementwise operation, as real arithmetic on parts."""
        result = FORMULAS[op.primitive.name](*map(self.term, op.operands))
        parts = result if isinstance(result, Pair) else [result]
        return [[movement.broadcast_to(self, part.value, op.result.shape) for part in parts]]

    def convert(self, op: Op) -> list[Reals]:
        (x,), dtype = op.operands, part_dtype(op.result.dtype)
        parts = [elementwise.cast(self, part, dtype) for part in self.get(x)]
        return [parts if _is_complex(x) else [*parts, movement.full(self, parts[0].type, 0)]]

    def linear(self, op: Op) -> list[Reals]:
        """An operation that treats both parts alike. Its first operand decides the form."""
        arrays = op.operands if op.primitive is indexing.concatenate else op.operands[:1]
        if op.primitive not in _INTERLEAVED or any(len(self.get(x)) == 2 for x in arrays):
            parts = [self.get(x, 2) if _is_complex(x) else [*self.get(x)] * 2 for x in op.operands]
            return [[self.apply(op.primitive, operands, op.params)[0] for operands in zip(*parts)]]
        return [
            self.apply(op.primitive, self.flat(op.operands, [1] * len(op.operands)), _interleaved_params(op.params))
        ]

    def signed(self, op: Op) -> list[Reals]:
        """A sum or difference of interleaved arrays needs no parts."""
        reals = list(map(self.get, op.operands))
        if not op.result.shape or any(len(x) == 2 for x in reals):
            return self.formula(op)
        return [[self.emit(op.primitive, *self.flat(op.operands))]]

    def update(self, op: Op) -> list[Reals]:
        """Parts are written into an interleaved array one at a time, so that neither side is converted."""
        old, new = map(self.get, op.operands)
        if len(old) == 2 or len(new) == 1:
            return self.linear(op)
        (target,) = old
        for n, part in enumerate(new):
            target = self.emit(indexing.update, target, part, window=(*SliceParams.of(op).window, n))
        return [[target]]

    def contract(self, op: Op) -> list[Reals]:
        """Four real products, or two if one operand was real."""
        interleaved = [n for n, x in enumerate(op.operands) if len(self.get(x)) == 1]
        if interleaved and is_short(summed_size(op)):
            return self.short_contract(op, interleaved[-1])
        (a, b), (c, d) = (self.get(x, 2) for x in op.operands)

        def times(x: Operand, y: Operand) -> Term:
            if self.is_zero(x) or self.is_zero(y):
                return Term(self, movement.full(self, _types(op.result, 2)[0], 0))
            return Term(self, self.apply(op.primitive, [x, y], op.params)[0])

        return [[(times(a, c) - times(b, d)).value, (times(a, d) + times(b, c)).value]]

    def is_zero(self, x: Operand) -> bool:
        value = elementwise.uniform_value(self, x)
        return isinstance(value, Constant) and bool(value.array == 0)

    def short_contract(self, op: Op, side: int) -> list[Reals]:
        """A short sum of products, whose operand number `side` stays interleaved.

        With `w` interleaved, `z * w = re(z) * w + im(z) * w[::-1] * [-1, 1]`. That is two contractions and not four,
        which halves the code, since short sums are unrolled.
        """
        labels, shape = ContractParams.of(op).labels, (*op.result.shape, 2)
        part = max(labels.left + labels.right, default=-1) + 1
        labels = contraction.Labels(labels[1 - side], (*labels[side], part), (*labels.out, part))
        (both,), parts = self.get(op.operands[side]), self.get(op.operands[1 - side], 2)
        by_real, by_imag = (self.emit(op.primitive, x, both, labels=labels) for x in parts)
        swapped = Term(self, indexing.take_span(self, by_imag, len(shape) - 1, Span(1, 2, -1)))
        signs = Term(self, movement.broadcast_to(self, _SIGNS[both.dtype], shape))
        return [[(Term(self, by_real) + swapped * signs).value]]

    def combine(self, op: Op) -> list[Reals]:
        """A reduction or accumulation. A sum treats both parts alike, and a product does not."""
        if isinstance(op.params, ReduceParams | AccumulateParams) and op.params.combine == "add":
            return self.linear(op)
        b = Builder()
        b.source = op.source
        result = _product_by_scan(b, op)
        self.run(b.ops)
        return [self.get(result)]

    def barrier(self, op: Op) -> list[Reals]:
        counts = [len(self.get(x)) for x in op.operands]
        return [*cut(self.apply(op.primitive, self.flat(op.operands), NO_PARAMS), *counts)[:-1]]

    def counts(self, xs: Operands) -> list[int]:
        """The forms in which operands enter a region. The parts of a scalar can stay in registers."""
        return [2 if _is_complex(x) and not x.shape else len(self.get(x)) for x in xs]

    def loop(self, op: Op) -> list[Reals]:
        """A carry leaves each step in the form in which it entered."""
        inputs = self.counts(op.operands)
        params = LoopParams.of(op)
        fixed, carried, _ = params.inputs(inputs)
        body, outputs = _rewrite(params.body, inputs, carried)
        params = replace_params(params, body=body, constants=sum(fixed))
        if isinstance(params, ScanParams):
            params = replace_params(params, carries=sum(carried))
        return [*cut(self.apply(op.primitive, self.flat(op.operands, inputs), params), *outputs)[:-1]]

    def cond(self, op: Op) -> list[Reals]:
        """The first branch decides the forms of the results."""
        inputs = self.counts(op.operands)
        if_true, outputs = _rewrite(CondParams.of(op).if_true, inputs[1:], [])
        if_false, _ = _rewrite(CondParams.of(op).if_false, inputs[1:], outputs)
        predicate, *operands = self.flat(op.operands, inputs)
        if isinstance(predicate, Constant):  # known only now that parts are apart; a branch reads it from memory
            predicate = self.emit(movement.reshape, predicate, shape=())
        results = self.apply(cond, [predicate, *operands], CondParams(if_true=if_true, if_false=if_false))
        return [*cut(results, *outputs)[:-1]]


def _constant(x: Constant) -> Reals:
    if not _is_complex(x):
        return [x]
    if not x.shape:
        return [Constant(x.array.real), Constant(x.array.imag)]
    return [Constant(x.array[..., None].view(part_dtype(x.dtype)))]


def _product_by_scan(b: Builder, op: Op) -> Operand:
    """A product, or a running one, as a loop: it mixes the parts, so no real reduction can do it."""
    (x,) = op.operands
    axes = ReduceParams.of(op).axes if op.primitive is reduction.reduce else (AccumulateParams.of(op).axis,)
    if 0 in x.shape:
        return movement.full(b, op.result.type, 1)
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    row, length = ArrayType(x.dtype, tuple(x.shape[axis] for axis in others)), product(x.shape[axis] for axis in axes)
    rows = movement.reshape_to(b, movement.permute(b, x, [*axes, *others]), (length, *row.shape))
    body = build("product", [row, row], lambda inner, xs: [inner.emit(elementwise.multiply, *xs)] * 2)
    params = ScanParams(body=body, length=length, reverse=False, constants=0, carries=1)
    total, running = b.apply(scan, [movement.full(b, row, 1), rows], params)
    return total if op.primitive is reduction.reduce else movement.move_axis(b, running, 0, axes[0])


def _interleaved_params(params: Params) -> Params:
    """The parameters of an operation of `_INTERLEAVED`, once its operands have a last axis of 2."""
    match params:
        case BroadcastParams(shape=shape, axes=axes):
            return BroadcastParams(shape=(*shape, 2), axes=(*axes, len(shape)))
        case ReshapeParams(shape=shape):
            return ReshapeParams(shape=(*shape, 2))
        case TransposeParams(axes=axes):
            return TransposeParams(axes=(*axes, len(axes)))
        case SliceParams(window=window):
            return SliceParams(window=(*window, _BOTH))
        case CastShapeParams(shape=shape):
            return replace_params(params, shape=(*shape, 2))
    return params


# The primitives that can work on interleaved arrays as they are.
_INTERLEAVED: tuple[Primitive, ...] = (
    movement.broadcast,
    movement.reshape,
    movement.transpose,
    indexing.slice_,
    indexing.update,
    indexing.concatenate,
    indexing.gather,
    indexing.scatter,
    cast_shape,
)
_RULES: dict[Primitive, Callable[[_Rewriter, Op], list[Reals]]] = {
    **dict.fromkeys([*_INTERLEAVED, windows.windows], _Rewriter.linear),
    indexing.update: _Rewriter.update,
    **dict.fromkeys([elementwise.add, elementwise.subtract, elementwise.negative], _Rewriter.signed),
    elementwise.convert: _Rewriter.convert,
    contraction.contract: _Rewriter.contract,
    reduction.reduce: _Rewriter.combine,
    reduction.accumulate: _Rewriter.combine,
    movement.barrier: _Rewriter.barrier,
    checks.check: _Rewriter.check,
    scan: _Rewriter.loop,
    while_: _Rewriter.loop,
    cond: _Rewriter.cond,
}
