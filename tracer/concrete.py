"""Works out the value of a traced array when Python asks for it.

That is possible if it comes only from constants and from parameters that tracing may depend on, such
as Python floats and captured arrays. Asking reveals those, and the caller then guards on their values.
Any varying size on the way is fixed too.
"""

import operator
from dataclasses import replace

from fusetrace.ir.graph import Constant, Op, Operand
from fusetrace.ir.interpreter import read, run_op
from fusetrace.ir.ops.elementwise import stop_gradient
from fusetrace.ir.ops.random import LanesParams, lanes
from fusetrace.ir.regions.carries import LoopParams
from fusetrace.ir.resize import Resizer
from fusetrace.ir.scopes import Local, mentioned_in
from fusetrace.ir.sizes import Poly, Size, substitute
from fusetrace.ir.types import Array, is_inexact
from fusetrace.tracer.sizes import Sizes
from fusetrace.tracer.trace import Origin, Trace


class NoValueError(Exception):
    """The value depends on a parameter that has none. The argument describes that parameter."""


class OptionalVariable(Origin):
    """A parameter that is differentiated unless Python takes its value, which is then no error."""

    is_lost = False


def evaluate(trace: Trace, x: Operand, as_int: bool = False) -> Array:
    """The value of `x`, which must not be written to. It interprets the part of the graph that leads to `x`.

    One that is needed `as_int` may reveal arguments that are NumPy integers too.
    """
    ops, params = _ancestors(trace, x)
    if any(op.primitive is lanes and LanesParams.of(op).maps for op in ops):
        raise NoValueError("a random draw under vmap")
    if not all(op.primitive.is_pure(op.params) for op in ops):
        raise NoValueError("an ft.callback")
    if symbol := next((symbol for op in ops for symbol in mentioned_in(op.params)), None):
        raise NoValueError(f"`{symbol}`, which is a loop's index or a size that depends on data,")
    for param in params:
        origin = trace.knowledge.origins[param]
        if origin.outside is not None and trace.parent:
            trace.knowledge.known[param] = evaluate(trace.parent, origin.outside, as_int)
        elif reveal := origin.reveal or (origin.reveal_as_int if as_int else None):
            trace.knowledge.known[param] = reveal()
        else:
            raise NoValueError(origin.description)
    for op in ops:
        run_op(replace(op, params=Resizer(_fixed).params(op.params)) if trace.sizes else op, trace.knowledge.known)
    return read(x, trace.knowledge.known)


def _fixed(size: Poly) -> Size:
    """`size` with a number for each size of the arguments. A loop within the operation keeps its index."""
    return substitute(size, {s: operator.index(s.size) for s in size.symbols if not isinstance(s, Local)})


def is_knowable(trace: Trace, x: Operand) -> bool:
    """Whether all the parameters that `x` comes from have values that do not keep changing. It reveals none."""
    knowledge = trace.knowledge
    # Each question goes on from where the last one stopped, so that those of a long loop take linear time in all.
    for param in trace.params[knowledge.params_examined :]:
        origin = knowledge.origins[param]
        if origin.outside and trace.parent:
            has_value = is_knowable(trace.parent, origin.outside)
        else:
            has_value = origin.reveal is not None and not origin.is_changing
        if not has_value:
            knowledge.unknowable.add(param)
    for op in trace.ops[knowledge.ops_examined :]:
        if not knowledge.unknowable.isdisjoint(op.operands) or mentioned_in(op.params):
            knowledge.unknowable.update(op.results)
    knowledge.params_examined, knowledge.ops_examined = len(trace.params), len(trace.ops)
    return x not in knowledge.unknowable


def would_be_knowable(trace: Trace, x: Operand) -> bool:
    """Whether `x` would have a value if the numbers and arrays that keep changing were constants."""
    ops, params = _ancestors(trace, x)
    return not any(mentioned_in(op.params) for op in ops) and all(
        would_be_knowable(trace.parent, origin.outside) if origin.outside and trace.parent else origin.reveal
        for origin in map(trace.knowledge.origins.__getitem__, params)
    )


def reveal_changing(trace: Trace, x: Operand) -> None:
    """Reveal the changing numbers that `x` comes from. The call is then traced again, with them as constants."""
    for param in _ancestors(trace, x)[1]:
        origin = trace.knowledge.origins[param]
        if origin.outside and trace.parent:
            reveal_changing(trace.parent, origin.outside)
        elif origin.is_changing and origin.reveal:
            trace.knowledge.known[param] = origin.reveal()


def is_cheap_to_know(trace: Trace, x: Operand) -> bool:
    """Whether `evaluate` would succeed, and would not have to interpret a loop, which may take very long."""
    if not is_knowable(trace, x):
        return False
    ops, params = _ancestors(trace, x)
    for op in ops:
        if not op.primitive.is_pure(op.params) or (op.primitive is lanes and LanesParams.of(op).maps):
            return False
        if isinstance(op.params, LoopParams) and not trace.settings.is_interpreted:
            return False
        if trace.sizes and not trace.sizes.may_freeze and _has_varying_size(op, trace.sizes):
            return False
    outside = [trace.knowledge.origins[param].outside for param in params]
    return all(is_cheap_to_know(trace.parent, value) for value in outside if value and trace.parent)


def _has_varying_size(op: Op, sizes: Sizes) -> bool:
    def varies(param: object) -> bool:
        return (
            any(map(varies, param))
            if isinstance(param, tuple)
            else type(param) is Poly and type(sizes.resolve(param)) is Poly
        )

    return varies(tuple(op.params.values()))


def is_differentiated(trace: Trace, x: Operand, takes_value: bool = True) -> bool:
    """Whether a derivative that is being taken passes through `x`.

    If Python then `takes_value` of `x` to compute with, the optional variables that it comes from are lost.
    """
    seen: set[Operand] = set()
    stack = [x]
    while stack:
        if (x := stack.pop()) in seen or not is_inexact(x.dtype):
            continue
        seen.add(x)
        if origin := trace.knowledge.origins.get(x):
            if origin.is_differentiated:
                return True
            if takes_value and isinstance(origin, OptionalVariable):
                origin.is_lost = True
            if origin.outside and trace.parent and is_differentiated(trace.parent, origin.outside, takes_value):
                return True
        elif (op := trace.producers.get(x)) and op.primitive is not stop_gradient:
            stack += op.operands
    return False


def _ancestors(trace: Trace, x: Operand) -> tuple[list[Op], list[Operand]]:
    """The operations to run for `x`, in topological order, and the parameters that they need."""
    ops: dict[Op, None] = {}
    params: list[Operand] = []
    seen: set[Operand] = set()
    stack: list[Operand | Op] = [x]
    while stack:
        item = stack.pop()
        if isinstance(item, Op):
            ops[item] = None
        elif not (isinstance(item, Constant) or item in trace.knowledge.known or item in seen):
            seen.add(item)
            if op := trace.producers.get(item):
                stack += [op, *op.operands]
            else:
                params.append(item)
    return list(ops), params
