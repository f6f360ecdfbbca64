"""Writes one kernel as an LLVM function, which runs one task. `abi.py` says how it is called.

A temporary becomes an SSA value. A vector loop is written once for each of its widths, and a value within it is a
vector only if it differs between the lanes. A reduction over such a loop keeps a total for each lane, and folds them
after it:

    vector for j < 20 by 8, 4:          total = <-0.0 x 8>
      t0 = m0[j]                  ->    for j in 0, 8:  total += load <8 x float> at m0 + j
      m1[0] add= t0                     total += (load <4 x float> at m0 + 16), padded with -0.0
                                        m1[0] += the lanes of total, added as a tree
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import assert_never

from fusetrace.codegen.llvm import builder
from fusetrace.codegen.llvm.abi import POLL_COST, Context, Slot, Status
from fusetrace.codegen.llvm.addressing import Addressing, VectorLanes
from fusetrace.codegen.llvm.builder import I1, I32, I64, PTR, VOID, Val, Variable
from fusetrace.codegen.llvm.carries import holdable
from fusetrace.codegen.llvm.math.arithmetic import compute
from fusetrace.codegen.llvm.math.conversions import register_type
from fusetrace.codegen.llvm.ufunc_loops import call_special
from fusetrace.codegen.loop_ir.loops import (
    Bind,
    Body,
    BreakUnless,
    Buffer,
    Call,
    Check,
    Compute,
    If,
    Load,
    Loop,
    Poll,
    Position,
    Prefetch,
    Scalar,
    Store,
    Temp,
)
from fusetrace.codegen.loop_ir.program import Kernel
from fusetrace.codegen.loop_ir.traversal import buffers_of, substitute_body
from fusetrace.codegen.target import Target
from fusetrace.ir.foreign.special import SpecialFunction
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops.reduction import identity
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Size, bounds_of, maximum, minimum, symbols_of
from fusetrace.ir.types import is_float


def buffer_addresses(f: builder.Function, kernel: Kernel) -> list[Val]:
    """Where the buffers of `kernel` are, within a function `f` that takes a kernel's parameters."""
    return [slot.load(PTR).at(offset) for slot, offset in (_argument(f, n) for n in range(len(kernel.buffers)))]


def _argument(f: builder.Function, n: int) -> tuple[Val, Val]:
    """Argument `n` of a launch, as the address of a word of the frame and the offset to add to that word."""
    frame, arguments = f.params[:2]
    slot, offset = (arguments.at(2 * n + part, I64).load(I64) for part in (0, 1))
    return frame.at(slot, I64), offset


