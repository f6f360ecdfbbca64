"""`x[m]` for a mask that depends on data, whose length is never needed.

The selection keeps all of `x` and the mask. Elementwise work is done on every element, and the mask is
applied where the result is assigned or reduced.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.ir.graph import Operand
from fusetrace.ir.types import BOOL
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.concrete import NoValueError, evaluate, is_knowable
from fusetrace.tracer.dispatch import Overriding, guarded
from fusetrace.tracer.numpy.base import axes_argument, cast, check, copied, is_python_number, lift
from fusetrace.tracer.numpy.operators import OPERATORS
from fusetrace.tracer.sizes import same_shape
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import current

_ADVICE = (
    "needs the length of `x[mask]`, which depends on the data. Such a selection can be computed on element by element, "
    "assigned with `y[mask] = ...`, or reduced. Otherwise keep the shape, with np.where(mask, x, 0)."
)
_ELEMENTWISE = (np.where, np.clip, np.round, np.around, np.nan_to_num, np.isclose, np.sinc, np.real, np.imag, np.copy)
_SUMMARIES = (np.sum, np.prod, np.any, np.all, np.mean, np.var, np.std, np.nansum, np.nanmean, np.nanvar, np.nanstd)
_EXTREMES = {np.max: -1, np.amax: -1, np.min: 1, np.amin: 1}  # the sign of what they start from


class Masked(Overriding):
    """The parts of `values` along `axis` at which the one-dimensional `mask` holds."""

    def __init__(self, values: Any, mask: Any, axis: int, source: Operand) -> None:
        self.values, self.mask, self.axis = values, mask, axis
        self.source = source  # the mask as it was given, to recognize it by
        self.made_at = user_source()

    def like(self, values: Any, axis: int | None = None) -> "Masked":
        """The same selection of other values, whose last axes are like these."""
        return Masked(values, self.mask, self.axis + values.ndim - self.ndim if axis is None else axis, self.source)

    @property
    def where(self) -> Any:
        """The mask, shaped to broadcast with the values."""
        return self.mask[(slice(None), *[None] * (self.ndim - self.axis - 1))]

    @property
    def ndim(self) -> int:
        """As for an ndarray."""
        return int(self.values.ndim)

    @property
    def dtype(self) -> Any:
        """As for an ndarray."""
        return self.values.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """With a traced integer for the number that are selected."""
        count = new(self.mask.sum().read(), form="python")
        return tuple(count if n == self.axis else size for n, size in enumerate(self.values.shape))

    @property
    def size(self) -> Any:
        """A traced integer."""
        return math.prod(self.shape)

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for a use that needs the shape."""
        here, made = user_source(), self.made_at
        origin = f"\n{made.excerpt()}\nis the selection, and this is its use:" if made and made != here else ""
        raise TracingError(f"{what} {_ADVICE}{origin}", here)

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        ufunc = getattr(function, "__self__", function)
        is_call = isinstance(ufunc, np.ufunc) and function.__name__ not in ("reduce", "accumulate", "outer", "at")
        if function in (np.dot, np.matmul) or (is_call and ufunc is np.matmul):
            return self._product(*args, **kwargs)
        if (is_call and not ufunc.signature) or (
            function in _ELEMENTWISE and (len(args) > 1 or function is not np.where)
        ):
            return self._map(function, args, kwargs, protects=ufunc is np.power)
        if args and args[0] is self and not any(isinstance(x, Masked) for x in (*args[1:], *kwargs.values())):
            if function in _SUMMARIES or function in _EXTREMES:
                return self._reduce(function, *args[1:], **kwargs)
            if function in _DERIVED:
                return _DERIVED[function](*args, **kwargs)
        return self.refuse(f"`{getattr(function, '__name__', function)}`")

    def aligned(self, x: Any) -> Any:
        """`x` as an operand beside the values."""
        from_end = self.ndim - self.axis
        if isinstance(x, Masked) and x.ndim - x.axis == from_end:
            self._require_same_mask(x)
            return x.values
        if isinstance(x, Masked) or (np.ndim(x) >= from_end and np.shape(x)[-from_end] != 1):
            self.refuse("combining a selection with an array of another length")
        return x

    def _require_same_mask(self, other: "Masked") -> None:
        if not _same_value(self.source, other.source):
            if not same_shape(self.mask.array_type.shape, other.mask.array_type.shape):
                self.refuse("combining selections by masks of different shapes")
            message = "selections by two different masks cannot be combined. Use np.where, which keeps the shape."
            guarded("x[mask]", check, ((self.mask == other.mask).all(), ValueError, message), {})

    def _map(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], protects: bool = False) -> Any:
        (out,) = kwargs.get("out", (None,)) if isinstance(kwargs.get("out", ()), tuple) else (kwargs["out"],)
        if out is not None and not isinstance(out, Masked):
            self.refuse("writing a selection to a whole array")
        values = [self.aligned(x) for x in args]
        if protects and isinstance(args[1], Masked) and args[1].dtype.kind == "i":  # an exponent is checked
            values[1] = np.where(args[1].where, values[1], 0)
        options = {name: self.aligned(out if name == "out" else x) for name, x in kwargs.items()}
        result = function(*values, **options)
        return out if out is not None else tuple(map(self.like, result)) if type(result) is tuple else self.like(result)

    def _reduce(self, function: Any, axis: Any = None, *args: Any, keepdims: bool = False, **kwargs: Any) -> Any:
        axes = axes_argument(axis, self.ndim)
        if self.axis not in axes:
            result = function(self.values, axis, *args, keepdims=keepdims, **kwargs)
            return self.like(result, self.axis - sum(n < self.axis and not keepdims for n in axes))
        where = self.where & self.aligned(kwargs.pop("where", True))
        if function in _EXTREMES and "initial" not in kwargs:
            message = f"zero-size array to reduction operation {function.__name__} which has no identity"
            guarded("x[mask]", check, (self.mask.any(), ValueError, message), {})
            kwargs["initial"] = _bound(self.dtype, _EXTREMES[function])
        return function(self.filled(), axis, *args, keepdims=keepdims, where=where, **kwargs)

    def _product(self, a: Any, b: Any) -> Any:
        if isinstance(a, Masked) and a.axis < a.ndim - 1 and not isinstance(b, Masked) and 0 < np.ndim(b) < 3:
            return a.like(a.filled() @ b, a.axis)
        is_summed = [isinstance(x, Masked) and x.ndim < 3 and x.axis == n % x.ndim for x, n in ((a, -1), (b, 0))]
        if not all(is_summed):
            self.refuse("this product")
        a._require_same_mask(b)
        return a.filled() @ b.filled()

    def filled(self) -> Any:
        """The values, with zeros where they are not selected, so that a NaN there reaches no derivative."""
        return np.where(self.where, self.values, np.zeros((), self.dtype))

    def astype(self, *args: Any, **kwargs: Any) -> "Masked":
        """As for an ndarray."""
        return self.like(self.values.astype(*args, **kwargs))

    @property
    def T(self) -> "Masked":
        """As for an ndarray."""
        return self.like(self.values.T, self.ndim - 1 - self.axis)

    def __getitem__(self, index: Any) -> "Masked":
        parts = _spelt_out(index, self.ndim)
        taken = [n for n, part in enumerate(parts) if part is not None]
        if not all(map(_is_basic, parts)) or len(taken) < self.ndim or parts[taken[self.axis]] != slice(None):
            self.refuse("indexing along a selection")
        return self.like(self.values[tuple(parts)], sum(not _is_int(part) for part in parts[: taken[self.axis]]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        if name in ("real", "imag"):
            return self.like(getattr(self.values, name))
        function = getattr(np, name, None)
        is_known = function in (*_SUMMARIES, *_EXTREMES, *_ELEMENTWISE, *_DERIVED, np.dot, np.conj)
        return (
            (lambda *args, **kwargs: self.call(function, (self, *args), kwargs))
            if is_known
            else self.refuse(f"`.{name}`")
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.call(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function, args, kwargs)

    def __repr__(self) -> str:
        return f"<traced selection of {self.values.array_type}>"


def _norm(x: Masked, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if axis is not None and x.axis not in (axes := axes_argument(axis, x.ndim)):
        kept = x.axis - sum(n < x.axis and not keepdims for n in axes)
        return x.like(np.linalg.norm(x.filled(), ord, axis, keepdims), kept)
    return (
        np.linalg.norm(x.filled(), ord, axis, keepdims) if ord in (None, 1, 2, np.inf, "fro") else x.refuse("this norm")
    )


def _by_rank(skipping: Callable[..., Any], x: Masked, *q: Any, axis: Any = None, **others: Any) -> Any:
    """A median or quantile, for which what is not selected becomes a NaN that is skipped."""
    if others or len(q) != (skipping is not np.nanmedian) or x.axis not in axes_argument(axis, x.ndim):
        x.refuse("this form of a median or quantile")
    result = skipping(np.where(x.where, x.values, np.nan), *q, axis=axis)
    return np.where(np.isnan(x).any(axis), np.nan, result)[()]


_DERIVED: dict[Any, Callable[..., Any]] = {
    np.count_nonzero: lambda x, *args, **kwargs: (x != 0).sum(*args, **kwargs),
    np.ptp: lambda x, *args, **kwargs: x.max(*args, **kwargs) - x.min(*args, **kwargs),
    np.size: lambda x, *axis: x.shape[axis[0]] if axis else x.size,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.result_type: lambda x, *others: np.result_type(x.dtype, *others),
    np.astype: Masked.astype,
    np.linalg.norm: _norm,
    np.median: functools.partial(_by_rank, np.nanmedian),
    np.quantile: functools.partial(_by_rank, np.nanquantile),
    np.percentile: functools.partial(_by_rank, np.nanpercentile),
}


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Masked, *others: Any) -> Any:
        if name.startswith("__i") and name != "__invert__":  # a selection is a copy, so this changes only itself
            getattr(self.values, name)(self.aligned(others[0]))
            return self
        plain = name.replace("__r", "__") if name.replace("__r", "__") in OPERATORS else name
        function = divmod if "divmod" in name else getattr(operator, plain)
        operands = (self, *others) if plain == name else (*others, self)
        return self._product(*operands) if "matmul" in name else self._map(function, operands, {}, "pow" in name)

    return method


for _name in OPERATORS:
    setattr(Masked, _name, _operator(_name))
for _name, _what in {
    "len": "`len`",
    "iter": "iterating",
    "bool": "`if`",
    "float": "`float`",
    "int": "`int`",
    "array": "converting to an array",
    "setitem": "assigning along a selection",
}.items():
    setattr(Masked, f"__{_name}__", functools.partialmethod(lambda x, what, *_, **__: x.refuse(what), _what))


def _bound(dtype: Any, sign: int) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min
    return sign > 0 if dtype == BOOL else sign * np.inf


def _same_value(a: Operand, b: Operand, depth: int = 8) -> bool:
    """Whether two values are computed alike, as the masks of `x[x > 0] = y[x > 0]` are."""
    if a.key == b.key:
        return True
    first, second = (current().producers.get(x) for x in (a, b))
    if not (depth and first and second and first.primitive.single_result):
        return False
    is_alike = (first.primitive, first.params, len(first.operands)) == (
        second.primitive,
        second.params,
        len(second.operands),
    )
    return is_alike and all(_same_value(x, y, depth - 1) for x, y in zip(first.operands, second.operands))


def _is_int(part: Any) -> bool:
    return type(part) is int or issubclass(type(part), np.integer)


def _is_basic(part: Any) -> bool:
    return part is None or type(part) is slice or _is_int(part)


def _is_unknown_mask(part: Any) -> bool:
    if not (isinstance(part, Tracer) and part.dtype == BOOL and part.ndim) or part.is_real:
        return False
    trace, mask = current(), part.read()
    if not is_knowable(trace, mask):
        return True
    if trace.root.defers_masks and mask in trace.producers:
        trace.root.has_deferred_masks = True
        return True
    try:
        evaluate(trace, mask)
    except NoValueError:
        return True
    return False


def _spelt_out(index: Any, ndim: int) -> list[Any]:
    """The parts of an index, with a slice for each axis that it leaves out."""
    parts = list(index) if type(index) is tuple else [index]
    taken = sum(getattr(part, "ndim", 0) or 1 for part in parts if part is not None and part is not Ellipsis)
    at = next((n for n, part in enumerate(parts) if part is Ellipsis), len(parts))
    return [*parts[:at], *[slice(None)] * (ndim - taken), *parts[at + 1 :]]


def _locate(x: Any, index: Any) -> tuple[Any, Any, int, bool] | None:
    """For one unknown mask among basic indices: the view that it picks from, the mask, its first axis there, and
    whether NumPy puts the selection first."""
    given = index if type(index) is tuple else (index,)
    masks = [part for part in given if not (_is_basic(part) or part is Ellipsis)]
    if len(masks) != 1 or not _is_unknown_mask(mask := masks[0]):
        return None
    parts = _spelt_out(index, x.ndim)
    at = next(n for n, part in enumerate(parts) if part is mask)
    view, axis = x[(*parts[:at], *[slice(None)] * mask.ndim, *parts[at + 1 :])], sum(not _is_int(p) for p in parts[:at])
    covered = view.array_type.shape[axis : axis + mask.ndim]
    if not same_shape(covered, mask.array_type.shape):
        guarded("x[mask]", _mismatch, (mask.array_type.shape, covered), {})
    picks = [n for n, part in enumerate(given) if part is mask or _is_int(part)]
    return view, mask, axis, picks[-1] - picks[0] >= len(picks)


def _mismatch(shape: Any, covered: Any) -> None:
    raise IndexError(f"boolean index of shape {shape} did not match the axes {covered}")


def _selection(view: Any, mask: Any, axis: int, goes_first: bool) -> Masked:
    flat = copied(mask).reshape(-1)
    values = copied(view).reshape(*view.shape[:axis], flat.shape[0], *view.shape[axis + mask.ndim :])
    return Masked(np.moveaxis(values, axis, 0) if goes_first else values, flat, 0 if goes_first else axis, mask.read())


def getitem(x: Any, index: Any) -> Masked | None:
    """`x[index]`, if the index is an unknown mask among basic indices, or a selection of positions."""
    if isinstance(index, Masked) and index.dtype.kind in "iu":
        return index.like(x[index.filled()], index.axis)
    found = _locate(x, index)
    return _selection(*found) if found else None


def setitem(x: Any, index: Any, value: Any) -> bool:
    """`x[index] = value`, for the same indices as `getitem` but selections. Returns whether it was one."""
    if (found := _locate(x, index)) is None:
        return False
    (view, _, axis, goes_first), old = found, _selection(*found)
    value = old.aligned(value)
    value = guarded("x[mask] = value", cast, (value if is_python_number(value) else lift(value), view.dtype), {})
    np.copyto(old.values, value, where=old.where)
    view[...] = (np.moveaxis(old.values, 0, axis) if goes_first else old.values).reshape(view.shape)
    return True
