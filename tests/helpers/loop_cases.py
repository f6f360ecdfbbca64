"""The cases of the passes on loops that users write. `tests/codegen/test_passes.py` runs them."""

import numpy as np
from pass_cases import CASES, returning, shows

import fusetrace as ft
from fusetrace.codegen.cpu import lanes, parallel
from fusetrace.codegen.graph_passes import columns, distribution, if_conversion, ranges, scatters, step_products
from fusetrace.codegen.legalize.linalg import expand_linalg
from fusetrace.codegen.loop_ir.control import controls
from fusetrace.codegen.loop_ir.loops import Check, Compute, If, Load, Store
from fusetrace.codegen.lower import rotation
from fusetrace.codegen.passes import independence, tiling
from fusetrace.ir.ops import sizing
from fusetrace.ir.sizes import stride_of
from fusetrace.ir.transforms import lasting, residuals
from fusetrace.tracer.control_flow.merging import patterns
from fusetrace.tracer.trace import current

_FIRST = len(CASES)
IN_ORDER = returning("they depend")


def computed(plan):
    return {s.primitive.name for s in plan.statements(Compute)}


def hashed(x):
    total, k = x[0], 1
    for _ in range(100):
        k = (5 * k + 3) % len(x)
        total += x[k]
    return total


@shows(ranges.propagate_ranges, hashed, (9,))
def an_index_that_is_proved_needs_no_check(plan):
    return not plan.statements(Check) and "select" not in computed(plan)


def sift(x):
    node = 0
    while 2 * node + 2 < len(x):
        node = 2 * node + (1 if x[2 * node + 1] > x[2 * node + 2] else 2)
    return x[node]


@shows(ranges.propagate_ranges, sift, (999,))
def a_carried_index_neither_overflows_nor_counts_from_the_end(plan):
    return all(op.params.error == "IndexError" for op in plan.graph.walk() if op.primitive.name == "check") and (
        plan.primitives.count("select") <= 2
    )


def escape(x):
    steps = np.zeros(len(x), np.int32)
    for i in range(len(x)):
        z, n = 0.0, 0
        while n < 50 and abs(z) < 2:
            z, n = z * z + x[i], n + 1
        steps[i] = n
    return steps


@shows(ranges.propagate_ranges, escape, (99,))
def a_counter_is_bounded_by_the_test_of_its_loop(plan):
    return not plan.statements(Check)


def clipped(x):
    for i in range(len(x)):
        x[i] = x[i] * 2 if x[i] > 0 else 0.0
    return x


@shows(if_conversion.convert_branches, clipped, (99,))
def a_small_branch_leaves_a_plain_vector_loop(plan):
    return not plan.statements(If) and bool(plan.loops("vector"))


def likelihood(x):
    total = 0.0
    for v in x:
        total += np.log1p(np.exp(v))
    return total


@shows(distribution.distribute_loops, likelihood, (999,))
def the_terms_of_a_running_total_are_computed_in_vectors(plan):
    return any(
        isinstance(s, Compute) and s.primitive.name == "exp" and path[-1].mode == "vector" for s, path in plan.paths
    )


def sweeps(x):
    for row in range(len(x)):
        for k in range(1, x.shape[1]):
            x[row, k] /= 3 + x[row, k - 1] ** 2
    return x


@shows(independence.find_dependence, sweeps, (301, 200), without=IN_ORDER)
def independent_steps_run_on_threads(plan):
    return any(loop.number is not None for loop in plan.loops("parallel"))


def eliminate(a):
    for k in range(12):
        for i in range(k + 1, len(a)):
            a[i, k:] -= 0.1 * a[i, k] * a[k, k:]
    return a


@shows(independence.find_dependence, eliminate, (400, 400), without=IN_ORDER)
def steps_may_all_read_a_row_that_none_writes(plan):
    return any(loop.number is not None for loop in plan.loops("parallel"))


@shows("choose_lanes", sweeps, (301, 200))
def recurrences_run_side_by_side(plan):
    return any(
        loop.mode == "masked" and any(inner.role == "serial" for inner in loop.body if hasattr(inner, "role"))
        for loop in plan.loops()
    )


@shows("choose_lanes", escape, (99,))
def while_loops_run_side_by_side(plan):
    return any([loop.mode for loop in path[-2:]] == ["masked", "endless"] for _, path in plan.paths)


def by_columns(x):
    y = np.empty_like(x)
    for j in range(x.shape[1]):
        for i in range(len(x)):
            y[i, j] = 2 * x[i, j]
    return y


@shows("choose_lanes", by_columns, (70, 64))
def lanes_follow_memory_whatever_the_order_of_the_loops(plan):
    return [loop.extent for loop in plan.loops("masked")] == [64]


@shows("privatize_lanes", escape, (99,))
def each_lane_has_its_own_variables(plan):
    return bool(plan.buffers("lanes")) and not plan.buffers("local")


def recurrence(x):
    for k in range(1, len(x)):
        x[k] += x[k - 1] * 0.5
    return x


