"""`svd`: reflections make the matrix bidiagonal and real, and Demmel and Kahan's QR steps make that diagonal.

`d` is the diagonal and `e` what lies above it. Each singular vector is a row of `left` or of `right`.
"""

from typing import NamedTuple

from fusetrace.codegen.llvm.builder import F64, Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import Cell, Number, as_value, backwards, choose, leave_if, span, when
from fusetrace.codegen.routines.linalg import vectors
from fusetrace.codegen.routines.linalg.reflections import make_reflection, multiply_out, reflect
from fusetrace.codegen.routines.linalg.rotations import EPSILON, TINY, Rotation, rotation, rows_of, run_of

_TOLERANCE = EPSILON**0.875  # relative to each singular value
_MOST_SWEEPS = 30  # for each of them


def svd(
    converged: Vector,
    left: Matrix,
    d: Vector,
    right: Matrix,
    columns: Matrix,
    rows: Matrix,
    e: Vector,
    room: Matrix,
    a: Matrix,
    *,
    is_adjoint: bool,
) -> None:
    """`a = left.T @ diag(d) @ right.conj()`, for an `a` that is not wide. Vectors with no elements are not computed.

    One that `is_adjoint` of the user's matrix gets the signs that LAPACK gives that. `room` has three rows.
    """
    vectors.copy(columns, a.T)
    unit, size = vectors.scale_to_unit(columns), d.length
    _bidiagonalize(d, e, columns, rows, room)
    with when(left.columns > 0):
        vectors.set_identity(left)
        multiply_out(left, columns, room[0][:size])
        vectors.set_identity(right)
        multiply_out(right[1:, 1:], rows[:, 1:], room[1][: size - 1])
    if is_adjoint:
        left, right = right, left
        for i in span(0, size - 1):  # from lower bidiagonal to upper
            turn, d[i] = rotation(d[i], e[i])
            e[i], d[i + 1] = turn.sine * d[i + 1], turn.cosine * d[i + 1]
            turn.turn(left, i)
    has_converged = d.f.variable(unit.re.eq(unit.re))
    with when(unit < float("inf")):
        has_converged.set(_diagonalize(d, e, left, right))
    converged[0] = Number(has_converged.get().resize(converged.zero.re.type))
    for i in span(0, size):
        with when(d[i] < 0):
            vectors.multiply(_either(size.eq(1), left, right)[i], unit.like(-1))
        d[i] = abs(d[i]) * unit
    _sort(d, left, right)


def _bidiagonalize(d: Vector, e: Vector, columns: Matrix, rows: Matrix, room: Matrix) -> None:
    """The reflections of the columns stay in `columns`, and those of the rows go to `rows`."""
    for k in span(0, d.length):
        room[0, k] = tau = make_reflection(columns[k][k:])
        d[k] = columns[k, k].real
        leave_if(k.eq(d.length - 1))
        reflect(columns[k + 1 :, k:], columns[k][k:], tau.conj())
        v, rest, image = rows[k][k + 1 :], columns[k + 1 :, k + 1 :], room[2][k + 1 :]
        for j in span(0, v.length):
            v[j] = columns[k + 1 + j, k].conj()
        room[1, k] = tau = make_reflection(v)
        e[k] = v[0].real
        v[0] = 1
        vectors.clear(image)
        vectors.subtract_combination(image, v, rest)
        for j in span(0, rest.rows):
            vectors.subtract_multiple(rest[j], -tau * v[j].conj(), image)


def _shrunk(bound: Number, beside: Number, diagonal: Number) -> Number:
    """The next term of the recurrence whose least is about the smallest singular value."""
    return choose(bound.is_zero(), bound, abs(diagonal) * (bound / (bound + abs(beside))))


