"""The Array API standard, through which libraries such as SciPy and einops work on traced arrays.

NumPy 2 follows the standard, so the namespace is NumPy with every call shown to the trace. It is not the `numpy`
module itself, because libraries take that as leave to call their C code.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import numpy as np

from fusetrace.ir.types import is_supported
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.interface import MEMBERS
from fusetrace.tracer.numpy.base import copied, lift
from fusetrace.tracer.numpy.creation import stand_in
from fusetrace.tracer.numpy.dispatch import has_tracers
from fusetrace.tracer.numpy.typed import DTypeLike
from fusetrace.tracer.numpy.ufuncs.calls import ufunc_rule
from fusetrace.tracer.refusals.log import watch_library_call
from fusetrace.tracer.trace import active


class Namespace(ModuleType):
    """A module with some names of its own, and with the others that `find` gives."""

    def __init__(self, name: str, find: Callable[[str], object], **own: object) -> None:
        super().__init__(name)
        vars(self).update(own)
        self._find = find

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and not name.startswith("__array_"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        value = self._find(name)
        return _traced(value) if callable(value) and not isinstance(value, type) else value


def _traced(function: Callable[..., object]) -> Callable[..., Any]:
    """`function`, but all its arrays are traced: libraries refuse a mixture of two namespaces."""

    def adopt(x: object, is_new: bool) -> object:
        if type(x) is tuple or type(x) is list:
            return type(x)(adopt(item, is_new) for item in x)
        if isinstance(x, Tracer):
            # The elements of a concrete array would be NumPy's own scalars, which belong to the other namespace.
            return copied(x) if is_new and x.is_concrete else x
        return lift(x) if isinstance(x, np.ndarray | np.generic) and is_supported(x.dtype) else x

    def traced(*args: object, **kwargs: object) -> object:
        result = stand_in(function)(*args, **kwargs)
        return adopt(result, not has_tracers((*args, *kwargs.values()))) if active() else result

    traced.__name__ = traced.__qualname__ = function.__name__
    return traced


def _special(name: str) -> np.ufunc:
    """SciPy looks here for its ufuncs. For one that is missing, it may have a formula in the standard's functions."""
    ufunc = getattr(sys.modules.get("scipy.special._ufuncs"), name)
    if not (isinstance(ufunc, np.ufunc) and ufunc_rule(ufunc, "__call__")):
        raise AttributeError(f"scipy.special.{name} cannot be traced")
    return ufunc


def _writable(function: Callable[..., object]) -> Callable[..., object]:
    """The standard has no read-only arrays, so a library may write to what it broadcast. The copy is fused away."""

    @functools.wraps(function)
    def copying(*args: object, **kwargs: object) -> object:
        result = _traced(function)(*args, **kwargs)
        return tuple(x.copy() for x in result) if isinstance(result, tuple) else result.copy()

    return copying


def _can_cast(from_: Tracer | DTypeLike, to: DTypeLike, /) -> bool:
    return np.can_cast(from_.dtype if isinstance(from_, Tracer) else from_, to)


def _of_dtype(function: Callable[..., object]) -> Callable[[object], object]:
    """The standard lets `finfo` and `iinfo` take an array, where NumPy's take only its dtype."""
    return lambda type, /: function(type.dtype if isinstance(type, np.ndarray | np.generic) else type)


NAMESPACE = Namespace(
    __name__,
    functools.partial(getattr, np),
    linalg=Namespace(f"{__name__}.linalg", lambda name: getattr(np.linalg, name)),
    fft=Namespace(f"{__name__}.fft", lambda name: getattr(np.fft, name)),
    special=Namespace(f"{__name__}.special", _special),
    broadcast_to=_writable(np.broadcast_to),
    broadcast_arrays=_writable(np.broadcast_arrays),
    can_cast=_can_cast,
    finfo=_of_dtype(np.finfo),
    iinfo=_of_dtype(np.iinfo),
)


def _array_namespace(x: object, /, *, api_version: str | None = None) -> Namespace:
    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # refuses an unknown version
    watch_library_call()
    return NAMESPACE


def _to_device(x: object, device: Literal["cpu"], /, *, stream: int | None = None) -> object:
    np.empty(0).to_device(device, stream=stream)  # refuses all but the CPU
    return x


MEMBERS |= {"__array_namespace__": _array_namespace, "to_device": _to_device}
