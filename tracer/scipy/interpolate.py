"""`scipy.interpolate`: evaluating a spline that was built beforehand."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.interpolate

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, check, copied, each, lift, plain
from fusetrace.tracer.numpy.dispatch import HOLDERS, UnsupportedError
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.scipy.validation import field, in_double
from fusetrace.tracer.trees.containers import INSTANCES

HOLDERS.extend([scipy.interpolate.PPoly, scipy.interpolate.BSpline, scipy.interpolate.interp1d])


def _interval(knots: Tracer, x: Tracer) -> Tracer:
    """The index of the interval between `knots` that each point is in, or of the nearest."""
    return tnp.searchsorted(knots[1:-1], each(elementwise.stop_gradient, x), side="right")


def _widened(x: Tracer, values: Tracer) -> Tracer:
    """`x`, with trailing axes of size 1, so that it broadcasts with the spline's `values` at those points."""
    return x.reshape((*x.shape, *[1] * (values.ndim - x.ndim)))


def _placed(values: Tracer, x: Tracer, axis: int) -> Tracer:
    """`values`, with the axes of the points `x` moved from the front to the place of the interpolated `axis`."""
    return copied(tnp.moveaxis(values, list(range(x.ndim)), list(range(axis, axis + x.ndim))))


def _wrapped(x: Tracer, low: Tracer, high: Tracer, extrapolate: bool | str) -> Tracer:
    return low + (x - low) % (high - low) if extrapolate == "periodic" else x


def _unless_outside(values: Tracer, x: Tracer, low: Tracer, high: Tracer, extrapolate: bool | str) -> Tracer:
    is_known = x == x if extrapolate else (x >= low) & (x <= high)
    return tnp.where(_widened(is_known, values), values, np.nan)


def _order(nu: int) -> int:
    if (order := int(plain(nu))) < 0:
        raise UnsupportedError("with a negative nu")
    return order


@implements_scipy("interpolate.PPoly.__call__")
def _piecewise(self: object, x: ArrayLike, nu: int = 0, extrapolate: bool | str | None = None) -> Tracer:
    if not isinstance(self, scipy.interpolate.PPoly):  # the method is also that of Bernstein's polynomials
        raise UnsupportedError("on a BPoly")
    knots, coefficients, nu = field(self, "x"), field(self, "c"), _order(nu)
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    x, direction = _wrapped(cast(x, FLOAT64), knots[0], knots[-1], extrapolate), tnp.sign(knots[-1] - knots[0])
    piece = _interval(knots * direction, x * direction)
    values = tnp.zeros_like(coefficients[0][piece])
    offset = _widened(x - knots[piece], values)
    for power in reversed(range(nu, len(coefficients))):
        term = coefficients[-1 - power][piece] * math.perm(power, nu)
        values = term if power == len(coefficients) - 1 else values * offset + term
    return _placed(_unless_outside(values, x, knots.min(), knots.max(), extrapolate), x, self.axis)


def _de_boor(knots: Tracer, coefficients: Tracer, degree: int, x: Tracer, nu: int) -> Tracer:
    """Each round blends neighbouring coefficients, or for a derivative takes their slopes."""
    piece = _interval(knots[degree : len(knots) - degree], x)
    points = [coefficients[piece + j] for j in range(degree + 1)]
    for done in range(degree):
        for j in range(degree, done, -1):
            low, high = knots[piece + j], knots[piece + j + degree - done]
            share = _widened(
                (degree - done if done < nu else x - low) / tnp.where(high == low, 1, high - low), points[j]
            )
            change = (points[j] - points[j - 1]) * share
            points[j] = change if done < nu else points[j - 1] + change
    if nu > degree:
        return tnp.zeros_like(points[degree])
    # An end with too many equal knots has a piece of no length, on which SciPy takes every basis function for 0.
    is_empty = _widened(knots[piece + degree] == knots[piece + degree + 1], points[degree])
    return tnp.where(is_empty, 0, points[degree]) if degree else points[degree]


@implements_scipy("interpolate.BSpline.__call__")
def _b_spline(
    self: "scipy.interpolate.BSpline", x: ArrayLike, nu: int = 0, extrapolate: bool | str | None = None
) -> Tracer:
    knots, degree = field(self, "t"), int(plain(self.k))
    low, high, extrapolate = knots[degree], knots[-1 - degree], self.extrapolate if extrapolate is None else extrapolate
    x = _wrapped(cast(x, FLOAT64), low, high, extrapolate)
    values = _de_boor(knots, field(self, "c"), degree, x, _order(nu))
    return _placed(_unless_outside(values, x, low, high, extrapolate), x, self.axis)


@implements_scipy("interpolate.splev")
def _splev(x: ArrayLike, tck: Sequence[ArrayLike], der: int = 0, ext: int = 0) -> Tracer:
    if not isinstance(tck, list | tuple) or lift(tck[1]).ndim != 1:
        raise UnsupportedError("with anything but the tuple of a curve with one coordinate")
    x, knots, degree = cast(x, FLOAT64), cast(tck[0], FLOAT64), int(plain(tck[2]))
    if not 0 <= plain(der) <= degree or plain(ext) not in (0, 1, 2, 3):
        raise ValueError(f"der must be from 0 to {degree}, and ext from 0 to 3")
    low, high = knots[degree], knots[-1 - degree]
    is_outside = (x < low) | (x > high)
    if ext == 2:
        check(~is_outside.any(), ValueError, "Found x value not in the domain")
    values = _de_boor(
        knots, in_double(tck[1]), degree, tnp.clip(x, low, high) if ext == 3 and not der else x, plain(der)
    )
    return copied(tnp.where(is_outside, 0, values) if ext == 1 else values)


@implements_scipy("interpolate.UnivariateSpline.__call__")
def _univariate(
    self: "scipy.interpolate.UnivariateSpline", x: ArrayLike, nu: int = 0, ext: int | str | None = None
) -> Tracer:
    ways: dict[int | str | None, int] = {None: self.ext, "extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}
    return _splev(x, self._eval_args, nu, ways.get(ext, ext))  # type: ignore[arg-type]


@implements_scipy("interpolate.interp1d.__call__")
def _interp1d(self: object, x: ArrayLike) -> Tracer:
    entries = INSTANCES.entries(self)
    kinds = ("linear", "spline", "cubic", "quadratic", "slinear", "zero")
    if not isinstance(self, scipy.interpolate.interp1d) or entries["_kind"] not in kinds:
        raise UnsupportedError("on anything but a linear or spline interp1d")
    knots, x, axis = in_double(entries["x"]), cast(x, FLOAT64), self.axis
    if "_spline" in entries:
        values = _b_spline(entries["_spline"], x).reshape((*x.shape, *entries["_y_extra_shape"]))
    else:
        samples, piece = tnp.moveaxis(in_double(entries["y"]), axis, 0), _interval(knots, x)
        share = _widened((x - knots[piece]) / (knots[piece + 1] - knots[piece]), samples[piece])
        values = samples[piece] + (samples[piece + 1] - samples[piece]) * share
    if self.bounds_error:
        check(
            ~((x < knots[0]) | (x > knots[-1])).any(), ValueError, "A value in x_new is outside the interpolation range"
        )
    elif not entries["_extrapolate"]:
        for is_outside, side in ((x < knots[0], "below"), (x > knots[-1], "above")):
            fill = lift(entries[f"_fill_value_{side}"])
            values = tnp.where(
                _widened(is_outside, values), fill.reshape(() if fill.size == 1 else values.shape[x.ndim :]), values
            )
    return _placed(values, x, axis % lift(entries["y"]).ndim)
