"""The plan of a program: its kernels, the order of their launches, and its memory.

A *group* is the operations that fusion has put together. It runs as one or more *launches*. A launch calls a *kernel*,
one scheduled function of the loop IR, with buffers and sizes; many launches may call the same kernel. The iterations
of a kernel's outermost parallel loops are its *tasks*, which threads share.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusetrace.codegen.loop_ir.control import Control, leaves, symbols_bound_by
from fusetrace.codegen.loop_ir.costs import LAUNCH_COST, estimate, is_unbounded, run_cost_by_loops
from fusetrace.codegen.loop_ir.loops import TASK_MODES, Body, Buffer, Call, Check, Loop, Poll, substitute_index
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.room import fixed_room, padded_bytes, whole_lines
from fusetrace.codegen.loop_ir.traversal import bound_symbols, buffers_of, contains, walk
from fusetrace.ir.forking import cached_property
from fusetrace.ir.graph import Op
from fusetrace.ir.sizes import Shape, Size, Symbol, product
from fusetrace.ir.varying import symbols_in


@dataclass(eq=False)
class Kernel:
    """A scheduled body, with the buffers and sizes that it takes as parameters. It becomes one LLVM function."""

    name: str
    body: Body
    buffers: list[Buffer]
    sizes: list[Symbol]

    @cached_property
    def costs(self) -> dict[Shape, int]:
        """The cost of one iteration of each nest of loops, by their extents."""
        return run_cost_by_loops(self.body)

    @cached_property
    def tasks(self) -> Size:
        """How many tasks a launch has."""
        return product(loop.extent for loop in self.split_tasks()[0])

    @property
    def threads(self) -> int:
        """On a GPU, the threads of a block."""
        return self.split_tasks()[0][0].widths[0]

    @cached_property
    def scratch(self) -> dict[Buffer, Size]:
        """The local buffers that are in a task's scratch memory, with the bytes that each takes.

        Only scalars go on the stack: LLVM 22's SROA miscompiles arrays that are used at mixed widths.
        """
        arrays = [b for b in buffers_of(self.body) if b.space in ("local", "lanes") and not is_scalar(b)]
        own = bound_symbols(self.body) if any(not isinstance(b.type.size, int) for b in arrays) else ()
        return {b: padded_bytes(b, own) for b in arrays}

    @cached_property
    def polls(self) -> bool:
        """Whether it may run so long that it looks for Ctrl-C itself."""
        return contains(self.body, Poll)

    @cached_property
    def needs_context(self) -> bool:
        """Whether it reads the caller's context."""
        return self.polls or any(isinstance(s, Call) and s.takes_threads for s, _ in walk(self.body))

    @cached_property
    def fails_on_threads(self) -> bool:
        """Whether several tasks may fail at once, of which the first is to be reported."""
        return bool(self.split_tasks()[0]) and contains(self.body, Check)

    @cached_property
    def has_scalar_loops(self) -> bool:
        """Whether it has a loop that the user wrote, and that does not run in vectors."""
        return any(path and path[-1].number is not None and path[-1].mode != "vector" for _, path in walk(self.body))

    @cached_property
    def scratch_bytes(self) -> Size:
        """The scratch memory of one task."""
        return sum(self.scratch.values())

    def split_tasks(self) -> tuple[list[Loop], Body]:
        """The parallel loops, and the body of one task."""
        return split_tasks(self.body)


def is_scalar(buffer: Buffer) -> bool:
    """Whether `buffer` holds one element, or one for each lane."""
    return (buffer.type.shape[0] if buffer.space == "lanes" else buffer.type.size) == 1


def split_tasks(body: Body) -> tuple[list[Loop], Body]:
    """The outermost loops of a scheduled body, whose joint iterations are its tasks, and the body of one task."""
    loops = []
    while isinstance(body[0], Loop) and body[0].mode in TASK_MODES:
        loops.append(body[0])
        body = body[0].body
    return loops, body


@dataclass
class Launch:
    """A call of a kernel, for all of its tasks."""

    kernel: Kernel
    buffers: list[Buffer]
    sizes: list[Size]
    tasks: Size
    scratch_bytes: Size

    @property
    def run_cost(self) -> int:
        """The cost of all tasks."""
        values = dict(zip(self.kernel.sizes, self.sizes))
        nests = self.kernel.costs.items()
        return sum(cost * math.prod(map(estimate, substitute_index(extents, values))) for extents, cost in nests)

    @property
    def may_be_long(self) -> bool:
        """Whether `run_cost` is only a guess."""
        return self.kernel.polls or any(map(is_unbounded, self.sizes))


@dataclass
class Group:
    """Operations that fusion has put together, with the reason why it did not join an earlier one."""

    code: Body | TiledProduct
    ops: list[Op]
    reason: str
    loops: list[Control[object]] = field(default_factory=list)  # those of the user's that it holds, by their numbers


@dataclass
class ScheduledGroup:
    """A group with its launches. Most take one; packing or merging adds another."""

    group: Group
    launches: list[Launch]


Planned: TypeAlias = "ScheduledGroup | Control[Planned]"


class Receipt(NamedTuple):
    """A result that the program allocates. It gives the caller int64s: the address of the block, and then `shape`."""

    buffer: Buffer
    shape: Shape


@dataclass
class Program:
    """What the target compiles. A buffer that the caller does not pass has an offset in the arena, or a block.

    The caller cannot allocate a result whose shape depends on data. In its place it passes room for a `Receipt`.
    """

    name: str
    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    steps: list[Planned]
    offsets: dict[Buffer, Size]
    arena_bytes: Size
    blocks: dict[Buffer, int]  # buffers that are not live together may have the same number
    receipts: dict[Buffer, Receipt]  # by the output that stands for each

    @property
    def sizes(self) -> list[Symbol]:
        """The sizes that vary, which the caller passes."""
        return symbols_in(buffer.type.shape for buffer in self.inputs)

    @property
    def scratch_needs(self) -> list[Size]:
        """The scratch bytes of the launches, of which each thread needs the largest. Only numbers are compared here."""
        rooms = (fixed_room(launch.scratch_bytes) for launch in self.launches)
        needs = dict.fromkeys(whole_lines(room) for room in rooms if room is not None)
        fixed = max((need for need in needs if isinstance(need, int)), default=0)
        return [fixed, *[need for need in needs if not isinstance(need, int)]]

    @property
    def groups(self) -> list[ScheduledGroup]:
        """Every group, those in loops and branches included."""
        return list(leaves(self.steps))

    @property
    def bound_symbols(self) -> list[Symbol]:
        """The symbols that get their values between launches."""
        return symbols_bound_by(self.steps)

    @property
    def run_cost(self) -> float:
        """The cost of a call; infinite if a size or the length of a loop is not known."""
        return math.inf if self.sizes else sum(map(_step_cost, self.steps))

    @property
    def launches(self) -> list[Launch]:
        """Every launch, in order."""
        return [launch for group in self.groups for launch in group.launches]

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels."""
        return list(dict.fromkeys(launch.kernel for launch in self.launches))


def _step_cost(step: Planned) -> float:
    if isinstance(step, ScheduledGroup):
        return sum(math.inf if x.may_be_long else x.run_cost + LAUNCH_COST for x in step.launches)
    once = sum(_step_cost(inner) for body in step.bodies for inner in body)
    if step.is_while or is_unbounded(step.extent):
        return math.inf
    return once * max(estimate(step.extent), 1)
