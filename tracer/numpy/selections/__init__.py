"""`x[m]` for a mask that depends on data, whose length is never needed.

The selection keeps all of `x` and the mask. Elementwise work is done on every element, and the mask is
applied where the result is assigned or reduced.
"""

from fusetrace.tracer.numpy.selections import functions, indexing

__all__ = ["functions", "indexing"]
