"""Keeps stand-ins out of what outlives the trace."""

from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

from fusetrace.tracer.array import Tracer
from fusetrace.tracer.capture.callables import CELLS, CLASSES, MODULES, any_kind_of
from fusetrace.tracer.capture.captures import Captures

T = TypeVar("T")


def with_originals(function: T, captures: Captures) -> T:
    """`function`, as one that reaches the caller's own objects. The trace then holds for those objects only."""
    enclosing = set[int]()  # the objects that are being restored, for a cycle to stop at

    def restore(obj: object) -> Any:
        if isinstance(obj, Tracer) or id(obj) in enclosing:
            return obj
        if node := captures.reached.get(id(obj)):
            captures.guards.test(node.place, "is", node.place.obj, "is another object, and a callback holds it")
            return node.place.obj
        if (kind := any_kind_of(obj)) is None or (kind.is_mutable and kind is not CELLS):
            return obj
        enclosing.add(id(obj))
        entries = kind.entries(obj)
        if type(obj) is FunctionType:
            entries["__globals__"] = obj.__globals__
        restored = {key: restore(value) for key, value in entries.items()}
        enclosing.remove(id(obj))
        if all(restored[key] is value for key, value in entries.items()):
            return obj
        return CellType(*restored.values()) if kind is CELLS else kind.make(type(obj), kind.extra(obj), restored)

    original: T = restore(function)
    return original


def stand_ins_in(value: object, captures: Captures) -> Iterator[object]:
    """What `value` is or holds that only the traced code can have made or been given: traced arrays, and copies."""
    seen, stack = set[int](), [value]
    while stack:
        if id(obj := stack.pop()) in seen:
            continue
        seen.add(id(obj))
        node = captures.reached.get(id(obj))
        if isinstance(obj, Tracer) or captures.is_made_here(obj) or (node and obj is not node.place.obj):
            yield obj
        if not node and (kind := any_kind_of(obj)) and kind not in (CLASSES, MODULES):
            stack += kind.peek(obj).values()


def has_stand_ins(value: object, captures: Captures) -> bool:
    """Whether `stand_ins_in` finds any."""
    return any(True for _ in stand_ins_in(value, captures))


def as_key(obj: object, captures: Captures) -> object:
    """`obj` as the plain function would have it, for a table that outlives the trace. That then holds for it alone."""
    if isinstance(obj, Tracer) and obj.form != "array":
        value = obj.value("a key", is_discrete=True, as_int=True)
        return value.item() if obj.form == "python" else value[()]
    return tuple(as_key(x, captures) for x in obj) if type(obj) is tuple else with_originals(obj, captures)
