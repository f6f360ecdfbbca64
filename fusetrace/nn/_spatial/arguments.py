"""The arguments and inputs that convolution and pooling have in common."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidValueError
from fusetrace.nn import _checks as checks
from fusetrace.tracer.sources import user_source

Sizes = int | Sequence[int]


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """An int for each spatial axis, from one for all or a sequence."""
    values = tuple(value) if np.iterable(value) else (value,) * axes
    if len(values) != axes or not all(hasattr(n, "__index__") and n >= least for n in values):
        wanted = f"an int from {least} up{f', or {axes} of them' * (axes > 1)}"
        raise InvalidValueError(f"{name} must be {wanted}, not {value!r}", user_source())
    return tuple(map(operator.index, values))


def check_input(layer: str, x: Any, axes: int, channels: int | None = None) -> Any:
    """`x` as an array, which must be `(channels, *spatial)`, with or without a batch axis in front."""
    x = checks.shaped(layer, "input", x, (...,))
    if x.ndim not in (axes + 1, axes + 2) or (channels is not None and x.shape[-axes - 1] != channels):
        spatial = ("length", "height, width", "depth, height, width")[axes - 1]
        wanted = f"([batch,] {'channels' if channels is None else channels}, {spatial})"
        raise InvalidValueError(f"{layer} takes the shape {wanted}, not {x.shape}", user_source())
    return x


def check_counts(layer: str, x: Any, counts: Sequence[Any]) -> None:
    """Refuse an input that gives no output."""
    if not all(count > 0 and size > 0 for count, size in zip(counts, x.shape[-len(counts) :])):
        raise InvalidValueError(f"an input of shape {x.shape} is too small for this {layer}", user_source())
