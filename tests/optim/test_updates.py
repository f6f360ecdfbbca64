"""Optimizers: what is updated, and how their state lives through traces."""

import copy
import functools
import pickle
import re

import numpy as np
import pytest
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import nn, optim

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
X = normal(5, 3, dtype="f4")


class Net(nn.Module):
    def __init__(self):
        self.w, self.b = normal(3, 3, dtype="f4"), normal(3, dtype="f4", seed=1)
        self.scale, self.again = np.array(2, "f4"), [self.w]
        self.calls = nn.buffer((), dtype=np.int64)

    def __call__(self, x):
        self.calls += 1
        return np.tanh(x @ self.w + self.b) @ self.again[0] * self.scale


def loss(model):
    return (model(X) ** 2).mean()


def step(model, optimizer):
    optimizer.update(model, nn.value_and_grad(model, loss)(model)[1])


def trained(optimizer, steps=3, run=step):
    model = Net()
    for _ in range(steps):
        run(model, optimizer)
    return model.parameters(), optimizer.state, optimizer.step


def close(got, want):
    assert_same(got, want, rtol=1e-4, atol=1e-6)


class Factored(optim.Optimizer):
    def initial_state(self, shape):
        return {"rows": np.ones(shape[:1]), "before": 0, "older": 0}

    def apply(self, parameter, grad, state, lr):
        state["rows"] += (grad**2).sum(tuple(range(1, grad.ndim)))
        state["before"], state["older"] = parameter, state["before"]
        return parameter - lr * grad / state["rows"].sum()


MAKERS = {
    "sgd": lambda: optim.SGD(0.1, momentum=0.9, dampening=0.5),
    "adamw": lambda: optim.AdamW(optim.cosine_decay(0.1, 5), amsgrad=True),
    "rmsprop": lambda: optim.RMSprop(momentum=0.5, centered=True),
    "adagrad": lambda: optim.Adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.5),
    "lion": lambda: optim.Lion(lambda step: 0.1 / (1 + step), weight_decay=0.1),
    "groups": lambda: optim.MultiOptimizer(("b", optim.SGD(0.1, 0.9)), (None, optim.Adam(0.1))),
    "subclass": lambda: Factored(0.1),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_compiled_step_is_traced_once_and_matches_the_eager_one(make):
    compiled = ft.jit(step)
    close(trained(make(), run=compiled), trained(make()))
    assert compiled.cache_info().traces == 1


def test_an_optimizer_is_live_however_the_trace_finds_it():
    want = trained(optim.Adam(0.1))
    captured, hidden = optim.Adam(0.1), functools.cache(lambda: optim.Adam(0.1))
    for optimizer, f in [
        (captured, ft.jit(lambda m: step(m, captured))),
        (hidden(), ft.jit(lambda m: step(m, hidden()))),
    ]:
        close(trained(optimizer, run=lambda m, _, f=f: f(m)), want)
        assert f.cache_info().traces == 1


@both_ways
def test_state_that_is_first_needed_in_a_loop(wrap):
    def three(model, optimizer):
        ft.fori_loop(0, 3, lambda i, _: step(model, optimizer), None)

    want = trained(optim.Adam(0.1))
    close(trained(optim.Adam(0.1), 1, wrap(three)), want)
    with_its_own = wrap(lambda model, lr: three(model, optim.Adam(lr)))
    for _ in range(2):
        with_its_own(model := Net(), 0.1)
        close(model.parameters(), want[0])


def test_an_optimizer_cannot_outlive_the_trace_that_made_it():
    with pytest.raises(ft.TracingError, match="Make it outside"):
        step(Net(), ft.jit(lambda: optim.SGD())())


def test_differentiating_through_updates():
    def after_two_steps(lr):
        w, optimizer = np.ones(()), optim.SGD(lr, momentum=0.5)
        for _ in range(2):
            optimizer.update(w, np.ones(()))
        return w

    assert ft.jit(ft.grad(after_two_steps))(0.1) == -2.5


def test_lowering_and_failing_change_nothing():
    def failing(model, optimizer):
        step(model, optimizer)
        raise KeyError

    model, optimizer = Net(), optim.Adam(0.1)
    ft.lower(lambda: optimizer.update({"w": np.ones(7)}, {"w": np.ones(7)}))
    ft.lower(step, model, optimizer)
    with pytest.raises(KeyError):
        ft.jit(failing)(model, optimizer)
    assert_same((model, optimizer.state, int(optimizer.step)), (Net(), {}, 0))
    assert_same(trained(optimizer), trained(optim.Adam(0.1)))


