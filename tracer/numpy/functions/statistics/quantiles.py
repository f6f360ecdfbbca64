"""Medians and quantiles, read from sorted rows. NaN sorts last, so to ignore it is to count fewer elements."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fusetrace.ir.forking import cached_property
from fusetrace.ir.sizes import Shape, product
from fusetrace.ir.types import FLOAT64, INT64, is_float
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.lengths import require_at_least
from fusetrace.tracer.numpy.base import (
    as_array,
    axes_argument,
    cast,
    check,
    copied,
    deliver,
    is_python_number,
    lift,
    result_type,
)
from fusetrace.tracer.numpy.dispatch import implements
from fusetrace.tracer.numpy.functions.statistics.reductions import weights_along
from fusetrace.tracer.numpy.functions.statistics.sorting import lift_real, partitioned, pick_in_rows, sort
from fusetrace.tracer.numpy.releases import ROUNDS_QUANTILE_LEVELS
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Out, tnp
from fusetrace.tracer.sizes import at_least, is_local, proves

# Where the quantile `q` of `n` sorted values lies, as a function of `n` and `q`.
Position: TypeAlias = Callable[[Tracer, Tracer], Tracer]


def _plotting_position(alpha: float, beta: float) -> Position:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# NumPy's methods: those that pick an element, and those that blend the two around a fractional position.
_PICKING: dict[str, Position] = {
    "lower": lambda n, q: tnp.floor((n - 1) * q),
    "higher": lambda n, q: tnp.ceil((n - 1) * q),
    "nearest": lambda n, q: tnp.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: tnp.ceil(n * q - 1),
    "closest_observation": lambda n, q: tnp.rint(n * q) - 1,
}
_BLENDING: dict[str, Position] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: 0.5 * (tnp.floor((n - 1) * q) + tnp.ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: n * q - 1,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(0.5, 0.5),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


class _Samples:
    """The elements of `a` along some axes, as rows. `count` says how many of each row take part."""

    def __init__(self, a: ArrayLike, axis: Axes | None, skips_nan: bool) -> None:
        self.a = lift_real(a)
        self.axes = axes_argument(axis, self.a.ndim)
        self.rows = self.as_rows(self.a)
        self.skips_nan = skips_nan and is_float(self.a.dtype)
        self.needed: Tracer | None = None  # the ranks that will be read, if they are few and known beforehand
        size = self.rows.shape[-1]
        self.may_be_empty = is_local(size) and not proves(size, 1)  # which only the program finds out
        self.is_empty = not (self.may_be_empty or at_least(size, 1))
        self.count = (
            (self.rows == self.rows).sum(-1, keepdims=True) if self.skips_nan else lift(self.rows.shape[-1]).reshape(1)
        )

    def as_rows(self, x: Tracer) -> Tracer:
        """`x`, broadcast to the shape of the samples, with the reduced axes merged into one last axis."""
        shape, kept = self.a.shape, [n for n in range(self.a.ndim) if n not in self.axes]
        moved = copied(tnp.broadcast_to(x, shape).transpose([*kept, *self.axes]))
        return moved.reshape([*[shape[n] for n in kept], product(shape[n] for n in self.axes)])

    @cached_property
    def sorted(self) -> Tracer:
        ordered = sort(self.rows) if self.needed is None else partitioned(self.rows, self.needed)
        if self.may_be_empty:  # so that there is always an element to read
            return tnp.concatenate([ordered, tnp.zeros_like(ordered, shape=(*ordered.shape[:-1], 1))], -1)
        return ordered

    def at(self, positions: ArrayLike) -> Tracer:
        """The values of these ranks, or of the nearest that there are."""
        return pick_in_rows(self.sorted, tnp.minimum(cast(positions, INT64), self.count - 1))

    def finish(self, values: Tracer, lead: Shape, keepdims: bool, out: Out) -> Tracer:
        """The result, from `values`, whose last axis has an entry for each quantile.

        That axis moves to the front and takes the shape `lead`. A row that has a NaN which is not skipped gives NaN.
        """
        if self.a.dtype.kind == "f" and not (self.skips_nan or self.is_empty):
            values = tnp.where(tnp.isnan(self.rows).any(-1, keepdims=True), np.nan, values)
        if self.may_be_empty and is_float(values.dtype):
            values = tnp.where(self.count == 0, np.nan, values)
        rest = [1 if n in self.axes else size for n, size in enumerate(self.a.shape) if keepdims or n not in self.axes]
        return deliver(new(copied(tnp.moveaxis(values, -1, 0)).reshape([*lead, *rest]).read()), out)


def _median(
    skips_nan: bool,
    a: ArrayLike,
    axis: Axes | None = None,
    out: Out = None,
    overwrite_input: bool = False,  # a permission, which is not needed
    keepdims: bool = False,
) -> Tracer:
    samples = _Samples(a, axis, skips_nan)
    if samples.is_empty:
        return samples.finish(samples.rows.mean(-1, keepdims=True), (), keepdims, out)
    samples.needed = tnp.concatenate([(samples.count - 1) // 2, samples.count // 2], -1)
    low, high = samples.at((samples.count - 1) // 2), samples.at(samples.count // 2)
    middle = tnp.stack([low, high]).mean(0)
    return samples.finish(tnp.where(samples.count % 2 == 1, cast(low, middle.dtype), middle), (), keepdims, out)


def _quantile(
    skips_nan: bool,
    whole: int,
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes | None = None,
    out: Out = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
) -> Tracer:
    """`whole` is the `q` of the largest element: 1 for quantiles, and 100 for percentiles."""
    samples, is_weak = _Samples(a, axis, skips_nan), is_python_number(q)
    is_rounded = is_weak or (whole == 1 and isinstance(q, float))  # as an np.float64 is
    if ROUNDS_QUANTILE_LEVELS and is_rounded and is_float(samples.a.dtype):
        q = cast(q, samples.a.dtype)
    q = lift_real(q) if whole == 1 else lift_real(q) / whole
    if method not in _PICKING | _BLENDING:
        raise ValueError(f"{method!r} is not a valid method. Use one of: {', '.join(_PICKING | _BLENDING)}")
    if weights is not None and method != "inverted_cdf":
        raise ValueError(f"Only method 'inverted_cdf' supports weights. Got: {method}.")
    check(((q >= 0) & (q <= 1)).all(), ValueError, f"q must be in the range [0, {whole}]")
    if not skips_nan:
        require_at_least(samples.rows.shape[-1], 1, IndexError, "an empty array has no quantiles")
    if samples.is_empty:
        return samples.finish(samples.rows.mean(-1, keepdims=True), (), keepdims, out)
    levels = q.flatten()
    count = cast(samples.count, q.dtype if is_float(q.dtype) else INT64)
    if weights is not None:
        values = _weighted(samples, levels, weights_along(samples.a, axis, weights))
        return as_array(samples.finish(values, q.shape, keepdims, out))
    if method in _PICKING or (method == "linear" and not is_float(q.dtype)):
        values = samples.at((_PICKING | _BLENDING)[method](count, levels))
    else:
        values = _blended(samples, _BLENDING[method](count, levels), method, is_weak)
    return samples.finish(values, q.shape, keepdims, out)


def _blended(samples: _Samples, position: Tracer, method: str, is_weak: bool) -> Tracer:
    """The values at fractional ranks. Like NumPy, this measures from the nearer neighbour, to be exact at both."""
    below = tnp.floor(position)
    low, high, share = samples.at(below), samples.at(below + 1), position - below
    if method == "averaged_inverted_cdf":
        share = cast(tnp.where(share == 0, 0.5, 1), share.dtype)
    dtype = result_type(low, 1.0 if is_weak else share)
    gap = high - low
    return tnp.where(share < 0.5, low + gap * cast(share, dtype), high - gap * cast(1 - share, dtype))


def _weighted(samples: _Samples, levels: Tracer, weights: Tracer) -> Tracer:
    """The first value at which the share of the weight so far reaches each level."""
    check(~(weights < 0).any(), ValueError, "Weights must be non-negative.")
    weights = cast(samples.as_rows(weights), FLOAT64)
    weights = tnp.where(tnp.isnan(samples.rows), 0, weights) if samples.skips_nan else weights
    totals = pick_in_rows(weights, tnp.argsort(samples.rows)).cumsum(-1)
    shares = totals / totals[..., -1:]
    is_sound = ~tnp.isnan(shares[..., -1:]) | (samples.count == 0)
    check(is_sound.all(), ValueError, "Weights included NaN, inf or were all zero.")
    shares = cast(shares, result_type(levels, 1.0))[..., None, :]
    return samples.at(((shares < levels[:, None]) | (shares == 0)).sum(-1))


implements(np.median)(functools.partial(_median, False))
implements(np.nanmedian)(functools.partial(_median, True))
implements(np.quantile)(functools.partial(_quantile, False, 1))
implements(np.nanquantile)(functools.partial(_quantile, True, 1))
implements(np.percentile)(functools.partial(_quantile, False, 100))
implements(np.nanpercentile)(functools.partial(_quantile, True, 100))
