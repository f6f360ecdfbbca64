"""Boolean masks that depend on data."""

import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusetrace as ft

# x, y: (7, 5), v: (5,), c: (3, 7, 5), m: x > 0, rows: (7,), columns: (5,)
STATEMENTS = """
x[m] = 9; y[rows] = v; y[:, columns] = 3; c[:, m] = x[0, 0]; c[..., columns] = x[:, :1]
x[m] = np.abs(y[m]) * 2 + x[m]
x[x > 0] = x[x > 0] ** 2 - y[x > 0]; y[~m] = -y[~m]
x[m] += 1; y[m] *= x[m]; x[rows] -= v; c[1, rows, 2] += x[rows, 0]; y[m] //= 2
x[m] = np.where(y[m] > 1, np.clip(x[m], 0, 2), np.maximum(v[0], y[m])); c[0, :, columns] = c[1, :, columns]
x[rows] = x[rows][:, ::-1] + y[rows].sum(1)[:, None]; y[rows, 1] = x[rows].max(axis=1); x[x > 0] = 2 ** x[x > 0]
x[m] = v[x[m].astype(int) - 1]; y[rows] = x[rows] @ c[0, :5]
t = x[m]; x[...] = 0; t += 1; y[m] = t; m[...] = False; out = t.sum()
out = x[m].sum(), np.mean(x[m]), x[m].max(), np.min(y[~m]), x[m].std(), np.var(y[m], ddof=1), (x[m] > 2).any()
out = x[rows].sum(0), x[:, columns].mean(1, keepdims=True), c[:, m].min(1), np.ptp(y[m]), y[rows, 0].prod()
out = np.median(y[m]), np.median(x[rows], axis=0), np.percentile(y[m], [10, 80]), np.nanstd(y[m])
out = x[m].size, x[rows].shape[0], np.count_nonzero(y[m]), x[m] @ y[m], x[rows].T @ y[rows], np.linalg.norm(x[m])
out = x[x > 99].sum(), x[x > 99].mean(), x[x > 99].max(initial=3), (x[m] - x[m].mean()).max(), (v * x[rows]).sum()
x[m] = y[np.flip(np.flip(m)) | (x > 0)]
k = x.astype(int); k[k > 0] **= k[k > 0] - 1; out = k, np.angle(1j * y[m] + 1).max(), np.vdot(1j * x[m], y[m])
out = np.zeros(m.shape), np.median(x[rows], 0), np.percentile(y[m], q=30); out[0][np.where(m)] = 1
out = np.zeros(m.shape); out[m] = np.interp(y[m], [0, 1], [2, 4]) + np.polyval([1, 2], x[m]) + np.ones_like(x[m])
x[m] = np.searchsorted([0, 2], y[m]) + np.digitize(y[m], [1, 2]) + np.asarray(y[m]); out = np.allclose(x[m], y[m])
out = np.nanmax(y[m]), np.argmax(y[m]), y[m].argmin(), np.maximum.reduce(y[m]), np.add.reduce(x[rows])
out = np.average(y[m], weights=x[m]), np.average(y[rows], 0, x[rows, 0] + 1), x[m].sum(where=y[m] > 0)
out = (x[rows, 0].reshape(-1, 1) * y[rows]).sum(0), x[m].ravel().sum(), x[rows].sum(1, where=y[rows] > 0).max()
t = y[m]; out = t[t > 0].sum(); t[t < 0] = 7; t[t > 1] *= 2; y[m] = t; t = x[rows]; t[:, 1] = 8; x[rows] = t
y[np.where(m)] = 4; i, j = np.nonzero(x < 0); c[1, i, j] += x[i, j]; c[:, i, 0] = 1; out = i.sum(), c[2, :, j].sum(0)
out = np.histogram(y[m], 4), np.histogram(y[m], [-1, 0, 3], weights=x[m]), np.histogram(x[x > 99], 2)
out = np.histogram(y[rows], 2, (0, 4), density=True)
k = abs(y).astype(int) % 5; out = np.bincount(k[m], minlength=5), np.bincount(k[m], x[m], 6)
i = np.where(rows)[0]; x[i] = y[i - 1]; y[np.flatnonzero(v > 99)] = 5; c[None, ..., np.flatnonzero(columns)] *= 2
k = abs(y).astype(int) % 5; v[k[m]] = x[m]; np.add.at(c, (0, k[m], k[m]), y[m]); np.subtract.at(x, k[m], 1)
""".strip().splitlines()


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32"])
@pytest.mark.parametrize("statement", STATEMENTS, ids=lambda text: text[:24])
def test_statement(statement, dtype):
    scope = {"np": np, "__name__": __name__}
    masks = "m, rows, columns, out = x > 0, x[:, 0] >= 0, v > 0, None"
    exec(f"def f(x, y, v, c):\n    {masks}\n    {statement}\n    return out", scope)
    arrays = [sample(*shape, dtype=dtype, seed=n) for n, shape in enumerate([(7, 5), (7, 5), (5,), (3, 7, 5)])]
    check(scope["f"], *arrays, rtol=1e-6 if dtype == "float32" else 1e-14)


