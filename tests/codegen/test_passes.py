"""Every optimising pass has a case that shows its effect, and that stops showing it when the pass is knocked out.

Most passes change only speed, so a comparison with NumPy cannot tell whether they ran. A case is a small function and a
claim about the structure of its plan. To add one, write the claim under `@shows(the_pass, function, *shapes)`,
where a pass of a schedule goes by its name in `PASSES`. The last tests here fail until a new pass has one.
"""

import dataclasses
import inspect
import pkgutil

import numpy as np
import pytest
import scipy.sparse
from loop_cases import LOOP_CASES
from oracle import check, without_source
from pass_cases import CASES, returning, shows
from plans import AVX2

import fusetrace as ft
import fusetrace.codegen.graph_passes
import fusetrace.codegen.passes
import fusetrace.ir.passes
from fusetrace.codegen import pipeline
from fusetrace.codegen.cpu import gemm, prepacking, rows, versions
from fusetrace.codegen.cpu import schedule as cpu
from fusetrace.codegen.cuda import gemm as cuda_gemm
from fusetrace.codegen.cuda import schedule as cuda
from fusetrace.codegen.cuda import teams
from fusetrace.codegen.graph_passes import blocking, sparse_updates
from fusetrace.codegen.legalize import complex_values, draws, fft, gpu, linalg, shapes, sparse
from fusetrace.codegen.llvm import carries
from fusetrace.codegen.loop_ir import nests, products
from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.loops import (
    BreakUnless,
    Call,
    Compute,
    If,
    Load,
    Poll,
    Prefetch,
    Store,
    counter,
    enclose,
    whole_loop,
)
from fusetrace.codegen.loop_ir.program import Group
from fusetrace.codegen.loop_ir.room import padded_bytes
from fusetrace.codegen.loop_ir.traversal import addresses, buffers_of, readdress, walk
from fusetrace.codegen.lower import inlining
from fusetrace.codegen.passes import arena, fusion, merge_kernels, nesting, repeated_steps, shrink_buffers
from fusetrace.codegen.routines.microkernel import DotTile, Tile
from fusetrace.codegen.target import CUDA
from fusetrace.ir import narrow_values
from fusetrace.ir.builder import build
from fusetrace.ir.graph import Constant
from fusetrace.ir.layout import flat_index
from fusetrace.ir.ops import elementwise
from fusetrace.ir.passes import dead_code, expand, folding, hooks, predication, reshaped_writes, simplify, writes
from fusetrace.ir.sizes import Binary, atoms_of, stride_of


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def copies_nothing(plan):
    """Whether the program stores fewer elements than its first argument has, and so cannot have copied it."""
    stored = [np.prod([loop.extent for loop in path]) for s, path in plan.paths if isinstance(s, Store)]
    return sum(stored) < plan.program.inputs[0].type.size


# The passes on the graph


@shows(dead_code.remove_dead_code, lambda x: (np.sin(x), np.cos(x))[1], (9,))
def an_unused_result_is_not_computed(plan):
    return plan.primitives == ["cos"]


@shows(expand.inline_calls, ft.custom_vjp(np.sin, lambda x, g, y: g), (9,))
def a_custom_call_becomes_its_body(plan):
    return plan.primitives == ["sin"]


@shows(simplify.simplify, lambda x: np.sin(x) + np.sin(x), (9,))
def a_common_subexpression_is_computed_once(plan):
    return plan.primitives == ["sin", "add"]


@shows(simplify.simplify, lambda x: np.sin(x.T.T * 1), (9, 8))
def identities_vanish(plan):
    return plan.primitives == ["sin"]


@shows(simplify.simplify, lambda x: ft.fori_loop(0, 9, lambda _, u: u * np.exp(x), x), (9,))
def an_invariant_leaves_its_loop(plan):
    return "exp" in [op.primitive.name for op in plan.graph.ops]


def root_of_constant(size):
    """As a graph, since the tracer would let NumPy compute it."""
    return build("root", [], lambda b, _: [b.emit(elementwise.sqrt, Constant(np.arange(size, dtype=float)))])


@shows(folding.fold, root_of_constant(3), without=returning(None))
def small_constants_are_folded(plan):
    return plan.primitives == []


