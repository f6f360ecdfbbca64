"""Checks the results of a call for NaN, and says in the user's terms where one came from."""

from collections.abc import Iterator, Sequence

import numpy as np

from fusetrace.ir.errors import NanError
from fusetrace.ir.graph import Graph, Op
from fusetrace.ir.nan_search import Fault, Search, has_nan
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.expand import inline_calls, lower_scales
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.printer import familiar_name
from fusetrace.ir.provenance import DetailedSource
from fusetrace.ir.types import Array
from fusetrace.ir.varying import sizes_in_call
from fusetrace.runtime.cuda.arrays import on_host
from fusetrace.tracer.results import Traced
from fusetrace.tracer.sources import user_source


def arguments_of(graph: Graph, leaves: Sequence[object]) -> list[Array]:
    """The leaves of a call as arrays on the host, for the interpreter."""
    return [np.asarray(on_host(leaf), param.dtype) for leaf, param in zip(leaves, graph.params)]


class NanCheck:
    """For the calls of one trace, whose arrays it does not keep alive."""

    def __init__(self, traced: Traced) -> None:
        self.graph, self.written = traced.graph, traced.written
        self.paths = [leaf.path for leaf in traced.leaves]

    def check(self, arguments: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Raise if a result holds a NaN, or a written argument has a new one. `arguments` are as before the call."""
        count = len(outputs) - len(self.written)
        for n, output in enumerate(outputs):
            position = self.written[n - count] if n >= count else None
            if has_nan(output) and (position is None or (np.isnan(output) & ~np.isnan(arguments[position])).any()):
                place = f"the result of {self.graph.name}" if position is None else f"`{self.paths[position]}` now"
                faults = (search.nan(n, unless=position) for search in self.searches(arguments))
                if fault := next(filter(None, faults), None):
                    raise NanError(f"{place} holds a NaN. {self.describe(fault, 'a NaN')}")
                unknown = "It is a constant, or does not arise when NumPy does the same operations."
                raise NanError(f"{place} holds a NaN. {unknown}", user_source())

    def explain(self, arguments: Sequence[Array]) -> str | None:
        """Where a result that is not finite comes from, if there is one."""
        for search in self.searches(arguments):
            for n in range(len(self.graph.outputs) - len(self.written)):
                if fault := search.nan(n):
                    return self.describe(fault, "a NaN")
                if not np.isfinite(search.outputs[n]).all() and (fault := search.infinity(search.graph.outputs[n])):
                    return self.describe(fault, "an infinity")
        return None

    def searches(self, arguments: Sequence[Array]) -> Iterator[Search]:
        """Runs of the call on NumPy: as it was written, where equal lines are still apart, and then as it compiled."""
        sizes = dict(sizes_in_call(self.graph, arguments))
        yield Search(lower_scales(remove_dead_code(inline_calls(self.graph))), arguments, sizes)
        yield Search(optimize(self.graph), arguments, sizes)

    def describe(self, fault: Fault, what: str, subject: str = "It") -> str:
        """Sentences on where `what` came from, with the user's calls as a traceback has them."""
        at = f" at {list(fault.element)}" if fault.element else ""
        if not isinstance(op := fault.maker, Op):
            return f"{subject} comes from `{self.paths[op]}`, which held {what}{at} before the call."
        operands = f"({', '.join(map(str, fault.operands))})" if fault.operands else ""
        lines = [f"{subject} comes from {familiar_name(op.primitive.name)}{operands}{at}{_pass_of(op)}", *_excerpts(op)]
        if fault.cause:
            lines.append(self.describe(fault.cause, "an infinity", "The infinite operand"))
        return "\n".join(lines)


def _pass_of(op: Op) -> str:
    source = op.source
    if not isinstance(source, DetailedSource) or not source.mode:
        return ", in the forward pass:"
    mode = "the backward pass" if source.mode == "backward" else "a forward-mode derivative"
    return f", in {mode}" + (f", for the derivative of {familiar_name(source.primal)}:" if source.primal else ":")


def _excerpts(op: Op) -> Iterator[str]:
    calls = op.source.calls if isinstance(op.source, DetailedSource) else ()
    for source in [caller.source for caller in calls] or filter(None, [op.source]):
        yield source.excerpt()
