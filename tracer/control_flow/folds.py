"""Comprehensions, and `sum`, `min`, `max`, `any`, `all` and `next` of many items, as loops that can be rolled.

A *collector* says how an item joins the total so far. `syntax/expressions.py` writes the loop around it for a
comprehension, and `fold` is that loop for any other iterable.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from fusetrace.tracer.control_flow.branches import negate, truth
from fusetrace.tracer.control_flow.merging.one_of import OneOf, for_each
from fusetrace.tracer.control_flow.sequences import expanded
from fusetrace.tracer.python.functions import REPLACEMENTS
from fusetrace.tracer.trace import current


class Collector:
    """This one makes a list."""

    def start(self) -> object:
        """The total of no items."""
        return []

    def add(self, total: Any, item: object) -> object:
        """The total with one more."""
        total.append(item)
        return total

    def is_final(self, total: object) -> object:
        """Whether no further item can matter."""
        return False

    def finish(self, total: Any) -> object:
        """The result."""
        return total


class _Tuple(Collector):
    def finish(self, total: Any) -> object:
        return tuple(expanded(total))


class _Sum(Collector):
    def __init__(self, start: object = 0) -> None:
        self.first, self.trace = start, current()
        self.items: list[Any] = []  # those that were added outside of any region

    def start(self) -> object:
        return self.first

    def add(self, total: Any, item: object) -> object:
        if current() is self.trace:
            self.items.append(item)
        return total + item

    def finish(self, total: object) -> object:
        """Since Python 3.12, its own sum of floats is more exact than adding them up."""
        is_inexact = type(total) in (float, complex)
        return sum(self.items, self.first) if is_inexact and self.items else total  # type: ignore[call-overload]


class _Quantifier(Collector):
    def __init__(self, is_any: bool) -> None:
        self.is_any = is_any

    def start(self) -> object:
        return not self.is_any

    def add(self, total: object, item: object) -> object:
        return truth(item)

    def is_final(self, total: object) -> object:
        return total if self.is_any else negate(total)


class _Extreme(Collector):
    """`min` or `max`. The total is the best item so far, or None. With a `key`, it is the pair `(key(item), item)`."""

    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        self.function, self.options = function, options
        self.key = cast(Callable[[object], object] | None, options.get("key"))

    def start(self) -> object:
        return None

    def add(self, total: object, item: object) -> object:
        return self._better(total, item if self.key is None else (self.key(item), item))

    def _better(self, total: object, candidate: object) -> object:
        if type(total) is OneOf:
            return for_each(total, lambda best: self._better(best, candidate))
        if total is None:
            return candidate
        return REPLACEMENTS[self.function](total, candidate, key=None if self.key is None else operator.itemgetter(0))

    def finish(self, total: object) -> object:
        if type(total) is OneOf:
            return for_each(total, self.finish)
        if total is None:
            return self.function((), **self.options)
        return total if self.key is None else cast(tuple[object, object], total)[1]


class _First(Collector):
    def __init__(self, *default: object) -> None:
        self.default = default

    def start(self) -> object:
        return self.default

    def add(self, total: object, item: object) -> object:
        return (item,)

    def is_final(self, total: object) -> object:
        return True

    def finish(self, total: Any) -> object:
        return for_each(total, self.finish) if type(total) is OneOf else next(iter(total))


def collector_for(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Collector | None:
    """The one that does what `function(items, *args, **kwargs)` does, if there is one."""
    if function is sum and len(args) + len(kwargs) <= 1 and kwargs.keys() <= {"start"}:
        return _Sum(*args, **kwargs)
    if (function is min or function is max) and not args and kwargs.keys() <= {"key", "default"}:
        return _Extreme(function, kwargs)
    if function is next and len(args) <= 1 and not kwargs:
        return _First(*args)
    if args or kwargs:
        return None
    if function is any or function is all:
        return _Quantifier(function is any)
    return Collector() if function is list else _Tuple() if function is tuple else None


def fold(items: Iterable[object], collector: Collector, total: object) -> object:
    """The total of `items`. It is converted before it is called, like a function of the user's."""
    for item in items:
        total = collector.add(total, item)
        if collector.is_final(total):
            break
    return total
