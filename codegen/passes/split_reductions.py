"""The passes on reductions, which split them for accuracy or among tasks, and then initialize their totals.

Until `start_reductions`, a reduction is a single `Store` that names the loops it runs over and the value it starts
from. So passes can move and split those loops without minding where a total is initialized.
"""

import math
from collections.abc import Callable, Iterator

from fusetrace.codegen.loop_ir.costs import estimate, is_unbounded
from fusetrace.codegen.loop_ir.loops import (
    Body,
    Buffer,
    Load,
    Loop,
    Path,
    Statement,
    Store,
    Temp,
    counter,
    enclose,
    index_symbols,
    whole_loop,
)
from fusetrace.codegen.loop_ir.traversal import map_bodies, map_loops, rewrite, strip, walk
from fusetrace.ir.layout import flat_index
from fusetrace.ir.ops.elementwise import add
from fusetrace.ir.sizes import Binary, product, terms_of
from fusetrace.ir.types import ArrayType, is_float

# The most terms that are added one after another. A longer sum is a tree of such runs, which is
# about as accurate as pairwise summation and nearly as fast as a plain loop.
RUN = 32
_LONG_AXIS = 2**20  # a varying loop within one task is planned for as this; past it, the last run of a sum grows


def start_reductions(body: Body) -> Body:
    """Store each reduction's starting value, just before the outermost loop that it runs over.

        for i < 20:                                     for j < 9:
          for j < 9:                              ->      s[j] = 0.0
            s[j] add= x[9*i + j] from 0.0               for i < 20:
                                                          for j < 9:
                                                            s[j] add= x[9*i + j]

    The loops within that one which choose the element, here `j`, are repeated around the new store.
    """
    result: list[Statement] = []
    for s in body:
        if isinstance(s, Loop):
            result += _started(s)
        else:
            result.append(map_bodies(s, start_reductions))
    return tuple(result)


def _started(loop: Loop) -> Iterator[Statement]:
    running: dict[Statement, Store] = {}
    for store, path in _reductions(loop):
        assert store.start is not None
        running[store] = store._replace(start=None)
        yield from enclose(kept_loops(store, path), [Store(store.buffer, store.at, store.start)])
    yield loop._replace(body=start_reductions(rewrite(loop.body, lambda s: running.get(s, s))))


def cascade(body: Body) -> Body:
    """Split each long sum of floats into runs of at most 32 terms, and sum their totals in the same way.

        for i < 640:                              for i0 < 20:
          s[0] add= x[i] from 0.0           ->      for i1 < 32:
                                                      part[0] add= x[32*i0 + i1] from 0.0
                                                    s[0] add= part[0] from 0.0

    The rounding error then grows with the logarithm of the length, as with NumPy's pairwise summation, and not with the
    length itself. Integer sums and running totals are left alone.
    """
    return _each_loop(_each_loop(body, _split_vector_sum), _split_sum)


def _each_loop(body: Body, change: Callable[[Loop], Loop | None]) -> Body:
    """Change each loop for as long as `change` offers something, from the innermost out."""

    def repeatedly(loop: Loop) -> Loop:
        while (changed := change(loop)) is not None:
            loop = changed
        return loop

    return map_loops(body, repeatedly)


def _reductions(loop: Loop) -> Iterator[tuple[Store, Path]]:
    """The reductions over `loop` that have not started yet."""
    for statement, path in walk([loop]):
        if isinstance(statement, Store) and statement.start and loop.counter in statement.over:
            yield statement, path


def _float_sums(loop: Loop) -> dict[Store, Path]:
    """The sums over `loop` that may be regrouped, which a running total may not."""
    sums = {s: path for s, path in _reductions(loop) if s.combine is add and is_float(s.value.dtype)}
    read = {s.buffer for s, _ in walk(loop.body) if isinstance(s, Load)} if sums else set()
    return {store: path for store, path in sums.items() if store.buffer not in read}


def kept_loops(store: Store, path: Path) -> list[Loop]:
    """The loops of `path` that choose which element `store` adds to."""
    used = index_symbols(store.at) - store.over
    return [loop._replace(role="free") for loop in path if loop.counter in used]


