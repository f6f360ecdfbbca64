"""`lower`: every stage of the compiler for one call, without running it."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from fusetrace._io.progress import showing_progress
from fusetrace._io.saving import replacing
from fusetrace._jit.jitted import device_of, trace
from fusetrace._jit.tracing import explaining_depth
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.forking import cached_property, postponing_forks
from fusetrace.ir.graph import Graph
from fusetrace.ir.passes.hooks import Dump, collecting_dumps
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.printer import format_graph
from fusetrace.tracer.results import Traced
from fusetrace.tracer.sources import recording_calls
from fusetrace.tracer.trace import Snapshot, Unrolled

if TYPE_CHECKING:
    from fusetrace._inspect.groups import GroupReport
    from fusetrace._inspect.timings import Timings
    from fusetrace.codegen.pipeline import Stages


class _Writable(Protocol):
    def write(self, data: Any, /) -> object: ...


class Lowered:
    """What `lower` returns. Each stage is worked out when it is first asked for. `str()` is the traced IR."""

    def __init__(
        self,
        graph: Graph,
        written: Sequence[int],
        device: str = "cpu",
        unrolled: Sequence[Unrolled] = (),
        snapshots: Sequence[Snapshot] = (),
    ) -> None:
        self._is_timed = False  # whether its program is for a profile
        self._dumps: list[Dump] = []  # of the passes that ran while tracing
        self._traced, self._written, self._device = graph, written, device
        self._unrolled, self._snapshots = unrolled, snapshots

    @cached_property
    def _optimized(self) -> Graph:
        with explaining_depth():
            return optimize(self._traced)

    @cached_property
    def _stages(self) -> "Stages":
        with showing_progress(self._traced.name):
            return self._stages_for(self._device)

    def _stages_for(self, device: str) -> "Stages":
        with postponing_forks:
            from fusetrace.codegen.pipeline import Stages  # which loads LLVM
            from fusetrace.codegen.target import CUDA

        return Stages(self._optimized, self._written, CUDA if device == "cuda" else None, self._is_timed)

    @cached_property
    def _groups(self) -> "list[GroupReport]":
        from fusetrace._inspect.groups import report_groups

        with showing_progress(self._traced.name):
            return report_groups(self._stages.program, self._traced)

    def dump(self, stage: str = "traced") -> str:
        """The program as text, at the stage "traced", "optimized", "loops", "llvm", "asm" or "ptx".

        "ptx" is the code for a GPU, and needs none. The others are for the device that the function is jitted for.
        """
        stages: dict[str, Callable[[], str]] = {
            "traced": lambda: format_graph(self._traced),
            "optimized": lambda: format_graph(self._optimized),
            "loops": lambda: self._stages.loops(),
            "llvm": lambda: self._stages.emitted.text,
            "asm": lambda: self._stages.assembly(),
            "ptx": lambda: self._stages_for("cuda").assembly(),
        }
        if stage not in stages:
            raise InvalidValueError(f"unknown stage {stage!r}: the stages are {', '.join(map(repr, stages))}")
        return stages[stage]()

    @property
    def num_kernels(self) -> int:
        """How many groups of fused operations the program has. Each runs as one or more launches."""
        return len(self._stages.program.groups)

    @property
    def peak_bytes(self) -> int:
        """The memory that the program plans for besides its arguments and results, on one thread.

        A size that varies counts as 1024.
        """
        from fusetrace.codegen.loop_ir.costs import estimate

        program = self._stages.program
        return estimate(program.arena_bytes) + max(map(estimate, program.scratch_needs))

    def summary(self) -> str:
        """For each group: its operations, their source lines, the bytes it moves and why fusion stopped there.

        Groups that repeat, as in the layers of a model, are listed once. Before them come the values that
        later calls would not read again, and the loops that were unrolled.

        >>> print(lower(lambda x: np.exp(x).sum(axis=1), np.ones((1024, 512))).summary())  # doctest: +ELLIPSIS
        <lambda>: 1 group, 1 launch, no temporaries
        <BLANKLINE>
        G1
          operations  exp, reduce(add)
          source      ...
          arrays      x
          moves       4 MiB read, 8 KiB written
          launches    kernel0
          fusion      a new group because it is the first in the program
        """
        from fusetrace._inspect.summary import format_summary

        groups = self._groups
        return format_summary(self._stages.program, groups, self._unrolled, self._snapshots)

    def to_dot(self, stage: str = "traced") -> str:
        """The graph in Graphviz's DOT language, with each loop, branch and custom call as a cluster.

        The stage is "traced", or "optimized", where each operation has the colour of its group.
        """
        from fusetrace._inspect.dot import format_dot

        if stage == "traced":
            return format_dot(self._traced, self._written, {})
        if stage != "optimized":
            raise InvalidValueError(f"cannot draw the stage {stage!r}: the graphs are 'traced' and 'optimized'")
        from fusetrace._inspect.groups import groups_by_op

        return format_dot(self._stages.improved, self._written, groups_by_op(self._groups))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page that links the source, the IR, the groups and their memory.

        The page quotes the source lines that were traced, and a few around them.
        """
        save_text(path, self._page())

    def _page(self, timings: "Timings | None" = None) -> str:
        from fusetrace._inspect.page import format_page

        groups, stages = self._groups, self._stages
        passes = [*self._dumps, *self._later_dumps]
        return format_page(self._traced, stages.improved, stages.program, groups, self._unrolled, passes, timings)

    @cached_property
    def _later_dumps(self) -> list[Dump]:
        """Those of the passes after tracing, which run again so that the other views need not keep them."""
        with showing_progress(self._traced.name), collecting_dumps() as dumps:
            program = Lowered(self._traced, self._written, self._device)._stages.program
        return [*dumps, Dump(program.name, "arena.loops", self._stages.loops)]

    def _repr_html_(self) -> str:
        from fusetrace._inspect.page import framed

        return framed(self._page())

    def __str__(self) -> str:
        return self.dump()


