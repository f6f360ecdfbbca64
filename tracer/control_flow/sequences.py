"""Python's lists and tuples under traced indices, and lists that hold a run.

steps = [0, 1, 0, -1]
steps[d]                 a gather from a table, as the items are all numbers
[a, b][k]                a branch between the items, which so keep their identity
np.array(history)        the run's columns, after the items in front of it
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from fusetrace.ir.sizes import Shape, Size
from fusetrace.tracer.array import Tracer, VaryingSize, as_number, new
from fusetrace.tracer.control_flow.branches import select
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.merging.growing import used_rows
from fusetrace.tracer.control_flow.merging.one_of import OneOf, for_each, replaced
from fusetrace.tracer.control_flow.merging.runs import Column, Run, expand, has_run, length_of
from fusetrace.tracer.control_flow.merging.values import (
    example_row,
    exceeds_int64,
    is_array,
    is_number,
    promoted,
    watch,
)
from fusetrace.tracer.numpy.base import cast, is_integer, lift, result_type
from fusetrace.tracer.numpy.dispatch import guarded, has_tracers, tracers_in
from fusetrace.tracer.numpy.members.conversions import has_value
from fusetrace.tracer.numpy.typed import tnp
from fusetrace.tracer.python.raising import raise_unless
from fusetrace.tracer.sizes import is_local, largest
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Alias, MergeError, active, record_alias
from fusetrace.tracer.trees.containers import kind_of
from fusetrace.tracer.trees.structure import flatten

_MOST_BRANCHES = 16  # between the items of a list that is no table
_MOST_SELECTS = 64  # for an assignment to one item of a table
_AS_NUMPY: Mapping[type, type] = {int: np.int64, float: np.float64}


class Subscripted:
    """Stands for `x` in `x[index]`, where `x` itself could not take every index."""

    __slots__ = ("x",)

    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, index: Any) -> object:
        x = self.x
        if choice := first_choice(index):
            return for_each(choice[0], lambda value: self[replaced(index, choice[0], value)])
        if isinstance(x, np.ndarray):
            return (lift(x) if is_array(x) and any(map(_is_data, tracers_in(index))) else x)[index]
        if _is_compiled_list(x):
            if type(index) is slice:
                return sliced(x, index)
            x = _tail(x, -index) if type(index) is int and index < 0 else x
            return item_at(x, _position(x, index))
        if _is_data(index) and x and (len(x) <= _MOST_BRANCHES or is_table(x)):
            return item_at(x, _position(x, index))
        return x[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        x = self.x
        if choice := first_choice((index, value) if isinstance(x, np.ndarray) else index):
            for_each(choice[0], lambda one: self.__setitem__(*replaced((index, value), choice[0], one)))
        elif isinstance(x, np.ndarray):
            x[index] = stack_items(value) if holds_run(value) else value
        elif _is_compiled_list(x) and not _is_outside_runs(x, index):
            expand(x)
            self[index] = value
        elif type(x) is list and _is_data(index) and 0 < len(x) <= _MOST_SELECTS and is_table([*x, value]):
            position = as_number(_position(x, index))
            x[:] = [_either(position == n, value, old) for n, old in enumerate(x)]
        else:
            x[index] = value

    def __delitem__(self, index: Any) -> None:
        del expanded(self.x)[index]


def first_choice(tree: object, depth: int = 3) -> list[OneOf]:
    """The first `OneOf` among some arguments, in a list, or else an empty one. A `OneOf` itself has no truth."""
    if type(tree) is OneOf:
        return [tree]
    if depth and type(tree) in (tuple, list, dict) and context().has_proxies:
        for item in tree.values() if isinstance(tree, dict) else tree:  # type: ignore[attr-defined]
            if found := first_choice(item, depth - 1):
                return found
    return []


def holds_run(tree: object, depth: int = 3) -> bool:
    """Whether `tree` is a list with a run, or has one a few levels down."""
    if not depth or type(tree) not in (tuple, list, dict) or not context().has_proxies:
        return False
    items = tree.values() if isinstance(tree, dict) else tree
    return has_run(tree) or any(holds_run(item, depth - 1) for item in items)  # type: ignore[attr-defined]


def expanded(x: Any) -> Any:
    """`x`, in a form that Python can iterate over."""
    if type(x) is OneOf:
        return for_each(x, lambda value: tuple(expanded(value)))
    if _is_compiled_list(x):
        expand(x)
    return x


def expand_all(tree: object, depth: int = 4) -> None:
    """Give each list in `tree` its real items, for code that does not know of runs."""
    if active() and context().has_proxies and not isinstance(tree, Tracer) and (kind := kind_of(tree)):
        entries = kind.peek(expanded(tree) if isinstance(tree, list) else tree)
        for entry in entries.values() if depth else ():
            expand_all(entry, depth - 1)


def _is_compiled_list(x: object) -> bool:
    return type(x) is list and active() is not None and context().has_proxies and has_run(x)


def _is_data(index: object) -> bool:
    if not isinstance(index, Tracer) or index.is_concrete:
        return False
    return is_local(index.count) if isinstance(index, VaryingSize) else not has_value(index, is_discrete=True)


def _is_outside_runs(items: Sequence[object], index: object) -> bool:
    return type(index) is int and not has_run([*items[index:]] if index < 0 else [*items[: index + 1]])


def is_table(items: Sequence[object]) -> bool:
    """Whether `items` are all numbers of one dtype, or tuples of such."""
    if all(type(item) is tuple for item in items) and len({len(item) for item in items}) == 1:  # type: ignore[arg-type]
        return all(map(is_table, zip(*items)))
    kinds = {_AS_NUMPY.get(item.__class__, item.__class__) for item in items}
    are_alike = len(kinds) == 1 and is_number(items[0])
    return are_alike and not any(map(exceeds_int64, items))


def _tail(items: list[object], count: int) -> list[object]:
    """The shortest end of `items` that has `count` of them for sure. Each one before it would cost a branch."""
    plain = [n for n, item in enumerate(items) if type(item) is not Run]
    return items[plain[-count] :] if len(plain) >= count else items


def _position(items: Sequence[object], index: Any) -> Size | Tracer:
    """`index` counted from the start, with Python's errors. One from the end stays so if no run lies after it."""
    if isinstance(index, Tracer) and not is_integer(index):
        raise TypeError(f"list indices must be integers or slices, not {index.__class__.__name__}")
    index = index if isinstance(index, VaryingSize) or _is_data(index) else operator.index(index)
    if _is_outside_runs(items, index):
        return int(index)
    for run in items:
        if type(index) is int and index < 0 and type(run) is Run and run.reservation:
            run.reservation.wanted = max(run.reservation.wanted, -index)
    length = as_number(length_of(items))
    for is_within in (index >= -length, index < length):
        if is_within is False:
            raise IndexError("list index out of range")
        raise_unless(is_within, IndexError("list index out of range"))
    position: Any = select(index < 0, lambda: index + length, lambda: index)
    return position.count if isinstance(position, VaryingSize) else position


