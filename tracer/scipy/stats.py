"""`scipy.stats`: what its distributions do around their formulas. A frozen one calls these methods too."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import scipy.stats

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, check, each, plain, real_only
from fusetrace.tracer.numpy.dispatch import HOLDERS, Rule, UnsupportedError
from fusetrace.tracer.numpy.functions.algebra.linalg import factorize
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.routing import implement_method, implements_scipy
from fusetrace.tracer.scipy.distributions import CONTINUOUS, DISCRETE, Distribution, Formula
from fusetrace.tracer.scipy.special import ufuncs
from fusetrace.tracer.scipy.validation import field, finite, in_double
from fusetrace.tracer.trees.containers import INSTANCES


class Family(Protocol):
    """An `rv_continuous` or an `rv_discrete`."""

    name: str
    shapes: str | None


def bind(
    family: Family, args: Sequence[ArrayLike], kwargs: Mapping[str, ArrayLike], *more: str
) -> dict[str, ArrayLike]:
    """The shapes, `loc`, for a continuous family `scale`, and `more` arguments, however they were passed."""
    defaults = {
        "loc": 0,
        **({"scale": 1} if isinstance(family, scipy.stats.rv_continuous) else {}),
        **dict.fromkeys(more),
    }
    names = [*(family.shapes or "").replace(",", " ").split(), *defaults]
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(name, either, default=defaults.get(name, inspect.Parameter.empty)) for name in names
    ]
    bound = inspect.Signature(parameters).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


class Parameters:
    """A distribution of the tables, with the arguments of one call."""

    def __init__(self, family: Family, args: Sequence[ArrayLike], kwargs: Mapping[str, ArrayLike]) -> None:
        self.name, self.is_discrete = family.name, family.name in DISCRETE
        known = (CONTINUOUS | DISCRETE).get(family.name)
        if known is None or type(family) is not type(getattr(scipy.stats, family.name)):
            raise UnsupportedError(f"of the distribution {family.name}")
        given = {name: in_double(x) for name, x in bind(family, args, kwargs).items()}
        real_only(*given.values())
        self.formulas: Distribution = known
        self.loc, self.scale = given.pop("loc"), given.pop("scale", cast(1, FLOAT64))
        self.shapes = list(given.values())
        self.low, self.high = map(in_double, known.support(*self.shapes))

    def formula(self, name: str) -> Formula:
        """The one that `Distribution` has for `name`, or one that is made from its others."""
        own: Formula | None = getattr(self.formulas, name)
        if own:
            return own
        if name in ("cdf", "ppf"):
            raise UnsupportedError(f"of the distribution {self.name}")
        if name == "density":
            return lambda *args: tnp.exp(self.formulas.log_density(*args))
        if name == "isf":
            return lambda q, *shapes: self.formula("ppf")(1 - q, *shapes)
        if name == "sf":
            return lambda *args: 1 - self.formula("cdf")(*args)
        tail, other = map(self.formula, ("cdf", "sf") if name == "logcdf" else ("sf", "cdf"))
        return lambda *args: tnp.where(tail(*args) < 0.5, tnp.log(tail(*args)), tnp.log1p(-other(*args)))

    def standard(self, x: ArrayLike) -> Tracer:
        real_only(x := in_double(x))
        return x - self.loc if self.is_discrete else (x - self.loc) / self.scale

    def are_valid(self) -> Tracer:
        """Where the parameters are those of a distribution."""
        valid = [self.formulas.is_valid(*self.shapes)] if self.formulas.is_valid else [a > 0 for a in self.shapes]
        return functools.reduce(tnp.logical_and, valid, self.scale > 0)

    def where_valid(self, x: Tracer, result: Tracer) -> Tracer:
        return tnp.where(self.are_valid() & (x == x), result, np.nan)[()]

    def density(self, point: ArrayLike, is_log: bool) -> Tracer:
        x = self.standard(point)
        is_inside = (x > self.low) & (x < self.high) if self.formulas.is_open else (x >= self.low) & (x <= self.high)
        is_inside = is_inside & (x == tnp.floor(x)) if self.is_discrete else is_inside
        standard = self.formula("log_density" if is_log else "density")(x, *self.shapes)
        value = standard - tnp.log(self.scale) if is_log else standard / self.scale
        return self.where_valid(x, tnp.where(is_inside, value, -np.inf if is_log else 0))

    def tail(self, point: ArrayLike, name: str) -> Tracer:
        x = self.standard(point)
        nothing, everything = (-np.inf, 0) if name.startswith("log") else (0, 1)
        before, after = (nothing, everything) if name.endswith("cdf") else (everything, nothing)
        value = self.formula(name)(tnp.floor(x) if self.is_discrete else x, *self.shapes)
        is_before = x < self.low if self.is_discrete else x <= self.low
        return self.where_valid(x, tnp.where(is_before, before, tnp.where(x >= self.high, after, value)))

    def quantile(self, probability: ArrayLike, name: str) -> Tracer:
        q = in_double(probability)
        first, last = (self.low, self.high) if name == "ppf" else (self.high, self.low)
        x = tnp.where(q == 0, first, tnp.where(q == 1, last, self.formula(name)(q, *self.shapes)))
        return self.where_valid(q, tnp.where((q >= 0) & (q <= 1), x * self.scale + self.loc, np.nan))


def _register(name: str, compute: Callable[[Parameters, ArrayLike], Tracer], *classes: str) -> None:
    def rule(self: Family, /, *args: ArrayLike, **kwds: ArrayLike) -> Tracer:
        points = args[:1] or [kwds.pop(key) for key in ("x", "k", "q") if key in kwds]
        if len(points) != 1:
            raise TypeError("takes one array of points")
        return compute(Parameters(self, args[1:], kwds), points[0])

    implements_scipy(*[f"stats.{cls}.{name}" for cls in classes])(rule)


for _name, _class in (("pdf", "rv_continuous"), ("pmf", "rv_discrete")):
    _register(_name, functools.partial(Parameters.density, is_log=False), _class)
    _register(f"log{_name}", functools.partial(Parameters.density, is_log=True), _class)
for _name in ("cdf", "sf", "logcdf", "logsf"):
    _register(_name, functools.partial(Parameters.tail, name=_name), "rv_continuous", "rv_discrete")
for _name in ("ppf", "isf"):
    _register(_name, functools.partial(Parameters.quantile, name=_name), "rv_continuous")


def normal_parameters(mean: ArrayLike | None, cov: ArrayLike) -> tuple[Tracer, Tracer]:
    """A vector and a matrix. The covariance may be given as a number or as its diagonal."""
    if isinstance(cov, scipy.stats.Covariance):
        cov = field(cov, "covariance")
    cov = in_double(1 if cov is None else cov)
    centre = (
        tnp.zeros_like(cov, shape=(len(cov) if cov.ndim == 2 else 1,))
        if mean is None
        else tnp.atleast_1d(in_double(mean))
    )
    cov = cov if cov.ndim == 2 else tnp.diag(tnp.broadcast_to(cov, centre.shape[:1]), 0)
    if centre.ndim != 1 or cov.shape != centre.shape * 2:
        raise ValueError(f"a mean of shape {centre.shape} does not fit a covariance of shape {cov.shape}")
    return centre, finite(cov, True)


def _factor(cov: Tracer) -> Tracer:
    """The Cholesky factor of a covariance, which raises for one that SciPy calls singular."""
    (spectrum,) = factorize("eigvalsh", each(elementwise.stop_gradient, cov))
    is_regular = spectrum[0] > 1e6 * np.finfo(FLOAT64).eps * spectrum[-1]
    check(is_regular, np.linalg.LinAlgError, "the covariance must be symmetric positive definite")
    return factorize("cholesky", cov)[0]


def _normal_entropy(self: object, mean: ArrayLike | None = None, cov: ArrayLike = 1) -> Tracer:
    _, cov = normal_parameters(mean, cov)
    return 0.5 * len(cov) * math.log(math.tau * math.e) + tnp.log(tnp.diagonal(_factor(cov))).sum()


def _normal_logpdf(
    self: object, x: ArrayLike, mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False
) -> Tracer:
    if plain(allow_singular):
        raise UnsupportedError("with allow_singular")
    (mean, cov), x = normal_parameters(mean, cov), in_double(x)
    size = len(mean)
    offsets = (x[..., None] if x.ndim == 0 or (x.ndim == 1 and size == 1) else x) - mean
    factor = _factor(cov)
    (whitened,) = factorize("solve_lower", factor, offsets.reshape(-1, size).T)
    log_volume = tnp.log(tnp.diagonal(factor)).sum() + 0.5 * size * math.log(math.tau)
    return (-0.5 * (whitened * whitened).sum(0) - log_volume).reshape(offsets.shape[:-1]).squeeze()[()]


def _normal_pdf(
    self: object, x: ArrayLike, mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False
) -> Tracer:
    return tnp.exp(_normal_logpdf(self, x, mean, cov, allow_singular))


FrozenNormal: type = type(scipy.stats.multivariate_normal())


def _freeze_normal(
    self: object, mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False, seed: object = None
) -> object:
    """SciPy's own class, without the factors that it would compute."""
    if plain(allow_singular):
        raise UnsupportedError("with allow_singular")
    mean, cov = normal_parameters(mean, cov)
    covariance = INSTANCES.make(scipy.stats.Covariance, None, {"_covariance": cov, "_shape": cov.shape})
    family = type(self)(seed) if seed is not None else self  # type: ignore[call-arg]
    entries = {"_dist": family, "dim": len(mean), "mean": mean, "cov_object": covariance, "allow_singular": False}
    tolerances = {"maxpts": 1_000_000 * len(mean), "abseps": 1e-5, "releps": 1e-5}  # of `cdf`
    return INSTANCES.make(FrozenNormal, None, entries | tolerances)


