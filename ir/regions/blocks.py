"""Cuts a long scan into blocks, so that reverse mode can save the start of each and run it again when it gets there.

    scan(1000 steps)    ->    scan(32 blocks) { scan(min(32, 1000 - 32*block) steps) }

With `L` steps whose residuals take `R` bytes and whose carries take `C`, blocks of `m` steps need `C*L/m + R*m` bytes
in place of `R*L`. The inner loop may be cut again, if its own residuals are still too large.
"""

import math
from collections.abc import Callable

from fusetrace.ir.builder import Builder, build, cut, types_of
from fusetrace.ir.graph import Graph, Operand, Operands
from fusetrace.ir.ops import indexing, movement, sizing
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.regions.carries import LoopParams
from fusetrace.ir.scopes import Local, locals_in
from fusetrace.ir.sizes import Size, bounds_of, ceil_div, minimum
from fusetrace.ir.transforms.residuals import typical

_CACHED_BYTES = 2**22  # a block whose residuals are smaller gains nothing more from the cache


def block_length(length: Size, residual_bytes: float, carry_bytes: float, memory: int, is_nested: bool) -> int | None:
    """The steps of a block, or None if the loop is best left whole.

    One whose length has no bound is cut in any case, unless a loop around it will run it again anyway.
    """
    half = memory / 2
    if not residual_bytes:
        return None
    if locals_in(length) and bounds_of(length)[1] >= 2**31:
        return None if is_nested else max(1, int(min(half, max(_CACHED_BYTES, 64 * carry_bytes)) // residual_bytes))
    steps = typical(length)
    if steps * residual_bytes <= (half if is_nested else memory) or steps < 4:
        return None
    best = math.sqrt(steps * carry_bytes / residual_bytes)  # the `m` that takes the least memory
    # It is raised until the saved carries fit in their half of the memory, and a block's residuals fill the cache.
    count = math.ceil(min(max(best, steps * carry_bytes / half, min(half, _CACHED_BYTES) / residual_bytes), steps / 2))
    saves_enough = math.ceil(steps / count) * carry_bytes + count * residual_bytes < 0.8 * steps * residual_bytes
    return count if saves_enough else None


def in_blocks(
    loop: LoopParams,
    rows: Local,
    length: Size,
    reverse: bool,
    steps: int,
    operands: Operands,
    scan: Callable[[Builder, Operands, Graph, Size, Local], Operands],
) -> tuple[Graph, Size, Local]:
    """The body, the length and the index of the loop over blocks of `steps`, for a `loop` with the index `rows`.

        before    constants, carries, xs      ->  carries, ys
        after     constants, xs, carries, ys  ->  carries, ys

    Both new loops have the second row as their `operands`. The xs have become constants, of which a step reads one
    row, and the ys carries, to which it writes one in place. `scan` emits the inner loop.
    """
    body, constants, carries = loop.body, loop.constants, loop.carry_count
    x_count = len(body.params) - constants - carries
    blocks = ceil_div(length, steps)
    block = Local("block", limit=blocks)
    inner_length = steps if length % steps == 0 else minimum(steps, length - block.size * steps)
    step = Local("step", limit=inner_length)
    position = block.size * steps + step.size

    def one_step(b: Builder, inputs: list[Operand]) -> list[Operand]:
        fixed, xs, carried, stacks = cut(inputs, constants, x_count, carries)
        row = b.emit(movement.count, size=length - 1 - position if reverse else position)
        b.apply(sizing.bind_size, [row], BindParams(symbol=rows))
        ends, ys = cut(
            b.inline(body, [*fixed, *carried, *[indexing.take_span(b, x, 0, rows.size) for x in xs]]), carries
        )
        windows = [(rows.size, *indexing.whole(y.shape)) for y in ys]
        return ends + [b.emit(indexing.update, stack, y, window=at) for stack, y, at in zip(stacks, ys, windows)]

    inner = build("step", types_of(operands), one_step)
    outer = build("block", types_of(operands), lambda b, inputs: scan(b, inputs, inner, inner_length, step))
    return outer, blocks, block
