"""Times the programs on an NVIDIA GPU beside JAX, with their arrays already there: `gpu.py [PROGRAM...]`."""

import os
import sys
import tempfile
from statistics import geometric_mean
from typing import Any

import numpy as np
from contestants import PROGRAMS, contestant, leaves, seconds, typical_seconds
from programs import HEADLINE

import fusetrace as ft


def row(name: str) -> tuple[str, float]:
    """A line of the table, and our speed-up. Each call is waited for."""
    import jax

    (ours, args), (theirs, _) = (PROGRAMS[name](contestant(library)) for library in ("fusetrace", "jax"))
    ours, theirs, our_args, their_args = (
        ft.jit(ours, device="cuda"),
        jax.jit(theirs),
        ft.device_put(args),
        jax.device_put(args),
    )

    def our_call() -> Any:
        first = result = ours(*our_args)
        while not isinstance(first, ft.DeviceArray):
            first = next(iter(first.values() if isinstance(first, dict) else first))
        first.block_until_ready()  # which waits for all that is queued
        return result

    calls = our_call, lambda: jax.block_until_ready(theirs(*their_args))
    firsts = [seconds(call) for call in calls]
    for got, want in zip(*[map(np.asarray, leaves(call())) for call in calls], strict=True):
        if not np.linalg.norm(got - want) <= 5e-3 * np.linalg.norm(want):
            raise SystemExit(f"{name} differs from JAX")
    times = np.min([[typical_seconds(call) for call in calls] for _ in range(3)], 0)
    cells = [*[f"{t * 1e6:,.0f}" for t in times], f"{times[1] / times[0]:.2f}x", *[f"{t:.2f}" for t in firsts]]
    return f"| {name} | {' | '.join(cells)} |", times[1] / times[0]


if __name__ == "__main__":
    # JAX would otherwise round the factors of a float32 product to 10 bits, and take most of the memory.
    os.environ |= {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    print("| Program | fusetrace | JAX | Speed-up | Our first call, s | JAX's, s |\n|---" + "|--:" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"FUSETRACE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        row("tiny_call")  # start-up is not one program's compile time
        gains = []
        for name in sys.argv[1:] or HEADLINE:
            line, gain = row(name)
            gains.append(gain)
            print(line, flush=True)
    print(f"\nGeometric mean: {geometric_mean(gains):.2f}x.")
