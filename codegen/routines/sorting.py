"""Routines."""

from collections.abc import Callable

from fusetrace.codegen.routines.plan import RoutinePlan
from fusetrace.ir.graph import Op, Primitive

PLANS: dict[Primitive, Callable[[Op], RoutinePlan]] = {}
