"""`jit`: ties the tracer to the runtime, and keeps each function's traces."""

import functools
import inspect
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np

from fusetrace._calls import checked_trace
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.passes.optimize import optimize
from fusetrace.runtime import support
from fusetrace.runtime.calls import CallPlan, Dispatch, Signature
from fusetrace.runtime.executable import Executable
from fusetrace.runtime.guards import FIRST_ROW, Guard
from fusetrace.tracer.function import Traced, captured, name_of, parameter_names
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

_MOST_TRACES = 512  # kept for each function
_TRACES_BEFORE_WARNING = 16
_compilers: "weakref.WeakKeyDictionary[Callable[..., Any], weakref.ref[Compiler]]" = weakref.WeakKeyDictionary()


class CacheInfo(NamedTuple):
    """What `cache_info()` of a jitted function returns."""

    hits: int
    traces: int
    last_retrace: str | None  # why the latest trace, if it was not the first, was needed


class Jitted(Protocol[P, R_co]):
    """A jitted function, as a type checker sees it."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "Jitted[..., R_co]": ...

    def cache_info(self) -> CacheInfo:
        """The calls that found a trace, the traces made, and why the last retrace happened."""


@overload
def jit(
    fun: Callable[P, R],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    device: str = "cpu",
) -> Jitted[P, R]: ...
@overload
def jit(
    *, static_argnums: int | Iterable[int] = (), static_argnames: str | Iterable[str] = (), device: str = "cpu"
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    fun: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    device: str = "cpu",
) -> Any:
    """Compile a NumPy function, once for each combination of shapes, dtypes and static values.

    >>> @jit
    ... def step(w, g, lr):
    ...     w -= lr * g
    >>> w = np.ones(2)
    >>> step(w, np.array([1.0, 2.0]), 0.25)
    >>> w
    array([0.75, 0.5 ])

    Arrays, NumPy scalars and floats are traced, and every other argument is static. So are those that
    `static_argnums` or `static_argnames` give: the function may branch on their values.
    """
    if device != "cpu":
        raise InvalidValueError(f"unknown device {device!r}: the only one is 'cpu'", user_source())
    if fun is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames, device=device)
    if isinstance(fun, staticmethod | classmethod):
        return type(fun)(
            jit(fun.__func__, static_argnums=static_argnums, static_argnames=static_argnames, device=device)
        )
    if not callable(fun) or inspect.isgeneratorfunction(fun) or inspect.iscoroutinefunction(fun):
        raise InvalidTypeError(f"jit takes a function that returns its results, not {fun!r}", user_source())
    compiler = Compiler(fun, _static_arguments(fun, static_argnums, static_argnames))

    # A plain function binds as a method and pickles as the user's would.
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return compiler.call(args, kwargs)

    jitted.__name__ = jitted.__qualname__ = name_of(fun)
    functools.update_wrapper(jitted, fun, updated=("__dict__",) if inspect.isfunction(fun) else ())
    jitted.cache_info = compiler.cache_info  # type: ignore[attr-defined]
    _compilers[jitted] = weakref.ref(compiler)
    return jitted


def set_num_threads(n: int) -> None:
    """Let compiled functions use up to `n` threads. Results do not depend on it.

    The default is FUSETRACE_NUM_THREADS, or else the number of CPUs that the process may use.
    """
    if operator.index(n) < 1:
        raise InvalidValueError(f"the number of threads must be at least 1, not {n}", user_source())
    support.set_num_threads(operator.index(n))


def _static_arguments(
    fun: Callable[..., Any], numbers: int | Iterable[int], names: str | Iterable[str]
) -> frozenset[int | str]:
    """Each static argument by both position and keyword, since a call may give it either way."""
    static: set[int | str] = {*([numbers] if isinstance(numbers, int) else map(operator.index, numbers))}
    static |= {names} if isinstance(names, str) else set(names)
    if not static:
        return frozenset()
    positional, parameters = parameter_names(fun), inspect.signature(fun).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    for key in static:
        known = -len(positional) <= key < len(positional) if isinstance(key, int) else key in parameters
        if not (
            known
            or (inspect.Parameter.VAR_POSITIONAL if isinstance(key, int) else inspect.Parameter.VAR_KEYWORD) in kinds
        ):
            raise InvalidValueError(f"{name_of(fun)} has no argument {key!r} to make static", user_source())
    for n, name in enumerate(positional):
        if static & {n, name} or (n - len(positional) in static and inspect.Parameter.VAR_POSITIONAL not in kinds):
            static |= {n, name}
    return frozenset(static)


def compiler_of(fun: Callable[..., Any]) -> "Compiler":
    """The compiler behind a jitted function, or a new one for any other."""
    reference = _compilers.get(fun) if inspect.isfunction(fun) else None
    return (reference and reference()) or Compiler(fun, frozenset())


class Compiler:
    """The traces of one function. `call(args, kwargs)` is native code from the second call on."""

    def __init__(self, fun: Callable[..., Any], static: frozenset[int | str]) -> None:
        self.fun, self.static = fun, static
        self.call: Callable[[tuple[Any, ...], dict[str, Any]], Any] = self._miss
        self._dispatch: Dispatch | None = None
        self._reasons: weakref.WeakKeyDictionary[CallPlan, list[str]] = weakref.WeakKeyDictionary()
        self._traces = 0
        self._last_retrace: str | None = None
        self._locks: dict[int, threading.RLock] = {}  # by process, since a fork can copy one that is held

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.fun, self.static)

    def cache_info(self) -> CacheInfo:
        """The calls that found a trace, the traces made, and why the last retrace happened."""
        return CacheInfo(self._dispatch.hits if self._dispatch else 0, self._traces, self._last_retrace)

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        """Trace a call."""
        return checked_trace(self.fun, args, kwargs, self.static)

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if active():
            return captured(self.fun)(*args, **kwargs)
        if os.environ.get("FUSETRACE_DISABLE_JIT", "0") not in ("", "0"):
            return self.fun(*args, **kwargs)
        while True:
            traces = self._traces
            if self._dispatch and (result := self._dispatch.attempt(args, kwargs)) is not support.NO_FIT:
                return result
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                if traces == self._traces:  # else another thread may have made the trace that this needs
                    traced, plan = self._compile(args, kwargs)
                    break
        # Tracing may have moved on state that the guards read, so this call goes around them.
        return traced.complete(plan.run(*[leaf.obj for leaf in traced.leaves]))

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Traced, CallPlan]:
        reason = self._why_none_fits()
        traced = self.trace(args, kwargs)
        plan = CallPlan(Executable(optimize(traced.graph), traced.written), _signature(traced))
        self._dispatch = self._dispatch or Dispatch(self._miss)
        self._dispatch.add(plan, _MOST_TRACES)
        self.call = self._dispatch.call
        self._reasons[plan] = [*traced.guards.reasons, "the arguments now share memory"]
        self._traces, self._last_retrace = self._traces + 1, reason
        if self._traces == _TRACES_BEFORE_WARNING:
            message = f"{name_of(self.fun)} has been compiled {self._traces} times, most recently because {reason}."
            warnings.warn(f"{message} A number that changes is best passed as a float or a NumPy scalar.", stacklevel=4)
        return traced, plan

    def _why_none_fits(self) -> str | None:
        """What the trace that came closest failed on."""
        plan = max(self._dispatch.plans, key=lambda plan: plan.failed_row) if self._dispatch else None
        return self._reasons[plan][plan.failed_row] if plan else None


def _signature(traced: Traced) -> Signature:
    return Signature(
        [Guard(*row) for row in traced.guards.rows[FIRST_ROW:]],
        [leaf.register for leaf in traced.leaves],
        frozenset(n for n, leaf in enumerate(traced.leaves) if not isinstance(leaf.obj, np.ndarray)),
        traced.scalar_results,
        None if traced.finish.is_trivial and not traced.exposed else traced.finish,
        traced.exposed,
    )
