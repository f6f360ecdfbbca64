"""`rvs` of SciPy's distributions. SciPy's own `_rvs` makes the draws, on a stand-in for the generator."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import scipy.stats

from fusetrace.ir.types import INT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import broadcast_shapes, broadcasts_to, cast, check, copied, lift, shape_argument
from fusetrace.tracer.numpy.dispatch import guarded, has_tracers
from fusetrace.tracer.numpy.members.conversions import as_python
from fusetrace.tracer.numpy.typed import ArrayLike, ShapeLike
from fusetrace.tracer.random.streams import Stream
from fusetrace.tracer.scipy.stats import FrozenNormal, Parameters, bind, normal_parameters
from fusetrace.tracer.trees.containers import INSTANCES

# Gives the stand-in for a generator, a seed or None, as `random_state` may be.
Resolve = Callable[[object], "np.random.Generator"]


def sampler_of(owner: object, resolve: Resolve) -> Callable[..., object] | None:
    """Our version of `owner.rvs`, if there is one."""
    if isinstance(owner, scipy.stats.distributions.rv_frozen):
        return lambda size=None, random_state=None: _sample(
            owner.dist, resolve, *owner.args, **owner.kwds, size=size, random_state=random_state
        )
    if isinstance(owner, FrozenNormal):
        own = INSTANCES.entries(owner)
        return functools.partial(_sample_normal, own["_dist"], resolve, own["mean"], own["cov_object"])
    if isinstance(owner, type(scipy.stats.multivariate_normal)):
        return functools.partial(_sample_normal, owner, resolve)
    is_univariate = isinstance(owner, scipy.stats.rv_continuous | scipy.stats.rv_discrete)
    return functools.partial(_sample, owner, resolve) if is_univariate else None


def _generator(family: "scipy.stats.rv_continuous", resolve: Resolve, random_state: object) -> "np.random.Generator":
    return resolve(family._random_state if random_state is None else random_state)


def _sample(family: "scipy.stats.rv_continuous", resolve: Resolve, /, *args: ArrayLike, **kwargs: ArrayLike) -> Tracer:
    generator = _generator(family, resolve, kwargs.pop("random_state", None))
    given = bind(family, args, kwargs, "size")
    size, loc, scale = given.pop("size"), given.pop("loc"), given.pop("scale", 1)
    name, shapes = f"scipy.stats.{family.name}.rvs", list(given.values())

    def checked_shape() -> tuple[int, ...]:
        needed = broadcast_shapes(*[lift(x).shape for x in (loc, scale, *shapes)])
        shape = needed if size is None else shape_argument(size)
        if not broadcasts_to(needed, shape):
            raise ValueError("size does not match the broadcast shape of the parameters")
        is_valid = (
            Parameters(family, shapes, {}).are_valid()
            if has_tracers(shapes)
            else lift(family._argcheck(*map(np.asarray, shapes)))
        )
        check(is_valid.all() & (lift(scale) >= 0).all(), ValueError, "Domain error in arguments")
        return tuple(map(int, shape))

    shape = guarded(name, checked_shape, (), {})
    # SciPy draws nothing if every scale is 0.
    is_point = np.all(np.equal(scale, 0))  # type: ignore[arg-type]
    if not has_tracers(is_point) and is_point:
        return guarded(name, lambda: lift(loc) * np.ones(shape), (), {})
    stream: Stream | None = getattr(generator, "_stream", None)
    with stream.undone_if(lift(is_point)) if stream and has_tracers(is_point) else contextlib.nullcontext():
        arguments = [x if has_tracers(x) else np.asarray(x) for x in shapes]
        values = family._rvs(*arguments, size=shape, random_state=generator)

    def placed() -> Tracer:
        x = lift(values) * scale + loc
        if isinstance(family, scipy.stats.rv_discrete):
            return copied(cast(x, INT64)) if shape else as_python(cast(x, INT64)[()])
        return x

    return guarded(name, placed, (), {})


def _sample_normal(
    family: object,
    resolve: Resolve,
    mean: ArrayLike | None = None,
    cov: ArrayLike = 1,
    size: ShapeLike = 1,
    random_state: object = None,
) -> object:
    parameters = guarded("scipy.stats.multivariate_normal.rvs", normal_parameters, (mean, cov), {})
    draws = _generator(family, resolve, random_state).multivariate_normal(*parameters, size)
    return draws.squeeze()[()]
