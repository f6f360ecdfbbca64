"""Removes operations whose results nothing reads."""

from dataclasses import replace

from fusetrace.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """`graph` with only the operations that its outputs or effects need."""
    live = set(graph.outputs)
    kept = []
    for op in reversed(graph.ops):
        if op.has_effect or not live.isdisjoint(op.results):
            live.update(op.operands)
            kept.append(op)
    return replace(graph, ops=tuple(reversed(kept)))
