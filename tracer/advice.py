"""The ways out that errors offer for code that cannot be traced, and for the habits of other libraries."""

import os
import sys
from collections.abc import Iterable, Mapping
from types import FrameType

from fusetrace.ir.errors import MissingAttributeError
from fusetrace.tracer.containers import is_users
from fusetrace.tracer.sources import is_machinery, package_of, user_source

CALLBACK = "ft.callback(fun, out=ft.Spec(shape, dtype))"
_NUMBA = (
    "A Numba function cannot take traced arrays. Make it an operation with ft.kernel, or call it through "
    f"{CALLBACK}. In place of the result of ft.to_numba, call the function that it was made from."
)
_VECTORIZE = "np.vectorize calls Python for each element. Use ft.vmap, or array operations with np.where for `if`."
_SCIPY = " Many of SciPy's functions can be traced if SCIPY_ARRAY_API=1 is set before SciPy is imported."

NUMPY_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}
# The names in each key share its advice.
ARRAY_HABITS = {
    "at": "Write in place, as in NumPy: `x[i] = v` or `np.add.at(x, i, v)`, after `x = x.copy()` to keep the original.",
    "backward grad requires_grad requires_grad_": "Arrays hold no gradients: ft.grad(fun)(x) returns them.",
    "detach": "Use ft.stop_gradient(x).",
    "block_until_ready numpy cpu cuda": "It is a NumPy array, so leave this out.",
    "to float double long": "Use x.astype(dtype).",
    "unsqueeze": "Use np.expand_dims(x, axis).",
    "permute": "Use x.transpose(axes).",
    "clone": "Use x.copy().",
}


def missing_attribute(owner: str, name: str, habits: Mapping[str, str]) -> AttributeError:
    """Python's own error, with the advice that `habits` has for `name`."""
    message = f"{owner} has no attribute {name!r}"
    for names, advice in habits.items():
        if name in names.split():
            return MissingAttributeError(f"{message}. {advice}", user_source())
    return AttributeError(message)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A remark to follow a name that matched nothing, if one of `known` is close to it, or else ""."""
    import difflib

    return "".join(f" (did you mean {close!r}?)" for close in difflib.get_close_matches(name, list(known), 1))


def library_advice() -> str:
    """What to do if the running code is a library's that needs plain arrays, or else ""."""
    frame = _library_entry()
    if frame is None:
        return ""
    package, function = package_of(frame.f_globals.get("__name__")), frame.f_code.co_qualname
    if package == "numpy":
        return _VECTORIZE if function.startswith("vectorize.") else ""
    if package == "numba":
        return _NUMBA
    advice = f"This code of {package} needs plain arrays: call it outside the traced function, or through {CALLBACK}."
    return advice + (_SCIPY if package == "scipy" and not os.environ.get("SCIPY_ARRAY_API") else "")


def _library_entry() -> FrameType | None:
    """The outermost frame of the library that the user's code is calling, if it is calling one."""
    frame: FrameType | None = sys._getframe(1)
    entry = None
    while frame is not None and not is_users(module := frame.f_globals.get("__name__")):
        if package_of(module) != "fusetrace":
            entry = frame
        elif entry and not is_machinery(entry):
            break  # the library's function is the traced one
        frame = frame.f_back
    return entry
