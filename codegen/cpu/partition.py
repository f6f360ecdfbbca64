"""Index-set splitting: cuts a vector loop where it passes from one piece of a concatenation to the next.

An inlined concatenation reads every piece at a clamped position, and selects one. Clamped positions are not
contiguous, so each lane would load by itself. Between two cuts the clamps and the choice are known, and the loop is as
fast as one over a plain array. For `np.concatenate([a, b]) + 1`:

    vector for i < 9000 by 16, 8:                   vector for i < 3000 by 16, 8:
      t0 = a[min(i, 2999)]                            y[i] = a[i] + 1
      t1 = b[max(i - 3000, 0)]                ->    vector for i < 6000 by 16:
      y[i] = select(i >= 3000, t1, t0) + 1            y[i + 3000] = b[i] + 1

A maximum is a negated minimum in a size, so the cuts are the iterations at which some `min` changes sides. Pieces of
only a few iterations, such as the border of `np.pad`, are not cut further, and become plain loops.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusetrace.codegen.loop_ir.costs import NARROW_PIECE
from fusetrace.codegen.loop_ir.loops import Body, Compute, Counter, Loop, Position, Scalar, Statement, counter
from fusetrace.codegen.loop_ir.traversal import addresses, map_bodies, substitute_body, walk, without_unused
from fusetrace.ir.ops.elementwise import convert, select
from fusetrace.ir.sizes import (
    Binary,
    Size,
    Symbol,
    atoms_of,
    bounds_of,
    maximum,
    min_operands,
    minimum,
    stride_of,
    substitute,
)

_MOST_CUTS = 6  # one within another; what is left after that runs lane by lane


class _Range(NamedTuple):
    """The iterations that are not below any of `starts`, and are below all of `stops`."""

    starts: tuple[Size, ...]
    stops: tuple[Size, ...]

    @property
    def longest(self) -> float:
        """An upper bound on the number of iterations."""
        return min(bounds_of(stop - start)[1] for start in self.starts for stop in self.stops)

    def cut(self, at: Size) -> tuple["_Range", "_Range"]:
        return self._replace(stops=(*self.stops, at)), self._replace(starts=(*self.starts, at))


def partition(body: Body, widths: Callable[[Loop], tuple[int, ...]]) -> Body:
    """`body` with its vector loops cut. `widths` chooses those of each new one."""
    result: list[Statement] = []
    for s in body:
        if isinstance(s, Loop) and s.mode == "vector" and _cuts(s.body, s.counter):
            pieces = _pieces(s, _Range((0,), min_operands(s.extent)), _MOST_CUTS)
            result += [p._replace(widths=widths(p)) if p.mode == "vector" else p for p in pieces]
        else:
            result.append(map_bodies(s, lambda inner: partition(inner, widths)))
    return tuple(result)


def _cuts(body: Body, along: Counter) -> list[Size]:
    """The iterations of the loop over `along` at which a `min(a, b)` in an index of `body` changes sides.

    If that depends on an inner loop too, there is a cut for its first iteration and one for its last.
    """
    inner = {loop.counter: loop.extent for _, path in walk(body) for loop in path}
    firsts: dict[Symbol, Size] = dict.fromkeys(inner, 0)
    lasts: dict[Symbol, Size] = {c: extent - 1 for c, extent in inner.items()}
    cuts: dict[Size, None] = {}  # as an ordered set
    for atom in (atom for address in addresses(body) for atom in atoms_of(address)):
        if not (isinstance(atom, Binary) and atom.operator == "min"):
            continue
        step = stride_of(atom.a - atom.b, along)
        if isinstance(step, int) and step:
            # `a - b` reaches zero where `abs(step) * along == gap`.
            gap = substitute(atom.a - atom.b, {along: 0}) * (-1 if step > 0 else 1)
            for values in (firsts, lasts):
                cuts[-(-substitute(gap, values) // abs(step))] = None  # rounded up
    return [cut for cut in cuts if not _depends_on_data(cut)]


def _depends_on_data(size: Size) -> bool:
    return not all(isinstance(atom, Symbol | Binary) for atom in atoms_of(size))


def _pieces(loop: Loop, within: _Range, cuts_left: int) -> Iterator[Loop]:
    """The loops that run the iterations `within` of `loop`, from cutting them in two again and again."""

    def shorter_side(cut: Size) -> float:
        return min(side.longest for side in within.cut(cut))

    is_wide = within.longest > NARROW_PIECE
    cuts = [cut for cut in _cuts(loop.body, loop.counter) if shorter_side(cut) > 0] if is_wide and cuts_left else []
    if not cuts:
        yield _restricted(loop, within)._replace(mode="vector" if is_wide else "plain")
        return
    cut = max(cuts, key=shorter_side)  # so that narrow neighbours stay in one loop
    for side, (edge, direction) in zip(within.cut(cut), ((cut - 1, -1), (cut, 1))):
        # The simplifier of sizes knows only the bounds of symbols. So write the counter as its distance from the
        # cut, which is never negative, let the minimums resolve, and write it back.
        distance = Symbol("distance")
        body = substitute_body(loop.body, {loop.counter: edge + direction * distance.size})
        body = substitute_body(body, {distance: direction * (loop.counter.size - edge)})
        yield from _pieces(loop._replace(body=body), side, cuts_left - 1)


def _restricted(loop: Loop, within: _Range) -> Loop:
    """`loop` over only the iterations `within`, with a new counter that starts at 0."""
    start, stop = functools.reduce(maximum, within.starts), functools.reduce(minimum, within.stops)
    piece = counter(loop.counter.name, int(within.longest) if within.longest < math.inf else loop.counter.limit)
    body = substitute_body(loop.body, {loop.counter: start + piece.size})
    return Loop(piece, maximum(stop - start, 0), without_unused(_chosen(body, {})), loop.role)


def _chosen(body: Body, known: dict[Scalar, Size]) -> Body:
    """`body`, in which a `select` with a constant condition no longer reads its other side."""
    result: list[Statement] = []
    for s in body:
        if isinstance(s, Position) and isinstance(s.value, int):
            known[s.result] = s.value
        elif isinstance(s, Compute) and s.primitive is select and s.args[0] in known:
            side = s.args[1 if known[s.args[0]] else 2]
            s = Compute(s.result, convert, (side,))  # the loop IR has no move, and this is one
        result.append(map_bodies(s, lambda inner: _chosen(inner, known)))
    return tuple(result)
