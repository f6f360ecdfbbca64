"""The work on whole rows, which is where a small matrix's time goes."""

from fusetrace.codegen.llvm.builder import Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector, chunks, stretches
from fusetrace.codegen.routines.language.numbers import Cell, Number, choose, least, span, when
from fusetrace.codegen.routines.language.subroutines import subroutine, with_result

_STRIP = 32  # a transposing copy takes so many columns at a time, whose lines then stay in the cache


def _registers(x: Vector) -> int:
    """How many sums it takes to hide the latency of an addition."""
    return 2 if x.dtype.kind == "c" else 4


@with_result
def dot(x: Vector, y: Vector) -> Number:
    """`x @ y`."""
    result = Cell(x.zero)
    for start, stop, lanes in stretches(x, y, registers=_registers(x)):
        with when(stop > start):
            total = Cell(x.zero.spread(lanes))
            for i in span(start, stop, lanes):
                total.value += x.load(i, lanes) * y.load(i, lanes)
            result.value += total.value.total()
    return result.value


def norm(x: Vector) -> Number:
    """The Euclidean length, even if the squares overflow or vanish."""
    result = Cell(dot(x.conj(), x).real.sqrt())
    with when(~((result.value > 2.0**-400) & (result.value < 2.0**400))):
        there, back = result.value.safe_scales()
        total = Cell(there.like(0))
        for i in span(0, x.length):
            total.value += (x[i] * there).squared()
        result.value = total.value.sqrt() * back
    return result.value


@subroutine
def subtract_multiple(y: Vector, factor: Number, x: Vector) -> None:
    """`y -= factor * x`."""
    for i, lanes in chunks(y, x):
        y.store(i, y.load(i, lanes) - x.load(i, lanes) * factor)


@subroutine
def subtract_combination(y: Vector, weights: Vector, rows: Matrix) -> None:
    """`y -= weights @ rows`, with each part of `y` in registers for the whole of its sum."""
    for i, lanes in chunks(y, registers=_registers(y)):
        total = Cell(y.load(i, lanes))
        for k in span(0, weights.length):
            total.value -= rows[k].load(i, lanes) * weights[k]
        y.store(i, total.value)


@subroutine
def divide(x: Vector, divisor: Number) -> None:
    """`x /= divisor`."""
    for i, lanes in chunks(x):
        x.store(i, x.load(i, lanes) / divisor)


@subroutine
def multiply(x: Vector, factor: Number) -> None:
    """`x *= factor`."""
    for i, lanes in chunks(x):
        x.store(i, x.load(i, lanes) * factor)


@subroutine
def swap(x: Vector, y: Vector) -> None:
    """Exchange the elements."""
    for i, lanes in chunks(x, y):
        first, second = x.load(i, lanes), y.load(i, lanes)
        x.store(i, second)
        y.store(i, first)


@subroutine
def rotate(x: Vector, y: Vector, cosine: Number, sine: Number) -> None:
    """`x, y = cosine * x + sine * y, cosine * y - sine * x`."""
    for i, lanes in chunks(x, y):
        first, second = x.load(i, lanes), y.load(i, lanes)
        x.store(i, first * cosine + second * sine)
        y.store(i, second * cosine - first * sine)


@subroutine
def copy(target: Matrix, source: Matrix) -> None:
    """`target[...] = source`, which may be a transposed view."""
    if isinstance(source.column_stride, Val):
        for start in span(0, target.columns, _STRIP):
            for i in span(0, target.rows):
                for j in span(start, least(target.columns, start + _STRIP)):
                    target[i, j] = source[i, j]
        return
    for i in span(0, target.rows):
        for j, lanes in chunks(target[i], source[i]):
            target[i].store(j, source[i].load(j, lanes))


def clear(x: Vector) -> None:
    """`x[...] = 0`."""
    for i, lanes in chunks(x):
        x.store(i, x.zero.spread(lanes))


@subroutine
def set_identity(a: Matrix) -> None:
    """Ones on the diagonal, and zeros elsewhere."""
    for i in span(0, a.rows):
        clear(a[i])
        with when(i < a.columns):
            a[i, i] = 1


def scale_to_unit(a: Matrix) -> Number:
    """Scale `a` if its squares would overflow or vanish. Returns the factor that undoes that, or NaN if `a` has one."""
    largest = Cell(a[0].zero.real)
    for i in span(0, a.rows):
        for j in span(0, a.columns):
            size = a[i, j].taxicab()
            largest.value = choose(size.re.ne(size.re), size, largest.value.maximum(size))
    size = largest.value
    unit = choose(((size > 0) & (size < 2.0**-100)) | (size > 2.0**100), size, size.like(1))
    with when(unit.re.ne(1)):
        for i in span(0, a.rows):
            divide(a[i], unit)
    return choose(size.re.ne(size.re), size, unit)
