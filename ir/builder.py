"""Building a graph, one type-checked operation at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Flags, Graph, Op, Operand, Params, Primitive, Value
from fusetrace.ir.params import NO_PARAMS
from fusetrace.ir.resize import with_fresh_locals
from fusetrace.ir.scopes import Local, bound_by, bound_in
from fusetrace.ir.types import ArrayType, is_inexact

P = ParamSpec("P")
T = TypeVar("T")


class _Inferring(Protocol[P]):
    def infer(self, *operands: P.args, **params: P.kwargs) -> object: ...


class Builder:
    """Collects operations. A pass is a subclass that overrides `apply`."""

    def __init__(self) -> None:
        self.params: list[Value] = []
        self.ops: list[Op] = []
        self.producers: dict[Operand, Op] = {}
        self.bound: set[Local] = set()  # by the operations so far
        self.source: Source | None = None

    def param(self, type: ArrayType, name: str = "") -> Value:
        """Add a parameter."""
        self.params.append(Value(type, name))
        return self.params[-1]

    def apply(self, primitive: Primitive, operands: Sequence[Operand], params: Params) -> Sequence[Operand]:
        """Add an operation and return all of its results."""
        op = Op.of(primitive, operands, params, self.source)
        self.ops.append(op)
        for result in op.results:
            self.producers[result] = op
        if primitive.binds_size:
            self.bound.update(bound_in(params))
        return op.results

    if TYPE_CHECKING:

        def emit(self, primitive: _Inferring[P], /, *operands: P.args, **params: P.kwargs) -> Operand:
            """To the type checker, it takes what the primitive's `infer` takes."""

    else:

        def emit(self, primitive, /, *operands, **params):
            """Add an operation that has one result, and return that."""
            return self.apply(primitive, operands, primitive.params_type(**params) if params else NO_PARAMS)[0]

    def made_by(self, operand: Operand, primitive: Primitive) -> Op | None:
        """The operation that made `operand`, if it is a `primitive`."""
        op = self.producers.get(operand)
        return op if op is not None and op.primitive is primitive else None

    def is_same_value(self, x: Operand, y: Operand, depth: int = 8) -> bool:
        """Whether two values are the same expression, to this `depth`, as the factors of `(a - b) * (a - b)` are."""
        if x.key == y.key:
            return True
        first, second = self.producers.get(x), self.producers.get(y)
        if not (depth and first and second and first.primitive.single_result):
            return False
        if first.primitive is not second.primitive or first.params != second.params:
            return False
        if len(first.operands) != len(second.operands):
            return False
        return all(self.is_same_value(p, q, depth - 1) for p, q in zip(first.operands, second.operands))

    def inline(self, graph: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        """Replay `graph` on `arguments`, keeping its source lines, and return its outputs."""
        if self.bound and not self.bound.isdisjoint(bound_by(graph.ops)):
            graph = with_fresh_locals(graph)
        outer_source = self.source
        env: dict[Operand, Operand] = dict(zip(graph.params, arguments, strict=True))
        for op in graph.ops:
            self.source = op.source
            results = self.replay(op, [env.get(x, x) for x in op.operands])
            env.update(zip(op.results, results, strict=True))
        self.source = outer_source
        return [env.get(x, x) for x in graph.outputs]

    def replay(self, op: Op, operands: Sequence[Operand]) -> Sequence[Operand]:
        """Add one operation of a graph that is being inlined, on these operands."""
        return self.apply(op.primitive, operands, op.params)

    def finish(self, name: str, outputs: Sequence[Operand]) -> Graph:
        """The graph built so far."""
        return Graph(name, tuple(self.params), tuple(self.ops), tuple(outputs))

    def rebuild(self, graph: Graph) -> Graph:
        """`graph`, with every operation passed through this builder."""
        arguments = [self.param(param.type, param.name) for param in graph.params]
        return self.finish(graph.name, self.inline(graph, arguments))


def build(name: str, types: Iterable[ArrayType], body: Callable[[Builder, list[Operand]], Iterable[Operand]]) -> Graph:
    """The graph that `body` emits, given a builder and parameters of these types."""
    b = Builder()
    return b.finish(name, list(body(b, [b.param(type) for type in types])))


def types_of(operands: Iterable[Operand]) -> list[ArrayType]:
    """The type of each operand."""
    return [x.type for x in operands]


def are_floats(operands: Iterable[Operand]) -> list[bool]:
    """Which operands can have derivatives."""
    return [is_inexact(x.dtype) for x in operands]


def pick(items: Iterable[T], flags: Flags, wanted: bool = True) -> list[T]:
    """The items whose flag is `wanted`: `pick("abc", [True, False, True])` is `["a", "c"]`."""
    return [item for item, flag in zip(items, flags, strict=True) if flag == wanted]


def merge(flags: Flags, if_true: Iterable[T], if_false: Iterable[T] | None = None) -> list[Any]:
    """The inverse of `pick`: `merge([True, False, True], "ac", "b")` is `["a", "b", "c"]`, or has None for "b"."""
    chosen, others = iter(if_true), iter(if_false or ())
    return [next(chosen) if flag else next(others, None) for flag in flags]


def cut(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Runs of these lengths, and then the rest: `cut("abcd", 1, 2)` is `[["a"], ["b", "c"], ["d"]]`."""
    runs = []
    for count in counts:
        runs.append(list(items[:count]))
        items = items[count:]
    return [*runs, list(items)]
