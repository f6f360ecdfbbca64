"""Sees to it that a refusal reaches the user, whatever `except` clause it meets on its way.

A *refusal* is a `TracingError`: the plain function would run, but it cannot be traced.
`try: return x * float(x.max())` with `except TypeError: return x` would otherwise compile the fallback, which the plain
function never takes. So every refusal is noted when it is made, and raised again when the function ends. Errors that
NumPy itself would raise, such as for shapes that do not match, are not noted and can be caught.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, TracebackType
from typing import NamedTuple

from fusetrace.ir import errors
from fusetrace.ir.errors import Error, Source, TracingError
from fusetrace.tracer.bytecode.instructions import bytecode_of
from fusetrace.tracer.process import watch_line
from fusetrace.tracer.refusals.libraries import LibraryCall, frames_of, library_call, rejects_stand_in, steps_from
from fusetrace.tracer.sources import gives_no_result, is_machinery, probes_for_laziness, user_frame
from fusetrace.tracer.trace import Trace, active
from fusetrace.tracer.trees.containers import is_users

_CAUGHT = "An `except` clause caught this error, but it cannot be ignored: the plain function would not raise it."
_CAUGHT_SIZES = "An `except` clause caught this error, but whether it is raised may depend on a size that varies."


class _Refusal(NamedTuple):
    """An error as it was raised, with the call into a library that it was raised under."""

    error: Exception
    call: LibraryCall | None
    is_on_lazy_path: bool = False  # whether the library was running its code for arrays that have no values

    def for_user(self) -> Exception:
        """The error to show."""
        if isinstance(self.error, TracingError) and self.call:
            return self.call.refusal(self.error.message)
        if self.is_on_lazy_path and self.call:
            return self.call.failure(self.error)
        return self.error if isinstance(self.error, Error) or not self.call else self.call.refusal_for(self.error)


class _Log:
    """What has been refused while one traced function runs."""

    def __init__(self, boundary: FrameType) -> None:
        self.boundary = boundary  # the frame that calls the function
        self.refusals: list[_Refusal] = []
        self.shape_errors: list[Error] = []  # raised while sizes vary
        self.lazy_calls: set[LibraryCall] = set()  # those that have found that the arrays have no values

    def note_other(self, error: BaseException, trail: TracebackType | None) -> None:
        """Note an error that is no refusal by name, if the plain function might not get it."""
        if trail is None or not isinstance(error, Exception) or any(error is known.error for known in self.refusals):
            return
        steps = frames_of(trail)
        call = library_call(steps, self.boundary)
        if not isinstance(error, Error) and rejects_stand_in(error, steps):
            name = ".".join(steps[0].callee.names) or "this call"
            source = Source(steps[0].frame.f_code.co_filename, steps[0].line)
            self.refusals.append(_Refusal(error, call or LibraryCall(name, source)))
        elif call in self.lazy_calls:
            self.refusals.append(_Refusal(error, call, is_on_lazy_path=True))

    def verdict(self, raised: Exception | None) -> Exception | None:
        """What the trace ends with, given what the function raised."""
        if raised is not None:
            self.note_other(raised, raised.__traceback__)
        for refusal in self.refusals:
            # NumPy hides our error behind "setting an array element with a sequence".
            if raised is not None and refusal.error in (raised, raised.__cause__):
                return refusal.for_user()
        if self.refusals:
            error = self.refusals[0].for_user()
            if raised is None:
                error.add_note(_CAUGHT)
            return error
        if raised is not None:
            return raised
        for error in self.shape_errors:
            if error.__traceback__ and not is_machinery(error.__traceback__.tb_frame):  # the frame that caught it
                error.add_note(_CAUGHT_SIZES)
                return error
        return None


_logs: dict[Trace, _Log] = {}


def _current_log() -> _Log | None:
    trace = active()
    return _logs.get(trace.root) if trace else None


def run_watched(
    trace: Trace, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Call the traced function, and raise whatever was refused meanwhile."""
    result, raised = None, None
    try:
        log = _logs[trace] = _Log(sys._getframe())
        result = function(*args, **kwargs)
    except Exception as error:
        raised = error
    finally:
        _logs.pop(trace, None)
    if (verdict := log.verdict(raised)) is None:
        return result
    if verdict is not raised and raised is not None:
        verdict.__traceback__ = raised.__traceback__  # the way through the user's code, without a second message
    raise verdict


def forgive(error: Error) -> None:
    """Strike out a refusal that our own code has dealt with."""
    if log := _current_log():
        log.refusals = [refusal for refusal in log.refusals if refusal.error is not error]


def is_refusal(error: Exception) -> bool:
    """Whether the plain function might not get `error`, which has just been caught."""
    if (log := _current_log()) is None:
        return isinstance(error, TracingError)
    log.note_other(error, error.__traceback__)
    is_noted = any(x.error in (error, error.__cause__) for x in log.refusals) or error in log.shape_errors
    return is_noted or isinstance(error, TracingError)


class Attempt:
    """Some tracing that may be thrown away. Its refusals go with it, even those that the user's code has caught."""

    def __init__(self) -> None:
        self.log = _current_log()
        self.counts = (len(self.log.refusals), len(self.log.shape_errors)) if self.log else (0, 0)

    def raise_if_refused(self) -> None:
        """Raise the first refusal since it began, if there has been one."""
        if self.log and len(self.log.refusals) > self.counts[0]:
            raise self.log.refusals[self.counts[0]].error

    def abandon(self) -> None:
        """Forget what was refused since it began."""
        if self.log:
            del self.log.refusals[self.counts[0] :], self.log.shape_errors[self.counts[1] :]


def _note(error: Error) -> None:
    """Called as each of our errors is made, before any handler can see it."""
    if (trace := active()) is None or (log := _logs.get(trace.root)) is None:
        return
    if isinstance(error, TracingError):
        call, frame = library_call(steps_from(sys._getframe()), log.boundary), user_frame()
        if frame and probes_for_laziness(frame):
            if call:
                log.lazy_calls.add(call)
        elif not (call and gives_no_result(call.function)):
            log.refusals.append(_Refusal(error, call))
    elif trace.sizes and isinstance(error, ValueError | IndexError):
        log.shape_errors.append(error)


errors.observers.append(_note)


def watch_library_call() -> None:
    """A library has been handed a traced array. If its C code rejects that, see the error before the user's `except`.

    Only a debugger's hook can, which slows Python down. So it is set only under a `try` or `with`, and for one line.
    """
    if sys.gettrace() is not None or (log := _current_log()) is None:
        return
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not log.boundary:
        if frame.f_code.co_exceptiontable and is_users(frame.f_globals.get("__name__")):
            frames.append(frame)
        frame = frame.f_back
    if catcher := next((frame for frame in frames if bytecode_of(frame.f_code).has_handlers), None):
        watch_line(catcher, log.note_other)
