"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fusetrace import random
from fusetrace._jit.tracing import in_trace
from fusetrace.ir.errors import InvalidValueError
from fusetrace.nn import _checks as checks
from fusetrace.nn._module import Module
from fusetrace.nn._spatial.arguments import Sizes, check_counts, check_input, per_axis
from fusetrace.tracer.numpy.functions.algebra.convolutions import convolve
from fusetrace.tracer.sources import user_source

_PADDING_MODES: dict[str, Any] = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_convolve = in_trace(convolve)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """What `Conv1d` computes, for weights of your own."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """What `Conv2d` computes, for weights of your own.

    >>> conv2d(np.ones((1, 3, 3)), np.ones((1, 1, 2, 2)), padding=(0, 1))
    array([[[2., 4., 4., 2.],
            [2., 4., 4., 2.]]])
    """
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: ArrayLike,
    weight: np.ndarray,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> np.ndarray:
    """What `Conv3d` computes, for weights of your own."""
    return np.asarray(_conv(3, input, weight, bias, stride, padding, dilation, groups))


def _conv(axes: int, x: Any, w: Any, bias: Any, stride: Sizes, padding: Any, dilation: Sizes, groups: int) -> Any:
    name = f"Conv{axes}d"
    strides, dilations = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    if w.ndim != axes + 2 or groups < 1 or w.shape[0] % groups:
        raise InvalidValueError(f"{name} with groups={groups} cannot take a weight of shape {w.shape}", user_source())
    x = check_input(name, x, axes, w.shape[1] * groups)
    bias = None if bias is None else checks.shaped(name, "bias", bias, (w.shape[0],))
    reaches = [(size - 1) * step for size, step in zip(w.shape[2:], dilations)]
    widths = _widths(padding, reaches, strides)
    sizes = zip(x.shape[-axes:], widths, reaches, strides)
    counts = [(size + sum(width) - reach - 1) // step + 1 for size, width, reach, step in sizes]
    w, before = w.reshape(groups, w.shape[0] // groups, *w.shape[1:]), [width[0] for width in widths]
    return _apply(name, x, w, bias, counts, before=before, strides=strides, dilations=dilations)


def _widths(padding: Any, reaches: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not (isinstance(padding, str) and padding == "same"):
        is_valid = isinstance(padding, str) and padding == "valid"
        return [(n, n) for n in per_axis("padding", 0 if is_valid else padding, len(reaches), 0)]
    if max(strides) > 1:
        raise InvalidValueError("padding='same' needs a stride of 1", user_source())
    return [(reach // 2, reach - reach // 2) for reach in reaches]


def _apply(name: str, x: Any, w: Any, bias: Any, counts: Sequence[Any], **sweep: Sequence[int]) -> Any:
    """Convolve with `w`, whose first axes are the groups, their outputs and their inputs, and add the bias."""
    check_counts(name, x, counts)
    axes, (groups, outputs, inputs) = len(counts), w.shape[:3]
    lead = x.shape[: -axes - 1]
    y = _convolve(x.reshape(*(lead or [1]), groups, inputs, *x.shape[-axes:]), w, counts, **sweep)
    y = y.reshape(*lead, groups * outputs, *counts)
    return y if bias is None else y + bias.reshape(groups * outputs, *[1] * axes)


class _Convolution(Module):
    _axes: ClassVar[int]
    in_channels: int
    out_channels: int

    def _make(self, channels: tuple[int, int], groups: int, bias: bool, dtype: Any, **sizes: Sizes) -> None:
        """`channels` are the first two axes of the weight, before the second is cut into groups."""
        if groups < 1 or any(count < 1 or count % groups for count in channels):
            message = f"in_channels and out_channels must be positive multiples of groups={groups}"
            raise InvalidValueError(message, user_source())
        self.groups = groups
        self.kernel_size, self.stride, self.dilation = (per_axis(name, n, self._axes) for name, n in sizes.items())
        shape, dtype = (channels[0], channels[1] // groups, *self.kernel_size), dtype or np.float32
        bound = math.prod(shape[1:]) ** -0.5
        self.weight = random.uniform(-bound, bound, shape).astype(dtype)
        self.bias = random.uniform(-bound, bound, self.out_channels).astype(dtype) if bias else None

    @property
    def _reaches(self) -> list[int]:
        return [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation)]


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        self.in_channels, self.out_channels, self.padding_mode = in_channels, out_channels, padding_mode
        self._make(
            (out_channels, in_channels), groups, bias, dtype, kernel_size=kernel_size, stride=stride, dilation=dilation
        )
        if padding_mode not in _PADDING_MODES:
            raise InvalidValueError(
                f"padding_mode is one of {list(_PADDING_MODES)}, not {padding_mode!r}", user_source()
            )
        widths = _widths(padding, self._reaches, self.stride)
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in widths)

    def __call__(self, input: Any) -> Any:
        """`input` is `([batch,] in_channels, *spatial)`."""
        x = check_input(f"Conv{self._axes}d", input, self._axes, self.weight.shape[1] * self.groups)
        padding = self.padding
        if self.padding_mode != "zeros":
            widths = [(0, 0)] * (x.ndim - self._axes) + _widths(padding, self._reaches, self.stride)
            x, padding = np.pad(x, widths, _PADDING_MODES[self.padding_mode]), "valid"
        return _conv(self._axes, x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """A convolution along one axis. `weight` is `(out_channels, in_channels // groups, kernel_size)`."""

    _axes = 1


class Conv2d(_Conv):
    """A convolution of images. `weight` is `(out_channels, in_channels // groups, *kernel_size)`.

    >>> Conv2d(3, 8, 3, stride=2, padding=1)(np.ones((5, 3, 32, 32), np.float32)).shape
    (5, 8, 16, 16)
    """

    _axes = 2


class Conv3d(_Conv):
    """A convolution of volumes or videos, which are `([batch,] in_channels, depth, height, width)`."""

    _axes = 3


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        dtype: Any = None,
    ) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self._make(
            (in_channels, out_channels), groups, bias, dtype, kernel_size=kernel_size, stride=stride, dilation=dilation
        )
        self.padding = per_axis("padding", padding, self._axes, 0)
        self.output_padding = per_axis("output_padding", output_padding, self._axes, 0)
        if any(extra >= max(steps) for extra, *steps in zip(self.output_padding, self.stride, self.dilation)):
            raise InvalidValueError("output_padding must be less than the stride or the dilation", user_source())

    def __call__(self, input: Any) -> Any:
        """`input` is `([batch,] in_channels, *spatial)`."""
        x = check_input(name := f"ConvTranspose{self._axes}d", input, self._axes, self.in_channels)
        before = [reach - n for reach, n in zip(self._reaches, self.padding)]
        sizes = zip(x.shape[-self._axes :], self.stride, before, self.padding, self.output_padding)
        counts = [(size - 1) * stride + reach - n + extra + 1 for size, stride, reach, n, extra in sizes]
        w = self.weight.reshape(self.groups, self.in_channels // self.groups, -1, *self.kernel_size).swapaxes(1, 2)
        w = np.flip(w, tuple(range(3, w.ndim)))
        return _apply(name, x, w, self.bias, counts, before=before, spacings=self.stride, dilations=self.dilation)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`. `weight` is `(in_channels, out_channels // groups, kernel_size)`."""

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`, which enlarges. `weight` is `(in_channels, out_channels // groups, *kernel_size)`."""

    _axes = 2
