"""Decides which values get a buffer and a loop nest. Every other value is inlined: computed where it is read.

Inlining saves a store and a load for each element, but repeats the work for each element that is read more than once.
In `x * np.exp(v) + 1`, with a matrix `x` and a row `v`, the product is inlined, and `exp(v)` is stored, or every row
would compute it again:

    %e = exp(%v)                    for j < 80: e[j] = exp(v[j])
    %b = broadcast(%e, ...)    ->   for i < 90:
    %p = multiply(%x, %b)             for j < 80: y[i, j] = x[i, j] * e[j] + 1
    %y = add(%p, 1.0)

The graph is walked backwards, so that all readers of a value are known when it is reached. A value is stored if:

- one element cannot be computed alone, as for a long sum (`can_inline`);
- it has to be in memory, or an operand is overwritten before its last reader runs (`must_store`);
- inlining would make code or indices grow exponentially along a chain (`_outgrows_limits`);
- computing it again costs more than a store and the loads (`pays_to_store`);
- storing it ends the live range of another array sooner (`ends_product`).
"""

import bisect
import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusetrace.codegen.loop_ir.costs import KERNEL_LIMIT, NARROW_PIECE, estimate, is_short
from fusetrace.codegen.loop_ir.products import is_tiled
from fusetrace.codegen.routines import ROUTINES
from fusetrace.ir.graph import Constant, Op, Operand, is_literal
from fusetrace.ir.layout import strides_of
from fusetrace.ir.narrow_values import widened_values
from fusetrace.ir.ops.contraction import ContractParams, contract
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.ops.indexing import ConcatenateParams, concatenate, gather
from fusetrace.ir.ops.movement import BroadcastParams, broadcast, count, iota, reshape
from fusetrace.ir.ops.reduction import ReduceParams, reduce
from fusetrace.ir.region import reusing_pairs
from fusetrace.ir.sizes import Shape, Size, bounds_of, product

_STORE_COST, _RELOAD_COST = 8, 4  # of one element, in cheap instructions
_LARGE_BYTES = 2**15  # reading a smaller array again costs no traffic worth counting
_HUGE_BYTES = 2**20  # a larger temporary leaves the cache
_MOST_PIECES = 4  # of a concatenation that is folded into indices
_MOST_SEAMS = 3  # in one nest, between wide pieces; each makes another copy of its vector loop
_MOST_COPIES = 32  # of one operation's code, for one reader
_LONGEST_INDEX = 8  # in multiples of the length of the nest's own index


class Reader(NamedTuple):
    """One way in which a loop nest reads a value. Equal readers use the same index, and so share one computation.

    In `e[1:] + e[:-1]`, one nest reads `e` by two routes.
    """

    nest: int  # the position of the operation that the nest belongs to
    route: int  # identifies the views between the value and the nest
    needs_memory: bool = False  # a tiled product takes only plain loads, or narrow ones that it widens


class Overwrite(NamedTuple):
    """The position of the operation that reuses a value's buffer, and the result that the buffer holds from then on."""

    position: int
    successor: Operand


class Demand(NamedTuple):
    """What one reader asks of a value, at run time and in code.

    The last two fields multiply along a chain of inlined operations, so unchecked they are exponential in its length.
    """

    elements: float  # how many it reads in all
    copies: int = 1  # how often the value's code is written out, since a short sum is unrolled
    index_length: int = 1  # of the expression that it reads at, since a reshape repeats the flat index in `//` and `%`


Readers = dict[Reader, Demand]


def summed_size(op: Op) -> Size:
    """How many terms make one element of a reduction or contraction."""
    if op.primitive is reduce:
        return product(op.operands[0].shape[axis] for axis in ReduceParams.of(op).axes)
    sizes = ContractParams.of(op).labels.sizes(*op.operands)
    return product(sizes[label] for label in ContractParams.of(op).labels.summed)


def can_inline(op: Op) -> bool:
    """Whether one element of the result can be computed alone, without a loop."""
    if op.primitive in (reduce, contract):
        return is_short(summed_size(op))
    if op.primitive is concatenate:
        return _can_fold(op)
    return isinstance(op.primitive, Elementwise) or op.primitive.is_view or op.primitive in (gather, iota, count)


