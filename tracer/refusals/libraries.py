"""Says which function of an installed library cannot be traced, at which line of the user's, and what to do.

An error that is raised deep inside `scipy.signal.lfilter` would show a line of SciPy's, with advice that only its
authors could follow. This reads the stack to find the call that the user made, and words the error for that.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import NamedTuple

import numpy as np

from fusetrace.ir.errors import COUNTERPARTS, Error, Source, TracingError, counterpart
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.bytecode.callees import Callee, Scope, callee_at
from fusetrace.tracer.bytecode.instructions import CALLS, instruction_at
from fusetrace.tracer.refusals.advice import CALLBACK
from fusetrace.tracer.sources import is_machinery, is_standard, package_of
from fusetrace.tracer.trees.containers import is_users

_NUMBA = (
    "Numba's compiled code cannot take traced arrays. Only your own @njit function is traced, as plain Python, and "
    "only where the source of its caller is at hand. Make it an operation with ft.kernel, or call it through "
    f"{CALLBACK}. In place of the result of ft.to_numba, call the function that it was made from."
)
_VECTORIZE = "It is traced only where the source of its caller is at hand. Elsewhere, use ft.vmap."
_SETTING = " It can be traced if SCIPY_ARRAY_API=1 is set before SciPy is imported."
_MIXTURE = "With SCIPY_ARRAY_API set, SciPy refuses a list or a plain array beside a traced one: wrap that in np.array."
# The functions that trace with SciPy's setting and not without it. A test tries each.
NEED_SCIPY_SETTING = frozenset(
    f"scipy.{module}.{name}"
    for module, names in [
        ("signal", "czt envelope freqz hilbert hilbert2 resample zoom_fft"),
        ("stats", "circstd circvar"),
        ("integrate", "cumulative_simpson"),
        ("optimize", "rosen_hess rosen_hess_prod"),
        ("spatial.transform", "Rotation.from_rotvec"),
    ]
    for name in names.split()
)
_END_OF_SENTENCE = re.compile(r"(?<=\w\w|\w`)\.\s")
_CYTHON = ("pyx", "pxi", "pxd", "<stringsource>")  # it makes up frames for tracebacks
_NAMES_A_STAND_IN = re.compile(r"\btraced (ndarray|bool|u?int|float|complex)|fusetrace\.tracer|buffer API")


class Step(NamedTuple):
    """A frame, and where it was. The frame itself may have gone on since."""

    frame: FrameType
    offset: int
    line: int

    @property
    def module(self) -> str:
        """The name of the module whose code the frame runs."""
        return str(self.frame.f_globals.get("__name__"))

    @property
    def is_call(self) -> bool:
        """Whether the frame was making a call."""
        bytecode, index = instruction_at(self.frame.f_code, self.offset)
        return bytecode.instructions[index].name in CALLS

    @property
    def callee(self) -> Callee:
        """What the frame was calling."""
        return callee_at(*instruction_at(self.frame.f_code, self.offset), Scope.of_frame(self.frame))


def steps_from(frame: FrameType | None) -> Iterator[Step]:
    """The stack, from `frame` outwards."""
    while frame is not None:
        yield Step(frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back


def frames_of(trail: TracebackType) -> list[Step]:
    """The stack as it was when an error was raised, innermost first."""
    steps = list(steps_from(trail.tb_frame.f_back))
    link: TracebackType | None = trail
    while link is not None:
        steps.insert(0, Step(link.tb_frame, link.tb_lasti, link.tb_lineno))
        link = link.tb_next
    # C code has no frame, so what it raises under a wrapper of ours would seem to be the wrapper's own error.
    return [step for step in steps if not dict.get(step.frame.f_globals, "ONLY_PASSES_CALLS_ON")]


class LibraryCall(NamedTuple):
    """A call from the user's code into an installed library."""

    function: str  # such as "scipy.signal.lfilter"
    source: Source | None

    def refusal(self, reason: str) -> TracingError:
        """The error for this call. It keeps the first sentence of `reason`; the rest is advice for the library."""
        cause, package = _END_OF_SENTENCE.split(reason)[0].rstrip("."), package_of(self.function)
        if package == "numba":
            advice = _NUMBA
        elif package == "numpy":
            advice = _VECTORIZE if self.function.startswith("numpy.vectorize") else reason[len(cause) + 2 :]
        else:
            culprit = "It" if package == self.function else f"This code of {package}"
            advice = f"{culprit} needs plain arrays: call it outside the traced function, or through {CALLBACK}."
        if self.function in NEED_SCIPY_SETTING and not os.environ.get("SCIPY_ARRAY_API"):
            advice += _SETTING
        return TracingError(f"{self.function} cannot be traced: {cause}. {advice}".strip(), self.source)

    def refusal_for(self, error: Exception) -> TracingError:
        """The error for this call, in place of the library's own, which `rejects_stand_in`."""
        if "fusetrace.tracer.numpy.array_api" in str(error):
            message = f"{self.function} cannot be traced with these arguments. {_MIXTURE}"
            return TracingError(f"{message} If that fails too, call it through {CALLBACK}.", self.source)
        return self.refusal("it passes a traced array, which has no memory, to compiled code")

    def failure(self, error: Exception) -> Error:
        """The error for this call, in place of one from the library's code for arrays that have no values."""
        kind = counterpart(type(error)) if isinstance(error, tuple(COUNTERPARTS)) else TracingError
        cause = (error.message if isinstance(error, Error) else str(error)).rstrip(".")
        advice = f"If it takes these arguments as plain arrays, call it outside or through {CALLBACK}."
        return kind(f"{self.function} failed on a traced array: {cause}. {advice}", self.source)


