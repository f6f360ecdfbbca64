"""The methods of `np.random.Generator` and `RandomState`, with NumPy's numbers.

A location and a scale are applied to a standard draw just as NumPy's C code applies them, so they have derivatives.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple
from typing import cast as assume

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.ir.foreign.generator_states import layout_of, states_of
from fusetrace.ir.sizes import Shape, product
from fusetrace.ir.types import FLOAT32, FLOAT64, INT64, DType, is_supported
from fusetrace.tracer.array import Tracer, wrap_concrete
from fusetrace.tracer.numpy.base import (
    axis_argument,
    broadcast_shapes,
    broadcasts_to,
    cast,
    check,
    copied,
    deliver,
    destination,
    iota,
    length_to_make,
    lift,
    only,
    plain,
    real_only,
    shape_to_make,
    supported,
)
from fusetrace.tracer.numpy.dispatch import UnsupportedError, guarded, has_tracers
from fusetrace.tracer.numpy.functions.algebra.linalg import factorize
from fusetrace.tracer.numpy.members.conversions import as_python
from fusetrace.tracer.numpy.typed import ArrayLike, Axis, DTypeLike, Out, ShapeLike, tnp
from fusetrace.tracer.random.streams import Stream
from fusetrace.tracer.sizes import proves
from fusetrace.tracer.sources import user_source

Method = Callable[..., object]  # takes the `Stream`, and then the arguments of NumPy's method
METHODS: dict[str, Method] = {}  # those of a `Generator`
LEGACY_METHODS: dict[str, Method] = {}


def call_method(stream: Stream, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """`generator.name(*args, **kwargs)`."""
    method = getattr(stream.generator, name)
    is_plain = not has_tracers([*args, *kwargs.values()])
    if is_plain and stream.can_draw_now():
        result = method(*args, **kwargs)
        return wrap_concrete(result) if type(result) is np.ndarray and is_supported(result.dtype) else result
    try:
        if (rule := (LEGACY_METHODS if stream.is_legacy else METHODS).get(name)) is None:
            raise UnsupportedError
        return guarded(f"np.random's {name}", rule, (stream, *args), kwargs)
    except UnsupportedError as error:
        what = f"np.random's {name} {error}".strip()
    raise TracingError(f"fusetrace cannot trace {what}: use other methods, or call it outside.", user_source())


def _method(*names: str, tables: Sequence[dict[str, Method]] = (METHODS, LEGACY_METHODS)) -> Callable[[Method], Method]:
    def register(rule: Method) -> Method:
        for table in tables:
            table.update(dict.fromkeys(names, rule))
        return rule

    return register


def _shape(size: ShapeLike | None, *parameters: Tracer) -> Shape:
    needed = broadcast_shapes(*[x.shape for x in parameters])
    shape = needed if size is None else shape_to_make(size)
    if not broadcasts_to(needed, shape):
        raise ValueError(f"shape mismatch: parameters of shape {needed} do not fit the size {shape}")
    return shape


def _finished(x: Tracer, size: object) -> Tracer:
    """A draw in the form that NumPy returns it: a single number is a Python one, unless a `size` was given."""
    return as_python(lift(x[()])) if size is None and not x.ndim else copied(x)


def _real(x: ArrayLike) -> Tracer:
    real_only(lift(x))
    return cast(x, FLOAT64)


def _count(x: ArrayLike) -> Tracer:
    """NumPy truncates one float, and refuses an array of them."""
    if (x := lift(x)).ndim and not np.can_cast(x.dtype, INT64):
        raise TypeError(f"Cannot cast array data from {x.dtype!r} to dtype('int64') according to the rule 'safe'")
    return cast(x, INT64)


class _Domain(NamedTuple):
    """What NumPy's C code needs of a parameter, and the message if that does not hold."""

    holds: Callable[[Tracer], Tracer]
    message: str


