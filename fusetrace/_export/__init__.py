"""Functions that outlive their source: as exported files, and as compiled libraries."""