def library_call(steps: Iterable[Step], boundary: FrameType) -> LibraryCall | None:
    """The call that the innermost of the user's frames is making. `boundary` is what called the traced function."""
    inner: list[Step] = []  # the frames that the user's has led to
    user, is_inside = None, True  # the user's frame may lie outside the trace, if a library's function is traced
    for step in steps:
        is_inside = is_inside and step.frame is not boundary
        if is_users(step.module):
            user = step
            break
        if is_inside:
            inner.append(step)
    source = Source(user.frame.f_code.co_filename, user.line) if user else None
    # The library's frames, innermost first. NumPy counts as one only if the user called its Python code.
    in_library = [step for step in inner if not is_machinery(step.frame)]
    if not in_library and inner and package_of(inner[-1].module) == "numpy":
        in_library = inner
    # The name that the user wrote is best, since the outermost frame is often a decorator's, and C code has none.
    is_direct = user is not None and is_inside and (not in_library or in_library[-1] is inner[-1])
    written = _name_of(user.callee) if user and is_direct else ""
    if in_library:
        named = [step for step in in_library if "<locals>" not in step.frame.f_code.co_qualname]
        own = _name_in((named or in_library)[-1])
        return LibraryCall(written if package_of(written) == package_of(own) else own, source)
    is_compiled = written and package_of(written) not in ("fusetrace", "numpy") and not is_standard(package_of(written))
    return LibraryCall(written, source) if is_compiled else None


def rejects_stand_in(error: Exception, steps: Iterable[Step]) -> bool:
    """Whether an error that is not ours comes from C code that was given a traced array in place of a real one."""
    innermost = next(step for step in steps if step.frame.f_code.co_filename.rpartition(".")[2] not in _CYTHON)
    if isinstance(error, Warning) or package_of(innermost.module) == "fusetrace":
        return False
    if is_users(innermost.module):  # Python's own errors, as for `len(2.0)`, name the class too
        is_builtin = getattr(innermost.callee.function, "__module__", None) == "builtins"
        is_about_memory = "bytes-like" in str(error) or not is_builtin
        return innermost.is_call and is_about_memory and bool(_NAMES_A_STAND_IN.search(str(error)))
    if _NAMES_A_STAND_IN.search(str(error)):
        return True
    # An extension module says what it likes, such as "No matching signature found".
    function = innermost.callee.function
    home = package_of(getattr(function, "__module__", None))
    is_extension = innermost.is_call and not isinstance(function, FunctionType | type | None) and not is_standard(home)
    has_tracers = any(isinstance(x, Tracer) and not x.is_concrete for x in innermost.frame.f_locals.values())
    return is_extension and has_tracers and isinstance(error, TypeError | ValueError | RuntimeError)


def _name_of(callee: Callee) -> str:
    """The name that a library's manual has for a callee, or "" if it is no library's function."""
    if isinstance(callee.function, np.ufunc):  # our own refusal names it
        return ""
    modules = [(n, x) for n, x in enumerate(callee.objects) if isinstance(x, ModuleType)]
    if modules and not is_users(modules[-1][1].__name__):
        last, module = modules[-1]
        return ".".join([module.__name__, *callee.names[last + 1 :]])
    if callee.is_method and not is_users((owner := type(callee.objects[-2])).__module__):
        return _public(owner.__module__, f"{owner.__name__}.{callee.names[-1]}")
    function = callee.function.__func__ if isinstance(callee.function, classmethod) else callee.function
    home, name = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    return _public(home, name) if home and name and not is_users(home) else ""


def _name_in(step: Step) -> str:
    """The name of the function that a frame runs. A method is named for the class of its instance."""
    code = step.frame.f_code
    if code.co_varnames[:1] == ("self",) and (instance := step.frame.f_locals.get("self")) is not None:
        return _public(type(instance).__module__, f"{type(instance).__name__}.{code.co_name}")
    return _public(step.module, code.co_qualname)


def _public(module: str, name: str) -> str:
    """For example, `scipy.signal.lfilter` for `lfilter` of `scipy.signal._signaltools`."""
    package, *inner = module.split(".")
    return ".".join([package, *itertools.takewhile(lambda part: not part.startswith("_"), inner), name])
