"""The text form of the loop IR. Buffers are named by their space (m for memory, l for local), and temporaries t0, t1...

A store that combines shows its primitive, as in `m1[i] add= t0`, and a reduction that has not started shows `from 0.0`.
"""

import collections
import os
from collections.abc import Iterator, Sequence

from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.loops import (
    Bind,
    Body,
    BreakUnless,
    Buffer,
    Call,
    Check,
    Compute,
    If,
    Index,
    Indirect,
    Load,
    Loop,
    Poll,
    Position,
    Prefetch,
    Scalar,
    Simple,
    Store,
    Temp,
)
from fusetrace.codegen.loop_ir.program import Kernel, Planned, Program, ScheduledGroup
from fusetrace.codegen.loop_ir.traversal import buffers_of
from fusetrace.ir.graph import Constant
from fusetrace.ir.printer import format_scalar
from fusetrace.ir.sizes import Size, atoms_of
from fusetrace.ir.types import dtype_name


def format_program(program: Program) -> str:
    """Each kernel's loops, and then the launches with the lines that they came from."""
    return "\n\n".join([*map(format_kernel, program.kernels), "\n".join(_launches(program))])


def format_kernel(kernel: Kernel) -> str:
    """One kernel's loops."""
    return "\n".join(_BodyPrinter(kernel.body).kernel(kernel))


def format_body(body: Body) -> str:
    """Statements at any stage before they are a kernel, after a line for each buffer."""
    printer = _BodyPrinter(body)
    declarations = [f"{b.space} {name}: {b.type}" for b, name in printer.buffers.items()]
    return "\n".join([*declarations, *printer.body(body, "")])


def _launches(program: Program) -> Iterator[str]:
    roles = {"in": program.inputs, "out": program.outputs, "const": program.constants}
    names = {buffer: f"{role}{n}" for role, buffers in roles.items() for n, buffer in enumerate(buffers)}
    header = ", ".join(f"{name}: {buffer.type}" for buffer, name in names.items())
    names |= {buffer: f"arena+{offset}" for buffer, offset in program.offsets.items()}
    names |= {buffer: f"block{number}" for buffer, number in program.blocks.items()}
    yield f"program {program.name}({header}), arena of {program.arena_bytes} bytes:"
    yield from _steps(program.steps, names, "  ")


def _steps(steps: Sequence[Planned], names: dict[Buffer, str], indent: str) -> Iterator[str]:
    for n, step in enumerate(steps):
        if isinstance(step, Control):
            if step.binds and step.scalar:
                yield f"{indent}bind {step.binds} = {names[step.scalar]}"
            for title, body in zip((_header(step, names), "else"), step.bodies):
                yield f"{indent}{title}:"
                yield from _steps(body, names, indent + "  ")
            continue
        yield f"{indent}# {_lines(step)}" + (f"; a new group because {step.group.reason}" if n else "")
        for launch in step.launches:
            arguments = [names[buffer] for buffer in launch.buffers] + [str(size) for size in launch.sizes]
            yield f"{indent}{launch.kernel.name}({', '.join(arguments)})"


def _header(control: Control[Planned], names: dict[Buffer, str]) -> str:
    if control.counter:
        return f"for {control.counter} < {control.extent}"
    assert control.scalar
    return f"{'while' if control.is_while else 'if'} {names[control.scalar]}"


def _lines(group: ScheduledGroup) -> str:
    lines = collections.defaultdict(list)
    for source in sorted({op.source for op in group.group.ops if op.source}):
        lines[os.path.basename(source.file)].append(str(source.line))
    return " ".join(f"{file}:{','.join(numbers)}" for file, numbers in lines.items()) or "copy"


class _BodyPrinter:
    """Names each buffer by its space and each temporary by a number, in order of first use."""

    def __init__(self, body: Body) -> None:
        self.buffers = {b: f"{b.space[0]}{n}" for n, b in enumerate(buffers_of(body))}
        self.temps: dict[Temp, str] = {}

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        params = [f"{self.buffers[b]}: {b.type}" for b in kernel.buffers] + [s.name for s in kernel.sizes]
        yield f"{kernel.name}({', '.join(params)}):"
        yield from (f"  {b.space} {name}: {b.type}" for b, name in self.buffers.items() if b.space != "memory")
        yield from self.body(kernel.body, "  ")

    def body(self, body: Body, indent: str) -> Iterator[str]:
        for s in body:
            if isinstance(s, Loop):
                mode = "" if s.mode in ("plain", "steps") else f"{s.mode} "
                widths = f" by {', '.join(map(str, s.widths))}" if s.mode in ("vector", "masked") else ""
                widths += ", overlapping" if s.overlaps else ""
                start = f" from {s.start}" if s.start != 0 else ""
                yield indent + (
                    "repeat:" if s.mode == "endless" else f"{mode}for {s.counter} < {s.extent}{start}{widths}:"
                )
                yield from self.body(s.body, indent + "  ")
            elif isinstance(s, If):
                yield f"{indent}if {self.scalar(s.condition)}:"
                yield from self.body(s.then, indent + "  ")
                if s.otherwise:
                    yield f"{indent}else:"
                    yield from self.body(s.otherwise, indent + "  ")
            else:
                yield indent + self.statement(s)

    def statement(self, s: Simple) -> str:
        match s:
            case Load():
                return f"{self.scalar(s.result)} = {self.element(s.buffer, s.at)}"
            case Position():
                return f"{self.scalar(s.result)} = {self.size(s.value)}"
            case Compute():
                converts = len(s.args) == 1 and s.args[0].dtype != s.result.dtype
                dtype = f":{dtype_name(s.result.dtype)}" if converts else ""
                return f"{self.scalar(s.result)} = {s.primitive}{dtype}({', '.join(map(self.scalar, s.args))})"
            case Store():
                start = "" if s.start is None else f" from {self.scalar(s.start)}"
                return f"{self.element(s.buffer, s.at)} {s.combine or ''}= {self.scalar(s.value)}{start}"
            case Check():
                return f"check {s.number}: {self.scalar(s.ok)} else {', '.join(map(self.scalar, s.details))}"
            case BreakUnless():
                return f"break unless {self.scalar(s.ok)}"
            case Bind():
                return f"bind {s.symbol} = {self.scalar(s.value)}"
            case Poll():
                return f"poll after {s.run_cost}"
            case Prefetch():
                return f"prefetch {'near ' if s.is_near else ''}{self.element(s.buffer, s.at)}"
            case Call():
                arguments = [f"&{self.element(*p)}" for p in s.pointers] + list(map(self.size, s.sizes))
                return f"{s.routine}({', '.join(arguments)})"

    def element(self, buffer: Buffer, at: Index) -> str:
        return f"{self.buffers[buffer]}[{', '.join(map(self.size, at))}]"

    def size(self, size: Size) -> str:
        text = str(size)
        for atom in atoms_of(size):
            if isinstance(atom, Indirect):
                text = text.replace(repr(atom), self.scalar(atom.temp))
        return text

    def scalar(self, scalar: Scalar) -> str:
        if isinstance(scalar, Constant):
            return format_scalar(scalar.array)
        return self.temps.setdefault(scalar, f"t{len(self.temps)}")
