"""Finds the loops whose steps are independent, and so may run on threads and in vectors.

What a step leaves for the next lies in the loop's carries. All else that it writes is its own. So the steps are
independent unless two of them touch one element of a carry, and one of the two writes it:

    for t < n:                            for t < n:
      for j < m:                            for j < m:
        a[k + 1 + t, j] -= a[k, j]            a[t + 1, j] -= a[t, j]
    independent                           the next step reads what this one wrote

The test compares a step `t` with any earlier one, and proves on some axis that the two positions differ.
"""

import functools
import itertools
import math
from collections.abc import Iterable

from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.dependence import STATUS, Footprint, proved_nonzero
from fusetrace.codegen.loop_ir.loops import Counter, Index, has_indirect
from fusetrace.codegen.lower.lowering import Step
from fusetrace.ir.accesses import in_earlier_step
from fusetrace.ir.foreign.base import Foreign
from fusetrace.ir.graph import Op
from fusetrace.ir.sizes import Size, Symbol, substitute, terms_of

_MOST_PAIRS = 2000  # of accesses to one carry


def find_dependence(loop: Control[Step], step: Footprint, ops: Iterable[Op], own: frozenset[Symbol]) -> str:
    """Why the steps of `loop` must run in order, as a clause to follow "because", or "" if they need not.

    `step` is what one of them touches, `ops` are its operations, and `own` the symbols that it binds.
    """
    if loop.counter is None:
        return "each step decides whether there is another"
    for buffer, source in loop.carries.items():
        writes = step.writes.get(buffer, set())
        touched = writes | step.reads.get(buffer, set())
        pairs = itertools.product(writes, touched)
        if len(writes) * len(touched) > _MOST_PAIRS or any(_may_meet(a, b, loop.counter, own) for a, b in pairs):
            where = f" at line {source.line}" if source else ""
            if not buffer.type.shape:
                return f"the number that is assigned{where} passes from step to step"
            return f"two steps may touch the same element of the {buffer.type} that is written{where}"
    if loop.rotation:
        return "each step needs the arrays that the one before computed"
    for op in ops:
        if isinstance(op.primitive, Foreign):
            return f"it may call {op.primitive.describe(op.params)}, which only one thread can do"
    if STATUS in step.writes and STATUS in step.reads:
        return "it writes to an argument, which must be as Python leaves it if a check in some step fails"
    return ""


def _may_meet(a: Index, b: Index, step: Counter, own: frozenset[Symbol]) -> bool:
    """Whether `a` and `b` may be one element in two different steps, whichever of them comes first."""
    return not all(any(_differ(p, q, step, own) for p, q in zip(first, second)) for first, second in {(a, b), (b, a)})


@functools.lru_cache(maxsize=4096)
def _differ(earlier: Size, later: Size, step: Counter, own: frozenset[Symbol]) -> bool:
    """Whether the position `earlier` in any step before `step` differs from `later` in that step."""
    if has_indirect(earlier) or has_indirect(later):
        return False
    gap = later - substitute(earlier, in_earlier_step(step, own))
    return proved_nonzero(gap) or _has_no_integer_root(gap)


def _has_no_integer_root(gap: Size) -> bool:
    """The GCD test: `2*i - 2*j + 1` is never 0."""
    terms = dict(terms_of(gap))
    constant = terms.pop((), 0)
    return bool(terms) and constant % math.gcd(*terms.values()) != 0
