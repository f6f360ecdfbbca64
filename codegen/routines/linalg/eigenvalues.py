"""`eigh`: reflections make the matrix tridiagonal and real, and QL steps with Wilkinson's shift make that diagonal.

`d` is the diagonal and `e` what lies beside it. Each eigenvector is a row of `basis`.
"""

from fusetrace.codegen.llvm.builder import I1, Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import Cell, Number, backwards, choose, leave_if, span, when
from fusetrace.codegen.routines.linalg import vectors
from fusetrace.codegen.routines.linalg.reflections import make_reflection, multiply_out
from fusetrace.codegen.routines.linalg.rotations import EPSILON, TINY, Rotation, rotation, rows_of, run_of

_MOST_SWEEPS = 30  # for each eigenvalue


def eigh(
    converged: Vector,
    d: Vector,
    v: Matrix,
    work: Matrix,
    basis: Matrix,
    e: Vector,
    room: Matrix,
    a: Matrix,
    *,
    from_end: bool,
) -> None:
    """From the lower triangle of `a`. Without columns in `v` and `basis`, it finds only the values.

    LAPACK reduces an upper triangle `from_end`, which gives the vectors other signs. `room` has two rows.
    """
    size, is_reversed = d.length, d.f.constant(I1, from_end)
    zero = size.like(0)

    def order(i: Val) -> Val:
        return size - 1 - i if from_end else i

    for i in span(0, size):
        for j in span(0, i):
            work[order(j), order(i)], work[order(i), order(j)] = a[i, j], a[i, j].conj()  # by columns
        work[order(i), order(i)] = a[i, i].real
    unit, taus = vectors.scale_to_unit(work), room[0][: size - 1]
    _tridiagonalize(run_of(d, zero, size, is_reversed), run_of(e, zero, size - 1, is_reversed), taus, work, room[1])
    with when(basis.columns > 0):
        vectors.set_identity(basis)
        multiply_out(basis[1:, 1:], work[:, 1:], taus)
    rows = rows_of(basis, zero, size, is_reversed)
    converged[0] = Number(_diagonalize(d, e, rows).resize(converged.zero.re.type))
    _sort(d, rows)
    vectors.multiply(d, choose(unit.re.ne(unit.re), unit.like(1), unit))
    for i in span(0, basis.columns):
        for j in span(0, size):
            v[order(i), j] = rows[j, i]


def _tridiagonalize(d: Vector, e: Vector, taus: Vector, columns: Matrix, spare: Vector) -> None:
    """Each step is `H^H @ a @ H = a - v w^H - w v^H`, on what is left of the matrix."""
    for k in span(0, d.length):
        d[k] = columns[k, k].real
        leave_if(k.eq(d.length - 1))
        v, rest, w = columns[k][k + 1 :], columns[k + 1 :, k + 1 :], spare[k + 1 :]
        taus[k] = tau = make_reflection(v)
        e[k] = v[0].real
        v[0] = 1
        with when(~tau.is_zero()):
            vectors.clear(w)
            vectors.subtract_combination(w, v, rest)
            vectors.multiply(w, -tau)
            vectors.subtract_multiple(w, tau * vectors.dot(w.conj(), v) * 0.5, v)
            for j in span(0, rest.rows):
                vectors.subtract_multiple(rest[j], w[j].conj(), v)
                vectors.subtract_multiple(rest[j], v[j].conj(), w)


def _unsplit(d: Vector, e: Vector, start: Val) -> Val:
    """Where the block from `start` ends: after the first element of `e` that is negligible, which becomes 0."""
    stop = d.f.variable(d.length)
    for i in span(start, d.length - 1):
        is_negligible = e[i].squared() <= abs(d[i]) * EPSILON**2 * abs(d[i + 1]) + TINY
        with when(is_negligible):
            e[i] = 0
            stop.set(i + 1)
        leave_if(is_negligible)
    return stop.get()


