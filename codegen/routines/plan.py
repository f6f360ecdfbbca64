"""How an operation calls its routine."""

from collections.abc import Sequence
from typing import NamedTuple

from fusetrace.codegen.loop_ir.loops import Routine
from fusetrace.ir.sizes import Shape, Size
from fusetrace.ir.types import ArrayType


class RoutinePlan(NamedTuple):
    """`routine(*results, *scratch, *operands, *sizes)`, with a pointer for each array.

    It is called for each index of `lead`, the first axes of all operands and results, on any thread. If there are
    `tasks`, it is called so many times for each, and gets the number of the task after the sizes. With neither it is
    called once. `run_cost` is the cost of one call.
    """

    routine: Routine
    sizes: Shape
    run_cost: int
    lead: Shape = ()
    scratch: Sequence[ArrayType] = ()
    tasks: Size | None = None
    takes_threads: bool = False
