"""How much arithmetic a group does, and which of its operations take how much of that."""

import math
from collections.abc import Mapping

from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.loop_ir.loops import Call, Compute, Store, defined
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.program import ScheduledGroup
from fusetrace.codegen.loop_ir.traversal import walk
from fusetrace.codegen.lower.inlining import summed_size
from fusetrace.ir.graph import Op
from fusetrace.ir.ops import elementwise
from fusetrace.ir.ops.contraction import contract
from fusetrace.ir.ops.reduction import reduce
from fusetrace.ir.sizes import Shape, Size, Symbol, substitute
from fusetrace.ir.types import is_float

_MOVES = (elementwise.convert, elementwise.select)  # which are no arithmetic


def float_operations(group: ScheduledGroup, sizes: Mapping[Symbol, Size]) -> tuple[int, bool] | None:
    """The operations on floats in one run, with `exp` as one, and whether that is only an upper bound.

    None if a routine does the work, or a loop ends where its data says.
    """
    code = group.group.code
    counts: list[Shape] = []  # the terms of a sum, each as its factors
    if isinstance(code, TiledProduct):  # a prologue runs once for each element of its operand, and is left out
        results = (*[c.limit for c in code.batch], *code.sides[:2])
        counts = [(2, code.sides[2], *results), (sum(map(_is_arithmetic, code.epilogue)), *results)]
    else:
        for statement, path in walk(code):
            if isinstance(statement, Call) or any(loop.mode == "endless" for loop in path):
                return None
            if _is_arithmetic(statement):
                counts.append(tuple(loop.extent for loop in path))
    counts = [tuple(substitute(defined(size), sizes) for size in extents) for extents in counts]
    is_bound = not all(isinstance(size, int) for extents in counts for size in extents)
    return sum(math.prod(map(estimate, extents)) for extents in counts), is_bound


def _is_arithmetic(statement: object) -> bool:
    if isinstance(statement, Store):
        return statement.combine is not None and is_float(statement.buffer.type.dtype)
    return isinstance(statement, Compute) and is_float(statement.result.dtype) and statement.primitive not in _MOVES


def cost_of(op: Op) -> int:
    """An estimate, by which the lines that were fused into one group share its time."""
    if op.regions or op.primitive.is_view:
        return 0
    if op.primitive is contract:
        return 2 * estimate(op.result.type.size) * estimate(summed_size(op))
    counted = (
        op.operands[:1] if op.primitive is reduce else op.operands[1:2] if op.primitive.writes_in_place else op.results
    )
    return op.primitive.cost * sum(estimate(x.type.size) for x in counted)