_POSITIVE = _Domain(lambda x: ~(x <= 0), "{0} <= 0")
_NOT_NEGATIVE = _Domain(lambda x: ~tnp.signbit(x) | (x != x), "{0} < 0")
_PROBABILITY = _Domain(lambda x: (x >= 0) & (x <= 1), "{0} < 0, {0} > 1 or {0} is NaN")
_CHANCE = _Domain(lambda x: (x > 0) & (x <= 1), "{0} <= 0, {0} > 1 or {0} is NaN")
_RATE = _Domain(lambda x: (x >= 0) & (x <= 2.0**63 - 10 * 2.0**31.5), "{0} < 0, {0} is NaN or {0} is too large")
_COUNT = _Domain(lambda x: x >= 0, "{0} < 0")
_INTEGERS = {"binomial": ["n"], "hypergeometric": ["ngood", "nbad", "nsample"]}


def _within(domain: _Domain | None, name: str, x: Tracer) -> Tracer:
    if domain:
        check(domain.holds(x).all(), ValueError, domain.message.format(name))
    return x


def _by_numpy(method: str, dtype: DType, defaults: Mapping[str, float] = {}, **domains: _Domain | None) -> None:
    """Register a method that is one draw of NumPy's, with no location or scale for us to apply.

    `domains` names its parameters in order. Where they have a domain, the program checks it and calls NumPy's C code,
    which checks nothing. Where they have None, the program calls the Python method, which has checks of its own.
    """
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = [inspect.Parameter(name, kind, default=defaults.get(name, inspect.Parameter.empty)) for name in domains]
    signature = inspect.Signature([*listed, inspect.Parameter("size", kind, default=None)])

    @_method(method)
    def rule(stream: Stream, /, *args: ArrayLike, **kwargs: ArrayLike) -> Tracer:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        given, size = bound.arguments, bound.arguments["size"]
        numbers = {n: (_count if n in _INTEGERS.get(method, ()) else _real)(given[n]) for n in domains}
        parameters = [_within(domains[name], name, x) for name, x in numbers.items()]
        return _finished(stream.draw(method, parameters, _shape(size, *parameters), dtype), size)


_by_numpy("beta", FLOAT64, a=_POSITIVE, b=_POSITIVE)
_by_numpy("chisquare", FLOAT64, df=_POSITIVE)
_by_numpy("f", FLOAT64, dfnum=_POSITIVE, dfden=_POSITIVE)
_by_numpy("noncentral_chisquare", FLOAT64, df=None, nonc=None)
_by_numpy("noncentral_f", FLOAT64, dfnum=None, dfden=None, nonc=None)
_by_numpy("pareto", FLOAT64, a=_POSITIVE)
_by_numpy("power", FLOAT64, a=None)
_by_numpy("standard_cauchy", FLOAT64)
_by_numpy("standard_t", FLOAT64, df=_POSITIVE)
_by_numpy("triangular", FLOAT64, left=None, mode=None, right=None)
_by_numpy("vonmises", FLOAT64, mu=None, kappa=None)
_by_numpy("wald", FLOAT64, mean=None, scale=None)
_by_numpy("weibull", FLOAT64, a=_NOT_NEGATIVE)
_by_numpy("binomial", INT64, n=_COUNT, p=_PROBABILITY)
_by_numpy("geometric", INT64, p=_CHANCE)
_by_numpy("hypergeometric", INT64, ngood=None, nbad=None, nsample=None)
_by_numpy("logseries", INT64, p=None)
_by_numpy("negative_binomial", INT64, n=None, p=None)
_by_numpy("poisson", INT64, {"lam": 1.0}, lam=_RATE)
_by_numpy("zipf", INT64, a=None)


