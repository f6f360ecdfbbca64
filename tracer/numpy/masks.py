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
from fusetrace.tracer.dispatch import Overriding, UnsupportedError, guarded, implements
from fusetrace.tracer.numpy.base import cast, check, copied, is_python_number, lift
from fusetrace.tracer.numpy.operators import OPERATORS
from fusetrace.tracer.sizes import same_shape
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import current

_ADVICE = (
    "needs the length of `x[mask]`, which depends on the data. Such a selection can be computed on element by element, "
    "assigned with `y[mask] = ...`, or reduced. Otherwise keep the shape, with np.where(mask, x, 0)."
)
# The functions that a selection can be given to, which `selection_functions.py` lists.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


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
        if isinstance(ufunc, np.ufunc) and function.__name__ not in ("reduce", "accumulate", "reduceat", "outer", "at"):
            if not ufunc.signature:
                return self.map(function, args, kwargs, protects=ufunc is np.power)
            function = ufunc
        if function in FUNCTIONS and (result := FUNCTIONS[function](self, *args, **kwargs)) is not NotImplemented:
            return result
        return self.refuse(f"`{getattr(function, '__name__', function)}`")

    def aligned(self, x: Any) -> Any:
        """`x` as an operand beside the values."""
        from_end = self.ndim - self.axis
        if isinstance(x, Masked) and x.ndim - x.axis == from_end:
            self.require_same_mask(x)
            return x.values
        if isinstance(x, Masked) or (np.ndim(x) >= from_end and np.shape(x)[-from_end] != 1):
            self.refuse("combining a selection with an array of another length")
        return x

    def require_same_mask(self, other: "Masked") -> None:
        """Refuse a selection by another mask, now or when the program runs."""
        if not _same_value(self.source, other.source):
            if not same_shape(self.mask.array_type.shape, other.mask.array_type.shape):
                self.refuse("combining selections by masks of different shapes")
            message = "selections by two different masks cannot be combined. Use np.where, which keeps the shape."
            guarded("x[mask]", check, ((self.mask == other.mask).all(), ValueError, message), {})

    def map(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], protects: bool = False) -> Any:
        """An elementwise call. If it `protects`, an integer exponent that is not selected cannot be negative."""
        (out,) = kwargs.get("out", (None,)) if isinstance(kwargs.get("out", ()), tuple) else (kwargs["out"],)
        if out is not None and not isinstance(out, Masked):
            self.refuse("writing a selection to a whole array")
        values = [self.aligned(x) for x in args]
        if protects and isinstance(args[1], Masked) and args[1].dtype.kind == "i":
            values[1] = args[1].filled()
        options = {name: self.aligned(out if name == "out" else x) for name, x in kwargs.items()}
        result = function(*values, **options)
        return out if out is not None else tuple(map(self.like, result)) if type(result) is tuple else self.like(result)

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

    def reshape(self, *shape: Any) -> "Masked":
        """As for an ndarray, if the first axis is the selected one before and after."""
        first, *rest = shape[0] if len(shape) == 1 and type(shape[0]) in (tuple, list) else shape
        if self.axis or not (_is_int(first) and first == -1) or math.prod(rest) != math.prod(self.values.shape[1:]):
            self.refuse("this reshape")
        return self.like(self.values.reshape(self.values.shape[0], *rest), 0)

    def __setitem__(self, index: Any, value: Any) -> None:
        target = self[index]
        np.copyto(target.values, _converted(target.aligned(value), self.dtype), where=target.where)
        if isinstance(index, Masked):
            self.values[...] = target.values

    def __getitem__(self, index: Any) -> "Masked":
        if isinstance(index, Masked) and index.dtype == BOOL and index.ndim == 1 and not self.axis:
            self.require_same_mask(index)
            both = self.mask & index.values
            return Masked(copied(self.values), both, 0, both.read())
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
        if (function := getattr(np, name, None)) not in (*FUNCTIONS, np.conj):
            self.refuse(f"`.{name}`")
        return lambda *args, **kwargs: self.call(function, (self, *args), kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.call(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function, args, kwargs)

    def __repr__(self) -> str:
        return f"<traced selection of {self.values.array_type}>"


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Masked, *others: Any) -> Any:
        if name.startswith("__i") and name != "__invert__":  # a selection is a copy, so this changes only itself
            if "matmul" in name:
                self.refuse("`@=`")
            self.map(getattr(operator, name), (self, *others), {}, "pow" in name)
            return self
        plain = name.replace("__r", "__") if name.replace("__r", "__") in OPERATORS else name
        function = divmod if "divmod" in name else getattr(operator, plain)
        operands = (self, *others) if plain == name else (*others, self)
        if "matmul" in name:
            return self.call(np.matmul, operands, {})
        return self.map(function, operands, {}, "pow" in name)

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
}.items():
    setattr(Masked, f"__{_name}__", functools.partialmethod(lambda x, what, *_, **__: x.refuse(what), _what))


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
    return view, mask, axis, _is_scattered(picks)


