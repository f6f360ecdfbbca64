"""Native code that decides whether a call fits a trace, by running a flat table of guards.

Row `n` of a table looks at the object in its source register, and either tests it or puts another
object in register `n`. The first two registers hold the call's `args` and `kwargs`. For `f({"w": w})`:

    row  kind    source  argument
    2    length  0       1          a test: len(args) == 1
    3    keys    1       ()         there are no keywords
    4    item    0       0          a step: register 4 = args[0]
    5    type    4       dict
    6    keys    4       ("w",)
    7    lookup  4       "w"        register 7 = args[0]["w"], which is a leaf
    8    type    7       ndarray
    9    array   7       f64[3]
"""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from fusetrace.codegen.llvm.builder import I1, I32, I64, PTR, VOID, Function, Module, Val
from fusetrace.runtime.native import cpython
from fusetrace.runtime.native.cpython import NativeArray, NativeDType, retain
from fusetrace.runtime.native.words import Words

RUN_GUARDS = "run_guards"  # (table, rows, registers) -> the first row that fails, or `rows`
FIRST_ROW = 2
ROW_WORDS = 3  # the kind, the source register and the argument


class Guard(NamedTuple):
    """One row, as Python describes it. `KINDS` has the kinds."""

    kind: str
    source: int
    argument: Any


def _equal(a: Val, b: Val) -> Val:
    return a.f.call("equal_objects", I1, a, b)


def _lookup(table: Val, key: Val) -> Val:
    """The entry of a dict, or null if it has none."""
    found = table.f.call("PyDict_GetItem", PTR, table, key)
    with table.f.when(found.ne(0)):
        retain(found)
    return found


def _has_keys(table: Val, keys: Val) -> Val:
    """Whether a dict has just the keys in a tuple, in that order."""
    f = table.f
    count = cpython.length_of(keys)
    fits = f.variable(f.call("PyDict_Size", I64, table).eq(count))
    position, key = f.variable(f.constant(I64, 0)), f.stack(8)
    with f.count(0, fits.get().select(count, 0)) as n:
        more = f.call("PyDict_Next", I32, table, position.slot, key, f.constant(PTR, 0)).ne(0)
        fits.set(fits.get() & more)
        with f.when(fits.get()):
            fits.set(_equal(key.load(PTR), cpython.tuple_item(keys, n).load(PTR)))
    return fits.get()


def _has_type_of(obj: Val, model: Val, any_sizes: bool = False) -> Val:
    """Whether an ndarray has the shape and element type of `model`, in any layout or byte order."""
    f, array, wanted = obj.f, NativeArray(obj), NativeArray(model)
    dtype, wanted_dtype = NativeDType(array.dtype), NativeDType(wanted.dtype)
    # Long and long long are one to us. But bfloat16 has the kind of raw bytes, so only its type tells it from those.
    is_alike = dtype.kind.eq(wanted_dtype.kind) & dtype.itemsize.eq(wanted_dtype.itemsize) & dtype.kind.ne(ord("V"))
    fits = f.variable(array.ndim.eq(wanted.ndim) & (is_alike | dtype.type.eq(wanted_dtype.type)))
    with f.count(0, 0 if any_sizes else fits.get().select(array.ndim, 0)) as axis:
        fits.set(fits.get() & Words(array.shape).get(axis).eq(Words(wanted.shape).get(axis)))
    return fits.get()


def _has_bytes(obj: Val, content: Val) -> Val:
    """Whether an ndarray, whose type was checked, holds `content` in C order."""
    f, array = obj.f, NativeArray(obj)
    fits = f.variable((array.flags & cpython.C_CONTIGUOUS).ne(0) & ~NativeDType(array.dtype).is_swapped)
    with f.when(fits.get()):
        data = f.call("PyBytes_AsString", PTR, content)
        fits.set(f.call("memcmp", I32, array.data, data, cpython.length_of(content)).eq(0))
    return fits.get()


def _number(argument: Val) -> Val:
    return argument.cast("ptrtoint", I64)


