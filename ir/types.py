"""The types of IR values."""

import math
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from fusetrace.ir.sizes import Shape, Size

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX128: DType = np.dtype(np.complex128)

DTYPE_NAMES: dict[DType, str] = {
    BOOL: "bool",
    **{np.dtype(f"{kind}{size}"): f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): f"f{8 * size}" for size in (2, 4, 8)},
    **{np.dtype(f"c{size}"): f"c{8 * size}" for size in (8, 16)},
    BFLOAT16: "bf16",
}
HALVES = (FLOAT16, BFLOAT16)  # which are computed with, and added up, as float32
INEXACT = "fc"  # the kinds of dtype that have derivatives


def canonical(dtype: DType) -> DType:
    """`dtype` in native byte order, with one name for types that C tells apart, such as long and long long."""
    native = dtype.newbyteorder("=")
    return np.dtype(native.str) if native.kind in "iu" else np.dtype(native.type) if is_inexact(native) else native


def dtype_kind(dtype: DType) -> str:
    """`dtype.kind`, but "f" for bfloat16 too, which NumPy takes for raw bytes.

    A rule for a function of NumPy's or SciPy's that does not know bfloat16 for a float tests `dtype.kind`, as they do.
    """
    return "f" if dtype.type is ml_dtypes.bfloat16 else dtype.kind


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a real float."""
    return dtype_kind(dtype) == "f"


def is_inexact(dtype: DType) -> bool:
    """Whether `dtype` is a float or a complex number, and so has derivatives."""
    return dtype_kind(dtype) in INEXACT


def float_limits(dtype: DType) -> "np.finfo[np.floating]":
    """`np.finfo`, which knows bfloat16 only in the latest releases."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def part_dtype(dtype: DType) -> DType:
    """The dtype of each part of a complex one. Any other is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def complex_dtype(part: DType) -> DType:
    """The dtype whose parts are float32 or float64."""
    return np.dtype(f"c{2 * part.itemsize}")


LARGEST = 2**47  # of any size, and of the bytes of any array


class ArrayType(NamedTuple):
    """An element type and a shape. Values have no layout: that is the back end's choice."""

    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Size:
        """The bytes that the elements take."""
        return math.prod(self.shape, start=self.dtype.itemsize)

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}[{','.join(map(str, self.shape))}]"
