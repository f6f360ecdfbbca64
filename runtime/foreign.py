"""The table through which a program calls foreign code, and the Python side of those calls.

The table has a word for each such operation: the entry of an `ft.kernel`, or else a Python object that serves the call.
It is linked in when the program is loaded, so code in the disk cache holds no address.
"""

import ctypes
import itertools
import struct
import sys
import traceback
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fusetrace.ir.errors import Error
from fusetrace.ir.foreign.base import Foreign, foreign_calls, true_types
from fusetrace.ir.foreign.user import NativeCode, UserCall, UserParams, kernel
from fusetrace.ir.graph import Graph, Op
from fusetrace.ir.types import INT64, Array, ArrayType

# All of memory as one buffer, from which an ndarray at any address is quick to make.
_LOWEST = 4096  # no array starts in the first page, and a buffer cannot start at null
_MEMORY = memoryview((ctypes.c_char * 2**62).from_address(_LOWEST))


class ForeignTable:
    """An entry for each foreign call in a graph, with the objects that the entries point to."""

    def __init__(self, graph: Graph) -> None:
        self._targets = [_target(op) for op in foreign_calls(graph)]
        self._words = np.array([target.address for target in self._targets], INT64)
        self.address: int = self._words.ctypes.data


def _target(op: Op) -> "NativeCode | _Server":
    return cast(NativeCode, UserParams.of(op).code) if op.primitive is kernel else _Server(op)


class _Server:
    """Runs one operation in Python. The user's code gets copies, since it may keep them, as may its traceback."""

    def __init__(self, op: Op) -> None:
        assert isinstance(op.primitive, Foreign)
        self.op, self.primitive, self.address = op, op.primitive, id(self)
        # The program passes the address of each result and operand, and then the sizes of each in turn.
        arrays = true_types(op)
        ends = list(itertools.accumulate((len(x.shape) for x in arrays), initial=len(arrays)))
        self.layout = [(x.dtype, slice(*span)) for x, span in zip(arrays, itertools.pairwise(ends))]
        self.unpack = struct.Struct(f"{ends[-1]}q").unpack

    def __call__(self, packed: bytes) -> None:
        words = self.unpack(packed)
        types = [ArrayType(dtype, words[sizes]) for dtype, sizes in self.layout]
        try:
            with np.errstate(all="ignore"):
                results = self.call(types, words)
        except Error as error:
            has_source = "\n" in str(error)
            if has_source or isinstance(self.primitive, UserCall):
                raise
            raise type(error)(str(error), self.op.source) from None
        for result, type_, address in zip(results, types, words):
            _view(type_, address)[...] = result

    def call(self, types: list[ArrayType], words: tuple[int, ...]) -> Sequence[ArrayLike]:
        """The results. NumPy reads the program's memory where it lies, which no traceback may then refer to."""
        count = len(self.op.results)
        arrays = list(map(_view, types[count:], words[count:]))
        if isinstance(self.primitive, UserCall):
            arrays = [view.copy() for view in arrays]
        handled = sys.exception()
        try:
            return self.primitive.call(arrays, types[:count], self.op.params)
        except BaseException as error:
            if isinstance(self.primitive, UserCall):
                raise
            del arrays
            link: BaseException | None = error
            while link is not None and link is not handled:
                traceback.clear_frames(link.__traceback__)
                link = link.__context__
            raise


def _view(type: ArrayType, address: int) -> Array:
    return np.ndarray(type.shape, type.dtype, _MEMORY, max(address - _LOWEST, 0))
