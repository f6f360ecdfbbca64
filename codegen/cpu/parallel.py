"""Cuts a large kernel into tasks, which the thread pool may run in any order.

Outer loops are strip-mined, and the loops over their chunks move outermost as `parallel` ones. If a reduction runs
across tasks, each task gets a total of its own, and a second kernel merges those. For `x.sum()`:

    vector for i < 131072 by 16:         parallel for i0 < 16:
      s[0] add= x[i]               ->      vector for i1 < 8192 by 16:
                                             parts[i0] add= x[8192*i0 + i1]

                                         for i < 16:                       # the merge
                                           s[0] add= parts[i]

The cut depends only on the kernel's run cost, and never on the number of threads. So the order of a sum is fixed, and
no result depends on the threads either.
"""

import math

from fusetrace.codegen.cpu.rows import JAMMED_ROWS
from fusetrace.codegen.loop_ir.costs import (
    LONGEST_TASK,
    PARALLEL_COST,
    TASK_COST,
    code_size,
    estimate,
    exact_run_cost,
    run_cost,
)
from fusetrace.codegen.loop_ir.loops import Body, Derived, Loop, Store, enclose
from fusetrace.codegen.loop_ir.traversal import strip, walk
from fusetrace.codegen.passes.reshape_loops import perfect_nest
from fusetrace.codegen.passes.split_reductions import reduce_apart
from fusetrace.ir.sizes import Size, bounds_of, ceil_div, maximum, minimum, stride_of, symbols_of

_USUAL_TASKS = 64  # enough to balance the load on most machines
_SHORTEST_RUN = 256  # the fewest neighbouring elements that a task takes
_LIGHT_STEP = 64  # in code size; a heavier one hides the wait for a line that another core has written
_COST_PER_PART = 1024  # the least work that justifies one element of a task's own copy of a reduction


def parallelize(body: Body) -> tuple[Body, Body]:
    """`body` under parallel loops, and its merge, which is empty if no reduction was cut.

    A body stays whole if it is small, or has its tasks already. Otherwise the loops of its perfect nest are cut from
    the outside in, until there are enough tasks.
    """
    loops = perfect_nest(body)
    if not loops or loops[0].mode == "parallel" or bounds_of(total := exact_run_cost(body))[1] < PARALLEL_COST:
        return body, ()
    wanted = _wanted_tasks(total)
    headers: list[Loop] = []
    for depth in range(len(loops)):
        loops = perfect_nest(body)
        loop = loops[depth]
        if headers and not isinstance(wanted, int) and (len(headers) > 1 or run_cost([loop]) < PARALLEL_COST):
            break  # each further cut of sizes that are not known costs every task some divisions
        chunk = _chunk(loop, _most_tasks(loop, total, wanted))
        is_rectangular = symbols_of(loop.extent).isdisjoint(outer.counter for outer in [*headers, *loops])
        may_have_several_chunks = bounds_of(chunk - loop.extent)[0] < 0
        if loop.role != "serial" and is_rectangular and may_have_several_chunks:
            header, inner = strip(loop, chunk)
            headers.append(header._replace(mode="parallel"))
            body = enclose(loops[:depth], [inner])
            wanted //= maximum(header.extent, 1)
    body, merge = reduce_apart(body, headers)
    return enclose(headers, body), merge


def _wanted_tasks(total: Size) -> Size:
    """How many tasks suit a kernel of this run cost."""
    if isinstance(total, int):
        return max(min(total // TASK_COST, _USUAL_TASKS), total // LONGEST_TASK)
    # Rounded down to whole multiples of PARALLEL_COST, so that a call with small sizes is not cut at all.
    return minimum(total // PARALLEL_COST * (PARALLEL_COST // TASK_COST), _USUAL_TASKS)


def _most_tasks(loop: Loop, total: Size, wanted: Size) -> Size:
    """The `wanted` tasks, or fewer if each needs its own copy of the large result of a reduction over `loop`."""
    reductions = [s for s, _ in walk(loop.body) if isinstance(s, Store) and loop.counter in s.over]
    if reductions:
        least_task = _COST_PER_PART * sum(s.buffer.type.size for s in reductions)
        wanted = minimum(wanted, total // maximum(least_task, 1))
    return maximum(wanted, 1)


def _chunk(loop: Loop, tasks: Size) -> Size:
    """How many iterations of `loop` each of about so many `tasks` takes."""
    chunk = maximum(ceil_div(loop.counter.limit, tasks), 1)
    # A multiple of what the loop takes at once, so that only the last task has a tail, and it is the tail that the
    # loop's vector widths were chosen for.
    if loop.mode == "vector" or (loop.mode == "masked" and _writes_columns(loop)):
        step = math.lcm(loop.widths[0], _SHORTEST_RUN)
    elif loop.mode == "masked":
        step = loop.widths[0]
    else:
        step = JAMMED_ROWS if estimate(chunk) > 2 * JAMMED_ROWS else 1
    chunk = ceil_div(chunk, step) * step
    return chunk if isinstance(chunk, int) else Derived("chunk", chunk // step).size * step


def _writes_columns(loop: Loop) -> bool:
    """Whether each step of a light loop writes a column. Narrow tasks would then contend for the lines of every row."""
    stores = [s for s, path in walk(loop.body) if path and isinstance(s, Store) and s.buffer.space == "memory"]
    return code_size(loop.body) < _LIGHT_STEP and any(stride_of(s.at[0], loop.counter) == 1 for s in stores)
