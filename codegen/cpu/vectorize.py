"""Marks the innermost loops as vector loops, and chooses how many iterations each step takes.

    for i < 90:             ->    vector for i < 90 by 16, 10:
      y[i] = x[i] + 1               y[i] = x[i] + 1

With AVX2, this takes five steps of 16 elements, which are four vectors of float64, and then one step of 10. The
statements do not change: the LLVM writer gives each temporary a value for each lane. No dependence test is needed,
since a loop's role says already whether its iterations are independent. Unrolled loops within it do not count as loops.
"""

import math

from fusetrace.codegen.loop_ir.costs import KERNEL_LIMIT, code_size
from fusetrace.codegen.loop_ir.loops import Body, Call, Check, Compute, If, Load, Loop, Statement, Store
from fusetrace.codegen.loop_ir.traversal import addresses, buffers_of, map_bodies, map_loops, walk
from fusetrace.codegen.passes.reshape_loops import copies
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import stride_of, symbols_of


def vectorize(body: Body, target: Target) -> Body:
    """`body` with its vector loops marked. One that comes with widths, as in a tiled product, keeps them."""

    def marked(s: Statement) -> Statement:
        if isinstance(s, Loop) and can_vectorize(s):
            return s._replace(mode="vector", widths=s.widths or vector_widths(s, target))
        if isinstance(s, Loop) and s.mode == "masked":
            return s
        return map_bodies(s, lambda inner: vectorize(inner, target))

    return tuple(map(marked, body))


def can_vectorize(loop: Loop) -> bool:
    """Whether `loop` is innermost, and its iterations can run at once with no mask."""
    if loop.mode != "plain" or loop.role == "serial" or copies(loop.body) == math.inf:
        return False
    return all(_suits_lanes(statement, loop) for statement, _ in walk(loop.body))


def _suits_lanes(statement: Statement, loop: Loop) -> bool:
    """Whether neighbouring iterations of `loop` can run `statement` at once."""
    if isinstance(statement, Store) and statement.buffer.space != "register":
        # Each lane needs an element of its own, unless they all add to one total.
        return loop.counter in statement.over | symbols_of(statement.at[0])
    return not isinstance(statement, Call | Check | If)


def vector_widths(loop: Loop, target: Target) -> tuple[int, ...]:
    """The widths of the steps of `loop`, widest first.

    A step takes up to four vectors, to hide latency, and fewer if the body is large. A known extent then ends in one
    step of what is left, and a varying one in narrower and narrower steps.
    """
    results = [s.result for s, _ in walk(loop.body) if isinstance(s, Load | Compute)]
    values = [s.value for s, _ in walk(loop.body) if isinstance(s, Store)]
    lanes = target.vector_bytes // max(4, *[x.dtype.itemsize for x in (*results, *values)])
    instructions = code_size(loop.body) * copies(loop.body)
    if any(stride_of(address, loop.counter) not in (0, 1) for address in addresses(loop.body)):
        instructions *= 3  # lanes that are not neighbours in memory are moved one by one
    wide = lanes * (4 if instructions <= 120 else 2 if instructions <= KERNEL_LIMIT else 1)
    if not isinstance(loop.extent, int):
        return tuple(dict.fromkeys([wide, lanes, lanes // 2, 1]))
    if loop.extent < wide:  # its whole vectors in one step
        wide = loop.extent // lanes * lanes or loop.extent
    return (wide, loop.extent % wide) if loop.extent % wide else (wide,)


def overlap_tails(body: Body) -> Body:
    """Let a vector loop of varying extent end in one whole vector, which overlaps the step before it.

        vector for j < n by 32, 8, 4, 1:      ->     vector for j < n by 32, 8, 4, 1, overlapping:

    A row of 31 then takes four steps of 8, the last from 23 on, and not seven steps of three widths. Only a row of
    fewer than 8 still takes the narrower ones. This is legal if doing an iteration twice does no harm.
    """
    return map_loops(body, lambda loop: loop._replace(overlaps=True) if _can_overlap(loop) else loop)


def _can_overlap(loop: Loop) -> bool:
    if loop.mode != "vector" or isinstance(loop.extent, int) or len(loop.widths) < 3 or loop.widths[-1] != 1:
        return False
    written, stored = set(buffers_of(loop.body, written=True)), set()
    for s, _ in walk(loop.body):
        if isinstance(s, Load) and s.buffer in written and (s.buffer, s.at) not in stored:
            return False
        if isinstance(s, Store) and loop.counter not in s.over - symbols_of(s.at[0]):  # the writer masks a total
            if s.combine and (s.buffer, s.at) not in stored:
                return False
            stored.add((s.buffer, s.at))
    return True