@shows(folding.fold_weights, root_of_constant(5000), without=returning(None))
def a_large_constant_is_replaced_by_its_result(plan):
    return plan.primitives == []


@shows(expand.lower_scales, ft.grad(lambda x: np.sin(np.sin(x)).sum()), (9,))
def a_derivative_with_nothing_to_mask_is_a_plain_product(plan):
    return "product" in plan.primitives and {"scale", "select"}.isdisjoint(plan.primitives)


def overwritten(x):
    x[0] = x[1]
    x[0] = 2


@shows(writes.order_writes, overwritten, (9, 8))
def a_write_that_is_overwritten_is_dropped(plan):
    return plan.primitives.count("update") == 1


def read_back(x):
    row = np.sin(x[0])
    x[1] = row
    x[2] = row * row


@shows(writes.order_writes, read_back, (9, 80))
def a_value_is_read_back_from_where_it_was_written(plan):
    (sine,) = [op.result for op in plan.graph.ops if op.primitive.name == "sin"]
    return [op.primitive.name for op in plan.graph.ops if sine in op.operands] == ["update"]


def read_late(x):
    old = x.copy()
    x[0] = 1
    return old[0] * 2


@shows(writes.order_writes, read_late, (90, 8))
def a_read_of_old_contents_moves_before_the_write(plan):
    return copies_nothing(plan)


def flat_write(k, u):
    u.ravel()[k] = 1
    return u


@shows(reshaped_writes.write_through_reshapes, lambda x: ft.fori_loop(0, 9, flat_write, x), (90, 80))
def a_write_through_a_reshape_goes_to_the_array(plan):
    targets = [op.operands[0] for op in plan.graph.walk() if op.primitive.name in ("update", "scatter")]
    return [x.shape for x in targets] == [(90, 80)]


# Legalization and lowering


@shows(linalg.expand_linalg, np.linalg.solve, (9, 9), (9,))
def a_solve_is_our_own_code(plan):
    return "linalg" not in plan.primitives


@shows(fft.expand_ffts, lambda x: np.fft.rfft(x).real, (90,))
def a_transform_is_our_own_code(plan):
    return "fft" not in plan.primitives


BAND = scipy.sparse.eye_array(9, k=1, format="csr")


@shows(sparse.expand_sparse, lambda x: BAND @ x, (9,))
def a_sparse_product_is_a_routine(plan):
    return "sparse_product" not in plan.primitives


GENERATOR = np.random.default_rng(0)


@shows(draws.expand_draws, lambda x: x + GENERATOR.normal(), (9,), target=dataclasses.replace(AVX2, has_numpy=True))
def a_draw_does_not_enter_python(plan):
    return "draw" not in plan.primitives


@shows(complex_values.without_complex, lambda x: np.exp(1j * x).real, (9,))
def no_complex_value_is_left(plan):
    return all(x.dtype.kind != "c" for op in plan.graph.ops for x in op.results)


def repeated_index(x, v):
    x[(v > 0) * 2] = v


@shows(gpu.for_gpu, repeated_index, (9,), (40,), target=CUDA)
def racing_writes_first_find_their_winner(plan):
    return "gather" in plan.primitives


def store_all(ops, *_):
    return set(ops)


@shows(inlining.choose_stored, lambda x: np.exp(x.T[::-1] + 1) * 2, (90, 80), without=store_all)
def views_and_arithmetic_get_no_buffer(plan):
    return len(plan.statements(Store)) == 1


@shows(inlining.choose_stored, lambda x: np.concatenate([x, x * 2])[::-1] + 1, (9000,), without=store_all)
def a_large_concatenation_gets_no_buffer(plan):
    return plan.program.arena_bytes == 0


@shows(inlining._Chooser.pays_to_store, lambda x, v: x * np.exp(v), (90, 80), (80,), without=returning(False))
def costly_work_is_not_repeated_for_each_row(plan):
    paths = [path for s, path in plan.paths if isinstance(s, Compute) and s.primitive.name == "exp"]
    return [[loop.extent for loop in path] for path in paths] == [[80]]


def first_row(x):
    x[0] = 1


