"""Packs the right operand of a tiled product beforehand, if it is the same each time that the product runs.

`gemm.py` would copy it into panels again and again. A loop's invariant is packed once, in front of the loop:

    for t < 100:                                for p < 32: for k < 512: for l < 16: panels[p, k, l] = w[16*p + l, k]
      h[m, n] = sum(h0[m, k] * w[n, k])   ->    for t < 100:
                                                  h[m, n] = sum(h0[m, k] * panels[n // 16, k, n % 16])

A library's constants are packed when it is written. Nothing else can be, since a captured array may change in place.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusetrace.codegen.cpu.gemm import panel_width
from fusetrace.codegen.loop_ir.control import Control, controls, leaves
from fusetrace.codegen.loop_ir.costs import estimate
from fusetrace.codegen.loop_ir.loops import Buffer, Index, Load, Store, Temp, index_symbols
from fusetrace.codegen.loop_ir.nests import Nest, span
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.traversal import buffers_of, readdress
from fusetrace.codegen.lower.lowering import LoweredGraph, Step
from fusetrace.codegen.target import Target
from fusetrace.ir.sizes import ceil_div, minimum
from fusetrace.ir.types import Array, ArrayType

_LEAST_USES = 4  # of each packed element in a loop, to pay for a copy that leaves the cache
_LEAST_BYTES = 2**14  # a smaller operand is packed in no time


class Layout(NamedTuple):
    """An array in panels. Its axis of `columns` is cut in two, and the axes of the `terms` go between the parts."""

    columns: int
    terms: tuple[int, ...]
    width: int

    def others(self, ndim: int) -> list[int]:
        """The axes that stay in front."""
        return [axis for axis in range(ndim) if axis != self.columns and axis not in self.terms]

    def place(self, at: Index) -> Index:
        """Where an element lies once it is packed."""
        front, terms = (tuple(at[axis] for axis in axes) for axes in (self.others(len(at)), self.terms))
        return *front, at[self.columns] // self.width, *terms, at[self.columns] % self.width

    def type(self, of: ArrayType) -> ArrayType:
        """The type of the packed array, whose last panel is whole."""
        front, terms = (tuple(of.shape[axis] for axis in axes) for axes in (self.others(of.ndim), self.terms))
        return ArrayType(of.dtype, (*front, ceil_div(of.shape[self.columns], self.width), *terms, self.width))

    def pack(self, array: Array) -> Array:
        """The packed array, in which the last column is repeated to fill the last panel."""
        count, front = array.shape[self.columns], self.others(array.ndim)
        columns = np.minimum(np.arange(math.ceil(count / self.width) * self.width), count - 1).reshape(-1, self.width)
        panels = array.transpose([*front, self.columns, *self.terms]).take(columns, len(front))
        return np.ascontiguousarray(np.moveaxis(panels, len(front) + 1, -1))


def _layouts(product: TiledProduct, target: Target) -> dict[Buffer, Layout | None]:
    """The layout that suits each array that the right operand reads along its columns; None for the others."""
    found: dict[Buffer, Layout | None] = {}
    column, width = product.columns[-1], panel_width(product, target)
    for load in [s for s in product.right.body if isinstance(s, Load)]:
        axes = [axis for axis, position in enumerate(load.at) if index_symbols((position,)) & set(product.columns)]
        terms = tuple(axis for axis, position in enumerate(load.at) if index_symbols((position,)) & set(product.summed))
        is_plain = len(product.columns) == len(axes) == 1 and (load.at[axes[0]] - column.size) % width == 0
        is_known = all(isinstance(size, int) and size for size in load.buffer.type.shape)
        layout = Layout(axes[0], terms, width) if is_plain and is_known and terms and axes[0] not in terms else None
        found[load.buffer] = layout if found.get(load.buffer, layout) == layout else None
    is_worthwhile = estimate(product.right.load.buffer.type.nbytes) >= _LEAST_BYTES and estimate(column.limit) > width
    return found if is_worthwhile and found[product.right.load.buffer] else dict.fromkeys(found)


def _repoint(product: TiledProduct, old: Buffer, new: Buffer, layout: Layout) -> None:
    """Make the right operand read `new`, which is `old` packed in `layout`."""
    body = readdress(product.right.body, lambda b, at: (new, layout.place(at)) if b is old else (b, at))
    product.right = product.right._replace(body=body)


def _products(steps: Sequence[Step]) -> Iterator[TiledProduct]:
    return (step for step in leaves(steps) if isinstance(step, TiledProduct))


def constant_layouts(lowered: LoweredGraph, target: Target) -> list[Layout | None]:
    """For each constant, the layout in which all of its readers want it, if there is one."""
    wanted: dict[Buffer, set[Layout | None]] = collections.defaultdict(set)
    for step in leaves(lowered.steps):
        if isinstance(step, TiledProduct):
            for buffer, layout in _layouts(step, target).items():
                wanted[buffer].add(layout)
        if isinstance(step, TiledProduct | Nest):
            for buffer in buffers_of(step.body if isinstance(step, Nest) else step.left.body):
                wanted[buffer].add(None)
    return [wanted[buffer].pop() if len(wanted[buffer]) == 1 else None for buffer in lowered.constants]


def pack_constants(lowered: LoweredGraph, layouts: Mapping[int, Layout]) -> None:
    """Let the program take the constants at some positions in these layouts, which are among its `constant_layouts`."""
    for position, layout in layouts.items():
        old = lowered.constants[position]
        lowered.constants[position] = new = Buffer(layout.type(old.type))
        for product in _products(lowered.steps):
            if old in buffers_of(product.right.body):
                _repoint(product, old, new, layout)
        for control in controls(lowered.steps):
            control.buffers = [new if buffer is old else buffer for buffer in control.buffers]


def pack_invariants(steps: Sequence[Step], target: Target) -> list[Step]:
    """`steps`, with a nest in front of each loop for each operand that it would pack several times."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Control):
            if len(step.bodies) == 1:
                result += _packed_for(step, target)
            step.bodies = [pack_invariants(body, target) for body in step.bodies]
        result.append(step)
    return result


