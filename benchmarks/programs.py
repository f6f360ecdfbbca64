"""The benchmark's programs. Each takes a contestant, and returns a function and its arguments."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

Program = Callable[[Any], tuple[Callable[..., Any], tuple[Any, ...]]]
HEADLINE: dict[str, Program] = {}  # the thirteen that the headline figure averages
AWKWARD: dict[str, Program] = {}  # others of the same kinds, in odd sizes, which show whether the gains are general


def entry(table: dict[str, Program]) -> Callable[[Program], Program]:
    """Add a program to a table."""
    return lambda program: table.setdefault(program.__name__, program)


def noise(*shape: int, seed: int = 0, dtype: Any = np.float32, scale: float = 1) -> Any:
    """Normal numbers."""
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def one_hot(rows: int, classes: int) -> Any:
    """Random labels."""
    return (np.random.default_rng(3).integers(classes, size=(rows, 1)) == np.arange(classes)).astype(np.float32)


def layers(*sizes: int) -> dict[str, Any]:
    """The weights and biases of a perceptron."""
    weights = {}
    for n, shape in enumerate(itertools.pairwise(sizes)):
        weights[f"w{n}"], weights[f"b{n}"] = (noise(*s, seed=n, scale=shape[0] ** -0.5) for s in (shape, shape[1:]))
    return weights


class Blocks:
    """What several programs are made of, over one array library."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def gelu(self, x: Any) -> Any:
        return 0.5 * x * (1 + self.xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

    def softmax(self, x: Any) -> Any:
        e = self.xp.exp(x - self.xp.max(x, axis=-1, keepdims=True))
        return e / self.xp.sum(e, axis=-1, keepdims=True)

    def log_sum_exp(self, x: Any) -> Any:
        top = self.xp.max(x, axis=-1, keepdims=True)
        return self.xp.log(self.xp.sum(self.xp.exp(x - top), axis=-1, keepdims=True)) + top

    def layer_norm(self, x: Any, gain: Any, bias: Any) -> Any:
        centred = x - self.xp.mean(x, axis=-1, keepdims=True)
        return centred / self.xp.sqrt(self.xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * gain + bias

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return -self.xp.mean(self.xp.sum((logits - self.log_sum_exp(logits)) * labels, axis=-1))

    def perceptron_loss(self, p: Any, x: Any, labels: Any) -> Any:
        for n in range(len(p) // 2):
            x = (self.xp.tanh(x) if n else x) @ p[f"w{n}"] + p[f"b{n}"]
        return self.cross_entropy(x, labels)


@entry(HEADLINE)
def tiny_call(c: Any) -> Any:
    """The cost of a call."""
    return (lambda x, y: x * y + 1), (noise(8), noise(8, seed=1))


@entry(HEADLINE)
def gelu(c: Any) -> Any:
    """Elementwise work with a tanh."""
    return Blocks(c.xp).gelu, (noise(2048, 1024),)


@entry(HEADLINE)
def softmax(c: Any) -> Any:
    """Three passes over each row."""
    return Blocks(c.xp).softmax, (noise(2048, 1024),)


@entry(HEADLINE)
def layernorm_grad(c: Any) -> Any:
    """Row and column reductions together."""
    xp, blocks = c.xp, Blocks(c.xp)
    p = {"x": noise(2048, 768), "gain": noise(768, seed=1), "bias": noise(768, seed=2)}
    return c.grad(lambda p, w: xp.sum(blocks.layer_norm(p["x"], p["gain"], p["bias"]) * w)), (
        p,
        noise(2048, 768, seed=3),
    )


@entry(HEADLINE)
def black_scholes_greeks(c: Any) -> Any:
    """Three derivatives of an option's price, in float64."""
    xp, erf = c.xp, c.erf

    def value(p: Any, strike: Any) -> Any:
        spot, time, sigma = p["spot"], p["time"], p["sigma"]
        upper = (xp.log(spot / strike) + (0.03 + 0.5 * sigma * sigma) * time) / (sigma * xp.sqrt(time))
        first, second = (0.5 * (1 + erf(d * 0.5**0.5)) for d in (upper, upper - sigma * xp.sqrt(time)))
        return xp.sum(spot * first - strike * xp.exp(-0.03 * time) * second)

    ranges = [(50, 150), (0.1, 2), (0.1, 0.5), (50, 150)]
    *columns, strike = (np.random.default_rng(n).uniform(*bounds, 500_000) for n, bounds in enumerate(ranges))
    return c.grad(value), (dict(zip(["spot", "time", "sigma"], columns)), strike)


@entry(HEADLINE)
def nbody(c: Any) -> Any:
    """Gravity between all pairs."""
    xp = c.xp

    def accelerations(position: Any, mass: Any) -> Any:
        offset = position[None] - position[:, None]
        square = xp.sum(offset * offset, axis=-1) + 0.01
        return xp.sum(offset * (mass / (square * xp.sqrt(square)))[..., None], axis=1)

    return accelerations, (noise(1024, 3, dtype=float), abs(noise(1024, seed=1, dtype=float)))


@entry(HEADLINE)
def stencil(c: Any) -> Any:
    """Two steps of a five-point average."""

    def smooth(u: Any) -> Any:
        return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])

    return (lambda u: smooth(smooth(u))), (noise(1024, 1024, dtype=float),)


@entry(HEADLINE)
def logistic_grad(c: Any) -> Any:
    """The gradient of a small log posterior."""
    xp = c.xp

    def log_posterior(w: Any, x: Any, y: Any) -> Any:
        logits = x @ w
        return xp.sum(y * logits - xp.log1p(xp.exp(logits))) - 0.5 * xp.sum(w * w)

    data = noise(1000, 25, seed=1, dtype=float), (noise(1000, seed=2) > 0).astype(float)
    return c.grad(log_posterior), (noise(25, dtype=float, scale=0.2), *data)


@entry(HEADLINE)
def pendulum_grad(c: Any) -> Any:
    """The gradient through 5,000 steps of a tiny system."""
    xp, scan = c.xp, c.scan

    def energy(stiffness: Any, angle: Any, speed: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            speed = state[1] - 0.001 * (stiffness * xp.sin(state[0]) + 0.1 * state[1])
            return (state[0] + 0.001 * speed, speed), None

        (angle, speed), _ = scan(step, (angle, speed), None, length=5000)
        return xp.sum(angle * angle + speed * speed)

    return c.grad(energy), (np.linspace(1, 2, 16), noise(16, dtype=float), noise(16, seed=1, dtype=float))


@entry(HEADLINE)
def mlp_step(c: Any) -> Any:
    """One Adam step of a perceptron."""
    xp, gradient, p = c.xp, c.grad(Blocks(c.xp).perceptron_loss), layers(784, 512, 512, 10)

    def step(p: Any, mean: Any, square: Any, x: Any, labels: Any) -> Any:
        g = gradient(p, x, labels)
        mean = {name: 0.9 * mean[name] + 0.1 * g[name] for name in p}
        square = {name: 0.999 * square[name] + 0.001 * g[name] * g[name] for name in p}
        return {name: p[name] - 0.001 * mean[name] / (xp.sqrt(square[name]) + 1e-8) for name in p}, mean, square

    moments = {name: 0.1 * w for name, w in p.items()}, {name: w * w + 1 for name, w in p.items()}
    return step, (p, *moments, noise(128, 784), one_hot(128, 10))


@entry(HEADLINE)
def per_example_grad_norms(c: Any) -> Any:
    """`vmap` of `grad`."""
    xp, gradient = c.xp, c.grad(Blocks(c.xp).perceptron_loss)
    norms = c.vmap(lambda *args: xp.sqrt(sum(xp.sum(g * g) for g in gradient(*args).values())), (None, 0, 0))
    return norms, (layers(64, 128, 128, 10), noise(256, 64), one_hot(256, 10))


@entry(HEADLINE)
def transformer_grad(c: Any) -> Any:
    """The gradient of one transformer block."""
    xp, blocks, (batch, length, width, heads) = c.xp, Blocks(c.xp), (8, 128, 256, 8)

    def loss(p: Any, x: Any, mask: Any) -> Any:
        normed = blocks.layer_norm(x, p["gain1"], p["bias1"])
        q, k, v = (xp.swapaxes((normed @ p[name]).reshape(batch, length, heads, -1), 1, 2) for name in "qkv")
        mixed = blocks.softmax(q @ xp.swapaxes(k, 2, 3) * (width // heads) ** -0.5 + mask) @ v
        x = x + xp.swapaxes(mixed, 1, 2).reshape(batch, length, width) @ p["o"]
        x = x + blocks.gelu(blocks.layer_norm(x, p["gain2"], p["bias2"]) @ p["up"]) @ p["down"]
        return xp.mean(x * x)

    matrices = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    p = {name: noise(*shape, seed=n, scale=shape[0] ** -0.5) for n, (name, shape) in enumerate(matrices.items())}
    p |= {name: noise(width, seed=n) for n, name in enumerate(["gain1", "bias1", "gain2", "bias2"], len(p))}
    return c.grad(loss), (p, noise(batch, length, width), np.triu(np.full((length, length), -1e9, np.float32), 1))


@entry(HEADLINE)
def matmul(c: Any) -> Any:
    """One large product."""
    return (lambda a, b: a @ b), (noise(1024, 1024), noise(1024, 1024, seed=1))


@entry(AWKWARD)
def mixture_grad(c: Any) -> Any:
    """A likelihood over broadcast differences."""
    xp, blocks = c.xp, Blocks(c.xp)

    def likelihood(p: Any, x: Any) -> Any:
        z = (x[:, None] - p["mean"]) * xp.exp(-p["log_scale"])
        return xp.sum(blocks.log_sum_exp(-0.5 * xp.sum(z * z, axis=-1) - xp.sum(p["log_scale"], axis=-1)))

    p = {"mean": noise(19, 7, dtype=float), "log_scale": noise(19, 7, seed=1, dtype=float, scale=0.1)}
    return c.grad(likelihood), (p, noise(10_007, 7, seed=2, dtype=float))


@entry(AWKWARD)
def pair_potential_grad(c: Any) -> Any:
    """The forces of a Lennard-Jones energy."""
    xp = c.xp

    def energy(position: Any) -> Any:
        offset = position[:, None] - position[None]
        inverse = 1 / (xp.sum(offset * offset, axis=-1) + 0.5)
        sixth = inverse * inverse * inverse
        return xp.sum(sixth * sixth - sixth)

    return c.grad(energy), (noise(777, 3, dtype=float, scale=4),)


@entry(AWKWARD)
def column_scores(c: Any) -> Any:
    """Column reductions."""
    xp = c.xp

    def standardize(x: Any) -> Any:
        centred = x - xp.mean(x, axis=0)
        return centred / xp.sqrt(xp.mean(centred * centred, axis=0))

    return standardize, (noise(20_011, 93),)


@entry(AWKWARD)
def wide_loss_grad(c: Any) -> Any:
    """A loss over wide rows."""
    return c.grad(Blocks(c.xp).cross_entropy), (noise(61, 30_011), one_hot(61, 30_011))


@entry(AWKWARD)
def recurrent_grad(c: Any) -> Any:
    """A small recurrent net in a `scan`."""
    xp, scan = c.xp, c.scan

    def loss(p: Any, state: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            h = xp.tanh(h @ p["h"] + x @ p["x"])
            return h, xp.sum(h * h)

        return xp.sum(scan(step, state, xs)[1])

    return c.grad(loss), (
        {"h": noise(50, 50, scale=0.1), "x": noise(13, 50, scale=0.1)},
        noise(11, 50),
        noise(201, 11, 13),
    )


@entry(AWKWARD)
def gated_block_grad(c: Any) -> Any:
    """A gated feed-forward block."""
    xp = c.xp

    def loss(p: Any, x: Any) -> Any:
        gate = x @ p["gate"]
        y = (gate / (1 + xp.exp(-gate)) * (x @ p["up"])) @ p["down"]
        return xp.mean(y * y)

    shapes = {"gate": (200, 533), "up": (200, 533), "down": (533, 200)}
    return c.grad(loss), (
        {name: noise(*s, seed=n, scale=0.05) for n, (name, s) in enumerate(shapes.items())},
        noise(301, 200),
    )


@entry(AWKWARD)
def periodic_diffusion(c: Any) -> Any:
    """A stencil that is written with `roll`."""
    xp = c.xp

    def step(u: Any) -> Any:
        around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
        return u + 0.1 * (around - 4 * u) + 0.01 * u * (1 - u * u)

    return (lambda u: step(step(u))), (noise(719, 723, dtype=float),)


@entry(AWKWARD)
def image_filter(c: Any) -> Any:
    """A convolution that is written with slices."""

    def correlate(x: Any, w: Any) -> Any:
        return sum(x[:, i : i + 297, j : j + 451] * w[i, j] for i in range(5) for j in range(5))

    return correlate, (noise(3, 301, 455), noise(5, 5, seed=1))


@entry(AWKWARD)
def symmetrize(c: Any) -> Any:
    """A transpose."""
    return (lambda a: 0.5 * (a + a.T)), (noise(1203, 1203),)


@entry(AWKWARD)
def attention(c: Any) -> Any:
    """Batched products around a softmax."""
    xp, blocks = c.xp, Blocks(c.xp)
    return (lambda q, k, v: blocks.softmax(q @ xp.swapaxes(k, 2, 3) * 0.15) @ v), tuple(
        noise(3, 5, 259, 44, seed=n) for n in range(3)
    )
