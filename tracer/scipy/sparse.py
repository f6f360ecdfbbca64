"""`scipy.sparse`: products with dense arrays, `spsolve`, and building matrices whose values are traced."""

import inspect
from collections.abc import Callable, Sequence
from typing import cast as assume

import numpy as np
import scipy.sparse

from fusetrace.ir.foreign.numpy_calls import NumPyParams
from fusetrace.ir.foreign.sparse_solve import sparse_solve
from fusetrace.ir.ops.sparse import sparse_product
from fusetrace.ir.types import BOOL, FLOAT32, FLOAT64, UINT64
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import (
    apply,
    axis_argument,
    cast,
    copied,
    iota,
    lift,
    lift_unless_number,
    matched,
    only,
    plain,
    result_type,
    supported,
    working_dtype,
)
from fusetrace.tracer.numpy.dispatch import HOLDERS, Rule, UnsupportedError
from fusetrace.tracer.numpy.typed import ArrayLike, DTypeLike, tnp
from fusetrace.tracer.routing import implement_method, implements_scipy
from fusetrace.tracer.scipy.sparse_parts import (
    FORMATS,
    Entries,
    Sparse,
    arrays_of,
    assemble,
    class_of,
    entries_of,
    is_array,
    is_sparse,
    known,
    traced_coordinates,
    with_data,
)
from fusetrace.tracer.scipy.validation import field
from fusetrace.tracer.trace import current
from fusetrace.tracer.trees.containers import INSTANCES

_CLASSES = [class_of(name, as_array) for name in FORMATS for as_array in (True, False)]
_IN_PLACE = ("setdiag", "resize", "__setitem__", "eliminate_zeros", "prune")
_OPERATORS = [f"__{name}__" for name in ("getitem", "pow", "abs", "eq", "ne", "lt", "le", "gt", "ge")]


def _sparse(x: object) -> Sparse | None:
    return assume(Sparse, x) if is_sparse(x) else None


def _times_dense(a: Sparse, other: ArrayLike) -> Tracer:
    x = lift(other)
    message = f"dimension mismatch: {a.shape} and {x.shape}"
    if x.ndim not in (1, 2):
        raise ValueError(message)
    x = matched(message, (iota(a.shape[-1]), [0]), (x, [0]))[1]
    if a.format == "dia":
        return _diagonals_times_dense(a, x)
    name, data, major, minor = arrays_of(a)
    dtype = result_type(data, x)
    working = UINT64 if dtype == BOOL else working_dtype(dtype)
    columns = cast(x[:, None] if x.ndim == 1 else x, working)
    result = cast(apply(sparse_product, cast(data, working), major, minor, columns, name=name, size=a.shape[0]), dtype)
    return copied(result[:, 0] if x.ndim == 1 else result)


def _diagonals_times_dense(a: Sparse, x: Tracer) -> Tracer:
    """Row `i` meets column `i + offset` of each diagonal, so the offsets need not be known."""
    data, offsets = field(a, "data"), field(a, "offsets")
    dtype, width = result_type(data, x), min(data.shape[1], a.shape[1])
    if not width:
        return tnp.zeros_like(cast(x, dtype), shape=(a.shape[0], *x.shape[1:]))
    columns = iota(a.shape[0]) + offsets[:, None]
    inside = tnp.clip(columns, 0, width - 1)
    entries, is_entry = data[iota(len(offsets))[:, None], inside], columns == inside
    if x.ndim == 2:
        entries, is_entry = entries[..., None], is_entry[..., None]
    return tnp.where(is_entry, entries * x[inside], dtype.type(0)).sum(0, dtype)


def _compressed(a: Sparse) -> str:
    """The format of what is computed from `a`."""
    return "csc" if a.format == "csc" else "csr"


def _times_sparse(a: Sparse, b: Sparse) -> Sparse:
    """Each entry of `a` meets those in one row of `b`."""
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"dimension mismatch: {a.shape} and {b.shape}")
    left, right = entries_of(a), entries_of(b)
    order, counts = np.argsort(right.rows, kind="stable"), np.bincount(right.rows, minlength=b.shape[0])
    partners = counts[left.columns]
    mine = np.repeat(np.arange(len(partners)), partners)
    theirs = order[np.arange(len(mine)) + np.repeat(np.cumsum(counts)[left.columns] - np.cumsum(partners), partners)]
    products = Entries(
        left.data[mine] * right.data[theirs], left.rows[mine], right.columns[theirs], (a.shape[0], b.shape[1])
    )
    return assemble(products, _compressed(a), is_array(a))


