"""The HTML page: source, IR and groups side by side, above a plot of live memory.

All markup is made here. A row of the IR names its source line and its groups in `data-line` and
`data-groups`, and those are the only links that `page.js` follows.
"""

import base64
import collections
import gzip
import html
import importlib.resources
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fusetrace._inspect.excerpts import excerpts
from fusetrace._inspect.groups import GroupReport, Repeats, find_repeats, groups_by_op
from fusetrace._inspect.labels import Bytes, format_seconds, group_hue, group_name, printable
from fusetrace._inspect.loops import describe_loops
from fusetrace._inspect.memory import live_bytes
from fusetrace._inspect.summary import describe_unrolled, format_totals
from fusetrace._inspect.timings import Timings
from fusetrace.codegen.loop_ir.printer import format_kernel
from fusetrace.codegen.loop_ir.program import Program
from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Graph, Op
from fusetrace.ir.passes.hooks import Dump
from fusetrace.ir.printer import list_graph
from fusetrace.tracer.trace import Unrolled

_MOST_TAGS = 2  # beside one row
_LONGEST_ROW = 240  # characters

_LineIds = Mapping[Source, int]


def format_page(
    traced: Graph,
    optimized: Graph,
    program: Program,
    groups: Sequence[GroupReport],
    unrolled: Sequence[Unrolled],
    dumps: Sequence[Dump],
    timings: Timings | None,
) -> str:
    """A whole document, which loads nothing else. With `timings`, the slowest groups come first."""
    sources = dict.fromkeys(op.source for graph in (traced, optimized) for op in graph.walk() if op.source)
    ids = {source: n for n, source in enumerate(sources)}
    live = live_bytes(program)
    loops = [_loop_card("unrolled loop", facts) for facts in describe_unrolled(unrolled)]
    loops += [_loop_card("loop", facts) for facts in describe_loops(program)]
    if timings:
        cards = [*[_card(timing.repeats, timings.facts(timing)) for timing in timings.by_group], *loops]
    else:
        cards = [*loops, *[_card(repeats, {}) for repeats in find_repeats(groups)]]
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("page.js"),
        name=_text(program.name),
        totals=(f"{format_seconds(timings.seconds)}, " if timings else "") + format_totals(groups, live),
        source="\n".join(_source_rows(ids, groups, timings)),
        passes="\n".join(_pass_options(dumps)),
        optimized="\n".join(_ir_rows(optimized, ids, groups_by_op(groups))),
        traced="\n".join(_ir_rows(traced, ids, {})),
        groups="\n".join(cards),
        peak=max(live, default=Bytes()),
        bars="\n".join(_bars(groups, live)),
        loops="\n".join(f'<template id="{f.name}">{html.escape(format_kernel(f))}</template>' for f in program.kernels),
    )


def framed(page: str) -> str:
    """`page` as an element for a notebook. The frame keeps its styles, names and script to itself."""
    style = "width: 100%; height: 640px; border: 1px solid #8884; border-radius: 6px"
    return f'<iframe title="fusetrace" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _pass_options(dumps: Sequence[Dump]) -> Iterator[str]:
    """An option for each pass that changed something. It holds its text compressed, since a model's is megabytes."""
    latest: dict[str, str] = {}  # by function or kernel
    steps: dict[tuple[str, int], list[str]] = collections.defaultdict(list)
    for n, (function, step, make_text) in enumerate(dumps):
        if (text := make_text()) != latest.get(function):
            latest[function] = text
            is_of_kernel = re.search(r"_kernel\d+(_merge)*$", function)  # then one option shows all that it changed
            steps[step, -1 if is_of_kernel else n].append(f"# {printable(function)}\n{text}")
    for (step, position), texts in steps.items():
        packed = base64.b64encode(gzip.compress("\n\n".join(texts).encode(errors="replace"), 6, mtime=0)).decode()
        name = step.rpartition(".")[0] + (" (kernels)" if position < 0 else "")
        yield f'<option value="pass" data-text="{packed}">{_text(name)}</option>'