def _standard(
    stream: Stream,
    name: str,
    parameters: Sequence[Tracer],
    size: ShapeLike | None,
    dtype: DTypeLike,
    out: Out,
    **options: Hashable,
) -> Tracer:
    kind = supported(dtype)
    if stream.is_legacy and (kind != FLOAT64 or out is not None):
        raise TypeError("the method of a RandomState takes no dtype and no out")
    if kind not in (FLOAT32, FLOAT64):
        raise TypeError(f"Unsupported dtype {kind} for {name}")
    if out is not None and not destination(out).is_ordered:
        raise UnsupportedError("with an `out` that is not in C order")
    shape = _shape(size if size is not None or out is None else out.shape, *parameters)
    options |= {} if stream.is_legacy else {"dtype": kind}
    result = stream.draw(name, [cast(x, kind) for x in parameters], shape, kind, options)
    return _finished(result, size) if out is None else deliver(result, out, "no")


@_method("random")
@_method("random_sample", tables=[LEGACY_METHODS])
def _random(stream: Stream, size: ShapeLike | None = None, dtype: DTypeLike = FLOAT64, out: Out = None) -> Tracer:
    return _standard(stream, "random", [], size, dtype, out)


@_method("standard_normal")
def _standard_normal(
    stream: Stream, size: ShapeLike | None = None, dtype: DTypeLike = FLOAT64, out: Out = None
) -> Tracer:
    return _standard(stream, "standard_normal", [], size, dtype, out)


@_method("standard_exponential")
def _standard_exponential(
    stream: Stream, size: ShapeLike | None = None, dtype: DTypeLike = FLOAT64, method: str = "zig", out: Out = None
) -> Tracer:
    return _standard(
        stream, "standard_exponential", [], size, dtype, out, **({} if stream.is_legacy else {"method": method})
    )


@_method("standard_gamma")
def _standard_gamma(
    stream: Stream, shape: ArrayLike, size: ShapeLike | None = None, dtype: DTypeLike = FLOAT64, out: Out = None
) -> Tracer:
    return _standard(stream, "standard_gamma", [_within(_NOT_NEGATIVE, "shape", _real(shape))], size, dtype, out)


LEGACY_METHODS["rand"] = lambda stream, *shape: _random(stream, shape or None)
LEGACY_METHODS["randn"] = lambda stream, *shape: _standard_normal(stream, shape or None)


def _scaled(
    stream: Stream,
    name: str,
    standard: Sequence[ArrayLike],
    loc: ArrayLike | None,
    scale: ArrayLike,
    size: ShapeLike | None,
) -> Tracer:
    """`loc + scale * x`, where `x` is a draw of the method `name` with the parameters `standard`."""
    parameters, factor = list(map(_real, standard)), _within(_NOT_NEGATIVE, "scale", _real(scale))
    offset = [] if loc is None else [_real(loc)]
    x = factor * stream.draw(name, parameters, _shape(size, factor, *offset, *parameters), FLOAT64)
    return offset[0] + x if offset else x


def _with_location(method: str, name: str, *standard: float) -> None:
    @_method(method)
    def rule(stream: Stream, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike | None = None) -> Tracer:
        return _finished(_scaled(stream, name, standard, loc, scale, size), size)


def _with_scale(method: str, name: str, *standard: float) -> None:
    @_method(method)
    def rule(stream: Stream, scale: ArrayLike = 1.0, size: ShapeLike | None = None) -> Tracer:
        return _finished(_scaled(stream, name, standard, None, scale, size), size)


_with_location("normal", "standard_normal")
for _name in ("laplace", "gumbel", "logistic"):
    _with_location(_name, _name, 0, 1)
_with_scale("exponential", "standard_exponential")
_with_scale("rayleigh", "rayleigh", 1)


@_method("gamma")
def _gamma(stream: Stream, shape: ArrayLike, scale: ArrayLike = 1.0, size: ShapeLike | None = None) -> Tracer:
    return _finished(
        _scaled(stream, "standard_gamma", [_within(_NOT_NEGATIVE, "shape", _real(shape))], None, scale, size), size
    )


@_method("lognormal")
def _lognormal(stream: Stream, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: ShapeLike | None = None) -> Tracer:
    return _finished(tnp.exp(_scaled(stream, "standard_normal", [], mean, sigma, size)), size)


