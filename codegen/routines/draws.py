"""Draws by NumPy's own C functions, from a state that lies in one of the program's buffers.

Those functions take a `bitgen_t`: a pointer to the state, and the functions that give its bits. The routines make one
on the stack. `runtime/externs.py` links the symbols, `extern.random.<function>` and `extern.bits.<kind>`.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import numpy as np

from fusetrace.codegen.llvm.abi import EXTERN
from fusetrace.codegen.llvm.builder import F64, I8, I32, I64, PTR, Type, Val
from fusetrace.codegen.llvm.math.libm import call_libm
from fusetrace.codegen.llvm.ufunc_loops import words_on_stack
from fusetrace.codegen.routines.language.arrays import Vector
from fusetrace.codegen.routines.language.numbers import Number, backwards, leave_if, span, when
from fusetrace.ir.foreign.generator_states import layout_of

_BINOMIAL_BYTES = 256  # more than `binomial_t`, in which that function keeps what it can use again


@functools.cache
def numpys_library() -> ctypes.CDLL:
    """The extension that exports the functions, as NumPy's example for CFFI shows."""
    return ctypes.CDLL(np.random._generator.__file__)


@contextlib.contextmanager
def _bit_generator(state: Vector, kind: str) -> Iterator[Val]:
    """The state's own pointers lead into the generator's object, so for a while they lead into the buffer."""
    f, layout, symbol = state.f, layout_of(kind), f"{EXTERN}bits.{kind}"
    f.module.define(symbol, "external global [5 x ptr]")
    addresses = {n: state[n] for n in layout.pointers}
    for n, target in layout.pointers.items():
        state.address(n).store(state.pointer.at(target))
    yield words_on_stack(
        f, [state.address(layout.start), *[f.symbol(symbol).at(n, PTR).load(PTR) for n in range(1, 5)]]
    )
    for n, address in addresses.items():
        state[n] = address


def _call(function: str, result: Type, *args: Val) -> Val:
    return args[0].f.call(f"{EXTERN}random.random_{function}", result, *args)


def _at(parameter: Vector, i: Val) -> Val:
    """It has an element for each draw, or one for all."""
    return parameter[parameter.length.eq(1).select(0, i)].re


def draw(state: Vector, values: Vector, _: Vector, *parameters: Vector, kind: str, function: str) -> None:
    """`random_<function>` for each of the `values`."""
    with _bit_generator(state, kind) as bits:
        if function == "binomial":
            (cache := state.f.stack(_BINOMIAL_BYTES)).store(state.f.constant(I64, 0))
        for i in span(0, values.length):
            args = [_at(x, i) for x in parameters]
            args = [args[1], args[0], cache] if function == "binomial" else args
            values[i] = Number(_call(function, values.zero.re.type, bits, *args))


def draw_integers(
    state: Vector, values: Vector, _: Vector, low: Vector, high: Vector, *, kind: str, is_masked: bool
) -> None:
    """From `low` to `high`, both included. A `RandomState` rejects by a mask, and a `Generator` by Lemire's method."""
    with _bit_generator(state, kind) as bits:
        for i in span(0, values.length):
            width = _at(high, i) - _at(low, i)
            mask = width.like(-1) >> (width | 1).intrinsic("ctlz", extra="i1 false")
            flag = state.f.constant(I32, is_masked)
            values[i] = Number(_call("bounded_uint64", I64, bits, _at(low, i), width, mask, flag))


def draw_permutation(state: Vector, order: Vector, _: Vector, *, kind: str) -> None:
    """By Fisher and Yates's swaps, from the end."""
    for i in span(0, order.length):
        order[i] = Number(i)
    with _bit_generator(state, kind) as bits:
        for i in backwards(1, order.length):
            j = _call("interval", I64, bits, i)
            order[i], order[j] = order[j], order[i]


def draw_legacy_normal(
    state: Vector, spare: Vector, values: Vector, _: Vector, old_spare: Vector, *, kind: str
) -> None:
    """Marsaglia's polar method, which NumPy does not export. No operation is fused, so that the bits are NumPy's."""
    f = state.f
    spare[0], spare[1] = old_spare[0], old_spare[1]
    with _bit_generator(state, kind) as bits:
        for i in span(0, values.length):
            has_spare = spare.pointer.load(I8).ne(0)
            with when(has_spare):
                values[i], spare[1] = Number(spare[1].re.bitcast(F64)), 0
            with when(~has_spare), f.forever():
                x, y = (_call("standard_uniform", F64, bits) * 2 - 1 for _ in range(2))
                square = x * x + y * y
                with when(is_inside := (square < 1) & square.ne(0)):
                    factor = (call_libm("log", square) * -2 / square).intrinsic("sqrt")
                    values[i], spare[1] = Number(factor * y), Number((factor * x).bitcast())
                leave_if(is_inside)
            spare.pointer.store((~has_spare).resize(I32))


def draw_legacy_exponential(state: Vector, values: Vector, _: Vector, *, kind: str) -> None:
    """By inversion, with the C library's logarithm."""
    with _bit_generator(state, kind) as bits:
        for i in span(0, values.length):
            values[i] = Number(-call_libm("log", 1 - _call("standard_uniform", F64, bits)))
