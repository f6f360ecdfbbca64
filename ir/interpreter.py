"""Runs a graph on NumPy. This defines what a graph means, and is the oracle for the back end."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusetrace.ir.errors import Error
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Params, Primitive
from fusetrace.ir.ops.indexing import Scatter, Span, Update
from fusetrace.ir.sizes import Poly, Size, Symbol, substitute
from fusetrace.ir.types import Array


def evaluate(primitive: Primitive, arrays: Sequence[Array], params: Params) -> list[Array]:
    """The results of one primitive. As in compiled code, floating-point faults do not warn."""
    with np.errstate(all="ignore"):
        results = primitive.evaluate(*arrays, **params)
    return [np.asarray(x) for x in ([results] if primitive.single_result else results)]


def run_op(op: Op, env: dict[Operand, Array], sizes: Mapping[Symbol, Size] | None = None) -> None:
    """Add the results of `op` to `env`, which holds its operands."""
    params = _resolved(op, sizes)
    try:
        results = evaluate(op.primitive, [read(x, env) for x in op.operands], params)
    except Error as error:
        raise (error if "\n" in str(error) else type(error)(str(error), op.source)) from None
    env.update(zip(op.results, results, strict=True))


def read(operand: Operand, env: Mapping[Operand, Array]) -> Array:
    """The array that `operand` holds."""
    return operand.array if isinstance(operand, Constant) else env[operand]


def interpret(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The outputs of `graph`. They may be views of the arguments, of constants or of each other."""
    return Interpreter(graph).run(arguments, set())


class Interpreter:
    """Runs one graph, any number of times. A write is in place when the array is ours and dies there."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        last_use: dict[Operand, Op | None] = {x: op for op in graph.ops for x in (*op.results, *op.operands)}
        last_use |= dict.fromkeys(graph.outputs)
        self.dying = [[x for x in {*op.operands, *op.results} if last_use[x] is op] for op in graph.ops]
        writes = (op for op in graph.ops if isinstance(op.primitive, Update | Scatter))
        self.overwritten = {op.operands[0]: op for op in writes if last_use[op.operands[0]] is op}
        self.owned_carries: set[Operand] = set()

    def run(self, arguments: Sequence[Array], owned: set[Operand]) -> list[Array]:
        """The outputs. `owned` holds the values whose memory nothing else shares, and is kept up to date."""
        env: dict[Operand, Array] = dict(zip(self.graph.params, arguments, strict=True))
        sizes = bind_sizes(self.graph, arguments)
        for op, dying in zip(self.graph.ops, self.dying):
            if isinstance(op.primitive, Update | Scatter):
                self._write(op.primitive, op, env, _resolved(op, sizes), owned)
            else:
                run_op(op, env, sizes)
                for x in owned.intersection(op.operands):
                    self._keep_apart(x, op, env, owned)
            for x in dying:
                env.pop(x, None)
        return [read(x, env) for x in self.graph.outputs]

    def iterate(self, arguments: Sequence[Array], first: int, count: int) -> list[Array]:
        """`run`, for a loop that passes the first `count` outputs back as the arguments from `first` on."""
        outputs = self.run(arguments, owned := self.owned_carries)
        carried = zip(self.graph.params[first : first + count], self.graph.outputs)
        self.owned_carries = {param for param, x in carried if x in owned and self.graph.outputs.count(x) == 1}
        return outputs

    def _write(self, primitive: Any, op: Op, env: dict[Operand, Array], params: Params, owned: set[Operand]) -> None:
        target, *others = [read(x, env) for x in op.operands]
        is_ours = (
            op.operands[0] in owned
            and self.overwritten.get(op.operands[0]) is op
            and op.operands.count(op.operands[0]) == 1
        )
        with np.errstate(all="ignore"):
            env[op.result] = primitive.write(target if is_ours else target.copy(), *others, **params)
        owned.add(op.result)

    def _keep_apart(self, x: Operand, op: Op, env: dict[Operand, Array], owned: set[Operand]) -> None:
        """Copy a small view of an owned array, and give up owning one that has a large view."""
        for result in op.results:
            if np.may_share_memory(env[result], env[x]):
                if env[result].size < env[x].size:
                    env[result] = env[result].copy()
                else:
                    owned.discard(x)


def _resolved(op: Op, sizes: Mapping[Symbol, Size] | None) -> Params:
    return {name: _resolve(param, sizes) for name, param in op.params.items()} if sizes else op.params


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
