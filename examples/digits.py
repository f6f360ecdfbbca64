"""Trains a small CNN on scikit-learn's handwritten digits, and compiles it to a C library for any batch size.

pip install '.[examples]'
python examples/digits.py
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusetrace as ft
from fusetrace import nn, optim

Array = np.ndarray[Any, Any]


def network() -> nn.Module:
    """From images of 1 by 8 by 8 to the logits of ten classes."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 4 * 4, 10)),
    )


def loss(model: nn.Module, images: Array, labels: Array) -> tuple[Array, dict[str, Array]]:
    """Cross-entropy, with the accuracy of the same logits."""
    logits = model(images)
    return nn.losses.cross_entropy(logits, labels), {"accuracy": (logits.argmax(-1) == labels).mean()}


def main() -> None:
    """Train, score the held-out images once, and check the library against the model."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, held_x, y, held_y = train_test_split(images, digits.target, stratify=digits.target, random_state=0)

    ft.random.seed(0)
    model = network()
    trainer = model.trainer(optim.AdamW(lr=3e-3), loss)
    trainer.fit(nn.batches(x, y, batch_size=32, drop_last=True), epochs=12)
    accuracy = trainer.evaluate([(held_x, held_y)])["accuracy"]
    if trainer.rank:
        return
    print(f"{accuracy:.2%} of {len(held_y)} held-out digits are right.")
    if accuracy < 0.97:
        raise SystemExit("That is under 97%.")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libdigits.so")
        ft.compile_library(path, model.eval(), ft.Spec(("batch", 1, 8, 8), np.float32), name="digits")
        library = ft.load_library(path)
        for size in (1, 7, len(held_x)):
            (logits,) = library(held_x[:size])
            np.testing.assert_allclose(logits, model(held_x[:size]), rtol=1e-4, atol=1e-4)
        print(f"A library of {path.stat().st_size // 1024} KiB gives the same logits for 1, 7 and {size} images.")


if __name__ == "__main__":
    main()
