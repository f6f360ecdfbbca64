"""Programs with all that they need, as one object file: their weights, the pool, and an entry point for C for each.

    model(...)                      an exported function; the first call of any checks the CPU and counts the threads
      f0.run(...)                   checks the sizes, takes the arena, and lays out the frame
        f0.fusetrace_program(...)   the same code that the JIT runs

The library's own symbols have a dot in their names, so that no name that the user chooses can clash with them.
"""

import functools
import itertools
import operator
import os
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from fusetrace.codegen.cpu.module import emit, new_module
from fusetrace.codegen.llvm import machine
from fusetrace.codegen.llvm.abi import PROGRAM, Slot, Status
from fusetrace.codegen.llvm.addressing import Addressing
from fusetrace.codegen.llvm.builder import F64, I32, I64, PTR, VOID, Function, Module, Type, Val
from fusetrace.codegen.llvm.math.conversions import memory_type
from fusetrace.codegen.loop_ir.loops import ALIGNMENT
from fusetrace.codegen.pipeline import Stages
from fusetrace.codegen.target import Target
from fusetrace.ir.errors import InvalidValueError, TracingError
from fusetrace.ir.files.container import Data
from fusetrace.ir.foreign.base import what_needs_python
from fusetrace.ir.graph import Graph, Op
from fusetrace.ir.ops import checks
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.phases import enter_phase
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Atom, Binary, Size, Symbol, terms_of
from fusetrace.ir.types import LARGEST, Array, ArrayType
from fusetrace.ir.varying import magnitudes, solve
from fusetrace.runtime.library import linking, weights
from fusetrace.runtime.native import cpu_features, quota
from fusetrace.runtime.native.pool import MOST_THREADS, RESET_POOL, define_pool, new_context
from fusetrace.runtime.native.words import Words

_MOST_WEIGHTS = 2**31 - 2**26  # code reaches its data by 32-bit offsets
_MESSAGES = {
    Status.OK: "success",
    Status.NO_MEMORY: "cannot allocate memory for the intermediate arrays",
    Status.NO_ROOM: "an output has more elements than its capacity",
    Status.BAD_SIZE: "a size is negative, is too large, or breaks a condition in the header",
    Status.NO_WEIGHTS: "the weights file has not been loaded",
    Status.UNREADABLE_WEIGHTS: "the weights file is missing or cannot be read",
    Status.FOREIGN_WEIGHTS: "the file does not hold the weights of this library",
    Status.DAMAGED_WEIGHTS: "the weights file is cut short or corrupt",
}


class Interface(NamedTuple):
    """A C function. It takes the graph's inputs, its outputs, any parameters left over, and then `sizes`.

    An output whose shape depends on data is followed by its capacity, and by where to report that shape.
    """

    name: str
    graph: Graph
    by_value: Sequence[bool]  # for each input
    written: Sequence[int]
    sizes: Sequence[Size]
    conditions: Sequence[Size]


class _State(IntEnum):
    CLAIMED = 0
    THREADS = 1  # 0 until the library is set up, and negative if this CPU cannot run it
    BLOCK = 2  # the last call's memory, which saves the next one its page faults
    WEIGHTS = 3  # where their file is mapped, or 0
    SIZE = 4


class Library(NamedTuple):
    """The pieces of the object file, and of the weights file if there is one."""

    code: list[Array | bytes]
    weights: list[Array | bytes]


