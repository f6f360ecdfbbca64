"""NumPy's functions, written with the primitives. Importing this package registers all of them."""

from fusetrace.tracer.numpy import (
    counts,
    einsum,
    indexing,
    joining,
    making,
    methods,
    products,
    reductions,
    shapes,
    ufuncs,
    values,
)

__all__ = [
    "counts",
    "einsum",
    "indexing",
    "joining",
    "making",
    "methods",
    "products",
    "reductions",
    "shapes",
    "ufuncs",
    "values",
]
