"""The back end from end to end: the passes in their order, from an optimized graph to machine code.

| Pass            | Makes                                                                          |
|-----------------|--------------------------------------------------------------------------------|
| `GRAPH_PASSES`  | a graph with fewer checks and branches, and with more independent loops        |
| `LEGALIZE`      | a graph that the target can run                                                |
| lower           | a loop nest for each value that is stored                                      |
| prepack         | the right operands of products in panels, where those can be made just once    |
| fuse            | groups of nests that share their outer loops                                   |
| prepare         | one or more bodies for each group; a large product gets its tiles here         |
| shrink_buffers  | flat indices, and a row or a scalar for each buffer that never leaves its body |
| merge_kernels   | one body for all that differ only in buffers and numbers                       |
| target `PASSES` | one or two kernels for each distinct body                                      |
| arena           | an offset or a block for each buffer that passes between launches              |

What each pass before the arena makes is verified in the tests, and is written to a file under FUSETRACE_DUMP.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import cast

from fusetrace.codegen.cpu import schedule as cpu
from fusetrace.codegen.cpu.module import Emitted, emit, new_module
from fusetrace.codegen.cpu.prepacking import Layout, constant_layouts, pack_constants, pack_invariants
from fusetrace.codegen.cpu.versions import versions
from fusetrace.codegen.cuda import module as cuda_module
from fusetrace.codegen.cuda import schedule as cuda
from fusetrace.codegen.graph_passes.blocking import block_products
from fusetrace.codegen.graph_passes.columns import transpose_columns
from fusetrace.codegen.graph_passes.distribution import distribute_loops
from fusetrace.codegen.graph_passes.if_conversion import convert_branches
from fusetrace.codegen.graph_passes.ranges import propagate_ranges
from fusetrace.codegen.graph_passes.scatters import split_scatters
from fusetrace.codegen.graph_passes.sparse_updates import sparsify_updates
from fusetrace.codegen.graph_passes.step_products import hoist_step_products
from fusetrace.codegen.legalize.complex_values import without_complex
from fusetrace.codegen.legalize.draws import expand_draws
from fusetrace.codegen.legalize.fft import expand_ffts
from fusetrace.codegen.legalize.gpu import for_gpu
from fusetrace.codegen.legalize.linalg import expand_linalg
from fusetrace.codegen.legalize.shapes import check_shapes
from fusetrace.codegen.legalize.sparse import expand_sparse
from fusetrace.codegen.llvm import machine
from fusetrace.codegen.llvm.splitting import split
from fusetrace.codegen.loop_ir.control import Control, controls, leaves, symbols_bound_by
from fusetrace.codegen.loop_ir.loops import Body, Buffer, defined
from fusetrace.codegen.loop_ir.nests import Nest
from fusetrace.codegen.loop_ir.pass_list import observe
from fusetrace.codegen.loop_ir.printer import format_program
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.program import Group, Kernel, Launch, Planned, Program, Receipt, ScheduledGroup
from fusetrace.codegen.loop_ir.room import fixed_room
from fusetrace.codegen.loop_ir.traversal import buffers_of, free_symbols
from fusetrace.codegen.lower.lowering import LoweredGraph, Step, lower
from fusetrace.codegen.passes.arena import plan_arena, plan_blocks
from fusetrace.codegen.passes.fusion import Fused, fuse
from fusetrace.codegen.passes.merge_kernels import Use, merge_kernels
from fusetrace.codegen.passes.shrink_buffers import shrink_buffers
from fusetrace.codegen.target import Target, host
from fusetrace.ir.forking import cached_property
from fusetrace.ir.graph import Graph
from fusetrace.ir.ops.checks import check
from fusetrace.ir.passes import hooks
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.simplify import simplify
from fusetrace.ir.passes.writes import order_writes
from fusetrace.ir.phases import enter_phase
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Size, substitute
from fusetrace.ir.types import INT64, ArrayType

GraphPass = Callable[[Graph, Target], Graph]
# Each of these returns the graph itself if it finds nothing to do. One that does is followed by `simplify`.
GRAPH_PASSES: dict[str, GraphPass] = {
    "expand_linalg": expand_linalg,  # these come first, so that the others and `simplify` work on what they make
    "expand_ffts": expand_ffts,
    "expand_sparse": expand_sparse,
    "expand_draws": lambda graph, target: expand_draws(graph) if target.has_numpy else graph,
    "convert_branches": lambda graph, _: convert_branches(graph),  # which gives the next its conditions
    "propagate_ranges": lambda graph, _: propagate_ranges(graph) if _has_checks(graph) else graph,
    "convert_checked_branches": lambda graph, _: convert_branches(graph),  # those that have lost their checks
    "hoist_step_products": lambda graph, _: hoist_step_products(graph),
    "transpose_columns": lambda graph, _: transpose_columns(graph),
    "block_products": block_products,
    "sparsify_updates": lambda graph, target: graph if target.is_gpu else sparsify_updates(graph),
    "split_scatters": lambda graph, target: graph if target.is_gpu else split_scatters(graph),
    "distribute_loops": lambda graph, target: graph if target.is_gpu else distribute_loops(graph),
}
LEGALIZE: dict[str, GraphPass] = {
    "check_shapes": lambda graph, _: check_shapes(graph),
    "without_complex": lambda graph, _: without_complex(graph),
    "for_gpu": lambda graph, target: for_gpu(graph) if target.is_gpu else graph,
}


def improve(graph: Graph, target: Target) -> Graph:
    """An optimized `graph` after the `GRAPH_PASSES`, which is still optimized."""
    given = graph
    for step, run in GRAPH_PASSES.items():
        if (changed := run(graph, target)) is not graph:
            graph = hooks.observe(step, remove_dead_code(simplify(remove_dead_code(changed))))
    return graph if graph is given else order_writes(graph)


def legalize(graph: Graph, target: Target) -> Graph:
    """An optimized `graph`, with only the dtypes and operations that `target` can run."""
    for step, run in LEGALIZE.items():
        changed = run(graph, target)
        if changed is not graph:
            graph = hooks.observe(step, changed)
    return graph


def _has_checks(graph: Graph) -> bool:
    return any(op.primitive is check for op in graph.walk())


def plan(graph: Graph, written: Sequence[int], target: Target, layouts: Mapping[int, Layout]) -> Program:
    """Plan a legal `graph`, whose last outputs go back into the parameters at the positions `written`.

    `layouts` has, by position, the layout of each constant that the caller will pass packed.
    """
    name, scheduler = graph.name, cuda if target.is_gpu else cpu

    lowered = lower(graph, written, is_cpu=not target.is_gpu)
    observe(name, "lower", _nests_of(lowered.steps), symbols_bound_by(lowered.steps), is_flat=False)

    if not target.is_gpu:
        pack_constants(lowered, layouts)
        lowered.steps = pack_invariants(lowered.steps, target)
        observe(name, "prepack", _nests_of(lowered.steps), symbols_bound_by(lowered.steps), is_flat=False)

    fused = fuse(lowered.steps, set(lowered.inputs), scheduler.FUSION_LIMITS)
    groups, outer = list[Group](leaves(fused)), symbols_bound_by(fused)
    observe(name, "fuse", map(_loops_of, groups), outer, is_flat=False)

    prepared = [scheduler.prepare(group.code, target) for group in groups]
    bodies = [body for of_group in prepared for body in of_group]
    observe(name, "prepare", bodies, outer, is_flat=False)

    passed = {*lowered.inputs, *lowered.outputs, *lowered.constants}
    escaping = passed | _between_bodies(bodies, fused)
    bodies = [shrink_buffers(body, escaping) for body in bodies]
    observe(name, "shrink_buffers", bodies, outer)

    uses = merge_kernels(bodies)
    observe(name, "merge_kernels", {id(use.body): use.body for use in uses}.values(), outer)

    kernels = _Kernels(lambda body, kernel_name: scheduler.schedule(body, target, f"{name}_{kernel_name}"), target)
    remaining = iter(uses)
    launches = [kernels.launches(itertools.islice(remaining, len(of_group))) for of_group in prepared]
    steps = _with_launches(fused, iter(launches))

    return _with_memory(graph, lowered, steps)


def _with_memory(graph: Graph, lowered: LoweredGraph, steps: list[Planned]) -> Program:
    """The program of `steps`, with a place for each buffer that the caller does not pass."""
    outputs, receipts = list(lowered.outputs), {}
    for n, (buffer, x) in enumerate(zip(lowered.outputs, graph.outputs)):
        if locals_in(x.shape):
            outputs[n] = Buffer(ArrayType(INT64, (1 + len(x.shape),)))
            receipts[outputs[n]] = Receipt(buffer, x.shape)
    passed, handed = {*lowered.inputs, *outputs, *lowered.constants}, [r.buffer for r in receipts.values()]
    # A buffer that a loop trades may have the memory of any other in that trade.
    traded = {buffer: list(control.rotation) for control in controls(steps) for buffer in control.rotation}
    lives = ([other for b in live for other in traded.get(b, [b])] for live in _buffers_used(steps))
    used = [[b for b in dict.fromkeys(live) if b not in passed] for live in lives] + [handed]
    in_blocks = {b for live in used for b in live if fixed_room(b.type.nbytes) is None}.union(handed)
    offsets, size = plan_arena([[b for b in live if b not in in_blocks] for live in used])
    blocks = plan_blocks([[b for b in live if b in in_blocks] for live in used])
    return Program(graph.name, lowered.inputs, outputs, lowered.constants, steps, offsets, size, blocks, receipts)


class Stages:
    """The back end's results for one optimized graph, each worked out when it is first asked for.

    The graph's last outputs go back into the parameters at the positions `written`.
    """

    def __init__(
        self, graph: Graph, written: Sequence[int], target: Target | None = None, is_timed: bool = False
    ) -> None:
        self.written, self.target, self.is_timed = written, target or host(), is_timed
        self.improved = improve(graph, self.target)
        self.graph = legalize(self.improved, self.target)
        self.layouts: dict[int, Layout] = {}  # of the constants that a library packs; set before asking for `program`

    def wanted_layouts(self) -> list[Layout | None]:
        """For each constant of `graph`, the packed layout that the program could take it in, if there is one."""
        return constant_layouts(lower(self.graph, self.written, is_cpu=True), self.target)

    @cached_property
    def program(self) -> Program:
        """The kernels, their launches and their memory."""
        enter_phase("planning kernels")
        return plan(self.graph, self.written, self.target, self.layouts)

    @cached_property
    def emitted(self) -> Emitted:
        """The LLVM IR."""
        if self.target.is_gpu:
            return Emitted(cuda_module.emit(self.program.kernels, self.target), 0)
        return emit(self.program, self.target, new_module(self.target), is_timed=self.is_timed)

    def loops(self) -> str:
        """The loop IR as text."""
        return format_program(self.program)

    def assembly(self) -> str:
        """The machine code as text, which for a GPU is PTX."""
        return (cuda_module.ptx if self.target.is_gpu else machine.assembly)(self.emitted.text, self.target)

    def object_files(self, threads: int) -> list[bytes]:
        """The machine code, in as many files as it pays to compile at once."""
        texts = split(self.emitted.module, min(threads, machine.MOST_WORKERS))
        enter_phase("generating machine code")
        return machine.object_files(texts, self.target)


def _nests_of(steps: Sequence[Step]) -> Iterator[Body]:
    for step in leaves(steps):
        if isinstance(step, Nest | TiledProduct):
            yield step.as_loops()


def _loops_of(group: Group) -> Body:
    return group.code.as_loops() if isinstance(group.code, TiledProduct) else group.code


def _between_bodies(bodies: Sequence[Body], fused: Sequence[Fused]) -> set[Buffer]:
    """The buffers that carry a value from one body to another, or into or out of a loop or branch."""
    users = collections.Counter(buffer for body in bodies for buffer in buffers_of(body))
    carried = {buffer for control in controls(fused) for buffer in control.buffers}
    return carried | {buffer for buffer, count in users.items() if count > 1}


def _with_launches(steps: Sequence[Fused], launches: Iterator[list[Launch]]) -> list[Planned]:
    """`steps`, in which each group has taken the next of `launches`."""
    planned: list[Planned] = []
    for step in steps:
        if isinstance(step, Control):
            bodies = [_with_launches(body, launches) for body in step.bodies]
            planned.append(dataclasses.replace(cast(Control[Planned], step), bodies=bodies))
        else:
            planned.append(ScheduledGroup(step, next(launches)))
    return planned


def _buffers_used(steps: Sequence[Planned]) -> Iterator[list[Buffer]]:
    """The buffers that each launch uses. Those of a loop count as used at both its ends, to live through it."""
    for step in steps:
        if isinstance(step, Control):
            yield step.buffers
            for body in step.bodies:
                yield from _buffers_used(body)
            yield step.buffers
        else:
            yield from (launch.buffers for launch in step.launches)


class _Kernels:
    """Schedules each distinct body once, and binds the kernels' parameters for each use of it."""

    def __init__(self, schedule: Callable[[Body, str], list[Body]], target: Target) -> None:
        self.schedule, self.target = schedule, target
        # Each kernel, with whether it applies. By identity, since bodies are slow to hash; the uses keep them.
        self.by_body: dict[int, list[tuple[Kernel, Size]]] = {}
        self.count = 0

    def launches(self, uses: Iterable[Use]) -> list[Launch]:
        """The launches of one group, given the use of each of its bodies."""
        return [launch for use in uses for launch in self.bind(use)]

    def bind(self, use: Use) -> Iterator[Launch]:
        if id(use.body) not in self.by_body:
            self.by_body[id(use.body)] = [
                (self.kernel(body), applies)
                for version, applies in ([(use.body, 1)] if self.target.is_gpu else versions(use.body))
                for body in self.schedule(version, f"kernel{self.count}")
            ]

        def actual(size: Size) -> Size:
            return substitute(defined(size), use.sizes)

        for kernel, applies in self.by_body[id(use.body)]:
            for b in kernel.buffers:
                if b not in use.buffers:  # one that the schedule added is new for each use
                    use.buffers[b] = Buffer(ArrayType(b.type.dtype, tuple(map(actual, b.type.shape))))
            buffers, sizes = [use.buffers[b] for b in kernel.buffers], [actual(s.size) for s in kernel.sizes]
            yield Launch(kernel, buffers, sizes, actual(kernel.tasks * applies), actual(kernel.scratch_bytes))

    def kernel(self, body: Body) -> Kernel:
        name = f"kernel{self.count}"
        self.count += 1
        buffers = [b for b in buffers_of(body) if b.space == "memory"]
        return Kernel(name, body, buffers, sorted(free_symbols(body), key=str))
