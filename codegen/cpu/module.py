"""A planned program as one LLVM module: its kernels, and the entry that launches them."""

import array
from typing import NamedTuple

from fusetrace.codegen.costs import estimate, work
from fusetrace.codegen.cpu.abi import PROGRAM, RUN_TABLE, Row, Slot
from fusetrace.codegen.cpu.kernel import write_kernel
from fusetrace.codegen.llvm import I32, PTR, Module
from fusetrace.codegen.program import Function, Program
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import product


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
    module.data("launches", _launch_table(program))
    f = module.function(PROGRAM, I32, [PTR, PTR], exported=True)
    f.ret(f.call(RUN_TABLE, I32, *f.params, f.symbol("kernels"), f.symbol("launches"), len(program.launches)))
    return Emitted(str(module), scratch_bytes)


def _launch_table(program: Program) -> bytes:
    passed = [*program.inputs, *program.outputs, *program.constants]
    places = {buffer: (slot, 0) for slot, buffer in enumerate(passed, Slot.FIRST_BUFFER)}
    places |= {buffer: (Slot.ARENA, offset) for buffer, offset in program.offsets.items()}
    heads = {function: _row_head(n, function) for n, function in enumerate(program.functions)}
    words = array.array("q")
    for launch in program.launches:
        arguments = [places[buffer] for buffer in launch.buffers] + [(Slot.ZERO, estimate(n)) for n in launch.sizes]
        words.extend([Row.ARGUMENTS + 2 * len(arguments), *heads[launch.function]])
        words.extend(word for argument in arguments for word in argument)
    return words.tobytes()


def _row_head(number: int, function: Function) -> list[int]:
    parallel, body = function.split_tasks()
    return [number, min(work(body), 2**40), Slot.ZERO, estimate(product(loop.extent for loop in parallel))]
