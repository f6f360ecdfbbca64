"""A planned program as one LLVM module: its kernels, and the entry function that launches them.

The entry holds only the control flow between launches. Each straight run of launches is data, a table with one row for
each, which the runtime's `RUN_TABLE` walks. So a program of ten thousand launches is no more code than one of ten.

A row names its buffers and sizes as pairs `(slot, offset)`, which stand for `frame[slot] + offset`. The frame is an
array of words that the caller fills (see `llvm/abi.py`). The entry adds its blocks and derived sizes to its end.
"""

import array
import contextlib
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fusetrace.codegen.cpu.blocks import BLOCK_WORDS, clear, reserve
from fusetrace.codegen.cpu.timing import RUN_TIMED_TABLE, define_timed_table
from fusetrace.codegen.llvm import builder
from fusetrace.codegen.llvm.abi import PROGRAM, RUN_TABLE, Context, Row, Slot, Status
from fusetrace.codegen.llvm.addressing import Addressing
from fusetrace.codegen.llvm.builder import I8, I32, I64, PTR, VOID, Module, Val
from fusetrace.codegen.llvm.machine import SCALAR_CODE
from fusetrace.codegen.llvm.masking import MaskingWriter
from fusetrace.codegen.llvm.writer import buffer_addresses
from fusetrace.codegen.loop_ir.control import Control, leaves
from fusetrace.codegen.loop_ir.costs import LAUNCH_COST, run_cost
from fusetrace.codegen.loop_ir.loops import Buffer, changing_symbols
from fusetrace.codegen.loop_ir.program import Kernel, Launch, Planned, Program
from fusetrace.codegen.loop_ir.room import fixed_room
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import Size

_KERNEL_PARAMS = [PTR, PTR, I64, PTR]  # the frame, the arguments, the task and its scratch memory


class Emitted(NamedTuple):
    """An LLVM module, and how many words its entry adds to the frame for blocks and derived sizes."""

    module: Module
    spare_words: int

    @property
    def text(self) -> str:
        """The LLVM IR."""
        return str(self.module)


def new_module(target: Target) -> Module:
    """An empty module for programs."""
    bits = 8 * target.vector_bytes
    tuning = f' "tune-cpu"="{target.tuned_for}"' if target.tuned_for else ""
    return Module(f'noinline "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"{tuning}', target)


def emit(program: Program, target: Target, module: Module, prefix: str = "", is_timed: bool = False) -> Emitted:
    """Add `program` to `module`. Programs that share one have a `prefix` on their own names, and share the routines."""
    kernels = program.kernels
    for kernel in kernels:
        write_kernel(module, prefix + kernel.name, kernel, target)
    pointers = ", ".join(f"ptr @{prefix}{kernel.name}" for kernel in kernels)
    module.define(f"{prefix}kernels", f"private constant [{len(kernels)} x ptr] [{pointers}]")
    has_blocks = bool(program.blocks) or any(fixed_room(x.scratch_bytes) is None for x in program.launches)
    steps = prefix + ("run.steps" if has_blocks else PROGRAM)
    entry = _Entry(f := module.function(steps, I32, [PTR, PTR], exported=not has_blocks), program, has_blocks, prefix)
    if is_timed:
        define_timed_table(module)
        entry.timed = 0
    entry.steps(program.steps)
    entry.hand_over(program)
    f.ret(f.constant(I32, Status.OK))
    if has_blocks:
        _with_blocks(module.function(prefix + PROGRAM, I32, [PTR, PTR], exported=True), steps, entry.block_slots)
    return Emitted(module, entry.free_slot - entry.first_spare)


def _with_blocks(f: builder.Function, steps: str, slots: Sequence[int]) -> None:
    """The entry of a program that has blocks, which it frees however its steps end."""
    blocks = [f.params[1].at(slot, I64) for slot in slots]
    for block in blocks:
        clear(block)
    status = f.call(steps, I32, *f.params)
    for block in blocks:
        f.call("free", VOID, block.load(PTR))
    f.ret(status)