def _matmul(self: Sparse, other: ArrayLike) -> object:
    return _times_sparse(self, b) if (b := _sparse(other)) is not None else _times_dense(self, other)


def _rmatmul(self: Sparse, other: ArrayLike) -> object:
    if (a := _sparse(other)) is not None:
        return _times_sparse(a, self)
    return copied(_times_dense(_transposed(self), lift(other).T).T, ordered=False)


def _transposed(a: Sparse) -> Sparse:
    if a.format not in ("csr", "csc", "coo"):
        data, rows, columns, shape = entries_of(a)
        return assemble(Entries(data, columns, rows, shape[::-1]), "dia" if a.format == "dia" else "csc", is_array(a))
    name, fields = {"csr": "csc", "csc": "csr"}.get(a.format, "coo"), INSTANCES.entries(a)
    changes = {"coords": fields["coords"][::-1], "has_canonical_format": False} if name == "coo" else {}
    cls = class_of(name, is_array(a))
    return assume(Sparse, INSTANCES.make(cls, None, {**fields, "_shape": a.shape[::-1], **changes}))


def _transpose(self: Sparse, axes: None = None, copy: bool = False) -> object:
    only("axes", axes, [None])
    return _transposed(_map_data(self, Tracer.copy) if copy else self)


def _map_data(a: Sparse, change: Callable[[Tracer], Tracer]) -> Sparse:
    a = a if a.format in FORMATS else assemble(entries_of(a), "csr", is_array(a))
    return with_data(a, change(field(a, "data")))


def _is_number(x: object) -> bool:
    return not is_sparse(x) and tnp.ndim(x) == 0


def _multiply(self: Sparse, other: ArrayLike) -> object:
    if _is_number(other):
        return _map_data(self, lambda data: data * lift_unless_number(other))
    if is_sparse(other):
        raise UnsupportedError("of two sparse matrices")
    mine = entries_of(self)
    factors = tnp.broadcast_to(lift(other), self.shape)[mine.rows, mine.columns]
    return assemble(mine._replace(data=mine.data * factors), "coo", is_array(self))


def _mul(self: Sparse, other: ArrayLike) -> object:
    return (_multiply if is_array(self) or _is_number(other) else _matmul)(self, other)


def _rmul(self: Sparse, other: ArrayLike) -> object:
    return (_multiply if is_array(self) or _is_number(other) else _rmatmul)(self, other)


def _divide(self: Sparse, other: ArrayLike) -> object:
    if not _is_number(other):
        raise UnsupportedError("by anything but a number")
    dtype = np.result_type(self.dtype, FLOAT64) if self.dtype.kind != "c" else self.dtype
    return _map_data(self, lambda data: cast(data, dtype) * (1 / lift_unless_number(other)))


def _toarray(self: Sparse, order: None = None, out: None = None) -> Tracer:
    only("order", order, [None, "C"])
    only("out", out, [None])
    data, rows, columns = traced_coordinates(self)
    result = tnp.zeros_like(data, shape=self.shape)
    tnp.add.at(result, (rows, columns), data)
    return result


def _add(a: Sparse, other: ArrayLike, own_sign: int, other_sign: int) -> object:
    if (b := _sparse(other)) is None:
        if type(other) is int and other == 0:  # which `sum` starts with
            return _map_data(a, lambda data: data * own_sign)
        if _is_number(other) or not is_array(a):
            raise UnsupportedError("with a number, or where it gives an np.matrix")
        return _toarray(a) * own_sign + lift(other) * other_sign
    if a.shape != b.shape:
        raise ValueError(f"inconsistent shapes {a.shape} and {b.shape}")
    left, right = entries_of(a), entries_of(b)
    data = tnp.concatenate([x.data if sign > 0 else -x.data for x, sign in ((left, own_sign), (right, other_sign))])
    places = np.concatenate([left.rows, right.rows]), np.concatenate([left.columns, right.columns])
    return assemble(
        Entries(data, *places, a.shape), "dia" if a.format == b.format == "dia" else _compressed(a), is_array(a)
    )


def _diagonal(self: Sparse, k: int = 0) -> object:
    (data, rows, columns), k = traced_coordinates(self), plain(k)
    size = max(min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0)), 0)
    result = tnp.zeros_like(data, shape=size + 1)  # the last takes all other entries
    tnp.add.at(result, tnp.where(columns - rows == k, tnp.minimum(rows, columns), size), data)
    return copied(result[:size])


