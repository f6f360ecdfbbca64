"""Replaces a `draw` by a call of NumPy's C function for it, which needs no Python and can stand inside a kernel.

    %state2, %x = draw(%state, name='standard_normal')   =>   %state2, %x = routine(%state, routine=draw)

Any other stays as it is, and calls the generator's method.
"""

from collections.abc import Callable, Hashable

from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.routines import draws as routines
from fusetrace.codegen.routines.calling import advance_state, call
from fusetrace.ir.builder import Builder
from fusetrace.ir.foreign.draws import DrawParams
from fusetrace.ir.graph import Graph, Operands, Params, Primitive, map_regions
from fusetrace.ir.ops import movement
from fusetrace.ir.sizes import product
from fusetrace.ir.types import FLOAT32, INT64, ArrayType

_OF_BOTH = ("random", "laplace", "gumbel", "logistic", "poisson")  # a `RandomState` has its own code for the others
_OF_GENERATOR = (
    *("standard_normal", "standard_exponential", "standard_gamma", "standard_t", "standard_cauchy"),
    *("beta", "chisquare", "f", "pareto", "weibull", "rayleigh", "binomial", "geometric"),
)
_COST = 60  # of one number


def expand_draws(graph: Graph) -> Graph:
    """`graph`, with a routine for each draw that has one."""
    is_needed = any(isinstance(op.params, DrawParams) and _routine(op.params) for op in graph.walk())
    return _Expander().rebuild(graph) if is_needed else graph


def _routine(params: DrawParams) -> tuple[Callable[..., None], dict[str, Hashable]] | None:
    name = params.name
    if not hasattr(routines.numpys_library(), "random_interval") or dict(params.options).get("method", "zig") != "zig":
        return None
    if name == "permutation":
        return routines.draw_permutation, {}
    if name == "integers":
        return (routines.draw_integers, {"is_masked": params.is_legacy}) if params.dtype == INT64 else None
    if params.is_legacy and name in ("standard_normal", "standard_exponential"):
        return routines.draw_legacy_normal if name == "standard_normal" else routines.draw_legacy_exponential, {}
    if name in _OF_BOTH or (name in _OF_GENERATOR and not params.is_legacy):
        function = "standard_uniform" if name == "random" else name
        return routines.draw, {"function": function + ("_f" if params.dtype == FLOAT32 else "")}
    return None


class _Expander(Builder):
    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        if not (isinstance(params, DrawParams) and (found := _routine(params))):
            return super().apply(primitive, operands, map_regions(params, expand_draws))
        (routine, options), count = found, product(params.shape)
        used = params.states if routine is routines.draw_legacy_normal else 1
        parameters = [
            movement.reshape_to(self, movement.broadcast_to(self, x, params.shape), (count,)) if x.shape else x
            for x in operands[params.states :]
        ]
        results = [*[x.type for x in operands[:used]], ArrayType(params.dtype, (count,))]
        given, cost = [*operands[:used], *parameters], _COST * estimate(count)
        *states, values = call(
            self, routine, given, results, cost, options={"kind": params.kind, **options}, primitive=advance_state
        )
        return [*states, *operands[used : params.states], movement.reshape_to(self, values, params.shape)]
