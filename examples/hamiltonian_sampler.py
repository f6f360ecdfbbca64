"""Hamiltonian Monte Carlo for a robust regression, whose posterior is written with `scipy.stats`."""

import time

import numpy as np
import scipy.optimize
from scipy import stats

import fusetrace as ft

data = np.random.default_rng(0)
X = np.column_stack([np.ones(200), data.normal(size=200)])
Y = X @ [1.0, -2.0] + 0.5 * data.standard_t(4, 200)
STEP, LEAPS = 0.02, 10


def log_posterior(q):
    """Of the two weights, and of the logarithm of the noise."""
    prior = stats.norm.logpdf(q[:2], 0, 5).sum() + stats.gamma.logpdf(np.exp(q[2]), 2) + q[2]
    return prior + stats.t.logpdf(Y, 4, X @ q[:2], np.exp(q[2])).sum()


def differences(q):
    """The gradient, as a program without autodiff would get it."""
    return np.array([log_posterior(q + h) - log_posterior(q - h) for h in 1e-6 * np.eye(3)]) / 2e-6


@ft.jit
def sample(q, rng, count, gradient):
    """A chain of `count` points."""
    chain = []
    for _ in range(count):
        start = rng.normal(size=3)
        proposal, momentum, force = q, start, gradient(q)
        for _ in range(LEAPS):
            proposal = proposal + STEP * (momentum + STEP / 2 * force)
            force, before = gradient(proposal), force
            momentum = momentum + STEP / 2 * (before + force)
        gain = log_posterior(proposal) - log_posterior(q) + (start @ start - momentum @ momentum) / 2
        if np.log(rng.random()) < gain:
            q = proposal
        chain.append(q)
    return np.array(chain)


def timed(function, count, gradient):
    """The chain from a fixed seed, and the seconds for each point."""
    began = time.perf_counter()
    return function(peak.x, np.random.default_rng(1), count, gradient), (time.perf_counter() - began) / count


peak = scipy.optimize.minimize(lambda q: -log_posterior(q), np.zeros(3))
gradient = ft.grad(log_posterior)
timed(sample, 5000, gradient)  # which compiles it
chain, compiled = timed(sample, 5000, gradient)
first_points, plain = timed(sample.__wrapped__, 20, differences)

np.testing.assert_allclose(chain[:20], first_points, atol=1e-5)  # NumPy's own numbers give the same chain
np.testing.assert_allclose(chain.mean(0), peak.x, atol=0.02)
print(f"mean {chain.mean(0).round(3)}, standard deviation {chain.std(0).round(3)}")
print(f"{plain / compiled:.0f}x as fast as NumPy and SciPy with a gradient by differences")
