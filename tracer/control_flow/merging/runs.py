"""The items that a rolled loop or a traced branch has appended to a list, as arrays with a row for each.

The list stays the object that it is, and holds one `Run` in place of them:

    history = [(0, u)]
    for t in range(1, 1000):        history == [(0, u), Run(999 items; columns: i64[999], f64[999,50])]
        u = step(u)
        history.append((t, u))

Within the loop, `append` is Python's own. What it has added joins the run at the end of the step. All else that can be
done with such a list is in `sequences.py`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Size
from fusetrace.tracer.array import Form, Tracer, as_number, in_form, new
from fusetrace.tracer.bytecode.text_flow import only_shown
from fusetrace.tracer.numpy.base import as_array, cast, size_from_data
from fusetrace.tracer.numpy.dispatch import Overriding
from fusetrace.tracer.sizes import is_local
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import MergeError, record_alias
from fusetrace.tracer.trees.containers import KINDS, Registered, Splice
from fusetrace.tracer.trees.structure import Structure
from fusetrace.tracer.views import Picked


@dataclasses.dataclass(eq=False)
class Reservation:
    """The room that a loop sets aside for a list, for all loops within it too. Tracing its body fills in the needs."""

    capacity: Local = dataclasses.field(default_factory=lambda: Local("capacity", 1))
    keep: int = 0  # so many of the last items stay out of the run, and keep their identity
    available: int = 0  # the most that could
    wanted: int = 0  # the same, as the body has asked for with `history[-2]`
    is_aliased: bool = False  # whether an array in the run also has a name
    is_limited: bool = False  # whether the capacity is a fixed guess, which each step must check
    bounds_count: bool = False  # whether a step knows the count to be within the capacity, which rules out a rehearsal
    shrinks: bool = False


class Column(NamedTuple):
    """One leaf of all the items. With a `form`, `content` has a row for each, and else it is the same object in all."""

    content: Any
    form: Form | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run(Overriding):
    """`count` items of one `structure`. The columns may have more rows than that."""

    structure: Structure
    columns: tuple[Column, ...]
    count: Size
    reservation: Reservation | None = None  # while the loop that fills it is being traced

    def item(self, position: Size | Tracer) -> object:
        """An item, at a position that is in range. Its arrays cannot be written."""
        index = cast(as_number(position), np.dtype(np.int64))

        def leaf(content: Any, form: Form | None) -> object:
            if form is None:
                return content
            row = as_array(content).through(Picked((0,), (index.read,)), writeable=False)
            return row if form == "array" else new(row.read(), form=form)

        return self.structure.build(leaf(*column) for column in self.columns)

    def items(self) -> list[object]:
        """Each item as an object of its own, which takes an operation for each."""
        if is_local(self.count):
            self.refuse("sorting, searching, unpacking, or any other use that takes its items one by one")

        def leaf(content: Any, form: Form | None, position: int) -> object:
            if form is None:
                return content
            copy = new(content[position].read(), form=form)
            for other, alias in content.storage.open_aliases().items():
                record_alias(copy.storage, other, alias)
            return copy

        return [self.structure.build(leaf(*column, n) for column in self.columns) for n in range(self.count)]

    def call(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> NoReturn:
        self.refuse(f"passing it to {function.__name__} from code that is not converted")

    def refuse(self, what: str) -> NoReturn:
        advice = "Make an array of it with np.array(...), or write into an array that is made beforehand."
        raise MergeError(
            f"a list that a compiled loop or branch appends to does not allow {what}. {advice}", user_source()
        )

    def __eq__(self, other: object) -> NoReturn:
        self.refuse("comparing it")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        self.refuse("converting it in code that is not converted")

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return only_shown(f"<traced {self.count} items>", self.refuse)


def has_run(x: object) -> bool:
    """Whether `x` is a list that holds a run."""
    return isinstance(x, list) and Run in map(type, x)


def length_of(items: Iterable[object]) -> Size:
    """The length of a list that may hold runs."""
    return sum(item.count if type(item) is Run else 1 for item in items)


def expand(items: list[object]) -> None:
    """Replace the runs in a list by their items."""
    items[:] = [x for item in items for x in (item.items() if type(item) is Run else [item])]


def _flattened(run: Run) -> tuple[Iterable[object], Hashable]:
    """A count that varies is a leaf, so that the program returns it."""
    is_fixed = isinstance(run.count, int)
    leaves = [column.content for column in run.columns] + ([] if is_fixed else [as_number(run.count)])
    return leaves, (run.structure, tuple(column.form for column in run.columns), run.count if is_fixed else None)


def _unflattened(extra: tuple[Structure, tuple[Form | None, ...], int | None], leaves: tuple[Any, ...]) -> object:
    """With plain arrays, as when a call returns, the items themselves."""
    structure, forms, count = extra
    columns = tuple(map(Column, leaves, forms))
    given = leaves[-1] if count is None else count
    if np.ndim(given):
        Run(structure, columns, 0).refuse("a batch of such lists, whose lengths may differ")
    if any(isinstance(leaf, Tracer) for leaf in leaves):
        return Run(structure, columns, size_from_data(given) if isinstance(given, Tracer) else given)

    def item(n: int) -> object:
        return structure.build(in_form(content[n, ...], form) if form else content for content, form in columns)

    return Splice(list(map(item, range(given))))


KINDS[Run] = Registered(_flattened, _unflattened)
