"""The conversions of a traced value to a Python one: `int(x)`, `hash(x)`, `str(x)` and their kin.

Each needs the value while tracing. So it either makes the trace depend on that value, or raises an error with advice.
"""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidTypeError, TracingError
from fusetrace.ir.exceptions import wide_dtype
from fusetrace.ir.types import BOOL, UINT64, Array, DType
from fusetrace.tracer.array import Tracer, VaryingSize, as_number, in_form, new
from fusetrace.tracer.bytecode.instructions import running
from fusetrace.tracer.bytecode.text_flow import Fate, fate_of_text, warn_of_placeholder
from fusetrace.tracer.concrete import NoValueError, evaluate, is_cheap_to_know, is_differentiated, is_knowable
from fusetrace.tracer.interface import member_user
from fusetrace.tracer.numpy.base import cast, is_integer
from fusetrace.tracer.numpy.dispatch import guarded, tracers_in
from fusetrace.tracer.numpy.members import python_ints
from fusetrace.tracer.numpy.members.placeholders import is_formatting_at_run_time, placeholder_text
from fusetrace.tracer.refusals.advice import CALLBACK
from fusetrace.tracer.refusals.log import forgive
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active, current

_MOST_LISTED = 10_000  # elements for `tolist`, which records an operation for each
_ONLY_IN_SOURCE = (
    "That compiles only in your own code, where its source can be found, and not around a `yield`, in a `finally` or "
    "within a built-in such as `sorted`."
)
_BRANCH_ADVICE = (
    f"{_ONLY_IN_SOURCE} Elsewhere, branch with ft.cond(pred, if_true, if_false, *operands), loop with ft.while_loop, "
    "or choose between values with np.where(pred, a, b) or np.maximum(a, b). "
    "Loops that must stay as they are can be compiled with ft.kernel."
)
_INDEX_ADVICE = (
    "Pass it as a Python int, whose value tracing can read. One that depends on data can index or slice an array "
    "anywhere, but a list or a `range` only in your own code, where its source can be found. Elsewhere, loop with "
    "ft.fori_loop or ft.kernel."
)
_NUMBER_ADVICE = "An argument can be passed as a Python number."
_CONVERSION_ADVICE = (
    f"{_ONLY_IN_SOURCE} Elsewhere, keep it an array and use NumPy's functions (np.sqrt, not math.sqrt), or return it "
    f"and convert it outside. {_NUMBER_ADVICE}"
)
_HASH_ADVICE = f"In place of a set or a dict with such keys, use an array that it indexes. {_NUMBER_ADVICE}"
_PRINT_ADVICE = "; ft.callback(print, out=None)(x) shows values"
_TEXT_ADVICE = (
    "The text of a traced array can only be printed, logged or raised, and is then a placeholder. "
    "Return the array, and format it outside."
)
_ARRAY_ADVICE = (
    f"A function that needs plain arrays can be called through {CALLBACK}. "
    "If an array from a cache or a C extension is indexed or written with a traced value, wrap that array in "
    "np.array(...) first. In place of as_strided, use sliding_window_view."
)


def _python_value(x: Tracer, need: str, advice: str, is_discrete: bool = False, as_int: bool = False) -> Any:
    """The real value that `x` stands for. See `Tracer.value`."""
    return in_form(x.value(need, advice, is_discrete, as_int), x.form)


def has_value(x: Tracer, is_discrete: bool) -> bool:
    """Whether Python is to be given the value of `x`, for a use that would also work on a traced number.

    It is if that value can be had, since a real number serves in more places: it may go on to C code, say. But only a
    use that `is_discrete` may cut off a derivative.
    """
    if x.is_concrete or (trace := active()) is None:
        return True
    value = x.read()
    return is_cheap_to_know(trace, value) and (is_discrete or not is_differentiated(trace, value, takes_value=False))


def as_python(x: Tracer) -> Tracer:
    """A scalar of any dtype as a traced Python number."""
    if x.form == "python":
        return x
    wide = x if x.dtype == BOOL else cast(x, wide_dtype(x.dtype))
    return python_ints.checked(wide, wide >= 0) if x.dtype == UINT64 else new(wide.read(), form="python")


def _rehearse(function: Callable[..., object], need: str, x: Tracer) -> None:
    """Raise the error that `function` has for every value of this type, as `float` has for two elements.

    Unlike a refusal, such an error is one that the plain function would get, and may catch.
    """
    if x.is_concrete or not active():
        return
    shape = [min(n, 2) if isinstance(n, int) else 1 for n in x.array_type.shape]
    guarded(need, function, [in_form(np.ones(shape, x.dtype), x.form)], {})


def _conversion(function: Callable[..., object], need: str, advice: str = _CONVERSION_ADVICE) -> Callable[..., object]:
    """The special method behind `function`, such as `float`. An error calls that use `need`."""
    is_discrete = function in (bool, int, math.trunc, math.floor, math.ceil)

    def convert(x: Tracer, *args: object) -> object:
        if not args and (x.ndim or (x.form == "python" and x.dtype.kind == "c")):
            _rehearse(function, need, x)
        return function(_python_value(x, need, advice, is_discrete), *args)

    return convert


def _item(x: Tracer, *at: int) -> object:
    if x.ndim and not at:
        _rehearse(np.ndarray.item, "`.item()`", x)
    if isinstance(x, VaryingSize) and not at:
        return as_number(x.count)
    if all(has_value(y, is_discrete=False) for y in tracers_in((x, *at))):
        return x.value("`.item()`", _NUMBER_ADVICE).item(*at)
    return guarded("`.item()`", _traced_item, (x, at[0] if len(at) == 1 else at), {})


