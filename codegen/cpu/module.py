"""A planned program as one LLVM module: its kernels, and the entry that launches them."""

import array
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusetrace.codegen import llvm
from fusetrace.codegen.blocks import Control, leaves
from fusetrace.codegen.costs import LAUNCH_WORK, estimate, work
from fusetrace.codegen.cpu.abi import PROGRAM, RUN_TABLE, Row, Slot, Status
from fusetrace.codegen.cpu.kernel import write_kernel
from fusetrace.codegen.llvm import I8, I32, I64, PTR, Module, Val
from fusetrace.codegen.program import Function, Launch, Planned, Program
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import Size


class Emitted(NamedTuple):
    """The text of a module, and the scratch memory that each thread needs to run it."""

    text: str
    scratch_bytes: int


def emit(program: Program, target: Target) -> Emitted:
    """The LLVM IR of `program`."""
    bits = 8 * target.vector_bytes
    module = Module(f'noinline "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"')
    functions = program.functions
    scratch_bytes = max((write_kernel(module, function, target) for function in functions), default=0)
    pointers = ", ".join(f"ptr @{function.name}" for function in functions)
    module.define("kernels", f"private constant [{len(functions)} x ptr] [{pointers}]")
    entry = module.function(PROGRAM, I32, [PTR, PTR], exported=True)
    _Entry(entry, program).steps(program.steps)
    entry.ret(entry.constant(I32, Status.OK))
    return Emitted(str(module), scratch_bytes)


class _Entry:
    """Writes control flow as code, and each straight run of launches as a table."""

    def __init__(self, f: llvm.Function, program: Program) -> None:
        self.f, self.frame = f, f.params[1]
        slots = enumerate([*program.inputs, *program.outputs, *program.constants, *program.counters], Slot.FIRST_BUFFER)
        self.places: dict[object, tuple[int, int]] = {held: (slot, 0) for slot, held in slots}
        self.places |= {buffer: (Slot.ARENA, offset) for buffer, offset in program.offsets.items()}
        self.heads = {function: _row_head(n, function) for n, function in enumerate(program.functions)}

    def steps(self, steps: Sequence[Planned]) -> None:
        for is_control, run in itertools.groupby(steps, lambda step: isinstance(step, Control)):
            if is_control:
                for control in run:
                    assert isinstance(control, Control)
                    self.control(control)
            else:
                self.launch([launch for kernel in leaves(run) for launch in kernel.launches])

    def control(self, control: Control[Planned]) -> None:
        f = self.f
        if control.counter:
            with f.count(0, estimate(control.counter.limit)) as step:
                self.frame.at(self.places[control.counter][0], I64).store(step)
                self.steps(control.bodies[0])
        elif control.is_while:
            with f.forever():
                f.leave_if(~self.predicate(control))
                self.steps(control.bodies[0])
                if not control.bodies[0]:  # it never ends, and must still be open to Ctrl-C
                    self.launch([])
        else:
            chosen = self.predicate(control)
            for condition, body in zip((chosen, ~chosen), control.bodies):
                with f.when(condition):
                    self.steps(body)

    def predicate(self, control: Control[Planned]) -> Val:
        slot, offset = self.places[control.predicate]
        return self.frame.at(slot, I64).load(PTR).at(offset).load(I8).ne(0)

    def launch(self, launches: Sequence[Launch]) -> None:
        f, words = self.f, array.array("q")
        for launch in launches:
            arguments = [self.places[buffer] for buffer in launch.buffers] + list(map(self.size, launch.sizes))
            words.extend([Row.ARGUMENTS + 2 * len(arguments), *self.heads[launch.function], *self.size(launch.tasks)])
            words.extend(word for argument in arguments for word in argument)
        f.module.data(table := f.name("launches"), words.tobytes())
        status = f.call(RUN_TABLE, I32, *f.params, f.symbol("kernels"), f.symbol(table), len(launches))
        with f.when(status.ne(Status.OK), rarely=True):
            f.ret(status)

    def size(self, size: Size) -> tuple[int, int]:
        if isinstance(size, int):
            return Slot.ZERO, size
        (counter,) = size.symbols
        return self.places[counter]


def _row_head(number: int, function: Function) -> list[int]:
    return [number, min(work(function.split_tasks()[1]), 2**40) + LAUNCH_WORK]
