"""The frame of a pass that rewrites one kind of loop or branch."""

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Graph, Primitive


class RegionPass(Builder):
    """A subclass overrides `apply`, and sets `has_changed` when it rewrites a use of `primitive`."""

    def __init__(self, primitive: Primitive) -> None:
        super().__init__()
        self.primitive, self.has_changed = primitive, False

    def run(self, graph: Graph) -> Graph:
        """The new graph, or `graph` itself if there is nothing to do, which spares the pipeline its clean-up."""
        changed = self.rebuild(graph) if any(op.primitive is self.primitive for op in graph.walk()) else graph
        return changed if self.has_changed else graph

    def region(self, graph: Graph) -> Graph:
        """A nested graph after the same pass."""
        changed = type(self)(self.primitive).run(graph)
        self.has_changed |= changed is not graph
        return changed
