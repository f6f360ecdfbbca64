"""Losses agree with PyTorch's in values and gradients, as modules and as functions."""

import numpy as np
import pytest
import torch
from oracle import normal

import fusetrace as ft
from fusetrace import nn

FUNCTIONS = {
    "CrossEntropyLoss": "cross_entropy",
    "NLLLoss": "nll_loss",
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "MSELoss": "mse_loss",
    "L1Loss": "l1_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "HuberLoss": "huber_loss",
    "KLDivLoss": "kl_div",
}
X, VOLUME, WEIGHT = normal(4, 3) * 3, normal(2, 3, 2, 2), np.array([0.5, 2.0, 1.25])
LABELS, CHANCES = np.array([2, 0, -100, 1]), nn.softmax(normal(4, 3, seed=1))
GRID = np.array([0, 1, 2, 2, 1, 1, 0, 2]).reshape(2, 2, 2)
NEAR = X + np.array([0, 0.25, -2])
CASES = [
    ("CrossEntropyLoss", X * 300, LABELS, {}),
    ("CrossEntropyLoss", X, LABELS, {"weight": WEIGHT, "label_smoothing": 0.2}),
    ("CrossEntropyLoss", VOLUME, GRID, {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1}),
    ("CrossEntropyLoss", X[0], np.array(1), {"weight": WEIGHT}),
    ("CrossEntropyLoss", np.array([[0.5, -np.inf, 1]]), np.array([2]), {}),
    ("CrossEntropyLoss", X, CHANCES, {}),
    ("CrossEntropyLoss", VOLUME, nn.softmax(-VOLUME, 1), {"weight": WEIGHT, "label_smoothing": 0.3}),
    ("NLLLoss", X, LABELS, {}),
    ("NLLLoss", VOLUME, GRID, {"weight": WEIGHT, "ignore_index": 0}),
    ("BCELoss", nn.sigmoid(X), CHANCES, {"weight": WEIGHT}),
    ("BCEWithLogitsLoss", X, CHANCES, {"weight": abs(X[:, :1]), "pos_weight": WEIGHT}),
    ("BCEWithLogitsLoss", np.array([-900.0, 0, 0, 900]), np.array([1.0, 0, 1, 0]), {}),
    ("MSELoss", X, NEAR, {}),
    ("L1Loss", X, NEAR, {}),
    ("SmoothL1Loss", X, NEAR, {"beta": 0.5}),
    ("SmoothL1Loss", X, NEAR, {"beta": 0.0}),
    ("HuberLoss", X, NEAR, {"delta": 1.5}),
    ("KLDivLoss", nn.log_softmax(X), CHANCES, {}),
    ("KLDivLoss", nn.log_softmax(X), np.log(CHANCES), {"log_target": True}),
]
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])


def close(got, want):
    np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-9, atol=1e-12, strict=True)


@both_ways
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "x", "target", "options"), CASES, ids=[case[0] for case in CASES])
def test_values_and_gradients(wrap, reduction, name, x, target, options):
    options = options | {"reduction": "batchmean" if (name, reduction) == ("KLDivLoss", "mean") else reduction}
    ours, function = getattr(nn.losses, name)(**options), getattr(nn.losses, FUNCTIONS[name])
    theirs = getattr(torch.nn, name)(**{k: torch.tensor(v) if np.ndim(v) else v for k, v in options.items()})
    assert ours.parameter_paths() == sorted(theirs.state_dict())
    tensors = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in (x, target)]
    (want := theirs(*tensors)).square().sum().backward()
    gradient = ft.grad(lambda x, target: (ours(x, target) ** 2).sum(), (0, 1) if target.dtype.kind == "f" else (0,))
    value, gradients = wrap(lambda *pair: (function(*pair, **options), gradient(*pair)))(x, target)
    close(value, want)
    for got, tensor in zip(gradients, tensors):
        close(got, tensor.grad)


@both_ways
@pytest.mark.parametrize(
    ("name", "x", "target", "reduction"),
    [("binary_cross_entropy", [0, 0, 1, 1], [0, 1, 0, 1], "sum"), ("kl_div", [-1, -2, -3], [0, 0.25, 0.75], "sum")],
)
def test_probabilities_of_0_and_1(wrap, name, x, target, reduction):
    x, target = np.array(x, "f4"), np.array(target, "f4")
    tensor = torch.tensor(x, requires_grad=True)
    (want := getattr(torch.nn.functional, name)(tensor, torch.tensor(target), reduction=reduction)).backward()
    value, gradient = wrap(ft.value_and_grad(getattr(nn.losses, name)))(x, target, reduction=reduction)
    np.testing.assert_allclose(value, want.detach().numpy(), rtol=1e-6, strict=True)
    np.testing.assert_allclose(gradient, tensor.grad.numpy(), rtol=1e-6, strict=True)
