"""Random numbers that work in traced code, with NumPy's method names.

A generator is a key and a count of draws, and each element is Philox of those and its position. All
arithmetic here is exact or correctly rounded, so a seed gives the same bits with and without `jit`,
on every CPU and in every release. Do not change a formula.

>>> default_rng(0).integers(0, 100, 3)
array([60,  3, 27])
"""

import math
import operator
import os
import threading
from typing import Any

import numpy as np

from fusetrace import _migration_hints
from fusetrace._random import rejection
from fusetrace._random.arguments import as_array, finished, require, shape_of
from fusetrace._random.distributions import Distributions
from fusetrace._transforms.control import fori_loop, scan
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, TracingError
from fusetrace.ir.forking import hold_across_fork
from fusetrace.ir.ops.random import lanes, philox, philox_high, philox_low
from fusetrace.ir.types import UINT64, Array
from fusetrace.tracer.array import Tracer, new, wrap_concrete
from fusetrace.tracer.capture.call_trace import captured
from fusetrace.tracer.numpy import base
from fusetrace.tracer.numpy.creation import stand_in
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active, current

__all__ = [
    "Generator",
    "beta",
    "binomial",
    "chisquare",
    "choice",
    "default_rng",
    "dirichlet",
    "exponential",
    "f",
    "gamma",
    "geometric",
    "gumbel",
    "integers",
    "laplace",
    "logistic",
    "lognormal",
    "multinomial",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "pareto",
    "permutation",
    "poisson",
    "random",
    "rayleigh",
    "seed",
    "shuffle",
    "standard_cauchy",
    "standard_exponential",
    "standard_gamma",
    "standard_normal",
    "standard_t",
    "triangular",
    "uniform",
    "weibull",
]

_lock = hold_across_fork(threading.RLock())


