"""`lower`: every stage of the compiler for one call, without running it."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fusetrace._jit import trace
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.graph import Graph
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.printer import format_graph

if TYPE_CHECKING:
    from fusetrace.codegen.stages import Stages


class Lowered:
    """What `lower` returns. Each stage is worked out when it is first asked for. `str()` is the traced IR."""

    def __init__(self, graph: Graph, written: Sequence[int]) -> None:
        self._traced, self._written = graph, written

    @functools.cached_property
    def _optimized(self) -> Graph:
        return optimize(self._traced)

    @functools.cached_property
    def _stages(self) -> "Stages":
        from fusetrace.codegen.stages import Stages  # which loads LLVM

        return Stages(self._optimized, self._written)

    def dump(self, stage: str = "traced") -> str:
        """The program as text, at the stage "traced", "optimized", "loops", "llvm" or "asm"."""
        stages: dict[str, Callable[[], str]] = {
            "traced": lambda: format_graph(self._traced),
            "optimized": lambda: format_graph(self._optimized),
            "loops": lambda: self._stages.loops(),
            "llvm": lambda: self._stages.emitted.text,
            "asm": lambda: self._stages.assembly(),
        }
        if stage not in stages:
            raise InvalidValueError(f"unknown stage {stage!r}: the stages are {', '.join(map(repr, stages))}")
        return stages[stage]()

    @property
    def num_kernels(self) -> int:
        """How many fused kernels the program runs."""
        return len(self._stages.program.kernels)

    @property
    def peak_bytes(self) -> int:
        """The memory that the program plans for besides its arguments and results, on one thread.

        A size that varies counts as 1024.
        """
        from fusetrace.codegen.costs import estimate

        program = self._stages.program
        return estimate(program.arena_bytes) + max(map(estimate, program.scratch_needs))

    def __str__(self) -> str:
        return self.dump()


def lower(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Lowered:
    """Trace `fun(*args, **kwargs)` in order to look at it. `fun` may be jitted or not; no array changes.

    >>> import numpy as np
    >>> lower(lambda x: np.exp(x - x.max()).sum(), np.ones(100_000)).num_kernels
    2
    """
    traced = trace(fun, args, kwargs)
    return Lowered(traced.graph, traced.written)
