"""The patterns of merged values. Each takes a value apart into leaves, and builds one from them.

Patterns are equal if they would do the same. A loop has reached its fixed point when its patterns no longer change.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusetrace.ir.graph import Constant, Operand
from fusetrace.ir.ops import elementwise, indexing, movement, sizing
from fusetrace.ir.sizes import Shape, Size
from fusetrace.ir.types import INT64, ArrayType, DType
from fusetrace.tracer.array import Form, Tracer, in_form, new
from fusetrace.tracer.control_flow.context import context
from fusetrace.tracer.control_flow.merging.one_of import OneOf, alternatives_of, selector_of
from fusetrace.tracer.control_flow.merging.state import DEAD
from fusetrace.tracer.lengths import bound_size
from fusetrace.tracer.numpy.base import cast, lift
from fusetrace.tracer.sizes import resolve, smallest
from fusetrace.tracer.trace import Storage, current
from fusetrace.tracer.trees.containers import Kind


@dataclass
class Taken:
    """What one path gives for the leaves, as values of its own trace. A leaf that it lacks may be anything."""

    leaves: dict[int, Operand] = dataclasses.field(default_factory=dict)
    sizes: dict[int, Size] = dataclasses.field(default_factory=dict)  # of the leaves that are lengths
    before: Sequence[Operand] = ()  # the leaves at the start of a loop's step, if this is its end

    def put_size(self, leaf: int, size: Size) -> None:
        """Give a leaf that is a length."""
        self.sizes[leaf] = size = resolve(size)
        self.leaves[leaf] = movement.size_operand(current(), size)


@dataclass
class Built:
    """The values of the leaves, and the objects that have been built from them so far."""

    leaves: Sequence[Operand]
    sizes: dict[int, Size] = dataclasses.field(default_factory=dict)  # of the leaves that are lengths
    arrays: dict[int, Tracer] = dataclasses.field(default_factory=dict)  # by leaf
    containers: dict[int, object] = dataclasses.field(default_factory=dict)  # by number
    is_head: bool = False  # whether this is the start of a loop's step

    def size(self, leaf: int, most: Size | None) -> Size:
        """A leaf that is a length, as a size."""
        if leaf not in self.sizes:
            self.sizes[leaf] = bound_size(self.leaves[leaf], "length", most)
        return self.sizes[leaf]


class Pattern:
    """What several values have in common."""

    def take(self, value: Any, taken: Taken) -> None:
        """Add the leaves of `value` to `taken`."""
        raise NotImplementedError

    def build(self, built: Built) -> object:
        """The value that has these leaves."""
        raise NotImplementedError


def take(pattern: Pattern, value: object, taken: Taken) -> None:
    """`pattern.take`, for a value that may be dead."""
    if value is not DEAD:
        pattern.take(value, taken)


@dataclass(frozen=True)
class Same(Pattern):
    """One object on all paths."""

    key: Hashable
    value: object = dataclasses.field(compare=False)

    def take(self, value: object, taken: Taken) -> None:
        pass

    def build(self, built: Built) -> object:
        return self.value


@dataclass(frozen=True)
class Number(Pattern):
    """Scalars, in the type that they promote to."""

    leaf: int
    dtype: DType
    form: Form

    def take(self, value: Any, taken: Taken) -> None:
        taken.leaves[self.leaf] = cast(value, self.dtype).read()

    def build(self, built: Built) -> object:
        value = built.leaves[self.leaf]
        return in_form(value.array, self.form) if isinstance(value, Constant) else new(value, form=self.form)


class Length(NamedTuple):
    """An axis whose size differs between the paths. The array travels padded to `room`, and the size in `leaf`."""

    leaf: int
    room: Size


@dataclass(frozen=True)
class Array(Pattern):
    """Arrays of one dtype and number of axes."""

    leaf: int
    dtype: DType
    axes: tuple[Size | Length, ...]
    is_ordered: bool
    read_only: int | None  # the leaf that says whether it is, if it may be

    @property
    def type(self) -> ArrayType:
        """That of the leaf."""
        return ArrayType(self.dtype, tuple(axis.room if isinstance(axis, Length) else axis for axis in self.axes))

    def take(self, value: Any, taken: Taken) -> None:
        if self.leaf in taken.leaves:
            return
        x = lift(value)
        taken.leaves[self.leaf] = fitted(x.read(), self.type.shape, taken.before[self.leaf] if taken.before else None)
        for axis, size in zip(self.axes, x.array_type.shape):
            if isinstance(axis, Length):
                taken.put_size(axis.leaf, size)
        if self.read_only is not None:
            known = read_only_if(value)
            taken.leaves[self.read_only] = Constant(known) if isinstance(known, bool) else current().read(known)

    def build(self, built: Built) -> Tracer:
        if self.leaf not in built.arrays:
            value = built.leaves[self.leaf]
            shape = [
                built.size(a.leaf, room) if isinstance(a, Length) else room for a, room in zip(self.axes, value.shape)
            ]
            built.arrays[self.leaf] = x = new(sizing.trimmed(current(), value, shape), self.is_ordered, "array")
            if self.read_only is not None and not is_false(built.leaves[self.read_only]):
                x.storage.read_only_if = Storage(current(), built.leaves[self.read_only])
        return built.arrays[self.leaf]


@dataclass(frozen=True)
class Container(Pattern):
    """Containers of one class with the same keys. Those that share a `number` are one object."""

    number: int
    kind: Kind = dataclasses.field(compare=False)
    cls: type
    extra: object
    entries: tuple[tuple[Hashable, Pattern], ...]

    def take(self, value: object, taken: Taken) -> None:
        entries = self.kind.entries(value)
        for key, pattern in self.entries:
            take(pattern, entries[key], taken)

    def build(self, built: Built) -> object:
        if self.number not in built.containers:
            entries = {key: pattern.build(built) for key, pattern in self.entries}
            built.containers[self.number] = self.kind.make(self.cls, self.extra, entries)
        return built.containers[self.number]


@dataclass(frozen=True)
class Either(Pattern):
    """Values without one pattern. The `leaf` says which of `patterns` holds; `position_of` says it of a value."""

    leaf: int
    patterns: tuple[Pattern, ...]
    position_of: Callable[[object], int] = dataclasses.field(compare=False)

    def take(self, value: object, taken: Taken) -> None:
        trace, alternatives = current(), alternatives_of(value)
        positions = list(map(self.position_of, alternatives))
        selector: Operand = Constant(positions[-1], INT64)
        if isinstance(value, OneOf):
            for old, position in enumerate(positions[:-1]):
                is_old = trace.emit(elementwise.equal, selector_of(value).read(), Constant(old, INT64))
                selector = trace.emit(elementwise.select, is_old, Constant(position, INT64), selector)
        taken.leaves[self.leaf] = selector
        for alternative, position in zip(alternatives, positions):
            self.patterns[position].take(alternative, taken)

    def build(self, built: Built) -> object:
        if isinstance(selector := built.leaves[self.leaf], Constant):
            return self.patterns[int(selector.array)].build(built)
        context().has_proxies = True
        return OneOf(new(selector), [pattern.build(built) for pattern in self.patterns])


def is_false(x: Operand) -> bool:
    """Whether `x` is the constant False."""
    return isinstance(x, Constant) and not x.array


def read_only_if(array: Tracer | np.ndarray[Any, Any]) -> Storage | bool:
    """Whether a write to `array` must fail, or the bool that says so. Nothing traced can go into a plain array."""
    if not isinstance(array, Tracer):
        return True
    return not array.writeable or array.storage.read_only_if or False


def fitted(x: Operand, room: Shape, old: Operand | None = None) -> Operand:
    """`x` in the first corner of an array with the shape `room`, where it is known to fit even if that has no proof.

    The rest is zeros, or stays as it is in `old`. A step that writes over its carry does not pay for the whole room.
    """
    trace, room = current(), tuple(map(resolve, room))
    if tuple(map(resolve, x.shape)) == room:
        return x
    window = indexing.whole(tuple(smallest(*pair) for pair in zip(x.shape, room)))
    corner = trace.emit(indexing.slice_, x, window=window)
    if old is None or old.type != (x.dtype, room):
        return sizing.padded(trace, corner, room)
    return trace.emit(indexing.update, old, corner, window=window)
