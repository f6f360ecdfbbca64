"""The primitives, by family. Importing this package registers all but `convolve`, which is made of these."""

from fusetrace.ir.ops import (
    checks,
    compaction,
    complex_parts,
    contraction,
    elementwise,
    indexing,
    movement,
    random,
    reduction,
    sizing,
    sorting,
    sparse,
    windows,
)

__all__ = [
    "checks",
    "compaction",
    "complex_parts",
    "contraction",
    "elementwise",
    "indexing",
    "movement",
    "random",
    "reduction",
    "sizing",
    "sorting",
    "sparse",
    "windows",
]