@shows(inlining.overwrites, first_row, (90, 8), without=returning({}))
def a_write_is_in_place(plan):
    return copies_nothing(plan)


@shows(nests.arrange, lambda x: x.T.sum(1), (90, 80))
def the_innermost_loop_walks_along_memory(plan):
    (x,) = [b for b in plan.buffers("memory") if b.type.size == 90 * 80]
    return {stride_of(s.at[0], loop.counter) for s, loop in plan.accesses("vector") if s.buffer is x} == {1}


@shows(nests.arrange, lambda x: x.T.ravel() + 1, (90, 80))
def a_reshape_needs_no_division(plan):
    atoms = [atom for kernel in plan.kernels for at in addresses(kernel.body) for atom in atoms_of(at)]
    return not any(isinstance(atom, Binary) for atom in atoms)


# Fusion


def a_group_for_each_nest(steps, *_):
    return [Group(enclose([whole_loop(c) for c in s.counters], s.body), list(s.ops), "") for s in steps]


@shows(fusion.fuse, softmax, (500, 300), without=a_group_for_each_nest)
def the_nests_of_a_softmax_share_their_rows(plan):
    return len(plan.groups) == 1


@shows(fusion.fuse, lambda x, y: (x + 1, y.sum()), (9,), (8, 7), without=a_group_for_each_nest)
def small_unrelated_nests_share_a_launch(plan):
    return len(plan.launches) == 1


@shows(
    products.TiledProduct.can_take, lambda a, b: np.maximum(a @ b + 1, 0), (90, 80), (80, 70), without=returning(False)
)
def elementwise_work_joins_a_product_as_its_epilogue(plan):
    return len(plan.groups) == 1 and plan.program.arena_bytes == 0


@shows(fusion._drawback, lambda x: (x.cumsum(), np.exp(x)), (10**5,), without=returning(""))
def a_serial_loop_does_not_hold_back_a_free_one(plan):
    return plan.is_threaded


def stays_between_launches(step, setting):
    bodies = [fusion.fuse(body, setting.arguments, setting.limits) for body in step.bodies]
    control = Control(step.op, bodies, step.buffers, step.scalar, step.counter, step.extent)
    return fusion._Node(fusion.Footprint(), 0, 10**9, [step.op], control)


def recurrence(x):
    return ft.fori_loop(0, 1000, lambda _, u: u[::-1] * 0.5 + 1, x)


@shows(fusion._control, recurrence, (4,), without=stays_between_launches)
def a_loop_around_a_small_kernel_moves_into_it(plan):
    return not any(isinstance(step, Control) for step in plan.program.steps)


@shows(
    fusion._control, lambda x: ft.while_loop(lambda t: t < 9, lambda t: t + 1, x), (), without=stays_between_launches
)
def a_while_loop_takes_many_steps_in_a_launch(plan):
    return bool(plan.statements(BreakUnless))


@without_source
def many_sweeps(x):
    for k in range(1, 120):
        x[k] = np.sin(x[k - 1]) * x[k] + x[k - 1] * 0.5


@shows(repeated_steps.repeated_kinds, many_sweeps, (120, 40), without=returning({}))
def the_steps_of_a_long_python_loop_do_not_fuse(plan):
    return len(plan.statements(Store)) == 1


@shows(repeated_steps.regular_starts, many_sweeps, (120, 40), without=returning(set()))
def the_steps_of_a_long_python_loop_are_not_packed_together(plan):
    return len(plan.statements(Store)) == 1


def smoothed_peak(x):
    peak = x[0]
    for v in x:
        if v > peak:
            peak = np.sqrt(v * peak)
    return peak


@shows(nesting.has_room, smoothed_peak, (500,), without=returning(False))
def a_branch_in_a_loop_needs_no_launch(plan):
    return len(plan.launches) == 1 and bool(plan.statements(Store))


def halvings(x):
    while x[0] > 1:
        if x[1] > x[0]:
            x[1] -= 1
        x[0] /= 2


@shows("add_polls", halvings, (2,))
def a_loop_within_a_kernel_can_be_interrupted(plan):
    return bool(plan.statements(Poll))


