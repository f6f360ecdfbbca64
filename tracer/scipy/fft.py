"""`scipy.fft`. Its Fourier transforms are NumPy's, and the cosine and sine ones are those of a mirrored signal.

`workers` has no effect, since the program has its own threads.
"""

import math
from collections.abc import Callable

import numpy as np

from fusetrace.ir.types import FLOAT32, FLOAT64, complex_dtype, is_half, is_inexact
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import axis_argument, cast, iota, lift, plain
from fusetrace.tracer.numpy.dispatch import UnsupportedError
from fusetrace.tracer.numpy.functions.algebra.fft import checked_norm, shift, transform
from fusetrace.tracer.numpy.functions.arrays.fitting import fitted
from fusetrace.tracer.numpy.typed import ArrayLike, Axes, Axis, SizeLike, tnp
from fusetrace.tracer.routing import implements_scipy


def _inexact(x: ArrayLike) -> Tracer:
    x = lift(x)
    return cast(x, FLOAT32 if is_half(x.dtype) else x.dtype if is_inexact(x.dtype) else FLOAT64)


def _lengths_and_axes(x: Tracer, s: Axes | None, axes: Axes | None) -> list[tuple[SizeLike | None, int]]:
    lengths = None if s is None else np.atleast_1d(plain(s)).tolist()
    usual = range(x.ndim - (x.ndim if lengths is None else len(lengths)), x.ndim)
    chosen = [axis_argument(axis, x.ndim) for axis in (usual if axes is None else np.atleast_1d(plain(axes)))]
    if len(set(chosen)) != len(chosen) or len(lengths or chosen) != len(chosen):
        raise ValueError("the axes must be unique, and as many as the lengths")
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(lengths or [None] * len(chosen), chosen)]


def _register_fourier(name: str) -> None:
    def along_one(
        x: ArrayLike,
        n: SizeLike | None = None,
        axis: Axis = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Tracer:
        return transform(name, _inexact(x), n, axis, norm)

    def along_several(usual_axes: Axes | None) -> Callable[..., Tracer]:
        def rule(
            x: ArrayLike,
            s: Axes | None = None,
            axes: Axes | None = usual_axes,
            norm: str | None = None,
            overwrite_x: bool = False,
            workers: int | None = None,
        ) -> Tracer:
            x = _inexact(x)
            steps = [("ifft" if name.startswith("i") else "fft", *step) for step in _lengths_and_axes(x, s, axes)]
            steps[-1:] = [(name, *step[1:]) for step in steps[-1:]]
            for step, n, axis in steps if name in ("irfft", "hfft") else steps[::-1]:  # a real output comes last
                x = transform(step, x, n, axis, norm)
            return x

        return rule

    implements_scipy(f"fft.{name}")(along_one)
    implements_scipy(f"fft.{name}2")(along_several((-2, -1)))
    implements_scipy(f"fft.{name}n")(along_several(None))


def _turned(x: Tracer, eighths: Tracer, size: SizeLike) -> Tracer:
    """`x * exp(-1j * pi * eighths / (4 * size))`."""
    return x * cast(tnp.exp(-0.25j * math.pi * (eighths / size)), complex_dtype(x.real.dtype))


def _cosine(x: Tracer, kind: int) -> Tracer:
    """The cosine transform of type `kind` along the last axis, with no scaling."""
    size = x.shape[-1]
    k = iota(size)
    if kind == 1:
        return transform("rfft", tnp.concatenate([x, x[..., -2:0:-1]], -1)).real
    if kind == 2:
        return 2 * _turned(transform("rfft", x, 2 * size)[..., :size], 2 * k, size).real
    if kind == 3:
        return transform("irfft", _turned(x, -2 * k, size), 2 * size, norm="forward")[..., :size]
    return 2 * _turned(transform("fft", _turned(x, 2 * k, size), 2 * size)[..., :size], 2 * k + 1, size).real


def _sine(x: Tracer, kind: int) -> Tracer:
    """All but the first kind are cosine transforms, with one side reversed and the other's signs alternating."""
    if kind == 1:
        padded = tnp.concatenate([tnp.zeros_like(x[..., :1]), x], -1)
        return -2 * transform("rfft", padded, 2 * x.shape[-1] + 2)[..., 1:-1].imag
    signs = cast(1 - 2 * (iota(x.shape[-1]) % 2), x.dtype)
    return _cosine(x * signs, kind)[..., ::-1] if kind == 2 else _cosine(x[..., ::-1], kind) * signs


def _trigonometric(
    name: str, x: Tracer, kind: int, n: SizeLike | None, axis: Axis, norm: str | None, orthogonalize: bool | None
) -> Tracer:
    if x.dtype.kind == "c":
        if orthogonalize is not None:  # which SciPy ignores for them
            raise UnsupportedError("with orthogonalize and complex numbers")
        real, imaginary = (_trigonometric(name, part, kind, n, axis, norm, None) for part in (x.real, x.imag))
        return real + 1j * imaginary
    is_cosine, is_inverse, axis = name.endswith("ct"), name.startswith("i"), axis_argument(axis, x.ndim)
    size = x.shape[axis] if n is None else plain(n)
    if (kind := plain(kind)) not in (1, 2, 3, 4) or size < (2 if is_cosine and kind == 1 else 1):
        raise ValueError(f"there is no transform of type {kind} for {size} points")
    kind, norm = 5 - kind if is_inverse and kind in (2, 3) else kind, checked_norm(norm)
    x, k = tnp.moveaxis(fitted(x, axis, size), axis, -1), iota(size)
    # These weights on the points that have no mirror image make the matrix orthogonal.
    is_alone = (k == 0) | (k == size - 1) if kind == 1 else k == (0 if is_cosine else size - 1)
    is_weighted = (norm == "ortho" if orthogonalize is None else plain(orthogonalize)) and (is_cosine or kind > 1)
    weights = cast(tnp.where(is_alone, math.sqrt(2), 1), x.dtype)
    y = (_cosine if is_cosine else _sine)(x * weights if is_weighted and kind in (1, 3) else x, kind)
    y = y / weights if is_weighted and kind in (1, 2) else y
    period = cast(2 * (size + (0 if kind > 1 else -1 if is_cosine else 1)), x.dtype)
    power = {"backward": float(is_inverse), "ortho": 0.5, "forward": float(not is_inverse)}[norm]
    return tnp.moveaxis(y / period**power, -1, axis).copy()


def _register_trigonometric(name: str) -> None:
    @implements_scipy(f"fft.{name}")
    def along_one(
        x: ArrayLike,
        type: int = 2,
        n: SizeLike | None = None,
        axis: Axis = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tracer:
        return _trigonometric(name, _inexact(x), type, n, axis, norm, orthogonalize)

    @implements_scipy(f"fft.{name}n")
    def along_several(
        x: ArrayLike,
        type: int = 2,
        s: Axes | None = None,
        axes: Axes | None = None,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tracer:
        x = _inexact(x)
        for n, axis in _lengths_and_axes(x, s, axes):
            x = _trigonometric(name, x, type, n, axis, norm, orthogonalize)
        return x


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _register_fourier(_name)
for _name in ("dct", "idct", "dst", "idst"):
    _register_trigonometric(_name)


@implements_scipy("fft.fftshift")
def _fftshift(x: ArrayLike, axes: Axes | None = None) -> Tracer:
    return shift(False, x, axes)


@implements_scipy("fft.ifftshift")
def _ifftshift(x: ArrayLike, axes: Axes | None = None) -> Tracer:
    return shift(True, x, axes)
