"""The loop IR: loops and branches around scalar statements, which index buffers by polynomials.

    body      ::= statement*
    statement ::= Loop(counter, size extent, body, role, mode, int* widths, size start, int? number, overlaps)
                | If(scalar condition, body then, body otherwise)
                | Load(temp result, buffer, index)
                | Position(temp result, size)
                | Compute(temp result, primitive, scalar* args)
                | Store(buffer, index, scalar, primitive? combine, symbol* over, constant? start)
                | Check(scalar ok, scalar* details, size number)
                | BreakUnless(scalar ok)
                | Bind(symbol, scalar value)
                | Poll(int run_cost)
                | Prefetch(buffer, index, is_near)
                | Call(routine, address* pointers, size* sizes, int run_cost, int writes, bool takes_threads)
    scalar    ::= temp | constant
    address   ::= Address(buffer, index)
    index     ::= size*
    size      ::= a polynomial in atoms, with integer coefficients
    atom      ::= counter | symbol | Indirect(temp) | size // size | size % size | min(size, size)
    buffer    ::= Buffer(type, memory | local | register | lanes | shared | private)
    role      ::= free | reduce | serial
    mode      ::= plain | steps | endless | unrolled | vector | summing | masked | parallel | grid | blocks | threads

Statements are plain tuples, so equal bodies compare and hash as equal. `verifier.py` holds every pass to these rules:

- A temporary is set once, and is read only by later statements of the body that sets it, or of bodies within that.
  A value leaves a loop or a branch through a buffer, and a register cannot carry it out of a branch.
- A counter is used only within its loop, and no loop within that binds it again. A `Bind` lasts to the end of its body.
- Nothing converts implicitly: a load or store has its buffer's dtype, and a condition is a bool.
- An index has a position for each axis until `shrink_buffers` flattens it, and one position from then on.
- Loops over tasks (parallel, grid, blocks) are outermost, and nothing stands beside them. A loop over threads lies
  within blocks, and holds no other. A vector loop holds no `If`, `Call` or `Check`, and only unrolled loops.
  A masked loop holds no `Call`, and no other loop in lanes.
- A serial loop never runs in lanes or tasks. The innermost loop around a `BreakUnless` is serial, and not unrolled.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

from fusetrace.ir.graph import Constant, Primitive
from fusetrace.ir.ops.elementwise import less
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Atom, Bounds, Shape, Size, Symbol, atoms_of, bounds_of, substitute, symbols_of
from fusetrace.ir.types import BOOL, INT64, ArrayType, DType

if TYPE_CHECKING:
    from fusetrace.codegen.llvm.builder import Module

ALIGNMENT = 64

Index: TypeAlias = Shape
Values: TypeAlias = Mapping[Symbol, Size]
Space: TypeAlias = Literal["memory", "local", "register", "lanes", "shared", "private"]


@dataclass(eq=False, slots=True)
class Buffer:
    """A C-ordered array. A `local` one belongs to a task, and a `register` has no address. One in `lanes` is local to
    each lane of a masked loop: it has a last axis for those, which its indices leave out.

    On a GPU, one that is `shared` is in a block's shared memory, and one that is `private` on a thread's stack.
    """

    type: ArrayType
    space: Space = "memory"


@dataclass(eq=False, slots=True)
class Temp:
    """A scalar temporary. In a vector loop it holds one value for each lane."""

    dtype: DType


Scalar: TypeAlias = Temp | Constant


class Counter(Symbol):
    """A loop's induction variable, which starts at 0 and stays below `limit`. Make one with `counter`."""

    limit: Size

    def __init__(self, name: str, limit: Size) -> None:
        super().__init__(name, limit=limit)


class StepCounter(Counter, Local):
    """The counter of a `scan` whose index shapes or places arrays. The limits of other symbols may mention it.

    So no pass replaces it, as strip-mining would. Like any `Local`, it has one value throughout a nest.
    """


_counters: weakref.WeakValueDictionary[tuple[str, Size, type], Counter] = weakref.WeakValueDictionary()


def counter(name: str, limit: Size, kind: type[Counter] = Counter) -> Counter:
    """The one counter with this name and limit. Loops that could fuse thus already share theirs."""
    known = _counters.get(key := (name, limit, kind))
    return _counters.setdefault(key, kind(name, limit)) if known is None else known


def is_nest_counter(symbol: Symbol) -> bool:
    """Whether `symbol` may take several values within one nest, as any counter but a `StepCounter` does."""
    return isinstance(symbol, Counter) and not isinstance(symbol, Local)


