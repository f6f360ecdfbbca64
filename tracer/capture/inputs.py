"""The arrays and numbers that become a graph's parameters, and the reading of other libraries' arrays."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidTypeError
from fusetrace.ir.graph import Value
from fusetrace.ir.types import Array, ArrayType, canonical, dtype_kind, is_supported
from fusetrace.tracer.array import Form, Tracer
from fusetrace.tracer.capture.guards import Guards, Place
from fusetrace.tracer.capture.numbers import as_int64, bits_for
from fusetrace.tracer.numpy.releases import IMPORTS_READ_ONLY
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Origin, Storage, Trace

_METHODS = [name for name, member in vars(np.ndarray).items() if callable(member) and not name.startswith("_")]
# A subclass that overrides any of these computes in its own way, which a traced array would not follow.
_ARITHMETIC = ("__array_ufunc__", "__array_function__", "__mul__", "__add__", *_METHODS)


@dataclass(eq=False)
class Input:
    """A parameter of the graph."""

    place: Place
    param: Value
    tracer: Tracer

    @property
    def is_written(self) -> bool:
        """Whether the trace has changed its contents."""
        return self.tracer.storage.value is not self.param

    @property
    def is_revealed(self) -> bool:
        """Whether tracing has read its value."""
        return self.param in self.tracer.storage.trace.knowledge.known


class Inputs:
    """Makes a parameter for each distinct array. The same array met twice is one parameter."""

    def __init__(self, trace: Trace, guards: Guards, all_known: bool) -> None:
        self.trace, self.guards = trace, guards
        self.all_known = all_known  # whether the trace serves one call only, and so may read any value
        # If the program will run on a GPU, what gives a device array as an ndarray that must never be read.
        self.device_view: Callable[..., Array] | None = None
        self.all: list[Input] = []
        self.captured: list[Input] = []  # the arrays among them whose values tracing may read
        self.changing: dict[Input, float | None] = {}  # those that keep changing, with an int's greatest magnitude
        self._by_memory: dict[object, Input] = {}

    def add_changing(self, place: Place) -> Tracer | None:
        """The traced number for a Python int or float that keeps changing, if it fits 64 bits."""
        magnitude = None
        if type(place.obj) is int:
            if (bits := bits_for(place.obj)) is None:
                return None
            place, magnitude = self.guards.apply(place, functools.partial(as_int64, bits)), 2.0**bits
        tracer = self.add(place, may_be_static=True, is_changing=True, form="python")
        self.changing[self.all[-1]] = magnitude
        return tracer

    def add_captured(self, place: Place) -> Tracer:
        """The traced array for a captured array.

        Tracing may read its values to decide an `if`. Once they are known to keep changing, the `if` is compiled.
        """
        count, is_changing = len(self.all), place.path in self.trace.settings.changing
        tracer = self.add(place, may_be_static=True, is_changing=is_changing)
        if len(self.all) > count:  # unless the array was met before
            self.captured.append(self.all[-1])
            if is_changing:
                self.changing[self.all[-1]] = None
        return tracer

    def add_state(self, place: Place) -> Tracer:
        """The traced array for a generator's words. Their number never varies, and no two calls have the same ones."""
        tracer = self.add(place, may_be_static=True)
        origins, param = self.trace.knowledge.origins, self.all[-1].param
        origins[param] = origins[param] if self.all_known else Origin(f"a draw from `{place.path}`")
        return tracer

    def add(self, place: Place, may_be_static: bool, is_changing: bool = False, form: Form | None = None) -> Tracer:
        """The traced array for an ndarray, a NumPy scalar or a float. If it `may_be_static`, tracing can read it."""
        obj = place.obj
        self.guards.same_type(place)
        form = form or _form_of(obj)
        array = np.asarray(obj)
        type = ArrayType(canonical(array.dtype), array.shape)
        if form == "array":
            first = self._by_memory.get(_memory(array)) if array.size else None
            sizes = None if may_be_static else self.trace.sizes
            self.guards.test(place, "rank" if sizes or first else "array", type, f"is no longer {type}")
            if first:
                return self._alias(place, first)
            if sizes:
                type = type._replace(shape=sizes.shape_of(re.sub(r"\W+", "_", place.path).strip("_"), obj, array.shape))
        reveal = functools.partial(self._reveal, place, type)
        origin = Origin(
            f"`{place.path}`",
            reveal if may_be_static or self.all_known or form == "python" else None,
            reveal_as_int=reveal if isinstance(obj, np.integer) else None,
            is_changing=is_changing,
        )
        param = self.trace.input(type, place.path, origin)
        storage = Storage(self.trace, param, array.strides if type.shape == array.shape else array.flags.c_contiguous)
        storage.is_argument = True
        self.all.append(Input(place, param, Tracer(storage, form, array.flags.writeable)))
        if form == "array":
            self._by_memory[_memory(array)] = self.all[-1]
        return self.all[-1].tracer

    def written(self) -> list[int]:
        """The positions of the inputs that the trace wrote to, with the guards that writing needs."""
        positions = [n for n, x in enumerate(self.all) if x.is_written]
        for n in positions:
            self.guards.test(self.all[n].place, "writeable", None, "is now read-only")
        if self.trace.findings.depends_on_layout:
            for x in self.all:
                if x.tracer.form == "array":
                    layout = operator.attrgetter("flags.c_contiguous" if x.tracer.varies else "strides")
                    self.guards.same_value(self.guards.apply(x.place, layout), "has another memory layout")
        return positions

    def _alias(self, place: Place, first: Input) -> Tracer:
        """The traced array for one that covers exactly the memory of an earlier input."""
        failure = f"is no longer the same array as {first.place.path}"
        if place.obj is first.place.obj:
            self.guards.test(place, "same", first.place.register, failure)
            return first.tracer
        memory, first_memory = self.guards.apply(place, _memory), self.guards.apply(first.place, _memory)
        self.guards.test(memory, "matches", first_memory.register, failure)
        return first.tracer.through(None, place.obj.flags.writeable)

    def _reveal(self, place: Place, type: ArrayType) -> Array:
        """Give tracing the value of an input, on which the trace then depends."""
        failure = "has another value, and tracing needs its value"
        obj = place.obj
        if isinstance(obj, np.ndarray) and obj.flags.c_contiguous and obj.dtype.isnative:
            self.guards.test(place, "bytes", obj.tobytes(), failure)
        else:
            self.guards.same_value(place, failure)
        return np.array(obj, type.dtype)


