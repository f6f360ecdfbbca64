"""Two passes that take several rows at a time: `block_rows` for their scalar work, and `jam_rows` for their loads."""

import itertools
import math

from fusetrace.codegen.cpu.scaled_sums import scaled_sums
from fusetrace.codegen.loop_ir.costs import code_size, estimate, is_short
from fusetrace.codegen.loop_ir.loops import Body, Buffer, Load, Loop, Statement, Store, counter, enclose
from fusetrace.codegen.loop_ir.traversal import (
    branches,
    buffers_of,
    map_bodies,
    map_loops,
    strip,
    substitute_body,
    walk,
)
from fusetrace.ir.sizes import Size, stride_of, symbols_of

JAMMED_ROWS = 4
_BLOCK_ROWS = 32
_BLOCK_ELEMENTS = 2**12  # so that a block of float64 stays in the first-level cache
_SLOW_SCALAR = 8  # the code size of a row's scalar work that is worth doing in vectors
_LARGE_BYTES = 2**19
_LIGHT_BODY = 80  # the most code size that is worth a copy for each jammed row


def block_rows(body: Body) -> Body:
    """Take short rows in blocks, so that what is computed once for each row runs in vectors too.

    In `np.log(x.max(1))` on rows of 20, the scalar `log` would take longer than the row. So the loop over rows is
    strip-mined, and the loop over one block is distributed over the parts of its body:

        for i < 96:                                for i0 < 3:
          for j < 20:                                for i1 < 32:
            m[i] maximum= x[i, j]            ->        for j < 20:
          y[i] = log(m[i])                               m[32*i0 + i1] maximum= x[32*i0 + i1, j]
                                                     for i1 < 32:
                                                       y[32*i0 + i1] = log(m[32*i0 + i1])

    The last loop is innermost now, so `vectorize` takes it. This runs before `shrink_buffers`, which then leaves `m`
    room for one block.
    """
    return map_loops(body, _blocked)


def _runs(body: Body) -> list[Body]:
    """`body` cut into parts: each long loop alone, and the statements between such loops together."""
    runs: list[Body] = []
    for is_long, statements in itertools.groupby(body, _is_long_loop):
        if is_long:
            runs += [(loop,) for loop in statements]
        else:
            runs.append(tuple(statements))
    return runs


def _is_long_loop(s: Statement) -> bool:
    if not isinstance(s, Loop):
        return False
    return not is_short(s.extent) or any(path[-1].mode == "vector" for _, path in walk([s]))


