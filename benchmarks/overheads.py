"""What surrounds the kernels: imports, calls with trees, threads and memory."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from contestants import contestant, seconds, typical_seconds
from programs import HEADLINE, Blocks, noise

import fusetrace as ft

OURS, JAX = contestant("fusetrace"), contestant("jax")
_BUSY = """
import sys, time
from contestants import *
f, args = HEADLINE["nbody"](c := contestant("fusetrace"))
(f := c.jit(f))(*args)
print(flush=True), sys.stdin.readline()
print(seconds(lambda: f(*args), 1500))
"""


def call(name: str) -> Callable[[], object]:
    """A compiled program with its arguments."""
    function, args = HEADLINE[name](OURS)
    (compiled := ft.jit(function))(*args)
    return lambda: compiled(*args)


def import_seconds(module: str) -> float:
    """In a new process, with NumPy's own import included."""
    script = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as installed, each has its bytecode
    return min(float(subprocess.check_output([sys.executable, "-c", script], env=environment)) for _ in range(5))


def tree_call() -> float:
    """Our time over JAX's, for a dict of 25 dicts of two arrays."""
    tree = {f"layer{n}": {"w": noise(8), "b": noise(8)} for n in range(25)}
    ours, theirs = (c.jit(lambda tree: sum(p["w"] * p["b"] for p in tree.values())) for c in (OURS, JAX))
    their_tree = jax.tree.map(JAX.put, tree)
    ours(tree), theirs(their_tree)
    return typical_seconds(lambda: ours(tree)) / typical_seconds(lambda: theirs(their_tree).block_until_ready())


def thread_gain(name: str) -> float:
    """The time on one thread over that on two."""
    run, best = call(name), {1: np.inf, 2: np.inf}
    for threads in (1, 2) * 3:
        ft.set_num_threads(threads)
        best[threads] = min(best[threads], typical_seconds(run))
    return best[1] / best[2]


def idle_share() -> float:
    """The part of a core that the pool uses in the second after a call."""
    call("gelu")()
    before = time.process_time()
    time.sleep(1)
    return time.process_time() - before


def busy_seconds(count: int) -> float:
    """The time of a call, with `count` processes making calls at once."""
    options = {"cwd": Path(__file__).parent, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", _BUSY], **options) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return float(np.mean([float(process.communicate()[0]) for process in processes]))


def planned_memory() -> tuple[int, int]:
    """Ours and JAX's, for transformer_grad, besides its arguments and results."""
    (ours, args), (theirs, _) = (HEADLINE["transformer_grad"](c) for c in (OURS, JAX))
    return ft.lower(ours, *args).peak_bytes, jax.jit(theirs).lower(*args).compile().memory_analysis().temp_size_in_bytes


def growth() -> tuple[float, float]:
    """How time and planned memory grow for the gradient of a perceptron when the batch is ten times as large."""
    gradient = ft.jit(ft.grad(lambda w, x: np.tanh(np.tanh(x @ w) @ w).sum()))
    w, (small, large) = noise(256, 256), (noise(rows, 256) for rows in (2000, 20_000))
    gradient(w, small), gradient(w, large)
    time_ratio = min(seconds(lambda: gradient(w, large)) for _ in range(9)) / min(
        seconds(lambda: gradient(w, small)) for _ in range(9)
    )
    return time_ratio, ft.lower(gradient, w, large).peak_bytes / ft.lower(gradient, w, small).peak_bytes


def shapeless_cost(function: Callable[..., object], *args: object) -> float:
    """The time of code that was compiled for any sizes over that of code for these."""
    fixed, varying = ft.jit(function), ft.jit(function, shapeless=True)
    fixed(*args), varying(*args)
    return float(np.median([seconds(lambda: varying(*args), 5) / seconds(lambda: fixed(*args), 5) for _ in range(41)]))


def shapeless_costs() -> dict[str, float]:
    """For softmax and the perceptron, at their sizes in the race and at others."""
    (softmax, rows), (step, state) = (HEADLINE[name](OURS) for name in ("softmax", "mlp_step"))
    (p, *_, x, labels), loss = state, Blocks(np).perceptron_loss
    return {
        "softmax, 2048 x 1024": shapeless_cost(softmax, *rows),
        "softmax, 5000 x 100": shapeless_cost(softmax, noise(5000, 100)),
        "softmax, 50000 x 10": shapeless_cost(softmax, noise(50_000, 10)),
        "mlp_step, every size varying": shapeless_cost(step, *state),
        "its loss, every size varying": shapeless_cost(loss, p, x, labels),
        "its loss, the batch varying": shapeless_cost(lambda *batch: loss(p, *batch), x, labels),
        "its loss, the batch varying and 1": shapeless_cost(lambda *batch: loss(p, *batch), x[:1], labels[:1]),
    }


if __name__ == "__main__":
    ours, theirs, numpy = map(import_seconds, ("fusetrace", "jax", "numpy"))
    gains = [f"{name} {thread_gain(name):.2f}x" for name in ("nbody", "black_scholes_greeks", "matmul")]
    rows = {
        "`import fusetrace`": f"{ours * 1e3:.0f} ms (NumPy's: {numpy * 1e3:.0f}), {ours / theirs:.2f} of `import jax`",
        "a call with a tree of 50 arrays": f"{tree_call():.2f} of JAX's time",
        "two threads over one": ", ".join(gains),
        "an idle pool": f"{idle_share():.2%} of a core",
        "a call while a second process makes calls too": f"{busy_seconds(2) / busy_seconds(1):.2f}x as long",
        "planned memory of transformer_grad": "{:.1f} MB; JAX's is {:.1f} MB".format(*np.divide(planned_memory(), 1e6)),
        "ten times the batch": "{:.1f}x the time, {:.1f}x the memory".format(*growth()),
    }
    print("| Measure | Result |\n|---|---|", *[f"| {name} | {text} |" for name, text in rows.items()], sep="\n")
    costs = [f"| {name} | {cost:.2f}x |" for name, cost in shapeless_costs().items()]
    print("\n| Program | Time with varying sizes |\n|---|--:|", *costs, sep="\n")
