"""The memory that a program reserves while it runs, for buffers whose size is not known when it is called.

A block is two words of the frame: its address and its size. It only grows, so a loop seldom allocates. Growing
discards its contents, which is safe since it is reserved just before its buffer is first written.
"""

import functools
import operator

from fusetrace.codegen.llvm.abi import Slot, Status
from fusetrace.codegen.llvm.builder import F64, I32, I64, PTR, VOID, Function, Module, Val
from fusetrace.codegen.loop_ir.loops import ALIGNMENT
from fusetrace.ir.types import LARGEST

BLOCK_WORDS = 2
_GROW = "block.grow"


def reserve(frame: Val, slot: int, factors: list[Val]) -> None:
    """Make the block at `slot` hold the product of `factors` in bytes, or return NO_MEMORY from the program."""
    f, block = frame.f, frame.at(slot, I64)
    # In floats, since the product of sizes that come from data may wrap.
    is_huge = functools.reduce(operator.mul, [x.cast("sitofp", F64) for x in factors]) > LARGEST
    nbytes = is_huge.select(2**62, functools.reduce(operator.mul, factors))
    with f.when(nbytes >= block.at(1, I64).load(I64), rarely=True):  # noqa: SIM117
        with f.when(f.call(_defined(f.module), I32, block, nbytes).ne(0)):
            frame.at(Slot.DETAIL, I64).store(nbytes)
            f.ret(f.constant(I32, Status.NO_MEMORY))


def _defined(module: Module) -> str:
    if _GROW not in module.functions:
        _grow(module.function(_GROW, I32, [PTR, I64]))
    return _GROW


def _grow(f: Function) -> None:
    """Replace a block by a larger one, with some room to spare. Gives zero if that worked."""
    (block, nbytes), fresh = f.params, f.stack(8)
    size = nbytes + (nbytes >> 3) + ALIGNMENT
    f.call("free", VOID, block.load(PTR))
    clear(block)
    failure = f.call("posix_memalign", I32, fresh, ALIGNMENT, size)
    with f.when(failure.eq(0)):
        block.store(fresh.load(PTR))
        block.at(1, I64).store(size)
    f.ret(failure)


def clear(block: Val) -> None:
    """Make a block empty, without freeing it."""
    for word in range(BLOCK_WORDS):
        block.at(word, I64).store(block.f.constant(I64, 0))
