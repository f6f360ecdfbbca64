"""`np.polynomial`: its classes, and the functions that evaluate and fit a series.

Each family's polynomials follow from `p[n + 1] = (a * x + b) * p[n] - c * p[n - 1]`. What is linear in the
coefficients, such as a derivative, is a matrix that NumPy itself works out while tracing.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias
from typing import cast as assume

import numpy as np
from numpy import polynomial

from fusetrace.ir.types import FLOAT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, check, copied, lift, lift_unless_number, plain, result_type
from fusetrace.tracer.numpy.dispatch import HOLDERS, UnsupportedError, has_tracers
from fusetrace.tracer.numpy.functions.algebra.signals import fit_columns
from fusetrace.tracer.numpy.functions.arrays.fitting import fitted
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.routing import implements_path
from fusetrace.tracer.trees.containers import INSTANCES

Recurrence: TypeAlias = Callable[[int], tuple[float, float, float]]  # gives `a`, `b` and `c` for `n`
Series: TypeAlias = polynomial.Polynomial  # or one of its five siblings
# By class, the module, the prefix of its functions, and the recurrence.
_FAMILIES: dict[type, tuple[str, str, Recurrence]] = {
    polynomial.Polynomial: ("polynomial", "poly", lambda n: (1, 0, 0)),
    polynomial.Chebyshev: ("chebyshev", "cheb", lambda n: (2 if n else 1, 0, 1)),
    polynomial.Legendre: ("legendre", "leg", lambda n: ((2 * n + 1) / (n + 1), 0, n / (n + 1))),
    polynomial.Hermite: ("hermite", "herm", lambda n: (2, 0, 2 * n)),
    polynomial.HermiteE: ("hermite_e", "herme", lambda n: (1, 0, n)),
    polynomial.Laguerre: ("laguerre", "lag", lambda n: (-1 / (n + 1), (2 * n + 1) / (n + 1), n / (n + 1))),
}
HOLDERS.extend(_FAMILIES)


def _inexact(x: ArrayLike) -> Tracer:
    x = lift(x)
    return x if x.dtype.kind in "fc" else cast(x, FLOAT64)


def _evaluate(recurrence: Recurrence, x: ArrayLike, c: ArrayLike, tensor: bool = True) -> Tracer:
    """By Clenshaw's sum, which for powers is Horner's."""
    x, terms = lift_unless_number(x), tnp.atleast_1d(_inexact(c))
    terms = terms.reshape((*terms.shape, *[1] * tnp.ndim(x))) if plain(tensor) else terms
    total, later = terms[-1] + x * 0, None
    for n in reversed(range(len(terms) - 1)):
        (a, b, _), fall = recurrence(n), recurrence(n + 1)[2]
        step = terms[n] + (x * a + b if b else x * a) * total
        total, later = step - fall * later if fall and later is not None else step, total
    return total


def _vander(recurrence: Recurrence, x: ArrayLike, deg: int) -> Tracer:
    x = tnp.atleast_1d(_inexact(x))
    if not isinstance(degree := plain(deg), int | np.integer) or degree < 0:
        raise UnsupportedError("with a degree that is not one integer of at least 0")
    columns = [x * 0 + 1]
    for n in range(degree):
        a, b, c = recurrence(n)
        columns.append((x * a + b) * columns[n] - (c * columns[n - 1] if c and n else 0))
    return tnp.stack(columns, -1)


def _fit(
    recurrence: Recurrence,
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    *,
    w: ArrayLike | None = None,
) -> Tracer:
    return fit_columns(_vander(recurrence, x, deg), y, w, rcond)[0]


for _module, _prefix, _recurrence in _FAMILIES.values():
    for _suffix, _rule in (("val", _evaluate), ("vander", _vander), ("fit", _fit)):
        implements_path(f"numpy.polynomial.{_module}.{_prefix}{_suffix}")(functools.partial(_rule, _recurrence))


def _method(*names: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    return implements_path(*[f"numpy.polynomial.Polynomial.{name}" for name in names])


def _recurrence_of(cls: type) -> Recurrence:
    if cls not in _FAMILIES:
        raise UnsupportedError(f"of a {cls.__name__}")
    return _FAMILIES[cls][2]


def _mapping(domain: ArrayLike, window: ArrayLike) -> tuple[Tracer, Tracer]:
    """The offset and the scale that take one to the other."""
    old, new = lift(domain), lift(window)
    return (old[1] * new[0] - old[0] * new[1]) / (old[1] - old[0]), (new[1] - new[0]) / (old[1] - old[0])


def _with(series: Series, coef: Tracer) -> object:
    return INSTANCES.make(type(series), None, {**INSTANCES.entries(series), "coef": copied(coef)})


@_method("__init__")
def _construct(
    self: Series, coef: ArrayLike, domain: ArrayLike | None = None, window: ArrayLike | None = None, symbol: str = "x"
) -> None:
    entries: dict[str, object] = {"coef": (terms := tnp.atleast_1d(_inexact(coef)).copy())}
    if terms.ndim != 1 or terms.size == 0:
        raise ValueError("the coefficients must be a vector that is not empty")
    for name, ends in (("domain", domain), ("window", window)):
        if ends is None:
            continue
        if lift(ends).shape != (2,):
            raise ValueError(f"the {name} must have two elements")
        entries[name] = _inexact(ends).copy() if has_tracers(ends) else polynomial.polyutils.as_series([ends], False)[0]
    INSTANCES.fill(self, {**entries, "_symbol": type(self)([0], symbol=symbol).symbol})


@_method("__call__")
def _call(self: Series, arg: ArrayLike) -> Tracer:
    offset, scale = _mapping(self.domain, self.window)
    return _evaluate(_recurrence_of(type(self)), offset + scale * lift_unless_number(arg), self.coef)


@_method("fit")
def _fit_series(
    cls: type[Series],
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    domain: ArrayLike | None = None,
    rcond: float | None = None,
    *,
    w: ArrayLike | None = None,
    window: ArrayLike | None = None,
    symbol: str = "x",
) -> Series:
    x, window = _inexact(x), cls.window if window is None else window
    if domain is None:
        domain = tnp.stack([x.min(), x.max()]) + (x.min() == x.max()) * np.array([-1, 1])
    domain = cls.domain if isinstance(domain, list) and not domain else domain
    offset, scale = _mapping(domain, window)
    coef = _fit(_recurrence_of(cls), offset + scale * x, y, deg, rcond, w=w)
    _construct(series := cls.__new__(cls), coef, domain, window, symbol)
    return series


def _linear(series: Series, change: Callable[[Series], Series]) -> Tracer:
    """The coefficients after a `change` that is linear in them, from what NumPy makes of each polynomial alone."""
    images = [change(type(series)(row)).coef for row in np.eye(len(series.coef))]
    matrix = np.stack([np.pad(image, (0, max(map(len, images)) - len(image))) for image in images])
    return lift(series.coef) @ lift(matrix)


@_method("deriv")
def _derivative(self: Series, m: int = 1) -> object:
    order, scale = plain(m), _mapping(self.domain, self.window)[1]
    coef = _linear(self, lambda p: p.deriv(order))
    return _with(self, cast(coef * scale**order, self.coef.dtype))


@_method("integ")
def _integral(self: Series, m: int = 1) -> object:
    order, scale = plain(m), _mapping(self.domain, self.window)[1]
    coef = _linear(self, lambda p: p.integ(order))
    return _with(self, cast(coef / scale**order, self.coef.dtype))


@_method("convert")
def _convert(self: Series) -> object:
    """To the default domain and window, by Clenshaw's sum on coefficients. `times_x` multiplies a series by `x`."""
    cls, size, (offset, scale) = type(self), len(self.coef), _mapping(self.domain, self.window)
    times_x = np.stack([np.pad((cls.basis(n) * cls.identity()).coef, (0, size))[:size] for n in range(size)])
    recurrence, terms, one = _recurrence_of(cls), lift(self.coef), np.eye(size)[0]
    total, later = terms[-1] * one, terms[-1] * 0
    for n in reversed(range(size - 1)):
        a, b, _ = recurrence(n)
        total, later = (
            terms[n] * one + (a * offset + b) * total + a * scale * (total @ times_x) - recurrence(n + 1)[2] * later,
            total,
        )
    _construct(series := cls.__new__(cls), total, symbol=self.symbol)
    return series


