"""The changes that tracing makes to the whole process, and the one mechanism that undoes them.

Tracing gives the `numpy` module another class, replaces attributes of the user's classes, pauses the garbage
collector and sets a debugger's hook. Each change belongs to a scope, and is undone however that ends: by returning, by
an error, by Ctrl-C, or by a fork that leaves the scope's thread behind.

Ctrl-C can strike between any two calls, including those of a `with` statement or a `finally` block. So:

- a scope is a function, `scoped`, which tries its clean-up twice;
- a change registers its undo before it is made;
- an undo does no harm if the change was never made, or is undone already.
"""

import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from types import FrameType, ModuleType, TracebackType
from typing import TypeVar, cast

from fusetrace.ir.forking import after_fork, hold_across_fork

T = TypeVar("T")

ABSENT = object()  # the original of an attribute that the class itself did not have
_lock = hold_across_fork(threading.RLock())


class _Scope:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.undos: list[Callable[[], object]] = []

    def close(self) -> None:
        while self.undos:
            self.undos[-1]()
            self.undos.pop()
        _open_scopes.pop(self, None)


_open_scopes: dict[_Scope, None] = {}  # of all threads, the oldest first


def scoped(body: Callable[[], T]) -> T:
    """Run `body`, and then undo the changes that it registered."""
    scope = _Scope()
    try:
        try:
            _open_scopes[scope] = None
            return body()
        finally:
            scope.close()
    finally:
        scope.close()


def on_exit(undo: Callable[[], object]) -> None:
    """Call `undo` when this thread's innermost scope ends. After a fork, another thread may call it."""
    thread = threading.get_ident()
    next(scope for scope in reversed(list(_open_scopes)) if scope.thread == thread).undos.append(undo)


def _close_orphans() -> None:
    for scope in reversed(list(_open_scopes)):
        if scope.thread != threading.get_ident():
            scope.close()


after_fork(_close_orphans)


class Switch:
    """A change that stays on while any scope, of any thread, holds it."""

    def __init__(self, turn_on: Callable[[], object], turn_off: Callable[[], object]) -> None:
        self._turn_on, self._turn_off = turn_on, turn_off
        self._holders: set[object] = set()

    def hold(self) -> None:
        """Keep it on until the innermost scope ends."""
        holder = object()
        on_exit(functools.partial(self._release, holder))
        with _lock:
            self._holders.add(holder)
            self._turn_on()

    def _release(self, holder: object) -> None:
        with _lock:
            if self._holders == {holder}:
                self._turn_off()
            self._holders.discard(holder)


def class_switch(modules: Sequence[ModuleType], cls: type[ModuleType]) -> Switch:
    """The switch that makes `modules` instances of `cls`, which then sees each read of their attributes."""

    def set_class(new: type[ModuleType]) -> None:
        for module in modules:
            module.__class__ = new

    return Switch(lambda: set_class(cls), lambda: set_class(ModuleType))


_collector_paused = Switch(gc.disable, gc.enable)


def pause_collector() -> None:
    """A long trace makes millions of lasting objects, which the garbage collector would go through again and again."""
    if gc.isenabled():
        _collector_paused.hold()


def watch_line(frame: FrameType, on_error: Callable[[BaseException, TracebackType], None]) -> None:
    """If the line that `frame` is running raises, call `on_error` before any handler of that frame runs.

    This takes the thread's `sys.settrace` hook, which must be free, until the line ends.
    """

    def on_event(frame: FrameType, event: str, raised: tuple[type, BaseException, TracebackType]) -> None:
        sys.settrace(None)
        frame.f_trace = None
        if event == "exception":
            on_error(*raised[1:])

    on_exit(_remove_hook)
    frame.f_trace = on_event
    sys.settrace(_ignore_calls)  # without a hook for the thread, Python does not call a frame's own


def _ignore_calls(*_: object) -> None:
    return None


def _remove_hook() -> None:
    if sys.gettrace() is _ignore_calls:
        sys.settrace(None)


_viewers = threading.local()


def _viewer() -> Hashable:
    """Who is reading a class: a thread, or some code of it for which `hide_overrides` has been called."""
    return vars(_viewers).get("hidden") or threading.get_ident()


def hide_overrides() -> None:
    """Until the innermost scope ends, show this thread the classes as other threads see them."""
    own = vars(_viewers)
    on_exit(functools.partial(own.update, hidden=own.get("hidden")))
    own["hidden"] = object()


class Override:
    """A class attribute that is another object for some threads."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name, self.original = owner, name, vars(owner).get(name, ABSENT)
        self.by_thread: dict[Hashable, object] = {}

    @staticmethod
    def install(owner: type, name: str, value: object) -> Callable[[], None]:
        """Make `owner.name` be `value` for this thread. That ends with the scope, or when the result is called."""
        thread = _viewer()
        with _lock:
            override = vars(owner).get(name)
            if not isinstance(override, Override):
                override = (_DataOverride if inspect.isdatadescriptor(override) else Override)(owner, name)
            withdraw = functools.partial(override._withdraw, thread)
            on_exit(withdraw)
            override.by_thread[thread] = value
            type.__setattr__(owner, name, override)
            return withdraw

    def _withdraw(self, thread: Hashable) -> None:
        with _lock:
            # An assignment to the attribute, by any thread, has replaced this object, and is not to be lost.
            if self.by_thread.keys() == {thread} and vars(self.owner).get(self.name) is self:
                if self.original is ABSENT:
                    type.__delattr__(self.owner, self.name)
                else:
                    type.__setattr__(self.owner, self.name, self.original)
            self.by_thread.pop(thread, None)

    def chosen(self) -> object:
        """The attribute, as this thread sees it."""
        return self.by_thread.get(_viewer(), self.original)

    def __call__(self, *args: object) -> object:
        """Python calls the `__get__` of a class without binding it first."""
        return cast(Callable[..., object], self.chosen())(*args)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        value = self.chosen()
        if value is ABSENT:
            return getattr(super(self.owner, owner if instance is None else instance), self.name)
        bind = getattr(type(value), "__get__", None)
        return bind(value, instance, owner) if bind else value


class _DataOverride(Override):
    """Of a property, or another descriptor that takes assignments and comes before the instance's own attributes."""

    def __set__(self, instance: object, value: object) -> None:
        descriptor = self.chosen()
        type(descriptor).__set__(descriptor, instance, value)  # type: ignore[attr-defined]

    def __delete__(self, instance: object) -> None:
        descriptor = self.chosen()
        type(descriptor).__delete__(descriptor, instance)  # type: ignore[attr-defined]