def _source_rows(ids: _LineIds, groups: Sequence[GroupReport], timings: Timings | None) -> Iterator[str]:
    numbers = collections.defaultdict(list)
    for group in groups:
        for source in {op.source for op in (*group.controls, *group.ops)}:
            numbers[source].append(group.number)
    for file, title, lines in excerpts(ids):
        yield f"<h3>{_text(title)}</h3>"
        for position, (n, text) in enumerate(lines.items()):
            if position and n - 1 not in lines:
                yield "<hr>"
            source = Source(file, n)
            link = f' data-line="{ids[source]}" tabindex="0"' if source in ids else ""
            code = "<code><em>source not available</em></code>" if text is None else _code(text)
            margin = f'<span class="number">{n}</span>'
            if timings:
                share = timings.share(timings.by_line[source]) if source in timings.by_line else ""
                margin += f'<span class="time" style="--share:{share or "0%"}">{share}</span>'
            yield f'<div class="row"{link}>{margin}{code}{_tags(numbers.get(source, ()))}</div>'


def _ir_rows(graph: Graph, ids: _LineIds, groups: Mapping[Op, Sequence[int]]) -> Iterator[str]:
    for text, op in list_graph(graph).lines:
        numbers = groups.get(op, ()) if op else ()
        links = f' data-groups="{_words(numbers)}" tabindex="0"' if op else ""
        links += f' data-line="{ids[op.source]}"' if op and op.source else ""
        yield f'<div class="row"{links}>{_folded(text)}{_tags(numbers)}</div>'


def _facts(facts: Mapping[str, str]) -> str:
    return f"<dl>{''.join(f'<dt>{heading}</dt><dd>{_text(text)}</dd>' for heading, text in facts.items())}</dl>"


def _loop_card(title: str, facts: Mapping[str, str]) -> str:
    return f'<article class="loop"><span class="tag more">{title}</span>{_facts(facts)}</article>'


def _card(repeats: Repeats, times: Mapping[str, str]) -> str:
    first, count = repeats.groups[0], len(repeats.groups)
    kernels = _words(launch.kernel.name for launch in first.launches)
    loops = f'<details data-kernels="{kernels}"><summary>loops</summary><pre></pre></details>'
    link = f'data-group="{_words(repeats.numbers)}" style="--hue:{group_hue(first.number)}" tabindex="0"'
    facts = {**times, **({"repeats": repeats.title} if count > 1 else {}), **repeats.facts}
    return f"<article {link}>{_tags([first.number])}{_facts(facts)}{loops}</article>"


def _bars(groups: Sequence[GroupReport], live: Sequence[Bytes]) -> Iterator[str]:
    """A bar for each launch, in the colour of its group."""
    peak = max([1, *(amount.count for amount in live)])
    launches = [(group.number, launch) for group in groups for launch in group.launches]
    for (number, launch), amount in zip(launches, live, strict=True):
        title = f"{group_name(number)}, {launch.kernel.name}: {amount} live"
        style = f"--hue:{group_hue(number)};--height:{amount.count / peak:.1%}"
        yield f'<div data-group="{number}" title="{title}" style="{style}"><span>{group_name(number)}</span></div>'


def _folded(line: str) -> str:
    """A line of IR. A long one, such as the signature of a model, shows only its start until it is opened."""
    if len(line) <= _LONGEST_ROW:
        return _code(line)
    start = _code(f"{line[: _LONGEST_ROW // 3]} ... ({len(line):,} characters)")
    return f'<details class="long"><summary>{start}</summary>{_code(line)}</details>'


def _code(line: str) -> str:
    """A line whose indent is left to the style sheet, so that it holds when the line wraps."""
    code = line.lstrip(" ")
    return f'<code style="--indent:{len(line) - len(code)}">{_text(code)}</code>'


def _tags(numbers: Sequence[int]) -> str:
    """The groups of a row, which is how the page shows what is fused with what."""
    shown = numbers if len(numbers) <= _MOST_TAGS else numbers[: _MOST_TAGS - 1]
    tags = "".join(f'<span class="tag" style="--hue:{group_hue(n)}">{group_name(n)}</span>' for n in shown)
    return tags + (f'<span class="tag more">+{len(numbers) - len(shown)}</span>' if shown != numbers else "")


def _words(items: Iterable[object]) -> str:
    return " ".join(map(str, items))


def _text(text: str) -> str:
    return html.escape(printable(text))


def _asset(name: str) -> str:
    return importlib.resources.files("fusetrace._inspect").joinpath(name).read_text("utf-8")
