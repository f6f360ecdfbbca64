"""Methods of the ufuncs whose order matters, as loops of the program with one step for each term."""

from __future__ import annotations

import numpy as np

from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import cast, copied
from fusetrace.tracer.numpy.loops import scan
from fusetrace.tracer.numpy.typed import tnp


def running(ufunc: np.ufunc, start: Tracer, terms: Tracer, present: Tracer | None = None) -> tuple[Tracer, Tracer]:
    """Fold `terms` along their first axis from `start`, skipping those that are not `present`.

    Returns the final total, and the totals after each step.
    """

    def step(total: Tracer, term: list[Tracer]) -> tuple[Tracer, Tracer]:
        following = cast(ufunc(total, term[0]), total.dtype)
        following = following if present is None else tnp.where(term[1], following, total)[()]
        return following, following

    return scan(step, new(start.read()), [terms] if present is None else [terms, present], ufunc.__name__)


def apply_at(ufunc: np.ufunc, flat: Tracer, positions: Tracer, *operands: Tracer) -> Tracer:
    """A copy of `flat` after `ufunc` has been applied at each of `positions` in turn."""

    def step(array: Tracer, term: list[Tracer]) -> tuple[Tracer, None]:
        array[term[0]] = cast(ufunc(array[term[0]], *term[1:]), array.dtype)
        return array, None

    return scan(step, copied(flat), [positions, *operands], ufunc.__name__)[0]
