"""Float sums are about as accurate as pairwise summation, and do not depend on the threads."""

import numpy as np
import pytest
from oracle import normal

import fusetrace as ft


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((10**7,), 0),
        ((10**6, 2), 0),
        ((200_000, 19), 0),
        ((3, 10**6), 1),
        ((999, 1001), None),
        ((30, 31, 29, 40), (0, 1, 2)),
        ((5000, 9), None),
    ],
)
def test_accuracy(shape, axis, every_width):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(ft.jit(lambda x: x[..., ::-1].sum(axis))(x), x.sum(axis, np.float64), rtol=1e-6)


def test_the_number_of_threads_never_shows():
    f = ft.jit(lambda x: (x.sum(), np.exp(x).sum(0), x.T @ x, x.var(1), x[0] @ x.T))
    x, results = normal(1500, 333, dtype=np.float32), set()
    for threads in (1, 3, 7, 2):
        ft.set_num_threads(threads)
        results.add(b"".join(result.tobytes() for result in f(x)))
    assert len(results) == 1
