"""`jit`: ties the tracer to the runtime, and keeps each function's traces."""

import contextlib
import functools
import inspect
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from fusetrace._io.progress import showing_progress
from fusetrace._jit.modes import DEBUG_NANS, DISABLE_JIT
from fusetrace._jit.tracing import check_function, checked_trace, explaining_depth, importable_name
from fusetrace.ir.errors import Error, InvalidTypeError, InvalidValueError, TracingError
from fusetrace.ir.forking import cached_property, postponing_forks, releasing_on_ctrl_c
from fusetrace.runtime.cuda.arrays import view_of
from fusetrace.tracer.capture.call_trace import captured, name_of
from fusetrace.tracer.capture.lessons import Lessons
from fusetrace.tracer.function import parameter_names
from fusetrace.tracer.process import pause_collector, scoped
from fusetrace.tracer.results import Traced
from fusetrace.tracer.sizes import Sizes
from fusetrace.tracer.sources import recording_calls, user_source
from fusetrace.tracer.trace import active

if TYPE_CHECKING:
    from fusetrace._jit.plans import Plans

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

_TRACES_BEFORE_WARNING = 16


class CacheInfo(NamedTuple):
    """What `cache_info()` of a jitted function returns."""

    hits: int
    traces: int
    last_retrace: str | None  # why the latest trace, if it was not the first, was needed


