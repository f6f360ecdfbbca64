"""An example argument that is only a type."""

import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.types import as_dtype, canonical, is_supported
from fusetrace.tracer.array import VaryingSize
from fusetrace.tracer.sources import user_source


class Spec:
    """The shape and dtype of an array. A string is a size that varies, and is one size wherever it occurs.

    >>> Spec(("batch", 784), np.float32)
    Spec(('batch', 784), float32)
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Iterable[int | str] | int | str, dtype: Any) -> None:
        sizes = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
        self.shape: tuple[int | str, ...] = tuple(map(_size, sizes))
        self.dtype: np.dtype[Any] = canonical(as_dtype(dtype))
        if not is_supported(self.dtype):
            raise InvalidTypeError(f"an array of dtype {self.dtype} cannot be traced", user_source())

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        advice = "It is for export_function and compile_library; give jit an array, and shapeless=True."
        raise InvalidTypeError(f"{self} is a type, and has no data. {advice}", user_source())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype})"


def _size(size: Any) -> Any:
    if (isinstance(size, str) and size) or (hasattr(size, "__index__") and size >= 0):
        return size if isinstance(size, str | VaryingSize) else operator.index(size)
    raise InvalidValueError(f"a size is a name such as 'batch', or an int from 0 up, not {size!r}", user_source())
