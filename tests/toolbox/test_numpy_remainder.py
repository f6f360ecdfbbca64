"""Selection, fitting, polynomials, `np.vectorize`, and views of other item sizes."""

import math

import numpy as np
import pytest
from numpy import polynomial
from numpy.polynomial.chebyshev import chebfit, chebval, chebvander
from oracle import DTYPES, assert_same, check, normal, sample

import fusetrace as ft

FAMILIES = [
    getattr(polynomial, name) for name in ("Polynomial", "Chebyshev", "Legendre", "Hermite", "HermiteE", "Laguerre")
]
X, Y = normal(9), normal(9, seed=1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
def test_partition(dtype):
    rows = (normal(6, 3001) * 30).astype(dtype)
    rows[1], rows[2], rows[3] = np.sort(rows[1]), 7, abs(np.arange(3001) - 1500) % 100
    if rows.dtype.kind == "f":
        rows[4, ::5] = np.nan
    places = [0, 1500, -2]
    values, order, median = ft.jit(lambda x: (np.partition(x, places), x.argpartition(places), np.median(x, 1)))(rows)
    assert_same(np.take_along_axis(rows, order, 1), values)
    assert_same(np.sort(order), np.broadcast_to(np.arange(3001), rows.shape))
    pieces = np.split(values, [1, 1500, 1501, 2999, 3000], 1)
    assert_same(np.concatenate([np.sort(piece) for piece in pieces], 1), np.sort(rows))
    assert_same(median, np.median(rows, 1))
    assert (values[0] != np.sort(rows[0])).any()
    assert "partition" in ft.lower(np.median, rows).dump("loops")


@pytest.mark.parametrize("source", [d for d in DTYPES if d.name in ("uint8", "int16", "float32", "float64", "int64")])
@pytest.mark.parametrize("target", [np.int8, np.uint16, np.uint32, np.int64])
def test_views_of_another_item_size(source, target):
    def edit(x):
        view = x[1:].view(target)
        view[0, -1] += 1
        return view.copy()

    check(edit, sample(3, 8, dtype=source))


def test_a_view_of_a_strided_axis_is_refused_as_by_numpy():
    with pytest.raises(ValueError, match="contiguous"):
        ft.jit(lambda x: x[::2].view(np.uint8))(X)


@pytest.mark.parametrize("cls", FAMILIES)
def test_polynomial_classes(cls):
    known = cls(Y[:4], domain=[-1, 3])

    def uses(x, c):
        p = cls(c[:4], [0, 2], [-1, 1])
        others = p.deriv(), p.deriv(2), p.integ(), p * p - 2 * p + 1, 1 - p, p.convert(), cls.fit(x, c, 3, w=abs(x))
        return known(x), known.deriv()(x), p(x), [(q.coef, q(x), q.domain) for q in others]

    check(uses, X, Y, rtol=1e-9, atol=1e-11)
    slope = ft.jit(ft.grad(lambda x: known(x).sum()))(X)
    assert_same(slope, known.deriv()(X), rtol=1e-12)


@pytest.mark.parametrize("cls", FAMILIES[:2])
def test_float32_series_promote_as_in_numpy(cls):
    def uses(c):
        p, narrow = cls(c, [0, 3]), cls(c, np.float32([0, 2]), np.float32([0, 1]))
        return chebval(2.0, c), narrow(2.0), narrow.domain, [q.coef for q in (p.deriv(), p.integ(), p * p, p * 2)]

    check(uses, np.float32([1.5, 2, 3]), rtol=1e-6)


def test_series_functions():
    check(lambda x, c: (chebval(x, c.reshape(3, 3)), chebvander(x, 3), chebfit(x, c, 2)), X, Y, rtol=1e-11)
    check(lambda x, c: np.polynomial.polynomial.polyval(x[:3], c.reshape(3, 3), tensor=False), X, Y, rtol=1e-12)


def softened(x, power, offset=0.0):
    if x < 0:
        return offset
    return math.sqrt(x) ** power


@pytest.mark.parametrize("length", range(1, 10))
def test_vectorize_keeps_float32_at_lengths_around_that_of_a_vector(length):
    for dtype in (np.float32, np.float64):
        check(lambda x: np.vectorize(lambda q: q * 2)(x + 1), np.arange(length, dtype=dtype))


def test_vectorize():
    plain, typed = np.vectorize(softened), np.vectorize(softened, otypes=[np.float32], excluded={"offset"})
    pair = np.vectorize(lambda row, k: (row.max() * k, row[::-1]), signature="(n),()->(),(n)")
    check(lambda x, y: (plain(x[:, None], y), typed(x, 2, offset=1.5), pair(x.reshape(3, 3), y[:3])), X, Y, rtol=1e-6)
    slopes = ft.jit(ft.grad(lambda x: plain(x, 4).sum()))(X)
    assert_same(slopes, np.where(X < 0, 0, 2 * X), rtol=1e-12)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        ft.jit(lambda x: np.vectorize(math.sqrt)(x))(X)


@pytest.mark.parametrize("ufunc", [np.add, np.maximum, np.multiply, np.logical_or])
def test_reduceat(ufunc):
    check(lambda x, i: ufunc.reduceat(x, i, axis=1), sample(2, 9), np.array([0, 4, 1, 1, 8]))
    check(lambda x: ufunc.reduceat(x, [0, 3]), sample(9, dtype=np.int8))
    with pytest.raises(IndexError):
        ft.jit(ufunc.reduceat)(X, np.array([0, 9]))


def test_eig():
    def spectrum(a):
        w, v = np.linalg.eig(a)
        return w, v, np.linalg.eigvals(a)

    a, direction = normal(5, 5), normal(5, 5, seed=1)
    check(spectrum, a, rtol=1e-13)
    moved = [spectrum(a + step * direction) for step in (1e-7, -1e-7)]
    assert_same(ft.jvp(spectrum, [a], [direction])[1], ft.tree.map(lambda x, y: (x - y) / 2e-7, *moved), 1e-5, 1e-7)
    assert_same(ft.jit(np.linalg.eigvals)(a @ a.T), np.linalg.eigvals(a @ a.T).astype(complex))
    with pytest.raises(np.linalg.LinAlgError, match="infs or NaNs"):
        ft.jit(np.linalg.eig)(a * np.nan)


def test_polyfit():
    check(
        lambda x, y: (np.polyfit(x, y, 3), np.polyfit(x, np.stack([x, y], 1), 2, w=abs(y), cov="unscaled")),
        X,
        Y,
        rtol=1e-9,
        atol=1e-13,
    )
    fit = lambda x: np.polyfit(x, Y, 2)
    assert_same(ft.jvp(fit, [X], [Y])[1], (fit(X + 1e-6 * Y) - fit(X - 1e-6 * Y)) / 2e-6, rtol=1e-6)
