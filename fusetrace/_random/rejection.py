"""The samplers that try until they succeed. Each element has a stream of its own, so a draw counts as one however long.

A *seed* is the two words that the generator has given an element, and round `n` uses Philox of those and `n`.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fusetrace._random import exact
from fusetrace._transforms.control import while_loop
from fusetrace.ir.ops.random import philox, philox_high, philox_low
from fusetrace.ir.types import UINT64, Array
from fusetrace.tracer.numpy import base
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.trace import active

Pair: TypeAlias = tuple[Array, Array]
_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(12)]
_SMALL_MEAN = 10  # below which counting up is faster than rejecting


def open_fraction(word: Array) -> Array:
    """A float strictly between 0 and 1."""
    return ((word >> 12).astype(np.float64) + 0.5) * 2.0**-52


def box_muller(first: Array, second: Array) -> Array:
    """A normal number from two fractions, as `sqrt(-2 log u) * sin(angle)`.

    The angle spans half a turn, over which the sine has the same distribution as over a whole one.
    """
    angle = (second - 0.5) * math.pi
    normal: Array = np.sqrt(-2 * exact.log(1 - first)) * angle * exact.series(angle * angle, _SINE_SERIES)
    return normal


def _round_fractions(seed: Pair, number: Array) -> Pair:
    """The two fractions that each element has for round `number`."""
    if active():
        words = [base.lift(x) for x in (*seed, number)]
        low, high = (guarded("ft.random", base.each, (part, *words), {}) for part in (philox_low, philox_high))
    else:
        low, high = philox(*seed, number)
    return open_fraction(low), open_fraction(high)  # type: ignore[arg-type]


def _first_accepted(seed: Pair, is_needed: Array, propose: Callable[[Array], Pair]) -> Array:
    """For each element that `is_needed`, its first candidate that is accepted.

    `propose` takes the number of a round, and gives candidates and whether each is accepted. The numbers are 2, 4, ...
    so that it may use the next one too, and round 0 is left for draws that are never rejected.
    """

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, values, is_open = state
        candidates, is_accepted = propose(number)
        return number + 2, np.where(is_open, candidates, values), is_open & ~is_accepted

    start = np.zeros_like(seed[0], np.float64)
    is_open = is_needed | (start > 0)  # `is_needed` in the shape of the draw, which a carry must have from the start
    values: Array = while_loop(lambda state: state[2].any(), retry, (np.uint64(2), start, is_open))[1]
    return values


def log_gamma(seed: Pair, shape: Array) -> Array:
    """The logarithm of a gamma number, by Marsaglia and Tsang's method. For a small shape that itself may underflow."""
    d = np.where(shape < 1, shape + 1, shape) - 1 / 3

    def propose(number: Array) -> Pair:
        x, (u, _) = box_muller(*_round_fractions(seed, number)), _round_fractions(seed, number + 1)
        root = 1 + x / np.sqrt(9 * d)
        cube = root * root * root
        return cube, (root > 0) & ~(exact.log(u) >= 0.5 * x * x + d * (1 - cube + exact.log(cube)))

    boost = exact.log(_round_fractions(seed, np.zeros((), UINT64))[0]) / shape
    return exact.log(d * _first_accepted(seed, np.isfinite(shape), propose)) + np.where(shape < 1, boost, 0)


def _counted(seed: Pair, is_needed: Array, first: Array, ratio: Callable[[Array], Array]) -> Array:
    """Counts by inversion: take P(0), P(1), ... from a fraction until it is used up.

    `first` is P(0), and `ratio(k)` is P(k) / P(k - 1).
    """

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, term, left = state
        goes_on = (left > term) & (term > 0)
        return count + goes_on, np.where(goes_on, term * ratio(count + 1), 0), left - term

    left = _round_fractions(seed, np.zeros((), UINT64))[0]
    start = left * 0, np.where(is_needed, first, left * 0), left
    count: Array = while_loop(lambda state: (state[1] > 0).any(), step, start)[0]
    return count


def poisson(seed: Pair, mean: Array) -> Array:
    """For a large mean, by Hormann's transformed rejection (PTRS)."""
    is_large = mean >= _SMALL_MEAN
    large = np.maximum(mean, _SMALL_MEAN)
    b = 0.931 + 2.53 * np.sqrt(large)
    a, scale = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)

    def propose(number: Array) -> Pair:
        u, v = _round_fractions(seed, number)
        edge = 0.5 - abs(u - 0.5)
        k = np.floor((2 * a / edge + b) * (u - 0.5) + large + 0.43)
        log_chance = k * exact.log(large) - large - exact.log_factorial(k)
        return k, (k >= 0) & (exact.log(v * scale / (a / (edge * edge) + b)) <= log_chance)

    small = _counted(seed, ~is_large, exact.exp(-mean), lambda k: mean / k)
    return np.where(is_large, _first_accepted(seed, is_large, propose), small).astype(np.int64)


def binomial(seed: Pair, n: Array, chance: Array) -> Array:
    """For a large mean, by Hormann's transformed rejection (BTRS). It counts the rarer of the two outcomes."""
    p = np.minimum(chance, 1 - chance)
    is_large, odds, deviation = n * p >= _SMALL_MEAN, p / (1 - p), np.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a, scale, mode = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * deviation, np.floor((n + 1) * p)

    def log_weight(k: Array) -> Array:
        weight: Array = k * exact.log(odds) - exact.log_factorial(k) - exact.log_factorial(n - k)
        return weight

    def propose(number: Array) -> Pair:
        u, v = _round_fractions(seed, number)
        edge = 0.5 - abs(u - 0.5)
        k = np.floor((2 * a / edge + b) * (u - 0.5) + n * p + 0.5)
        is_likely = exact.log(v * scale / (a / (edge * edge) + b)) <= log_weight(k) - log_weight(mode)
        return k, (k >= 0) & (k <= n) & is_likely

    small = _counted(seed, ~is_large, exact.exp(n * exact.log1m(p)), lambda k: (n - k + 1) / k * odds)
    rarer = np.minimum(np.where(is_large, _first_accepted(seed, is_large, propose), small), n)
    return np.where(chance > 0.5, n - rarer, rarer).astype(np.int64)
