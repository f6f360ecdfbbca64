"""Initial values. Each function takes PyTorch's options and gives `f(shape, dtype)`, for `init=` of `nn.param`.

>>> xavier_uniform(gain=2.0)((3, 4), np.float32).shape
(3, 4)

A weight is laid out as (outputs, inputs, *kernel). Draws come from the default generator of `ft.random`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from fusetrace import random
from fusetrace._jit.jitted import jit
from fusetrace.ir.errors import InvalidTypeError
from fusetrace.ir.types import as_dtype
from fusetrace.nn import _checks as checks
from fusetrace.tracer.sources import user_source

__all__ = [
    "calculate_gain",
    "constant",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_P = ParamSpec("_P")
_Shape = tuple[int, ...]
_Init = Callable[[_Shape, Any], Any]
_WORTH_COMPILING = 2**18  # elements


def _takes_options(make: Callable[_P, _Init]) -> Callable[_P, _Init]:
    """Catches `init=zeros` for `init=zeros()`."""

    @functools.wraps(make)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _Init:
        if args and isinstance(args[0], tuple):
            name = f"nn.init.{make.__name__}"
            raise InvalidTypeError(f"{name} takes options, not a shape. Call it first: init={name}()", user_source())
        fill = make(*args, **kwargs)
        return lambda shape, dtype: fill(shape, as_dtype(dtype))

    return checked


def _fill(out: Any, is_normal: bool, first: float, second: float) -> None:
    out[...] = (random.normal if is_normal else random.uniform)(first, second, out.shape)


_compiled_fill = jit(_fill, shapeless=True)


def _drawn(is_normal: bool, first: float, second: float, shape: _Shape, dtype: Any) -> Any:
    """Compiled code draws the same bits, without NumPy's many passes over a large array."""
    if (dtype := np.dtype(dtype)).kind in "biu":
        raise InvalidTypeError(f"random weights need a float dtype, not {dtype}", user_source())
    out = np.zeros(shape, dtype)
    (_compiled_fill if out.size >= _WORTH_COMPILING else _fill)(out.reshape(-1), is_normal, float(first), float(second))
    return out


@_takes_options
def constant(val: float) -> _Init:
    """`val` everywhere."""
    return lambda shape, dtype: np.full(shape, val, dtype)


@_takes_options
def zeros() -> _Init:
    """0 everywhere."""
    return constant(0)


@_takes_options
def ones() -> _Init:
    """1 everywhere."""
    return constant(1)


@_takes_options
def eye() -> _Init:
    """The identity matrix, which need not be square."""

    def make(shape: _Shape, dtype: Any) -> Any:
        if len(shape) != 2:
            raise checks.refuse("eye", f"makes a matrix, not the shape {shape}")
        return np.eye(shape[0], shape[1], dtype=dtype)

    return make


@_takes_options
def uniform(a: float = 0.0, b: float = 1.0) -> _Init:
    """Uniform from `a` to `b`."""
    return functools.partial(_drawn, False, a, b)


@_takes_options
def normal(mean: float = 0.0, std: float = 1.0) -> _Init:
    """Normal."""
    return functools.partial(_drawn, True, mean, std)


@_takes_options
def trunc_normal(mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> _Init:
    """Normal, with values outside `a` to `b` drawn again. The bounds are not in units of `std`."""
    if std <= 0 or math.erf((b - mean) / std / 2**0.5) - math.erf((a - mean) / std / 2**0.5) < 2e-3:
        raise checks.refuse("trunc_normal", f"needs std > 0, and a thousandth of the draws to be from {a} to {b}")

    def make(shape: _Shape, dtype: Any) -> Any:
        values, pending = np.zeros(math.prod(shape), dtype), np.arange(math.prod(shape))
        while pending.size:
            values[pending] = drawn = normal(mean, std)(pending.shape, np.float64)
            pending = pending[(drawn < a) | (drawn > b)]
        return values.reshape(shape)

    return make


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what an activation takes from the variance. `param` is a leaky ReLU's slope."""
    linear = ["linear", "sigmoid", *[f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]]
    gains = {"tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75} | dict.fromkeys(linear, 1.0)
    gains["leaky_relu"] = (2 / (1 + (0.01 if param is None else param) ** 2)) ** 0.5
    if param and nonlinearity != "leaky_relu":
        raise checks.refuse("nn.init", f"takes a slope only for 'leaky_relu', not for {nonlinearity!r}")
    return gains[checks.choice("nn.init", "nonlinearity", nonlinearity, gains)]


def _fans(shape: _Shape) -> dict[str, float]:
    """How many inputs reach an output, and the reverse."""
    if len(shape) < 2:
        raise checks.refuse("nn.init", f"needs a shape (outputs, inputs, ...) for this initialiser, not {shape}")
    inputs, outputs = (n * math.prod(shape[2:]) for n in (shape[1], shape[0]))
    return {"fan_in": inputs, "fan_out": outputs, "both": (inputs + outputs) / 2}


def _by_fan(is_normal: bool, gain: float, fan: str, shape: _Shape, dtype: Any) -> Any:
    std = gain / math.sqrt(_fans(shape)[fan] or 1)
    return (normal(0, std) if is_normal else uniform(-std * 3**0.5, std * 3**0.5))(shape, dtype)


@_takes_options
def xavier_uniform(gain: float = 1.0) -> _Init:
    """Uniform, with the variance `2 * gain**2 / (fan_in + fan_out)`."""
    return functools.partial(_by_fan, False, gain, "both")


@_takes_options
def xavier_normal(gain: float = 1.0) -> _Init:
    """Normal, with the variance `2 * gain**2 / (fan_in + fan_out)`."""
    return functools.partial(_by_fan, True, gain, "both")


@_takes_options
def kaiming_uniform(a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> _Init:
    """Uniform, with the variance `calculate_gain(nonlinearity, a)**2` over "fan_in" or "fan_out"."""
    mode = checks.choice("kaiming_uniform", "mode", mode, ("fan_in", "fan_out"))
    return functools.partial(_by_fan, False, calculate_gain(nonlinearity, a), mode)


@_takes_options
def kaiming_normal(a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> _Init:
    """Normal, with the variance `calculate_gain(nonlinearity, a)**2` over "fan_in" or "fan_out"."""
    mode = checks.choice("kaiming_normal", "mode", mode, ("fan_in", "fan_out"))
    return functools.partial(_by_fan, True, calculate_gain(nonlinearity, a), mode)


@_takes_options
def orthogonal(gain: float = 1.0) -> _Init:
    """`gain` times a matrix with orthonormal rows or columns. The axes after the first count as one."""

    def make(shape: _Shape, dtype: Any) -> Any:
        rows, columns = shape[0] if shape else 0, int(_fans(shape)["fan_in"])
        q, r = np.linalg.qr(normal()((max(rows, columns), min(rows, columns)), np.float64))
        q = q * np.copysign(gain, gain * np.diag(r))  # QR's own choice of signs is not uniform
        return (q.T if rows < columns else q).reshape(shape).astype(dtype)

    return make