@_method("uniform")
def _uniform(stream: Stream, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: ShapeLike | None = None) -> Tracer:
    start, width = _real(low), _real(high) - _real(low)
    check(tnp.isfinite(width).all(), OverflowError, "Range exceeds valid bounds")
    _within(None if stream.is_legacy else _NOT_NEGATIVE, "high - low", width)
    return _finished(start + width * stream.draw("random", [], _shape(size, width), FLOAT64), size)


def _check_bound(name: str, bound: ArrayLike, dtype: DType, excess: int = 0) -> None:
    """Raise where converting a bound to `dtype` would wrap, as for a negative int64 and uint64."""
    if not isinstance(bound, int) and not np.can_cast((x := lift(bound)).dtype, dtype):
        limits = np.iinfo(dtype)
        fits = (x >= limits.min) & (x <= limits.max + excess)
        check(fits.all(), ValueError, f"{name} is out of bounds for {dtype}")


def _or_if_empty(ok: Tracer, shape: Shape) -> Tracer:
    """NumPy takes an empty range if it draws nothing, as in `integers(0, n, size=n)` for an `n` of 0."""
    return ok if proves(count := product(shape), 1) else ok | (lift(count) == 0)


@_method("integers", tables=[METHODS])
def _integers(
    stream: Stream,
    low: ArrayLike,
    high: ArrayLike | None = None,
    size: ShapeLike | None = None,
    dtype: DTypeLike = INT64,
    endpoint: bool = False,
) -> Tracer:
    low, high = (0, low) if high is None else (low, high)
    kind, short = supported(dtype), int(not plain(endpoint))
    wide = kind if kind.itemsize == 8 else INT64
    if kind.kind not in "biu":
        raise TypeError(f"Unsupported dtype {kind} for integers")
    _check_bound("low", low, wide)
    _check_bound("high", high, wide, short)
    least = cast(low, wide)
    if isinstance(high, int):  # which may be one more than `wide` can hold
        most, is_ordered = cast(high - short, wide), least <= high - short
    else:
        end = cast(high, wide)
        most, is_ordered = end - short, least < end if short else least <= end
    shape = _shape(size, least, most)
    check(_or_if_empty(is_ordered.all(), shape), ValueError, "low >= high" if short else "low > high")
    result = stream.draw("integers", [least, most], shape, kind, {"dtype": kind})
    if size is not None or result.ndim:
        return copied(result)
    return as_python(result[()]) if dtype in (int, bool) and isinstance(dtype, type) else result[()]


@_method("randint", tables=[LEGACY_METHODS])
def _randint(
    stream: Stream, low: ArrayLike, high: ArrayLike | None = None, size: ShapeLike | None = None, dtype: DTypeLike = int
) -> object:
    return _integers(stream, low, high, size, dtype)


def _order(stream: Stream, count: object) -> Tracer:
    return stream.draw("permutation", [], (length_to_make(count),), INT64)


@_method("permutation")
def _permutation(stream: Stream, x: ArrayLike, axis: Axis = 0) -> Tracer:
    if not (items := lift(x)).ndim:
        return _order(stream, x)
    return tnp.take(items, _order(stream, items.shape[axis_argument(axis, items.ndim)]), axis)


@_method("shuffle")
def _shuffle(stream: Stream, x: object, axis: Axis = 0) -> None:
    if not isinstance(x, Tracer | np.ndarray):
        raise UnsupportedError(f"of a {type(x).__name__}, whose order must be known while tracing")
    deliver(assume(Tracer, _permutation(stream, x, axis)), x)


