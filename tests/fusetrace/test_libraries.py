"""Standalone libraries, from C, C++ and Python."""

import ctypes
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import DTYPES, assert_same, normal, sample
from system_tools import require

import fusetrace as ft

W = normal(50, 70, dtype=np.float32) / 8
BATCH = ft.Spec(("batch", 50), np.float32)
MAIN = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include "model.h"

static void *total(void *result) {
    int64_t rows = 1001;
    float *x = (float *)malloc(rows * 50 * 4), *y = (float *)malloc(rows * 70 * 4);
    for (int n = 0; n < rows * 50; n++) x[n] = (float)(n % 7) - 3;
    int status = model(x, y, rows);
    if (status) puts(model_error(status)), exit(0);
    for (int n = 0; n < rows * 70; n++) *(double *)result += y[n] * (n % 5);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[4];
    double totals[5] = {0};
    for (int n = 0; n < 4; n++) pthread_create(&threads[n], NULL, total, &totals[n]);
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
    if (argc > 1 && argv[1] && fork()) return wait(NULL) < 0;
    total(&totals[4]);
    for (int n = 0; n < 5; n++) printf("%.17g ", totals[n]);
    return model(NULL, NULL, 0) || !model(NULL, NULL, -1) || !model(NULL, NULL, INT64_MAX / 2);
}
"""


def predict(x):
    e = np.exp(np.tanh(x @ W) + np.sinh(x[:, :1]))
    return e / e.sum(1, keepdims=True)


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60, **options).stdout


def build(folder, compiler, *linking, source=MAIN):
    (folder / "main.c").write_text(source)
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs"]
    output(*compiler.split(), *strict, "main.c", "-x", "none", *linking, "-lpthread", "-o", "main", cwd=folder)
    return folder / "main"


def assert_totals(text):
    x = (np.arange(1001 * 50) % 7 - 3).astype(np.float32).reshape(-1, 50)
    (total,) = set(text.split())
    assert len(text.split()) == 5
    assert float(total) == pytest.approx(predict(x).ravel() @ (np.arange(1001 * 70) % 5), rel=1e-6)


@pytest.mark.parametrize(("file", "compiler"), [("libm1.so", "cc -std=gnu99"), ("m.a", "c++ -x c++"), ("m.o", "cc")])
def test_from_c(file, compiler, tmp_path):
    require(compiler.split()[0], "ar")
    ft.compile_library(tmp_path / file, predict, BATCH)
    assert "int model(const float *x, float *out0, int64_t batch);" in (tmp_path / "model.h").read_text()
    assert re.search(r"out0 +out +float32\[batch, 70\]", (tmp_path / "model.h").read_text())
    program = build(tmp_path, compiler, tmp_path / file, "-lm")
    texts = {output(program, "fork", env={"FUSETRACE_NUM_THREADS": n}) for n in ("1", "3", "")}
    assert_totals(texts.pop())
    assert not texts


@pytest.mark.needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_aarch64_runs_under_qemu(tmp_path):
    ft.compile_library(tmp_path / "libmodel.so", predict, BATCH, target="aarch64")
    program = build(tmp_path, "aarch64-linux-gnu-gcc", tmp_path / "libmodel.so")
    assert_totals(output("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program))


@pytest.mark.needs("cc", "qemu-x86_64")
def test_a_cpu_that_lacks_the_features_gets_a_status(tmp_path):
    for level, cpu, runs in [
        ("x86-64", "qemu64", True),
        ("x86-64-v2", "Nehalem", True),
        ("x86-64-v3", "Nehalem", False),
    ]:
        ft.compile_library(tmp_path / "libmodel.so", predict, BATCH, target=level)
        text = output("qemu-x86_64", "-cpu", cpu, build(tmp_path, "cc", tmp_path / "libmodel.so"))
        assert_totals(text) if runs else None
        assert runs or text.startswith("this CPU lacks the features of x86-64-v3")


@pytest.mark.needs("cc", "ar", "nm", "readelf")
def test_two_link_into_one_program_and_need_only_the_c_library(tmp_path):
    for name, factor in (("twice", 2), ("thrice", 3)):
        for suffix in ("so", "a"):
            ft.compile_library(tmp_path / f"{name}.{suffix}", lambda x, k=factor: np.tan(x) * 0 + x * k, 1.0, name=name)
    exported = output("nm", "-D", "--defined-only", tmp_path / "twice.so").split()[2::3]
    assert exported == ["twice", "twice_error"]
    needed = re.findall(r"NEEDED.*\[(\w+)", output("readelf", "-d", tmp_path / "twice.so"))
    assert set(needed) <= {"libc", "libm", "libpthread"}
    source = '#include "twice.h"\n#include "thrice.h"\n'
    source += "int main(void) { double a, b; return twice(5, &a) || thrice(a, &b) || b != 30; }\n"
    assert output(build(tmp_path, "cc", "twice.a", "thrice.a", "-lm", source=source)) == ""


@pytest.mark.needs("cc")
def test_it_sorts(tmp_path):
    ft.compile_library(tmp_path / "libmodel.so", lambda x: np.sort(x)[x.argsort()], ft.Spec(("n",), np.float64))
    x, result = normal(5000), np.empty(5000)
    model = ctypes.CDLL(str(tmp_path / "libmodel.so")).model
    assert model(x.ctypes, result.ctypes, ctypes.c_int64(5000)) == 0
    assert_same(result, np.sort(x)[x.argsort()])


@pytest.mark.needs("cc")
def test_it_is_threaded(tmp_path):
    ft.compile_library(tmp_path / "libmodel.so", predict, BATCH)
    source = MAIN.replace("return model(", 'if (system("ls /proc/$PPID/task | wc -l")) return 1;\n    return model(')
    program = build(tmp_path, "cc", tmp_path / "libmodel.so", source=source)
    assert output(program, env=os.environ | {"FUSETRACE_NUM_THREADS": "3"}).split()[0] == "3"


@pytest.mark.needs("cc", "c++")
def test_the_order_of_parameters_and_hostile_names(tmp_path):
    def f(p, int, mode, out0):
        p["*/ ??/\n\\"][...] += int + ft.random.random()
        return p["é"].sum() * out0, p["é"] * 2

    p = {"*/ ??/\n\\": ft.Spec("n m", np.float32), "é": ft.Spec(("class", "n m"), np.int8)}
    ft.compile_library(tmp_path / "m.o", f, p, 0.5, "/* static", np.float16(1))
    (declaration,) = re.findall(r"\nint model\((.*)\);", (tmp_path / "model.h").read_text())
    assert declaration == (
        "float *p_n, const int8_t *p, double int_arg, uint16_t out0_2, double *out0, int8_t *out1, "
        "uint64_t rng[2], int64_t n_m, int64_t class_arg"
    )
    for compiler in ("cc -std=c99", "c++ -x c++"):
        build(tmp_path, compiler, "m.o", "-lm", source='#include "model.h"\nint main(void) { return 0; }\n')


@pytest.mark.needs("cc")
def test_from_python(tmp_path):
    def f(x, ids, state, *scalars):
        state += x[ids].sum()
        return {"y": predict(x), "noise": ft.random.random(2), "scalars": [s * s for s in scalars]}

    scalars = [dtype.type(-3 if dtype.kind in "if" else 3) for dtype in DTYPES] + [0.5]
    ft.compile_library(
        tmp_path / "lib.so", f, np.ones((2, 50), "f4"), np.array([0]), np.ones(2), *scalars, shapeless=True
    )
    loaded = ft.load_library(tmp_path / "lib.so")
    for rows in (1, 2, 67):
        outcomes = []
        for g in (loaded.call, f):
            ft.random.seed(rows)
            x, state = sample(50, rows, dtype="f4").T, np.ones(6)
            outcomes.append((g(x, np.array([0, -1]), state[::2], *scalars), state))
        assert_same(*outcomes, rtol=1e-4)
    with pytest.raises(IndexError, match=r"out of bounds.*test_libraries.py:\d+"):
        loaded(x, np.array([99]), state, *scalars)
    with pytest.raises(ValueError, match="fit no signature"):
        loaded(x.astype(float), np.array([0]), state, *scalars)


@pytest.mark.needs("cc")
def test_loading_again_gives_the_new_code(tmp_path):
    for k in (1, 2):
        ft.compile_library(tmp_path / "lib.so", lambda x, k=k: x.sum() * k, ft.Spec("n", float))
        loaded = ft.load_library(tmp_path / "lib.so")
        with ThreadPoolExecutor(4) as pool:
            sizes = [0, 1, 2, 67, 10**6] * 8
            assert [x for (x,) in pool.map(loaded, map(np.ones, sizes))] == [k * n for n in sizes]


def test_without_a_linker(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    for file, target, package in [
        ("a.so", "native", "gcc`"),
        ("a.a", "native", "binutils`"),
        ("a.so", "aarch64", "gcc-aa"),
    ]:
        with pytest.raises(ft.Error, match=f"apt install {package}"):
            ft.compile_library(tmp_path / file, np.negative, 1.0, target=target)
    ft.compile_library(tmp_path / "a.o", np.negative, 1.0)
    assert sorted(os.listdir(tmp_path)) == ["a.o", "model.h"]


@pytest.mark.needs("cc")
def test_bad_requests_and_bad_files(tmp_path):
    for file, options, message in [
        ("lib.txt", {}, "end it in .so"),
        ("lib.so", {"target": "sparc"}, "unknown target"),
        *[("lib.so", {"name": name}, "name=") for name in ("my model", "int", "exp", "pool")],
    ]:
        with pytest.raises(ValueError, match=message):
            ft.compile_library(tmp_path / file, np.negative, 1.0, **options)
    ft.compile_library(tmp_path / "lib.so", predict, BATCH)
    ft.compile_library(tmp_path / "lib.o", predict, BATCH)
    whole, code = (tmp_path / "lib.so").read_bytes(), (tmp_path / "lib.o").read_bytes()
    for content, message in [
        (whole[:-8], "cut short"),
        (whole.replace(W.tobytes()[:8], bytes(8)), "corrupt"),
        (b"text", "not a library"),
        (code, "not a shared library"),
        (code.replace(b'"version": 3', b'"version": 4'), "newer"),
    ]:
        (tmp_path / "bad.so").write_bytes(content)
        with pytest.raises(ValueError, match=f"bad.so: .*{message}"):
            ft.load_library(tmp_path / "bad.so")


COMPLEX_MAIN = """
#include <stdio.h>
#include "model.h"

int main(void) {
    fusetrace_complex64 z[2] = {2, 3}, turn = UNIT;
    fusetrace_complex128 total;
    int status = model(z, &turn, &total);
    printf("%g %g %g", ((float *)z)[3], ((double *)&total)[0], ((double *)&total)[1]);
    return status;
}
"""


@pytest.mark.needs("cc", "c++")
def test_complex_numbers(tmp_path):
    def f(z, turn):
        z *= turn
        return z @ np.array([1j, 2])

    z, turn = np.array([2, 3], np.complex64), np.complex64(1j)
    ft.compile_library(tmp_path / "libturn.so", f, z, turn)
    for compiler, unit in (("cc -include complex.h", "I"), ("c++ -x c++", "fusetrace_complex64(0, 1)")):
        assert (
            output(build(tmp_path, compiler, tmp_path / "libturn.so", source=COMPLEX_MAIN.replace("UNIT", unit)))
            == "3 -2 6"
        )
    assert_same(ft.load_library(tmp_path / "libturn.so").call(z, turn), np.complex128(-2 + 6j))
