"""Keeps in a register the element that one step stores and the next one loads.

A recurrence would otherwise wait in every step for its own store to come back from memory, which takes longer than
its arithmetic.

    for t < 99:                            l[0] = x[0]
      t0 = x[t]                            for t < 99:
      x[t + 1] = f(t0)           ->          t0 = l[0]
                                             x[t + 1] = l[0] = f(t0)
"""

from fusetrace.codegen.loop_ir.dependence import proved_nonzero
from fusetrace.codegen.loop_ir.loops import Body, Buffer, Load, Loop, Statement, Store, Temp, has_indirect, if_positive
from fusetrace.codegen.loop_ir.traversal import accesses, bound_symbols, map_bodies, walk
from fusetrace.ir.sizes import Size, stride_of, substitute, symbols_of
from fusetrace.ir.types import ArrayType

_MOST_STORES = 16  # to one buffer, in a step that is worth the search


def forward_stores(body: Body) -> Body:
    """`body`, in whose serial loops no load waits for a store of the step before."""
    result: list[Statement] = []
    for s in body:
        s = map_bodies(s, forward_stores)
        result += _forwarded(s) if isinstance(s, Loop) and s.role == "serial" and s.number is not None else [s]
    return tuple(result)


def _forwarded(loop: Loop) -> Body:
    body, starts, ends = list(loop.body), list[Statement](), list[Statement]()
    scalars: dict[Store, Buffer] = {}
    for position, load in enumerate(loop.body):
        if isinstance(load, Load) and (store := _source(loop, load, position)):
            if store not in scalars:
                scalars[store], first = Buffer(ArrayType(load.result.dtype, ()), "local"), Temp(load.result.dtype)
                at = substitute(load.at[0], {loop.counter: 0})
                starts += [Load(first, load.buffer, (at,)), Store(scalars[store], (0,), first)]
                ends.append(Store(scalars[store], (0,), store.value))
            body[position] = Load(load.result, scalars[store], (0,))
    return (*if_positive(loop.extent, starts), loop._replace(body=(*body, *ends))) if starts else (loop,)


def _source(loop: Loop, load: Load, position: int) -> Store | None:
    """The store of the step before whose value the `load` at `position` is sure to read."""
    (at,) = load.at
    if stride_of(at, loop.counter) in (0, None) or loop.mode == "endless":
        return None
    stores = [(n, s) for n, s in enumerate(loop.body) if isinstance(s, Store) and s.buffer is load.buffer]
    if not 0 < len(stores) <= _MOST_STORES or not _are_plain(loop, load.buffer, [at, *[s.at[0] for _, s in stores]]):
        return None
    # From the load backwards in time: this step's stores, and then those of the step before.
    if not all(proved_nonzero(s.at[0] - at) for n, s in stores if n < position):
        return None
    later = substitute(at, {loop.counter: loop.counter.size + 1})
    for _, store in reversed(stores):
        if store.at[0] == later:
            return None if store.combine else store
        if not proved_nonzero(store.at[0] - later):
            return None
    return None


def _are_plain(loop: Loop, buffer: Buffer, positions: list[Size]) -> bool:
    """Whether the loop's own stores are its only writes to `buffer`, and their `positions` follow from its counter."""
    nested = [inner for s in loop.body if not isinstance(s, Store) for inner, _ in walk([s])]
    if any(target is buffer and writes for s in nested for target, _, writes in accesses(s)):
        return False
    own = bound_symbols(loop.body)
    return all(not has_indirect(at) and own.isdisjoint(symbols_of(at)) for at in positions)
