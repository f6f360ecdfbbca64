"""Finds the operation that made a NaN, by interpreting the graph.

The first NaN that a program makes is often harmless, as in `np.where(x > 0, np.log(x), 0)`. So each new NaN gets the
number of its maker as its *payload*, the bits that a NaN leaves free. Those travel with the element through views,
writes and loops, and a NaN in the result then names its own maker:

    %1 = log(%x)                [nan#1, 0.7]
    %2 = sqrt(%y)               [1.0, nan#2]
    %3 = select(%c, %1, 0.0)    [0.0, 0.7]
    %4 = add(%3, %2)            [1.0, nan#2]      so sqrt made it

Not all of NumPy keeps payloads. A NaN that comes out without one takes that of an operand.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusetrace.ir.graph import Graph, Op, Operand
from fusetrace.ir.interpreter import Bindings, interpret, watcher
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.types import Array, float_limits, is_inexact

_MOST_BITS = 22  # what a float32 keeps


class Fault(NamedTuple):
    """Where a NaN or an infinity came from: an operation, or the parameter at a position."""

    maker: Op | int
    element: tuple[int, ...]  # the first that is not finite
    operands: Sequence[object] = ()  # of an elementwise maker, at that element
    cause: "Fault | None" = None  # where an infinite operand of the maker came from


def has_nan(array: Array) -> bool:
    """Whether any element is NaN."""
    return is_inexact(array.dtype) and bool(np.isnan(array).any())


class Search:
    """One run of `graph`, whose `outputs` can then be asked about."""

    def __init__(self, graph: Graph, arguments: Sequence[Array], bindings: Bindings) -> None:
        self.graph = graph
        self.faults: list[Fault] = []  # payload n stands for entry n - 1
        self.numbers: dict[Op | int, int] = {}
        self.infinities: dict[Operand, Fault] = {}  # a value's first infinity is taken to stand for all
        self.latest_infinity: Fault | None = None
        token = watcher.set(self.watch)
        try:
            with np.errstate(all="ignore"):
                self.outputs = interpret(graph, [self.argument(*pair) for pair in enumerate(arguments)], bindings)
        finally:
            watcher.reset(token)

    def nans(self, output: int) -> Iterator[Fault]:
        """The makers of the NaNs in an output, the earliest first."""
        payloads = np.unique(_payloads(self.outputs[output])).tolist() if has_nan(self.outputs[output]) else []
        return (self.faults[n - 1] for n in payloads if 0 < n <= len(self.faults))

    def infinity(self, output: int) -> Fault | None:
        """The maker of an infinity in an output."""
        return self.infinities.get(self.graph.outputs[output])

    def argument(self, position: int, array: Array) -> Array:
        """An argument, with its NaNs marked as its own."""
        if _has_infinity(array):
            self.infinities[self.graph.params[position]] = Fault(position, _first(np.isinf(array)))
        if not has_nan(array):
            return array
        return _marked(array, np.isnan(array), self.number(Fault(position, _first(np.isnan(array)))))

    def watch(self, op: Op, operands: Sequence[Array], results: Sequence[Array]) -> list[Array]:
        """The results of `op`, with a payload in each NaN."""
        sources = [
            self.infinities.get(x, self.latest_infinity) for x, y in zip(op.operands, operands) if _has_infinity(y)
        ]
        cause = next(filter(None, sources), None)
        for value, array in zip(op.results, results):
            if _has_infinity(array):
                if not (sources or op.regions):
                    self.latest_infinity = _fault(op, operands, np.isinf(array), None)
                if fault := cause if sources else self.latest_infinity:
                    self.infinities[value] = fault
        return [self.with_payloads(op, operands, array, cause) if has_nan(array) else array for array in results]

    def with_payloads(self, op: Op, operands: Sequence[Array], result: Array, cause: Fault | None) -> Array:
        """`result`, in which each NaN without a payload has got an operand's, or else that of `op`."""
        for operand in filter(has_nan, operands):
            payloads = _payloads(operand)
            inherited = payloads if isinstance(op.primitive, Elementwise) else payloads.max()
            result = _marked(result, np.isnan(result) & (_payloads(result) == 0), inherited)
        is_new = np.isnan(result) & (_payloads(result) == 0)
        return _marked(result, is_new, self.number(_fault(op, operands, is_new, cause))) if is_new.any() else result

    def number(self, fault: Fault) -> int:
        """The payload for the maker of `fault`. In a loop, its first fault stands for the later ones."""
        if fault.maker not in self.numbers:
            self.faults.append(fault)
            self.numbers[fault.maker] = len(self.faults)
        return self.numbers[fault.maker]


def _has_infinity(array: Array) -> bool:
    return is_inexact(array.dtype) and bool(np.isinf(array).any())


def _first(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def _fault(op: Op, operands: Sequence[Array], mask: Array, cause: Fault | None) -> Fault:
    element = _first(mask)
    shown = operands if isinstance(op.primitive, Elementwise) else []
    return Fault(op, element, [x[element if x.shape else ()] for x in shown], cause)


def _places(part: Array) -> list[int]:
    """Where each bit of a payload lies. The lowest comes first in the mantissa, which narrowing cuts off at its end."""
    free = float_limits(part.dtype).nmant - 1
    return list(range(free - 1, max(free - _MOST_BITS, 0) - 1, -1))


def _parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _payloads(array: Array) -> Array:
    """The payload of each element, which is 0 for a number."""
    payloads = np.zeros(array.shape, np.uint64)
    for part in _parts(array):
        bits = part[is_nan := np.isnan(part)].view(f"u{part.itemsize}").astype(np.uint64)
        found = sum((bits >> place & 1) << n for n, place in enumerate(_places(part)))
        payloads[is_nan] = np.maximum(payloads[is_nan], found)
    return payloads


def _marked(array: Array, mask: Array, payloads: Array | int) -> Array:
    """A copy of `array`, whose NaNs under `mask` have these payloads."""
    array = np.array(array)
    for part in _parts(array):
        chosen, words = mask & np.isnan(part), part.view(f"u{part.itemsize}")
        numbers = np.broadcast_to(payloads, array.shape)[chosen].astype(words.dtype)
        plain = np.array(np.nan, part.dtype).view(words.dtype)
        words[chosen] = plain | sum((numbers >> n & 1) << place for n, place in enumerate(_places(part)))
    return array
