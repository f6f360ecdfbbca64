"""The reductions that ignore NaN. Each puts a harmless value in its place, which also gives it a derivative of 0."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace.ir.types import Array
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, check, deliver, lift
from fusetrace.tracer.numpy.dispatch import implements
from fusetrace.tracer.numpy.functions.statistics.reductions import either_ddof
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, DTypeLike, Numeric, Out, tnp


def _replaced(a: ArrayLike, value: float) -> Tracer:
    a = lift(a)
    # By the dtype's own kind, here and below: NumPy leaves the NaNs of bfloat16 in.
    return tnp.where(a != a, value, a) if a.dtype.kind in "fc" else a


def _with_nan_as(value: float, function: Callable[..., Tracer]) -> Callable[..., Tracer]:
    return lambda a, *args, **kwargs: function(_replaced(a, value), *args, **kwargs)


implements(np.nansum)(_with_nan_as(0, np.sum))
implements(np.nanprod)(_with_nan_as(1, np.prod))
implements(np.nancumsum)(_with_nan_as(0, np.cumsum))
implements(np.nancumprod)(_with_nan_as(1, np.cumprod))


def _extreme(
    function: Callable[..., Tracer],
    worst: float,
    a: ArrayLike,
    axis: Axes | None = None,
    out: Out = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Tracer:
    if (a := lift(a)).dtype.kind not in "fc":
        return function(a, axis, out, keepdims, initial, where)
    start = None if initial is None else cast(initial, a.dtype)
    result = function(
        _replaced(a, worst), axis, None, keepdims, None if start is None else _replaced(start, worst), where
    )
    is_missing = (a != a).all(axis, keepdims=keepdims, where=where) & (start is None or start != start)
    return deliver(tnp.where(is_missing, np.nan, result)[()], out, "unsafe")


def _position(
    function: Callable[..., Tracer],
    worst: float,
    a: ArrayLike,
    axis: Axes | None = None,
    out: Out = None,
    *,
    keepdims: bool = False,
) -> Tracer:
    a = lift(a)
    result = function(_replaced(a, worst), axis, keepdims=keepdims)
    check(~(a != a).all(axis).any(), ValueError, "All-NaN slice encountered")
    return deliver(result, out)


implements(np.nanmax)(functools.partial(_extreme, np.max, -np.inf))
implements(np.nanmin)(functools.partial(_extreme, np.min, np.inf))
implements(np.nanargmax)(functools.partial(_position, np.argmax, -np.inf))
implements(np.nanargmin)(functools.partial(_position, np.argmin, np.inf))


def _present(a: Tracer, dtype: DTypeLike | None, out: Out, where: ArrayLike) -> ArrayLike:
    """The mask of the elements that count: those of `where` that are not NaN."""
    if a.dtype.kind not in "fc":
        return where
    if any(x is not None and np.dtype(x).kind not in "fc" for x in (dtype, getattr(out, "dtype", None))):
        raise TypeError("If a is inexact, then dtype and out must be inexact")
    return (a == a) & where


@implements(np.nanmean)
def _nanmean(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tracer:
    a = lift(a)
    return tnp.mean(a, axis, dtype, out, keepdims, where=_present(a, dtype, out, where))


@implements(np.nanvar)
def _nanvar(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: Numeric = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: Tracer | Array | None = None,
    correction: Numeric | None = None,
) -> Tracer:
    a = lift(a)
    present, ddof = _present(a, dtype, out, where), either_ddof(ddof, correction)
    result = tnp.var(_replaced(a, 0), axis, dtype, None, ddof, keepdims, where=present, mean=mean)
    if a.dtype.kind in "fc":
        result = tnp.where(lift(present).sum(axis, keepdims=keepdims) > ddof, result, np.nan)[()]
    return deliver(result, out, "unsafe")


@implements(np.nanstd)
def _nanstd(
    a: ArrayLike, axis: Axes | None = None, dtype: DTypeLike | None = None, out: Out = None, *args: Any, **kwargs: Any
) -> Tracer:
    _present(lift(a), dtype, out, True)  # for its check of `out`, which `_nanvar` does not get
    variance = _nanvar(a, axis, dtype, None, *args, **kwargs)
    return deliver(cast(tnp.sqrt(variance), variance.dtype), out, "unsafe")