def _diagonalize(d: Vector, e: Vector, left: Matrix, right: Matrix) -> Val:
    """Returns whether it has converged. The last block that is not diagonal is swept from its larger end."""
    f, size = d.f, Number(d.length.cast("sitofp", F64))
    bound, smallest = Cell(abs(d[0])), Cell(abs(d[0]))
    for i in span(1, d.length):
        bound.value = _shrunk(bound.value, e[i - 1], d[i])
        smallest.value = smallest.value.minimum(bound.value)
    negligible = (smallest.value / size.sqrt() * _TOLERANCE).maximum(size * size * (6 * TINY))

    end, sweeps = f.variable(d.length), f.variable(d.length * _MOST_SWEEPS)
    swept_start, swept_stop, is_reversed = f.variable(d.length), f.variable(d.length), f.variable(d.length < 0)
    with f.forever():
        leave_if(((stop := end.get()) <= 1) | (sweeps.get() < 0))
        start = _block_start(e[: stop - 1], negligible)
        with when((stop - start).eq(2)):
            pair = _Pair.of(d[start], e[start], d[start + 1])
            d[start], e[start], d[start + 1] = pair.major, 0, pair.minor
            pair.left.turn(left, start)
            pair.right.turn(right, start)
        with when(stop - start > 2):
            with when((start >= swept_stop.get()) | (stop <= swept_start.get())):  # a new block
                is_reversed.set(abs(d[start]) < abs(d[stop - 1]))
            back = is_reversed.get()
            values, beside = run_of(d, start, stop, back), run_of(e, start, stop - 1, back)
            sides = [rows_of(_either(back, *both), start, stop, back) for both in ((right, left), (left, right))]
            is_split, ratio = _try_to_split(values, beside)
            with when(~is_split):
                swept_start.set(start)
                swept_stop.set(stop)
                _sweep(values, beside, sides[0], sides[1], may_shift=size * ratio * _TOLERANCE > EPSILON)
            sweeps.set(sweeps.get() - 1)
        end.set((stop - start > 2).select(stop, start))
    return sweeps.get() >= 0


def _either(condition: Val, a: Matrix, b: Matrix) -> Matrix:
    stride = condition.select(as_value(a.f, a.row_stride), b.row_stride)
    return Matrix(
        condition.select(a.pointer, b.pointer), a.dtype, a.rows, condition.select(a.columns, b.columns), stride
    )


def _block_start(e: Vector, negligible: Number) -> Val:
    """The row after the last negligible element of `e`, which becomes 0."""
    start = e.f.variable(e.length.like(0))
    for i in backwards(0, e.length):
        with when(is_negligible := abs(e[i]) <= negligible):
            e[i] = 0
            start.set(i + 1)
        leave_if(is_negligible)
    return start.get()


def _try_to_split(d: Vector, e: Vector) -> tuple[Val, Number]:
    """Set an element of `e` to 0, if that moves no singular value by more than the tolerance.

    Returns whether it has, and if not, about the ratio of the smallest singular value to the largest.
    """
    last = e.length
    found = d.f.variable((abs(e[last - 1]) <= abs(d[last]) * _TOLERANCE).select(last - 1, -1))
    bound, smallest, largest = (Cell(abs(d[0])) for _ in range(3))
    for i in span(0, last):
        leave_if(found.get() >= 0)
        found.set((abs(e[i]) <= bound.value * _TOLERANCE).select(i, -1))
        bound.value = _shrunk(bound.value, e[i], d[i + 1])
        smallest.value = smallest.value.minimum(bound.value)
        largest.value = largest.value.maximum(abs(e[i])).maximum(abs(d[i + 1]))
    with when(is_split := found.get() >= 0):
        e[found.get()] = 0
    return is_split, smallest.value / largest.value


