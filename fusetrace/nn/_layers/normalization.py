"""Layers that bring their input to a mean of 0 and a variance of 1, over different axes."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fusetrace._transforms.derivatives import stop_gradient
from fusetrace.ir.types import float_limits
from fusetrace.nn import _checks as checks
from fusetrace.nn._declarations import buffer, param
from fusetrace.nn._module import Module
from fusetrace.nn._precision import widened


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The mean and the variance. Two passes stay accurate when the mean is far from 0."""
    mean = widened(x).mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


def _by_channel(values: Any, ndim: int) -> Any:
    """A vector, or None, laid along axis 1."""
    return None if values is None else values.reshape(-1, *[1] * (ndim - 2))


def _rescaled(y: Any, weight: Any, bias: Any, input: Any) -> Any:
    """`y * weight + bias`, where either may be None, in the dtype that `input` would give in place of `y`."""
    dtype = np.result_type(input.dtype, 1.0 if weight is None else weight.dtype)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).astype(dtype, copy=False)


def _trailing_shape(layer: Module, sizes: int | Sequence[int]) -> tuple[int, ...]:
    listed = sizes if isinstance(sizes, Sequence) and sizes else [sizes]
    return tuple(checks.count(layer, "normalized_shape", size) for size in listed)


class LayerNorm(Module):
    """Normalizes over the last axes, whose sizes are `normalized_shape`.

    >>> LayerNorm(2, eps=0)(np.array([3.0, 7.0]))
    array([-1.,  1.])
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.normalized_shape, self.eps = _trailing_shape(self, normalized_shape), float(eps)
        self.weight = param(self.normalized_shape, 1, dtype) if elementwise_affine else None
        self.bias = param(self.normalized_shape, 0, dtype) if elementwise_affine and bias else None

    def __call__(self, input: Any) -> Any:
        x = checks.shaped(self, "input", input, (..., *self.normalized_shape))
        mean, variance = _moments(x, tuple(range(-len(self.normalized_shape), 0)))
        return _rescaled((x - mean) * (1 / np.sqrt(variance + self.eps)), self.weight, self.bias, x)


class RMSNorm(Module):
    """Divides by the root mean square over the last axes. By default `eps` is the spacing of floats at 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.normalized_shape, self.eps = _trailing_shape(self, normalized_shape), None if eps is None else float(eps)
        self.weight = param(self.normalized_shape, 1, dtype) if elementwise_affine else None

    def __call__(self, x: Any) -> Any:
        x = checks.shaped(self, "input", x, (..., *self.normalized_shape))
        power = np.square(widened(x)).mean(tuple(range(-len(self.normalized_shape), 0)), keepdims=True)
        eps = float(float_limits(power.dtype).eps) if self.eps is None else self.eps
        return _rescaled(x * (1 / np.sqrt(power + eps)), self.weight, None, x)


class GroupNorm(Module):
    """Normalizes each example of (batch, channels, ...) over each group of adjacent channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: Any = np.float32,
        bias: bool = True,
    ) -> None:
        self.num_groups = checks.count(self, "num_groups", num_groups)
        self.num_channels, self.eps = checks.count(self, "num_channels", num_channels), float(eps)
        if num_channels % num_groups:
            raise checks.refuse(self, f"cannot split {num_channels} channels into {num_groups} equal groups")
        self.weight = param(num_channels, 1, dtype) if affine else None
        self.bias = param(num_channels, 0, dtype) if affine and bias else None

    def __call__(self, input: Any) -> Any:
        x = checks.shaped(self, "input", input, ("batch", self.num_channels, ...))
        groups = x.reshape(x.shape[0], self.num_groups, self.num_channels // self.num_groups, *x.shape[2:])
        mean, variance = _moments(groups, tuple(range(2, groups.ndim)))
        y = ((groups - mean) * (1 / np.sqrt(variance + self.eps))).reshape(x.shape)
        return _rescaled(y, _by_channel(self.weight, x.ndim), _by_channel(self.bias, x.ndim), x)


class _BatchNorm(Module):
    """Normalizes each channel over all other axes."""

    _layouts: ClassVar[tuple[tuple[str, ...], ...]]  # the axes that may follow the channels

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = np.float32,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps = checks.count(self, "num_features", num_features), float(eps)
        self.momentum = None if momentum is None else checks.fraction(self, "momentum", momentum)
        self.track_running_stats = track_running_stats
        self.weight = param(num_features, 1, dtype) if affine else None
        self.bias = param(num_features, 0, dtype) if affine and bias else None
        self.running_mean: Any = buffer(num_features, 0, dtype) if track_running_stats else None
        self.running_var: Any = buffer(num_features, 1, dtype) if track_running_stats else None
        self.num_batches_tracked: Any = buffer((), 0, np.int64) if track_running_stats else None

    def __call__(self, input: Any) -> Any:
        leading: checks.Pattern = ("batch", self.num_features)
        x = checks.shaped(self, "input", input, *[leading + rest for rest in self._layouts])
        if self.training or self.running_mean is None:
            mean, variance = self._measure(x)
        else:
            mean, variance = (_by_channel(widened(s), x.ndim) for s in (self.running_mean, self.running_var))
        y = (x - mean) * (1 / np.sqrt(variance + self.eps))
        return _rescaled(y, _by_channel(self.weight, x.ndim), _by_channel(self.bias, x.ndim), x)

    def _measure(self, x: Any) -> tuple[Any, Any]:
        """The batch's mean and variance, which the running ones move towards."""
        count = math.prod((x.shape[0], *x.shape[2:]))
        complaint = "needs more than one value for each channel to train. Use a larger batch, or call eval()."
        checks.require(self, np.asarray(count) > 1, ValueError, complaint)
        mean, variance = _moments(x, (0, *range(2, x.ndim)))
        if self.track_running_stats and self.running_mean is not None:
            self.num_batches_tracked += 1
            rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            for running, seen in ((self.running_mean, mean), (self.running_var, variance * (count / (count - 1)))):
                running[...] = (1 - rate) * running + rate * stop_gradient(seen).reshape(-1)
        return mean, variance


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of (batch, channels) or (batch, channels, length).

    Training uses the batch's mean and variance, and moves `running_mean` and `running_var` towards them by
    `momentum`, or with None keeps their average over all batches. After `eval()` the running ones are used.
    """

    _layouts = ((), ("length",))


class BatchNorm2d(_BatchNorm):
    """As `BatchNorm1d`, for (batch, channels, height, width)."""

    _layouts = (("height", "width"),)
