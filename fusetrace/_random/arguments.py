"""The parameters and the size of a draw."""

from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidValueError
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy import base
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.sizes import resolve
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active


def as_array(x: Any, keep_int: bool = False) -> Any:
    """A parameter as an array, plain or traced."""
    if isinstance(x, Tracer):
        return base.as_array(x)
    if keep_int and isinstance(x, int):
        return x
    return base.lift(x) if active() and isinstance(x, list | tuple) else np.asarray(x)


def shape_of(size: Any, *parameters: Any) -> Any:
    """The shape of a draw: `size`, or without one, that of the parameters broadcast together."""
    shapes = [base.shape_argument(x.shape) for x in parameters]
    shape: Any = base.broadcast_shapes(*shapes) if size is None else base.shape_argument(size)
    if any(n < 0 for n in shape) or base.broadcast_shapes(shape, *shapes) != tuple(map(resolve, shape)):
        raise InvalidValueError(
            f"size={size} is negative, or does not fit parameters of shapes {shapes}", user_source()
        )
    return shape


def finished(x: Any, size: Any) -> Any:
    """As in NumPy, one number is a scalar, unless `size=()` asks for an array."""
    if size is None:
        return x[()]
    return np.asanyarray(x) if isinstance(x, np.generic) and not isinstance(x, Tracer) else x


def require(holds: Any, message: str) -> None:
    """Raise ValueError unless all of `holds` is true, now or when the program runs."""
    if isinstance(holds := holds.all(), Tracer):
        guarded("ft.random", base.check, (holds, ValueError, message), {})
    elif not holds:
        raise InvalidValueError(message, user_source())
