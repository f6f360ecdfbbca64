"""The functions that build a new array from pieces of others: joining, padding, rolling and repeating."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fusetrace.ir.ops import indexing
from fusetrace.ir.sizes import Poly, Size
from fusetrace.ir.types import BOOL, FLOAT64, INT64, LARGEST, Array
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.lengths import bound_size
from fusetrace.tracer.numpy.base import (
    alike,
    along,
    apply,
    axes_argument,
    axis_argument,
    cast,
    check,
    check_cast,
    copied,
    deliver,
    flattened_or_axis,
    iota,
    is_python_number,
    lift,
    matched,
    plain,
    result_type,
    shape_argument,
    stretch,
    supported,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, implements, tracers_in
from fusetrace.tracer.numpy.masks import holds_data
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Axis, Casting, DTypeLike, Out, ShapeLike, tnp
from fusetrace.tracer.sizes import at_least, is_local

_MOST_RUNS = 8  # that `rearrange` joins as slices; more become one gather


@implements(np.concatenate)
def concatenate(
    arrays: Iterable[ArrayLike],
    axis: Axis | None = 0,
    out: Out = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> Tracer:
    """`np.concatenate`."""
    given = list(arrays)
    if not given:
        raise ValueError("need at least one array to concatenate")
    if dtype is not None and out is not None:
        raise TypeError("takes `out` or `dtype`, but both were provided")
    if out is not None:
        dtype = out.dtype
    elif dtype is None:
        dtype = result_type(*given)
    else:
        dtype = supported(dtype)
    pieces = [lift(x).flatten() if axis is None else lift(x) for x in given]
    if any(not x.shape for x in pieces):
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = axis_argument(axis or 0, pieces[0].ndim)
    shapes = " ".join(map(str, dict.fromkeys(x.shape for x in pieces)))
    message = f"all the input array dimensions except for the concatenation axis must match exactly: {shapes}"
    if any(x.ndim != pieces[0].ndim for x in pieces):
        raise ValueError(message)
    pieces = matched(message, *[(x, [n for n in range(x.ndim) if n != axis]) for x in pieces])
    for x, original in zip(pieces, given):
        check_cast(dtype if is_python_number(original) else x.dtype, dtype, casting)
    return deliver(apply(indexing.concatenate, *[cast(x, dtype) for x in pieces], axis=axis), out)


@implements(np.stack)
def _stack(
    arrays: Iterable[ArrayLike],
    axis: int = 0,
    out: Out = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> Tracer:
    pieces = [lift(x) for x in arrays]
    if not pieces:
        raise ValueError("need at least one array to stack")
    pieces = alike("all input arrays must have the same shape", *pieces)
    axis = axis_argument(axis, pieces[0].ndim + 1)
    return concatenate([tnp.expand_dims(x, axis) for x in pieces], axis, out, dtype=dtype, casting=casting)


@implements(np.hstack)
def _hstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Tracer:
    pieces = [tnp.atleast_1d(lift(x)) for x in tup]
    return concatenate(pieces, 1 if pieces and pieces[0].ndim > 1 else 0, dtype=dtype, casting=casting)


@implements(np.vstack)
def _vstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Tracer:
    return concatenate([tnp.atleast_2d(lift(x)) for x in tup], 0, dtype=dtype, casting=casting)


implements(np.dstack)(lambda tup: concatenate([tnp.atleast_3d(lift(x)) for x in tup], 2))


@implements(np.column_stack)
def _column_stack(tup: Iterable[ArrayLike]) -> Tracer:
    return concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(lift, tup)], 1)


@implements(np.append)
def _append(arr: ArrayLike, values: ArrayLike, axis: Axis | None = None) -> Tracer:
    return concatenate([copied(lift(arr)), copied(lift(values))], axis)


@implements(np.block)
def _block(arrays: ArrayLike) -> Tracer:
    def depth_of(item: ArrayLike) -> int:
        depths = {depth_of(part) for part in item} if type(item) is list else {-1}
        if len(depths) != 1:
            raise ValueError("lists must not be empty, and must nest to one depth")
        return depths.pop() + 1

    def ndim_of(item: ArrayLike) -> int:
        return max(map(ndim_of, item)) if type(item) is list else lift(item).ndim

    def join(item: Any, depth: int) -> Tracer:
        if depth:
            return concatenate([join(part, depth - 1) for part in item], -depth)
        x = lift(item)
        return copied(x).reshape((1,) * (ndim - x.ndim) + x.shape)

    ndim = max(depth_of(arrays), ndim_of(arrays))
    return join(arrays, depth_of(arrays))


def _runs(positions: Array) -> Iterator[tuple[int, int, int]]:
    """`positions` as runs with a step of -1, 0 or 1: the start, length and step of each."""
    begin = 0
    steps = np.diff(positions)
    while begin < len(positions):
        step = int(steps[begin]) if begin < len(steps) else 1
        breaks = np.flatnonzero(steps[begin:] != step)
        if abs(step) > 1:
            length = 1
        elif len(breaks):
            length = int(breaks[0]) + 1
        else:
            length = len(positions) - begin
        yield int(positions[begin]), length, step if length > 1 else 1
        begin += length


def rearrange(x: Tracer, axis: int, positions: Array) -> Tracer:
    """`x` at `positions` along one axis. A few runs become slices, which vectorize."""
    runs = list(itertools.islice(_runs(positions), _MOST_RUNS + 1))
    if not 0 < len(runs) <= _MOST_RUNS:
        return tnp.take(x, positions, axis)
    # A run with a step of 0 is one element, broadcast.
    pieces = [
        x[along(axis, slice(start, None, step or 1))][along(axis, slice(length if step else 1))]
        for start, length, step in runs
    ]
    shapes = [(*x.shape[:axis], length, *x.shape[axis + 1 :]) for _, length, _ in runs]
    return concatenate(map(tnp.broadcast_to, pieces, shapes), axis)


_PAD_MODES = ("constant", "empty", "edge", "reflect", "symmetric", "wrap", "maximum", "minimum", "mean")


def _extended(x: Tracer, axis: int, width: list[int], mode: Any) -> Tracer:
    """`x` with copies of its own elements at both ends of an axis."""
    size = x.shape[axis]
    reach = 1 if mode == "edge" else max(width) + (mode == "reflect")  # how many elements of each end are copied
    if isinstance(size, int) or not at_least(size, reach):
        return rearrange(x, axis, np.pad(np.arange(operator.index(size)), width, mode))
    # The edges depend only on the ends, whatever lies between.
    ends = concatenate([x[along(axis, slice(reach))], x[along(axis, slice(-reach, None))]], axis)
    before, _, after = np.split(np.pad(np.arange(2 * reach), width, mode), [width[0], width[0] + 2 * reach])
    return concatenate([rearrange(ends, axis, before), x, rearrange(ends, axis, after)], axis)


def _pairs(values: ArrayLike, ndim: int) -> Sequence[Iterable[ArrayLike]]:
    """An argument of `np.pad` as a before and an after for each axis."""
    return [(values, values)] * ndim if is_python_number(values) else list(tnp.broadcast_to(lift(values), (ndim, 2)))


@implements(np.pad)
def _pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: ArrayLike) -> Tracer:
    x, pad_width = copied(lift(array), lift(array).is_ordered), plain(pad_width)
    if isinstance(pad_width, dict):
        chosen = {axis_argument(axis, x.ndim): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [chosen.get(axis, (0, 0)) for axis in range(x.ndim)]
    given = np.ravel(pad_width).tolist()
    if not all(type(n) in (int, Poly) for n in given):
        raise TypeError("`pad_width` must be integers")
    if not all(at_least(n, 0) for n in given):
        raise ValueError("`pad_width` must not be negative")
    if mode not in _PAD_MODES:
        raise UnsupportedError(f"with a ramp, a median or a function, such as mode={mode!r}")
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    fills = _pairs(kwargs.pop("constant_values", 0) if mode == "constant" else 0, x.ndim)
    if (mode in ("reflect", "symmetric") and kwargs.pop("reflect_type", "even") != "even") or kwargs:
        raise UnsupportedError("with stat_length, end_values, odd reflection or a keyword of another mode")
    for axis, width in enumerate(widths.tolist()):
        if width == [0, 0]:
            continue
        if mode not in ("constant", "empty") and not at_least(x.shape[axis], 1):
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
        if mode in ("edge", "reflect", "symmetric", "wrap"):
            x = _extended(x, axis, list(map(operator.index, width)), mode)
            continue
        if mode in ("maximum", "minimum", "mean"):
            edge = getattr(x, mode.removesuffix("imum"))(axis, keepdims=True)
            sides = [tnp.rint(edge) if mode == "mean" and x.dtype.kind in "iu" else edge] * 2
        else:
            sides = list(fills[axis])
        before, after = (
            tnp.broadcast_to(cast(side, x.dtype), (*x.shape[:axis], n, *x.shape[axis + 1 :]))
            for side, n in zip(sides, width)
        )
        x = concatenate([before, x, after], axis)
    return x


@implements(np.roll)
def _roll(a: ArrayLike, shift: ArrayLike, axis: Axes | None = None) -> Tracer:
    a = lift(a)
    if axis is None:
        return _roll(a.flatten(), shift, 0).reshape(a.shape)
    a = copied(a, a.is_ordered)
    if not all(x.is_concrete for x in tracers_in(shift)):  # a traced shift is a gather, and a known one two slices
        shifts, axes = tnp.broadcast_arrays(cast(lift(shift), INT64), np.asarray(plain(axis)))
        for distance, n in zip(shifts.flatten(), plain(axes.flatten())):
            n = axis_argument(n, a.ndim)
            size = a.shape[n]
            positions = iota(size) - distance % size
            a = tnp.take(a, positions, n)  # one that is negative counts from the end
        return a
    for distance, n in np.broadcast(plain(shift), plain(axis)):
        n = axes_argument(n, a.ndim)[0]
        size, cut = a.shape[n], -int(distance)
        cut = cut if at_least(size, abs(cut)) else cut % (operator.index(size) or 1)
        a = concatenate([a[along(n, slice(cut, None))], a[along(n, slice(cut))]], n)
    return a


@implements(np.tile)
def _tile(A: ArrayLike, reps: ShapeLike) -> Tracer:
    x, counts = lift(A), shape_argument(reps)
    ndim = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape))
    with_gaps = x.reshape([n for _, size in pairs for n in (1, size)])  # an axis for the repeats before each own
    spread = tnp.broadcast_to(with_gaps, [n for pair in pairs for n in pair])
    return copied(spread, x.is_ordered).reshape([count * size for count, size in pairs])


def _repeated_positions(size: Size, repeats: Tracer) -> Tracer:
    """`np.repeat(np.arange(size), repeats)`. Each place holds the number of runs that end at or before it."""
    check_cast(repeats.dtype, INT64, "safe")
    if repeats.ndim > 1:
        raise ValueError("object too deep for desired array")
    counts = new(stretch(cast(repeats, INT64), (size,)))
    check((repeats >= 0).all(), ValueError, "repeats may not contain negative values.")
    check(counts.sum(dtype=FLOAT64) < LARGEST, ValueError, "the result of np.repeat is too large")
    total = bound_size(counts.sum().read(), "total", size if repeats.dtype == BOOL else None)
    ends = tnp.zeros_like(counts, shape=(total + 1,))
    ends = apply(indexing.scatter, ends, tnp.full_like(counts, 1), counts.cumsum(), axes=(0,), combine="add")
    return ends[:total].cumsum()


@implements(np.repeat)
def _repeat(a: ArrayLike, repeats: Any, axis: Axis | None = None) -> Tracer:
    a = lift(a)
    a, axis = flattened_or_axis(a, axis if a.shape else None)
    if holds_data(repeats) or (is_local(a.shape[axis]) and tnp.ndim(repeats)):
        return tnp.take(a, _repeated_positions(a.shape[axis], lift(repeats)), axis)
    if np.iterable(repeats := plain(repeats)):
        return tnp.take(a, np.repeat(np.arange(operator.index(a.shape[axis])), list(repeats)), axis)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread = tnp.broadcast_to(tnp.expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return copied(spread).reshape(*before, size * repeats, *after)


@implements(np.meshgrid)
def _meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tracer, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [lift(x).reshape([-1 if n == axis else 1 for n in range(len(xi))]) for x, axis in zip(xi, axes)]
    return tuple(copied(x) if copy else x for x in (grids if sparse else tnp.broadcast_arrays(*grids)))
