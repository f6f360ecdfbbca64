"""Local sizes while tracing: how one is bound from data, and what happens when no proof settles a question about it.

A *local* size mentions a loop's index or a size from data (see `ir.scopes`). It takes many values in one call, so
unlike a size of the arguments, nothing can be assumed of it. What NumPy would check, the program checks when it runs:

    x[:k].max()     require_at_least(k, 1, ...)      =>     check(k >= 1)
    x[:k] @ w       conform(x[:k], (3,), ...)        =>     cast_shape(x[:k], shape=[3])
"""

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Constant, Operand
from fusetrace.ir.ops import checks, elementwise, indexing, movement, sizing
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Poly, Shape, Size, atoms_of, proved_negative
from fusetrace.ir.types import INT64, LARGEST
from fusetrace.tracer.sizes import at_least, example_of, is_local, proves, resolve, same_size
from fusetrace.tracer.trace import Trace, current

_MISMATCH = "operands could not be broadcast together with shapes {} {}"
_NOT_STRETCHED = (
    ". NumPy would stretch a length of 1, but that is not done between two lengths that both vary while the program "
    "runs. Index with the element, as in x[k], or give it an axis with x[k, None]"
)


def bound_size(
    value: Operand, name: str, most: Size | None = None, least: float = 0, owner: Trace | None = None
) -> Size:
    """`Trace.bind`, but equal values under equal limits give one symbol.

    So the two `p[i]` of `x[p[i]:] * y[p[i]:]` give the same length, and the product needs no check.
    A symbol with no limit still stops at `LARGEST`, as the sizes of arguments do, so that sums of sizes cannot wrap.
    """
    trace = owner or current()
    if most == least:
        return int(least)
    key = trace.value_numbers.of(value), most, least
    if key not in trace.bound_sizes:
        if most is None:
            value = trace.emit(elementwise.minimum, value, Constant(LARGEST, INT64))
        trace.bound_sizes[key] = trace.bind(value, name, most, least)
    return trace.bound_sizes[key]


def require_at_least(size: Size, least: Size, error: type[Exception], message: str) -> None:
    """Raise `error` unless `size >= least`: now if that is known, and otherwise when the program runs."""
    gap = resolve(size - least)
    if is_local(gap) and proved_negative(gap) is None:
        _check(current(), _compare(current(), elementwise.less_equal, least, size), error, message)
    elif not at_least(gap, 0):
        raise error(message)


def require_equal(a: Size, b: Size, error: type[Exception], message: str) -> None:
    """`require_at_least`, for `a == b`."""
    if common_size(a, b) is None:
        raise error(message)
    if is_local(a - b) and not (proves(a, b) and proves(b, a)):
        _check(current(), _compare(current(), elementwise.equal, a, b), error, message)


def _compare(b: Builder, comparison: elementwise.Elementwise, left: Size, right: Size) -> Operand:
    return b.emit(comparison, b.emit(movement.count, size=left), b.emit(movement.count, size=right))


def _check(b: Builder, ok: Operand, error: type[Exception], message: str) -> None:
    b.apply(checks.check, [ok, Constant(0, INT64)], CheckParams(error=error.__name__, message=message))


def common_size(a: Size, b: Size) -> Size | None:
    """The size that two axes have if they are equal, or None if they cannot be. Each must still `conform` to it."""
    if a == b:
        return a
    a, b = resolve(a), resolve(b)
    if not is_local(a - b):
        return resolve(a) if same_size(a - b, 0) else None
    return None if proves(a, b + 1) or proves(b, a + 1) else min(a, b, key=_complexity)


def _complexity(size: Size) -> tuple[int, int]:
    return len(locals_in(size)), sum(1 for _ in atoms_of(size))


def conform(b: Builder, x: Operand, shape: Shape, message: str) -> Operand:
    """`x` under `shape`. Unless that is its own already, the program checks it, and raises ValueError(message)."""
    shape = tuple(map(resolve, shape))
    return x if tuple(map(resolve, x.shape)) == shape else b.emit(sizing.cast_shape, x, shape=shape, message=message)


def widest(sizes: list[Size]) -> Size:
    """The size that axes of these `sizes`, none of which is the number 1, broadcast to."""
    if Poly not in map(type, sizes):
        return sizes[0] if sizes else 1
    # One that is 1 in the example, or never more than 1, sets the result's size only if no other does.
    leaders = [size for size in sizes if example_of(size) != 1 and not (is_local(size) and proves(1, size))] or sizes
    return min(leaders, key=_complexity) if any(map(is_local, sizes)) else leaders[0]


def stretches(size: Size, to: Size) -> bool:
    """Whether an axis of `size` can broadcast to `to`, which may become a condition of the trace.

    One program cannot both stretch an axis and not. So a size of the arguments must equal `to`, unless it is 1 in the
    example and `to` is not: then it must always be 1. For a local size, `broadcast` leaves the rest to the program.
    """
    if size in (1, to) or (size := resolve(size)) == 1:
        return True
    if example_of(size) == 1 and example_of(to) != 1:
        return same_size(size, 1)
    return common_size(size, to) is not None or (is_local(size) and common_size(size, 1) is not None)


def broadcast(b: Builder, x: Operand, shape: Shape) -> Operand:
    """`x` broadcast to `shape`, given that each of its axes `stretches`."""
    if x.shape != shape and is_local(*x.shape, *shape):
        shape, message = tuple(map(resolve, shape)), _MISMATCH.format(x.shape, shape)
        for axis, to in enumerate(shape[len(shape) - len(x.shape) :]):
            if resolve(x.shape[axis]) not in (1, to):
                x = _broadcast_axis(b, x, axis, to, message)
    return movement.broadcast_to(b, x, shape)


def _broadcast_axis(b: Builder, x: Operand, axis: int, to: Size, message: str) -> Operand:
    """`x` with an axis of size `to` or 1, where one of the two sizes is local."""

    def with_size(new: Size, message: str) -> Operand:
        return conform(b, x, (*x.shape[:axis], new, *x.shape[axis + 1 :]), message)

    size = resolve(x.shape[axis])
    if to == 1 or proves(size, 2) or (proves(to, size) and proves(size, to)):
        return with_size(to, message)
    if not is_local(size) or (is_local(to) and not proves(1, size)):
        # Such lengths nearly always agree, and a gather would keep the loops over them from vectorizing.
        return with_size(to, message + _NOT_STRETCHED)
    is_one, is_equal = (_compare(b, elementwise.equal, size, other) for other in (1, to))
    advice = _NOT_STRETCHED if is_local(to) else ""
    _check(b, b.emit(elementwise.bitwise_or, is_one, is_equal), ValueError, message + advice)
    # A gather clamps its indices, so if there is only one element, every position reads it.
    picked = b.emit(indexing.gather, x, b.emit(movement.iota, size=to), axes=(axis,))
    return movement.move_axis(b, picked, 0, axis)
