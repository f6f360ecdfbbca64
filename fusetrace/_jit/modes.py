"""`disable_jit` and `debug_nans`, which change what the calls of one thread do."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from fusetrace.ir.errors import InvalidTypeError, TracingError
from fusetrace.runtime import activity
from fusetrace.runtime.environment import is_set
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active


class Mode:
    """A setting that a `with` block decides, and outside of any, an environment variable."""

    def __init__(self, variable: str) -> None:
        self._variable = variable
        self._chosen: ContextVar[bool | None] = ContextVar(variable, default=None)

    def is_on(self) -> bool:
        """Whether it holds for this thread now."""
        chosen = self._chosen.get()
        return self.is_in_environment() if chosen is None else chosen

    def is_in_environment(self) -> bool:
        """Whether it holds outside of any block."""
        return is_set(self._variable)

    def set(self, name: str, is_on: bool) -> contextlib.AbstractContextManager[None]:
        """The block of the public function `name`."""
        if callable(is_on):
            raise InvalidTypeError(f"write `with ft.{name}():`, or as a decorator, `@ft.{name}()`", user_source())
        return self._block(name, is_on)

    @contextlib.contextmanager
    def _block(self, name: str, is_on: bool) -> Iterator[None]:
        if active():
            message = f"ft.{name} cannot hold for a part of a traced function. Put it around the outermost call."
            raise TracingError(message, user_source())
        token, reason = self._chosen.set(bool(is_on)), object()
        try:
            activity.divert(reason, True)
            yield
        finally:
            activity.divert(reason, False)
            self._chosen.reset(token)


DISABLE_JIT, DEBUG_NANS = Mode("FUSETRACE_DISABLE_JIT"), Mode("FUSETRACE_DEBUG_NANS")


def disable_jit(disable: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this block, the thread runs jitted functions as plain Python, even those that are compiled already.

    >>> from fusetrace import jit
    >>> with disable_jit():
    ...     jit(lambda x: print(x + 1))(np.arange(3))
    [1 2 3]
    """
    return DISABLE_JIT.set("disable_jit", disable)


def debug_nans(enable: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this block, a call whose result holds a NaN raises `FloatingPointError`, which names what made the NaN.

    That covers jitted functions and transforms. The call then changes nothing.

    >>> from fusetrace import grad
    >>> with debug_nans():  # doctest: +ELLIPSIS, +IGNORE_EXCEPTION_DETAIL
    ...     grad(np.sqrt)(-1.0)
    Traceback (most recent call last):
    NanError: the result of sqrt holds a NaN. It comes from sqrt(-1.0), ...
    """
    return DEBUG_NANS.set("debug_nans", enable)
