"""Finds the pattern of each slot that some path has changed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Operand
from fusetrace.ir.ops import movement
from fusetrace.ir.scopes import Local, upper_bound
from fusetrace.ir.sizes import Shape, Size
from fusetrace.ir.types import BOOL, INT64, ArrayType
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.capture.callables import CELLS, NAMESPACES
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.merging.aliases import Aliases, Origins
from fusetrace.tracer.control_flow.merging.growing import GrowingList, Rows
from fusetrace.tracer.control_flow.merging.one_of import OneOf, alternatives_of
from fusetrace.tracer.control_flow.merging.patterns import (
    Array,
    Built,
    Container,
    Either,
    Length,
    Number,
    Pattern,
    Same,
    Taken,
    read_only_if,
    take,
)
from fusetrace.tracer.control_flow.merging.runs import Column, Reservation, Run, length_of
from fusetrace.tracer.control_flow.merging.state import DEAD, UNBOUND, Changes, Items, Slot
from fusetrace.tracer.control_flow.merging.values import (
    Horizon,
    example_row,
    exceeds_int64,
    have_one_type,
    is_array,
    is_number,
    promoted,
    type_of,
    watch,
)
from fusetrace.tracer.numpy.base import is_python_number
from fusetrace.tracer.sizes import largest
from fusetrace.tracer.trace import MergeError, current
from fusetrace.tracer.trees.containers import LISTS, TUPLES, kind_of
from fusetrace.tracer.trees.statics import static_key
from fusetrace.tracer.trees.structure import flatten

_MOST_ALTERNATIVES = 16
_MOST_DEPTH = 32  # of containers, which also stops at a cycle

T = TypeVar("T")
Values = Sequence[Any]  # one for each path


@dataclasses.dataclass
class LoopNeeds:
    """What a loop adds to a merge, whose first path is then the way into it, and whose others are steps."""

    counters: Collection[Slot]  # the numbers that its body assigns, which are leaves from the start
    may_resize: bool  # whether an array may have another fixed size after a step
    reservations: dict[int, Reservation] = dataclasses.field(default_factory=dict)  # by the number of the list
    used: set[Reservation] = dataclasses.field(default_factory=set)  # those, and the ones of the loops around it
    lacks_bound: bool = False  # whether a merge has failed for an array whose length has none


class Merger:
    """The patterns of the slots that any of `paths` changes, where those meet at `source`."""

    def __init__(
        self, horizon: Horizon, paths: Sequence[Changes], source: Source | None, loop: LoopNeeds | None = None
    ) -> None:
        self.horizon, self.paths, self.source, self.loop = horizon, paths, source, loop
        self.types: list[ArrayType] = []  # of the leaves
        self.unbounded: dict[Local, int] = {}  # the rooms that only running can tell, each with the leaf of its length
        self.lists: list[GrowingList] = []
        self.has_promoted = False  # whether some number has another type after the merge than on one of the paths
        self.has_choice = False  # whether some slot is bound on all paths, but to values of several kinds
        self._origins: dict[int, Origins] = {}
        self._shared: dict[Hashable, object] = {}  # by the objects or sizes on each path
        self._copied: dict[int, list[object]] = {}  # by the number of a container, the older ones that it stands for
        self._depth = 0
        self.patterns: dict[Slot, Pattern] = {}
        for slot in dict.fromkeys([*(loop.counters if loop else ()), *[slot for path in paths for slot in path]]):
            self._slot = slot  # which an error names
            self.patterns[slot] = self._of_slot(slot)
        self.aliases = Aliases(self._origins, horizon.is_outer_storage, self._leaf)
        linked = {leaf for link in self.aliases.relations for leaf in (link.leaf, link.other)}
        for growing in self.lists:
            if growing.reservation and growing.is_owner:
                growing.reservation.is_aliased = any(isinstance(x, Rows) and x.leaf in linked for x in growing.columns)

    @property
    def signature(self) -> object:
        """Equal for two mergers that would take and build the same."""
        return self.patterns, list(self.aliases.relations)

    def take(self, path: int, before: Sequence[Operand] = ()) -> tuple[list[Operand], dict[int, Size]]:
        """The leaves on one path, in the current trace, and the sizes of those that are lengths.

        If the path is a loop's step, it has started with the leaves `before`.
        """
        taken, trace = Taken(before=before), current()
        for slot, pattern in self.patterns.items():
            take(pattern, self.paths[path].get(slot, slot.before), taken)
        self.aliases.take(path, taken)
        return [movement.or_zeros(trace, taken.leaves.get(n), x) for n, x in enumerate(self.types)], taken.sizes

    def install(self, built: Built, only_path: int | None = None) -> None:
        """Give each slot its merged value. It may be known that the leaves come from `only_path`."""
        for slot, pattern in self.patterns.items():
            slot.put(pattern.build(built))
        self.aliases.build(built, self.source, only_path)
        for number, originals in self._copied.items():
            if originals and number in built.containers:
                context().watches += [watch(x, self.source) for x in (built.containers[number], *originals)]

    def _of_slot(self, slot: Slot) -> Pattern:
        values = [path.get(slot, slot.before) for path in self.paths]
        live = [x for x in values if x is not DEAD]
        if isinstance(slot.before, Items):
            return self._list(values, slot.holder.obj)
        is_unbound = [x is UNBOUND for x in live]
        if any(is_unbound) and not all(is_unbound) and slot.holder.kind is not CELLS:
            kind = "defined" if slot.holder.kind is NAMESPACES else "there"
            self._refuse(f"is {kind} on some paths only. Give it a value beforehand")
        is_counter = self.loop is not None and slot in self.loop.counters and all(map(is_number, live))
        return self._number(live) if is_counter and have_one_type(live) else self._join(values)

    def _refuse(self, why: str) -> NoReturn:
        raise MergeError(f"{self._slot} {why}", self.source)

    def _leaf(self, type: ArrayType) -> int:
        self.types.append(type)
        return len(self.types) - 1

    def _join(self, values: Values) -> Pattern:
        """The most specific pattern that all of `values` have."""
        live = [x for x in values if x is not DEAD]
        if not live:
            return Same(DEAD, DEAD)
        keys = {self.horizon.key_if_outer(x) for x in live}
        if len(keys) == 1 and None not in keys:
            return Same(keys.pop(), live[0])
        if self._depth == _MOST_DEPTH:
            self._refuse("holds containers that are nested too deeply, or that hold themselves")
        self._depth += 1
        try:
            return self._alike(values) if len(groups := self._groups(values)) == 1 else self._either(groups)
        finally:
            self._depth -= 1

    def _groups(self, values: Values) -> dict[Hashable, list[object]]:
        """The values by kind, each group with one for every path. Old containers stay apart unless a new one comes."""
        candidates = [(path, x, x is not given) for path, given in enumerate(values) for x in alternatives_of(given)]
        new_kinds = {_kind(x) for _, x, _ in candidates if not self.horizon.is_old_container(x)}
        is_mixed = not have_one_type([x for _, x, _ in candidates if is_number(x)])
        groups: dict[Hashable, list[object]] = {}
        for path, x, is_alternative in candidates:
            if x is not DEAD:
                is_apart = self.horizon.is_old_container(x) and (is_alternative or _kind(x) not in new_kinds)
                group = groups.setdefault(id(x) if is_apart else _kind(x, is_mixed), [DEAD] * len(values))
                if group[path] is not DEAD:
                    self._refuse("may be any of several containers")
                group[path] = x
        return groups

    def _either(self, groups: dict[Hashable, list[object]]) -> Pattern:
        if len(groups) > _MOST_ALTERNATIVES:
            self._refuse(f"may be any of more than {_MOST_ALTERNATIVES} different objects")
        # Whatever is done with None is likely to raise, and a branch whose first side only raises needs no merge.
        keys = sorted(groups, key=lambda key: key not in (static_key(None), static_key(UNBOUND)))
        self.has_choice |= len(set(keys) - {static_key(UNBOUND)}) > 1

        def position_of(x: object) -> int:
            return keys.index(next(key for key in (id(x), _kind(x, True), _kind(x)) if key in groups))

        return Either(self._leaf(ArrayType(INT64, ())), tuple(self._join(groups[key]) for key in keys), position_of)

    def _alike(self, values: Values) -> Pattern:
        live = [x for x in values if x is not DEAD]
        if is_number(live[0]):
            return self._number(live)
        if is_array(live[0]):
            key: Hashable = tuple(x.storage if isinstance(x, Tracer) and not x.views else id(x) for x in values)
            return self._once(key, lambda: self._array(values))
        if type(live[0]) is Run or kind_of(live[0]) is None:
            self._refuse(f"holds a {type(live[0]).__name__} that is made from traced values on one path only")
        is_list = type(live[0]) is list
        return self._once(tuple(map(id, values)), lambda: self._list(values) if is_list else self._container(values))

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Two slots that hold one object on every path hold one object afterwards."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast(T, self._shared[key])

    def _number(self, live: Values) -> Number:
        if any(map(exceeds_int64, live)):
            self._refuse("is an int that needs more than the 64 bits that a compiled one has")
        dtype, form = promoted(live)
        self.has_promoted |= len({x.__class__ for x in live}) > 1
        return Number(self._leaf(ArrayType(dtype, ())), dtype, form)

    def _array(self, values: Values) -> Array:
        live = [x for x in values if x is not DEAD]
        shapes = [None if x is DEAD else type_of(x).shape for x in values]
        axes = tuple(self._axis([shape and shape[n] for shape in shapes]) for n in range(live[0].ndim))
        is_ordered = all(x.is_ordered if isinstance(x, Tracer) else x.flags.c_contiguous for x in live)
        is_writable = all(read_only_if(x) is False or self.horizon.is_new_plain_array(x) for x in live)
        read_only = None if is_writable else self._leaf(ArrayType(BOOL, ()))
        pattern = Array(len(self.types), live[0].dtype.newbyteorder("="), axes, is_ordered, read_only)
        is_whole = not any(getattr(x, "views", ()) for x in live) and Length not in map(type, axes)
        origins = Origins([[x] if isinstance(x, Tracer) else [] for x in values], pattern.type, is_whole)
        self._origins[self._leaf(pattern.type)] = origins
        return pattern

    def _axis(self, sizes: Values) -> Size | Length:
        live = [size for size in sizes if size is not None]
        if len(set(live)) == 1 and not self.horizon.inner_symbols(live[0]):
            same: Size = live[0]
            return same
        if self.loop and not self.loop.may_resize and not any(map(self.horizon.inner_symbols, live)):
            self._refuse("changes its shape from step to step")

        def length() -> Length:
            leaf = self._leaf(ArrayType(INT64, ()))
            return Length(leaf, self._room(self._most(live), leaf))

        return self._once(("length", *sizes), length)

    def _most(self, sizes: Sequence[Size]) -> Size | None:
        capacities = {reservation.capacity for reservation in (self.loop.used if self.loop else ())}
        bounds = [upper_bound(size, self.horizon.inner_symbols(size) - capacities) for size in sizes]
        return None if None in bounds else largest(*filter(lambda bound: bound is not None, bounds))  # type: ignore[arg-type]

    def _room(self, most: Size | None, leaf: int) -> Size:
        if most is not None:
            return most
        if self.loop:
            self.loop.lacks_bound = True
            self._refuse("has a length that depends on data, with no bound. Make an array that is large enough")
        self.unbounded[room := Local("room", 1)] = leaf
        return room.size

    def _container(self, values: Values) -> Container:
        first = next(x for x in values if x is not DEAD)
        kind = kind_of(first)
        assert kind is not None
        entries = [None if x is DEAD else kind.entries(x) for x in values]
        patterns = [(key, self._join([DEAD if x is None else x[key] for x in entries])) for key in kind.peek(first)]
        return Container(self._copy_of(values), kind, type(first), kind.extra(first), tuple(patterns))

    def _copy_of(self, values: Values) -> int:
        """The number of a new container that is to stand for `values`."""
        number = len(self._copied) + 1
        self._copied[number] = list(filter(self.horizon.is_old_container, values))
        return number

    def _list(self, values: Values, holder: object = None) -> Pattern:
        """Lists, or with a `holder`, the contents of that one."""
        live = [x for x in values if x is not DEAD]
        runs = {tuple(self.horizon.key_if_outer(x) if type(x) is Run else 0 for x in items) for items in live}
        if len(runs) == 1 and None not in runs.pop():
            entries = [(n, self._join([x if x is DEAD else x[n] for x in values])) for n in range(len(live[0]))]
            kind, cls = (LISTS, list) if holder is None else (TUPLES, Items)
            return Container(self._copy_of(values), kind, cls, None, tuple(entries))
        if holder is not None and (type(holder) is not list or self.horizon.state.is_callers(holder)):
            self._refuse("changes its length, which only a plain list that the function has made itself may do")
        self.lists.append(pattern := self._growing(values, None if holder is not None else self._copy_of(values)))
        return pattern

    def _growing(self, values: Values, number: int | None) -> GrowingList:
        """Lists of different lengths. Their common first items and last `keep` stay apart, and the rest is a run."""
        live = [x for x in values if x is not DEAD]
        outer = (x.reservation for items in live for x in items if type(x) is Run and self.horizon.state.is_old(x))
        reservation = next(filter(None, outer), None)
        is_owner = self.loop is not None and reservation is None
        if self.loop and is_owner:
            reservation = self.loop.reservations.setdefault(len(self.lists), Reservation())
            reservation.available = min(map(_trailing_items, live))
        if self.loop and reservation:
            self.loop.used.add(reservation)
        keep = min(reservation.keep if reservation else 0, *map(_trailing_items, live))
        start = 0
        for items in zip(*[x[: len(x) - keep] for x in live]):
            if any(x is not items[0] for x in items) or (type(items[0]) is Run and not self._is_finished(items[0])):
                break
            start += 1

        def at(positions: range) -> tuple[Pattern, ...]:
            return tuple(self._join([x if x is DEAD else x[n] for x in values]) for n in positions)

        middles = [() if x is DEAD else x[start : len(x) - keep] for x in values]
        count = self._leaf(ArrayType(INT64, ()))
        most = None if self.loop else self._most(list(map(length_of, middles)))
        capacity = reservation.capacity.size if reservation else self._room(most, count)
        structure, columns = self._columns(middles, capacity if reservation else largest(capacity, 1))
        # No pattern refers to the merger. In a cycle, the arrays of old paths would live on, each as a possible alias.
        leaves_of = functools.partial(_leaves, self.horizon)
        first, last = at(range(start)), at(range(-keep, 0))
        return GrowingList(number, first, last, count, structure, columns, reservation, is_owner, most, leaves_of)

    def _is_finished(self, run: Run) -> bool:
        return run.reservation is None and self.horizon.state.is_old(run)

    def _columns(self, middles: Values, capacity: Size) -> tuple[Any, tuple[Rows | Same, ...]]:
        """The structure of the items in the run, and a column for each of its leaves."""
        structures, parts = set(), []
        for path, items in enumerate(middles):
            for item in items:
                if type(item) is Run:
                    structure, row = item.structure, list(item.columns)
                else:
                    leaves, structure = _flattened(self.horizon, item)
                    row = [Column(leaf, None) for leaf in leaves]
                structures.add(structure)
                parts.append([(path, column) for column in row])
        if len(structures) != 1:
            self._refuse("gets items of different kinds")
        return structures.pop(), tuple(self._column(column, capacity, len(middles)) for column in zip(*parts))

    def _column(self, parts: Sequence[tuple[int, Column]], capacity: Size, paths: int) -> Rows | Same:
        columns = [column for _, column in parts]
        keys = {None if form else self.horizon.key_if_outer(content) for content, form in columns}
        if len(keys) == 1 and None not in keys:
            return Same(keys.pop(), columns[0].content)
        rows = [example_row(column) for column in columns]
        shape: Shape = ()
        if all(map(is_number, rows)):
            dtype, form = promoted(rows)
        else:
            types = {type_of(row) if is_array(row) else None for row in rows}
            if len(types) > 1 or (only := types.pop()) is None or any(map(self.horizon.inner_symbols, only.shape)):
                self._refuse("gets items that are not numbers or arrays of one shape and dtype")
            (dtype, shape), form = only, "array"
        type = ArrayType(dtype, (capacity, *shape))
        arrays = [
            [x for at, (x, _) in parts if at == path and isinstance(x, Tracer) and form == "array"]
            for path in range(paths)
        ]
        self._origins[leaf := self._leaf(type)] = Origins(arrays, type, is_whole=False)
        return Rows(leaf, type, form)


def _trailing_items(items: Sequence[object]) -> int:
    return next((n for n, item in enumerate(reversed(items)) if type(item) is Run), len(items))


def _kind(x: Any, is_mixed: bool = False) -> Hashable:
    """Equal for values that can have one pattern. Among numbers that are mixed, Python's stay apart from NumPy's."""
    if is_number(x):
        return "Python number" if is_mixed and is_python_number(x) else "number"
    if is_array(x):
        return "array", x.dtype.newbyteorder("="), x.ndim
    if type(x) is list:
        return "list"
    if type(x) is not Run and (kind := kind_of(x)):
        return id(type(x)), static_key(kind.extra(x)), tuple(kind.peek(x))
    return static_key(x)


def _flattened(horizon: Horizon, item: object) -> tuple[list[Any], Any]:
    return flatten(item, lambda x: type(x) is OneOf or horizon.is_old_container(x))


def _leaves(horizon: Horizon, item: object) -> list[Any]:
    return _flattened(horizon, item)[0]
