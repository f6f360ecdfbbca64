"""What converted code calls in place of each function.

| The function | Is replaced by |
|---|---|
| the user's own, also as a method, a `partial`, or under `numba.njit` or `np.errstate` | its converted version |
| one that calls a function that it is given, such as `map` | one that converts that first |
| a built-in that must return a real number, such as `float` | ours, from `tracer/python/` |
| one of SciPy's that we have a version of | that, from `tracer/scipy/` |
| a library's, whose result may be different in a later call | one that guards it, or notes the snapshot |
| any other, once there are runs or `OneOf`s | one that first takes those out of the arguments |

Runs and `OneOf`s are the *proxies* that a merge may leave in the user's objects. See `merging/`.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, TypeVar, cast

import numpy as np

from fusetrace.ir.types import is_scalar_type
from fusetrace.tracer.array import Tracer, as_number
from fusetrace.tracer.capture.call_trace import adopted, captured, current_captures
from fusetrace.tracer.capture.callables import is_dispatcher
from fusetrace.tracer.capture.namespaces import ModuleStandIn
from fusetrace.tracer.capture.walk import is_users_function
from fusetrace.tracer.control_flow import sequences
from fusetrace.tracer.control_flow.branches import truth
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.folds import Collector, collector_for, fold
from fusetrace.tracer.control_flow.iterables import TracedRange, make_range, steps_of
from fusetrace.tracer.control_flow.merging.one_of import for_each, replaced
from fusetrace.tracer.control_flow.merging.runs import has_run, length_of
from fusetrace.tracer.control_flow.syntax.units import ENTER, Unit, cells_of, function_of, unit_of
from fusetrace.tracer.numpy import creation
from fusetrace.tracer.numpy.creation import stand_in
from fusetrace.tracer.numpy.dispatch import LOOPS
from fusetrace.tracer.python.functions import REPLACEMENTS
from fusetrace.tracer.routing import routed
from fusetrace.tracer.sizes import largest
from fusetrace.tracer.sources import package_of, user_frame
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.containers import is_users
from fusetrace.tracer.trees.structure import flatten
from fusetrace.tracer.trees.unopened import is_unopened

F = TypeVar("F", bound=Callable[..., object])

# These do the same with a list that has a run, or need not look at its items.
_INDIFFERENT = ("append", "extend", "copy", "clear", "list", "print", "str", "repr", "isinstance", "id", "callable")
# The functions that call a function that they are given, by id, with the position and the keyword of that argument.
_CALLING_BACK: dict[int, tuple[int | None, str | None]] = {
    **dict.fromkeys(map(id, (map, filter, functools.reduce, itertools.starmap, np.fromfunction)), (0, "function")),
    **dict.fromkeys(map(id, (itertools.takewhile, itertools.dropwhile, itertools.filterfalse)), (0, None)),
    **dict.fromkeys(map(id, (min, max, sorted)), (None, "key")),
    id(itertools.accumulate): (1, "func"),
}
_BACKWARDS = slice(None, None, -1)


class Converter:
    """Converts functions so that they enter a frame of this class, given their unit and their variables."""

    def __init__(self, frame: Callable[[Unit, FunctionType], object]) -> None:
        self.frame = frame
        self.builtins: dict[object, Callable[..., object]] = {
            **REPLACEMENTS,
            range: make_range,
            len: _len,
            type: _type,
            sum: self._sum,
        }

    def callee(self, function: Any, has_proxies: bool = False) -> Any:
        """What to call for `function`."""
        return current_captures().library_calls.watched(function, self._replacement(function, has_proxies))

    def _replacement(self, function: Any, has_proxies: bool) -> Any:
        kind = type(function)
        if id(creation.original_of(function)) in _CALLING_BACK:
            chosen: Callable[..., object] = functools.partial(self._with_callback, function)
            return functools.partial(self._without_proxies, function, chosen) if has_proxies else chosen
        if is_dispatcher(function):
            return functools.partial(self._dispatch, function)
        if _is_transparent_wrapper(function):
            return self._through_decorator(function)
        if kind is FunctionType:
            chosen = self.converted(function) if is_users_function(function) else routed(function)
        elif kind is BuiltinFunctionType or kind is type:
            chosen = self.builtins.get(function) or (make_range if _is_numbas(function, "prange") else function)
            if is_scalar_type(function):  # as in `x.dtype.type(1)`, which reads no attribute of `np`
                chosen = stand_in(function, only_traced=True)
            is_foreign = has_proxies and not _is_users_class(function)
            return functools.partial(self._without_proxies, function, chosen) if is_foreign else chosen
        elif kind is MethodType:
            if isinstance(function.__self__, Collector):
                return function
            inner = self._replacement(function.__func__, False)
            chosen = function if inner is function.__func__ else MethodType(inner, function.__self__)
        elif kind is functools.partial:
            return functools.partial(self.callee(function.func, has_proxies), *function.args, **function.keywords)
        elif kind is np.vectorize and function.pyfunc is not vars(np)["_NoValue"]:  # without, it is a decorator
            chosen = functools.partial(LOOPS["vectorize"], function)
        elif _is_numbas(kind, "CPUDispatcher"):
            return functools.partial(self._njit, function)
        elif type(method := getattr(kind, "__call__", None)) is FunctionType and is_users_function(method):  # noqa: B004
            chosen = MethodType(self.converted(method), function)
        else:
            chosen = routed(function)
        is_foreign = has_proxies and chosen is function and not _is_users_class(function)
        return functools.partial(self._without_proxies, function, chosen) if is_foreign else chosen

    def converted(self, function: F) -> F:
        """The converted version of a Python function, which has its globals, closure and defaults."""
        assert isinstance(function, FunctionType)
        own: FunctionType = adopted(function)
        if (unit := unit_of(own)) is None:
            if active():
                context().unconverted.add(own)
            return cast(F, own)
        twin = self.of_unit(unit, cells_of(own), own.__globals__)
        twin.__defaults__, twin.__kwdefaults__ = own.__defaults__, own.__kwdefaults__
        return cast(F, twin)

    def of_unit(self, unit: Unit, cells: Mapping[str, CellType], module: dict[str, object]) -> FunctionType:
        """The function that runs `unit` within the variables `cells`."""
        return function_of(unit.code, {**cells, ENTER: CellType(functools.partial(self.frame, unit))}, module)

    def with_converted_key(self, kwargs: Mapping[str, object]) -> dict[str, object]:
        """The keyword arguments of a built-in such as `min`, which calls its `key` where converted code cannot see."""
        return {name: self.callee(x) if name == "key" else x for name, x in kwargs.items()}

    def _njit(self, dispatcher: Any, /, *args: object, **kwargs: object) -> object:
        is_traced = any(isinstance(leaf, Tracer) for leaf in flatten([args, kwargs])[0])
        is_traced &= is_users_function(dispatcher.py_func)  # a library's may use what only Numba can run
        return (self.callee(captured(dispatcher.py_func)) if is_traced else dispatcher)(*args, **kwargs)

    def _with_callback(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Call one of the `_CALLING_BACK`, or our version of it, with the function that it is given converted."""
        position, keyword = _CALLING_BACK[id(creation.original_of(function))]
        given = [self.callee(x) if n == position else x for n, x in enumerate(args)]
        options = {name: self.callee(x) if name == keyword else x for name, x in kwargs.items()}
        return REPLACEMENTS.get(function, function)(*given, **options)

    def _through_decorator(self, wrapper: FunctionType) -> FunctionType:
        """A decorator's wrapper, around the converted version of what it has decorated."""
        cells = cells_of(wrapper)
        converted = {"func": CellType(self.callee(cells["func"].cell_contents))}
        return function_of(wrapper.__code__, cells | converted, wrapper.__globals__)

    def _dispatch(self, dispatcher: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """A call of a function under `functools.singledispatch`."""
        chosen = self.callee(vars(dispatcher)["dispatch"](args[0].__class__)) if args else dispatcher
        return chosen(*args, **kwargs)

    def _sum(self, *args: Any, **kwargs: Any) -> object:
        is_traced = args and isinstance(args[0], Tracer | TracedRange) and not getattr(args[0], "is_concrete", False)
        return self._folded(sum, args, kwargs) if is_traced else sum(*args, **kwargs)

    def _folded(self, function: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, object]) -> object:
        if (collector := collector_for(function, args[1:], self.with_converted_key(kwargs))) is None:
            return function(*map(sequences.expanded, args), **kwargs)
        return collector.finish(self.converted(fold)(args[0], collector, collector.start()))

    def _without_proxies(self, original: Any, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        """Call `function`, which is `original` or our version of it, and which knows of neither kind of proxy."""
        name, receiver = getattr(original, "__name__", ""), getattr(original, "__self__", None)
        is_pythons = type(original) in (BuiltinFunctionType, type)
        if (choice := sequences.first_choice((args, kwargs), 4)) and not (is_pythons and name in ("append", "print")):

            def call(value: object) -> object:
                given, keywords = replaced((args, kwargs), choice[0], value)
                return self._without_proxies(original, function, *given, **keywords)

            return for_each(choice[0], call)
        if is_pythons and has_run(receiver) and name not in _INDIFFERENT:
            if name == "pop" and isinstance(receiver, list):
                return sequences.pop(receiver, *args)
            if name == "reverse" and isinstance(receiver, list):
                return receiver.__setitem__(slice(None), sequences.sliced(receiver, _BACKWARDS))
            sequences.expanded(receiver)
        if not sequences.holds_run((args, kwargs), 4) or (is_pythons and name in (*_INDIFFERENT, "len", "type")):
            return function(*args, **kwargs)
        if original is bool:
            return truth(*args)
        if original is reversed and has_run(args[0]):
            return sequences.sliced(args[0], _BACKWARDS)  # a list, since only those can hold a run
        if _is_numpys(original):
            return sequences.call_numpy(function, args, kwargs)
        if is_pythons and name in ("sum", "min", "max", "any", "all") and has_run(args[0]):
            return self._folded(original, args, kwargs)
        sequences.expand_all((args, kwargs))
        return function(*args, **kwargs)


def _len(x: Any, /) -> object:
    if type(x) is TracedRange and (steps := steps_of(x)):
        return as_number(largest(steps.limit, 0))
    return as_number(length_of(x)) if has_run(x) else REPLACEMENTS[len](x)


def _type(*args: Any, **kwargs: Any) -> object:
    if len(args) == 3 and (frame := user_frame()):  # a class takes the name of its module from the caller
        return type(args[0], args[1], {"__module__": frame.f_globals.get("__name__"), **args[2]}, **kwargs)
    x = args[0] if len(args) == 1 else None
    is_stand_in = is_unopened(x) or type(x) is ModuleStandIn or (isinstance(x, Tracer) and x.form == "python")
    return x.__class__ if is_stand_in else type(*args, **kwargs)


def _is_transparent_wrapper(function: object) -> bool:
    """Whether `function` is what `contextmanager`, `np.errstate` or their like put around the function `func`."""
    return (
        type(function) is FunctionType
        and "func" in function.__code__.co_freevars
        and hasattr(function, "__wrapped__")
        and package_of(function.__globals__.get("__name__")) in ("contextlib", "numpy")
    )


def _is_numbas(x: object, name: str) -> bool:
    return getattr(x, "__name__", None) == name and package_of(getattr(x, "__module__", None)) == "numba"


def _is_numpys(function: object) -> bool:
    module = getattr(function, "__module__", None)
    is_method = isinstance(getattr(function, "__self__", None), Tracer)
    return is_method or isinstance(function, np.ufunc) or module == creation.__name__ or package_of(module) == "numpy"


def _is_users_class(function: object) -> bool:
    """Its `__init__` is converted, if it does more than store its arguments."""
    return isinstance(function, type) and is_users(function.__module__)
