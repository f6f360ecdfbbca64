"""Loop fusion: merges nests that share their outer loops, so that their data meets in cache or in registers.

Lowering makes one nest for each stored value. For `e = exp(x); e / e.sum(1, keepdims=True)`, three become one group:

    for i < 100:                           for i < 100:
      for j < 50: e[i, j] = exp(x[i, j])     for j < 50:
    for i < 100:                               e[i, j] = exp(x[i, j])
      for j < 50: s[i] add= e[i, j]    ->      s[i] add= e[i, j]
    for i < 100:                             for j < 50:
      for j < 50: y[i, j] = e[i, j] / s[i]     y[i, j] = e[i, j] / s[i]

It is greedy. Each nest in program order looks for a *host*: a recent loop over the same counter that touches one of its
arrays. It joins that loop, and looks again inside it for its next loop. The last nest above shares `i`, but not `j`,
since it needs the finished sum. Whether a join is legal (`_obstacle`) is kept apart from whether it pays (`_drawback`).
Both answer with the reason that `Lowered.summary` shows.

Three more things save launches. Elementwise work on the result of a tiled product joins it as its *epilogue*, and runs
on each tile while that is in cache. Control flow around small groups moves inside their kernel (`nesting.py`). And
neighbours that are too small for threads run one after another in one group (`_pack`).
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, cast

from fusetrace.codegen.loop_ir.control import Control, Fence, leaves
from fusetrace.codegen.loop_ir.costs import KERNEL_LIMIT, PARALLEL_COST, code_size, estimate, is_unbounded, run_cost
from fusetrace.codegen.loop_ir.dependence import STATUS, Footprint, same_iteration
from fusetrace.codegen.loop_ir.loops import (
    Body,
    Buffer,
    Call,
    Check,
    Counter,
    Loop,
    Role,
    enclose,
    index_symbols,
    whole_loop,
)
from fusetrace.codegen.loop_ir.nests import Nest
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.program import Group
from fusetrace.codegen.loop_ir.traversal import bound_symbols, contains
from fusetrace.codegen.lower.lowering import Step
from fusetrace.codegen.passes import nesting
from fusetrace.codegen.passes.independence import find_dependence
from fusetrace.codegen.passes.repeated_steps import Piece, regular_starts, repeated_kinds
from fusetrace.codegen.passes.tiling import tile_steps
from fusetrace.ir.foreign.base import Foreign
from fusetrace.ir.graph import Op

_LOOK_BACK = 24  # how many recent loops a nest considers, which keeps fusion linear
_ROLES: Sequence[Role] = ("free", "reduce", "serial")  # a fused loop has the strictest role of its nests


class FusionLimits(NamedTuple):
    """The sizes at which fusing stops paying on a target."""

    small_cost: int  # a group with less run cost runs on one core, or in one block
    enough_rows: int  # to keep the machine busy
    row_cost: int  # with fewer rows than that, the most run cost that one row may have
    nests_control: bool  # whether any kernel may hold loops and branches, and not only one with a thread for each step


class _Setting(NamedTuple):
    """What holds throughout one program."""

    arguments: set[Buffer]
    limits: FusionLimits
    loops: list[Control[Step]]  # and branches, by the numbers that they have in kernels


Fused: TypeAlias = "Group | Control[Fused]"


@dataclass(eq=False)
class _Node:
    """A node of the tree of fused loops, with the totals of all that is below it.

    It is either a loop over `counter` around the nodes `items`, or a leaf whose `content` is the straight body of a
    nest, a tiled product, or control flow that stays between launches.
    """

    footprint: Footprint
    code_size: int
    run_cost: int
    ops: list[Op]
    content: Nest | TiledProduct | Control[Fused] | None = None
    counter: Counter | None = None
    role: Role = "free"
    items: list["_Node"] = field(default_factory=list)
    reason: str = ""  # why it joined no earlier node
    step_kinds: set[Hashable] = field(default_factory=set)  # the kinds of its nests that a long Python loop repeats
    runs_on_one_core: bool = False  # whatever it costs, as nested control flow does
    # A binding is a `Bind` only if a loop or branch takes it into a kernel. Otherwise the entry runs this.
    outside: Control[Fused] | None = None

    def needs_launch(self, limits: FusionLimits) -> bool:
        """Whether it is worth threads. Foreign code gets none, whatever it costs."""
        calls_out = limits.nests_control and any(isinstance(op.primitive, Foreign) for op in self.ops[:1])
        return not (self.runs_on_one_core or calls_out or self.run_cost < limits.small_cost)

    def absorb(self, other: "_Node") -> None:
        self.footprint.add(other.footprint)
        self.code_size += other.code_size
        self.run_cost += other.run_cost
        self.ops += other.ops
        self.step_kinds |= other.step_kinds

    def take_over(self, later: "_Node") -> None:
        """Append the body of a `later` loop over the same counter."""
        self.absorb(later)
        self.items += later.items
        self.role = max(self.role, later.role, key=_ROLES.index)

    def body(self) -> Body:
        if isinstance(self.content, Nest):
            return self.content.body
        assert self.counter is not None
        inner = tuple(statement for item in self.items for statement in item.body())
        return (Loop(self.counter, self.counter.limit, inner, self.role),)


def fuse(steps: Sequence[Step], arguments: set[Buffer], limits: FusionLimits) -> list[Fused]:
    """The groups that do `steps`.

    No write to the caller's `arguments` moves across a check, so that after an error they hold what NumPy's would.
    """
    setting = _Setting(arguments, limits, [])
    fused = _pack(_nodes(steps, setting), limits)
    if setting.loops:
        for group in leaves(fused):
            nesting.renumber_loops(group, setting.loops)
    return fused


def _nodes(steps: Sequence[Step], setting: _Setting) -> list[_Node]:
    """The outermost nodes of the fused `steps`, in the order in which they run."""
    closed: list[_Node] = []  # those before the last fence, which nothing may join
    items: list[_Node] = []
    fences: dict[int, str] = {}
    repeated = repeated_kinds([step for step in steps if isinstance(step, Nest)])
    for step in steps:
        if isinstance(step, Fence):
            closed, items = closed + items, []
            fences[len(closed)] = step.reason
        elif isinstance(step, Control):
            items.append(_thread_for_each_step(step, setting) or _control(step, setting))
        elif isinstance(step, TiledProduct):
            items.append(_Node(step.footprint, 0, PARALLEL_COST, list(step.ops), step, reason="a product starts one"))
        else:
            leaf = _leaf(step, setting.arguments)
            if step in repeated:
                leaf.step_kinds.add(repeated[step])
            _place(items, step, leaf, 0, setting.limits)
            if len(items) > 1 and _should_merge(items[-2], items[-1], setting.limits):
                items[-2].take_over(items[-1])
                items.pop()
    nodes = closed + items
    for position, reason in fences.items():
        if position < len(nodes):
            nodes[position].reason = reason
    return nodes


class _Inside(NamedTuple):
    """The fused bodies of a loop or a branch, with their totals."""

    nodes: list[list[_Node]]
    bodies: list[Body]  # as statements, or none if they hold what only a launch can do
    footprint: Footprint
    code_size: int
    run_cost: int  # of one step
    ops: list[Op]

    def as_leaf(self, code: Body, total: int) -> _Node:
        """The node for `code`, which has taken the bodies into a kernel, and has the run cost `total`."""
        nest, reason = Nest((), code, self.ops), "a loop or branch starts one"
        return _Node(self.footprint, self.code_size + 1, total, self.ops, nest, reason=reason)

    def as_control(self, control: Control[Fused]) -> _Node:
        """The node for `control`, which stays between launches."""
        return _Node(self.footprint, 0, PARALLEL_COST, [control.op], control)


def _thread_for_each_step(step: Control[Step], setting: _Setting) -> _Node | None:
    """On a GPU, a loop of many independent steps as one kernel, with all the loops and branches that a step holds.

    A step must not fail, since nothing there would make the first failure the one that is reported.
    """
    limits = setting.limits
    if limits.nests_control or not step.counter or estimate(step.extent) < limits.enough_rows:
        return None
    node = _control(step, setting._replace(limits=limits._replace(nests_control=True)))
    if step.dependence or not isinstance(node.content, Nest) or len(node.content.body) != 1:
        return None
    (loop,) = node.content.body
    if not isinstance(loop, Loop) or loop.counter != step.counter or contains(loop.body, Check, Call):
        return None
    node.runs_on_one_core, node.run_cost = False, max(node.run_cost, limits.small_cost)  # so that it joins no other
    return node


def _control(step: Control[Step], setting: _Setting) -> _Node:
    """Fuse the bodies of a loop or a branch. If nothing in them needs a launch of its own, it all becomes one leaf."""
    nodes = [_nodes(body, setting) for body in step.bodies]
    inner = list(itertools.chain(*nodes))
    footprint = Footprint()
    footprint.reads = {step.scalar: {()}} if step.scalar else {}
    for node in inner:
        footprint.add(node.footprint)
    size, cost = sum(node.code_size for node in inner), sum(node.run_cost for node in inner)
    ops = [step.op, *[op for node in inner for op in node.ops]]
    fits_a_kernel = all(node.counter or isinstance(node.content, Nest) for node in inner) and not step.rotation
    bodies = [tuple(s for node in body for s in node.body()) for body in nodes] if fits_a_kernel else []
    inside = _Inside(nodes, bodies, footprint, size, cost, ops)
    if len(nodes) == 1 and (fits_a_kernel or step.rotation or step.is_while):
        step.dependence = find_dependence(step, footprint, ops, frozenset(bound_symbols(bodies[0]) if bodies else ()))
    elif len(nodes) == 1:
        step.dependence = "each step holds a large product or other work that is shared among threads"
    setting.loops.append(step)
    if fits_a_kernel and (leaf := _in_a_kernel(step, inside, len(setting.loops) - 1, setting.limits)):
        return leaf
    packed = [_pack(body, setting.limits) for body in nodes]
    return inside.as_control(replace(cast(Control[Fused], step), bodies=packed))


def _in_a_kernel(step: Control[Step], inside: _Inside, number: int, limits: FusionLimits) -> _Node | None:
    """`step` within a kernel, in the first of these forms that suits it. None if it must stay between launches.

    1. Tiled: a loop over tiles of independent elements, around the loop over the steps (`tiling.py`).
    2. Flat: a plain serial loop, out of which the schedule may move a free one. A long one is cut into launches.
    3. As it stands: a loop of steps, an `If` or a `Bind`. Only independent steps then get threads.
    """
    bodies, can_nest = inside.bodies, limits.nests_control and inside.code_size <= nesting.MOST_CODE
    is_free = bool(step.counter) and not step.dependence and limits.nests_control
    # Threads are better spent on many independent steps than on the work within each.
    shares_steps = is_free and estimate(step.extent) >= limits.enough_rows and nesting.has_small_steps(step, bodies)
    if not shares_steps:
        if step.counter and can_nest and (tiled := tile_steps(step, bodies[0], number)):
            return inside.as_leaf(tiled, run_cost(tiled))
        if any(node.needs_launch(limits) for node in itertools.chain(*inside.nodes)):
            return None

    is_small = inside.code_size <= KERNEL_LIMIT and 0 < inside.run_cost < limits.small_cost
    if not is_free and is_small and nesting.is_flat(step, bodies):
        if step.counter and not nesting.is_long(step, inside.run_cost):
            loop = Loop(step.counter, step.extent, bodies[0], "serial", number=number)
            node = inside.as_leaf((loop,), inside.run_cost * estimate(step.extent))
            node.runs_on_one_core = limits.nests_control and not nesting.is_one_free_loop(bodies[0])
            return node
        if not limits.nests_control or (step.counter and nesting.is_one_free_loop(bodies[0])):
            chunked = nesting.in_chunks(step, Group(bodies[0], inside.ops[1:], ""), inside.run_cost)
            return inside.as_control(cast(Control[Fused], chunked)) if chunked else None

    if not can_nest or not nesting.has_room(step, bodies):
        return None
    code = nesting.as_statements(step, bodies, number)
    node = inside.as_leaf(code, run_cost(code))
    node.runs_on_one_core = not is_free or (node.run_cost < limits.small_cost and not is_unbounded(step.extent))
    if not node.runs_on_one_core:
        node.run_cost = max(node.run_cost, limits.small_cost)
    if step.binds:
        node.outside = cast(Control[Fused], step)
    return node


def _leaf(nest: Nest, arguments: set[Buffer]) -> _Node:
    """The node for the straight body of `nest`."""
    footprint = Footprint(nest.body)
    if not arguments.isdisjoint(footprint.writes):
        footprint.reads[STATUS] = {()}  # which every check writes, so that the two keep their order
    total = run_cost(enclose([whole_loop(c) for c in nest.counters], nest.body))
    if any(is_unbounded(c.limit) for c in nest.counters):  # it may turn out large, and so must keep its own loops
        total = max(total, PARALLEL_COST)
    return _Node(footprint, code_size(nest.body), total, list(nest.ops), nest)


def _place(items: list[_Node], nest: Nest, leaf: _Node, depth: int, limits: FusionLimits) -> None:
    """Add `nest` to the body `items`, which lies within its first `depth` loops.

    Its next loop joins the latest host that will have it, or else becomes a new node at the end.
    """
    if depth == len(nest.counters):
        items.append(leaf)
        return
    reason = ""
    # The nearest two nodes that `nest` depends on. A host that they depend on in turn cannot be brought next to it,
    # which rules out most hosts without the dearer tests.
    needed: list[Footprint] = []
    for position in range(len(items) - 1, max(len(items) - _LOOK_BACK, 0) - 1, -1):
        host = items[position]
        cannot_pass = any(host.footprint.depends_on(later) for later in needed)
        if not (reason and cannot_pass) and host.footprint.shares_with(leaf.footprint):
            refusal = _obstacle(host, nest, leaf, depth) or _drawback(host, nest, leaf, depth, limits)
            if not refusal:
                refusal = _make_adjacent(items, position, leaf)
            if not refusal:
                _join(host, nest, leaf, depth, limits)
                return
            reason = reason or refusal
        if len(needed) < 2 and host.footprint.depends_on(leaf.footprint):
            needed.append(host.footprint)
    reason = reason or "it shares no array with a recent group"
    items.append(_Node(Footprint(), 0, 0, [], counter=nest.counters[depth], reason=reason))
    _join(items[-1], nest, leaf, depth, limits)


def _join(host: _Node, nest: Nest, leaf: _Node, depth: int, limits: FusionLimits) -> None:
    """Make `nest` part of `host`: the epilogue of a product, or more of a loop's body."""
    host.absorb(leaf)
    if isinstance(host.content, TiledProduct):
        epilogue = host.content.as_epilogue(nest)
        assert epilogue is not None
        # The step itself must not change, since `_thread_for_each_step` may fuse it and then give up.
        host.content = replace(host.content, epilogue=host.content.epilogue + epilogue.body)
    else:
        host.role = max(host.role, nest.role(nest.counters[depth]), key=_ROLES.index)
        _place(host.items, nest, leaf, depth + 1, limits)


