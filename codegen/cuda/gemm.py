"""A large matrix product, in tiles that pass through shared memory.

A block is a square of threads, each of which keeps a few rows and columns of sums in registers. While they multiply
one slab of terms, the next is already on its way from memory. Loads go through the operands' index expressions,
so transposes and convolution patches cost no copy.

    blocks for each part, batch and tile:
      threads for thread < 256:
        sums = 0; fetch the first slab of both operands into registers
        for each slab of 16 terms:
          publish it in shared memory; barrier
          fetch the next slab
          for each term: read a few rows and columns; sums += rows * columns
          barrier
        for each of the thread's sums: if it lies within the result: the epilogue
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fusetrace.codegen.llvm.builder import I32, PTR, VOID, Module
from fusetrace.codegen.loop_ir.costs import estimate, is_unbounded
from fusetrace.codegen.loop_ir.loops import (
    Address,
    Body,
    Buffer,
    Call,
    Compute,
    Load,
    Loop,
    Position,
    Statement,
    Store,
    Temp,
    counter,
    enclose,
    if_positive,
    whole_loop,
)
from fusetrace.codegen.loop_ir.products import Finish, TiledProduct
from fusetrace.codegen.loop_ir.traversal import substitute_body
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops import elementwise
from fusetrace.ir.sizes import Shape, Size, ceil_div, maximum, minimum
from fusetrace.ir.types import BOOL, ArrayType

_SIDE = 16  # of the square of threads, and the terms in a slab; so a thread loads as many elements as it has rows
_THREADS = _SIDE * _SIDE
_RUN = 4  # neighbours that one thread owns, and reads from shared memory at once
_WANTED_BLOCKS = 120
_LEAST_TERMS, _MOST_TERMS = 128, 4096  # that one block sums; a longer run would lose accuracy
_PART_ELEMENTS = 2**25  # the most that the parts of a product take together
BARRIER = "llvm.nvvm.barrier.cta.sync.aligned.all"


class Barrier(NamedTuple):
    """The routine that waits for the block's threads. It counts as writing what they may have written."""

    def __str__(self) -> str:
        return "barrier"

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if str(self) not in module.functions:
            f = module.function(str(self), VOID, [PTR, PTR])
            f.attributes = "convergent alwaysinline"
            f.call(BARRIER, VOID, f.constant(I32, 0))
            f.ret()
        return str(self)


def tile_product(product: TiledProduct) -> list[Body]:
    """The bodies that compute `product`. If its terms are shared out among blocks, a second adds their parts."""
    rows, columns = _registers(product)
    tiles = _Tiles(product, rows, columns, _parts(product, rows, columns))
    if tiles.part.limit == 1:
        return [tiles.body(lambda m, n: substitute_body(product.epilogue, product.at(m, n)))]
    leading = tiles.part, *product.batch
    parts = Buffer(ArrayType(product.result.dtype, (*[c.limit for c in leading], *product.sides[:2])))
    summing = tiles.body(lambda m, n: (Store(parts, (*[c.size for c in leading], m, n), product.result),))
    return [summing, _add_up(product, parts)]


