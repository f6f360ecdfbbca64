"""Matrix and tensor products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fusetrace.ir.types import is_bfloat16
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.lengths import require_equal
from fusetrace.tracer.numpy import shortcuts
from fusetrace.tracer.numpy.base import (
    as_array,
    axes_argument,
    axis_argument,
    broadcast_shapes,
    copied,
    deliver,
    lift,
    matched,
    plain,
)
from fusetrace.tracer.numpy.dispatch import implements
from fusetrace.tracer.numpy.functions.algebra.einsum import Term, contract
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, DTypeLike, Out, tnp
from fusetrace.tracer.numpy.ufuncs.complex_numbers import conjugated
from fusetrace.tracer.sizes import same_shape


def _aligned(a: Tracer, left: Sequence[int], b: Tracer, right: Sequence[int]) -> list[Tracer]:
    message = f"shapes {a.shape} and {b.shape} are not aligned: the axes that are summed over must have one size"
    return matched(message, (a, left), (b, right))


def _batched(a: Tracer, left: str, b: Tracer, right: str, out: Out, dtype: DTypeLike | None) -> Tracer:
    """A product of the last axes, which `left` and `right` name, summed over "k". The others broadcast."""
    if a.ndim < len(left) or b.ndim < len(right):
        raise ValueError(f"an operand does not have enough dimensions: the shapes are {a.shape} and {b.shape}")
    a, b = _aligned(a, [left.index("k") - len(left)], b, [right.index("k") - len(right)])
    batch = broadcast_shapes(a.shape[: -len(left)], b.shape[: -len(right)])
    terms = [Term(x, [*range(len(core) - x.ndim, 0), *core]) for x, core in ((a, left), (b, right))]
    if dtype is None and (is_bfloat16(a.dtype) or is_bfloat16(b.dtype)):  # these ufuncs take a wider loop for it
        dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    result = contract(terms, [*range(-len(batch), 0), *(left + right).replace("k", "")], dtype)
    return deliver(new(result.read(), not batch or (a.is_ordered and b.is_ordered)), out)


@implements(np.matmul)
def _matmul(a: ArrayLike, b: ArrayLike, out: Out = None, *, dtype: DTypeLike | None = None) -> Tracer:
    a, b = lift(a), lift(b)
    return _batched(a, "k" if a.ndim == 1 else "mk", b, "k" if b.ndim == 1 else "kn", out, dtype)


def _gufunc(left: str, right: str) -> Callable[..., Tracer]:
    first = conjugated if left == "k" else lift  # a vector on the left is conjugated
    return lambda a, b, out=None, *, dtype=None: _batched(first(lift(a)), left, lift(b), right, out, dtype)


if hasattr(np, "matvec"):  # NumPy 2.2
    implements(np.matvec)(_gufunc("mk", "k"))
    implements(np.vecmat)(_gufunc("k", "kn"))


@implements(np.vecdot)
def _vecdot(a: ArrayLike, b: ArrayLike, out: Out = None, *, axis: int = -1, dtype: DTypeLike | None = None) -> Tracer:
    return _batched(tnp.moveaxis(conjugated(lift(a)), axis, -1), "k", tnp.moveaxis(lift(b), axis, -1), "k", out, dtype)


@implements(np.tensordot)
def _tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[Axes] = 2) -> Tracer:
    a, b, summed = lift(a), lift(b), plain(axes)
    if not np.iterable(summed):  # a count: that many of the last axes of `a`, and of the first of `b`
        summed = range(-summed, 0), range(summed)
    left, right = axes_argument(summed[0], a.ndim), axes_argument(summed[1], b.ndim)
    a, b = _aligned(a, left, b, right)
    labels = [left[right.index(axis)] if axis in right else a.ndim + axis for axis in range(b.ndim)]
    out = [label for label in [*range(a.ndim), *labels] if label not in left]
    return as_array(contract([Term(a, range(a.ndim)), Term(b, labels)], out))


def _over_last(a: Tracer, b: Tracer, axis: int) -> Tracer:
    """The sum over the last axis of `a` and an axis of `b`, or the plain product if one has none."""
    return new(_tensordot(a, b, (-1, axis) if a.shape and b.shape else 0).read())


@implements(np.dot)
def _dot(a: ArrayLike, b: ArrayLike, out: Out = None) -> Tracer:
    a, b = lift(a), lift(b)
    if out is None and (result := shortcuts.arithmetic(shortcuts.ARITHMETIC["matmul"], a, b, False)) is not None:
        return result
    return deliver(_over_last(a, b, max(b.ndim - 2, 0)), out, "no")


implements(np.linalg.matmul)(lambda x1, x2, /: _matmul(x1, x2))
implements(np.linalg.vecdot)(lambda x1, x2, /, *, axis=-1: _vecdot(x1, x2, axis=axis))
implements(np.inner)(lambda a, b: _over_last(lift(a), lift(b), -1))
implements(np.vdot)(lambda a, b: _dot(conjugated(lift(a)).flatten(), lift(b).flatten()))
implements(np.outer)(lambda a, b, out=None: tnp.multiply(lift(a).flatten()[:, None], lift(b).flatten(), out=out))


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Iterable[ArrayLike], *, out: Out = None) -> Tracer:
    factors = [lift(x) for x in arrays]
    if len(factors) < 2:
        raise ValueError("Expecting at least two arrays.")
    ends, middle = (factors[0], factors[-1]), factors[1:-1]
    if middle and (any(x.ndim not in (1, 2) for x in ends) or any(x.ndim != 2 for x in middle)):
        raise np.linalg.LinAlgError("the arrays must be two-dimensional, though the first and last may be vectors")
    return deliver(functools.reduce(_dot, factors), out)


@implements(np.linalg.cross)
def _cross_in_space(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tracer:
    for x in (lift(x1), lift(x2)):
        message = "Both input arrays must be (arrays of) 3-dimensional vectors"
        require_equal(x.shape[axis_argument(axis, x.ndim)], 3, ValueError, message)
    return tnp.cross(lift(x1), lift(x2), axis=axis)


@implements(np.trace)
def _trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: Out = None
) -> Tracer:
    return tnp.diagonal(lift(a), offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.kron)
def _kron(a: ArrayLike, b: ArrayLike) -> Tracer:
    a, b = lift(a), lift(b)
    ndim = max(a.ndim, b.ndim)
    left, right = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    # Interleave the axes, so that broadcasting pairs each element of `a` with each of `b`.
    a = copied(a).reshape([n for size in left for n in (size, 1)])
    b = copied(b).reshape([n for size in right for n in (1, size)])
    return (a * b).reshape([m * n for m, n in zip(left, right)])


@implements(np.cross)
def _cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tracer:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = tnp.moveaxis(lift(a), axisa, 0), tnp.moveaxis(lift(b), axisb, 0)
    if 2 in (a.shape[0], b.shape[0]):
        np.cross(np.ones(a.shape[0]), np.ones(b.shape[0]))  # warns or raises, by the version of NumPy
        if a.shape[0] == b.shape[0]:
            return as_array(a[0] * b[1] - a[1] * b[0])
        a, b = (tnp.concatenate([x, tnp.zeros_like(x[:1])])[:3] for x in (a, b))
    if not same_shape((a.shape[0], b.shape[0]), (3, 3)):
        raise ValueError("vectors must have three elements")
    return tnp.moveaxis(tnp.stack([a[n - 2] * b[n - 1] - a[n - 1] * b[n - 2] for n in range(3)], -1), -1, axisc)
