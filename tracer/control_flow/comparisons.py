"""`is`, `in`, and `==` between tuples, for which Python itself would ask a traced value for its truth."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partialmethod
from types import FunctionType
from typing import Any

import numpy as np

from fusetrace.tracer.array import Tracer, as_number, new
from fusetrace.tracer.capture.call_trace import current_captures
from fusetrace.tracer.control_flow.branches import Truth, negate, truth
from fusetrace.tracer.control_flow.merging.one_of import OneOf, for_each
from fusetrace.tracer.control_flow.merging.runs import has_run, length_of
from fusetrace.tracer.control_flow.merging.values import is_number
from fusetrace.tracer.control_flow.sequences import expand_all, expanded, holds_run, stack_items
from fusetrace.tracer.numpy.dispatch import tracers_in
from fusetrace.tracer.trace import active, current

_MOST_MEMBERS = 256  # that a traced value is compared with


class Compared:
    """Stands for a list or a tuple on the left of `==` or `<`, which would look at its length and its items itself."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, items: Sequence[object]) -> None:
        self.items = items

    def __eq__(self, other: object) -> Any:
        return compare(self.items, "Eq", other)

    def __ne__(self, other: object) -> Any:
        return compare(self.items, "NotEq", other)

    def _ordered(self, order: Callable[[Any, Any], object], other: object) -> object:
        expand_all((self.items, other))
        return order(self.items, other)

    __lt__, __le__ = partialmethod(_ordered, operator.lt), partialmethod(_ordered, operator.le)
    __gt__, __ge__ = partialmethod(_ordered, operator.gt), partialmethod(_ordered, operator.ge)


def compare(left: Any, name: str, right: Any) -> object:
    """The comparison that `ast` calls `name`."""
    if type(left) is OneOf:
        return for_each(left, lambda x: compare(x, name, x if right is left else right))
    if type(right) is OneOf:
        return for_each(right, lambda x: compare(left, name, x))
    if name in ("Eq", "NotEq"):
        if type(left) is not type(right) or not isinstance(left, list | tuple) or not _is_traced((left, right)):
            expand_all((left, right))
            return left == right if name == "Eq" else left != right
        holds = _equal(left, right)
    else:
        holds = _is(left, right) if name.startswith("Is") else _contains(right, left)
    return negate(holds) if "Not" in name else holds


def _is_traced(x: object) -> bool:
    return active() is not None and (any(not y.is_concrete for y in tracers_in(x)) or holds_run(x))


def _is(left: object, right: object) -> Truth:
    for x, other in ((left, right), (right, left)):
        if isinstance(x, Tracer) and type(other) in (bool, np.bool_) and isinstance(x, type(other)):
            return truth(x) if other else negate(x)
    if isinstance(left, Tracer) and isinstance(right, Tracer) and left.form == "array":
        alias = left.storage.open_aliases().get(right.storage)
        if alias and alias.is_from_merge:
            if alias.same is None or left.views or right.views:
                raise alias.error()
            return new(current().read(alias.same), form="python")
    if type(left) is type(right) is FunctionType and active():  # a library may hold the original of a copy
        return current_captures().original(left) is current_captures().original(right)
    return left is right


def _equal(left: Any, right: Any) -> Truth:
    if left is right:
        return True
    if type(left) is not type(right) or not isinstance(left, list | tuple):
        return truth(left == right)
    if not (left and right):
        return truth(as_number(length_of(left) + length_of(right)) == 0)
    return len(expanded(left)) == len(expanded(right)) and _fold(map(_equal, left, right), until=False)


def _contains(container: Any, x: Any) -> Truth:
    if isinstance(container, Tracer) and container.ndim and _is_traced((container, x)):
        return truth((container == x).any())
    if has_run(container) and is_number(x):
        return _contains(stack_items(container), x)
    if type(container) is range and _is_traced(x) and is_number(x):
        return _is_in_range(container, x)
    is_hashed = type(container) in (set, frozenset, dict)
    is_small = (is_hashed or type(container) in (list, tuple)) and len(container) <= _MOST_MEMBERS
    if is_small and (_is_traced(x) or (not is_hashed and _is_traced(container))):
        return _fold((_equal(member, x) for member in expanded(container)), until=True)
    return x in expanded(container)


def _is_in_range(values: range, x: Tracer) -> Truth:
    """It compares remainders, since `x - values.start` could wrap or round."""
    if not values:
        return False
    (low, high), step = sorted([values[0], values[-1]]), abs(values.step)
    if x.form != "python" and x.dtype.itemsize < 8:
        x = x.astype(np.int64 if x.dtype.kind in "biu" else np.float64)
    tests = [x >= low, x <= high, x % step == low % step]
    if x.dtype.kind == "f":  # the remainder of a negative float is rounded
        tests.append(x % 1 == 0)
    return _fold(map(truth, tests), until=False)


def _fold(truths: Iterable[Truth], until: bool) -> Truth:
    """`any` if it goes `until` True, and else `all`."""
    result: Any = not until
    for x in truths:
        if x is until:
            return until
        if type(x) is not bool:
            result = x if type(result) is bool else result | x if until else result & x
    return result  # type: ignore[no-any-return]
