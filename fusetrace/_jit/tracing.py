"""Where a trace begins, and how a transform runs when there is no `jit` around it."""

import contextlib
import functools
import reprlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fusetrace._io.progress import showing_progress
from fusetrace._jit.modes import DEBUG_NANS
from fusetrace._jit.nans import NanCheck, arguments_of
from fusetrace.ir.builder import cut
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, NestingError
from fusetrace.ir.forking import releasing_on_ctrl_c
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.passes.optimize import optimize
from fusetrace.runtime import activity
from fusetrace.runtime.overlap import find_overlap
from fusetrace.tracer.capture.call_trace import name_of
from fusetrace.tracer.capture.reads import too_deep
from fusetrace.tracer.function import trace_call
from fusetrace.tracer.process import Switch, scoped
from fusetrace.tracer.results import Traced
from fusetrace.tracer.sources import is_cloudpickling, recording_calls, user_source
from fusetrace.tracer.trace import active

P = ParamSpec("P")
R = TypeVar("R")

_tracing = Switch(*[functools.partial(activity.divert, "tracing", holds) for holds in (True, False)])


@contextlib.contextmanager
def explaining_depth() -> Iterator[None]:
    """Around a stage of the compiler. All of them recurse into nested loops and branches."""
    try:
        yield
    except NestingError:
        raise
    except RecursionError as error:
        raise too_deep("the function's calls, loops, branches or containers") from error


def checked_trace(
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    static: Collection[int | str] = (),
    once: bool = False,
    **options: Any,
) -> Traced:
    """Trace a call, and refuse it if it writes to arguments that overlap."""

    def trace() -> Traced:
        _tracing.hold()
        return trace_call(fun, args, kwargs, static, once, **options)

    with explaining_depth(), contextlib.nullcontext() if once else showing_progress(name_of(fun)):
        traced = releasing_on_ctrl_c(lambda: scoped(trace))
    if overlap := find_overlap([leaf.obj for leaf in traced.leaves], traced.written):
        written, other = (f"`{traced.leaves[n].path}`" for n in overlap)
        shared = "its own elements overlap" if written == other else f"it shares part of its memory with {other}"
        advice = "Pass a copy, or pass the whole array and slice it inside."
        raise InvalidValueError(f"{name_of(fun)} writes to {written}, but {shared}. {advice}", user_source())
    return traced


def in_trace(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, which needs a trace. Outside of one it gets its own, which NumPy then runs."""

    @functools.wraps(function)
    def entered(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = function(*args, **kwargs) if active() else _interpret(function, args, kwargs)
        return result

    return entered


def check_function(fun: object, taker: str, example: str) -> None:
    """Refuse what cannot be called, which is most often the result of a call."""
    if not callable(fun):
        found = f"an array of shape {fun.shape}" if isinstance(fun, np.ndarray) else reprlib.repr(fun)
        advice = f"Pass the function itself, and its arguments apart: {example}."
        raise InvalidTypeError(f"{taker} takes a function, not {found}. {advice}", user_source())


def derived(fun: Callable[..., Any], body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, which is a transform of `fun`, with the name and signature of `fun`."""
    check_function(fun, "a transform", "ft.grad(f)(x), not ft.grad(f(x))")
    body.__name__ = body.__qualname__ = name_of(fun)
    return in_trace(functools.update_wrapper(body, fun, updated=()))


def importable_name(function: Any) -> str | None:
    """The name to pickle a function object by, if it has one.

    cloudpickle sends the functions of `__main__` by value, since its workers cannot import them.
    """
    name = getattr(function, "__qualname__", "")
    found: Any = sys.modules.get(function.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    by_value = function.__module__ == "__main__" and is_cloudpickling()
    return name if found is function and not by_value else None


def _interpret(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with recording_calls() if DEBUG_NANS.is_on() else contextlib.nullcontext():
        traced = checked_trace(function, args, kwargs, once=True, skips_unread=True)
    arrays = arguments_of(traced.graph, [leaf.obj for leaf in traced.leaves])
    with explaining_depth():
        outputs = [np.array(x, order="C") for x in interpret(optimize(traced.graph), arrays)]
    if DEBUG_NANS.is_on():
        NanCheck(traced).check(arrays, outputs)
    results, finals = cut(outputs, len(outputs) - len(traced.written))
    for position, final in zip(traced.written, finals):
        np.copyto(traced.leaves[position].obj, final)
    return traced.complete(results)
