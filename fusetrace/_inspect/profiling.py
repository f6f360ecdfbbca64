"""`profile`: where the time of one compiled call goes."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fusetrace._inspect.lowered import Lowered, lowered_call, save_text
from fusetrace._io.progress import showing_progress
from fusetrace._jit.jitted import device_of
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.types import Array
from fusetrace.ir.varying import sizes_in_call
from fusetrace.tracer.results import Traced
from fusetrace.tracer.sources import user_source

if TYPE_CHECKING:
    from fusetrace._inspect.timings import Timings

_ENOUGH_SECONDS = 0.3  # of calls after the first
_MOST_SECONDS = 3.0  # with the first, so that a long call runs only once
_MOST_CALLS = 100
_ROWS = 15


class Profile:
    """What `profile` returns. `str()` is `summary()`, and a notebook shows the page."""

    def __init__(self, lowered: Lowered, timings: "Timings", seconds: float) -> None:
        self._lowered, self._timings, self._seconds = lowered, timings, seconds

    @property
    def seconds(self) -> float:
        """The median time of a call."""
        return self._seconds

    def summary(self, rows: int | None = _ROWS) -> str:
        """The time by group and by source line, the slowest first. Each table has up to `rows` rows, or all."""
        return self._timings.text(self._seconds, rows)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page of `Lowered.save_html`, with the time of each group and line."""
        save_text(path, self._lowered._page(self._timings))

    def _repr_html_(self) -> str:
        from fusetrace._inspect.page import framed

        return framed(self._lowered._page(self._timings))

    def __repr__(self) -> str:
        return self.summary()


def profile(fun: Callable[..., object], /, *args: object, **kwargs: object) -> Profile:
    """Compile `fun(*args, **kwargs)`, and time each of its kernels. `fun` may be jitted or not; no array changes.

    >>> print(profile(lambda x: np.exp(x).sum(), np.ones(100_000)))  # doctest: +ELLIPSIS
    <lambda>: ... a call, of which ... launch...

    The call runs several times, on copies of what it writes, and each time is the median.
    """
    if device_of(fun) == "cuda":
        raise InvalidValueError("profile times code on the CPU. For a GPU, use NVIDIA's nsys.", user_source())
    from fusetrace._inspect.timings import Timings

    lowered, traced = lowered_call(fun, args, kwargs, is_timed=True)
    seconds, launches = _measure(traced, lowered)
    sizes = sizes_in_call(traced.graph, [np.asarray(leaf.obj) for leaf in traced.leaves])
    return Profile(lowered, Timings(lowered._stages.program, lowered._groups, launches, sizes), seconds)


def _measure(traced: Traced, lowered: Lowered) -> tuple[float, Array]:
    """The median seconds of a call, and for each launch, its median nanoseconds and number of runs."""
    from fusetrace._jit.plans import mapping_of
    from fusetrace.runtime.calls import CallPlan
    from fusetrace.runtime.executable import Executable

    with showing_progress(traced.graph.name):
        executable = Executable(lowered._optimized, traced.written, lowered._stages)
    run = CallPlan(executable, mapping_of(traced)).run
    calls: list[float] = []
    launches: list[Array] = []
    while len(calls) < _MOST_CALLS and sum(calls[1:]) < _ENOUGH_SECONDS and sum(calls) < _MOST_SECONDS:
        leaves = [np.array(x.obj, order="C") if n in traced.written else x.obj for n, x in enumerate(traced.leaves)]
        executable.times[...] = 0
        start = time.perf_counter()
        results = run(*leaves)
        calls.append(time.perf_counter() - start)
        launches.append(executable.times.copy())
        executable.collect(results)
    first = min(1, len(calls) - 1)  # the first call finds cold caches and fresh pages
    return float(np.median(calls[first:])), np.median(launches[first:], 0)
