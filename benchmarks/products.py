"""Matrix products of many shapes, against the BLAS in NumPy. Prints its time over ours."""

import time

import numpy as np
from contestants import typical_seconds
from programs import noise

import fusetrace as ft

CASES = {
    "square, 1024": ((1024, 1024), (1024, 1024), lambda a, b: a @ b),
    "square, 128": ((128, 128), (128, 128), lambda a, b: a @ b),
    "odd, 517 x 391 x 773": ((517, 391), (391, 773), lambda a, b: a @ b),
    "tall, 20000 x 64 x 64": ((20_000, 64), (64, 64), lambda a, b: a @ b),
    "thin, 16 x 1024 x 2048": ((16, 1024), (1024, 2048), lambda a, b: a @ b),
    "deep, 64 x 20000 x 64": ((64, 20_000), (20_000, 64), lambda a, b: a @ b),
    "Gram, 37 x 100003 x 37": ((100_003, 37), (100_003, 37), lambda a, b: a.T @ b),
    "left transposed, 768": ((768, 768), (768, 768), lambda a, b: a.T @ b),
    "right transposed, 768": ((768, 768), (768, 768), lambda a, b: a @ b.T),
    "a.T @ a, 1400 x 1200": ((1400, 1200), (1,), lambda a, _: a.T @ a),
    "sliced, 700 of 1024": ((1024, 1024), (1024, 1024), lambda a, b: a[3:703, 5:705] @ b[100:800, :700]),
    "batch of 64, 96 x 48 x 96": ((64, 96, 48), (64, 48, 96), lambda a, b: a @ b),
    "matrix-vector, 2001 x 1003": ((2001, 1003), (1003,), lambda a, b: a @ b),
    "vector-matrix, 2001 x 1003": ((2001,), (2001, 1003), lambda a, b: a @ b),
    "(a @ v) @ a, 4000 x 5000": ((4000, 5000), (5000,), lambda a, v: (a @ v) @ a / len(a)),
    "a @ v + v @ a, 4000": ((4000, 4000), (4000,), lambda a, v: a @ v + v @ a),
}


def ratios(dtype: type) -> list[float]:
    """For each case. The two take turns, with a pause in which the other's threads stop spinning."""
    cases = [(f, ft.jit(f), noise(*a, dtype=dtype), noise(*b, seed=1, dtype=dtype)) for a, b, f in CASES.values()]
    best = np.full((2, len(cases)), np.inf)
    for side in (0, 1) * 4:
        time.sleep(0.3)
        for n, (*functions, a, b) in enumerate(cases):
            best[side, n] = min(best[side, n], typical_seconds(lambda f=functions[side], a=a, b=b: f(a, b)))
    for plain, compiled, a, b in cases:
        np.testing.assert_allclose(compiled(a, b), plain(a, b), atol=1e5 * np.finfo(dtype).eps)
    return list(best[0] / best[1])


if __name__ == "__main__":
    print("| Product | float32 | float64 |\n|---|--:|--:|")
    for name, single, double in zip(CASES, ratios(np.float32), ratios(np.float64)):
        print(f"| {name} | {single:.2f}x | {double:.2f}x |")
