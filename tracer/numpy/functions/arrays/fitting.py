"""Gives an axis the length that a function asks for."""

from fusetrace.ir.ops import movement
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import ArrayType
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import along
from fusetrace.tracer.numpy.typed import tnp
from fusetrace.tracer.sizes import at_least, proves
from fusetrace.tracer.trace import current


def fitted(a: Tracer, axis: int, length: Size) -> Tracer:
    """`a`, cut or padded with zeros."""
    if a.shape[axis] == length:
        return a
    if not proves(length, a.shape[axis]) and at_least(a.shape[axis], length):
        return a[along(axis, slice(length))]
    shape = (*a.shape[:axis], length - a.shape[axis], *a.shape[axis + 1 :])
    return tnp.concatenate([a, new(movement.full(current(), ArrayType(a.dtype, shape), 0))], axis)
