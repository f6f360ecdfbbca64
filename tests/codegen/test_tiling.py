"""Loops over array steps give NumPy's bits, whether or not their elements can go through the steps in tiles."""

import linecache
import random

import numpy as np
import pytest
from oracle import check, normal

import fusetrace as ft

STEPS, ELEMENTS = 45, 1103


def random_source(seed):
    """A loop in which most accesses keep to their own element, and a few take a neighbour or the mirrored one."""
    r = random.Random(seed)
    is_transposed, count = r.random() < 0.5, r.randint(1, 3)

    def access():
        step = r.choice(["k", "k", "k - 1", "k + 1", "0", "-1 - k"])
        element = "1:-1" if r.random() < 0.88 else r.choice([":-2", "2:", "-2:0:-1"])
        if r.random() < 0.25:
            return f"state[{element}]"
        return f"{r.choice('ab')}[{element}, {step}]" if is_transposed else f"{r.choice('ab')}[{step}, {element}]"

    def factor():
        return r.choice(["0.5", "0.25", "0.5", "(1 / (k + 1))", "w[k]", "w[k]", "state[7] * 0.1", "total * 0.01"])

    lines = [f"{access()} {r.choice(['=', '-='])} {factor()} * {access()} - 0.25 * {access()}" for _ in range(count)]
    if r.random() < 0.15:
        lines.append(r.choice(["total += 0.5", "w[k + 1] = w[k] * 0.5", "state[9] = k"]))
    steps = r.choice([f"range(1, {STEPS - 1})", f"range({STEPS - 2}, 0, -1)"])
    body = "".join(f"        {line}\n" for line in lines)
    return f"def f(a, b, state, w):\n    total = 1.0\n    for k in {steps}:\n{body}    return total\n", is_transposed


def program(seed):
    source, is_transposed = random_source(seed)
    name, scope = f"<tiling {seed}>", {}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), scope)
    shape = (ELEMENTS, STEPS) if is_transposed else (STEPS, ELEMENTS)
    return scope["f"], normal(*shape), normal(*shape, seed=1), normal(ELEMENTS, seed=2), normal(STEPS, seed=3) / 9


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_ten_random_loops(first):
    for seed in range(first, first + 10):
        check(*program(seed))


def test_the_random_loops_are_of_both_kinds():
    dumps = [ft.lower(*program(seed)).dump("loops") for seed in range(30)]
    assert 5 <= sum("parallel for i00" in dump for dump in dumps) <= 25


def ensemble(x, v, stiffness):
    for _ in range(50):
        v = v - 0.01 * stiffness * x
        x = x + 0.01 * v
    return x, v


@pytest.mark.parametrize("shape", [(30_001,), (3000, 3), (40, 700)])
def test_an_ensemble_of_any_shape(shape):
    check(ensemble, normal(*shape), normal(*shape, seed=1), normal(*shape, seed=2))


def test_an_ensemble_of_any_size():
    compiled = ft.jit(ensemble, shapeless=True)
    for size in (5000, 2, 257):
        args = [normal(size, seed=n) for n in range(3)]
        np.testing.assert_array_equal(compiled(*args), ensemble(*args))
    assert compiled.cache_info().traces == 1
