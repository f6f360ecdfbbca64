"""`scipy.ndimage`: the linear filters. As in SciPy, each pass adds up in double precision, and then rounds."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import axes_argument, axis_argument, cast, lift, plain
from fusetrace.tracer.numpy.dispatch import UnsupportedError, has_tracers
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Axis, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.scipy import resampling
from fusetrace.tracer.scipy.stencils import Output, flipped, output_dtype, padded, padding_of, sliding_sums, stored
from fusetrace.tracer.scipy.validation import in_double

__all__ = ["resampling"]  # importing it registers its rules

T = TypeVar("T")
Modes: TypeAlias = str | Sequence[str]
Integers: TypeAlias = int | Sequence[int]
_LEAST_SIGMA = 1e-15  # up to this, SciPy leaves an axis as it is


def _for_each(axes: Sequence[int], value: T | Sequence[T]) -> list[T]:
    """An argument that may be given once, or for each of the `axes`."""
    given = plain(value)
    is_one = isinstance(given, str) or not np.iterable(given)
    values: list[T] = [given] * len(axes) if is_one else list(given)
    if len(values) != len(axes):
        raise ValueError("a sequence argument must have an element for each axis")
    return values


def _filtered(
    x: Tracer,
    weights: ArrayLike,
    axes: Sequence[int],
    origins: Sequence[int],
    mode: str,
    cval: ArrayLike,
    is_flipped: bool,
    skips_zeros: bool = False,
) -> Tracer:
    """The correlation with `weights`, or if those are `is_flipped`, the convolution."""
    taps = in_double(weights)
    if taps.ndim != len(axes) or 0 in taps.shape:
        raise ValueError(f"weights of shape {taps.shape} do not fit {len(axes)} axes")
    widths, shape = [(0, 0)] * x.ndim, [1] * x.ndim
    for axis, side, origin in zip(axes, map(int, taps.shape), origins):
        before = (side - 1) // 2 - origin if is_flipped else side // 2 + origin
        if not 0 <= before < side:
            raise ValueError("the origin must lie within the weights")
        widths[axis], shape[axis] = (before, side - 1 - before), side
    taps = flipped(taps) if is_flipped else taps.conj()
    taps, x = taps.reshape(shape), in_double(x)
    x = padded(cast(x, np.result_type(x.dtype, taps.dtype)), widths, padding_of(mode), cval)
    return sliding_sums(x, taps, skips_zeros)


def _in_passes(x: Tracer, output: Output, passes: Sequence[Callable[[Tracer], Tracer]]) -> Tracer:
    dtype = output_dtype(output, x)
    return stored(functools.reduce(lambda y, run: cast(run(y), dtype), passes, x), dtype, output)


def _register_weighted(name: str, is_flipped: bool) -> None:
    def finish(result: Tracer, x: Tracer, output: Output) -> Tracer:
        return stored(result, output_dtype(output, x, result.dtype.kind == "c"), output)

    @implements_scipy(f"ndimage.{name}")
    def along_several(
        input: ArrayLike,
        weights: ArrayLike,
        output: Output = None,
        mode: str = "reflect",
        cval: ArrayLike = 0.0,
        origin: Integers = 0,
        *,
        axes: Axes | None = None,
    ) -> Tracer:
        x = lift(input)
        chosen = axes_argument(axes, x.ndim)
        if list(chosen) != sorted(chosen):
            raise UnsupportedError("with axes that are not in order")
        result = _filtered(x, weights, chosen, _for_each(chosen, origin), mode, cval, is_flipped, skips_zeros=True)
        return finish(result, x, output)

    @implements_scipy(f"ndimage.{name}1d")
    def along_one(
        input: ArrayLike,
        weights: ArrayLike,
        axis: Axis = -1,
        output: Output = None,
        mode: str = "reflect",
        cval: ArrayLike = 0.0,
        origin: int = 0,
    ) -> Tracer:
        x = lift(input)
        return finish(
            _filtered(x, weights, [axis_argument(axis, x.ndim)], [plain(origin)], mode, cval, is_flipped), x, output
        )


_register_weighted("correlate", is_flipped=False)
_register_weighted("convolve", is_flipped=True)


def _pass(weights: ArrayLike, axis: int, mode: str, cval: ArrayLike, origin: int = 0) -> Callable[[Tracer], Tracer]:
    return lambda x: _filtered(x, weights, [axis], [origin], mode, cval, is_flipped=False)


def _gaussian(sigma: ArrayLike, order: int, truncate: float, radius: int | None) -> Tracer:
    """The weights for a correlation. With a `radius`, `sigma` may be traced."""
    radius = int(plain(truncate) * float(plain(sigma)) + 0.5) if radius is None else radius
    if order < 0 or radius < 0:
        raise ValueError("the order and the radius must not be negative")
    width = in_double(sigma)
    u = lift(np.arange(-radius, radius + 1)) / width
    bell, lower, hermite = tnp.exp(-0.5 * u * u), u * 0, u * 0 + 1
    for n in range(order):
        lower, hermite = hermite, u * hermite - n * lower
    return bell / bell.sum() * hermite / width**order


@implements_scipy("ndimage.gaussian_filter1d")
def _gaussian_filter1d(
    input: ArrayLike,
    sigma: ArrayLike,
    axis: Axis = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Tracer:
    x, weights = lift(input), _gaussian(sigma, plain(order), truncate, plain(radius))
    return _in_passes(x, output, [_pass(weights, axis_argument(axis, x.ndim), mode, cval)])


@implements_scipy("ndimage.gaussian_filter")
def _gaussian_filter(
    input: ArrayLike,
    sigma: ArrayLike,
    order: Integers = 0,
    output: Output = None,
    mode: Modes = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: Integers | None = None,
    axes: Axes | None = None,
) -> Tracer:
    x, passes = lift(input), []
    chosen = axes_argument(axes, x.ndim)
    sigmas = list(tnp.broadcast_to(lift(sigma), len(chosen)))
    radii: list[int | None] = _for_each(chosen, radius)
    modes: list[str] = _for_each(chosen, mode)
    orders: list[int] = _for_each(chosen, order)
    for axis, width, own_order, own_mode, own_radius in zip(chosen, sigmas, orders, modes, radii):
        is_traced = own_radius is not None and has_tracers(sigma)
        if is_traced or plain(width) > _LEAST_SIGMA:
            blur = _pass(_gaussian(width, own_order, truncate, own_radius), axis, own_mode, cval)
            passes.append(_only_if(width > _LEAST_SIGMA, blur) if is_traced else blur)
    return _in_passes(x, output, passes)


def _only_if(condition: Tracer, run: Callable[[Tracer], Tracer]) -> Callable[[Tracer], Tracer]:
    return lambda x: tnp.where(condition, run(x), x)


def _mean(size: int, axis: int, mode: str, cval: ArrayLike, origin: int) -> Callable[[Tracer], Tracer]:
    return lambda x: _pass(np.ones(size), axis, mode, cval, origin)(x) / size


@implements_scipy("ndimage.uniform_filter1d")
def _uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: Axis = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Tracer:
    x = lift(input)
    return _in_passes(x, output, [_mean(plain(size), axis_argument(axis, x.ndim), mode, cval, plain(origin))])


@implements_scipy("ndimage.uniform_filter")
def _uniform_filter(
    input: ArrayLike,
    size: Integers = 3,
    output: Output = None,
    mode: Modes = "reflect",
    cval: ArrayLike = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes | None = None,
) -> Tracer:
    x = lift(input)
    chosen = axes_argument(axes, x.ndim)
    modes: list[str] = _for_each(chosen, mode)
    sizes: list[int] = _for_each(chosen, size)
    origins: list[int] = _for_each(chosen, origin)
    return _in_passes(
        x, output, [_mean(n, a, m, cval, o) for n, a, m, o in zip(sizes, chosen, modes, origins) if n > 1]
    )


def _register_edges(name: str, smoothing: list[int]) -> None:
    @implements_scipy(f"ndimage.{name}")
    def rule(
        input: ArrayLike, axis: Axis = -1, output: Output = None, mode: Modes = "reflect", cval: ArrayLike = 0.0
    ) -> Tracer:
        x = lift(input)
        across = axis_argument(axis, x.ndim)
        modes: list[str] = _for_each(range(x.ndim), mode)
        others = [_pass(smoothing, other, modes[other], cval) for other in range(x.ndim) if other != across]
        return _in_passes(x, output, [_pass([-1, 0, 1], across, modes[across], cval), *others])


_register_edges("sobel", [1, 2, 1])
_register_edges("prewitt", [1, 1, 1])


@implements_scipy("ndimage.laplace")
def _laplace(
    input: ArrayLike, output: Output = None, mode: Modes = "reflect", cval: ArrayLike = 0.0, *, axes: Axes | None = None
) -> Tracer:
    x = lift(input)
    chosen, dtype = axes_argument(axes, x.ndim), output_dtype(output, x)
    modes: list[str] = _for_each(chosen, mode)
    terms = [cast(_pass([1, -2, 1], axis, own, cval)(x), dtype) for axis, own in zip(chosen, modes)]
    return stored(functools.reduce(operator.add, terms) if terms else x, dtype, output)


def _register_gaussian_derivatives(name: str, order: int) -> None:
    @implements_scipy(f"ndimage.{name}")
    def rule(
        input: ArrayLike,
        sigma: ArrayLike,
        output: Output = None,
        mode: Modes = "reflect",
        cval: ArrayLike = 0.0,
        *,
        axes: Axes | None = None,
        truncate: float = 4.0,
        radius: Integers | None = None,
    ) -> Tracer:
        x, terms = lift(input), []
        chosen, dtype = axes_argument(axes, x.ndim), output_dtype(output, x)
        modes: list[str] = _for_each(chosen, mode)
        # SciPy blurs along every axis and gives them the sigmas in their own order, except in a Laplacian of a few.
        blurred = chosen if order == 2 and len(chosen) < x.ndim else range(x.ndim)
        for axis, own in zip(chosen, modes):
            orders = [order * (other == axis) for other in blurred]
            terms.append(_gaussian_filter(x, sigma, orders, dtype, own, cval, truncate, radius=radius, axes=blurred))
        total = functools.reduce(operator.add, terms if order == 2 else [y * y for y in terms])
        return stored(total if order == 2 else tnp.sqrt(total), dtype, output)


_register_gaussian_derivatives("gaussian_laplace", 2)
_register_gaussian_derivatives("gaussian_gradient_magnitude", 1)