def build(
    name: str, interfaces: Sequence[Interface], target: Target, has_file: bool, describe: Callable[[list[Op]], bytes]
) -> Library:
    """Compile a library. `describe` gets its checks, in the order of their statuses.

    LLVM only reserves room for the weights, so its time does not depend on them.
    """
    programs = [Stages(interface.graph, interface.written, target) for interface in interfaces]
    for op in (op for stages in programs for op in stages.graph.walk()):
        if what := what_needs_python(op):
            message = f"a library needs only the C library, so it cannot call {what}."
            raise TracingError(f"{message} Compute it outside, and pass its result as an argument.", op.source)
    own_checks = [[op for op in stages.graph.walk() if op.primitive is checks.check] for stages in programs]
    all_checks = list(itertools.chain(*own_checks))
    inside = _starting_with(linking.preamble(describe(all_checks)))
    data = _starting_with(bytes(weights.HEADER_BYTES)) if has_file else inside
    offsets = weights.lay_out(programs, data)
    if inside.size > _MOST_WEIGHTS:
        advice = 'Keep them in a file beside it, with weights="model.bin" or --weights.'
        raise InvalidValueError(f"a library can hold 2 GB of weights, not {inside.size:,} bytes. {advice}")

    module, file = new_module(target), weights.as_file(data) if has_file else []
    for n, (interface, stages) in enumerate(zip(interfaces, programs)):
        spare_words = emit(stages.program, target, module, f"f{n}.").spare_words
        runner = _Runner(module.function(f"f{n}.run", I32, _c_types(interface)), stages, interface, spare_words)
        runner.write(f"f{n}.{PROGRAM}", offsets[n], has_file, sum(map(len, own_checks[:n])))
    define_pool(module, target)
    quota.define_cpu_quota(module)
    module.hide()
    _define_support(module, target, inside.size)

    def export(symbol: str, result: Type, params: Sequence[Type]) -> Function:
        if symbol in module.functions or symbol in module.declarations:
            raise InvalidValueError(f"the name {symbol!r} is taken by a part of the library. Choose another name=.")
        f = module.function(symbol, result, params, exported=True)
        f.attributes = cpu_features.baseline(target)  # so that it can say when the rest would not run on this CPU
        return f

    if has_file:
        load = export(f"{name}_load", I32, [PTR])
        weights.write_load(load, bytes(file[0]), _state(load).at(_State.WEIGHTS), target)
    _explain(export(f"{name}_error", PTR, [I32]), all_checks, target)
    for n, interface in enumerate(interfaces):
        _entry(export(interface.name, I32, _c_types(interface)), f"f{n}.run", target)
    enter_phase("generating machine code")
    code = machine.object_code(str(module), target)
    at = code.index(linking.MARK)
    return Library([code[:at], *inside.pieces, code[at + inside.size :]], file)


def _starting_with(start: bytes) -> Data:
    data = Data()
    data.pieces, data.size = [start], len(start)
    return data


def _c_types(interface: Interface) -> list[Type]:
    graph = interface.graph
    inputs = [memory_type(x.dtype) if flag else PTR for x, flag in zip(graph.params, interface.by_value)]
    results = graph.outputs[: len(graph.outputs) - len(interface.written)]
    outputs = [type for x in results for type in ([PTR, I64, PTR] if locals_in(x.shape) else [PTR])]
    return inputs + outputs + [PTR] * (len(graph.params) - len(inputs)) + [I64] * len(interface.sizes)


def _define_support(module: Module, target: Target, weight_bytes: int) -> None:
    mark, rest = f"[{len(linking.MARK)} x i8]", f"[{weight_bytes - len(linking.MARK)} x i8]"
    content = f'{{{mark} c"\\{linking.MARK.hex(chr(92))}", {rest} zeroinitializer}}'
    module.define("weights.", f"internal constant {{{mark}, {rest}}} {content}, align {ALIGNMENT}")
    # With the weights in a file, no code reads the description, and it must stay all the same.
    module.define("llvm.used", 'appending global [1 x ptr] [ptr @weights.], section "llvm.metadata"')
    module.define("state.", f"internal global [{_State.SIZE} x i64] zeroinitializer")
    _count_threads(module.function("count.threads", I64, []), target)
    _take(module.function("take.block", PTR, [I64]))


def _state(f: Function) -> Words:
    return Words(f.symbol("state."))


def _entry(f: Function, run: str, target: Target) -> None:
    """Sets the library up if this is the first call, and then calls `run`."""
    state = _state(f)
    with f.when(state.observe(_State.THREADS).eq(0), rarely=True):
        with f.when(state.exchange(_State.CLAIMED, 1).eq(0)):
            threads = f.variable(f.constant(I64, -1))
            with f.when(cpu_features.supports(f, target)):
                f.call(RESET_POOL, VOID)
                null = f.constant(PTR, 0)
                f.call("pthread_atfork", I32, null, null, f.symbol(RESET_POOL))
                threads.set(f.call("count.threads", I64))
            state.publish(_State.THREADS, threads.get())
        with f.forever():
            f.leave_if(state.observe(_State.THREADS).ne(0))
            f.call("sched_yield", I32)
    with f.when(state.observe(_State.THREADS) < 0, rarely=True):
        f.ret(f.constant(I32, Status.BAD_CPU))
    f.ret(f.call(run, I32, *f.params))


