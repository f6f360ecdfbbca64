"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetrace.ir.ops import elementwise
from fusetrace.ir.types import BOOL, FLOAT64, float_limits, is_float, is_half, is_inexact
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import (
    as_array,
    cast,
    check_cast,
    copied,
    deliver,
    destination,
    each,
    is_python_number,
    lift,
    lift_unless_number,
    plain,
    result_type,
    stretch,
)
from fusetrace.tracer.numpy.dispatch import RULES, implements
from fusetrace.tracer.numpy.typed import ArrayLike, Casting, Numeric, Out, Ufunc, tnp
from fusetrace.tracer.numpy.ufuncs.complex_numbers import by_parts

_CLIP: Ufunc = np._core.umath.clip  # type: ignore[attr-defined]  # the ufunc behind `np.clip`


@implements(np.where)
def _where(condition: ArrayLike, *choices: ArrayLike) -> object:
    if not choices:
        return RULES[np.nonzero].function(condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    dtype = result_type(*choices)
    # Unlike a ufunc, this wraps a Python int that does not fit.
    x, y = (cast(lift(c) if type(c) is int and dtype.kind in "iu" else c, dtype) for c in choices)
    return as_array(each(elementwise.select, cast(condition, BOOL), x, y))


@implements(np.select)
def _select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Tracer:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("list of cases must be same length as list of conditions, and not empty")
    dtype = result_type(*choicelist, default)
    result = cast(default, dtype)
    for condition, choice in zip(reversed(list(condlist)), reversed(list(choicelist))):
        check_cast(lift(condition).dtype, BOOL, "no")
        result = tnp.where(condition, cast(choice, dtype), result)
    return result


@implements(np.clip)
def _clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    out: Out = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    **kwargs: Any,
) -> Tracer:
    is_by_position = a_min is not None or a_max is not None
    if is_by_position and (min is not None or max is not None):
        raise ValueError("Passing `min` or `max` keyword argument when `a_min` and `a_max` are provided is forbidden.")
    a, (low, high) = lift(a), (a_min, a_max) if is_by_position else (min, max)
    a = cast(a, a.dtype)
    if a.dtype.kind in "iu":  # a Python int beyond the dtype is no bound at all
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    if low is None:
        return tnp.positive(a, out=out, **kwargs) if high is None else tnp.minimum(a, high, out=out, **kwargs)
    if high is None:
        return tnp.maximum(a, low, out=out, **kwargs)
    return _CLIP(a, low, high, out=out, **kwargs)


@implements(np.round, np.around)
def _round(a: ArrayLike, decimals: int = 0, out: Out = None) -> Tracer:
    a, decimals = lift(a), operator.index(plain(decimals))
    if a.dtype == BOOL and decimals:
        raise TypeError("bools cannot be rounded to a number of decimals")
    if a.dtype.kind in "iu" and decimals >= 0:
        return deliver(tnp.positive(a), out)
    if a.dtype.kind == "c":
        return deliver(by_parts(lambda part: _round(part, decimals), a), out)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        result = tnp.rint(a * scale) / scale
    elif decimals < 0:
        result = tnp.rint(a / scale) * scale
    else:
        result = tnp.rint(a)
    return deliver(cast(result, a.dtype) if a.dtype.kind in "iu" else result, out)


@implements(np.isclose)
def _isclose(a: ArrayLike, b: ArrayLike, rtol: Numeric = 1e-5, atol: Numeric = 1e-8, equal_nan: bool = False) -> Tracer:
    a = lift_unless_number(a)
    b = lift_unless_number(b) * 1.0 if is_python_number(b) else cast(b, result_type(b, 1.0))
    close = (tnp.less_equal(abs(a - b), atol + rtol * abs(b)) & tnp.isfinite(b)) | (a == b)
    return close | (tnp.isnan(a) & tnp.isnan(b)) if equal_nan else close


@implements(np.allclose)
def _allclose(
    a: ArrayLike, b: ArrayLike, rtol: Numeric = 1e-5, atol: Numeric = 1e-8, equal_nan: bool = False
) -> Tracer:
    return new(lift(_isclose(a, b, rtol, atol, equal_nan)).all().read(), form="python")


@implements(np.nan_to_num)
def _nan_to_num(
    x: ArrayLike,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Tracer:
    result = x = lift(x)
    if x.dtype.kind == "c":
        result = by_parts(lambda part: _nan_to_num(part, True, nan, posinf, neginf), x)
    if is_float(x.dtype):
        limits = float_limits(x.dtype)
        high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        for found, number in ((x != x, nan), (x == np.inf, high), (x == -np.inf, low)):
            result = tnp.where(found, cast(number, x.dtype), result)
    result = copied(result, x.is_ordered) if copy or x.form != "array" else deliver(result, x)
    return result if x.shape else result[()]


@implements(np.sinc)
def _sinc(x: ArrayLike) -> Tracer:
    x = lift(x)
    if is_half(x.dtype):  # older releases of NumPy widen bfloat16 here
        x = cast(x, np.sinc(np.ones(1, x.dtype)).dtype)
    angle = np.pi * (x if is_inexact(x.dtype) else cast(x, FLOAT64))
    quotient = tnp.sin(angle) / angle
    # Near 0 the derivative of the quotient is a difference of large terms, so it comes from the Taylor series.
    square = angle * angle
    series = 1 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    smooth = tnp.where(abs(angle) < 0.1, series, quotient)
    return each(elementwise.graft, lift(tnp.where(angle == 0, 1, quotient)), lift(smooth))


@implements(np.copyto)
def _copyto(dst: ArrayLike, src: ArrayLike, casting: Casting = "same_kind", where: ArrayLike = True) -> None:
    dst = destination(dst)
    check_cast(result_type(src, dst) if is_python_number(src) else lift(src).dtype, dst.dtype, casting)
    check_cast(where.dtype if isinstance(where, np.ndarray) else BOOL, BOOL, "safe")
    src = cast(src, dst.dtype)
    dst.write(stretch(src if where is True else tnp.where(where, src, dst), dst.shape))
