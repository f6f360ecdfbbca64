"""Sorting, and searching in what is sorted."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import numpy as np

from fusetrace.ir.ops import indexing, sorting
from fusetrace.ir.types import BOOL, FLOAT64, INT64, dtype_kind, is_float
from fusetrace.tracer.array import Tracer, as_number, new
from fusetrace.tracer.lengths import require_at_least
from fusetrace.tracer.numpy.base import (
    alike,
    apply,
    axis_argument,
    cast,
    check,
    copied,
    destination,
    flattened_or_axis,
    lift,
    only,
    plain,
    result_type,
    stretch,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, implements
from fusetrace.tracer.numpy.loops import while_loop
from fusetrace.tracer.numpy.typed import ArrayLike, Axis, ShapeLike, tnp
from fusetrace.tracer.numpy.ufuncs.complex_numbers import is_complex
from fusetrace.tracer.sizes import at_least, is_local
from fusetrace.tracer.trace import current

SortKind: TypeAlias = Literal["quicksort", "mergesort", "heapsort", "stable"] | None
_MOST_RANKS = 16  # that `np.partition` selects; for more, it sorts


def lift_real(x: ArrayLike) -> Tracer:
    """`x` as a traced array of real numbers, which has a dtype of its own even if it was a Python number."""
    if dtype_kind((x := lift(x)).dtype) not in "biuf":
        raise UnsupportedError(f"with dtype {x.dtype}")
    return cast(x, x.dtype)


def pick(table: Tracer, positions: ArrayLike) -> Tracer:
    """`table[positions]` with no check. A position outside the first axis reads the nearer end."""
    return apply(indexing.gather, table, cast(positions, INT64), axes=(0,))


def pick_in_rows(x: Tracer, positions: Tracer) -> Tracer:
    """`np.take_along_axis` for the last axis, with no check."""
    return new(sorting.take_in_rows(current(), x.read(), stretch(positions, (*x.shape[:-1], positions.shape[-1]))))


def _rows(a: ArrayLike, axis: Axis | None) -> tuple[Tracer, int]:
    """`a` with the axis to sort last, and where that axis belongs."""
    a = lift(a)
    a, axis = flattened_or_axis(cast(a, a.dtype) if is_complex(a) else lift_real(a), axis)
    return tnp.moveaxis(a, axis, -1), axis


def _order(*keys: Tracer) -> Tracer:
    """The positions that sort each row by the last key, and its ties by the keys before."""
    first, *others = (part for key in keys for part in _real_keys(key))
    order = apply(sorting.argsort, first)
    for rows in others:
        order = pick_in_rows(order, apply(sorting.argsort, pick_in_rows(rows, order)))
    return order


def _real_keys(z: Tracer) -> list[Tracer]:
    """Complex numbers go by their real parts first, and those with a NaN go last."""
    return [z.imag, z.real, 2 * tnp.isnan(z.real) + tnp.isnan(z.imag)] if is_complex(z) else [z]


def _wants_stable(kind: SortKind, order: object, stable: bool | None) -> bool:
    """Whether these arguments of a sort, once checked, ask for a stable one."""
    only("order", order, [None])
    np.sort(np.zeros(1), kind=kind, stable=stable)  # NumPy refuses what makes no sense
    return bool(stable) or str(kind).lower().startswith(("s", "m"))


@implements(np.sort)
def sort(
    a: ArrayLike,
    axis: Axis | None = -1,
    kind: SortKind | None = None,
    order: object = None,
    *,
    stable: bool | None = None,
) -> Tracer:
    """`np.sort`."""
    rows, axis = _rows(a, axis)
    # Only the signs of zeros can show whether a sort was stable.
    if (_wants_stable(kind, order, stable) and is_float(rows.dtype)) or is_complex(rows):
        result = pick_in_rows(rows, _order(rows))
    else:
        result = apply(sorting.sort, rows)
    return copied(tnp.moveaxis(result, -1, axis), lift(a).is_ordered)


@implements(np.argsort)
def _argsort(
    a: ArrayLike,
    axis: Axis | None = -1,
    kind: SortKind | None = None,
    order: object = None,
    *,
    stable: bool | None = None,
) -> Tracer:
    _wants_stable(kind, order, stable)
    rows, axis = _rows(tnp.atleast_1d(lift(a)), axis)
    return copied(tnp.moveaxis(_order(rows), -1, axis))


def sort_in_place(
    a: Tracer, axis: Axis | None = -1, kind: SortKind | None = None, order: object = None, *, stable: bool | None = None
) -> None:
    """`a.sort()`."""
    destination(a).write(sort(a, axis_argument(axis, a.ndim), kind, order, stable=stable).read())


def partitioned(rows: Tracer, ranks: Tracer, gives_positions: bool = False) -> Tracer:
    """Real `rows`, or their positions, with the elements of these `ranks` in place."""
    each_row = tnp.broadcast_to(cast(ranks, INT64), (*rows.shape[:-1], ranks.shape[-1]))
    return apply(sorting.argpartition if gives_positions else sorting.partition, rows, each_row)


def _partition_by(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
    def partition(
        a: ArrayLike, kth: ShapeLike, axis: Axis | None = -1, kind: str = "introselect", order: object = None
    ) -> Tracer:
        """NumPy promises no order on either side of `kth`, so for many of those a sorted array will do."""
        only("kind", kind, ["introselect"])
        only("order", order, [None])
        size, places = _rows(a, axis)[0].shape[-1], np.ravel(plain(kth))
        if places.dtype.kind not in "iu":
            raise TypeError("Partition index must be integer")
        for place in places.tolist():
            needed, message = max(place + 1, -place), f"kth(={place}) out of bounds ({size})"
            if is_local(size):
                check((lift(size) == 0) | (lift(size) >= needed), ValueError, message)
            elif size != 0 and not at_least(size, needed):
                raise ValueError(message)
        rows, last = _rows(a, axis)
        if is_complex(rows) or len(places) > _MOST_RANKS:
            return function(a, axis)
        result = partitioned(rows, lift(places) + lift(places < 0) * size, gives_positions=function is _argsort)
        return copied(tnp.moveaxis(result, -1, last), function is _argsort or lift(a).is_ordered)

    return partition


implements(np.partition)(_partition_by(sort))
implements(np.argpartition)(_partition_by(_argsort))


@implements(np.lexsort)
def _lexsort(keys: Iterable[ArrayLike], axis: int = -1) -> Tracer:
    arrays = [lift(key) for key in keys]
    if not arrays:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    arrays = alike("all keys need to be the same shape", *arrays)
    axis = axis_argument(axis, arrays[0].ndim)
    return copied(tnp.moveaxis(_order(*[_rows(key, axis)[0] for key in arrays]), -1, axis))


@implements(np.searchsorted)
def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None) -> Tracer:
    """`np.searchsorted`, as a binary search that takes the same steps for every value, and so vectorizes."""
    a, v = lift_real(a), lift_real(v)
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    if a.ndim != 1:
        raise ValueError(f"the array to search must have one axis, not {a.ndim}")
    if sorter is not None:
        a, sorter = alike("sorter.size must equal a.size", a, lift(sorter))
        if sorter.dtype.kind not in "iu":
            raise TypeError("sorter must only contain integers")
        check(((sorter >= 0) & (sorter < a.shape[0])).all(), ValueError, "Sorter index out of range.")
        a = pick(a, sorter)
    dtype = result_type(a, v)
    table, wanted = cast(a, dtype), cast(v, dtype)

    def halve(state: tuple[Tracer, Tracer | int]) -> tuple[Tracer, Tracer | int]:
        """The answer is one of `count` positions from `first` on."""
        first, count = state
        x = pick(table, first + (count // 2 - 1))
        is_before = (x <= wanted) | (wanted != wanted) if side == "right" else ~(x >= wanted) & (x == x)  # NaN is last
        return tnp.where(is_before, first + count // 2, first)[()], count - count // 2

    state: tuple[Tracer, Tracer | int] = new(stretch(cast(0, INT64), wanted.shape)), as_number(table.shape[0] + 1)
    if type(state[1]) is not int:  # the length varies, and with it the number of steps
        return while_loop(lambda state: state[1] > 1, halve, state, "searchsorted")[0]
    while state[1] > 1:
        state = halve(state)
    return state[0]


@implements(np.digitize)
def _digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tracer:
    x, bins, side = lift_real(x), lift_real(bins), "left" if right else "right"
    if bins.ndim != 1:
        raise ValueError(f"bins must have one axis, not {bins.ndim}")
    falls, rises = (bins[1:] < bins[:-1]).any(), (bins[1:] > bins[:-1]).any()
    check(~(falls & rises), ValueError, "bins must be monotonically increasing or decreasing")
    found = searchsorted(tnp.where(falls, bins[::-1], bins), x, side)
    return tnp.where(falls, bins.shape[0] - found, found)[()]


@implements(np.interp)
def _interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Tracer:
    if tnp.iscomplexobj(fp):
        parts = [(None, None) if y is None else (lift(y).real, lift(y).imag) for y in (fp, left, right)]
        real, imag = (_interp(x, xp, values, low, high, period) for values, low, high in zip(*parts))
        return real + 1j * imag
    x, xp, fp = (cast(lift_real(array), FLOAT64) for array in (x, xp, fp))
    if xp.ndim != 1:
        raise ValueError("xp must have one axis")
    xp, fp = alike("fp and xp are not of the same length.", xp, fp)
    require_at_least(xp.shape[0], 1, ValueError, "array of sample points is empty")
    if period is not None:
        period, left, right = abs(cast(period, FLOAT64)), None, None
        check(period != 0, ValueError, "period must be a non-zero value")
        x, order = x % period, _argsort(xp % period)
        xp, fp = pick(xp % period, order), pick(fp, order)
        xp, fp = tnp.concatenate([xp[-1:] - period, xp, xp[:1] + period]), tnp.concatenate([fp[-1:], fp, fp[:1]])
    result = fp[0] if xp.shape[0] == 1 else _between(x, xp, fp)
    result = tnp.where(x < xp[0], fp[0] if left is None else cast(lift_real(left), FLOAT64), result)
    return tnp.where(x > xp[-1], fp[-1] if right is None else cast(lift_real(right), FLOAT64), result)[()]


def _between(x: Tracer, xp: Tracer, fp: Tracer) -> Tracer:
    """The line through the two points around each `x`. At a point itself it has the slope that follows."""
    at = searchsorted(xp[1:-1], x, "right")
    x0, x1, f0, f1 = (pick(table, at + step) for table in (xp, fp) for step in (0, 1))
    slope = (f1 - f0) / (x1 - x0)
    # Measuring from the other end is exact at the last point, and gets past an infinity at this one.
    forward = slope * (x - x0) + f0
    line = tnp.where((x == x1) | (forward != forward), slope * (x - x1) + f1, forward)
    at_points = tnp.where(x == x1, f1, tnp.where((x == x0) | ((f0 == f1) & (x == x)), f0, line))
    return tnp.where(line != line, at_points, line)


@implements(np.isin)
def _isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Literal["sort", "table"] | None = None,
) -> Tracer:
    np.isin(0, 0, kind=kind)  # the method and `assume_unique` change only NumPy's speed
    element, table = lift_real(element), sort(test_elements, None)
    if is_local(size := table.shape[0]):  # the table may turn out empty, and so gets a spare element to read
        places = searchsorted(table, element)
        found = (pick(tnp.concatenate([table, tnp.zeros_like(table, shape=(1,))]), places) == element) & (places < size)
    elif at_least(size, 1):
        found = pick(table, searchsorted(table, element)) == element
    else:
        found = tnp.broadcast_to(cast(False, BOOL), element.shape)
    return copied(~found if invert else found)
