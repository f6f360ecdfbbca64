"""`scipy.signal`: convolutions, and recursive filters as loops over time."""

import functools
from collections.abc import Sequence

import numpy as np
import scipy.fft

from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import axes_argument, axis_argument, cast, check, copied, lift, result_type
from fusetrace.tracer.numpy.functions.algebra.fft import transform
from fusetrace.tracer.numpy.loops import scan
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Axis, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.scipy.stencils import flipped, padded, sliding_sums

_MODES = ("full", "same", "valid")
_BOUNDARIES = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "wrap",
    "circular": "wrap",
    "symm": "symmetric",
    "symmetric": "symmetric",
}
_MOST_DIRECT = 128  # terms of each sum, past which the FFT is faster
_MOST_DELAYS = 16  # that a filter keeps as separate values


def _pair(in1: ArrayLike, in2: ArrayLike, mode: str) -> tuple[Tracer, Tracer]:
    a, b = lift(in1), lift(in2)
    if a.ndim != b.ndim or mode not in _MODES or 0 in (*a.shape, *b.shape):
        raise ValueError(f"the inputs must have as many axes and not be empty, and the mode must be one of {_MODES}")
    return a, b


def _larger_first(a: Tracer, b: Tracer, axes: Sequence[int]) -> tuple[Tracer, Tracer]:
    for first, second in ((a, b), (b, a)):
        if all(first.shape[axis] >= second.shape[axis] for axis in axes):
            return first, second
    raise ValueError("for 'valid' mode, one must be at least as large as the other in every dimension")