def _should_merge(first: _Node, second: _Node, limits: FusionLimits) -> bool:
    """Whether two neighbouring loops over many rows are to become one, since a nest has given them a common array."""
    rows = first.counter
    if rows is None or rows is not second.counter or "serial" in (first.role, second.role) or first.step_kinds:
        return False
    if estimate(rows.limit) < limits.enough_rows or first.code_size + second.code_size > KERNEL_LIMIT:
        return False
    if not all(any(item.counter for item in node.items) for node in (first, second)):
        return False
    is_legal = not first.footprint.conflict(second.footprint, lambda a, b: same_iteration(a, b, [rows]))
    return is_legal and first.footprint.shares_with(second.footprint)


def _obstacle(host: _Node, nest: Nest, leaf: _Node, depth: int) -> str:
    """Why joining `host` would change the result, or "".

    Two loops may fuse if there is no loop-carried dependence between them: wherever one writes an element that the
    other touches, both do so in the same iteration. `a[i] = ...` and `... = a[i]` may fuse, but not `... = a[i + 1]`.
    """
    if isinstance(host.content, TiledProduct):
        epilogue = host.content.as_epilogue(nest)
        if epilogue is None:
            return "it is not elementwise on the product's result"
        return "" if host.content.can_take(epilogue) else "it needs more of the product than one element"
    if host.counter is not nest.counters[depth]:
        return "its loops differ"
    shared = nest.counters[: depth + 1]
    if host.footprint.conflict(leaf.footprint, lambda a, b: same_iteration(a, b, shared)):
        return "it needs the loop before it to have finished"
    return ""


