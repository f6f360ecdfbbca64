"""Tiles a large matrix product, as Goto's and BLIS's GEMM do, but in the loop IR, so that its epilogue fuses.

The result is cut into blocks, each a task. A task *packs* its columns of the right operand into *panels*, which are
contiguous and stay in its core's cache. It then sweeps *strips* of rows of the left operand across them, with a
micro-kernel that computes one *tile*: a strip by a panel. For `np.maximum(a @ b, 0)`, of 96 by 80 by 64:

    parallel for mb < 4:                   # blocks of rows
      parallel for nb < 1:                 # blocks of columns
        for kk < 80:
          for panel < 8:
            for nn < 8: panels[panel, kk, nn] = b[kk, 8*panel + nn]
        for strip < 4:
          for panel < 8:
            tile_f64_6x8_1(&sums[0, 8*panel], &a[24*mb + 6*strip, 0], &panels[panel, 0, 0], ...)
          for mm < 6:
            for nn < 64: y[24*mb + 6*strip + mm, nn] = maximum(sums[mm, nn], 0.0)

`m`, `n` and `k` count the rows, the columns and the *terms* of each sum. Many terms are taken in blocks too. A right
operand that is stored in panels already, as `prepacking.py` leaves a library's weights, is read where it lies.

There may be two more launches. One before packs the left operand, if its rows are neither contiguous nor close
together. One after adds up partial results, if the result is so small that the tasks shared out the terms instead.

Of a symmetric product, such as `a.T @ a`, only the tiles up to the diagonal are computed, and each sum is stored twice.
"""

import math
from typing import cast

from fusetrace.codegen.cpu.packing import DEPTHS, PACK_COST, Packing, block_terms
from fusetrace.codegen.cpu.parts import Part, in_steps
from fusetrace.codegen.loop_ir.costs import PARALLEL_COST, TASK_COST, estimate, is_unbounded
from fusetrace.codegen.loop_ir.loops import (
    Address,
    Body,
    Buffer,
    Call,
    Load,
    Loop,
    Mode,
    Statement,
    Store,
    Temp,
    changing_symbols,
    counter,
    enclose,
    if_positive,
    whole_loop,
)
from fusetrace.codegen.loop_ir.products import Finish, TiledProduct
from fusetrace.codegen.loop_ir.traversal import buffers_of, substitute_body
from fusetrace.codegen.routines.microkernel import DotTile, Tile
from fusetrace.codegen.target import Target
from fusetrace.ir.graph import Constant
from fusetrace.ir.layout import flat_index
from fusetrace.ir.ops.elementwise import add
from fusetrace.ir.sizes import Size, ceil_div, maximum, product, stride_of
from fusetrace.ir.types import ArrayType

_LEAST_TASKS = 8  # if each is worth handing over
_LARGE_TASK = 2**26  # more tasks of this size serve more cores, at little cost in packing
# Costs in multiply-adds: of reading an element of the left operand again, of taking up a sum again,
# and of starting on a new row in memory, where the CPU has not yet begun to prefetch.
_REREAD_COST, _RESUME_COST, _ROW_COST = 2, 8, 500
_VARYING_SIDE = 512  # the most that a side without a bound is planned for
_LEAST_HEIGHT = 64  # fewer rows do not repay packing, so they are cut only for want of other tasks
_FEW_ROWS = 128  # with more, waiting for the right operand is a small part of the time
_MOST_UNPACKED_ROWS, _LEAST_DOT_TERMS = 48, 128  # past these, adding up lanes costs more than packing
_LEAST_WIDTH = 48  # for fewer columns, reading the left operand again costs too much
_LEAST_SYMMETRIC = 96  # rows, and terms; with fewer, storing the mirror image costs what is saved


def tile_product(product: TiledProduct, target: Target) -> list[Body]:
    """The bodies that compute `product`, one for each launch."""
    return _Tiling(product, target).bodies()


def _side(size: Size) -> int:
    """The length to plan for. Blocks for a middling product serve a large one too, and the reverse is not so."""
    return min(estimate(size), _VARYING_SIDE) if is_unbounded(size) else estimate(size)


def _even(size: Size, most: int, multiple: int) -> int:
    """The block size, at most about `most`, that cuts `size` into nearly equal multiples of `multiple`."""
    blocks = math.ceil(_side(size) / max(most, multiple))
    return math.ceil(_side(size) / blocks / multiple) * multiple


def panel_width(of: TiledProduct, target: Target) -> int:
    """The width that suits panels of the right operand. It does not depend on the rows, so products can share them."""
    return Tile.fitting(of.result.dtype, _VARYING_SIDE, _side(of.sides[1]), target).columns