@shows(shapes.check_shapes, lambda x, y: x[x > 0] @ y, (9,), (4,))
def a_length_from_data_is_compared_when_the_program_runs(plan):
    return "check" in plan.primitives


@shows(predication.predicate_selections, lambda x: np.exp(x[x > 0]).sum(), (900,))
def a_masked_sum_needs_no_compact_copy(plan):
    return "bind_size" not in plan.primitives


# Kernels and their memory


def only_flatten(body, _):
    return readdress(body, lambda buffer, at: (buffer, (flat_index(at, buffer.type.shape),)))


@shows(shrink_buffers.shrink_buffers, softmax, (500, 300), without=only_flatten)
def what_stays_in_a_kernel_takes_one_row(plan):
    return plan.program.arena_bytes == 0 and max(b.type.size for b in plan.buffers("local")) == 300


def a_kernel_for_each(bodies):
    return [merge_kernels.Use(body, {b: b for b in buffers_of(body)}, {}) for body in bodies]


@shows(merge_kernels.merge_kernels, lambda a, b, c: (a @ b) @ c, *[(64, 64)] * 3, without=a_kernel_for_each)
def equal_products_are_compiled_once(plan):
    return (len(plan.launches), len(plan.kernels)) == (2, 1)


@shows(merge_kernels.merge_kernels, many_sweeps, (120, 40), without=a_kernel_for_each)
def kernels_that_differ_in_an_offset_take_it_as_a_parameter(plan):
    return [len(kernel.sizes) for kernel in plan.kernels] == [1]


def side_by_side(steps):
    buffers = list(dict.fromkeys(buffer for step in steps for buffer in step))
    ends = np.cumsum([0, *map(padded_bytes, buffers)]).tolist()
    return dict(zip(buffers, ends)), ends[-1]


@shows(arena.plan_arena, lambda a: a @ (a @ (a @ (a @ (a @ a)))), (64, 64), without=side_by_side)
def four_temporaries_take_the_room_of_two(plan):
    return plan.program.arena_bytes == 2 * 64 * 64 * 8


# The CPU's schedule


@shows("coalesce", lambda x: x + 1, (90, 7))
def contiguous_rows_are_one_loop(plan):
    return [loop.extent for loop in plan.loops()] == [90 * 7]


@shows("unroll", lambda x, v: x * v, (90, 3), (3,))
def a_short_axis_is_unrolled_within_the_vector_loop(plan):
    return [(loop.extent, loop.mode) for loop in plan.loops()] == [(90, "vector"), (3, "unrolled")]


def normalized(x):
    e = np.exp(x)
    return e / e.sum(1, keepdims=True)


@shows("promote", normalized, (90, 3))
def a_short_row_stays_in_registers(plan):
    return bool(plan.buffers("register")) and not plan.buffers("local")


@shows("vectorize", lambda x: x + 1, (90,))
def a_free_loop_runs_in_vectors(plan):
    return [loop.widths for loop in plan.loops("vector")] == [(16, 10)]


@shows("tile_transposes", lambda x: x.T + 1, (300, 300))
def a_transpose_is_read_through_a_tile(plan):
    return {stride_of(s.at[0], loop.counter) for s, loop in plan.accesses("vector")} == {1}


@shows("parallelize", np.exp, (10**5,))
def a_large_map_is_cut_into_tasks(plan):
    return plan.is_threaded and not plan.splits_a_reduction


@shows("parallelize", np.sum, (10**5,))
def a_large_sum_is_cut_into_tasks_and_merged(plan):
    return plan.is_threaded and plan.splits_a_reduction


