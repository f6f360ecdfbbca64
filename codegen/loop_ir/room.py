"""How much memory a buffer gets, when its shape changes within a call.

A buffer is dense under the shape that it has at the time, and only its allocation takes the upper bound. With
`i < 300`, a buffer of `f64[i,4]` has room for 9,568 bytes. Without a bound, or with a large one that may be far
from the truth, the program reserves a *block* for the buffer once it knows the size.
"""

from collections.abc import Collection

from fusetrace.codegen.loop_ir.loops import ALIGNMENT, Buffer, Counter, changing_symbols, defined
from fusetrace.ir.errors import InternalError
from fusetrace.ir.scopes import upper_bound
from fusetrace.ir.sizes import Size, Symbol, ceil_div

_MOST_ROOM = 2**26  # bytes


def fixed_room(nbytes: Size) -> Size | None:
    """A bound on `nbytes` that is known when the call begins, or None if that needs a block."""
    if isinstance(nbytes, int) or not (changing := changing_symbols(nbytes := defined(nbytes))):
        return nbytes
    room = upper_bound(nbytes, changing)
    if isinstance(room, int):
        return room if room <= _MOST_ROOM else None
    return room if all(isinstance(symbol, Counter) for symbol in changing) else None  # some step reaches that bound


def padded_bytes(buffer: Buffer, over: Collection[Symbol] = ()) -> Size:
    """The bytes that `buffer` needs for any values of the symbols `over`, rounded up to whole cache lines."""
    nbytes = buffer.type.nbytes
    if not isinstance(nbytes, int) and not nbytes.symbols.isdisjoint(over):
        if (bound := upper_bound(nbytes, over)) is None:
            raise InternalError(f"a buffer of {buffer.type} is within a kernel, and has no bound")
        nbytes = bound
    return whole_lines(nbytes)


def whole_lines(nbytes: Size) -> Size:
    """`nbytes`, rounded up to whole cache lines."""
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT
