"""What a `for` can be rolled over: iterables whose item can be computed from the number of the step.

range(2, n)              2 + i                  enumerate(x)      (i, x[i])
reversed(x)              x[len(x) - 1 - i]      np.ndindex(n, m)  (i // m, i % m)
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetrace.ir.layout import split_index
from fusetrace.ir.sizes import Size, product
from fusetrace.ir.types import LARGEST
from fusetrace.tracer.array import Tracer, VaryingSize, as_number
from fusetrace.tracer.control_flow.merging.runs import has_run, length_of
from fusetrace.tracer.control_flow.merging.values import is_array
from fusetrace.tracer.control_flow.sequences import expanded, is_table, item_at
from fusetrace.tracer.numpy.base import is_integer, lift
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.numpy.indexing import Flat
from fusetrace.tracer.numpy.members.conversions import as_python, has_value
from fusetrace.tracer.numpy.ranges import Range
from fusetrace.tracer.sizes import largest, smallest
from fusetrace.tracer.sources import package_of
from fusetrace.tracer.trace import current

_LONG_LIST = 32  # a shorter one is not looked at, since its loop would hardly be rolled


@dataclass(frozen=True)
class Steps:
    """`at(n)` is the item of step `n`, for `0 <= n < limit`. A negative `limit` means no steps, as in `range(5, 2)`.

    The items come from these `lists`, which a rolled loop must therefore not change.
    """

    limit: Size
    at: Callable[[Size], object]
    lists: tuple[object, ...] = ()

    def after(self, done: int) -> Steps:
        """Without the first so many."""
        return Steps(self.limit - done, lambda position: self.at(position + done), self.lists)


class TracedRange:
    """A `range` with a traced bound. Any use but a `for` or `len` needs the values of the bounds."""

    def __init__(self, *bounds: object) -> None:
        self.bounds = (0, *bounds) if len(bounds) == 1 else bounds

    def plain(self) -> range:
        """Python's own."""
        return range(*map(operator.index, self.bounds))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int | Tracer]:
        return iter(self._items())

    def __reversed__(self) -> Iterator[int | Tracer]:
        return reversed(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def _items(self) -> Sequence[int | Tracer]:
        """The bounds of `range(i - 1, i + 2)` are traced, and yet its length is known."""
        values = Range.of(*self.bounds)
        return list(map(values.at, range(values.limit))) if isinstance(values.limit, int) else self.plain()

    def __getitem__(self, index: Any) -> object:
        return self.plain()[index]

    def __eq__(self, other: object) -> bool:
        return self.plain() == other

    def __hash__(self) -> int:
        return hash(self.plain())

    def __getattr__(self, name: str) -> object:
        if hasattr(range, name) and not name.startswith("_"):
            return getattr(self.plain(), name)
        return object.__getattribute__(self, name)


def make_range(*bounds: Any) -> range | TracedRange:
    """`range(*bounds)`."""

    def is_known(x: object) -> bool:
        if not isinstance(x, Tracer) or x.is_concrete:
            return True
        return not (isinstance(x, VaryingSize) or current().in_rolled_loop) and has_value(x, is_discrete=True)

    are_integers = all(is_integer(x) if isinstance(x, Tracer) else hasattr(x, "__index__") for x in bounds)
    if len(bounds) > 3 or not are_integers:  # Python's own error, which needs the value of no integer
        range(*[1 if isinstance(x, Tracer) and is_integer(x) else x for x in bounds])
    return range(*bounds) if all(map(is_known, bounds)) else TracedRange(*bounds)


class Deferred:
    """A call such as `zip(a, b)` that stands in a `for`. It is made only if the loop is unrolled."""

    def __init__(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __iter__(self) -> Iterator[object]:
        return iter(self.made())

    def made(self) -> Iterable[object]:
        """The result of the call."""
        arguments = [x.made() if isinstance(x, Deferred) else expanded(x) for x in self.args]
        result: Iterable[object] = self.function(*arguments, **self.kwargs)
        return result

    def holds_iterator(self) -> bool:
        """Whether it would advance an iterator that something else may hold."""
        return any(x.holds_iterator() if isinstance(x, Deferred) else isinstance(x, Iterator) for x in self.args)


def can_defer(function: object) -> bool:
    """Whether a call of `function` may give something that can be rolled over."""
    return _rule_of(function) is not None


def steps_of(x: Any) -> Steps | None:
    """The steps of a `for` over `x`, or None if only Python can iterate over it."""
    if type(x) is range:
        is_narrow = all(-(2**62) < bound < 2**63 for bound in (x.start, x.stop, x.step))
        return _of_range(Range.of(x.start, x.stop, x.step)) if is_narrow else None
    if type(x) is TracedRange:
        return _of_range(Range.of(*x.bounds))
    if type(x) is Deferred and (rule := _rule_of(x.function)):
        try:
            return rule(*x.args, **x.kwargs)
        except _UnsuitableError:
            return None
    if type(x) is Flat:
        return Steps(x.array.array_type.size, lambda n: x[as_number(n)])
    if is_array(x) and x.ndim:
        return Steps(x.array_type.shape[0] if isinstance(x, Tracer) else len(x), lambda n: lift(x)[as_number(n)])
    if has_run(x) or (type(x) in (list, tuple) and len(x) > _LONG_LIST and is_table(x)):
        return _of_items(x)
    return None


class _UnsuitableError(Exception):
    """The arguments of a call do not suit its rule."""


def _steps(x: object) -> Steps:
    """Those of an argument. A short list counts too, since the whole may be long."""
    if type(x) in (list, tuple) and not has_run(x) and is_table(x):  # type: ignore[arg-type]
        return _of_items(x)  # type: ignore[arg-type]
    if (steps := steps_of(x)) is None:
        raise _UnsuitableError
    return steps


def _of_items(items: Sequence[object]) -> Steps:
    return Steps(length_of(items), lambda n: item_at(items, n), (items,))


def _of_range(values: Range) -> Steps:
    return Steps(values.limit, values.at)


def _zip(*iterables: object, strict: bool = False) -> Steps:
    parts = list(map(_steps, iterables))
    if not parts or (strict and len({part.limit for part in parts}) > 1):
        raise _UnsuitableError
    limit = smallest(*[part.limit for part in parts])
    return Steps(limit, lambda n: tuple(part.at(n) for part in parts), sum((part.lists for part in parts), ()))


def _enumerate(iterable: object, start: Any = 0) -> Steps:
    """It counts in Python's ints, even from a NumPy integer, which would wrap."""
    steps = _steps(iterable)
    if not isinstance(start, Tracer):
        start = operator.index(start)
    elif is_integer(start):
        start = guarded("enumerate", as_python, [start], {})
    else:
        raise _UnsuitableError
    return Steps(steps.limit, lambda n: (start + as_number(n), steps.at(n)), steps.lists)


def _reversed(sequence: object, /) -> Steps:
    if isinstance(sequence, Deferred):
        raise _UnsuitableError
    steps = _steps(sequence)
    return Steps(steps.limit, lambda n: steps.at(steps.limit - 1 - n), steps.lists)


def _product(*iterables: Any, repeat: int = 1) -> Steps:
    """Python copies the items first, so the loop's writes to a vector do not show in them. Rows are views."""
    parts = [_steps(x.copy() if is_array(x) and x.ndim == 1 else x) for x in iterables] * repeat
    shape = tuple(largest(part.limit, 0) for part in parts)

    def at(position: Size) -> object:
        divisors = tuple(largest(size, 1) for size in shape)
        return tuple(part.at(n) for part, n in zip(parts, split_index(position, divisors)))

    return Steps(product(shape), at, sum((part.lists for part in parts), ()))


def _ndindex(*shape: Any) -> Steps:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    if any(type(size) is int and size < 0 for size in sizes):
        raise _UnsuitableError
    return _product(*map(make_range, sizes))


def _ndenumerate(arr: Any) -> Steps:
    if not is_array(arr):
        raise _UnsuitableError
    indices = _ndindex(arr.shape)
    return Steps(indices.limit, lambda n: (index := indices.at(n), lift(arr)[index]))


def _count(start: Any = 0, step: Any = 1) -> Steps:
    if not (isinstance(start, int) and isinstance(step, int)):  # floats are added up, one step at a time
        raise _UnsuitableError
    return Steps(LARGEST, lambda n: start + step * as_number(n))


def _progress_bar(iterable: object = None, *_: object, **__: object) -> Steps:
    return _steps(iterable)


def _progress_range(*bounds: object, **_: object) -> Steps:
    return _steps(make_range(*bounds))


_RULES: Mapping[object, Callable[..., Steps]] = {
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    itertools.product: _product,
    itertools.count: _count,
    np.ndindex: _ndindex,
    np.ndenumerate: _ndenumerate,
}


def _rule_of(function: object) -> Callable[..., Steps] | None:
    """A progress bar would show only how tracing gets on, so a rolled loop has none."""
    if package_of(getattr(function, "__module__", None)) == "tqdm":
        name = getattr(function, "__name__", "")  # `tzip` and its kin do more than show a bar
        return _progress_range if name == "trange" else _progress_bar if name.startswith("tqdm") else None
    return _RULES.get(function) if type(function) is type else None