def longest_run(plan):
    """The most terms that are added to one total, or to one lane of it, one after another."""

    def steps(loop):
        return -(-loop.counter.limit // (loop.widths[0] if loop.mode == "vector" else 1))

    sums = [(s, path) for s, path in plan.paths if isinstance(s, Store) and s.combine]
    return max(max(steps(loop) for loop in path if loop.counter in s.over) for s, path in sums)


@shows("cascade", np.sum, (30_000,))
def a_long_sum_is_a_tree_of_short_ones(plan):
    return longest_run(plan) <= 32


@shows("cascade", lambda x: x.sum(0), (2000, 9))
def a_long_sum_of_rows_is_a_tree_of_short_ones(plan):
    return longest_run(plan) <= 32


@shows("start_reductions", np.sum, (90,))
def a_total_is_cleared_before_its_loop(plan):
    return [(bool(s.combine), len(path)) for s, path in plan.paths if isinstance(s, Store)] == [(False, 0), (True, 1)]


@shows("jam_rows", lambda x, v: x @ v, (40, 200), (200,))
def four_rows_share_each_load_of_a_vector(plan):
    return [loop.extent for s, loop in plan.accesses("unrolled") if isinstance(s, Load)] == [4, 4]


@shows("prefetch_rows", softmax, (200, 400))
def the_next_row_is_prefetched(plan):
    return len({hint.buffer for hint in plan.statements(Prefetch)}) == 2  # the argument and the result


@shows("prefetch_streams", lambda x: x[1:] - x[:-1], (2_200_000,))
def each_stream_through_a_huge_array_has_one_prefetch(plan):
    return [hint.is_near for hint in plan.statements(Prefetch)] == [True, True]


@shows(rows.block_rows, lambda x: np.log(x.max(1) ** 2 + 1), (90, 20))
def work_that_is_done_once_a_row_runs_in_vectors(plan):
    logs = [path for s, path in plan.paths if isinstance(s, Compute) and s.primitive.name == "log"]
    return [path[-1].mode for path in logs] == ["vector"]


@shows("partition", lambda x: np.roll(x, 3000) + x, (9000,))
def a_vector_loop_is_cut_at_the_seam_of_a_concatenation(plan):
    return {stride_of(s.at[0], loop.counter) for s, loop in plan.accesses("vector")} == {1}


@shows(products.is_tiled, np.matmul, (90, 80), (80, 70), without=returning(False))
def a_large_product_runs_in_a_microkernel(plan):
    return bool(plan.calls(Tile))


def plain_loops(product, *_):
    """A product whose operands are read and whose epilogue runs, with no tiles."""
    counters = product.batch + product.rows + product.columns
    terms = enclose([whole_loop(c) for c in product.summed], product.left.body + product.right.body)
    first = Load(product.result, product.left.load.buffer, (0, 0))
    return [enclose([whole_loop(c) for c in counters], [*terms, first, *product.epilogue])]


@shows(gemm.tile_product, np.matmul, (200, 200), (200, 200), without=plain_loops)
def a_product_is_packed_and_shared_among_tasks(plan):
    return bool(plan.calls(Tile)) and plan.is_threaded and plan.program.scratch_needs[0] > 0


@shows(carries.holdable, recurrence, (4,), without=returning({}))
def a_small_carry_stays_in_registers(plan):
    return plan.stages.emitted.text.count("alloca double") == 4  # a variable for each element; only LLVM IR has them


# The GPU's schedule


@shows("coalesce", lambda x: x + 1, (90, 7), target=CUDA)
def contiguous_rows_are_one_grid(plan):
    return [(loop.extent, loop.mode) for loop in plan.loops()] == [(90 * 7, "grid")]


@shows("unroll", lambda x, v: x * v, (90, 3), (3,), target=CUDA)
def a_thread_takes_a_whole_short_row(plan):
    return [(loop.extent, loop.mode) for loop in plan.loops()] == [(90, "grid"), (3, "unrolled")]


def one_thread(body, _):
    return enclose([whole_loop(counter("only", 1))._replace(mode="grid", widths=(32,))], body)


@shows("map_tasks", np.exp, (9000,), without=one_thread, target=CUDA)
def each_element_gets_a_thread(plan):
    return [launch.tasks for launch in plan.launches] == [9000]


@shows(teams.suits_threads, softmax, (90, 300), without=returning(True), target=CUDA)
def a_long_row_gets_a_block(plan):
    return [loop.extent for loop in plan.loops("blocks")] == [90]


@shows("share_loops", lambda x: x.sum(1), (90, 2000), target=CUDA)
def neighbouring_threads_read_neighbouring_elements(plan):
    reads = [(s, path) for s, path in plan.paths if isinstance(s, Load) and s.buffer.type.size == 90 * 2000]
    return [stride_of(s.at[0], loop.counter) for s, path in reads for loop in path if loop.mode == "threads"] == [1]


@shows("share_starts", lambda x: x.max(2).sum(1), (90, 8, 300), target=CUDA)
def no_statement_is_run_by_all_threads_of_a_block(plan):
    return all(any(loop.mode == "threads" for loop in path) for _, path in plan.paths)


@shows(cuda._cut_reduction, np.sum, (10**5,), without=returning(None), target=CUDA)
def a_lone_sum_is_cut_into_blocks(plan):
    return plan.is_threaded and plan.splits_a_reduction


@shows("cascade", lambda x: x.sum(0), (60, 900), target=CUDA)
def a_threads_sum_is_a_tree_of_short_ones(plan):
    return longest_run(plan) <= 32


@shows("start_reductions", lambda x: x.sum(0), (9, 900), target=CUDA)
def a_thread_clears_its_total(plan):
    return [bool(s.combine) for s in plan.statements(Store)] == [False, True]


@shows("place_locals", softmax, (90, 300), target=CUDA)
def local_buffers_move_to_shared_memory_and_the_stack(plan):
    return bool(plan.buffers("shared") and plan.buffers("private")) and not plan.buffers("local")


@shows(cuda_gemm.tile_product, np.matmul, (200, 200), (200, 200), without=plain_loops, target=CUDA)
def a_product_stages_its_tiles_in_shared_memory(plan):
    return len(plan.buffers("shared")) >= 2


def joined_late(x, w):
    scale = (x * x).sum(1, keepdims=True)
    return (w * 2).sum(0), (w * x / scale).sum(0)


@shows(fusion._should_merge, joined_late, (300, 200), (300, 200), without=returning(False))
def two_groups_merge_once_they_share_an_array(plan):
    return len(plan.groups) == 1


@shows(products.TiledProduct.is_symmetric, lambda a: a.T @ a, (300, 300), without=returning(False))
def a_symmetric_product_skips_the_blocks_above_the_diagonal(plan):
    return any(isinstance(s, If) and any(isinstance(x, Call) for x, _ in walk(s.then)) for s, _ in plan.paths)


def quantized(x, w, scales):
    """A row times bytes in blocks of 32. The sort keeps the bytes from being computed in the product."""
    levels = np.sort(w.astype(np.uint8))
    return (((levels >> 4).astype(np.int8) - 8) * scales.astype(np.float32)).reshape(50, -1) @ x.astype(np.float32)


QUANTIZED = quantized, (320,), (50, 10, 32), (50, 10, 1)


@shows("factor_scales", *QUANTIZED)
def no_weight_is_multiplied_by_its_scale(plan):
    return not any(s.primitive is elementwise.multiply for s in plan.statements(Compute))


@shows("hold_totals", *QUANTIZED)
def the_lanes_are_added_up_once_for_all_blocks(plan):
    return bool(plan.loops("summing"))


@shows("widen_integers", *QUANTIZED)
def bytes_are_unpacked_as_int32(plan):
    return [s.result.dtype for s in plan.statements(Compute) if s.primitive is elementwise.right_shift] == [np.int32]


@shows("overlap_tails", ft.jit(softmax, shapeless=True), (90, 200))
def rows_of_any_length_end_in_a_whole_vector(plan):
    return all(loop.overlaps for loop in plan.loops("vector"))


@shows(versions.versions, ft.jit(softmax, shapeless=True), (900, 3), without=lambda body: [(body, 1)])
def rows_as_short_as_the_examples_have_their_own_kernel(plan):
    return any(loop.extent == 3 for loop in plan.loops("unrolled"))


@shows(
    narrow_values.widened_values,
    lambda x, w: x @ np.sort(w.astype("i1")).T,
    (70, 300),
    (900, 300),
    without=returning(set()),
)
def narrow_weights_are_widened_in_the_product(plan):
    return any(isinstance(g.group.code, products.TiledProduct) and g.group.code.right.has_prologue for g in plan.groups)


@shows(gemm._Tiling.can_skip_packing, lambda x, w: x @ w.T, (8, 256), (900, 256), without=returning(False))
def few_rows_read_the_weights_where_they_lie(plan):
    return len(plan.calls(DotTile)) == len(plan.statements(Call)) == 1


@shows(gemm._Tiling.reading_ahead, lambda x, w: x @ w.T, (60, 256), (900, 256), without=lambda _, call, *__: call)
def few_rows_ask_for_the_next_weights(plan):
    return all(call.routine.prefetches for call in plan.calls(Tile))


@shows(gemm._Tiling.place_in_result, np.matmul, (200, 32), (32, 240), without=returning(None))
def short_sums_go_straight_to_the_result(plan):
    return any(call.pointers[0].buffer.space == "memory" for call in plan.calls(Tile))


@shows(
    prepacking.pack_invariants, lambda h, w: ft.fori_loop(0, 9, lambda _, h: np.tanh(h @ w.T), h), (60, 200), (200, 200)
)
def a_loop_does_not_pack_its_weights_in_each_step(plan):
    return len(plan.calls(Tile)) == len(plan.statements(Call))


@shows(rows._streams_rows, np.matmul, (4096, 500), (500,), without=returning(False))
def jammed_rows_of_a_large_matrix_lie_far_apart(plan):
    return any(stride_of(s.at[0], loop.counter) > 500 for s, loop in plan.accesses("unrolled"))


@shows(blocking.block_products, lambda q, k, v: softmax(q @ k.T) @ v, (2000, 16), (2000, 16), (2000, 16))
def attention_never_holds_all_scores(plan):
    return plan.program.arena_bytes < 2000 * 2000 * 8 // 2


def embedding_step(table, rows):
    grad = np.zeros_like(table)
    np.add.at(grad, rows[:, 0].astype(int), rows)
    table -= 0.1 * grad


@shows(sparse_updates.sparsify_updates, embedding_step, (20_000, 16), (50, 16))
def only_the_used_rows_are_updated(plan):
    return plan.program.arena_bytes < plan.program.inputs[0].type.nbytes // 10


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.claim.__name__)


