"""Indices as LLVM values, and the loads and stores of one or many lanes through them.

The stride of an index along the vector loop decides the instructions:

| Stride                  | Load                              | Store                        |
|-------------------------|-----------------------------------|------------------------------|
| 0                       | one scalar                        | one scalar                   |
| 1 or -1                 | one vector, reversed if need be   | the same                     |
| up to 4, either way     | one longer vector, and a shuffle  | lane by lane                 |
| wraps (see `wraps.py`)  | two vectors, and a blend          | one vector within a row      |
| any other               | lane by lane                      | lane by lane                 |

A load counts as a pure instruction of the buffer's *version*, which each store advances. So a repeated load is written
once, and an invariant one moves out to the innermost loop that writes its buffer. It moves out of a loop that may run
no times too, but never out of a branch, or in front of a check.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from fusetrace.codegen.llvm.builder import I32, I64, VOID, Function, Type, Val
from fusetrace.codegen.llvm.carries import CarriedBuffer, Run
from fusetrace.codegen.llvm.math.conversions import from_memory, memory_type, to_memory
from fusetrace.codegen.llvm.wraps import Wrap, find_wrap
from fusetrace.codegen.loop_ir.loops import ALIGNMENT, Buffer, Counter, Indirect, Temp
from fusetrace.ir.sizes import (
    Atom,
    Binary,
    Size,
    Symbol,
    atoms_of,
    bounds_of,
    stride_of,
    substitute,
    symbols_of,
    terms_of,
)

_LONGEST_SHUFFLED_STRIDE = 4


class VectorLanes(NamedTuple):
    """The iterations of a vector loop that run together."""

    counter: Counter
    width: int
    is_masked: bool = False


def _load_text(type: Type, pointer: Val) -> str:
    return f"load {type}, {pointer}, align {type.bits // 8}"


def prefetch(pointer: Val, is_near: bool) -> None:
    """Ask for a cache line, in the first-level cache if it `is_near` and else in the second."""
    hints = [pointer.f.constant(I32, n) for n in (0, 3 if is_near else 2, 1)]  # for reading, its locality, as data
    pointer.f.call("llvm.prefetch.p0", VOID, pointer, *hints)


class Addressing:
    """Knows the value of every symbol, and which earlier loads still hold."""

    def __init__(self, f: Function, temps: Mapping[Temp, Val]) -> None:
        self.f, self.temps = f, temps
        self.symbols: dict[Symbol, Val] = {}
        self.pointers: dict[Buffer, Val] = {}
        self.lanes: VectorLanes | None = None
        self.checked_depth = 0  # of the innermost open scope that has had a check
        self._held: dict[Buffer, CarriedBuffer] = {}
        self._floors: dict[Buffer, int] = {}  # the innermost open loop that writes each buffer
        self._versions: dict[Buffer, int] = collections.defaultdict(int)

    @contextmanager
    def writing(self, buffers: list[Buffer]) -> Iterator[None]:
        """Around the body of a loop that writes `buffers`: their loads stay within it, and earlier ones are stale."""
        outer = self._floors
        self._floors = outer | dict.fromkeys(buffers, self.f.depth)
        self.touch(*buffers)
        yield
        self._floors = outer

    @contextmanager
    def holding(self, runs: Mapping[Buffer, set[Run]]) -> Iterator[None]:
        """Around a loop that has these buffers in registers."""
        held = {b: CarriedBuffer(b, self.pointers[b], runs[b]) for b in runs if b not in self._held}
        outer, self._held = self._held, self._held | held
        yield
        self._held = outer
        for buffer, variables in held.items():
            variables.release()
            self.touch(buffer)

    def flush(self) -> None:
        """Store the caller's buffers that are in registers, on a path that leaves the kernel early."""
        for buffer, variables in self._held.items():
            if buffer.space == "memory":
                variables.release()

    def touch(self, *buffers: Buffer) -> None:
        """Forget what was loaded from `buffers`."""
        for buffer in buffers:
            self._versions[buffer] += 1

    def value(self, size: Size, all_lanes: bool = False) -> Val:
        """`size` in the first lane, or in each if it differs between them."""
        return functools.reduce(operator.add, self._terms(size, all_lanes) or [self.f.constant(I64, 0)])

    def pointer(self, buffer: Buffer, at: Size) -> Val:
        """The address of an element in the first lane. Its slow-changing terms are added first."""
        element = memory_type(buffer.type.dtype)
        return functools.reduce(lambda p, term: p.at(term, element), self._terms(at, False), self.pointers[buffer])

    def stride(self, at: Size) -> Size | None:
        """How far apart the lanes' elements are, or None if they are scattered."""
        if not self.lanes or self.lanes.width == 1:
            return 0
        return None if self.lanes.is_masked and self._comes_from_lanes(at) else stride_of(at, self.lanes.counter)

    def _comes_from_lanes(self, at: Size) -> bool:
        """In a masked loop, a bound symbol or a loaded index may differ between lanes without naming the counter."""
        atoms = [atom for atom in atoms_of(at) if not isinstance(atom, Binary)]
        return any(self._atom(atom, all_lanes=False).type.lanes > 1 for atom in atoms)

    def _wrap(self, at: Size, longest_stride: int) -> Wrap | None:
        return find_wrap(at, self.lanes.counter, longest_stride) if self.lanes and not self.lanes.is_masked else None

    def load(self, buffer: Buffer, at: Size) -> Val:
        """The element in each lane; a scalar if all lanes read the same."""
        stride, count = self.stride(at), self.lanes.width if self.lanes else 1
        if buffer in self._held:
            value = self._held[buffer].read(self._known(at), count if stride else 1)
        elif stride == 0:
            value = self.read(buffer, self.pointer(buffer, at), 1)
        elif isinstance(stride, int) and abs(stride) <= _LONGEST_SHUFFLED_STRIDE:
            value = self._read_strided(buffer, at, stride, count)
        elif wrap := self._wrap(at, _LONGEST_SHUFFLED_STRIDE):
            value = self.f.joined([self._read_wrapped(buffer, at, wrap, part) for part in wrap.parts(count)])
        else:
            value = self.f.vector([self.read(buffer, p, 1) for p in self._lane_pointers(buffer, at)])
        return from_memory(value, buffer.type.dtype)

    def store(self, buffer: Buffer, at: Size, value: Val) -> None:
        """Write the element in each lane."""
        stride, count = self.stride(at), self.lanes.width if self.lanes else 1
        value = to_memory(value, buffer.type.dtype)
        if buffer in self._held:
            self._held[buffer].write(self._known(at), value.spread(count))
            return
        if stride in (0, 1):
            value = value.spread(count)
            self.pointer(buffer, at).store(value)
        elif stride == -1:
            self.pointer(buffer, at - (count - 1)).store(value.spread(count).shuffle(range(count)[::-1]))
        elif wrap := self._wrap(at, 1):
            for part in wrap.parts(count):
                self._write_wrapped(buffer, at, wrap, part, value.spread(count).shuffle(part))
        else:
            for n, pointer in enumerate(self._lane_pointers(buffer, at)):
                pointer.store(value.lane(n))
        self.touch(buffer)
        if stride in (0, 1):  # reading it back needs no load
            text = _load_text(value.type, self.pointer(buffer, at))
            self.f.remember((text, self._versions[buffer]), Val(self.f, value.type, value.text, self.f.depth))

    def prefetch(self, buffer: Buffer, at: Size, is_near: bool) -> None:
        """Ask for the cache lines that the lanes' elements are in."""
        nbytes = buffer.type.dtype.itemsize * (self.lanes.width if self.lanes else 1)
        for offset in range(0, nbytes, ALIGNMENT):
            prefetch(self.pointer(buffer, at).at(offset), is_near)

    def read(self, buffer: Buffer, pointer: Val, count: int) -> Val:
        """`count` neighbouring elements of `buffer`, in the type that they have in memory."""
        type = Type(memory_type(buffer.type.dtype).name, count)
        text = _load_text(type, pointer)
        floor = max(self._floors.get(buffer, 0), min(self.checked_depth, self.f.depth))
        return self.f.pure(type, text, pointer, floor=floor, version=self._versions[buffer])

    def _read_strided(self, buffer: Buffer, at: Size, stride: int, count: int) -> Val:
        lowest = min(0, (count - 1) * stride)
        value = self.read(buffer, self.pointer(buffer, at + lowest), (count - 1) * abs(stride) + 1)
        return value if stride == 1 else value.shuffle([n * stride - lowest for n in range(count)])

    def _read_wrapped(self, buffer: Buffer, at: Size, wrap: Wrap, part: range) -> Val:
        """The lanes of `part` as the end of one row and the start of the next, which is two loads and a blend."""
        first, last = wrap.in_lane(at, part[0]), wrap.in_lane(at, part[-1])
        span, steps = (len(part) - 1) * wrap.stride, self.lane_numbers(len(part))
        in_first_row = steps.resize(I32) < self.value(wrap.in_lane(wrap.rest_of_row, part[0])).resize(I32)
        ascends = self.value(last - first) >= span  # so both loads lie between two elements that exist
        pointers = self.pointer(buffer, first), self.pointer(buffer, last - span)  # outside, to be hoisted
        type = Type(memory_type(buffer.type.dtype).name, len(part))
        result = self.f.variable(self.f.constant(type, 0))
        with self.f.when(ascends):
            rows = [self.read(buffer, p, span + 1).shuffle(range(0, span + 1, wrap.stride)) for p in pointers]
            result.set(in_first_row.select(*rows))
        with self.f.when(~ascends, rarely=True):
            result.set(self.f.vector([self.read(buffer, self.pointer(buffer, wrap.in_lane(at, n)), 1) for n in part]))
        return result.get()

    def _write_wrapped(self, buffer: Buffer, at: Size, wrap: Wrap, part: range, value: Val) -> None:
        """One vector store if the lanes of `part` are neighbours, and else a store for each, into its own row."""
        first, last = wrap.in_lane(at, part[0]), wrap.in_lane(at, part[-1])
        is_whole = self.value(last - first).eq(len(part) - 1)
        with self.f.when(is_whole):
            self.pointer(buffer, first).store(value)
        with self.f.when(~is_whole):
            rest = self.value(wrap.in_lane(wrap.rest_of_row, part[0]))
            rows = self.pointer(buffer, first), self.pointer(buffer, last - (len(part) - 1))
            for n in range(len(part)):
                (rest > n).select(*rows).at(n, Type(value.type.name)).store(value.lane(n))

    def _known(self, at: Size) -> int:
        """A position that only depends on loops that run straight through."""
        numbers = {symbol: self.symbols[symbol].number for symbol in symbols_of(at)}
        return int(substitute(at, {symbol: int(number) for symbol, number in numbers.items() if number is not None}))

    def lane_numbers(self, count: int) -> Val:
        """The constant vector 0, 1, 2 and so on."""
        steps = ", ".join(f"i64 {n}" for n in range(count))
        return Val(self.f, Type("i64", count), f"<{steps}>" if count > 1 else "0")

    def _lane_pointers(self, buffer: Buffer, at: Size) -> list[Val]:
        assert self.lanes is not None
        element, stride = memory_type(buffer.type.dtype), self.stride(at)
        if stride is None:
            offsets = self.value(at, all_lanes=True)
            return [self.pointers[buffer].at(offsets.lane(n), element) for n in range(self.lanes.width)]
        return [self.pointer(buffer, at).at(self.value(stride * n), element) for n in range(self.lanes.width)]

    def _terms(self, size: Size, all_lanes: bool) -> list[Val]:
        """The terms of `size`, summed by the loop that they change in, from the outermost; the constant comes last.

        Added in this order, each partial sum is invariant in the loops within, and moves out of them.
        """
        terms = []
        for factors, coefficient in terms_of(size).items():
            if factors:
                term = functools.reduce(operator.mul, [self._atom(atom, all_lanes) for atom in factors])
                terms.append(term if coefficient == 1 else term * coefficient)
        by_depth = itertools.groupby(sorted(terms, key=lambda term: term.depth), key=lambda term: term.depth)
        sums = [functools.reduce(operator.add, group) for _, group in by_depth]
        return sums + [self.f.constant(I64, c) for factors, c in terms_of(size).items() if not factors]

    def _atom(self, atom: Atom, all_lanes: bool) -> Val:
        if isinstance(atom, Indirect):
            return self.temps[atom.temp]
        if isinstance(atom, Binary):
            return self._binary(atom, self.value(atom.a, all_lanes), self.value(atom.b, all_lanes))
        assert isinstance(atom, Symbol)
        if all_lanes and self.lanes and atom is self.lanes.counter and self.lanes.width > 1:
            return self.symbols[atom] + self.lane_numbers(self.lanes.width)
        return self.symbols[atom]

    def _binary(self, atom: Binary, a: Val, b: Val) -> Val:
        """Division rounds down, as Python's does. LLVM's rounds to zero, so a negative dividend needs a correction."""
        if atom.operator == "min":
            return a.intrinsic("smin", b)
        if b.number is None:
            b = b.intrinsic("smax", 1)  # a size of 0 must not trap where this is moved out of its loop
        if isinstance(atom.b, int) and atom.b.bit_count() == 1:  # in two's complement, these round down already
            return a.binary("ashr", atom.b.bit_length() - 1) if atom.operator == "//" else a & (atom.b - 1)
        if bounds_of(atom.a)[0] >= 0:
            return a.binary("udiv" if atom.operator == "//" else "urem", b)
        quotient = a.binary("sdiv", b) - (a.binary("srem", b) < 0).resize(I64)
        return quotient if atom.operator == "//" else a - quotient * b
