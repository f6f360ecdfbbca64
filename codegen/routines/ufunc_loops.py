"""The routine that hands one matrix or one row to a compiled loop of NumPy's, such as its LAPACK's."""

import re

from fusetrace.codegen.llvm.builder import I32, I64
from fusetrace.codegen.llvm.ufunc_loops import call_loop
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import Count, Number
from fusetrace.ir.foreign.special import ufunc_named

_INVALID = 1  # FE_INVALID, on x86-64 and aarch64 alike


def generalized_ufunc(is_valid: Vector, *arrays: Vector | Matrix, ufunc: str) -> None:
    """One call of a ufunc with a signature, given its results and then its operands.

    NumPy's LAPACK reports a failure by the flag for an invalid operation, and clears that if there is none.
    """
    f, found = is_valid.f, ufunc_named(ufunc)
    ordered = [*arrays[found.nout :], *arrays[: found.nout]]
    sizes: dict[str, Count] = {}
    strides: list[Count] = [0] * len(ordered)  # between calls, of which there is one
    for x, axes in zip(ordered, re.findall(r"\((.*?)\)", str(found.signature)), strict=True):
        shape = [x.rows, x.columns] if isinstance(x, Matrix) else [x.length] if axes else []
        sizes |= zip(axes.split(","), shape)
        strides += [x.columns * x.dtype.itemsize] if isinstance(x, Matrix) else []
        strides += [x.dtype.itemsize] if axes else []
    codes = "".join(x.dtype.char for x in ordered)
    types = f"{codes[: found.nin]}->{codes[found.nin :]}"
    f.call("feclearexcept", I32, f.constant(I32, _INVALID))
    call_loop(ufunc, types, [x.pointer for x in ordered], [1, *sizes.values()], strides)
    is_valid[0] = Number(f.call("fetestexcept", I32, f.constant(I32, _INVALID)).eq(0).resize(I64))
