"""A refusal reaches the user through any `except`, and one inside a library names the function and the user's line."""

import contextlib
import hashlib
import operator
import statistics
import struct
import sys

import numpy as np
import pandas as pd
import pytest
import scipy
import scipy.linalg
import sklearn.preprocessing
from oracle import check, normal, without_source
from processes import run
from scipy.signal import savgol_filter

import fusetrace as ft
from fusetrace.tracer.refusals.libraries import NEED_SCIPY_SETTING


def or_else(attempt, kind=Exception):
    def f(x):
        try:
            return attempt(x)
        except kind:
            return x

    return f


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: {x.max(): x},
        lambda x: [x] * x.argmax(),
        lambda x: np.roots(x),
        lambda x: operator.length_hint(x[x > 0]) * [x],
        lambda x: x.strides,
        lambda x: np.shares_memory(x, x),
        lambda x: struct.pack("d", x[0]),  # C code puts an error of its own in the place of ours
    ],
)
@pytest.mark.parametrize("transform", [ft.jit, lambda f: ft.jit(lambda x: ft.vmap(f)(x[None]))], ids=["jit", "vmap"])
def test_a_refusal_that_is_caught_still_reaches_the_user(attempt, transform):
    with pytest.raises(ft.TracingError, match=rf'test_caught_errors.py", line {attempt.__code__.co_firstlineno}\n'):
        transform(or_else(attempt))(np.ones(3))


def test_so_does_one_that_is_suppressed_or_replaced():
    def suppressed(x):
        with contextlib.suppress(TypeError):
            x = x * float(x)
        return x

    def replaced(x):
        try:
            return float(x)
        except TypeError:
            raise KeyError("not a number") from None

    for f in (suppressed, replaced):
        with pytest.raises(ft.TracingError, match="derivative"):
            ft.grad(without_source(f))(np.float64(2))


@pytest.mark.parametrize(
    ("attempt", "kind"),
    [
        (lambda x: x + np.ones(2), ValueError),
        (lambda x: x[7], IndexError),
        (lambda x: float(x), TypeError),
        (lambda x: bool(x), ValueError),
        (lambda x: x.item(), ValueError),
        (lambda x: range(x[0]), TypeError),
        (lambda x: len(x[0]), TypeError),
        (lambda x: iter(x[0]), TypeError),
        (lambda x: hash(x), TypeError),
        (lambda x: x.nothing, AttributeError),
        (lambda x: scipy.signal.convolve(x, x, mode="other"), ValueError),
        (lambda x: scipy.special.softmax(x, axis=4), ValueError),
    ],
)
def test_errors_that_the_plain_function_gets_can_be_caught(attempt, kind):
    check(or_else(attempt, kind), np.ones(3))


def test_a_caught_error_about_sizes_does_not_hold_for_other_sizes():
    f = or_else(lambda x: x + np.ones(2), ValueError)
    compiled = ft.jit(f, shapeless=True)
    for n in (3, 2):
        assert compiled(np.ones(n)).tolist() == f(np.ones(n)).tolist()


SPARSE = scipy.sparse.eye(8).tocsr()
CALLS = [
    (lambda x: scipy.signal.savgol_filter(x, 5, 2), "scipy.signal.savgol_filter"),
    (lambda x: savgol_filter(x, 5, 2), "scipy.signal.savgol_filter"),
    (lambda x: scipy.signal.hilbert(x), "scipy.signal.hilbert"),
    (lambda x: scipy.fft.fht(x, 0.1, 0), "scipy.fft.fht"),
    (lambda x: scipy.signal.find_peaks(x), "scipy.signal.find_peaks"),
    (lambda x: scipy.signal.medfilt(x), "scipy.signal.medfilt"),
    (lambda x: scipy.ndimage.label(x > 0), "scipy.ndimage.label"),
    (lambda x: scipy.linalg.sqrtm(np.outer(x, x)), "scipy.linalg.sqrtm"),
    (lambda x: scipy.linalg.blas.ddot(x, x), "scipy.linalg.blas.ddot"),
    (lambda x: scipy.stats.norm.fit(x), "scipy.stats.norm.fit"),
    (lambda x: scipy.stats.spearmanr(x, x * x), "scipy.stats.spearmanr"),
    (lambda x: scipy.interpolate.CubicSpline(np.arange(8), x), "scipy.interpolate.CubicSpline"),
    (lambda x: scipy.integrate.quad(lambda t: t * x[0], 0, 1), "scipy.integrate.quad"),
    (lambda x: scipy.sparse.linalg.cg(SPARSE, x), "scipy.sparse.linalg.cg"),
    (lambda x: pd.Series(x).mean(), "pandas.Series.mean"),
    (lambda x: sklearn.preprocessing.scale(x), "sklearn.preprocessing.scale"),
    (lambda x: statistics.mean(x), "statistics.mean"),
]


@pytest.mark.parametrize(("function", "name"), CALLS, ids=[name for _, name in CALLS])
@pytest.mark.parametrize("is_caught", [False, True])
def test_a_librarys_function_is_named(function, name, is_caught, monkeypatch):
    monkeypatch.delenv("SCIPY_ARRAY_API", raising=False)
    hook = sys.gettrace()
    with pytest.raises(ft.TracingError, match=rf"^{name}\S* cannot be traced.*ft\.callback") as caught:
        ft.jit(or_else(function) if is_caught else function)(normal(8))
    assert f'test_caught_errors.py", line {function.__code__.co_firstlineno}\n' in str(caught.value)
    assert ("SCIPY_ARRAY_API" in str(caught.value)) == (name == "scipy.signal.hilbert")
    assert "Tracer" not in str(caught.value)
    assert sys.gettrace() is hook


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_library_that_rejects_arrays_without_values(is_caught):
    function = lambda x: scipy.stats.epps_singleton_2samp(x, x * x)
    with pytest.raises(ft.Error, match=r"(?s)scipy.stats.epps_singleton_2samp .*ft\.callback.*test_caught_errors"):
        ft.jit(or_else(function) if is_caught else function)(normal(8))


def test_a_librarys_function_that_is_jitted_itself():
    with pytest.raises(ft.TracingError, match=r"(?s)scipy.signal.find_peaks cannot.*test_caught_errors.py"):
        ft.jit(scipy.signal.find_peaks)(normal(8))


@pytest.mark.parametrize("function", [lambda x: hashlib.md5(x), lambda x: memoryview(x)])
def test_c_code_that_needs_memory(function):
    with pytest.raises(ft.TracingError, match=r"(?s)(md5|memoryview) cannot be traced.*test_caught_errors.py"):
        ft.jit(function)(normal(8))


def test_scipys_setting_helps_wherever_it_is_suggested():
    script = f"""
        import pkgutil, warnings
        warnings.simplefilter("ignore")
        x = np.linspace(1, 2, 16).reshape(4, 4) + np.eye(4)

        def traces(function):
            for call in (lambda x: function(x), lambda x: function(x, x), lambda x: function(x, 2),
                         lambda x: function(x[0, :3]), lambda x: function(x[0], x[1]), lambda x: function(x, axis=1)):
                try:
                    return bool(ft.lower(call, x))
                except Exception:
                    pass

        print([name for name in {sorted(NEED_SCIPY_SETTING)} if not traces(pkgutil.resolve_name(name))])
    """
    assert run(script, SCIPY_ARRAY_API=1) == "[]"
