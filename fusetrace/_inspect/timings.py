"""A profile's times, by group and by line, and as text."""

import collections
import linecache
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusetrace._inspect.groups import GroupReport, Repeats, find_repeats
from fusetrace._inspect.labels import (
    counted,
    format_number,
    format_seconds,
    format_source,
    group_name,
    is_call_site,
    printable,
)
from fusetrace._inspect.memory import bytes_moved
from fusetrace._inspect.work import cost_of, float_operations
from fusetrace.codegen.loop_ir.program import Program
from fusetrace.ir.errors import Source
from fusetrace.ir.sizes import Size, Symbol
from fusetrace.ir.types import Array

_WIDTH = 120


class Timing(NamedTuple):
    """What all the runs of some repeated groups took in one call."""

    repeats: Repeats
    seconds: float
    runs: int
    gigabytes: str  # per second, as text, since it may be an estimate or unknown
    gigaflops: str


class Timings:
    """The measured times, added up by group and shared out among source lines.

    `launches` has a row of (nanoseconds, runs) for each launch. `sizes` has the values of the sizes that vary.
    """

    def __init__(
        self, program: Program, groups: Sequence[GroupReport], launches: Array, sizes: Mapping[Symbol, Size]
    ) -> None:
        self.program, self.sizes, rows = program, sizes, iter(launches.tolist())
        self.scheduled = program.groups
        self.measured = [[next(rows) for _ in group.launches] for group in groups]
        self.by_group = sorted(map(self._timing, find_repeats(groups)), key=lambda timing: -timing.seconds)
        self.seconds = sum(timing.seconds for timing in self.by_group)
        lines: dict[Source | None, float] = collections.defaultdict(float)
        for timing in self.by_group:
            costs = [(op.source, cost_of(op) + 1) for op in timing.repeats.groups[0].ops] or [(None, 1)]
            total = sum(cost for _, cost in costs)
            for source, cost in costs:
                lines[source] += timing.seconds * cost / total
        self.by_line = dict(sorted(lines.items(), key=lambda item: -item[1]))

    def _timing(self, repeats: Repeats) -> Timing:
        measured = [self.measured[number - 1] for number in repeats.numbers]
        seconds = sum(time for launches in measured for time, _ in launches) / 1e9
        runs = sum(round(launches[0][1]) for launches in measured if launches)
        group = self.scheduled[repeats.numbers[0] - 1]
        read, written = bytes_moved(group, self.sizes)

        def rate(count: int, is_estimate: bool) -> str:
            return f"{'~' * is_estimate}{format_number(runs * count / seconds / 1e9)}" if seconds and count else "-"

        moved, operations = read + written, float_operations(group, self.sizes) or (0, False)
        return Timing(repeats, seconds, runs, rate(moved.count, moved.is_estimate), rate(*operations))

    def share(self, seconds: float) -> str:
        """A part of the whole time, in percent."""
        return f"{seconds / (self.seconds or 1):.1%}"

    def facts(self, timing: Timing) -> dict[str, str]:
        """What the page adds to the facts of a group."""
        time = f"{format_seconds(timing.seconds)} in {counted(timing.runs, 'run', 'runs')}"
        rates = f"{timing.gigabytes} GB/s, {timing.gigaflops} GFLOP/s"
        return {"time": f"{self.share(timing.seconds)}: {time}", "rates": rates}

    def text(self, call_seconds: float, most: int | None) -> str:
        """The two tables, with up to `most` rows each."""
        launches = counted(round(sum(runs for own in self.measured for _, runs in own)), "launch", "launches")
        head = f"{format_seconds(call_seconds)} a call, of which {format_seconds(self.seconds)} in {launches}"
        lines = [f"{self.program.name}: {head}", "", *self._groups(most), "", *self._lines(most)]
        return "\n".join(_clipped(printable(line)) for line in lines)

    def _groups(self, most: int | None) -> Iterator[str]:
        yield f"{'time':>9} {'share':>6} {'runs':>7} {'GB/s':>7} {'GFLOP/s':>8}  group"
        width = len(group_name(len(self.measured)))
        for timing in self.by_group[:most]:
            facts, name = timing.repeats.facts, group_name(timing.repeats.numbers[0]).ljust(width)
            figures = f"{self._time(timing.seconds)} {timing.runs:7} {timing.gigabytes:>7} {timing.gigaflops:>8}"
            place = facts.get("calls") or facts.get("source") or (f"for {facts['for']}" if "for" in facts else "")
            yield f"{figures}  {name}  {place}".rstrip()
            arrays = f" of {facts['arrays']}" if "arrays" in facts else ""
            yield f"{'':{len(figures)}}  {'':{len(name)}}  {timing.repeats.groups[0].main_operation}{arrays}"
        yield from self._rest([timing.seconds for timing in self.by_group], most)

    def _lines(self, most: int | None) -> Iterator[str]:
        yield f"{'time':>9} {'share':>6}  line"
        for source, seconds in list(self.by_line.items())[:most]:
            yield f"{self._time(seconds)}  {self._line(source)}"
        yield from self._rest(list(self.by_line.values()), most)

    def _line(self, source: Source | None) -> str:
        if source is None:
            return "copies that belong to no line"
        if is_call_site(source):
            return f"inside {self.program.name}"
        return f"{format_source(source)}  {linecache.getline(*source).strip()}".rstrip()

    def _rest(self, times: Sequence[float], most: int | None) -> Iterator[str]:
        if most is not None and (rest := times[most:]):
            yield f"{self._time(sum(rest))}  in {len(rest)} more"

    def _time(self, seconds: float) -> str:
        return f"{format_seconds(seconds):>9} {self.share(seconds):>6}"


def _clipped(line: str) -> str:
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."
