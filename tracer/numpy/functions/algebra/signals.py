"""Functions of sampled values: slopes, areas, convolutions and polynomials."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from fusetrace.ir.ops.windows import windows
from fusetrace.ir.sizes import Size, bounds_of
from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer, as_number
from fusetrace.tracer.numpy.base import (
    along,
    apply,
    axes_argument,
    axis_argument,
    cast,
    check,
    copied,
    iota,
    lift,
    lift_unless_number,
    only,
    plain,
    result_type,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, implements
from fusetrace.tracer.numpy.functions.algebra.convolutions import correlate_groups
from fusetrace.tracer.numpy.functions.algebra.linalg import factorize
from fusetrace.tracer.numpy.functions.arrays.fitting import fitted
from fusetrace.tracer.numpy.functions.arrays.joining import concatenate
from fusetrace.tracer.numpy.functions.arrays.making import filled
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Numeric, tnp
from fusetrace.tracer.numpy.ufuncs.complex_numbers import conjugated
from fusetrace.tracer.sizes import at_least, is_local, same_shape


@implements(np.gradient)
def _gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: Axes | None = None, edge_order: int = 1
) -> Tracer | tuple[Tracer, ...]:
    f, spacings = lift(f), [lift_unless_number(x) for x in varargs] or [1.0]
    axes = axes_argument(axis, f.ndim)
    spacings = spacings * len(axes) if len(spacings) == 1 and tnp.ndim(spacings[0]) == 0 else spacings
    if len(spacings) != len(axes):
        raise TypeError("takes one spacing, or one for each axis")
    if edge_order not in (1, 2) or not all(at_least(f.shape[n], edge_order + 1) for n in axes):
        raise ValueError("edge_order must be 1 or 2, and each axis must have more elements than that")
    f = cast(f, FLOAT64) if f.dtype.kind in "iuV" else f
    slopes = tuple(_slopes(f, n, spacing, edge_order) for n, spacing in zip(axes, spacings))
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(f: Tracer, axis: int, spacing: Numeric, edge_order: int) -> Tracer:
    """Central differences along one axis, and one-sided ones at its ends. `spacing` is a step or the coordinates."""

    def part(x: Tracer, start: int | None, stop: int | None) -> Tracer:
        return x[along(axis, slice(start, stop))]

    def width(start: int | None, stop: int | None) -> Numeric:
        return part(h, start, stop) if isinstance(h, Tracer) and h.ndim else h

    def parabola(weights: Sequence[Numeric], start: int) -> Tracer:
        a, b, c = (weight * part(f, start + n, start + n + 1 or None) for n, weight in enumerate(weights))
        return a + b + c

    before, here, after = part(f, None, -2), part(f, 1, -1), part(f, 2, None)
    if not isinstance(spacing, Tracer) or not spacing.ndim:
        h = spacing
        middle = (after - before) / (2.0 * h)
    else:
        if not same_shape(spacing.shape, f.shape[axis : axis + 1]):
            raise ValueError("coordinates must have one axis, of the length of the array's")
        h = tnp.diff(cast(spacing, FLOAT64) if spacing.dtype.kind in "iu" else spacing)
        h = h.reshape([h.shape[0] if n == axis else 1 for n in range(f.ndim)])
        p, q = part(h, None, -1), part(h, 1, None)
        # As a mean of the two slopes. With even steps the middle value has no part, even if it is NaN.
        own = tnp.where((p == q) & ~tnp.isfinite(here), 0, here)
        middle = (q * (own - before) / p + p * (after - own) / q) / (p + q)
    if edge_order == 1:
        first = (part(f, 1, 2) - part(f, 0, 1)) / width(0, 1)
        last = (part(f, -1, None) - part(f, -2, -1)) / width(-1, None)
    else:
        first = parabola(_end_weights(width(0, 1), width(1, 2)), 0)
        last = -parabola(_end_weights(width(-1, None), width(-2, -1))[::-1], -3)
    return tnp.concatenate([cast(x, f.dtype) for x in (first, middle, last)], axis)


def _end_weights(p: Numeric, q: Numeric) -> list[Numeric]:
    """The weights of three samples, `p` and then `q` apart, that give the slope of their parabola at the first."""
    if tnp.ndim(p) == 0:
        return [-1.5 / p, 2.0 / p, -0.5 / p]
    return [-(2 * p + q) / (p * (p + q)), (p + q) / (p * q), -p / (q * (p + q))]


@implements(np.trapezoid)
def _trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Tracer:
    y = lift(y)
    at = axis_argument(axis, y.ndim)
    if x is None:
        widths = lift_unless_number(dx)
    elif (x := lift(x)).ndim == 1:
        widths = tnp.diff(x)[(slice(None), *[None] * (y.ndim - 1 - at))]
    else:
        widths = tnp.diff(x, axis=axis)
    return (widths * (y[along(at, slice(1, None))] + y[along(at, slice(-1))]) / 2.0).sum(axis)


def _signals(a: ArrayLike, v: ArrayLike) -> tuple[Tracer, Tracer]:
    a, v = lift(a), lift(v)
    if not all(x.ndim == 1 and at_least(x.shape[0], 1) for x in (a, v)):
        raise ValueError("needs two arrays that have one axis, and are not empty")
    dtype = result_type(cast(a, a.dtype), cast(v, v.dtype))
    return cast(a, dtype), cast(v, dtype)


def _slide(x: Tracer, kernel: Tracer, mode: str | int) -> Tracer:
    """The sum of the products of `kernel` with each window of `x`, which is no shorter.

    The windows that lie inside `x` are one convolution. `mode` says how many more hang over each end.
    """
    length = kernel.shape[0]
    overhangs = {"valid": (0, 0), "same": (length // 2, length - 1 - length // 2), "full": (length - 1, length - 1)}
    if type(mode) is int and 0 <= mode < 3:  # NumPy's older way to name them
        mode = list(overhangs)[mode]
    if not isinstance(mode, str) or mode not in overhangs:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    middle = correlate_groups(x[None, None, None], kernel[None, None, None], [x.shape[0] - length + 1], [0])[0, 0, 0]
    before, after = overhangs[mode]
    return tnp.concatenate([_overhang(x, kernel, before), middle, _overhang(x[::-1], kernel[::-1], after)[::-1]])


def _overhang(x: Tracer, kernel: Tracer, count: Size) -> Tracer:
    """The `count` products for which `kernel` starts before `x`. What hangs over has no part, even if it is NaN."""
    if count == 0:
        return x[:0]
    length, zero = kernel.shape[0], cast(0, x.dtype)
    padded = concatenate([filled(0, count, x.dtype), x[: length - 1]])
    views = apply(windows, padded, axis=0, count=count, length=length, step=1, dilation=1)
    return cast(
        tnp.vecdot(tnp.where(iota(count, 0, 2) + iota(length) >= count, conjugated(kernel), zero), views), x.dtype
    )


@implements(np.correlate)
def _correlate(a: ArrayLike, v: ArrayLike, mode: str | int = "valid") -> Tracer:
    a, v = _signals(a, v)
    if at_least(a.shape[0], v.shape[0]):
        return _slide(a, conjugated(v), mode)
    return copied(_slide(conjugated(v), a, mode)[::-1])


@implements(np.convolve)
def _convolve(a: ArrayLike, v: ArrayLike, mode: str | int = "full") -> Tracer:
    a, v = _signals(tnp.atleast_1d(lift(a)), tnp.atleast_1d(lift(v)))
    return _slide(a, v[::-1], mode) if at_least(a.shape[0], v.shape[0]) else _slide(v, a[::-1], mode)


@implements(np.polyval)
def _polyval(p: ArrayLike, x: ArrayLike) -> Tracer:
    if isinstance(x, np.poly1d):
        raise UnsupportedError("of a poly1d")
    x = lift(x)
    x = cast(x, x.dtype)
    total = tnp.zeros_like(x)
    for coefficient in lift(p):
        total = total * x + coefficient
    return total


def fit_columns(
    basis: Tracer, y: ArrayLike, w: ArrayLike | None, rcond: ArrayLike | None
) -> tuple[Tracer, Tracer, Tracer]:
    """The least-squares weights of the columns of `basis`, which are scaled to a length of 1 first, as in NumPy.

    Also returns `basis` and `y` with each row multiplied by its `w`, and with `y` as a matrix.
    """
    y = lift(y) + 0.0
    rows = [y.shape[:1], *([] if w is None else [lift(w).shape])]
    if basis.ndim != 2 or y.ndim not in (1, 2) or not all(same_shape(shape, basis.shape[:1]) for shape in rows):
        raise TypeError("expected vectors x and w, and y with one or two axes, all of one length")
    cutoff = as_number(basis.shape[0]) * lift(np.finfo(basis.dtype).eps) if rcond is None else rcond
    sides = y[:, None] if y.ndim == 1 else y
    basis, sides = (z if w is None else z * lift(w)[:, None] for z in (basis, sides))
    dtype, lengths = result_type(basis, sides), tnp.sqrt((basis * basis.conj()).real.sum(0))
    lengths, wide = tnp.where(lengths == 0, 1, lengths), np.result_type(dtype, FLOAT64)
    system = [cast(basis / lengths, wide), cast(sides, wide)]
    if is_local(count := basis.shape[0]) and math.isfinite(most := bounds_of(count)[1]):
        check(lift(as_number(count)) > 0, TypeError, "expected non-empty vector for x")
        system = [fitted(z, 0, int(most)) for z in system]  # the solver needs a fixed shape, and zeros change no fit
    (weights,) = factorize("lstsq", *system, cast(cutoff, FLOAT64))
    weights = cast(weights / lengths[:, None], dtype)
    return copied(weights[:, 0]) if y.ndim == 1 else weights, basis, sides


@implements(np.polyfit)
def _polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: ArrayLike | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Tracer | tuple[Tracer, Tracer]:
    only("full", full, [False])
    x, order = lift(x) + 0.0, int(plain(deg)) + 1
    if order < 1:
        raise ValueError("expected deg >= 0")
    wide = cast(x, np.result_type(x.dtype, FLOAT64))
    powers = itertools.accumulate([wide] * (order - 1), operator.mul, initial=tnp.zeros_like(wide) + 1)
    cutoff = as_number(x.size) * lift(np.finfo(x.dtype).eps) if rcond is None else rcond
    weights, basis, sides = fit_columns(tnp.stack([*powers][::-1], -1), y, w, cutoff)
    if not cov:
        return weights
    lengths = tnp.sqrt((basis * basis).sum(0))
    spread = tnp.linalg.inv((basis / lengths).T @ (basis / lengths)) / tnp.outer(lengths, lengths)
    if cov == "unscaled":
        return weights, spread if weights.ndim == 1 else spread[..., None]
    if len(x) <= order:
        raise ValueError("the number of data points must exceed order to scale the covariance matrix")
    variance = (abs(sides - basis @ weights.reshape(order, -1)) ** 2).sum(0) / (len(x) - order)
    return weights, spread * variance[0] if weights.ndim == 1 else spread[..., None] * variance
