"""Finds the bodies that have one structure, so that each structure is scheduled and compiled once.

The layers of a network often differ only in their buffers, and the steps of an unrolled loop only in some numbers:

    for i < 40: x[i + 40] = f(x[i])              kernel(x, n0):
    for i < 40: x[i + 80] = f(x[i + 40])    ->     for i < 40: x[i + n0 + 40] = f(x[i + n0])
    ... and a hundred more                       launched with n0 = 0, 40, ...

`_Outline` takes a body apart into a *skeleton*, which has no names and no numbers, and the list of the numbers that
fill its holes: offsets, strides, extents and constants. Bodies with equal skeletons and numbers are one *variant*,
and always share a kernel. Code for known numbers is faster, so variants are merged only when there are many, or
when they have no loop to gain from it. Then `_Assembly` puts the skeleton together again, with a parameter for each
number that differs between them.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusetrace.codegen.loop_ir.costs import PARALLEL_COST, run_cost
from fusetrace.codegen.loop_ir.loops import (
    FIELDS,
    Address,
    Body,
    Buffer,
    Compute,
    Counter,
    Field,
    Indirect,
    Position,
    Scalar,
    Space,
    Statement,
    Temp,
    counter,
)
from fusetrace.codegen.loop_ir.traversal import FieldMap
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops.elementwise import bitcast, convert
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import BINARY, Atom, Binary, Bounds, Size, Symbol, product, terms_of
from fusetrace.ir.types import INT64, ArrayType, DType, is_float

_MOST_VARIANTS = 16  # of one skeleton, that each get a kernel of their own
_HOLE = None  # in a skeleton, the place of a number

# The parts of a skeleton. A buffer or a counter is described where it first occurs, and is a number from then on.
_Scalar: TypeAlias = tuple[int | None, DType]  # a temporary's number, or a hole for a constant
_Size: TypeAlias = "tuple[tuple[tuple[_Atom, ...], int | None], ...]"  # each term's factors, and 1, -1 or a hole
_Buffer: TypeAlias = "int | tuple[DType, tuple[_Size, ...], Space]"
_Counter: TypeAlias = "int | tuple[str, _Size, type[Counter]]"
_Bound: TypeAlias = "tuple[Bounds, _Size | None]"  # of the symbol of a `Bind`
_Symbol: TypeAlias = int | Symbol  # a counter's number, or a symbol from outside the body
_Atom: TypeAlias = "_Symbol | _Indirect | _Binary"
_Skeleton: TypeAlias = tuple[tuple[Any, ...], ...]  # each statement's class and fields, whose types `FIELDS` decides


class _Indirect(NamedTuple):
    temp: _Scalar
    symbols: frozenset[_Symbol]


class _Binary(NamedTuple):
    operator: str
    a: _Size
    b: "_Size | int"  # a known divisor is part of the structure, since division by an unknown is slow


class Use(NamedTuple):
    """One of the original bodies, as a shared `body` and what its buffers and size parameters stand for there."""

    body: Body
    buffers: dict[Buffer, Buffer]
    sizes: dict[Symbol, Size]


def merge_kernels(bodies: Iterable[Body]) -> list[Use]:
    """A use for each of `bodies`, whose indices are flat. Those that share code have the same `body` object."""
    outlines = [_Outline(body) for body in bodies]
    by_skeleton = collections.defaultdict(list)
    for outline in outlines:
        by_skeleton[outline.skeleton].append(outline)
    uses: dict[_Outline, Use] = {}
    for alike in by_skeleton.values():
        for family in _families(alike):
            uses |= zip(family, _Assembly(family).uses())
    return [uses[outline] for outline in outlines]


def _families(alike: Sequence["_Outline"]) -> list[list["_Outline"]]:
    """Divides outlines of one skeleton into the families that each share a kernel.

    A few variants stay apart. Of many, a few large ones still do, since their run time counts for more than their code.
    Code without loops gains nothing from known numbers, and is always merged.
    """
    by_numbers = collections.defaultdict(list)
    for outline in alike:
        by_numbers[tuple(outline.numbers)].append(outline)
    variants = list(by_numbers.values())
    if len(variants) <= (_MOST_VARIANTS if alike[0].counters else 1):
        return variants
    large = [variant for variant in variants if run_cost(variant[0].original) >= PARALLEL_COST]
    apart = large if len(large) <= _MOST_VARIANTS else []
    return [*apart, [outline for variant in variants if variant not in apart for outline in variant]]


class _Outline:
    """Takes a body apart into its `skeleton` and the `numbers` for its holes, in order."""

    def __init__(self, body: Body) -> None:
        self.original = body
        self.numbers: list[int] = []
        self.checks: list[int] = []  # the numbers of its checks, which always differ, and so make no variant
        self.buffers: dict[Buffer, int] = {}
        self.temps: dict[Temp, int] = {}
        self.counters: dict[Symbol, int] = {}
        describe: FieldMap = {
            "result": self.scalar,
            "scalar": self.scalar,
            "scalars": lambda xs: tuple(map(self.scalar, xs)),
            "buffer": self.buffer,
            "size": self.size,
            "sizes": self.sizes,
            "label": self.checks.append,
            "pointers": lambda pointers: tuple((self.buffer(p.buffer), self.sizes(p.at)) for p in pointers),
            "symbols": self.symbols,
            "counter": self.counter,
            "symbol": self.symbol,
            "start": lambda start: start and start.key,
            "attribute": lambda x: x,
        }
        self.skeleton = self.body(body, describe)

    def body(self, body: Body, describe: FieldMap) -> _Skeleton:
        """For each statement, its class and then a description of each field."""
        skeleton: list[tuple[object, ...]] = []
        for s in body:
            fields: Iterable[tuple[Field, Any]] = zip(FIELDS[type(s)], s)
            described = [self.body(x, describe) if kind == "body" else describe[kind](x) for kind, x in fields]
            skeleton.append((type(s), *described))
        return tuple(skeleton)

    def sizes(self, sizes: Sequence[Size]) -> tuple[_Size, ...]:
        return tuple(map(self.size, sizes))

    def buffer(self, buffer: Buffer) -> _Buffer:
        if buffer in self.buffers:
            return self.buffers[buffer]
        self.buffers[buffer] = len(self.buffers)
        return buffer.type.dtype, tuple(map(self.size, buffer.type.shape)), buffer.space

    def counter(self, c: Counter) -> _Counter:
        if c in self.counters:
            return self.counters[c]
        self.counters[c] = len(self.counters)
        return c.name, self.size(c.limit), type(c)

    def symbol(self, symbol: Local) -> _Bound:
        self.counters[symbol] = len(self.counters)
        return symbol.bounds, None if symbol.limit is None else self.size(symbol.limit)

    def scalar(self, x: Scalar) -> _Scalar:
        if isinstance(x, Constant):
            self.numbers.append(int.from_bytes(x.array.tobytes(), "little", signed=x.dtype.itemsize == 8))
            return _HOLE, x.dtype
        return self.temps.setdefault(x, len(self.temps)), x.dtype

    def symbols(self, symbols: Iterable[Symbol]) -> frozenset[_Symbol]:
        return frozenset([self.counters.get(symbol, symbol) for symbol in symbols])

    def size(self, size: Size) -> _Size:
        """The terms besides the constant one, which is always a hole. A stride of 1 is structure: vectors need it."""
        if isinstance(size, int):
            self.numbers.append(size)
            return ()
        terms: list[tuple[tuple[_Atom, ...], int | None]] = []
        for factors, coefficient in size.terms.items():
            if not factors:
                continue
            atoms = tuple(map(self.atom, factors))
            if abs(coefficient) == 1:
                terms.append((atoms, coefficient))
            else:
                terms.append((atoms, _HOLE))
                self.numbers.append(coefficient)
        self.numbers.append(terms_of(size).get((), 0))
        return tuple(terms)

    def atom(self, atom: Atom) -> _Atom:
        if isinstance(atom, Symbol):
            return self.counters.get(atom, atom)
        if isinstance(atom, Indirect):
            return _Indirect(self.scalar(atom.temp), self.symbols(atom.symbols))
        assert isinstance(atom, Binary)
        if atom.operator != "min" and isinstance(atom.b, int):
            return _Binary(atom.operator, self.size(atom.a), atom.b)
        return _Binary(atom.operator, self.size(atom.a), self.size(atom.b))


class _Assembly:
    """Puts a skeleton together again for all of a `family`, in the order in which it was taken apart."""

    def __init__(self, family: Sequence[_Outline]) -> None:
        self.family = family
        self.parameters: dict[tuple[Size, ...], Symbol] = {}  # by their value in each use
        self.numbers = self.columns(outline.numbers for outline in family)
        self.checks = self.columns(outline.checks for outline in family)
        self.buffers: list[Buffer] = []
        self.temps: dict[int, Temp] = {}
        self.counters: list[Symbol] = []  # and the symbols of `Bind` statements
        self.statements: list[Statement] = []

    def uses(self) -> Iterator[Use]:
        rebuild: FieldMap = {
            "result": self.scalar,
            "scalar": self.scalar,
            "scalars": lambda xs: tuple(map(self.scalar, xs)),
            "buffer": self.buffer,
            "size": self.size,
            "sizes": self.sizes,
            "label": lambda _: next(self.checks),
            "pointers": lambda pointers: tuple(Address(self.buffer(b), self.sizes(at)) for b, at in pointers),
            "symbols": self.symbols,
            "counter": self.counter,
            "symbol": self.symbol,
            "start": lambda key: key and Constant(np.frombuffer(key[1], key[0])[0]),
            "attribute": lambda x: x,
        }
        body = self.body(self.family[0].skeleton, rebuild)
        assert [*self.numbers, *self.checks] == [], "every number has its hole"
        for n, outline in enumerate(self.family):
            buffers = dict(zip(self.buffers, outline.buffers))
            yield Use(body, buffers, {symbol: column[n] for column, symbol in self.parameters.items()})

    def columns(self, rows: Iterable[Sequence[int]]) -> Iterator[Size]:
        """What fills each hole, given each outline's numbers: the number if all agree, and otherwise a parameter."""
        for column in zip(*rows):
            low, high = min(column), max(column)
            if low == high:
                yield low
                continue
            # Counted from the lowest, numbers that move together are equal, and so need only one parameter.
            shift = low if high - low < 2**62 else 0
            key = tuple(number - shift for number in column)
            symbol = Symbol(f"n{len(self.parameters)}", low - shift, high - shift)
            yield self.parameters.setdefault(key, symbol).size + shift

    def body(self, skeleton: _Skeleton, rebuild: FieldMap) -> Body:
        outer, self.statements = self.statements, []
        for statement, *described in skeleton:
            fields = zip(FIELDS[statement], described)
            rebuilt = [self.body(x, rebuild) if kind == "body" else rebuild[kind](x) for kind, x in fields]
            self.statements.append(statement(*rebuilt))
        body, self.statements = tuple(self.statements), outer
        return body

    def sizes(self, described: Iterable[_Size]) -> tuple[Size, ...]:
        return tuple(map(self.size, described))

    def buffer(self, described: _Buffer) -> Buffer:
        if isinstance(described, int):
            return self.buffers[described]
        dtype, shape, space = described
        self.buffers.append(Buffer(ArrayType(dtype, tuple(map(self.size, shape))), space))
        return self.buffers[-1]

    def counter(self, described: _Counter) -> Symbol:
        if isinstance(described, int):
            return self.counters[described]
        self.counters.append(counter(described[0], self.size(described[1]), described[2]))
        return self.counters[-1]

    def symbol(self, described: _Bound) -> Symbol:
        bounds, limit = described
        self.counters.append(Local(f"k{len(self.counters)}", *bounds, None if limit is None else self.size(limit)))
        return self.counters[-1]

    def temp(self, number: int | None, dtype: DType) -> Temp:
        assert number is not None
        return self.temps.setdefault(number, Temp(dtype))

    def scalar(self, described: _Scalar) -> Scalar:
        number, dtype = described
        if number is not _HOLE:
            return self.temp(number, dtype)
        bits = next(self.numbers)
        if isinstance(bits, int):
            return Constant(np.frombuffer(bits.to_bytes(8, "little", signed=True), dtype)[0])
        # Parameters are sizes, so a constant that differs arrives as its bits in an int64.
        wide, narrow, value = Temp(INT64), Temp(np.dtype(f"u{dtype.itemsize}")), Temp(dtype)
        last = bitcast if is_float(dtype) else convert
        self.statements += [Position(wide, bits), Compute(narrow, convert, (wide,)), Compute(value, last, (narrow,))]
        return value

    def symbols(self, described: Iterable[_Symbol]) -> frozenset[Symbol]:
        return frozenset(self.counters[x] if isinstance(x, int) else x for x in described)

    def size(self, terms: _Size) -> Size:
        total: Size = 0
        for factors, coefficient in terms:
            total += product(list(map(self.atom, factors))) * (coefficient or next(self.numbers))
        return total + next(self.numbers)

    def atom(self, described: _Atom) -> Size:
        if isinstance(described, int):
            return self.counters[described].size
        if isinstance(described, Symbol):
            return described.size
        if isinstance(described, _Indirect):
            return Indirect(self.temp(*described.temp), self.symbols(described.symbols), (0, math.inf)).size
        operator, a, b = described
        return BINARY[operator](self.size(a), b if isinstance(b, int) else self.size(b))
