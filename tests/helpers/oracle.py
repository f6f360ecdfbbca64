"""Holds a compiled function against the same function on plain NumPy."""

import copy
import types
import warnings

import numpy as np

import fusetrace as ft

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(f"f{size}") for size in (2, 4, 8)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]


def sample(*shape, dtype=np.float64, seed=0):
    """Small whole numbers, on which sums and products are exact in any order."""
    dtype = np.dtype(dtype)
    low, high = (0, 2) if dtype.kind == "b" else (0, 5) if dtype.kind == "u" else (-4, 5)
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def plainly(function, *args, **kwargs):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return function(*args, **kwargs)


def assert_same(got, want, rtol=0.0, atol=0.0):
    """The same structure, types, shapes and values."""
    (got, got_structure), (want, want_structure) = ft.tree.flatten(got), ft.tree.flatten(want)
    assert got_structure == want_structure
    for a, b in zip(got, want):
        assert isinstance(a, np.ndarray) == isinstance(b, np.ndarray), (type(a), type(b))
        if not isinstance(b, np.ndarray | np.generic):
            assert type(a) is type(b)
            assert a == b
        elif rtol or atol:
            np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def _same_layout_copy(x):
    if not isinstance(x, np.ndarray) or not isinstance(x.base, np.ndarray) or not x.base.flags.forc:
        return copy.deepcopy(x)
    base = x.base.copy("K")
    offset = x.ctypes.data - x.base.ctypes.data if x.size else 0
    result = np.ndarray(x.shape, x.dtype, base.ravel("K"), offset, x.strides if x.size else None)
    result.flags.writeable = x.flags.writeable
    return result


def _comparable(x):
    return str(x.bit_generator.state) if isinstance(x, np.random.Generator) else x


def check(function, *args, rtol=0.0, atol=0.0, device="cpu"):
    """`jit(function)` returns what `function` does and leaves the same arguments, on its first call and later."""
    expected_args = [_same_layout_copy(x) for x in args]
    expected = plainly(function, *expected_args)
    compiled = ft.jit(function, device=device)
    for _ in range(2):
        given = [_same_layout_copy(x) for x in args]
        assert_same(compiled(*given), expected, rtol, atol)
        assert_same(*[list(map(_comparable, xs)) for xs in (given, expected_args)], rtol, atol)
    assert compiled.cache_info().traces == 1


def without_source(function):
    """`function` as if typed at a prompt that keeps no source. Its loops are unrolled, and it cannot branch on data."""
    code = function.__code__.replace(co_filename="<stdin>")
    return types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
