"""Random nestings of the transforms agree with Python loops, finite differences and each other."""

import random

import numpy as np
from hypothesis import given, note, settings
from hypothesis import strategies as st
from oracle import normal

import fusetrace as ft

W = normal(3, 3) / 3


def in_place(x):
    y = np.zeros(3)
    y[1:] = x[:-1] * x[1:]
    y[[0, 0]] += np.cos(x[:2])
    return y


LEAVES = [np.sin, lambda x: np.tanh(W @ x), lambda x: x * x[::-1] / 2, lambda x: np.cumsum(x) / (2 + x @ x), in_place]


def jacobian(f, x):
    """By the five-point formula."""
    h = 1e-3
    return np.stack([(8 * (f(x + e) - f(x - e)) - f(x + 2 * e) + f(x - 2 * e)) / (12 * h) for e in h * np.eye(3)], 1)


def with_rule(f, kind):
    g = ft.custom_function(f)
    if kind == "vjp":
        g.vjp(lambda x, ct, y: ft.vjp(f, (x,), ct)[1][0])
    elif kind == "jvp":
        g.jvp(lambda x, t: ft.jvp(f, (x,), (t,))[1])
    else:
        g.vmap(lambda x, axis: (ft.vmap(f, axis)(x), 0))
    return g


def looped(f, x):
    carry, total = x, 0
    for row in W:
        carry, total = f(carry) * row + x, total + carry
    return carry + total / 4


def scanned(f, x):
    carry, ys = ft.scan(lambda c, row: (f(c) * row + x, c), x, W)
    return carry + ys.sum(0) / 4


# Each takes a function from three numbers to three. The second gives the same with NumPy alone.
WRAPPERS = {
    "jit": (ft.jit, lambda f: f),
    "checkpoint": (ft.checkpoint, lambda f: f),
    "captured": (lambda f: lambda x: ft.checkpoint(lambda y: f(y) * x)(x / 2), lambda f: lambda x: f(x / 2) * x),
    **{f"{kind} rule": (lambda f, kind=kind: with_rule(f, kind), lambda f: f) for kind in ("vjp", "jvp", "vmap")},
    "vmap": (
        lambda f: lambda x: ft.vmap(f, 1)(W * x).mean(0),
        lambda f: lambda x: np.mean([f(c) for c in (W * x).T], 0),
    ),
    "scan": (lambda f: lambda x: scanned(f, x), lambda f: lambda x: looped(f, x)),
    "cond": (lambda f: lambda x: ft.cond(x[0] < 99, f, np.cos, x), lambda f: f),
    "while": (
        lambda f: (
            lambda x: ft.while_loop(
                lambda c: c[0] + (c[1][0] > 99) < 2, lambda c: (c[0] + 1, f(c[1])), (0, x), max_steps=3
            )[1]
        ),
        lambda f: lambda x: f(f(x)),
    ),
    "grad": (lambda f: ft.grad(lambda x: f(x) @ W[0]), lambda f: lambda x: W[0] @ jacobian(f, x)),
    "jvp": (lambda f: lambda x: ft.jvp(f, (x,), (x,))[1], lambda f: lambda x: jacobian(f, x) @ x),
}


@settings(max_examples=120)
@given(st.integers(0, 2**32).map(random.Random))
def test_nestings(generator):
    names = generator.sample(sorted(WRAPPERS), generator.randint(1, 4))
    note(names)
    f = plain = generator.choice(LEAVES)
    for name in names:
        f, plain = WRAPPERS[name][0](f), WRAPPERS[name][1](plain)
    x, u, v = normal(3, 3, seed=generator.randrange(100)) / 2
    outer = generator.choice([ft.jit, lambda f: f])
    (y, forward), (_, (backward,)) = outer(lambda x: (ft.jvp(f, (x,), (u,)), ft.vjp(f, (x,), v)))(x)
    np.testing.assert_allclose(y, plain(x), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(forward, jacobian(plain, x) @ u, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(forward @ v, u @ backward, rtol=1e-9, atol=1e-12)
