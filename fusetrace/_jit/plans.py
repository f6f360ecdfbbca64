"""A function's compiled traces. Importing this loads LLVM, so it waits for the first compilation."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fusetrace._jit.nans import NanCheck, arguments_of
from fusetrace.ir.errors import NanError
from fusetrace.ir.foreign.generator_states import StateMemory
from fusetrace.ir.forking import postponing_forks
from fusetrace.ir.nan_search import has_nan
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.types import Array
from fusetrace.ir.varying import describe_conditions, symbols_in
from fusetrace.runtime.calls import CallMapping, CallPlan, Dispatch
from fusetrace.runtime.cuda.arrays import DeviceView, on_host
from fusetrace.runtime.executable import Executable
from fusetrace.runtime.native.guards import FIRST_ROW, Guard
from fusetrace.runtime.support import NO_FIT
from fusetrace.tracer.results import Traced

_MOST_TRACES = 512  # kept for each function


class Plans(Dispatch):
    """Compiles traces, and remembers what each of their guards means."""

    no_fit = NO_FIT  # for callers that must not import the back end

    def __init__(self, miss: Callable[..., Any], checks_nans: bool = False) -> None:
        super().__init__(miss)
        self._checks_nans = checks_nans
        self._traces: list[tuple[CallPlan, list[str]]] = []  # the newest first

    def compile(self, traced: Traced, device: str) -> CallPlan:
        """Add a trace."""
        plan = self._on_gpu(traced) if device == "cuda" else self._on_cpu(traced)
        if self._checks_nans:
            plan = _checking_nans(plan, traced)
        reason = "the arguments now share memory"
        if traced.conditions is not None:
            symbols = symbols_in(x.shape for x in traced.graph.params)
            shapes = ", ".join(str(x.type) for x in traced.graph.params if x.shape)
            reason = f"the sizes no longer fit {shapes}{describe_conditions(symbols, traced.conditions)}"
        self._traces = [(plan, [*traced.guards.reasons, reason]), *self._traces[: _MOST_TRACES - 1]]
        self.use([plan for plan, _ in self._traces])
        return plan

    def _on_cpu(self, traced: Traced) -> CallPlan:
        executable = Executable(optimize(traced.graph), traced.written)
        if executable.handed:
            traced.finish.collect = executable.collect
        states = [n for n, leaf in enumerate(traced.leaves) if isinstance(getattr(leaf.obj, "base", None), StateMemory)]
        return _plan(executable, mapping_of(traced), states)

    def _on_gpu(self, traced: Traced) -> CallPlan:
        with postponing_forks:
            from fusetrace.runtime.cuda.executable import CudaExecutable

        executable = CudaExecutable(
            optimize(traced.graph), traced.written, traced.conditions or (), traced.scalar_results
        )
        return CallPlan(executable, replace(mapping_of(traced), scalar_results=frozenset()), executable)

    def why_none_fits(self) -> str | None:
        """What the trace that came closest failed on."""
        closest = max(self._traces, key=lambda trace: trace[0].failed_row, default=None)
        return closest[1][closest[0].failed_row] if closest else None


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


def _checking_nans(plan: CallPlan, traced: Traced) -> CallPlan:
    """`plan`, but a call that makes a NaN puts back what it has written on the host, and raises."""
    nans, collect = NanCheck(traced), traced.finish.collect or tuple
    traced.finish.collect = None  # the check needs the arrays earlier

    def run(*leaves: Array) -> object:
        before = [np.array(on_host(x)) if n in nans.written else x for n, x in enumerate(leaves)]
        if (results := plan.run(*leaves)) is NO_FIT:
            return results
        results = tuple(collect(results))
        outputs = [np.asarray(on_host(x)) for x in (*results, *[leaves[n] for n in nans.written])]
        try:
            if any(map(has_nan, outputs)):
                nans.check(arguments_of(nans.graph, before), outputs)
        except NanError:
            for n in nans.written:
                if not isinstance(leaves[n], DeviceView):
                    np.copyto(leaves[n], before[n])
            raise
        return results

    return CallPlan(plan.executable, plan.mapping, run)


def mapping_of(traced: Traced) -> CallMapping:
    """What the runtime needs to know of a trace."""
    return CallMapping(
        [Guard(*row) for row in traced.guards.rows[FIRST_ROW:]],
        [leaf.register for leaf in traced.leaves],
        frozenset(n for n, leaf in enumerate(traced.leaves) if not isinstance(leaf.obj, np.ndarray)),
        traced.scalar_results,
        None if traced.finish.is_trivial and not traced.exposed else traced.finish,
        traced.exposed,
        traced.conditions,
    )
