"""The `fusetrace` command."""

import subprocess
import sys

import numpy as np
import pytest

import fusetrace as ft
from fusetrace._cli import main


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    def f(x, p):
        p["file"] += 1
        return x.sum(0) * p["k"]

    monkeypatch.chdir(tmp_path)
    with ft.exporter("f.ftfn", f, metadata={"by": "\x1b[2J"}) as export:
        for dtype in (np.float64, np.float32):
            export(ft.Spec(("n", 2), dtype), {"file": np.zeros(1), "k": 2.0})
    np.savez("in.npz", x=np.ones((3, 2), np.float32), **{"p.k": 5.0, "p.file": np.zeros(1)})
    np.save("one.npy", np.ones(1))


def test_help():
    text = subprocess.check_output([sys.executable, "-m", "fusetrace", "--help"], text=True)
    assert all(command in text for command in ("inspect", "compile", "run", "cache"))


def test_inspect(capsys):
    assert main(["inspect", "f.ftfn"]) == 0
    text = capsys.readouterr().out
    assert "trace 1: f(f32[n,2], {'file': f64[1] (written), 'k': float}) -> f32[2]" in text
    assert "\x1b" not in text
    for stage, word in [("traced", "reduce"), ("loops", "kernel0"), ("summary", "group"), ("dot", "digraph")]:
        assert main(["inspect", "f.ftfn", "--trace", "0", "--stage", stage, "--html", "page.html"]) == 0
        assert word in capsys.readouterr().out


def test_run(capsys):
    np.savez("positional.npz", np.ones((4, 2)), np.zeros(1), 0.5)
    assert main(["run", "f.ftfn", "positional.npz"]) == main(["run", "f.ftfn", "in.npz", "-o", "out.npz"]) == 0
    assert "out0: f64[2] =\n[2. 2.]" in capsys.readouterr().out
    assert saved("out.npz") == {"out0": [15, 15], "p.file": [1]}


@pytest.mark.needs("cc")
def test_compile():
    assert main(["compile", "f.ftfn", "-o", "out/lib.so", "--trace", "0", "--name", "f"]) == 0
    assert list(ft.load_library("out/lib.so")(np.ones((7, 2)), {"file": np.zeros(1), "k": 3.0})[0]) == [21, 21]


def saved(path):
    with np.load(path) as arrays:
        return {name: x.tolist() for name, x in arrays.items()}


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_run_on_an_npy_file(form, capsys):
    x = np.arange(6.0).reshape(2, 3)
    ft.export_function("g.ftfn", lambda x: x[0] * 2, x)
    np.save("x.npy", form(x))
    assert main(["run", "g.ftfn", "x.npy"]) == main(["run", "g.ftfn", "x.npy", "-o", "y.npy"]) == 0
    assert capsys.readouterr() == ("out0: f64[3] =\n[0. 2. 4.]\n", "")
    assert np.load("y.npy").tolist() == [0, 2, 4]


def test_npy_files_fill_the_inputs_that_have_no_array_by_name(capsys):
    np.save("x.npy", np.ones((4, 2))), np.save("file.npy", np.zeros(1)), np.save("k.npy", 0.5)
    np.savez("file.npz", **{"p.file": np.zeros(1)})
    for inputs in (["x.npy", "file.npy", "k.npy"], ["file.npz", "x.npy", "k.npy"]):
        assert main(["run", "f.ftfn", *inputs, "-o", "out.npy"]) == 0
        assert saved("out.npy") == {"out0": [2, 2], "p.file": [1]}
        assert "out.npy is in npz format, for 2 arrays" in capsys.readouterr().err


def test_a_written_input_never_hides_another_array(capsys):
    def g(out0, p):
        for step, x in enumerate([out0, p["a.b"], p["a"]["b"]], 1):
            x += step
        return out0 * 10

    ft.export_function("g.ftfn", g, np.ones(1), {"a.b": np.ones(1), "a": {"b": np.ones(1)}})
    np.savez("ones.npz", *np.ones((3, 1)))
    assert main(["run", "g.ftfn", "ones.npz"]) == main(["run", "g.ftfn", "ones.npz", "-o", "out.npz"]) == 0
    assert "out0: f64[1] =\n[20.]\nout0_2: f64[1] =\n[2.]" in capsys.readouterr().out
    assert saved("out.npz") == {"out0": [20], "out0_2": [2], "p.a.b": [3], "p.a.b_2": [4]}


@pytest.mark.parametrize(
    ("function", "want"), [(lambda arr_1, arr_0: arr_1 - arr_0, 4), (lambda arr_1, b: arr_1 - b, -4)]
)
def test_inputs_that_are_named_as_numpy_numbers_arrays(function, want):
    ft.export_function("g.ftfn", function, np.ones(1), np.ones(1))
    np.savez("two.npz", arr_0=[1.0], arr_1=[5.0])
    assert main(["run", "g.ftfn", "two.npz", "-o", "out.npz"]) == 0
    assert saved("out.npz") == {"out0": [want]}


def test_a_damaged_npy_file_is_named(tmp_path, capsys):
    np.save("objects.npy", np.array([None]))
    whole = (tmp_path / "one.npy").read_bytes()
    for content in (whole[:9], whole[:-1], whole + whole, (tmp_path / "objects.npy").read_bytes()):
        (tmp_path / "bad.npy").write_bytes(content)
        assert main(["run", "f.ftfn", "bad.npy"]) == 1
        assert "cannot read bad.npy: it is not an npy file of one plain array" in capsys.readouterr().err


def test_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSETRACE_CACHE_DIR", str(tmp_path))
    ft.jit(np.negative)(1.0)
    assert [main(["cache", what]) for what in ("info", "clear", "info")] == [0, 0, 0]
    assert [" 0 entries" in line for line in capsys.readouterr().out.splitlines()] == [False, False, True]
    assert (tmp_path / "f.ftfn").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect none.ftfn", "none.ftfn: No such file"),
        ("inspect in.npz", "in.npz: it is not a function"),
        ("inspect .", "not a regular file"),
        ("inspect f.ftfn --trace 2", "no trace 2"),
        ("inspect f.ftfn --html page.html", "choose one with --trace"),
        ("compile f.ftfn f.ftfn -o lib.so", "two functions would be called model_f_0"),
        ("compile f.ftfn -o lib.so --trace 0 --target vax", "unknown target"),
        ("run f.ftfn f.ftfn", "not an npz file"),
        ("run f.ftfn in.npz --trace 0", "takes (x: f64[n,2], p.file: f64[1], p.k: float)"),
        ("run f.ftfn one.npy", "one.npy has (f64[1]), but f.ftfn takes"),
        ("run f.ftfn in.npz one.npy", "in.npz, one.npy have (f64[1], x: f32[3,2]"),
        ("run f.ftfn in.npz in.npz", "so has an earlier file"),
        ("compile f.ftfn", "-o/--output"),
        ("", "COMMAND"),
    ],
)
def test_an_error_is_one_line(command, message, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(command.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
