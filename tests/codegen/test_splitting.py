"""A large program is compiled as several modules at once, and is the same program."""

import threading

import numpy as np
import pytest

import fusetrace as ft
from fusetrace.codegen.llvm import machine
from fusetrace.runtime import support

X = np.random.default_rng(0).standard_normal((96, 96))


def program(x):
    y = np.tanh(x @ x.T)
    z = np.exp(y - y.max(1, keepdims=True))
    return np.sin(z.T @ x).sum(0), np.log1p(z.sum(1))


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """The thread and the text of each module that LLVM compiles, with an empty cache and three threads."""
    before = support.num_threads()
    ft.set_num_threads(3)
    monkeypatch.setenv("FUSETRACE_CACHE_DIR", str(tmp_path))
    seen, real = [], machine.object_code

    def watched(text, *more):
        seen.append((threading.current_thread(), text))
        return real(text, *more)

    monkeypatch.setattr(machine, "object_code", watched)
    yield seen
    ft.set_num_threads(before)


def test_each_thread_compiles_a_share_and_the_bits_are_the_same(modules, monkeypatch, tmp_path):
    in_parts = ft.jit(program)(X)
    assert len(modules) == len({thread for thread, _ in modules}) == 3
    from_the_cache = ft.jit(program)(X)
    assert len(modules) == 3
    ft.set_num_threads(1)
    monkeypatch.setenv("FUSETRACE_CACHE_DIR", str(tmp_path / "other"))
    whole = ft.jit(program)(X)
    assert sum(text.count("define ") for _, text in modules[:3]) == modules[3][1].count("define ")
    for a, b, c, expected in zip(in_parts, from_the_cache, whole, program(X)):
        assert a.tobytes() == b.tobytes() == c.tobytes()
        np.testing.assert_allclose(a, expected, rtol=1e-9)


def test_a_small_program_is_one_module(modules):
    ft.jit(lambda x: x + 1)(X)
    assert len(modules) == 1


def test_the_caller_does_it_all_if_no_thread_starts(modules, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    np.testing.assert_allclose(ft.jit(program)(X)[0], program(X)[0], rtol=1e-9)
    assert [thread for thread, _ in modules] == [threading.current_thread()] * 3


def test_a_helpers_error_reaches_the_caller():
    with pytest.raises(RuntimeError, match="parsing error"):
        machine.object_files(["", "no IR"], support.target.host())
