"""Tells the native entry point to send every call by way of Python, without loading it.

That is needed while a trace is open, since only Python knows if a call is part of it, and while any thread is within
`ft.disable_jit` or `ft.debug_nans`.
"""

import ctypes
import threading
from collections.abc import Hashable

from fusetrace.ir.forking import hold_across_fork

is_diverted = ctypes.c_int64(0)  # native code reads it through its address
_reasons: set[Hashable] = set()
_lock = hold_across_fork(threading.RLock())


def divert(reason: Hashable, holds: bool) -> None:
    """Add or remove a reason to divert calls. Doing either twice does no harm."""
    with _lock:
        (_reasons.add if holds else _reasons.discard)(reason)
        is_diverted.value = bool(_reasons)
