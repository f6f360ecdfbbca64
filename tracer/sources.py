"""Tells the user's code from that of libraries, and finds the line that is being traced.

The few callers that we know by name are all at the end, each with the reason why nothing else tells it apart.
"""

import contextlib
import functools
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Literal

from fusetrace.ir.errors import Source
from fusetrace.ir.forking import postponing_forks
from fusetrace.ir.provenance import Caller, DetailedSource

_MACHINERY = ("fusetrace", "numpy", "contextlib")
_COMPREHENSION = re.compile(r"(\.<locals>)?\.<(genexpr|\w+comp)>")  # which counts as the function that it is in
_outside: ContextVar[FrameType | None] = ContextVar("outside", default=None)  # the frame at which `calls` stop


def package_of(module: object) -> str:
    """The top-level package of a module's name."""
    return str(module).partition(".")[0]


def is_machinery(frame: FrameType) -> bool:
    """Whether `frame` runs our code or NumPy's."""
    return _is_machinery(str(dict.get(frame.f_globals, "__name__")))


@functools.cache
def _is_machinery(module: str) -> bool:
    return package_of(module) in _MACHINERY


def user_frame() -> FrameType | None:
    """The innermost frame that is neither ours nor NumPy's."""
    frame = sys._getframe(1).f_back  # the caller is ours
    # This runs for every operation, so `is_machinery` is written out, and gets past the `get` of a `Namespace`.
    while frame is not None and _is_machinery(str(dict.get(frame.f_globals, "__name__"))):
        frame = frame.f_back
    return frame


def user_source() -> Source | None:
    """The line of `user_frame`."""
    frame = user_frame()
    if frame and (outside := _outside.get()):
        return _with_calls(frame, outside)
    return frame and Source(frame.f_code.co_filename, frame.f_lineno)


@contextlib.contextmanager
def recording_calls() -> Iterator[None]:
    """Make `user_source` give a `DetailedSource`, with the user's calls that begin within this block."""
    token = _outside.set(user_frame() or sys._getframe())
    try:
        yield
    finally:
        _outside.reset(token)


def _with_calls(innermost: FrameType, outside: FrameType) -> DetailedSource:
    calls: list[Caller] = []
    for frame, line in traceback.walk_stack(innermost):
        if frame is outside:
            break
        # The front end runs a converted function's loops and branches in frames that have that function's name.
        name = _COMPREHENSION.sub("", frame.f_code.co_qualname).rpartition("<locals>.")[2]
        if not (is_machinery(frame) or (calls and calls[-1].function == name)):
            calls.append(Caller(name, Source(frame.f_code.co_filename, line)))
    source = DetailedSource(innermost.f_code.co_filename, innermost.f_lineno)
    source.calls = tuple(reversed(calls))
    return source


def is_standard(module: object) -> bool:
    """Whether the module with this name is part of Python itself."""
    return _origin_of(str(module), getattr(sys.modules.get(str(module)), "__file__", None)) == "standard"


def is_library(module: object) -> bool:
    """Whether the module with this name is installed code, as opposed to the user's own."""
    return _origin_of(str(module), getattr(sys.modules.get(str(module)), "__file__", None)) != "user"


@functools.lru_cache(maxsize=4096)
def _origin_of(module: str, file: str | None) -> Literal["standard", "installed", "user"]:
    if module == "__main__":
        return "user"
    is_installed = bool(file and file.startswith(_library_folders()))
    if package_of(module) in sys.stdlib_module_names and (file is None or is_installed):
        return "standard"
    return "installed" if is_installed or package_of(module) in _MACHINERY else "user"


@functools.cache
def _library_folders() -> tuple[str, ...]:
    with postponing_forks:
        paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return (*paths, *site.getsitepackages(), site.getusersitepackages())


def is_model_code(module: object) -> bool:
    """Whether the module with this name is one of ours that uses NumPy as the user's code does.

    A layer's `np.zeros` must give a traced array, and the tracer's own must not. Both only read an attribute of the
    `numpy` module, so the frame that reads it is all that there is to go by.
    """
    return str(module).startswith(("fusetrace.nn", "fusetrace.optim"))


def probes_for_laziness(frame: FrameType) -> bool:
    """Whether `frame` runs `is_lazy_array` of array-api-compat, of which SciPy and scikit-learn each carry a copy.

    It tries `bool(x)`, and on an error has the library use code that needs no values. The Array API standard gives it
    no other way to ask, and nothing marks that `except` as different from one that would hide a wrong result.
    """
    return frame.f_code.co_name == "is_lazy_array"


def writes_into_scalars(frame: FrameType) -> bool:
    """Whether `frame` belongs to array-api-extra, which assigns to `x[...]` of a scalar.

    It takes all but NumPy's own scalar classes for writable arrays with no axes, and asks the object nothing.
    Any other code must get NumPy's error.
    """
    return "array_api_extra" in str(frame.f_globals.get("__name__"))


def gives_no_result(function: str) -> bool:
    """Whether the function with this dotted name belongs to `logging`, which catches and reports its own errors.

    The caller goes on as it would have without the error, so this is the one `except` that may swallow a refusal.
    """
    return package_of(function) == "logging"


def is_cloudpickling() -> bool:
    """Whether cloudpickle, or a library's copy of it, is among the callers. `__reduce__` is not told who asks."""
    frames = traceback.walk_stack(sys._getframe())
    return any("cloudpickle" in str(frame.f_globals.get("__name__")) for frame, _ in frames)
