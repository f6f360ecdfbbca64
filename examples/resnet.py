"""ResNet-18, with timm's published weights loaded as they are.

    pip install '.[examples]'
    python examples/resnet.py

The first run downloads 47 MB from Hugging Face. If PyTorch is installed, its logits are the check; if not, NumPy's.
"""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

import fusetrace as ft
from fusetrace import nn

MODEL = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    """Two convolutions, and a way around them."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        resizing = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*resizing)

    def __call__(self, x: Any) -> Any:
        """The next features."""
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        return nn.relu(y + self.downsample(x))


def stage(inputs: int, outputs: int) -> nn.Module:
    """Two blocks, of which the first halves the image if it doubles the channels."""
    return nn.Sequential(Block(inputs, outputs, outputs // inputs), Block(outputs, outputs))


class ResNet18(nn.Module):
    """The attribute names are those of the published file."""

    classes = nn.option(default=1000)
    conv1 = nn.layer(nn.Conv2d, 3, 64, 7, stride=2, padding=3, bias=False)
    bn1 = nn.layer(nn.BatchNorm2d, 64)
    maxpool = nn.layer(nn.MaxPool2d, 3, stride=2, padding=1)
    layer1 = nn.layer(stage, 64, 64)
    layer2 = nn.layer(stage, 64, 128)
    layer3 = nn.layer(stage, 128, 256)
    layer4 = nn.layer(stage, 256, 512)
    fc = nn.layer(nn.Linear, 512, lambda self: self.classes)

    def __call__(self, images: Any) -> Any:
        """The logits of `(batch, 3, height, width)` images."""
        x = self.maxpool(nn.relu(self.bn1(self.conv1(images))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pytorch_logits(file: str | Path, images: Any) -> Any:
    """The same network on PyTorch's functions, straight from the file."""
    import torch
    from safetensors.torch import load_file
    from torch.nn import functional

    w = load_file(file)

    def unit(x: Any, conv: str, norm: str, stride: int) -> Any:
        y = functional.conv2d(x, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[-1] // 2)
        return functional.batch_norm(y, *[w[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias")])

    x = functional.max_pool2d(unit(torch.from_numpy(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{n}.{block}" for n in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in w else 1
        y = unit(unit(x, f"{name}.conv1", f"{name}.bn1", stride).relu(), f"{name}.conv2", f"{name}.bn2", 1)
        x = (y + (unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else x)).relu()
    return functional.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


def main() -> None:
    """Classify scikit-learn's two sample photographs, and check the logits."""
    from huggingface_hub import hf_hub_download
    from sklearn.datasets import load_sample_images

    file = hf_hub_download(MODEL, "model.safetensors")
    model = ResNet18().load_weights(file).eval()
    photographs = np.stack(load_sample_images().images)[:, :426:2, 106:532:2] / 255
    images = (
        ((photographs - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype("f4", order="C")
    )
    logits = ft.jit(model)(images)
    has_pytorch = importlib.util.find_spec("torch") is not None
    difference = abs(logits - (pytorch_logits(file, images) if has_pytorch else model(images))).max()
    print(f"{model.parameter_count():,} parameters; the likeliest ImageNet classes are {logits.argmax(1).tolist()}")
    print(f"The logits are within {difference:.1e} of {'PyTorch' if has_pytorch else 'NumPy'}'s.")
    if not difference < 1e-3:
        raise SystemExit("The logits differ.")


if __name__ == "__main__":
    main()