def stored_panel_width(of: TiledProduct, target: Target) -> int:
    """The width of the panels that the right operand is stored in, if it is, and otherwise 0."""
    buffer, at = of.right.address
    width = buffer.type.shape[-1] if at else 0
    if width not in Tile.widths(of.result.dtype, target) or not isinstance(width, int):
        return 0
    panel, lane, term = counter("panel", of.sides[1]), counter("nn", width), counter("k_", of.sides[2])
    read = of.read(of.right, n=panel.size * width + lane.size, k=term.size).address
    position = flat_index(read.at, buffer.type.shape)
    is_in_panels = stride_of(position, lane) == 1 and (of.right.has_prologue or stride_of(position, term) == width)
    # An array that is just one panel wide may be read from its middle, and a tile would then run past its end.
    return width if is_in_panels and read.at[-1] == lane.size and of.strides(of.right)[1] is None else 0


class _Tiling:
    """Chooses the tile and the blocks of one product, and writes its loops."""

    def __init__(self, of: TiledProduct, target: Target) -> None:
        self.of, self.dtype = of, of.result.dtype
        self.m, self.n, self.k = of.sides
        # The right operand's columns may be contiguous only in runs, as the windows of a convolution are.
        row = estimate(of.columns[-1].limit) if self.of.strides(of.right)[1] is None else 0
        stored = stored_panel_width(of, target)
        self.tile = Tile.fitting(self.dtype, _side(self.m), _side(self.n), target, row, stored)
        self.is_prepacked = bool(stored) and not of.right.has_prologue
        self.exact_depths = self.contiguous_depths()  # if there are any, a block must have one of these
        self.batches = math.prod(1 if is_unbounded(c.limit) else estimate(c.limit) for c in of.batch)
        self.run_cost = self.batches * _side(self.m) * _side(self.n) * _side(self.k) * self.dtype.itemsize // 4
        result_size = product([self.m, self.n, *[c.limit for c in of.batch]])
        self.may_be_large = self.run_cost >= PARALLEL_COST or is_unbounded(result_size)
        self.room = target.cache_bytes // 2 // self.dtype.itemsize  # the elements of a block that stays in cache
        tasks = min(self.run_cost // (4 * TASK_COST) + 1, max(_LEAST_TASKS, self.run_cost // _LARGE_TASK))
        if changing_symbols(self.n):  # it is planned for its most columns, and must still have tasks with fewer
            tasks = min(self.run_cost // (4 * TASK_COST) + 1, 4 * tasks)
        self.wanted = math.ceil(tasks / self.batches)  # the tasks for each matrix of the batch
        # A small result of many terms is shared out by its terms, into parts that are then added up.
        has_many_terms = _side(self.k) >= 8 * max(self.wanted * 32, _side(self.m), _side(self.n))
        is_deep = self.run_cost >= PARALLEL_COST and has_many_terms
        self.parts = self.wanted if is_deep and isinstance(self.k, int) else 1
        self.is_halved = min(_side(self.m), _side(self.k)) >= _LEAST_SYMMETRIC and of.is_symmetric()
        self.height, self.width, self.depth = self.choose_blocks()
        self.packing = Packing(of, self.tile, self.depth)

    def choose_blocks(self) -> tuple[int, int, int]:
        """The rows, columns and terms of a block.

        Each way to cut the columns and the terms gives a candidate, whose rows are then cut to make the wanted tasks.
        The one with the least overhead for each element of the result wins.
        """
        room = self.room
        m, n, k = _side(self.m), _side(self.n), math.ceil(_side(self.k) / self.parts)
        wanted, streams = math.ceil(self.wanted / self.parts), len(buffers_of(self.of.epilogue))
        has_rows, multiple = self.of.strides(self.of.right)[1] == 1, math.lcm(self.tile.lanes, block_terms(self.of))

        def blocks(columns: int, deepest: int) -> tuple[int, int, int]:
            depth = deepest if self.exact_depths else _even(k, min(deepest, room // self.tile.columns), multiple)
            width = _even(n, min(room // depth, math.ceil(n / columns)), self.tile.columns)
            height = math.ceil(m / math.ceil(wanted / math.ceil(n / width)))
            if math.ceil(n / width) >= _LEAST_TASKS:
                height = max(height, min(m, _LEAST_HEIGHT))
            # With several blocks of terms, the block's sums wait in cache too.
            waits = depth < k or self.is_halved
            return _even(m, min(height, room // 2 // width) if waits else height, self.tile.rows), width, depth

        def overhead(block: tuple[int, int, int]) -> float:
            height, width, depth = block
            packing = PACK_COST + _ROW_COST / (width if has_rows else depth)
            packing = PACK_COST if self.is_prepacked else packing  # the panels must still come into this core's cache
            return k * (packing / height + _REREAD_COST / width + _RESUME_COST / depth) + streams * _ROW_COST / width

        # Rows that vary may turn out to be few, and then the columns alone must give the tasks.
        fewest = min(wanted, _LEAST_TASKS, math.ceil(n / _LEAST_WIDTH)).bit_length() - 1 if is_unbounded(self.m) else 0
        powers = range(fewest, wanted.bit_length() + 1)
        candidates = [blocks(2**power, depth) for power in powers for depth in self.exact_depths or DEPTHS]
        return min(candidates, key=overhead)

    def contiguous_depths(self) -> tuple[int, ...]:
        """If the left operand's terms are contiguous only in runs, the depths at which no block crosses their ends."""
        if self.of.left.has_prologue or self.of.strides(self.of.left)[2] is not None:
            return ()
        limits = [c.limit for c in self.of.summed]
        runs = (product(limits[n:]) for n in range(len(limits)))
        run = next((run for run in runs if isinstance(run, int) and self.of.strides(self.of.left, run)[2] == 1), 0)
        return tuple(depth for depth in range(DEPTHS[-1] // 2, min(run, DEPTHS[0]) + 1) if run % depth == 0)

    def tasks(self, headers: list[Loop], body: list[Statement] | Body) -> Body:
        """`body` in loops whose iterations are tasks, unless the product is too small for threads."""
        mode: Mode = "parallel" if self.may_be_large else "plain"
        return enclose([header._replace(mode=mode) for header in headers], body)

    def bodies(self) -> list[Body]:
        """The packing of the left operand if it needs any, the product, and the sum of its parts if it has any."""
        bodies = []
        packed, row_stride, term_stride = self.left_layout()
        if packed:
            bodies.append(self.tasks(*self.packing.pack_left(packed)))
        self.tile = self.tile._replace(term_stride=term_stride)
        batch, terms = [whole_loop(c) for c in self.of.batch], Part(0, self.k, self.k)
        # Mirroring would write an epilogue's code twice. So one that is more than a store gets a launch of its own.
        if self.parts <= 1 and not (self.is_halved and len(self.of.epilogue) > 1):
            headers, body = self.multiply(packed, row_stride, terms, self.finish)
            return [*bodies, self.tasks([*batch, *headers], body)]

        shares, share = terms.cut("kp", _even(self.k, _side(self.k) // self.parts, self.depth))
        parts = Buffer(ArrayType(self.dtype, (*[c.limit for c in self.of.batch], shares.extent, self.m, self.n)))

        def store_part(m: Size, n: Size) -> Body:
            return (Store(parts, (*[c.size for c in self.of.batch], shares.counter.size, m, n), self.of.result),)

        headers, body = self.multiply(packed, row_stride, share, store_part)
        return [*bodies, self.tasks([*batch, shares, *headers], body), self.add_up(parts, shares)]

    def left_layout(self) -> tuple[Buffer | None, Size, int]:
        """A buffer to pack the left operand into, or None to read it where it lies, and its row and term strides."""
        row_stride, _, term_stride = self.of.strides(self.of.left, self.depth if self.exact_depths else None)
        if self.of.left.has_prologue and row_stride != 1:  # each strip is widened into rows of a buffer of the task's
            return None, self.depth, 1
        if row_stride is not None and isinstance(term_stride, int) and not self.of.left.has_prologue:
            # With any stride, a block that is this small stays in cache from one strip to the next.
            is_compact = abs(term_stride) * self.depth <= self.room
            if term_stride == 1 or is_compact:
                return None, row_stride, term_stride
        shape = (
            *[c.limit for c in self.packing.left_batch()],
            ceil_div(self.m, self.tile.rows),
            self.k,
            self.tile.rows,
        )
        return Buffer(ArrayType(self.dtype, shape)), 1, self.tile.rows

    def finish(self, m: Size, n: Size) -> Body:
        """The product's epilogue, for the sum at one row and column."""
        return substitute_body(self.of.epilogue, self.of.at(m, n))

    def add_up(self, parts: Buffer, share: Loop) -> Body:
        """Sum the `parts` that the shares of the terms gave, and run the epilogue on the totals."""
        (rows, m), (columns, n) = Part(0, self.m, self.m).each("mm"), Part(0, self.n, self.n).each("nn")
        total, part = Buffer(ArrayType(self.dtype, (self.n,)), "local"), Temp(self.dtype)
        load = Load(part, parts, (*[c.size for c in self.of.batch], share.counter.size, m, n))
        summing = Store(total, (n,), part, add, frozenset([share.counter]), Constant(0, self.dtype))
        epilogue = (Load(self.of.result, total, (n,)), *self.finish(m, n))
        body = enclose([share._replace(role="reduce"), columns], [load, summing]) + enclose([columns], epilogue)
        return enclose([*map(whole_loop, self.of.batch), rows], body)

    def multiply(self, packed: Buffer | None, row_stride: Size, share: Part, finish: Finish) -> tuple[list[Loop], Body]:
        """The loops over the blocks, and what each does for a `share` of the terms."""
        tile = self.tile
        column_blocks, columns = Part(0, self.n, self.n).cut("nb", self.width)
        row_blocks, rows = Part(0, self.m, self.m).cut("mb", self.height)
        term_blocks, terms = share.cut("kb", self.depth)
        term_blocks = term_blocks._replace(extent=maximum(term_blocks.extent, 1))  # with no terms, the sums are 0
        strips, strip = rows.cut("strip", tile.rows)
        panel_loop, panel = columns.cut("panel", tile.columns)

        # With one block of terms a strip is finished at once; otherwise the whole block's sums wait.
        finished = strip if term_blocks.extent == 1 and not self.is_halved else rows
        sums = Buffer(ArrayType(self.dtype, (finished.limit, self.width)), "local")
        # The spare row keeps the panels, which are packed side by side, out of each other's cache sets.
        panels = Buffer(ArrayType(self.dtype, (self.width // tile.columns, self.depth + 1, tile.columns)), "local")
        widening: Body = ()
        pack: Body
        if packed:
            left = Address(packed, self.packing.packed_index(strip, terms.start, 0))
        elif self.of.left.has_prologue:
            widening, left = self.packing.widen("m", strip, terms)
        else:
            left = self.of.read(self.of.left, m=strip.start, k=terms.start).address
        if self.is_prepacked:
            pack, right = (), self.of.read(self.of.right, n=panel.start, k=terms.start).address
        else:
            pack = self.packing.pack_right(panels, columns, terms)
            right = Address(panels, (panel_loop.counter.size, 0, 0))
        pointers = Address(sums, (strip.start - finished.start, panel.start - columns.start)), left, right
        run_cost = tile.rows * tile.columns * self.depth * self.dtype.itemsize // 4
        resumes = terms.start - share.start  # not 0 after the first block of terms
        call = Call(tile, pointers, (self.width, row_stride, strip.length, terms.length, resumes), run_cost)
        call = self.reading_ahead(call, strips, panel, terms)

        if self.is_halved:
            panel_loop = panel_loop._replace(extent=ceil_div(columns.below(strip.stop).length, tile.columns))
        sweep = enclose([panel_loop], [call])
        if self.can_skip_packing():
            unpacked, dot = self.unpacked(call, columns, panel, terms)
            spare_rows = _MOST_UNPACKED_ROWS + 1 - self.m
            pack = if_positive(spare_rows, unpacked, pack)
            sweep = if_positive(spare_rows, enclose([panel_loop], [dot]), sweep)
        sweep = widening + sweep
        epilogue = (self.mirrored_epilogue if self.is_halved else self.epilogue)(sums, finished, columns, finish)
        if finished is strip and (place := self.place_in_result(finish, strip, panel)):
            # Whole tiles go straight to the result, and only what is left over passes through `sums`.
            direct = call._replace(pointers=(place[0], *call.pointers[1:]), sizes=(place[1], *call.sizes[1:]))
            whole = strip.length // tile.rows * (columns.length // tile.columns)
            rest = Part(columns.start + whole * tile.columns, columns.length - whole * tile.columns, columns.limit)
            is_whole = whole - panel_loop.counter.size
            sweep = widening + enclose([panel_loop], if_positive(is_whole, [direct], [call]))
            body = pack + enclose([strips], sweep + self.epilogue(sums, strip, rest, finish, columns.start))
        elif finished is strip:
            body = pack + enclose([strips], sweep + epilogue)
        else:
            body = enclose([term_blocks._replace(role="serial")], pack + enclose([strips], sweep)) + epilogue
        return [row_blocks, column_blocks], if_positive(rows.stop - columns.start, body) if self.is_halved else body

    def can_skip_packing(self) -> bool:
        """Whether the terms of both operands are contiguous, and fill enough whole vectors for a `DotTile`."""
        _, column_stride, term_stride = self.of.strides(self.of.right)
        is_along_terms = column_stride not in (1, None) and (term_stride == 1 or self.of.right.has_prologue)
        has_whole_vectors = self.k % self.tile.lanes == 0 and self.depth % self.tile.lanes == 0
        return is_along_terms and self.tile.term_stride == 1 and has_whole_vectors and self.depth >= _LEAST_DOT_TERMS

    def unpacked(self, call: Call, columns: Part, panel: Part, terms: Part) -> tuple[Body, Call]:
        """What a block of few rows does in place of packing, and in place of the `call` of its micro-kernel."""
        widening: Body = ()
        if self.of.right.has_prologue:
            widening, (wide, _) = self.packing.widen("n", columns, terms)
            right, stride = Address(wide, (panel.start - columns.start, 0)), cast(Size, self.depth)
        else:
            right = self.of.read(self.of.right, n=panel.start, k=terms.start).address
            stride = cast(Size, self.of.strides(self.of.right)[1])
        assert isinstance(call.routine, Tile)
        pointers, sizes = (*call.pointers[:2], right, *call.pointers[3:]), (*call.sizes, stride, panel.length)
        return widening, Call(DotTile(call.routine), pointers, sizes, call.run_cost)

    def reading_ahead(self, call: Call, strips: Loop, panel: Part, terms: Part) -> Call:
        """The `call` of the micro-kernel, which on the side asks for its share of the next block's columns.

        With few rows, fetching large weights takes as long as multiplying by them, and so the two had better overlap.
        That needs each column, or each panel, to be one run of memory that the next one follows.
        """
        right = self.of.right.load.buffer.type
        column = self.k if self.is_prepacked else self.of.strides(self.of.right)[1]
        has_few_rows = is_unbounded(self.m) or _side(self.m) <= _FEW_ROWS
        if not (has_few_rows and isinstance(column, int) and isinstance(self.k, int)):
            return call
        if not self.k <= 2 * column <= 2 * self.k:  # a column holds just its terms, one or two in an element
            return call
        if self.n == self.width or estimate(right.nbytes) <= self.room * self.dtype.itemsize or self.parts > 1:
            return call
        step = ceil_div(self.tile.columns * column // self.k, maximum(strips.extent, 1))  # elements for each term
        buffer, at = self.of.read(self.of.right, n=panel.start + self.width).address
        ahead = Address(buffer, (*at[:-1], at[-1] + step * (strips.counter.size * self.k + terms.start)))
        pointers, sizes = (*call.pointers, ahead), (*call.sizes, step * right.dtype.itemsize)
        return Call(self.tile._replace(prefetches=True), pointers, sizes, call.run_cost)

    def place_in_result(self, finish: Finish, strip: Part, panel: Part) -> tuple[Address, Size] | None:
        """Where a tile belongs, and the stride of its rows, if the sums are short and are stored as they are."""
        m, n = counter("m", self.m), counter("n", self.n)
        store, *others = finish(m.size, n.size)
        if others or not isinstance(store, Store) or self.depth >= _LEAST_DOT_TERMS:
            return None
        position = flat_index(store.at, store.buffer.type.shape)
        row_stride, (corner,) = stride_of(position, m), finish(strip.start, panel.start)
        assert isinstance(corner, Store)
        if row_stride is None or stride_of(position, n) != 1:
            return None
        return Address(corner.buffer, corner.at), row_stride

    def epilogue(self, sums: Buffer, rows: Part, columns: Part, finish: Finish, first: Size | None = None) -> Body:
        """The loops that `finish` these rows and columns. The `sums` start at column `first`, or else with these."""
        row_loop, m = rows.each("mm")
        column_loop, n = columns.each("nn")
        load = Load(self.of.result, sums, (m - rows.start, n - (columns.start if first is None else first)))
        body = (load, *finish(m, n))
        return enclose([row_loop, in_steps(column_loop, self.tile.columns, self.n)], body)

    def mirrored_epilogue(self, sums: Buffer, rows: Part, columns: Part, finish: Finish) -> Body:
        """The same for the `sums` up to the diagonal, and then for their mirror images."""

        def total(m: Size, n: Size) -> Load:
            return Load(self.of.result, sums, (m - rows.start, n - columns.start))

        row_loop, m = rows.each("mm")
        column_loop, n = columns.below(m + 1).each("nn")
        lower = enclose([row_loop, column_loop], [total(m, n), *finish(m, n)])
        column_loop, n = columns.each("nn")
        row_loop, m = rows.above(n).each("mm")
        return lower + enclose([column_loop, row_loop], [total(m, n), *finish(n, m)])
