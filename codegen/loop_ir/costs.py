"""Rough costs, which steer the choices between programs that are all correct.

`code_size` counts each statement once, and bounds the time of compiling. `run_cost` counts it each time that it runs,
and decides what is worth a thread. Their unit is one cheap arithmetic instruction on one element. Both branches of
an `If` count in full.
"""

import collections
import math
from collections.abc import Iterable

from fusetrace.codegen.loop_ir.loops import (
    Body,
    Call,
    Compute,
    If,
    Load,
    Simple,
    Statement,
    Store,
    defined,
    is_nest_counter,
)
from fusetrace.codegen.loop_ir.traversal import bound_symbols, walk
from fusetrace.ir.sizes import Shape, Size, Symbol, bounds_of, product, substitute, symbols_of

SHORT_AXIS = 4  # an axis this short is unrolled, and a longer one vectorized
NARROW_PIECE = 6  # this many iterations at the edge of a vector loop run one by one
UNROLL_LIMIT = 16  # the most copies of a statement that unrolling makes
KERNEL_LIMIT = 600  # the most instructions in one kernel, since LLVM's time grows faster than they do
LAUNCH_COST = 500  # the cost of calling a kernel
TASK_COST = 2**16  # a task this large is worth handing to another thread
PARALLEL_COST = 4 * TASK_COST  # a kernel this large is worth waking the threads for
LONGEST_TASK = 2**30  # a program can be interrupted only between tasks

_VARYING_SIZE = 1024  # stands in for a size that is not known yet


def estimate(size: Size) -> int:
    """A number to reason with in place of `size`: its upper bound, or if it has none, its value at typical sizes."""
    if isinstance(size, int):
        return size
    size = defined(size)
    high = bounds_of(size)[1]
    if high < math.inf:
        return max(int(high), 0)
    return max(1, int(substitute(size, {symbol: _typical(symbol) for symbol in symbols_of(size)})))


def is_unbounded(size: Size) -> bool:
    """Whether `size` may be of any magnitude, whatever its estimate."""
    return bounds_of(size)[1] == math.inf


def _typical(symbol: Symbol) -> int:
    if is_nest_counter(symbol):
        return 0
    low, high = symbol.bounds
    return int(min(max(low, _VARYING_SIZE), high))


def is_short(size: Size) -> bool:
    """Whether an axis of this size is unrolled."""
    return isinstance(size, int) and size <= SHORT_AXIS


def code_size(body: Iterable[Statement]) -> int:
    """About how many instructions `body` compiles to, before any unrolling."""
    return sum(s.primitive.cost if isinstance(s, Compute) else 1 for s, _ in walk(body))


def run_cost(body: Iterable[Statement]) -> int:
    """The cost of running `body`."""
    return sum(cost * math.prod(map(estimate, extents)) for extents, cost in run_cost_by_loops(body).items())


def exact_run_cost(body: Body) -> Size:
    """The cost of running `body`, in terms of the sizes that vary. A loop whose extent changes counts in full."""
    total: Size = 0
    own = bound_symbols(body)
    for statement, path in walk(body):
        limits = [loop.counter.limit for loop in path]
        total += _statement_cost(statement) * product(
            n if own.isdisjoint(symbols_of(n)) else estimate(n) for n in limits
        )
    return total


def run_cost_by_loops(body: Iterable[Statement]) -> dict[Shape, int]:
    """The cost of one iteration of each nest of loops in `body`, by their extents."""
    costs: dict[Shape, int] = collections.Counter()
    for statement, path in walk(body):
        costs[tuple([loop.extent for loop in path])] += _statement_cost(statement)
    return costs


def _statement_cost(statement: Simple | If) -> int:
    """Wider elements cost more, since fewer fit in a vector."""
    match statement:
        case Compute():
            return statement.primitive.cost * max(1, statement.result.dtype.itemsize // 4)
        case Load() | Store():
            return max(1, statement.buffer.type.dtype.itemsize // 2)
        case Call():
            return statement.run_cost
    return 1
