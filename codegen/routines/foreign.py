"""Calls of foreign code. The code holds no address, only a position in a table that is linked when it is loaded.

A call passes words: a pointer for each result and operand, and then the sizes of their axes. A native entry is
`status = function(words)`, and a Python one is an object that is called with the words as bytes. Either leaves a
Python exception set if it fails. Both run on the caller's thread, and never inside a task of the pool.
"""

from collections.abc import Callable
from typing import NamedTuple

from fusetrace.codegen.llvm.abi import FOREIGN_TABLE, Status
from fusetrace.codegen.llvm.builder import I32, I64, PTR, VOID, Module, Val
from fusetrace.codegen.llvm.ufunc_loops import words_on_stack
from fusetrace.codegen.loop_ir.costs import PARALLEL_COST
from fusetrace.codegen.routines.plan import RoutinePlan
from fusetrace.ir.foreign import draws, fft, linalg, sparse_solve, user
from fusetrace.ir.foreign.base import true_types
from fusetrace.ir.graph import Op, Primitive

_NATIVE_COST = 2**22  # an `ft.kernel` may take any time, so it counts as enough to release the GIL for


class _Caller(NamedTuple):
    """The routine `call(*pointers, *sizes, position)`, which packs the words and calls that entry of the table."""

    is_native: bool
    pointers: int
    sizes: int

    def __str__(self) -> str:
        return f"call_{'native' if self.is_native else 'python'}_{self.pointers}_{self.sizes}"

    def define(self, module: Module) -> str:
        name = str(self)
        if name not in module.functions:
            module.define(FOREIGN_TABLE, "external global ptr")
            f = module.function(name, I32, [PTR] * self.pointers + [I64] * (self.sizes + 1))
            *given, position = f.params
            words = words_on_stack(f, given or [0])
            entry = f.symbol(FOREIGN_TABLE).at(position, PTR).load(PTR)
            failed = f.call(entry, I32, words).ne(0) if self.is_native else _call_python(entry, words, len(given))
            f.ret(failed.select(Status.INTERRUPTED, f.constant(I32, Status.OK)))
        return name


def _call_python(function: Val, words: Val, count: int) -> Val:
    """Call a Python object with `count` words as bytes, and give whether it raised.

    This uses the C API, since a ctypes callback would lose an exception, such as Ctrl-C, that precedes its first line.
    """
    f = function.f
    state, result = f.call("PyGILState_Ensure", I32), f.variable(f.constant(PTR, 0))
    argument = f.call("PyBytes_FromStringAndSize", PTR, words, 8 * count)
    with f.when(argument.ne(0)):
        result.set(f.call("PyObject_CallOneArg", PTR, function, argument))
    for obj in (argument, result.get()):
        f.call("Py_DecRef", VOID, obj)
    f.call("PyGILState_Release", VOID, state)
    return result.get().eq(0)


def _plan(op: Op) -> RoutinePlan:
    arrays, is_native = true_types(op), op.primitive is user.kernel
    sizes = tuple(size for x in arrays for size in x.shape)
    # This much work also keeps the call in a launch of its own.
    return RoutinePlan(_Caller(is_native, len(arrays), len(sizes)), sizes, _NATIVE_COST if is_native else PARALLEL_COST)


PLANS: dict[Primitive, Callable[[Op], RoutinePlan]] = dict.fromkeys(
    [user.kernel, user.callback, linalg.linalg, fft.fft, sparse_solve.sparse_solve, draws.draw], _plan
)
