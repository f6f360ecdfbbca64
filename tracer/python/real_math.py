"""The functions of `math` on floats. Each is NumPy's in float64, with a check where Python's raises."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, check, each, lift
from fusetrace.tracer.numpy.dispatch import LOOPS
from fusetrace.tracer.numpy.members.conversions import as_python
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.numpy.ufuncs import special
from fusetrace.tracer.python.exact_floats import exact_sum, two_product, two_sum
from fusetrace.tracer.python.replacing import integer, real, replaces

Formula = Callable[..., Tracer]
_FACTORIALS = np.array([float(math.factorial(n)) for n in range(171)])


def check_domain(is_outside: Tracer) -> None:
    """Raise Python's error for an argument at which a function has no value."""
    check(~is_outside, ValueError, "math domain error")


def check_range(result: Tracer, *operands: Tracer) -> Tracer:
    """`result`, unless it overflowed: it is infinite, and the operands are finite."""
    has_overflowed = functools.reduce(operator.and_, map(tnp.isfinite, operands), tnp.isinf(result))
    check(~has_overflowed, OverflowError, "math range error")
    return result


def _function(name: str, formula: Formula, is_outside: Formula | None = None, may_overflow: bool = False) -> None:
    @replaces(getattr(math, name, None))
    def rule(*args: ArrayLike) -> Tracer:
        xs = list(map(real, args))
        if is_outside:
            check_domain(is_outside(*xs))
        result = formula(*xs)[()]
        return as_python(check_range(result, *xs) if may_overflow else result)


def _is_pole(x: Tracer) -> Tracer:
    return (x <= 0) & (x == tnp.floor(x))


def _gamma(x: Tracer) -> Tracer:
    """`exp(lgamma(x))` loses digits as `x` grows, so from 10 on this is Stirling's product. Factorials are exact."""
    y = abs(x)
    large = tnp.clip(y, 10, 200)
    root = tnp.power(large, large * 0.5 - 0.25)  # whose square would overflow too early
    stirling = root * tnp.exp(-large) * (math.sqrt(math.tau) * tnp.exp(special.stirling_rest(large))) * root
    smooth = tnp.where(y <= 10, tnp.exp(special.gammaln(y + (y < 1))) / tnp.where(y < 1, y, 1), stirling)
    is_factorial = (y == tnp.floor(y)) & (y <= len(_FACTORIALS))
    factorial = tnp.take(lift(_FACTORIALS), cast(tnp.where(is_factorial, y - 1, 0), np.dtype(np.int64)), 0)
    positive = each(elementwise.graft, tnp.where(is_factorial, factorial, smooth), smooth)
    whole = tnp.rint(x)
    sine = tnp.sin(math.pi * (x - whole)) * (1 - whole % 2 * 2)
    return tnp.where(x < 0, math.pi / sine / (y * positive), positive)


def _remainder(x: Tracer, y: Tracer) -> Tracer:
    """`x` less the nearest multiple of `y`, and the even one of two. Every step is exact."""
    size = abs(y)
    rest = each(elementwise.fmod, abs(x), size)
    is_odd = each(elementwise.fmod, abs(x), size * 2) >= size
    is_nearer_above = (rest > size - rest) | ((rest == size - rest) & is_odd)
    return tnp.where(is_nearer_above, rest - size, rest) * tnp.copysign(1.0, x)


def _ulp(x: Tracer) -> Tracer:
    size = abs(x)
    above = tnp.nextafter(size, math.inf)
    return tnp.where(tnp.isinf(x), size, tnp.where(tnp.isinf(above), size - tnp.nextafter(size, 0.0), above - size))


def _has_no_power(x: Tracer, y: Tracer) -> Tracer:
    return tnp.isfinite(x) & tnp.isfinite(y) & (((x == 0) & (y < 0)) | ((x < 0) & (y != tnp.floor(y))))


def _has_no_remainder(x: Tracer, y: Tracer) -> Tracer:
    return (tnp.isinf(x) | (y == 0)) & (x == x) & (y == y)


for _name in ("atan", "atan2", "asinh", "tanh", "cbrt", "fabs", "copysign", "degrees", "radians"):
    _function(_name, getattr(np, _name))
for _name in ("isnan", "isinf", "isfinite"):
    replaces(getattr(math, _name), is_discrete=True)(lambda x, name=_name: as_python(getattr(np, name)(real(x))))
for _name in ("exp", "exp2", "expm1", "sinh", "cosh"):
    _function(_name, getattr(np, _name), may_overflow=True)
for _name in ("sin", "cos", "tan"):
    _function(_name, getattr(np, _name), tnp.isinf)
for _name in ("asin", "acos"):
    _function(_name, getattr(np, _name), lambda x: abs(x) > 1)
for _name in ("log2", "log10"):
    _function(_name, getattr(np, _name), lambda x: x <= 0)
_function("sqrt", tnp.sqrt, lambda x: x < 0)
_function("log1p", tnp.log1p, lambda x: x <= -1)
_function("acosh", np.acosh, lambda x: x < 1)
_function("atanh", np.atanh, lambda x: abs(x) >= 1)
_function("erf", functools.partial(each, elementwise.erf))
_function("erfc", functools.partial(each, elementwise.erfc))
_function("gamma", _gamma, _is_pole, may_overflow=True)
_function(
    "lgamma",
    lambda x: tnp.where(tnp.isinf(x), math.inf, special.gammaln(x)),
    lambda x: _is_pole(x) & ~tnp.isinf(x),
    may_overflow=True,
)
_function("pow", functools.partial(each, elementwise.power), _has_no_power, may_overflow=True)
_function("fmod", functools.partial(each, elementwise.fmod), _has_no_remainder)
_function("remainder", _remainder, _has_no_remainder)
_function("ulp", _ulp)


