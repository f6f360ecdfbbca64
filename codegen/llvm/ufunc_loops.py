"""Calls the compiled inner loops that NumPy's and SciPy's ufuncs publish, with no Python in between.

The code names a loop by a symbol, such as `extern.loop.scipy.special._ufuncs.jv.dd_d`, which `runtime/externs.py` links
to two words: the function, and the data that it takes. So cached code holds no address.
"""

from collections.abc import Sequence

import numpy as np

from fusetrace.codegen.llvm.abi import EXTERN
from fusetrace.codegen.llvm.builder import I64, PTR, VOID, Function, Type, Val
from fusetrace.codegen.llvm.math.conversions import memory_type
from fusetrace.ir.foreign.special import SpecialFunction
from fusetrace.ir.types import part_dtype


def words_on_stack(f: Function, values: Sequence[Val | int]) -> Val:
    """The address of an array that holds `values`, a word each."""
    words = f.stack(8 * len(values))
    for n, value in enumerate(values):
        words.at(n, I64).store(value if isinstance(value, Val) else f.constant(I64, value))
    return words


def call_loop(
    ufunc: str, types: str, arrays: Sequence[Val], sizes: Sequence[Val | int], strides: Sequence[Val | int]
) -> None:
    """Run the loop for `types`, such as "dd->d". The other arguments are as NumPy's C interface has them."""
    f, symbol = arrays[0].f, f"{EXTERN}loop.{ufunc}.{types.replace('->', '_')}"
    f.module.define(symbol, "external global [2 x ptr]")
    function, data = (f.symbol(symbol).at(n, PTR).load(PTR) for n in (0, 1))
    f.call(function, VOID, *[words_on_stack(f, words) for words in (arrays, sizes, strides)], data)


def call_special(function: SpecialFunction, args: Sequence[Val]) -> Val:
    """One call of its loop for all lanes, by way of the stack. A complex operand comes as two of the `args`."""
    f, lanes, parts = args[0].f, max(x.type.lanes for x in args), iter(args)
    dtypes = [np.dtype(code) for code in function.types.replace("->", "")]
    arrays = [f.stack(lanes * dtype.itemsize) for dtype in dtypes]
    for array, dtype in zip(arrays, function.inputs):
        x = next(parts).spread(lanes)
        pairs = [lane + part * lanes for lane in range(lanes) for part in (0, 1)]
        array.store(x.shuffle(pairs, next(parts).spread(lanes)) if dtype.kind == "c" else x)
    call_loop(function.path, function.types, arrays, [lanes], [dtype.itemsize for dtype in dtypes])
    result, count = arrays[len(function.inputs) + function.output], 2 if function.dtype.kind == "c" else 1
    loaded = result.load(Type(memory_type(part_dtype(function.dtype)).name, count * lanes))
    return loaded.shuffle(range(function.part or 0, count * lanes, count))