class Writer:
    """Writes statements in order. `masking.py` adds masked loops, and the GPU's writer its own entry and loops."""

    def __init__(self, f: builder.Function, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.f = f
        self.temps: dict[Temp, Val] = {}
        self.memory = Addressing(self.f, self.temps)
        self.registers: dict[tuple[Buffer, Size], Val] = {}
        # The reductions of vector loops stay in registers, with one total for each lane. Each loop has its own, and
        # with a varying extent it has narrower ones for its last steps.
        self.totals: dict[tuple[Buffer, Size], tuple[Store, dict[tuple[int, int], Variable]]] = {}
        self.fresh_lanes: Val | None = None  # in a step that may overlap the one before it
        self.totals_depth: int | None = None  # around the outermost open loop that keeps such totals
        self.vector_loop: Loop | None = None
        self.budget: Variable | None = None  # the context's, while a kernel that polls runs

    def write(self) -> None:
        """Write the whole function: bind the parameters, find this task's counters, and run its body."""
        task, scratch, *pointers = self.f.params[2:]
        self.memory.pointers |= zip(self.kernel.buffers, pointers or buffer_addresses(self.f, self.kernel))
        for n, symbol in enumerate(self.kernel.sizes, len(self.kernel.buffers)):
            slot, offset = _argument(self.f, n)
            self.memory.symbols[symbol] = slot.load(I64) + offset
        self.place_locals(scratch)
        parallel, body = self.kernel.split_tasks()
        for loop in reversed(parallel):
            extent = self.memory.value(loop.extent)
            self.memory.symbols[loop.counter] = task if loop is parallel[0] else task.binary("urem", extent)
            task = task.binary("udiv", extent)
        if self.kernel.polls:  # the context's budget is for the caller's thread alone
            start = self.f.constant(I64, POLL_COST) if parallel else self.context(Context.BUDGET).load(I64)
            self.budget = self.f.variable(start)
        self.body(body)
        if self.budget and not parallel:
            self.context(Context.BUDGET).store(self.budget.get())
        self.f.ret(self.f.constant(I32, Status.OK))

    def place_locals(self, scratch: Val) -> None:
        """Give each local buffer an address: in the task's scratch memory, or on the stack if it is a scalar."""
        for buffer, nbytes in self.kernel.scratch.items():
            self.memory.pointers[buffer] = scratch
            scratch = scratch.at(self.memory.value(nbytes))
        for buffer in buffers_of(self.kernel.body):
            if buffer.space == "local" and buffer not in self.memory.pointers:
                self.memory.pointers[buffer] = self.f.stack(buffer.type.dtype.itemsize)

    def body(self, body: Body) -> None:
        for s in body:
            match s:
                case Load():
                    self.temps[s.result] = self.load(s.buffer, s.at[0])
                case Position():
                    value = self.memory.value(s.value, all_lanes=True)
                    self.temps[s.result] = value.resize(register_type(s.result.dtype))
                case Compute(primitive=SpecialFunction() as function):
                    self.temps[s.result] = call_special(function, [self.scalar(x) for x in s.args])
                case Compute():
                    args = [self.scalar(x) for x in s.args]
                    dtypes = s.args[-1].dtype, s.result.dtype
                    self.temps[s.result] = compute(s.primitive, args, *dtypes, self.target)
                case Store():
                    self.store(s, self.scalar(s.value))
                case Check():
                    self.check(s)
                case BreakUnless():
                    self.break_unless(s)
                case Bind():
                    self.memory.symbols[s.symbol] = self.scalar(s.value)
                case Poll():
                    self.poll(s)
                case Prefetch():
                    self.memory.prefetch(s.buffer, s.at[0], s.is_near)
                case Call():
                    self.call(s)
                case Loop():
                    self.loop(s)
                case If():
                    self.branch(s)
                case _:
                    assert_never(s)

    def scalar(self, x: Scalar) -> Val:
        if isinstance(x, Constant):
            return self.f.constant(register_type(x.dtype), x.array.item())
        return self.temps[x]

    def load(self, buffer: Buffer, at: Size) -> Val:
        return self.registers[buffer, at] if buffer.space == "register" else self.memory.load(buffer, at)

    def combine(self, s: Store, old: Val, value: Val) -> Val:
        assert s.combine is not None
        return compute(s.combine, [value, old], s.value.dtype, s.value.dtype, self.target)

    def store(self, s: Store, value: Val) -> None:
        if self.vector_loop and self.vector_loop.counter in s.over - symbols_of(s.at[0]):  # all lanes, one element
            self.add_to_total(s, value)
            return
        if s.combine:
            value = self.combine(s, self.load(s.buffer, s.at[0]), value)
        if s.buffer.space == "register":
            self.registers[s.buffer, s.at[0]] = value
        else:
            self.memory.store(s.buffer, s.at[0], value)

    def neutral(self, s: Store) -> Val:
        """The value that `s` can combine with any element without changing it."""
        assert s.combine is not None
        dtype = s.value.dtype
        is_float_sum = s.combine.name == "add" and is_float(dtype)  # LLVM can drop an added -0.0
        return self.scalar(Constant(-0.0 if is_float_sum else identity(s.combine.name, dtype), dtype))

    def add_to_total(self, s: Store, value: Val) -> None:
        """Combine `value` into the lanes' totals. A step narrower than the widest is padded with neutral lanes."""
        assert self.vector_loop and self.memory.lanes
        loop, depth, count = self.vector_loop, self.totals_depth, self.memory.lanes.width
        widest = loop.widths[0 if isinstance(loop.extent, int) or count == loop.widths[0] else 1]
        totals = self.totals.setdefault((s.buffer, s.at[0]), (s, {}))[1]
        if (id(loop), widest) not in totals:
            totals[id(loop), widest] = self.f.variable(self.neutral(s).spread(widest), depth)
        total, value = totals[id(loop), widest], value.spread(count)
        if self.fresh_lanes is not None:
            value = self.fresh_lanes.select(value, self.neutral(s))
        if count < widest:
            value = value.shuffle([min(n, count) for n in range(widest)], value.like(self.neutral(s)))
        total.set(self.combine(s, total.get(), value))

    def fold_lanes(self, s: Store, total: Val, left: int = 1) -> Val:
        """Combine the lanes as a tree, until at most so many are `left`."""
        while (count := total.type.lanes) > left:
            half = 1 << ((count - 1).bit_length() - 1)  # the largest power of two below `count`
            upper = total.shuffle([min(n, count) for n in range(half, 2 * half)], total.like(self.neutral(s)))
            total = self.combine(s, total.shuffle(range(half)), upper)
        return total

    def check(self, s: Check) -> None:
        with self.f.when(~self.scalar(s.ok), rarely=True):
            self.fail(self.memory.value(s.number + Status.FIRST_CHECK.value), list(map(self.scalar, s.details)))
        self.memory.checked_depth = self.f.depth

    def fail(self, status: Val, details: list[Val]) -> None:
        """Report `details` and return. Of several tasks that fail, the earliest keeps its report."""
        f, (frame, _, task, *_) = self.f, self.f.params
        self.memory.flush()
        is_first, failure = f.constant(I1, 1), frame.at(Slot.FAILURE, I64)
        if self.kernel.fails_on_threads:  # the slot is a spin lock too, which is taken by swapping in -1
            found = f.variable(task)
            with f.forever():
                found.set(f.do(I64, f"atomicrmw xchg {failure}, i64 -1 seq_cst"))
                f.leave_if(found.get().ne(-1))
            is_first = found.get().eq(0) | (task < found.get())
        with f.when(is_first):
            for slot, detail in enumerate(details, Slot.DETAIL):
                frame.at(slot, I64).store(detail)
        if self.kernel.fails_on_threads:
            f.do(VOID, f"store atomic {is_first.select(task + 1, found.get())}, {failure} seq_cst, align 8")
        f.ret(status.resize(I32))

    def context(self, field: int = 0) -> Val:
        """The address of the caller's context, or of the word of it that a `Context` names."""
        return self.f.params[0].at(Slot.CONTEXT, I64).load(PTR).at(field, I64)

    def poll(self, s: Poll) -> None:
        assert self.budget
        f, left = self.f, self.budget.get() - s.run_cost
        self.budget.set(left)
        with f.when(left < 0, rarely=True):
            self.budget.set(POLL_COST)
            status = f.call(self.context(Context.POLL_TASK).load(PTR), I32, self.context(), f.params[2])
            with f.when(status.ne(Status.OK)):
                f.ret(status)

    def break_unless(self, s: BreakUnless) -> None:
        self.f.leave_if(~self.scalar(s.ok))

    def call(self, s: Call) -> None:
        pointers = [self.memory.pointer(p.buffer, p.at[0]) for p in s.pointers]
        name = s.routine.define(self.f.module)
        threads = [self.context(Context.THREADS).load(I64)] if s.takes_threads else []
        status = self.f.call(name, self.f.module.results[name], *pointers, *map(self.memory.value, s.sizes), *threads)
        if status.type is not VOID:  # a routine that can fail
            with self.f.when(status.ne(Status.OK), rarely=True):
                self.f.ret(status)
        self.memory.touch(*[p.buffer for p in s.pointers[: s.writes]])

    def branch(self, s: If) -> None:
        """The builder hoists nothing out of a conditional, so a load stays behind the test that guards it."""
        self.f.either(self.scalar(s.condition), lambda: self.body(s.then), lambda: self.body(s.otherwise))

    def loop(self, loop: Loop) -> None:
        if bounds_of(loop.extent)[0] < 1 and (loop.mode == "steps" or locals_in(loop.extent)):
            # That its accesses are in bounds may have been proved from its not being empty.
            with self.f.when(self.memory.value(loop.extent) > 0):
                self.iterations(loop)
        else:
            self.iterations(loop)
        self.memory.checked_depth = min(self.memory.checked_depth, self.f.depth)

    def iterations(self, loop: Loop) -> None:
        if loop.mode == "unrolled":
            assert isinstance(loop.extent, int)
            for n in range(loop.extent):
                self.body(substitute_body(loop.body, {loop.counter: n}))
        elif loop.mode == "vector":
            with self.keeping_totals():
                self.vector(loop)
        elif loop.mode == "summing":
            with self.keeping_totals():
                self.one_by_one(loop)
        elif loop.role == "serial":
            with self.memory.holding(holdable(loop, self.target)):
                self.one_by_one(loop)
        else:
            self.one_by_one(loop)

    def one_by_one(self, loop: Loop) -> None:
        """Run all the iterations in order. The extent of an endless loop is only a guess, and must not end it."""
        self.steps(loop, loop.start, 2**63 - 1 if loop.mode == "endless" else loop.start + loop.extent, 1)

    def steps(self, loop: Loop, start: Size, stop: Size, width: int) -> None:
        """Run the iterations from `start` to `stop`, `width` at a time."""
        first = self.memory.value(start)
        if stop - start == width and loop.role != "serial":  # one step needs no loop, unless it may break
            self.memory.symbols[loop.counter] = first
            self.body(loop.body)
        elif stop != start:
            with self.f.count(first, self.memory.value(stop), width) as i, self.memory.writing(self.pinned(loop.body)):
                self.memory.symbols[loop.counter] = i
                self.body(loop.body)

    def pinned(self, body: Body) -> list[Buffer]:
        """The buffers whose loads must not move out of a loop around `body`."""
        return buffers_of(body, written=True)

    def vector(self, loop: Loop) -> None:
        """Each width takes as many whole steps as are left, and the last must finish the loop."""
        self.vector_loop = loop
        start: Size = 0
        for width in loop.widths:
            self.memory.lanes = VectorLanes(loop.counter, width)
            is_last = width == loop.widths[-1]
            stop = loop.extent if is_last else loop.extent - loop.extent % width
            if loop.overlaps and width == loop.widths[1]:
                stop = loop.extent * minimum(maximum(loop.extent - width + 1, 0), 1)  # all, if there is a whole vector
                self.overlapping_steps(loop, start, stop, width)
            else:
                stop = maximum(start, stop) if loop.overlaps else stop
                self.steps(loop, start, stop, width)
            start = stop
        self.vector_loop = self.memory.lanes = None

    def overlapping_steps(self, loop: Loop, start: Size, stop: Size, width: int) -> None:
        """Steps of which the last is moved back to end at `stop`. The lanes that it repeats add nothing to a total."""
        end = self.memory.value(stop)
        with self.f.count(self.memory.value(start), end, width) as i, self.memory.writing(self.pinned(loop.body)):
            self.memory.symbols[loop.counter] = first = i.intrinsic("smin", end - width)
            self.fresh_lanes = self.memory.lane_numbers(width).resize(I32) >= (i - first).resize(I32)
            self.body(loop.body)
            self.fresh_lanes = None

    @contextmanager
    def keeping_totals(self) -> Iterator[None]:
        """Around a loop whose reductions have a total for each lane. The outermost such loop folds them."""
        if self.totals_depth is not None:
            yield
            return
        self.totals_depth = self.f.depth
        yield
        self.totals_depth = None
        for s, totals in self.totals.values():
            narrowest = min(width for _, width in totals)
            left = 1 if narrowest & (narrowest - 1) else narrowest  # a power of two, at which they can all be joined
            parts = [self.fold_lanes(s, total.get(), left) for total in totals.values()]
            self.store(s, self.fold_lanes(s, functools.reduce(functools.partial(self.combine, s), parts)))
        self.totals.clear()