def test_state_that_a_compiled_function_reads_is_never_stale():
    model, optimizer = Net(), optim.Adam()
    read = ft.jit(lambda: optimizer.state)
    for _ in range(3):
        assert_same(read(), optimizer.state)
        step(model, optimizer)
    assert read.cache_info().traces == 2


def test_the_rate_is_traced_and_other_settings_retrace():
    model, optimizer, grads = {"w": np.zeros(1)}, optim.SGD(1.0), {"w": np.ones(1)}
    update = ft.jit(lambda: optimizer.update(model, grads))
    for name, value, w, traces in [
        ("lr", 1, -1, 1),
        ("lr", 0.5, -1.5, 1),
        ("maximize", True, -1, 2),
        ("lr", lambda step: step, 2, 3),
        ("lr", 2.0, 4, 3),
        ("momentum", 0.5, 6, 4),
        ("momentum", 0.5, 9, 4),
    ]:
        setattr(optimizer, name, value)
        update()
        assert (model["w"][0], update.cache_info().traces) == (w, traces)
    halve = ft.jit(lambda: setattr(optimizer, "lr", optimizer.lr / 2))
    halve(), halve()
    assert (optimizer.lr, halve.cache_info().traces) == (0.5, 1)


@both_ways
def test_tied_and_frozen_parameters(wrap):
    model, optimizer = Net().freeze_paths("b"), optim.AdamW(0.1, weight_decay=0.5)
    update = wrap(lambda: optimizer.update(model, ft.grad(loss)(model)))
    update()
    assert_same(model.b, Net().b)
    close(abs(model.w - 0.95 * Net().w), np.full((3, 3), 0.1, "f4"))
    assert (list(optimizer.state), model.again[0] is model.w, model.calls) == (["w", "scale"], True, 1)
    model.unfreeze()
    update()
    close(abs(model.b - 0.95 * Net().b), np.full(3, 0.1, "f4"))
    assert [optimizer.state[path]["step"] for path in ("w", "b")] == [2, 1]


@both_ways
def test_plain_trees(wrap):
    w, net = np.ones(2), Net().freeze_paths("b")
    tree = {"twice": [w, w], "count": np.arange(2), "idle": np.ones(1), "net": net}
    grads = {"twice": [np.ones(2), np.full(2, 2)], "count": np.ones(2), "net.b": np.ones(3), "net": {"scale": 1.0}}
    wrap(optim.SGD(1.0).update)(tree, grads)
    assert_same((w, tree["count"], tree["idle"], net.b), (np.full(2, -2.0), np.arange(2), np.ones(1), Net().b))
    assert net.scale == 1


@both_ways
def test_state_follows_the_dtype_of_the_model(wrap):
    model, optimizer, run = Net(), optim.Adam(0.1), wrap(step)
    for dtype in (np.float32, np.float64, np.float32):
        run(model.astype(dtype), optimizer)
        assert optimizer.state["w"]["exp_avg"].dtype == model.w.dtype == dtype
    close(model.parameters(), trained(optim.Adam(0.1))[0])
    half = np.ones(2, np.float16)
    wrap(optim.Adam(0.5).update)(half, np.array([1e-4, 0], np.float16))
    assert_same(half, np.array([0.5, 1], np.float16))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    schedule = optim.join_schedules([0.1, optim.exponential_decay(0.1, 0.5)], [1])
    model, compiled = Net(), ft.jit(step)
    optimizer = model.optimizer_groups((re.compile("b"), optim.Lion()), (None, optim.Adam(schedule)))
    compiled(model, optimizer)
    twin, twins_optimizer = duplicate((model, optimizer))
    compiled(twin, twins_optimizer)
    assert (optimizer.state["w"]["step"], twins_optimizer.state["w"]["step"]) == (1, 2)
    compiled(model, optimizer)
    assert_same((twin, twins_optimizer.state), (model, optimizer.state))


@pytest.mark.parametrize("name", ["sgd", "adamw", "rmsprop", "adagrad", "lion"])
def test_a_parameter_is_updated_in_one_pass(name):
    w = np.ones((300, 500), "f4")
    lowered = ft.lower(MAKERS[name]().update, w, w.copy())
    assert lowered.peak_bytes < 4096
    assert "f64[300" not in lowered.dump("optimized")
    assert len(re.findall(r"^kernel.*\[300,500\]", lowered.dump("loops"), re.MULTILINE)) == 1