def _sum(self: Sparse, axis: int | None = None) -> object:
    if axis is None:
        return traced_coordinates(self)[0].sum()
    if not is_array(self):
        raise UnsupportedError("along an axis, which gives an np.matrix unless it is a csr_array or its kin")
    a = self if axis_argument(axis, 2) else _transposed(self)
    return _times_dense(a, np.ones(a.shape[1], np.zeros(0, self.dtype).sum().dtype))


def _in_format(a: Sparse, format: str | None, copy: bool = False) -> Sparse:
    if format in (None, a.format):
        return _map_data(a, Tracer.copy) if copy else a
    return assemble(entries_of(a), str(format), is_array(a))


def _construct(
    self: Sparse, arg1: object, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None, copy: bool = False
) -> None:
    """`__init__`, from another sparse matrix or from a tuple of arrays."""

    def converted(data: Tracer) -> Tracer:
        return data if dtype is None else cast(data, supported(dtype))

    if (source := _sparse(arg1)) is not None:
        made = _in_format(source, self.format, copy)
        made = made if dtype is None else _map_data(made, converted)
    elif isinstance(arg1, tuple) and tnp.ndim(arg1[0]):
        # Converted before repeated entries are summed, so that ones of `bool` can be counted as `int`.
        made = _from_arrays(self, converted(lift(arg1[0])), arg1[1:], plain(shape), copy)
    else:
        raise UnsupportedError("from a dense array, whose pattern depends on its values")
    INSTANCES.fill(self, INSTANCES.entries(made))


def _from_arrays(
    model: Sparse, data: Tracer, indices: Sequence[ArrayLike], shape: Sequence[int] | None, copy: bool
) -> Sparse:
    """A matrix of the class of `model`. SciPy builds one of ones, which checks the indices, and `data` replaces those.

    The `indices` are `[(rows, columns)]`, `[indices, indptr]`, or for the DIA format `[offsets]`.
    """
    if len(indices) == 1 and model.format != "dia":
        places = tuple(map(known, indices[0])) if isinstance(indices[0], tuple | list) else known(indices[0])
        pattern = scipy.sparse.coo_array((np.ones(len(data)), places), shape)
        return assemble(entries_of(with_data(pattern, data)), model.format, is_array(model))
    ones = np.ones(tuple(map(int, data.shape)))
    pattern = type(model)((ones, *map(known, indices)), shape)  # type: ignore[call-arg]
    data = tnp.atleast_2d(data) if model.format == "dia" else data[: len(pattern.data)]  # type: ignore[attr-defined]
    return with_data(pattern, data.copy() if copy else data)


def _from_diagonals(
    diagonals: ArrayLike,
    offsets: object,
    shape: Sequence[int] | None,
    format: str | None,
    dtype: DTypeLike | None,
    as_array: bool,
) -> Sparse:
    is_single = not np.ndim(plain(offsets))
    lines = [lift(x) for x in ([diagonals] if is_single else diagonals)]  # type: ignore[union-attr]
    places = np.atleast_1d(plain(offsets)).tolist()
    if len(lines) != len(places) or len(set(places)) != len(places) or any(x.ndim > 1 for x in lines):
        raise ValueError("there must be one vector for each offset, and no offset twice")
    rows, columns = [int(lines[0].size) + abs(places[0])] * 2 if shape is None else plain(shape)
    lengths = [min(rows + k, columns - k, rows, columns) for k in places]
    data = tnp.concatenate([tnp.broadcast_to(x.ravel()[:n], n) for x, n in zip(lines, lengths)])
    starts = [np.concatenate([np.arange(n) + max(sign * k, 0) for k, n in zip(places, lengths)]) for sign in (-1, 1)]
    data = cast(data, np.result_type(data.dtype, 1.0) if dtype is None else supported(dtype))
    return assemble(Entries(data, starts[0], starts[1], (rows, columns)), format or "dia", as_array)


