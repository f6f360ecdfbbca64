"""Decides how each loop of a kernel runs on a CPU: unrolled, in vectors, or as parallel tasks."""

import math

from fusetrace.codegen.costs import KERNEL_LIMIT, UNROLL_LIMIT, estimate, is_short, weight
from fusetrace.codegen.cpu.parallel import parallelize
from fusetrace.codegen.cpu.partition import partition
from fusetrace.codegen.cpu.rows import jam_rows, prefetch_rows
from fusetrace.codegen.cpu.transposing import tile_transposes
from fusetrace.codegen.locals import promote
from fusetrace.codegen.loops import (
    Body,
    Call,
    Check,
    Compute,
    Load,
    Loop,
    Proceed,
    Simple,
    Statement,
    Store,
    addresses,
    counter,
    substitute_body,
    walk,
)
from fusetrace.codegen.reductions import cascade, start_reductions
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import stride_of, symbols_of


def schedule(body: Body, target: Target, is_merge: bool = False) -> list[Body]:
    """The phases of a kernel. A second one adds up the parts of reductions that tasks made apart."""
    body = _vectorize(promote(_unroll(_coalesce(body))), target)
    body = tile_transposes(body, target)
    body, merge = (body, ()) if is_merge else parallelize(body)  # a merge is a small fraction of the work
    body = prefetch_rows(jam_rows(start_reductions(cascade(body))), target.cache_bytes)
    body = partition(body, lambda loop: _widths(loop, target))
    return [body, *(schedule(merge, target, is_merge=True) if merge else [])]


def _coalesce(body: Body) -> Body:
    """Make one loop of two that step through every array together, so that short rows cost nothing."""
    result = []
    for statement in body:
        if isinstance(statement, Loop):
            statement = statement._replace(body=_coalesce(statement.body))
            (inner, *others) = statement.body
            if isinstance(inner, Loop) and not others:
                statement = _merged(statement, inner, inner.body) or _merged(inner, statement, inner.body) or statement
        result.append(statement)
    return tuple(result)


def _merged(slow: Loop, fast: Loop, body: Body) -> Loop | None:
    if slow.role == "serial" or any(loop.mode != "plain" or loop.role != slow.role for loop in (slow, fast)):
        return None
    if any(loop.extent != loop.counter.limit for loop in (slow, fast)):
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
    return Loop(both, both.limit, substitute_body(body, {slow.counter: 0, fast.counter: both.size}), slow.role)


def _copies(body: Body) -> float:
    """The most times that a statement of `body` is repeated by unrolling; infinite if it has real loops."""
    loops = [s for s in body if isinstance(s, Loop)]
    return max((_copies(s.body) * estimate(s.extent) if s.mode == "unrolled" else math.inf for s in loops), default=1)


def _unroll(body: Body) -> Body:
    def unroll(loop: Loop) -> Loop:
        loop = loop._replace(body=_unroll(loop.body))
        copies = _copies(loop.body) * estimate(loop.extent)
        small = copies <= UNROLL_LIMIT and copies * weight(loop.body) <= 2 * KERNEL_LIMIT
        calls = any(isinstance(s, Call | Proceed) for s in loop.body)
        return (
            loop._replace(mode="unrolled")
            if loop.mode == "plain" and is_short(loop.extent) and small and not calls
            else loop
        )

    return tuple(unroll(s) if isinstance(s, Loop) else s for s in body)


def _vectorize(body: Body, target: Target) -> Body:
    def vectorize(s: Statement) -> Statement:
        if not isinstance(s, Loop):
            return s
        if s.mode == "plain" and s.role != "serial" and _copies(s.body) < math.inf:  # noqa: SIM102
            if all(_suits_lanes(statement, s) for statement, _ in walk(s.body)):
                return s._replace(mode="vector", widths=s.widths or _widths(s, target))
        return s._replace(body=_vectorize(s.body, target))

    return tuple(map(vectorize, body))


def _suits_lanes(statement: Simple, loop: Loop) -> bool:
    """Whether neighbouring iterations of `loop` can run `statement` at once."""
    if isinstance(statement, Store) and statement.buffer.space != "register":
        return loop.counter in statement.over | symbols_of(statement.at[0])
    return not isinstance(statement, Call | Check)


def _widths(loop: Loop, target: Target) -> tuple[int, ...]:
    """Several vectors a step, to hide latency, and then what finishes the loop in the fewest steps."""
    results = [s.result for s, _ in walk(loop.body) if isinstance(s, Load | Compute)]
    values = [s.value for s, _ in walk(loop.body) if isinstance(s, Store)]
    lanes = target.vector_bytes // max(4, *[x.dtype.itemsize for x in (*results, *values)])
    instructions = weight(loop.body) * _copies(loop.body)
    if any(stride_of(address, loop.counter) not in (0, 1) for address in addresses(loop.body)):
        instructions *= 3
    wide = lanes * (4 if instructions <= 120 else 2 if instructions <= KERNEL_LIMIT else 1)
    if not isinstance(loop.extent, int):
        return tuple(dict.fromkeys([wide, lanes, lanes // 2, 1]))
    if loop.extent < wide:  # its whole vectors in one step
        wide = loop.extent // lanes * lanes or loop.extent
    return (wide, loop.extent % wide) if loop.extent % wide else (wide,)
