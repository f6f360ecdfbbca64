"""The benchmark's convolutional networks, over each library's own convolution and pooling."""

from typing import Any

import numpy as np
from programs import Blocks, Program, entry, noise, one_hot

MODELS: dict[str, Program] = {}


def kernel(outputs: int, inputs: int, size: int) -> Any:
    """Weights that keep activations near 1."""
    return noise(outputs, inputs, size, size, seed=outputs + inputs, scale=(inputs * size * size) ** -0.5)


@entry(MODELS)
def resnet18(c: Any) -> Any:
    """ResNet-18 on one image of 224 by 224, with batch normalization as in inference."""
    xp, conv, max_pool, relu = c.xp, c.conv, c.max_pool, c.relu
    blocks = [(64, 64), (64, 64), (64, 128), (128, 128), (128, 256), (256, 256), (256, 512), (512, 512)]
    kernels = {"stem": kernel(64, 3, 7)}
    for n, (inputs, outputs) in enumerate(blocks):
        kernels |= {f"{n}a": kernel(outputs, inputs, 3), f"{n}b": kernel(outputs, outputs, 3)}
        kernels |= {f"{n}skip": kernel(outputs, inputs, 1)} if inputs != outputs else {}
    p = kernels | {"head": noise(512, 1000, scale=0.05)}
    for n, (part, centre) in enumerate({"mean": 0, "variance": 1, "gain": 1, "bias": 0}.items()):
        p |= {f"{name}.{part}": centre + noise(len(w), 1, 1, seed=n, scale=0.1) for name, w in kernels.items()}

    def unit(p: Any, name: str, x: Any, stride: int) -> Any:
        y = conv(x, p[name], stride, p[name].shape[-1] // 2) - p[f"{name}.mean"]
        return y * (p[f"{name}.gain"] / xp.sqrt(p[f"{name}.variance"] + 1e-5)) + p[f"{name}.bias"]

    def classify(p: Any, x: Any) -> Any:
        x = max_pool(relu(unit(p, "stem", x, 2)), 3, 2, 1)
        for n, (inputs, outputs) in enumerate(blocks):
            y = unit(p, f"{n}b", relu(unit(p, f"{n}a", x, outputs // inputs)), 1)
            x = relu(y + (x if inputs == outputs else unit(p, f"{n}skip", x, 2)))
        return xp.mean(x, axis=(2, 3)) @ p["head"]

    return classify, (p, noise(1, 3, 224, 224))


@entry(MODELS)
def cnn_step(c: Any) -> Any:
    """One step of SGD with momentum, for three convolutions on 64 images of 32 by 32."""
    conv, max_pool, relu, blocks = c.conv, c.max_pool, c.relu, Blocks(c.xp)
    p = {"head": noise(2048, 10, scale=0.02)}
    for n, (inputs, outputs) in enumerate([(3, 32), (32, 64), (64, 128)]):
        p |= {f"w{n}": kernel(outputs, inputs, 3), f"b{n}": noise(outputs, 1, 1, scale=0.1)}

    def loss(p: Any, x: Any, labels: Any) -> Any:
        for n in range(3):
            x = max_pool(relu(conv(x, p[f"w{n}"], 1, 1) + p[f"b{n}"]), 2, 2, 0)
        return blocks.cross_entropy(x.reshape(64, -1) @ p["head"], labels)

    gradient = c.grad(loss)

    def step(p: Any, speed: Any, x: Any, labels: Any) -> Any:
        g = gradient(p, x, labels)
        speed = {name: 0.9 * speed[name] + g[name] for name in p}
        return {name: p[name] - 0.01 * speed[name] for name in p}, speed

    return step, (p, {name: np.ones_like(w) for name, w in p.items()}, noise(64, 3, 32, 32), one_hot(64, 10))
