"""Fine-tunes the top of distilgpt2 on a short text, with frozen lower layers and checkpointed blocks.

    pip install '.[examples]'
    python examples/finetune_gpt2.py

The first run downloads 350 MB from Hugging Face.
"""

import argparse
import hashlib
from typing import Any

import gpt2
import numpy as np

import fusetrace as ft
from fusetrace import nn, optim

Array = np.ndarray[Any, Any]
TEXT = (
    "The keeper of the lighthouse at Marrow Point kept bees on the roof. Each morning she wound the lamp, counted "
    "the ships, and wrote the weather in a green book. When fog came in from the east, the bees stayed home, and "
    "she rang the bell twice a minute until it lifted. The sailors paid her in oranges, and she paid them in honey."
)


class Dense(nn.Module):
    """A linear layer in GPT-2's layout, which is the transpose of nn.Linear's."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight, self.bias = nn.param((inputs, outputs), init=0), nn.param(outputs, init=0)

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


class Block(nn.Module):
    """Causal self-attention, then a feed-forward network."""

    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = {"c_attn": Dense(width, 3 * width), "c_proj": Dense(width, width)}
        self.mlp = {"c_fc": Dense(width, 4 * width), "c_proj": Dense(4 * width, width)}

    def __call__(self, x: Array) -> Array:
        batch, length, _ = x.shape
        parts = np.split(self.attn["c_attn"](self.ln_1(x)), 3, axis=-1)
        q, k, v = (part.reshape(batch, length, self.heads, -1).swapaxes(1, 2) for part in parts)
        scores = np.where(np.tri(length, dtype=bool), q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5, -np.inf)
        x = x + self.attn["c_proj"]((nn.softmax(scores, -1) @ v).swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp["c_proj"](gpt2.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nn.Module):
    """GPT-2, under the names of its published weights."""

    def __init__(self, weights: gpt2.Weights, layers: int, heads: int) -> None:
        (words, width), positions = weights["wte.weight"].shape, len(weights["wpe.weight"])
        self.wte, self.wpe = nn.Embedding(words, width), nn.Embedding(positions, width)
        self.h = [ft.checkpoint(Block(width, heads)) for _ in range(layers)]
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = {"weight": self.wte.weight}  # tied: one array in two places
        self.update({path: weights[path] for path in self.parameter_paths()})

    def __call__(self, ids: Array) -> Array:
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        for block in self.h:
            x = block(x)
        return self.ln_f(x) @ self.lm_head["weight"].T


def loss(model: GPT2, ids: Array) -> Array:
    """The cross-entropy of each next token."""
    logits = model(ids[:, :-1])
    return nn.losses.cross_entropy(logits.reshape(-1, logits.shape[-1]), ids[:, 1:].reshape(-1))


def digests(model: nn.Module) -> dict[str, bytes]:
    """A hash of each parameter, which takes less memory than a copy."""
    parameters = model.parameters()
    return {path: hashlib.sha256(x).digest() for path, x in zip(ft.tree.paths(parameters), ft.tree.leaves(parameters))}


def finetune(model: GPT2, ids: Array, blocks: int, steps: int, lr: float) -> list[float]:
    """Train the top `blocks` and the last norm, check that nothing else changed, and return the losses."""
    top = (*(f"h.{n}." for n in range(len(model.h) - blocks, len(model.h))), "ln_f.")
    model.freeze_paths(lambda path: not path.startswith(top))
    print(f"Training {model.trainable_parameter_count():,} of {model.parameter_count():,} parameters.")

    before, losses = digests(model), []
    step = model.train_step(optim.AdamW(lr=lr), loss, clip_grad_norm=1.0)
    for n in range(steps):
        losses.append(float(step(ids)))
        print(f"step {n + 1}: loss {losses[-1]:.3f}")

    changed = {path for path, digest in digests(model).items() if digest != before[path]}
    if changed != {path for path in before if path.startswith(top)}:
        raise SystemExit(f"The wrong parameters changed: {sorted(changed)}")
    if not losses[-1] < losses[0]:
        raise SystemExit("The loss did not fall.")
    print(f"The loss fell, and the {len(before) - len(changed)} frozen arrays are as they were, bit for bit.")
    return losses


def main() -> None:
    """Load the model, check it against the plain NumPy one, and fine-tune it."""
    parser = argparse.ArgumentParser(description="Fine-tune the top blocks of distilgpt2.")
    parser.add_argument("--blocks", type=int, default=2, choices=range(7), help="how many to train")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()

    weights, config, tokenizer = gpt2.load()
    sizes, ids = (config["n_layer"], config["n_head"]), np.array([tokenizer.encode(TEXT).ids])
    model = GPT2(weights, *sizes)
    np.testing.assert_allclose(model(ids)[0], gpt2.forward.__wrapped__(weights, ids[0], *sizes), atol=2e-3)
    del weights
    finetune(model, ids, options.blocks, options.steps, lr=2e-4)


if __name__ == "__main__":
    main()
