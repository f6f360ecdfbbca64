"""bfloat16 against ml_dtypes' own NumPy loops, and through the transforms, files and layers."""

import numpy as np
import processes
import pytest
from function_cases import EXPRESSIONS, arrays_of, function_of
from ml_dtypes import bfloat16, finfo
from oracle import DTYPES, assert_same, normal, plainly, sample

import fusetrace as ft
from fusetrace import nn, optim

EVERY = np.arange(2**16, dtype=np.uint16).view(bfloat16)
SIZES = [0, finfo(bfloat16).tiny, 0.3, 0.5, 1, 1.5, 2, 2.5, 7.25, 100, finfo(bfloat16).max, np.inf]
CORNERS = np.array([*SIZES, *[-x for x in SIZES], np.nan], bfloat16)
UFUNCS = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature}


def assert_close(got, want, rtol=0.0, atol=0.0):
    for a, b in zip(ft.tree.leaves(got), ft.tree.leaves(want), strict=True):
        assert (type(a), np.asarray(a).dtype) == (type(b), np.asarray(b).dtype)
        assert_same(*[plainly(np.asarray(x).astype, complex) for x in (a, b)], rtol, atol)


def agrees(function, *args, rtol=0.0, atol=0.0):
    assert_close(ft.jit(function)(*args), plainly(function, *args), rtol, atol)


def test_every_value_converts_both_ways(every_width):
    finite = np.sort(EVERY[plainly(np.isfinite, EVERY)].astype(np.float32))
    ties = finite[1:] / 2 + finite[:-1] / 2
    singles = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([3.4e38, np.nan])])
    agrees(lambda h, s: (h.astype("f4"), h.view("u2"), h[::-1].copy().view("u2"), s.astype(bfloat16)), EVERY, singles)


def test_wide_numbers_are_rounded_once():
    above_a_tie = [np.float64([1 + 2**-8 + 2**-40]), np.int32([2**30 + 2**22 + 1]), np.int64([-(2**62) - 2**54 - 1])]
    got = ft.jit(lambda xs: [x.astype(bfloat16) for x in xs])(above_a_tie)
    assert [float(x[0]) for x in got] == [1 + 2**-7, 2**30 + 2**23, -(2**62) - 2**55]


def test_corner_values_of_every_ufunc():
    def accepts(ufunc):
        try:
            plainly(ufunc, *[CORNERS] * ufunc.nin)
        except TypeError:
            return False
        return True

    for ufunc in filter(accepts, UFUNCS):
        agrees(ufunc, *[x.ravel() for x in np.meshgrid(*[CORNERS] * ufunc.nin)], rtol=2**-7, atol=1e-38)


def test_promotion():
    others = [sample(3, dtype=dtype) for dtype in DTYPES]
    agrees(lambda x, ys: [(x + y, x < y, x @ y) for y in [x, *ys]], sample(3, dtype=bfloat16), others)
    agrees(lambda x, k: (x * k, x * 2.5, x[0] - 1, float(x[1]), max(x)), sample(3, dtype=bfloat16), bfloat16(1.5))


def test_each_operation_rounds():
    agrees(lambda x, y: (x * y + x) / 3 - y, *normal(2, 1000, dtype=bfloat16))


def test_sums_are_kept_in_float32():
    assert ft.jit(np.sum)(np.ones(1024, bfloat16)) == 1024


@pytest.mark.parametrize("line", [line for line in EXPRESSIONS if "einsum" not in line], ids=lambda line: line[:24])
def test_expression(line):
    *floats, indices, m, u = arrays_of("float32")
    agrees(function_of(line), *[x.astype(bfloat16) for x in floats], indices, m, u, rtol=2e-2, atol=2e-2)


def test_sorting():
    x = np.random.default_rng(0).permutation(EVERY[plainly(np.isfinite, EVERY)])[:999]
    agrees(lambda x: (np.sort(x), x[np.argsort(x)], x.argmax(), np.partition(x, 5)[5]), x)


