"""Checks the sizes of a call of a shapeless trace, and works out all that depends on them, without Python.

As for guards, one native function runs a flat table. Row `n` computes value `n` from earlier ones. For `x: f64[2*n]`:

    row  kind      a   b
    0    axis      4   0        the first axis of the leaf in register 4
    1    number    2
    2    divide    0   1        n
    3    multiply  2   1
    4    equal     3   0        or else the call does not fit

A word of a call plan that depends on the sizes holds `FIRST_VALUE - n` for value `n`.
"""

import functools
from collections.abc import Iterable, Sequence
from enum import IntEnum

from fusetrace.codegen.llvm.builder import F64, I32, I64, PTR, Module, Val
from fusetrace.ir.sizes import Atom, Binary, Size, Symbol, terms_of
from fusetrace.ir.types import LARGEST
from fusetrace.ir.varying import divisors, limits, solve
from fusetrace.runtime.native.cpython import NativeArray
from fusetrace.runtime.native.words import Words

RUN_SIZING = "run_sizing"  # (table, rows, registers, values) -> an `Outcome`
FIRST_VALUE = -2  # since -1 stands for a scalar's bytes
_MOST = 2.0**62  # of any step, so that none overflows

Row = tuple[int, int, int]


class Outcome(IntEnum):
    """What `RUN_SIZING` finds."""

    FITS = 0
    NO_FIT = 1
    TOO_LARGE = 2


class _Kind(IntEnum):
    NUMBER = 0  # `a` itself
    AXIS = 1  # axis `b` of the array in register `a`. For the rest, `a` and `b` are rows
    ADD = 2
    MULTIPLY = 3
    DIVIDE = 4  # rounding down
    REMAINDER = 5
    MINIMUM = 6
    EQUAL = 7  # a test
    AT_LEAST = 8  # a test
    WITHIN = 9  # a test of the magnitude, whose failure is an error


_OPERATORS = {"//": _Kind.DIVIDE, "%": _Kind.REMAINDER, "min": _Kind.MINIMUM}


