"""A function's compiled traces. Importing this loads LLVM, so it waits for the first compilation."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fusetrace.ir.foreign.generator_states import StateMemory
from fusetrace.ir.forking import postponing_forks
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import Array
from fusetrace.ir.varying import describe_conditions, fit, symbols_in
from fusetrace.runtime.calls import CallMapping, CallPlan, Dispatch
from fusetrace.runtime.executable import Executable
from fusetrace.runtime.native.guards import FIRST_ROW, Guard
from fusetrace.runtime.support import NO_FIT
from fusetrace.tracer.results import Traced

_MOST_TRACES = 512  # kept for each function
_MOST_SHAPES = 64  # those of shapeless traces that go straight to native code


class Plans(Dispatch):
    """Compiles traces, and remembers what each of their guards means.

    A shapeless trace checks its sizes in Python, and then adds a native plan for those very sizes.
    """

    no_fit = NO_FIT  # for callers that must not import the back end

    def __init__(self, miss: Callable[..., Any]) -> None:
        super().__init__(miss)
        self._traces: list[tuple[CallPlan, list[str]]] = []  # the newest first
        self._shapes: list[CallPlan] = []

    def compile(self, traced: Traced, device: str) -> CallPlan:
        """Add a trace."""
        plan = self._on_gpu(traced) if device == "cuda" else self._on_cpu(traced)
        reason = "the arguments now share memory"
        if traced.conditions is not None:
            symbols = symbols_in(x.shape for x in traced.graph.params)
            shapes = ", ".join(str(x.type) for x in traced.graph.params if x.shape)
            reason = f"the sizes no longer fit {shapes}{describe_conditions(symbols, traced.conditions)}"
        self._traces = [(plan, [*traced.guards.reasons, reason]), *self._traces[: _MOST_TRACES - 1]]
        self._update()
        return plan

    def _on_cpu(self, traced: Traced) -> CallPlan:
        executable = Executable(optimize(traced.graph), traced.written)
        if executable.handed:
            traced.finish.collect = executable.collect
        mapping = _mapping(traced)
        states = [n for n, leaf in enumerate(traced.leaves) if isinstance(getattr(leaf.obj, "base", None), StateMemory)]
        if traced.conditions is None:
            return _plan(executable, mapping, states)
        return CallPlan(executable, mapping, _Shapeless(executable, mapping, traced.conditions, self, states))

    def _on_gpu(self, traced: Traced) -> CallPlan:
        with postponing_forks:
            from fusetrace.runtime.cuda.executable import CudaExecutable

        executable = CudaExecutable(
            optimize(traced.graph), traced.written, traced.conditions or (), traced.scalar_results
        )
        return CallPlan(executable, replace(_mapping(traced), scalar_results=frozenset()), executable)

    def add_shape(self, plan: CallPlan) -> None:
        """Add a plan for one set of sizes."""
        self._shapes = [plan, *self._shapes[: _MOST_SHAPES - 1]]
        self._update()

    def _update(self) -> None:
        self.use([*self._shapes, *[plan for plan, _ in self._traces]])

    def why_none_fits(self) -> str | None:
        """What the trace that came closest failed on."""
        closest = max(self._traces, key=lambda trace: trace[0].failed_row, default=None)
        return closest[1][closest[0].failed_row] if closest else None


class _Shapeless:
    """Runs a shapeless trace on its leaves, if their sizes fit."""

    def __init__(
        self,
        executable: Executable,
        mapping: CallMapping,
        conditions: Sequence[Size],
        plans: Plans,
        states: Sequence[int],
    ) -> None:
        self.executable, self.mapping, self.conditions, self.states = executable, mapping, conditions, states
        self.plans = weakref.ref(plans)  # so that dropping a function frees its code at once

    def __call__(self, *leaves: Any) -> Any:
        sizes = [size for x in self.executable.inputs for size in x.shape]
        values = fit(sizes, [size for leaf in leaves for size in np.shape(leaf)], self.conditions)
        if values is None:
            return NO_FIT
        executable = self.executable.at(values)
        types = dict(zip(self.mapping.leaves, executable.inputs))
        guards = [
            Guard("array", g.source, types[g.source]) if g.kind == "rank" and g.source in types else g
            for g in self.mapping.guards
        ]
        plan = _plan(executable, replace(self.mapping, guards=guards), self.states)
        results = plan.run(*leaves)
        if results is not NO_FIT and (plans := self.plans()):
            plans.add_shape(plan)
        return results


def _plan(executable: Executable, mapping: CallMapping, states: Sequence[int]) -> CallPlan:
    """`states` are the leaves that belong to NumPy's generators. A call holds their locks, as NumPy would."""
    plan = CallPlan(executable, mapping)
    if not states:
        return plan

    def run(*leaves: Array) -> object:
        with contextlib.ExitStack() as held:
            for lock in sorted({cast(StateMemory, leaves[n].base).lock for n in states}, key=id):
                held.enter_context(lock)
            return plan.run(*leaves)

    return CallPlan(executable, mapping, run)


def _mapping(traced: Traced) -> CallMapping:
    return CallMapping(
        [Guard(*row) for row in traced.guards.rows[FIRST_ROW:]],
        [leaf.register for leaf in traced.leaves],
        frozenset(n for n, leaf in enumerate(traced.leaves) if not isinstance(leaf.obj, np.ndarray)),
        traced.scalar_results,
        None if traced.finish.is_trivial and not traced.exposed else traced.finish,
        traced.exposed,
    )
