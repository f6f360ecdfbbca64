"""A compiler for plain NumPy code.

    import numpy as np
    import fusetrace as ft

    @ft.jit
    def softmax(x):
        e = np.exp(x - x.max(axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

The names in `__all__` are the public interface. The packages `ir`, `tracer`, `codegen` and `runtime`
are the compiler's stages, and are internal.
"""

from fusetrace import _migration_hints, _moved, random, tree
from fusetrace._export.functions import ImportedFunction, export_function, exporter, import_function
from fusetrace._export.libraries import compile_library
from fusetrace._export.loaded import LoadedLibrary, load_library
from fusetrace._export.spec import Spec
from fusetrace._foreign.opaque import callback, kernel, to_numba
from fusetrace._inspect.lowered import Lowered, export_to_dot, lower
from fusetrace._inspect.profiling import Profile, profile
from fusetrace._jit.devices import DeviceArray, device_put
from fusetrace._jit.jitted import CacheInfo, jit, set_num_threads
from fusetrace._jit.modes import debug_nans, disable_jit
from fusetrace._transforms.control import cond, fori_loop, scan, while_loop
from fusetrace._transforms.custom import checkpoint, custom_function, custom_vjp
from fusetrace._transforms.derivatives import (
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    pullback,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
)
from fusetrace.ir.errors import Error, TracingError

__version__ = "0.1.0"
__all__ = [
    "CacheInfo",
    "DeviceArray",
    "Error",
    "ImportedFunction",
    "LoadedLibrary",
    "Lowered",
    "Profile",
    "Spec",
    "TracingError",
    "callback",
    "checkpoint",
    "compile_library",
    "cond",
    "custom_function",
    "custom_vjp",
    "debug_nans",
    "device_put",
    "disable_jit",
    "export_function",
    "export_to_dot",
    "exporter",
    "fori_loop",
    "grad",
    "hessian",
    "import_function",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "kernel",
    "load_library",
    "lower",
    "profile",
    "pullback",
    "random",
    "scan",
    "set_num_threads",
    "stop_gradient",
    "to_numba",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

_migration_hints.explain_missing_names(__name__)
_moved.forward_old_names()
