"""More than a line for each operation: the calls that led to it, and the derivative that it is part of.

Finding the calls would slow every trace down, so only the traces that are to be looked at have these.
"""

from typing import Literal, NamedTuple

from fusetrace.ir.errors import Source

Mode = Literal["forward", "backward"]


class Caller(NamedTuple):
    """One of the user's functions, and the line that it was running."""

    function: str
    source: Source


class DetailedSource(Source):
    """It equals the plain `Source` of its line."""

    calls: tuple[Caller, ...] = ()  # from the outermost to the one that has this line
    mode: Mode | None = None  # of the derivative
    primal: str | None = None  # the primitive whose derivative it is, unless the user's own rule made it


def in_derivative(source: Source | None, mode: Mode, primal: str | None = None) -> Source | None:
    """`source`, for an operation that differentiating adds. One that has been marked before stays so."""
    if not isinstance(source, DetailedSource) or (source.mode and not primal):
        return source
    marked = DetailedSource(*source)
    marked.calls, marked.mode, marked.primal = source.calls, mode, source.primal or primal
    return marked
