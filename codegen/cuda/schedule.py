"""Spreads a kernel's loops over a GPU: each task gets a thread of the grid, or a whole block.

A task gets a thread if neighbouring tasks touch neighbouring elements, or if it is tiny. Rows get a block each, and
`teams.py` shares out their inner loops. For `x + 1` and `x.max(1)`:

    for ij < 60000:                             grid for ij < 60000:
      t0 = m0[ij]                       ->        t0 = m0[ij]
      ...                                         ...

    for i < 2048:                               blocks for i < 2048:
      for j < 1000:                     ->        for j < 1000:
        t0 = m0[1000*i + j]                         t0 = m0[1000*i + j]
        m1[i] maximum= t0 from -inf                 m1[i] maximum= t0 from -inf

If the tasks are too few to fill the GPU, a long reduction is cut into parts, and a second kernel adds those up. The
schedule only reorders the loop IR, so running it in sequence still gives the result.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from fusetrace.codegen.cuda.gemm import tile_product
from fusetrace.codegen.cuda.placement import place_locals
from fusetrace.codegen.cuda.teams import MOST_THREADS, WARP, box, in_team, suits_threads, width
from fusetrace.codegen.loop_ir.costs import estimate, is_unbounded
from fusetrace.codegen.loop_ir.loops import Body, Derived, Loop, Mode, counter, enclose, whole_loop
from fusetrace.codegen.loop_ir.pass_list import Context, Pass, run_passes
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.program import split_tasks
from fusetrace.codegen.loop_ir.traversal import strip
from fusetrace.codegen.passes.fusion import FusionLimits
from fusetrace.codegen.passes.reshape_loops import coalesce, unroll
from fusetrace.codegen.passes.split_reductions import cascade, reduce_apart, start_reductions
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import ceil_div, maximum

FUSION_LIMITS = FusionLimits(small_cost=2**15, enough_rows=64, row_cost=2**17, nests_control=False)
_WANTED_TASKS = {"grid": 2**17, "blocks": 2**10}  # enough to fill a large GPU
_LEAST_STEPS = {"grid": 32, "blocks": 2048}  # of a task that takes a part of a reduction
_STEPS_PER_THREAD = 8  # along a row, if there are rows enough
_LONG_AXIS = 2**20  # what a reduction of varying length is cut for

PASSES: dict[str, Pass] = {
    "coalesce": lambda body, _: coalesce(body),
    "unroll": lambda body, _: unroll(body),
    "map_tasks": lambda body, context: _map_tasks(body, context),
    "share_loops": lambda body, _: _share_among_threads(body),
    "cascade": lambda body, _: _in_each_task(body, cascade),
    "start_reductions": lambda body, _: _in_each_task(body, start_reductions),
    "share_starts": lambda body, _: _share_among_threads(body),  # the starts and sums that were just added
    "place_locals": lambda body, _: place_locals(body),
}


def prepare(code: Body | TiledProduct, target: Target) -> list[Body]:
    """The bodies that compute a fused group, before their buffers are shrunk and equal ones are merged."""
    return tile_product(code) if isinstance(code, TiledProduct) else [code]


def schedule(body: Body, target: Target, name: str = "kernel") -> list[Body]:
    """The kernels that run `body`. A second one adds up the parts of reductions that tasks made apart."""
    is_tiled = isinstance(body[0], Loop) and body[0].mode == "blocks"  # a product comes with its blocks and threads
    passes = {"place_locals": PASSES["place_locals"]} if is_tiled else PASSES
    return run_passes(passes, body, Context(target, name))


def _map_tasks(body: Body, context: Context) -> Body:
    """Move the free outer loops outermost, and give each of their iterations a thread of the grid or a block."""
    nest = box(body)
    if any(loop.mode == "steps" for loop in nest[:1]):  # the user's steps may branch apart, so each has one thread
        steps = list(itertools.takewhile(lambda loop: loop.role == "free", nest))
        return enclose([loop._replace(mode="grid", widths=(MOST_THREADS,)) for loop in steps], steps[-1].body)
    mode: Mode = "grid" if suits_threads(body) else "blocks"
    tasks = [loop for loop in nest if loop.role == "free"]
    task = enclose([loop for loop in nest if loop.role != "free"], nest[-1].body if nest else body)
    if not context.is_merge and (cut := _cut_reduction(task, _count(tasks), mode)):
        parts, part = cut
        tasks.insert(0, parts)
        task, context.merge = reduce_apart(part, [parts])
    threads = MOST_THREADS if mode == "grid" else _team_size(tasks, task)
    headers = tasks or [whole_loop(counter("only", 1))]
    return enclose([loop._replace(mode=mode, widths=(threads,)) for loop in headers], task)


def _in_each_task(body: Body, change: Callable[[Body], Body]) -> Body:
    """Change the body of one task. Nothing can then move out of the loops over tasks, where no thread would run it."""
    headers, task = split_tasks(body)
    return enclose(headers, change(task))


def _share_among_threads(body: Body) -> Body:
    """If each task has a block, put all its statements under loops over the block's threads."""
    headers, task = split_tasks(body)
    if headers[0].mode != "blocks":
        return body
    return enclose(headers, in_team(task, headers[0].widths[0]))


def _count(loops: Sequence[Loop]) -> int:
    return math.prod(estimate(loop.extent) for loop in loops)


def _cut_reduction(task: Body, tasks: int, mode: Mode) -> tuple[Loop, Body] | None:
    """If the tasks are too few, a loop over parts of their reductions, and the task for one part."""
    nest = box(task)
    if not nest or any(loop.role != "reduce" for loop in nest):
        return None
    lengths = [_LONG_AXIS if is_unbounded(loop.extent) else estimate(loop.extent) for loop in nest]
    steps = math.prod(lengths) * width(nest[-1].body)
    parts = min(_WANTED_TASKS[mode] // max(tasks, 1), steps // _LEAST_STEPS[mode], max(lengths))
    if parts < 2:
        return None
    depth = next(depth for depth, length in enumerate(lengths) if length >= parts)
    chunk = maximum(ceil_div(nest[depth].counter.limit, parts), 1)
    header, part = strip(nest[depth], chunk if isinstance(chunk, int) else Derived("chunk", chunk).size)
    return header, enclose(nest[:depth], [part])


def _team_size(tasks: Sequence[Loop], task: Body) -> int:
    """The threads of a block: a power of two, so that the steps of `task` are about enough for each."""
    steps = _STEPS_PER_THREAD if _count(tasks) >= _WANTED_TASKS["blocks"] else 1
    wanted = max(1, width(task) // steps)
    power_of_two = 1 << (wanted - 1).bit_length()
    return min(max(WARP, power_of_two), MOST_THREADS)