class Table:
    """The rows for one plan. An expression that is there already adds none."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._known: dict[Row, int] = {}
        self._atoms: dict[Atom, int] = {}

    def bind(
        self, axes: Sequence[tuple[int, int, Size]], conditions: Sequence[Size], magnitudes: Iterable[Size]
    ) -> None:
        """Solve for the symbols and test them, given the register, the axis and the size of each axis to look at."""
        given = [Symbol("given") for _ in axes]
        self._atoms |= {
            symbol: self._row(_Kind.AXIS, register, axis) for symbol, (register, axis, _) in zip(given, axes)
        }
        values = solve([size for _, _, size in axes], [symbol.size for symbol in given])
        for symbol, size in values.items():
            self._atoms[symbol] = value = self._value(size)
            own = Symbol("own", -_MOST)  # whose bounds prove nothing
            self._atoms[own] = value
            self._require(limits(symbol, own.size))
        self._require(divisors((*[size for _, _, size in axes], *conditions)))
        for symbol, (_, _, size) in zip(given, axes):
            self._row(_Kind.EQUAL, self._value(size), self._atoms[symbol])
        self._require(conditions)
        for size in magnitudes:
            self._row(_Kind.WITHIN, self._value(size), self._value(LARGEST))

    def word(self, size: Size) -> int:
        """What stands for `size` in a plan."""
        return size if isinstance(size, int) else FIRST_VALUE - self._value(size)

    def largest(self, sizes: Sequence[Size]) -> int:
        """What stands for the largest of `sizes`."""
        if all(isinstance(size, int) for size in sizes):
            return max(map(int, sizes))
        least = functools.reduce(functools.partial(self._row, _Kind.MINIMUM), [self._value(-size) for size in sizes])
        return FIRST_VALUE - self._row(_Kind.MULTIPLY, least, self._value(-1))

    def shape(self, sizes: Sequence[Size]) -> int:
        """What stands for the first of these sizes, which are copied so that they lie side by side among the values."""
        values = [self._value(size) for size in sizes]
        self.rows += [(_Kind.MINIMUM, value, value) for value in values]  # `min(x, x)` is a copy
        return FIRST_VALUE - (len(self.rows) - len(values))

    def _require(self, conditions: Iterable[Size]) -> None:
        for condition in conditions:
            self._row(_Kind.AT_LEAST, self._value(condition), self._value(0))

    def _row(self, kind: _Kind, a: int, b: int) -> int:
        if (row := (kind, a, b)) not in self._known:
            self._known[row] = len(self.rows)
            self.rows.append(row)
        return self._known[row]

    def _value(self, size: Size) -> int:
        if isinstance(size, int):
            return self._row(_Kind.NUMBER, int(max(min(size, _MOST), -_MOST)), 0)
        terms = []
        for factors, coefficient in terms_of(size).items():
            rows = [*map(self._atom, factors), *([] if factors and coefficient == 1 else [self._value(coefficient)])]
            terms.append(functools.reduce(functools.partial(self._row, _Kind.MULTIPLY), rows))
        return functools.reduce(functools.partial(self._row, _Kind.ADD), terms)

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            assert isinstance(atom, Binary)
            self._atoms[atom] = self._row(_OPERATORS[atom.operator], self._value(atom.a), self._value(atom.b))
        return self._atoms[atom]


def resolved(word: Val, values: Words) -> Val:
    """The number that a word of a plan stands for."""
    result = word.f.variable(word)
    with word.f.when(word <= FIRST_VALUE):
        result.set(values.get(FIRST_VALUE - word))
    return result.get()


def define_sizing(module: Module) -> None:
    """Add `RUN_SIZING` to `module`."""
    f = module.function(RUN_SIZING, I32, [PTR, I64, PTR, PTR])
    table, rows, registers, values = f.params[0], f.params[1], Words(f.params[2]), Words(f.params[3])

    def stop_unless(holds: Val, outcome: Outcome) -> None:
        with f.when(~holds, rarely=True):
            f.ret(f.constant(I32, outcome))

    with f.count(0, rows) as n:
        kind, first, second = (table.at(n * 3 + part, I64).load(I64) for part in range(3))
        with f.when(kind.eq(_Kind.NUMBER)):
            values.set(n, first)
        with f.when(kind.eq(_Kind.AXIS)):
            values.set(n, Words(NativeArray(registers.get(first, PTR)).shape).get(second))
        with f.when(kind >= _Kind.ADD):
            a, b = values.get(first), values.get(second)
            values.set(n, a.intrinsic("smin", b))
            for own, combine in ((_Kind.ADD, Val.__add__), (_Kind.MULTIPLY, Val.__mul__)):
                with f.when(kind.eq(own)):
                    rough = combine(a.cast("sitofp", F64), b.cast("sitofp", F64))
                    stop_unless(rough.intrinsic("fabs") < _MOST, Outcome.TOO_LARGE)
                    values.set(n, combine(a, b))
            with f.when(kind.eq(_Kind.DIVIDE) | kind.eq(_Kind.REMAINDER)):
                divisor = b.intrinsic("smax", 1)  # as compiled code has it
                quotient = a.binary("sdiv", divisor) - (a.binary("srem", divisor) < 0).resize(I64)
                values.set(n, kind.eq(_Kind.DIVIDE).select(quotient, a - quotient * divisor))
            with f.when(kind >= _Kind.EQUAL):
                stop_unless((kind.ne(_Kind.EQUAL) | a.eq(b)) & (kind.ne(_Kind.AT_LEAST) | (a >= b)), Outcome.NO_FIT)
                stop_unless(kind.ne(_Kind.WITHIN) | (a.intrinsic("abs", extra="i1 false") <= b), Outcome.TOO_LARGE)
    f.ret(f.constant(I32, Outcome.FITS))
