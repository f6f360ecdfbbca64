"""Writes one kernel as an LLVM function for the GPU.

    kernel(*buffers, *sizes, scratch, status)

Any number of blocks does the whole of it, since each takes tasks in strides of the grid. The `status` is the two
words of a failed check, after which no kernel does anything.
"""

import functools
import math
import operator

from fusetrace.codegen.cuda.gemm import BARRIER
from fusetrace.codegen.llvm.abi import Status
from fusetrace.codegen.llvm.builder import I1, I32, I64, PTR, VOID, Function, Module, Val
from fusetrace.codegen.llvm.math.conversions import from_memory, memory_type, to_memory
from fusetrace.codegen.llvm.writer import Writer
from fusetrace.codegen.loop_ir.loops import Body, BreakUnless, Buffer, Check, Loop, Store, has_indirect
from fusetrace.codegen.loop_ir.program import Kernel
from fusetrace.codegen.loop_ir.traversal import buffers_of, contains
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import Size, bounds_of, terms_of


def write_kernel(module: Module, kernel: Kernel, target: Target, may_fail: bool) -> None:
    """Add `kernel` to `module`, for a program that has checks if it `may_fail`."""
    types = [*[PTR] * len(kernel.buffers), *[I64] * len(kernel.sizes), PTR, PTR]
    f = module.function(kernel.name, VOID, types, exported=True)
    f.header = f.header.replace("define ", "define ptx_kernel ")
    f.attributes = f'convergent "nvvm.maxntid"="{kernel.threads}"'
    _GpuWriter(f, kernel, target).write_all(may_fail)