@each_case
def test_with_the_pass(case):
    assert case.holds()


@each_case
def test_without_the_pass(case, monkeypatch):
    monkeypatch.setattr(hooks, "verify_passes", False)  # what follows a missing pass may break an invariant
    case.knock_out(monkeypatch)
    assert not case.holds()


@pytest.mark.parametrize("case", LOOP_CASES, ids=lambda case: case.claim.__name__)
def test_a_loop_still_gives_what_python_does(case):
    check(case.function, *case.arguments, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("schedule", [cpu, cuda], ids=["cpu", "cuda"])
def test_every_pass_of_a_schedule_has_a_case(schedule):
    covered = {case.the_pass for case in CASES if case.target.is_gpu == (schedule is cuda)}
    assert not schedule.PASSES.keys() - covered


def test_every_pass_that_expands_has_a_case():
    expanding = {name for name in pipeline.GRAPH_PASSES if name.startswith("expand_")}
    assert expanding
    assert not expanding - {case.the_pass.__name__ for case in CASES if callable(case.the_pass)}


def test_every_pass_that_legalizes_has_a_case():
    assert not pipeline.LEGALIZE.keys() - {case.the_pass.__name__ for case in CASES if callable(case.the_pass)}


@pytest.mark.parametrize(
    "package",
    [fusetrace.ir.passes, fusetrace.codegen.passes, fusetrace.codegen.graph_passes],
    ids=["ir", "codegen", "graph"],
)
def test_every_module_of_passes_has_a_case(package):
    scheduled = [*cpu.PASSES.values(), *cuda.PASSES.values()]  # which the test above holds to their cases
    called = [function for run in scheduled for function in inspect.getclosurevars(run).globals.values()]
    knocked_out = [case.the_pass for case in CASES if callable(case.the_pass)]
    covered = {getattr(function, "__module__", None) for function in (*scheduled, *called, *knocked_out)}
    names = {module.name for module in pkgutil.iter_modules(package.__path__)} - {
        "hooks",
        "optimize",
        "resize",
        "axes",
        "intervals",
        "region_pass",
    }
    assert not {f"{package.__name__}.{name}" for name in names} - covered
