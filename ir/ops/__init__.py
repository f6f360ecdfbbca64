"""The primitives, by family. Importing this package registers all of them."""

from fusetrace.ir.ops import (
    checks,
    complex_parts,
    contraction,
    elementwise,
    indexing,
    movement,
    random,
    reduction,
    windows,
)

__all__ = [
    "checks",
    "complex_parts",
    "contraction",
    "elementwise",
    "indexing",
    "movement",
    "random",
    "reduction",
    "sorting",
    "windows",
]
