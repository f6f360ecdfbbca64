"""The passes that run once all transforms are done, in order. A pass that would find nothing to do is skipped.

The result has no transient primitive, no `scale` and no dead code, and binds each local symbol only once. The back
end relies on that.
"""

from fusetrace.ir.graph import Graph
from fusetrace.ir.ops.elementwise import scale
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.expand import inline_calls, lower_scales
from fusetrace.ir.passes.folding import fold_weights
from fusetrace.ir.passes.hooks import observe
from fusetrace.ir.passes.simplify import simplify
from fusetrace.ir.passes.writes import order_writes
from fusetrace.ir.phases import enter_phase
from fusetrace.ir.resize import with_fresh_locals
from fusetrace.ir.scopes import has_locals


def optimize(graph: Graph) -> Graph:
    """The graph that is compiled or interpreted."""
    enter_phase(f"optimizing {len(graph.ops):,} operations")
    graph = remove_dead_code(graph)
    if any(op.primitive.is_transient for op in graph.walk()):
        graph = observe("inline_calls", remove_dead_code(inline_calls(graph)))
    graph = observe("simplify", simplify(graph))
    if any(op.primitive is scale for op in graph.walk()):
        graph = observe("lower_scales", simplify(lower_scales(remove_dead_code(graph))))
    graph = observe("dead_code", remove_dead_code(graph))
    if folded := fold_weights(graph):
        graph = observe("fold_weights", remove_dead_code(simplify(folded)))
    if has_locals(graph):
        graph = observe("fresh_locals", with_fresh_locals(graph))
    return observe("order_writes", order_writes(graph))
