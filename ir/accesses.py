"""Where a region reads and writes one of its arrays, through all the values that writes in place make of it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from fusetrace.ir.graph import Graph, Op, Operand
from fusetrace.ir.ops import checks, indexing
from fusetrace.ir.ops.indexing import SliceParams, Span, Window, ends_of
from fusetrace.ir.region import in_place_pairs
from fusetrace.ir.sizes import Size, Symbol, proved_negative, substitute


class Access(NamedTuple):
    """A window, which may mention the symbols of regions within the one that was asked about."""

    window: Window
    writes: bool


def accesses_to(graph: Graph, position: int) -> list[Access]:
    """The reads and writes of the parameter at `position`, and of each later version of it."""
    param = graph.params[position]
    versions: set[Operand] = {param}
    found: list[Access] = []
    for op in graph.ops:
        for n, x in enumerate(op.operands):
            if x in versions:
                found += accesses_by(op, n)
                versions.update(op.results[result] for result, operand in in_place_pairs(op).items() if operand == n)
    return found


def accesses_by(op: Op, n: int) -> list[Access]:
    """The reads and writes that `op` makes to its operand `n`."""
    everything = indexing.whole(op.operands[n].shape)
    if op.primitive is checks.check:
        return []
    if op.regions:
        position = n - (len(op.operands) - len(op.regions[0].params))
        if position < 0 or op.regions[0].params[position].type != op.operands[n].type:  # it is read row by row
            return [Access(everything, False)]
        found = [access for region in op.regions for access in region.recall(accesses_to, position)]
        kept = [result for result, operand in in_place_pairs(op).items() if operand == n]
        for region in op.regions:
            origins = region.recall(origins_of)
            if any(origin == position and result not in kept for result, origin in enumerate(origins)):
                found.append(Access(everything, False))  # it is handed on as another array
            if any(origins[result] != position for result in kept):
                found.append(Access(everything, True))  # it is replaced as a whole
        return found
    writes = n == 0 and bool(in_place_pairs(op))
    is_window = n == 0 and isinstance(op.params, SliceParams)
    return [Access(SliceParams.of(op).window if is_window else everything, writes)]


def origins_of(graph: Graph, descent: Callable[[Op], Mapping[int, int]] = in_place_pairs) -> list[int | None]:
    """For each output, the position of the parameter that it is or descends from, by default through writes in place.

    `descent` maps the position of a result of an operation to that of the operand that it descends from.
    """
    origins: dict[Operand, int | None] = {x: n for n, x in enumerate(graph.params)}
    for op in graph.ops:
        for result, operand in descent(op).items():
            origins[op.results[result]] = origins.get(op.operands[operand])
    return [origins.get(x) for x in graph.outputs]


def are_apart(a: Window, b: Window) -> bool:
    """Whether two windows are proved to share no element, with one value for each symbol that both mention."""
    pairs = zip(map(ends_of, a), map(ends_of, b))
    return any(proved_negative(p[1] - q[0]) or proved_negative(q[1] - p[0]) for p, q in pairs)


def symbols_in(window: Window) -> set[Symbol]:
    """The symbols that `window` mentions."""
    return {symbol for entry in window for end in ends_of(entry) if not isinstance(end, int) for symbol in end.symbols}


def in_earlier_step(index: Symbol | None, own: Iterable[Symbol]) -> dict[Symbol, Size]:
    """New symbols for some step before `index` of a loop, whose body binds `own`. With None, for the same step."""
    renamed: dict[Symbol, Size] = {index: Symbol(index.name, limit=index.size).size} if index else {}
    for symbol in sorted(own, key=lambda symbol: symbol.order):
        limit = None if symbol.limit is None else substitute(symbol.limit, renamed)
        renamed[symbol] = Symbol(symbol.name, *symbol.bounds, limit).size
    return renamed


def moved(window: Window, values: Mapping[Symbol, Size]) -> Window:
    """`window` with symbols replaced."""
    return tuple(
        Span(substitute(x.start, values), substitute(x.length, values), x.step)
        if isinstance(x, Span)
        else substitute(x, values)
        for x in window
    )
