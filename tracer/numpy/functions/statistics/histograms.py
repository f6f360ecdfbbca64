"""Counting into bins, as one scatter of additions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fusetrace.ir.ops import indexing
from fusetrace.ir.ops.reduction import identity
from fusetrace.ir.sizes import Size, product
from fusetrace.ir.types import BOOL, FLOAT64, INT64, LARGEST, UINT8
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.lengths import bound_size, require_at_least
from fusetrace.tracer.numpy.base import (
    alike,
    apply,
    cast,
    check,
    check_cast,
    is_python_number,
    lift,
    result_type,
    size_argument,
    stretch,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, implements
from fusetrace.tracer.numpy.functions.arrays.making import filled
from fusetrace.tracer.numpy.functions.statistics.sorting import lift_real, pick, searchsorted
from fusetrace.tracer.numpy.masks import is_data
from fusetrace.tracer.numpy.typed import ArrayLike, Numeric, SizeLike, tnp
from fusetrace.tracer.sizes import at_least, is_local, largest

Limits: TypeAlias = tuple[Numeric, Numeric]
_PAST_MINLENGTH = (
    "np.bincount got the value {}, but when it is traced, minlength fixes the length of its result. "
    "Make minlength larger than every value, or leave it out."
)


def _tally(positions: Tracer, size: Size, weights: Tracer | None) -> Tracer:
    """How often each position occurs, or the sum of its weights, which NumPy takes in double precision."""
    amounts = cast(1, INT64) if weights is None else cast(weights, result_type(weights, np.float64(0)))
    totals, amounts = filled(0, size, amounts.dtype), new(stretch(amounts, positions.shape))
    return totals if size == 0 else apply(indexing.scatter, totals, amounts, positions, axes=(0,), combine="add")


@implements(np.bincount)
def _bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: SizeLike = 0) -> Tracer:
    x, size = lift(x), size_argument(minlength)
    if x.dtype.kind not in "biu":
        check_cast(x.dtype, INT64, "safe")
    if x.ndim != 1:
        raise ValueError("needs an array with one axis")
    require_at_least(size, 0, ValueError, "'minlength' must not be negative")
    if weights is not None:
        check_cast(lift(weights).dtype, FLOAT64, "safe")
        x, weights = alike("The weights and list don't have the same length.", x, lift(weights))
    values = cast(x, INT64)
    check(values.min(initial=0) >= 0, ValueError, "np.bincount takes no negative values")
    highest = values.max(initial=-1)
    if x.shape != (0,) and (x.is_concrete or (size == 0 and not is_data(x))):
        size = largest(size, int(x.value("np.bincount").max()) + 1)
    elif x.shape != (0,) and size == 0:
        check(highest < LARGEST, ValueError, "the result of np.bincount is too large for the value {}", highest)
        most = 2 if x.dtype == BOOL else np.iinfo(x.dtype).max + 1 if x.itemsize <= 2 else None
        size = bound_size((highest + 1).read(), "bins", most)
    else:
        check(highest < size, ValueError, _PAST_MINLENGTH, highest)
    return _tally(values, size, None if x.shape == (0,) else weights)


def _limits(a: Tracer, range: Limits | None) -> Limits:
    """The outer edges. A Python number stays one, since that decides the dtype of the edges."""
    if range is not None:
        low, high = range
        check(~lift_real(low > high), ValueError, "max must be larger than min in range parameter.")
    elif is_local(a.size):
        low, high = (a.min(initial=identity("minimum", a.dtype)), a.max(initial=identity("maximum", a.dtype)))
        is_empty = lift(a.size) == 0
        low, high = tnp.where(is_empty, 0, low)[()], tnp.where(is_empty, 1, high)[()]
    else:
        low, high = (a.min(), a.max()) if at_least(a.size, 1) else (0, 1)
    check(lift(tnp.isfinite(low) & tnp.isfinite(high)), ValueError, "the range of the histogram is not finite")
    return low, high


def _widened(low: Numeric, high: Numeric) -> Limits:
    """The limits as floats, a unit apart if they were equal."""
    margin = (low == high) * (0.5 if is_python_number(low == high) else cast(0.5, result_type(low, high, 0.5)))
    return low - margin, high + margin


class _Bins:
    """The bins of a histogram of the values `a`."""

    def __init__(self, a: Tracer, bins: ArrayLike | str, range: Limits | None) -> None:
        if isinstance(bins, str):
            raise UnsupportedError(f"with bins={bins!r}, whose number depends on the data")
        self.limits: Limits | None = None  # of bins that are all of one width
        if tnp.ndim(bins) == 0:
            if not at_least(count := size_argument(bins), 1):
                raise ValueError("`bins` must be positive, when an integer")
            given = _limits(a, range)
            dtype, self.limits = result_type(*given, a, 0.5), _widened(*given)
            low, high = self.limits
            working = result_type(low, high)
            self.edges = tnp.linspace(cast(low, working), cast(high, working), count + 1)
            self.edges = cast(self.edges, dtype)
            check((self.edges[:-1] < self.edges[1:]).all(), ValueError, "Too many bins for the range of the data.")
        else:
            self.edges = lift_real(bins)
            if self.edges.ndim != 1:
                raise ValueError("`bins` must be 1d, when an array")
            is_unsorted = (self.edges[:-1] > self.edges[1:]).any()
            check(~is_unsorted, ValueError, "`bins` must increase monotonically, when an array")
        self.count = self.edges.shape[0] - 1

    def locate(self, a: Tracer) -> Tracer:
        """The bin of each value, or `count` if it has none."""
        low, high = self.limits or (self.edges[0], self.edges[-1])
        found = searchsorted(self.edges[1:-1], a, "right") if self.limits is None else self._even(a, low, high)
        return tnp.where((a >= low) & (a <= high), found, self.count)

    def _even(self, a: Tracer, low: Numeric, high: Numeric) -> Tracer:
        """Arithmetic finds the bin to within one, and the edges themselves decide."""
        a, last = cast(a, self.edges.dtype), self.count - 1
        offset, width = a - low, high - low
        guess = tnp.fmin(tnp.fmax(cast(offset / width * self.count, FLOAT64), 0), last)
        guess = cast(guess, INT64)
        guess = guess - (a < pick(self.edges, guess))
        return guess + ((a >= pick(self.edges, guess + 1)) & (guess != last))


def _samples(a: ArrayLike, weights: ArrayLike | None) -> tuple[Tracer, Tracer | None]:
    """The values and weights. They keep their axes, since predication cannot see through a flattened `x[mask]`."""
    a = lift_real(a)
    a = cast(a, UINT8 if a.dtype == BOOL else a.dtype)
    if weights is None:
        return a, None
    a, weights = alike("weights should have the same shape as a.", a, lift(weights))
    return a, weights


@implements(np.histogram)
def _histogram(
    a: ArrayLike,
    bins: ArrayLike | str = 10,
    range: Limits | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Tracer, Tracer]:
    a, weights = _samples(a, weights)
    chosen = _Bins(a, bins, range)
    counts = _tally(chosen.locate(a), chosen.count + 1, weights)[:-1].copy()
    counts = counts if weights is None else cast(counts, weights.dtype)
    if density:
        counts = counts / cast(tnp.diff(chosen.edges), FLOAT64) / counts.sum()
    return counts, chosen.edges


@implements(np.histogram_bin_edges)
def _histogram_bin_edges(
    a: ArrayLike, bins: ArrayLike | str = 10, range: Limits | None = None, weights: ArrayLike | None = None
) -> Tracer:
    return _Bins(_samples(a, weights)[0], bins, range).edges


@implements(np.histogramdd)
def _histogramdd(
    sample: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[Limits | None] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Tracer, list[Tracer]]:
    points = lift_real(sample)
    has_rows = isinstance(sample, Tracer | np.ndarray) and points.ndim == 2
    columns = list(points.T if has_rows else tnp.atleast_2d(points))
    counts = list(bins) if isinstance(bins, Sequence) or tnp.ndim(bins) else [bins] * len(columns)  # type: ignore[arg-type]
    limits = [None] * len(columns) if range is None else range
    if not len(counts) == len(limits) == len(columns):
        raise ValueError("bins and range must have an entry for each dimension of the sample")
    # Unlike those of np.histogram, the edges have the dtype of the limits, if there are any.
    columns = [x if ends is None else cast(x, result_type(*map(lift, ends), x)) for x, ends in zip(columns, limits)]
    every = [_Bins(*arguments) for arguments in zip(columns, counts, limits)]
    cell, sides = lift(0), [chosen.count + 1 for chosen in every]  # a last bin takes what has none
    for column, chosen in zip(columns, every):
        cell = cell * (chosen.count + 1) + chosen.locate(column)
    amounts = None if weights is None else _samples(columns[0], lift_real(weights))[1]
    table = cast(_tally(cell, product(sides), amounts).reshape(sides)[(slice(-1),) * len(sides)], FLOAT64)
    if density:
        total = table.sum()
        for axis, chosen in enumerate(every):
            table = table / tnp.diff(chosen.edges).reshape(-1, *[1] * (len(sides) - 1 - axis))
        table = table / total
    return table.copy(), [chosen.edges for chosen in every]


@implements(np.histogram2d)
def _histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[Limits | None] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Tracer, ...]:
    is_shared = (isinstance(bins, Sequence) or tnp.ndim(bins)) and len(bins) != 2  # type: ignore[arg-type]
    pair = alike("x and y must have the same length.", lift(x), lift(y))
    table, edges = _histogramdd(pair, [bins, bins] if is_shared else bins, range, density, weights)
    return table, *edges
