"""Moves loops and branches inside a kernel, where a step costs no launch and scalars stay in registers.

    for t < 1000:                          kernel0:
      kernel0: p = x[t] > peak               for t < 1000:
      if p:                          ->        p = x[t] > peak
        kernel1: peak = x[t]                   if p:
                                                 peak = x[t]

`fusion.py` does this from the inside out, and stops at the first body that holds work for several threads. A *flat*
loop, around straight code that is the same in every step, is special: its free inner loops can still move outside
of it and run on threads, and a GPU can run it too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.costs import KERNEL_LIMIT, LONGEST_TASK, TASK_COST, estimate, is_unbounded
from fusetrace.codegen.loop_ir.loops import (
    Bind,
    Body,
    BreakUnless,
    Call,
    Check,
    If,
    Load,
    Loop,
    StepCounter,
    Temp,
    counter,
    index_symbols,
)
from fusetrace.codegen.loop_ir.program import Group
from fusetrace.codegen.loop_ir.room import fixed_room
from fusetrace.codegen.loop_ir.traversal import accesses, bound_symbols, buffers_of, map_loops, strip, walk
from fusetrace.codegen.lower.lowering import Step
from fusetrace.ir.sizes import symbols_of
from fusetrace.ir.types import BOOL, INT64

MOST_CODE = 16 * KERNEL_LIMIT  # in one kernel. It has many blocks, and LLVM's time depends most on the largest
_LEAST_STEPS = 16  # of a while loop, for a chunk of them to be worth it
_MOST_OWN_BYTES = 2**23  # of the buffers within one step, which each thread has a copy of
_USUAL_STEPS = 64  # what the costs take a while loop to have


def as_statements(control: Control[Step], bodies: Sequence[Body], number: int) -> Body:
    """`control` around `bodies`, within a kernel. A loop gets this `number`."""
    if control.counter:
        if not bodies[0]:
            return ()
        loop = Loop(control.counter, control.extent, bodies[0], "serial", "steps", number=number)
        return (loop if control.dependence else _freed(loop),)
    assert control.scalar
    first, next_ = Temp(INT64 if control.binds else BOOL), Temp(BOOL)
    load = Load(first, control.scalar, ())
    if control.binds:
        return load, Bind(control.binds, first)
    if not control.is_while:
        return load, If(first, *bodies)
    # The first test stands apart, so that what is the same in every step can be done once behind it.
    depth = max((sum(loop.mode == "endless" for loop in path) for _, path in walk(bodies[0])), default=0)
    steps = counter(f"step{depth}", _USUAL_STEPS)
    body = (*bodies[0], Load(next_, control.scalar, ()), BreakUnless(next_))
    return load, If(first, (Loop(steps, steps.limit, body, "serial", "endless", number=number),))


def _freed(loop: Loop) -> Loop:
    """`loop` with the free role, since its steps are independent.

    If it holds only straight nests whose shapes do not depend on its index, it also becomes plain. It is then like any
    loop of array code, which passes may coalesce, interchange and vectorize.
    """
    for s, path in walk(loop.body):
        shapes = [size for buffer, _, _ in accesses(s) for size in buffer.type.shape]
        is_shaped = loop.counter in index_symbols((*shapes, *[inner.counter.limit for inner in path]))
        if is_shaped or isinstance(s, If | Bind | Check | Call) or any(inner.mode != "plain" for inner in path):
            return loop._replace(role="free")
    return loop._replace(role="free", mode="plain")


def is_flat(control: Control[Step], bodies: Sequence[Body]) -> bool:
    """Whether `control` is a loop that holds no other control flow than flat loops, and whose index shapes nothing."""
    if len(bodies) != 1 or isinstance(control.counter, StepCounter):
        return False
    return not any(isinstance(s, If | Bind) or any(map(_is_of_steps, path)) for s, path in walk(bodies[0]))


def _is_of_steps(loop: Loop) -> bool:
    return loop.mode == "steps" or isinstance(loop.counter, StepCounter)


def is_long(control: Control[Step], step_cost: int) -> bool:
    """Whether a counted loop may take so long that it must be possible to interrupt it."""
    return is_unbounded(control.extent) or step_cost * estimate(control.extent) > LONGEST_TASK


def is_one_free_loop(body: Body) -> bool:
    """Whether the body of a flat loop is one free loop, which threads can share."""
    return len(body) == 1 and isinstance(body[0], Loop) and body[0].role == "free"


def has_room(control: Control[Step], bodies: Sequence[Body]) -> bool:
    """Whether the buffers can be allocated before the kernel starts, which is before it binds its symbols."""
    code = tuple(statement for body in bodies for statement in body)
    sizes = [b.type.nbytes for b in buffers_of(code) if fixed_room(b.type.nbytes) is None]
    return not sizes or all(symbols_of(size).isdisjoint({control.counter, *bound_symbols(code)}) for size in sizes)


def in_chunks(control: Control[Step], group: Group, step_cost: int) -> Control[Group] | None:
    """A flat loop of launches that each take many steps of `group`. Ctrl-C is seen between those."""
    assert isinstance(group.code, tuple)
    outer = cast(Control[Group], control)
    if control.counter:
        header, chunk = strip(Loop(control.counter, control.extent, group.code, "serial"), LONGEST_TASK // step_cost)
        return replace(outer, bodies=[[replace(group, code=(chunk,))]], counter=header.counter, extent=header.extent)
    if step_cost * _LEAST_STEPS >= TASK_COST:
        return None
    assert control.scalar
    steps, goes_on = counter("step", TASK_COST // step_cost), Temp(BOOL)
    body = (*group.code, Load(goes_on, control.scalar, ()), BreakUnless(goes_on))
    return replace(outer, bodies=[[replace(group, code=(Loop(steps, steps.limit, body, "serial"),))]])


def has_small_steps(control: Control[Step], bodies: Sequence[Body]) -> bool:
    """Whether each thread can have its own copy of what one step of a loop keeps to itself."""
    own = set(buffers_of(bodies[0], written=True)) - control.carries.keys()
    return sum(estimate(buffer.type.nbytes) for buffer in own) <= _MOST_OWN_BYTES


def renumber_loops(group: Group, loops: Sequence[Control[Step]]) -> None:
    """Count the numbers of a group's loops from 0, so that equal groups have equal code, and list those loops."""

    def renumbered(loop: Loop) -> Loop:
        if loop.number is None:
            return loop
        group.loops.append(cast(Control[object], loops[loop.number]))
        return loop._replace(number=len(group.loops) - 1)

    if isinstance(group.code, tuple):
        group.code = map_loops(group.code, renumbered)