@overload
def jit(
    fun: Callable[P, R],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    shapeless: bool = False,
    device: str = "cpu",
) -> "Jitted[P, R]": ...
@overload
def jit(
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    shapeless: bool = False,
    device: str = "cpu",
) -> "Callable[[Callable[P, R]], Jitted[P, R]]": ...
def jit(
    fun: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    shapeless: bool = False,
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

    Arrays, NumPy scalars and floats are traced. So is an int once it has changed, unless tracing needs its value.
    Every other argument is static, as are those that `static_argnums` or `static_argnames` give.
    With `shapeless`, one compilation serves all sizes of the arguments, as far as the function allows.
    With `device="cuda"` it runs on an NVIDIA GPU, which needs the `cuda` extra.
    """
    if device not in ("cpu", "cuda"):
        raise InvalidValueError(f"unknown device {device!r}: the devices are 'cpu' and 'cuda'", user_source())
    configured = functools.partial(
        jit, static_argnums=static_argnums, static_argnames=static_argnames, shapeless=shapeless, device=device
    )
    if fun is None:
        return configured
    if isinstance(fun, staticmethod | classmethod):
        return type(fun)(configured(fun.__func__))
    check_function(fun, "jit", "ft.jit(f)(x), not ft.jit(f(x))")
    if inspect.isgeneratorfunction(fun) or inspect.iscoroutinefunction(fun):
        raise InvalidTypeError(f"jit takes a function that returns its results, not {fun!r}", user_source())
    return Jitted(fun, _static_arguments(fun, static_argnums, static_argnames), bool(shapeless), device)


def set_num_threads(n: int) -> None:
    """Let compiled functions use up to `n` threads. Results do not depend on it.

    The default is FUSETRACE_NUM_THREADS, or else the number of CPUs that the process may use.
    """
    if operator.index(n) < 1:
        raise InvalidValueError(f"the number of threads must be at least 1, not {n}", user_source())
    from fusetrace.runtime import support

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


class _Forwarded(property):
    """A method that is a callable of the instance's own. A Python frame between would be a quarter of a tiny call."""

    def __call__(self, instance: object, /, *args: object, **kwargs: object) -> object:
        return self.__get__(instance)(*args, **kwargs)


class Jitted(Generic[P, R_co]):
    """What `jit` returns. From the second call on, it goes straight to native code."""

    def __init__(
        self, fun: Callable[P, R_co], static: frozenset[int | str], shapeless: bool = False, device: str = "cpu"
    ) -> None:
        vars(self).update(vars(fun) if inspect.isfunction(fun) else {}, __name__=name_of(fun))
        functools.update_wrapper(self, fun, updated=())
        self._fun: Callable[..., Any] = fun
        self._static, self._shapeless, self._device = static, shapeless, device
        self._call: Callable[..., object] = self._miss
        self._plans: Plans | None = None
        self._traces = 0
        self._checks_nans = False
        self._lessons = Lessons(is_for_calls=True)
        self._last_retrace: str | None = None
        self._locks: dict[int, threading.RLock] = {}  # by process, since a fork can copy one that is held

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    else:
        __call__ = _Forwarded(operator.attrgetter("_call"))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "Jitted[..., R_co]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return importable_name(self) or (Jitted, (self._fun, self._static, self._shapeless, self._device))

    def __repr__(self) -> str:
        return f"jit({self._fun!r})"

    def cache_info(self) -> CacheInfo:
        """The calls that found a trace, the traces made, and why the last retrace happened."""
        return CacheInfo(self._plans.hits if self._plans else 0, self._traces, self._last_retrace)

    def _miss(self, /, *args: object, **kwargs: object) -> object:
        is_disabled = DISABLE_JIT.is_on()
        if trace := active():
            if self._device == "cuda" and not (trace.settings.may_run_on_gpu or is_disabled):
                advice = 'Put ft.jit(device="cuda") outermost, as in ft.jit(ft.grad(f), device="cuda").'
                message = f'{name_of(self._fun)} is for device="cuda", but what calls it here runs on the CPU.'
                raise TracingError(f"{message} {advice}", user_source())
            return captured(self._fun)(*args, **kwargs)
        if is_disabled:
            return self._fun(*args, **kwargs)
        chosen = self._for_debugging if DEBUG_NANS.is_on() else self
        lock = chosen._locks.setdefault(os.getpid(), threading.RLock())
        return releasing_on_ctrl_c(functools.partial(chosen._find_or_compile, args, kwargs, lock), lock)

    @cached_property
    def _for_debugging(self) -> "Jitted[P, R_co]":
        """The same function with traces of its own, which know the user's calls and check for NaN."""
        twin = Jitted[P, R_co](self._fun, self._static, self._shapeless, self._device)
        twin._checks_nans = True
        return twin

    def _find_or_compile(self, args: tuple[Any, ...], kwargs: dict[str, Any], lock: "threading.RLock") -> Any:
        while True:
            traces = self._traces
            if self._plans and (result := self._plans.attempt(args, kwargs)) is not self._plans.no_fit:
                return result
            with lock:
                if traces == self._traces:  # else another thread may have made the trace that this needs
                    traced, run = self._compile(args, kwargs)
                    break
        # Tracing may have moved on state that the guards read, so this call goes around them.
        return traced.complete(run(*[leaf.obj for leaf in traced.leaves]))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_for_call: bool = False) -> Traced:
        options: dict[str, Any] = {"device_view": view_of} if self._device == "cuda" else {"commits": True}
        if is_for_call:
            options |= {"skips_unread": True, "lessons": self._lessons, "run_partly": self._run_once}
        if self._shapeless:
            # An error may be due to a size that is not known. If not, it comes again, and with numbers.
            with contextlib.suppress(Error):
                return checked_trace(
                    self._fun, args, kwargs, self._static, sizes=Sizes(True, may_freeze=True), **options
                )
        return checked_trace(self._fun, args, kwargs, self._static, **options)

    def _run_once(self, traced: Traced) -> None:
        """Run a trace that no later call is to use."""
        from fusetrace._jit.plans import Plans

        Plans(self._miss).compile(traced, self._device).run(*[leaf.obj for leaf in traced.leaves])

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Traced, Callable[..., Any]]:
        with postponing_forks:
            from fusetrace._jit.plans import Plans

        plans = self._plans = self._plans or Plans(self._miss, self._checks_nans)
        reason = plans.why_none_fits()

        def trace_and_compile() -> tuple[Traced, Callable[..., object]]:
            pause_collector()
            with recording_calls() if self._checks_nans else contextlib.nullcontext():
                traced = self._trace(args, kwargs, is_for_call=True)
            with explaining_depth():
                return traced, plans.compile(traced, self._device).run

        with showing_progress(name_of(self._fun)):
            traced, run = scoped(trace_and_compile)
        if not (DISABLE_JIT.is_in_environment() or DEBUG_NANS.is_in_environment()):  # which native code does not read
            self._call = plans.call
        self._traces, self._last_retrace = self._traces + 1, reason
        if self._traces == _TRACES_BEFORE_WARNING:
            message = f"{name_of(self._fun)} has been compiled {self._traces} times, most recently because {reason}."
            advice = "Each new shape needs a trace, unless `shapeless=True`, and so does each value that tracing needs."
            warnings.warn(f"{message} {advice}", stacklevel=5)
        return traced, run


def device_of(fun: Callable[..., Any]) -> str:
    """The device that a function or method is jitted for."""
    fun = fun.__func__ if isinstance(fun, MethodType) else fun
    return fun._device if isinstance(fun, Jitted) else "cpu"


def trace(fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """Trace a call as `jit` would, of a function that may be jitted already."""
    if isinstance(fun, MethodType) and isinstance(fun.__func__, Jitted):
        return trace(fun.__func__, (fun.__self__, *args), kwargs)
    return fun._trace(args, kwargs) if isinstance(fun, Jitted) else checked_trace(fun, args, kwargs, commits=True)