def _drawback(host: _Node, nest: Nest, leaf: _Node, depth: int, limits: FusionLimits) -> str:
    """Why joining `host` would be slower, or ""."""
    if host.code_size + leaf.code_size > KERNEL_LIMIT:
        return "the group would be too large"
    if not (host.step_kinds.isdisjoint(leaf.step_kinds) or _rereads(host, nest, leaf)):
        return "it is the next step of a long Python loop, whose steps share one kernel"
    if host.counter is None:
        return ""
    if (host.role == "serial") != (nest.role(host.counter) == "serial"):
        return "a loop that must run in order would hold back one that need not"
    shared = _shared_depth(host, nest, leaf) if depth == 0 else len(nest.counters)
    rows = math.prod(estimate(c.limit) for c in nest.counters[:shared])
    if shared < len(nest.counters) and rows < limits.enough_rows and leaf.run_cost > rows * limits.row_cost:
        return "its rows are too few to share among threads, and too long to stay in cache"
    return ""


def _rereads(host: _Node, nest: Nest, leaf: _Node) -> bool:
    """Whether `nest` is large, and streams through elements that `host` has just read.

    Sharing that pass over memory is worth more than the compile time that equal kernels would save.
    """
    shared = (
        at for buffer, reads in leaf.footprint.reads.items() for at in reads & host.footprint.reads.get(buffer, set())
    )
    return leaf.run_cost > PARALLEL_COST and any(index_symbols(at).issuperset(nest.counters) for at in shared)


