"""Python's operators on traced arrays. Between two Python numbers they follow Python, not NumPy."""

import array
import builtins
import collections
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.ir.types import BOOL, FLOAT64, INT64
from fusetrace.tracer.array import Tracer, VaryingSize, as_number, new
from fusetrace.tracer.numpy import shortcuts
from fusetrace.tracer.numpy.array_likes import is_array_like
from fusetrace.tracer.numpy.base import cast, check, is_python_number, lift, result_type
from fusetrace.tracer.numpy.dispatch import Overriding, Rule, UnsupportedError, call
from fusetrace.tracer.numpy.members import python_ints
from fusetrace.tracer.numpy.members.conversions import repeat_count
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.numpy.ufuncs.calls import ufunc_rule
from fusetrace.tracer.sizes import proves
from fusetrace.tracer.trace import current

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "matmul": np.matmul,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "divmod": np.divmod,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_REPEATABLE = (list, tuple, str, bytes, bytearray, collections.deque, array.array)
_OPERANDS = (Tracer, np.ndarray, np.generic, int, float, complex, list, tuple, range, str)  # that we take ourselves
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_EQUALITIES = (np.equal, np.not_equal)


def _between_numbers(ufunc: np.ufunc, *numbers: ArrayLike) -> Tracer | tuple[Tracer, ...]:
    """An operator on Python numbers: `True + True` is 2, `1 / 0` raises, and an int does not wrap."""
    if len(numbers) > ufunc.nin:
        raise UnsupportedError("with a modulus")
    dtype = result_type(*numbers)
    if dtype.kind == "c" and ufunc in (np.less, np.less_equal, np.greater, np.greater_equal):
        raise TypeError("Python's complex numbers have no order")
    if dtype == BOOL and ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        dtype = INT64
    if ufunc is np.power and dtype.kind != "c" and type(numbers[1]) is int and numbers[1] < 0:
        dtype = FLOAT64
    if ufunc is np.power and dtype == INT64 and current().could_retrace and not _is_surely_natural(numbers[1]):
        raise TracingError("an int to a traced power is a float if that power is negative", current().source)
    x, y = cast(numbers[0], dtype), cast(numbers[-1], dtype)
    if ufunc in (np.divide, np.floor_divide, np.remainder, np.divmod):
        check(y != 0, ZeroDivisionError, "division by zero")
    if ufunc in _COMPARISONS.values() and dtype == FLOAT64 and any(map(_may_round, numbers)):
        x, y = _exactly_comparable(numbers, x, y)
    operands = (x, y)[: ufunc.nin]
    if ufunc is np.divmod:
        pair: Iterable[Tracer] = (
            [python_ints.arithmetic(f, x, y) for f in (np.floor_divide, np.remainder)]
            if dtype == INT64
            else tnp.divmod(x, y)
        )
        return tuple(new(part.read(), form="python") for part in pair)
    result: Tracer = python_ints.arithmetic(ufunc, *operands) if dtype == INT64 else ufunc(*operands)
    if ufunc is np.power:
        _check_power(x, y, result)
    return new(result.read(), form="python")


def _may_round(x: object) -> bool:
    """Whether `x` is an int that a float may not hold."""
    return x.__class__ is int and not isinstance(x, VaryingSize) and (isinstance(x, Tracer) or 2**53 < abs(x) < 2**63)


def _exactly_comparable(numbers: Sequence[ArrayLike], x: Tracer, y: Tracer) -> tuple[Tracer, Tracer]:
    """Floats that compare as an int and a float do in Python. Where `x` and `y` tie, what rounding lost decides."""

    def lost(number: ArrayLike, rounded: Tracer) -> Tracer | float:
        if not _may_round(number):
            return 0.0
        low = cast(number, INT64) & 2047  # without these bits it is exact as a float
        return cast(cast(number, INT64) - low, FLOAT64) - rounded + cast(low, FLOAT64)

    return tnp.where(x == y, lost(numbers[0], x), x)[()], tnp.where(x == y, lost(numbers[1], y), y)[()]


def _is_surely_natural(x: object) -> bool:
    return proves(x.count, 0) if isinstance(x, VaryingSize) else not isinstance(x, Tracer)


