"""What native code knows about the objects of CPython and NumPy 2, on a 64-bit little-endian machine."""

from fusetrace.codegen.llvm import I8, I32, I64, PTR, VOID, Val

# Offsets in bytes.
TYPE = 8
LENGTH = 16  # of a tuple or list
TUPLE_ITEMS = 24
SCALAR_VALUE = 16  # of a float, and of every NumPy scalar
C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
EQ = 2  # for PyObject_RichCompareBool

# Positions in the table of NumPy's C API.
NUMPY_API = {"PyArray_Return": 76, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}


class NativeArray:
    """The fields of an ndarray."""

    def __init__(self, array: Val) -> None:
        self.data = array.at(16).load(PTR)
        self.ndim = array.at(24).load(I32).resize(I64)
        self.shape = array.at(32).load(PTR)
        self.dtype = array.at(56).load(PTR)
        self.flags = array.at(64).load(I32)


class NativeDType:
    """The fields of a dtype."""

    def __init__(self, dtype: Val) -> None:
        self.kind = dtype.at(24).load(I8)
        self.is_swapped = dtype.at(26).load(I8).eq(ord(">"))
        self.itemsize = dtype.at(40).load(I64)


def retain(obj: Val) -> Val:
    """`obj`, with one more reference."""
    obj.f.call("Py_IncRef", VOID, obj)
    return obj


def release(obj: Val) -> None:
    """Drop a reference to `obj`, which may be null."""
    obj.f.call("Py_DecRef", VOID, obj)


def tuple_item(items: Val, n: Val | int) -> Val:
    """The address of an item of a tuple."""
    return items.at(TUPLE_ITEMS).at(n, PTR)


def call_object(function: Val, *args: Val) -> Val:
    """`function(*args)`: a new reference, or null with an exception set."""
    f = function.f
    stack = f.stack(8 * len(args))
    for n, arg in enumerate(args):
        stack.at(n, PTR).store(arg)
    return f.call("PyObject_Vectorcall", PTR, function, stack, len(args), f.constant(PTR, 0))
