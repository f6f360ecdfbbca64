"""What the filters of `scipy.signal` and `scipy.ndimage` share: borders, sliding sums of products, and outputs."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeAlias
from typing import cast as assume

import numpy as np

from fusetrace.ir.types import Array, DType
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import along, cast, copied, deliver, iota, supported
from fusetrace.tracer.numpy.typed import ArrayLike, DTypeLike, tnp

Output: TypeAlias = Tracer | Array | DTypeLike | None
_PADDINGS = {
    **{"reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge"},
    **{"wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant"},
}
_MOST_TERMS = 64  # that are written out, as slices that fuse


def padding_of(mode: str) -> str:
    """The mode of `np.pad` for one of `scipy.ndimage`."""
    if mode not in _PADDINGS:
        raise ValueError(f"the boundary mode {mode!r} is not one of {list(_PADDINGS)}")
    return _PADDINGS[mode]


def output_dtype(output: Output, x: Tracer, is_complex: bool = False) -> DType:
    """The dtype that `scipy.ndimage` gives its result."""
    if output is None:
        return np.result_type(x.dtype, np.complex64) if is_complex else x.dtype
    return output.dtype if isinstance(output, Tracer | np.ndarray) else supported(output)


def stored(result: Tracer, dtype: DType, output: Output) -> Tracer:
    """`result` as `dtype`, in `output` if that is an array."""
    return deliver(copied(cast(result, dtype)), output if isinstance(output, Tracer | np.ndarray) else None)


def folded(position: Tracer, size: int, mode: str) -> Tracer:
    """The element that a position outside an axis stands for, in a `mode` of `np.pad`."""
    if mode == "edge" or size == 1:
        return tnp.clip(position, 0, size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[mode]
    turned = position % period
    return tnp.where(turned < size, turned, period - turned - (mode == "symmetric"))


def padded(x: Tracer, widths: Sequence[tuple[int, int]], mode: str, value: ArrayLike = 0) -> Tracer:
    """`np.pad`, for a `value` that may be traced."""
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        if mode == "constant":
            shapes = [(*x.shape[:axis], count, *x.shape[axis + 1 :]) for count in (before, after)]
            sides = [tnp.broadcast_to(cast(value, x.dtype), shape) for shape in shapes]
        else:
            sides = [
                x[along(axis, folded(edge, int(size), mode))] for edge in (iota(before) - before, iota(after) + size)
            ]
        x = tnp.concatenate([sides[0], x, sides[1]], axis) if before or after else x
    return x


def flipped(x: Tracer) -> Tracer:
    """`x`, reversed along every axis."""
    return x[(slice(None, None, -1),) * x.ndim]


def sliding_sums(x: Tracer, weights: Tracer, skips_zeros: bool = False) -> Tracer:
    """`(x[window] * weights).sum()` for each window that fits. If it `skips_zeros`, a weight of 0 hides a NaN."""
    sides = [int(size) for size in weights.shape]
    shape = [size - side + 1 for size, side in zip(x.shape, sides)]

    def term(part: Tracer, weight: Tracer) -> Tracer:
        return (tnp.where((weight == 0) & ~tnp.isfinite(part), 0, part) if skips_zeros else part) * weight

    if math.prod(sides) <= _MOST_TERMS:
        terms = [term(x[tuple(slice(i, i + n) for i, n in zip(at, shape))], weights[at]) for at in np.ndindex(*sides)]
        return functools.reduce(operator.add, terms)
    windows = assume(Tracer, np.lib.stride_tricks.sliding_window_view(x, sides))
    return term(windows, weights).sum(tuple(range(x.ndim, 2 * x.ndim)), x.dtype)
