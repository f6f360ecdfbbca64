"""Resizes signals, images and volumes, axis by axis: each output is a weighted sum of a few inputs, its *taps*."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fusetrace.ir.types import is_float
from fusetrace.nn import _checks as checks
from fusetrace.nn._module import Module
from fusetrace.nn._precision import narrowed, widened
from fusetrace.nn._spatial.arguments import Sizes, per_axis

Factors = float | Sequence[float]
# The number of spatial axes that each mode takes; None for any from 1 to 3.
_MODES = {"nearest": None, "nearest-exact": None, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_SHARPNESS = -0.75  # of the cubic kernel, as in PyTorch and OpenCV


def interpolate(
    input: ArrayLike,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> np.ndarray:
    """`input`, which is (batch, channels, *spatial), at another `size` or by a `scale_factor`.

    >>> interpolate(np.array([[[0.0, 4.0]]]), scale_factor=2, mode="linear")
    array([[[0., 1., 3., 4.]]])

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic" or "trilinear".
    """
    user = "interpolate"
    x: np.ndarray = checks.shaped(user, "input", input, ("batch", "channels", "length", ...))
    axes, is_nearest = x.ndim - 2, _MODES[checks.choice(user, "mode", mode, _MODES)] is None
    if axes != (_MODES[mode] or min(axes, 3)):
        raise checks.refuse(
            user, f"takes {_MODES[mode] or '1 to 3'} spatial axes with mode={mode!r}, not the shape {x.shape}"
        )
    if (size is None) == (scale_factor is None):
        raise checks.refuse(user, "needs either size or scale_factor")
    if is_nearest and align_corners is not None:
        raise checks.refuse(user, f"takes no align_corners with mode={mode!r}")
    if not (is_nearest or is_float(x.dtype)):
        raise checks.refuse(user, f"takes floats with mode={mode!r}, not {x.dtype}")
    factors = [] if scale_factor is None else _factors(scale_factor, axes)
    counts = [_scaled(old, factor) for old, factor in zip(x.shape[2:], factors)] or per_axis("size", size, axes)
    y = x if is_nearest else widened(x)
    for axis, count in enumerate(counts, 2):
        old = x.shape[axis]
        if not (old > 0 and count > 0):
            raise checks.refuse(user, f"cannot resize the shape {x.shape} to {tuple(counts)}")
        factor = factors[axis - 2] if factors else None
        if factor and not factor.is_integer() and count == old and _copies_equal_sizes(mode, axes):
            continue
        step = 1 / factor if factor and not recompute_scale_factor else old / count
        if is_nearest:  # in float32, as PyTorch decides which side of a boundary a position is on
            places = (np.arange(count, dtype=np.float32) + 0.5 * (mode == "nearest-exact")) * np.float32(step)
            y = np.take(y, np.minimum(places.astype(np.int64), old - 1), axis)
        else:
            corners = np.arange(count) * (old - 1) / np.maximum(count - 1, 1)
            places = corners if align_corners else (np.arange(count) + 0.5) * step - 0.5
            y = _blended(y, axis, places, mode == "bicubic")
    return np.asarray(narrowed(y, x))


def _copies_equal_sizes(mode: str, axes: int) -> bool:
    """Whether PyTorch leaves an axis as it is when its size stays the same, whatever the factor."""
    return mode in ("linear", "bilinear", "trilinear") or (mode, axes) == ("nearest", 2)


def _factors(given: Factors, axes: int) -> list[float]:
    factors = list(map(float, given)) if isinstance(given, Sequence) else [float(given)] * axes
    if len(factors) != axes or not all(0 < factor < math.inf for factor in factors):
        raise checks.refuse("interpolate", f"needs a positive scale_factor, or {axes} of them, not {given!r}")
    return factors


def _scaled(size: int, factor: float) -> int:
    """A whole factor keeps a size that varies as it is."""
    return size * int(factor) if factor.is_integer() else math.floor(size * factor)


def _blended(x: np.ndarray, axis: int, places: np.ndarray, is_cubic: bool) -> np.ndarray:
    """`x` at fractional `places` along one axis. Past its ends, it repeats them."""
    below, total = np.floor(places), np.zeros((), x.dtype)
    for tap in range(-1, 3) if is_cubic else range(2):
        distance = np.abs(places - below - tap)
        weights = _cubic(distance, is_near=tap in (0, 1)) if is_cubic else 1 - distance
        taken = np.take(x, np.clip(below.astype(np.int64) + tap, 0, x.shape[axis] - 1), axis)
        total = total + taken * weights.astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return total


def _cubic(distance: np.ndarray, is_near: bool) -> np.ndarray:
    """Keys' kernel, within 1 of its centre or between 1 and 2."""
    a, d = _SHARPNESS, distance
    weights: np.ndarray = ((a + 2) * d - (a + 3)) * d * d + 1 if is_near else a * (((d - 5) * d + 8) * d - 4)
    return weights


class Upsample(Module):
    """`interpolate` as a layer.

    >>> Upsample(scale_factor=2)(np.ones((1, 3, 4, 5))).shape
    (1, 3, 8, 10)
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.mode, self.align_corners = size, checks.choice(self, "mode", mode, _MODES), align_corners
        self.recompute_scale_factor = recompute_scale_factor
        self.scale_factor = scale_factor

    def __call__(self, input: ArrayLike) -> np.ndarray:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
