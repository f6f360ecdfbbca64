"""How each of the user's rolled loops runs: on threads, in vectors, or in order and why."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusetrace._inspect.labels import format_source
from fusetrace.codegen.graph_passes.distribution import TERMS, TOTALS
from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.loops import TASK_MODES, Path
from fusetrace.codegen.loop_ir.program import Planned, Program, ScheduledGroup
from fusetrace.codegen.loop_ir.traversal import walk
from fusetrace.ir.graph import Op

_PARTS = {TERMS: "all but its running totals", TOTALS: "its running totals, which follow in a loop of their own"}


class _Loop(NamedTuple):
    """One of the user's loops, and the nests of its kernels that it is part of."""

    op: Op
    dependence: str
    number: int | None = None
    paths: Sequence[Path] = ()

    def has_mode(self, modes: Sequence[str]) -> bool:
        return any(made.number == self.number and made.mode in modes for path in self.paths for made in path)

    @property
    def is_tiled(self) -> bool:
        """Whether it lies within tasks that are no steps of the user's, and so are tiles of its own arrays."""
        return any(path[0].mode in TASK_MODES and path[0].number is None for path in self.paths)


def describe_loops(program: Program) -> list[dict[str, str]]:
    """The facts of each loop by heading, in the order of the source. Copies that run alike are listed once."""
    found = sorted(_loops(program.steps), key=lambda loop: loop.op.source or ("", 0))
    facts = {tuple(_facts(loop).items()): None for loop in found}
    return list(map(dict, facts))


def _loops(steps: Sequence[Planned]) -> Iterator[_Loop]:
    for step in steps:
        if isinstance(step, ScheduledGroup):
            paths = [path for launch in step.launches for _, path in walk(launch.kernel.body)]
            for number, loop in enumerate(step.group.loops):
                own = [path for path in paths if any(made.number == number for made in path)]
                yield _Loop(loop.op, loop.dependence, number, own)
        elif isinstance(step, Control):
            if len(step.bodies) == 1:
                yield _Loop(step.op, step.dependence)
            for body in step.bodies:
                yield from _loops(body)


def _facts(loop: _Loop) -> dict[str, str]:
    facts = {"source": format_source(loop.op.source) or "unknown"}
    if part := _PARTS.get(loop.op.regions[0].name):
        facts["part"] = part
    if loop.dependence:
        tiles = ", on one tile of its arrays at a time, and the tiles on threads" if loop.is_tiled else ""
        return facts | {"runs": f"in order{tiles}", "because": loop.dependence}
    ways = {"on threads": loop.has_mode(TASK_MODES), "in vectors": loop.has_mode(("vector", "masked"))}
    facts["runs"] = " and ".join(way for way, holds in ways.items() if holds) or "in order"
    if missing := " or ".join(way for way, holds in ways.items() if not holds):
        facts["not"] = f"{missing}: its steps are independent, but that would not pay"
    return facts
