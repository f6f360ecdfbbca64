"""The functions of `np.fft`. Like NumPy's, those of several axes transform one axis after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusetrace.ir.foreign.fft import SWAPPED, FFTParams, fft
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import FLOAT16
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import (
    along,
    axis_argument,
    cast,
    copied,
    deliver,
    lift,
    plain,
    shape_argument,
    size_argument,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, implements
from fusetrace.tracer.numpy.functions.arrays.fitting import fitted
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Axis, Out, SizeLike, tnp
from fusetrace.tracer.sizes import at_least
from fusetrace.tracer.trace import current


def checked_norm(norm: str | None) -> str:
    """`norm`, with None spelt out."""
    if norm not in (None, *SWAPPED):
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return str(norm or "backward")


def transform(
    name: str, a: ArrayLike, n: SizeLike | None = None, axis: Axis = -1, norm: str | None = None, out: Out = None
) -> Tracer:
    """`np.fft.<name>`, for any of the six transforms along one axis. The primitive has all but the Hermitian two."""
    a = lift(a)
    if name == "hfft":
        return transform("irfft", tnp.conjugate(a), n, axis, SWAPPED[checked_norm(norm)], out)
    if name == "ihfft":
        return deliver(tnp.conjugate(transform("rfft", a, n, axis, SWAPPED[checked_norm(norm)])), out)
    if a.dtype == FLOAT16:  # NumPy scales these in float16
        raise UnsupportedError("with float16")
    if name == "rfft" and a.dtype.kind == "c":
        raise TypeError("the input must be real")
    axis, dtype = axis_argument(axis, a.ndim), np.result_type(a.dtype, 1.0 if name == "rfft" else 1j)
    default = 2 * (a.shape[axis] - 1) if name == "irfft" else a.shape[axis]
    size = default if n is None else size_argument(n)
    if not at_least(size, 1):
        raise ValueError(f"Invalid number of FFT data points ({size}) specified.")
    x = fitted(cast(a, dtype), axis, size // 2 + 1 if name == "irfft" else size)
    params = FFTParams(name=name, size=size, axis=axis, norm=checked_norm(norm))
    return deliver(new(current().apply(fft, [x.read()], params)[0], a.is_ordered), out)


def _over_axes(name: str, usual_axes: Sequence[int] | None) -> Callable[..., Tracer]:
    """The rule for `name` along several axes. Of a real transform, only the step along the last axis is real."""
    complex_name = name.replace("r", "")

    def rule(
        a: ArrayLike,
        s: Sequence[SizeLike] | None = None,
        axes: Sequence[Axis] | None = usual_axes,
        norm: str | None = None,
        out: Out = None,
    ) -> Tracer:
        a, axes = lift(a), plain(axes)
        if s is not None and (axes is None or any(n is None for n in s)):
            raise UnsupportedError("with `s` but no `axes`, or with None in `s`, which NumPy has deprecated")
        chosen = [axis_argument(axis, a.ndim) for axis in (range(a.ndim) if axes is None else axes)]
        given = [a.shape[axis] for axis in chosen] if s is None else shape_argument(s)
        if len(given) != len(chosen):
            raise ValueError("Shape and axes have different lengths.")
        steps: list[tuple[str, Size | None, int]] = [
            (complex_name, a.shape[axis] if n == -1 else n, axis) for n, axis in zip(given, chosen)
        ]
        if name != complex_name:
            _, length, axis = steps[-1]
            steps[-1] = name, None if s is None and name == "irfft" else length, axis
        if name != "irfft":  # a real input is transformed first, and a real output last
            steps.reverse()
        for step, length, axis in steps:
            a = transform(step, a, length, axis, norm)
        return deliver(a, out)

    return rule


def _along_one(name: str) -> Callable[..., Tracer]:
    def rule(
        a: ArrayLike, n: SizeLike | None = None, axis: Axis = -1, norm: str | None = None, out: Out = None
    ) -> Tracer:
        return transform(name, a, n, axis, norm, out)

    return rule


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    implements(getattr(np.fft, _name))(_along_one(_name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    implements(getattr(np.fft, f"{_name}2"))(_over_axes(_name, (-2, -1)))
    implements(getattr(np.fft, f"{_name}n"))(_over_axes(_name, None))


def shift(is_inverse: bool, x: ArrayLike, axes: Axes | None = None) -> Tracer:
    """`fftshift`, or its inverse."""
    x, given = lift(x), plain(axes)
    if given is None:
        given = range(x.ndim)
    for entry in given if np.iterable(given) else [given]:  # not `axes_argument`, since an axis may repeat
        axis = axis_argument(entry, x.ndim)
        half = x.shape[axis] // 2
        cut = half if is_inverse else x.shape[axis] - half
        x = tnp.concatenate([x[along(axis, slice(cut, None))], x[along(axis, slice(cut))]], axis)
    return copied(x, x.is_ordered)


implements(np.fft.fftshift)(lambda x, axes=None: shift(False, x, axes))
implements(np.fft.ifftshift)(lambda x, axes=None: shift(True, x, axes))