def test_what_is_not_selected_adds_no_nan_to_a_gradient():
    def f(x):
        y = np.zeros_like(x)
        y[x > 0] = np.sqrt(x[x > 0])
        return y.sum() + np.log(x[x > 1]).mean()

    xs = np.array([[-1.0, 0, 4], [4, 4, -2]])
    assert_same(ft.jit(ft.vmap(ft.grad(f)))(xs), np.array([[0, 0, 0.5], [0.375, 0.375, 0]]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: len(x[x > 0]),
        lambda x: x[x > 0][0],
        lambda x: x[x > 0].cumsum().sum(),
        lambda x: np.concatenate([x[x > 0], x]),
        lambda x: (x[x > 0] + x).sum(),
        lambda x: x.__setitem__(x > 0, x[:2]),
        lambda x: x.__setitem__(slice(2), x[x > 0]),
        lambda x: np.add(x[x > 0], 1, out=x),
        lambda x: sum(x[x > 0]),
        lambda x: np.where(x > 0),
        lambda x: np.nonzero(x)[0][0],
        lambda x: np.interp(x, x[x > 0], x[x > 0]),
        lambda x: x[x > 0].reshape(-1, 2).sum(),
    ],
)
def test_other_uses_show_the_way_out(function):
    with pytest.raises(ft.TracingError, match=r"np\.where\(mask, x, 0\)(.|\n)*test_masks.py"):
        ft.jit(function)(np.array([1.0, -1, 2]))


def test_selected_positions_under_transforms():
    def f(x):
        y = x * x
        y[np.where(x > 0)[0] // 2] = np.sqrt(x[x > 0])
        return y.sum()

    xs = np.array([[1.0, 4, -1, -3], [-1, -2, -3, -4]])
    assert_same(ft.jit(ft.vmap(ft.grad(f)))(xs), np.array([[0, 8.25, -2, -6], [-2, -4, -6, -8]]))
    compiled = ft.jit(f, shapeless=True)
    assert_same([compiled(x) for x in (xs[0], xs.ravel())], [f(x) for x in (xs[0], xs.ravel())])


def test_errors_at_run_time():
    with pytest.raises(ValueError, match="zero-size array"):
        ft.jit(lambda x: x[x > 9].max())(np.ones(3))
    with pytest.raises(ValueError, match="two different masks"):
        ft.jit(lambda x: (x[x > 0] * x[x < 0]).sum())(np.array([1.0, -1]))


def test_a_mask_from_floats_needs_no_trace_for_each():
    def escape_times(radius):
        z, times = np.linspace(0, radius, 9), np.zeros(9, int)
        for n in range(5):
            inside = z < 2
            times[inside] = n
            z[inside] = z[inside] ** 2 + 0.3
        return times

    def positive_part(shift):
        x = np.arange(5.0) - shift
        return x[x > 0]

    for function, traces in ((escape_times, 1), (positive_part, 2)):
        compiled = ft.jit(function)
        for value in (1.0, 2.5):
            np.testing.assert_array_equal(compiled(value), function(value), strict=True)
        assert compiled.cache_info().traces == traces
