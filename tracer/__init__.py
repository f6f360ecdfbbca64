"""From a NumPy function to a graph. Internal: nothing here is a stable interface."""

# Importing these registers NumPy's functions, and gives traced arrays their operators and methods.
from fusetrace.tracer.numpy import array_api, functions, indexing
from fusetrace.tracer.numpy.members import attributes, counts, methods
from fusetrace.tracer.numpy.ufuncs import special
from fusetrace.tracer.transforms import applying, vectorizing

attributes.withhold_extras()  # last, once the classes have all their members

__all__ = [
    "applying",
    "array_api",
    "attributes",
    "counts",
    "functions",
    "indexing",
    "methods",
    "special",
    "vectorizing",
]
