"""Computes a product that is far larger than its operands in blocks of rows, if only sums over it are needed.

Attention is the chief case, and needs no rule of its own. Its scores are such a product, the softmax is elementwise
work and sums over them, and so is the product with the values:

    s = q @ k.T                             for rows in blocks:
    e = np.exp(s - s.max(1)[:, None])           s = q[rows] @ k.T
    o = e / e.sum(1)[:, None] @ v       =>      e = np.exp(s - s.max(1)[:, None])
                                                o[rows] = e / e.sum(1)[:, None] @ v

Memory is then linear in the length, and a block stays in cache. A backward pass is more sums over the same scores. They
get a second loop, which computes its blocks of the scores again. The words here:

| Word | Means | File |
|---|---|---|
| chain | such products, and the elementwise work on them. All its *members* have one shape | `chains.py` |
| sink | a reduction or a product that sums over a member | `chains.py` |
| sweep | one loop over the blocks of a chain, which computes some of its sinks | `sweeps.py` |
| axes | for each axis of a value, the axis of the chain that it runs along, or None | `../axes.py` |
| hidden | of an element, that a triangular mask keeps it from mattering to any sink | `masks.py` |
"""

import collections

from fusetrace.codegen.graph_passes.blocking.chains import Sweep, find_chains, schedule
from fusetrace.codegen.graph_passes.blocking.sweeps import emit_sweep
from fusetrace.codegen.graph_passes.region_pass import in_regions
from fusetrace.codegen.target import Target
from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Graph, Operand

_MOST_SWEEPS = 3  # over one chain; each computes it again, so with more it is better stored
_BLOCK_BYTES = 2**22  # two such blocks stay in a CPU's last cache
_GPU_BLOCK_BYTES = 2**27  # a smaller one would leave a GPU idle


def block_products(graph: Graph, target: Target) -> Graph:
    """`graph` with such loops, or `graph` itself if it has no chain that is larger than a block."""
    block_bytes = _GPU_BLOCK_BYTES if target.is_gpu else _BLOCK_BYTES
    graph = in_regions(graph, lambda region: block_products(region, target))
    chains = find_chains(graph, block_bytes)
    while chains:
        steps = schedule(graph, chains)
        counts = collections.Counter(step.chain for step in steps if isinstance(step, Sweep))
        if max(counts.values()) <= _MOST_SWEEPS:
            break
        chains = [chain for chain in chains if counts[chain] <= _MOST_SWEEPS]
    else:
        return graph

    # The members are emitted whole as well, and are dead.
    b = Builder()
    new: dict[Operand, Operand] = {x: b.param(x.type, x.name) for x in graph.params}
    for step in steps:
        if isinstance(step, Sweep):
            new |= zip([sink.op.result for sink in step.sinks], emit_sweep(b, step, new))
        else:
            b.source = step.source
            new |= zip(step.results, b.replay(step, [new.get(x, x) for x in step.operands]))
    return b.finish(graph.name, [new.get(x, x) for x in graph.outputs])
