"""What `scan` and `while` share: the groups of their operands and results, and the hoisting of invariants."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from fusetrace.ir.builder import Builder, cut
from fusetrace.ir.graph import Graph, Operands
from fusetrace.ir.narrow_values import widening_of_weights
from fusetrace.ir.params import Params, replace_params
from fusetrace.ir.scopes import bound_in
from fusetrace.ir.transforms.split import split

T = TypeVar("T")


class LoopInputs(NamedTuple, Generic[T]):
    """One item for each operand of a loop, or for each parameter of its body, by group."""

    constants: list[T]  # the same in every step
    carries: list[T]  # what the previous step gave
    xs: list[T]  # a step sees one row of each; a `while` has none


class LoopOutputs(NamedTuple, Generic[T]):
    """One item for each result of a loop, or for each output of its body, by group."""

    carries: list[T]
    ys: list[T]  # a step gives one row of each; a `while` has none


class LoopParams(Params):
    """The parameters that every loop has. `constants` is how many of the operands are."""

    body: Graph
    constants: int

    @property
    def carry_count(self) -> int:
        """How many values one step passes to the next."""
        return len(self.body.outputs)

    def inputs(self, items: Sequence[T]) -> LoopInputs[T]:
        """`items`, of which there is one for each operand, by group."""
        return LoopInputs(*cut(items, self.constants, self.carry_count))

    def outputs(self, items: Sequence[T]) -> LoopOutputs[T]:
        """`items`, of which there is one for each result, by group."""
        return LoopOutputs(*cut(items, self.carry_count))


Loop = TypeVar("Loop", bound=LoopParams)


def interleave(primals: Sequence[Sequence[T]], tangents: Sequence[Sequence[T]]) -> list[T]:
    """Each group of primals, followed by that group's tangents."""
    return [item for pair in zip(primals, tangents, strict=True) for group in pair for item in group]


def hoist(b: Builder, xs: Operands, params: Loop) -> tuple[Operands, Loop]:
    """Loop-invariant code motion: emits into `b` what the body computes from its constants alone.

        before    constants, carries, xs
        after     residuals, carries, xs       residuals: the invariant values that the rest of the body reads

    It returns the new operands and parameters. If nothing moves, those are the same objects as before.
    """
    body, count = params.body, params.constants
    varies = [n >= count for n in range(len(xs))]
    index, staying = next(iter(bound_in(params)), None), body.recall(widening_of_weights, count)
    halves = body.recall(split, varies, [True] * len(body.outputs), is_linear=False, index=index, staying=staying)
    if not halves.early.ops:
        return xs, params
    residuals = b.inline(halves.early, xs[:count])
    return [*residuals, *xs[count:]], replace_params(params, body=halves.late, constants=len(residuals))
