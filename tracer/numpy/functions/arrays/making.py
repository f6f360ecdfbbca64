"""The functions that make arrays, or convert things to them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace.ir.sizes import Poly, Size, ceil_div
from fusetrace.ir.types import FLOAT64, INT64, UINT64, Array, DType
from fusetrace.tracer.array import Tracer, new, wrap_concrete
from fusetrace.tracer.lengths import require_at_least
from fusetrace.tracer.numpy.base import (
    as_array,
    cast,
    check_cast,
    destination,
    iota,
    is_integer,
    known_integer,
    length_to_make,
    lift,
    only,
    plain,
    promotes_as,
    result_type,
    saturated,
    shape_to_make,
    size_argument,
    size_from_data,
    stretch,
    supported,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, has_tracers, implements
from fusetrace.tracer.numpy.functions.arrays.shapes import diagonal_view, fresh, itself_or_copy
from fusetrace.tracer.numpy.typed import ArrayLike, Casting, DTypeLike, Numeric, Order, ShapeLike, SizeLike, tnp
from fusetrace.tracer.sizes import at_least, is_local, largest, same_shape

_COPY_MODES = {"ALWAYS": True, "NEVER": False, "IF_NEEDED": None}  # the members of `np._CopyMode`


def _on_cpu(device: object) -> None:
    if device not in (None, "cpu"):
        raise ValueError(f'Device not understood. Only "cpu" is allowed, but received: {device}')


def _converted(x: ArrayLike, dtype: DTypeLike | None) -> Tracer:
    """`x` as an ndarray of `dtype`, which is `x` itself if it is one."""
    if dtype is None:
        return as_array(lift(x))
    if isinstance(x, list | tuple) and has_tracers(x):
        return tnp.stack([_converted(item, dtype) for item in x])
    if isinstance(x, Tracer) and x.is_concrete and x.dtype != dtype:
        return wrap_concrete(x.as_concrete().astype(supported(dtype)))
    return as_array(cast(x, supported(dtype)))


@implements(np.array, aliases=True)
def array(
    object: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: Order = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Tracer:
    """`np.array`."""
    only("order", order, ["K", "C", "F", None])
    x = _converted(object, dtype)
    copy = _COPY_MODES.get(getattr(copy, "name", ""), copy)
    if order in ("C", "F"):  # Fortran order is the transpose of the transpose in C order
        turn: Callable[[Tracer], Tracer] = tnp.transpose if order == "F" else as_array
        x = turn(fresh(turn(x)) if copy else itself_or_copy(turn(x), lambda layout: layout.flags.c_contiguous))
    elif copy:
        x = fresh(x, x.is_ordered)
    if copy is False and not (isinstance(object, Tracer) and x.storage is object.storage):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return x if x.ndim >= ndmin else x.reshape((1,) * (ndmin - x.ndim) + x.shape)


@implements(np.asarray, np.asanyarray, aliases=True)
def _asarray(
    a: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = None,
    *,
    device: object = None,
    copy: bool | None = None,
) -> Tracer:
    _on_cpu(device)
    return array(a, dtype, copy=copy, order=order)


implements(np.ascontiguousarray, aliases=True)(lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1))
implements(np.asfortranarray, aliases=True)(lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1))
implements(np.copy)(lambda a, order="K", subok=False: array(a, order=order))


def astype(
    x: ArrayLike,
    dtype: DTypeLike,
    order: Order = "K",
    casting: Casting = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tracer:
    """`x.astype`."""
    check_cast(lift(x).dtype, np.dtype(dtype), casting)
    result = array(x, np.dtype(dtype), copy=copy or None, order=order)
    return result if lift(x).form == "array" else new(result.read())


@implements(np.astype, aliases=True)
def _astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: object = None) -> Tracer:
    _on_cpu(device)
    return astype(x, dtype, copy=copy)


@implements(np.from_dlpack, aliases=True)
def _from_dlpack(x: ArrayLike, /, *, device: object = None, copy: bool | None = None) -> Tracer:
    return _asarray(x, device=device, copy=copy)


def to_scalar_type(scalar_type: type[np.generic], x: ArrayLike, /, *others: object) -> Tracer:
    """The rule of every scalar type, as in `np.float32(x)`."""
    if others:
        raise UnsupportedError("with several arguments")
    result = _converted(x, scalar_type)
    return result if result.shape else new(result.read())


@implements(np.full)
def _full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = "C",
    *,
    device: object = None,
) -> Tracer:
    only("order", order, ["C", "F"])
    _on_cpu(device)
    sizes = shape_to_make(shape)
    for size in sizes:
        require_at_least(size, 0, ValueError, "negative dimensions are not allowed")
    value = stretch(_converted(fill_value, dtype), tuple(largest(n, 0) if is_local(n) else n for n in sizes))
    return new(value, order == "C", "array")


def filled(
    fill: int, shape: ShapeLike, dtype: DTypeLike | None = None, order: Order = "C", *, device: object = None
) -> Tracer:
    """Zeros or ones, as a plain array underneath unless a size varies."""
    _on_cpu(device)
    sizes = shape_to_make(shape)
    if Poly in map(type, sizes):
        return _full(sizes, fill, FLOAT64 if dtype is None else dtype, order)
    make: Callable[..., Array] = np.ones if fill else np.zeros
    return wrap_concrete(make(sizes, supported(dtype), order))


def _like(fill: int) -> Callable[..., Tracer]:
    """Only the type of the model counts, so the result is a plain array underneath."""

    def like(
        a: ArrayLike,
        dtype: DTypeLike | None = None,
        order: Order = "K",
        subok: bool = True,
        shape: ShapeLike | None = None,
        *,
        device: object = None,
    ) -> Tracer:
        only("order", order, ["K", "C", "F"])
        a = lift(a)
        sizes = a.shape if shape is None else shape
        result = filled(fill, sizes, a.dtype if dtype is None else dtype, "F" if order == "F" else "C", device=device)
        if order == "K" and not a.is_ordered:
            result.storage.strides = False
        return result

    return like


implements(np.zeros_like, np.empty_like)(_like(0))
implements(np.ones_like)(_like(1))


@implements(np.full_like)
def _full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: object = None,
) -> Tracer:
    result = _like(0)(a, dtype, order, subok, shape, device=device)
    result[...] = fill_value
    return result


@implements(np.linspace)
def _linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: Size = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: object = None,
) -> Tracer | tuple[Tracer, Numeric]:
    _on_cpu(device)
    points, step = _points_and_step(
        start, stop, length_to_make(num, "Number of samples, {}, must be non-negative."), endpoint
    )
    if dtype is not None:
        points = cast(tnp.floor(points) if np.dtype(dtype).kind in "iu" else points, supported(dtype))
    points = tnp.moveaxis(points, 0, axis)
    return (points, step) if retstep else points


def evenly_spaced(start: ArrayLike, stop: ArrayLike, num: SizeLike, endpoint: bool = True, axis: int = 0) -> Tracer:
    """`np.linspace`, for other rules."""
    return tnp.moveaxis(_points_and_step(start, stop, size_argument(num), endpoint)[0], 0, axis)


def _points_and_step(start: ArrayLike, stop: ArrayLike, num: Size, endpoint: bool) -> tuple[Tracer, Numeric]:
    working = result_type(start, stop, 1.0)
    start, stop, intervals = cast(start, working), cast(stop, working), num - bool(endpoint)
    if is_local(num):  # only the run can tell whether there is an interval
        require_at_least(num, 0, ValueError, "Number of samples must be non-negative.")
        counts, last = iota(largest(num, 0), 0, max(start.ndim, stop.ndim) + 1), lift(intervals)
        width = (stop - start) / cast(tnp.maximum(last, 1), working)
        points = tnp.where((counts == last) & (last > 0), stop, cast(counts, working) * width + start)
        return points, tnp.where(last > 0, width, np.nan)
    if num < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    step = (stop - start) / intervals if intervals > 0 else np.nan
    counts = iota(num, 0, max(start.ndim, stop.ndim) + 1)
    points = cast(counts, working) * (step if intervals > 0 else stop - start) + start
    if intervals > 0:  # the last point is exactly `stop`
        points = tnp.where(counts == intervals, stop, points)
    return points, step


def _triangle(lower: bool) -> Callable[..., Tracer]:
    def triangle(m: ArrayLike, k: ArrayLike = 0) -> Tracer:
        m = lift(m)
        rows, columns = (m.shape * 2)[-2:]  # a vector stands for each row of a square matrix
        above = iota(columns) - iota(rows, 0, 2)
        return tnp.where(above <= k if lower else above >= k, m, np.zeros((), m.dtype))

    return triangle


implements(np.tril)(_triangle(lower=True))
implements(np.triu)(_triangle(lower=False))


@implements(np.diag, aliases=True)
def _diag(v: ArrayLike, k: int = 0) -> Tracer:
    v, k = lift(v), plain(k)
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return tnp.diagonal(v, k)
    if v.is_concrete:
        return wrap_concrete(np.diag(v.as_concrete(), k))
    result = filled(0, (v.shape[0] + abs(k),) * 2, v.dtype)
    diagonal_view(result, k, 0, 1)[...] = v
    return result


@implements(np.fill_diagonal)
def _fill_diagonal(a: Tracer, val: ArrayLike, wrap: bool = False) -> None:
    if destination(a).ndim < 2 or (a.ndim > 2 and not same_shape(a.shape[1:], a.shape[:-1])):
        raise ValueError("needs a matrix, or an array whose axes all have one length")
    if wrap and a.ndim == 2:
        flat = a.flatten()
        _fill_cyclically(flat[:: a.shape[1] + 1], val)
        a[...] = flat.reshape(a.shape)
        return
    while a.ndim > 1:
        a = diagonal_view(a, 0, 0, 1)
    _fill_cyclically(a, val)


def _fill_cyclically(a: Tracer, val: ArrayLike) -> None:
    values = lift(val).flatten()
    if not lift(val).shape or values.shape == a.shape:
        a[...] = values if lift(val).shape else val
    elif len(values):
        a[...] = tnp.tile(values, -(-len(a) // len(values)))[: len(a)]


@implements(np.result_type)
def _result_type(*arrays_and_dtypes: Tracer | Array | DTypeLike) -> DType:
    return np.result_type(*[promotes_as(x) if isinstance(x, Tracer) else x for x in arrays_and_dtypes])


implements(np.zeros, np.empty)(functools.partial(filled, 0))
implements(np.ndarray)(lambda shape, dtype=None: filled(0, shape, dtype))
implements(np.ones)(functools.partial(filled, 1))


@implements(np.arange)
def arange(
    start_or_stop: SizeLike,
    /,
    stop: SizeLike | None = None,
    step: SizeLike = 1,
    *,
    dtype: DTypeLike | None = None,
    device: object = None,
) -> Tracer:
    """`np.arange`, for integer bounds of which one varies or comes from data."""
    _on_cpu(device)
    given: tuple[Any, ...] = (0, start_or_stop, step) if stop is None else (start_or_stop, stop, step)
    if not all(is_integer(x) and x.dtype != UINT64 for x in map(lift, given)):
        raise UnsupportedError("with traced bounds that are not integers")
    (first, end), stride = map(known_integer, given[:2]), operator.index(plain(given[2]))
    if type(first) is int and type(end) is int:
        raise UnsupportedError  # so NumPy gets the values, and makes a concrete array
    sign = 1 if stride > 0 else -1
    if isinstance(first, Tracer) or isinstance(end, Tracer):
        distance = size_from_data((saturated(end) - saturated(first)) * sign)
    elif is_local(distance := (end - first) * sign):
        distance = largest(distance, 0)
    elif not at_least(distance, 0):
        distance = 0
    points: Tracer = iota(ceil_div(distance, abs(stride))) * stride + cast(first, INT64)
    return points if dtype is None else cast(points, supported(dtype))


def _by_diagonal(compare: np.ufunc) -> Callable[..., Tracer]:
    """The rule that makes a matrix of `compare(column - row, k)`."""

    def make(N: SizeLike, M: SizeLike | None = None, k: ArrayLike = 0, dtype: DTypeLike = float) -> Tracer:
        rows, columns = filled(0, (N, N if M is None else M), bool).shape  # which checks the sizes
        return cast(compare(iota(columns) - iota(rows, 0, 2), k), supported(dtype))

    return make


@implements(np.eye)
def _eye(
    N: SizeLike,
    M: SizeLike | None = None,
    k: ArrayLike = 0,
    dtype: DTypeLike = float,
    order: Order = "C",
    *,
    device: object = None,
) -> Tracer:
    return _asarray(_by_diagonal(np.equal)(N, M, k, dtype), order=order, device=device)


implements(np.tri)(_by_diagonal(np.less_equal))
implements(np.identity)(lambda n, dtype=None: _by_diagonal(np.equal)(n, dtype=dtype))