def _count_threads(f: Function, target: Target) -> None:
    setting = f.call("getenv", PTR, f.text("FUSETRACE_NUM_THREADS"))
    with f.when(setting.ne(0)), f.when((chosen := f.call("atol", I64, setting)) > 0):
        f.ret(chosen.intrinsic("smin", MOST_THREADS))
    most = f.call(quota.CPU_QUOTA, I64, f.text(quota.ROOT)).intrinsic("smin", MOST_THREADS)
    if "linux" in target.triple:
        mask, words = Words(f.stack(128)), range(16)
        with f.when(f.call("sched_getaffinity", I32, f.constant(I32, 0), 128, mask.address).eq(0)):
            usable = functools.reduce(operator.add, [mask.get(n).intrinsic("ctpop") for n in words])
            f.ret(usable.intrinsic("smin", most))
    online = f.call("sysconf", I64, f.constant(I32, 84 if "linux" in target.triple else 58))  # _SC_NPROCESSORS_ONLN
    f.ret(online.intrinsic("smax", 1).intrinsic("smin", most))


def _take(f: Function) -> None:
    """A block with room for this many bytes after its first line, which holds that number; or null."""
    (size,), slot = f.params, f.stack(8)
    block = _state(f).exchange(_State.BLOCK, 0).cast("inttoptr", PTR)
    with f.when(block.ne(0)), f.when(block.load(I64) >= size):
        f.ret(block)
    f.call("free", VOID, block)
    with f.when(f.call("posix_memalign", I32, slot, ALIGNMENT, size + ALIGNMENT).ne(0)):
        f.ret(f.constant(PTR, 0))
    slot.load(PTR).store(size)
    f.ret(slot.load(PTR))


def _explain(f: Function, all_checks: Sequence[Op], target: Target) -> None:
    """The function from a status to its message."""
    messages: dict[int, str] = {**_MESSAGES, Status.BAD_CPU: f"this CPU lacks the features of {target.cpu}"}  # type: ignore[dict-item]
    for status, op in enumerate(all_checks, Status.FIRST_CHECK):
        place = f" ({os.path.basename(op.source.file)}:{op.source.line})" if op.source else ""
        messages[status] = CheckParams.of(op).message.replace("={}", "").replace(" {}", "") + place
    for status, message in messages.items():
        with f.when(f.params[0].eq(status)):
            f.ret(f.text(message))
    f.ret(f.text("unknown status"))


class _Handed(NamedTuple):
    """A result whose shape depends on data, and the parameters that the caller passes for it."""

    type: ArrayType
    receipt: Words
    room: Val
    capacity: Val
    shape: Words


