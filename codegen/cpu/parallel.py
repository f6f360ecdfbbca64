"""Cuts a kernel into tasks. The cut never depends on the number of threads, and so no result does."""

import math

from fusetrace.codegen.costs import LONGEST_TASK, PARALLEL_WORK, TASK_WORK, estimate, work
from fusetrace.codegen.cpu.rows import JAMMED_ROWS
from fusetrace.codegen.loops import (
    Body,
    Buffer,
    Check,
    Load,
    Loop,
    Statement,
    Store,
    Temp,
    counter,
    enclose,
    rewrite,
    strip,
    walk,
    whole_loop,
)
from fusetrace.ir.sizes import flat_index, product
from fusetrace.ir.types import ArrayType

_USUAL_TASKS = 64
_SHORTEST_RUN = 256  # the fewest neighbouring elements that a task takes
_WORK_PER_PART = 1024  # the least work that justifies one element of a task's own copy of a reduction


def parallelize(body: Body) -> tuple[Body, Body]:
    """`body` under parallel loops, if it is large enough, and the loops that must follow it."""
    total = work(body)
    loops = _perfect_nest(body)
    if not loops or loops[0].mode == "parallel" or total < PARALLEL_WORK:
        return body, ()
    if any(isinstance(statement, Check) for statement, _ in walk(body)):
        return body, ()
    wanted = max(min(total // TASK_WORK, _USUAL_TASKS), total // LONGEST_TASK)
    headers: list[Loop] = []
    for depth in range(len(loops)):
        loops = _perfect_nest(body)
        loop = loops[depth]
        chunk = _chunk(loop, min(wanted, _most_tasks(loop, total)))
        if chunk < estimate(loop.extent):
            header, inner = strip(loop, chunk)
            headers.append(header._replace(mode="parallel"))
            body = enclose(loops[:depth], [inner])
            wanted //= estimate(header.extent)
    body, merge = _reduce_apart(body, headers)
    return enclose(headers, body), merge


def _perfect_nest(body: Body) -> list[Loop]:
    loops = []
    while len(body) == 1 and isinstance(body[0], Loop) and body[0].mode != "unrolled":
        loops.append(body[0])
        body = body[0].body
    return loops


def _most_tasks(loop: Loop, total: int) -> int:
    if loop.role == "serial":
        return 1
    stores = [s for s, _ in walk(loop.body) if isinstance(s, Store) and loop.counter in s.over]
    return total // max(1, _WORK_PER_PART * sum(estimate(s.buffer.type.size) for s in stores))


def _chunk(loop: Loop, tasks: int) -> int:
    chunk = math.ceil(estimate(loop.extent) / max(1, tasks))
    # Whole steps, so that only the last task has a tail, and it is the tail that the loop expects.
    step = (
        math.lcm(loop.widths[0], _SHORTEST_RUN)
        if loop.mode == "vector"
        else JAMMED_ROWS
        if chunk > 2 * JAMMED_ROWS
        else 1
    )
    return math.ceil(chunk / step) * step


def _reduce_apart(body: Body, headers: list[Loop]) -> tuple[Body, Body]:
    """Give each task its own part of every reduction that runs across tasks."""
    parts: dict[Statement, Store] = {}
    merge: list[Statement] = []
    for store, _ in walk(body):
        if isinstance(store, Store) and (across := [h.counter for h in headers if h.counter in store.over]):
            size, limits = store.buffer.type.size, tuple(c.limit for c in across)
            buffer = Buffer(ArrayType(store.value.dtype, (product(limits), size)))
            at = flat_index(tuple(c.size for c in across), limits) * size + store.at[0]
            parts[store] = store._replace(buffer=buffer, at=(at,), over=store.over - set(across))
            merge += _merge(buffer, store)
    return rewrite(body, lambda s: parts.get(s, s)), tuple(merge)


def _merge(parts: Buffer, store: Store) -> Body:
    count, size = parts.type.shape
    part, element, value = counter("i", count), counter("j", size), Temp(parts.type.dtype)
    load = Load(value, parts, (part.size * size + element.size,))
    total = store._replace(at=(element.size,), value=value, over=frozenset([part]))
    return enclose([whole_loop(part)._replace(role="reduce"), whole_loop(element)], [load, total])
