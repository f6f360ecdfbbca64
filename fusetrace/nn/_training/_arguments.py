"""Checks the arguments of training before any time is spent on it."""

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.tracer.sources import user_source


def require(holds: object, message: str) -> None:
    """Raise a `ValueError` at the user's line, unless `holds`."""
    if not holds:
        raise InvalidValueError(message, user_source())


def require_type(holds: object, message: str) -> None:
    """Raise a `TypeError` at the user's line, unless `holds`."""
    if not holds:
        raise InvalidTypeError(message, user_source())


def count(name: str, value: object, least: int = 1) -> int:
    """`value`, which must be a whole number from `least` up."""
    require_type(hasattr(value, "__index__"), f"{name} must be an int, not {value!r}")
    number: int = value.__index__()  # type: ignore[attr-defined]
    require(number >= least, f"{name} must be at least {least}, not {number}")
    return number
