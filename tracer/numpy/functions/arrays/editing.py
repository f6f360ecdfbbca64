"""The functions that insert, delete, pick or replace elements by position or by mask.

Where the positions are known while tracing, NumPy's own function edits `np.arange(n)`, and the result says which
elements of the traced array to take. Otherwise the program computes that.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fusetrace.ir.ops.indexing import gather
from fusetrace.ir.sizes import Shape, Size, bounds_of, product
from fusetrace.ir.types import BOOL, INT64, Array
from fusetrace.tracer.array import Tracer, VaryingSize, new, wrap_concrete
from fusetrace.tracer.lengths import require_at_least
from fusetrace.tracer.numpy.base import (
    alike,
    along,
    apply,
    cast,
    check,
    check_cast,
    copied,
    deliver,
    destination,
    flattened_or_axis,
    iota,
    lift,
    matched,
    only,
    plain,
    result_type,
    shape_argument,
    stretch,
)
from fusetrace.tracer.numpy.dispatch import implements, tracers_in
from fusetrace.tracer.numpy.functions.arrays.joining import rearrange
from fusetrace.tracer.numpy.functions.arrays.making import array
from fusetrace.tracer.numpy.indexing import Flat
from fusetrace.tracer.numpy.masks import holds_data, positions
from fusetrace.tracer.numpy.typed import ArrayLike, Axis, Order, Out, ShapeLike, tnp
from fusetrace.tracer.sizes import at_least, is_local, largest


def _positions(a: Tracer, axis: int) -> Array:
    return np.arange(operator.index(a.shape[axis]))


def _are_known(places: object, size: Size) -> bool:
    """Whether NumPy can edit an axis of `size` at `places` now."""
    sizes = [size, *[x.count for x in tracers_in(places) if isinstance(x, VaryingSize)]]
    return not is_local(*sizes) and not holds_data(places)


def _from_start(places: Tracer, size: Size, last: Size, axis: int) -> Tracer:
    """Positions up to `last` along an axis of `size`, where a negative one counts from its end."""
    if places.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    places = cast(places, INT64)
    is_inside = (places >= -size) & (places <= last)
    worst = tnp.where(is_inside, np.iinfo(INT64).min, places).max(initial=np.iinfo(INT64).min)
    check(is_inside.all(), IndexError, f"index {{}} is out of bounds for axis {axis}", worst)
    return tnp.where(places < 0, places + size, places)


@implements(np.delete)
def _delete(arr: ArrayLike, obj: ArrayLike | slice, axis: Axis | None = None) -> Tracer:
    arr, axis = flattened_or_axis(lift(arr), axis)
    if _are_known(obj, size := arr.shape[axis]):
        return rearrange(arr, axis, np.delete(_positions(arr, axis), plain(obj)))
    places = obj if isinstance(obj, slice) else lift(obj)
    if isinstance(places, Tracer) and places.dtype == BOOL:
        message = "a boolean array argument obj to delete must be one dimensional and match the axis length"
        return arr[along(axis, ~matched(message, (arr, [axis]), (places, range(places.ndim)))[1])]
    if isinstance(places, Tracer) and places.size == 1:  # the length of the result is known
        steps = iota(largest(size - 1, 0))
        return tnp.take(arr, steps + (steps >= _from_start(places.reshape(()), size, size - 1, axis)), axis)
    is_kept = tnp.ones_like(arr, BOOL, shape=(size,))
    if isinstance(places, slice) or places.size != 0:
        is_kept[places] = False
    return arr[along(axis, is_kept)]


@implements(np.insert)
def _insert(arr: ArrayLike, obj: ArrayLike | slice, values: ArrayLike, axis: Axis | None = None) -> Tracer:
    arr, axis = flattened_or_axis(lift(arr), axis)
    size, values = arr.shape[axis], cast(values, arr.dtype)
    if is_known := _are_known(obj, size) and not is_local(*values.shape):
        old, places = _positions(arr, axis), plain(obj)
        count: Size = len(np.insert(old, places, 0)) - len(old)
    else:
        places = iota(size)[obj] if isinstance(obj, slice) else lift(obj)
        if places.ndim > 1:
            raise ValueError("index array argument obj to insert must be one dimensional or scalar")
        places = positions(places) if places.dtype == BOOL else places
        count = places.size
    if is_single := count == 1:  # at a single place there may go any number of slices
        values = array(values, ndmin=arr.ndim)
        values = values if type(obj) is slice or np.ndim(places) else tnp.moveaxis(values, 0, axis)
        count = values.shape[axis]
    added = tnp.empty_like(arr, shape=(*arr.shape[:axis], count, *arr.shape[axis + 1 :]))
    added[...] = values
    both = tnp.concatenate([arr, added], axis)
    if is_known:
        return rearrange(both, axis, np.insert(old, places, len(old) + np.arange(operator.index(count))))
    places = _from_start(places, size, size, axis).flatten()
    if is_single:
        steps = iota(size + count)
        after = tnp.where(steps < places + count, steps - places + size, steps - count)
        return tnp.take(both, tnp.where(steps < places, steps, after), axis)
    # A new element sorts in front of the old one at its place.
    return tnp.take(both, tnp.argsort(tnp.concatenate([2 * iota(size) + 1, 2 * places]), stable=True), axis)


def _cycled(values: Tracer, steps: Tracer) -> Tracer:
    """`values[steps % len(values)]`, or zeros if there are none."""
    size = cast(values.size, INT64)
    if not (is_local(values.size) or at_least(values.size, 1)):
        return tnp.zeros_like(values, shape=steps.shape)
    table = tnp.concatenate([values, tnp.zeros_like(values, shape=(1,))]) if is_local(values.size) else values
    return apply(gather, table, steps % tnp.maximum(size, 1), axes=(0,))


@implements(np.resize)
def _resize(a: ArrayLike, new_shape: ShapeLike) -> Tracer:
    a, shape = lift(a).flatten(), shape_argument(new_shape)
    for length in shape:
        require_at_least(length, 0, ValueError, "all elements of `new_shape` must be non-negative")
    if is_local(a.size, *shape):
        return _cycled(a, iota(product(shape))).reshape(shape)
    if not (size := len(a)):
        return tnp.zeros_like(a, shape=shape)
    total = product(shape)
    return copied(tnp.tile(a, -(-total // size))[:total]).reshape(shape)


def _bounded(index: ArrayLike, size: Size, mode: str, message: str) -> Tracer:
    """Positions below `size`, from any integers. In the mode "raise", those outside are a ValueError."""
    only("mode", mode, ["raise", "wrap", "clip"])
    check_cast(lift(index).dtype, INT64, "same_kind")
    index = cast(index, INT64)
    if mode == "raise" or not at_least(size, 1):  # with no positions, there is none to wrap or clip to
        check(((index >= 0) & (index < size)).all(), ValueError, message)
    return index % size if mode == "wrap" else tnp.clip(index, 0, size - 1)


@implements(np.choose)
def _choose(a: ArrayLike, choices: Iterable[ArrayLike], out: Out = None, mode: str = "raise") -> Tracer:
    choices = list(choices)
    dtype, a = result_type(*choices), _bounded(a, len(choices), mode, "invalid entry in choice array")
    result = tnp.select([a == n for n in range(len(choices))], [cast(x, dtype) for x in choices], np.zeros((), dtype))
    return deliver(result if result.shape else result[()], out, "unsafe")


@implements(np.put)
def _put(a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> None:
    a = destination(a)
    ind, v = lift(ind).flatten(), cast(v, a.dtype).flatten()
    if 0 not in ind.shape and not (is_local(ind.size, a.size) or at_least(a.size, 1)):
        raise IndexError("cannot replace elements of an empty array")
    if is_local(v.size) and v.size != ind.size:  # with no values, nothing is written
        ind = ind[: tnp.where(lift(v.size) > 0, ind.size, 0)[()]]
    if 0 not in ind.shape and (is_local(v.size) or at_least(v.size, 1)):
        check_cast(ind.dtype, INT64, "same_kind")
        Flat(a)[ind if mode == "raise" else _bounded(ind, a.size, mode, "")] = tnp.resize(v, ind.shape)


def _mask_for(a: Tracer, mask: ArrayLike) -> Tracer:
    flat = alike("mask and data must be the same size", cast(mask, BOOL).flatten(), destination(a).flatten())[0]
    return new(stretch(flat, (a.size,))).reshape(a.shape)


def _values_for(a: Tracer, values: ArrayLike) -> Tracer:
    if isinstance(values, np.ndarray):
        check_cast(values.dtype, a.dtype, "safe")
    return cast(values, a.dtype).flatten()


@implements(np.putmask)
def _putmask(a: Tracer, /, mask: ArrayLike, values: ArrayLike) -> None:
    mask, values = _mask_for(a, mask), _values_for(a, values)
    if is_local(values.size):
        tnp.copyto(a, tnp.resize(values, a.shape), where=mask & (lift(values.size) > 0))
    elif len(values):
        tnp.copyto(a, tnp.resize(values, a.shape), where=mask)


@implements(np.place)
def _place(arr: Tracer, mask: ArrayLike, vals: ArrayLike) -> None:
    mask, vals = _mask_for(arr, mask), _values_for(arr, vals)
    check((lift(vals.size) > 0) | ~mask.any(), ValueError, "Cannot insert from an empty array!")
    tnp.copyto(arr, _cycled(vals, mask.cumsum() - 1).reshape(arr.shape), where=mask)


def _grid_shape(dims: object) -> Shape:
    """A shape whose flat positions are int64s."""
    shape = shape_argument(dims)
    if not all(at_least(size, 0) for size in shape) or bounds_of(product(shape))[0] > np.iinfo(INT64).max:
        raise ValueError("the dimensions must not be negative, and their product must fit in an int64")
    return shape


@implements(np.unravel_index)
def _unravel_index(indices: ArrayLike, shape: ShapeLike, order: Order = "C") -> tuple[Tracer, ...]:
    only("order", order, ["C", "F"])
    shape = _grid_shape(shape)
    fastest_first = slice(None, None, -1 if order == "C" else 1)
    if not shape and lift(indices).ndim:
        raise ValueError("multiple indices are not supported for 0d arrays")
    rest, parts = _bounded(indices, product(shape), "raise", "an index is out of bounds for the shape"), []
    for size in shape[fastest_first]:
        parts.append(rest % size)
        rest = rest // size
    return tuple(parts[fastest_first])


@implements(np.ravel_multi_index)
def _ravel_multi_index(
    multi_index: Iterable[ArrayLike], dims: ShapeLike, mode: str | Sequence[str] = "raise", order: Order = "C"
) -> Tracer:
    only("order", order, ["C", "F"])
    parts, dims = list(multi_index), _grid_shape(dims)
    modes = [mode] * len(dims) if isinstance(mode, str) else mode
    if not len(parts) == len(modes) == len(dims):
        raise ValueError(f"multi_index and mode must be sequences of length {len(dims)}")
    flat = cast(0, INT64)
    for part, size, how in list(zip(parts, dims, modes))[:: 1 if order == "C" else -1]:
        flat = flat * size + _bounded(part, size, how, "invalid entry in coordinates array")
    return flat


@implements(np.ix_)
def _ix(*args: ArrayLike) -> tuple[Tracer, ...]:
    parts = [lift(x) for x in args]
    if any(x.ndim != 1 for x in parts):
        raise ValueError("Cross index must be 1 dimensional")
    parts = [x.nonzero()[0] if x.dtype == BOOL else cast(x, INT64) if x.shape == (0,) else x for x in parts]
    return tuple(x.reshape([x.size if axis == n else 1 for axis in range(len(parts))]) for n, x in enumerate(parts))


def _indices_from(function: Callable[..., tuple[Array, ...]], arr: ArrayLike, *args: object) -> tuple[Tracer, ...]:
    """Only the shape counts, so the results are plain arrays underneath."""
    model = np.broadcast_to(False, tuple(map(operator.index, lift(arr).shape)))
    return tuple(wrap_concrete(index.copy()) for index in function(model, *plain(args)))


implements(np.diag_indices_from)(lambda arr: _indices_from(np.diag_indices_from, arr))
implements(np.tril_indices_from)(lambda arr, k=0: _indices_from(np.tril_indices_from, arr, k))
implements(np.triu_indices_from)(lambda arr, k=0: _indices_from(np.triu_indices_from, arr, k))
implements(np.diagflat)(lambda v, k=0: tnp.diag(lift(v).flatten(), k))


@implements(np.rollaxis, aliases=True)
def _rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Tracer:
    a = lift(a)
    # NumPy rolls a model whose axis `n` has the size `n + 2`, so the shape that comes out names the permutation.
    model = np.broadcast_to(0, range(2, a.ndim + 2))
    return a.transpose([size - 2 for size in np.rollaxis(model, axis, start).shape])
