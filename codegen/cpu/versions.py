"""Gives a kernel over rows of varying length a second version, for the length that they had in the example.

Most often only the number of rows varies. Code for a known short row is several times as fast, since it needs no loops
to end it and may be unrolled. Both versions are launched, and the one that does not apply has no tasks:

    for i < n:                                  kernel0, if m == 3:               kernel1, otherwise:
      for j < m: s[i] add= x[m*i + j]     ->      for i < n:                        (as it was)
                                                    for j < 3: s[i] add= x[3*i + j]
"""

from collections.abc import Iterable

from fusetrace.codegen.loop_ir.loops import Body, Call, Loop, Values, counter
from fusetrace.codegen.loop_ir.traversal import contains, map_loops, substitute_body, walk
from fusetrace.ir.sizes import Size, Symbol, maximum, minimum, product, substitute, symbols_of

_LONGEST_ROW = 128  # a longer one runs about as fast at any length


def short_examples(symbols: Iterable[Symbol]) -> dict[Symbol, int]:
    """The sizes among these that a kernel might get a version for, with their values."""
    return {symbol: symbol.example for symbol in symbols if symbol.example and symbol.example <= _LONGEST_ROW}


def versions(body: Body) -> list[tuple[Body, Size]]:
    """Each version of `body`, with a size that is 1 if it applies and else 0."""
    paths = [path for _, path in walk(body)]
    rows = {symbol for path in paths if len(path) > 1 for symbol in symbols_of(path[-1].extent)}
    outermost = {symbol for path in paths if path for symbol in symbols_of(path[0].extent)}
    values = short_examples(sorted(rows - outermost, key=lambda symbol: symbol.order))
    is_plain = all(loop.mode == "plain" for path in paths for loop in path)
    if not values or not is_plain or contains(body, Call):
        return [(body, 1)]
    # 1 - min(|size - n|, 1) is 1 if the size is n, and else 0.
    applies = product(1 - minimum(maximum(s.size - n, n - s.size), 1) for s, n in values.items())
    return [(_specialized(body, values), applies), (body, 1 - applies)]


def _specialized(body: Body, values: Values) -> Body:
    def with_known_limit(loop: Loop) -> Loop:
        own = counter(loop.counter.name, substitute(loop.counter.limit, values))
        return loop._replace(counter=own, body=substitute_body(loop.body, {loop.counter: own.size}))

    return map_loops(substitute_body(body, values), with_known_limit)
