"""The groups of a program as plain text."""

import collections
import textwrap
from collections.abc import Mapping, Sequence

from fusetrace._inspect.groups import GroupReport, find_repeats
from fusetrace._inspect.labels import Bytes, counted, format_source, printable
from fusetrace._inspect.loops import describe_loops
from fusetrace._inspect.memory import live_bytes
from fusetrace.codegen.loop_ir.program import Program
from fusetrace.ir.errors import Source
from fusetrace.tracer.trace import Snapshot, Unrolled

_WIDTH = 100
_INDENT = 14
_FATES = {
    "constant": "is taken to give the same in every call",
    "mutable": "may change, and is not read again",
    "random": "is not drawn from again",
    "kept": "does not get the values of later calls",
}


def format_summary(
    program: Program, groups: Sequence[GroupReport], unrolled: Sequence[Unrolled], snapshots: Sequence[Snapshot]
) -> str:
    """A line of totals, and a paragraph for each snapshot, each loop, and each group with its repeats."""
    totals = format_totals(groups, live_bytes(program))
    paragraphs = [
        _paragraph(
            "Snapshot", {"source": format_source(x.source) or "unknown", "of": x.origin, "which": _FATES[x.kind]}
        )
        for x in snapshots
    ]
    paragraphs += [_paragraph("Unrolled loop", facts) for facts in describe_unrolled(unrolled)]
    paragraphs += [_paragraph("Loop", facts) for facts in describe_loops(program)]
    paragraphs += [_paragraph(repeats.title, repeats.facts) for repeats in find_repeats(groups)]
    return "\n\n".join([f"{printable(program.name)}: {totals}", *paragraphs])


def describe_unrolled(unrolled: Sequence[Unrolled]) -> list[dict[str, str]]:
    """The facts of each unrolled loop by heading, the longest first. The runs of an inner loop are added up."""
    runs: dict[tuple[Source | None, str], list[int]] = collections.defaultdict(list)
    for loop in unrolled:
        runs[loop.source, loop.reason].append(loop.steps)
    return [
        {
            "source": format_source(source) or "unknown",
            "steps": f"{sum(steps):,}" + (f" in {len(steps):,} runs" if len(steps) > 1 else ""),
            "because": reason,
        }
        for (source, reason), steps in sorted(runs.items(), key=lambda item: -sum(item[1]))
    ]


def format_totals(groups: Sequence[GroupReport], live: Sequence[Bytes]) -> str:
    """The size of a program, given the live memory of each launch."""
    peak = max(live, default=Bytes())
    memory = f"{peak} of temporaries at the peak" if peak.count else "no temporaries"
    return f"{counted(len(groups), 'group', 'groups')}, {counted(len(live), 'launch', 'launches')}, {memory}"


def _paragraph(title: str, facts: Mapping[str, str]) -> str:
    lines = [title]
    for heading, text in facts.items():
        first, rest = f"  {heading}".ljust(_INDENT), " " * _INDENT
        lines += textwrap.wrap(
            printable(text), _WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False
        )
    return "\n".join(lines)