def _traced_item(x: Tracer, index: object) -> Tracer:
    """One int counts through the flattened array, and a tuple has one for each axis."""
    if not isinstance(index, tuple):
        return as_python(x.reshape(-1)[index])
    if index and len(index) != x.ndim:
        raise ValueError("incorrect number of indices for array")
    return as_python(x[index] if index else x.reshape(())[()])


def _tolist(x: Tracer) -> object:
    def listed(part: Tracer) -> object:
        return list(map(listed, part)) if part.ndim else as_python(part)

    if has_value(x, is_discrete=False) or operator.index(x.array_type.size) > _MOST_LISTED:
        return x.value("`.tolist()` of a large array", "Iterate over the array instead.").tolist()
    return guarded("`.tolist()`", listed, (x,), {})


def repeat_count(x: Tracer) -> int:
    """`x` in `[0.5] * x`."""
    if not is_integer(x):
        raise InvalidTypeError(f"can't multiply sequence by non-int of type {x.__class__.__name__!r}", user_source())
    return int(_python_value(x, "repeating a sequence", _INDEX_ADVICE, as_int=True))


def _as_index(x: Tracer) -> int:
    # NumPy often only asks, so this says no without revealing the value. Before 2.2, it asks about every exponent.
    bytecode, index = running(member_user())
    if not is_integer(x) or bytecode.instructions[index][:2] in (("BINARY_OP", "**"), ("BINARY_OP", "**=")):
        raise InvalidTypeError(f"a {x.array_type} cannot be interpreted as an integer", user_source())
    return operator.index(_python_value(x, "a size or Python index", _INDEX_ADVICE))


def _as_ndarray(x: Tracer, dtype: DType | None = None, copy: bool | None = None) -> Array:
    array = x.lend() if x.is_concrete else x.value("converting to a plain ndarray", _ARRAY_ADVICE)
    return np.array(array, dtype, copy=copy)


def _hash(x: Tracer) -> int:
    if x.form == "array":
        raise TypeError("unhashable type: 'numpy.ndarray'")
    return hash(_python_value(x, "hashing", _HASH_ADVICE, as_int=True))


def _is_captured_integer(x: Tracer) -> bool:
    """Such as a captured `np.int64`, which is as likely to make a key as an int is, and so always has its real text."""
    return x.dtype.kind in "iu" and not x.ndim and active() is not None and is_knowable(current(), x.read())


def value_to_show(x: Tracer) -> object:
    """The value of `x` under a transform without `jit`, whose trace no later call reuses. Otherwise None."""
    if (trace := active()) and trace.settings.is_interpreted and not trace.maps:
        with contextlib.suppress(NoValueError):
            return in_form(evaluate(trace, x.read()), x.form)
    return None


def _text(function: Callable[..., str], advice: str = "") -> Callable[..., str]:
    """The special method behind `str`, `repr` or `format`. Text that is only shown may be a placeholder."""

    def text(x: Tracer, *args: str) -> str:
        if is_formatting_at_run_time() and not x.is_concrete:
            return placeholder_text(x, function.__name__, *args)
        fate = Fate.USED if x.is_concrete or _is_captured_integer(x) else fate_of_text(member_user())
        if fate is not Fate.SHOWN:
            try:
                return function(_python_value(x, "using its text", _TEXT_ADVICE, as_int=True), *args)
            except TracingError as error:
                if fate is Fate.USED or current().could_retrace:  # which may give it a value
                    raise
                forgive(error)
                warn_of_placeholder()
        if (value := value_to_show(x)) is not None:
            return function(value, *args)
        # Printing an array must not make the trace depend on its value.
        if x.form == "python":
            try:
                if not is_differentiated(current(), x.read(), takes_value=False):
                    return function(_python_value(x, "formatting", "", is_discrete=True), *args)
            except TracingError as error:
                forgive(error)
        return placeholder_text(x, function.__name__, "".join(args), advice)

    return text


CONVERSIONS: dict[str, Callable[..., object]] = {
    "item": _item,
    "tolist": _tolist,
    "__bool__": _conversion(bool, "`if`, `while`, `and`, `or` or `not`", _BRANCH_ADVICE),
    "__int__": _conversion(int, "`int()`"),
    "__float__": _conversion(float, "`float()` or a `math` function"),
    "__complex__": _conversion(
        complex, "`complex()`", f"{_ONLY_IN_SOURCE} Write `a + 1j * b`, and use NumPy's functions, not cmath's."
    ),
    "__round__": _conversion(round, "`round()`"),
    "__trunc__": _conversion(math.trunc, "`math.trunc`"),
    "__floor__": _conversion(math.floor, "`math.floor`"),
    "__ceil__": _conversion(math.ceil, "`math.ceil`"),
    "__bytes__": _conversion(bytes, "`bytes()`"),
    "__index__": _as_index,
    "__hash__": _hash,
    "__repr__": _text(repr),
    "__str__": _text(str, _PRINT_ADVICE),
    "__format__": _text(format, _PRINT_ADVICE),
    "__reduce_ex__": _conversion(lambda value, protocol: value.__reduce_ex__(protocol), "pickling", ""),
    "__array__": _as_ndarray,
}
