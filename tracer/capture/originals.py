"""Keeps stand-ins out of what outlives the trace."""

from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

from fusetrace.ir.errors import TracingError
from fusetrace.tracer.array import Tracer, in_form
from fusetrace.tracer.capture.callables import CELLS, CLASSES, MODULES, any_kind_of
from fusetrace.tracer.capture.captures import Captures
from fusetrace.tracer.refusals.log import forgive
from fusetrace.tracer.trees.statics import ATOMS

T = TypeVar("T")

OBJECT_KEY = "<object>"


def with_originals(function: T, captures: Captures) -> T:
    """`function`, as one that reaches the caller's own objects. The trace then holds for those objects only."""
    enclosing = set[int]()  # the objects that are being restored, for a cycle to stop at

    def restore(obj: object) -> Any:
        if isinstance(obj, Tracer) or id(obj) in enclosing:
            return obj
        if node := captures.reached.get(id(obj)):
            captures.guards.test(
                node.place, "is", node.place.obj, "is another object, and a callback or a cache holds it"
            )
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
    return with_originals(with_plain_numbers(obj), captures)


def key_text(key: object) -> str:
    """How a path shows a key. The user's own `__repr__` is not run."""
    if type(key) is tuple:
        return f"({', '.join(map(key_text, key))})"
    return repr(key) if type(key) in ATOMS else OBJECT_KEY


def with_plain_numbers(obj: object) -> object:
    """`obj`, or a tuple or slice like it, with the values of its traced numbers as far as tracing can have them."""
    if type(obj) is slice:
        return slice(*map(with_plain_numbers, (obj.start, obj.stop, obj.step)))
    if type(obj) is tuple:
        return tuple(map(with_plain_numbers, obj))
    if not isinstance(obj, Tracer) or obj.form == "array":
        return obj
    try:
        value = obj.value("a library", as_int=True)
    except TracingError as error:
        forgive(error)
        return obj
    return in_form(value, obj.form)
