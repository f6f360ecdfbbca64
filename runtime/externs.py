"""Finds the compiled code of NumPy and SciPy that a program names by a symbol: `extern.<kind>.<name>`."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from fusetrace.codegen.llvm.abi import EXTERN
from fusetrace.codegen.routines.draws import numpys_library
from fusetrace.ir.errors import PlatformError
from fusetrace.ir.foreign.special import ufunc_named


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's stable C interface."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        *[(name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")],
        ("functions", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
        ("ntypes", ctypes.c_int),
    )


def address_of(symbol: str) -> int:
    """Where `symbol` is in this process."""
    kind, _, name = symbol.removeprefix(EXTERN).partition(".")
    return _FINDERS[kind](name)


@functools.cache  # which also keeps the words
def _loop(name: str) -> ctypes.Array[ctypes.c_size_t]:
    path, _, types = name.rpartition(".")
    ufunc = ufunc_named(path)
    fields, types = _Ufunc.from_address(id(ufunc)), types.replace("_", "->")
    if (fields.nin, fields.nout, fields.ntypes) != (ufunc.nin, ufunc.nout, ufunc.ntypes) or types not in ufunc.types:
        raise PlatformError(f"this version of {path} publishes no compiled loop for {types}")
    position = ufunc.types.index(types)
    return (ctypes.c_size_t * 2)(fields.functions[position], fields.data[position] if fields.data else 0)


@functools.cache
def _bit_generator(kind: str) -> "np.random.BitGenerator":
    """One that lasts, for the table of functions that it has."""
    bits: np.random.BitGenerator = getattr(np.random, kind)(0)
    return bits


_FINDERS: dict[str, Callable[[str], int]] = {
    "loop": lambda name: ctypes.addressof(_loop(name)),
    "random": lambda name: ctypes.c_size_t.from_buffer(getattr(numpys_library(), name)).value,
    "bits": lambda kind: int(_bit_generator(kind).ctypes.bit_generator.value or 0),
}