def _can_fold(op: Op) -> bool:
    """Whether a concatenation can be inlined as a choice between its pieces.

    A small one is cheaper to store. Every piece is read at a clamped position, so none may turn out to be empty.
    """
    sizes = [size for x in op.operands if (size := x.shape[ConcatenateParams.of(op).axis]) != 0]
    is_large = estimate(op.result.type.nbytes) > _LARGE_BYTES and estimate(sum(sizes)) > 2 * NARROW_PIECE
    return is_large and len(sizes) <= _MOST_PIECES and all(bounds_of(size)[0] > 0 for size in sizes)


def _seams(op: Op) -> int:
    """How many times `op`, if it is inlined, cuts a vector loop between wide pieces."""
    pieces = op.operands if op.primitive is concatenate else ()
    return max(0, sum(estimate(x.shape[ConcatenateParams.of(op).axis]) > NARROW_PIECE for x in pieces) - 1)


def overwrites(ops: Sequence[Op], kept: set[Operand]) -> dict[Operand, Overwrite]:
    """The values whose last use is a write to them, which can thus be in place. None of those `kept` is one."""
    last_use = {x: position for position, op in enumerate(ops) for x in op.operands}
    found = {}
    for position, op in enumerate(ops):
        for result, operand in reusing_pairs(op).items():
            x = op.operands[operand]
            is_also_read = bool(op.regions) and op.operands.count(x) > 1
            if last_use[x] == position and not (x in kept or isinstance(x, Constant) or is_also_read):
                found[x] = Overwrite(position, op.results[result])
    return found


def choose_stored(ops: Sequence[Op], outputs: set[Operand], overwritten: dict[Operand, Overwrite]) -> set[Op]:
    """The operations that get a loop nest, given the `outputs` that must be in memory."""
    return _Chooser(ops, outputs, overwritten).choose()