def _mismatch(shape: Any, covered: Any) -> None:
    raise IndexError(f"boolean index of shape {shape} did not match the axes {covered}")


def _selection(view: Any, mask: Any, axis: int, goes_first: bool) -> Masked:
    flat = copied(mask).reshape(-1)
    values = copied(view).reshape(*view.shape[:axis], flat.shape[0], *view.shape[axis + mask.ndim :])
    return Masked(np.moveaxis(values, axis, 0) if goes_first else values, flat, 0 if goes_first else axis, mask.read())


def _positions(x: Any, index: Any) -> tuple[Masked, list[Any], int] | None:
    """For selections of positions among basic indices: the first of them, the index with position 0 for what is not
    selected, and the axis of the result at which theirs start."""
    given = index if type(index) is tuple else (index,)
    if (first := next((part for part in given if isinstance(part, Masked)), None)) is None:
        return None
    for part in given:
        if isinstance(part, Masked) and part.dtype.kind in "iu" and part.ndim == first.ndim:
            first.aligned(part)
        elif not (_is_basic(part) or part is Ellipsis):
            first.refuse("this index")
    parts = [part.filled() if isinstance(part, Masked) else part for part in given]
    marks = tuple(0 if isinstance(part, Masked) else part for part in given)
    if _is_scattered([n for n, part in enumerate(marks) if _is_int(part)]):
        return first, parts, 0
    return first, parts, next(n for n, part in enumerate(_spelt_out(marks, x.ndim)) if _is_int(part))


def _is_scattered(picks: Sequence[int]) -> bool:
    """Whether other parts lie between these parts of an index, so that NumPy puts their axes first."""
    return picks[-1] - picks[0] >= len(picks)


def _converted(value: Any, dtype: Any) -> Any:
    return guarded("x[mask] = value", cast, (value if is_python_number(value) else lift(value), dtype), {})


def _set_positions(x: Any, index: Any, value: Any) -> None:
    """What is not selected repeats the last write that is, or else writes back what it finds."""
    target = x[index]
    target[...] = value
    if (size := target.mask.shape[0]) != 0:
        steps = np.arange(size)
        order = np.where(target.mask, steps, np.where(target.mask, steps, 0).max())
        parts = index if type(index) is tuple else (index,)
        parts = tuple(np.take(p.filled(), order, p.axis) if isinstance(p, Masked) else p for p in parts)
        x[parts] = np.take(target.values, order, target.axis)


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Masked, ...]:
    """`np.nonzero`, as selections of positions, if `a` depends on data."""
    if not (a := lift(a)).ndim or is_knowable(current(), a.read()):
        raise UnsupportedError("whose result needs its length")
    mask = a.astype(bool)
    grids = np.meshgrid(*[lift(np.arange(size)) for size in mask.shape], indexing="ij")
    return tuple(_selection(grid, mask, 0, False) for grid in grids)


implements(np.flatnonzero)(lambda a: nonzero(lift(a).ravel())[0])


def getitem(x: Any, index: Any) -> Masked | None:
    """`x[index]`, if the index has an unknown mask, or selections of positions, among basic indices."""
    if positions := _positions(x, index):
        first, parts, start = positions
        return first.like(x[tuple(parts)], start + first.axis)
    found = _locate(x, index)
    return _selection(*found) if found else None


def setitem(x: Any, index: Any, value: Any) -> bool:
    """`x[index] = value`, for the same indices as `getitem`. Returns whether it was one."""
    if _positions(x, index):
        _set_positions(x, index, value)
        return True
    if (found := _locate(x, index)) is None:
        return False
    (view, _, axis, goes_first), old = found, _selection(*found)
    old[...] = value
    view[...] = (np.moveaxis(old.values, 0, axis) if goes_first else old.values).reshape(view.shape)
    return True
