"""Each case of `scipy_cases.py` against SciPy: its value, its derivatives, and its batching."""

import inspect

import numpy as np
import pytest
from oracle import assert_same, normal, plainly
from scipy_cases import ARRAYS, CASES, NO_DERIVATIVE

import fusetrace as ft


def arguments(case):
    return [ARRAYS[name].copy() for name in inspect.signature(case).parameters]


def total(result):
    """One real number that depends on each finite element of the results."""
    leaves = [np.where(np.isfinite(x), x, 0) for x in ft.tree.leaves(result) if np.result_type(x) in (float, complex)]
    return sum((np.sum((x * (1 + 0.5j)).real * normal(*x.shape, seed=n)) for n, x in enumerate(leaves)), np.float64(0))


def close(got, want):
    is_single = any(np.result_type(x) == np.float32 for x in ft.tree.leaves(want))
    assert_same(got, want, *((1e-6, 1e-6) if is_single else (1e-10, 1e-12)))


every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"line{case.__code__.co_firstlineno}")


@every_case
def test_value_and_derivative(case):
    args = arguments(case)
    moving = [n for n, x in enumerate(args) if x.dtype in (float, complex) and case not in NO_DERIVATIVE]
    directions = {n: normal(*args[n].shape, seed=n) * (1 - 0.4j if args[n].dtype == complex else 1) for n in moving}

    def moved(step, args):
        result = case(*[x + step * directions[n] if n in directions else x for n, x in enumerate(args)])
        return total(result) + 0 * step, result

    want = plainly(case, *args)
    slope, got = ft.jit(ft.grad(moved, has_aux=True))(np.float64(0), args)
    close(got, plainly(moved, 0.0, args)[1])
    close(got, want)
    difference = (plainly(moved, 1e-6, args)[0] - plainly(moved, -1e-6, args)[0]) / 2e-6
    assert slope == pytest.approx(difference, rel=1e-5, abs=1e-7)
    forward = ft.jvp(lambda step: moved(step, args)[0], [np.float64(0)], [np.float64(1)])[1]
    assert forward == pytest.approx(slope, rel=1e-8, abs=1e-10)


@every_case
def test_batching(case):
    lanes = [arguments(case), [x * x.dtype.type(1.01) for x in arguments(case)]]
    got = ft.vmap(lambda *args: ft.tree.map(np.asarray, case(*args)))(*map(np.stack, zip(*lanes)))
    close(got, ft.tree.map(lambda *xs: np.stack(xs), *[plainly(case, *args) for args in lanes]))