def test_raw_bytes_do_not_pass_for_it():
    double = ft.jit(lambda x: x * 2)
    assert double(np.ones(3, bfloat16)).tolist() == [2] * 3
    with pytest.raises(ft.Error, match="dtype"):
        double(np.ones(3, bfloat16).view("V2"))


def test_transforms_and_loops():
    def loss(x):
        total = x[0] * 0
        for value in x:
            total = total + (value * value if value > 0 else value)
        return total

    x = sample(2, 50, dtype=bfloat16)
    for transformed in (ft.vmap(ft.grad(loss)), ft.jit(ft.vmap(ft.grad(loss)))):
        assert_close(transformed(x), np.where(x > 0, x + x, np.ones_like(x)))


def test_files(tmp_path):
    w, x = normal(5, 4, dtype=bfloat16), normal(4, dtype=bfloat16)
    ft.export_function(tmp_path / "f.ftfn", lambda x: w * x + bfloat16(1.5), x)
    assert_close(ft.import_function(tmp_path / "f.ftfn")(x), (w * x + bfloat16(1.5),))


def test_a_model_trains_saves_and_keeps_its_dtype(tmp_path):
    ft.random.seed(0)
    make = lambda: nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 1)).astype(bfloat16)
    model, x = make(), normal(32, 4, dtype=bfloat16)
    assert model(x).dtype == bfloat16
    step = model.train_step(optim.Adam(0.02), lambda model, x: nn.losses.mse_loss(model(x), x[:, :1]))
    losses = [float(step(x)) for _ in range(60)]
    assert losses[-1] < losses[0] / 10
    model.save_weights(tmp_path / "w.safetensors")
    (other := make()).load_weights(tmp_path / "w.safetensors")
    assert_close(other(x), model(x))


@pytest.mark.parametrize("kind", [bfloat16, np.float16, np.int16])
def test_a_scalar_type_converts_however_it_is_reached(kind):
    def f(x, y):
        return kind(x), kind(x[0]), y.dtype.type(x[1]), type(y[0])(x[2]), kind(2.5)

    agrees(f, np.array([0.123, 1.123, 7.9], np.float32), np.ones(2, kind))


def test_a_program_without_it_does_not_import_ml_dtypes():
    script = """
        import sys
        from fusetrace import nn, optim
        ft.jit(ft.grad(lambda x: np.sort(np.nan_to_num(x)).sum()))(np.ones(3, np.float16))
        nn.Linear(2, 2).astype(np.float16)(np.ones(2, np.float16))
        print("ml_dtypes" in sys.modules)
    """
    assert processes.run(script) == "False"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, w = tmp_path_factory.mktemp("stored"), np.array([1.5, 2.5], bfloat16)
    ft.export_function(folder / "f.ftfn", lambda x: w * x.astype(bfloat16), np.ones(2))
    ft.compile_library(folder / "f.so", lambda x: w * x.astype(bfloat16), np.ones(2))
    model = nn.PReLU(2).astype(bfloat16)
    model.weight[:] = w
    for suffix in ("safetensors", "npz"):
        model.save_weights(folder / f"w.{suffix}")
    return folder


@pytest.mark.parametrize(
    "first_use",
    [
        "(x,) = ft.import_function('f.ftfn')(np.ones(2))",
        "(x,) = ft.load_library('./f.so')(np.ones(2))",
        "(model := nn.PReLU(2)).load_weights('w.safetensors'); x = model.weight",
        "(model := nn.PReLU(2)).load_weights('w.npz'); x = model.weight",
        "x = nn.PReLU(2, 1.5).astype('bfloat16').weight + [0, 1]",
        "x = nn.PReLU(2, 1.5, dtype='bfloat16').weight + [0, 1]",
        "x = nn.init.constant(1.5)((2,), 'bfloat16') + [0, 1]",
        "x = np.array([1.5, 2.5], ft.Spec(2, 'bfloat16').dtype)",
    ],
)
def test_whatever_first_meets_it_imports_ml_dtypes(first_use, stored, monkeypatch):
    monkeypatch.chdir(stored)
    assert processes.run(f"from fusetrace import nn; {first_use}; print(*map(float, x))") == "1.5 2.5"
