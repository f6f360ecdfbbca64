"""How the symbols of a graph get their values in a call, and what must hold of them.

    f(f64[n,2*m], f64[n - 1]) where n >= 3        called with the shapes (5, 8) and (4,)

`solve` reads n = 5 and m = 4 off the shapes, and `fit` checks the other axes and the conditions. A graph that comes
from a file is not trusted to state all of its conditions, so `safety_conditions` derives those that its accesses need.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from fusetrace.ir.custom_rules import CustomParams
from fusetrace.ir.errors import InvalidValueError, OutOfMemoryError
from fusetrace.ir.graph import Graph, Op
from fusetrace.ir.ops import indexing
from fusetrace.ir.ops.indexing import GatherParams, SliceParams
from fusetrace.ir.ops.windows import WindowsParams
from fusetrace.ir.scopes import bound_in, locals_in
from fusetrace.ir.sizes import (
    Binary,
    Poly,
    Shape,
    Size,
    Symbol,
    atoms_of,
    bounds_of,
    maximum,
    minimum,
    product,
    stride_of,
    substitute,
    symbols_of,
    terms_of,
)
from fusetrace.ir.types import LARGEST, Array

Values: TypeAlias = dict[Symbol, Size]


def symbols_in(shapes: Iterable[Shape]) -> list[Symbol]:
    """The symbols of some shapes, by first appearance."""
    sizes = (size for shape in shapes for size in shape)
    return list(dict.fromkeys(s for size in sizes for s in sorted(symbols_of(size), key=lambda s: s.order)))


def sizes_in(param: object) -> Iterator[Poly]:
    """The sizes that are not numbers in a parameter of an operation."""
    if isinstance(param, Poly):
        yield param
    elif isinstance(param, tuple):
        yield from (size for part in param for size in sizes_in(part))


def solve(sizes: Sequence[Size], actual: Sequence[Size]) -> Values:
    """Values for the symbols, each from a size in which it is the only unknown. They still need checking."""
    values: Values = {}
    has_progressed = True
    while has_progressed:
        has_progressed = False
        for size, given in zip(sizes, actual, strict=True):
            unknown = symbols_of(size).difference(values)
            if len(unknown) != 1:
                continue
            (symbol,) = unknown
            if (step := stride_of(size, symbol)) is None:
                continue
            # Solve step*symbol + rest == given. A step of 0 leaves the symbol free, and must not divide by zero.
            step, rest = substitute(step, values), substitute(size, values | {symbol: 0})
            sign = -1 if bounds_of(step)[1] < 0 else 1
            values[symbol] = (given - rest) * sign // maximum(step * sign, 1)
            has_progressed = True
    return values


def sizes_in_call(graph: Graph, arguments: Sequence[Array]) -> Values:
    """The value of each size that varies, for `arguments` that are known to fit."""
    return solve([n for x in graph.params for n in x.shape], [n for x in arguments for n in x.shape])


def fit(sizes: Sequence[Size], actual: Sequence[int], conditions: Iterable[Size]) -> Values | None:
    """The values under which `sizes` are `actual` and no condition is negative, if there are any."""
    values = solve(sizes, actual)
    if any(room < 0 for symbol, value in values.items() for room in limits(symbol, value)):
        return None
    try:
        holds = all(substitute(condition, values) >= 0 for condition in conditions)
        return values if holds and [substitute(size, values) for size in sizes] == list(actual) else None
    except ZeroDivisionError:
        return None


def limits(symbol: Symbol, value: Size) -> list[Size]:
    """What must not be negative for `value` to be within the bounds of `symbol`."""
    low, high = symbol.bounds
    if high == math.inf:
        return [value - int(low)]
    return [value - int(low), int(high) - value]


def reachable(graph: Graph) -> list[Graph]:
    """`graph` and its regions and derivative rules, at any depth. The rules must be a finite table."""
    found, stack = {graph: None}, [graph]
    while stack:
        for op in stack.pop().ops:
            rules = [op.params.rules.jvp, op.params.rules.vjp] if isinstance(op.params, CustomParams) else []
            parts = list(op.regions)
            for rule in filter(None, rules):
                with contextlib.suppress(InvalidValueError):  # one that was not stored
                    parts.append(rule())
            stack += [part for part in parts if part not in found]
            found |= dict.fromkeys(parts)
    return list(found)


def sizes_of(graph: Graph) -> set[Poly]:
    """The sizes that vary in the types and parameters of `graph`, without its regions."""
    shapes = [x.shape for x in graph.params] + [x.shape for op in graph.ops for x in op.results]
    return {*sizes_in(tuple(shapes)), *[size for op in graph.ops for size in sizes_in(tuple(op.params.values()))]}


def magnitudes(graph: Graph) -> list[Size]:
    """The varying numbers that compiled code works with, which must stay below `LARGEST` so that none overflows."""
    found: dict[Size, None] = {}
    for op in graph.walk():
        found |= dict.fromkeys(sizes_in((*[x.type.nbytes for x in op.results], *op.params.values())))
    return [size for size in found if not locals_in(size)]  # the program checks those when it reserves memory


def check_magnitudes(sizes: Iterable[Size], values: Values) -> None:
    """Refuse values that make one of `sizes` exceed `LARGEST`."""
    if any(abs(int(substitute(size, values))) > LARGEST for size in sizes):
        raise OutOfMemoryError(f"the sizes {', '.join(map(str, values.values()))} make an array too large to index")


def safety_conditions(graphs: Iterable[Graph]) -> list[Size]:
    """What must not be negative for every access to lie inside its array, where the types alone do not prove it.

    These can be checked before a call. The reader of a file guards those that mention local symbols.
    """
    found: dict[Size, None] = {}
    for graph in graphs:
        found |= dict.fromkeys(divisors(tuple(x.shape for x in graph.params)))
        found |= dict.fromkeys(condition for op in graph.ops for condition in conditions_of(op))
    return [condition for condition in found if bounds_of(condition)[0] < 0 and not locals_in(condition)]


def conditions_of(op: Op) -> Iterator[Size]:
    """What must not be negative for `op` to be safe. Divisors come first, since the rest may divide by them."""
    shapes = tuple(x.shape for x in op.results)
    yield from divisors((*shapes, *op.params.values(), *[symbol.limit for symbol in bound_in(op.params)]))
    yield from (size for shape in shapes for size in shape)
    lengths = [param for name, param in op.params.items() if name == "length" and isinstance(param, int | Poly)]
    yield from lengths
    yield from _accesses(op)
    for symbol in bound_in(op.params):  # it takes the values of a loop's steps, or else at least one
        low, high = symbol.bounds
        if lengths:
            ends = [symbol.limit, int(high) + 1 if high < math.inf else None]
            yield from [-int(low), *[end - lengths[0] for end in ends if end is not None]]
        elif symbol.limit is not None and low > -math.inf:
            yield symbol.limit - 1 - int(low)


def divisors(params: tuple[object, ...]) -> Iterator[Size]:
    """What must not be negative for no size in `params` to divide by zero."""
    atoms = (atom for size in sizes_in(params) for atom in atoms_of(size) if isinstance(atom, Binary))
    return (atom.b - 1 for atom in atoms if atom.operator != "min")


def _accesses(op: Op) -> Iterator[Size]:
    shape, p = op.operands[0].shape if op.operands else (), op.params
    if isinstance(p, SliceParams):
        yield from window_conditions(p.window, shape)
    elif isinstance(p, WindowsParams):
        last = (p.count - 1) * p.step + (p.length - 1) * p.dilation
        yield _unless_empty(minimum(p.count, p.length), shape[p.axis] - 1 - last)
    elif op.primitive.name == "convolve":
        yield from (size - 1 for x in (*op.operands, op.result) for size in x.shape[3:])
    elif isinstance(p, GatherParams):
        yield from (_unless_empty(op.operands[-1].type.size, shape[axis] - 1) for axis in p.axes)


def window_conditions(window: indexing.Window, shape: Shape) -> Iterator[Size]:
    """What must not be negative for `window` to lie inside an array of `shape`."""
    for entry, size in zip(window, shape):
        start, length, step = entry if isinstance(entry, indexing.Span) else indexing.Span(entry, 1)
        for end in (start, start + (length - 1) * step):
            yield from (_unless_empty(length, room) for room in (end, size - 1 - end))


def _unless_empty(length: Size, room: Size) -> Size:
    """Not negative if `room` is not, or if `length` is 0."""
    return 0 if bounds_of(room - length)[0] >= -1 else maximum(-length, room)


def describe_conditions(symbols: Iterable[Symbol], conditions: Iterable[Size]) -> str:
    """A clause to follow a signature, such as " where n >= 1", or nothing."""
    clauses = []
    for symbol in symbols:
        low, high = symbol.bounds
        if low > 0:
            clauses.append(f"{symbol} >= {low}")
        if high < math.inf:
            clauses.append(f"{symbol} <= {high}")
    clauses += map(_inequality, conditions)
    return f" where {' and '.join(clauses)}" if clauses else ""


def _inequality(condition: Size) -> str:
    """`condition >= 0` with no negative term, as "n >= m + 1" for `n - m - 1`."""
    right: Size = 0
    for factors, coefficient in terms_of(condition).items():
        if coefficient < 0:
            right -= coefficient * product(atom.size for atom in factors)
    return f"{condition + right} >= {right}"