@implements_scipy("sparse.diags")
def _diags(
    diagonals: ArrayLike,
    offsets: object = 0,
    shape: Sequence[int] | None = None,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> Sparse:
    return _from_diagonals(diagonals, offsets, shape, format, dtype, as_array=False)


@implements_scipy("sparse.diags_array")
def _diags_array(
    diagonals: ArrayLike,
    /,
    *,
    offsets: object = 0,
    shape: Sequence[int] | None = None,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> Sparse:
    return _from_diagonals(diagonals, offsets, shape, format, dtype, as_array=True)


@implements_scipy("sparse.kron")
def _kron(A: Sparse, B: Sparse, format: str | None = None) -> Sparse:
    if not (is_sparse(A) and is_sparse(B)):
        raise UnsupportedError("with a dense factor")
    a, b = entries_of(A), entries_of(B)
    rows, columns = ((x[:, None] * size + y).ravel() for x, y, size in zip(a[1:3], b[1:3], b.shape))
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    return assemble(
        Entries(tnp.outer(a.data, b.data).ravel(), rows, columns, shape), format or "coo", is_array(A) or is_array(B)
    )


@implements_scipy("sparse.linalg.spsolve")
def _spsolve(A: Sparse, b: ArrayLike, permc_spec: str | None = None, use_umfpack: bool = True) -> Tracer:
    only("permc_spec", permc_spec, [None, "COLAMD"])
    if is_sparse(b) or not is_sparse(A):
        raise UnsupportedError("with a dense matrix or a sparse right-hand side")
    (data, rows, columns), b = traced_coordinates(A), lift(b)
    if b.ndim not in (1, 2) or not A.shape[0] == A.shape[1] == b.shape[0]:
        raise ValueError(
            f"the matrix must be square and fit the right-hand side, but the shapes are {A.shape} and {b.shape}"
        )
    dtype = np.result_type(np.result_type(data.dtype, FLOAT32), b.dtype)
    operands = cast(data, dtype), rows, columns, cast(b[:, None] if b.ndim == 1 else b, dtype)
    x = new(current().apply(sparse_solve, [y.read() for y in operands], NumPyParams(name="plain"))[0])
    return copied(x[:, 0]) if x.shape[1] == 1 else x


def _by_scipy(*args: object, **kwargs: object) -> object:
    """With no rule, SciPy gets the values, if those are known while tracing."""
    raise UnsupportedError


def _never_in_place(*args: object, **kwargs: object) -> object:
    raise TypeError(
        "a sparse matrix cannot be changed in place while it is traced. Change it outside, or build a new one"
    )


def _canonicalize(self: Sparse) -> None:
    """Many of SciPy's functions begin with this, and most matrices are in order already."""
    _, rows, columns, shape = entries_of(self)
    keys = columns * shape[0] + rows if self.format == "csc" else rows * shape[1] + columns
    if (np.diff(keys) <= 0).any():
        _never_in_place()


METHODS: dict[str, Callable[..., object]] = {
    "__matmul__": _matmul,
    "dot": lambda self, other: (_multiply if _is_number(other) else _matmul)(self, other),
    "__rmatmul__": _rmatmul,
    "transpose": _transpose,
    "multiply": _multiply,
    "__mul__": _mul,
    "__rmul__": _rmul,
    "__truediv__": _divide,
    "diagonal": _diagonal,
    "sum": _sum,
    "__init__": _construct,
    "sum_duplicates": _canonicalize,
    "sort_indices": _canonicalize,
    "toarray": _toarray,
    "__add__": lambda self, other: _add(self, other, 1, 1),
    "__radd__": lambda self, other: _add(self, other, 1, 1),
    "__sub__": lambda self, other: _add(self, other, 1, -1),
    "__rsub__": lambda self, other: _add(self, other, -1, 1),
    "__neg__": lambda self: _map_data(self, Tracer.__neg__),
    "copy": lambda self: _map_data(self, Tracer.copy),
    "astype": lambda self, dtype: _map_data(self, lambda data: data.astype(dtype)),
    "asformat": lambda self, format, copy=False: _in_format(self, format, copy),
    "tocsr": lambda self, copy=False: _in_format(self, "csr", copy),
    "tocsc": lambda self, copy=False: _in_format(self, "csc", copy),
    "tocoo": lambda self, copy=False: _in_format(self, "coo", copy),
}
HOLDERS.extend(_CLASSES)
for _class in _CLASSES:
    for _name, _ in inspect.getmembers(_class, inspect.isfunction):
        if _name in (*METHODS, *_IN_PLACE, *_OPERATORS) or not _name.startswith("_"):
            _rule = METHODS.get(_name, _never_in_place if _name in _IN_PLACE else _by_scipy)
            implement_method("scipy.sparse", _class, _name, Rule(_rule, name=f"{_name} of a SciPy sparse matrix"))