class _Chooser:
    """The backward walk. A nest is named by the position of the stored operation that it computes."""

    def __init__(self, ops: Sequence[Op], outputs: set[Operand], overwritten: dict[Operand, Overwrite]) -> None:
        self.ops, self.overwritten = ops, overwritten
        # What must be in memory: results, the targets of writes, and the operands of regions and routines.
        self.forced = outputs | {op.operands[0] for op in ops if op.primitive.writes_in_place}
        self.forced |= {x for op in ops if op.regions or op.primitive in ROUTINES for x in op.operands}
        self.producers: dict[Operand, Op] = {x: op for op in ops for x in op.results}
        self.products: dict[Operand, int] = {
            op.result: n for n, op in enumerate(ops) if op.primitive is contract and is_tiled(op)
        }
        self.product_positions = list(self.products.values())
        self.widened = widened_values(ops)
        self.users = collections.Counter(x for op in ops for x in set(op.operands))
        self.costs = _recomputation_costs(ops, self.users)
        self.readers: dict[Operand, Readers] = {x: {} for x in self.costs}  # of all that can be inlined
        self.nest_code_sizes: collections.Counter[int] = collections.Counter()
        self.nest_seams: collections.Counter[int] = collections.Counter()

    def choose(self) -> set[Op]:
        stored = set()
        for position in reversed(range(len(self.ops))):
            op = self.ops[position]
            readers = self.readers.pop(op.results[0], None) if op.results else None
            if (
                not readers
                or self.must_store(op, readers)
                or _outgrows_limits(op, readers)
                or self.pays_to_store(op, readers)
                or self.ends_product(op, readers)
            ):
                stored.add(op)
                readers = {Reader(position, 0): Demand(sum(estimate(x.type.size) for x in op.results))}
            self.pass_on(op, readers, op in stored)
        return stored

    def pass_on(self, op: Op, readers: Readers, is_stored: bool) -> None:
        """Charge `op` to the nests of its `readers`, which thereby become readers of its operands."""
        cost, seams = op.primitive.cost, 0 if is_stored else _seams(op)
        may_inline_operands = not self.readers.keys().isdisjoint(op.operands)
        is_in_prologue = not is_stored and op.result in self.widened
        for reader, demand in readers.items():
            self.nest_code_sizes[reader.nest] += cost
            self.nest_seams[reader.nest] += seams
            if not may_inline_operands:
                continue
            for operand, next_reader, next_demand in _operand_readers(op, reader, demand, is_stored):
                if is_in_prologue and next_reader.needs_memory and operand not in self.widened:
                    # What comes before is inlined if it is cheap enough to repeat for several blocks of the product.
                    next_reader = next_reader._replace(needs_memory=False)
                    next_demand = Demand(2 * estimate(operand.type.size))
                if operand in self.readers:
                    self.readers[operand][next_reader] = next_demand

    def must_store(self, op: Op, readers: Readers) -> bool:
        """Whether inlining `op` would be wrong, or would give a reader that needs memory none."""
        last_read = max(reader.nest for reader in readers)
        suits_product = op.result in self.widened or self.keeps_strides(op)
        return (
            op.result in self.forced
            or any(self.overwritten[x].position < last_read for x in op.operands if x in self.overwritten)
            or (any(reader.needs_memory for reader in readers) and not suits_product)
        )

    def keeps_strides(self, op: Op) -> bool:
        """Whether the result is its operand's memory, read with other strides."""
        if not op.primitive.is_view or is_literal(op.operands[0]):
            return False
        inner = self.producers.get(op.operands[0])
        merges_axes = op.primitive is reshape and _rank(op.result.shape) < _rank(op.operands[0].shape)
        return not (merges_axes and inner and inner.primitive.is_view)

    def ends_product(self, op: Op, readers: Readers) -> bool:
        """Whether `op` is best stored as the epilogue of a product, such as the sum in `h = h + x @ w`.

        Stored, it takes the place of the product's own buffer, and its other operand dies. Inlined into a reader beyond
        the next product, it would keep both alive until then: in a deep residual network, those of every layer.
        """
        arrays = [x for x in op.operands if x in self.producers and not self.producers[x].primitive.is_view]
        own = [self.products[x] for x in arrays if x in self.products and self.users[x] == 1]
        if not isinstance(op.primitive, Elementwise) or not own or len(arrays) < 2:
            return False
        following = bisect.bisect(self.product_positions, max(own))
        return following < bisect.bisect(self.product_positions, min(reader.nest for reader in readers))

    def pays_to_store(self, op: Op, readers: Readers) -> bool:
        """Whether a buffer is cheaper than computing `op` in each reader, in run time or in code size."""
        if op.primitive.is_view or op.primitive in (iota, count):
            return False
        if op.result in self.widened and all(reader.needs_memory for reader in readers):
            return False
        nests = {reader.nest for reader in readers}
        if any(self.nest_code_sizes[nest] > KERNEL_LIMIT // 3 for nest in nests):
            return True
        if any(self.nest_seams[nest] + _seams(op) * len(readers) > _MOST_SEAMS for nest in nests if _seams(op)):
            return True
        size = estimate(op.result.type.size)
        elements = [demand.elements for demand in readers.values()]
        if len(nests) > 1 and size == max(elements) == 1:
            return True  # scalar code runs as one kernel, where a stored value stays in its register
        # A scalar is computed once in each nest, outside the loops.
        repeats = len(nests) if size <= 1 else sum(elements) / size
        budget = _STORE_COST + _RELOAD_COST * repeats
        if len(nests) < len(readers) and estimate(op.result.type.nbytes) > _HUGE_BYTES:
            budget *= 2  # shifted reads keep fusion from holding the temporary in cache
        return (repeats - 1) * self.costs[op.result] > budget


def _outgrows_limits(op: Op, readers: Readers) -> bool:
    """Whether inlining `op` would repeat too much code. Storing it starts the count again."""
    copies, index_growth = _unrolled_terms(op), _index_growth(op)
    if copies == index_growth == 1:
        return False
    return any(
        demand.copies * copies > _MOST_COPIES
        or (demand.index_length > 1 and index_growth > 1 and demand.index_length * index_growth > _LONGEST_INDEX)
        for demand in readers.values()
    )


def _unrolled_terms(op: Op) -> int:
    """How many copies of its operands' code one element of `op` holds."""
    is_unrolled_sum = op.primitive in (reduce, contract) and is_short(summed_size(op))
    return max(1, estimate(summed_size(op))) if is_unrolled_sum else 1


def _index_growth(op: Op) -> int:
    """How often the operand's index holds that of the result.

    Element `k` of `x.reshape(12)` is `x[k // 4, k % 4]` for an `x` of shape (3, 4), which holds `k` twice. Each
    boundary between the operand's axes that the result lacks takes one such division.
    """
    if op.primitive is not reshape:
        return 1
    return 1 + len(set(strides_of(op.operands[0].shape)) - {*strides_of(op.result.shape), op.result.type.size, 1})


def _operand_readers(
    op: Op, reader: Reader, demand: Demand, is_stored: bool
) -> Iterator[tuple[Operand, Reader, Demand]]:
    """How a `demand` for the result reads each operand."""
    if isinstance(op.primitive, Elementwise):
        yield from ((x, reader, demand) for x in op.operands)
        return
    if op.primitive is contract and is_tiled(op):
        yield from ((x, Reader(reader.nest, n, True), demand) for n, x in enumerate(op.operands))
        return
    if op.regions or op.primitive in ROUTINES:  # their operands are stored anyway
        return
    copies, index_length = demand.copies * _unrolled_terms(op), demand.index_length * _index_growth(op)
    indices = op.operands[1:] if op.primitive is gather else ()  # gathers at other indices read other elements
    for n, x in enumerate(op.operands):
        if n > 0 or not op.primitive.writes_in_place:
            route = hash((reader.route, op.primitive, n, *op.params.values(), *(indices if n == 0 else ())))
            elements = demand.elements * _reads_per_element(op, n, is_stored)
            yield x, reader._replace(route=route), Demand(elements, copies, index_length)


def _reads_per_element(op: Op, n: int, is_stored: bool) -> float:
    """The elements of operand `n` computed for each of the result. Repeats along short axes are free."""
    x = op.operands[n]
    if op.primitive is broadcast:
        return 1 / _unrolled([size for a, size in enumerate(op.result.shape) if a not in BroadcastParams.of(op).axes])
    if op.primitive is contract:
        labels = ContractParams.of(op).labels
        others = [size for label, size in labels.sizes(*op.operands).items() if label not in labels[n]]
        return estimate(summed_size(op)) / _unrolled(others)
    if op.primitive.is_view or (op.primitive is gather and n == 0):
        return 1
    if op.primitive is concatenate and not is_stored and ConcatenateParams.of(op).axis < len(x.shape) - 1:
        return 1  # only the innermost loop is cut between pieces
    return estimate(x.type.size) / max(1, sum(estimate(result.type.size) for result in op.results))


def _unrolled(sizes: Sequence[Size]) -> int:
    """How many iterations the short ones among these axes have. Unrolled, they share what is the same in all."""
    return max(1, math.prod(estimate(size) for size in sizes if is_short(size)))


def _rank(shape: Shape) -> int:
    return sum(size != 1 for size in shape)


class _Recomputation(NamedTuple):
    """The instructions that one element takes, and the large arrays that it reads from memory."""

    arithmetic: int
    arrays: frozenset[Operand]


def _recomputation_costs(ops: Sequence[Op], users: Mapping[Operand, int]) -> dict[Operand, int]:
    """What it costs to compute one element of each value that can be inlined, with the producers inlined into it.

    The backward walk needs this before it has decided on those producers. So this forward walk guesses: a producer that
    is costly and has several users will be stored, and counts as one load.
    """
    costs: dict[Operand, int] = {}
    seen_as: dict[Operand, _Recomputation] = {}  # what each value adds to the cost of a user

    def as_operand(x: Operand) -> _Recomputation:
        if x not in seen_as:
            is_large = bool(x.shape) and estimate(x.type.nbytes) > _LARGE_BYTES
            seen_as[x] = _Recomputation(0 if is_literal(x) else 1, frozenset([x] if is_large else []))
        return seen_as[x]

    for op in filter(can_inline, ops):
        parts = [as_operand(x) for x in set(op.operands)]
        arithmetic = sum(part.arithmetic for part in parts) + (0 if op.primitive.is_view else op.primitive.cost)
        if op.primitive in (reduce, contract):
            arithmetic *= estimate(summed_size(op))
        arrays = parts[0].arrays if len(parts) == 1 else frozenset().union(*[part.arrays for part in parts])
        if op.primitive is concatenate:
            arithmetic = max(part.arithmetic for part in parts) + 1
        if op.primitive is broadcast and not is_short(_stretch(op)):
            arithmetic, arrays = min(arithmetic, 1), frozenset()
        costs[op.result] = cost = arithmetic + (_RELOAD_COST - 1) * len(arrays)
        if cost <= (KERNEL_LIMIT if users[op.result] == 1 else _STORE_COST + _RELOAD_COST):
            seen_as[op.result] = _Recomputation(arithmetic, arrays)
    return costs


def _stretch(op: Op) -> Size:
    """How often a broadcast repeats each element."""
    return product(size for axis, size in enumerate(op.result.shape) if axis not in BroadcastParams.of(op).axes)