@replaces(math.log)
def _log(x: ArrayLike, base: ArrayLike | None = None) -> Tracer:
    check_domain((x := real(x)) <= 0)
    result = as_python(tnp.log(x))
    return result if base is None else result / _log(base)


@replaces(math.nextafter)
def _nextafter(x: ArrayLike, y: ArrayLike, *, steps: int | None = None) -> Tracer:
    towards = real(y)
    return as_python(
        functools.reduce(lambda at, _: tnp.nextafter(at, towards), range(1 if steps is None else steps), real(x))
    )


@replaces(math.modf)
def _modf(x: ArrayLike) -> tuple[Tracer, ...]:
    return tuple(map(as_python, tnp.modf(real(x))))


@replaces(math.frexp)
def _frexp(x: ArrayLike) -> tuple[Tracer, ...]:
    return tuple(map(as_python, tnp.frexp(real(x))))


@replaces(math.ldexp)
def _ldexp(x: ArrayLike, exponent: ArrayLike) -> Tracer:
    return as_python(check_range(tnp.ldexp(real(x), tnp.clip(integer(exponent), -9999, 9999)), real(x)))


@replaces(getattr(math, "fma", None))
def _fma(*args: ArrayLike) -> Tracer:
    x, y, z = map(real, args)
    product, error = two_product(x, y)
    plain = product + z
    result = tnp.where(tnp.isfinite(plain + error) & (error != 0), exact_sum(tnp.stack([product, error, z])), plain)[()]
    check((result == result) | (x != x) | (y != y) | (z != z), ValueError, "invalid operation in fma")
    return as_python(check_range(each(elementwise.graft, result, plain), x, y, z))


def is_close(a: Tracer, b: Tracer, rel_tol: ArrayLike, abs_tol: ArrayLike) -> Tracer:
    """`isclose`, for real or complex scalars."""
    relative, absolute, gap = real(rel_tol), real(abs_tol), abs(a - b)
    check(~((relative < 0) | (absolute < 0)), ValueError, "tolerances must be non-negative")
    is_near = (gap <= relative * abs(a)) | (gap <= relative * abs(b)) | (gap <= absolute)
    return as_python((a == b) | (is_near & ~tnp.isinf(a) & ~tnp.isinf(b)))


@replaces(math.isclose, is_discrete=True)
def _isclose(a: ArrayLike, b: ArrayLike, *, rel_tol: ArrayLike = 1e-9, abs_tol: ArrayLike = 0.0) -> Tracer:
    return is_close(real(a), real(b), rel_tol, abs_tol)


@replaces(math.hypot)
def _hypot(*coordinates: ArrayLike) -> Tracer:
    first, *others = map(real, coordinates)
    return as_python(functools.reduce(tnp.hypot, others, abs(first)))


def _vector(items: Tracer | Iterable[ArrayLike]) -> Tracer:
    if isinstance(items, Tracer):
        return cast(items, FLOAT64).reshape(-1)
    scalars = list(map(real, items))
    return tnp.stack(scalars) if scalars else lift(np.zeros(0))


@replaces(math.dist, iterables=2)
def _dist(p: Sequence[ArrayLike], q: Sequence[ArrayLike]) -> Tracer:
    if len(p) != len(q):
        raise ValueError("both points must have the same number of dimensions")
    return _hypot(0.0, *[real(a) - real(b) for a, b in zip(p, q)])


@replaces(math.fsum, iterables=1)
def _fsum(items: Sequence[ArrayLike]) -> Tracer:
    x = _vector(items)
    is_finite = tnp.isfinite(x)
    check(~((x == math.inf).any() & (x == -math.inf).any()), ValueError, "-inf + inf in fsum")
    total = exact_sum(tnp.where(is_finite, x, 0))
    check(tnp.isfinite(total), OverflowError, "intermediate overflow in fsum")
    return as_python(each(elementwise.graft, total + tnp.where(is_finite, 0, x).sum(), x.sum()))


@replaces(math.prod, iterables=1)
def _prod(items: Iterable[ArrayLike], *, start: ArrayLike = 1) -> object:
    if isinstance(items, Tracer) and items.array_type.shape[0] != 0:  # one loop, in Python's order
        first = start * items[0]
        return LOOPS["scan"](lambda total, x: (total * x, None), first, items[1:], None, False, "math.prod")[0]
    return functools.reduce(operator.mul, items, start)


@replaces(getattr(math, "sumprod", None), iterables=2)
def _sumprod(p: Sequence[ArrayLike], q: Sequence[ArrayLike]) -> object:
    if len(p) != len(q):
        raise ValueError("Inputs are not the same length")
    if not all(x.__class__ is float for x in (*p, *q)):
        return sum(map(operator.mul, p, q))
    # Python adds products of floats in extended precision.
    total = rest = real(0.0)
    for a, b in zip(p, q):
        product, error = two_product(real(a), real(b))
        total, lost = two_sum(total, product)
        rest = rest + (lost + error)
    return as_python(each(elementwise.graft, tnp.where(tnp.isfinite(rest), total + rest, total)[()], total))
