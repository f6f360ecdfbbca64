"""The whole plan of a program: its kernels, the order of their launches, and its memory."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from fusetrace.codegen.cpu.gemm import tile_product
from fusetrace.codegen.cpu.schedule import schedule
from fusetrace.codegen.fusion import Group, fuse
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


@dataclass
class Program:
    """What the target compiles. A buffer that the caller does not pass has an offset in the arena."""

    name: str
    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    kernels: list[Kernel]
    offsets: dict[Buffer, int]
    arena_bytes: int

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
    groups = fuse(lowered.steps, set(lowered.inputs))
    phases = [tile_product(g.code, target) if isinstance(g.code, Product) else [g.code] for g in groups]
    users = collections.Counter(buffer for bodies in phases for body in bodies for buffer in buffers_of(body))
    shared = passed | {buffer for buffer, count in users.items() if count > 1}
    functions = _Functions(target)
    kernels = [
        Kernel(group, [launch for body in bodies for launch in functions.launches(localize(body, shared))])
        for group, bodies in zip(groups, phases)
    ]
    steps = [[b for b in launch.buffers if b not in passed] for kernel in kernels for launch in kernel.launches]
    return Program(graph.name, lowered.inputs, lowered.outputs, lowered.constants, kernels, *plan_arena(steps))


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
