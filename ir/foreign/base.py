"""What the primitives that call foreign code have in common."""

from collections.abc import Sequence
from typing import Any

from fusetrace.ir.graph import Graph, Op, Params, Primitive
from fusetrace.ir.types import Array, ArrayType


class Foreign(Primitive):
    """A call of code that a compiled program reaches through a table, which is filled in when it is loaded."""

    single_result = False

    def call(self, arrays: Sequence[Array], types: Sequence[ArrayType], params: Params) -> Sequence[Any]:
        """Results of these `types`, whose sizes are numbers. Those in `params` may still vary."""
        raise NotImplementedError

    def describe(self, params: Params) -> str:
        """The function, as the user knows it."""
        raise NotImplementedError

    def evaluate(self, *arrays: Array, **params: Any) -> Sequence[Any]:
        return self.call(arrays, self.infer(*arrays, **params), params)


def foreign_calls(graph: Graph) -> list[Op]:
    """The operations that have an entry in the table, in its order."""
    return [op for op in graph.walk() if isinstance(op.primitive, Foreign)]
