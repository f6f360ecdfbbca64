"""Keeps the child of a fork from waiting for a lock that another thread held.

Only the forking thread lives on in the child, so nobody would ever release such a lock. Every stage takes its locks
from here.
"""

import os
import threading
from collections.abc import Callable
from typing import Generic, Self, TypeVar, overload

Owner = TypeVar("Owner")
T = TypeVar("T")

_CAN_FORK = hasattr(os, "register_at_fork")
_locks: list["threading.RLock"] = []
_held_for_fork: list["threading.RLock"] = []


def hold_across_fork(lock: "threading.RLock") -> "threading.RLock":
    """`lock`, which a fork now waits for. None of the user's code may run under it: that might wait for the fork.

    A fork takes these locks in the order in which they were given here, so all other code must nest them that way.
    """
    _locks.append(lock)
    return lock


# Python's lock on a module that is being imported is not repaired in a child. Neither is Numba's compiler lock, nor
# those under which `sysconfig` and `tempfile` set themselves up on their first use.
postponing_forks = hold_across_fork(threading.RLock())


def _acquire_all() -> None:
    for lock in _locks:  # which may grow while an import is waited for
        lock.acquire()
        _held_for_fork.append(lock)


def _release_all() -> None:
    held = _held_for_fork[::-1]
    _held_for_fork.clear()
    for lock in held:
        lock.release()


def releasing_on_ctrl_c(body: Callable[[], T], *own: "threading.RLock") -> T:
    """Run `body`. If it is interrupted, release `own` and these locks, unless this thread held them before.

    From Python 3.14, Ctrl-C can land between the taking of a lock and the start of its `with` block.
    """
    held = [lock for lock in (*_locks, *own) if _is_held(lock)]
    try:
        return body()
    except KeyboardInterrupt:
        for lock in (*_locks, *own):
            while lock not in held and _is_held(lock):
                lock.release()
        raise


def _is_held(lock: "threading.RLock") -> bool:
    return bool(lock._is_owned())  # type: ignore[attr-defined]  # which `threading.Condition` relies on too


def after_fork(repair: Callable[[], None]) -> None:
    """Call `repair` in the child of every fork."""
    if _CAN_FORK:
        os.register_at_fork(after_in_child=repair)


if _CAN_FORK:
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)


class cached_property(Generic[Owner, T]):
    """`functools.cached_property` as it is from Python 3.12. In 3.11 that holds one lock for all instances."""

    def __init__(self, compute: Callable[[Owner], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: Owner, owner: type | None = None) -> T: ...
    def __get__(self, instance: Owner | None, owner: type | None = None) -> T | Self:
        if instance is None:
            return self
        value: T = vars(instance).setdefault(self.compute.__name__, self.compute(instance))
        return value