class _Entry:
    """Writes control flow as code, and each straight run of launches as a table."""

    def __init__(self, f: builder.Function, program: Program, has_blocks: bool, prefix: str) -> None:
        self.f, self.frame, self.prefix = f, f.params[1], prefix
        given = [*program.inputs, *program.outputs, *program.constants, *[s.size for s in program.sizes]]
        self.slots: dict[Hashable, int] = {item: slot for slot, item in enumerate(given, Slot.FIRST_BUFFER)}
        self.first_spare = self.free_slot = Slot.FIRST_BUFFER + len(given)
        self.offsets, self.sizes = program.offsets, Addressing(f, {})
        self.sizes.symbols = {s: self.frame.at(self.slots[s.size], I64).load(I64) for s in program.sizes}
        count = max(program.blocks.values(), default=-1) + 2 if has_blocks else 0  # the last is for scratch memory
        self.block_slots = range(self.free_slot, self.free_slot + BLOCK_WORDS * count, BLOCK_WORDS)
        self.free_slot = self.block_slots.stop
        self.timed: int | None = None  # in a timed program, how many launches have been written
        self.unreserved = set(program.blocks)
        self.slots |= {buffer: self.block_slots[number] for buffer, number in program.blocks.items()}
        if any(kernel.needs_context for kernel in program.kernels):
            self.frame.at(Slot.CONTEXT, I64).store(f.params[0])
        if any(kernel.fails_on_threads for kernel in program.kernels):
            self.frame.at(Slot.FAILURE, I64).store(f.constant(I64, 0))
        self.heads = {kernel: _row_head(n, kernel) for n, kernel in enumerate(program.kernels)}

    def add_slot(self, key: Hashable) -> None:
        self.slots[key] = self.free_slot
        self.free_slot += 1

    def steps(self, steps: Sequence[Planned]) -> None:
        for is_control, run in itertools.groupby(steps, lambda step: isinstance(step, Control)):
            if is_control:
                for control in run:
                    assert isinstance(control, Control)
                    self.control(control)
            else:
                self.launch_all([launch for group in leaves(run) for launch in group.launches])

    def control(self, control: Control[Planned]) -> None:
        f = self.f
        self.reserve(control.buffers)
        for buffer in control.rotation:  # each gets a slot of its own for its address
            slot, offset = self.place(buffer)
            self.add_slot(buffer)
            self.frame.at(self.slots[buffer], I64).store(self.frame.at(slot, I64).load(I64) + offset)
        if control.binds:
            self.sizes.symbols[control.binds] = self.scalar(control).load(I64)
        elif control.counter:
            with f.count(0, self.sizes.value(control.extent)) as step:
                self.sizes.symbols[control.counter] = step
                self.step(control)
        elif control.is_while:
            with f.forever():
                f.leave_if(~self.predicate(control))
                self.step(control)
                if not control.bodies[0]:  # it never ends, and must still be open to Ctrl-C
                    self.launch([])
        else:
            chosen = self.predicate(control)
            for condition, body in zip((chosen, ~chosen), control.bodies):
                with f.when(condition):
                    self.steps(body)

    def step(self, loop: Control[Planned]) -> None:
        self.steps(loop.bodies[0])
        addresses = [self.frame.at(self.slots[buffer], I64).load(I64) for buffer in loop.rotation.values()]
        for buffer, address in zip(loop.rotation, addresses):
            self.frame.at(self.slots[buffer], I64).store(address)

    def predicate(self, control: Control[Planned]) -> Val:
        return self.scalar(control).load(I8).ne(0)

    def scalar(self, control: Control[Planned]) -> Val:
        """The address of the value that `control` goes by."""
        assert control.scalar
        slot, offset = self.place(control.scalar)
        return self.frame.at(slot, I64).load(PTR).at(offset)

    def reserve(self, buffers: Sequence[Buffer]) -> None:
        """Give those `buffers` their blocks that are used here for the first time."""
        for buffer in buffers:
            if buffer in self.unreserved:
                self.unreserved.remove(buffer)
                factors = [self.sizes.value(size) for size in (*buffer.type.shape, buffer.type.dtype.itemsize)]
                reserve(self.frame, self.slots[buffer], factors)

    def reserve_scratch(self, nbytes: Size) -> None:
        """Replace the context's scratch memory, if that has less than `nbytes` for each thread."""
        context, slot, needed = self.f.params[0], self.block_slots[-1], self.sizes.value(nbytes)
        with self.f.when(needed > context.at(Context.SCRATCH_BYTES, I64).load(I64)):
            reserve(self.frame, slot, [needed, context.at(Context.THREADS, I64).load(I64)])
            context.at(Context.SCRATCH, I64).store(self.frame.at(slot, I64).load(PTR))
            context.at(Context.SCRATCH_BYTES, I64).store(needed)

    def hand_over(self, program: Program) -> None:
        """Fill in the receipts. Their blocks are now the caller's to free."""
        self.reserve([receipt.buffer for receipt in program.receipts.values()])
        for output, (buffer, shape) in program.receipts.items():
            words, block = self.frame.at(self.slots[output], I64).load(PTR), self.frame.at(self.slots[buffer], I64)
            for n, word in enumerate([block.load(I64), *map(self.sizes.value, shape)]):
                words.at(n, I64).store(word)
            clear(block)

    def launch_all(self, launches: Sequence[Launch]) -> None:
        """Run `launches`. One that needs memory reserved starts a table, since its block may be in use until then."""
        table: list[Launch] = []
        for launch in launches:
            needs_scratch = fixed_room(launch.scratch_bytes) is None
            if needs_scratch or not self.unreserved.isdisjoint(launch.buffers):
                if table:
                    self.launch(table)
                table = []
                self.reserve(launch.buffers)
                if needs_scratch:
                    self.reserve_scratch(launch.scratch_bytes)
            table.append(launch)
        self.launch(table)

    def launch(self, launches: Sequence[Launch]) -> None:
        """Run `launches` as one table, and return from the program if one of them fails."""
        f, words = self.f, array.array("q")
        for launch in launches:
            arguments = [*map(self.place, launch.buffers), *map(self.size, launch.sizes)]
            words.extend([Row.ARGUMENTS + 2 * len(arguments), *self.heads[launch.kernel], *self.size(launch.tasks)])
            words.extend(word for argument in arguments for word in argument)
        table = f.name(f"{self.prefix}launches")
        f.module.data(table, words.tobytes())
        call: list[Val | int] = [*f.params, f.symbol(f"{self.prefix}kernels"), f.symbol(table), len(launches)]
        if self.timed is None:
            status = f.call(RUN_TABLE, I32, *call)
        else:
            status, self.timed = f.call(RUN_TIMED_TABLE, I32, *call, self.timed), self.timed + len(launches)
        with f.when(status.ne(Status.OK), rarely=True):
            f.ret(status)

    def place(self, buffer: Buffer) -> tuple[int, int]:
        """The slot and the offset of a buffer's address."""
        if buffer in self.slots:
            return self.slots[buffer], 0
        offset = self.offsets[buffer]
        return (Slot.ARENA, offset) if isinstance(offset, int) else (self.computed(offset, Slot.ARENA), 0)

    def size(self, size: Size) -> tuple[int, int]:
        """The slot and the offset whose sum is `size`."""
        if isinstance(size, int):
            return Slot.ZERO, size
        return self.slots.get(size) or self.computed(size, Slot.ZERO), 0

    def computed(self, size: Size, base: Slot) -> int:
        """A slot that holds `size` plus the word in `base`: from here on if it changes, and else from the start."""
        is_new, changes = (size, base) not in self.slots, bool(changing_symbols(size))
        if is_new:
            self.add_slot((size, base))
        if is_new or changes:
            with contextlib.nullcontext() if changes else self.f.outermost():
                value = self.frame.at(base, I64).load(I64) + self.sizes.value(size)
                self.frame.at(self.slots[size, base], I64).store(value)
        return self.slots[size, base]


def _row_head(number: int, kernel: Kernel) -> list[int]:
    """What all rows for one kernel have in common: its number, and the run cost of one of its tasks."""
    return [number, min(run_cost(kernel.split_tasks()[1]), 2**40) + LAUNCH_COST]


def write_kernel(module: Module, name: str, kernel: Kernel, target: Target) -> None:
    """Add `kernel` to `module`."""
    f = module.function(name, I32, _KERNEL_PARAMS)
    if kernel.has_scalar_loops:  # for LLVM's own passes, which must know that no two buffers overlap
        outer, name = f, name + SCALAR_CODE
        f = module.function(name, I32, [*_KERNEL_PARAMS, *[PTR] * len(kernel.buffers)])
        f.promises = dict.fromkeys(range(len(_KERNEL_PARAMS) - 1, len(f.params)), "noalias")
        outer.ret(outer.call(name, I32, *outer.params, *buffer_addresses(outer, kernel)))
    MaskingWriter(f, kernel, target).write()
