"""Checks the invariants that `ir.graph` lists."""

from fusetrace.ir.errors import InternalError
from fusetrace.ir.graph import Constant, Graph, Operand, Value
from fusetrace.ir.region import Region
from fusetrace.ir.scopes import bound_by, bound_in, locals_in, mentioned_in
from fusetrace.ir.sizes import bounds_of
from fusetrace.ir.types import is_supported


def verify(graph: Graph) -> None:
    """Raise `InternalError` if `graph`, or a region in it, breaks an invariant."""
    defined: set[Operand] = set()

    def define(value: Value) -> None:
        if value in defined:
            raise InternalError(f"{graph.name}: a value is defined twice")
        if not is_supported(value.dtype) or any(bounds_of(size)[1] < 0 for size in value.shape):
            raise InternalError(f"{graph.name}: {value.type!r} is not a type")
        defined.add(value)

    def use(operand: Operand, user: str) -> None:
        if operand not in defined and not isinstance(operand, Constant):
            raise InternalError(f"{graph.name}: {user} reads a value that is not defined before it")

    for param in graph.params:
        define(param)
    _verify_scopes(graph)
    for op in graph.ops:
        for operand in op.operands:
            use(operand, op.primitive.name)
        if type(op.params) is not op.primitive.params_type:
            raise InternalError(f"{graph.name}: {op.primitive.name} has parameters of the wrong class", op.source)
        if not isinstance(op.primitive, Region) and any(isinstance(p, Graph) for p in op.params.values()):
            raise InternalError(f"{graph.name}: {op.primitive.name} has a nested graph, and is no region", op.source)
        for region in op.regions:
            verify(region)
        inferred = op.primitive.infer(*op.operands, **vars(op.params))
        if [x.type for x in op.results] != ([inferred] if op.primitive.single_result else list(inferred)):
            raise InternalError(f"{graph.name}: {op.primitive.name} has a result of the wrong type", op.source)
        for result in op.results:
            define(result)
    for output in graph.outputs:
        use(output, "the return")


def _verify_scopes(graph: Graph) -> None:
    symbols = bound_by(graph.ops)
    unbound = set(symbols)
    if len(unbound) < len(symbols) or unbound & locals_in(tuple(x.shape for x in graph.params)):
        raise InternalError(f"{graph.name}: a symbol is bound twice")
    for op in graph.ops:
        if unbound and unbound & mentioned_in(op.params):
            raise InternalError(f"{graph.name}: {op.primitive.name} mentions a symbol before it is bound", op.source)
        unbound.difference_update(bound_by([op]))
        for region in op.regions:
            if locals_in(tuple(x.shape for x in op.results)) & {*bound_by(region.ops), *bound_in(op.params)}:
                raise InternalError(f"{graph.name}: a symbol leaves the {op.primitive.name} that binds it", op.source)
