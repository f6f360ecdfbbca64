"""The primitives that are lowered to a call of a routine, on operands that are whole in memory."""

from collections.abc import Callable

from fusetrace.codegen.routines import calling, foreign, sorting
from fusetrace.codegen.routines.plan import RoutinePlan
from fusetrace.ir.graph import Op, Primitive

ROUTINES: dict[Primitive, Callable[[Op], RoutinePlan]] = calling.PLANS | foreign.PLANS | sorting.PLANS
