"""The frame of a pass that replaces some operations by others, in a graph and in all of its regions."""

from fusetrace.codegen.target import Target
from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Graph, Op, Operands, map_regions


class Expansion(Builder):
    """A subclass says which operations it takes on this `target`, and emits what stands for each."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def takes(self, op: Op) -> bool:
        """Whether `op` is to be replaced."""
        raise NotImplementedError

    def expand(self, op: Op, operands: Operands) -> Operands:
        """Emit the replacement of `op` on these operands, and return its results."""
        raise NotImplementedError

    def run(self, graph: Graph) -> Graph:
        """The new graph, or `graph` itself if there is nothing to do."""
        return self.rebuild(graph) if any(map(self.takes, graph.walk())) else graph

    def replay(self, op: Op, operands: Operands) -> Operands:
        if self.takes(op):
            return self.expand(op, operands)
        params = map_regions(op.params, lambda region: type(self)(self.target).run(region))
        return self.apply(op.primitive, operands, params)