class _GpuWriter(Writer):
    """The CPU's writer, with another entry, loops over threads, barriers and atomics."""

    def __init__(self, f: Function, kernel: Kernel, target: Target) -> None:
        super().__init__(f, kernel, target)
        self.is_team = kernel.split_tasks()[0][0].mode == "blocks"  # a task has a block, and not just one thread
        self.status = f.params[-1]
        self.thread = self.register("tid")
        self.in_threads = False  # whether a loop over threads is open
        self.threads_exit = 0  # the position of that loop among the open ones, by which a failed thread leaves it

    def write_all(self, may_fail: bool) -> None:
        """Write the whole kernel. Each worker, a block or a thread, takes tasks in strides of the grid."""
        f, (loops, body) = self.f, self.kernel.split_tasks()
        block, blocks, threads = self.register("ctaid"), self.register("nctaid"), self.kernel.threads
        worker, workers = (block, blocks) if self.is_team else (block * threads + self.thread, blocks * threads)
        self.bind_parameters()
        self.place_locals(f.params[-2].at(worker * self.memory.value(self.kernel.scratch_bytes)))
        assert self.kernel.tasks == 1 or not contains(body, Check), "another block's failure would split a team"
        if may_fail:
            self.stop_on_failure(together=self.is_team and contains(body, Check))
        extents = [self.memory.value(loop.extent) for loop in loops]
        tasks = functools.reduce(operator.mul, extents)
        with f.count(worker, tasks, workers) as task, self.memory.writing(self.pinned(body)):
            self.bind_counters(loops, extents, task)
            self.body(body)
        f.ret()

    def bind_counters(self, loops: list[Loop], extents: list[Val], task: Val) -> None:
        """Split a task's number into the counters of `loops`. Division is several times as fast in 32 bits."""
        word = I32 if math.prod(bounds_of(loop.extent)[1] for loop in loops) < 2**31 else I64
        rest = task.resize(word)
        for loop, extent in reversed(list(zip(loops, extents))):
            position = rest if loop is loops[0] else rest.binary("urem", extent.resize(word))
            self.memory.symbols[loop.counter] = position.resize(I64)
            rest = rest.binary("udiv", extent.resize(word))

    def register(self, name: str) -> Val:
        return self.f.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32).resize(I64)

    def bind_parameters(self) -> None:
        """LLVM would move accesses of a `noalias` buffer across barriers, so a block's written ones go without."""
        written = buffers_of(self.kernel.body, True)
        for n, (buffer, pointer) in enumerate(zip(self.kernel.buffers, self.f.params)):
            self.memory.pointers[buffer] = pointer
            if buffer not in written:
                self.f.promises[n] = "noalias readonly"
            elif not self.is_team:
                self.f.promises[n] = "noalias"
        self.memory.symbols |= zip(self.kernel.sizes, self.f.params[len(self.kernel.buffers) :])

    def place_locals(self, scratch: Val) -> None:
        super().place_locals(scratch)
        for buffer in buffers_of(self.kernel.body):
            if buffer.space in ("private", "shared"):
                self.memory.pointers[buffer] = self.allocate(buffer)

    def allocate(self, buffer: Buffer) -> Val:
        """The address of new room for `buffer`, on the thread's stack or in the block's shared memory."""
        array = f"[{max(1, int(buffer.type.size))} x {memory_type(buffer.type.dtype)}]"
        if buffer.space == "private":
            return self.f.do(PTR, f"alloca {array}, align 16")
        name = self.f.name(f"{self.kernel.name}_shared")
        self.f.module.define(name, f"internal addrspace(3) global {array} undef, align 16")
        return self.f.do(PTR, f"addrspacecast ptr addrspace(3) @{name} to ptr")

    def load(self, buffer: Buffer, at: Size) -> Val:
        if buffer.space != "shared":
            return super().load(buffer, at)
        # LLVM joins neighbouring loads only if it is told their alignment.
        dtype, type = buffer.type.dtype, memory_type(buffer.type.dtype)
        alignment = math.gcd(16, dtype.itemsize * math.gcd(*terms_of(at).values()))
        return from_memory(self.f.do(type, f"load {type}, {self.memory.pointer(buffer, at)}, align {alignment}"), dtype)

    def barrier(self) -> None:
        self.f.call(BARRIER, VOID, self.f.constant(I32, 0))

    def stop_on_failure(self, together: bool) -> None:
        """Threads that must agree all read the status before the first of them can fail anew."""
        has_failed = self.f.do(I64, f"load volatile i64, {self.status}, align 8").ne(Status.OK)
        if together:
            self.barrier()
        with self.f.when(has_failed, rarely=True):
            self.f.ret()

    def check(self, s: Check) -> None:
        failed = ~self.scalar(s.ok)
        with self.f.when(failed, rarely=True):
            for word, detail in enumerate(s.details, 1):
                self.status.at(word, I64).store(self.scalar(detail))
            self.status.store(self.memory.value(s.number + Status.FIRST_CHECK.value))
            if not self.is_team:
                self.f.ret()
        if self.is_team:  # the other threads are waiting at a barrier
            self.f.leave_if(failed, self.threads_exit)

    def loop(self, loop: Loop) -> None:
        if loop.mode == "threads":
            self.threads(loop)
        elif loop.mode in ("unrolled", "steps", "endless"):
            super().loop(loop)
        else:
            self.steps(loop, 0, loop.extent, 1)

    def pinned(self, body: Body) -> list[Buffer]:
        """All, since loops that may not run at all keep threads within the arrays. LLVM moves what is safe."""
        return buffers_of(body)

    def threads(self, loop: Loop) -> None:
        """Each thread runs its one iteration, if it has one, and then waits for the others.

        The body stands in an LLVM loop that runs once, so that a thread whose check fails has a way out to the barrier.
        """
        self.memory.symbols[loop.counter], self.in_threads = self.thread, True
        with self.f.forever():
            self.threads_exit = len(self.f.exits) - 1
            if loop.extent != self.kernel.threads:
                self.f.leave_if(self.thread >= self.memory.value(loop.extent))
            self.body(loop.body)
            self.f.leave_if(self.f.constant(I1, 1))
        self.in_threads = False
        self.barrier()
        if contains(loop.body, Check):
            self.stop_on_failure(together=True)

    def break_unless(self, s: BreakUnless) -> None:
        if self.is_team and not self.in_threads:  # no thread may write the condition while others still read it
            self.barrier()
        super().break_unless(s)

    def store(self, s: Store, value: Val) -> None:
        if s.combine and has_indirect(s.at[0]) and s.buffer.space != "private":
            self.combine_atomically(s, self.memory.pointer(s.buffer, s.at[0]), value)
            self.memory.touch(s.buffer)
        else:
            super().store(s, value)

    def combine_atomically(self, s: Store, pointer: Val, value: Val) -> None:
        """An atomic addition where the hardware has one, and else a compare-and-swap loop."""
        f, dtype = self.f, s.buffer.type.dtype
        order = 'syncscope("device") monotonic'
        if s.combine and s.combine.name == "add" and dtype.itemsize >= 4:
            f.do(value.type, f"atomicrmw {'fadd' if dtype.kind == 'f' else 'add'} {pointer}, {value} {order}")
            return
        type = memory_type(dtype)
        seen = f.variable(f.do(type, f"load volatile {type}, {pointer}, align {dtype.itemsize}").bitcast())
        with f.forever():
            old = seen.get()
            new = to_memory(self.combine(s, from_memory(old.bitcast(type), dtype), value), dtype).bitcast()
            pair = f.do(old.type, f"cmpxchg {pointer}, {old}, {new} {order} monotonic")
            seen.set(f.do(old.type, f"extractvalue {{{old.type}, i1}} {pair.text}, 0"))
            f.leave_if(seen.get().eq(old))
