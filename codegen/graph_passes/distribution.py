"""Loop distribution: takes a running total out of a loop whose steps would be independent without it.

    for i in range(n):                         for i in range(n):            on threads, and in vectors
        total += costly(x[i])          =>          terms[i] = costly(x[i])
                                               for i in range(n):            in order
                                                   total += terms[i]

The total is made in Python's order, so this holds for anything that scalars carry: a float sum, a count, a flag, or the
best value so far with its position.
"""

from collections.abc import Sequence

from fusetrace.codegen.graph_passes.region_pass import RegionPass
from fusetrace.ir.accesses import accesses_to, origins_of, symbols_in
from fusetrace.ir.builder import merge, pick
from fusetrace.ir.graph import Graph, Op, Operand, Operands, Params, Primitive, Value, map_regions
from fusetrace.ir.ops import checks, elementwise
from fusetrace.ir.ops.indexing import Span
from fusetrace.ir.params import replace_params
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.sizes import bounds_of
from fusetrace.ir.transforms.residuals import typical

TERMS, TOTALS = "terms", "totals"  # the names of the two bodies
_FEWEST_STEPS = 32
_MOST_BYTES = 2**26  # of the terms, unless the arrays that the loop reads are larger still
_MOST_IN_ORDER = 64  # operations
_LEAST_COST = 24  # of the independent part of a step, in cheap instructions
_UNKNOWN_STEPS = 8  # how often the regions of a `while` or a branch are taken to run


def distribute_loops(graph: Graph) -> Graph:
    """`graph`, with two loops for each that it pays to split."""
    return _Distributor(scan).run(graph)


class _Distributor(RegionPass):
    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        results = self.split(operands, params) if isinstance(params, ScanParams) else None
        return super().apply(primitive, operands, map_regions(params, self.region)) if results is None else results

    def split(self, operands: Operands, params: ScanParams) -> Operands | None:
        """Emit the two loops, if that is legal and pays.

        The operations `in_order` depend on a scalar carry, and the others are `apart`. The `terms` pass from the second
        kind to the first, and are stacked between the loops.
        """
        body, given = params.body, params.inputs(operands)
        constants, carries, xs = params.inputs(body.params)
        ends, ys = params.outputs(body.outputs)
        is_total = [not x.shape for x in carries]
        running: set[Operand] = set(pick(carries, is_total))
        in_order: list[Op] = []
        for op in body.ops:
            if not running.isdisjoint(op.operands):
                in_order.append(op)
                running.update(op.results)
        if not 0 < len(in_order) < _MOST_IN_ORDER or not running.isdisjoint([*pick(ends, is_total, False), *ys]):
            return None
        apart = [op for op in body.ops if running.isdisjoint(op.operands)]
        read = [*[x for op in in_order for x in op.operands], *pick(ends, is_total)]
        terms = [x for x in dict.fromkeys(read) if isinstance(x, Value) and x not in running]
        if not (_can_part(in_order, apart, terms) and _pays(params, operands, in_order, apart, terms)):
            return None
        self.has_changed, arrays = True, pick(carries, is_total, False)
        first = Graph(TERMS, (*constants, *arrays, *xs), apart, (*pick(ends, is_total, False), *ys, *terms))
        inputs = [*given.constants, *pick(given.carries, is_total, False), *given.xs]
        made = super().apply(scan, inputs, replace_params(params, body=self.region(first), carries=len(arrays)))
        kept, stacks = made[: len(made) - len(terms)], made[len(made) - len(terms) :]
        second = Graph(TOTALS, (*pick(carries, is_total), *terms), in_order, tuple(pick(ends, is_total)))
        adding = replace_params(params, body=second, constants=0, carries=sum(is_total), index=None)
        totals = super().apply(scan, [*pick(given.carries, is_total), *stacks], adding)
        return [*merge(is_total, totals, kept), *kept[len(arrays) :]]


def _can_part(in_order: list[Op], apart: list[Op], terms: Operands) -> bool:
    """Only scalars may pass. And only one part may fail, or a later step's error could come before an earlier one's."""
    if any(x.shape for x in terms) or not all(op.primitive.is_pure(op.params) for op in apart):
        return False
    if not all(isinstance(op.primitive, elementwise.Elementwise) or op.primitive is checks.check for op in in_order):
        return False
    return not (any(op.has_effect for op in in_order) and any(op.has_effect for op in apart))


def _pays(params: ScanParams, operands: Operands, in_order: list[Op], apart: list[Op], terms: Operands) -> bool:
    steps = bounds_of(params.length)[1]
    room = max(_MOST_BYTES, sum(bounds_of(x.type.nbytes)[0] for x in operands))
    if steps < _FEWEST_STEPS or not 0 < steps * sum(x.dtype.itemsize for x in terms) <= room:
        return False
    if _cost(apart) < max(_LEAST_COST, 3 * _cost(in_order)):
        return False
    positions = range(params.constants, params.constants + params.carries)
    origins = params.body.recall(origins_of)
    return all(
        origin == n and _has_own_rows(params, n) for n, origin in zip(positions, origins) if params.body.params[n].shape
    )


def _has_own_rows(params: ScanParams, position: int) -> bool:
    """Whether each step touches only its own position of some axis. The back end makes the real test."""
    axes = zip(*[access.window for access in params.body.recall(accesses_to, position)])
    return any(
        len(set(entries)) == 1 and not isinstance(entries[0], Span) and params.index in symbols_in(entries[:1])
        for entries in axes
    )


def _cost(ops: Sequence[Op]) -> float:
    """About how many cheap instructions `ops` execute."""
    total: float = 0
    for op in ops:
        if op.regions:
            steps = typical(op.params.length) if isinstance(op.params, ScanParams) else _UNKNOWN_STEPS
            total += steps * sum(_cost(region.ops) for region in op.regions)
        elif op.primitive.writes_in_place:
            total += op.primitive.cost
        else:
            total += op.primitive.cost * max((typical(x.type.size) for x in op.results), default=1)
    return total