def _frozen(rule: Callable[..., Tracer]) -> Callable[[object, ArrayLike], Tracer]:
    def method(self: object, x: ArrayLike) -> Tracer:
        entries = INSTANCES.entries(self)
        return rule(self, x, entries["mean"], entries["cov_object"], entries["allow_singular"])

    return method


def _frozen_entropy(self: object) -> Tracer:
    entries = INSTANCES.entries(self)
    return _normal_entropy(self, entries["mean"], entries["cov_object"])


def _dirichlet_logpdf(self: object, x: ArrayLike, alpha: ArrayLike) -> Tracer:
    x, alpha = in_double(x), in_double(alpha)
    if alpha.ndim != 1 or x.ndim not in (1, 2) or len(alpha) - len(x) not in (0, 1):
        raise ValueError(f"points of shape {x.shape} do not fit parameters of shape {alpha.shape}")
    x = x if len(x) == len(alpha) else tnp.concatenate([x, 1 - x.sum(0, keepdims=True)])
    powers = (alpha - 1).reshape(-1, *[1] * (x.ndim - 1))
    check((alpha > 0).all(), ValueError, "all parameters must be greater than 0")
    is_inside = ((x >= 0) & (x <= 1) & ~((x == 0) & (powers < 0))).all() & (abs(x.sum(0) - 1) <= 1e-9).all()
    check(is_inside, ValueError, "the points must lie in the simplex, and where the density is finite")
    log_volume = ufuncs.gammaln(alpha).sum() - ufuncs.gammaln(alpha.sum())
    return (ufuncs.xlogy(powers, x).sum(0) - log_volume).squeeze()[()]


def _dirichlet_pdf(self: object, x: ArrayLike, alpha: ArrayLike) -> Tracer:
    return tnp.exp(_dirichlet_logpdf(self, x, alpha))


HOLDERS.extend([FrozenNormal, scipy.stats.Covariance])
_RULES: dict[str, Callable[..., object]] = {
    "multivariate_normal.__call__": _freeze_normal,
    "multivariate_normal.logpdf": _normal_logpdf,
    "multivariate_normal.pdf": _normal_pdf,
    "multivariate_normal.entropy": _normal_entropy,
    "multivariate_normal().entropy": _frozen_entropy,
    "multivariate_normal().logpdf": _frozen(_normal_logpdf),
    "multivariate_normal().pdf": _frozen(_normal_pdf),
    "dirichlet.logpdf": _dirichlet_logpdf,
    "dirichlet.pdf": _dirichlet_pdf,
}
for _path, _rule in _RULES.items():
    _instance, _name = _path.split(".")
    _owner = FrozenNormal if _instance.endswith("()") else type(getattr(scipy.stats, _instance))
    implement_method("scipy.stats", _owner, _name, Rule(_rule, name=f"scipy.stats.{_path}"))
