"""Runs a graph on NumPy. This defines what a graph means, and is the oracle for the back end."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusetrace.ir.errors import Error
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Params, Primitive
from fusetrace.ir.ops.indexing import Span
from fusetrace.ir.sizes import Poly, Size, Symbol, substitute
from fusetrace.ir.types import Array


def evaluate(primitive: Primitive, arrays: Sequence[Array], params: Params) -> list[Array]:
    """The results of one primitive. As in compiled code, floating-point faults do not warn."""
    with np.errstate(all="ignore"):
        results = primitive.evaluate(*arrays, **params)
    return [np.asarray(x) for x in ([results] if primitive.single_result else results)]


def run_op(op: Op, env: dict[Operand, Array], sizes: Mapping[Symbol, Size] | None = None) -> None:
    """Add the results of `op` to `env`, which holds its operands."""
    params = {name: _resolve(param, sizes) for name, param in op.params.items()} if sizes else op.params
    try:
        results = evaluate(op.primitive, [read(x, env) for x in op.operands], params)
    except Error as error:
        raise (error if op.regions else type(error)(str(error), op.source)) from None
    env.update(zip(op.results, results, strict=True))


def read(operand: Operand, env: Mapping[Operand, Array]) -> Array:
    """The array that `operand` holds."""
    return operand.array if isinstance(operand, Constant) else env[operand]


def interpret(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The outputs of `graph`. They may be views of the arguments, of constants or of each other."""
    env: dict[Operand, Array] = dict(zip(graph.params, arguments, strict=True))
    sizes = bind_sizes(graph, arguments)
    last_use = {x: op for op in graph.ops for x in (*op.results, *op.operands)}
    kept = set(graph.outputs)
    for op in graph.ops:
        run_op(op, env, sizes)
        for x in (*op.operands, *op.results):
            if last_use[x] is op and x not in kept:
                env.pop(x, None)
    return [read(x, env) for x in graph.outputs]


def bind_sizes(graph: Graph, arguments: Sequence[Array]) -> dict[Symbol, Size]:
    """The value of each symbol that stands alone as a size of a parameter."""
    return {
        symbol: actual
        for param, argument in zip(graph.params, arguments)
        for size, actual in zip(param.shape, argument.shape)
        if isinstance(size, Poly)
        for symbol in size.symbols
        if size == symbol.size
    }


def _resolve(param: Any, sizes: Mapping[Symbol, Size]) -> Any:
    if isinstance(param, Poly):
        return substitute(param, sizes)
    if isinstance(param, Span):
        return Span(*[_resolve(part, sizes) for part in param])
    return tuple(_resolve(part, sizes) for part in param) if type(param) is tuple else param
