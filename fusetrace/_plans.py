"""A function's compiled traces. Importing this loads LLVM, so it waits for the first compilation."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusetrace.ir.passes.optimize import optimize
from fusetrace.runtime.calls import CallPlan, Dispatch, Signature
from fusetrace.runtime.executable import Executable
from fusetrace.runtime.guards import FIRST_ROW, Guard
from fusetrace.runtime.support import NO_FIT
from fusetrace.tracer.function import Traced

_MOST_TRACES = 512  # kept for each function


class Plans(Dispatch):
    """Compiles traces, and remembers what each of their guards means."""

    def __init__(self, miss: Callable[..., Any]) -> None:
        super().__init__(miss)
        self._reasons: weakref.WeakKeyDictionary[CallPlan, list[str]] = weakref.WeakKeyDictionary()

    def compile(self, traced: Traced) -> CallPlan:
        """Add a trace."""
        plan = CallPlan(Executable(optimize(traced.graph), traced.written), _signature(traced))
        self._reasons[plan] = [*traced.guards.reasons, "the arguments now share memory"]
        self.add(plan, _MOST_TRACES)
        return plan

    def result(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """What the call returns, alone in a list, or nothing if no trace fits."""
        result = self.attempt(args, kwargs)
        return [] if result is NO_FIT else [result]

    def why_none_fits(self) -> str | None:
        """What the trace that came closest failed on."""
        plan = max(self.plans, key=lambda plan: plan.failed_row, default=None)
        return self._reasons[plan][plan.failed_row] if plan else None


def _signature(traced: Traced) -> Signature:
    return Signature(
        [Guard(*row) for row in traced.guards.rows[FIRST_ROW:]],
        [leaf.register for leaf in traced.leaves],
        frozenset(n for n, leaf in enumerate(traced.leaves) if not isinstance(leaf.obj, np.ndarray)),
        traced.scalar_results,
        None if traced.finish.is_trivial and not traced.exposed else traced.finish,
        traced.exposed,
    )
