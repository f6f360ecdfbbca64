"""Decides how each loop of a kernel runs on a CPU: unrolled, in vectors, or as parallel tasks.

`PASSES` run in order on each distinct body. Each has an example in its own docstring or its module's. To add one, write
a function from body to body, list it here, and give it a case in tests/codegen/test_passes.py.
"""

from fusetrace.codegen.cpu.forwarding import forward_stores
from fusetrace.codegen.cpu.gemm import tile_product
from fusetrace.codegen.cpu.lanes import choose_lanes, privatize_lanes
from fusetrace.codegen.cpu.parallel import parallelize
from fusetrace.codegen.cpu.partition import partition
from fusetrace.codegen.cpu.polls import add_polls
from fusetrace.codegen.cpu.prefetch import prefetch_rows, prefetch_streams
from fusetrace.codegen.cpu.rows import block_rows, jam_rows
from fusetrace.codegen.cpu.scaled_sums import factor_scales, hold_totals
from fusetrace.codegen.cpu.transposing import tile_transposes
from fusetrace.codegen.cpu.vectorize import overlap_tails, vector_widths, vectorize
from fusetrace.codegen.cpu.widening import widen_integers
from fusetrace.codegen.loop_ir.costs import PARALLEL_COST
from fusetrace.codegen.loop_ir.loops import Body
from fusetrace.codegen.loop_ir.pass_list import Context, Pass, run_passes
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.passes.fusion import FusionLimits
from fusetrace.codegen.passes.reshape_loops import coalesce, unroll
from fusetrace.codegen.passes.shrink_buffers import promote
from fusetrace.codegen.passes.split_reductions import cascade, start_reductions
from fusetrace.codegen.target import Target

# A row that costs more than `row_cost` has left the cache before it is read again.
FUSION_LIMITS = FusionLimits(small_cost=PARALLEL_COST, enough_rows=16, row_cost=2**22, nests_control=True)

PASSES: dict[str, Pass] = {
    "coalesce": lambda body, _: coalesce(body),
    "unroll": lambda body, _: unroll(body),  # which makes the loop around a short one innermost
    "promote": lambda body, _: promote(body),
    "forward_stores": lambda body, _: forward_stores(body),
    "choose_lanes": lambda body, context: choose_lanes(body, context.target),
    # After `promote`, since lanes can share no local buffer.
    "vectorize": lambda body, context: vectorize(body, context.target),
    "tile_transposes": lambda body, context: tile_transposes(body, context.target),
    "parallelize": lambda body, context: _parallelize(body, context),  # cuts at multiples of the vector widths
    "cascade": lambda body, _: cascade(body),  # within each task
    "start_reductions": lambda body, _: start_reductions(body),  # once no reduction is split any more
    "jam_rows": lambda body, _: jam_rows(body),
    "prefetch_rows": lambda body, context: prefetch_rows(body, context.target.cache_bytes),
    "partition": lambda body, context: partition(body, lambda loop: vector_widths(loop, context.target)),
    "prefetch_streams": lambda body, _: prefetch_streams(body),  # once `partition` has made the indices affine
    "factor_scales": lambda body, context: factor_scales(body, context.target),  # of each piece of a packed block
    "hold_totals": lambda body, _: hold_totals(body),
    "widen_integers": lambda body, _: widen_integers(body),
    "overlap_tails": lambda body, _: overlap_tails(body),
    "privatize_lanes": lambda body, _: privatize_lanes(body),  # once no pass adds a local buffer any more
    "add_polls": lambda body, _: add_polls(body),
}


def prepare(code: Body | TiledProduct, target: Target) -> list[Body]:
    """The bodies that compute a fused group, before their buffers are shrunk and equal ones are merged."""
    return tile_product(code, target) if isinstance(code, TiledProduct) else [block_rows(code)]


def schedule(body: Body, target: Target, name: str = "kernel") -> list[Body]:
    """The kernels that run `body`. A second one adds up the parts of reductions that tasks made apart."""
    return run_passes(PASSES, body, Context(target, name))


def _parallelize(body: Body, context: Context) -> Body:
    if not context.is_merge:  # a merge is a small fraction of the work
        body, context.merge = parallelize(body)
    return body
