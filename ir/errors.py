"""The errors that fusetrace raises. Each is also the built-in that NumPy would raise."""

import linecache
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CUDA_ADVICE = "Install fusetrace with its `cuda` extra: pip install '.[cuda]' in its folder."


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def excerpt(self) -> str:
        """The place and its text, laid out as in a traceback."""
        text = linecache.getline(self.file, self.line).strip()
        return f'  File "{self.file}", line {self.line}' + (f"\n    {text}" if text else "")


class Error(Exception):
    """The base of every error that fusetrace raises."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        Exception.__init__(self, message if source is None else f"{message}\n{source.excerpt()}")
        self.message = message
        for observer in observers:
            observer(self)

    def __str__(self) -> str:
        return str(self.args[0])


# Each is told of every error that is made. The tracer needs to know of those that the traced function catches.
observers: list[Callable[[Error], None]] = []


class TracingError(Error, TypeError):
    """The function does something that a trace cannot record, though it would work without one."""


class InvalidTypeError(Error, TypeError):
    """An operation does not accept these types."""


class InvalidValueError(Error, ValueError):
    """An operation does not accept these shapes or values."""


class InvalidIndexError(Error, IndexError):
    """An index is out of range or malformed."""


class InvalidAxisError(Error, np.exceptions.AxisError):
    """An axis is out of range."""


class MissingKeyError(Error, KeyError):
    """A name matches nothing."""


class MissingAttributeError(Error, AttributeError):
    """A name is another library's."""


class OutOfRangeError(Error, OverflowError):
    """A number does not fit its type."""


class DivisionError(Error, ZeroDivisionError):
    """A Python float was divided by zero."""


class NanError(Error, FloatingPointError):
    """Under `debug_nans`, a call's result holds a NaN."""


class LinAlgError(Error, np.linalg.LinAlgError):
    """A matrix does not suit a function of `np.linalg`."""


class OutOfMemoryError(Error, MemoryError):
    """A compiled program could not get its working memory."""


class ToolError(Error, RuntimeError):
    """A program of the system's, such as the linker, is missing or has failed."""


class PlatformError(Error, RuntimeError):
    """This system or this Python cannot run compiled code."""


class NestingError(Error, RecursionError):
    """Objects, calls, loops or branches are nested more deeply than Python's stack allows."""


class InternalError(Error, AssertionError):
    """The compiler broke one of its own rules."""


# Most specific first: an AxisError is also a ValueError and an IndexError.
COUNTERPARTS: dict[type[Exception], type[Error]] = {
    np.exceptions.AxisError: InvalidAxisError,
    np.linalg.LinAlgError: LinAlgError,
    IndexError: InvalidIndexError,
    OverflowError: OutOfRangeError,
    ZeroDivisionError: DivisionError,
    ValueError: InvalidValueError,
    TypeError: InvalidTypeError,
}


def counterpart(kind: type[Exception]) -> type[Error]:
    """Our error class that is also a `kind`, which must be covered by `COUNTERPARTS`."""
    return next(ours for builtin, ours in COUNTERPARTS.items() if issubclass(kind, builtin))