def _diagonalize(d: Vector, e: Vector, basis: Matrix) -> Val:
    """Returns whether it has converged. Each block loses its values at the end that is smaller."""
    f = d.f
    block, sweeps = f.variable(d.length.like(0)), f.variable(d.length * _MOST_SWEEPS)
    with f.forever():
        leave_if((first := block.get()) >= d.length)
        block.set(last := _unsplit(d, e, first))
        is_reversed = abs(d[last - 1]) < abs(d[first])
        values, beside = run_of(d, first, last, is_reversed), run_of(e, first, last - 1, is_reversed)
        rows, done = rows_of(basis, first, last, is_reversed), f.variable(first.like(0))
        with f.forever():
            leave_if(((start := done.get()) >= values.length) | (sweeps.get() < 0))
            stop = _unsplit(values, beside, start)
            with when((stop - start).eq(2)):
                _solve_pair(d, e, basis, is_reversed.select(last - stop, first + start))
            with when(stop - start > 2):
                _sweep(values[start:stop], beside[start : stop - 1], rows[start:stop, :])
                sweeps.set(sweeps.get() - 1)
            done.set((stop - start > 2).select(start, stop))
    return sweeps.get() >= 0


def _sweep(d: Vector, e: Vector, basis: Matrix) -> None:
    """One implicit QL step, which chases a bulge from the last element to the first."""
    last = e.length
    slope = (d[1] - d[0]) / (e[0] * 2)
    pivot = Cell(d[last] - d[0] + e[0] / (slope + slope.hypot(slope.like(1)).with_sign_of(slope)))
    cosine, sine, moved = (Cell(slope.like(start)) for start in (1, 1, 0))
    for i in backwards(0, last):
        kept = cosine.value * e[i]
        (c, s), length = rotation(pivot.value, sine.value * e[i])
        with when(i < last - 1):
            e[i + 1] = length
        corner = d[i + 1] - moved.value
        mixed = (d[i] - corner) * s + c * kept * 2
        cosine.value, sine.value, moved.value, pivot.value = c, s, s * mixed, c * mixed - kept
        d[i + 1] = corner + s * mixed
        Rotation(c, -s).turn(basis, i)
    d[0] -= moved.value
    e[0] = pivot.value


def _solve_pair(d: Vector, e: Vector, basis: Matrix, i: Val) -> None:
    """The block of two rows at `i`, in closed form. The value of greater magnitude comes first."""
    a, b, c = d[i], e[i], d[i + 1]
    total, gap, one = a + c, a - c, a.like(1)
    radius = gap.hypot(b * 2)
    major = choose(total < 0, total - radius, total + radius) * 0.5
    larger, smaller = choose(abs(a) > abs(c), a, c), choose(abs(a) > abs(c), c, a)
    d[i], e[i] = major, 0
    d[i + 1] = choose(total.is_zero(), -major, larger / major * smaller - b / major * b)
    # The direction of the value that is nearer to `c`, in a form that does not cancel.
    far = choose(gap >= 0, gap + radius, gap - radius)
    is_steep = abs(far) > abs(b * 2)
    ratio = -choose(is_steep, b * 2 / far, far / (b * 2))
    unit = one / (ratio.squared() + 1).sqrt()
    cosine, sine = choose(is_steep, ratio * unit, unit), choose(is_steep, unit, ratio * unit)
    is_minor = (total < 0).eq(~(gap >= 0))
    Rotation(choose(is_minor, -sine, cosine), choose(is_minor, cosine, sine)).turn(basis, i)


def _sort(d: Vector, basis: Matrix) -> None:
    """By selection, which moves each vector only once."""
    for i in span(0, d.length - 1):
        smallest = d.f.variable(i)
        for j in span(i + 1, d.length):
            smallest.set((d[j] < d[smallest.get()]).select(j, smallest.get()))
        other = smallest.get()
        with when(other.ne(i)):
            d[i], d[other] = d[other], d[i]
            vectors.swap(basis[i], basis[other])
