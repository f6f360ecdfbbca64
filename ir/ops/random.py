"""Counter-based random bits: a pure function of a key, the number of the draw, and each element's lane."""

from typing import Any, NoReturn

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.graph import Operand, Operands, Params, Primitive
from fusetrace.ir.ops import movement
from fusetrace.ir.ops.elementwise import Elementwise
from fusetrace.ir.sizes import Shape, Size
from fusetrace.ir.types import INT64, Array, ArrayType

DERIVATIVE_ADVICE = "Only a location and a scale have one: pass the others through ft.stop_gradient."
_LOW = 2**32 - 1


def philox(key: Any, high: Any, low: Any) -> tuple[Any, Any]:
    """Philox4x32-10 (Salmon et al., 2011) of the counter `high:low`, as its low and high 64 bits.

    It needs only the operators of 64-bit unsigned integers, so NumPy and the back end share it.
    """
    k0, k1 = key & _LOW, key >> 32
    c0, c1, c2, c3 = low & _LOW, low >> 32, high & _LOW, high >> 32
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & _LOW, (p0 >> 32) ^ c3 ^ k1, p0 & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return c0 | (c1 << 32), c2 | (c3 << 32)


class LanesParams(Params):
    """The parameters of `lanes`."""

    shape: Shape
    maps: int


class Lanes(Primitive):
    """A distinct number for each element of a draw. They go on across the batches of the next `maps` vmaps."""

    params_type = LanesParams
    is_free_to_recompute = True
    is_transient = True

    def infer(self, shape: Shape, maps: int) -> ArrayType:
        return ArrayType(INT64, shape)

    def evaluate(self, shape: tuple[int, ...], maps: int) -> Array:
        return np.arange(np.prod(shape, dtype=INT64)).reshape(shape)

    def batch(self, b: Builder, size: Size, *_: object, shape: Shape, maps: int) -> Operand:
        return b.emit(self, shape=(size, *shape), maps=maps - 1)

    def expand(self, b: Builder, operands: Operands, params: LanesParams) -> Operands:
        return [movement.numbered(b, params.shape)]


class WithoutDerivative(Primitive):
    """The shape parameter of a sampler that rejects, through whose steps a derivative would be biased."""

    is_transient = True

    def infer(self, x: Operand) -> ArrayType:
        return x.type

    def evaluate(self, x: Array) -> Array:
        return x

    def jvp(self, b: Builder, *_: object) -> NoReturn:
        raise InvalidValueError(f"this draw has no derivative by its shape. {DERIVATIVE_ADVICE}", b.source)

    def batch(self, b: Builder, size: Size, xs: Operands, _: object) -> Operand:
        return b.emit(self, *xs)

    def expand(self, b: Builder, operands: Operands, params: Params) -> Operands:
        return operands


lanes = Lanes("lanes")
without_derivative = WithoutDerivative("without_derivative")
philox_low = Elementwise("philox_low", "u", None, None, None, function=lambda *words: philox(*words)[0], cost=90)
philox_high = Elementwise("philox_high", "u", None, None, None, function=lambda *words: philox(*words)[1], cost=90)
