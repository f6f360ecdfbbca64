"""Keeps a kernel with long serial loops open to Ctrl-C, which is otherwise seen only between tasks.

    repeat:                        repeat:
      for j < 100: ...      ->       poll after 812
      break unless t0                for j < 100: ...
                                     break unless t0

A loop gets a poll if it may be long. Its cost counts the short loops within it in full, so those need none.
"""

from fusetrace.codegen.loop_ir.costs import LONGEST_TASK, estimate, is_unbounded, run_cost
from fusetrace.codegen.loop_ir.loops import TASK_MODES, Body, Loop, Poll
from fusetrace.codegen.loop_ir.traversal import map_loops

_LONG_LOOP = LONGEST_TASK // 16  # in run cost
_MANY_STEPS = 512


def add_polls(body: Body) -> Body:
    """`body` with polls. Tasks are of a bounded length, but for the user's loops within them."""
    if isinstance(body[0], Loop) and body[0].mode in TASK_MODES:
        return map_loops(body, lambda loop: _polling(loop) if loop.mode in ("steps", "endless") else loop)
    # An outermost loop of many steps gets one in any case, so that its code does not depend on how many.
    outermost = {s.counter for s in body if isinstance(s, Loop) and estimate(s.extent) >= _MANY_STEPS}
    return map_loops(body, lambda loop: _polling(loop, is_wanted=loop.counter in outermost))


def _polling(loop: Loop, is_wanted: bool = False) -> Loop:
    """`loop`, with a poll if it is serial or of steps, and either may be long or `is_wanted` to have one anyway."""
    if (loop.role != "serial" and loop.mode not in ("steps", "masked")) or loop.mode == "unrolled":
        return loop
    has_no_bound = loop.mode == "endless" or (loop.mode == "steps" and is_unbounded(loop.extent))
    if not (is_wanted or has_no_bound) and run_cost([loop]) < _LONG_LOOP:
        return loop
    return loop._replace(body=(Poll(min(run_cost(loop.body), _LONG_LOOP) + 1), *loop.body))