class _Runner:
    """Checks the sizes, lays out the frame and the arena, and runs the program."""

    def __init__(self, f: Function, stages: Stages, interface: Interface, spare_words: int) -> None:
        self.f, self.stages, self.interface, self.spare_words = f, stages, interface, spare_words
        self.sizes = Addressing(f, {})
        self.handed: list[_Handed] = []

    def write(self, name: str, offsets: Sequence[int], has_file: bool, earlier_checks: int) -> None:
        """Call the program of this `name`. The statuses of its checks follow those of the programs before it."""
        f, program = self.f, self.stages.program
        start = _state(f).observe(_State.WEIGHTS).cast("inttoptr", PTR) if has_file else f.symbol("weights.")
        self.refuse(start.eq(0), Status.NO_WEIGHTS)
        self.bind_sizes(f.params[len(f.params) - len(self.interface.sizes) :])
        threads, arena_bytes = _state(f).observe(_State.THREADS), self.sizes.value(program.arena_bytes)
        scratch = functools.reduce(lambda a, b: a.intrinsic("smax", b), map(self.sizes.value, program.scratch_needs))
        block = f.call("take.block", PTR, arena_bytes + threads * scratch)
        self.refuse(block.eq(0), Status.NO_MEMORY)
        arena = block.at(ALIGNMENT)
        context = new_context(threads, arena.at(arena_bytes), scratch)
        status = f.call(name, I32, context.address, self.frame(list(map(start.at, offsets)), arena))
        status = (status >= Status.FIRST_CHECK).select(status + earlier_checks, status)
        displaced = _state(f).exchange(_State.BLOCK, block.cast("ptrtoint", I64))
        f.call("free", VOID, displaced.cast("inttoptr", PTR))
        f.ret(self.deliver(status))

    def deliver(self, status: Val) -> Val:
        """Copy out the results that the program allocated, and free them. Gives the status of the whole call."""
        f, outcome = self.f, self.f.variable(status)
        with f.when(status.eq(Status.OK)):
            for type, receipt, room, capacity, reported in self.handed:
                block, shape = receipt.get(0).cast("inttoptr", PTR), [receipt.get(1 + n) for n in range(type.ndim)]
                for axis, size in enumerate(shape):
                    reported.set(axis, size)
                count = functools.reduce(operator.mul, shape)
                with f.when(count <= capacity):
                    f.call("memcpy", PTR, room, block, count * type.dtype.itemsize)
                outcome.set((count > capacity).select(f.constant(I32, Status.NO_ROOM), outcome.get()))
                f.call("free", VOID, block)
        return outcome.get()

    def frame(self, constants: Sequence[Val], arena: Val) -> Val:
        f, program, count = self.f, self.stages.program, len(self.interface.by_value)
        inputs = [self.spilled(x) if flag else x for x, flag in zip(f.params, self.interface.by_value)]
        rest, outputs = iter(f.params[count:]), []
        for x, buffer in zip(self.interface.graph.outputs, program.outputs):
            outputs.append(room := next(rest))
            if buffer in program.receipts:
                outputs[-1] = f.stack(8 * (1 + len(program.receipts[buffer].shape)))
                self.handed.append(_Handed(x.type, Words(outputs[-1]), room, next(rest), Words(next(rest))))
        inputs += itertools.islice(rest, len(program.inputs) - count)
        words = [*inputs, *outputs, *constants]
        words += [self.sizes.symbols[symbol] for symbol in program.sizes]
        frame = Words(f.stack(8 * (Slot.FIRST_BUFFER + len(words) + self.spare_words)))
        frame.set(Slot.ZERO, 0)
        frame.set(Slot.ARENA, arena)
        for slot, word in enumerate(words, Slot.FIRST_BUFFER):
            frame.set(slot, word)
        return frame.address

    def spilled(self, value: Val) -> Val:
        """The address of a copy of a scalar, since a program takes all its inputs by pointer."""
        slot = self.f.stack(8)
        slot.store(value)
        return slot

    def refuse(self, condition: Val, status: Status = Status.BAD_SIZE) -> None:
        with self.f.when(condition, rarely=True):
            self.f.ret(self.f.constant(I32, status))

    def bind_sizes(self, given: Sequence[Val]) -> None:
        """Solve for the symbols from the sizes that the caller passes, and refuse those that break a condition."""
        wanted, sizes = self.interface.sizes, self.sizes
        passed = [Symbol("passed") for _ in wanted]
        sizes.symbols |= zip(passed, given)
        for value in given:
            self.refuse((value < 0) | (value > LARGEST))
        for symbol, size in solve(wanted, [symbol.size for symbol in passed]).items():
            sizes.symbols[symbol] = value = sizes.value(size)
            self.refuse((value < symbol.bounds[0]) | (value > min(symbol.bounds[1], LARGEST)))
        for size in [*magnitudes(self.stages.graph), *wanted, *self.interface.conditions]:
            self.refuse(self.magnitude(size) > LARGEST)  # so that nothing below overflows
        for size, value in zip(wanted, given):
            self.refuse(sizes.value(size).ne(value))
        for condition in self.interface.conditions:
            self.refuse(sizes.value(condition) < 0)

    def magnitude(self, size: Size) -> Val:
        """A bound on every step of working out `size`, as a float."""

        def of_atom(atom: Atom) -> Val:
            if isinstance(atom, Binary):
                return self.magnitude(atom.a) + self.magnitude(atom.b)
            assert isinstance(atom, Symbol)
            return self.sizes.symbols[atom].cast("sitofp", F64)

        terms = [
            functools.reduce(operator.mul, map(of_atom, factors), self.f.constant(F64, float(abs(coefficient))))
            for factors, coefficient in terms_of(size).items()
        ]
        return functools.reduce(operator.add, terms, self.f.constant(F64, 0.0))
