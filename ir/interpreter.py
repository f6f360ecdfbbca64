"""Runs a graph on NumPy. This defines what a graph means, and is the oracle for the back end.

The sizes of its parameters must be fixed. Those that it binds itself are replaced by numbers, one operation at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from fusetrace.ir.errors import Error
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Params, Primitive
from fusetrace.ir.sizes import Poly, Size, Symbol, substitute
from fusetrace.ir.types import Array

Bindings: TypeAlias = dict[Symbol, Size]  # the number that each local symbol in scope stands for
# Is shown each operation with its operands and results, in regions too, and returns the results to go on with.
Watcher: TypeAlias = Callable[[Op, Sequence[Array], Sequence[Array]], Sequence[Array]]
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def evaluate(
    primitive: Primitive, arrays: Sequence[Array], params: Params, bindings: Bindings | None = None
) -> list[Array]:
    """The results of one primitive. As in compiled code, floating-point faults do not warn."""
    fields = _with_numbers(params, bindings)
    if primitive.has_regions or primitive.binds_size:
        fields = {**fields, "bindings": {} if bindings is None else bindings}
    with np.errstate(all="ignore"):
        results = primitive.evaluate(*arrays, **fields)
    return [np.asarray(x) for x in ([results] if primitive.single_result else results)]


def _with_numbers(params: Params, bindings: Bindings | None) -> dict[str, object]:
    def known(param: object) -> object:
        if isinstance(param, tuple):
            return tuple.__new__(type(param), map(known, param))
        return substitute(param, bindings) if bindings and isinstance(param, Poly) else param

    return {name: known(param) for name, param in params.items()} if bindings else params.__dict__


def run_op(op: Op, env: dict[Operand, Array], bindings: Bindings | None = None) -> None:
    """Add the results of `op` to `env`, which holds its operands, and the symbol that it binds to `bindings`."""
    operands, watch = [read(x, env) for x in op.operands], watcher.get()
    try:
        results = evaluate(op.primitive, operands, op.params, bindings)
    except Error as error:
        if "\n" in str(error):  # it has its source line already, from inside a region
            raise error from None
        raise type(error)(str(error), op.source) from None
    env.update(zip(op.results, watch(op, operands, results) if watch else results, strict=True))


def read(operand: Operand, env: Mapping[Operand, Array]) -> Array:
    """The array that `operand` holds."""
    return operand.array if isinstance(operand, Constant) else env[operand]


def interpret(graph: Graph, arguments: Sequence[Array], bindings: Bindings | None = None) -> list[Array]:
    """The outputs of `graph`. They may be views of the arguments, of constants or of each other."""
    return Interpreter(graph).run(arguments, set(), bindings or {})


class Interpreter:
    """Runs one graph, any number of times.

    A write is done in place if it is the last use of its target, and the target is *owned*: an earlier write made it,
    and nothing aliases it. Otherwise a loop that fills an array would copy the array in every step.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        last_use: dict[Operand, Op | None] = {x: op for op in graph.ops for x in (*op.results, *op.operands)}
        last_use |= dict.fromkeys(graph.outputs)
        self.dying = [[x for x in {*op.operands, *op.results} if last_use[x] is op] for op in graph.ops]
        writes = (op for op in graph.ops if op.primitive.writes_in_place)
        self.overwritten = {op.operands[0]: op for op in writes if last_use[op.operands[0]] is op}
        self.owned_carries: set[Operand] = set()

    def run(self, arguments: Sequence[Array], owned: set[Operand], outer: Bindings) -> list[Array]:
        """The outputs. `owned` holds the values whose memory nothing else shares, and is kept up to date."""
        env: dict[Operand, Array] = dict(zip(self.graph.params, arguments, strict=True))
        bindings = dict(outer)
        for op, dying in zip(self.graph.ops, self.dying):
            if op.primitive.writes_in_place and not watcher.get():  # which must see the target as it was
                self._write(op, env, owned, _with_numbers(op.params, bindings))
            else:
                run_op(op, env, bindings)
                for x in owned.intersection(op.operands):
                    self._keep_apart(x, op, env, owned)
            for x in dying:
                env.pop(x, None)
        return [read(x, env) for x in self.graph.outputs]

    def iterate(self, arguments: Sequence[Array], first: int, count: int, outer: Bindings) -> list[Array]:
        """`run`, for a loop that passes the first `count` outputs back as the arguments from `first` on."""
        owned = self.owned_carries
        outputs = self.run(arguments, owned, outer)
        carried = zip(self.graph.params[first : first + count], self.graph.outputs)
        self.owned_carries = {param for param, x in carried if x in owned and self.graph.outputs.count(x) == 1}
        return outputs

    def _write(self, op: Op, env: dict[Operand, Array], owned: set[Operand], fields: dict[str, object]) -> None:
        target, *others = [read(x, env) for x in op.operands]
        is_ours = (
            op.operands[0] in owned
            and self.overwritten.get(op.operands[0]) is op
            and op.operands.count(op.operands[0]) == 1
        )
        with np.errstate(all="ignore"):
            env[op.result] = op.primitive.write(target if is_ours else target.copy(), *others, **fields)
        owned.add(op.result)

    def _keep_apart(self, x: Operand, op: Op, env: dict[Operand, Array], owned: set[Operand]) -> None:
        """Copy a small view of an owned array, and give up owning one that has a large view."""
        for result in op.results:
            if np.may_share_memory(env[result], env[x]):
                if env[result].size < env[x].size:
                    env[result] = env[result].copy()
                else:
                    owned.discard(x)
