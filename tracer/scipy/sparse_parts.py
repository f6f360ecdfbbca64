"""Takes SciPy's sparse matrices apart and puts them together. A traced one is SciPy's own object, with traced arrays.

A product with a dense array takes the indices as data. Whatever makes a new matrix needs their values while tracing: it
works the new pattern out then, and records only the arithmetic on the entries.
"""

from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse

from fusetrace.ir.ops.sparse import coordinates
from fusetrace.ir.types import INT64, Array, DType
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import cast, lift
from fusetrace.tracer.numpy.dispatch import UnsupportedError
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.trace import current
from fusetrace.tracer.trees.containers import INSTANCES

FORMATS = ("csr", "csc", "coo", "dia")


class Sparse(Protocol):
    """A sparse matrix or array of SciPy's."""

    format: str
    shape: tuple[int, ...]
    dtype: DType


class Entries(NamedTuple):
    """The entries of a matrix, in any order and perhaps repeated, at places that are known."""

    data: Tracer
    rows: Array
    columns: Array
    shape: tuple[int, ...]


def is_sparse(x: object) -> bool:
    """Whether `x` is a `Sparse`."""
    return bool(scipy.sparse.issparse(x))


def is_array(x: Sparse) -> bool:
    """Whether `x` has the operators of an ndarray, and not those of `np.matrix`."""
    return isinstance(x, scipy.sparse.sparray)


def class_of(format: str, is_array: bool) -> type:
    """SciPy's class, such as `csr_array` or `csr_matrix`."""
    cls: type = getattr(scipy.sparse, f"{format}_{'array' if is_array else 'matrix'}")
    return cls


def known(indices: ArrayLike) -> Array:
    """The values of `indices`, on which the trace then rests."""
    advice = "Let the function read the matrix or its indices from a global or a closure, and pass only the values."
    return np.asarray(lift(indices).value("the pattern of a new sparse matrix", advice), INT64)


def _fields(a: Sparse) -> dict[str, Tracer]:
    if len(a.shape) != 2:
        raise UnsupportedError("with a sparse array that does not have two axes")
    return INSTANCES.entries(a if a.format in FORMATS else a.tocsr())  # type: ignore[attr-defined]


def arrays_of(a: Sparse) -> tuple[str, Tracer, Tracer, Tracer]:
    """The format and the operands for `sparse_product`."""
    if a.format == "dia":
        a = assemble(entries_of(a), "csr", is_array=True)
    fields = _fields(a)
    major, minor = map(lift, fields["coords"] if a.format == "coo" else (fields["indptr"], fields["indices"]))
    dtype = np.result_type(major.dtype, minor.dtype)
    return a.format if a.format in FORMATS else "csr", lift(fields["data"]), cast(major, dtype), cast(minor, dtype)


def traced_coordinates(a: Sparse) -> tuple[Tracer, Tracer, Tracer]:
    """The data, rows and columns, for which the indices need not be known. Spare room holds zeros in the last line."""
    name, data, major, minor = arrays_of(a)
    rows, columns, is_entry = coordinates(current(), name, major.read(), minor.read())
    places = [tnp.clip(new(x), 0, size - 1) for x, size in zip((rows, columns), a.shape)]
    return tnp.where(new(is_entry.value), data, data.dtype.type(0)) if is_entry else data, places[0], places[1]


def entries_of(a: Sparse) -> Entries:
    """The entries that `a` stores. This needs the values of its indices."""
    fields = _fields(a)
    data = lift(fields["data"])
    if a.format == "coo":
        return Entries(data, known(fields["coords"][0]), known(fields["coords"][1]), a.shape)
    if a.format == "dia":
        diagonal, columns = np.indices(tuple(map(int, data.shape))).reshape(2, -1)
        rows = columns - known(fields["offsets"])[diagonal]
        kept = np.flatnonzero((rows >= 0) & (rows < a.shape[0]) & (columns < a.shape[1]))
        return Entries(data.ravel()[kept], rows[kept], columns[kept], a.shape)
    starts = known(fields["indptr"])
    major, minor = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), known(fields["indices"])[: starts[-1]]
    rows, columns = (minor, major) if a.format == "csc" else (major, minor)
    return Entries(data[: int(starts[-1])], rows, columns, a.shape)


def _summed(data: Tracer, places: Array, count: int) -> Tracer:
    """A vector of `count` totals, to which each element of `data` is added at its place."""
    if len(places) == count == len(np.unique(places)):
        return data[np.argsort(places)]
    totals = tnp.zeros_like(data, shape=count)
    tnp.add.at(totals, lift(places), data)
    return totals


def assemble(entries: Entries, format: str, is_array: bool) -> Sparse:
    """A matrix in one of the `FORMATS`. Only COO keeps repeated entries apart."""
    if format not in FORMATS:
        raise UnsupportedError(f"with the format {format!r}")
    data, rows, columns, shape = entries
    cls = class_of(format, is_array)
    if format == "dia":
        offsets, diagonal = np.unique(columns - rows, return_inverse=True)
        result = cls((np.zeros((len(offsets), shape[1])), offsets), shape)
        result.data = _summed(data, diagonal * shape[1] + columns, result.data.size).reshape(result.data.shape)
        return result  # type: ignore[no-any-return]
    result = cls((np.ones(len(rows)), (rows, columns)), shape)
    if format != "coo":
        keys, places = np.unique(
            rows * shape[1] + columns if format == "csr" else columns * shape[0] + rows, return_inverse=True
        )
        data = _summed(data, places, len(keys))
    result.data = data.copy()
    return result  # type: ignore[no-any-return]


def with_data(a: Sparse, data: Tracer) -> Sparse:
    """A matrix with the pattern of `a`."""
    result: Sparse = INSTANCES.make(type(a), None, {**INSTANCES.entries(a), "data": data})  # type: ignore[assignment]
    return result
