"""What SciPy does with its arguments before it computes."""

import numpy as np

from fusetrace.ir.types import FLOAT32, FLOAT64, DType, is_inexact
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import cast, check, lift, plain
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.sizes import same_size
from fusetrace.tracer.trees.containers import INSTANCES


def finite(x: ArrayLike, check_finite: bool) -> Tracer:
    """`x`, which the program checks for infinities and NaNs if it is asked to."""
    x = lift(x)
    if plain(check_finite) and is_inexact(x.dtype):
        check(tnp.isfinite(x).all(), ValueError, "array must not contain infs or NaNs")
    return x


def lapack_dtype(*xs: Tracer) -> DType:
    """Single precision if that holds all of `xs`, and else double."""
    return np.result_type(FLOAT32, *[x.dtype for x in xs])


def square(a: ArrayLike) -> Tracer:
    """`a` as a stack of square matrices, of a dtype that LAPACK has."""
    a = lift(a)
    if a.ndim < 2 or not same_size(*a.shape[-2:]):
        raise ValueError(f"expected a square matrix, and got the shape {a.shape}")
    return cast(a, lapack_dtype(a))


def in_double(x: ArrayLike) -> Tracer:
    """`x` as float64 or complex128."""
    x = lift(x)
    return cast(x, np.result_type(x.dtype, FLOAT64))


def field(obj: object, name: str) -> Tracer:
    """An array that an object of SciPy's holds. Some releases have a property that would ask for its values."""
    entries = INSTANCES.entries(obj)
    if name not in entries and "_delegate_to" in entries:
        return field(entries["_delegate_to"], name)
    return lift(entries[name] if name in entries else entries[f"_{name}"])