def changing_symbols(size: Size) -> set[Symbol]:
    """The symbols of `size` that take several values in one call, unlike the sizes of the arguments."""
    return {symbol for symbol in symbols_of(size) if isinstance(symbol, Counter | Local)}


class Derived(Symbol):
    """A positive size that is worked out before a launch, so that a kernel takes it as a mere parameter."""

    def __init__(self, name: str, definition: Size) -> None:
        super().__init__(name, 1, bounds_of(definition)[1])
        self.definition = definition


def defined(size: Size) -> Size:
    """`size` without derived symbols."""
    return substitute(size, {s: defined(s.definition) for s in symbols_of(size) if isinstance(s, Derived)})


class Indirect(Atom):
    """A temporary used as an index. It may differ between iterations of the loops over `symbols`."""

    def __init__(self, temp: Temp, symbols: frozenset[Symbol], bounds: Bounds) -> None:
        self.temp, self.symbols, self.bounds = temp, symbols, bounds
        self.order = id(temp)

    def substitute(self, values: Values) -> Size:
        return Indirect(self.temp, substitute_symbols(self.symbols, values), self.bounds).size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indirect) and (self.temp, self.symbols) == (other.temp, other.symbols)

    def __hash__(self) -> int:
        return self.order


def has_indirect(size: Size) -> bool:
    """Whether `size` depends on a temporary, and so on data, as the index of a gather does."""
    return any(isinstance(atom, Indirect) for atom in atoms_of(size))


class Load(NamedTuple):
    """`result = buffer[at]`."""

    result: Temp
    buffer: Buffer
    at: Index


class Position(NamedTuple):
    """`result = value`, as an int64, or as a bool if it is 0 or 1."""

    result: Temp
    value: Size


class Compute(NamedTuple):
    """An elementwise primitive."""

    result: Temp
    primitive: Primitive
    args: tuple[Scalar, ...]


class Store(NamedTuple):
    """`buffer[at] = value`, or with `combine`, `buffer[at] = combine(buffer[at], value)`.

    A reduction names the counters that it runs `over`, and the element takes the value `start` before the outermost
    of their loops. Until `start_reductions` makes that a store of its own, passes can reorder and split those loops.
    """

    buffer: Buffer
    at: Index
    value: Scalar
    combine: Primitive | None = None
    over: frozenset[Symbol] = frozenset()
    start: Constant | None = None


class Check(NamedTuple):
    """Unless `ok`, stop the program and report the `details` for the check with this `number`."""

    ok: Scalar
    details: tuple[Scalar, ...]
    number: Size


class BreakUnless(NamedTuple):
    """Unless `ok`, leave the serial loop that this is in."""

    ok: Scalar


class Bind(NamedTuple):
    """`symbol = value`, for the rest of this body. The value is within the symbol's bounds."""

    symbol: Local
    value: Scalar


class Poll(NamedTuple):
    """Count work, and once in a while let the caller stop the program, as on Ctrl-C."""

    run_cost: int


class Address(NamedTuple):
    """A pointer to `buffer[at]`."""

    buffer: Buffer
    at: Index


class Prefetch(NamedTuple):
    """A hint that `buffer[at]`, which need not exist, will be used soon."""

    buffer: Buffer
    at: Index
    is_near: bool = False  # whether it is wanted in the first-level cache, and not only in the second


class Routine(Protocol):
    """Code that the loop IR cannot express. Equal routines are the same code, and `str` gives its name."""

    def define(self, module: Module) -> str:
        """Add a function of the pointers and then the sizes to an LLVM module, unless it is there. Returns its name."""


class Call(NamedTuple):
    """A routine of the target, which writes through its first `writes` pointers and reads through the rest."""

    routine: Routine
    pointers: tuple[Address, ...]
    sizes: Shape
    run_cost: int
    writes: int = 1
    takes_threads: bool = False  # whether it shares out its own work, and gets the number of threads after the sizes


Role: TypeAlias = Literal["free", "reduce", "serial"]
Mode: TypeAlias = Literal[
    "plain", "steps", "endless", "unrolled", "vector", "summing", "masked", "parallel", "grid", "blocks", "threads"
]
TASK_MODES: tuple[Mode, ...] = ("parallel", "grid", "blocks")


