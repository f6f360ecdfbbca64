"""The rules of an ndarray's methods, of indexing, and of NumPy's two dispatch protocols.

Most methods are the function of their name: `x.sum(0)` uses the rule of `np.sum`. The others have their own here.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from fusetrace.ir.errors import InvalidTypeError
from fusetrace.ir.types import BOOL, DType, part_dtype
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.interface import MEMBERS, member_user
from fusetrace.tracer.numpy import indexing, shortcuts
from fusetrace.tracer.numpy.base import only, supported
from fusetrace.tracer.numpy.dispatch import RULES, Rule, UnsupportedError, call
from fusetrace.tracer.numpy.functions.arrays import making, shapes
from fusetrace.tracer.numpy.functions.statistics import sorting
from fusetrace.tracer.numpy.members.conversions import CONVERSIONS
from fusetrace.tracer.numpy.members.operators import IN_PLACE_OPERATORS, OPERATORS
from fusetrace.tracer.numpy.typed import ArrayLike, DTypeLike, Order, tnp
from fusetrace.tracer.numpy.ufuncs.calls import ufunc_rule
from fusetrace.tracer.numpy.ufuncs.complex_numbers import conjugated
from fusetrace.tracer.sources import is_machinery, user_source, writes_into_scalars
from fusetrace.tracer.views import Interleaved, Reinterpreted

T = TypeVar("T")

_SAME_AS_FUNCTION = (
    "argmax argmin argpartition argsort cumprod cumsum diagonal dot max mean min nonzero prod ravel repeat round "
    "searchsorted squeeze std sum swapaxes take trace var"
)
_BASIC = (int, slice)
OWN_RULES: dict[str, Rule] = {}  # of the methods that are not the function of their name


def method_of(name: str, rule: Callable[[], Rule | None]) -> Callable[..., object]:
    """The method `name`. Without a rule, it works on values that are known while tracing.

    The rule is found at each call, since not every function has been registered when the method is made.
    """

    def plain(x: object, *args: object, **kwargs: object) -> object:
        return getattr(x, name)(*args, **kwargs)

    plain.__qualname__ = f"ndarray.{name}"
    return lambda *args, **kwargs: call(plain, rule(), args, kwargs)


def _own(name: str, function: Callable[..., object], aliases: bool = False) -> Callable[..., object]:
    rule = OWN_RULES[name] = Rule(function, aliases)
    return method_of(name, lambda: rule)


def _borrowed(name: str) -> Callable[..., object]:
    return method_of(name, lambda: RULES[getattr(np, name)])


def _logical(reduce: Callable[..., object]) -> Callable[..., object]:
    """Unlike the functions, and unlike what their docs say, the methods `any` and `all` take a dtype second."""
    return lambda a, axis=None, dtype=None, out=None, keepdims=False, *, where=True: reduce(
        a, axis, BOOL if dtype is None else dtype, out, keepdims, where=where
    )


def _one_or_many(values: tuple[T, ...]) -> T | tuple[T, ...]:
    """What a method is given as `x.reshape((2, 3))` or as `x.reshape(2, 3)`."""
    return values[0] if len(values) == 1 else values


def _view(x: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    wanted = x.dtype if dtype is None or dtype is np.ndarray else np.dtype(dtype)
    if wanted == x.dtype:
        return x.through(None) if x.form == "array" else x
    if "c" in (x.dtype.kind, wanted.kind):
        return _interleaved(x, wanted)
    if BOOL in (x.dtype, wanted) or not wanted.isnative:
        raise UnsupportedError(f"that changes the byte order or takes bools, such as {x.dtype} to {wanted}")
    if wanted.itemsize != x.dtype.itemsize:
        if (layout := x.layout()) is None:
            raise UnsupportedError("that changes the item size of an array whose layout is not known")
        layout.view(wanted)  # raises unless the last axis is contiguous and its size fits
    view = x.through(Reinterpreted(supported(wanted)))
    return view if x.form == "array" else new(view.read())


def _interleaved(x: Tracer, dtype: DType) -> Tracer:
    """The view of complex numbers as pairs of reals, or the reverse."""
    layout = x.layout()
    if part_dtype(dtype) != part_dtype(x.dtype) or not dtype.isnative or not x.shape or layout is None:
        raise UnsupportedError(f"from {x.dtype} to {dtype}")
    layout.view(dtype)  # raises unless the last axis is contiguous and its size fits
    return x.through(Interleaved(dtype))


def _conjugate(x: Tracer) -> Tracer:
    return new(conjugated(x).read(), form="python") if x.form == "python" else conjugated(x)


def _copy(x: Tracer, order: Order = "C") -> Tracer:
    return making.array(x, order=order) if x.form == "array" else x


def _fill(x: Tracer, value: ArrayLike) -> None:
    if tnp.ndim(value):
        raise ValueError("setting an array element with a sequence.")
    indexing.setitem(x, ..., value)


def _flatten(x: Tracer, order: Order = "C") -> Tracer:
    only("order", order, ["C", "F"])
    return shapes.reshape(x.T if order == "F" else x, -1, copy=True)


def _getitem(x: Tracer, index: object) -> object:
    if x.form == "python" and not is_machinery(member_user()):
        raise InvalidTypeError(f"{x.__class__.__name__!r} object is not subscriptable", user_source())
    if (part := shortcuts.getitem(x, index)) is not None:
        return part
    # Only basic indexing gives a view, which must be ours. NumPy itself can make the copy that any other gives.
    if x.is_concrete and not _is_basic_index(index):
        return call(operator.getitem, Rule(indexing.getitem), (x, index), {})
    return _subscript(x, index)


def _setitem(x: Tracer, index: object, value: ArrayLike) -> None:
    if x.form == "scalar" and writes_into_scalars(member_user()):
        x = Tracer(x.storage)
    if not shortcuts.setitem(x, index, value):
        _assign(x, index, value)


def _is_basic_index(index: object) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(
        part is None or part is Ellipsis or type(part) in _BASIC or issubclass(type(part), np.integer) for part in parts
    )


_subscript = _own("__getitem__", indexing.getitem, aliases=True)
_assign = _own("__setitem__", indexing.setitem)


def _array_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return call(getattr(ufunc, method), ufunc_rule(ufunc, method), inputs, kwargs)


def _array_function(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return call(function, RULES.get(function), args, kwargs)


MEMBERS |= {
    **OPERATORS,
    **IN_PLACE_OPERATORS,
    **CONVERSIONS,
    **{name: _borrowed(name) for name in _SAME_AS_FUNCTION.split()},
    "all": _own("all", _logical(np.logical_and.reduce)),
    "any": _own("any", _logical(np.logical_or.reduce)),
    "astype": _own("astype", making.astype, aliases=True),
    "clip": _own("clip", lambda x, min=None, max=None, out=None, **kwargs: np.clip(x, min, max, out, **kwargs)),
    "conj": _own("conj", _conjugate, aliases=True),
    "conjugate": _own("conjugate", _conjugate, aliases=True),
    "compress": _own("compress", lambda x, condition, axis=None, out=None: np.compress(condition, x, axis, out)),
    "choose": _own(
        "choose", lambda x, *choices, out=None, mode="raise": np.choose(x, _one_or_many(choices), out, mode)
    ),
    "put": _own("put", lambda x, indices, values, mode="raise": np.put(x, indices, values, mode)),
    "copy": _own("copy", _copy),
    "fill": _own("fill", _fill),
    "flatten": _own("flatten", _flatten),
    "reshape": _own(
        "reshape",
        lambda x, *shape, order="C", copy=None: shapes.reshape(x, _one_or_many(shape), order, copy=copy),
        aliases=True,
    ),
    "sort": _own("sort", sorting.sort_in_place),
    "transpose": _own("transpose", lambda x, *axes: np.transpose(x, _one_or_many(axes or (None,))), aliases=True),
    "view": _own("view", _view, aliases=True),
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "set real": lambda x, value: _assign(np.real(x), ..., value),
    "imag": np.imag,
    "set imag": lambda x, value: _assign(np.imag(x), ..., value),
    "flat": indexing.Flat,
    "set flat": lambda x, values: np.put(x, np.arange(x.size), values),
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
}