def _packed_for(loop: Control[Step], target: Target) -> Iterator[Nest]:
    """The nests that pack the invariant operands of `loop`. Its products are changed to read the packed copies."""
    packed: dict[tuple[Buffer, Layout], Buffer] = {}
    uses = [(product, steps) for product, steps in _runs(loop, 1) if not product.right.has_prologue]
    changing = _written(loop) if uses else set()
    for product, steps in uses:
        old = product.right.load.buffer
        elements = steps * math.prod(map(estimate, product.sides[1:]))
        elements *= math.prod(estimate(c.limit) for c in product.batch)
        layout = _layouts(product, target)[old]
        if layout and old not in changing and elements >= _LEAST_USES * estimate(old.type.size):
            if (old, layout) not in packed:
                packed[old, layout] = Buffer(layout.type(old.type))
                loop.buffers.append(packed[old, layout])
                yield _packing(old, packed[old, layout], layout, product)
            _repoint(product, old, packed[old, layout], layout)


def _runs(loop: Control[Step], repeats: int) -> Iterator[tuple[TiledProduct, int]]:
    """The products that run in every step of `loop`, each with about how often it runs in all."""
    repeats *= _LEAST_USES if loop.is_while else estimate(loop.extent)
    for step in loop.bodies[0]:
        if isinstance(step, TiledProduct):
            yield step, repeats
        elif isinstance(step, Control) and len(step.bodies) == 1:
            yield from _runs(step, repeats)


def _written(loop: Control[Step]) -> set[Buffer]:
    written = {buffer for control in controls([loop]) for buffer in (*control.rotation, *control.carries)}
    for step in leaves(loop.bodies[0]):
        if isinstance(step, Nest | TiledProduct):
            written.update(buffers_of(step.body if isinstance(step, Nest) else step.epilogue, written=True))
    return written


def _packing(old: Buffer, new: Buffer, layout: Layout, product: TiledProduct) -> Nest:
    """The nest that does what `Layout.pack` does."""
    counters, index = span(new.type.shape)
    front, value = layout.others(old.type.ndim), Temp(old.type.dtype)
    column = minimum(index[len(front)] * layout.width + index[-1], old.type.shape[layout.columns] - 1)
    at = dict(zip([*front, layout.columns, *layout.terms], index)) | {layout.columns: column}
    load = Load(value, old, tuple(at[axis] for axis in sorted(at)))
    return Nest(counters, (load, Store(new, index, value)), product.ops[-1:])
