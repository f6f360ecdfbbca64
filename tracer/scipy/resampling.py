"""`scipy.ndimage.map_coordinates`: a B-spline through the samples, evaluated between them."""

import numpy as np

from fusetrace.ir.types import FLOAT64, INT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, iota, lift, plain, real_only
from fusetrace.tracer.numpy.functions.algebra.fft import transform
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.scipy.stencils import Output, folded, output_dtype, padded, padding_of, stored

_MARGIN = 12  # samples that SciPy adds around an input whose border no periodic signal has


def _basis(fraction: Tracer, order: int) -> list[Tracer]:
    """The weights of the `order + 1` samples around a point, by Cox and de Boor's recurrence."""
    weights = [tnp.ones_like(fraction, FLOAT64, shape=fraction.shape)]
    for n in range(1, order + 1):
        rising = [x * (fraction + (n - 1 - k)) / n for k, x in enumerate(weights)]
        falling = [x * ((k + 1) - fraction) / n for k, x in enumerate(weights)]
        weights = [falling[0], *[up + down for up, down in zip(rising, falling[1:])], rising[-1]]
    return weights


def _coefficients(x: Tracer, order: int, padding: str) -> Tracer:
    """The coefficients of the spline through `x`. Padding makes `x` periodic, so a division of spectra finds them."""
    at_samples = _basis(lift(0.5 * (order % 2 == 0)), order)
    for axis in range(x.ndim):
        size = int(x.shape[axis])
        extra = {"wrap": 0, "symmetric": size, "reflect": max(size - 2, 0)}[padding]
        rows = padded(tnp.moveaxis(x, axis, -1), [*[(0, 0)] * (x.ndim - 1), (0, extra)], padding)
        angles = iota((size + extra) // 2 + 1) * (2 * np.pi / (size + extra))
        response = sum(weight * tnp.cos(angles * (k - order // 2)) for k, weight in enumerate(at_samples))
        x = tnp.moveaxis(transform("irfft", transform("rfft", rows) / response, size + extra)[..., :size], -1, axis)
    return x


def _brought_in(point: Tracer, size: int, mode: str) -> Tracer:
    """A coordinate, moved to the place that it stands for."""
    if mode in ("constant", "grid-constant", "grid-wrap", "nearest") or size == 1:
        return point
    if mode == "wrap":  # in which the first sample and the last are one
        return tnp.where(
            point < 0, (size - 1) - (-point) % (size - 1), tnp.where(point > size - 1, point % (size - 1), point)
        )
    edge = 0 if mode == "mirror" else 0.5
    period = 2 * (size - 1 + 2 * edge)
    turned = (point + edge) % period
    return tnp.where((point < 0) | (point > size - 1), tnp.minimum(turned, period - turned) - edge, point)


@implements_scipy("ndimage.map_coordinates")
def _map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
) -> Tracer:
    given, points, order = lift(input), cast(coordinates, FLOAT64), plain(order)
    real_only(given)
    if not 0 <= order <= 5 or points.ndim < 2 or len(points) != given.ndim:
        raise ValueError("the order must be from 0 to 5, and the coordinates need a row for each axis of the input")
    x, padding = cast(given, FLOAT64), "reflect" if mode in ("constant", "wrap") else padding_of(mode)
    if order > 1 and plain(prefilter):
        if padding in ("edge", "constant"):
            x, points = padded(x, [(_MARGIN, _MARGIN)] * x.ndim, padding, cval), points + _MARGIN
        x = _coefficients(x, order, {"edge": "symmetric", "constant": "reflect"}.get(padding, padding))
    if padding == "constant":  # one sample of it stands for all that is outside
        x, points, padding = padded(x, [(1, 1)] * x.ndim, padding, cval), points + 1, "edge"
    taps, weight, is_outside = [], lift(1.0), tnp.isnan(points).any(0)
    for axis, size in enumerate(map(int, x.shape)):
        point = _brought_in(points[axis], size, mode) + 0.5 * (order % 2 == 0)
        start, shape = tnp.floor(point), (*[order + 1 if other == axis else 1 for other in range(x.ndim)], *point.shape)
        offsets = iota(order + 1, 0, 1 + point.ndim) - order // 2
        taps.append(folded(cast(tnp.clip(start, -(2.0**60), 2.0**60), INT64) + offsets, size, padding).reshape(shape))
        weight = weight * tnp.stack(_basis(point - start, order)).reshape(shape)
        is_outside = is_outside | (points[axis] < 0) | (points[axis] > size - 1) if mode == "constant" else is_outside
    result = tnp.where(is_outside, cval, (x[tuple(taps)] * weight).sum(tuple(range(x.ndim))))
    dtype = output_dtype(output, given)
    if dtype.kind in "iu":  # unlike the filters, this rounds away from zero and saturates
        limits = np.iinfo(dtype)
        result = tnp.clip(tnp.trunc(result + tnp.copysign(0.5, result)), float(limits.min), float(limits.max))
    return stored(result, dtype, output)
