"""What the passes that look into loops and branches share. Each returns the graph itself if it changes nothing."""

from collections.abc import Callable
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Graph, Primitive, map_regions


def in_regions(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """`graph` with `change` applied to the regions of its own operations, or `graph` itself if all stay as they are."""
    ops = [
        replace(op, params=params) if op.regions and (params := map_regions(op.params, change)) != op.params else op
        for op in graph.ops
    ]
    return graph if all(new is old for new, old in zip(ops, graph.ops)) else replace(graph, ops=tuple(ops))


class RegionPass(Builder):
    """A pass on one kind of loop or branch, `primitive`. Its `apply` sets `has_changed` when it rewrites one."""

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