class Generator(Distributions):
    """A stream of random numbers. Make one with `default_rng`."""

    _holds_arrays = True  # so that a compiled function updates its state in place

    def __init__(self, seed: Any = None) -> None:
        self._state: Any = wrap_concrete(np.zeros(2, UINT64)) if active() else np.zeros(2, UINT64)
        self._maps = current().maps if active() else 0  # a vmap around its making gives each lane its own generator
        self._seed(seed)

    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        """Uniform floats in [0, 1)."""
        return finished(_fraction(self._words(size)[0], _float_dtype(dtype)), size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        """Uniform floats from `low` up to `high`, which may be arrays."""
        low, high = as_array(low), as_array(high)
        return finished(low + (high - low) * self.random(shape_of(size, low, high)), size)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        """Normal floats with mean 0 and standard deviation 1."""
        dtype, (first, second) = _float_dtype(dtype), (_fraction(word, np.float64) for word in self._words(size))
        return finished(rejection.box_muller(first, second).astype(dtype), size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Normal floats with mean `loc` and standard deviation `scale`, which may be arrays."""
        loc, scale = as_array(loc), as_array(scale)
        require(~(scale < 0), "scale < 0")
        return finished(loc + scale * self.standard_normal(shape_of(size, loc, scale)), size)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        """Uniform integers from `low` up to `high`, or from 0 up to `low`. With `endpoint`, `high` is included."""
        low, high = (0, low) if high is None else (low, high)
        least, most = as_array(low), as_array(high if endpoint else as_array(high, keep_int=True) - 1)
        if least.dtype.kind in "fO" or most.dtype.kind in "fO" or np.dtype(dtype).kind == "f":
            raise InvalidTypeError(
                "integers takes integer bounds that fit 64 bits, and an integer dtype", user_source()
            )
        limits = (0, 1) if np.dtype(dtype) == bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        require(
            (least <= most) & (least >= limits[0]) & (most <= limits[1]),
            f"low >= high, or a bound does not fit {np.dtype(dtype)}",
        )
        shape = shape_of(size, least, most)
        start, (fine, coarse) = least.astype(UINT64), self._words(shape)
        with np.errstate(over="ignore"):
            count = most.astype(UINT64) - start + 1  # 0 stands for 2**64
            # The whole part of count times a 128-bit fraction, whose bias is below 2**-64.
            rest = coarse * count
            offset = _high_product(coarse, count) + (rest + _high_product(fine, count) < rest)
            return finished((start + np.where(count == 0, coarse, offset)).astype(dtype), shape or size)

    def permutation(self, x: Any, axis: int = 0) -> Any:
        """`x` shuffled along `axis`, or for an int, `np.arange(x)` shuffled."""
        x = _population(x)
        return np.take(x, self._order(x.shape[axis], x.shape[axis]), axis)

    def shuffle(self, x: Array, axis: int = 0) -> None:
        """Permute the array `x` in place."""
        x[...] = self.permutation(x, axis)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0) -> Any:
        """Elements of `a` along `axis`, or of `np.arange(a)`, each with the probability in `p` or else equally."""
        a, shape = _population(a), shape_of(size)
        count, wanted = a.shape[axis], math.prod(shape)
        least = np.minimum(wanted, 1) if replace else wanted
        sizes = f"{wanted} of {count}" if type(count) is type(wanted) is int else "that many"
        require(
            np.greater_equal(count, least), f"cannot take {sizes} elements{'' if replace else ' without replacement'}"
        )
        if p is not None:
            chosen = self._weighted(as_array(p).astype(np.float64), count, wanted, replace)
        else:
            chosen = self.integers(np.maximum(count, 1), size=wanted) if replace else self._order(count, wanted)
        return np.take(a, chosen.reshape(shape), axis)

    def _order(self, count: int, wanted: int) -> Any:
        """The first `wanted` of a shuffle of `count` positions, by Fisher and Yates's swaps."""
        partners = self.integers(_positions(wanted), np.maximum(count, 1), wanted)

        def swap(i: Any, order: Any) -> Any:
            j = partners[i]
            order[i], order[j] = order[j], order[i]
            return order

        if active() and (isinstance(wanted, Tracer) or wanted):
            return fori_loop(0, wanted, swap, _positions(count))[_positions(wanted)]
        order = np.arange(count)
        for i in range(wanted):
            swap(i, order)
        return order[:wanted]

    def _weighted(self, p: Any, count: int, wanted: int, replace: bool) -> Any:
        if p.shape != (count,):
            raise InvalidValueError(f"p must have shape ({count},), not {p.shape}", user_source())
        require((p >= 0).all() & (abs(p.sum() - 1) < 1e-3), "probabilities must not be negative, and must sum to 1")
        if replace:
            return _search(p, self.random(wanted))
        require((p > 0).sum() >= wanted, "fewer non-zero entries in p than size")

        def take_one(left: Any, fraction: Any) -> tuple[Any, Any]:
            left[position := _search(left, fraction)] = 0
            return left, position

        return scan(take_one, p, self.random(wanted))[1]

    def _own_state(self) -> Any:
        state = captured(self)._state if active() and not isinstance(self._state, Tracer) else self._state
        if isinstance(state, Tracer):
            state.storage.is_counter = True
        return state

    def _seed(self, seed: Any) -> None:
        if seed is None and active():
            raise TracingError("a generator made or seeded inside a traced function needs a seed", user_source())
        key: Tracer | np.uint64
        if isinstance(seed, Tracer) and not seed.shape and seed.dtype.kind in "iu":
            key = seed.astype(UINT64)
        elif seed is None or (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
            key = np.uint64(int.from_bytes(os.urandom(8)) if seed is None else seed)
        else:
            key = np.random.SeedSequence(seed).generate_state(1, UINT64)[0]
        state = self._own_state()
        state[0], state[1] = key, 0

    def _words(self, size: Any) -> tuple[Any, Any]:
        """Two arrays of 64 random bits for each element of the next draw."""
        state, shape = self._own_state(), shape_of(size)
        if active():
            return guarded("ft.random", _traced_words, (state, shape, current().maps - self._maps), {})
        with _lock:
            key, count = state.tolist()
            state[1] = count + 1
        low, high = philox(key, np.array([count], UINT64), np.arange(math.prod(shape), dtype=UINT64))
        return low.reshape(shape), high.reshape(shape)


def _traced_words(state: Any, shape: tuple[int, ...], maps: int) -> tuple[Any, Any]:
    words = (
        base.lift(state[0]),
        base.lift(state[1]),
        base.cast(new(current().emit(lanes, shape=shape, maps=maps)), UINT64),
    )
    state[1] = words[1] + 1
    return base.each(philox_low, *words), base.each(philox_high, *words)


def _population(x: Any) -> Any:
    return _indexable(as_array(x) if np.ndim(x) else np.arange(operator.index(x)))


def _positions(count: int) -> Array:
    """`np.arange(count)`, which NumPy would not hand to the trace if `count` depends on data."""
    positions: Array = (stand_in(np.arange) if isinstance(count, Tracer) else np.arange)(count)
    return positions


def _indexable(x: Any) -> Any:
    return base.lift(x) if active() else x


def _float_dtype(dtype: Any) -> Any:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InvalidTypeError(f"the dtype must be float32 or float64, not {np.dtype(dtype)}", user_source())
    return np.dtype(dtype)


def _fraction(word: Any, dtype: Any) -> Any:
    """The high bits of a word as the mantissa of a float between 1 and 2, less 1."""
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    return ((word >> (64 - np.finfo(dtype).nmant)).astype(bits) | np.ones((), dtype).view(bits)).view(dtype) - 1


def _high_product(a: Any, b: Any) -> Any:
    """The high 64 bits of a 128-bit product."""
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


def _search(weights: Any, fractions: Any) -> Any:
    """The first position at which the running total passes each fraction of the whole."""
    totals = np.cumsum(weights)
    targets, position = fractions * totals[-1], (fractions * 0).astype(np.int64)
    for power in reversed(range(len(weights).bit_length())):
        further = np.minimum(position + 2**power, len(weights) - 1)
        passed = _indexable(totals)[np.maximum(further - 1, 0)] <= targets
        position = np.where(passed, further, position)[()]
    return position


def default_rng(seed: Any = None) -> Generator:
    """A new generator. Without a seed it starts from the system's entropy."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def seed(n: Any) -> None:
    """Restart the default generator, which `ft.random.random` and its siblings draw from."""
    _default._seed(n)


_default = Generator()
random, uniform, integers = _default.random, _default.uniform, _default.integers
normal, standard_normal = _default.normal, _default.standard_normal
permutation, choice = _default.permutation, _default.choice
beta, binomial = _default.beta, _default.binomial
chisquare, dirichlet = _default.chisquare, _default.dirichlet
exponential, f = _default.exponential, _default.f
gamma, geometric = _default.gamma, _default.geometric
gumbel, laplace = _default.gumbel, _default.laplace
logistic, lognormal = _default.logistic, _default.lognormal
multinomial, multivariate_normal = _default.multinomial, _default.multivariate_normal
negative_binomial, pareto = _default.negative_binomial, _default.pareto
poisson, rayleigh = _default.poisson, _default.rayleigh
shuffle, standard_cauchy = _default.shuffle, _default.standard_cauchy
standard_exponential, standard_gamma = _default.standard_exponential, _default.standard_gamma
standard_t, triangular = _default.standard_t, _default.triangular
weibull = _default.weibull

_migration_hints.explain_missing_names(__name__)