def _check_power(x: Tracer, y: Tracer, result: Tracer) -> None:
    """Raise where Python's `x ** y` would, or would give another type, and NumPy's gives an infinity or a NaN."""
    if x.dtype.kind == "c":
        check((x != 0) | ((y.imag == 0) & ~(y.real < 0)), ZeroDivisionError, "zero to a negative or complex power")
    elif x.dtype == FLOAT64:
        check((x != 0) | ~(y < 0), ZeroDivisionError, "zero cannot be raised to a negative power")
        finite = tnp.isfinite(x) & tnp.isfinite(y)
        is_complex = "a negative number to a fractional power is complex: pass the number as a complex"
        check(~(finite & tnp.isnan(result)), ValueError, is_complex)
        check(~(finite & tnp.isinf(result)), OverflowError, "the power is too large for a float")


def _evaluate(ufunc: np.ufunc, *args: ArrayLike) -> object:
    """The rule of the operator for `ufunc`, which is that ufunc but for a few cases."""
    if all(map(is_python_number, args)):
        return _between_numbers(ufunc, *args)
    if ufunc in _EQUALITIES and any(x is None or isinstance(x, str) for x in args):
        return np.full_like(next(x for x in args if isinstance(x, Tracer)), ufunc is np.not_equal, BOOL)[()]
    if ufunc is np.power and type(args[1]) is int and args[1] == 2 and lift(args[0]).form == "array":
        return tnp.square(args[0])  # as NumPy does, which shows in the dtype for bools
    return ufunc(*args)


def _defers(other: object) -> bool:
    """Whether the other operand's own method must get its turn."""
    if isinstance(other, Overriding):
        return True
    if other is None or isinstance(other, _OPERANDS):
        return False
    return getattr(other, "__array_ufunc__", True) is None or not hasattr(other, "__array__")


def _repeat(sequence: object, count: Tracer, is_on_left: bool) -> object:
    """A scalar repeats a sequence, where an array, even with no axes, would multiply its items."""
    times = repeat_count(count)
    # Python repeats one on the left by itself, and does so in place for `*=`. It finds the count known by then.
    return NotImplemented if is_on_left else operator.mul(sequence, times)


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., object]:
    """The special method for a name such as "add". If `reflected`, the traced value is the right operand."""
    python = getattr(builtins, name) if name in ("divmod", "pow") else getattr(operator, f"__{name}__")
    rule, quick = Rule(lambda *args: _evaluate(ufunc, *args)), shortcuts.ARITHMETIC.get(name)

    def plain(*args: object) -> object:
        """For operands that are still concrete. It goes by the name of the ufunc in errors."""
        return python(*args)

    def with_other_kind(self: Tracer, other: object) -> object:
        """The result if NumPy would not simply make an array of `other`, and else None."""
        if name == "mul" and self.form != "array" and isinstance(other, _REPEATABLE):
            return _repeat(other, self, reflected)
        is_sequence = isinstance(other, list | tuple | range | str)
        if other is None and name not in ("eq", "ne"):
            return NotImplemented  # and so Python raises its TypeError
        if _defers(other) or (is_sequence and self.form == "python" and not current().in_numpy):
            return NotImplemented
        if is_array_like(other):  # its class may override the ufunc
            return ufunc(*((other, self) if reflected else (self, other)))
        return None

    def method(self: Tracer, *others: object) -> object:
        if quick and (result := shortcuts.arithmetic(quick, self, others[0], reflected)) is not None:
            return result
        others = tuple(map(as_number, others))
        is_plain = not others or isinstance(others[0], Tracer | float | int)
        if not is_plain and (outcome := with_other_kind(self, others[0])) is not None:
            return outcome
        return call(plain, rule, (*others, self) if reflected else (self, *others), {})

    plain.__qualname__, plain.__module__ = ufunc.__name__, "numpy"
    return method


def _in_place(ufunc: np.ufunc) -> Callable[..., object]:
    def method(self: Tracer, other: object) -> object:
        return call(ufunc, ufunc_rule(ufunc, "__call__"), (self, other), {"out": (self,)})

    return method


OPERATORS: dict[str, Callable[..., object]] = {
    **{f"__{name}__": _operator(name, ufunc) for name, ufunc in (_ARITHMETIC | _COMPARISONS | _UNARY).items()},
    **{f"__r{name}__": _operator(name, ufunc, reflected=True) for name, ufunc in _ARITHMETIC.items()},
}
# Only arrays have these. A scalar never changes, so Python makes a new one.
IN_PLACE_OPERATORS = {f"__i{name}__": _in_place(ufunc) for name, ufunc in _ARITHMETIC.items() if name != "divmod"}
