"""Times programs on one library, in this process: `contestants.py LIBRARY FOLDER PROGRAM...`."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.special
from algebra import ALGEBRA
from models import MODELS
from programs import AWKWARD, HEADLINE

PROGRAMS = HEADLINE | AWKWARD | MODELS | ALGEBRA


def our_layers() -> dict[str, Any]:
    """fusetrace's layers as functions."""
    from fusetrace import nn

    return {
        "conv": lambda x, w, *steps: nn.conv2d(x, w, None, *steps),
        "max_pool": lambda x, *sizes: nn.MaxPool2d(*sizes)(x),
        "relu": nn.relu,
    }


def jax_layers() -> dict[str, Any]:
    """JAX's."""
    from jax import lax, nn

    def max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
        sizes = (1, 1, size, size), (1, 1, stride, stride), [(0, 0)] * 2 + [(padding, padding)] * 2
        return lax.reduce_window(x, -np.inf, lax.max, *sizes)

    def conv(x: Any, w: Any, stride: int, padding: int) -> Any:
        return lax.conv_general_dilated(x, w, (stride, stride), [(padding, padding)] * 2)

    return {"conv": conv, "max_pool": max_pool, "relu": nn.relu}


def contestant(library: str) -> SimpleNamespace:
    """What the programs use of a library. One that lacks an attribute sits those programs out."""
    plain = {"xp": np, "erf": scipy.special.erf, "jit": lambda f: f, "put": lambda x: x, "wait": lambda x: x}
    if library == "fusetrace":
        import fusetrace as ft

        return SimpleNamespace(
            **plain | {"jit": ft.jit, "grad": ft.grad, "vmap": ft.vmap, "scan": ft.scan}, **our_layers()
        )
    if library == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        arrays = {"xp": jax.numpy, "erf": jax.scipy.special.erf, "put": jax.numpy.asarray}
        wait = lambda x: x.block_until_ready() if isinstance(x, jax.Array) else jax.block_until_ready(x)  # noqa: E731
        return SimpleNamespace(
            **arrays, jit=jax.jit, grad=jax.grad, vmap=jax.vmap, scan=jax.lax.scan, wait=wait, **jax_layers()
        )
    if library == "torch":
        import torch

        names = ("tanh", "exp", "log", "log1p", "sqrt", "sin", "sum", "mean", "swapaxes", "roll")
        xp = SimpleNamespace(**{name: getattr(torch, name) for name in names}, max=torch.amax)
        jit = functools.partial(torch.compile, fullgraph=True, dynamic=False)
        own = {"xp": xp, "erf": torch.erf, "jit": jit, "put": torch.from_numpy}
        own |= {
            "conv": lambda x, w, *steps: torch.conv2d(x, w, None, *steps),
            "max_pool": torch.max_pool2d,
            "relu": torch.relu,
        }
        return SimpleNamespace(**plain | own, grad=torch.func.grad, vmap=torch.func.vmap)
    return SimpleNamespace(**plain)


def leaves(tree: Any) -> list[Any]:
    """The arrays of a result, in an order that every library agrees on."""
    parts = [tree[key] for key in sorted(tree)] if isinstance(tree, dict) else tree
    return [leaf for part in parts for leaf in leaves(part)] if isinstance(tree, dict | tuple) else [tree]


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The mean time of a call."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def typical_seconds(call: Callable[[], object]) -> float:
    """The median of nine rounds of about 30 ms."""
    repeats = int(0.03 / seconds(call, 3)) + 1
    return statistics.median(seconds(call, repeats) for _ in range(9))


def measure(library: str, c: SimpleNamespace, name: str, folder: str) -> dict[str, float] | None:
    """The time of the first call and of later ones. The results go to `folder`, to be compared."""
    try:
        function, args = PROGRAMS[name](c)
    except AttributeError as error:
        if error.obj is not c:
            raise
        return None
    if library == "numba":
        from by_hand import KERNELS

        if (function := KERNELS.get(name)) is None:
            return None
    args = [{key: c.put(x) for key, x in arg.items()} if isinstance(arg, dict) else c.put(arg) for arg in args]
    compiled, wait, results = c.jit(function), c.wait, []
    first = seconds(lambda: results.extend(leaves(wait(compiled(*args)))))
    np.savez(f"{folder}/{library}-{name}.npz", *[x.detach() if library == "torch" else x for x in results])
    return {"first": first, "run": typical_seconds(lambda: wait(compiled(*args)))}


if __name__ == "__main__":
    library, folder, *names = sys.argv[1:]
    c = contestant(library)
    c.wait(c.jit(lambda x: -x)(c.put(np.ones(2))))  # a library's start-up is not one program's compile time
    print(json.dumps({name: row for name in names if (row := measure(library, c, name, folder))}))
