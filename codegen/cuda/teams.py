"""Shares the body of one task among the threads of a block, which are its *team*.

Each inner loop is dealt out to the threads in turn, so that their accesses coalesce. A reduction gives each thread a
total of its own, and joins those in two rounds. Scalar code and branches run on the first thread. Each loop over
threads ends in a barrier. For a row of `x.max(1)`:

    for j < 1000:                         threads for thread < 128:
      t0 = m0[1000*i + j]                   for j_ < ((-thread + 103) // 128) + 8:
      m1[i] maximum= t0 from -inf   ->        t0 = m0[1000*i + 128*j_ + thread]
                                              l1[0] maximum= t0 from -inf
                                            t1 = l1[0]
                                            l2[thread] = t1
                                          threads for thread < 16:
                                            unrolled for many < 8:
                                              t2 = l2[16*many + thread]
                                              l3[thread] maximum= t2 from -inf
                                          threads for thread < 1:
                                            unrolled for each < 16:
                                              t3 = l3[each]
                                              m1[i] maximum= t3 from -inf
"""

import itertools
from collections.abc import Iterable, Sequence

from fusetrace.codegen.loop_ir.costs import SHORT_AXIS, estimate
from fusetrace.codegen.loop_ir.loops import (
    Body,
    BreakUnless,
    Buffer,
    Counter,
    Load,
    Loop,
    Statement,
    Store,
    Temp,
    counter,
    enclose,
    whole_loop,
)
from fusetrace.codegen.loop_ir.traversal import branches, rewrite, same_level, substitute_body, walk
from fusetrace.codegen.passes.reshape_loops import perfect_nest
from fusetrace.codegen.passes.split_reductions import kept_loops
from fusetrace.ir.layout import flat_index, split_index
from fusetrace.ir.sizes import Size, Symbol, ceil_div, product, symbols_of
from fusetrace.ir.types import ArrayType

WARP, MOST_THREADS = 32, 256
_FAN = 16  # the totals of a block are joined into so many, and then into one


def width(body: Iterable[Statement]) -> int:
    """The most iterations in `body` that could run at once. An `If` counts as 1, since one thread runs all of it."""
    loops = [s for s in body if isinstance(s, Loop) and s.mode != "unrolled" and not _breaks_in_branch(s)]
    return max((width(s.body) * (1 if s.role == "serial" else estimate(s.extent)) for s in loops), default=1)


def _breaks_in_branch(loop: Loop) -> bool:
    """Only the thread that runs the branch would leave such a loop, so that thread must run the whole loop."""
    if loop.role != "serial":
        return False
    return any(isinstance(s, BreakUnless) for branch in branches(loop.body) for s in same_level(branch))


def box(body: Body) -> list[Loop]:
    """The perfectly nested loops of `body` whose iteration space is rectangular, so that they can be interchanged."""
    loops: list[Loop] = []
    for loop in perfect_nest(body):
        if not symbols_of(loop.extent).isdisjoint(outer.counter for outer in loops):
            break
        loops.append(loop)
    return loops


def suits_threads(body: Body) -> bool:
    """Whether each iteration of the free outer loops of `body` is best left to one thread."""
    nest = box(body)
    if not any(loop.role == "free" for loop in nest):
        return width(body) <= SHORT_AXIS
    within = nest[-1].body
    if nest[-1].role == "reduce":
        within = enclose([loop for loop in nest if loop.role != "free"], within)
    return width(within) <= WARP


def in_team(body: Body, threads: int) -> Body:
    """`body`, with every statement that is not under a loop over threads put under one."""
    if isinstance(body[-1], BreakUnless):  # all threads must read the condition, and leave together
        return (*in_team(body[:-2], threads), *body[-2:])
    result: list[Statement] = []
    for is_shared, run in itertools.groupby(body, lambda s: _has_threads(s) or width([s]) > SHORT_AXIS):
        if is_shared:
            result += [new for loop in run if isinstance(loop, Loop) for new in _shared(loop, threads)]
        else:
            result.append(_threads(1)._replace(body=tuple(run)))
    return tuple(result)


def _has_threads(s: Statement) -> bool:
    return isinstance(s, Loop) and (s.mode == "threads" or any(map(_has_threads, s.body)))


def _threads(count: int) -> Loop:
    return Loop(counter("thread", count), count, (), mode="threads")