def item_at(items: Sequence[object], position: Size | Tracer) -> object:
    """`items[position]`, for a position that is in range."""
    if _is_outside_runs(items, position):
        return items[int(position)]
    if len(items) == 1 or (not has_run(items) and is_table(items)):
        run = items[0] if len(items) == 1 else _as_run(items)
        return _watched(run.item(position)) if type(run) is Run else run
    half, index = len(items) // 2, as_number(position)
    front = as_number(length_of(items[:half]))

    def within(part: Sequence[object], index: Any) -> object:
        return item_at(list(part), index.count if isinstance(index, VaryingSize) else index)

    return select(index < front, lambda: within(items[:half], index), lambda: within(items[half:], index - front))


def _watched(item: object) -> object:
    """An item of a run is a copy, so a change to it would be lost."""
    if not isinstance(item, Tracer) and (kind := kind_of(item)) and kind.is_mutable:
        context().watches.append(watch(item, user_source()))
    return item


def pop(items: list[object], index: SupportsIndex = -1) -> object:
    """`items.pop(index)`."""
    index = operator.index(index)
    if _is_outside_runs(items, index):
        return items.pop(index)
    if index != -1 or len(items) > 1:
        items[:] = [_as_run(items)] if index == -1 else expanded(items)
        return pop(items, index)
    run = items[0]
    assert isinstance(run, Run)
    raise_unless(as_number(run.count) > 0, IndexError("pop from empty list"))
    if run.reservation:
        run.reservation.shrinks = True
    items[0] = Run(run.structure, run.columns, largest(run.count - 1, 0), run.reservation)
    return _watched(run.item(run.count - 1))


def _either(condition: object, chosen: object, other: object) -> object:
    return select(condition, lambda: chosen, lambda: other)


def sliced(items: list[object], index: slice) -> list[object]:
    """`items[index]`, for a list with runs."""
    run = _as_run(items)
    positions = tnp.broadcast_to(lift(0), (as_number(run.count),))[index]
    columns = tuple(Column(_copy_of(x[index], [x]), form) if form else Column(x, form) for x, form in run.columns)
    return [Run(run.structure, columns, lift(positions).array_type.shape[0])]


