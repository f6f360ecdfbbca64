"""The user's functions keep their `if` and `while` when it is fusetrace, or a rule for NumPy, that calls them."""

import contextlib
import functools
import itertools
import math

import numpy as np
import pytest
from oracle import assert_same

import fusetrace as ft
from fusetrace import nn, optim

X = np.array([[1.0, 2.0, 3.0, 4.0], [-4.0, 1.0, -2.0, 0.5]])


def fold(x):
    if x.sum() > 0:
        return x * 2
    return -x


def larger(a, b):
    return a if a.sum() > b.sum() else b


class Folding:
    def method(self, x):
        return fold(x)

    bound = functools.partialmethod(method)


@functools.singledispatch
def dispatched(x):
    return fold(x)


@np.errstate(all="ignore")
def quiet(x):
    return fold(x)


@contextlib.contextmanager
def folding(x):
    yield fold(x)


def managed(x):
    with folding(x) as y:
        return y + 1


def agrees_for_either_sign(function):
    compiled = ft.jit(function)
    for x in (X, -X):
        assert_same(compiled(x), function(x), 1e-5, 1e-6)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(fold),
        lambda: nn.Sequential(Folding().method, functools.partial(fold)),
        lambda: nn.Lambda(fold),
        lambda: nn.Parallel(fold, fold),
        lambda: nn.Residual(fold, shortcut=fold),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, activation=fold).eval(),
    ],
)
def test_a_block_of_a_model(make):
    agrees_for_either_sign(make())


CALLS = {
    "tree.map": lambda x: ft.tree.map(fold, [x, x[1]]),
    "apply_along_axis": lambda x: np.apply_along_axis(fold, 1, x),
    "piecewise": lambda x: np.piecewise(x, [abs(x) > 1], [fold]),
    "fromfunction": lambda x: np.fromfunction(lambda i: fold(x[0] * i), (4,)),
    "accumulate": lambda x: list(itertools.accumulate([x, -x, x], larger)),
    "by keyword": lambda x: list(itertools.accumulate([x, -x, x], func=larger)),
    "errstate": lambda x: quiet(x),
    "contextmanager": managed,
    "starmap": lambda x: list(itertools.starmap(larger, [(x, -x)])),
    "singledispatch": lambda x: dispatched(x),
    "partialmethod": lambda x: Folding().bound(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_that_is_an_argument(name):
    agrees_for_either_sign(CALLS[name])


def test_the_rules_of_a_custom_function():
    folded = ft.custom_function(fold)

    @folded.vjp
    def _(x, cotangent, output):
        return 2 * cotangent if x.sum() > 0 else -cotangent

    @folded.jvp
    def _(x, tangent):
        return 2 * tangent if x.sum() > 0 else -tangent

    @folded.vmap
    def _(x, axis):
        return (2 * x if x.min() > 0 else np.where(x.sum(-1, keepdims=True) > 0, 2 * x, -x)), 0

    slopes = np.array([[2.0] * 4, [-1.0] * 4])
    for x, slope in zip(X, slopes):
        assert_same(ft.jit(ft.grad(lambda x: folded(x).sum()))(x), slope)
        assert_same(ft.jit(lambda x: ft.jvp(folded, (x,), (np.ones(4),))[1])(x), slope)
    assert_same(ft.jit(ft.vmap(folded))(X), slopes * X)


def distance(model, x):
    error = model(x).sum() - 1
    return error if error > 0 else -2 * error


def branchless(model, x):
    error = model(x).sum() - 1
    return np.maximum(error, -2 * error)


def by_steps(model, loss):
    step = model.train_step(optim.SGD(0.1), loss)
    return [step(X) for _ in range(5)]


def by_trainer(model, loss):
    return model.trainer(optim.SGD(0.1), loss, metrics={"again": loss}).fit([(X,)], epochs=5, validation=[(X,)])


def by_hand(model, loss):
    return ft.jit(nn.value_and_grad(model, loss))(model, X)


@pytest.mark.parametrize("train", [by_steps, by_trainer, by_hand])
def test_a_loss(train):
    results = []
    for loss in (distance, branchless):
        ft.random.seed(0)
        model = nn.Linear(4, 1, dtype=np.float64)
        results.append([train(model, loss), model.parameters()])
    np.testing.assert_allclose(*[np.hstack([np.ravel(x) for x in ft.tree.leaves(one)]) for one in results])


def warm_then_cosine(step):
    if step < 2:
        return 0.1 * (step + 1)
    return 0.2 * math.cos(step / 10)


class Clipping(optim.Optimizer):
    def initial_state(self, shape):
        return {}

    def apply(self, parameter, grad, state, lr):
        while np.linalg.norm(grad) > 1:
            grad = grad / 2
        return parameter - lr * grad


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.SGD(warm_then_cosine),
        lambda: optim.SGD(optim.join_schedules([warm_then_cosine, warm_then_cosine], [3])),
        lambda: Clipping(0.1),
    ],
)
def test_an_optimizer(make):
    compiled, plain, got, want = ft.jit(make().update), make().update, np.ones(2), np.ones(2)
    for n in range(6):
        compiled(got, np.full(2, n / 2))
        plain(want, np.full(2, n / 2))
    assert_same(got, want, 1e-12)
    assert compiled.cache_info().traces <= 3  # the first two take the step's count as a constant


def test_an_update_of_the_users_own():
    class Timid(optim.SGD):
        def update(self, model, grads):
            if abs(grads["bias"][0]) < 1.5:
                super().update(model, grads)

    model = nn.Linear(4, 1, dtype=np.float64)
    step, start = model.train_step(Timid(0.5), lambda model, k: k * model(X[0]).sum()), model.bias[0]
    for k in (2.0, 1.0, 3.0):
        step(np.float64(k))
    assert model.bias[0] == pytest.approx(start - 0.5)
