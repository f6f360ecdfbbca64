"""From a NumPy function to a graph. Internal: nothing here is a stable interface."""

from fusetrace.tracer import numpy  # gives traced arrays their operators and methods

__all__ = ["numpy"]
