"""NumPy, written with the primitives. Importing this package registers all of it.

The modules here make a traced array behave as an ndarray: its operators, ufuncs, indexing and methods.
"""

from fusetrace.tracer.numpy import counts, functions, indexing, methods, selections, special, ufuncs

__all__ = ["counts", "functions", "indexing", "methods", "selections", "special", "ufuncs"]