def _parts(product: TiledProduct, rows: int, columns: int) -> int:
    """How many blocks share the terms of one tile, to fill the GPU or to keep sums short."""
    (m, n, k), batch = map(estimate, product.sides), math.prod(estimate(c.limit) for c in product.batch)
    blocks = batch * math.ceil(m / (rows * _SIDE)) * math.ceil(n / (columns * _SIDE))
    for_accuracy = 1 if is_unbounded(product.sides[2]) else math.ceil(k / _MOST_TERMS)
    wanted = max(min(2 * _WANTED_BLOCKS // blocks, k // _LEAST_TERMS), for_accuracy)
    return max(1, min(wanted, _PART_ELEMENTS // (batch * m * n)))


def _registers(product: TiledProduct) -> tuple[int, int]:
    """The rows and columns of a thread: as many as still leave blocks enough, or terms to share among them."""
    m, n, k = map(estimate, product.sides)
    copies = math.prod(estimate(c.limit) for c in product.batch) * max(1, k // (4 * _LEAST_TERMS))
    shapes = [(8, 8), (8, 4), (4, 8), (4, 4), (8, 2), (2, 8), (4, 2), (2, 4)]
    if product.result.dtype.itemsize == 8:
        shapes.remove((8, 8))  # 64 doubles would leave no registers
    for rows, columns in shapes:
        tiles = math.ceil(m / (rows * _SIDE)) * math.ceil(n / (columns * _SIDE))
        wastes_little = tiles * rows * columns * _THREADS <= 1.3 * max(m, 2 * _SIDE) * max(n, 2 * _SIDE)
        if tiles * copies >= _WANTED_BLOCKS and wastes_little:
            return rows, columns
    return 2, 2


def _add_up(product: TiledProduct, parts: Buffer) -> Body:
    """The second body: add up the parts of each element, and run the epilogue on the total."""
    part, row, column = (counter(name, parts.type.shape[axis]) for name, axis in (("p", 0), ("mm", -2), ("nn", -1)))
    total, value = Buffer(ArrayType(parts.type.dtype, ())), Temp(parts.type.dtype)
    load = Load(value, parts, tuple(c.size for c in (part, *product.batch, row, column)))
    adding = Store(total, (), value, elementwise.add, frozenset([part]), Constant(0, value.dtype))
    summing = Loop(part, part.limit, (load, adding), "reduce")
    epilogue = substitute_body(product.epilogue, product.at(row.size, column.size))
    headers = [whole_loop(c) for c in (*product.batch, row, column)]
    return enclose(headers, [summing, Load(product.result, total, ()), *epilogue])


def _unrolled(name: str, count: int) -> tuple[Loop, Size]:
    """The count stands in `widths` too, so that kernels with other tiles do not look alike."""
    c = counter(name, count)
    return Loop(c, count, (), mode="unrolled", widths=(count,)), c.size


class _Side:
    """One operand's way from memory, through registers, to a slab in shared memory."""

    def __init__(self, product: TiledProduct, axis: int, count: int, thread: Size) -> None:
        self.product, self.axis, self.count = product, axis, count
        self.operand, self.length = (product.left, product.right)[axis], product.sides[axis]
        self.width, dtype = count * _SIDE, product.result.dtype
        self.tile = counter("mn"[axis] + "b", ceil_div(self.length, self.width))
        self.slab = Buffer(ArrayType(dtype, (_SIDE, self.width + _RUN)), "shared")  # padded against bank conflicts
        self.arriving = Buffer(ArrayType(dtype, (count,)), "private")
        self.factors = Buffer(ArrayType(dtype, (count,)), "register")
        self.lane = thread // _SIDE if axis == 0 else thread % _SIDE
        self.each, self.own = _unrolled("rc"[axis], count)
        flat, strides = self.own * _THREADS + thread, product.strides(self.operand)
        is_across = strides[2] != 1 and (strides[axis] == 1 or axis == 1)  # so that neighbours load neighbours
        # The term, and the row or column, of each element that this thread loads.
        self.loaded = (flat // self.width, flat % self.width) if is_across else (flat % _SIDE, flat // _SIDE)

    def place(self, own: Size) -> Size:
        """Where in the tile a thread's row or column lies."""
        run = min(_RUN, self.count)
        return own // run * (run * _SIDE) + self.lane * run + own % run

    def fetch(self, first_term: Size) -> Body:
        """Load this thread's share of a slab. Rows past the last repeat it, and terms past the last are zero."""
        terms, term = self.product.sides[2], first_term + self.loaded[0]
        position = minimum(self.tile.size * self.width + self.loaded[1], self.length - 1)
        m, n = (position, 0) if self.axis == 0 else (0, position)
        element = self.product.read(self.operand, m, n, minimum(term, terms - 1))
        body, value = list[Statement](element.body), element.value
        if terms % _SIDE != 0:
            exists, value = Temp(BOOL), Temp(value.dtype)
            body.append(Position(exists, maximum(minimum(terms - term, 1), 0)))
            body.append(Compute(value, elementwise.select, (exists, element.value, Constant(0, value.dtype))))
        return enclose([self.each], [*body, Store(self.arriving, (self.own,), value)])

    def publish(self) -> Body:
        """Move what this thread fetched into the block's slab."""
        return enclose([self.each], _copy(self.arriving, (self.own,), self.slab, self.loaded))

    def read(self, term: Size) -> Body:
        """Move this thread's rows or columns of one term from the slab into registers."""
        return enclose([self.each], _copy(self.slab, (term, self.place(self.own)), self.factors, (self.own,)))


def _copy(source: Buffer, at: Shape, target: Buffer, to: Shape) -> Body:
    value = Temp(source.type.dtype)
    return Load(value, source, at), Store(target, to, value)


class _Tiles:
    """The loops of a product whose threads each have `rows` by `columns` sums, with its terms cut into `parts`."""

    def __init__(self, product: TiledProduct, rows: int, columns: int, parts: int) -> None:
        self.product, self.thread, self.part = product, counter("thread", _THREADS), counter("p", parts)
        self.sides = [_Side(product, axis, count, self.thread.size) for axis, count in enumerate((rows, columns))]
        self.sums = Buffer(ArrayType(product.result.dtype, (rows, columns)), "private")
        self.each, self.own = [side.each for side in self.sides], tuple(side.own for side in self.sides)

    def body(self, finish: Finish) -> Body:
        """A block for each tile of each part."""
        zero = enclose(self.each, [Store(self.sums, self.own, Constant(0, self.sums.type.dtype))])
        team = Loop(self.thread, _THREADS, (*zero, *self.multiply(), *self.finish(finish)), mode="threads")
        counters = self.part, *self.product.batch, *[side.tile for side in self.sides]
        return enclose([whole_loop(c)._replace(mode="blocks", widths=(_THREADS,)) for c in counters], [team])

    def multiply(self) -> Body:
        """The loop over the slabs of this block's part. The last part may have none, and must then load nothing."""
        slabs = ceil_div(self.product.sides[2], _SIDE)
        slab, term = counter("kb", ceil_div(slabs, self.part.limit)), counter("kk", _SIDE // 2)
        pair, which = _unrolled("kkk", 2)  # so that one term's loads overlap the other's arithmetic
        first = self.part.size * slab.limit if self.part.limit != 1 else 0
        count = minimum(slab.limit, slabs - first)
        left, right, result = (Temp(self.sums.type.dtype) for _ in range(3))
        adding: list[Statement] = [
            *[Load(factor, side.factors, (side.own,)) for factor, side in zip((left, right), self.sides)],
            Compute(result, elementwise.product, (left, right)),
            Store(self.sums, self.own, result, elementwise.add),
        ]
        step = [*self.both(lambda side: side.read(2 * term.size + which)), *enclose(self.each, adding)]
        barrier = Call(Barrier(), tuple(Address(side.slab, (0, 0)) for side in self.sides), (), 1, writes=2)
        ahead = self.both(lambda side: side.fetch((first + minimum(slab.size + 1, count - 1)) * _SIDE))
        steps = (*self.both(_Side.publish), barrier, *ahead, *enclose([whole_loop(term), pair], step), barrier)
        start = self.both(lambda side: side.fetch(first * _SIDE))
        return if_positive(count, [*start, Loop(slab, count, steps, "serial")])

    def both(self, code: Callable[[_Side], Body]) -> Body:
        return tuple(statement for side in self.sides for statement in code(side))

    def finish(self, finish: Finish) -> Body:
        """The epilogue is one loop over a copy of the sums, since a register cannot be indexed."""
        copy = Buffer(self.sums.type, "private")
        counters = [counter(side.each.counter.name + "e", side.count) for side in self.sides]
        at = [side.tile.size * side.width + side.place(c.size) for side, c in zip(self.sides, counters)]
        epilogue: Body = Load(self.product.result, copy, tuple(c.size for c in counters)), *finish(*at)
        for side, c, position in reversed(list(zip(self.sides, counters, at))):  # a tile may overhang the result
            epilogue = enclose([whole_loop(c)], if_positive(side.length - position, epilogue))
        return enclose(self.each, _copy(self.sums, self.own, copy, self.own)) + epilogue