def _blocked(loop: Loop) -> Loop:
    inner = [s for s in loop.body if isinstance(s, Loop) and not is_short(s.extent)]
    if loop.role == "serial" or loop.mode != "plain" or not inner or estimate(loop.extent) < 8:
        return loop
    # The steps of a loop that the user wrote reuse their buffers, and so cannot be taken apart.
    if loop.number is not None or code_size(s for s in loop.body if s not in inner) < _SLOW_SCALAR:
        return loop
    longest = max(math.prod(estimate(nested.extent) for nested in path) for _, path in walk(inner))
    rows = min(_BLOCK_ROWS, _BLOCK_ELEMENTS // longest // 8 * 8)  # whole vectors
    if not rows:
        return loop
    if isinstance(loop.extent, int) and loop.extent <= rows:
        # One block takes all rows. Its loops stay in a loop of one iteration, since a loop must come back.
        once = counter(f"{loop.counter.name}0", 1)
        return Loop(once, 1, tuple(loop._replace(body=run) for run in _runs(loop.body)))
    header, block = strip(loop, rows)
    return header._replace(body=tuple(block._replace(body=run) for run in _runs(block.body)))


def jam_rows(body: Body) -> Body:
    """Unroll and jam: run four neighbouring rows through one vector loop, if they touch the same elements.

    In `a @ v`, the four then share each load of `v`, and their sums hide each other's latency. The rows of a stencil
    share their neighbours in the same way, and those of a column sum share the loads and stores of its totals.

        for i < 40:                                for i0 < 10:
          y[i] = 0.0                                 unrolled for i1 < 4:
          vector for j < 200 by 16, 8:       ->        y[4*i0 + i1] = 0.0
            y[i] add= a[200*i + j] * v[j]            vector for j < 200 by 8:
                                                       unrolled for i1 < 4:
                                                         y[4*i0 + i1] add= a[800*i0 + 200*i1 + j] * v[j]

    Rows that are left over run in a loop of the old form.
    """
    result: list[Statement] = []
    for s in body:
        if isinstance(s, Loop) and _can_jam(s) and _shares_elements(s):
            result += _jammed(s)
        else:
            result.append(map_bodies(s, jam_rows))
    return tuple(result)


def _only_loops(loop: Loop) -> list[Loop]:
    """The chain of loops within `loop`, from the outside in, if each body has just one and none is unrolled, or []."""
    inner = [s for s in loop.body if isinstance(s, Loop)]
    if len(inner) != 1 or inner[0].mode == "unrolled":
        return []
    deeper = _only_loops(inner[0])
    return [*inner, *deeper] if deeper or not any(isinstance(s, Loop) for s in inner[0].body) else []


def _can_jam(loop: Loop) -> bool:
    """Whether `loop` goes over enough rows, each a light vector loop, and interleaving them is legal."""
    if loop.mode != "plain" or loop.role == "serial" or estimate(loop.extent) < 2 * JAMMED_ROWS:
        return False
    chain = _only_loops(loop)
    if not chain or chain[-1].mode != "vector" or code_size(loop.body) > _LIGHT_BODY or branches(loop.body):
        return False
    if scaled_sums(chain[-1]):  # `factor_scales` saves it more
        return False
    if any(loop.counter in symbols_of(s.extent) for s in chain) or any(len(s.body) > 1 for s in chain[:-1]):
        return False
    # The jammed rows share all buffers, so each store must go to the row's own element or add to a common total. A
    # register may be shared if each row is done with it within one step of the vector loop.
    outside = set(buffers_of(s for s in loop.body if s is not chain[0]))

    def is_safe(store: Store) -> bool:
        if store.buffer.space == "register":
            return store.buffer not in outside
        return loop.counter in store.over | symbols_of(store.at[0])

    return all(is_safe(s) for s, _ in walk(loop.body) if isinstance(s, Store))


def _shares_elements(loop: Loop) -> bool:
    """Whether the next row touches some vector that this one does, and all accesses are contiguous or uniform."""
    vector = _only_loops(loop)[-1]
    this_row: set[tuple[Buffer, Size]] = set()
    next_row: set[tuple[Buffer, Size]] = set()
    for s in vector.body:
        if isinstance(s, Load | Store) and s.buffer.space != "register":
            along, across = stride_of(s.at[0], vector.counter), stride_of(s.at[0], loop.counter)
            if along not in (0, 1) or across is None:
                return False
            if along:
                this_row.add((s.buffer, s.at[0]))
                next_row.add((s.buffer, s.at[0] + across))
    return not this_row.isdisjoint(next_row)


def _streams_rows(loop: Loop) -> bool:
    """Whether each row reads its own part of one large array, and writes no vector: a matrix times a vector.

    Then the jammed rows are taken from four parts of the loop. Memory serves four long runs faster than short ones.
    """
    vector = _only_loops(loop)[-1]
    along = [s for s in vector.body if isinstance(s, Load | Store) and stride_of(s.at[0], vector.counter) == 1]
    own = [s for s in along if stride_of(s.at[0], loop.counter) != 0]
    return (
        len(own) == 1
        and isinstance(own[0], Load)
        and loop.role == "free"
        and estimate(own[0].buffer.type.nbytes) > _LARGE_BYTES
    )


def _jammed(loop: Loop) -> list[Statement]:
    """The loop over groups of rows, and the loop over the rest if there may be any."""
    name, whole = loop.counter.name, loop.extent // JAMMED_ROWS
    group, row = counter(f"{name}0", loop.counter.limit // JAMMED_ROWS), counter(f"{name}1", JAMMED_ROWS)
    rows = Loop(row, JAMMED_ROWS, (), loop.role, "unrolled")
    body: list[Statement] = []
    is_spread = isinstance(whole, int) and _streams_rows(loop)
    position = row.size * whole + group.size if is_spread else group.size * JAMMED_ROWS + row.size
    for run in _runs(substitute_body(loop.body, {loop.counter: position})):
        if chain := _only_loops(loop._replace(body=run)):
            vector = chain[-1]._replace(widths=_narrower(chain[-1]))
            body += enclose([*chain[:-1], vector, rows], vector.body)
        else:
            body.append(rows._replace(body=run))
    rest = counter(f"{name}2", JAMMED_ROWS - 1)
    tail = substitute_body(loop.body, {loop.counter: whole * JAMMED_ROWS + rest.size})
    left_over = [Loop(rest, loop.extent % JAMMED_ROWS, tail, loop.role)] if loop.extent % JAMMED_ROWS != 0 else []
    return [Loop(group, whole, tuple(body), loop.role), *left_over]


def _narrower(vector: Loop) -> tuple[int, ...]:
    """The widths of a vector loop once it is jammed. The rows now hide latency, so each takes fewer vectors a step."""
    wide, *tail = vector.widths
    if wide < 8 or wide & (wide - 1):  # hardly more than one vector, or a short row in one step
        return vector.widths
    narrow = wide // (2 if code_size(vector.body) < 16 or wide % 16 else 4)
    if 1 in tail:  # it finishes any extent
        return (narrow, *[width for width in tail if width < narrow])
    return (narrow, tail[0] % narrow) if tail and tail[0] % narrow else (narrow,)
