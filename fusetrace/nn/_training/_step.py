"""One step of training as one function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fusetrace.nn._module import Module
from fusetrace.nn._training._data import Batch
from fusetrace.nn._training._learner import Learner, Objective, compiled, descend, gradients_of
from fusetrace.nn._training._ranks import join

if TYPE_CHECKING:
    from fusetrace.optim import Optimizer


def train_step(
    model: Module,
    optimizer: "Optimizer",
    loss: Callable[..., Any],
    clip_grad_norm: float | None = None,
    compile: bool = True,
) -> Callable[..., Any]:
    """A function of a batch that takes one step on `loss(model, *batch)`, and returns what the loss did.

    Forward, backward, clipping and the update are one jitted function, which works in place.

    >>> from fusetrace import nn, optim
    >>> model = nn.Module()
    >>> model.w = np.zeros(1)
    >>> step = train_step(model, optim.SGD(lr=0.25), lambda model, y: ((model.w - y) ** 2).mean())
    >>> [float(step(np.array([4.0]))) for _ in range(3)]
    [16.0, 4.0, 1.0]

    Under `mpiexec`, every rank passes the whole batch and works on its share.
    """
    objective = Objective(model, optimizer, loss, clip_grad_norm)
    objective.check()
    if join().size > 1:
        return _parallel_step(objective, compile)

    def step(*args: Any, **kwargs: Any) -> Any:
        value, gradients = gradients_of(objective, args, kwargs)
        descend(objective, gradients)
        return value

    return compiled(step, loss, compile)


def _parallel_step(objective: Objective, compile: bool) -> Callable[..., Any]:
    learner = Learner(objective, {}, compile)
    learner.ranks.follow_first(objective.model)

    def step(*args: Any, **kwargs: Any) -> Any:
        scores = learner.accumulate(Batch(args, kwargs)).scores
        learner.apply()
        loss = np.float64(scores.pop("loss"))
        return (loss, scores) if scores else loss

    if compile:
        step.cache_info = learner.measure.cache_info  # type: ignore[attr-defined]
    return step
