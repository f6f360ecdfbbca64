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

from fusetrace import tree
from fusetrace._jit import CacheInfo, jit, set_num_threads
from fusetrace._lower import Lowered, lower
from fusetrace.ir.errors import Error, TracingError

__version__ = "0.1.0"
__all__ = ["CacheInfo", "Error", "Lowered", "TracingError", "jit", "lower", "set_num_threads", "tree"]
