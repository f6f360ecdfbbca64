"""Functions of float64 that use only exact or correctly rounded steps, and so give the same bits everywhere."""

import math
from collections.abc import Sequence

import numpy as np

from fusetrace.ir.types import Array

_LOG_SERIES = [2 / (2 * n + 1) for n in range(11)]
_EXP_SERIES = [1 / math.factorial(n) for n in range(14)]
_STIRLING_SERIES = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]
_LOG_2, _LOG_ROOT_TAU = 0.6931471805599453, 0.9189385332046728


def series(z: Array, terms: Sequence[float]) -> Array:
    """The polynomial with these coefficients, from the constant up."""
    total = terms[-1] * z + terms[-2]
    for term in reversed(terms[:-2]):
        total = total * z + term
    return total


def log(x: Array) -> Array:
    """Of a positive normal number."""
    exponent = (x.view(np.int64) - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    mantissa = (x.view(np.int64) - exponent * 2**52).view(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    result: Array = exponent.astype(np.int32) * _LOG_2 + s * series(s * s, _LOG_SERIES)
    return result


def log1m(x: Array) -> Array:
    """`log(1 - x)`, for an `x` below 1 that may be tiny."""
    s = x / (x - 2)
    return np.where(x < 0.25, s * series(s * s, _LOG_SERIES), log(1 - x))


def exp(x: Array) -> Array:
    """To about 13 digits."""
    x = np.clip(x, -760, 720)
    doublings = np.rint(x / _LOG_2)
    half = np.floor(doublings / 2)
    first, second = (((n.astype(np.int64) + 1023) << 52).view(np.float64) for n in (half, doublings - half))
    result: Array = series(x - doublings * _LOG_2, _EXP_SERIES) * first * second
    return result


def log_factorial(k: Array) -> Array:
    """By Stirling's series for a number that is larger by eight."""
    x, steps = k + 9, k + 1
    for n in range(2, 9):
        steps = steps * (k + n)
    result: Array = (x - 0.5) * log(x) - x + _LOG_ROOT_TAU + series(1 / (x * x), _STIRLING_SERIES) / x
    return result - log(steps)