def _direct(
    a: Tracer, b: Tracer, mode: str, boundary: str = "constant", value: ArrayLike = 0, is_late: bool = False
) -> Tracer:
    """The convolution as sums of products. In the mode "same", `is_late` centres an even kernel one element later."""
    dtype = result_type(a, b)
    a, b = _larger_first(a, b, range(a.ndim)) if mode == "valid" else (a, b)
    extras = [int(size) - 1 for size in b.shape]
    widths = [{"full": (n, n), "valid": (0, 0), "same": ((n + 1) // 2, n // 2)}[mode] for n in extras]
    widths = [pair[::-1] if is_late else pair for pair in widths]
    return sliding_sums(padded(cast(a, dtype), widths, boundary, value), cast(flipped(b), dtype))


@implements_scipy("signal.fftconvolve", "signal.oaconvolve")
def _fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Axes | None = None) -> Tracer:
    a, b = _pair(in1, in2, mode)
    a, b = (x if x.dtype.kind in "fc" else cast(x, FLOAT64) for x in (a, b))
    kept, chosen = a.shape, [axis for axis in axes_argument(axes, a.ndim) if 1 not in (a.shape[axis], b.shape[axis])]
    a, b = _larger_first(a, b, chosen) if mode == "valid" else (a, b)
    whole = {axis: int(a.shape[axis] + b.shape[axis] - 1) for axis in chosen}
    is_real = result_type(a, b).kind == "f"
    steps = [
        ("rfft" if is_real and axis == chosen[-1] else "fft", 2 * scipy.fft.next_fast_len((n + 1) // 2, True), axis)
        for axis, n in whole.items()
    ]
    spectra = [functools.reduce(lambda x, step: transform(step[0], x, *step[1:]), steps[::-1], x) for x in (a, b)]
    result = functools.reduce(lambda x, step: transform("i" + step[0], x, *step[1:]), steps, spectra[0] * spectra[1])
    window = []
    for axis in range(a.ndim):
        size = whole.get(axis, result.shape[axis])
        valid = a.shape[axis] - b.shape[axis] + 1 if axis in whole else size
        length = {"full": size, "same": kept[axis], "valid": valid}[mode]
        window.append(slice((size - length) // 2, (size - length) // 2 + length))
    return copied(result[tuple(window)])


@implements_scipy("signal.convolve")
def _convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Tracer:
    (a, b), dtype = _pair(in1, in2, mode), result_type(lift(in1), lift(in2))
    if method not in ("auto", "direct", "fft"):
        raise ValueError("the method must be 'auto', 'direct' or 'fft'")
    is_long = dtype.kind in "fc" and min(int(a.size), int(b.size)) > _MOST_DIRECT
    if method == "fft" or (method == "auto" and is_long):
        result = _fftconvolve(a, b, mode)
        return cast(result if dtype.kind in "fc" else tnp.rint(result), dtype)
    return _direct(b, a, mode) if mode == "full" and int(b.size) > int(a.size) else _direct(a, b, mode)


@implements_scipy("signal.correlate")
def _correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Tracer:
    return _convolve(in1, flipped(lift(in2)).conj(), mode, method)


def _in_two_axes(a: Tracer, b: Tracer, mode: str, boundary: str, fillvalue: ArrayLike, is_late: bool) -> Tracer:
    if a.ndim != 2 or boundary not in _BOUNDARIES:
        raise ValueError("the inputs must have two axes, and the boundary must be 'fill', 'wrap' or 'symm'")
    return _direct(a, b, mode, _BOUNDARIES[boundary], fillvalue, is_late)


@implements_scipy("signal.convolve2d")
def _convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: ArrayLike = 0
) -> Tracer:
    return _in_two_axes(*_pair(in1, in2, mode), mode, boundary, fillvalue, is_late=False)


@implements_scipy("signal.correlate2d")
def _correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: ArrayLike = 0
) -> Tracer:
    a, b = _pair(in1, in2, mode)
    return _in_two_axes(a, flipped(b).conj(), mode, boundary, fillvalue, is_late=True)


def _step(b: Tracer, a: Tracer, delays: Sequence[Tracer], x: Tracer) -> tuple[list[Tracer], Tracer]:
    """One sample of a filter in the transposed direct form II."""
    y = delays[0] + b[0] * x
    return [*[z + x * b[k] - y * a[k] for k, z in enumerate(delays[1:], 1)], x * b[len(delays)] - y * a[len(delays)]], y


def _long_step(b: Tracer, a: Tracer, delays: Tracer, x: Tracer) -> tuple[Tracer, Tracer]:
    """The same, with the delays along a last axis."""
    y = delays[..., 0] + b[0] * x
    shifted = padded(delays[..., 1:], [*[(0, 0)] * x.ndim, (0, 1)], "constant")
    return shifted + x[..., None] * b[1:] - y[..., None] * a[1:], y


def _filter_dtype(*xs: ArrayLike | None) -> np.dtype[np.generic]:
    dtype = result_type(*[lift(x) for x in xs if x is not None])
    return dtype if dtype.kind in "fc" else FLOAT64


@implements_scipy("signal.lfilter")
def _lfilter(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: Axis = -1, zi: ArrayLike | None = None
) -> Tracer | tuple[Tracer, Tracer]:
    dtype = _filter_dtype(b, a, x, zi)
    b, a, x = tnp.atleast_1d(cast(b, dtype)), tnp.atleast_1d(cast(a, dtype)), cast(x, dtype)
    if b.ndim != 1 or a.ndim != 1 or 0 in (b.size, a.size, x.ndim):
        raise ValueError("b and a must be vectors that are not empty, and x must have an axis")
    is_recursive, count, axis = len(a) > 1, max(len(a), len(b)) - 1, axis_argument(axis, x.ndim)
    if is_recursive:
        check(a[0] != 0, ValueError, "the coefficient a[0] must not be 0")
    b, a = (padded(c / a[0], [(0, count + 1 - len(c))], "constant") for c in (b, a))
    x = tnp.moveaxis(x, axis, -1)
    start = tnp.zeros_like(x, shape=(*x.shape[:-1], count))
    if zi is not None:
        given = tnp.moveaxis(cast(zi, dtype), axis, -1) if lift(zi).ndim == x.ndim else None
        if given is None or given.shape[-1] != count:
            raise ValueError(f"zi must have the axes of x, with {count} elements along the one that is filtered")
        start = tnp.broadcast_to(given, start.shape)
    if not is_recursive:
        whole = _direct(x, b.reshape(*[1] * (x.ndim - 1), -1), "full")
        whole = whole if zi is None else tnp.concatenate([whole[..., :count] + start, whole[..., count:]], -1)
        y, end = whole[..., : x.shape[-1]], whole[..., x.shape[-1] :]
    else:
        samples, taps = [tnp.moveaxis(x, -1, 0)], (b, a)
        if count > _MOST_DELAYS:
            end, y = scan(lambda z, now: _long_step(*taps, z, now[0]), copied(start), samples, "lfilter")
        else:
            delays, y = scan(
                lambda z, now: _step(*taps, z, now[0]), [start[..., k] + 0 for k in range(count)], samples, "lfilter"
            )
            end = tnp.stack(delays, -1)
        y = tnp.moveaxis(y, 0, -1)
    y, end = (copied(tnp.moveaxis(result, -1, axis)) for result in (y, end))
    return y if zi is None else (y, end)


@implements_scipy("signal.sosfilt")
def _sosfilt(
    sos: ArrayLike, x: ArrayLike, axis: Axis = -1, zi: ArrayLike | None = None
) -> Tracer | tuple[Tracer, Tracer]:
    dtype = _filter_dtype(sos, x, zi)
    sections, x = tnp.atleast_2d(cast(sos, dtype)), cast(x, dtype)
    if sections.ndim != 2 or sections.shape[1] != 6 or not x.ndim:
        raise ValueError("sos must have the shape (n_sections, 6), and x must have an axis")
    check((sections[:, 3] == 1).all(), ValueError, "sos[:, 3] should be all ones")
    axis = axis_argument(axis, x.ndim)
    shape = (len(sections), *x.shape[:axis], 2, *x.shape[axis + 1 :])
    if zi is not None and lift(zi).shape != shape:
        raise ValueError(f"zi must have the shape {shape}")
    start = tnp.moveaxis(tnp.zeros_like(x, shape=shape) if zi is None else cast(zi, dtype), axis + 1, 1)

    def step(delays: list[list[Tracer]], now: list[Tracer]) -> tuple[list[list[Tracer]], Tracer]:
        (y,), following = now, []
        for n, own in enumerate(delays):
            own, y = _step(sections[n, :3], sections[n, 3:], own, y)
            following.append(own)
        return following, y

    delays = [[start[n, k] + 0 for k in (0, 1)] for n in range(len(sections))]
    delays, y = scan(step, delays, [tnp.moveaxis(x, axis, 0)], "sosfilt")
    y = copied(tnp.moveaxis(y, 0, axis))
    return y if zi is None else (y, tnp.stack([tnp.stack(own, axis) for own in delays]))
