"""How each of the user's rolled loops runs: on threads, in vectors, or in order and why."""

from collections.abc import Iterator, Sequence

from fusetrace._inspect.labels import format_source
from fusetrace.codegen.loop_ir.control import Control
from fusetrace.codegen.loop_ir.loops import TASK_MODES
from fusetrace.codegen.loop_ir.program import Planned, Program, ScheduledGroup
from fusetrace.codegen.loop_ir.traversal import walk


def describe_loops(program: Program) -> list[dict[str, str]]:
    """The facts of each loop by heading, in the order of the source. Copies that run alike are listed once."""
    found = sorted(_loops(program.steps), key=lambda pair: pair[0].op.source or ("", 0))
    facts = {tuple(_facts(loop, modes).items()): None for loop, modes in found}
    return list(map(dict, facts))


def _loops(steps: Sequence[Planned]) -> Iterator[tuple[Control[Planned] | Control[object], set[str]]]:
    """Each loop, with the modes of the loops that the schedule has made of it."""
    for step in steps:
        if isinstance(step, ScheduledGroup):
            scheduled = [loop for launch in step.launches for _, path in walk(launch.kernel.body) for loop in path]
            for number, loop in enumerate(step.group.loops):
                yield loop, {made.mode for made in scheduled if made.number == number}
            continue
        if len(step.bodies) == 1:
            yield step, set()
        for body in step.bodies:
            yield from _loops(body)


def _facts(loop: Control[Planned] | Control[object], modes: set[str]) -> dict[str, str]:
    facts = {"source": format_source(loop.op.source) or "unknown"}
    if loop.dependence:
        return facts | {"runs": "in order", "because": loop.dependence}
    ways = {"on threads": not modes.isdisjoint(TASK_MODES), "in vectors": not modes.isdisjoint(("vector", "masked"))}
    facts["runs"] = " and ".join(way for way, holds in ways.items() if holds) or "in order"
    if missing := " or ".join(way for way, holds in ways.items() if not holds):
        facts["because"] = f"its steps are independent, but running them {missing} would not pay"
    return facts
