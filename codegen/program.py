"""The whole plan of a program: its kernels, the order of their launches, and its memory."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusetrace.codegen.blocks import Control, controls, leaves
from fusetrace.codegen.costs import LAUNCH_WORK, estimate, work
from fusetrace.codegen.cpu.gemm import tile_product
from fusetrace.codegen.cpu.rows import block_rows
from fusetrace.codegen.cpu.schedule import schedule
from fusetrace.codegen.fusion import Fused, Group, fuse
from fusetrace.codegen.locals import localize
from fusetrace.codegen.loops import Body, Buffer, Loop, buffers_of
from fusetrace.codegen.lowering import lower
from fusetrace.codegen.memory import plan_arena
from fusetrace.codegen.products import Product
from fusetrace.codegen.sharing import Outliner
from fusetrace.codegen.target import Target
from fusetrace.ir.graph import Graph
from fusetrace.ir.sizes import Size, Symbol


@dataclass(eq=False)
class Function:
    """A scheduled body, with the buffers and sizes that it takes as parameters."""

    name: str
    body: Body
    buffers: list[Buffer]
    sizes: list[Symbol]

    @functools.cached_property
    def work(self) -> int:
        """The cost of one launch."""
        return work(self.body)

    def split_tasks(self) -> tuple[list[Loop], Body]:
        """The parallel loops, and the body of one task."""
        loops, body = [], self.body
        while isinstance(body[0], Loop) and body[0].mode == "parallel":
            loops.append(body[0])
            body = body[0].body
        return loops, body


@dataclass
class Launch:
    """A call of a function, for all of its tasks."""

    function: Function
    buffers: list[Buffer]
    sizes: list[Size]


@dataclass
class Kernel:
    """A group of fused operations. Most take one launch; packing or merging adds another."""

    group: Group
    launches: list[Launch]


Planned: TypeAlias = "Kernel | Control[Planned]"


@dataclass
class Program:
    """What the target compiles. A buffer that the caller does not pass has an offset in the arena."""

    name: str
    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    steps: list[Planned]
    offsets: dict[Buffer, int]
    arena_bytes: int

    @property
    def kernels(self) -> list[Kernel]:
        """Every kernel, those in loops and branches included."""
        return list(leaves(self.steps))

    @property
    def counters(self) -> list[Symbol]:
        """The counters of the loops between kernels."""
        return list(dict.fromkeys(control.counter for control in controls(self.steps) if control.counter))

    @property
    def work(self) -> float:
        """The cost of a call; infinite if it has a loop of unknown length."""
        return sum(map(_work, self.steps))

    @property
    def launches(self) -> list[Launch]:
        """Every launch, in order."""
        return [launch for kernel in self.kernels for launch in kernel.launches]

    @property
    def functions(self) -> list[Function]:
        """The distinct functions."""
        return list(dict.fromkeys(launch.function for launch in self.launches))


def plan(graph: Graph, written: Sequence[int], target: Target) -> Program:
    """Plan `graph`, whose last outputs go back into the parameters at the positions `written`."""
    lowered = lower(graph, written)
    passed = {*lowered.inputs, *lowered.outputs, *lowered.constants}
    fused = fuse(lowered.steps, set(lowered.inputs))
    phases = {
        id(g): tile_product(g.code, target) if isinstance(g.code, Product) else [block_rows(g.code)]
        for g in leaves(fused)
    }
    users = collections.Counter(buffer for bodies in phases.values() for body in bodies for buffer in buffers_of(body))
    shared = passed.union([b for b, count in users.items() if count > 1], *[c.buffers for c in controls(fused)])
    functions = _Functions(target)

    def planned(step: Fused) -> Planned:
        if isinstance(step, Control):
            bodies = [list(map(planned, body)) for body in step.bodies]
            return Control(step.op, bodies, step.buffers, step.counter, step.predicate)
        return Kernel(
            step, [launch for body in phases[id(step)] for launch in functions.launches(localize(body, shared))]
        )

    steps = list(map(planned, fused))
    offsets, size = plan_arena([[b for b in dict.fromkeys(used) if b not in passed] for used in _uses(steps)])
    return Program(graph.name, lowered.inputs, lowered.outputs, lowered.constants, steps, offsets, size)


def _uses(steps: Sequence[Planned]) -> Iterator[list[Buffer]]:
    """The buffers that are needed at each point. Those of a loop are needed from its start to its end."""
    for step in steps:
        if isinstance(step, Control):
            yield step.buffers
            yield from (used for body in step.bodies for used in _uses(body))
            yield step.buffers
        else:
            yield from (launch.buffers for launch in step.launches)


def _work(step: Planned) -> float:
    if isinstance(step, Kernel):
        return sum(launch.function.work + LAUNCH_WORK for launch in step.launches)
    once = sum(_work(inner) for body in step.bodies for inner in body)
    return once * estimate(step.counter.limit) if step.counter else math.inf if step.is_while else once


class _Functions:
    """Schedules each distinct body once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.outliner = Outliner()
        self.scheduled: dict[Body, list[Function]] = {}
        self.count = 0

    def launches(self, body: Body) -> list[Launch]:
        body, buffers, sizes = self.outliner.outline(body)
        if body not in self.scheduled:
            self.scheduled[body] = [self.function(phase, list(sizes)) for phase in schedule(body, self.target)]
        launches = []
        for function in self.scheduled[body]:
            # A buffer that the schedule added is new for each launch.
            arguments = [buffers.setdefault(b, Buffer(b.type)) for b in function.buffers]
            launches.append(Launch(function, arguments, list(sizes.values())))
        return launches

    def function(self, body: Body, sizes: list[Symbol]) -> Function:
        self.count += 1
        return Function(f"kernel{self.count - 1}", body, [b for b in buffers_of(body) if b.space == "memory"], sizes)
