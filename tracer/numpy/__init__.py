"""NumPy's functions, written with the primitives. Importing this package registers all of them."""

from fusetrace.tracer.numpy import (
    aliases,
    counts,
    editing,
    einsum,
    indexing,
    joining,
    making,
    methods,
    products,
    reductions,
    sequences,
    shapes,
    ufuncs,
    values,
)

__all__ = [
    "aliases",
    "counts",
    "editing",
    "einsum",
    "indexing",
    "joining",
    "making",
    "methods",
    "products",
    "reductions",
    "sequences",
    "shapes",
    "ufuncs",
    "values",
]
