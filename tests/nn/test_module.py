"""Modules: declarations, paths, ties, freezing, modes and gradients."""

import collections
import copy
import functools
import pickle
import re

import numpy as np
import pytest
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import nn


class Dense(nn.Module):
    def __init__(self, inputs, outputs):
        self.weight, self.bias = normal(inputs, outputs, dtype="f4"), nn.param(outputs, init=1)
        self.calls = nn.buffer((), dtype=np.int64)

    def __call__(self, x):
        self.calls += 1
        return np.tanh(x @ self.weight + self.bias) * (2 if self.training else 1)


class Net(nn.Module):
    head = nn.param(lambda self: (self.width, self.classes))
    classes = nn.option()
    width = nn.option(default=lambda self: 2 * self.classes)
    body = nn.layer(Dense, 4, outputs=lambda self: self.width)
    more = nn.layer(lambda self: [Dense(self.width, self.width), ft.checkpoint(Dense(self.width, self.width))])
    mean = nn.buffer((lambda self: self.width,), init=np.ones, dtype=lambda self: self.head.dtype)

    def __call__(self, x):
        return functools.reduce(lambda x, f: f(x), self.more, self.body(x) - self.mean) @ self.head


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second = Dense(4, 4), Dense(4, 4)
        self.second.weight, self.again = self.first.weight, [self.first]

    def __call__(self, x):
        return self.again[0](self.second(self.first(x)))


X = normal(5, 4, dtype="f4")
loss = lambda model, x: (model(x) ** 2).sum()


def test_declarations():
    class Wide(Net):
        classes = nn.option(default=5)
        mean = None

    net = Net(classes=3)
    assert (net.head.shape, net.head.dtype, list(net.mean)) == ((6, 3), np.float32, [1] * 6)
    assert 0.02 < abs(net.head).max() <= 0.05
    assert (Wide().head.shape, Wide(width=2).parameter_paths("mean")) == ((10, 5), [])
    assert [path for path, _ in net.named_modules()] == ["", "body", "more.0", "more.1"]
    assert net.parameter_paths(re.compile("^more.*bias")) == ["more.0.bias", "more.1.bias"]
    assert net.parameters()["more"]["1"]["weight"] is net.more[1].__wrapped__.weight
    assert "body=Dense(weight=float32[4, 6], bias=float32[6], calls=int64[])" in repr(net)


def test_mistakes_in_declarations():
    class Circular(nn.Module):
        a, b = nn.option(lambda self: self.b), nn.option(lambda self: self.a)

    class Misshapen(nn.Module):
        w = nn.param((2, 3), init=np.ones(3))

    for make, error, message in [
        (lambda: Net(clases=3), TypeError, "no option 'clases'. Its options are classes, width"),
        (Net, TypeError, "needs the option 'classes'"),
        (lambda: Net(3), TypeError, "by keyword"),
        (Circular, ValueError, "a -> b -> a"),
        (Misshapen, ValueError, r"'w' has the shape \(2, 3\), but its init gives \(3,\)"),
        (lambda: nn.layer(Dense(1, 1)), TypeError, "would share it"),
        (lambda: nn.Module()(1), TypeError, "no __call__"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_summary_and_freezing():
    net = Net(classes=3).freeze_paths(lambda path: path.startswith("more")).unfreeze_paths(["more.1.bias", "mean"])
    assert net.summary() == {
        "model_class": "Net",
        "total_parameters": 141,
        "trainable_parameters": 54,
        "frozen_parameters": 87,
        "parameter_paths": net.parameter_paths(),
    }
    assert re.search(r"mean +float32\[6\], frozen", net.summary("text"))
    assert ft.tree.paths(net.trainable_parameters()) == ["head", "body.weight", "body.bias", "more.1.bias"]
    assert (net.freeze().trainable_parameter_count(), net.unfreeze().trainable_parameter_count()) == (0, 132)
    assert net.freeze_paths("body").trainable_parameter_count() == 132
    with pytest.raises(KeyError, match="did you mean 'head'"):
        net.freeze_paths(["body.bias", "haed"], strict=True)
    assert net.trainable_parameter_count() == 132


def test_update_checks_first_and_writes_in_place():
    net = Net(classes=1)
    before, head = copy.deepcopy(net), net.head
    with pytest.raises(ValueError, match=r"no parameter 'tail'.*'body.bias' has the shape \(2,\), not \(3,\)"):
        net.update({"head": np.ones((2, 1)), "tail": 1.0, "body": {"bias": np.ones(3)}})
    assert_same(net, before)
    net.update({"head": [[1], [2]], "more": [{"bias": np.zeros(2)}], "tail": 1.0}, strict=False)
    assert (net.head is head, head.tolist(), head.dtype, list(net.more[0].bias)) == (True, [[1], [2]], "f4", [0, 0])


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit])
def test_gradients_of_frozen_and_tied_parameters(wrap):
    model = Tied().freeze_paths("second.bias")

    def by_hand(w, b):
        layer = lambda x, b: np.tanh(x @ w + b) * 2
        return (layer(layer(layer(X, b), model.second.bias), b) ** 2).sum()

    value, (weight, bias) = ft.value_and_grad(by_hand, (0, 1))(model.first.weight, model.first.bias)
    want = (value, {"first": {"weight": weight, "bias": bias}})
    assert_same(wrap(nn.value_and_grad(model, loss))(model, X), want, rtol=1e-4)
    assert_same(wrap(nn.value_and_grad(model, lambda x: loss(model, x)))(X), want, rtol=1e-4)
    whole = wrap(ft.grad(loss))(model, X)
    assert whole.second.weight is whole.first.weight
    assert whole.again[0] is whole.first
    assert_same((whole.first.weight, whole.second.bias), (weight, np.zeros(4, "f4")), rtol=1e-4)
    assert (model.first.calls, model.second.calls) == (6, 3)


