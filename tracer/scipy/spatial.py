"""`scipy.spatial.distance`. A metric takes two arrays of points that broadcast, with the coordinates last."""

import math
from collections.abc import Callable

import numpy as np

from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, check, deliver, iota, lift, plain, real_only
from fusetrace.tracer.numpy.dispatch import UnsupportedError
from fusetrace.tracer.numpy.typed import ArrayLike, Out, tnp
from fusetrace.tracer.routing import implements_scipy
from fusetrace.tracer.sizes import same_size


def _total(terms: Tracer, w: ArrayLike | None) -> Tracer:
    if w is None:
        return terms.sum(-1)
    weights = cast(w, FLOAT64)
    if weights.shape != terms.shape[-1:]:
        raise ValueError("there must be a weight for each coordinate")
    check(~(weights < 0).any(), ValueError, "the weights must not be negative")
    return (terms * weights).sum(-1)


def _sqeuclidean(u: Tracer, v: Tracer, w: ArrayLike | None = None) -> Tracer:
    return _total((u - v) ** 2, w)


def _minkowski(u: Tracer, v: Tracer, p: float = 2, w: ArrayLike | None = None) -> Tracer:
    if (p := plain(p)) == np.inf:
        gaps = abs(u - v)  # SciPy passes over a NaN here
        return tnp.where((gaps > 0) & (w is None or lift(w) > 0), gaps, 0).max(-1, initial=0)
    if not p > 0:
        raise ValueError("p must be greater than 0")
    return tnp.sqrt(_sqeuclidean(u, v, w)) if p == 2 else _total(abs(u - v) ** p, w) ** (1 / p)


def _cosine(u: Tracer, v: Tracer, w: ArrayLike | None = None) -> Tracer:
    return tnp.clip(1 - _total(u * v, w) / (tnp.sqrt(_total(u * u, w)) * tnp.sqrt(_total(v * v, w))), 0, 2)


def _mean(x: Tracer, w: ArrayLike | None) -> Tracer:
    return _total(x, w) / (x.shape[-1] if w is None else cast(w, FLOAT64).sum())


def _canberra(u: Tracer, v: Tracer, w: ArrayLike | None = None) -> Tracer:
    size = abs(u) + abs(v)
    return _total(abs(u - v) / tnp.where(size == 0, 1, size), w)


def _mahalanobis(u: Tracer, v: Tracer, VI: ArrayLike) -> Tracer:
    return tnp.sqrt(((u - v) @ cast(VI, FLOAT64) * (u - v)).sum(-1))


METRICS: dict[str, Callable[..., Tracer]] = {
    "euclidean": lambda u, v, w=None: _minkowski(u, v, 2, w),
    "sqeuclidean": _sqeuclidean,
    "cityblock": lambda u, v, w=None: _total(abs(u - v), w),
    "chebyshev": lambda u, v, w=None: _minkowski(u, v, np.inf, w),
    "minkowski": _minkowski,
    "cosine": _cosine,
    "correlation": lambda u, v, w=None: _cosine(u - _mean(u, w)[..., None], v - _mean(v, w)[..., None], w),
    "hamming": lambda u, v, w=None: _mean(cast(u != v, FLOAT64), w),
    "canberra": _canberra,
    "braycurtis": lambda u, v, w=None: _total(abs(u - v), w) / _total(abs(u + v), w),
    "seuclidean": lambda u, v, V: tnp.sqrt(((u - v) ** 2 / cast(V, FLOAT64)).sum(-1)),
    "mahalanobis": _mahalanobis,
}


def _points(x: ArrayLike) -> Tracer:
    real_only(x := lift(x))
    if x.ndim != 2:
        raise ValueError("the points must be the rows of a 2-dimensional array")
    return cast(x, FLOAT64)


def _distances(metric: object, u: Tracer, v: Tracer, every: list[Tracer], options: dict[str, ArrayLike]) -> Tracer:
    """Two metrics take their scales from `every` point, unless they are given."""
    if not isinstance(metric, str) or metric not in METRICS:
        raise UnsupportedError(f"with the metric {metric!r}")
    if metric == "seuclidean" and options.get("V") is None:
        options["V"] = tnp.concatenate(every).var(0, ddof=1)
    if metric == "mahalanobis" and options.get("VI") is None:
        centred = (points := tnp.concatenate(every)) - points.mean(0)
        options["VI"] = tnp.linalg.inv(centred.T @ centred / (points.shape[0] - 1))
    return METRICS[metric](u, v, **options)


@implements_scipy("spatial.distance.cdist")
def _cdist(XA: ArrayLike, XB: ArrayLike, metric: str = "euclidean", *, out: Out = None, **kwargs: ArrayLike) -> Tracer:
    a, b = _points(XA), _points(XB)
    if not same_size(a.shape[1], b.shape[1]):
        raise ValueError("XA and XB must have the same number of columns")
    return deliver(_distances(metric, a[:, None], b, [a, b], kwargs), out)


@implements_scipy("spatial.distance.pdist")
def _pdist(X: ArrayLike, metric: str = "euclidean", *, out: Out = None, **kwargs: ArrayLike) -> Tracer:
    x = _points(X)
    first, second = _pairs(len(x))
    return deliver(_distances(metric, x[first], x[second], [x], kwargs), out)


def _pairs(count: int) -> tuple[Tracer, Tracer]:
    """`np.triu_indices(count, 1)`, in a form that takes no memory. Counted from the end, row `r` has `r + 1` pairs."""
    total = count * (count - 1) // 2
    back = total - 1 - iota(total)
    row = cast((tnp.sqrt(8.0 * back + 1) - 1) / 2, back.dtype)
    return count - 2 - row, count - 1 - (back - row * (row + 1) // 2)


@implements_scipy("spatial.distance.squareform")
def _squareform(X: ArrayLike, force: str = "no", checks: bool = True) -> Tracer:
    x = lift(X)
    if x.ndim not in {"tomatrix": [1], "tovector": [2]}.get(force.lower(), [1, 2]):
        raise ValueError(f"an array of shape {x.shape} is neither form of distances, or not the one that is forced")
    if x.ndim == 2:
        if not same_size(*x.shape):
            raise ValueError("the matrix must be square")
        if plain(checks):
            check(
                (x == x.T).all() & (tnp.diagonal(x) == 0).all(),
                ValueError,
                "the matrix must be symmetric, with a diagonal of 0",
            )
        return x[_pairs(len(x))]
    count = math.ceil(math.sqrt(2 * len(x))) or 1
    if count * (count - 1) != 2 * len(x):
        raise ValueError("the length of the vector must be that of all pairs of some points")
    i, j = iota(count, 0, 2), iota(count, 1, 2)
    low, high = tnp.minimum(i, j), tnp.maximum(i, j)
    with_zero = tnp.concatenate([x, tnp.zeros_like(x, shape=1)])
    return with_zero[tnp.where(i == j, len(x), count * low - low * (low + 1) // 2 + high - low - 1)]
