"""The functions that make, reshape, join and edit arrays."""

from fusetrace.tracer.numpy.functions.arrays import (
    bits,
    editing,
    grids,
    joining,
    making,
    sequences,
    shapes,
    short_forms,
    values,
)

__all__ = ["bits", "editing", "grids", "joining", "making", "sequences", "shapes", "short_forms", "values"]
