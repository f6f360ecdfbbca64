"""Learning rates as functions of the step. They are partials, so that they pickle and a trace sees into them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.optim._checks import number
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.sources import user_source

Schedule = Callable[[Any], Any]


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """A straight line from `init` to `end` over so many `steps`, and then `end`.

    >>> float(linear_schedule(0, 1, 4)(3))
    0.75
    """
    return partial(_linear, number("init", init), number("end", end), number("steps", steps, least=1))


def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `init` to `end` over `decay_steps`, and then `end`."""
    return partial(_cosine, number("init", init), number("end", end), number("decay_steps", decay_steps, least=1))


def step_decay(init: float, decay_rate: float, step_size: int) -> Schedule:
    """`init`, multiplied by `decay_rate` after every `step_size` steps."""
    size = number("step_size", step_size, least=1)
    return partial(_stepped, number("init", init), number("decay_rate", decay_rate), size)


def exponential_decay(init: float, decay_rate: float) -> Schedule:
    """`init`, multiplied by `decay_rate` after every step."""
    return step_decay(init, decay_rate, 1)


def join_schedules(schedules: Sequence[Schedule | float], boundaries: Sequence[int]) -> Schedule:
    """Each schedule or constant in turn. The next takes over at each boundary, and counts its steps from there.

    >>> warm_up = join_schedules([linear_schedule(0, 1, 2), exponential_decay(1, 0.5)], [2])
    >>> [float(warm_up(step)) for step in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    if not (np.iterable(schedules) and np.iterable(boundaries)):
        raise InvalidTypeError("join_schedules takes a list of schedules and a list of steps", user_source())
    parts = tuple(x if callable(x) else number("a constant rate", x) for x in schedules)
    steps = tuple(boundaries)
    if len(parts) != len(steps) + 1:
        message = f"there must be one more schedule than boundaries, not {len(parts)} and {len(steps)}"
        raise InvalidValueError(message, user_source())
    for earlier, boundary in zip((0, *steps), steps):
        number("the next boundary", boundary, least=earlier, below=math.inf)
    return partial(_joined, parts, steps)


def _linear(init: float, end: float, steps: float, step: Any) -> Any:
    done = np.minimum(step / steps, 1)
    return init * (1 - done) + end * done


def _cosine(init: float, end: float, steps: float, step: Any) -> Any:
    return end + (init - end) * (1 + np.cos(math.pi * np.minimum(step / steps, 1))) / 2


def _stepped(init: float, rate: float, size: float, step: Any) -> Any:
    return init * rate ** np.floor(step / size)


def _joined(parts: Sequence[Schedule | float], boundaries: Sequence[int], step: Any) -> Any:
    rate: Any = 0.0
    for part, start in zip(parts, (0, *boundaries)):
        rate = np.where(step >= start, converted(part)(np.maximum(step - start, 0)) if callable(part) else part, rate)
    return rate[()]
