"""Libraries that are written for the Array API standard trace, differentiate and batch."""

import sys

import einops
import einops.array_api
import numpy as np
import pytest
import scipy.fft
import scipy.signal
import scipy.spatial.transform
import scipy.special
import scipy.stats
from oracle import assert_same, check, normal
from processes import run

import fusetrace as ft

ANYWHERE = """
special.logsumexp(x), special.logsumexp(x, 1, x * x, return_sign=True), special.logsumexp(x[0, 0], b=2.0)
special.logsumexp(x, (0, 1), W, keepdims=True), special.softmax(x, 1), special.log_softmax(x), special.erf(x)
stats.zscore(x)
"""
CHECKED_FOR_NAN = "stats.skew(x), stats.kurtosis(x[0]), stats.gmean(x * x), stats.variation(x), stats.circmean(x)"
WITH_THE_SETTING = """
special.rel_entr(x * x, W), special.xlogy(x, W), stats.tmean(x, axis=1), stats.describe(x).variance
stats.skew(x), stats.kurtosis(x), stats.gmean(x * x), stats.variation(x), stats.circmean(x, axis=1)
abs(scipy.fft.rfft(x)), scipy.fft.fft2(x).real, scipy.signal.fftconvolve(x[0], x[1]), stats.entropy(x * x)
scipy.spatial.transform.Rotation.from_rotvec(x[0, :3]).apply(x[1, :3])
"""
EINOPS = """
E.rearrange(x, "a (b c) -> c a b", b=2), E.rearrange([x, x * x], "n a b -> a (n b)"), E.repeat(x, "a b -> a (b 2) 3")
[E.reduce(x, "a (b 2) -> b a", how) for how in ("min", "max", "sum", "mean", "prod")]
E.unpack(*E.pack([x, x[:, 0] ** 2], "a *"), "a *"), E.pack([x, x.T], "*")[0], einops.einsum(x, W, "a b, c b -> a c")
"""


def holds_under_transforms(expression, **names):
    """Against the same line on plain arrays, and against central differences of that."""
    names |= {"scipy": scipy, "special": scipy.special, "stats": scipy.stats, "__name__": __name__}
    names["W"] = normal(4, 6, seed=1) ** 2
    f, x, step = eval(f"lambda x: ({expression})", names), normal(4, 6), normal(4, 6, seed=2)
    total = lambda x: sum(np.sin(y).sum() for y in ft.tree.leaves(f(x)))
    slope = (total(x + 1e-6 * step) - total(x - 1e-6 * step)) / 2e-6
    batched = ft.tree.map(lambda *ys: np.stack(ys), f(x), f(step))
    check(f, x, rtol=1e-12, atol=1e-14)
    for wrap in (ft.jit, lambda f: f):
        np.testing.assert_allclose(np.vdot(wrap(ft.grad(total))(x), step), slope, rtol=1e-6)
        assert_same(wrap(ft.vmap(f))(np.stack([x, step])), batched, 1e-12, 1e-14)


@pytest.mark.parametrize("expression", ANYWHERE.strip().splitlines(), ids=lambda text: text[:24])
def test_scipy(expression):
    holds_under_transforms(expression)


def test_statistics_that_scipy_checks_for_nan():
    """From 1.18, SciPy branches on the data in these, for all arrays but JAX's and Dask's."""
    if np.lib.NumpyVersion(scipy.__version__) < "1.18.0":
        holds_under_transforms(CHECKED_FOR_NAN)
    else:
        with pytest.raises(ft.TracingError, match=r"`if`.*code of scipy"):
            holds_under_transforms(CHECKED_FOR_NAN)


def test_scipy_with_its_setting():
    script = f"""
        import runpy, sys
        sys.path[:0] = {sys.path!r}
        test = runpy.run_path({__file__!r})
        for line in (test["ANYWHERE"].strip() + test["WITH_THE_SETTING"]).splitlines():
            test["holds_under_transforms"](line)
        print(ft.jit(lambda x: test["scipy"].special.logsumexp(x, 1))(np.full((1, 2), -np.inf, "f4")).tolist())
    """
    assert run(script, SCIPY_ARRAY_API=1) == "[-inf]"


@pytest.mark.parametrize("function", [scipy.signal.hilbert, scipy.signal.czt])
def test_an_error_inside_scipy_names_its_setting(function, monkeypatch):
    monkeypatch.delenv("SCIPY_ARRAY_API", raising=False)
    with pytest.raises(ft.TracingError, match="SCIPY_ARRAY_API=1"):
        ft.jit(lambda x: function(x))(normal(2, 5))


@pytest.mark.parametrize("module", [einops, einops.array_api], ids=lambda module: module.__name__)
@pytest.mark.parametrize("expression", EINOPS.strip().splitlines(), ids=lambda text: text[:12])
def test_einops(expression, module):
    holds_under_transforms(expression, E=module, einops=einops)


def test_the_namespace_computes_as_numpys_does():
    def f(x):
        xp = x.__array_namespace__(api_version="2023.12")
        made = xp.zeros(x.shape, dtype=xp.float32, device=x.device)
        made[0] = x[1]
        return (
            made,
            xp.concat([xp.permute_dims(x, (1, 0)), x.to_device("cpu").mT]),
            xp.astype(xp.asarray(x, device="cpu"), xp.int16, device=x.device),
            xp.linalg.vector_norm(xp.ones_like(x, device=x.device) * x, axis=0),
            xp.cumulative_sum(x, axis=1, include_initial=True) * xp.pi + xp.arange(7),
            xp.linalg.solve(x @ x.mT + xp.eye(4), x),
            xp.linalg.slogdet(x @ x.mT).logabsdet,
            xp.fft.irfft(xp.fft.rfft(x) * xp.fft.rfftfreq(6, device=x.device)),
            xp.sort(x, stable=True),
            xp.isdtype(x.dtype, "real floating") and xp.result_type(x, xp.float32) == xp.float64,
            xp.__array_namespace_info__().default_device(),
            xp.__array_api_version__,
        )

    check(f, normal(4, 6), rtol=1e-13, atol=1e-14)


def test_the_namespace_takes_arrays_for_their_dtypes_and_lets_broadcasts_be_written():
    @ft.jit
    def f(x):
        xp = x.__array_namespace__()
        wide = xp.broadcast_to(x, (2, 3))
        wide[0] = xp.finfo(x).eps
        return wide, xp.can_cast(x, xp.int8)

    assert_same(f(np.ones(3)), (np.array([[np.finfo(float).eps] * 3, [1] * 3]), False))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.__array_namespace__(api_version="1999.12"),
        lambda x: x.to_device("gpu"),
        lambda x: x.__array_namespace__().zeros_like(x, device="gpu"),
    ],
)
def test_unknown_versions_and_devices_are_refused(use):
    with pytest.raises(ValueError, match=r"1999|gpu"):
        ft.jit(use)(np.ones(2))
