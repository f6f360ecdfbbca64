"""The state of a traced array: a chain of views on a storage, through which it is read and written."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusetrace.ir.errors import TracingError
from fusetrace.ir.graph import Constant, Operand
from fusetrace.ir.layout import strides_of
from fusetrace.ir.ops import checks, elementwise, movement
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.sizes import Poly
from fusetrace.ir.types import INT64, Array, ArrayType, DType
from fusetrace.tracer.concrete import NoValueError, evaluate, is_differentiated
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Storage, active, current
from fusetrace.tracer.views import Picked, Reshaped, Transposed, View

# What the array stands for: an ndarray, a NumPy scalar, or a Python number, which promotes weakly.
Form: TypeAlias = Literal["array", "scalar", "python"]

_READ_ONLY = CheckParams(error="ValueError", message="assignment destination is read-only, or is not the trace's own")


class StorageView:
    """The half of `Tracer` that our own code uses. For `x[1:].T`, it is the storage of `x` and two views."""

    __slots__ = ("__weakref__", "_last_read", "array_type", "form", "storage", "views", "writeable")

    def __init__(self, storage: Storage, form: Form = "array", writeable: bool = True) -> None:
        self.storage, self.form, self.writeable = storage, form, writeable
        self.views: tuple[View, ...] = ()
        self.array_type: ArrayType = storage.type
        # The storage's value at the last `read`, and what the views gave of it.
        self._last_read: tuple[Operand | None, Operand | None] = None, None

    @property
    def dtype(self) -> DType:
        """As for an ndarray."""
        return self.array_type.dtype

    @property
    def ndim(self) -> int:
        """As for an ndarray."""
        return len(self.array_type.shape)

    @property
    def is_concrete(self) -> bool:
        """Whether this is still a plain array underneath, that NumPy itself can work on."""
        owner = self.storage.trace
        if self.storage.concrete is None or self.storage.why_unknown:
            return False
        if self.storage.aliases and any(alias.is_from_merge for alias in self.storage.open_aliases().values()):
            return False  # NumPy would write to it behind their backs
        trace = active()
        if trace is not owner and (owner.is_open or (trace and self.storage in trace.outer)):
            return False  # a nested trace must record its reads and writes of an outer array
        return all(view.is_fixed for view in self.views)

    @property
    def is_ordered(self) -> bool:
        """Whether NumPy's version would have descending strides, so that results from it are in C order."""
        if self.ndim < 2:
            return True
        strides = self.storage.strides
        if isinstance(strides, tuple):
            steps = [abs(step) for step, size in zip(strides, self.storage.type.shape) if step and size != 1]
            descends = steps == sorted(steps, reverse=True)
        else:
            descends = strides
        return descends and not any(isinstance(view, Transposed) for view in self.views)

    @property
    def varies(self) -> bool:
        """Whether this or the array that it is a view of has a size that varies."""
        if Poly in map(type, self.array_type.shape + self.storage.type.shape):
            return True
        return not all(view.is_fixed or isinstance(view, Picked) for view in self.views)

    @property
    def is_whole(self) -> bool:
        """Whether NumPy's version would be C-contiguous, whatever the sizes."""
        return self.storage.strides is True and all(isinstance(view, Reshaped) for view in self.views)

    def read(self) -> Operand:
        """What this array holds now."""
        trace = current()
        if self.is_concrete:
            return trace.snapshot(self.as_concrete())
        whole = trace.read(self.storage)
        if trace.sizes:
            trace.sizes.retype(whole)
        if not self.views:
            return whole
        last_whole, part = self._last_read
        if part is None or last_whole is not whole:
            part = functools.reduce(lambda x, view: view.read(trace, x), self.views, whole)
            is_of_this_trace = whole in trace.producers or whole in trace.knowledge.origins
            self._last_read = (whole if is_of_this_trace else None), part
        elif trace.sizes:
            trace.sizes.retype(part)
        return part

    def write(self, new: Operand) -> None:
        """Replace what this array holds, for all who share its memory."""
        if self.form != "array":
            raise TypeError(f"'{self.__class__.__name__}' object does not support item assignment")
        if not self.writeable:
            raise ValueError("assignment destination is read-only")
        if self.storage.aliases or self.storage.read_only_if:
            self._write_aliases(new)
        self._write(new)

    def _write_aliases(self, new: Operand) -> None:
        """Write the same part of each storage that this one turns out to be when the program runs."""
        trace = current()
        if self.storage.read_only_if:
            is_writable = trace.emit(elementwise.invert, trace.read(self.storage.read_only_if))
            trace.apply(checks.check, [is_writable, Constant(0, INT64)], _READ_ONLY)
        for other, alias in self.storage.open_aliases().items():
            if alias.same and not other.why_unknown:
                twin = StorageView(other)
                twin.become(self)
                is_same = movement.broadcast_to(trace, trace.read(alias.same), new.shape)
                twin._write(trace.emit(elementwise.select, is_same, new, twin.read()))

    def _write(self, new: Operand) -> None:
        trace = current()
        # The write goes back through the views, last first. Each may ask for what the array below it held, which is
        # read only then: writing through a transpose, say, needs nothing of it.
        levels: list[tuple[ArrayType, Callable[[], Operand]]] = []
        type, old = self.storage.type, functools.cache(functools.partial(trace.read, self.storage))
        for view in self.views:
            levels.append((type, old))
            type, old = view.result(type), functools.cache(lambda view=view, old=old: view.read(trace, old()))
        for view, (type, before) in zip(reversed(self.views), reversed(levels)):
            new = view.write(trace, type, before, new)
        trace.write(self.storage, new)

    def become(self, view: StorageView) -> None:
        """Turn into another view of the same memory."""
        self.views, self.array_type, self._last_read = view.views, view.array_type, (None, None)

    def as_concrete(self) -> Array:
        """The plain array that this is, given that it `is_concrete`."""
        assert self.storage.concrete is not None
        array = self._viewed(self.storage.concrete.view())
        if not self.writeable:
            array.flags.writeable = False
        return array

    def lend(self) -> Array:
        """`as_concrete`, for code that may keep it. While it does, no traced value can be written here."""
        array = as_strided(self.as_concrete())  # all views of this keep its base alive
        alive = [escape for escape in self.storage.escapes if escape() is not None]
        self.storage.escapes = (*alive, weakref.ref(array.base))
        return array

    def layout(self) -> Array | None:
        """An array with the strides that NumPy would give this one, if they are known. It has no data."""
        type, strides = self.storage.type, self.storage.strides
        if strides is False or self.varies:
            return None
        if strides is True:
            strides = tuple(type.dtype.itemsize * operator.index(n) for n in strides_of(type.shape))
        return self._viewed(as_strided(np.empty(1, type.dtype), tuple(map(operator.index, type.shape)), strides))

    def _viewed(self, array: Array) -> Array:
        """The same views, of a plain array in place of the storage."""
        for view in self.views:
            array = view.of(array)
        return array

    def value(self, need: str, advice: str = "", is_discrete: bool = False, as_int: bool = False) -> Array:
        """The contents, for the use that `need` describes, or an error that says why there are none.

        Only a use that `is_discrete`, such as a branch, may have a value that is being differentiated.
        Only a use `as_int`, such as a repeat count, a key or text, may depend on an argument that is a NumPy integer.
        """
        if self.is_concrete:
            return self.as_concrete()
        if not is_discrete and is_differentiated(current(), self.read()):
            lost = f"{need} takes the value of an array that is being differentiated, and would lose its derivative."
            raise TracingError(f"{lost} {advice} If no derivative is wanted, use ft.stop_gradient.", user_source())
        try:
            array = evaluate(current(), self.read(), as_int and self.dtype.kind in "iu" and not self.ndim).view()
        except NoValueError as missing:
            message = f"{need} needs the value of a traced {self.array_type}, which comes from {missing}"
            raise TracingError(f"{message} and is not known while tracing. {advice}".strip(), user_source()) from None
        array.flags.writeable = False
        return array
