"""The steps between complex numbers and their parts.

A tangent is the derivative along a direction in the plane. Transposes are taken for the pairing
`real(cotangent * tangent)`, with no conjugate, so the rules of holomorphic primitives are the real ones.
"""

from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.graph import Addend, Constant, Operand, Operands, Tangents
from fusetrace.ir.ops.elementwise import Elementwise, Term, negative
from fusetrace.ir.types import Array, DType, complex_dtype, is_half, part_dtype


class _RealLinear(Elementwise):
    """Its own derivative."""

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand:
        return b.emit(self, *[t or Constant(0, x.dtype) for x, t in zip(operands, tangents)])


class _ToReal(Elementwise):
    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        return part_dtype(super().result_dtype(*dtypes))


class Part(_RealLinear, _ToReal):
    """The real or the imaginary part."""

    def transpose(self, b: Builder, ct: Operand, *_: object) -> list[Addend]:
        zero = Constant(0, ct.dtype)
        return [b.emit(complex_, ct, zero) if self is real else b.emit(complex_, zero, b.emit(negative, ct))]


class Complex(_RealLinear):
    """The number with a given real and imaginary part."""

    def result_dtype(self, *dtypes: DType, **params: Any) -> DType:
        self.require(not is_half(dtypes[0]), "no complex dtype has parts of 16 bits")
        return complex_dtype(super().result_dtype(*dtypes))

    def transpose(self, b: Builder, ct: Operand, *_: object) -> list[Addend]:
        return [b.emit(real, ct), b.emit(negative, b.emit(imag, ct))]


class Conjugate(_RealLinear):
    """The number with the opposite imaginary part."""

    def transpose(self, b: Builder, ct: Operand, *_: object) -> list[Addend]:
        return [b.emit(self, ct)]


class Modulus(_ToReal):
    """The distance from 0, where its derivative is 0."""

    def jvp(self, b: Builder, operands: Operands, tangents: Tangents, result: Operand, **params: Any) -> Operand | None:
        z, length = Term(b, operands[0]), Term(b, result)
        divisor = length.unless(length.equal(0), 1)
        direction = z.real().divide(divisor).complex(-z.imag().divide(divisor))
        return tangents[0] and Term(b, tangents[0]).scale(direction).real().value


def _join(x: Array, y: Array) -> Array:
    result = np.empty(np.broadcast_shapes(x.shape, y.shape), complex_dtype(x.dtype))
    result.real, result.imag = x, y
    return result


real = Part("real", "c", None)
imag = Part("imag", "c", None)
complex_ = Complex("complex", "f", None, None, function=_join)
conjugate = Conjugate("conjugate", "c", None)
modulus = Modulus("modulus", "c", None, function=np.absolute)