class Loop(NamedTuple):
    """`for counter in range(start, start + extent)`.

    The `role` says how iterations depend on each other: not at all, only through reductions, or in
    any way. The `mode` says how they run. A vector loop takes as many steps of each of its `widths`
    as fit, in turn. Parallel loops come outermost, and each of their joint iterations is a task.
    If a vector loop `overlaps`, a step of its second width ends it, by doing some iterations again.
    A `summing` loop holds only vector loops, whose reductions keep a total in each lane until it ends.

    A free loop may move out of a plain serial one that holds nothing else, but nothing moves out of a loop of `steps`.
    An `endless` loop is one of steps that ends only by a break. Its extent is a guess, for the costs.

    A loop of steps may be free. It then runs in lanes if it is `masked`, with all the branches and loops that it holds.
    Only these two have a `start`, since their counter is never replaced. A loop that the user wrote has a `number`, by
    which its group reports on it.

    On a GPU the outermost loops give a task to each thread of the `grid`, or to each of the `blocks`, which have
    `widths[0]` threads. Within a block, a loop over `threads` runs its iterations at once, and ends in a barrier.
    """

    counter: Counter
    extent: Size
    body: Body
    role: Role = "free"
    mode: Mode = "plain"
    widths: tuple[int, ...] = ()
    start: Size = 0
    number: int | None = None
    overlaps: bool = False


class If(NamedTuple):
    """Run `then` if `condition` holds, and else `otherwise`.

    No load moves out of a branch, so the condition can keep an access in bounds. A reduction's start does: it is
    stored before the loop that the reduction runs over, whichever branches are taken within that loop.
    """

    condition: Scalar
    then: Body
    otherwise: Body = ()


Simple: TypeAlias = Load | Position | Compute | Store | Check | BreakUnless | Bind | Poll | Call | Prefetch
Statement: TypeAlias = Simple | Loop | If
Body: TypeAlias = tuple[Statement, ...]
Path: TypeAlias = tuple[Loop, ...]  # the loops around a statement, from the outside in

Field: TypeAlias = Literal[
    "result",  # the temporary that the statement sets
    "scalar",
    "scalars",
    "buffer",
    "size",
    "sizes",
    "label",  # a size that tells statements apart, and has no part in what they compute
    "pointers",
    "symbols",
    "counter",  # the one that the statement binds
    "symbol",  # likewise
    "start",  # a constant or None
    "body",
    "attribute",  # anything that refers to no other part of the program
]

# What each field of each statement holds. The generic traversals know the statements only through this.
FIELDS: dict[type[Statement], tuple[Field, ...]] = {
    Loop: ("counter", "size", "body", "attribute", "attribute", "attribute", "size", "attribute", "attribute"),
    If: ("scalar", "body", "body"),
    Load: ("result", "buffer", "sizes"),
    Position: ("result", "size"),
    Compute: ("result", "attribute", "scalars"),
    Store: ("buffer", "sizes", "scalar", "attribute", "symbols", "start"),
    Check: ("scalar", "scalars", "label"),
    BreakUnless: ("scalar",),
    Bind: ("symbol", "scalar"),
    Poll: ("attribute",),
    Prefetch: ("buffer", "sizes", "attribute"),
    Call: ("attribute", "pointers", "sizes", "attribute", "attribute", "attribute"),
}


def substitute_index(index: Index, values: Values) -> Index:
    """`index` with symbols replaced."""
    return tuple([substitute(position, values) for position in index])


def enclose(headers: Sequence[Loop], body: Iterable[Statement]) -> Body:
    """`body` inside loops like `headers`, of which the first is outermost."""
    result = tuple(body)
    for header in reversed(headers):
        result = (header._replace(body=result),)
    return result


def whole_loop(over: Counter) -> Loop:
    """The header of a loop that takes `over` through all its values."""
    return Loop(over, over.limit, ())


def if_positive(size: Size, body: Iterable[Statement], otherwise: Iterable[Statement] = ()) -> Body:
    """Statements that run `body` if `size > 0`, and else `otherwise`. There is no test if the bounds decide that."""
    low, high = bounds_of(size)
    if low > 0 or high <= 0:
        return tuple(body) if low > 0 else tuple(otherwise)
    value, is_positive = Temp(INT64), Temp(BOOL)
    test = Position(value, size), Compute(is_positive, less, (Constant(0, INT64), value))
    return *test, If(is_positive, tuple(body), tuple(otherwise))


def index_symbols(index: Index) -> frozenset[Symbol]:
    """The symbols that `index` depends on."""
    return frozenset().union(*map(symbols_of, index))


def substitute_symbols(symbols: frozenset[Symbol], values: Values) -> frozenset[Symbol]:
    """The symbols that `symbols` depend on once they are replaced."""
    if symbols.isdisjoint(values):
        return symbols
    return index_symbols(tuple(symbol.substitute(values) for symbol in symbols))
