"""Compiles a user's kernel with Numba, behind the entry that `codegen.routines.foreign` calls."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.errors import NumbaError
from numba.extending import intrinsic, is_jitted

from fusetrace.ir.errors import InvalidTypeError, TracingError
from fusetrace.ir.forking import cached_property, postponing_forks
from fusetrace.ir.types import Array, DType, is_half, is_supported
from fusetrace.tracer.sources import user_source

Ranks = tuple[tuple[DType, int], ...]
WORD, STATUS = ir.IntType(64), ir.IntType(32)


def element_type(dtype: DType) -> Any:
    """Numba's name for `dtype`."""
    if is_half(dtype) or not is_supported(dtype):
        raise InvalidTypeError(f"arrays of {dtype} cannot be passed to or from Numba: convert them", user_source())
    return numba.from_dtype(dtype)


class Compiler:
    """One kernel, compiled once for each list of dtypes and ranks."""

    def __init__(self, fun: Any, name: str) -> None:
        options = {"boundscheck": True, "error_model": "numpy", "nogil": True}
        if is_jitted(fun):
            fun, options = fun.py_func, {**fun.targetoptions, "locals": fun.locals}
            options.pop("nopython", None)
        if not inspect.isfunction(fun):
            message = f"ft.kernel takes a plain or `numba.njit` function, not {fun!r}. ft.callback takes any other."
            raise InvalidTypeError(message, user_source())
        self.name, self.dispatcher = name, numba.njit(**options)(fun)
        self.code = functools.cache(functools.partial(NativeCode, self))


class NativeCode:
    """A kernel for these inputs and outputs. An input with no axes is a number."""

    def __init__(self, compiler: Compiler, inputs: Ranks, outputs: Ranks) -> None:
        self.name = compiler.name
        self.inputs = [_array(*x, readonly=True) if x[1] else element_type(x[0]) for x in inputs]
        self.outputs = [_array(*x, readonly=False) for x in outputs]
        try:
            self.function = compiler.dispatcher.compile(signature := (*self.inputs, *self.outputs))
        except (NumbaError, TypeError) as error:
            message = f"Numba cannot compile the ft.kernel `{self.name}`, whose inputs are read-only"
            raise TracingError(f"{message} and are followed by its outputs: {error}", user_source()) from None
        self.compiled = compiler.dispatcher.overloads[signature]
        if self.compiled.signature.return_type != numba.none:
            message = f"the ft.kernel `{self.name}` returns a value, but must write its outputs and return nothing"
            raise InvalidTypeError(message, user_source())

    def __repr__(self) -> str:
        return self.name

    def run(self, arrays: Sequence[Array], types: Sequence[Any]) -> list[Array]:
        """Call the kernel from Python."""
        outputs = [np.zeros(x.shape, x.dtype) for x in types]
        self.function(*map(_read_only, arrays), *outputs)
        return outputs

    @cached_property
    def _entry(self) -> Any:
        def typed(typing_context: Any, words: Any) -> Any:
            return numba.int32(words), self._write_entry

        call: Callable[[Any], Any] = intrinsic(typed)
        return numba.cfunc(numba.int32(numba.types.CPointer(numba.int64)))(lambda words: call(words))

    @property
    def address(self) -> int:
        """Of `status = entry(words)`."""
        with postponing_forks:
            return int(self._entry.address)

    def _write_entry(self, context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = (builder.load(builder.gep(args[0], [WORD(n)])) for n in itertools.count())
        pairs = [(kind, next(words)) for kind in (*self.outputs, *self.inputs)]
        values, count = [_argument(context, builder, *pair, words) for pair in pairs], len(self.outputs)
        context.add_linking_libs([self.compiled.library])
        status, _ = context.call_internal_no_propagate(
            builder, self.compiled.fndesc, self.compiled.signature, values[count:] + values[:count]
        )
        with builder.if_then(status.is_error, likely=False):
            python = context.get_python_api(builder)
            state = python.gil_ensure()
            context.call_conv.raise_error(builder, python, status)
            python.gil_release(state)
        return builder.zext(status.is_error, STATUS)


def _array(dtype: DType, ndim: int, readonly: bool) -> Any:
    return numba.types.Array(element_type(dtype), ndim, "C", readonly=readonly)


def _read_only(x: Array) -> Any:
    view = np.require(x, x.dtype.newbyteorder("="), ["C", "A", "E"]).view()
    view.flags.writeable = False
    return view if x.shape else view[()]


def _argument(context: Any, builder: Any, kind: Any, address: Any, sizes: Iterator[Any]) -> Any:
    """The number or the array at `address`. An output is filled with zeros."""
    element = context.get_data_type(getattr(kind, "dtype", kind))
    data = builder.inttoptr(address, element.as_pointer())
    if not isinstance(kind, numba.types.Array):
        return context.unpack_value(builder, kind, data)
    shape, itemsize = list(itertools.islice(sizes, kind.ndim)), WORD(context.get_abi_sizeof(element))
    *strides, nbytes = itertools.accumulate(reversed(shape), builder.mul, initial=itemsize)
    if kind.mutable:
        cgutils.memset(builder, data, nbytes, 0)
    array = context.make_array(kind)(context, builder)
    context.populate_array(array, data=data, shape=shape, strides=strides[::-1], itemsize=itemsize, meminfo=None)
    return array._getvalue()
