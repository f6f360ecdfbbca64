"""Every real ufunc, in every dtype, on the values where implementations go wrong."""

import itertools

import numpy as np
import pytest
import scipy.special
from oracle import DTYPES, FLOATS, check, plainly, sample

import fusetrace as ft

UFUNCS = sorted({f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature} - {np.isnat}, key=str)
UFUNCS += [scipy.special.erf, scipy.special.erfc, scipy.special.expit]
INEXACT = "exp log sin cos tan cbrt hypot power erf deg rad"
EITHER_ZERO = (np.maximum, np.minimum, np.fmax, np.fmin)


def corners(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 100, info.max, np.inf]
        return np.array([*sizes, *[-x for x in sizes], np.nan], dtype)
    info = np.iinfo(dtype)
    return np.array(
        [x for x in (0, 1, 2, 3, 7, 8, 63, 64, 100, -1, -2, -9, info.min, info.max) if x >= info.min], dtype
    )


def operands(ufunc, dtype):
    if ufunc is np.ldexp:
        return [
            x.ravel()
            for x in np.meshgrid(corners(dtype), np.array([-5000, -1074, -140, -20, 0, 3, 130, 1100], np.int32))
        ]
    arrays = [x.ravel() for x in np.meshgrid(*[corners(dtype)] * ufunc.nin)]
    if ufunc is np.power and dtype.kind == "i":
        arrays[1] = np.maximum(arrays[1], 0)
    return [x[x != 0] for x in arrays] if ufunc is np.reciprocal and dtype.kind != "f" else arrays


def accepts(ufunc, dtype):
    try:
        plainly(ufunc, *operands(ufunc, dtype))
    except TypeError:
        return False
    return True


def assert_agrees(ufunc, got, want):
    assert got.dtype == want.dtype
    if want.dtype.kind == "f" and any(part in ufunc.__name__ for part in INEXACT.split()):
        # SciPy flushes some denormal results to zero.
        floor = np.finfo(want.dtype).tiny if ufunc in UFUNCS[-3:] else np.finfo(want.dtype).smallest_subnormal
        if ufunc in (np.logaddexp, np.logaddexp2):  # near 0 their terms cancel, in NumPy's formula too
            floor = np.finfo(want.dtype).eps
        np.testing.assert_allclose(got, want, rtol=4 * np.finfo(want.dtype).eps, atol=floor)
    else:
        np.testing.assert_array_equal(got, want)
    if want.dtype.kind == "f" and ufunc not in EITHER_ZERO:
        np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda f: f.__name__)
def test_corner_values(ufunc):
    cases = [operands(ufunc, dtype) for dtype in DTYPES if accepts(ufunc, dtype)]
    everything = lambda cases: [ufunc(*case) for case in cases]
    got, want = ft.jit(everything)(cases), plainly(everything, cases)
    assert len(want) >= 3
    for a, b in zip(ft.tree.leaves(got), ft.tree.leaves(want), strict=True):
        assert_agrees(ufunc, a, b)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source, every_width):
    x = corners(source)
    in_range = x[(x >= 0) & (x <= 100)]
    check(lambda x, y: [(y if x.dtype.kind == "f" and d.kind in "iu" else x).astype(d) for d in DTYPES], x, in_range)


def test_every_float16_converts_both_ways():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float64))
    ties = (finite[1:] + finite[:-1]) / 2
    doubles = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519.9, 65520, 1e300]])
    check(lambda h, d: (h.astype("f4"), h.view("u2"), d.astype("f2"), d.astype("f4").astype("f2")), halves, doubles)


def test_promotion_between_every_pair_of_dtypes():
    arrays = [sample(3, dtype=dtype, seed=n) for n, dtype in enumerate(DTYPES)]
    check(lambda xs: [(x + y, x < y) for x, y in itertools.product(xs, xs)], arrays)


@pytest.mark.parametrize("number", [True, 3, 2.5, np.float32(2), np.int8(3), np.float64(1.5)], ids=repr)
def test_promotion_with_scalars(number):
    arrays = [sample(3, dtype=dtype) for dtype in DTYPES]
    check(lambda xs, k: [(x * k, k + x, np.where(x > 0, x, k), x**2, x.sum() * k) for x in xs], arrays, number)


def test_integers_compare_exactly():
    big = np.array([2**63, 2**63 - 1, 0], np.uint64)
    check(
        lambda u, i: (u > i, u == i, i <= u, u > -1, i < 2**70, i.astype("i1") == 300),
        big,
        np.array([-1, 2**63 - 1, 0]),
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arithmetic_is_bit_identical(dtype, every_width):
    x, y, z = np.random.default_rng(0).standard_normal((3, 1001)).astype(dtype)
    check(lambda x, y, z: (x * y + z, x / y - z * 0.1, np.sqrt(abs(x)) / 3, x**2, abs(x) ** 0.5, x**-1), x, y, z)


def test_out_where_and_dtype():
    def f(x, y, out):
        assert np.add(x, y, out=out) is out
        np.multiply(x, 3, out[0], where=y > 0)
        np.divmod(x, 3, out=(out[1], out[2]))
        return np.add(x, y, dtype=np.float32), np.subtract.outer(x, y), np.multiply.outer(x.astype("i1"), 2)

    check(f, sample(4), sample(4, seed=1), np.zeros((3, 4), np.float32))


@pytest.mark.parametrize(
    "ufunc",
    [
        np.add,
        np.multiply,
        np.minimum,
        np.fmax,
        np.subtract,
        np.bitwise_xor,
        np.logical_and,
        np.gcd,
        np.hypot,
        np.logaddexp,
    ],
)
def test_reduce(ufunc):
    x = sample(5, 7, dtype=np.int16 if ufunc in (np.bitwise_xor, np.gcd) else np.float64)
    check(lambda x: (ufunc.reduce(x), ufunc.reduce(x, 1, keepdims=True), ufunc.reduce(x[0], initial=2)), x, rtol=1e-14)


def test_accumulate_and_at():
    def f(x, i):
        np.add.at(x, i, 1)
        np.maximum.at(x, (i, 1), x[i, 0])
        np.subtract.at(x, 0, 2)
        return np.maximum.accumulate(x, 1)

    check(f, sample(4, 6), np.array([1, 1, -1, 1]))


def test_python_floats_follow_python():
    check(
        lambda a, b: (a + b, a // b, a % b, -a, a**b, a > b, (a > 0) + (b > 0), np.sqrt(a), abs(b) / 2),
        2.5,
        -2.0,
        rtol=1e-15,
    )
    with pytest.raises(ZeroDivisionError):
        ft.jit(lambda x, k: x * (1 / k))(np.ones(2), 0.0)
    with pytest.raises(ValueError, match="complex"):
        ft.jit(lambda k: k**0.5)(-1.0)
