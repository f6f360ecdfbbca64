"""What the primitives that call foreign code have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

from fusetrace.ir.foreign.special import SpecialFunction
from fusetrace.ir.graph import Graph, Op, Operand, Params, Primitive, Value
from fusetrace.ir.types import Array, ArrayType, complex_dtype, part_dtype


class ForeignParams(Params):
    """The parameters that every foreign call has."""

    # Set by the back end: which of the results, and then of the operands, are complex arrays given as reals.
    interleaved: tuple[bool, ...] = ()


class Foreign(Primitive):
    """A call of code that a compiled program reaches through a table, which is filled in when it is loaded."""

    params_type: ClassVar[type[ForeignParams]]
    single_result = False

    def call(self, arrays: Sequence[Array], types: Sequence[ArrayType], params: Any) -> Sequence[Any]:
        """Results of these `types`, whose sizes are numbers. Those in `params`, a `params_type`, may still vary."""
        raise NotImplementedError

    def describe(self, params: Any) -> str:
        """The function, as the user knows it."""
        raise NotImplementedError

    def infer_call(self, *args: Any, **params: Any) -> list[ArrayType]:
        """The types of the results as the foreign code sees them, with complex arrays as such."""
        raise NotImplementedError

    def infer(self, *xs: Operand, interleaved: tuple[bool, ...] = (), **params: Any) -> list[ArrayType]:
        if not interleaved:
            return self.infer_call(*xs, **params)
        first = len(interleaved) - len(xs)  # the results' flags come before the operands'
        operands = [Value(_as_complex(x.type)) if flag else x for x, flag in zip(xs, interleaved[first:])]
        results = self.infer_call(*operands, **params)
        flags = tuple(x.dtype.kind == "c" for x in results)
        self.require(flags == interleaved[:first], "interleaves the wrong results")
        return [ArrayType(part_dtype(x.dtype), (*x.shape, 2)) if flag else x for x, flag in zip(results, flags)]

    def evaluate(self, *arrays: Array, **params: Any) -> Sequence[Any]:
        return self.call(arrays, self.infer_call(*arrays, **params), self.params_type(**params))


def _as_complex(pairs: ArrayType) -> ArrayType:
    return ArrayType(complex_dtype(pairs.dtype), pairs.shape[:-1])


def true_types(op: Op) -> list[ArrayType]:
    """Of the results and then the operands. The back end gives a complex one as reals, with a last axis of 2."""
    arrays = (*op.results, *op.operands)
    flags = ForeignParams.of(op).interleaved or [False] * len(arrays)
    return [_as_complex(x.type) if flag else x.type for x, flag in zip(arrays, flags)]


def what_needs_python(op: Op) -> str | None:
    """The function that `op` calls, if that exists only in a process with Python, NumPy and SciPy."""
    if isinstance(op.primitive, Foreign):
        return op.primitive.describe(op.params)
    return op.primitive.describe() if isinstance(op.primitive, SpecialFunction) else None


def foreign_calls(graph: Graph) -> list[Op]:
    """The operations that have an entry in the table, in its order."""
    return [op for op in graph.walk() if isinstance(op.primitive, Foreign)]