def _sweep(d: Vector, e: Vector, left: Matrix, right: Matrix, may_shift: Val) -> None:
    """One implicit QR step. A shift that would cost the small values their accuracy is left out."""
    last, first = e.length, d[0]
    shift = abs(_Pair.of(d[last - 1], e[last - 1], d[last]).minor)
    is_shifted = may_shift & ((shift / first).squared() >= EPSILON)
    with when(is_shifted):
        pivot, bulge = Cell((abs(first) - shift) * (first.sign() + shift / first)), Cell(e[0])
        for i in span(0, last):
            (c, s), length = rotation(pivot.value, bulge.value)
            with when(i > 0):
                e[i - 1] = length
            Rotation(c, s).turn(right, i)
            above, below = c * e[i] - s * d[i], c * d[i + 1]
            (c, s), d[i] = rotation(c * d[i] + s * e[i], s * d[i + 1])
            Rotation(c, s).turn(left, i)
            pivot.value, d[i + 1] = c * above + s * below, c * below - s * above
            with when(i < last - 1):
                bulge.value, e[i + 1] = s * e[i + 1], c * e[i + 1]
        e[last - 1] = pivot.value
    with when(~is_shifted):
        across, cosine, sine = (Cell(first.like(1)) for _ in range(3))
        for i in span(0, last):
            turn, length = rotation(d[i] * across.value, e[i])
            with when(i > 0):
                e[i - 1] = sine.value * length
            turn.turn(right, i)
            across.value = turn.cosine
            turn, d[i] = rotation(cosine.value * length, d[i + 1] * turn.sine)
            turn.turn(left, i)
            cosine.value, sine.value = turn
        d[last], e[last - 1] = (d[last] * across.value * factor.value for factor in (cosine, sine))


class _Pair(NamedTuple):
    """The singular values of two rows, with signs, and the rotations that give them."""

    major: Number
    minor: Number
    left: Rotation
    right: Rotation

    @staticmethod
    def of(top: Number, corner: Number, bottom: Number) -> "_Pair":
        """Of `[[top, corner], [0, bottom]]`, where `corner` is not 0. No step cancels, or squares an element."""
        is_flipped, one = abs(bottom) > abs(top), top.like(1)
        large, small = choose(is_flipped, bottom, top), choose(is_flipped, top, bottom)
        gap, slope = (abs(large) - abs(small)) / abs(large), corner / large
        total = -gap + 2
        outer, inner = total.hypot(slope), gap.hypot(slope)
        growth = (outer + inner) * 0.5
        tangent = (slope / (outer + total) + slope / (inner + gap)) * (growth + 1) * 0.5
        cosine = one / tangent.hypot(one)
        sine = tangent * cosine
        usual = (
            abs(large) * growth,
            abs(small) / growth,
            (cosine + sine * slope) / growth,
            small / large * sine / growth,
            cosine,
            sine,
        )
        lopsided = abs(corner), abs(large / corner * small), one, small / corner, large / corner, one
        is_lopsided = abs(large) < abs(corner) * EPSILON
        major, minor, *angles = (choose(is_lopsided, x, y) for x, y in zip(lopsided, usual))
        angles = [choose(is_flipped, x, y) for x, y in zip(angles[::-1], angles)]
        left, right = Rotation(*angles[:2]), Rotation(*angles[2:])
        by_diagonal = choose(is_flipped, right.sine.sign() * left.sine.sign(), right.cosine.sign() * left.cosine.sign())
        by_corner = right.sine.sign() * left.cosine.sign() * corner.sign()
        sign = choose(abs(corner) > abs(large), by_corner, by_diagonal * large.sign())
        return _Pair(major * sign, minor * sign * top.sign() * bottom.sign(), left, right)


def _sort(d: Vector, left: Matrix, right: Matrix) -> None:
    """By selection, with the smallest moved to the end."""
    for i in backwards(1, d.length):
        smallest = d.f.variable(i.like(0))
        for j in span(1, i + 1):
            smallest.set((d[j] <= d[smallest.get()]).select(j, smallest.get()))
        other = smallest.get()
        with when(other.ne(i)):
            d[i], d[other] = d[other], d[i]
            vectors.swap(left[i], left[other])
            vectors.swap(right[i], right[other])
