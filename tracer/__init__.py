"""From a NumPy function to a graph. Internal: nothing here is a stable interface."""

from fusetrace.tracer import array_api, numpy  # give traced arrays their operators and methods
from fusetrace.tracer.transforms import applying

__all__ = ["applying", "array_api", "numpy"]
