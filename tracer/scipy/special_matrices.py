"""The functions of `scipy.linalg` that lay a matrix out from its parts."""

from fusetrace.ir.sizes import Size
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import broadcast_shapes, cast, iota, lift, result_type
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.routing import implements_scipy


def _joined(first: Tracer, second: Tracer) -> Tracer:
    """Stacks of vectors, end to end."""
    lead = broadcast_shapes(first.shape[:-1], second.shape[:-1])
    return tnp.concatenate([tnp.broadcast_to(x, (*lead, x.shape[-1])) for x in (first, second)], -1)


@implements_scipy("linalg.toeplitz")
def _toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Tracer:
    c = tnp.atleast_1d(lift(c))
    r = c.conj() if r is None else tnp.atleast_1d(lift(r))
    rows = c.shape[-1]
    return _joined(c[..., ::-1], r[..., 1:])[..., rows - 1 - iota(rows, 0, 2) + iota(r.shape[-1], 1, 2)]


@implements_scipy("linalg.circulant")
def _circulant(c: ArrayLike) -> Tracer:
    c = tnp.atleast_1d(lift(c))
    return _toeplitz(c, _joined(c[..., :1], c[..., :0:-1]))


@implements_scipy("linalg.hankel")
def _hankel(c: ArrayLike, r: ArrayLike | None = None) -> Tracer:
    c = lift(c).ravel()
    r = tnp.zeros_like(c) if r is None else lift(r).ravel()
    return _joined(c, r[1:])[iota(c.shape[0], 0, 2) + iota(r.shape[0], 1, 2)]


@implements_scipy("linalg.block_diag")
def _block_diag(*arrs: ArrayLike) -> Tracer:
    blocks = [tnp.atleast_2d(lift(x)) for x in arrs]
    dtype, lead = result_type(*blocks), broadcast_shapes(*[x.shape[:-2] for x in blocks])
    shape = (*lead, *[sum(x.shape[axis] for x in blocks) for axis in (-2, -1)])
    result = tnp.zeros_like(cast(blocks[0], dtype), shape=shape)
    row: Size = 0
    column: Size = 0
    for x in blocks:
        result[..., row : row + x.shape[-2], column : column + x.shape[-1]] = x
        row, column = row + x.shape[-2], column + x.shape[-1]
    return result