def test_ties_are_counted_once_and_survive_copies():
    model = Tied()
    assert (model.parameter_count(), len(ft.tree.leaves(model))) == (26, 5)
    assert model.freeze_paths("second.weight").trainable_parameter_count() == 8
    for twin in (ft.tree.map(np.copy, model), pickle.loads(pickle.dumps(model)), model.astype(np.float64)):
        assert twin.second.weight is twin.first.weight is twin.again[0].weight
    assert (model.first.weight.dtype, model.first.calls.dtype) == (np.float64, np.int64)


def test_frozen_parameters_cost_no_gradient_work():
    net = Net(classes=3)
    products = lambda: ft.lower(nn.value_and_grad(net, loss), net, X).dump("optimized").count("contract")
    assert products() == 12
    net.freeze().unfreeze_paths("head")
    assert products() == 5


def test_modes():
    net = Net(classes=3)
    net.body.eval()
    f, modes = ft.jit(net), lambda: [m.training for _, m in net.named_modules()]
    with pytest.raises(KeyError), net.eval_mode() as same:
        assert (same, modes()) == (net, [False] * 4)
        assert_same(f(X), net(X), rtol=1e-4, atol=1e-6)
        raise KeyError
    assert modes() == [True, False, True, True]
    assert_same(f(X), net(X), rtol=1e-4, atol=1e-6)


def test_a_module_is_live_however_the_trace_finds_it():
    class Fresh(nn.Module):
        count = nn.buffer(())

        def __call__(self):
            self.count += 1
            return self.count

    hidden = functools.cache(lambda: Dense(4, 2))
    hidden()
    f = ft.jit(lambda x: hidden()(x) + hidden().bias + Fresh()())
    f(X)
    hidden().bias += 1
    assert_same(f(X), f.__wrapped__(X), rtol=1e-5, atol=1e-6)
    assert (f.cache_info().traces, hidden().calls) == (1, 3)


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
def test_a_0d_buffer_that_is_assigned_is_still_saved(wrap, tmp_path):
    class Average(nn.Module):
        level = nn.buffer(())

        def __call__(self, x):
            self.level = 0.5 * self.level + x.mean()

    call = wrap(model := Average())
    for _ in range(2):
        call(np.ones(3, "f4"))
    assert Average().load_weights(model.save_weights(tmp_path / "w")).level == 1.5
    model.level = 0
    assert (model.parameters()["level"].dtype, model.trainable_parameter_count()) == (np.float32, 0)


def test_modules_in_the_body_of_a_class_are_never_shared():
    for make in (
        lambda: nn.Linear(2, 2),
        lambda: [ft.checkpoint(nn.Linear(2, 2))],
        lambda: nn.layer(nn.Residual, nn.Linear(2, 2)),
        lambda: nn.option(default=nn.Linear(2, 2)),
    ):
        with pytest.raises(TypeError, match="holds a Linear that is already made"):
            type("Shared", (nn.Module,), {"part": make()})()
    with pytest.raises(TypeError, match="'parts' has declarations inside a list"):
        type("Listed", (nn.Module,), {"parts": [nn.param(2)]})

    class Noisy(nn.Module):
        plain, given = nn.Dropout(), nn.option(default=nn.Dropout())
        inner = nn.layer(nn.Sequential, nn.Dropout())

    one, other = Noisy(), Noisy().eval()
    assert [[x.training for x in (m.plain, m.given, m.inner[0])] for m in (one, other)] == [[True] * 3, [False] * 3]


def test_declarations_assigned_in_lists_and_dicts():
    model = nn.Module()
    model.parts, model.kind = [nn.param(2), {"mean": nn.buffer(3)}], nn.buffer(5)
    model.kind = nn.param(5)
    assert (model.parameter_paths(), model.trainable_parameter_count()) == (["kind", "parts.0", "parts.1.mean"], 7)


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
def test_a_private_name_for_a_parameter_stays_tied(wrap):
    model = nn.Module()
    model.weight = model._alias = np.ones(2, "f4")
    _, gradients = wrap(nn.value_and_grad(model, lambda: (model.weight + 2 * model._alias).sum()))()
    assert list(gradients["weight"]) == [3, 3]
    assert model.astype(np.float64)._alias is model.weight


def test_modes_reach_private_modules_but_not_parents():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0]._drop, model[0]._parent = nn.Dropout(), model
    with model[0].eval_mode():
        assert (model.training, model[0]._drop.training) == (True, False)
    assert model[0]._drop.training and not model.astype(np.float64).eval()[:1].training
    with pytest.raises(TypeError, match="True or False, not 'eval'"):
        model.train("eval")


def test_update_loses_no_value():
    model = Tied().astype(np.float16)
    before, ones = model.first.weight.copy(), np.ones((4, 4))
    with pytest.raises(ValueError, match=r"'first.weight' and 'second.weight' are tied, but their values differ"):
        model.update({"first.weight": ones, "second.weight": 2 * ones})
    with pytest.raises(ValueError, match="float16, which is too small"):
        model.update({"first.weight": 1e9 * ones})
    assert (model.first.weight == before).all()
    state = collections.OrderedDict({"first.weight": ones, "second.weight": ones})
    state._metadata = {"": {"version": 1}}  # as PyTorch's has
    assert (model.update(state).first.weight == 1).all()


def test_fractions_are_not_cut_to_integers():
    class Counts(nn.Module):
        table = nn.param(3, dtype=np.int32)

    for make in (Counts, lambda: nn.Linear(2, 3, dtype=np.int32)):
        with pytest.raises(TypeError, match="int32"):
            make()
