"""Replaces each `fft` by complex transforms of lengths that the routine can do, and elementwise work that fuses.

| The transform | Becomes |
|---|---|
| of a few points | arithmetic on each |
| real, of even length | a complex one of half the length, on the even and odd points as parts |
| inverse | a forward one with the parts exchanged |
| too long for the cache | two shorter ones across a matrix, which threads share |
| with a large prime factor | Bluestein's convolution with a chirp, by transforms of a longer length |
| of a length that varies | NumPy's own loop, since the twiddles are constants |
"""

import math

import numpy as np

from fusetrace.codegen.legalize.expansion import Expansion
from fusetrace.codegen.routines import fft as routine
from fusetrace.codegen.routines.calling import call
from fusetrace.codegen.routines.fft import Point, butterfly, radices_of, roots_of_unity
from fusetrace.codegen.routines.ufunc_loops import generalized_ufunc
from fusetrace.codegen.target import Target
from fusetrace.ir.foreign.fft import FFTParams
from fusetrace.ir.graph import Constant, Graph, Op, Operands
from fusetrace.ir.ops import indexing, movement
from fusetrace.ir.ops.elementwise import Term, cast
from fusetrace.ir.ops.indexing import Span
from fusetrace.ir.sizes import Shape, Size, product
from fusetrace.ir.types import INT64, Array, ArrayType, complex_dtype, part_dtype

_WRITTEN_OUT = (1, 2, 3, 4, 5, 8)
_LONGEST_ROW, _LONGEST_COLUMN = 2**14, 2**11  # whose passes stay in the second-level cache
_LONGEST_ON_GPU = 64  # since one thread does the whole of a transform
_BLOCK_BYTES = 128  # of the columns that are transformed together


def expand_ffts(graph: Graph, target: Target) -> Graph:
    """`graph`, without those `fft` operations that `target` has a way for."""
    return _Expander(target).run(graph)


