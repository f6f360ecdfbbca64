"""Writes a masked loop: each lane runs one step, and a mask says which lanes are on the path that is being written.

    if c: A else: B            mask = outer & c;   if any(mask): A          a store changes only the lanes of the mask
                               mask = outer & ~c;  if any(mask): B

    repeat:                    repeat:
      A                          A
      break unless c             mask &= c;  break unless any(mask)

A condition that is the same in all lanes stays a plain branch. A check that fails ends its lane and the later ones.
The earlier ones go on, since Python would have got to an error of theirs first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusetrace.codegen.llvm import builder
from fusetrace.codegen.llvm.abi import Status
from fusetrace.codegen.llvm.addressing import VectorLanes
from fusetrace.codegen.llvm.builder import I1, I64, VOID, Type, Val, Variable
from fusetrace.codegen.llvm.math.conversions import from_memory, memory_type, register_type, to_memory
from fusetrace.codegen.llvm.writer import Writer
from fusetrace.codegen.loop_ir.loops import Body, BreakUnless, Buffer, Check, If, Loop, Store
from fusetrace.codegen.loop_ir.program import Kernel, is_scalar
from fusetrace.codegen.loop_ir.traversal import buffers_of, contains, same_level, walk
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import Size, minimum


class _Failure:
    """The earliest lane that has failed so far: the lanes before it, which are `alive`, and its report."""

    def __init__(self, every: Val, details: int) -> None:
        f = every.f
        self.alive, self.status = f.variable(every), f.variable(f.constant(I64, Status.OK))
        self.details = [f.variable(f.constant(I64, 0)) for _ in range(details)]


class MaskingWriter(Writer):
    """The CPU's writer. Outside of a masked loop it does what `Writer` does."""

    def __init__(self, f: builder.Function, kernel: Kernel, target: Target) -> None:
        super().__init__(f, kernel, target)
        self.width = 0  # of the open masked loop
        self.mask: Variable | None = None  # None while all lanes are known to be on this path
        self.failure: _Failure | None = None
        self.scalars: dict[Buffer, Variable] = {}  # the buffers of one element for each lane, as vectors in registers

    def iterations(self, loop: Loop) -> None:
        if loop.mode == "masked":
            self.masked(loop)
        elif not self.width or loop.mode == "unrolled":
            super().iterations(loop)
        elif self.failure or any(isinstance(s, BreakUnless) for s in same_level(loop.body)):
            with self.narrowed(self.active()):  # a mask of its own, so that the lanes that leave it go on after it
                self.one_by_one(loop)
        else:
            self.one_by_one(loop)

    def masked(self, loop: Loop) -> None:
        """Whole steps, which start with no mask, and then one in which the lanes past the end are idle."""
        f, (self.width,) = self.f, loop.widths
        self.memory.lanes = VectorLanes(loop.counter, self.width, is_masked=True)
        details = max([len(s.details) for s, _ in walk(loop.body) if isinstance(s, Check)], default=0)
        own = [b for b in buffers_of(loop.body) if b.space == "lanes" and is_scalar(b)]

        def step(first: Val) -> None:
            self.scalars = {b: f.variable(f.constant(register_type(b.type.dtype), 0).spread(self.width)) for b in own}
            self.memory.symbols[loop.counter] = first
            with self.memory.writing(self.pinned(loop.body)):
                self.lanes(loop.body, details)

        rest = loop.extent % self.width
        whole = self.memory.value(loop.start + loop.extent - rest)
        with f.count(self.memory.value(loop.start), whole, self.width) as first:
            step(first)
        if rest != 0:
            left = self.memory.value(minimum(rest, loop.extent))  # an extent may be negative
            self.for_lanes(self.memory.lane_numbers(self.width) < left, lambda: step(whole))
        self.width, self.memory.lanes, self.scalars = 0, None, {}

    def lanes(self, body: Body, details: int) -> None:
        """One step in each lane, and then the report of the earliest that failed."""
        self.failure = failure = _Failure(self.active(), details) if details else None
        self.body(body)
        self.failure = None
        if failure:
            with self.f.when(failure.status.get().ne(Status.OK), rarely=True):
                self.fail(failure.status.get(), [detail.get() for detail in failure.details])

    def active(self) -> Val:
        """The lanes that are on this path."""
        every = self.mask.get() if self.mask else self.f.constant(Type(I1.name, self.width), 1)
        return every & self.failure.alive.get() if self.failure else every

    @contextmanager
    def narrowed(self, mask: Val) -> Iterator[None]:
        """Around code for only these lanes."""
        outer, self.mask = self.mask, self.f.variable(mask)
        yield
        self.mask = outer

    def for_lanes(self, mask: Val, write: Callable[[], None]) -> None:
        """Write code that runs if any of these lanes needs it. So what is the same in all lanes needs no mask."""
        with self.f.when(mask.any()), self.narrowed(mask):
            write()

    def body(self, body: Body) -> None:
        """After a statement in which a lane may have failed, the rest runs only for those that are left."""
        if not (self.failure and contains(body, Check)):
            super().body(body)
            return
        end = 1 + next(n for n, s in enumerate(body) if contains([s], Check))
        super().body(body[:end])
        if isinstance(body[-1], BreakUnless):  # skipping it with no lane left would keep the loop going for ever
            self.f.leave_if(~self.active().any())
            self.body(body[end:])
        elif body[end:]:
            self.for_lanes(self.active(), lambda: self.body(body[end:]))

    def loop(self, loop: Loop) -> None:
        """A loop whose extent differs between the lanes runs for the longest, and each lane idles past its own."""
        extent = self.memory.value(loop.extent, all_lanes=True) if self.width else None
        if extent is None or extent.type.lanes == 1:
            super().loop(loop)
            return
        f, longest = self.f, _reduced("smax", self.active().select(extent, 0))
        with f.when(longest > 0), f.count(0, longest) as step, self.memory.writing(self.pinned(loop.body)):
            self.memory.symbols[loop.counter] = step
            mask = self.active() & (step < extent)
            f.leave_if(~mask.any())
            self.for_lanes(mask, lambda: self.body(loop.body))

    def steps(self, loop: Loop, start: Size, stop: Size, width: int) -> None:
        """A loop that holds a check also ends once no lane is left."""
        if not (self.failure and contains(loop.body, Check)):
            super().steps(loop, start, stop, width)
            return
        f = self.f
        with (
            f.count(self.memory.value(start), self.memory.value(stop)) as i,
            self.memory.writing(self.pinned(loop.body)),
        ):
            self.memory.symbols[loop.counter] = i
            self.body(loop.body)
            f.leave_if(~self.active().any())

    def branch(self, s: If) -> None:
        condition = self.scalar(s.condition)
        if condition.type.lanes == 1:
            super().branch(s)
            return
        for holds, side in ((condition, s.then), (~condition, s.otherwise)):
            if side:
                self.for_lanes(self.active() & holds, lambda: self.body(side))  # noqa: B023

    def break_unless(self, s: BreakUnless) -> None:
        if not self.width:
            super().break_unless(s)
            return
        assert self.mask
        self.mask.set(left := self.active() & self.scalar(s.ok))
        self.f.leave_if(~left.any())

    def check(self, s: Check) -> None:
        if not self.failure:
            super().check(s)
            return
        failing, numbers = self.active() & ~self.scalar(s.ok), self.memory.lane_numbers(self.width)
        with self.f.when(failing.any(), rarely=True):
            first = _reduced("smin", failing.select(numbers, self.width))
            self.failure.alive.set(numbers < first)
            self.failure.status.set(self.memory.value(s.number + Status.FIRST_CHECK.value))
            for variable, detail in zip(self.failure.details, s.details):
                value = self.scalar(detail).spread(self.width)
                variable.set(self.f.do(I64, f"extractelement {value}, {first}"))
        self.memory.checked_depth = self.f.depth

    def load(self, buffer: Buffer, at: Size) -> Val:
        if buffer in self.scalars:
            return self.scalars[buffer].get()
        if not self.needs_own_access(buffer, at):
            return super().load(buffer, at)
        pointer, element = self.neighbours(buffer, at), memory_type(buffer.type.dtype)
        if pointer is None:
            value = self.f.vector([self.memory.read(buffer, p, 1) for p in self.scattered(buffer, at)])
        elif buffer.space == "lanes":
            value = self.memory.read(buffer, pointer, self.width)
        else:
            zeros = self.f.constant(Type(element.name, self.width), 0)
            value = self.f.call(f"llvm.masked.load.{zeros.type.suffix}.p0", zeros.type, pointer, self.active(), zeros)
        return from_memory(value, buffer.type.dtype)

    def store(self, s: Store, value: Val) -> None:
        buffer, at = s.buffer, s.at[0]
        if not (buffer in self.scalars or self.needs_own_access(buffer, at)):
            super().store(s, value)
            return
        value = (self.combine(s, self.load(buffer, at), value) if s.combine else value).spread(self.width)
        if buffer in self.scalars:
            old = self.scalars[buffer]
            old.set(self.active().select(value, old.get()) if self.mask else value)
            return
        pointer, value = self.neighbours(buffer, at), to_memory(value, buffer.type.dtype)
        if pointer is None:
            spare = self.f.stack(8)  # where the other lanes write
            for n, own in enumerate(self.scattered(buffer, at)):
                (self.active().lane(n).select(own, spare) if self.mask else own).store(value.lane(n))
        elif not self.mask:
            pointer.store(value)
        elif buffer.space == "lanes":
            pointer.store(self.active().select(value, pointer.load(value.type)))
        else:
            self.f.call(f"llvm.masked.store.{value.type.suffix}.p0", VOID, value, pointer, self.active())
        self.memory.touch(buffer)

    def needs_own_access(self, buffer: Buffer, at: Size) -> bool:
        """Whether the plain writer's access would be wrong. An idle lane's index may lie outside the buffer."""
        if buffer.space in ("lanes", "register"):
            return buffer.space == "lanes"
        return self.mask is not None and self.memory.stride(at) != 0

    def neighbours(self, buffer: Buffer, at: Size) -> Val | None:
        """The address of the first lane's element, if the others follow it."""
        if buffer.space == "lanes":
            return self.memory.pointer(buffer, at * self.width) if self.memory.stride(at) == 0 else None
        return self.memory.pointer(buffer, at) if self.memory.stride(at) == 1 else None

    def scattered(self, buffer: Buffer, at: Size) -> list[Val]:
        """The address of each lane's element. That of an idle lane is the buffer's first."""
        offsets = self.memory.value(at, all_lanes=True).spread(self.width)
        if buffer.space == "lanes":
            offsets = offsets * self.width + self.memory.lane_numbers(self.width)
        offsets = self.active().select(offsets, 0) if self.mask else offsets
        element = memory_type(buffer.type.dtype)
        return [self.memory.pointers[buffer].at(offsets.lane(n), element) for n in range(self.width)]


def _reduced(operation: str, x: Val) -> Val:
    return x.f.call(f"llvm.vector.reduce.{operation}.{x.type.suffix}", I64, x)
