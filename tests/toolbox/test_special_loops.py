"""Every ufunc of `scipy.special`, by SciPy's own loop or by a formula, and the rules for their derivatives."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.special
from oracle import assert_same, plainly

import fusetrace as ft
from fusetrace.ir.foreign import slopes, special

UFUNCS = sorted({f for f in vars(scipy.special).values() if isinstance(f, np.ufunc)}, key=lambda f: f.__name__)
pytestmark = pytest.mark.filterwarnings("ignore:floating point number truncated", "ignore::DeprecationWarning")


def operands(codes):
    rng, values = np.random.default_rng(0), [0.0, -1.5, 0.3, 0.7, 1, 2, 3, 4, 5.5]
    columns = [rng.choice(values, 37) for _ in codes]
    if len(codes) == 1:
        columns[0][:4] = np.nan, np.inf, -np.inf, -0.0
    return [
        abs(np.nan_to_num(x)).astype(code) if code == "l" else (x + 0.5j if code in "FD" else x).astype(code)
        for x, code in zip(columns, codes)
    ]


@pytest.mark.parametrize("chunk", range(8))
def test_values_of_every_loop(chunk):
    loops = [(f, codes[: f.nin]) for f in UFUNCS[chunk::8] for codes in f.types if "g" not in codes]
    # In float32, SciPy's own spheroidal functions never return.
    loops = [(f, codes) for f, codes in loops if not (f.__name__.startswith(("obl_", "pro_")) and "f" in codes)]
    arguments = [operands(codes) for _, codes in loops]
    every = lambda arguments: [f(*given) for (f, _), given in zip(loops, arguments)]
    for (f, codes), got, want in zip(loops, ft.jit(every)(arguments), plainly(every, arguments), strict=True):
        tolerance = 1e-5 if "f" in codes.lower() else 1e-13  # for the formulas; SciPy's loops give its own bits
        assert_same({f.__name__: got}, {f.__name__: want}, tolerance, tolerance / 10)


def known_slopes():
    names = [*slopes._table(special._call), "kl_div", "huber", "pseudo_huber"]
    for name, _, output in (name.partition(".") for name in names):
        count = getattr(scipy.special._ufuncs, name).nin
        rules = slopes.slopes_of(name, int(output or 0), special._call) or [True] * count
        yield from ((name, int(output or 0), n) for n, rule in enumerate(rules) if rule)


@pytest.mark.parametrize("name, output, position", list(known_slopes()))
def test_slopes(name, output, position):
    ufunc = getattr(scipy.special._ufuncs, name)
    point = [2.6, 1.7, 3.1][: ufunc.nin - 1] + [-0.4 if name == "ndtri_exp" else 0.45]
    point = {"_lambertw": [0.45, 0, 1e-15]}.get(
        name, [2, 0.45] if name in ("yn", "kn") or "spherical" in name else point
    )

    def function(x):
        y = ufunc(*point[:position], x + 0j if name == "wofz" else x, *point[position + 1 :])
        return ((y[output] if ufunc.nout > 1 else y) * (1 + 0.5j)).real

    x, slope = np.float64(point[position]), ft.grad(function)
    assert ft.jit(slope)(x) == pytest.approx((function(x + 1e-6) - function(x - 1e-6)) / 2e-6, rel=1e-6, abs=1e-9)
    if "spherical" not in name:
        assert ft.grad(slope)(x) == pytest.approx((slope(x + 1e-4) - slope(x - 1e-4)) / 2e-4, rel=1e-5, abs=1e-7)


def test_slopes_by_a_shape_and_in_the_tails():
    def exactly(function, x):
        with mpmath.workdps(60):
            return float(mpmath.diff(function, mpmath.mpf(x)))

    lower = ft.jit(ft.grad(scipy.special.gammainc))
    for a, ratio in itertools.product([1e-3, 0.5, 7.0, 900.0], [0.5, 1, 2]):
        sign, limits = (-1, (a * ratio, mpmath.inf)) if ratio > 1 else (1, (0, a * ratio))  # the smaller tail
        want = sign * exactly(lambda a, limits=limits: mpmath.gammainc(a, *limits, regularized=True), a)
        assert lower(a, a * ratio) == pytest.approx(want, rel=1e-9, abs=0)
    for x in (-3.0, 29.0, 31.0, 1e6):
        want = exactly(lambda x: mpmath.exp(x * x) * mpmath.erfc(x), x)
        assert ft.grad(scipy.special.erfcx)(x) == pytest.approx(want, rel=1e-11, abs=0)
    assert ft.grad(scipy.special.rgamma)(-2.0) == pytest.approx(2)


def test_a_missing_derivative_names_the_function_and_the_argument():
    with pytest.raises(ft.Error, match=r"(?s)scipy.special.jv has no derivative by argument 1.*test_special_loops.py"):
        ft.grad(scipy.special.jv)(1.5, 2.0)


def test_loops_fuse_run_on_threads_and_are_stored_by_name(tmp_path):
    f, x = lambda x: (scipy.special.j0(x * 2) + 1).sum(1), np.linspace(0, 9, 30_000).reshape(300, 100)
    lowered = ft.lower(f, x)
    assert lowered.num_kernels == 1
    assert "parallel for" in lowered.dump("loops")
    ft.export_function(tmp_path / "f.ftfn", f, x)
    assert_same(ft.import_function(tmp_path / "f.ftfn")(x)[0], f(x), rtol=1e-13)
    with pytest.raises(ft.TracingError, match=r"cannot call scipy\.special\.j0"):
        ft.compile_library(tmp_path / "f.so", f, x)
