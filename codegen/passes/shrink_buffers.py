"""Makes the buffers that never leave a kernel as small as they can be, and then keeps the smallest in registers."""

import collections
import functools
import math
from collections.abc import Container, Sequence

from fusetrace.codegen.loop_ir.loops import (
    Body,
    Buffer,
    Index,
    Load,
    Path,
    Statement,
    Store,
    changing_symbols,
    has_indirect,
    index_symbols,
)
from fusetrace.codegen.loop_ir.traversal import accesses, merged_after_branches, readdress, walk
from fusetrace.ir.layout import flat_index
from fusetrace.ir.sizes import Size, Symbol, bounds_of, substitute
from fusetrace.ir.types import ArrayType

Access = tuple[Statement, Index, Path]  # a statement, its index into some buffer, and the loops around it
_flat = functools.lru_cache(maxsize=4096)(flat_index)


def shrink_buffers(body: Body, escaping: Container[Buffer]) -> Body:
    """Array contraction: each buffer that is not `escaping` becomes local, and holds only what is live at once.

    This is where fusion pays. If all accesses to a buffer lie in one loop, and no value passes from one of its
    iterations to the next, then every iteration can use the same memory, which stays in cache:

        memory e: f64[100,50], s: f64[100]           local e: f64[1,50], s: f64[1]
        for i < 100:                                 for i < 100:
          for j < 50:                                  for j < 50:
            e[i, j] = exp(x[i, j])             ->        e[j] = exp(x[50*i + j])
            s[i] add= e[i, j]                            s[0] add= e[j]
          for j < 50:                                  for j < 50:
            y[i, j] = e[i, j] / s[i]                     y[50*i + j] = e[j] / s[0]

    Every index is also flattened to one position, which all later passes rely on.
    """
    moves: dict[tuple[Buffer, Index], tuple[Buffer, Index]] = {}
    for buffer, uses in uses_of(body).items():
        if buffer.space == "memory" and buffer not in escaping:
            indices = list(dict.fromkeys(at for _, at, _ in uses))
            outer: set[Symbol] = {loop.counter for loop in scope_of(uses)}
            axes = [_shrink([at[a] for at in indices], size, outer) for a, size in enumerate(buffer.type.shape)]
            local = Buffer(ArrayType(buffer.type.dtype, tuple(size for size, _ in axes)), "local")
            moves |= {(buffer, at): (local, tuple(axis[n] for _, axis in axes)) for n, at in enumerate(indices)}

    def move(buffer: Buffer, at: Index) -> tuple[Buffer, Index]:
        buffer, at = moves.get((buffer, at), (buffer, at))
        return buffer, (_flat(at, buffer.type.shape),)

    return readdress(body, move)


def promote(body: Body) -> Body:
    """Scalar replacement: a local buffer becomes registers if every index into it is a constant after unrolling.

        local e: f64[1,3]                              register e: f64[1,3]
        for i < 90:                                    for i < 90:
          unrolled for j < 3:                    ->      (the same statements)
            e[j] = exp(x[3*i + j])
          y[i] = e[0] + e[1] + e[2]

    Each element is then an SSA value. That also lets `i` run in vectors, since a register has a value for each lane,
    where all lanes would write to the same memory.
    """
    registers, merged = {}, merged_after_branches(body)
    for buffer, uses in uses_of(body).items():
        depth = len(scope_of(uses))
        if buffer.space == "local" and buffer not in merged and all(_is_static(*use, depth) for use in uses):
            registers[buffer] = Buffer(buffer.type, "register")
    return readdress(body, lambda buffer, at: (registers.get(buffer, buffer), at))


def uses_of(body: Body) -> dict[Buffer, list[Access]]:
    """Every access of each buffer."""
    uses: dict[Buffer, list[Access]] = collections.defaultdict(list)
    for statement, path in walk(body):
        for buffer, at, _ in accesses(statement):
            uses[buffer].append((statement, at, path))
    return uses


def scope_of(uses: Sequence[Access]) -> Path:
    """The loops, from the outside in, for which each iteration could have a fresh buffer.

    They enclose all `uses`, and no reduction into the buffer runs over them.
    """
    carried = frozenset().union(*[s.over for s, _, _ in uses if isinstance(s, Store)])
    scope = []
    for loops in zip(*[path for _, _, path in uses]):
        if any(loop is not loops[0] for loop in loops) or loops[0].counter in carried:
            break
        scope.append(loops[0])
    return tuple(scope)


def _shrink(positions: list[Size], size: Size, outer: set[Symbol]) -> tuple[Size, list[Size]]:
    """The new size of an axis, and the new `positions` on it.

    If the `outer` loops add one and the same offset to all positions, it is dropped, and the axis needs only the range
    of what is left: `32*i0 + i1` with `i1 < 32` becomes `i1`, on an axis of 32. Otherwise the axis stays as it is.
    """
    if outer.isdisjoint(index_symbols(tuple(positions))) or any(map(has_indirect, positions)):
        return size, positions
    inner = [substitute(position, dict.fromkeys(outer, 0)) for position in positions]
    offsets = {position - part for position, part in zip(positions, inner)}
    low, high = min(bounds_of(part)[0] for part in inner), max(bounds_of(part)[1] for part in inner)
    if len(offsets) > 1 or not changing_symbols(offsets.pop()) <= outer or high == math.inf:
        return size, positions
    return int(high - low) + 1, [part - int(low) for part in inner]


def _is_static(statement: Statement, at: Index, path: Path, depth: int) -> bool:
    """Whether an access suits a register, for a buffer whose scope is the first `depth` loops of `path`.

    Its index must be constant once loops are unrolled. A store must not lie in a real loop within the scope either,
    since its value would then need a phi.
    """
    unrolled = {loop.counter for loop in path if loop.mode == "unrolled"}
    if not index_symbols(at) <= unrolled or has_indirect(at[0]) or not isinstance(statement, Load | Store):
        return False
    return isinstance(statement, Load) or all(loop.mode == "unrolled" for loop in path[depth:])
