"""What a mask selects, when that depends on data: positions whose number is a local size (see `ir.scopes`).

`x[mask]`, `np.nonzero`, `np.unique` and their kin all gather from `positions`. The result is an ordinary traced array.
Where its compact form turns out not to be needed, `ir.passes.predication` applies the mask with a `select` instead.
"""

from __future__ import annotations

import numpy as np

from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.sizes import Shape
from fusetrace.ir.types import BOOL, INT64
from fusetrace.tracer.array import Tracer, VaryingSize, new
from fusetrace.tracer.concrete import NoValueError, evaluate, is_differentiated, is_knowable
from fusetrace.tracer.lengths import require_equal
from fusetrace.tracer.numpy.base import cast, iota, lift, stretch
from fusetrace.tracer.numpy.dispatch import tracers_in
from fusetrace.tracer.trace import current


def is_data(x: Tracer) -> bool:
    """Whether only the program can compute with `x`. If not, its value is revealed, and the trace rests on that."""
    if x.is_concrete:
        return False
    trace, value = current(), x.read()
    if not is_knowable(trace, value) or is_differentiated(trace, value, takes_value=False):
        return True
    try:
        evaluate(trace, value)
    except NoValueError:
        return True
    return False


def holds_data(argument: object) -> bool:
    """Whether `is_data` holds for any array in an argument. A size that varies is no data."""
    return any(is_data(x) for x in tracers_in(argument) if not isinstance(x, VaryingSize))


def is_left_to_program(x: Tracer) -> bool:
    """Whether the program is to select by `x`, which gives a local size.

    It must if `x` is data. A call's first trace also leaves it an array that is computed from known values, so that the
    trace does not rest on those. If Python then needs the size, `trace_call` traces again without `defers_masks`.
    """
    if x.is_concrete:
        return False
    trace, value = current(), x.read()
    if trace.settings.defers_masks and x.ndim and value in trace.producers and is_knowable(trace, value):
        trace.findings.has_deferred_masks = True
        return True
    return is_data(x)


def require_fit(mask: Tracer, axes: Shape) -> None:
    """Raise NumPy's error unless `mask` has the shape of the `axes` that it indexes."""
    message = f"boolean index of shape {mask.shape} did not match the axes {axes}"
    for own, size in zip(mask.shape, axes, strict=True):
        require_equal(own, size, IndexError, message)


def positions(mask: Tracer) -> Tracer:
    """`np.flatnonzero(mask)`. Equal masks give one length."""
    if 0 in mask.shape:
        return lift(np.zeros(0, INT64))
    trace = current()
    return new(trace.positions(movement.reshape_to(trace, cast(mask, BOOL).read(), (mask.size,))))


def coordinates(mask: Tracer) -> tuple[Tracer, ...]:
    """`np.nonzero(mask)`. Each is picked from a grid that takes no memory, so that predication leaves no division."""
    if mask.ndim == 1 or 0 in mask.shape:
        return tuple(positions(mask) for _ in mask.shape)
    grids = [new(stretch(iota(size, axis, mask.ndim), mask.shape)) for axis, size in enumerate(mask.shape)]
    found = positions(mask).read()
    return tuple(new(current().emit(indexing.gather, grid.ravel().read(), found, axes=(0,))) for grid in grids)
