"""`np.unique` and the set functions. Each sorts, so that equal values lie in runs, and then selects from the runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from fusetrace.ir.ops import indexing
from fusetrace.ir.sizes import product
from fusetrace.ir.types import INT64, is_inexact
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy import base
from fusetrace.tracer.numpy.base import apply, axis_argument, iota, lift
from fusetrace.tracer.numpy.dispatch import UnsupportedError, implements, tracers_in
from fusetrace.tracer.numpy.functions.statistics.sorting import pick, sort
from fusetrace.tracer.numpy.loops import scan
from fusetrace.tracer.numpy.masks import is_data, is_left_to_program, positions
from fusetrace.tracer.numpy.typed import ArrayLike, Axis, tnp
from fusetrace.tracer.trace import current

F = TypeVar("F", bound=Callable[..., object])

_MOST_UNROLLED_KEYS = 4


def _of_data(function: F) -> F:
    """Make a rule step aside if the values of all its arguments are known, so that NumPy computes the result now."""

    @functools.wraps(function)
    def rule(*args: object, **kwargs: object) -> object:
        is_unknown = is_data if current().settings.may_run_on_gpu else is_left_to_program  # a GPU cannot sort
        if not any(map(is_unknown, tracers_in((*args, *kwargs.values())))):
            raise UnsupportedError
        return function(*args, **kwargs)

    return cast(F, rule)


def _starts_run(ordered: Tracer, equal_nan: bool = False) -> Tracer:
    """Which entries along the first axis differ from the one before."""
    steps = iota(ordered.shape[0])
    before = pick(ordered, steps - 1)
    differs = ordered != before
    if equal_nan and is_inexact(ordered.dtype):
        differs &= ~(tnp.isnan(ordered) & tnp.isnan(before))
    return (steps == 0) | differs.any(tuple(range(1, ordered.ndim)))


def _order_of_rows(rows: Tracer) -> Tracer:
    """The positions that put `rows` in dictionary order: a stable sort by each column, from the last."""

    def by_column(order: Tracer, column: Tracer) -> tuple[Tracer, None]:
        return pick(order, tnp.argsort(pick(column, order), stable=True)), None

    order, columns = iota(rows.shape[0]), rows.T
    if not isinstance(columns.shape[0], int) or len(columns) > _MOST_UNROLLED_KEYS:
        return scan(by_column, order, columns, "unique", reverse=True)[0]
    for column in columns[::-1]:
        order = by_column(order, column)[0]
    return order


class _Runs:
    """The runs of equal entries along the first axis of `entries`. What no method uses is dead code.

    Unless it `needs_order`, a vector is sorted directly, which is faster than through the positions that sort it.
    """

    def __init__(self, entries: Tracer, equal_nan: bool, needs_order: bool = True) -> None:
        if entries.ndim == 1:
            self.order = tnp.argsort(entries, stable=True)
            self.ordered = pick(entries, self.order) if needs_order else sort(entries)
        else:
            self.order = _order_of_rows(entries.reshape(entries.shape[0], product(entries.shape[1:])))
            self.ordered = pick(entries, self.order)
        self.is_start = _starts_run(self.ordered, equal_nan and entries.ndim == 1)
        self.starts = positions(self.is_start)

    def values(self) -> Tracer:
        return pick(self.ordered, self.starts)

    def first_places(self) -> Tracer:
        """Where in the entries each value first occurs."""
        return pick(self.order, self.starts)

    def inverse(self) -> Tracer:
        """The number of the run of each entry."""
        numbers = self.is_start.cumsum() - 1
        return apply(indexing.scatter, tnp.zeros_like(numbers), numbers, self.order, axes=(0,), combine=None)

    def counts(self) -> Tracer:
        ends = tnp.concatenate([self.starts, base.cast(self.order.shape[0], INT64).reshape(1)])
        return pick(ends, iota(self.starts.shape[0]) + 1) - self.starts


@implements(np.unique)
@_of_data
def _unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Axis | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,  # if not, any order will do
) -> Tracer | tuple[Tracer, ...]:
    ar = lift(ar)
    along = 0 if axis is None else axis_argument(axis, ar.ndim)
    entries = ar.flatten() if axis is None else tnp.moveaxis(ar, along, 0)
    runs = _Runs(entries, equal_nan, needs_order=return_index or return_inverse)
    results = [tnp.moveaxis(runs.values(), 0, along)]
    if return_index:
        results.append(runs.first_places())
    if return_inverse:
        results.append(runs.inverse().reshape(ar.shape if axis is None else entries.shape[:1]))
    if return_counts:
        results.append(runs.counts())
    return tuple(results) if len(results) > 1 else results[0]


def _named_form(function: Callable[..., tuple[object, ...]], **options: bool) -> Callable[..., object]:
    """The rule of one of the Array API's forms of `unique`, which give named tuples."""
    result_class = type(function(np.zeros(1)))
    return lambda x: result_class(*_unique(x, equal_nan=False, **options))


implements(np.unique_values)(lambda x: _unique(x, equal_nan=False))
implements(np.unique_counts)(_named_form(np.unique_counts, return_counts=True))
implements(np.unique_inverse)(_named_form(np.unique_inverse, return_inverse=True))
implements(np.unique_all)(_named_form(np.unique_all, return_index=True, return_inverse=True, return_counts=True))


def _as_set(x: ArrayLike, assume_unique: bool = False) -> Tracer:
    flat = lift(x).flatten()
    return flat if assume_unique else _Runs(flat, equal_nan=True, needs_order=False).values()


@implements(np.union1d)
@_of_data
def _union1d(ar1: ArrayLike, ar2: ArrayLike) -> Tracer:
    return _as_set(tnp.concatenate([lift(ar1).flatten(), lift(ar2).flatten()]))


@implements(np.intersect1d)
@_of_data
def _intersect1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False
) -> Tracer | tuple[Tracer, Tracer, Tracer]:
    """A value of both sets makes a run of two, and a stable sort puts that of the first set first."""
    (first, first_places), (second, second_places) = (
        _set_with_places(lift(x).flatten(), assume_unique) for x in (ar1, ar2)
    )
    runs = _Runs(tnp.concatenate([first, second]), equal_nan=False)
    repeats = positions(~runs.is_start)
    common = pick(runs.ordered, repeats - 1)
    if not return_indices:
        return common
    places = pick(tnp.concatenate([first_places, second_places]), runs.order)
    return common, pick(places, repeats - 1), pick(places, repeats)


def _set_with_places(flat: Tracer, assume_unique: bool) -> tuple[Tracer, Tracer]:
    if assume_unique:
        return flat, iota(flat.shape[0])
    runs = _Runs(flat, equal_nan=True)
    return runs.values(), runs.first_places()


def _is_alone(ordered: Tracer) -> Tracer:
    """Which of some sorted values make a run of one."""
    starts, steps = _starts_run(ordered), iota(ordered.shape[0])
    return starts & (pick(starts, steps + 1) | (steps + 1 == ordered.shape[0]))


@implements(np.setxor1d)
@_of_data
def _setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tracer:
    ordered = sort(tnp.concatenate([_as_set(ar1, assume_unique), _as_set(ar2, assume_unique)]))
    return pick(ordered, positions(_is_alone(ordered)))


@implements(np.setdiff1d)
@_of_data
def _setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tracer:
    values = _as_set(ar1, assume_unique)
    return pick(values, positions(~tnp.isin(values, lift(ar2))))