def _as_run(items: Sequence[object]) -> Run:
    """All of `items` as one run, whose columns have no spare rows."""
    parts = [item if type(item) is Run else _single(item) for item in items]
    if len({part.structure for part in parts}) > 1:
        raise MergeError("a list that a compiled loop appends to has items of different kinds", user_source())
    counts = [part.count for part in parts]
    columns = [guarded("a list", _joined, [column, counts], {}) for column in zip(*[part.columns for part in parts])]
    return Run(parts[0].structure, tuple(columns), length_of(items))


def _single(item: object) -> Run:
    leaves, structure = flatten(item)
    return Run(structure, tuple(Column(leaf, None) for leaf in leaves), 1)


def _joined(columns: Sequence[Column], counts: Sequence[Size]) -> Column:
    contents = [content for content, _ in columns]
    if all(form is None and content is contents[0] for content, form in columns):
        return columns[0]
    rows: list[Any] = list(map(example_row, columns))
    if not all(is_number(row) or is_array(row) for row in rows):
        raise MergeError(
            "a list that a compiled loop appends to has items that are no numbers or arrays", user_source()
        )
    dtype, form = promoted(rows) if all(map(is_number, rows)) else (result_type(*rows), "array")
    if set(counts) == {1} and not any(form for _, form in columns) and not has_tracers(contents):
        return Column(lift(np.array(contents, dtype)), form)
    pieces = [cast(_rows(column, (), count), dtype) for column, count in zip(columns, counts)]
    return Column(_copy_of(tnp.concatenate(pieces), [x for x in contents if isinstance(x, Tracer)]), form)


def _copy_of(rows: Tracer, originals: Sequence[Tracer]) -> Tracer:
    """`rows` in a storage of their own, which a write to the arrays that they were made from makes unknown."""
    copy, alias = new(rows.read()), Alias(user_source(), is_from_merge=True)
    for x in originals:
        for storage in (x.storage, *x.storage.open_aliases()) if x.form == "array" else ():
            record_alias(copy.storage, storage, alias)
    return copy


def _rows(column: Column, lead: Shape, count: Size) -> Tracer:
    """A column of `count` rows, after the axes `lead` of the runs that it lies in."""
    if column.form:
        return used_rows(column.content, count, len(lead))
    x = lift(column.content)
    return tnp.broadcast_to(tnp.expand_dims(x, len(lead)), (*lead, count, *x.array_type.shape[len(lead) :]))


def stack_items(items: object) -> Tracer:
    """`np.array(items)`, for nested lists and tuples with runs."""
    return guarded("np.array", _stacked, [items, ()], {})


def _stacked(tree: Any, lead: Shape) -> Tracer:
    """The array for `tree`, each of whose leaves has the axes `lead` in front."""
    if not isinstance(tree, list | tuple):
        return lift(tree)
    pieces = []
    for item in tree:
        if type(item) is Run:
            rows = item.structure.build(_rows(column, lead, item.count) for column in item.columns)
            pieces.append(_stacked(rows, (*lead, item.count)))
        else:
            pieces.append(tnp.expand_dims(_stacked(item, lead), len(lead)))
    return new(tnp.concatenate(pieces, len(lead)).read())


def _stack(items: Tracer, axis: int = 0) -> Tracer:
    return new(tnp.moveaxis(items, 0, axis).read())


def _concatenate(items: Tracer, axis: int | None = 0) -> Tracer:
    if axis is None:
        return items.flatten()
    if items.ndim == 1:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    count, *shape = items.shape
    axis = range(len(shape))[axis]
    joined = tnp.moveaxis(items, 0, axis).reshape(*shape[:axis], count * shape[axis], *shape[axis + 1 :])
    return new(joined.read())


# NumPy's functions that take a sequence of arrays, in terms of their stack.
_JOINERS: Mapping[str, Callable[..., Tracer]] = {
    "stack": _stack,
    "concatenate": _concatenate,
    "vstack": lambda x: _concatenate(x) if x.ndim > 2 else x if x.ndim == 2 else x[:, None],
    "hstack": lambda x: _concatenate(x, min(1, x.ndim - 2)) if x.ndim > 1 else x,
    "column_stack": lambda x: _concatenate(x, 1) if x.ndim > 2 else _stack(x if x.ndim == 2 else x[:, None], 1),
}


def call_numpy(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call one of NumPy's functions with arrays in place of the lists that have runs."""
    name = function.__name__
    if name in _JOINERS and has_run(args[0]) and kwargs.keys() <= {"axis"}:
        items = stack_items(args[0])
        raise_unless(items.shape[0] > 0, ValueError(f"need at least one array to {name}"))
        return guarded(f"np.{name}", _JOINERS[name], [items, *args[1:]], kwargs)

    def given(x: Any) -> object:
        if not holds_run(x):
            return x
        return stack_items(x) if has_run(x) or name in ("array", "asarray") else type(x)(map(given, x))

    return function(*map(given, args), **{key: given(x) for key, x in kwargs.items()})
