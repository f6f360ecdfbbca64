"""The words, numbers and colours that all views share."""

import collections
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Op
from fusetrace.ir.ops.indexing import ScatterParams
from fusetrace.ir.ops.reduction import AccumulateParams, ReduceParams
from fusetrace.ir.provenance import DetailedSource

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_MOST_NAMES = 6
_GOLDEN_ANGLE = 137.5  # keeps the colours of neighbours far apart, however many there are


@dataclass(frozen=True, order=True)
class Bytes:
    """An amount of memory. It is an estimate if it depends on a size that varies."""

    count: int = 0
    is_estimate: bool = False

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.count + other.count, self.is_estimate or other.is_estimate)

    def __str__(self) -> str:
        power = min(max(self.count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
        number = f"{self.count / 1024**power:.1f}".removesuffix(".0")
        return f"{'~' if self.is_estimate else ''}{number} {_UNITS[power]}"


def printable(text: str) -> str:
    """`text` on one line, with Python's escape for each character that could not be seen or encoded.

    Names may come from a file, and must not steer a terminal.
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, one: str, many: str) -> str:
    """A number with its noun."""
    return f"{count} {one if count == 1 else many}"


def group_name(number: int) -> str:
    """What the views call a group. The kernels that it launches have names of their own, as groups share them."""
    return f"G{number}"


def group_hue(number: int) -> int:
    """A group's colour, in degrees."""
    return round(75 + number * _GOLDEN_ANGLE) % 360


def format_ops(ops: Iterable[Op]) -> str:
    """Each kind of operation with its count, as in `3 multiply, reduce(add)`."""
    kinds = map(_kind, ops)
    return ", ".join(kind if n == 1 else f"{n} {kind}" for kind, n in collections.Counter(kinds).items())


def _kind(op: Op) -> str:
    if isinstance(op.params, ReduceParams | AccumulateParams | ScatterParams) and op.params.combine:
        return f"{op.primitive.name}({op.params.combine})"
    return op.primitive.name


def format_sources(ops: Iterable[Op]) -> str:
    """The lines that `ops` came from, as in `model.py:3-5,9 train.py:12`."""
    runs: dict[str, list[list[int]]] = collections.defaultdict(list)
    for file, line in sorted({op.source for op in ops if op.source}):
        if runs[file] and runs[file][-1][-1] == line - 1:
            runs[file][-1][1:] = [line]
        else:
            runs[file].append([line])
    return " ".join(
        f"{os.path.basename(file)}:{','.join('-'.join(map(str, run)) for run in runs[file])}" for file in runs
    )


def format_source(source: Source | None) -> str:
    """One line, as in `model.py:3`."""
    return f"{os.path.basename(source.file)}:{source.line}" if source else ""


def is_call_site(source: Source | None) -> bool:
    """Whether no function of the user's ran, as in a bare layer. The line is then only the one that began the trace."""
    return isinstance(source, DetailedSource) and not source.calls


def format_calls(source: Source | None, function: str) -> str:
    """The user's calls that led to a line, as in `model:20 > block:9 > linear:3 (backward)`, if that is any news.

    Where there are none, it is the name of the traced `function`.
    """
    if not isinstance(source, DetailedSource) or (len(source.calls) == 1 and not source.mode):
        return ""
    path = " > ".join(f"{caller.function}:{caller.source.line}" for caller in source.calls) or function
    return f"{path} ({'backward' if source.mode == 'backward' else 'derivative'})" if source.mode else path


def format_names(names: Iterable[str]) -> str:
    """The first few names. Those that differ only in numbers become one, as `layers[*].weight`."""
    alike = collections.defaultdict(list)
    for name in dict.fromkeys(names):
        parts = re.split(r"(\d+)", name)
        alike[tuple(parts[::2])].append(parts)
    merged = ["".join(part[0] if len(set(part)) == 1 else "*" for part in zip(*parts)) for parts in alike.values()]
    rest = f" and {len(merged) - _MOST_NAMES} more" if len(merged) > _MOST_NAMES else ""
    return ", ".join(merged[:_MOST_NAMES]) + rest


def format_seconds(seconds: float) -> str:
    """A time, to three digits."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{format_number(seconds * scale)} {unit}"


def format_number(number: float) -> str:
    """About three digits, with no exponent."""
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f}"
