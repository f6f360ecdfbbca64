"""Routes each NumPy call on traced arrays: to NumPy itself, to our version of it, or to an error.

Our version of a function is its *rule*. `call` tries these in turn:

1. A call from inside a rule goes straight to the next rule.
2. An argument may take the call over: an `Overriding` of ours, or an array-like object of the user's.
3. If every array is still concrete, NumPy does the work, and nothing is recorded.
4. The rule records primitives.
5. With no rule for this form of the call, NumPy gets the arguments' values, if those are known while tracing.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from fusetrace.ir.errors import COUNTERPARTS, Error, InvalidTypeError, TracingError, counterpart
from fusetrace.ir.sizes import UndecidableError
from fusetrace.ir.types import Array, is_supported
from fusetrace.tracer.array import Tracer, in_form, wrap_concrete
from fusetrace.tracer.numpy.array_likes import array_likes_in, converted, own_override, uses_own_method
from fusetrace.tracer.refusals.advice import CALLBACK, NUMPY_KEYWORDS
from fusetrace.tracer.refusals.log import forgive
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active, current, record_maybe_aliases
from fusetrace.tracer.trees.containers import INSTANCES

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")


class Rule(NamedTuple):
    """Our version of a NumPy function. One that `aliases` may return a view of its first argument."""

    function: Callable[..., object]
    aliases: bool = False
    name: str = ""  # as the user writes it, if the function itself does not tell


RULES: dict[object, Rule] = {}
# The loops of the program, "scan", "while" and "vectorize", for the few rules that need one. `transforms` is written
# with the rules, and so enters its functions here instead of being imported. Rules use `loops.py`.
LOOPS: dict[str, Callable[..., Any]] = {}
# The classes of a library's objects that hold traced arrays as attributes, such as sparse matrices.
HOLDERS: list[type] = []
_LEFT_OUT = vars(np)["_NoValue"]


class UnsupportedError(Exception):
    """A rule does not cover this form of its function. The argument says which form."""


class Overriding:
    """An argument that is no array, and that takes over the calls that it is given to."""

    def call(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """`function(*args, **kwargs)`."""
        raise NotImplementedError

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for a use that it does not have."""
        raise NotImplementedError


def implements(*functions: object, aliases: bool = False) -> Callable[[F], F]:
    """Register our version of some NumPy functions. It may raise NumPy's plain errors.

    Say that it `aliases` if NumPy's result may be a view of the first argument, so that the two keep one storage.
    """

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(functions, Rule(function, aliases)))
        return function

    return register


def tracers_in(value: object) -> Iterator[Tracer]:
    """The traced arrays in an argument, or in its lists, tuples and slices."""
    if isinstance(value, Tracer):
        yield value
    elif type(value) is slice:
        yield from tracers_in((value.start, value.stop, value.step))
    elif isinstance(value, list | tuple):
        for item in value:
            if type(item) not in (int, float):
                yield from tracers_in(item)
    elif HOLDERS and isinstance(value, tuple(HOLDERS)):
        yield from tracers_in(list(INSTANCES.entries(value).values()))


def has_tracers(value: object) -> bool:
    """Whether `tracers_in` finds any."""
    return next(tracers_in(value), None) is not None


def call(
    function: Callable[..., object], rule: Rule | None, args: Sequence[object], kwargs: Mapping[str, object]
) -> Any:
    """`function(*args, **kwargs)`, where the arguments may hold traced arrays."""
    trace = active()
    if kwargs:  # a wrapper may pass on NumPy's mark for an argument that was left out
        kwargs = {name: x for name, x in kwargs.items() if x is not _LEFT_OUT}
    if trace and trace.in_numpy and rule:
        return rule.function(*args, **kwargs)
    for x in (*args, *kwargs.values()):
        if isinstance(x, Overriding):
            return type(x).call(x, function, args, kwargs)
    if trace and (array_likes := list(array_likes_in((*args, *kwargs.values())))):
        return _with_array_likes(function, rule, array_likes, args, kwargs)
    tracers = list(tracers_in((*args, *kwargs.values())))
    # NumPy's view of a concrete array would not see a traced value that is written to the array later.
    keeps_view = trace and rule and rule.aliases and args and isinstance(args[0], Tracer)
    if all(x.is_concrete for x in tracers) and not keeps_view:
        return _in_numpy(function, args, kwargs, Tracer.as_concrete)
    name = (rule and rule.name) or _name(function)
    try:
        if rule is None:
            raise UnsupportedError
        return guarded(name, rule.function, args, kwargs)
    except UnsupportedError as error:
        what = f"{name} {error}".strip()
    advice = f"fusetrace cannot trace {what}: write it with other functions, or call it outside or through {CALLBACK}."
    try:
        return _in_numpy(function, args, kwargs, lambda x: x.value(what if rule and rule.name else name, advice))
    except ValueError as error:
        if "read-only" in str(error) or "writeable" in str(error):  # the values that it got are copies
            raise TracingError(advice, user_source()) from None
        raise