def _shared_depth(host: _Node, nest: Nest, leaf: _Node) -> int:
    """How many of its outer loops `nest` could share with `host`, given that it can share one."""
    depth = 1
    while depth < len(nest.counters):
        host = host.items[-1]
        if _obstacle(host, nest, leaf, depth):
            break
        depth += 1
    return depth


def _make_adjacent(items: list[_Node], position: int, leaf: _Node) -> str:
    """Reorder `items` so that `leaf` can run with the host `items[position]`. Returns why that cannot be, or "".

    The later nodes that `leaf` depends on move in front of the host, which is possible unless they depend on it.
    """
    host, *later = items[position:]
    needed: list[_Node] = []
    for item in reversed(later):
        if any(item.footprint.depends_on(user.footprint) for user in (leaf, *needed)):
            if item.footprint.depends_on(host.footprint):
                return "another group must run in between"
            needed.insert(0, item)
    items[position:] = [*needed, host, *[item for item in later if item not in needed]]
    return ""


def _pack(items: Sequence[_Node], limits: FusionLimits) -> list[Fused]:
    """A group for each item, except that neighbours too small for threads run as one."""
    groups: list[Fused] = []
    size_left = cost_left = 0  # what the last group can still take
    starts = regular_starts([Piece(tuple(op.primitive for op in x.ops), x.code_size, bool(x.counter)) for x in items])
    for position, item in enumerate(items):
        cost = 0 if item.runs_on_one_core else item.run_cost  # a group of its own would get no threads either
        if control := item.outside or (item.content if isinstance(item.content, Control) else None):
            groups.append(control)
            cost_left = 0
        elif isinstance(item.content, Nest) and not item.content.body:  # a loop that changes nothing
            continue
        elif item.code_size <= size_left and cost < cost_left and position not in starts:
            last = groups[-1]
            assert isinstance(last, Group) and isinstance(last.code, tuple)
            last.code += item.body()
            last.ops += item.ops
        else:
            code = item.content if isinstance(item.content, TiledProduct) else item.body()
            groups.append(Group(code, list(item.ops), item.reason or "it has no loop to share"))
            size_left, cost_left = KERNEL_LIMIT, limits.small_cost
        size_left -= item.code_size
        cost_left -= cost
    return groups
