"""What a merge needs to know of single values: their kind, their common type, and whether they are from outside."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Value
from fusetrace.ir.scopes import Local, locals_in
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import INT64, ArrayType, DType, float_limits, is_supported
from fusetrace.tracer.array import Form, Tracer, VaryingSize
from fusetrace.tracer.capture.reach import reach
from fusetrace.tracer.control_flow.merging.one_of import OneOf
from fusetrace.tracer.control_flow.merging.runs import Column, Run
from fusetrace.tracer.control_flow.merging.state import State
from fusetrace.tracer.numpy.base import is_python_number, result_type
from fusetrace.tracer.numpy.dispatch import tracers_in
from fusetrace.tracer.sizes import resolve
from fusetrace.tracer.trace import OUTSIDE, MergeError, Storage, Trace, current
from fusetrace.tracer.trees.containers import kind_of
from fusetrace.tracer.trees.statics import static_key


class Horizon:
    """The boundary of a branch or a loop. It tells *outer* objects, which were there before, from *inner* ones.

    An inner array or size belongs to the trace of a side or a step, and can leave it only as a leaf of the merge.
    """

    def __init__(self, state: State) -> None:
        self.state, self.traces = state, set[Trace]()
        trace: Trace | None = current()
        while trace:
            self.traces.add(trace)
            trace = trace.parent
        self._first_inner = Local("").order

    def inner_symbols(self, size: Size) -> set[Local]:
        """The symbols of `size` that are bound within, with those of their limits."""
        found: set[Local] = set()
        waiting = locals_in(size)
        while waiting:
            if (symbol := waiting.pop()).order > self._first_inner and symbol not in found:
                found.add(symbol)
                waiting |= locals_in(symbol)
        return found

    def is_outer_storage(self, storage: Storage) -> bool:
        """Whether `storage` outlives the parts."""
        return storage.trace in self.traces

    def is_old_container(self, x: object) -> bool:
        """Whether `x` is a mutable container that was there before, and so has an identity to keep."""
        return self.state.is_old(x) and not isinstance(x, Tracer) and bool((kind := kind_of(x)) and kind.is_mutable)

    def is_new_plain_array(self, x: object) -> bool:
        """Whether `x` is an ndarray that a library has made within, and that a merged copy can thus replace."""
        return not isinstance(x, Tracer) and isinstance(x, np.ndarray) and x.flags.owndata and not self.state.is_old(x)

    def key_if_outer(self, x: object) -> Hashable:
        """None if `x` cannot be used outside as it is. Otherwise a key that is equal for objects that are the same."""
        if isinstance(x, VaryingSize):
            return None if self.inner_symbols(x.count) else (x.form, x.count)
        if isinstance(x, Tracer):
            if self.state.is_old(x) or (self.is_outer_storage(x.storage) and all(view.is_fixed for view in x.views)):
                return x.storage, x.views, x.form, x.writeable
            return None
        if type(x) in (OneOf, Run) or isinstance(x, np.ndarray) or kind_of(x):
            return id(x) if self.state.is_old(x) or (isinstance(x, np.ndarray) and not is_array(x)) else None
        held = [*tracers_in(x), *reach([x, getattr(x, "__self__", None)])[0]] if callable(x) or type(x) is slice else []
        return static_key(x) if self.state.is_old(x) or None not in map(self.key_if_outer, held) else None


def is_number(x: object) -> bool:
    """Whether `x` is a Python number or a NumPy scalar, traced or not."""
    if isinstance(x, Tracer):
        return x.form != "array"
    return type(x) in (bool, int, float, complex) or (isinstance(x, np.generic) and is_supported(x.dtype))


def exceeds_int64(x: object) -> bool:
    """Whether `x` is a plain int that no compiled one can hold."""
    return type(x) is int and not -(2**63) <= x < 2**63


def is_array(x: object) -> bool:
    """Whether `x` is an ndarray that is traced, or could be."""
    if isinstance(x, Tracer):
        return x.form == "array"
    return type(x) is np.ndarray and is_supported(x.dtype.newbyteorder("="))


def type_of(array: Any) -> ArrayType:
    """The type of a plain or a traced array."""
    shape = array.array_type.shape if isinstance(array, Tracer) else array.shape
    return ArrayType(array.dtype.newbyteorder("="), tuple(map(resolve, shape)))


def have_one_type(numbers: Sequence[Any]) -> bool:
    """Whether the `promoted` type can stand for each of `numbers`.

    A narrow NumPy type cannot for a Python number: 200 as a uint8 would wrap in `+ 100`, and 1e-50 as a float32 is 0.
    """
    pythons = [x for x in numbers if is_python_number(x) and x.__class__ is not bool]
    if not pythons or (dtype := result_type(*numbers)).itemsize >= 8:
        return True
    known = [abs(x) for x in pythons if not isinstance(x, Tracer)]
    if dtype.kind in "iu":
        return dtype == np.int32 and all(x < 2**15 for x in known)
    limits = float_limits(dtype)
    return all(float(limits.tiny) <= x <= float(limits.max) for x in known if 0 < x < np.inf)


def promoted(numbers: Sequence[Any]) -> tuple[DType, Form]:
    """The one type for `numbers`. A Python number adapts to a NumPy scalar if it fits, as it does in arithmetic."""
    dtype = result_type(*numbers)
    if dtype.kind in "iu" and any(
        type(x) is int and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max for x in numbers
    ):
        dtype = INT64
    return dtype, "python" if all(map(is_python_number, numbers)) else "scalar"


def example_row(column: Column) -> object:
    """Something of the type that the leaves of a column have. It has no value."""
    if column.form is None:
        return column.content
    dtype, shape = column.content.array_type
    return Tracer(Storage(OUTSIDE, Value(ArrayType(dtype, shape[1:]))), column.form)


def watch(container: object, source: Source | None) -> Callable[[], None]:
    """A test that raises once `container` has changed. A merge has copied it, and the copy would not change too."""
    kind = kind_of(container)
    assert kind is not None
    before = kind.peek(container)

    def test() -> None:
        now = kind.peek(container)
        if now.keys() != before.keys() or any(now[key] is not x for key, x in before.items()):
            raise MergeError(
                f"a variable holds one {type(container).__name__} or another, by the path that is taken, and that is "
                "changed later. Change one and the same on all paths, or make a new one each time. The paths meet at:",
                source,
            )

    return test
