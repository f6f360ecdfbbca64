"""The trace of a region: of a function that a transform was given, of a loop's step, or of one side of a branch."""

from collections.abc import Sequence

from fusetrace.ir.graph import Graph, Operand, Operands, Value
from fusetrace.ir.passes.predication import predicate_selections
from fusetrace.ir.types import ArrayType
from fusetrace.tracer.array import Form, Tracer
from fusetrace.tracer.sizes import resolve_graph
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Origin, Storage, Trace, current


class Body(Trace):
    """A nested trace, with inputs of its own besides the outer arrays that it touches.

    That of a branch or a loop `runs_as_is`, and in the place where it is traced.
    """

    def __init__(self, name: str, runs_as_is: bool = False) -> None:
        super().__init__()
        self.is_transformed = current().is_transformed or not runs_as_is
        self.name, self.source = name, user_source()
        current().source = self.source
        self.inputs: list[tuple[Value, Tracer]] = []

    def parameter(self, type: ArrayType, form: Form, origin: Origin) -> Tracer:
        """A new input, with memory of its own."""
        param = self.input(type, "", origin)
        self.inputs.append((param, x := Tracer(Storage(self, param), "array" if type.shape else form)))
        return x

    def is_input(self, x: object) -> bool:
        return any(x is given for _, given in self.inputs)

    def written(self) -> list[Storage]:
        """The outer storages that the function wrote."""
        return [storage for storage, (param, value) in self.outer.items() if value is not param]

    def ends(self, storages: Sequence[Storage]) -> tuple[list[Value], list[Operand]]:
        """The parameter and the final value for each outer storage, whether or not the function touched it."""
        for storage in storages:
            if storage not in self.outer:
                self.adopt(storage)
        return [self.outer[s][0] for s in storages], [self.outer[s][1] for s in storages]

    def graph(self, params: Sequence[Value], outputs: Operands) -> Graph:
        """What has been traced, with masks applied by `select` wherever they can be."""
        graph = resolve_graph(Graph(self.name, tuple(params), tuple(self.ops), tuple(outputs)), self.sizes)
        return predicate_selections(graph)

    def release(self) -> None:
        """Let go of the outer arrays, once the graph is made. Whether one of them is still in use may matter."""
        self.outer.clear()
        self.inputs.clear()
