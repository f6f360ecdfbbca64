"""What native code knows about the objects of CPython and NumPy.

It reads a few fields directly, since a call to the C API for each would cost more than a small kernel. Where those
fields lie differs between releases, so the offsets are measured from live objects and never written down.
"""

import ctypes
import functools
import struct
import sys
import sysconfig
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from fusetrace.codegen.llvm.builder import I8, I32, I64, PTR, VOID, Val
from fusetrace.ir.errors import PlatformError
from fusetrace.ir.forking import postponing_forks
from fusetrace.ir.types import Array

T = TypeVar("T")

C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
EQ = 2  # for PyObject_RichCompareBool

# Positions in the table of NumPy's C API.
NUMPY_API = {"PyArray_Return": 76, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}


class Layout(NamedTuple):
    """The offsets of fields, in bytes from the start of their objects."""

    type: int
    length: int  # of a tuple, a list or a bytes object
    tuple_items: int
    scalar_value: int  # of a float, a complex and every NumPy scalar
    array_data: int
    array_ndim: int
    array_shape: int
    array_dtype: int
    array_flags: int
    dtype_type: int
    dtype_kind: int
    dtype_byteorder: int
    dtype_itemsize: int


@functools.cache
def layout() -> Layout:
    """The layout in this interpreter. Raises `PlatformError` if native code could not rely on it."""
    with postponing_forks:
        is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    if sys.implementation.name != "cpython" or is_free_threaded:
        raise PlatformError(
            "compiled functions need the standard build of CPython, whose GIL guards their memory, and this is a "
            "free-threaded or other build. Use the standard one, or set FUSETRACE_DISABLE_JIT=1 to run on NumPy."
        )
    # Each field has several samples that differ in it, so that no other field matches by chance.
    tuples = [(None, True, False), (Ellipsis,) * 5]
    arrays: list[Array] = [
        np.zeros((3, 5), np.float32),
        np.zeros((7, 2, 4), np.int16)[::-1],
        np.broadcast_to(1.0, (9,)),
    ]
    dtypes = [np.dtype(name) for name in (">f8", ">i2", "<c16", "?")]
    scalars: list[float | complex | np.generic] = [0.1, 0.3 + 0.7j, np.True_]
    scalars += [np.dtype(name).type(101) for name in "bhilqBHILQefdFD"]  # a bfloat16 is laid out as a float16
    sequences: list[tuple[object, ...] | list[int] | bytes] = [*tuples, list(range(11)), bytes(13)]
    return Layout(
        type=_offset("type", [*sequences, *arrays], lambda x: _word(id(type(x)))),
        length=_offset("length", sequences, lambda x: _word(len(x))),
        tuple_items=_offset("items", tuples, lambda x: b"".join(_word(id(item)) for item in x)),
        scalar_value=_offset("value", scalars, lambda x: np.asarray(x).tobytes()),
        array_data=_offset("data", arrays, lambda x: _word(x.ctypes.data)),
        array_ndim=_offset("ndim", arrays, lambda x: struct.pack("i", x.ndim)),
        array_shape=_shape_offset(arrays[0]),
        array_dtype=_offset("dtype", arrays, lambda x: _word(id(x.dtype))),
        array_flags=_offset("flags", arrays, lambda x: struct.pack("i", x.flags.num)),
        dtype_type=_offset("scalar type", dtypes, lambda x: _word(id(x.type))),
        dtype_kind=_offset("kind", dtypes, lambda x: x.kind.encode()),
        dtype_byteorder=_offset("byte order", dtypes, lambda x: x.byteorder.encode()),
        dtype_itemsize=_offset("item size", dtypes, lambda x: _word(x.itemsize)),
    )


def _word(value: int) -> bytes:
    return struct.pack("q", value)


def _offset(field: str, samples: Iterable[T], expected: Callable[[T], bytes]) -> int:
    """The first offset at which the memory of every sample holds the bytes that are `expected` of it."""
    places = [_places(sample, expected(sample)) for sample in samples]
    if common := set.intersection(*places):
        return min(common)
    raise _unknown_layout(field)


def _places(obj: object, content: bytes) -> set[int]:
    cls = type(obj)
    size = cls.__basicsize__ + (cls.__itemsize__ * len(obj) if isinstance(obj, tuple) else 0)
    memory = ctypes.string_at(id(obj), size)
    return {offset for offset in range(size) if memory.startswith(content, offset)}


def _shape_offset(array: Array) -> int:
    """Python cannot ask for the address of a shape, so this looks for two adjacent pointers that are a shape apart.

    NumPy allocates the shape and the strides as one block.
    """
    words = (ctypes.c_int64 * (type(array).__basicsize__ // 8)).from_address(id(array))
    for n in range(len(words) - 1):
        points_to_shape = words[n + 1] - words[n] == 8 * array.ndim and words[n] > 2**12
        if points_to_shape and tuple((ctypes.c_int64 * array.ndim).from_address(words[n])) == array.shape:
            return 8 * n
    raise _unknown_layout("shape")


def _unknown_layout(field: str) -> PlatformError:
    return PlatformError(
        f"Python {sys.version.split()[0]} with NumPy {np.__version__} keeps an object's {field} where fusetrace cannot "
        "find it. Use a release that docs/limits.md lists, or set FUSETRACE_DISABLE_JIT=1 to run on NumPy."
    )


class NativeArray:
    """The fields of an ndarray."""

    def __init__(self, array: Val) -> None:
        self.data = array.at(layout().array_data).load(PTR)
        self.ndim = array.at(layout().array_ndim).load(I32).resize(I64)
        self.shape = array.at(layout().array_shape).load(PTR)
        self.dtype = array.at(layout().array_dtype).load(PTR)
        self.flags = array.at(layout().array_flags).load(I32)


class NativeDType:
    """The fields of a dtype."""

    def __init__(self, dtype: Val) -> None:
        self.type = dtype.at(layout().dtype_type).load(PTR)
        self.kind = dtype.at(layout().dtype_kind).load(I8)
        self.is_swapped = dtype.at(layout().dtype_byteorder).load(I8).eq(ord(">"))
        self.itemsize = dtype.at(layout().dtype_itemsize).load(I64)


def type_of(obj: Val) -> Val:
    """`type(obj)`, borrowed."""
    return obj.at(layout().type).load(PTR)


def length_of(obj: Val) -> Val:
    """The length of a tuple, a list or a bytes object."""
    return obj.at(layout().length).load(I64)


def scalar_address(obj: Val) -> Val:
    """Where a Python number or a NumPy scalar holds its value."""
    return obj.at(layout().scalar_value)


def retain(obj: Val) -> Val:
    """`obj`, with one more reference."""
    obj.f.call("Py_IncRef", VOID, obj)
    return obj


def release(obj: Val) -> None:
    """Drop a reference to `obj`, which may be null."""
    obj.f.call("Py_DecRef", VOID, obj)


def tuple_item(items: Val, n: Val | int) -> Val:
    """The address of an item of a tuple."""
    return items.at(layout().tuple_items).at(n, PTR)


def call_object(function: Val, *args: Val) -> Val:
    """`function(*args)`: a new reference, or null with an exception set."""
    f = function.f
    stack = f.stack(8 * len(args))
    for n, arg in enumerate(args):
        stack.at(n, PTR).store(arg)
    return f.call("PyObject_Vectorcall", PTR, function, stack, len(args), f.constant(PTR, 0))
