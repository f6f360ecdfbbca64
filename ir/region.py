"""What the primitives with nested graphs have in common.

The passes and transforms know loops, branches and custom calls only as `Region`. Those lie above them, in `ir.regions`,
since each of their rules runs the same transform on the nested graphs.
"""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Flags, Graph, Op, Operands, Params, Primitive, Tangents
from fusetrace.ir.rule_builders import Batching, Splitter, Transposer

P = TypeVar("P", bound=Params)
T = TypeVar("T")


class Region(Primitive, Generic[P]):
    """A primitive with graphs among its parameters, which are a `P`.

    Its rules for the transforms have the names that any primitive's have. They take the parameters as one object, and
    emit the operation itself too, since they replace its graphs. In them `xs` are the operands, `ts` their tangents
    and `cts` the cotangents of the results.
    """

    single_result = False
    has_regions = True

    def has_effect(self, params: Params) -> bool:
        return any(graph.recall(_has_effect) for graph in params.values() if isinstance(graph, Graph))

    def is_pure(self, params: Params) -> bool:
        return all(graph.recall(_is_pure) for graph in params.values() if isinstance(graph, Graph))

    def jvp(self, b: Builder, xs: Operands, ts: Tangents, params: P, reverse: bool) -> tuple[Operands, Tangents]:
        """The results and their tangents. With `reverse`, the tangents will be transposed."""
        raise NotImplementedError

    def split(self, b: Splitter, xs: Operands, linear: Flags, params: P) -> Operands:
        """The results, from a part that needs no `linear` operand and a part that is linear in them."""
        raise NotImplementedError

    def transpose(self, b: Transposer, xs: Operands, linear: Flags, cts: Tangents, params: P) -> None:
        """Add to the cotangents of the operands of an operation that `split` made."""
        raise NotImplementedError

    def batch(self, b: Builder, how: Batching, xs: Operands, batched: Flags, params: P) -> tuple[Operands, Flags]:
        """The results for a batch, and which have the batch axis."""
        raise NotImplementedError

    def prune(self, op: Op, used: Flags) -> Op:
        """`op` without what only its unused results need. It keeps the same values for the others."""
        return op

    def in_place(self, op: Op) -> Mapping[int, int]:
        """Maps each result that starts as a copy of an operand, as a carry does, to the position of that operand."""
        return {}

    def replaces(self, op: Op) -> Mapping[int, int]:
        """For other results, the position of an operand whose memory they can have if nothing else needs it."""
        return {}


def _has_effect(graph: Graph) -> bool:
    return any(op.has_effect for op in graph.ops)


def _is_pure(graph: Graph) -> bool:
    return all(op.primitive.is_pure(op.params) for op in graph.ops)


def fixed_point(
    flags: Flags, count: int, step: Callable[[list[bool]], tuple[T, Flags]]
) -> tuple[T, list[bool], list[bool]]:
    """The least set of a loop's `count` carries that includes `flags` and is closed under the body.

    A carry has a tangent, say, if it starts with one or if any step gives it one. `step` transforms the body under an
    assumption about the carries, and returns what it made and flags for the body's outputs, the carries first.
    The results are the last thing made, the carries' flags, and the outputs' flags.
    """
    carried = list(flags)
    while True:
        made, outputs = step(carried)
        grown = [old or new for old, new in zip(carried, outputs[:count], strict=True)]
        if grown == carried:
            return made, carried, list(outputs)
        carried = grown


def present(tangents: Tangents) -> list[bool]:
    """Which tangents are not zero."""
    return [t is not None for t in tangents]


def either(a: Flags, b: Flags) -> list[bool]:
    """Where one of two flags is set."""
    return [x or y for x, y in zip(a, b, strict=True)]


def in_place_pairs(op: Op) -> Mapping[int, int]:
    """For each result of `op` that starts as an operand, in its memory or in a copy, the position of that operand."""
    if not isinstance(op.primitive, Region):
        return {0: 0} if op.primitive.writes_in_place or op.primitive.advances_state else {}
    pairs = op.primitive.in_place(op)
    sources = list(pairs.values())
    return {result: operand for result, operand in pairs.items() if sources.count(operand) == 1}


def reusing_pairs(op: Op) -> Mapping[int, int]:
    """For each result of `op` that can take over an operand's memory, the position of that operand."""
    pairs = in_place_pairs(op)
    return {**pairs, **op.primitive.replaces(op)} if isinstance(op.primitive, Region) else pairs