def _is_series(self: Series, other: object) -> bool:
    """Whether `other` is one that fits, as opposed to a number."""
    if not isinstance(other, tuple(_FAMILIES)):
        if tnp.ndim(other):
            raise UnsupportedError("with an array")
        return False
    if type(other) is not type(self) or other.symbol != self.symbol:
        raise TypeError("Polynomial types or symbols differ")
    for name in ("domain", "window"):
        check((lift(getattr(self, name)) == getattr(other, name)).all(), TypeError, f"the {name}s differ")
    return True


def _constant_term(number: object) -> Tracer:
    """A number as the coefficients of a series. NumPy makes an array of it, so it does not promote weakly."""
    return tnp.atleast_1d(_inexact(assume(ArrayLike, number)))


def _sum(own_sign: int, other_sign: int, self: Series, other: Series) -> object:
    terms = [lift(self.coef), lift(other.coef) if _is_series(self, other) else _constant_term(other)]
    first, second = (fitted(x, 0, max(map(len, terms))) for x in terms)
    return _with(self, own_sign * first + other_sign * second)


@_method("__mul__", "__rmul__")
def _product(self: Series, other: Series) -> object:
    if not _is_series(self, other):
        return _with(self, lift(self.coef) * _constant_term(other))
    factors = [type(self).basis(n) for n in range(len(other.coef))]
    rows = [_linear(self, factor.__mul__) for factor in factors]
    coef = lift(other.coef) @ tnp.stack([fitted(row, 0, len(rows[-1])) for row in rows])
    return _with(self, cast(coef, result_type(self.coef, other.coef)))


_method("__add__", "__radd__")(functools.partial(_sum, 1, 1))
_method("__sub__")(functools.partial(_sum, 1, -1))
_method("__rsub__")(functools.partial(_sum, -1, 1))
