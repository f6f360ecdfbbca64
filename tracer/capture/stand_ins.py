"""The graph of objects that the capture walk has met, and the copies of them that the traced function gets.

NumPy never dispatches `W[traced]` for a real `W`, so each array that a function can reach must be replaced by a traced
one. The user's objects cannot change, since other threads may be using them. So whatever leads to an array is copied,
as is each function whose globals may hold state, to get a `Namespace`. Nothing else is:

    f -> its globals -> PARAMS -> "w" -> ndarray      f, its globals and PARAMS get stand-ins
                     -> NAMES  -> 0   -> str          the function finds NAMES itself

A class cannot be copied, since its instances are of that class. Its attribute is overridden for this thread instead.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeGuard

from fusetrace.ir.errors import Source
from fusetrace.tracer.bytecode.instructions import bytecode_of
from fusetrace.tracer.capture.callables import CELLS, CLASSES, NAMESPACES
from fusetrace.tracer.capture.guards import Place
from fusetrace.tracer.capture.walk import is_users_function
from fusetrace.tracer.process import Override
from fusetrace.tracer.trees.containers import DICTS, INSTANCES, LISTS, Entries, Kind

_NOT_MADE = object()
# Converting a function may itself lead to these, or they are no plain methods.
_TOO_EARLY = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__", "__del__", "__hash__", "__eq__")


class Role(enum.Enum):
    """How an object was reached, which decides what its floats and arrays become."""

    ARGUMENT = enum.auto()  # floats are traced
    ATTRIBUTE = enum.auto()  # of an argument: floats are static
    CAPTURED = enum.auto()  # floats are static, and tracing may read the arrays


@dataclass(eq=False)
class Reached:
    """An object that the walk has met: a node of the graph."""

    place: Place
    role: Role
    name: str  # the nearest variable or attribute that leads to it
    kind: Kind | None = None
    is_attribute: bool = False  # of an instance
    entries: dict[Hashable, Reached] = field(default_factory=dict)
    keys: dict[Hashable, Reached] = field(default_factory=dict)  # those that are objects, and may get stand-ins
    contents: Entries = field(default_factory=dict)  # what the traced function finds in it
    holders: list[Reached] = field(default_factory=list)  # the nodes that have it as an entry or a key
    rows: range = range(0)  # the guards on it and on all that it holds
    is_replaced: bool = False  # whether it has a stand-in, or is to get one
    stand_in: object = _NOT_MADE
    region: Source | None = None  # the traced loop or branch that came upon it, without having foreseen that

    @property
    def seen(self) -> Any:
        """What the traced function has in its place."""
        return self.place.obj if self.stand_in is _NOT_MADE else self.stand_in

    @property
    def is_item(self) -> bool:
        """Whether a dict or a list holds it, and not a variable or an attribute."""
        return any(holder.kind in (DICTS, LISTS) for holder in self.holders)

    def may_tally(self, value: object) -> bool:
        """Whether an entry with this value may be a mere count. An instance's number is state, as is a dict's clock."""
        if type(value) not in (int, float, complex) or self.kind in (NAMESPACES, CELLS):
            return True
        return self.kind is not INSTANCES and type(value) is int and not self.is_replaced

    def replace_by(self, stand_in: object) -> None:
        """Give it a stand-in that is no copy, such as a traced array."""
        self.stand_in, self.is_replaced = stand_in, True

    def add_holder(self, holder: Reached) -> None:
        """Add an edge to it."""
        self.holders.append(holder)
        if self.is_replaced:
            holder.require_copy()

    def require_copy(self) -> None:
        """Mark it as one that gets a stand-in, and so all that leads to it, as far as a class."""
        stack = [self]
        while stack:
            node = stack.pop()
            if not node.is_replaced and node.kind is not CLASSES:
                node.is_replaced = True
                stack += node.holders


class StandIns:
    """Makes the copies, and enters each in `reached` under its own id."""

    def __init__(self, reached: dict[int, Reached]) -> None:
        self.reached = reached
        self.overrides: list[Callable[[], None]] = []  # each withdraws the replacement of a class attribute
        self.convert: Callable[[FunctionType], Callable[..., object]] | None = None  # the front end's
        self._converted: set[Reached] = set()

    def of(self, node: Reached) -> object:
        """What the traced function gets for `node`, which is made now if need be."""
        kind, obj = node.kind, node.place.obj
        if kind is None or not node.is_replaced or node.stand_in is not _NOT_MADE:
            return node.seen
        if kind.is_mutable:  # made before its entries, which may lead back to it
            node.stand_in = kind.empty(type(obj), kind.extra(obj))
        entries: Entries = {}
        for key, entry in node.entries.items():
            own_key = self.of(node.keys[key]) if key in node.keys else key
            entries[own_key] = self.of(entry)
        if kind.is_mutable:
            kind.fill(node.stand_in, entries)
        elif node.stand_in is _NOT_MADE:  # or else it is in a cycle, and was made on the way round
            node.stand_in = kind.make(type(obj), kind.extra(obj), entries)
        node.contents = entries if node.keys else node.contents | entries
        if kind is INSTANCES and hasattr(obj, "__del__"):
            # The copy must never be finalized, which would release what the original still uses.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(node.stand_in))
        self.reached[id(node.stand_in)] = node
        return node.stand_in

    def update_class(self, scope: Reached) -> None:
        """Override the attributes of a class that are newly replaced."""
        for name, entry in scope.entries.items():
            is_new = entry.is_replaced and entry not in self._converted
            if is_new and scope.contents.get(name) is not (stand_in := self.of(entry)):
                scope.contents[name] = stand_in
                self.overrides.append(Override.install(scope.place.obj, str(name), stand_in))
        self._convert_methods(scope)

    def _convert_methods(self, scope: Reached) -> None:
        """The front end sees no call of a special method or a property, so it gets those of a class beforehand."""
        for name, entry in scope.entries.items():
            if entry in self._converted or name not in scope.contents or self.convert is None:
                continue
            self._converted.add(entry)
            member: object = scope.contents[name]
            if type(member) is property and any(map(_needs_conversion, (member.fget, member.fset))):
                read, write = (self.convert(f) if _needs_conversion(f) else f for f in (member.fget, member.fset))
                member = property(read, write, member.fdel)  # type: ignore[arg-type]
            elif str(name).startswith("__") and name not in _TOO_EARLY and _needs_conversion(member):
                member = self.convert(member)
            else:
                continue
            scope.contents[name] = member
            self.overrides.append(Override.install(scope.place.obj, str(name), member))


def _needs_conversion(member: object) -> TypeGuard[FunctionType]:
    return is_users_function(member) and bytecode_of(member.__code__).calls_or_jumps
