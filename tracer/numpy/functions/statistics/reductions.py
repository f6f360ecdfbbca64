"""Reductions and running totals."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from fusetrace.ir.ops import reduction
from fusetrace.ir.sizes import Size, product
from fusetrace.ir.types import BOOL, FLOAT64, INT32, INT64, DType, is_inexact, part_dtype
from fusetrace.tracer.array import Tracer, as_number, new
from fusetrace.tracer.lengths import require_at_least
from fusetrace.tracer.numpy.base import (
    along,
    apply,
    axes_argument,
    axis_argument,
    cast,
    check,
    check_cast,
    copied,
    deliver,
    iota,
    is_python_number,
    lift,
    real_only,
    result_type,
    stretch,
    supported,
    working_dtype,
)
from fusetrace.tracer.numpy.dispatch import implements
from fusetrace.tracer.numpy.functions.algebra.linalg import singular_norm
from fusetrace.tracer.numpy.loops import scan
from fusetrace.tracer.numpy.releases import COUNTS_AS_PYTHON_INT
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Axis, DTypeLike, NormOrder, Numeric, Out, tnp
from fusetrace.tracer.numpy.ufuncs import serial
from fusetrace.tracer.numpy.ufuncs.calls import METHODS
from fusetrace.tracer.numpy.ufuncs.complex_numbers import from_parts, squared_magnitude
from fusetrace.tracer.sizes import same_shape

_COMBINES = {name: name for name in reduction.COMBINERS} | {
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
}
_LONGEST_UNROLLED = 16


def _loop_dtype(ufunc: np.ufunc, x: Tracer, dtype: DTypeLike | None, out: Out | tuple[Out, ...]) -> DType:
    """The dtype that NumPy reduces in: small integers widen for sums and products."""
    out = out[0] if isinstance(out, tuple) else out
    if out is not None and dtype is None:
        return supported(ufunc.resolve_dtypes((out.dtype, x.dtype, None), reduction=True, casting="unsafe")[0])
    return supported(np.asarray(ufunc.reduce(np.ones(1, x.dtype), dtype=dtype)).dtype)


def _keep(result: Tracer, x: Tracer, axes: tuple[int, ...], keepdims: bool) -> Tracer:
    """`result`, with the reduced `axes` of `x` put back as axes of size 1 if `keepdims` asks for that."""
    if not (keepdims and x.shape):
        return result
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _axes(x: Tracer, axis: Axes | None) -> tuple[int, ...]:
    return () if not x.shape and axis in (0, -1) else tuple(sorted(axes_argument(axis, x.ndim)))


def reduce(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: Axes | None = 0,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Tracer:
    """`ufunc.reduce`."""
    x = lift(array)
    axes, dtype = _axes(x, axis), _loop_dtype(ufunc, x, dtype, out)
    if ufunc.identity is None and initial is None:
        operation = f"reduction operation {ufunc.__name__} which has no identity"
        if where is not True:
            raise ValueError(f"a where= mask needs an initial= in {operation}")
        for n in axes:
            require_at_least(x.shape[n], 1, ValueError, f"zero-size array to {operation}")
    if ufunc.__name__ in _COMBINES:
        result = _combine(_COMBINES[ufunc.__name__], cast(x, dtype), axes, where)
        result = result if initial is None else ufunc(cast(initial, dtype), result)
    else:
        result = _fold(ufunc, cast(x, dtype), axes, initial, where)
    return deliver(_keep(result, x, axes, keepdims), out, "unsafe")


def _combine(combine: str, x: Tracer, axes: tuple[int, ...], where: ArrayLike) -> Tracer:
    """A reduction that is one primitive. What `where` leaves out becomes the identity."""
    if x.dtype.kind == "c" and combine in ("maximum", "minimum"):
        return _complex_extreme(combine, x, axes, where)
    if where is not True:
        check_cast(lift(where).dtype, BOOL, "safe")
        x = tnp.where(new(stretch(lift(where), x.shape)), x, reduction.identity(combine, x.dtype))
    wide = cast(x, working_dtype(x.dtype))
    return cast(apply(reduction.reduce, wide, combine=combine, axes=axes), x.dtype)


def _complex_extreme(combine: str, z: Tracer, axes: tuple[int, ...], where: ArrayLike) -> Tracer:
    """By the real parts, and among ties by the imaginary ones."""
    real = _combine(combine, tnp.where(tnp.isnan(z), np.nan, z.real), axes, where)
    ties = (z.real == _keep(real, z, axes, True)) | tnp.isnan(z)
    return from_parts(real, _combine(combine, z.imag, axes, ties & where))


def _fold(ufunc: np.ufunc, x: Tracer, axes: tuple[int, ...], initial: ArrayLike | None, where: ArrayLike) -> Tracer:
    """A reduction that is no primitive: by halves if its order is free, and else term by term."""
    ufunc.reduce(np.ones((1,) * x.ndim, x.dtype), axes)  # raises if the order of the axes would matter
    rest = [size for axis, size in enumerate(x.shape) if axis not in axes]

    def as_terms(x: Tracer) -> Tracer:
        return tnp.moveaxis(x, axes, range(len(axes))).reshape([product(x.shape[axis] for axis in axes), *rest])

    terms, first = as_terms(x), ufunc.identity if initial is None else initial
    start = None if first is None else tnp.broadcast_to(cast(first, x.dtype), rest)
    if where is not True:
        assert start is not None  # `reduce` has refused a mask without one
        check_cast(lift(where).dtype, BOOL, "safe")
        return serial.running(ufunc, start, terms, as_terms(tnp.broadcast_to(lift(where), x.shape)))[0]
    terms = terms if start is None else tnp.concatenate([start[None], terms])
    if ufunc.identity is not None or ufunc in (np.fmax, np.fmin):
        while len(terms) > 1:
            half = len(terms) // 2
            terms = tnp.concatenate([ufunc(terms[:half], terms[half : 2 * half]), terms[2 * half :]])
    if not isinstance(terms.shape[0], int) or len(terms) > _LONGEST_UNROLLED:
        return serial.running(ufunc, terms[0], terms[1:])[0]
    return new(functools.reduce(ufunc, terms).read(), x.is_ordered)


def accumulate(
    ufunc: np.ufunc, array: ArrayLike, axis: Axis = 0, dtype: DTypeLike | None = None, out: Out = None
) -> Tracer:
    """`ufunc.accumulate`."""
    x = lift(array)
    x, axis = cast(x, _loop_dtype(ufunc, x, dtype, out)), axis_argument(axis, x.ndim)
    if ufunc in (np.maximum, np.minimum):
        real_only(x)
    if ufunc.__name__ in _COMBINES:
        result = apply(reduction.accumulate, x, combine=_COMBINES[ufunc.__name__], axis=axis)
    else:
        terms = tnp.moveaxis(x, axis, 0)
        totals = terms[1:] if x.shape[axis] in (0, 1) else serial.running(ufunc, terms[0], terms[1:])[1]
        result = tnp.concatenate([tnp.moveaxis(part, 0, axis) for part in (terms[:1], totals)], axis)
    return deliver(result, out, "unsafe")


def _reduceat(
    ufunc: np.ufunc,
    array: ArrayLike,
    indices: ArrayLike,
    axis: Axis = 0,
    dtype: DTypeLike | None = None,
    out: Out = None,
) -> Tracer:
    """A loop over the pieces, whose steps are independent."""
    x, starts = lift(array), lift(indices)
    if starts.ndim != 1 or not x.ndim or (starts.dtype.kind not in "biu" and starts.size != 0):
        raise TypeError("takes an array with an axis, and a vector of integers")
    axis, starts, dtype = axis_argument(axis, x.ndim), cast(starts, INT64), _loop_dtype(ufunc, x, dtype, out)
    rows = tnp.moveaxis(x, axis, 0)
    check(((starts >= 0) & (starts < rows.shape[0])).all(), IndexError, "an index of reduceat is out of bounds")
    stops = tnp.maximum(tnp.concatenate([starts, lift(rows.shape[0]).reshape(1)])[1:], starts + 1)
    _, totals = scan(
        lambda _, ends: (None, reduce(ufunc, rows[ends[0] : ends[1]], 0, dtype)), None, [starts, stops], "reduceat"
    )
    return deliver(copied(tnp.moveaxis(totals, 0, axis)), out, "unsafe")


METHODS.update(reduce=reduce, accumulate=accumulate, reduceat=_reduceat)


def _typed_reduction(ufunc: np.ufunc) -> Callable[..., Tracer]:
    return lambda a, axis=None, dtype=None, out=None, keepdims=False, initial=None, where=True: reduce(
        ufunc, a, axis, dtype, out, keepdims, initial, where
    )


def _extreme(ufunc: np.ufunc) -> Callable[..., Tracer]:
    return lambda a, axis=None, out=None, keepdims=False, initial=None, where=True: reduce(
        ufunc, a, axis, None, out, keepdims, initial, where
    )


def _logical(ufunc: np.ufunc) -> Callable[..., Tracer]:
    return lambda a, axis=None, out=None, keepdims=False, *, where=True: reduce(
        ufunc, a, axis, BOOL, out, keepdims, None, where
    )


def _running(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def running(a: ArrayLike, axis: Axis | None = None, dtype: DTypeLike | None = None, out: Out = None) -> Tracer:
        a = lift(a)
        return accumulate(ufunc, a.flatten() if axis is None or not a.shape else a, axis or 0, dtype, out)

    return running


implements(np.sum)(_typed_reduction(np.add))
prod = _typed_reduction(np.multiply)
implements(np.max, np.amax)(_extreme(np.maximum))
implements(np.min, np.amin)(_extreme(np.minimum))
implements(np.any)(_logical(np.logical_or))
implements(np.all)(_logical(np.logical_and))
implements(np.cumsum)(_running(np.add))
implements(np.cumprod)(_running(np.multiply))


def _count(a: Tracer, axis: Axes | None, keepdims: bool, where: ArrayLike) -> Numeric:
    """How many elements go into each result of a reduction."""
    if where is True:
        return as_number(product(a.shape[n] for n in axes_argument(axis, a.ndim)))
    return tnp.broadcast_to(lift(where), a.shape).sum(axis, keepdims=keepdims)


def _moment_dtypes(a: Tracer, dtype: DTypeLike | None) -> tuple[DType, DType]:
    """The dtype to compute a mean in, and that of the result."""
    default = a.dtype if is_inexact(a.dtype) else FLOAT64
    result = default if dtype is None else supported(dtype)
    return working_dtype(result), result


@implements(np.mean)
def _mean(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tracer:
    a = lift(a)
    wide, result = _moment_dtypes(a, dtype)
    total = reduce(np.add, a, axis, wide, keepdims=keepdims, where=where)
    return deliver(cast(total / _count(a, axis, keepdims, where), result), out, "unsafe")


def either_ddof(ddof: Numeric, correction: Numeric | None) -> Numeric:
    """The one that was given of two names for the degrees of freedom that a variance loses."""
    if correction is not None and not (type(ddof) in (int, float) and ddof == 0):
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return ddof if correction is None else correction


@implements(np.var)
def _var(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: Numeric = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: Numeric | None = None,
) -> Tracer:
    ddof = either_ddof(ddof, correction)
    a = lift(a)
    wide, result = _moment_dtypes(a, dtype)
    deviation = a - (_mean(a, axis, wide, keepdims=True, where=where) if mean is None else mean)
    wide, result = (wide, result) if dtype is not None else (part_dtype(wide), part_dtype(result))
    total = reduce(np.add, squared_magnitude(deviation), axis, wide, keepdims=keepdims, where=where)
    freedom = _not_negative(_count(a, axis, keepdims, where) - ddof)
    return deliver(cast(total / freedom, result), out, "unsafe")


def _not_negative(x: Numeric) -> Numeric:
    """`max(x, 0)`, which promotes as `x` does."""
    if type(x) in (int, float):
        return max(x, 0)
    return new(tnp.maximum(x, 0).read(), form="python") if is_python_number(x) else tnp.maximum(x, 0)


@implements(np.std)
def _std(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: Numeric = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: Numeric | None = None,
) -> Tracer:
    variance = _var(a, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction)
    return deliver(cast(tnp.sqrt(variance), variance.dtype), out, "unsafe")


def weights_along(a: Tracer, axis: Axes | None, weights: ArrayLike) -> Tracer:
    """`weights`, which has the shape of `a` or of its `axis`, in a form that broadcasts with `a`."""
    weights, axes = lift(weights), axes_argument(axis, a.ndim)
    if same_shape(weights.shape, a.shape):
        return weights
    if axis is None or not same_shape(weights.shape, tuple(a.shape[n] for n in axes)):
        raise (TypeError if axis is None else ValueError)("the shape of weights must fit the axis of a")
    return weights.transpose(np.argsort(axes)).reshape([m if n in axes else 1 for n, m in enumerate(a.shape)])


@implements(np.average)
def _average(
    a: ArrayLike,
    axis: Axes | None = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tracer | tuple[Tracer, Tracer]:
    a = lift(a)
    if weights is None:
        mean = _mean(a, axis, keepdims=keepdims)
        total = cast(_count(a, axis, keepdims, True), mean.dtype)
    else:
        weights = weights_along(a, axis, weights)
        dtype = result_type(a, weights, *([] if is_inexact(a.dtype) else [np.float64(0)]))
        total = weights.sum(axis, dtype, keepdims=keepdims)
        check((total != 0).all(), ZeroDivisionError, "Weights sum to zero, can't be normalized")
        mean = tnp.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    return (mean, new(stretch(total, mean.shape))) if returned else mean


def _position_of(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def position(a: ArrayLike, axis: Axis | None = None, out: Out = None, *, keepdims: bool = False) -> Tracer:
        """The first place that holds the extreme, or a NaN."""
        a = lift(a)
        axes = _axes(a, axis if axis is None else axis_argument(axis, max(1, a.ndim)))
        x, axis = (a.flatten(), 0) if axis is None or not a.shape else (a, axes[0])
        size: Size = x.shape[axis]
        require_at_least(size, 1, ValueError, "attempt to get the position of an extreme of an empty sequence")
        found = (x == reduce(ufunc, x, axis, keepdims=True)) | (x != x)
        dtype = INT32 if isinstance(size, int) and size < 2**31 else INT64  # twice the lanes
        first = tnp.where(found, cast(iota(size, axis, x.ndim), dtype), np.iinfo(dtype).max).min(axis)
        return deliver(_keep(cast(first, INT64), a, axes, keepdims), out)

    return position


implements(np.argmax)(_position_of(np.maximum))
implements(np.argmin)(_position_of(np.minimum))


@implements(np.ptp)
def _ptp(a: ArrayLike, axis: Axes | None = None, out: Out = None, keepdims: bool = False) -> Tracer:
    return tnp.subtract(lift(a).max(axis, keepdims=keepdims), lift(a).min(axis, keepdims=keepdims), out=out)


@implements(np.count_nonzero)
def _count_nonzero(a: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False) -> Tracer:
    total = cast(a, BOOL).sum(axis, keepdims=keepdims)
    is_python_int = COUNTS_AS_PYTHON_INT and axis is None and not total.array_type.shape
    return new(total.read(), form="python") if is_python_int else total


@implements(np.diff)
def _diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Tracer:
    a = lift(a)
    if n < 0 or not a.shape:
        raise ValueError("needs an order that is not negative, and an array with at least one axis")
    if n == 0:
        return a
    axis = axis_argument(axis, a.ndim)
    edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    pieces = [lift(piece) for piece in (prepend, a, append) if piece is not None]
    a = tnp.concatenate([piece if piece.shape else tnp.broadcast_to(piece, edge) for piece in pieces], axis)
    difference = tnp.not_equal if a.dtype == BOOL else tnp.subtract
    for _ in range(n):
        a = difference(a[along(axis, slice(1, None))], a[along(axis, slice(-1))])
    return a


@implements(np.linalg.norm)
def _norm(x: ArrayLike, ord: NormOrder = None, axis: Axes | None = None, keepdims: bool = False) -> Tracer:
    x = lift(x)
    x, axes = x if x.dtype.kind in "fc" else cast(x, FLOAT64), axes_argument(axis, x.ndim)
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord, len(axes)) in ((2, 1), ("fro", 2), ("f", 2)):
        result = tnp.sqrt(squared_magnitude(x).sum(axes))
    elif len(axes) == 1 and ord is not None and not isinstance(ord, str):
        result = _vector_norm(abs(x), ord, axes)
    elif len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = abs(x).sum(axes[0] if ord in (1, -1) else axes[1], keepdims=True)  # of the columns, or of the rows
        result = sums.max(axes, initial=0) if ord in (1, np.inf) else sums.min(axes)
    elif len(axes) == 2 and ord in (2, -2, "nuc"):
        result = singular_norm(x, ord, axes)
    else:
        raise ValueError(f"Invalid norm order {ord!r} for {len(axes)} axes")
    return _keep(result, x, axes, keepdims)


def _vector_norm(magnitudes: Tracer, ord: float, axes: tuple[int, ...]) -> Tracer:
    if ord in (np.inf, -np.inf):
        return magnitudes.max(axes, initial=0) if ord > 0 else magnitudes.min(axes)
    if ord == 0:
        return cast(magnitudes != 0, magnitudes.dtype).sum(axes)
    return cast((magnitudes**ord).sum(axes) ** (1 / ord), magnitudes.dtype)
