"""Works out the value of a traced array when Python asks for it.

That is possible if it comes only from constants and from parameters that tracing may depend on, such
as Python floats and captured arrays. Asking reveals those, and the caller then guards on their values.
"""

from fusetrace.ir.graph import Constant, Op, Operand
from fusetrace.ir.interpreter import read, run_op
from fusetrace.ir.types import Array
from fusetrace.tracer.trace import Trace


class NoValueError(Exception):
    """The value depends on a parameter that has none. The argument describes that parameter."""


def evaluate(trace: Trace, x: Operand) -> Array:
    """The value of `x`, which must not be written to."""
    ops, params = _ancestors(trace, x)
    origins = [trace.origins[param] for param in params]
    for origin in origins:
        if origin.reveal is None:
            raise NoValueError(origin.description)
    trace.known.update((param, origin.reveal()) for param, origin in zip(params, origins) if origin.reveal)
    for op in ops:
        run_op(op, trace.known)
    return read(x, trace.known)


def _ancestors(trace: Trace, x: Operand) -> tuple[list[Op], list[Operand]]:
    """The operations that `x` still needs, each after those that it reads, and the parameters."""
    ops: dict[Op, None] = {}
    params: list[Operand] = []
    seen: set[Operand] = set()
    stack: list[Operand | Op] = [x]
    while stack:
        item = stack.pop()
        if isinstance(item, Op):
            ops[item] = None
        elif not (isinstance(item, Constant) or item in trace.known or item in seen):
            seen.add(item)
            if op := trace.producers.get(item):
                stack += [op, *op.operands]
            else:
                params.append(item)
    return list(ops), params
