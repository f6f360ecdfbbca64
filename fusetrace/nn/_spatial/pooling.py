"""Pooling layers. Each reduces a view of windows, which is never stored."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusetrace._transforms.custom import custom_function
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.types import is_float
from fusetrace.nn._module import Module
from fusetrace.nn._precision import mean_of, narrowed, widened
from fusetrace.nn._spatial.arguments import Sizes, check_counts, check_input, per_axis
from fusetrace.tracer.sources import user_source


@custom_function
def _greatest(x: Any, *, axes: int) -> Any:
    """The maximum over the last `axes`."""
    return x.max(tuple(range(-axes, 0)))


@_greatest.jvp
def _of_the_first(x: Any, tangent: Any, *, axes: int) -> Any:
    """As in PyTorch, of several equal maximums the first has the whole derivative."""
    last, count = tuple(range(-axes, 0)), np.prod(x.shape[-axes:])
    order = np.arange(count, dtype=np.int32).reshape(x.shape[-axes:])
    is_greatest = (x == x.max(last, keepdims=True)) | (x != x)
    first = np.where(is_greatest, order, np.iinfo(np.int32).max).min(last, keepdims=True)
    return np.where(order == first, tangent, 0).sum(last)


class _Pool(Module):
    _axes: ClassVar[int]

    def _make(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> None:
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = self.kernel_size if stride is None else per_axis("stride", stride, self._axes)
        self.padding = per_axis("padding", padding, self._axes, 0)
        self.dilation, self.ceil_mode = per_axis("dilation", dilation, self._axes), ceil_mode
        if any(2 * n > size for n, size in zip(self.padding, self.kernel_size)):
            raise InvalidValueError("padding must be at most half of kernel_size", user_source())

    def _geometry(self, x: Any) -> Iterator[tuple[Any, int, Any]]:
        """For each axis, the number of windows, the length that each covers, and how far the last passes the end."""
        for size, length, stride, n, dilation in zip(
            x.shape[-self._axes :], self.kernel_size, self.stride, self.padding, self.dilation
        ):
            span = (length - 1) * dilation + 1
            count = (size + 2 * n - span + (stride - 1) * self.ceil_mode) // stride + 1
            count = count - 1 if self.ceil_mode and (count - 1) * stride >= size + n else count
            yield count, span, max((count - 1) * stride + span - size - n, n) if self.ceil_mode else n

    def _windows(self, x: Any, fill: Any) -> Any:
        """`x` padded with `fill`, with the elements of each window along new last axes."""
        counts, spans, beyond = zip(*self._geometry(x))
        check_counts(type(self).__name__, x, counts)
        if any(self.padding) or any(beyond):
            x = np.pad(x, [(0, 0)] * (x.ndim - self._axes) + list(zip(self.padding, beyond)), constant_values=fill)
        view: Any = sliding_window_view(x, spans, tuple(range(-self._axes, 0)))
        return view[(..., *[slice(None, None, step) for step in (*self.stride, *self.dilation)])]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._make(kernel_size, stride, padding, dilation, ceil_mode)

    def __call__(self, input: Any) -> Any:
        """`input` is `([batch,] channels, *spatial)`."""
        x = check_input(type(self).__name__, input, self._axes)
        lowest = -np.inf if is_float(x.dtype) else 0 if x.dtype.kind == "b" else np.iinfo(x.dtype).min
        return _greatest(self._windows(x, lowest), axes=self._axes)


class MaxPool1d(_MaxPool):
    """The greatest element of each window along one axis."""

    _axes = 1


class MaxPool2d(_MaxPool):
    """The greatest element of each window of an image.

    >>> MaxPool2d(2)(np.arange(8.0).reshape(1, 2, 4))
    array([[[5., 7.]]])
    """

    _axes = 2


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self._make(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad

    def __call__(self, input: Any) -> Any:
        """`input` is `([batch,] channels, *spatial)`."""
        x = check_input(type(self).__name__, input, self._axes)
        total, divisor = self._windows(widened(x), 0).sum(tuple(range(-self._axes, 0))), np.ones((), np.int64)
        for (count, span, _), size, stride, n in zip(
            self._geometry(x), x.shape[-self._axes :], self.stride, self.padding
        ):
            starts, margin = np.arange(count) * stride - n, n * self.count_include_pad
            divisor = divisor[..., None] * (np.minimum(starts + span, size + margin) - np.maximum(starts, -margin))
        return narrowed(total / divisor.astype(total.dtype), x)


class AvgPool1d(_AvgPool):
    """The mean of each window along one axis."""

    _axes = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of an image."""

    _axes = 2


class _AdaptivePool(Module):
    _axes: ClassVar[int]

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        sizes = tuple(output_size) if isinstance(output_size, Iterable) else (output_size,) * self._axes
        per_axis("output_size", [1 if n is None else n for n in sizes], self._axes)
        self.output_size = sizes

    def __call__(self, input: Any) -> Any:
        """`input` is `([batch,] channels, *spatial)`. An output size of None keeps that of the input."""
        x = check_input(type(self).__name__, input, self._axes)
        check_counts(type(self).__name__, x, [1] * self._axes)
        # From the last axis, so that the first maximum of all is the first in C order.
        for axis, count in zip(range(-1, -self._axes - 1, -1), reversed(self.output_size)):
            x = x if count is None else np.moveaxis(self._along_last(np.moveaxis(x, axis, -1), count), -1, axis)
        return x

    def _along_last(self, x: Any, count: int) -> Any:
        size = x.shape[-1]
        if size % count == 0:
            return self._reduce(x.reshape(*x.shape[:-1], count, size // count))
        bins = [x[..., n * size // count : -(-(n + 1) * size // count)] for n in range(count)]
        return np.stack(list(map(self._reduce, bins)), -1)

    def _reduce(self, x: Any) -> Any:
        return mean_of(x, -1)


class AdaptiveAvgPool1d(_AdaptivePool):
    """The means of `output_size` bins that cover one axis."""

    _axes = 1


class AdaptiveAvgPool2d(_AdaptivePool):
    """The means of a grid of bins that cover an image. `AdaptiveAvgPool2d(1)` is the mean of each channel."""

    _axes = 2


class AdaptiveMaxPool1d(_AdaptivePool):
    """The maximums of `output_size` bins that cover one axis."""

    _axes = 1

    def _reduce(self, x: Any) -> Any:
        return _greatest(x, axes=1)


class AdaptiveMaxPool2d(AdaptiveMaxPool1d):
    """The maximums of a grid of bins that cover an image."""

    _axes = 2
