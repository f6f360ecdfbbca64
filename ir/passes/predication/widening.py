"""Rewrites the uses of some selections, all of which `legality.py` has found to be possible."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands, Primitive
from fusetrace.ir.ops import compaction, elementwise, indexing, movement, reduction
from fusetrace.ir.ops.contraction import contract
from fusetrace.ir.ops.elementwise import Term
from fusetrace.ir.ops.indexing import GatherParams, ScatterParams
from fusetrace.ir.ops.movement import SizeParams
from fusetrace.ir.ops.reduction import AccumulateParams, ReduceParams
from fusetrace.ir.passes.predication.legality import Selection, locals_used_by
from fusetrace.ir.resize import Resizer
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Atom, Binary, Size, substitute, symbols_of, terms_of
from fusetrace.ir.types import INT64, DType, is_inexact

_BINARY = {"//": elementwise.floor_divide, "%": elementwise.remainder, "min": elementwise.minimum}


def widen(graph: Graph, selections: Mapping[Local, Selection]) -> Graph:
    """`graph` with no mention of the symbols of `selections`. Their bindings are left for `remove_dead_code`."""
    b = _Widener(selections)
    b.values.update((x, b.param(x.type, x.name)) for x in graph.params)
    for op in graph.ops:
        b.source = op.source
        b.values.update(zip(op.results, b.rewrite(op), strict=True))
    return b.finish(graph.name, [b.value(x) for x in graph.outputs])


class _Widener(Builder):
    """Builds the new graph. Each rule takes an old operation, the selection that it uses, and its new operands."""

    def __init__(self, selections: Mapping[Local, Selection]) -> None:
        super().__init__()
        self.selections = selections
        self.values: dict[Operand, Operand] = {}  # from the old graph to the new

    def value(self, x: Operand) -> Operand:
        return self.values.get(x, x)

    def rewrite(self, op: Op) -> Operands:
        operands = [self.value(x) for x in op.operands]
        if not (symbols := self.selections.keys() & locals_used_by(op)):
            return self.apply(op.primitive, operands, op.params)
        selection = self.selections[symbols.pop()]
        if rule := _RULES.get(op.primitive):
            return [rule(self, op, selection, *operands)]
        return self.at_full_length(op, selection, *operands)

    def at_full_length(self, op: Op, selection: Selection, *operands: Operand) -> Operands:
        """The same operation, with the mask's length in place of the symbol."""
        resizer = Resizer(lambda size: substitute(size, {selection.symbol: selection.length}))
        return self.apply(op.primitive, operands, resizer.params(op.params))

    def masked(self, selection: Selection, old: Operand, other: Operand) -> Operand:
        """The widened form of `old`, with `other` where the mask does not hold."""
        x = self.value(old)
        if selection.symbol.size not in old.shape:
            return x
        axes = (old.shape.index(selection.symbol.size),)
        mask = self.value(selection.mask)
        mask = mask if len(x.shape) == 1 else self.emit(movement.broadcast, mask, shape=x.shape, axes=axes)
        return self.emit(elementwise.select, mask, x, other)

    def is_identity(self, x: Operand, indices: Operands, axes: tuple[int, ...]) -> bool:
        """Whether `indices` take each element along an axis of `x` once, in order."""
        is_iota = len(indices) == 1 and self.made_by(indices[0], movement.iota) is not None
        return is_iota and indices[0].shape == (x.shape[axes[0]],)

    def nonzero(self, op: Op, selection: Selection, mask: Operand) -> Operand:
        return self.emit(movement.iota, size=selection.length)

    def iota(self, op: Op, selection: Selection) -> Operand:
        return compaction.ranks(self, self.value(selection.mask))

    def count(self, op: Op, _: Selection) -> Operand:
        return self.size_value(SizeParams.of(op).size)

    def size_value(self, size: Size) -> Operand:
        """A size, computed from the counts of the selections in it."""
        if self.selections.keys().isdisjoint(symbols_of(size)):
            return movement.size_operand(self, size)
        total = Term(self, Constant(0, INT64))
        for factors, coefficient in terms_of(size).items():
            term: Operand = Constant(coefficient, INT64)
            for atom in factors:
                term = self.emit(elementwise.multiply, term, self.atom_value(atom))
            total += Term(self, term)
        return total.value

    def atom_value(self, atom: Atom) -> Operand:
        if isinstance(atom, Binary):
            return self.emit(_BINARY[atom.operator], self.size_value(atom.a), self.size_value(atom.b))
        if isinstance(atom, Local) and atom in self.selections:
            return self.value(self.selections[atom].total)
        return self.size_value(atom.size)

    def reduce(self, op: Op, selection: Selection, x: Operand) -> Operand:
        (old,), params = op.operands, ReduceParams.of(op)
        if selection.symbol.size not in op.result.shape:
            x = self.masked(selection, old, Constant(reduction.identity(params.combine, x.dtype)))
        return self.at_full_length(op, selection, x)[0]

    def accumulate(self, op: Op, selection: Selection, x: Operand) -> Operand:
        (old,), params = op.operands, AccumulateParams.of(op)
        if old.shape[params.axis] == selection.symbol.size:
            x = self.masked(selection, old, _neutral(params.combine, x.dtype))
        return self.at_full_length(op, selection, x)[0]

    def contract(self, op: Op, selection: Selection, *_: Operand) -> Operand:
        """Zeros go in even if the selected axis is not summed, since the derivative of the other operand sums it."""
        return self.at_full_length(
            op, selection, *[self.masked(selection, x, Constant(0, x.dtype)) for x in op.operands]
        )[0]

    def gather(self, op: Op, selection: Selection, x: Operand, *indices: Operand) -> Operand:
        if self.is_identity(x, indices, axes := GatherParams.of(op).axes):
            return movement.move_axis(self, x, axes[0], 0)
        return self.at_full_length(op, selection, x, *indices)[0]

    def scatter(self, op: Op, selection: Selection, x: Operand, new: Operand, *indices: Operand) -> Operand:
        params, old_new, old_index = ScatterParams.of(op), op.operands[1], op.operands[2]
        if selection.symbol.size not in old_index.shape:
            return self.at_full_length(op, selection, x, new, *indices)[0]
        if self.is_identity(x, indices, params.axes):
            before = movement.move_axis(self, x, params.axes[0], 0)
            if params.combine is None:
                after = self.masked(selection, old_new, before)
            else:
                steps = self.masked(selection, old_new, _neutral(params.combine, x.dtype))
                after = self.emit(reduction.COMBINERS[params.combine], before, steps)
            return movement.move_axis(self, after, 0, params.axes[0])
        if params.combine is not None:
            new = self.masked(selection, old_new, _neutral(params.combine, x.dtype))
            return self.at_full_length(op, selection, x, new, *indices)[0]
        # What is not selected repeats the last write that is. If there is none, it writes back what it finds.
        new = self.masked(selection, old_new, self.emit(indexing.gather, x, *indices, axes=params.axes))
        axis = old_index.shape.index(selection.symbol.size)
        return self.at_full_length(op, selection, x, *self.repeating_last(selection, axis, new, *indices))[0]

    def repeating_last(self, selection: Selection, axis: int, *xs: Operand) -> Sequence[Operand]:
        """`xs`, with each entry along `axis` that is not selected replaced by the last that is, or by the first."""
        mask, positions = self.value(selection.mask), self.emit(movement.iota, size=selection.length)
        selected = self.emit(elementwise.select, mask, positions, Constant(0, INT64))
        last = self.emit(reduction.reduce, selected, combine="maximum", axes=(0,))
        order = self.emit(elementwise.select, mask, positions, movement.broadcast_to(self, last, mask.shape))
        return [movement.move_axis(self, self.emit(indexing.gather, x, order, axes=(axis,)), 0, axis) for x in xs]


def _neutral(combine: str, dtype: DType) -> Constant:
    """What leaves every value as it is under `combine`. Adding 0.0 would change -0.0."""
    identity = reduction.identity(combine, dtype)
    return Constant(np.negative(identity) if combine == "add" and is_inexact(dtype) else identity)


_RULES: dict[Primitive, Callable[..., Operand]] = {
    compaction.nonzero: _Widener.nonzero,
    movement.iota: _Widener.iota,
    movement.count: _Widener.count,
    reduction.reduce: _Widener.reduce,
    reduction.accumulate: _Widener.accumulate,
    contract: _Widener.contract,
    indexing.gather: _Widener.gather,
    indexing.scatter: _Widener.scatter,
}
