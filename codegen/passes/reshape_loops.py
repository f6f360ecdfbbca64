"""`coalesce` and `unroll`, which start every target's schedule by getting rid of short inner loops."""

import math

from fusetrace.codegen.loop_ir.costs import KERNEL_LIMIT, UNROLL_LIMIT, code_size, estimate, is_short
from fusetrace.codegen.loop_ir.loops import Body, BreakUnless, Call, Loop, Store, counter
from fusetrace.codegen.loop_ir.traversal import addresses, map_loops, same_level, substitute_body, walk
from fusetrace.ir.sizes import stride_of


def perfect_nest(body: Body) -> list[Loop]:
    """The outer loops of `body` that have no statement beside them, from the outside in, as far as they can move."""
    loops: list[Loop] = []
    while len(body) == 1 and isinstance(body[0], Loop) and body[0].mode not in ("unrolled", "endless"):
        if body[0].mode in ("steps", "masked"):  # nothing moves out of one, but its own steps may be independent
            return loops if body[0].role == "serial" or loops else [body[0]]
        loops.append(body[0])
        body = body[0].body
    return loops


def coalesce(body: Body) -> Body:
    """Make one loop of two that walk through every array as one, so that short rows cost nothing.

        for i < 90:
          for j < 7:                           ->    for ij < 630:
            y[7*i + j] = x[7*i + j] + 1                y[ij] = x[ij] + 1

    It applies if, in every index, one step of one loop goes as far as the whole of the other. A broadcast row `v[j]`
    prevents it.
    """
    return map_loops(body, _coalesced)


def _coalesced(outer: Loop) -> Loop:
    inner, *others = outer.body
    if others or not isinstance(inner, Loop):
        return outer
    return _merged(outer, inner, inner.body) or _merged(inner, outer, inner.body) or outer


def _merged(slow: Loop, fast: Loop, body: Body) -> Loop | None:
    """One loop around `body` whose counter stands for `slow * fast.extent + fast`, or None if there is none."""
    if slow.role == "serial" or any(loop.mode != "plain" or loop.role != slow.role for loop in (slow, fast)):
        return None
    if any(loop.extent != loop.counter.limit for loop in (slow, fast)) or fast.number is not None:
        return None
    for statement, path in walk(body):
        if isinstance(statement, Call) or any(loop.extent != loop.counter.limit for loop in path):
            return None
        if isinstance(statement, Store) and (slow.counter in statement.over) != (fast.counter in statement.over):
            return None
    for address in addresses(body):
        stride = stride_of(address, fast.counter)
        if stride is None or stride_of(address, slow.counter) != stride * fast.extent:
            return None
    both = counter(slow.counter.name + fast.counter.name, slow.extent * fast.extent)
    return Loop(
        both,
        both.limit,
        substitute_body(body, {slow.counter: 0, fast.counter: both.size}),
        slow.role,
        number=slow.number,
    )


def copies(body: Body) -> float:
    """How often unrolling repeats the most repeated statement of `body`. Infinite if any loop is not unrolled."""
    loops = [s for s in same_level(body) if isinstance(s, Loop)]
    return max((copies(s.body) * estimate(s.extent) if s.mode == "unrolled" else math.inf for s in loops), default=1)


def unroll(body: Body) -> Body:
    """Mark the loops of at most four iterations as unrolled, unless that would make too much code.

        for i < 90:                                for i < 90:
          for j < 3:                         ->      unrolled for j < 3:
            y[3*i + j] = x[3*i + j] * v[j]             y[3*i + j] = x[3*i + j] * v[j]

    The copies are made only when LLVM IR is written. What matters here is that the loop around them now counts as
    innermost, so that on a CPU it is `i` that runs in vectors.
    """
    return map_loops(body, lambda loop: loop._replace(mode="unrolled") if _should_unroll(loop) else loop)


def _should_unroll(loop: Loop) -> bool:
    if loop.mode != "plain" or not is_short(loop.extent):
        return False
    if any(isinstance(s, Call | BreakUnless) for s in same_level(loop.body)):
        return False
    count = copies(loop.body) * estimate(loop.extent)
    return count <= UNROLL_LIMIT and count * code_size(loop.body) <= 2 * KERNEL_LIMIT
