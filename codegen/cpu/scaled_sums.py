"""Two passes for the sums of a matrix-vector product whose weights are integers in blocks, each block with a scale.

Such a sum is a long loop over blocks around a short vector loop. `factor_scales` takes the scale out of each few
vectors, and `hold_totals` saves adding up the lanes after each block.
"""

from typing import NamedTuple

from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.loop_ir.loops import (
    Body,
    Buffer,
    Compute,
    Load,
    Loop,
    Position,
    Prefetch,
    Scalar,
    Statement,
    Store,
    Temp,
    counter,
    index_symbols,
)
from fusetrace.codegen.loop_ir.traversal import map_loops, operands_of, sizes_of, substitute_body, walk, without_unused
from fusetrace.codegen.passes.split_reductions import RUN
from fusetrace.codegen.target import Target
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops.elementwise import add, convert, multiply, product
from fusetrace.ir.types import FLOAT32, FLOAT64, ArrayType

_WIDE = (FLOAT32, FLOAT64)  # a half is rounded after each operation, so its scale must stay where it is


def factor_scales(body: Body, target: Target) -> Body:
    """Multiply by a scale that all lanes share once for each few vectors, and not for each.

        vector for k < 32 by 32:                     vector for k1 < 8 by 8:
          y[0] add= x[k] * (q[k] * s[0])     ->        part = -0.0
                                                       unrolled for k2 < 4:
                                                         part add= x[8*k2 + k1] * q[8*k2 + k1]
                                                       y[0] add= part * s[0]

    It applies only if `q` holds small integers, so that a part cannot overflow much sooner than the sum would.
    """
    return map_loops(body, lambda loop: _factored(loop, target))


class ScaledSum(NamedTuple):
    """A `store` that adds up `x * (q * scale)`."""

    store: Store
    x: Scalar
    q: Scalar
    scale: Scalar


def scaled_sums(loop: Loop) -> list[ScaledSum]:
    """The sums of a vector loop, if it does nothing but such ones, and else none."""
    if loop.mode != "vector" or not all(isinstance(s, Load | Position | Compute | Prefetch | Store) for s in loop.body):
        return []
    made: dict[Scalar, Compute] = {s.result: s for s in loop.body if isinstance(s, Compute)}
    stores, varying = [s for s in loop.body if isinstance(s, Store)], _varying(loop)

    def as_scaled(store: Store) -> ScaledSum | None:
        term = made.get(store.value)
        if not (term and term.primitive is product and store.combine is add and term.result.dtype in _WIDE):
            return None
        for x, weight in (term.args, term.args[::-1]):
            if (scaling := made.get(weight)) and scaling.primitive is multiply:
                for q, scale in (scaling.args, scaling.args[::-1]):
                    if q in made and _widens_integers(made[q]) and q in varying and scale not in varying:
                        return ScaledSum(store, x, q, scale)
        return None

    sums = [found for store in stores if _is_total(store, loop) and (found := as_scaled(store))]
    return sums if len(sums) == len(stores) else []


def _widens_integers(s: Compute) -> bool:
    return s.primitive is convert and s.args[0].dtype.kind in "iu" and s.args[0].dtype.itemsize <= 2


def _varying(loop: Loop) -> set[Scalar]:
    """The temporaries that differ between the iterations of a straight loop."""
    varying: set[Scalar] = set()
    for s in loop.body:
        uses_counter = loop.counter in index_symbols(tuple(sizes_of(s)))
        if isinstance(s, Load | Position | Compute) and (uses_counter or not varying.isdisjoint(operands_of(s))):
            varying.add(s.result)
    return varying


def _is_total(s: Statement, loop: Loop) -> bool:
    """Whether all iterations of `loop` combine a value into the same element with `s`."""
    return isinstance(s, Store) and loop.counter in s.over - index_symbols(s.at)


def _factored(loop: Loop, target: Target) -> Loop:
    if not (sums := scaled_sums(loop)):
        return loop
    lanes = target.vector_bytes // max(x.scale.dtype.itemsize for x in sums)
    vectors = next((n for n in (4, 2) if loop.extent % (n * lanes) == 0), 0)
    if not vectors:
        return loop
    steps, name, varying = loop.extent // (vectors * lanes), loop.counter.name, _varying(loop)
    step, lane, vector = counter(f"{name}0", estimate(steps)), counter(f"{name}1", lanes), counter(f"{name}2", vectors)
    first = lane.size + (0 if steps == 1 else step.size * vectors * lanes)

    # What comes before the unrolled loop, within it, and after it.
    within: list[Statement] = [s for s in loop.body if isinstance(s, Load | Position | Compute) and s.result in varying]
    before: list[Statement] = [s for s in loop.body if s not in within and not isinstance(s, Store)]
    after: list[Statement] = []
    for store, x, q, scale in sums:
        part = Buffer(ArrayType(scale.dtype, ()), "register")
        term, total, scaled = (Temp(scale.dtype) for _ in range(3))
        before.append(Store(part, (0,), Constant(-0.0, scale.dtype)))
        within += [Compute(term, product, (x, q)), Store(part, (0,), term, add)]
        after += [Load(total, part, (0,)), Compute(scaled, product, (total, scale))]
        after.append(store._replace(value=scaled, over=store.over - {loop.counter} | index_symbols((first,))))
    unrolled = Loop(
        vector, vectors, substitute_body(within, {loop.counter: first + lanes * vector.size}), "reduce", "unrolled"
    )
    body = without_unused((*substitute_body(before, {loop.counter: first}), unrolled, *after))
    inner = Loop(lane, lanes, body, "reduce", "vector", (lanes,))
    return inner if steps == 1 else Loop(step, steps, (inner,), "reduce")


def hold_totals(body: Body) -> Body:
    """Keep the lanes' totals of short vector loops through the loop around them, and add up the lanes once after it.

        for j < 32:                                  summing for j < 32:
          vector for k < 16 by 16:           ->        vector for k < 16 by 16:
            y[0] add= x[20*j + k]                        y[0] add= x[20*j + k]

    No lane's run of additions gets longer than `cascade` allows.
    """
    return map_loops(body, lambda loop: loop._replace(mode="summing") if _can_hold(loop) else loop)


def _can_hold(loop: Loop) -> bool:
    if loop.mode != "plain" or loop.role != "reduce" or not isinstance(loop.counter.limit, int):
        return False
    inner = [s for s in loop.body if isinstance(s, Loop) and s.mode == "vector"]
    if len(inner) < len(loop.body) or loop.counter.limit > RUN or any(s.extent != sum(s.widths) for s in inner):
        return False
    stores = [(s, path[0]) for s, path in walk(inner) if isinstance(s, Store) and s.buffer.space != "register"]
    read = {s.buffer for s, _ in walk(inner) if isinstance(s, Load)}
    return all(_is_total(s, loop) and _is_total(s, vector) and s.buffer not in read for s, vector in stores)
