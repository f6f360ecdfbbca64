"""NVIDIA's assembler takes our PTX, and the simulated driver notices the faults that it is there for."""

import re
import subprocess

import contestants
import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from loop_programs import LOOPS
from ml_dtypes import bfloat16
from programs import HEADLINE

import fusetrace as ft
from fusetrace import nn


def assemble(ptx, folder):
    (folder / "kernels.ptx").write_text(ptx)
    for architecture in ("sm_80", "sm_90"):
        command = [find_nvidia_binary_utility("ptxas"), f"-arch={architecture}", "--warning-as-error", "kernels.ptx"]
        subprocess.run(command, check=True, cwd=folder)


@pytest.mark.parametrize("name", HEADLINE)
def test_ptxas_assembles_the_benchmark(name, tmp_path):
    function, args = HEADLINE[name](contestants.contestant("fusetrace"))
    assemble(ft.lower(function, *args).dump("ptx"), tmp_path)


def test_ptxas_assembles_atomics_checks_and_the_math_library(tmp_path):
    def f(x, i):
        for y in (x.astype(dtype) for dtype in (bool, np.int8, np.float16, np.int64, np.float32)):
            np.maximum.at(y, i, y[::-1]), np.add.at(y, i, y[::-1])
            x = x + y
        return np.tan(x) % np.sin(x), ft.random.random(9)

    ptx = ft.lower(f, np.ones(5000), np.zeros(5000, int)).dump("ptx")
    assert ".extern" not in ptx
    assemble(ptx, tmp_path)


def test_a_multiplication_is_not_fused_with_an_addition():
    ptx = ft.lower(lambda x: x * x + x, np.ones(99, np.float32)).dump("ptx")
    assert "mul.rn.f32" in ptx
    assert "fma" not in ptx


def test_rows_are_read_once_and_reduced_in_shared_memory():
    function, args = HEADLINE["softmax"](contestants.contestant("fusetrace"))
    lowered = ft.lower(ft.jit(function, device="cuda"), *args)
    assert (lowered.num_kernels, lowered.peak_bytes) == (1, 0)
    assert re.search(r"(?s)shared s\d+.*blocks for.*threads for", lowered.dump("loops"))
    assert "softmax: 1 group" in lowered.summary()


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"\n  call void @llvm.nvvm.barrier.*", "", "races"),
        (r"(getelementptr double, ptr %p0, i64) %v\d+", r"\1 9000", "out of bounds"),
        (r"global \[16 x", "global [15 x", "out of bounds"),
    ],
)
def test_the_simulator_finds_faults(simulated, monkeypatch, pattern, replacement, fault):
    monkeypatch.setattr("fusetrace.runtime.cuda.kernels.ptx", lambda text, _: re.sub(pattern, replacement, text))
    with pytest.raises(AssertionError, match=fault):
        ft.jit(lambda x: x - x.sum(1, keepdims=True), device="cuda")(np.ones((10, 900)))


def test_a_kernel_may_have_hundreds_of_buffers(tmp_path):
    def f(xs):
        return ft.fori_loop(0, 5, lambda _, xs: [x * 2 for x in xs], xs)

    assemble(ft.lower(f, [np.float32(n) for n in range(300)]).dump("ptx"), tmp_path)


def test_small_jobs_plan_little_memory():
    def assign(x, i):
        x[i] = np.array([1, 2], np.uint8)

    assert ft.lower(ft.jit(assign, device="cuda"), np.zeros(10**7, np.uint8), np.zeros(2, int)).peak_bytes < 1000
    gram = ft.jit(lambda a: np.einsum("bijk,bijl->kl", a, a), shapeless=True, device="cuda")
    assert ft.lower(gram, np.ones((5, 6, 7, 64))).peak_bytes < 2**25


def test_ptxas_assembles_loops_bfloat16_and_attention_in_blocks(tmp_path):
    mandelbrot, q = LOOPS["mandelbrot"], np.zeros((1, 8, 8192, 64), bfloat16)
    attention = ft.grad(lambda q: nn.scaled_dot_product_attention(q, q, q, is_causal=True).sum())
    for function, args in [(mandelbrot.function, mandelbrot.arguments(1)), (attention, [q])]:
        assemble(ft.lower(function, *args).dump("ptx"), tmp_path)
