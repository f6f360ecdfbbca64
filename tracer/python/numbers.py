"""The built-ins that take one or two numbers: `int`, `float`, `bool`, `complex`, `round` and their kin."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from fusetrace.ir.ops import elementwise
from fusetrace.ir.sizes import maximum
from fusetrace.ir.types import BOOL, COMPLEX128, INT64, is_float
from fusetrace.tracer.array import Tracer, VaryingSize, as_number
from fusetrace.tracer.numpy.base import cast, check, each, lift
from fusetrace.tracer.numpy.members import python_ints
from fusetrace.tracer.numpy.members.conversions import as_python
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.numpy.ufuncs.complex_numbers import from_parts
from fusetrace.tracer.python.exact_floats import two_product
from fusetrace.tracer.python.replacing import REPLACEMENTS, integer, number, real, replaces

_POWERS_OF_TEN = np.array([float(10**n) for n in range(309)])


def _to_int(rounding: Callable[[Tracer], Tracer], x: Tracer) -> Tracer:
    if x.dtype.kind in "biu":
        return as_python(integer(x))
    whole = rounding(real(x))
    check(whole == whole, ValueError, "cannot convert float NaN to integer")
    check(abs(whole) != math.inf, OverflowError, "cannot convert float infinity to integer")
    return python_ints.checked(cast(whole, INT64), (whole >= -(2.0**63)) & (whole < 2.0**63))


_original: Callable[..., object]
for _original, _rounding in ((int, np.trunc), (math.trunc, np.trunc), (math.floor, np.floor), (math.ceil, np.ceil)):
    replaces(_original, is_discrete=True)(functools.partial(_to_int, _rounding))


@replaces(operator.index, is_discrete=True)
def _index(x: Tracer) -> Tracer:
    return as_python(integer(x))


@replaces(float)
def _float(x: Tracer) -> Tracer:
    return as_python(real(x))


@replaces(complex)
def _complex(real: ArrayLike = 0.0, imag: ArrayLike | None = None) -> Tracer:
    a = cast(number(real), COMPLEX128)
    if imag is None:
        return as_python(a)
    b = cast(number(imag), COMPLEX128)
    # The parts that a real number lacks are left out, and not added as zeros, which would lose the sign of -0.0.
    first = a.real - b.imag if tnp.iscomplexobj(imag) else a.real
    return as_python(from_parts(first, b.real + a.imag if tnp.iscomplexobj(real) else b.real))


def truth(x: Tracer) -> Tracer:
    """`bool(x)`, as a NumPy scalar."""
    if x.ndim and x.size != 1:
        raise ValueError("The truth value of an array with more than one element is ambiguous. Use a.any() or a.all()")
    return cast(x, BOOL).reshape(())[()]


for _original in (bool, operator.truth):
    replaces(_original, is_discrete=True)(lambda x: as_python(truth(x)))
replaces(operator.not_, is_discrete=True)(lambda x: as_python(~truth(x)))


@replaces(round, is_discrete=True)
def _round(number: ArrayLike, ndigits: ArrayLike | None = None) -> Tracer:
    x = lift(number)
    if ndigits is None:
        return _to_int(tnp.rint, x)
    if isinstance(number, np.generic):
        return x.round(ndigits)
    return _round_float(real(x), integer(ndigits)) if is_float(x.dtype) else _round_int(integer(x), integer(ndigits))


def _round_float(x: Tracer, digits: Tracer) -> Tracer:
    """Python rounds the exact decimal value, so `round(2.675, 2)` is 2.67, although `2.675 * 100` is 267.5.

    Where the scaled value lands on a tie, its rounding error says on which side the exact one is.
    """
    unit = tnp.take(lift(_POWERS_OF_TEN), tnp.minimum(abs(digits), len(_POWERS_OF_TEN) - 1), 0)
    is_fine = digits >= 0
    scaled = tnp.where(is_fine, x * unit, x / unit)
    product, error = two_product(tnp.where(is_fine, x, scaled), unit)
    excess = tnp.where(is_fine, error, (x - product) - error)
    is_false_tie = (abs(scaled - tnp.rint(scaled)) == 0.5) & (abs(excess) > 0)
    whole = tnp.where(is_false_tie, tnp.floor(scaled) + (excess > 0), tnp.rint(scaled))
    whole = tnp.where(digits > -len(_POWERS_OF_TEN), whole, 0)
    rounded = tnp.copysign(tnp.where(is_fine, whole / unit, whole * unit), x)
    result = tnp.where((abs(scaled) < 2.0**53) & (digits < len(_POWERS_OF_TEN)), rounded, x)[()]
    check(tnp.isfinite(result) | ~tnp.isfinite(x), OverflowError, "rounded value too large to represent")
    return as_python(each(elementwise.stop_gradient, result))


def _round_int(x: Tracer, digits: Tracer) -> Tracer:
    """To the nearest multiple of a power of ten, and to the even one of two."""
    unit = tnp.power(10, tnp.clip(-digits, 0, 18))
    quotient, twice_rest = x // unit, x % unit * 2
    quotient = quotient + ((twice_rest > unit) | ((twice_rest == unit) & (quotient % 2 == 1)))
    is_coarse = digits < -18  # which gives 0, or else a number that does not fit
    rounded = as_python(tnp.where(is_coarse, 0, quotient)[()]) * as_python(unit)
    return python_ints.checked(integer(rounded), (digits != -19) | ((x <= 5 * 10**18) & (x >= -5 * 10**18)))


def _keeping_sizes(original: Callable[..., object], of_size: Callable[[VaryingSize], object]) -> None:
    """Let a function of one size give a size, which can shape an array, and leave the size free to vary."""
    general = REPLACEMENTS.get(original, original)

    def replacement(*args: object, **kwargs: object) -> object:
        if len(args) == 1 and isinstance(args[0], VaryingSize) and not kwargs:
            return of_size(args[0])
        return general(*args, **kwargs)

    REPLACEMENTS[original] = replacement


for _original in (int, round, operator.index, math.floor, math.ceil, math.trunc):
    _keeping_sizes(_original, lambda n: as_number(n.count))
_keeping_sizes(abs, lambda n: as_number(maximum(n.count, -n.count), n.form))
