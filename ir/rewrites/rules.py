"""The table of rules, and what a rule may ask of its builder."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Op, Operand, Primitive
from fusetrace.ir.types import is_float

Rewrite: TypeAlias = Callable[..., Operand | None]
R = TypeVar("R", bound=Rewrite)


class Rule(NamedTuple):
    """One identity. Its name is that of its function."""

    rewrite: Rewrite
    is_exact: bool


RULES: dict[Primitive, list[Rule]] = collections.defaultdict(list)  # tried in this order


def exact(*primitives: Primitive) -> Callable[[R], R]:
    """Adds a rule for `primitives` that keeps every bit."""
    return lambda rewrite: _add(rewrite, primitives, True)


def reordering(*primitives: Primitive) -> Callable[[R], R]:
    """Adds a rule for `primitives` that may change the order of a sum."""
    return lambda rewrite: _add(rewrite, primitives, False)


def _add(rewrite: R, primitives: tuple[Primitive, ...], is_exact: bool) -> R:
    for primitive in primitives:
        RULES[primitive].append(Rule(rewrite, is_exact))
    return rewrite


class Rewriter(Builder):
    """A builder that knows how many readers each value had in the graph that it is rebuilding."""

    def __init__(self) -> None:
        super().__init__()
        self.readers: collections.Counter[Operand] = collections.Counter()

    def only_made_for(self, operand: Operand, primitive: Primitive) -> Op | None:
        """`made_by`, if nothing else reads `operand`, so that its operation goes once it is bypassed."""
        return self.made_by(operand, primitive) if self.readers[operand] <= 1 else None


def is_exactly(x: Operand, number: float) -> bool:
    """Whether `x` is this real scalar constant. The two zeros of floats differ."""
    if not isinstance(x, Constant) or x.shape or x.dtype.kind == "c" or x.array.item() != number:
        return False
    return not is_float(x.dtype) or math.copysign(1, x.array.item()) == math.copysign(1, number)
