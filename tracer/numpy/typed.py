"""The types of the arguments that NumPy's functions take, and NumPy itself as our rules see it.

A rule takes whatever NumPy would, as an `ArrayLike`, makes a `Tracer` of it with `lift`, and returns a `Tracer`.
It calls other rules through `tnp`, which at run time is the `numpy` module. NumPy's own stubs would claim that the
result is an ndarray, so `tnp` has a type that says what happens when an argument is traced:

    np.where(known < 0, 0, known)   # runs now, on plain arrays
    tnp.where(x < 0, 0, x)          # is dispatched to our rule, and recorded

To call a function that `tnp` lacks, add its signature to `TracedNumpy`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol, SupportsIndex, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from fusetrace.ir.sizes import Poly
from fusetrace.ir.types import Array
from fusetrace.tracer.array import Tracer

# A traced array, or anything that NumPy would make an array of. To a type checker, `complex` is any Python number.
ArrayLike: TypeAlias = Tracer | Array | np.generic | complex | Poly | Sequence["ArrayLike"]
# A traced array, or a Python number that was left as it is so that it promotes weakly.
Numeric: TypeAlias = Tracer | float

# These decide the shape of a result. They may be traced, provided that `plain` can find their values.
Axis: TypeAlias = SupportsIndex
Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
SizeLike: TypeAlias = SupportsIndex
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

DTypeLike: TypeAlias = npt.DTypeLike
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
Order: TypeAlias = Literal["K", "A", "C", "F"] | None
NormOrder: TypeAlias = float | Literal["fro", "nuc"] | None
# An `out` argument. A plain array is let in only to be refused with advice.
Out: TypeAlias = Tracer | Array | None


class Ufunc(Protocol):
    """A ufunc with one result, of which at least one operand is traced."""

    identity: int

    def __call__(self, *operands: ArrayLike, out: Out = None, dtype: DTypeLike | None = None) -> Tracer: ...

    def accumulate(self, array: Tracer, axis: Axis, dtype: DTypeLike | None, out: Out) -> Tracer: ...

    def at(self, a: Tracer, indices: Tracer | tuple[Tracer, ...], b: Tracer, /) -> None: ...


class Unary(Protocol):
    """A function of one traced array."""

    def __call__(self, a: Tracer, /) -> Tracer: ...


class TracedLinalg(Protocol):
    """`np.linalg`, for traced arguments."""

    inv: Unary

    def lstsq(self, a: Tracer, b: Tracer, rcond: ArrayLike | None) -> tuple[Tracer, Tracer, Tracer, Tracer]: ...
    def qr(self, a: Tracer, mode: str) -> tuple[Tracer, Tracer]: ...
    def norm(self, x: Tracer, ord: NormOrder, axis: Axes | None, keepdims: bool = False) -> Tracer: ...


class TracedNumpy(Protocol):
    """The NumPy functions that the rules call with a traced argument, and the parameters that they use."""

    linalg: TracedLinalg

    add: Ufunc
    arctan2: Ufunc
    bitwise_and: Ufunc
    ceil: Ufunc
    conjugate: Ufunc
    copysign: Ufunc
    cos: Ufunc
    exp: Ufunc
    exp2: Ufunc
    expm1: Ufunc
    floor: Ufunc
    fmax: Ufunc
    fmin: Ufunc
    gcd: Ufunc
    greater_equal: Ufunc
    hypot: Ufunc
    isfinite: Ufunc
    isinf: Ufunc
    isnan: Ufunc
    ldexp: Ufunc
    less: Ufunc
    less_equal: Ufunc
    log: Ufunc
    log10: Ufunc
    log2: Ufunc
    log1p: Ufunc
    logical_and: Ufunc
    maximum: Ufunc
    minimum: Ufunc
    multiply: Ufunc
    nextafter: Ufunc
    not_equal: Ufunc
    positive: Ufunc
    power: Ufunc
    rint: Ufunc
    sign: Ufunc
    signbit: Ufunc
    sin: Ufunc
    sqrt: Ufunc
    square: Ufunc
    subtract: Ufunc
    tan: Ufunc
    trunc: Ufunc
    vecdot: Ufunc

    atleast_1d: Unary
    atleast_2d: Unary
    atleast_3d: Unary
    matrix_transpose: Unary
    real: Unary

    def argsort(self, a: Tracer, *, stable: bool = False) -> Tracer: ...
    def average(self, a: Tracer, axis: Axes | None, weights: Tracer | None, *, keepdims: bool = False) -> Tracer: ...
    def broadcast_arrays(self, *args: ArrayLike) -> tuple[Tracer, ...]: ...
    def broadcast_to(self, array: Tracer, shape: ShapeLike) -> Tracer: ...
    def clip(self, a: Tracer, a_min: ArrayLike, a_max: ArrayLike) -> Tracer: ...
    def concatenate(self, arrays: Sequence[Tracer], axis: Axis = 0) -> Tracer: ...
    def copyto(self, dst: Tracer, src: ArrayLike, *, where: ArrayLike) -> None: ...
    def cross(self, a: Tracer, b: Tracer, *, axis: Axis) -> Tracer: ...
    def diag(self, v: Tracer, k: int) -> Tracer: ...
    def diagonal(self, a: Tracer, offset: int = 0, axis1: Axis = 0, axis2: Axis = 1) -> Tracer: ...
    def diff(self, a: Tracer, *, axis: Axis = -1) -> Tracer: ...
    def divmod(self, x1: Tracer, x2: Tracer, /) -> tuple[Tracer, Tracer]: ...
    def empty_like(self, prototype: Tracer, *, shape: ShapeLike) -> Tracer: ...
    def expand_dims(self, a: Tracer, axis: Axes) -> Tracer: ...
    def frexp(self, x: Tracer, /) -> tuple[Tracer, Tracer]: ...
    def full_like(
        self, a: Tracer, fill_value: ArrayLike, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None
    ) -> Tracer: ...
    def iscomplexobj(self, x: ArrayLike) -> bool: ...
    def isin(self, element: Tracer, test_elements: Tracer) -> Tracer: ...
    def linspace(self, start: Tracer, stop: Tracer, num: SizeLike) -> Tracer: ...
    def mean(
        self, a: Tracer, axis: Axes | None, dtype: DTypeLike | None, out: Out, keepdims: bool, *, where: ArrayLike
    ) -> Tracer: ...
    def meshgrid(self, *xi: Tracer, sparse: bool = False, indexing: str) -> tuple[Tracer, ...]: ...
    def modf(self, x: Tracer, /) -> tuple[Tracer, Tracer]: ...
    def moveaxis(self, a: Tracer, source: Axes, destination: Axes) -> Tracer: ...
    def ndim(self, a: object) -> int: ...
    def ones_like(self, a: Tracer, dtype: DTypeLike, *, shape: ShapeLike) -> Tracer: ...
    def outer(self, a: Tracer, b: Tracer) -> Tracer: ...
    def resize(self, a: Tracer, new_shape: ShapeLike) -> Tracer: ...
    def searchsorted(self, a: Tracer, v: Tracer, side: str = "left") -> Tracer: ...
    def select(self, condlist: Iterable[Tracer], choicelist: Iterable[Tracer], default: ArrayLike) -> Tracer: ...
    def stack(self, arrays: Sequence[Tracer], axis: Axis = 0) -> Tracer: ...
    def take(self, a: Tracer, indices: ArrayLike, axis: Axis) -> Tracer: ...
    def take_along_axis(self, arr: Tracer, indices: Tracer, axis: Axis) -> Tracer: ...
    def tensordot(self, a: Tracer, b: Tracer, axes: int | Sequence[Axes]) -> Tracer: ...
    def tile(self, a: Tracer, reps: ShapeLike, /) -> Tracer: ...
    def trace(self, a: Tracer, offset: int, axis1: Axis, axis2: Axis, dtype: DTypeLike | None) -> Tracer: ...
    def transpose(self, a: Tracer, axes: Axes | None = None) -> Tracer: ...
    def var(
        self,
        a: Tracer,
        axis: Axes | None,
        dtype: DTypeLike | None,
        out: Out,
        ddof: Numeric,
        keepdims: bool,
        *,
        where: ArrayLike,
        mean: ArrayLike | None,
    ) -> Tracer: ...
    def where(self, condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Tracer: ...
    def zeros_like(self, a: Tracer, *, shape: ShapeLike | None = None) -> Tracer: ...


tnp = cast(TracedNumpy, np)
