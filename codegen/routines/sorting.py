"""`sort` and `argsort` of one row: a most-significant-digit radix sort that ends in an insertion sort.

Elements are first encoded as unsigned keys that have their order, with NaNs last, so that one sorter serves all dtypes
of a width. Keys are dealt into buckets by the leading bits of their distance from the smallest. A large bucket is dealt
again, and one pass of insertion finishes the small ones. Each round uses up at least five bits, so the time is linear
whatever the data, and both steps are stable.

`partition` and `argpartition` run a quickselect on the same keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusetrace.codegen.llvm.builder import I64, PTR, VOID, Function, Module, Type, Val
from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.routines.plan import RoutinePlan
from fusetrace.ir.graph import Op, Primitive
from fusetrace.ir.ops import sorting
from fusetrace.ir.types import INT64, ArrayType, DType, float_limits, is_float

_SHORT = 24  # insertion is faster for this many keys
_LANES = 8
_SAMPLES = 128  # from which a long table's pivot is chosen
_MOST_DEPTH = 128  # of a quickselect, after which it sorts what is left
_MOST_BITS = 10  # of one round, whose counts are on the stack
_ELEMENT_COST = 100  # the run cost of sorting, for each element


@dataclass(frozen=True)
class RowSort:
    """The routine `sort(result, spare, row, n)`, or `argsort(result, spare, keys, spare_keys, row, n)`.

    One that `is_partial` takes the ranks after the row, and their number after `n`.
    """

    dtype: DType
    gives_positions: bool
    is_partial: bool

    def __str__(self) -> str:
        return f"{'arg' * self.gives_positions}{'partition' if self.is_partial else 'sort'}_{self.dtype}"

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if str(self) not in module.functions:
            pointers = (5 if self.gives_positions else 3) + self.is_partial
            f = module.function(str(self), VOID, [PTR] * pointers + [I64] * (1 + self.is_partial))
            write = self._argsort if self.gives_positions else self._sort
            write(f, Type(f"i{8 * self.dtype.itemsize}"), f.params[pointers])
            f.ret()
        return str(self)

    def _arrange(self, f: Function, types: Sequence[Type], n: Val, *pointers: Val) -> None:
        if self.is_partial:
            ranks, _, count = f.params[-3:]
            f.call(_selector(f.module, types), VOID, n, 0, _MOST_DEPTH, ranks, count, *pointers)
        else:
            f.call(_sorter(f.module, types), VOID, n, *pointers)

    def _sort(self, f: Function, key: Type, n: Val) -> None:
        result, spare, row = f.params[:3]
        _convert(result, row, n, key, lambda bits: _encoded(bits, self.dtype))
        self._arrange(f, [key], n, result, spare)
        _convert(result, result, n, key, lambda bits: _decoded(bits, self.dtype))

    def _argsort(self, f: Function, key: Type, n: Val) -> None:
        result, spare, keys, spare_keys, row = f.params[:5]
        # A partition need not be stable, and must move its elements as it does without their positions.
        _convert(keys, row, n, key, lambda x: _encoded(x if self.is_partial else _canonical(x, self.dtype), self.dtype))
        with f.count(0, n & -_LANES, _LANES) as i:
            result.at(i, I64).store(f.vector([i.like(lane) for lane in range(_LANES)]) + i)
        with f.count(n & -_LANES, n) as i:
            result.at(i, I64).store(i)
        self._arrange(f, [key, I64], n, keys, result, spare_keys, spare)


def _convert(target: Val, source: Val, n: Val, key: Type, change: Callable[[Val], Val]) -> None:
    for start, stop, lanes in ((n.like(0), n & -_LANES, _LANES), (n & -_LANES, n, 1)):
        with n.f.count(start, stop, lanes) as i:
            target.at(i, key).store(change(source.at(i, key).load(Type(key.name, lanes))))


def _sign(bits: Val) -> int:
    return 1 << (bits.type.bits - 1)


def _nans(dtype: DType) -> int:
    """How many NaNs have each sign."""
    return (1 << int(float_limits(dtype).nmant)) - 1


def _canonical(bits: Val, dtype: DType) -> Val:
    """`bits` with -0.0 as 0.0 and every NaN as the same one, so that `argsort` keeps those in order as ties."""
    if not is_float(dtype):
        return bits
    largest = _sign(bits) - 1
    size = bits & largest
    return (size > largest - _nans(dtype)).select(largest, size.eq(0).select(0, bits))


def _encoded(bits: Val, dtype: DType) -> Val:
    """The unsigned key of an element.

    Flipping the sign bit puts negative numbers first, and flipping all bits of a negative float reverses their order.
    Negative NaNs would then lead, so their number is subtracted, which wraps them around to the end.
    """
    if not is_float(dtype):
        return bits ^ _sign(bits) if dtype.kind == "i" else bits
    return (bits < 0).select(~bits, bits ^ _sign(bits)) - _nans(dtype)


def _decoded(key: Val, dtype: DType) -> Val:
    """The inverse of `_encoded`."""
    if not is_float(dtype):
        return _encoded(key, dtype)
    key += _nans(dtype)
    return (key < 0).select(key ^ _sign(key), ~key)


@dataclass
class _Table:
    """Arrays that move together, of which the first holds the keys."""

    columns: Sequence[Val]
    types: Sequence[Type]

    def key(self, i: Val) -> Val:
        return self.columns[0].at(i, self.types[0]).load(self.types[0]).resize(I64)

    def at(self, i: Val) -> list[Val]:
        return [column.at(i, type) for column, type in zip(self.columns, self.types)]

    def load(self, i: Val) -> list[Val]:
        return [pointer.load(type) for pointer, type in zip(self.at(i), self.types)]

    def store(self, i: Val, entry: Sequence[Val]) -> None:
        for pointer, value in zip(self.at(i), entry):
            pointer.store(value)

    def exchange(self, i: Val, entry: Sequence[Val], j: Val) -> None:
        """Swap the `entry` at `i` with that at `j`."""
        self.store(i, self.load(j))
        self.store(j, entry)


def _sorter(module: Module, types: Sequence[Type]) -> str:
    """The function `(n, *table, *spare)`, which sorts the table in place."""
    name = "_".join(["sort_table", *map(str, types)])
    if name in module.functions:
        return name
    f = module.function(name, VOID, [I64] + [PTR] * (2 * len(types)))
    n, *pointers = f.params
    table, spare = _Table(pointers[: len(types)], types), _Table(pointers[len(types) :], types)
    with f.when(n <= _SHORT):
        _insert(f, table, table, n)
        f.ret()
    low, width = _extent(f, table, n)
    with f.when(width.eq(0)):
        f.ret()
    # About as many buckets as keys.
    shift = (_bit_length(width) - _bit_length(n).intrinsic("smin", _MOST_BITS)).intrinsic("smax", 0)
    buckets = (width >> shift) + 1
    ends = _deal(f, table, spare, n, buckets, lambda key: (key - low) >> shift)
    start = f.variable(n.like(0))
    with f.count(0, buckets) as bucket:
        first, end = start.get(), ends.at(bucket, I64).load(I64)
        with f.when(end - first > _SHORT):
            f.call(name, VOID, end - first, *spare.at(first), *table.at(first))
        start.set(end)
    _insert(f, spare, table, n)
    f.ret()
    return name


def _selector(module: Module, types: Sequence[Type]) -> str:
    """The function `(n, first, depth, ranks, count, *table, *spare)`, a quickselect of the rows from rank `first` on.

    It sorts a short table, and one that `depth` bad pivots have led to, so that no input takes more than linear time.
    """
    name = "_".join(["select_in_table", *map(str, types)])
    if name in module.functions:
        return name
    f = module.function(name, VOID, [I64, I64, I64, PTR, I64] + [PTR] * (2 * len(types)))
    n, first, depth, ranks, count, *pointers = f.params
    table, rank = _Table(pointers[: len(types)], types), f.variable(n)  # some rank that is wanted within the table
    with f.count(0, count) as i:
        rank.set(rank.get().intrinsic("umin", ranks.at(i, I64).load(I64) - first))
    with f.when(rank.get().eq(n)):
        f.ret()
    with f.when((n <= _SHORT) | depth.eq(0)):
        f.call(_sorter(module, types), VOID, n, *pointers)
        f.ret()
    pivot = _pivot(f, table, n, rank.get())
    less = _split(f, table, n, rank.get(), pivot)
    f.call(name, VOID, less, first, depth - 1, ranks, count, *pointers)
    done = f.variable(less)
    with f.when(less.eq(0)):  # the least key may be there many times, and those are in their places
        done.set(_gather(f, table, n, pivot.eq))
    rest = done.get()
    f.call(name, VOID, n - rest, first + rest, depth - 1, ranks, count, *table.at(rest), *pointers[len(types) :])
    f.ret()
    return name


def _pivot(f: Function, table: _Table, n: Val, rank: Val) -> Val:
    """The median of three keys, or for a long table, a key of a sample that leaves `rank` in a small part.

    That is Floyd and Rivest's idea. For the top 50 of 50,000, one pass then leaves a few percent and not a half.
    """
    a, b, c = (table.key((n * k) >> 2) for k in (1, 2, 3))
    pivot = f.variable(a.intrinsic("umin", b).intrinsic("umax", a.intrinsic("umax", b).intrinsic("umin", c)))
    with f.when(n > 16 * _SAMPLES):
        sample, stride = f.stack(2 * 8 * _SAMPLES), n.binary("udiv", _SAMPLES)
        with f.count(0, _SAMPLES) as i:
            sample.at(i, I64).store(table.key(i * stride))
        f.call(_sorter(f.module, [I64]), VOID, _SAMPLES, sample, sample.at(_SAMPLES, I64))
        place = rank.binary("udiv", stride + 1)
        pivot.set(sample.at(place + (place < _SAMPLES // 2).select(place.like(3), -3), I64).load(I64))  # inwards
    return pivot.get()


def _split(f: Function, table: _Table, n: Val, rank: Val, pivot: Val) -> Val:
    """Move the keys below `pivot` in front of the others, and return their number."""
    count, is_long = f.variable(n.like(0)), n > 16 * _SAMPLES
    is_low, is_high = is_long & (rank < (n >> 5)), is_long & (n - rank < (n >> 5))
    for is_near, at_back in ((is_low, False), (is_high, True)):
        with f.when(is_near):
            count.set(_gather_few(f, table, n, pivot, at_back))
    with f.when(~(is_low | is_high)):
        count.set(_gather(f, table, n, lambda key: key.compare("ult", "", pivot)))
    return is_high.select(n - count.get(), count.get())


def _gather_few(f: Function, table: _Table, n: Val, pivot: Val, at_back: bool) -> Val:
    """Move the few keys below `pivot` to the front, or those from `pivot` on to the back. Returns their number.

    A vector comparison gives a word with a bit for each key, and only the set bits cost anything more.
    """
    count, key, test = f.variable(n.like(0)), table.types[0], "uge" if at_back else "ult"

    def move(i: Val) -> None:
        table.exchange(i, table.load(i), n - 1 - count.get() if at_back else count.get())
        count.set(count.get() + 1)

    with f.count(0, n & -64, 64) as step:
        start = n - 64 - step if at_back else step
        keys = table.at(start)[0].load(Type(key.name, 64))
        bits = f.variable(f.do(I64, f"bitcast {keys.compare(test, '', pivot.resize(key))} to i64"))
        with f.forever():
            f.leave_if(bits.get().eq(0))
            lane = _bit_length(bits.get()) - 1 if at_back else bits.get().intrinsic("cttz", extra="i1 false")
            move(start + lane)
            bits.set(bits.get() ^ (lane.like(1) << lane))
    with (
        f.count(n & -64, n) as step,
        f.when(table.key(i := n - 1 - step if at_back else step).compare(test, "", pivot)),
    ):
        move(i)
    return count.get()


def _gather(f: Function, table: _Table, n: Val, is_chosen: Callable[[Val], Val]) -> Val:
    """Move the entries with chosen keys to the front, with no branch on a key. Returns their number."""
    count = f.variable(n.like(0))
    with f.count(0, n) as i:
        entry, end = table.load(i), count.get()
        table.exchange(i, entry, end)
        count.set(end + is_chosen(entry[0].resize(I64)).resize(I64))
    return count.get()


def _bit_length(x: Val) -> Val:
    return 64 - x.intrinsic("ctlz", extra="i1 false")


def _extent(f: Function, table: _Table, n: Val) -> tuple[Val, Val]:
    """The smallest key, and how far the largest is from it."""
    low, high = f.variable(n.like(-1)), f.variable(n.like(0))
    with f.count(0, n) as i:
        key = table.key(i)
        low.set(low.get().intrinsic("umin", key))
        high.set(high.get().intrinsic("umax", key))
    return low.get(), high.get() - low.get()


def _deal(f: Function, source: _Table, target: _Table, n: Val, buckets: Val, bucket_of: Callable[[Val], Val]) -> Val:
    """Copy the entries in order of their buckets. Returns an array of where each bucket ends."""
    places = f.stack(8 << _MOST_BITS)

    def advance(bucket: Val, step: Val | int) -> Val:
        old = places.at(bucket, I64).load(I64)
        places.at(bucket, I64).store(old + step)
        return old

    with f.count(0, buckets) as bucket:
        places.at(bucket, I64).store(n.like(0))
    with f.count(0, n) as i:
        advance(bucket_of(source.key(i)), 1)
    total = f.variable(n.like(0))
    with f.count(0, buckets) as bucket:
        count = places.at(bucket, I64).load(I64)
        places.at(bucket, I64).store(total.get())
        total.set(total.get() + count)
    with f.count(0, n) as i:
        entry = source.load(i)
        target.store(advance(bucket_of(entry[0].resize(I64)), 1), entry)
    return places


def _insert(f: Function, source: _Table, target: _Table, n: Val) -> None:
    """Insertion sort from one table into another, which may be the same."""
    with f.count(0, n) as i:
        entry, hole = source.load(i), f.variable(i)
        with f.forever():
            at = hole.get()
            f.leave_if(at.eq(0))
            before = target.load(at - 1)
            f.leave_if(before[0].compare("ule", "", entry[0]))
            target.store(at, before)
            hole.set(at - 1)
        target.store(hole.get(), entry)


def _plan(op: Op) -> RoutinePlan:
    (x, *ranks), gives_positions = op.operands, op.primitive in (sorting.argsort, sorting.argpartition)
    row, routine = x.shape[-1:], RowSort(x.dtype, gives_positions, bool(ranks))
    scratch = [ArrayType(dtype, row) for dtype in ([INT64, x.dtype, x.dtype] if gives_positions else [x.dtype])]
    sizes = tuple(y.shape[-1] for y in op.operands)
    return RoutinePlan(routine, sizes, _ELEMENT_COST * estimate(*row), x.shape[:-1], scratch)


PLANS: dict[Primitive, Callable[[Op], RoutinePlan]] = dict.fromkeys(
    [sorting.sort, sorting.argsort, sorting.partition, sorting.argpartition], _plan
)
