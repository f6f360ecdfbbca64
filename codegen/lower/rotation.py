"""Lets the large carries of a loop trade their memory after each step, in place of their contents.

    for t in range(n):                              step:   new = f(u, old)       into a spare buffer
        u, old = f(u, old), u             ->        then:   u, old, spare = spare, u, old       only the addresses

The same saves the copy in `u = u + laplacian(u)`, whose new value cannot be written over the old one. Such a loop works
on buffers of its own, since the caller expects its results where it put them.
"""

from collections.abc import Mapping, Sequence

from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.loop_ir.loops import Buffer
from fusetrace.ir.accesses import origins_of
from fusetrace.ir.graph import Op
from fusetrace.ir.ops import indexing
from fusetrace.ir.regions.carries import LoopParams
from fusetrace.ir.regions.scan import ScanParams

_LEAST_BYTES = 2**14  # copying less is cheaper than a launch for each step
_FEWEST_STEPS = 8  # that make up for copying the carries in and out


def plan_rotation(op: Op) -> dict[int, int | None]:
    """For each carry that takes part, the carry in whose buffer a step leaves its next value, or None for a spare."""
    params = LoopParams.of(op)
    if isinstance(params, ScanParams) and estimate(params.length) < _FEWEST_STEPS:
        return {}
    carries = params.inputs(params.body.params).carries
    origins = params.body.recall(origins_of)
    large = [n for n, x in enumerate(carries) if estimate(x.type.nbytes) >= _LEAST_BYTES]
    homes: dict[int, int | None] = {}
    for n in sorted(large, key=lambda n: origins[n] != params.constants + n):  # a carry has first claim on its own
        origin = origins[n]
        home = None if origin is None else origin - params.constants
        homes[n] = home if home in large and home not in homes.values() else None
    taken = set(homes.values())

    def is_stencil(n: int) -> bool:
        return sum(x.primitive is indexing.slice_ and x.operands[0] is carries[n] for x in params.body.ops) > 1

    plan = {n: home for n, home in homes.items() if home != n and (home is not None or n in taken or is_stencil(n))}
    # Without neighbours the steps may fuse into one pass over the arrays, which beats any trading.
    reads_neighbours = any(x.primitive is indexing.slice_ and x.result.shape for x in params.body.walk())
    is_closed = all(home is None or home in plan for home in plan.values())
    return plan if reads_neighbours and is_closed else {}


def buffer_cycles(plan: Mapping[int, int | None], buffers: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """The permutation that follows each step: for each buffer, the one whose memory it takes.

    `buffers` are those of the carries. A new spare closes its cycle with one that no carry takes.
    """
    rotation = {buffers[n]: Buffer(buffers[n].type) if home is None else buffers[home] for n, home in plan.items()}
    unclaimed = [buffer for buffer in rotation if buffer not in rotation.values()]
    for spare in [buffer for buffer in rotation.values() if buffer not in rotation]:
        rotation[spare] = next(buffer for buffer in unclaimed if buffer.type == spare.type)
        unclaimed.remove(rotation[spare])
    return rotation
