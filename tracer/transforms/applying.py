"""NumPy's functions that call a function of the user's, and the loops that a few others are written with."""

from collections.abc import Callable, Sequence

import numpy as np

from fusetrace.ir.types import BOOL
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.numpy.base import axis_argument, cast, copied, lift
from fusetrace.tracer.numpy.dispatch import LOOPS, UnsupportedError, implements
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.sizes import at_least
from fusetrace.tracer.trace import current
from fusetrace.tracer.transforms.control import scan_over, while_loop
from fusetrace.tracer.transforms.mapping import vmap

LOOPS.update({"scan": scan_over, "while": while_loop})


@implements(np.apply_along_axis)
def _apply_along_axis(
    func1d: Callable[..., ArrayLike], axis: int, arr: ArrayLike, *args: object, **kwargs: object
) -> Tracer:
    """The function is traced once, as by `vmap`."""
    axis = axis_argument(axis, lift(arr).ndim)
    rows = tnp.moveaxis(lift(arr), axis, -1)
    if not all(at_least(size, 1) for size in rows.shape[:-1]):
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")

    def mapped(x: Tracer) -> Tracer:
        result: Tracer = vmap(mapped, [x], {}, 0, 0) if x.ndim > 1 else lift(converted(func1d)(x, *args, **kwargs))
        return result

    result = vmap(mapped, [rows[None]], {}, 0, 0)[0, ...]
    own = range(rows.ndim - 1, result.ndim)
    return tnp.moveaxis(result, own, range(axis, axis + len(own)))


@implements(np.piecewise)
def _piecewise(
    x: ArrayLike,
    condlist: ArrayLike,
    funclist: Sequence[Callable[..., ArrayLike] | ArrayLike],
    *args: object,
    **kw: object,
) -> Tracer:
    """Each function gets a selection, as from `x[mask]`."""
    x, conditions = lift(x), cast(condlist, BOOL)
    if not (x.ndim and conditions.ndim):
        raise UnsupportedError("with a scalar")
    masks = list(tnp.atleast_2d(conditions))
    if len(funclist) == len(masks) + 1:
        masks.append(~tnp.stack(masks).any(0))
    if len(funclist) != len(masks):
        raise ValueError(f"with {len(masks)} condition(s), either that many functions or one more are expected")
    result, trace = copied(tnp.zeros_like(x), x.is_ordered), current()
    trace.in_numpy = False  # the functions are the user's code
    try:
        for mask, piece in zip(masks, funclist):
            result[mask] = converted(piece)(x[mask], *args, **kw) if callable(piece) else piece
    finally:
        trace.in_numpy = True
    return result