@shows("forward_stores", recurrence, (99,))
def a_step_does_not_load_what_the_one_before_stored(plan):
    return (
        sum(
            isinstance(s, Load) and s.buffer.space == "memory"
            for s, path in plan.paths
            if path and path[-1].role == "serial"
        )
        == 1
    )


def leapfrog(u):
    old = u * 0.5
    for _ in range(41):
        new = 2 * u - old + 0.1 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
        old, u = u, new
    return u, old


@shows(rotation.plan_rotation, leapfrog, (9000,), without=returning({}))
def a_loop_trades_arrays_and_copies_none(plan):
    (loop,) = controls(plan.program.steps)
    kernels = [launch.kernel for group in loop.bodies[0] for launch in group.launches]
    stored = {s.buffer for s, path in plan.paths if isinstance(s, Store) and any(path[0] in k.body for k in kernels)}
    return len(stored) == 1


@shows(scatters.split_scatters, lambda x: np.bincount((abs(x) * 9).astype(int) % 50, x, 50), (200_003,))
def a_histogram_is_counted_on_threads(plan):
    return any(
        isinstance(s, Store)
        and s.combine
        and s.buffer.type.ndim == 2
        and path[0].mode == "parallel"
        and path[-1].role == "serial"
        for s, path in plan.paths
    )


@shows(expand_linalg, lambda a: (np.linalg.inv(a), np.linalg.det(a)), (99, 3, 3))
def small_matrices_are_factored_in_vectors(plan):
    return any(
        isinstance(s, Compute) and s.primitive.name == "divide" and any(loop.mode == "vector" for loop in path)
        for s, path in plan.paths
    )


def filter_rows(x):
    for k in range(1, x.shape[1]):
        x[:, k] += np.cos(0.1 * k) * x[:, k - 1]
    return x


@shows(tiling.tile_steps, filter_rows, (1001, 90), without=returning(None))
def a_tile_of_rows_goes_through_all_steps(plan):
    return any(path[0].mode == "parallel" and any(loop.role == "serial" for loop in path) for _, path in plan.paths)


def density(x):
    out = np.empty(40)
    for k in range(40):
        out[k] = np.sum((x > 0.1 * k) * x)
    return out


@shows(lanes._streaming, density, (2**22 + 5,), without=returning(0))
def steps_in_lanes_share_one_pass_over_a_large_array(plan):
    return bool(plan.loops("masked"))


def survivors(x):
    while len(x) > 5:
        x = x[x > x.mean()] * 0.5
    return x


def _always_zeros(x, room, old=None):
    return sizing.padded(current(), x, room)


@shows(patterns.fitted, survivors, (9999,), without=_always_zeros)
def a_shrinking_array_costs_only_its_length(plan):
    (loop,) = [op for op in plan.graph.ops if op.primitive.name == "while"]
    carries = loop.params.inputs(loop.params.body.params).carries
    return any(op.primitive.name == "update" and op.operands[0] in carries for op in loop.params.body.ops)


def recurrent(w, xs):
    h = np.zeros(len(w))
    for x in xs:
        h = np.tanh(w @ x + 0.1 * h)
    return h


@shows(step_products.hoist_step_products, recurrent, (50, 40), (60, 40))
def the_inputs_of_all_steps_are_multiplied_at_once(plan):
    return "contract" in [op.primitive.name for op in plan.graph.ops]


def lower_gram(a):
    c = np.zeros((len(a), len(a)))
    for i in range(len(a)):
        for k in range(a.shape[1]):
            c[i, : i + 1] += a[i, k] * a[: i + 1, k]
    return c


@shows(columns.transpose_columns, lower_gram, (130, 70))
def columns_that_are_read_again_and_again_become_rows(plan):
    loads = [(s, path[-1]) for s, path in plan.paths if isinstance(s, Load) and any(x.role == "serial" for x in path)]
    return {stride_of(s.at[0], loop.counter) for s, loop in loads if loop.mode == "vector"} == {0, 1}


def orthogonalize(a, q):
    for j in range(a.shape[1]):
        a[:, j] -= q * (q @ a[:, j])
    return a


@shows(parallel._writes_columns, orthogonalize, (300, 603), (300,), without=returning(False))
def tasks_that_write_columns_are_wide(plan):
    return {(path[0].extent, path[1].mode) for _, path in plan.paths if len(path) > 2} == {(3, "masked")}


LOOP_CASES = CASES[_FIRST:]


def cholesky(a):
    a = a + 999 * np.eye(len(a))
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
    return a.sum()


@shows(lasting.LastingReads.serves, ft.grad(cholesky), (100, 100), without=returning(False))
def the_backward_pass_reads_what_lasts_from_the_result(plan):
    return all(x.type.ndim < 3 for op in plan.graph.walk() for x in op.results)


def distances(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(len(x)):
            total += (x[i] - 2 * x[j]) ** 2
    return total


@shows(residuals.Residuals._note_if_cheap, ft.grad(distances), (300,), without=returning(None))
def cheap_work_is_repeated_and_not_saved(plan):
    return plan.program.arena_bytes < 8 * plan.program.inputs[0].type.nbytes
