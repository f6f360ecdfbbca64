"""Switches that are environment variables."""

import os


def is_set(variable: str) -> bool:
    """Whether it has a value other than 0."""
    return os.environ.get(variable, "0") not in ("", "0")