@_method("choice")
def _choice(
    stream: Stream,
    a: ArrayLike,
    size: ShapeLike | None = None,
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: Axis = 0,
    shuffle: bool = True,
) -> Tracer:
    items, shape = lift(a), _shape(size)
    count = lift(items.shape[axis_argument(axis, items.ndim)]) if items.ndim else items
    if count.dtype.kind not in "iu" or (stream.is_legacy and items.ndim > 1):
        raise ValueError("a must be an integer or a sequence, which for a RandomState has one axis")
    weights = [] if p is None else [_real(p)]
    if p is not None:
        tolerance = math.sqrt(np.finfo(np.result_type(lift(p).dtype, 1.0)).eps)
        check((count == weights[0].size) & (weights[0].ndim == 1), ValueError, "a and p must have the same size")
        check(
            (weights[0] >= 0).all() & (abs(weights[0].sum() - 1) <= tolerance),
            ValueError,
            "probabilities must not be negative or NaN, and must sum to 1",
        )
    if not plain(replace):
        options: dict[str, Hashable] = {"replace": False, **({} if stream.is_legacy else {"shuffle": plain(shuffle)})}
        chosen = stream.draw("choice", [cast(count, INT64), *weights], shape, INT64, options)
    elif weights:
        totals = weights[0].cumsum()
        chosen = tnp.searchsorted(totals / totals[-1], stream.draw("random", [], shape, FLOAT64), side="right")
    else:
        check(_or_if_empty(count > 0, shape), ValueError, "a cannot be empty unless no samples are taken")
        chosen = stream.draw("integers", [lift(0), cast(count, INT64) - 1], shape, INT64, {"dtype": INT64})
    if not items.ndim:
        return _finished(chosen, size)
    return tnp.take(items, chosen[()] if size is None else chosen, axis)


@_method("dirichlet")
def _dirichlet(stream: Stream, alpha: ArrayLike, size: ShapeLike | None = None) -> Tracer:
    return stream.draw("dirichlet", [_real(alpha)], (*_shape(size), *_real(alpha).shape[-1:]), FLOAT64)


@_method("multinomial")
def _multinomial(stream: Stream, n: ArrayLike, pvals: ArrayLike, size: ShapeLike | None = None) -> Tracer:
    counts, chances = cast(n, INT64), _real(pvals)
    return stream.draw(
        "multinomial", [counts, chances], (*_shape(size, counts, chances[..., 0]), chances.shape[-1]), INT64
    )


@_method("multivariate_normal")
def _multivariate_normal(
    stream: Stream,
    mean: ArrayLike,
    cov: ArrayLike,
    size: ShapeLike | None = None,
    check_valid: str = "warn",
    tol: float = 1e-8,
    *,
    method: str = "svd",
) -> Tracer:
    only("method", method, ["svd", "cholesky"])
    mean, cov = _real(mean), _real(cov)
    if mean.ndim != 1 or cov.shape != mean.shape * 2:
        raise ValueError("mean must be a vector, and cov a square matrix of its length")
    normal = stream.draw("standard_normal", [], (*_shape(size), *mean.shape), FLOAT64)
    if method == "cholesky":
        return mean + normal @ factorize("cholesky", cov)[0].T
    u, s, vh = factorize("svd_of_numpy", cov)
    if check_valid != "ignore":
        is_close = abs((vh.T * s) @ vh - cov) <= tol + tol * abs(cov)
        check(
            is_close.all(),
            ValueError,
            'covariance is not symmetric positive-semidefinite: pass check_valid="ignore" to go on',
        )
    return mean + normal @ ((vh.T if stream.is_legacy else u) * tnp.sqrt(s)).T


@_method("seed", tables=[LEGACY_METHODS])
def _seed(stream: Stream, seed: ArrayLike | None = None) -> None:
    if seed is None or stream.kind != "MT19937":
        raise UnsupportedError("with no seed, or for another bit generator than MT19937")
    for state, seeded in zip(stream.traced_states(), states_of(np.random.RandomState(plain(seed)))):
        is_before_state = iota(len(seeded)) < (layout_of(stream.kind).start if state is stream.states[0] else 0)
        state[...] = tnp.where(is_before_state, state, seeded.copy())
