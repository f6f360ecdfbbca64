"""The built-ins that take a collection: `len`, `min`, `max`, `any` and `all`. None of them branches."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import numpy as np

from fusetrace.ir import sizes
from fusetrace.ir.ops import elementwise
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import INT64, is_float, is_scalar_type
from fusetrace.tracer.array import Tracer, VaryingSize, as_number, new
from fusetrace.tracer.numpy.base import cast, each, is_python_number, lift, result_type
from fusetrace.tracer.numpy.dispatch import guarded, has_tracers
from fusetrace.tracer.numpy.members.conversions import as_python, has_value
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.python.numbers import truth
from fusetrace.tracer.python.replacing import REPLACEMENTS
from fusetrace.tracer.trace import active, record_maybe_aliases

_NOTHING = object()


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | complex | np.number) or is_scalar_type(x.__class__)


def _len(x: Any, /) -> object:
    if isinstance(x, Tracer) and x.ndim and active():
        return as_number(x.array_type.shape[0])
    return len(x)


def _is_traced(x: object) -> bool:
    return isinstance(x, Tracer) and not x.is_concrete


def _is_traced_vector(x: object) -> TypeGuard[Tracer]:
    return isinstance(x, Tracer) and x.ndim == 1 and not x.is_concrete


def _extreme(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """`min` or `max`. As in Python, an item replaces the best so far only if it beats it, so a tie or NaN does not."""
    if not (active() and args and kwargs.keys() <= ({"key", "default"} if len(args) == 1 else {"key"})):
        return original(*args, **kwargs)
    is_max, key, items = original is max, kwargs.get("key"), args[0] if len(args) == 1 else args
    if key is None and _is_traced_vector(items) and items.dtype.kind != "c":
        length = items.array_type.shape[0]
        if length != 0 and ("default" not in kwargs or isinstance(length, int)):
            return guarded(original.__name__, _extreme_element, (items, is_max), {})
    best = best_key = _NOTHING
    for item in items:
        item_key = item if key is None else key(item)
        if best is _NOTHING:
            best, best_key = item, item_key
        elif key is None and (size := _extreme_size(best, item, is_max)) is not None:
            best = best_key = size
        elif key is None and _are_like_integers(item, best):
            best = best_key = guarded(original.__name__, _extreme_integer, (best, item, is_max), {})
        else:
            wins = _beats(item_key, best_key, operator.gt if is_max else operator.lt)
            new_pair, old_pair = ((item,), (best,)) if key is None else ((item, item_key), (best, best_key))
            chosen = _choose(wins, new_pair, old_pair)
            best, best_key = chosen[0], chosen[-1]
    return original((), **kwargs) if best is _NOTHING else best


def _extreme_element(x: Tracer, is_max: bool) -> Tracer:
    """Python's loop over a vector passes over each NaN, except one that comes first, which nothing then beats."""
    if not is_float(x.dtype):
        return x.max() if is_max else x.min()
    numbers = tnp.where(x == x, x, -np.inf if is_max else np.inf)
    position = numbers.argmax() if is_max else numbers.argmin()
    return tnp.where(x[0] == x[0], x[position], x[0])[()]


def _size_of(x: object) -> Size | None:
    return x.count if isinstance(x, VaryingSize) else int(x) if type(x) is int or type(x) is np.int64 else None


def _extreme_size(a: object, b: object, is_max: bool) -> object:
    """The larger or smaller of two sizes, of which at least one varies, or else None."""
    if not (isinstance(a, VaryingSize) or isinstance(b, VaryingSize)):
        return None
    first, second = _size_of(a), _size_of(b)
    if first is None or second is None:
        return None
    is_strong = isinstance(a, np.generic) or isinstance(b, np.generic)
    return as_number((sizes.maximum if is_max else sizes.minimum)(first, second), "scalar" if is_strong else "python")


def _are_like_integers(a: object, b: object) -> bool:
    return (_is_traced(a) or _is_traced(b)) and a.__class__ is b.__class__ and a.__class__ in (int, np.int64)


