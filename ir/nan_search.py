"""Finds the operation that made a NaN, by interpreting the graph.

The first NaN that a program makes is often harmless, as in `np.where(x > 0, np.log(x), 0)`. So each new NaN gets the
number of its maker as its *payload*, the bits that a NaN leaves free. Those travel with the element through views,
writes and loops, and a NaN in the result then names its own maker:

    %1 = log(%x)                [nan#1, 0.7]
    %2 = sqrt(%y)               [1.0, nan#2]
    %3 = select(%c, %1, 0.0)    [0.0, 0.7]
    %4 = add(%3, %2)            [1.0, nan#2]      so sqrt made it

Not all of NumPy keeps payloads. A NaN that comes out without one takes that of an operand.

One operation may make both kinds of NaN. So a second run numbers the elements of just that one.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fusetrace.ir.graph import Constant, Graph, Op, Operand
from fusetrace.ir.interpreter import Bindings, interpret, watcher
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.types import Array, float_limits, is_float, is_inexact

_MOST_BITS = 22  # what a float32 keeps
_MOST_FAULTS = 1000  # elements that are told apart
Maker: TypeAlias = Op | int  # an operation, or the parameter at a position


class Fault(NamedTuple):
    """Where a NaN or an infinity came from."""

    maker: Maker
    element: tuple[int, ...] | None = None  # unless that is not known
    operands: Sequence[object] = ()  # of an elementwise maker, at that element
    cause: "Fault | None" = None  # where an infinite operand of the maker came from


def has_nan(array: Array) -> bool:
    """Whether any element is NaN."""
    return is_inexact(array.dtype) and bool(np.isnan(array).any())


class Search:
    """One run of `graph`, whose `outputs` can then be asked about. Each NaN that `focus` makes has its own payload."""

    def __init__(
        self, graph: Graph, arguments: Sequence[Array], bindings: Bindings, focus: Maker | None = None
    ) -> None:
        self.graph, self.arguments, self.bindings, self.focus = graph, arguments, bindings, focus
        self.numbers: dict[Maker, int] = {}
        # Payload n stands for entry n - 1. With a focus, 1 is for its NaNs past `most_faults`, and 2 for all others'.
        self.faults = [] if focus is None else [Fault(focus), Fault(-1)]
        dtypes = {x.dtype for op in graph.walk() for x in (*op.operands, *op.results) if is_float(x.dtype)}
        self.most_faults = min([_MOST_FAULTS, *[2 ** (float_limits(dtype).nmant - 1) - 1 for dtype in dtypes]])
        # All that a value's infinities may come from. A region's parameter is not listed, and may have any.
        self.infinities: dict[Operand, set[Maker]] = {}
        self.first_infinities: dict[Maker, Fault] = {}
        token = watcher.set(self.watch)
        try:
            with np.errstate(all="ignore"):
                self.outputs = interpret(graph, [self.argument(*pair) for pair in enumerate(arguments)], bindings)
        finally:
            watcher.reset(token)

    def nan(self, output: int, unless: Maker | None = None) -> Fault | None:
        """The earliest fault behind the NaNs of an output. It is that of `unless` only if there is no other."""
        faults = sorted(self.reaching(output), key=lambda fault: fault.maker == unless)
        if not faults:
            return None
        closer = Search(self.graph, self.arguments, self.bindings, faults[0].maker)
        return next((fault for fault in closer.reaching(output) if fault.element is not None), faults[0])

    def reaching(self, output: int) -> list[Fault]:
        """The faults whose payloads an output has."""
        payloads = np.unique(_payloads(self.outputs[output])).tolist() if has_nan(self.outputs[output]) else []
        return [self.faults[n - 1] for n in payloads if 0 < n <= len(self.faults)]

    def infinity(self, x: Operand) -> Fault | None:
        """The maker of the infinities in `x`, if there is no doubt about that."""
        makers = self.infinities.get(x, self.first_infinities.keys())
        return self.first_infinities[next(iter(makers))] if len(makers) == 1 else None

    def argument(self, position: int, array: Array) -> Array:
        """An argument, with its NaNs marked as its own."""
        self.infinities[self.graph.params[position]] = self.note_infinity(position, [], _is_infinite(array))
        return self.as_made_by(position, [], array, np.isnan(array)) if has_nan(array) else array

    def watch(self, op: Op, operands: Sequence[Array], results: Sequence[Array]) -> list[Array]:
        """The results of `op`, with a payload in each NaN."""
        for value, array in zip(op.results, results):
            is_infinite = _is_infinite(array)
            self.infinities[value] = self.infinite_makers(op, operands, is_infinite) if is_infinite.any() else set()
        return [self.with_payloads(op, operands, array) if has_nan(array) else array for array in results]

    def infinite_makers(self, op: Op, operands: Sequence[Array], is_infinite: Array) -> set[Maker]:
        """All that the infinities of a result may come from. An infinite constant counts as the operation's own."""
        makers, is_new = set(self.first_infinities if op.regions else ()), is_infinite & (not op.regions)
        for x, array in zip(op.operands, operands):
            passed = _is_infinite(array) if isinstance(op.primitive, Elementwise) else _is_infinite(array).any()
            if not isinstance(x, Constant) and (passed & is_infinite).any():
                makers, is_new = makers.union(self.infinities.get(x, self.first_infinities)), is_new & ~passed
        return makers | self.note_infinity(op, operands, is_new)

    def note_infinity(self, maker: Maker, operands: Sequence[Array], is_new: Array) -> set[Maker]:
        """`maker`, if it has made any infinity."""
        if not is_new.any():
            return set()
        element = tuple(map(int, np.unravel_index(np.argmax(is_new), is_new.shape)))
        self.first_infinities.setdefault(maker, Fault(maker, element, _elements(maker, operands, element)))
        return {maker}

    def with_payloads(self, op: Op, operands: Sequence[Array], result: Array) -> Array:
        """`result`, in which each NaN without a payload has got an operand's, or else that of `op`."""
        for operand in filter(has_nan, operands):
            payloads = _payloads(operand)
            inherited = payloads if isinstance(op.primitive, Elementwise) else payloads[np.isnan(operand)].min()
            result = _marked(result, np.isnan(result) & (_payloads(result) == 0), inherited)
        is_new = np.isnan(result) & (_payloads(result) == 0)
        return self.as_made_by(op, operands, result, is_new) if is_new.any() else result

    def as_made_by(self, maker: Maker, operands: Sequence[Array], array: Array, is_new: Array) -> Array:
        """`array`, with payloads for its new NaNs."""
        if self.focus is None:
            if maker not in self.numbers:
                self.faults.append(Fault(maker))
                self.numbers[maker] = len(self.faults)
            return _marked(array, is_new, self.numbers[maker])
        payloads = np.full(array.shape, 1 if maker == self.focus else 2, np.uint64)
        room = max(self.most_faults - len(self.faults), 0) if maker == self.focus else 0
        for element in map(tuple, np.argwhere(is_new)[:room].tolist()):
            shown = _elements(maker, operands, element)
            pairs = zip(maker.operands, shown or operands) if isinstance(maker, Op) else ()
            causes = [self.infinity(x) for x, y in pairs if not isinstance(x, Constant) and _is_infinite(y).any()]
            self.faults.append(Fault(maker, element, shown, next(filter(None, causes), None)))
            payloads[element] = len(self.faults)
        return _marked(array, is_new, payloads)


def _is_infinite(array: Array) -> Array:
    return np.asarray(is_inexact(array.dtype) and np.isinf(array))


def _elements(maker: Maker, operands: Sequence[Array], element: tuple[int, ...]) -> list[Array]:
    is_elementwise = isinstance(maker, Op) and isinstance(maker.primitive, Elementwise)
    return [x[element if x.shape else ()] for x in operands] if is_elementwise else []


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
