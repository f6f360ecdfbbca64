"""Optimizers, schedules and clipping against PyTorch."""

import inspect
import json

import numpy as np
import pytest
import torch
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import nn, optim

DECAY = {"lr": 0.05, "weight_decay": 0.1}
CASES = [
    *[(name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")],
    ("SGD", {**DECAY, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {**DECAY, "momentum": 0.9, "nesterov": True}),
    ("Adam", {**DECAY, "betas": (0.5, 0.6), "eps": 1e-2, "amsgrad": True, "maximize": True}),
    ("Adam", {**DECAY, "decoupled_weight_decay": True}),
    ("AdamW", {**DECAY, "betas": (0.0, 0.5), "amsgrad": True, "maximize": True}),
    ("RMSprop", {**DECAY, "alpha": 0.9, "eps": 1e-2, "momentum": 0.5, "centered": True, "maximize": True}),
    ("Adagrad", {**DECAY, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "eps": 1e-2, "maximize": True}),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-13)])
@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_ten_steps(name, settings, wrap, dtype, tolerance):
    model = {"w": normal(4, 3, dtype=dtype), "late": normal(5, dtype=dtype, seed=1)}
    tensors = {path: torch.tensor(x) for path, x in model.items()}
    ours, theirs = getattr(optim, name)(**settings), getattr(torch.optim, name)(tensors.values(), **settings)
    update = wrap(ours.update)
    for step in range(10):
        grads = {
            path: normal(*x.shape, dtype=dtype, seed=step + 2) for path, x in model.items() if step > 3 or path == "w"
        }
        for path, grad in grads.items():
            tensors[path].grad = torch.tensor(grad)
        update(model, grads), theirs.step()
    for path, tensor in tensors.items():
        want = {name: x.numpy() for name, x in theirs.state[tensor].items() if name != "step"}
        assert ours.state[path].keys() == {"step", *want}
        got = {name: ours.state[path][name] for name in want}
        assert_same((model[path], got), (tensor.numpy(), want), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_arguments_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (optim, torch.optim))
    want = [(p.name, p.default) for p in theirs.values() if p.name in ours]
    assert [(p.name, p.default) for p in ours.values()] == want
    assert theirs.keys() - ours.keys() <= {"params", "foreach", "fused", "capturable", "differentiable"}


def test_schedules():
    schedulers, sgd = torch.optim.lr_scheduler, lambda: torch.optim.SGD([torch.zeros(1)], lr=0.5)
    for ours, theirs in [
        (optim.linear_schedule(0.05, 0.5, 6), schedulers.LinearLR(sgd(), 0.1, 1.0, 6)),
        (optim.cosine_decay(0.5, 10, 0.1), schedulers.CosineAnnealingLR(sgd(), 10, 0.1)),
        (optim.step_decay(0.5, 0.3, 3), schedulers.StepLR(sgd(), 3, 0.3)),
        (optim.exponential_decay(0.5, 0.9), schedulers.ExponentialLR(sgd(), 0.9)),
    ]:
        for step in range(10):
            assert ours(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-12)
            theirs.optimizer.step(), theirs.step()


def test_clipping():
    grads = [normal(4, 3, dtype="f4"), normal(5, dtype="f4", seed=1)]
    tensors = [torch.zeros(x.shape) for x in grads]
    for tensor, grad in zip(tensors, grads):
        tensor.grad = torch.tensor(grad)
    norm = np.float32(torch.nn.utils.clip_grad_norm_(tensors, 0.7))
    assert_same(optim.clip_grad_norm(grads, 0.7), ([x.grad.numpy() for x in tensors], norm), rtol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.01, "maximize": True}])
def test_sparse_adam(settings):
    theirs, ours = (
        torch.nn.Embedding(20_000, 8, sparse=True).double(),
        nn.Embedding(20_000, 8, sparse=True).astype("f8"),
    )
    step = ours.update({"weight": theirs.weight.detach().numpy()}).train_step(
        optim.SparseAdam(**settings), lambda model, ids: np.sin(model(ids)).sum()
    )
    optimizer = torch.optim.SparseAdam(theirs.parameters(), **settings)
    for ids in np.random.default_rng(0).integers(0, 30, (6, 12)):
        optimizer.zero_grad(), theirs(torch.tensor(ids)).sin().sum().backward(), optimizer.step(), step(ids)
    assert_same(ours.weight, theirs.weight.detach().numpy(), rtol=1e-11)


@pytest.mark.parametrize(
    "settings",
    [{}, {"mode": "max", "cooldown": 2, "min_lr": 0.01}, {"threshold": 0.3, "threshold_mode": "abs", "eps": 1e-3}],
)
def test_reducing_on_a_plateau(settings):
    ours = optim.ReduceLROnPlateau(optim.SGD(lr=1.0), factor=0.5, patience=2, **settings)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, **settings)
    for n, metric in enumerate([*normal(50), np.nan, 1.0]):
        if n % 9 == 0:
            state, ours = ours.state_dict(), optim.ReduceLROnPlateau(ours.optimizer, factor=0.5, patience=2, **settings)
            ours.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
        ours.step(metric), theirs.step(metric)
        assert ours.get_last_lr() == theirs.get_last_lr()
    assert ours.optimizer.lr < 0.1
