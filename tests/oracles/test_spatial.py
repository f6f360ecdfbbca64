"""Convolution and pooling agree with PyTorch, gradients included."""

import numpy as np
import pytest
import torch
from oracle import assert_same, normal, sample

import fusetrace as ft
from fusetrace import nn

LAYERS = """
Conv1d(4, 6, 3)
Conv1d(4, 8, 5, stride=3, padding=4, dilation=2, groups=2)
Conv1d(4, 6, 3, padding="same", dilation=3, padding_mode="circular")
Conv2d(4, 7, 1)
Conv2d(4, 7, 1, stride=2, padding=2, bias=False)
Conv2d(4, 20, 3, padding=1)
Conv2d(4, 6, (2, 5), (3, 1), (0, 2), (2, 1), 2)
Conv2d(4, 4, 3, 2, "valid", groups=4)
Conv2d(4, 6, (4, 3), padding="same", padding_mode="reflect")
Conv2d(4, 6, 3, padding=(1, 2), padding_mode="replicate")
ConvTranspose1d(4, 6, 3, 2, 3)
ConvTranspose2d(4, 6, 4, stride=2, padding=1)
ConvTranspose2d(4, 6, (3, 2), (3, 2), (1, 0), (2, 1), 2, False, (1, 2))
MaxPool1d(3)
MaxPool2d(2)
MaxPool2d(3, 2, 1)
MaxPool2d((2, 3), (3, 1), (1, 0), 2, ceil_mode=True)
MaxPool2d(6, 5, 3, ceil_mode=True)
AvgPool1d(4, 2)
AvgPool2d(2)
AvgPool2d(3, 2, 1, count_include_pad=False)
AvgPool2d((4, 3), 3, 1, ceil_mode=True)
AdaptiveAvgPool1d(5)
AdaptiveAvgPool2d(1)
AdaptiveAvgPool2d((None, 20))
AdaptiveMaxPool1d(1)
AdaptiveMaxPool2d((3, 7))
""".strip().splitlines()


@pytest.mark.parametrize("text", LAYERS)
def test_layer(text):
    theirs, ours = eval(f"torch.nn.{text}").double(), eval(f"nn.{text}", {"nn": nn}).astype(np.float64)
    assert ours.parameter_paths() == sorted(theirs.state_dict())
    ours.update({name: x.numpy() for name, x in theirs.state_dict().items()})
    x = sample(3, 4, *([37] if "1d" in text else [11, 14]))  # with ties, which a maximum must break alike
    y = theirs(given := torch.tensor(x, requires_grad=True))
    y.backward(torch.tensor(ct := normal(*y.shape)))
    want = y.detach().numpy(), {n: p.grad.numpy() for n, p in theirs.named_parameters()}, given.grad.numpy()

    def both(layer, x):
        y, (d_layer, d_x) = ft.vjp(lambda layer, x: layer(x), (layer, x), ct)
        return y, d_layer.parameters(), d_x

    for f in (both, ft.jit(both)):
        assert_same(f(ours, x), want, rtol=1e-10, atol=1e-12)
    assert_same(ours(x[1]), want[0][1], rtol=1e-10, atol=1e-12)
