"""From a NumPy function to a graph. Internal: nothing here is a stable interface."""

from fusetrace.tracer import array_api, numpy  # gives traced arrays their operators and methods

__all__ = ["array_api", "numpy"]