def _shared(loop: Loop, threads: int) -> Body:
    """`loop`, run by the team: dealt out if it is free or a plain reduction, and else run in step around its body."""
    if loop.mode == "threads":
        return (loop,)
    if not _has_threads(loop):
        nest = box((loop,))
        if suits_threads((loop,)):
            free = [loop for loop in nest if loop.role == "free"]
            return (_dealt(free, enclose([loop for loop in nest if loop.role != "free"], nest[-1].body), threads),)
        if width(nest[-1].body) <= WARP and _reduce_alike(nest):
            return _reduced(_dealt(nest, nest[-1].body, threads))
    return (loop._replace(body=in_team(loop.body, threads)),)


def _reduce_alike(nest: Sequence[Loop]) -> bool:
    """Whether these are loops of reductions, of which each runs over all of them or over none."""
    counters: set[Symbol] = {loop.counter for loop in nest}
    stores = [s for s, _ in walk(nest[-1].body) if isinstance(s, Store)]
    is_alike = all(counters <= s.over or counters.isdisjoint(s.over) for s in stores)
    return is_alike and all(loop.role == "reduce" for loop in nest)


def _dealt(loops: Sequence[Loop], body: Body, threads: int) -> Loop:
    """`body` under `loops`, flattened and dealt out: a thread takes the iterations `thread`, `thread + threads`..."""
    team, extents = _threads(threads), tuple(loop.extent for loop in loops)
    name, thread = "".join(loop.counter.name for loop in loops), team.counter.size
    step = counter(f"{name}_", ceil_div(product(loop.counter.limit for loop in loops), threads))
    flat = step.size * threads + thread
    values: dict[Symbol, Size] = {loop.counter: at for loop, at in zip(loops, split_index(flat, extents))}
    steps = Loop(step, ceil_div(product(extents) - thread, threads), substitute_body(body, values), loops[0].role)
    return team._replace(body=(steps,))


def _reduced(team: Loop) -> Body:
    """`team`, whose threads must not add to the same elements, and the two rounds that join their totals."""
    (steps,), thread, threads = team.body, team.counter, int(team.extent)
    few, last = _threads(_FAN), _threads(1)
    many, each = counter("many", threads // _FAN), counter("each", _FAN)
    own: dict[Statement, Store] = {}  # for each reduction, the store into the thread's own total
    publishing: list[Statement] = []
    first_round: list[Statement] = []
    second_round: list[Statement] = []
    for store, path in walk([steps]):
        if isinstance(store, Store) and thread in store.over:
            kept, inside = kept_loops(store, path[1:]), store.over & {loop.counter for loop in path}
            private, per_thread, per_fan = (_Totals(store, kept, count) for count in (1, threads, _FAN))
            own[store] = private.store(0)._replace(over=inside)
            publishing += private.move(0, per_thread.store(thread.size)._replace(combine=None, start=None))
            first_round += per_thread.join(many, many.size * _FAN + few.counter.size, per_fan.store(few.counter.size))
            second_round += per_fan.join(each, each.size, store._replace(over=store.over - inside - {thread}))
    summing = rewrite([steps], lambda s: own.get(s, s))
    return (
        team._replace(body=(*summing, *publishing)),
        few._replace(body=tuple(first_round)),
        last._replace(body=tuple(second_round)),
    )


class _Totals:
    """A local buffer with `count` partial totals for each element that a reduction adds to within the `kept` loops."""

    def __init__(self, of: Store, kept: Sequence[Loop], count: int) -> None:
        shape = tuple(loop.counter.limit for loop in kept)
        self.of, self.kept = of, kept
        self.buffer = Buffer(ArrayType(of.value.dtype, (product(shape) * count,)), "local")
        self.first = flat_index(tuple(loop.counter.size for loop in kept), shape) * count

    def store(self, n: Size) -> Store:
        """The reduction, sent to total number `n`."""
        return self.of._replace(buffer=self.buffer, at=(self.first + n,), over=frozenset())

    def move(self, n: Size, to: Store) -> Body:
        """Statements that hand total number `n` of each element to the store `to`."""
        value = Temp(self.of.value.dtype)
        return enclose(self.kept, [Load(value, self.buffer, (self.first + n,)), to._replace(value=value)])

    def join(self, over: Counter, n: Size, to: Store) -> Body:
        """An unrolled loop `over` some totals, which reduces them with the store `to`."""
        header = whole_loop(over)._replace(role="reduce", mode="unrolled")
        return enclose([header], self.move(n, to._replace(over=to.over | {over})))