def _split_vector_sum(loop: Loop) -> Loop | None:
    """Cut a vector loop that holds a long sum into chunks, or return None.

    Each lane has a total of its own until the loop ends. So a run is 32 steps, and needs no buffer for its part.
    """
    if loop.mode != "vector" or _longest(loop) <= RUN * loop.widths[0] or not _float_sums(loop):
        return None
    header, chunk = strip(loop, RUN * loop.widths[0])
    return header._replace(body=(chunk,))


def _split_sum(loop: Loop) -> Loop | None:
    """Sum each chunk of a plain `loop` into a local buffer, and add that to the total. None if its sums are short."""
    sums = _float_sums(loop) if loop.mode == "plain" else {}
    inner = max((_terms(store, path[1:]) for store, path in sums.items()), default=0)
    if inner * _longest(loop) <= RUN:
        return None
    header, chunk = strip(loop, max(1, RUN // inner))
    parts: dict[Statement, Store] = {}
    merges: list[Statement] = []
    for store, path in _float_sums(header._replace(body=(chunk,))).items():
        kept = kept_loops(store, path[1:])
        axes = sorted(kept, key=lambda loop: loop.mode == "vector")  # so that its lanes are neighbours in the part
        shape = tuple(loop.counter.limit for loop in axes)
        part = Buffer(ArrayType(store.value.dtype, shape), "local")
        at = (flat_index(tuple(loop.counter.size for loop in axes), shape),)
        inside = store.over & {loop.counter for loop in path[1:]}
        parts[store] = store._replace(buffer=part, at=at, over=inside)
        value = Temp(store.value.dtype)
        merges += enclose(kept, [Load(value, part, at), store._replace(value=value, over=store.over - inside)])
    return header._replace(body=(*rewrite([chunk], lambda s: parts.get(s, s)), *merges))


def _terms(store: Store, path: Path) -> int:
    """How many additions to its element `store` makes within `path`."""
    loops = [loop for loop in path if loop.counter in store.over and loop.mode == "plain"]
    return math.prod(map(_longest, loops))


def _longest(loop: Loop) -> int:
    """The most iterations of `loop`, to plan a sum for.

    A varying axis counts as `_LONG_AXIS`. A loop over chunks of it, such as `(n + 31) // 32`, counts as that many
    chunks, so that the splitting comes to an end.
    """
    limit = loop.counter.limit
    if not is_unbounded(limit):
        return estimate(limit)
    divisors = [atom.b for factors in terms_of(limit) for atom in factors if isinstance(atom, Binary)]
    chunk = max([1, *[divisor for divisor in divisors if isinstance(divisor, int)]])
    return math.ceil(_LONG_AXIS / chunk)


def reduce_apart(body: Body, headers: list[Loop]) -> tuple[Body, Body]:
    """Privatize each reduction that runs over the task loops `headers`. Returns a task's new body, and the merge.

    In a task `i0` of 16, `s[j] add= ...` on an `s` of 9 elements becomes `parts[9*i0 + j] add= ...`. The merge runs
    after all tasks, and combines the parts in a fixed order:

        for i < 16:
          for j < 9:
            s[j] add= parts[9*i + j]
    """
    parts: dict[Statement, Store] = {}
    merge: list[Statement] = []
    for store, _ in walk(body):
        if not isinstance(store, Store):
            continue
        across = [header.counter for header in headers if header.counter in store.over]
        if across:
            size, limits = store.buffer.type.size, tuple(c.limit for c in across)
            buffer = Buffer(ArrayType(store.value.dtype, (product(limits), size)))
            at = flat_index(tuple(c.size for c in across), limits) * size + store.at[0]
            parts[store] = store._replace(buffer=buffer, at=(at,), over=store.over - set(across))
            merge += _merge(buffer, store)
    return rewrite(body, lambda s: parts.get(s, s)), tuple(merge)


def _merge(parts: Buffer, store: Store) -> Body:
    count, size = parts.type.shape
    part, element, value = counter("i", count), counter("j", size), Temp(parts.type.dtype)
    load = Load(value, parts, (part.size * size + element.size,))
    total = store._replace(at=(element.size,), value=value, over=frozenset([part]))
    return enclose([whole_loop(part)._replace(role="reduce"), whole_loop(element)], [load, total])
