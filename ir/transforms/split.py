"""Partial evaluation: splits a graph into what some parameters suffice for, and what must wait for the *late* ones.

Reverse mode uses it to part the primal computation from the one that is linear in the tangents, and loops use it to
hoist invariants. The early values that the late graph reads are its *residuals*. With `%dx` late:

    func f(%x: f32[4], %dx: f32[4]) {        early(%x: f32[4]) {
      %2: f32[4] = sin(%x)                     %1: f32[4] = sin(%x)
      %3: f32[4] = cos(%x)             =>      %2: f32[4] = cos(%x)
      %4: f32[4] = scale(%dx, %3)              return %1, %2
      return %2, %4                          }
    }                                        late(%0: f32[4], %dx: f32[4]) {
                                               %2: f32[4] = scale(%dx, %0)
                                               return %2
                                             }
"""

from collections.abc import Iterable
from typing import NamedTuple

from fusetrace.ir.builder import Builder, pick
from fusetrace.ir.graph import Flags, Graph, Op, Operands, Params, Primitive
from fusetrace.ir.ops import movement
from fusetrace.ir.ops.indexing import GatherParams, SliceParams
from fusetrace.ir.passes.dead_code import remove_dead_code
from fusetrace.ir.region import Region, either
from fusetrace.ir.rule_builders import Splitter
from fusetrace.ir.scopes import Local, locals_in, mentioned_in
from fusetrace.ir.sizes import bounds_of, proved_negative
from fusetrace.ir.transforms.lasting import LastingReads
from fusetrace.ir.transforms.residuals import Enclosure, Residuals, default_memory
from fusetrace.ir.varying import window_conditions


class Split(NamedTuple):
    """Two graphs that together are one.

    `early` takes the parameters that are not late, and gives the outputs that are not, then residuals.
    `late` takes the residuals and then the late parameters, and gives the late outputs.
    """

    early: Graph
    late: Graph
    late_outputs: list[bool]
    # Maps the position of each residual that a loop's result can stand for to that of its carry among `early.outputs`.
    finals: dict[int, int]

    @property
    def residuals(self) -> Operands:
        """The outputs of `early` that `late` needs."""
        return self.early.outputs[self.late_outputs.count(False) :]


class _PartialEvaluator(Splitter):
    """Keeps the operations that depend on a late value, and sends the others to the `early` builder."""

    def __init__(
        self, is_linear: bool, late_symbols: Iterable[Local], memory: int | None, within: Enclosure | None
    ) -> None:
        super().__init__(memory or default_memory(), within is not None, within.lends if within else True)
        self.is_linear = is_linear
        self.staying: frozenset[Op] = frozenset()  # late, whatever they depend on
        self.bound.update(late_symbols)  # the symbols of the late graph, to which its own bindings are added

    def replay(self, op: Op, operands: Operands) -> Operands:
        return (
            self.apply_late(op.primitive, operands, op.params) if op in self.staying else super().replay(op, operands)
        )

    def apply(self, primitive: Primitive, operands: Operands, params: Params) -> Operands:
        late = [x in self.late for x in operands]
        is_late = any(late) or bool(self.bound and self.bound & mentioned_in(params))
        if not is_late and (self.is_linear or _is_safe_to_hoist(primitive, operands, params)):
            return self.apply_early(primitive, operands, params)
        if self.is_linear and primitive is movement.barrier:  # it would make its early operands late too
            return operands
        if self.is_linear and isinstance(primitive, Region) and any(late):
            return primitive.split(self, operands, late, params)
        return self.apply_late(primitive, operands, params)


def split(
    graph: Graph,
    late: Flags,
    forced: Flags | None = None,
    is_linear: bool = True,
    index: Local | None = None,
    within: Enclosure | None = None,
    memory: int | None = None,
    staying: frozenset[Op] = frozenset(),
) -> Split:
    """Split `graph` at its `late` parameters. The `forced` outputs come from the late graph in any case.

    If the late graph `is_linear`, regions are split too, so that it can be transposed. If not, regions and
    effects all stay late, so that the early graph is safe to run when the whole would not have run.
    So does all that mentions the loop's `index`, and what is `staying`.

    The halves of a body `within` a region share no symbol but its index. Loops may save about `memory` bytes.
    """
    b = _PartialEvaluator(is_linear, [index] if index else [], memory, within)
    arguments = [(b if flag else b.early).param(x.type, x.name) for x, flag in zip(graph.params, late, strict=True)]
    b.staying = staying
    b.late.update(b.params)
    b.stable.update(pick(arguments, within.stable) if within else ())
    outputs = b.inline(graph, arguments)
    flags = [x in b.late for x in outputs]
    flags = either(flags, forced or flags)
    # This one still reads early values, which become its first parameters or are recomputed in it.
    open_graph = remove_dead_code(b.finish(graph.name, pick(outputs, flags)))
    read = (*open_graph.outputs, *[x for op in open_graph.ops for x in op.operands])
    if within:
        stable: Operands = pick(arguments, within.stable)
        carries = [(arguments[n], end) for n, end, is_late in zip(within.carries, outputs, flags) if not is_late]
        lasting = LastingReads(carries, b.early.ops, within.counter, within.is_reversed)
    else:
        stable = [] if is_linear else b.early.params  # after hoisting, the loop can still read its old constants
        lasting = LastingReads([], b.early.ops, index=None, is_reversed=False)
    residuals = Residuals(b.early, open_graph, {x for x in read if x not in b.late}, stable, within, lasting)
    whole = Graph(
        graph.name, (*residuals.params, *b.params), (*residuals.prologue, *open_graph.ops), open_graph.outputs
    )
    early = remove_dead_code(b.early.finish(graph.name, [*pick(outputs, flags, False), *residuals.values]))
    finals = {
        n: early.outputs.index(residuals.finals[x]) for n, x in enumerate(residuals.values) if x in residuals.finals
    }
    return Split(early, Builder().rebuild(remove_dead_code(whole) if within else whole), flags, finals)


def _is_safe_to_hoist(primitive: Primitive, operands: Operands, params: Params) -> bool:
    if isinstance(primitive, Region) or primitive.binds_size or primitive.has_effect(params):
        return False
    # That an access is in bounds may follow from the loop's having a step.
    shape = operands[0].shape if operands else ()
    if isinstance(params, GatherParams):
        return not any(locals_in(shape[axis]) and bounds_of(shape[axis])[0] < 1 for axis in params.axes)
    if isinstance(params, SliceParams) and locals_in((params.window, shape)):
        return all(proved_negative(room) is False for room in window_conditions(params.window, shape))
    return True
