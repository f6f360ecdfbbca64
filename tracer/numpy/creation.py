"""Catches the NumPy calls that NumPy itself would not hand to us, such as `np.zeros(n)`.

While a trace is open, `numpy` and some of its submodules have a class of ours, which gives the tracing thread
stand-ins for functions. Replacing the attributes instead would affect every thread, and break pickling.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fusetrace.ir.types import is_scalar_type
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.bytecode.instructions import ATTRIBUTE_LOADS, running
from fusetrace.tracer.numpy.array_likes import array_likes_in
from fusetrace.tracer.numpy.dispatch import RULES, Rule, call, tracers_in
from fusetrace.tracer.numpy.functions.arrays.grids import INDEXERS
from fusetrace.tracer.numpy.functions.arrays.making import to_scalar_type
from fusetrace.tracer.numpy.ufuncs.calls import METHODS, ufunc_rule
from fusetrace.tracer.process import Override, class_switch
from fusetrace.tracer.refusals.log import watch_library_call
from fusetrace.tracer.sources import is_library, is_machinery, is_model_code, package_of
from fusetrace.tracer.trace import Trace, active

# These are replaced even where they are not called at once. All others keep their identity there.
_MAKERS = "array asarray asanyarray ascontiguousarray zeros ones empty full eye identity arange linspace"
MAKERS = {id(getattr(np, name)) for name in _MAKERS.split()} | INDEXERS.keys()
_UNSET = {id(np.empty), id(np.ndarray), id(np.empty_like)}  # these leave the elements as they find them
FUNCTION_TYPES: set[type] = {type(np.sum)}  # of those with rules that can be hashed; SciPy's are added
_ORIGINAL = "stands_in_for"
_attribute_of = ModuleType.__getattribute__


class _Indexed:
    """Stands in for an object such as `np.mgrid`."""

    def __init__(self, function: Callable[[object], object]) -> None:
        self.function = function

    def __getitem__(self, key: object) -> object:
        return self.function(key)


def stand_in(function: Any, only_traced: bool = False) -> Any:
    """`function`, seen by the trace. With `only_traced`, as for a library, calls on plain values give plain ones."""
    if id(function) in INDEXERS:
        return _Indexed(_with_rule(*INDEXERS[id(function)], only_traced))
    if is_scalar_type(function):
        return _with_rule(function, Rule(functools.partial(to_scalar_type, function)), only_traced)
    rule = ufunc_rule(function, "__call__") if isinstance(function, np.ufunc) else RULES.get(function)
    return _with_rule(function, rule, only_traced)


def has_rule(obj: object) -> bool:
    """Whether `obj` is a ufunc, or a function of NumPy or SciPy that we have a version of."""
    return isinstance(obj, np.ufunc) or (type(obj) in FUNCTION_TYPES and obj in RULES)


def _with_rule(function: Callable[..., object], rule: Rule | None, only_traced: bool) -> Callable[..., object]:
    def traced(*args: object, **kwargs: object) -> object:
        if only_traced:
            given = (*args, *kwargs.values())
            if all(x.is_concrete for x in tracers_in(given)) and next(array_likes_in(given), None) is None:
                return function(*args, **kwargs)
            watch_library_call()
        return call(_zeroed(function, args, kwargs) if id(function) in _UNSET else function, rule, args, kwargs)

    traced.__name__ = traced.__qualname__ = function.__name__
    vars(traced)[_ORIGINAL] = function
    return traced


def original_of(function: object) -> object:
    """The function that `function` is the `stand_in` of, or else itself."""
    return vars(function).get(_ORIGINAL, function) if type(function) is FunctionType else function


def _zeroed(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> Callable[..., object]:
    """`np.zeros` in place of `np.empty`: leftover bytes would be kept as a constant, while zeros take no memory."""
    if function is np.empty or (function is np.ndarray and len(args) <= 2 and kwargs.keys() <= {"shape", "dtype"}):
        return np.zeros
    return np.zeros_like if function is np.empty_like else function


def route_calls_on(cls: type) -> None:
    """Have NumPy hand us its calls on instances of an array-like class, whose `__array__` gives a traced array."""
    if hasattr(cls, "__array_priority__"):  # which NumPy heeds only in a class without `__array_ufunc__`
        return
    for name in ("__array_ufunc__", "__array_function__"):
        if not hasattr(cls, name):
            Override.install(cls, name, getattr(Tracer, name))


class _WatchedModule(ModuleType):
    """The class of `numpy` during a trace. Other threads, our own code and NumPy's get the real attributes."""

    def __getattribute__(self, name: str) -> object:
        value = _attribute_of(self, name)
        trace = active()
        if trace is None or trace.in_numpy:
            return value
        if is_machinery(frame := sys._getframe(1)) and not is_model_code(frame.f_globals.get("__name__")):
            return value
        return _seen_from(frame, trace, self, name, value)


# Held while the user's function runs.
watching_numpy = class_switch([np, np.linalg, np.fft, np.lib.stride_tricks], _WatchedModule)


def _seen_from(frame: FrameType, trace: Trace, owner: ModuleType, name: str, value: object) -> object:
    """What the code in `frame` gets for `owner.name`: `value` itself, or a stand-in if it is about to be called."""
    bytecode, index = running(frame)
    load = bytecode.instructions[index]
    # Cython code has no frame of its own, and would take a stand-in's result for an ndarray unchecked.
    # An import in the middle of the trace would keep what it gets.
    if load.name not in ATTRIBUTE_LOADS or load.argument != name or frame.f_code.co_name == "<module>":
        return value
    module = frame.f_globals.get("__name__")
    in_library = package_of(module) not in trace.settings.packages and is_library(module) and not is_model_code(module)
    if name in ("random", "polynomial") and not in_library:
        return trace.root.numpy_submodule(value)
    if id(value) in INDEXERS:
        return stand_in(value, in_library)
    if not callable(value) or (isinstance(value, type) and value not in RULES and not is_scalar_type(value)):
        return value
    if bytecode.is_called(index) or (id(value) in MAKERS and not in_library):
        return stand_in(value, in_library or owner is not np)
    if isinstance(value, np.ufunc) and (after := bytecode.instructions[index + 1]).name in ATTRIBUTE_LOADS:
        method = str(after.argument)
        if method in METHODS and bytecode.is_called(index + 1):  # as in `np.add.reduce(...)`
            return SimpleNamespace(**{method: _with_rule(getattr(value, method), ufunc_rule(value, method), True)})
    return value
