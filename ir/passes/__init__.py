"""Functions from graph to graph."""

from fusetrace.ir.graph import Graph
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.passes.hooks import observe
from fusetrace.ir.passes.simplify import simplify


def optimize(graph: Graph) -> Graph:
    """The graph that the back end compiles."""
    graph = observe("simplify", simplify(remove_dead_code(graph)))
    return observe("dead_code", remove_dead_code(graph))