class _Expander(Expansion):
    """Each array here has three axes, and is transformed along the middle one."""

    def takes(self, op: Op) -> bool:
        if not isinstance(op.params, FFTParams):
            return False
        size, target = op.params.size, self.target
        return (not target.is_gpu or size <= _LONGEST_ON_GPU) if isinstance(size, int) else target.has_numpy

    def expand(self, op: Op, operands: Operands) -> Operands:
        (x,), (old,), params = operands, op.results, FFTParams.of(op)
        if 0 in old.shape:
            return [movement.full(self, old.type, 0)]
        axis, size, is_inverse = params.axis, params.size, params.name.startswith("i")
        given = self.reshaped(Term(self, x), (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
        power = {"backward": float(is_inverse), "ortho": 0.5, "forward": float(not is_inverse)}[params.norm]
        if not isinstance(size, int):
            result = self.by_numpy(params.name, given, size, power)
        elif params.name == "irfft":
            result = self.to_real(_parts(given), size, size**-power)
        else:
            y = self.of_real(given) if params.name == "rfft" else self.either_way(_parts(given), is_inverse)
            y = y * size**-power if power else y
            result = y.re.complex(y.im)
        return [movement.reshape_to(self, result.value, old.shape)]

    def reshaped(self, x: Term, shape: Shape) -> Term:
        return Term(self, movement.reshape_to(self, x.value, shape))

    def take(self, x: Point[Term], start: int, length: int, step: int = 1) -> Point[Term]:
        span = Span(start, length, step)
        return Point(*[Term(self, indexing.take_span(self, part.value, 1, span)) for part in (x.re, x.im)])

    def join(self, *pieces: Point[Term]) -> Point[Term]:
        sides = [x.re.value for x in pieces], [x.im.value for x in pieces]
        return Point(*[Term(self, self.emit(indexing.concatenate, *side, axis=1)) for side in sides])

    def zeros(self, model: Term, length: Size) -> Term:
        outer, _, inner = model.value.shape
        return Term(self, movement.full(self, ArrayType(model.value.dtype, (outer, length, inner)), 0))

    def times(self, x: Point[Term], table: Array) -> Point[Term]:
        """With a complex factor for each point."""
        dtype, shape = x.re.value.dtype, x.re.value.shape
        re, im = (
            Term(self, self.emit(movement.broadcast, Constant(part, dtype), shape=shape, axes=(1,)))
            for part in (table.real, table.imag)
        )
        return Point(x.re * re - x.im * im, x.re * im + x.im * re)

    def either_way(self, x: Point[Term], is_inverse: bool) -> Point[Term]:
        return _exchanged(self.forward(_exchanged(x))) if is_inverse else self.forward(x)

    def forward(self, x: Point[Term]) -> Point[Term]:
        outer, size, inner = x.re.value.shape
        assert isinstance(size, int)
        if size in _WRITTEN_OUT:
            return self.join(*butterfly([self.take(x, j, 1) for j in range(size)]))
        if (radices := radices_of(size)) is None:
            return self.by_chirps(x, size)
        if not isinstance(inner, int):
            rows = self.forward(self.transposed(x, (outer, size, inner, 1), (outer * inner, size, 1)))
            return self.transposed(rows, (outer, inner, size, 1), (outer, size, inner))
        if size > (_LONGEST_ROW if inner == 1 else _LONGEST_COLUMN):
            return self.in_two_steps(x, size)
        dtype = x.re.value.dtype
        width, flat = min(inner, _BLOCK_BYTES // dtype.itemsize), ArrayType(dtype, (outer * size * inner,))
        operands = [self.reshaped(part, flat.shape).value for part in (x.re, x.im)]
        results = call(
            self,
            routine.transform,
            [*operands, Constant(routine.twiddles_for(radices), dtype)],
            [flat, flat],
            run_cost=size * width * size.bit_length() * dtype.itemsize,
            scratch=[ArrayType(dtype, (4, size * width + 24))],  # padded, so that the rows do not share cache sets
            tasks=outer * -(-inner // width),
            options={"size": size, "columns": inner, "width": width},
        )
        return Point(*[self.reshaped(Term(self, part), (outer, size, inner)) for part in results])

    def transposed(self, x: Point[Term], seen: Shape, shape: Shape) -> Point[Term]:
        """With the middle two of the four axes `seen` exchanged, under a new `shape`."""
        parts = [movement.permute(self, self.reshaped(part, seen).value, (0, 2, 1, 3)) for part in (x.re, x.im)]
        return Point(*[self.reshaped(Term(self, part), shape) for part in parts])

    def in_two_steps(self, x: Point[Term], size: int) -> Point[Term]:
        outer, _, inner = shape = x.re.value.shape
        rows = next(n for n in range(math.isqrt(size), 1, -1) if size % n == 0)
        columns = size // rows

        def under(x: Point[Term], shape: Shape) -> Point[Term]:
            return Point(self.reshaped(x.re, shape), self.reshaped(x.im, shape))

        y = under(self.forward(under(x, (outer, rows, columns * inner))), shape)
        y = self.times(y, roots_of_unity(np.outer(np.arange(rows), np.arange(columns)).ravel(), size))
        y = self.transposed(y, (outer, rows, columns, inner), (outer, columns, rows * inner))
        return under(self.forward(y), shape)

    def by_chirps(self, x: Point[Term], size: int) -> Point[Term]:
        """`j * k` is `(j**2 + k**2 - (k - j)**2) / 2`, which makes the sum over `j` a convolution."""
        lengths = (odd << ((2 * size - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
        padded, chirp = min(lengths), roots_of_unity(np.arange(size) ** 2, 2 * size)
        kernel = np.concatenate([chirp, np.zeros(padded - 2 * size + 1), chirp[:0:-1]]).conj()
        zeros = self.zeros(x.re, padded - size)
        spectrum = self.forward(self.join(self.times(x, chirp), Point(zeros, zeros)))
        convolved = self.either_way(self.times(spectrum, np.fft.fft(kernel) / padded), is_inverse=True)
        return self.times(self.take(convolved, 0, size), chirp)

    def untangled(self, x: Point[Term], half: int, factor: float, is_inverse: bool) -> Point[Term]:
        """The frequencies between 0 and `half`, from those of the even and odd points as one signal, or back."""
        own, mirrored = self.take(x, 1, half - 1), _conj(self.take(x, half - 1, half - 1, -1))
        turns = -1j * roots_of_unity(np.arange(1, half), 2 * half)
        return (own + mirrored) * factor + self.times(own - mirrored, (turns.conj() if is_inverse else turns) * factor)

    def of_real(self, x: Term) -> Point[Term]:
        size, zero = int(x.value.shape[1]), self.zeros(x, 1)
        half, both = size // 2, Point(x, x)
        if size % 2 or size == 2:
            y = self.forward(Point(x, self.zeros(x, size)))
            return self.join(Point(self.take(y, 0, 1).re, zero), *([self.take(y, 1, half)] if half else []))
        y = self.forward(Point(self.take(both, 0, half, 2).re, self.take(both, 1, half, 2).re))
        sums = self.take(y, 0, 1)
        first, last = Point(sums.re + sums.im, zero), Point(sums.re - sums.im, zero)
        return self.join(first, self.untangled(y, half, 0.5, is_inverse=False), last)

    def to_real(self, x: Point[Term], size: int, factor: float) -> Term:
        half, first = size // 2, self.take(x, 0, 1).re
        if size % 2:
            others = [self.take(x, 1, half), _conj(self.take(x, half, half, -1))] if half else []
            return self.either_way(self.join(Point(first, self.zeros(first, 1)), *others), is_inverse=True).re * factor
        last = self.take(x, half, 1).re
        others = [self.untangled(x, half, factor, is_inverse=True)] if half > 1 else []
        y = self.either_way(self.join(Point(first + last, first - last) * factor, *others), is_inverse=True)
        outer, _, inner = first.value.shape
        even, odd = (self.reshaped(part, (outer, half, 1, inner)).value for part in (y.re, y.im))
        return Term(self, self.emit(indexing.concatenate, even, odd, axis=2))

    def by_numpy(self, name: str, x: Term, size: Size, power: float) -> Term:
        real = part_dtype(x.value.dtype)
        rows = movement.move_axis(self, cast(self, x.value, complex_dtype(real)), 1, 2)
        lead, count = rows.shape[:2], Term(self, cast(self, self.emit(movement.count, size=size), real))
        factor = movement.broadcast_to(self, count.power(-power).value, lead)
        results = [ArrayType(INT64, lead), ArrayType(real if name == "irfft" else rows.dtype, (*lead, size))]
        ufunc = "numpy.fft._pocketfft_umath." + ("fft" if name == "rfft" else name)
        _, y = call(
            self, generalized_ufunc, [rows, factor], results, run_cost=2**16, options={"ufunc": ufunc}, stacked=2
        )
        y = indexing.take_span(self, y, 2, Span(0, size // 2 + 1)) if name == "rfft" else y
        return Term(self, movement.move_axis(self, y, 2, 1))


def _parts(x: Term) -> Point[Term]:
    return Point(x.real(), x.imag())


def _exchanged(x: Point[Term]) -> Point[Term]:
    return Point(x.im, x.re)


def _conj(x: Point[Term]) -> Point[Term]:
    return Point(x.re, -x.im)
