"""Checks the numbers that configure training."""

import math
import numbers
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.sources import user_source


def number(name: str, value: Any, least: float = 0, below: float | None = None) -> Any:
    """`value` as a Python float, which widens no array. A traced one is let through, so that it stays traced."""
    if isinstance(value, Tracer) and not value.shape:
        return value
    if not isinstance(value[()] if isinstance(value, np.ndarray) else value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not a {type(value).__name__}", user_source())
    if not least <= value or (below is not None and value >= below):
        upper = "" if below is None else " and finite" if below == math.inf else f" and below {below}"
        raise InvalidValueError(f"{name} must be at least {least}{upper}, not {value}", user_source())
    return float(value)