def test_lion_follows_its_formula():
    w, optimizer = normal(6), optim.Lion(0.01, weight_decay=0.3)
    want, mean = w.copy(), 0
    for grad in normal(10, 6, seed=1):
        optimizer.update(w, grad)
        want, mean = want - 0.01 * (np.sign(0.9 * mean + 0.1 * grad) + 0.3 * want), 0.99 * mean + 0.01 * grad
    assert_same(w, want, rtol=1e-12)


def test_a_subclass_may_assign_the_parameter_and_other_entries_to_its_state():
    w, optimizer = np.zeros(1), Factored(2.0)
    optimizer.update(w, np.ones(1)), optimizer.update(w, np.ones(1)), optimizer.update(w, np.ones(1))
    close([optimizer.state[""][name][0] for name in ("older", "before")], list(np.array([-1, -5 / 3])))


def test_groups():
    model, slow, fast = Net(), optim.SGD(1.0), optim.SGD(2.0)
    optimizer = model.optimizer_groups((iter(["again.0"]), slow), (re.compile("w|b"), fast), (None, slow))
    optimizer.update(model, ft.tree.map(np.ones_like, model.trainable_parameters()))
    assert_same((model.w, model.b, float(model.scale)), (Net().w - 1, Net().b - 2, 1.0))
    assert (optimizer.step, slow.step, fast.step, optimizer.lr) == (1, 1, 1, 1.0)
    optimizer.lr = 0.5
    assert (slow.lr, fast.lr) == (0.5, 0.5)
    with pytest.warns(UserWarning, match="also takes what no group matches, such as 'scale'"):
        step(model, model.optimizer_groups(("w", optim.SGD()), ("b", rest := optim.SGD())))
    assert list(rest.state) == ["b", "scale"]


def test_gradients_that_do_not_fit_change_nothing():
    model, optimizer = Net(), optim.Adam()
    with pytest.raises(ValueError, match=r"'scael' \(did you mean 'scale'.*'b' has the shape \(3,\), but .* \(1,\)"):
        optimizer.update(model, {"w": model.w, "b": np.ones(1), "scael": 1.0})
    assert_same((model, optimizer.state), (Net(), {}))
    step(model, optimizer)
    with pytest.raises(ValueError, match="an optimizer of its own"):
        optimizer.update(other := {"b": np.ones(3), "w": np.ones(2)}, other)
    assert list(other["b"]) == [1, 1, 1]


def test_mistakes():
    class Forgetful(optim.Optimizer):
        def apply(self, parameter, grad, state, lr):
            parameter - grad

    model, sgd = Net(), optim.SGD()
    for make, error, message in [
        (lambda: optim.Adam(model.parameters()), TypeError, "no parameter list"),
        (lambda: optim.Adam(model), TypeError, "no parameter list"),
        (lambda: optim.Adam("1e-3"), TypeError, "lr must be a number, not a str"),
        (lambda: optim.Adam(float("nan")), ValueError, "lr must be at least 0 and finite"),
        (lambda: optim.Adam(betas=(0.9, 1)), ValueError, r"betas\[1\] must be at least 0 and below 1"),
        (lambda: optim.Lion(betas=0.9), ValueError, "two numbers"),
        (lambda: optim.SGD(nesterov=True), ValueError, "needs a momentum"),
        (lambda: optim.SGD(lambda step: None).lr, TypeError, "must return one number"),
        (lambda: sgd.update({"w": 1.0}, {"w": 1.0}), ValueError, "cannot be updated in place"),
        (lambda: sgd.update(model, {"w": model.w, "again": [model.w]}), ValueError, "one gradient"),
        (lambda: step(model, optim.Optimizer(0.1)), TypeError, "no `apply`"),
        (lambda: step(model, Forgetful(0.1)), TypeError, "must return"),
        (lambda: model.optimizer_groups(), TypeError, "one or more"),
        (lambda: model.optimizer_groups((sgd, None)), TypeError, "pairs"),
        (lambda: model.optimizer_groups((None, sgd), ("w", sgd)), ValueError, "must come last"),
        (lambda: model.optimizer_groups(("scal", sgd), (None, sgd)), KeyError, "did you mean 'scale'"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_none_is_no_gradient():
    with pytest.raises(ValueError, match="gradients are None"):
        optim.SGD(lr=0.1).update(Net(), None)
