"""The outermost trace, and the way into its walk for functions that are met in the middle of it."""

import functools
from typing import TypeVar

from fusetrace.tracer.capture.guards import Guards
from fusetrace.tracer.capture.inputs import Inputs
from fusetrace.tracer.capture.lessons import Lessons
from fusetrace.tracer.capture.reads import Reads
from fusetrace.tracer.capture.walk import is_users_function
from fusetrace.tracer.trace import Settings, Storage, Trace, active, current

T = TypeVar("T")


class CallTrace(Trace):
    """The outermost trace, whose parameters are the arrays that a Python call reaches."""

    def __init__(
        self, args: tuple[object, ...], kwargs: dict[str, object], settings: Settings, lessons: Lessons, may_skip: bool
    ) -> None:
        super().__init__(settings)
        self.guards = Guards(args, kwargs)
        self.inputs = Inputs(self, self.guards, settings.is_interpreted)
        self.captures = Reads(self.inputs, lessons, may_skip)
        self.logs: set[str] = set()  # the names that have been taken for those of logs
        self.own: dict[int, object] = {}  # by id, the modules and optimizers that are known to be made by this trace

    def numpy_submodule(self, module: object) -> object:
        return module if self.captures.is_walking else self.captures.numpy_submodule(module)

    def note_read(self, instance: object, attribute: str) -> None:
        if not self.captures.is_walking and (node := self.captures.reached.get(id(instance))):
            self.captures.unread.note_read(node, attribute)

    def committed(self) -> dict[int, Storage]:
        paths = self.settings.committed
        return {n: x.tracer.storage for n, x in enumerate(self.inputs.all) if x.place.path in paths} if paths else {}

    def is_log(self, name: str) -> bool:
        return name in self.captures.tallies and self.is_unread(name)

    def is_unread(self, name: str) -> bool:
        """Whether no code reads a variable of this name. If some that is met later does, the trace starts again."""
        if is_unread := name not in self.captures.reads:
            self.logs.add(name)
        return is_unread


def current_captures() -> Reads:
    """The walk of the call that is being traced."""
    root = current().root
    assert isinstance(root, CallTrace)
    return root.captures


def captured(obj: T) -> T:
    """What the current trace should use in place of `obj`, whose arrays become hidden arguments."""
    return current_captures().capture(obj, name_of(obj))


def adopted(function: T) -> T:
    """`captured`, for a function of the user's, which may have come from where no walk goes: a library, say."""
    is_adopted = is_users_function(function) and active()
    return captured(function) if is_adopted else function


def name_of(function: object) -> str:
    """A name for any callable."""
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))
