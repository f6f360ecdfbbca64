"""Two passes that ask for memory before it is needed: `prefetch_rows` and `prefetch_streams`."""

from fusetrace.codegen.loop_ir.costs import code_size, estimate
from fusetrace.codegen.loop_ir.loops import Body, Buffer, Load, Loop, Path, Prefetch, Statement, Store, has_indirect
from fusetrace.codegen.loop_ir.traversal import map_bodies, map_loops, walk
from fusetrace.ir.sizes import Size, stride_of, terms_of

_HEAVY_BODY = 20  # the least code size that takes long enough to hide a fetch
_ROWS_IN_CACHE = 16  # so many rows must fit
_STREAMED_BYTES = 2**24  # a larger array outgrows a core's share of the last-level cache
_STREAMED_NARROW_BYTES = 2**16
_AHEAD_BYTES = 2048  # about what memory can deliver to one core while it answers a request


def prefetch_rows(body: Body, cache_bytes: int) -> Body:
    """Overlap the memory traffic of a row with its arithmetic.

    A softmax makes three passes over each row. The first and the last are light, and wait for memory, while the one
    with `exp` leaves memory idle. So the heaviest loop prefetches for the others: the next row of what an earlier loop
    reads, and this row of what a later one writes.

        for i < 200:
          vector for j < 400: m[0] maximum= x[400*i + j]
          vector for j < 400:
            prefetch x[400*i + j + 400]      # new
            prefetch y[400*i + j]            # new
            e[j] = exp(x[400*i + j] - m[0])
            s[0] add= e[j]
          vector for j < 400: y[400*i + j] = e[j] / s[0]

    Only arrays that are larger than the cache get a hint, and only if a row is small enough to stay there until then.
    """
    return map_loops(body, lambda rows: _prefetching(rows, cache_bytes))


def _prefetching(rows: Loop, cache_bytes: int) -> Loop:
    loops = [s for s in rows.body if isinstance(s, Loop) and s.mode == "vector"]
    heavy = max(loops, key=lambda loop: code_size(loop.body), default=None)
    if heavy is None or code_size(heavy.body) < _HEAVY_BODY or rows.mode != "plain":
        return rows

    hints = []
    for access, position in _first_accesses(loops):
        loop, (at,) = loops[position], access.at
        row_stride = stride_of(at, rows.counter)
        if loop is heavy or loop.counter is not heavy.counter or row_stride is None or row_stride == 0:
            continue
        array = access.buffer.type
        row_bytes = estimate(loop.extent) * array.dtype.itemsize
        if stride_of(at, loop.counter) == 1 and _ROWS_IN_CACHE * row_bytes < cache_bytes < estimate(array.nbytes):
            has_run = position < loops.index(heavy)
            hints.append(Prefetch(access.buffer, (at + row_stride if has_run else at,)))
    hinted = heavy._replace(body=(*hints, *heavy.body))
    return rows._replace(body=tuple(hinted if s is heavy else s for s in rows.body))


def _first_accesses(loops: list[Loop]) -> list[tuple[Load | Store, int]]:
    """The first access to each array in memory, which is the one that misses, and the position of its loop."""
    first: dict[Buffer, tuple[Load | Store, int]] = {}
    for position, loop in enumerate(loops):
        for s in loop.body:
            if isinstance(s, Load | Store) and s.buffer.space == "memory":
                first.setdefault(s.buffer, (s, position))
    return list(first.values())


def prefetch_streams(body: Body, path: Path = ()) -> Body:
    """Run ahead of each vector loop that sweeps an array too large for any cache.

    The CPU's own prefetcher stops at the end of each page of 4 kB, and takes some misses to start again.

        vector for i < 4000000:              vector for i < 4000000:
          y[i] = x[i] + x[i + 1]      ->       prefetch near x[i + 257]
                                               prefetch near y[i + 256]
                                               y[i] = x[i] + x[i + 1]
    """

    def hinted(s: Statement) -> Statement:
        if not isinstance(s, Loop):
            return map_bodies(s, lambda inner: prefetch_streams(inner, path))
        is_vector = any(loop.mode == "vector" for loop in (*path, s))
        hints = _stream_hints(s.body, (*path, s)) if is_vector else []
        return s._replace(body=(*hints, *prefetch_streams(s.body, (*path, s))))

    is_needed = path or any(isinstance(s, Load | Store) and _is_streamed(s, own) for s, own in walk(body))
    return tuple(map(hinted, body)) if is_needed else body


def _is_streamed(s: Load | Store, path: Path) -> bool:
    """Whether an array is likely to come from memory. Quantized weights do, as one of many, whatever their own size."""
    buffer, is_summed = s.buffer, bool(path) and path[-1].role == "reduce"
    least = _STREAMED_NARROW_BYTES if is_summed and buffer.type.dtype.itemsize == 1 else _STREAMED_BYTES
    return buffer.space == "memory" and estimate(buffer.type.nbytes) > least


def _stream_hints(body: Body, path: Path) -> list[Prefetch]:
    """One hint for each stream. Of accesses that lie a constant apart, as in a stencil, the foremost has the misses."""
    has_hint = {s.buffer for s in body if isinstance(s, Prefetch)}
    foremost: dict[tuple[Buffer, Size], int] = {}
    for s in body:
        if isinstance(s, Load | Store) and _is_streamed(s, path) and s.buffer not in has_hint:
            (at,) = s.at
            if _contiguous_run(at, path) * s.buffer.type.dtype.itemsize >= 4 * _AHEAD_BYTES:
                offset = terms_of(at).get((), 0)
                foremost[s.buffer, at - offset] = max(offset, foremost.get((s.buffer, at - offset), offset))
    return [
        Prefetch(buffer, (at + offset + _AHEAD_BYTES // buffer.type.dtype.itemsize,), is_near=True)
        for (buffer, at), offset in foremost.items()
    ]


def _contiguous_run(at: Size, path: Path) -> int:
    """How many elements the loops of `path` go through in order, if short gaps between rows do not count."""
    vector = next(loop for loop in path if loop.mode == "vector")
    if stride_of(at, vector.counter) != 1 or has_indirect(at):
        return 0
    run = estimate(vector.extent)
    for loop in reversed(path):
        if loop is not vector and isinstance(stride := stride_of(at, loop.counter), int) and 0 < stride <= 1.25 * run:
            run += stride * (estimate(loop.extent) - 1)
    # Several runs side by side, as `jam_rows` makes of a matrix, keep memory busy enough, and hints only slow them.
    strides = [stride_of(at, loop.counter) for loop in path if loop.mode == "unrolled"]
    return 0 if any(isinstance(stride, int) and stride >= run for stride in strides) else run