# Each takes the source object and the argument. A step gives a new reference, and fails with null.
STEPS: dict[str, Callable[[Val, Val], Val]] = {
    "object": lambda _, obj: retain(obj),
    "item": lambda items, n: items.f.call("PySequence_GetItem", PTR, items, _number(n)),
    "lookup": _lookup,
    "attribute": lambda obj, name: obj.f.call("PyObject_GetAttr", PTR, obj, name),
    "apply": lambda obj, function: cpython.call_object(function, obj),
}
TESTS: dict[str, Callable[[Val, Val], Val]] = {
    "type": lambda obj, type: cpython.type_of(obj).eq(type),
    "array": _has_type_of,
    "rank": functools.partial(_has_type_of, any_sizes=True),
    "length": lambda obj, n: cpython.length_of(obj).eq(_number(n)),
    "keys": _has_keys,
    "lacks": lambda table, key: table.f.call("PyDict_GetItem", PTR, table, key).eq(0),
    "is": Val.eq,
    "equal": _equal,
    "same": Val.eq,  # `is` the object in another register
    "differs": Val.ne,  # `is not` that object
    "matches": _equal,  # equals that object
    "bytes": _has_bytes,
    "writeable": lambda obj, _: (NativeArray(obj).flags & cpython.WRITEABLE).ne(0),
}
KINDS = IntEnum("KINDS", [*STEPS, *TESTS])  # type: ignore[misc]
NUMBERED = ("item", "length", "same", "differs", "matches")  # their argument is a number, not an object
_OF_REGISTER = ("same", "differs", "matches")  # and these numbers are registers


def define_guards(module: Module) -> None:
    """Add `RUN_GUARDS` to `module`. It fills the register of every row that passes; a test's is null."""
    _equal_objects(module.function("equal_objects", I1, [PTR, PTR]))
    f = module.function(RUN_GUARDS, I64, [PTR, I64, PTR])
    table, rows, registers = f.params[0], f.params[1], Words(f.params[2])
    with f.count(FIRST_ROW, rows) as n:
        row = Words(table.at(n * ROW_WORDS, I64))
        source, argument = registers.get(row.get(1), PTR), row.get(2, PTR)
        result, passed = f.variable(f.constant(PTR, 0)), f.variable(f.constant(I1, 0))
        kind = row.get(0)
        for name, rule in (STEPS | TESTS).items():
            with f.when(kind.eq(KINDS[name])):
                outcome = rule(source, registers.get(_number(argument), PTR) if name in _OF_REGISTER else argument)
                if name in STEPS:
                    result.set(outcome)
                passed.set(outcome.ne(0) if name in STEPS else outcome)
        with f.when(~passed.get(), rarely=True):
            _forget_error(f)
            f.ret(n)
        registers.set(n, result.get())
    f.ret(rows)


def _forget_error(f: Function) -> None:
    """A step that raised is only a mismatch, which tracing will meet again. Ctrl-C is not."""
    with f.when(f.call("PyErr_Occurred", PTR).ne(0)):
        f.module.define("PyExc_Exception", "external global ptr")
        with f.when(f.call("PyErr_ExceptionMatches", I32, f.symbol("PyExc_Exception").load(PTR)).ne(0)):
            f.call("PyErr_Clear", VOID)


def _equal_objects(f: Function) -> None:
    """`==` between objects of one type, where floats compare by their bits."""
    a, b = f.params
    type = cpython.type_of(a)
    with f.when(a.eq(b) | type.ne(cpython.type_of(b))):
        f.ret(a.eq(b))
    f.module.define("PyFloat_Type", "external global i8")
    with f.when(type.eq(f.symbol("PyFloat_Type"))):
        f.ret(cpython.scalar_address(a).load(I64).eq(cpython.scalar_address(b).load(I64)))
    f.ret(f.call("PyObject_RichCompareBool", I32, a, b, f.constant(I32, cpython.EQ)).eq(1))
