"""What the views say about each group, and which groups repeat each other, as the layers of a model do."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusetrace._inspect.labels import format_calls, format_names, format_ops, format_source, format_sources, group_name
from fusetrace._inspect.memory import bytes_moved
from fusetrace._inspect.work import cost_of
from fusetrace.codegen.loop_ir.control import Control, controls
from fusetrace.codegen.loop_ir.loops import Buffer
from fusetrace.codegen.loop_ir.products import TiledProduct
from fusetrace.codegen.loop_ir.program import Launch, Planned, Program, ScheduledGroup
from fusetrace.codegen.loop_ir.traversal import buffers_of
from fusetrace.codegen.routines.calling import RoutineParams
from fusetrace.ir.graph import Graph, Op
from fusetrace.ir.printer import familiar_name

_MOST_NUMBERS = 3  # in the title of repeats
_Around = tuple[tuple[Control[Planned], int], ...]  # from the outside in, each with the number of its body


@dataclass(frozen=True)
class GroupReport:
    """A group, numbered from 1 in the order of the program."""

    number: int
    ops: list[Op]
    controls: list[Op]  # the loops and branches that launch it
    launches: list[Launch]
    arrays: list[str]  # the names of the arguments and captured arrays that it touches
    main_operation: str  # the costliest, as a user would call it
    facts: dict[str, str]  # by heading


@dataclass(frozen=True)
class Repeats:
    """Groups that launch the same kernels for the same calls and lines, and differ only in their arrays."""

    groups: list[GroupReport]

    @property
    def numbers(self) -> list[int]:
        """Those of the groups."""
        return [group.number for group in self.groups]

    @property
    def title(self) -> str:
        """As `G3`, or `G3, G11, G19, ... (30 times)`."""
        names = [*map(group_name, self.numbers[:_MOST_NUMBERS]), *["..."] * (len(self.groups) > _MOST_NUMBERS)]
        return ", ".join(names) + (f" ({len(self.groups)} times)" if len(self.groups) > 1 else "")

    @property
    def facts(self) -> dict[str, str]:
        """Those of the first group, with the arrays of all."""
        arrays = format_names([name for group in self.groups for name in group.arrays])
        return {heading: text for heading, text in (self.groups[0].facts | {"arrays": arrays}).items() if text}


def report_groups(program: Program, traced: Graph) -> list[GroupReport]:
    """A report on every group of the program for `traced`, those in loops and branches included."""
    reporter = _Reporter(program, traced)
    return [reporter.report(number, *placed) for number, placed in enumerate(_placed(program.steps, ()), 1)]


def find_repeats(groups: Sequence[GroupReport]) -> list[Repeats]:
    """The `groups`, gathered in the order in which each kind first runs."""
    alike = collections.defaultdict(list)
    for group in groups:
        alike[tuple(text for heading, text in group.facts.items() if heading != "fusion")].append(group)
    return list(map(Repeats, alike.values()))


def groups_by_op(groups: Sequence[GroupReport]) -> dict[Op, list[int]]:
    """The numbers of the groups that do each operation's work. One that is cheap to repeat may be in several."""
    numbers = collections.defaultdict(list)
    for group in groups:
        for op in (*group.controls, *group.ops):
            numbers[op].append(group.number)
    return dict(numbers)


def _placed(steps: Sequence[Planned], around: _Around) -> Iterator[tuple[ScheduledGroup, _Around, str]]:
    """Each group, with the control flow around it and the reason why it is not part of an earlier one."""
    for position, step in enumerate(steps):
        if isinstance(step, Control):
            for n, body in enumerate(step.bodies):
                yield from _placed(body, (*around, (step, n)))
        elif position:
            yield step, around, step.group.reason
        else:
            yield step, around, f"it is the first in {'its loop or branch' if around else 'the program'}"


class _Reporter:
    """Knows what the buffers of a program are for."""

    def __init__(self, program: Program, traced: Graph) -> None:
        self.program, self.name = program, traced.name
        self.names = {buffer: x.name for buffer, x in zip(program.inputs, traced.params) if x.name}
        # A nest that packs a product's operand in front of a loop goes by the last operation of that product.
        groups = [step.group for step in program.groups]
        self.packings = {
            (group.code.right.load.buffer, group.ops[-1])
            for group in groups
            if isinstance(group.code, TiledProduct) and group.ops
        }

    def report(self, number: int, group: ScheduledGroup, around: _Around, reason: str) -> GroupReport:
        code, ops = group.group.code, list(dict.fromkeys(group.group.ops))
        stored = [] if isinstance(code, TiledProduct) else buffers_of(code, written=True)
        computed = [op for op in ops if not any((buffer, op) in self.packings for buffer in stored)]
        packing = "packing" if len(computed) < len(ops) else ""
        read, written = bytes_moved(group)
        facts = {
            "inside": ", ".join(_format_control(control, body) for control, body in around),
            "operations": ", ".join(filter(None, [format_ops(computed), packing])) or "copy",
            "source": format_sources(ops),
            "calls": format_calls(max(reversed(ops), key=cost_of).source, self.name) if ops else "",
            "for": "" if any(op.source for op in ops) else self.purpose(stored),
            "arrays": "",  # which `Repeats` fills in
            "moves": f"{read} read, {written} written",
            "launches": ", ".join(launch.kernel.name for launch in group.launches),
            "fusion": f"a new group because {reason}",
        }
        arrays = [self.names[buffer] for launch in group.launches for buffer in launch.buffers if buffer in self.names]
        main = _main_operation(computed) if computed else packing or "copy"
        return GroupReport(number, ops, [control.op for control, _ in around], group.launches, arrays, main, facts)

    def purpose(self, stored: Sequence[Buffer]) -> str:
        """What needs the buffers that a group writes, for one that no line of the user's asked for."""
        for control in controls(self.program.steps):
            if control.op.source and any(buffer in control.buffers for buffer in stored):
                kind = "loop" if len(control.bodies) == 1 else "branch" if control.bodies else "size"
                return f"the {kind} at {format_source(control.op.source)}"
        if written := [self.names[buffer] for buffer in stored if buffer in self.names]:
            return f"the write to {format_names(written)}"
        return "the result" if any(buffer in self.program.outputs for buffer in stored) else ""


def _main_operation(ops: Sequence[Op]) -> str:
    if routine := next((op.params.routine for op in ops if isinstance(op.params, RoutineParams)), None):
        return routine.function.__name__.strip("_")
    return familiar_name(format_ops([max(ops, key=cost_of)]))


def _format_control(control: Control[Planned], body: int) -> str:
    if control.counter:
        kind = f"a loop of {control.extent} steps"
    else:
        kind = "a while loop" if control.is_while else f"the {('true', 'false')[body]} branch"
    return f"{kind} at {format_source(control.op.source)}" if control.op.source else kind