def _with_array_likes(
    function: Callable[..., object],
    rule: Rule | None,
    array_likes: Sequence[object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """As in NumPy, the user's class may take the call over. If it does not, its instances become arrays."""
    ufunc = getattr(function, "__self__", function)
    implementation = getattr(function, "_implementation", None)  # of a function that NumPy dispatches
    for x in array_likes:
        if isinstance(ufunc, np.ufunc) and (override := own_override(x, "__array_ufunc__")):
            result = override(ufunc, "__call__" if function is ufunc else function.__name__, *args, **kwargs)
        elif implementation and (override := own_override(x, "__array_function__")):
            result = override(function, (type(x),), tuple(args), kwargs)
        else:
            continue
        if result is NotImplemented:
            raise InvalidTypeError(f"{_name(function)} is not implemented for a {type(x).__name__}", user_source())
        return result
    if implementation and uses_own_method(function, args):
        return implementation(*args, **kwargs)
    return call(function, rule, [*map(converted, args)], {name: converted(x) for name, x in kwargs.items()})


def guarded(name: str, function: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
    """Run one of our functions for the user's line, and make its errors ours."""
    trace = current()
    outer, trace.source, trace.in_numpy = trace.in_numpy, user_source(), True
    try:
        return function(*args, **kwargs)
    except UndecidableError as error:  # which is raised where the user's line is not known
        forgive(error)
        advice = "Give the array a fixed shape, as `np.where` does in place of a mask."
        raise TracingError(f"{name} cannot be traced here: {error.message}. {advice}", trace.source) from None
    except tuple(COUNTERPARTS) as error:
        if isinstance(error, Error):
            raise
        unexpected = re.search(r"an unexpected keyword argument '(\w+)'", str(error))
        is_from_the_call_itself = error.__traceback__ is not None and error.__traceback__.tb_next is None
        if unexpected and is_from_the_call_itself:
            if ours := NUMPY_KEYWORDS.get(keyword := unexpected[1]):
                raise InvalidTypeError(f"{name} has no argument {keyword!r}. Use {ours!r}.", trace.source) from None
            raise UnsupportedError(f"with the argument {keyword!r}") from None
        raise counterpart(type(error))(f"{name}: {error}", trace.source) from error
    finally:
        trace.in_numpy = outer


@functools.lru_cache(maxsize=1024)  # every call names its function, in case it fails
def _name(function: Callable[..., object]) -> str:
    """A function as the user would write it, such as "np.add.reduce"."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return _name(owner) + ("" if function.__name__ == "__call__" else f".{function.__name__}")
    module = getattr(function, "__module__", None) or ""
    prefix = module.replace("numpy", "np") + "." if module.startswith("numpy") else ""
    return prefix + str(getattr(function, "__qualname__", function.__name__))


def _in_numpy(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    reveal: Callable[[Tracer], Array],
) -> object:
    """Let NumPy do the call on plain arrays, and wrap the arrays that it makes."""
    inputs: list[tuple[Array, Tracer | Array]] = []  # each array that NumPy gets, and the argument behind it

    def unwrap(x: object) -> object:
        if isinstance(x, Tracer):
            inputs.append((array := reveal(x), x))
            return in_form(array, x.form)
        if isinstance(x, np.ndarray):
            inputs.append((x, x))
        if type(x) is slice:
            return slice(unwrap(x.start), unwrap(x.stop), unwrap(x.step))
        if HOLDERS and isinstance(x, tuple(HOLDERS)) and has_tracers(x):
            return INSTANCES.make(type(x), None, {name: unwrap(item) for name, item in INSTANCES.entries(x).items()})
        return type(x)(map(unwrap, x)) if type(x) is list or type(x) is tuple else x

    def wrap(result: Any) -> object:
        if type(result) in (list, tuple):
            return type(result)(map(wrap, result))
        if isinstance(result, tuple) and hasattr(result, "_make"):  # a named tuple
            return result._make(map(wrap, result))
        if type(result) is not np.ndarray:
            return result
        for array, given in inputs:
            if result is array:
                return given
        shared = [given for array, given in inputs if result.base is not None and np.may_share_memory(result, array)]
        traced = [x for x in shared if isinstance(x, Tracer)]
        if not active() or not is_supported(result.dtype) or len(traced) < len(shared):
            return result
        wrapped = wrap_concrete(result)
        for given in traced:
            record_maybe_aliases(given.storage, wrapped.storage)
        return wrapped

    return wrap(function(*map(unwrap, args), **{name: unwrap(x) for name, x in kwargs.items()}))
