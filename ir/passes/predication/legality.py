"""Finds the selections whose every use can be widened."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from fusetrace.ir.graph import Graph, Op, Operand
from fusetrace.ir.ops import compaction, indexing, movement, reduction, sizing, sorting
from fusetrace.ir.ops.contraction import contract
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.ops.indexing import ConcatenateParams, GatherParams, SliceParams, Span
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.scopes import Local, locals_in, mentioned_in
from fusetrace.ir.sizes import Shape, Size, bounds_of, product, symbols_of

# Each of these treats the elements along an axis alike and apart, or combines them in a way that has an identity.
_ALWAYS = (
    movement.broadcast,
    movement.transpose,
    movement.iota,
    movement.barrier,
    reduction.reduce,
    reduction.accumulate,
    contract,
)


class Selection(NamedTuple):
    """A `symbol` that is the number of elements that hold in `mask`. `total` is that number as a value."""

    symbol: Local
    mask: Operand
    total: Operand

    @property
    def length(self) -> Size:
        """That of the mask, and so of a widened axis."""
        return self.mask.shape[0]


def selections_of(graph: Graph) -> Iterator[Selection]:
    """Each symbol that `graph` binds to the count of a mask, with no bound that could clamp it."""
    bindings = [op for op in graph.ops if op.primitive is sizing.bind_size]
    producers: dict[Operand, Op] = {x: op for op in graph.ops for x in op.results} if bindings else {}
    for op in bindings:
        (count,), symbol = op.operands, BindParams.of(op).symbol
        if (mask := compaction.counted_mask(count, producers)) and symbol.limit == mask.shape[0] + 1:
            low, high = symbol.bounds
            if low == 0 and high >= bounds_of(mask.shape[0])[1]:
                yield Selection(symbol, mask, count)


def widenable_selections(graph: Graph) -> dict[Local, Selection]:
    """The selections that `graph` binds and can do without. One that another selects from waits for a later sweep."""
    selections = {selection.symbol: selection for selection in selections_of(graph)}
    for outer in locals_in(tuple(selection.length for selection in selections.values())):
        selections.pop(outer, None)
    needed = locals_in(tuple(x.shape for x in graph.outputs))
    positions = {op.result for op in graph.ops if op.primitive is compaction.nonzero}
    for op in graph.ops:
        if op.primitive is movement.count:  # any size can be computed from the counts
            continue
        symbols = selections.keys() & locals_used_by(op)
        for symbol in symbols:
            selection = selections[symbol]
            if len(symbols) > 1 or not _can_widen(op, selection) or _is_better_compact(op, selection, positions):
                needed.add(symbol)
    return {symbol: selection for symbol, selection in selections.items() if symbol not in needed}


def locals_used_by(op: Op) -> set[Local]:
    """The local symbols in the parameters of `op` and in the types of its operands."""
    return mentioned_in(op.params) | locals_in(tuple(x.shape for x in op.operands))


def _is_better_compact(op: Op, selection: Selection, positions: Container[Operand]) -> bool:
    """Widening `y[i[m]] = v` costs more than compaction, and so is done only if it leaves a size that is fixed."""
    if op.primitive is not indexing.scatter or not locals_in(selection.length):
        return False
    return selection.symbol.size in op.operands[2].shape and not all(x in positions for x in op.operands[2:])


def _can_widen(op: Op, selection: Selection) -> bool:
    """Whether `op` gives the selected elements of its results, given widened operands."""
    primitive, k = op.primitive, selection.symbol.size
    if not all(_has_plain_axis(x.shape, selection.symbol) for x in (*op.operands, *op.results)):
        return False
    if primitive in _ALWAYS or isinstance(primitive, Elementwise):
        return True
    shape = op.operands[0].shape if op.operands else ()
    if primitive is compaction.nonzero:
        return op.operands[0] is selection.mask and op.result.shape == (k,)
    if primitive is movement.reshape:
        return _around(shape, k) is not None and _around(shape, k) == _around(op.result.shape, k)
    if primitive in (indexing.slice_, indexing.update):
        return all(
            entry == Span(0, k) if size == k else selection.symbol not in locals_in(entry)
            for entry, size in zip(SliceParams.of(op).window, shape)
        )
    if primitive is indexing.concatenate:
        return all(x.shape[ConcatenateParams.of(op).axis] != k for x in op.operands)
    if primitive in (sorting.sort, sorting.argsort):
        return shape[-1] != k
    if primitive in (indexing.gather, indexing.scatter):
        return _can_widen_indexing(op, selection)
    return False


def _has_plain_axis(shape: Shape, symbol: Local) -> bool:
    """Whether `symbol` is in `shape` at most once, as a whole axis. With two, widening would square the waste."""
    return [size for size in shape if symbol in symbols_of(size)] in ([], [symbol.size])


def _around(shape: Shape, size: Size) -> Sequence[Size] | None:
    """The number of elements before the axis of `size`, and after it."""
    if size not in shape:
        return None
    axis = shape.index(size)
    return product(shape[:axis]), product(shape[axis + 1 :])


def _can_widen_indexing(op: Op, selection: Selection) -> bool:
    k, sizes = selection.symbol.size, [op.operands[0].shape[axis] for axis in GatherParams.of(op).axes]
    if k in sizes:  # an index into the compact form
        return False
    if k not in op.operands[-1].shape:
        return True
    # An index that is not selected is clamped and used all the same, so there must be an element for it.
    return all(_is_never_empty(size, selection.length) for size in sizes)


def _is_never_empty(size: Size, length: Size) -> bool:
    """Whether an axis of `size` has an element whenever a mask of `length` has."""
    return bounds_of(size)[0] > 0 or (size != 0 and length % size == 0)
