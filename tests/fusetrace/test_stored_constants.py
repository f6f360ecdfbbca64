"""Constants in files and libraries: each dtype can be stored, and weights stay at their own width."""

import functools

import numpy as np
import pytest
from oracle import assert_same

import fusetrace as ft
from fusetrace.ir.builder import build
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops import elementwise
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.types import FLOAT32, NUMPY_DTYPES, bfloat16

MIB, CODE = 2**20, 2**17  # and a generous allowance for a library's code
rng = np.random.default_rng(0)
# Small whole numbers, so that every order of summation gives the same float32.
Q = rng.integers(0, 32, (1024, 1024), np.int8)
S = rng.integers(1, 3, 1024).astype(np.float32)
X = rng.integers(-1, 2, (16, 1024)).astype(np.float32)
MASK, HALF, WIDE = Q > 15, Q[:, :512].astype(np.float16), Q[:, :256].astype(np.float32)
PIECES = [piece.copy() for piece in np.split(Q.reshape(-1, 4), 256)[:40]]


@functools.cache
def cached():
    """Not a captured array, but a constant from the start."""
    return np.frombuffer(bytes(range(32)) * 2**15, np.int8).reshape(1024, 1024)


NARROW = {
    "int8": lambda x: x @ (Q.astype(np.float32) * S),
    "promoted": lambda x: x @ Q,
    "float16": lambda x: x @ HALF.astype(np.float32),
    "bool": lambda x: x @ np.where(MASK, np.float32(1), np.float32(-1)),
    "packed": lambda x: x @ (Q & 15).astype(np.float32) + x @ (Q >> 4).astype(np.float32),
    "codebook": lambda x: x @ S[Q],
    "complex": lambda x: (x @ (WIDE * 1j)).imag,
    "scaled copy": lambda x: x @ WIDE + abs(x) @ (WIDE * 2),
    "repeated": lambda x: x @ np.concatenate([WIDE] * 3, axis=1),
    "in a loop": lambda x: ft.fori_loop(0, 2, lambda _, x: np.sign(x @ (Q * S)), x),
    "gradient": ft.grad(lambda x: abs(x @ (Q * S)).sum()),
    "snapshot": lambda x: x @ cached(),
}


@pytest.mark.parametrize("name", NARROW)
def test_a_mebibyte_of_weights_stays_one(name, tmp_path):
    function, path = NARROW[name], tmp_path / "f.ftfn"
    ft.export_function(path, function, X)
    imported = ft.import_function(path).call
    ft.export_function(tmp_path / "again.ftfn", imported, X)
    ft.compile_library(tmp_path / "f.o", function, X)
    assert all(MIB <= (tmp_path / file).stat().st_size < MIB + CODE for file in ("f.ftfn", "again.ftfn", "f.o"))
    assert_same(imported(X), function(X))


@pytest.mark.needs("cc")
def test_a_library_of_int8_weights_is_right(tmp_path):
    ft.compile_library(path := tmp_path / "lib.so", NARROW["int8"], X)
    assert path.stat().st_size < MIB + CODE
    assert_same(ft.load_library(path).call(X), NARROW["int8"](X))


def test_small_weights_are_not_widened_either(tmp_path):
    ft.compile_library(path := tmp_path / "f.o", lambda x: sum(x @ (piece * S[:4]) for piece in PIECES), X)
    assert path.stat().st_size < sum(piece.nbytes for piece in PIECES) + CODE


def test_work_on_weights_is_folded_when_its_result_replaces_them():
    def narrowed(b, _):
        weights = Constant(WIDE.astype(np.float64))
        return [elementwise.cast(b, b.emit(elementwise.multiply, weights, weights), FLOAT32)]

    graph = optimize(build("narrowed", [], narrowed))
    assert not graph.ops
    assert_same(graph.outputs[0].array, WIDE * WIDE)


SQUARE = WIDE[:256].astype(np.float64)


@pytest.mark.parametrize(
    ("function", "sums"),
    [
        (lambda x: (SQUARE + SQUARE @ SQUARE / 2) @ x, 1),
        (lambda x: (2 * SQUARE.T @ SQUARE) @ x + SQUARE @ x, 2),
        (lambda x: (SQUARE.T @ SQUARE) @ x + SQUARE @ x, 2),
        (lambda x: (SQUARE / np.linalg.norm(SQUARE, axis=0)) @ x, 1),
    ],
)
def test_products_and_sums_of_weights_are_not_done_on_every_call(function, sums, tmp_path):
    ft.export_function(tmp_path / "f.ftfn", function, x := np.ones(256))
    imported = ft.import_function(tmp_path / "f.ftfn").call
    graph = ft.lower(imported, x).dump("optimized")
    assert graph.count("contract") + graph.count("reduce") == sums
    assert_same(imported(x), function(x), rtol=1e-12)


def test_a_complex_constant(tmp_path):
    def wave(x):
        return np.exp(2j * np.pi * (x / 3))

    ft.export_function(tmp_path / "f.ftfn", wave, x := np.arange(4.0))
    assert_same(ft.import_function(tmp_path / "f.ftfn").call(x), wave(x), 1e-14)


def test_a_complex_constant_as_a_result(tmp_path):
    def f(x):
        return x + 1, 0.1 - 2j, np.complex64(3j)

    ft.export_function(tmp_path / "f.ftfn", f, x := np.arange(4.0))
    assert_same(ft.import_function(tmp_path / "f.ftfn").call(x), f(x))


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, bfloat16()], ids=str)
def test_a_constant_of_any_dtype_at_any_offset(dtype, tmp_path):
    def f(x):
        results = []
        for n in range(1, 4):
            # The array has the bytes of the scalar before it, so the file stores the two once.
            results += [x + np.int8(n), x + dtype.type(n), x[:1] + arrays[n]]
        return results

    arrays = [np.array([n], dtype) for n in range(4)]
    ft.export_function(tmp_path / "f.ftfn", f, x := np.arange(3, dtype=np.int8))
    assert_same(ft.import_function(tmp_path / "f.ftfn").call(x), f(x))
