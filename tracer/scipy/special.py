"""The functions of `scipy.special` that are written in Python around its ufuncs, which need no rules."""

import math

import numpy as np
import scipy.special

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import INT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import (
    axes_argument,
    cast,
    check,
    each,
    iota,
    lift,
    only,
    plain,
    real_only,
    result_type,
)
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Ufunc, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.scipy.validation import in_double


class _Ufuncs:
    """SciPy's ufuncs, typed for traced arguments as `tnp` is."""

    def __getattr__(self, name: str) -> Ufunc:
        ufunc: Ufunc = getattr(scipy.special._ufuncs, name)
        return ufunc


ufuncs = _Ufuncs()


@implements_scipy("special.logsumexp")
def _logsumexp(
    a: ArrayLike,
    axis: Axes | None = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Tracer | tuple[Tracer, Tracer]:
    dtype = result_type(a, 1.0, *([] if b is None else [b]))
    x, weights = tnp.broadcast_arrays(tnp.atleast_1d(cast(a, dtype)), cast(1 if b is None else b, dtype))
    real_only(x)
    axes = axes_argument(axis, x.ndim)
    counted = x if b is None else tnp.where(weights == 0, -np.inf, x)
    top = each(elementwise.stop_gradient, counted).max(axes, keepdims=True, initial=-np.inf)
    terms = tnp.exp(x - tnp.where(tnp.isfinite(top), top, 0))
    terms = terms if b is None else tnp.where((weights == 0) & ~tnp.isfinite(terms), 0, weights * terms)
    total = terms.sum(axes, keepdims=True)
    # The largest terms are kept apart, so that a small rest is not rounded away against them.
    major, minor = (
        tnp.where((counted == top) == is_top, terms, 0).sum(axes, keepdims=True) for is_top in (True, False)
    )
    logarithm = tnp.log(abs(total) if plain(return_sign) else total)
    is_close = tnp.isfinite(logarithm) & (abs(minor) < 0.5 * abs(major))
    precise = tnp.where(is_close, tnp.log(abs(major)) + tnp.log1p(minor / major), logarithm)
    result, sign = each(elementwise.graft, precise, logarithm) + tnp.where(tnp.isfinite(top), top, 0), tnp.sign(total)
    result, sign = (y if plain(keepdims) else y.squeeze(axes)[()] for y in (result, sign))
    return (result, sign) if plain(return_sign) else result


@implements_scipy("special.polygamma")
def _polygamma(n: ArrayLike, x: ArrayLike) -> Tracer:
    order, x = in_double(n), lift(x)
    higher = (-1.0) ** (order + 1) * ufuncs.gamma(order + 1) * ufuncs._zeta(order + 1, x)
    return tnp.where(order == 0, ufuncs.psi(x), higher)


@implements_scipy("special.multigammaln")
def _multigammaln(a: ArrayLike, d: int) -> Tracer:
    a, size = in_double(a), int(plain(d))
    if size != plain(d):
        raise ValueError("d should be a positive integer (dimension)")
    check(~(a <= 0.5 * (size - 1)).any(), ValueError, "condition a > 0.5 * (d - 1) not met")
    return size * (size - 1) * 0.25 * math.log(math.pi) + ufuncs.gammaln(a[..., None] - 0.5 * iota(size)).sum(-1)


@implements_scipy("special.factorial")
def _factorial(n: ArrayLike, exact: bool = False, extend: str = "zero") -> Tracer:
    only("exact", exact, [False])
    only("extend", extend, ["zero"])
    real_only(n := in_double(n))
    return tnp.where(n < 0, 0, ufuncs.gamma(n + 1))[()]


@implements_scipy("special.comb")
def _comb(N: ArrayLike, k: ArrayLike, *, exact: bool = False, repetition: bool = False) -> Tracer:
    only("exact", exact, [False])
    only("repetition", repetition, [False])
    N, k = lift(N), lift(k)
    return tnp.where((k <= N) & (N >= 0) & (k >= 0), ufuncs.binom(N, k), 0)[()]


def _spherical(kind: str, parity: int) -> None:
    """`parity` is the power of -1 that a negative argument adds to `(-1) ** n`."""

    def rule(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Tracer:
        real_only(x := in_double(z))
        order, is_slope = cast(n, INT64), bool(plain(derivative))
        value = getattr(ufuncs, f"_spherical_{kind}{'_d' if is_slope else ''}")(order, tnp.where(x < 0, -x, x))
        return tnp.where((x < 0) & ((order + parity + is_slope) % 2 == 1), -value, value)[()]

    implements_scipy(f"special.spherical_{kind}")(rule)


for _kind, _parity in (("jn", 0), ("yn", 1), ("in", 0)):
    _spherical(_kind, _parity)