def _form_of(obj: object) -> Form:
    if isinstance(obj, np.ndarray):
        return "array"
    return "scalar" if isinstance(obj, np.generic) else "python"


def _memory(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def why_untraceable(obj: Array | np.generic) -> str:
    """Why an ndarray or NumPy scalar cannot be an input, or ""."""
    if dtype_kind(obj.dtype) not in "biufc" or not is_supported(obj.dtype.newbyteorder("=")):
        return f"has dtype {obj.dtype}; only bool, integers, float16 to 64, bfloat16, complex64 and 128 can be traced"
    cls = type(obj)
    is_subclass = isinstance(obj, np.ndarray) and cls is not np.ndarray
    if is_subclass and any(getattr(cls, name) is not getattr(np.ndarray, name) for name in _ARITHMETIC):
        return f"is a {type(obj).__name__}, whose arithmetic is not an ndarray's; pass np.asarray of it instead"
    return ""


def is_foreign_array(obj: object) -> bool:
    """Whether `obj` is another library's array."""
    return any(hasattr(type(obj), protocol) for protocol in ("__dlpack__", "__array__"))


def is_table(obj: object) -> bool:
    """Whether `obj` is like pandas' tables, whose methods skip NaN and align labels, and so are not an ndarray's."""
    return hasattr(type(obj), "to_numpy") and is_foreign_array(obj)


def import_array(obj: Any) -> Array:
    """Another library's array as an ndarray. It is read-only unless it surely shares the memory."""
    try:
        if hasattr(obj, "__dlpack__"):
            return _writable_if_shared(np.from_dlpack(obj), obj)
    except (BufferError, RuntimeError, TypeError) as error:
        if not hasattr(obj, "__array__"):
            raise InvalidTypeError(
                f"cannot read a {type(obj).__name__} through DLPack: {error}", user_source()
            ) from error
    if not hasattr(obj, "__array__"):
        advice = 'Compile the function with device="cuda", or copy the array to the host.'
        raise InvalidTypeError(f"this {type(obj).__name__} is in a GPU's memory. {advice}", user_source())
    array = np.asarray(obj).view()
    array.flags.writeable = False
    return array


def _writable_if_shared(imported: Array, obj: object) -> Array:
    """Before NumPy 2.2.5 every array from DLPack is read-only. `__array__` may give the same memory, writable."""
    if imported.flags.writeable or not IMPORTS_READ_ONLY or not hasattr(obj, "__array__"):
        return imported
    converted = np.asarray(obj)
    return converted if _memory(converted) == _memory(imported) else imported
