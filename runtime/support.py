"""The runtime's own native code, compiled once for each machine and loaded once in each process."""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace.codegen import target
from fusetrace.codegen.llvm import machine
from fusetrace.codegen.llvm.abi import RUN_TABLE
from fusetrace.codegen.llvm.builder import Module
from fusetrace.ir.forking import after_fork
from fusetrace.runtime import activity, cache
from fusetrace.runtime.loader import LoadedCode
from fusetrace.runtime.native import quota
from fusetrace.runtime.native.cpython import NUMPY_API, layout
from fusetrace.runtime.native.entry import ENTRY, STATE, TRY_PLANS, State, define_entry
from fusetrace.runtime.native.free_list import HANDLER, define_free_list
from fusetrace.runtime.native.guards import define_guards
from fusetrace.runtime.native.pool import MOST_THREADS, RESET_POOL, define_pool
from fusetrace.runtime.native.sizing import define_sizing

NO_FIT = object()  # what a plan gives for a call that it cannot serve
_METH_VARARGS_AND_KEYWORDS, _METH_FASTCALL = 0x3, 0x80
_NO_KEYWORDS: dict[str, object] = {}
_HANDLER_NAME = b"mem_handler"  # as NumPy wants it. A capsule does not copy its name, so it must last
_loaded: dict[None, "Support"] = {}  # a dict, since `setdefault` is atomic


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


def _python_api(name: str, result: type | None, *params: type) -> Callable[..., Any]:
    """A function of CPython's C API. The types are ours alone, and so are not set on the shared `ctypes.pythonapi`."""
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


_new_function = _python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_new_capsule = _python_api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
_capsule_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_keep_forever = _python_api("Py_IncRef", None, ctypes.py_object)


class Support:
    """The entry point, pool and free list. They stay loaded, since workers and results outlive the interpreter."""

    def __init__(self) -> None:
        exports = [ENTRY, TRY_PLANS, STATE, HANDLER, RUN_TABLE, RESET_POOL, quota.CPU_QUOTA]
        self.code = LoadedCode([_object_code()], exports, _numpy_functions())
        self._entries = (
            _MethodDef(b"call", self.code[ENTRY], _METH_VARARGS_AND_KEYWORDS, None),
            _MethodDef(b"attempt", self.code[TRY_PLANS], _METH_FASTCALL, None),
        )
        self._handler = _new_capsule(self.code[HANDLER], _HANDLER_NAME, None)
        self._is_diverted = activity.is_diverted

        self.state = (ctypes.c_int64 * State.SIZE).from_address(self.code[STATE])
        self.state[State.MEMORY_HANDLER] = id(self._handler)
        self.state[State.NDARRAY] = id(np.ndarray)
        self.state[State.NO_FIT] = id(NO_FIT)
        self.state[State.NO_KEYWORDS] = id(_NO_KEYWORDS)
        self.state[State.THREADS] = _default_threads(self.code)
        self.state[State.IS_DIVERTED] = ctypes.addressof(self._is_diverted)

        self._start()
        after_fork(self._start)
        _keep_forever((self, _HANDLER_NAME, _NO_KEYWORDS))

    def _start(self) -> None:
        """Begin with no workers, as the child of a fork must."""
        ctypes.PYFUNCTYPE(None)(self.code[RESET_POOL])()
        self.state[State.MAIN_THREAD] = threading.main_thread().ident or 0

    def entry_points(self, owner: tuple[object, ...]) -> list[Callable[..., Any]]:
        """The built-in functions that run `ENTRY` and `TRY_PLANS` for `owner`."""
        return [_new_function(ctypes.addressof(entry), owner, None) for entry in self._entries]


def support() -> Support:
    """The process's one `Support`. If two threads race to make it, one is kept."""
    return _loaded.get(None) or _loaded.setdefault(None, Support())


def num_threads() -> int:
    """The threads that may be used now."""
    return int(support().state[State.THREADS])


def set_num_threads(count: int) -> None:
    """Let compiled programs use up to `count` threads from now on."""
    support().state[State.THREADS] = min(count, MOST_THREADS)


def default_threads() -> int:
    """The threads to use unless the program says otherwise."""
    return _default_threads(support().code)


def _default_threads(code: LoadedCode) -> int:
    text = os.environ.get("FUSETRACE_NUM_THREADS", "").strip()
    if text.isdecimal() and int(text) > 0:
        return min(int(text), MOST_THREADS)
    if text:
        warnings.warn(f"FUSETRACE_NUM_THREADS={text!r} is not a positive integer, and is ignored", stacklevel=2)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpu_quota = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(code[quota.CPU_QUOTA])
    return min(usable, int(cpu_quota(quota.ROOT.encode())), MOST_THREADS)


def _object_code() -> bytes:
    host = target.host()
    name = cache.key("support", host, layout())
    if (code := cache.read(name)) is None:
        module = Module()
        define_pool(module, host)
        quota.define_cpu_quota(module)
        define_free_list(module)
        define_guards(module)
        define_sizing(module)
        define_entry(module)
        cache.write(name, code := machine.object_code(str(module), host))
    return code


def _numpy_functions() -> dict[str, int]:
    """The addresses of the functions of NumPy's C API that native code calls. NumPy exports them only in a table."""
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    address = _capsule_pointer(capsule, None)
    return {name: ctypes.c_uint64.from_address(address + 8 * n).value for name, n in NUMPY_API.items()}
