"""Interchange and tiling: takes a tile of independent elements through all the steps of a loop, and then the next tile.

    for t < 998:                                   for i0 < 94:                     on threads
      for i < 1500:                         ->       for t < 998:
        y[i, t + 1] = f(y[i, t], x[i, t])              for i1 < 16:
                                                         y[16*i0 + i1, t + 1] = f(...)

The steps depend on each other, but only within each `i`, as in a filter along an axis or an ensemble of particles. A
tile stays in cache from one step to the next, and the threads need not meet after each.
"""

import math

from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.costs import PARALLEL_COST, estimate, run_cost
from fusetrace.codegen.loop_ir.dependence import Footprint, same_iteration
from fusetrace.codegen.loop_ir.loops import (
    Body,
    Compute,
    Counter,
    Index,
    Load,
    Loop,
    Position,
    Store,
    has_indirect,
    index_symbols,
)
from fusetrace.codegen.loop_ir.traversal import buffers_of, strip, walk
from fusetrace.codegen.lower.lowering import Step
from fusetrace.ir.sizes import Size, symbols_of

_NEIGHBOURS = 256  # the elements of a tile, if they lie side by side
_STREAMS = 16  # and if each has its own cache line, of which a CPU follows only so many
_LEAST_STEPS = 8  # for a tile to gain from staying in cache
_SHARED_PART = 4  # the work beside the elements is repeated for each tile, so a tile must cost this many times as much


def tile_steps(loop: Control[Step], body: Body, number: int) -> Body | None:
    """A free loop over tiles, around `loop` with this `body` and `number`, if that is legal and pays."""
    elements = max((s for s in body if isinstance(s, Loop)), key=lambda s: run_cost([s]), default=None)
    if loop.counter is None or elements is None or elements.role != "free" or elements.mode != "plain":
        return None
    if estimate(loop.extent) < _LEAST_STEPS or run_cost(body) * estimate(loop.extent) < PARALLEL_COST:
        return None
    beside = tuple(s for s in body if s is not elements)
    size = _tile_size(elements, loop.counter)
    tiles = estimate(elements.extent) // size
    if tiles < 2 or _SHARED_PART * tiles * run_cost(beside) > run_cost([elements]):
        return None
    if not _are_independent(loop, elements, beside):
        return None
    header, tile = strip(elements, size)
    step = tuple(tile if s is elements else s for s in body)
    return (header._replace(body=(Loop(loop.counter, loop.extent, step, "serial", "steps", number=number),)),)


def _are_independent(loop: Control[Step], elements: Loop, beside: Body) -> bool:
    """Whether no iteration of `elements`, in any step, touches what another writes in any step."""
    assert loop.counter
    body = (elements, *beside)
    for s, path in walk(body):
        # A check would no longer fail in Python's order.
        if not isinstance(s, Load | Position | Compute | Store) or any(inner.number is not None for inner in path):
            return False
    shapes = [elements.extent, *[buffer.type.size for buffer in buffers_of(body)]]
    if loop.counter in index_symbols(tuple(shapes)):
        return False
    own, shared = Footprint([elements]), Footprint(beside)
    # Each tile repeats what stands beside the elements, so that may only prepare something for its own step.
    if not shared.writes.keys().isdisjoint(loop.buffers) or not own.writes.keys().isdisjoint(buffers_of(beside)):
        return False
    touched = (indices | own.reads.get(buffer, set()) for buffer, indices in own.writes.items())
    return all(_has_own_part(indices, elements.counter, loop.counter) for indices in touched)


def _has_own_part(indices: set[Index], element: Counter, step: Counter) -> bool:
    """Whether all `indices` agree on some axis, at a position that each `element` has to itself in every `step`."""

    def is_own(position: Size) -> bool:
        is_fixed = not has_indirect(position) and step not in symbols_of(position)
        return is_fixed and same_iteration((position,), (position,), [element])

    return any(len(set(axis)) == 1 and is_own(axis[0]) for axis in zip(*indices))


def _tile_size(elements: Loop, step: Counter) -> int:
    """How many iterations of `elements` make a tile."""
    statements = list(walk(elements.body))
    within = max(math.prod(estimate(inner.extent) for inner in path) for _, path in statements)
    indices = [s.at for s, _ in statements if isinstance(s, Load | Store) and len(s.at) > 1]
    walks_rows = any(step in symbols_of(at[-1]) and elements.counter in index_symbols(at[:-1]) for at in indices)
    return max((_STREAMS if walks_rows else _NEIGHBOURS) // max(within, 1), 1)
