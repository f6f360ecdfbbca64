"""How a ufunc is called: its loop's dtypes, which NumPy itself chooses, then `out=`, `where=` and `outer`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusetrace.ir.foreign import special
from fusetrace.ir.types import BOOL, DType, dtype_kind
from fusetrace.tracer.array import PYTHON_TYPES, Tracer, as_number, new
from fusetrace.tracer.numpy.base import (
    broadcasts_to,
    cast,
    check_cast,
    deliver,
    destination,
    each,
    lift,
    lift_unless_number,
    only,
    stretch,
    supported,
)
from fusetrace.tracer.numpy.dispatch import RULES, Rule
from fusetrace.tracer.numpy.typed import ArrayLike, Casting, DTypeLike, Numeric, Order, Out, tnp
from fusetrace.tracer.numpy.ufuncs.complex_numbers import COMPLEX_FORMULAS
from fusetrace.tracer.numpy.ufuncs.formulas import FORMULAS
from fusetrace.tracer.trace import current

# What NumPy chooses a loop by: a dtype, or the type of a Python number.
Kind: TypeAlias = DType | type
# `ufunc.reduce` and its kin, by name. Each takes the ufunc first.
METHODS: dict[str, Callable[..., object]] = {}
# The interpreter would pay a NumPy call for each of their hundreds of operations, and so uses SciPy's loops.
_LONG_FORMULAS = ("gammaln", "psi", "log_ndtr")
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


@functools.cache
def ufunc_rule(ufunc: np.ufunc, method: str) -> Rule | None:
    """Our version of a method of a ufunc, which may be one of SciPy's."""
    if ufunc.signature:
        return RULES.get(ufunc) if method == "__call__" else None
    is_numpys = ufunc.__name__ in FORMULAS and getattr(np._core.umath, ufunc.__name__, None) is ufunc  # type: ignore[attr-defined]
    is_known = (is_numpys or _is_scipys(ufunc)) and method in METHODS
    return Rule(functools.partial(METHODS[method], ufunc)) if is_known else None


@functools.cache
def _is_scipys(ufunc: np.ufunc) -> bool:
    return getattr(sys.modules.get("scipy.special._ufuncs"), ufunc.__name__, None) is ufunc


def _formula(ufunc: np.ufunc, dtypes: Sequence[DType]) -> Callable[..., Tracer | tuple[Tracer, ...]]:
    """What computes the loop for `dtypes`."""
    name, is_complex = ufunc.__name__, any(dtype.kind == "c" for dtype in dtypes)
    if not _is_scipys(ufunc):
        return COMPLEX_FORMULAS[name] if dtypes[0].kind == "c" and name in COMPLEX_FORMULAS else FORMULAS[name]
    is_slow = current().settings.is_interpreted and name in _LONG_FORMULAS
    if name in FORMULAS and not (is_complex or is_slow or hasattr(np, name)):
        return FORMULAS[name]
    outputs = special.outputs_of(ufunc, list(dtypes[: ufunc.nin]))
    return lambda *xs: each(outputs[0], *xs) if len(outputs) == 1 else tuple(each(output, *xs) for output in outputs)


def call_ufunc(
    ufunc: np.ufunc,
    *args: Tracer,
    out: Out | tuple[Out, ...] = None,
    where: ArrayLike = True,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
    order: Order = "K",
    subok: bool = True,
) -> Tracer | tuple[Tracer, ...]:
    """`ufunc(*args)`."""
    only("order", order, ["K", "C"])
    if not ufunc.nin <= len(args) <= ufunc.nargs:
        raise TypeError(f"takes from {ufunc.nin} to {ufunc.nargs} positional arguments but {len(args)} were given")
    inputs = [lift_unless_number(as_number(x)) for x in args[: ufunc.nin]]
    if args[ufunc.nin :] and out is not None:
        raise TypeError("cannot specify 'out' as both a positional and keyword argument")
    outs: tuple[object, ...] = args[ufunc.nin :] or (out if type(out) is tuple else (out,))
    outs = (*outs, *[None] * (ufunc.nout - len(outs)))
    if ufunc in _COMPARISONS:
        inputs = _comparable(*inputs)
    dtypes = _loop(ufunc, tuple(map(_kind, inputs)), None if dtype is None else np.dtype(dtype), casting)
    # A negative exponent raises, but not where it is masked.
    if ufunc is np.power and where is not True and dtypes[1].kind == "i":
        inputs[1] = tnp.where(where, inputs[1], 0)
    results = _formula(ufunc, dtypes)(*map(cast, inputs, dtypes))
    if isinstance(results, tuple):
        return tuple(_store(result, target, where, casting) for result, target in zip(results, outs))
    return _store(results, outs[0], where, casting)


def _kind(x: Numeric) -> Kind:
    if isinstance(x, Tracer) and x.form != "python":
        return x.dtype
    kind = PYTHON_TYPES[dtype_kind(x.dtype)] if isinstance(x, Tracer) else type(x)
    return BOOL if kind is bool else kind


def _loop(ufunc: np.ufunc, kinds: tuple[Kind, ...], dtype: DType | None, casting: Casting) -> Sequence[DType]:
    """The dtypes of the operands and then the results, in the inner loop that NumPy would choose."""
    # A dtype equals the Python type that it is the default for, so the cache must tell them apart.
    return _cached_loop(ufunc, kinds, tuple(map(type, kinds)), dtype, casting)


@functools.cache
def _cached_loop(
    ufunc: np.ufunc, kinds: tuple[Kind, ...], _: object, dtype: DType | None, casting: Casting
) -> Sequence[DType]:
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    dtypes = ufunc.resolve_dtypes(kinds + (None,) * ufunc.nout, signature=signature, casting=casting)
    return [supported(np.int64 if d.kind == "O" else d) for d in dtypes]


def _comparable(x: Numeric, y: Numeric) -> list[Numeric]:
    """Integers compare with a Python int of any size, so one that does not fit becomes an infinity."""

    def widened(number: Numeric, other: Numeric) -> Numeric:
        if not isinstance(other, Tracer) or other.dtype.kind not in "iu" or _kind(number) is not int:
            return number
        if isinstance(number, Tracer):
            return new(number.read())
        limits = np.iinfo(other.dtype)
        if limits.min <= number <= limits.max:
            return number
        return np.inf if number > 0 else -np.inf

    return [widened(x, y), widened(y, x)]


def _store(result: Tracer, out: object, where: ArrayLike, casting: Casting) -> Tracer:
    """One result of a ufunc, written to `out` if that is given, at the places where `where` holds."""
    if out is None:
        if where is True:
            return result
        check_cast(lift(where).dtype, BOOL, "safe")
        return tnp.where(where, result, np.zeros((), result.dtype))[()]  # NumPy leaves those places unset
    out = destination(out)
    if not broadcasts_to(result.shape, out.shape):
        raise ValueError(
            f"non-broadcastable output operand with shape {out.shape} doesn't match the shape {result.shape}"
        )
    check_cast(result.dtype, out.dtype, casting)
    result = cast(result, out.dtype)
    if where is not True:
        check_cast(lift(where).dtype, BOOL, "safe")
        result = tnp.where(where, result, out)
    return deliver(new(stretch(result, out.shape)), out)


def _outer(ufunc: np.ufunc, x: ArrayLike, y: ArrayLike, **kwargs: Any) -> Tracer | tuple[Tracer, ...]:
    x, y = lift(x), lift(y)
    return call_ufunc(ufunc, x.reshape(x.shape + (1,) * y.ndim), y.reshape(y.shape), **kwargs)


METHODS.update(__call__=call_ufunc, outer=_outer)