def _extreme_integer(a: ArrayLike, b: ArrayLike, is_max: bool) -> Tracer:
    """One operation in place of two, whose range is easier to bound."""
    result = each(elementwise.maximum if is_max else elementwise.minimum, cast(a, INT64), cast(b, INT64))
    return as_python(result) if is_python_number(a) else result


def _beats(a: Any, b: Any, compare: Callable[[Any, Any], Any]) -> Any:
    """`compare(a, b)`. Python would compare tuples by asking each `==` for its truth."""
    if not (type(a) is type(b) and type(a) in (tuple, list) and has_tracers((a, b))):
        return compare(a, b)
    if not (a and b):
        return compare(len(a), len(b))
    is_tie = a[0] is b[0] or a[0] == b[0]
    if not _is_traced(is_tie):
        return _beats(a[1:], b[1:], compare) if is_tie else _beats(a[0], b[0], compare)
    return _choose(is_tie, (_beats(a[1:], b[1:], compare),), (_beats(a[0], b[0], compare),))[0]


def _choose(condition: Any, a: tuple[object, ...], b: tuple[object, ...]) -> tuple[object, ...]:
    """`a if condition else b`.

    A selection has one type, and no identity. Where that would show, Python chooses, if it can have the condition.
    """
    if _is_traced(condition) and not condition.array_type.shape and (pairs := _paired_leaves(a, b)) is not None:
        is_exact = all(_is_number(x) and x.__class__ is y.__class__ for x, y in pairs)
        if is_exact or not has_value(condition, is_discrete=True):
            return tuple(guarded("min or max", _select, (condition, x, y), {}) for x, y in zip(a, b))
    return a if condition else b


def _paired_leaves(a: Any, b: Any) -> list[tuple[object, object]] | None:
    """The numbers and arrays in which `a` and `b` differ, or None if they differ in anything else."""
    if a is b:
        return []
    if isinstance(a, tuple) and type(a) is type(b) and len(a) == len(b):
        parts = list(map(_paired_leaves, a, b))
        return None if None in parts else [pair for part in parts for pair in part or ()]
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape
    return [(a, b)] if are_arrays or (_is_number(a) and _is_number(b)) else None


def _select(condition: Tracer, a: Any, b: Any) -> object:
    if a is b:
        return a
    if isinstance(a, tuple):
        return tuple.__new__(type(a), map(functools.partial(_select, condition), a, b))
    dtype = result_type(a, b)
    if dtype.kind in "iu" and any(is_python_number(x) and not _fits(x, dtype) for x in (a, b)):
        dtype = INT64
    chosen = each(elementwise.select, truth(condition), cast(a, dtype), cast(b, dtype))
    if not isinstance(a, np.ndarray):
        return as_python(chosen) if is_python_number(a) and is_python_number(b) else chosen
    chosen = new(chosen.read(), chosen.is_ordered, "array")
    for x in (a, b):  # Python's result would be one of them
        record_maybe_aliases(lift(x).storage, chosen.storage)
    return chosen


def _fits(x: Any, dtype: np.dtype[Any]) -> bool:
    """Whether a Python int is sure to be a value of `dtype`. No wider type could hold a uint64, so it must."""
    return dtype == np.uint64 or (not isinstance(x, Tracer) and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max)


def _quantify(original: Callable[[Iterable[object]], bool], items: Any, /) -> object:
    """`any` or `all`. It stops at the first item that is known to decide the answer."""
    is_any = original is any
    if not active():
        return original(items)
    if _is_traced_vector(items) and not has_value(items, is_discrete=True):
        return guarded(original.__name__, lambda: as_python(items.any() if is_any else items.all()), (), {})
    unknown: list[Tracer] = []
    for item in items:
        if isinstance(item, Tracer) and not has_value(item, is_discrete=True):
            unknown.append(item)
        elif bool(item) == is_any:
            return is_any
    if not unknown:
        return not is_any
    combine = operator.or_ if is_any else operator.and_
    return guarded(original.__name__, lambda: as_python(functools.reduce(combine, map(truth, unknown))), (), {})


REPLACEMENTS[len] = _len
REPLACEMENTS.update({original: functools.partial(_extreme, original) for original in (min, max)})
REPLACEMENTS.update({original: functools.partial(_quantify, original) for original in (any, all)})
