"""The types of IR values.

bfloat16 has no constant here. It comes from `ml_dtypes`, which can take longer to import than all of fusetrace, and
which whoever holds a bfloat16 has imported already. So `is_bfloat16` knows it by name, and `bfloat16()` imports it.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from fusetrace.ir.forking import postponing_forks
from fusetrace.ir.sizes import Shape, Size

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX128: DType = np.dtype(np.complex128)

NUMPY_DTYPES: dict[DType, str] = {
    BOOL: "bool",
    **{np.dtype(f"{kind}{size}"): f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): f"f{8 * size}" for size in (2, 4, 8)},
    **{np.dtype(f"c{size}"): f"c{8 * size}" for size in (8, 16)},
}
INEXACT = "fc"  # the kinds of dtype that have derivatives
_NUMPY_SCALAR_TYPES = frozenset(dtype.type for dtype in NUMPY_DTYPES)
_BY_NAME = {name: dtype for dtype, name in NUMPY_DTYPES.items()}
_BFLOAT16_NAME = "bf16"


def bfloat16() -> DType:
    """The dtype bfloat16. From this call on, NumPy also knows it by that name."""
    with postponing_forks:
        import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _is_bfloat16_type(cls: type) -> bool:
    return cls not in _NUMPY_SCALAR_TYPES and (cls.__module__, cls.__name__) == ("ml_dtypes", "bfloat16")


def is_bfloat16(dtype: DType) -> bool:
    """Whether `dtype` is bfloat16."""
    return _is_bfloat16_type(dtype.type) and dtype.isnative


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is float16 or bfloat16, which are computed with, and added up, as float32."""
    return dtype == FLOAT16 or is_bfloat16(dtype)


def is_supported(dtype: DType) -> bool:
    """Whether a value of the IR can have `dtype`."""
    return dtype in NUMPY_DTYPES or is_bfloat16(dtype)


def is_scalar_type(obj: object) -> bool:
    """Whether `obj` is the class of the scalars of a supported dtype, such as `np.float32`."""
    return type(obj) is type and (obj in _NUMPY_SCALAR_TYPES or _is_bfloat16_type(obj))


def dtype_name(dtype: DType) -> str:
    """What dumps and files call a supported dtype, such as "f32"."""
    return _BFLOAT16_NAME if is_bfloat16(dtype) else NUMPY_DTYPES[dtype]


def dtype_named(name: str) -> DType | None:
    """The dtype with this `dtype_name`, if there is one."""
    return bfloat16() if name == _BFLOAT16_NAME else _BY_NAME.get(name)


def as_dtype(like: npt.DTypeLike) -> DType:
    """`np.dtype(like)`, which takes "bfloat16" whatever has been imported."""
    return bfloat16() if isinstance(like, str) and like == "bfloat16" else np.dtype(like)


def canonical(dtype: DType) -> DType:
    """`dtype` in native byte order, with one name for types that C tells apart, such as long and long long."""
    native = dtype.newbyteorder("=")
    return np.dtype(native.str) if native.kind in "iu" else np.dtype(native.type) if is_inexact(native) else native


def dtype_kind(dtype: DType) -> str:
    """`dtype.kind`, but "f" for bfloat16 too, which NumPy takes for raw bytes.

    A rule for a function of NumPy's or SciPy's that does not know bfloat16 for a float tests `dtype.kind`, as they do.
    """
    return "f" if _is_bfloat16_type(dtype.type) else dtype.kind


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a real float."""
    return dtype_kind(dtype) == "f"


def is_inexact(dtype: DType) -> bool:
    """Whether `dtype` is a float or a complex number, and so has derivatives."""
    return dtype_kind(dtype) in INEXACT


def float_limits(dtype: DType) -> "np.finfo[np.floating]":
    """`np.finfo`, which knows bfloat16 only in the latest releases."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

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
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"