def lower(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Lowered:
    """Trace `fun(*args, **kwargs)` in order to look at it. `fun` may be jitted or not; no array changes.

    >>> import numpy as np
    >>> lower(lambda x: np.exp(x - x.max()).sum(), np.ones(100_000)).num_kernels
    2
    """
    return lowered_call(fun, args, kwargs)[0]


def lowered_call(
    fun: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], is_timed: bool = False
) -> tuple[Lowered, Traced]:
    """What `lower` returns, and the trace behind it."""
    with recording_calls(), collecting_dumps() as dumps:
        traced = trace(fun, args, kwargs)
    lowered = Lowered(traced.graph, traced.written, device_of(fun), traced.unrolled, traced.snapshots)
    lowered._dumps, lowered._is_timed = dumps, is_timed
    return lowered, traced


def export_to_dot(
    file: str | os.PathLike[str] | _Writable, fun: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Write the traced graph of `fun(*args, **kwargs)` for Graphviz. Keywords name the input nodes.

    `file` is a path, or an object with a `write` method that takes text or bytes. It is left open.

    >>> import io
    >>> export_to_dot(text := io.StringIO(), lambda **xs: xs["mass"] * xs["speed"], mass=2.0, speed=np.ones(3))
    >>> "speed" in text.getvalue()
    True
    """
    if not isinstance(file, str | os.PathLike) and not hasattr(file, "write"):
        raise InvalidTypeError(f"export_to_dot first takes a path or a writable object, not {file!r}")
    from fusetrace._inspect.dot import format_dot

    traced = trace(fun, args, kwargs)
    # A name in the IR keeps only letters and digits, while a keyword may be any text.
    inputs = [leaf.path if leaf.path in kwargs else x.name for leaf, x in zip(traced.leaves, traced.graph.params)]
    text = format_dot(traced.graph, traced.written, {}, inputs)
    if isinstance(file, str | os.PathLike):
        save_text(file, text)
        return
    try:
        file.write(text)
    except TypeError:  # the only sign of wanting bytes that every kind of stream gives
        file.write(text.encode())


def save_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a view, or leave the old file whole."""
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())
