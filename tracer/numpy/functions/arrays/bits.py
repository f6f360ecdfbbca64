"""`np.packbits` and `np.unpackbits`."""

import numpy as np

from fusetrace.ir.types import UINT8
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, copied, flattened_or_axis, iota, lift, plain
from fusetrace.tracer.numpy.dispatch import implements
from fusetrace.tracer.numpy.functions.arrays.fitting import fitted
from fusetrace.tracer.numpy.typed import ArrayLike, Axis, tnp


def _shifts(bitorder: str) -> Tracer:
    if bitorder not in ("big", "little"):
        raise ValueError("'order' must be either 'little' or 'big'")
    return cast(7 - iota(8) if bitorder == "big" else iota(8), UINT8)


@implements(np.packbits)
def _packbits(a: ArrayLike, /, axis: Axis | None = None, bitorder: str = "big") -> Tracer:
    x, axis = flattened_or_axis(tnp.atleast_1d(lift(a)), axis)
    if x.dtype.kind not in "biu":
        raise TypeError("Expected an input array of integer or boolean data type")
    count = (x.shape[axis] + 7) // 8
    rows = fitted(tnp.moveaxis(cast(x != 0, UINT8), axis, -1), x.ndim - 1, 8 * count)
    packed = (rows.reshape(*rows.shape[:-1], count, 8) << _shifts(bitorder)).sum(-1, UINT8)
    return copied(tnp.moveaxis(packed, -1, axis))


@implements(np.unpackbits)
def _unpackbits(a: ArrayLike, /, axis: Axis | None = None, count: int | None = None, bitorder: str = "big") -> Tracer:
    x, axis = flattened_or_axis(tnp.atleast_1d(lift(a)), axis)
    if x.dtype != UINT8:
        raise TypeError("Expected an input array of unsigned byte data type")
    rows, length = tnp.moveaxis(x, axis, -1), 8 * x.shape[axis]
    bits = ((rows[..., None] >> _shifts(bitorder)) & 1).reshape(*rows.shape[:-1], length)
    if (count := plain(count)) is not None:
        if count < 0 and length + count < 0:
            raise ValueError("-count larger than number of elements")
        bits = fitted(bits, x.ndim - 1, length + count if count < 0 else count)
    return copied(tnp.moveaxis(bits, -1, axis))
