"""The HTML page: source, IR and groups side by side, above a plot of live memory.

All markup is made here. A row of the IR names its source line and its groups in `data-line` and
`data-groups`, and those are the only links that `page.js` follows.
"""

import collections
import html
import importlib.resources
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fusetrace._inspect.excerpts import excerpts
from fusetrace._inspect.groups import GroupReport, groups_by_op
from fusetrace._inspect.labels import Bytes, group_hue, group_name, printable
from fusetrace._inspect.loops import describe_loops
from fusetrace._inspect.memory import live_bytes
from fusetrace._inspect.summary import describe_unrolled, format_totals
from fusetrace.codegen.loop_ir.printer import format_kernel
from fusetrace.codegen.loop_ir.program import Program
from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Graph, Op
from fusetrace.ir.printer import list_graph
from fusetrace.tracer.trace import Unrolled

_MOST_TAGS = 2  # beside one row

_LineIds = Mapping[Source, int]


def format_page(
    traced: Graph, optimized: Graph, program: Program, groups: Sequence[GroupReport], unrolled: Sequence[Unrolled]
) -> str:
    """A whole document, which loads nothing else."""
    sources = dict.fromkeys(op.source for graph in (traced, optimized) for op in graph.walk() if op.source)
    ids = {source: n for n, source in enumerate(sources)}
    live = live_bytes(program)
    loops = [_loop_card("unrolled loop", facts) for facts in describe_unrolled(unrolled)]
    loops += [_loop_card("loop", facts) for facts in describe_loops(program)]
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("page.js"),
        name=_text(program.name),
        totals=format_totals(groups, live),
        source="\n".join(_source_rows(ids, groups)),
        optimized="\n".join(_ir_rows(optimized, ids, groups_by_op(groups))),
        traced="\n".join(_ir_rows(traced, ids, {})),
        groups="\n".join([*loops, *map(_card, groups)]),
        peak=max(live, default=Bytes()),
        bars="\n".join(_bars(groups, live)),
        loops="\n".join(f'<template id="{f.name}">{html.escape(format_kernel(f))}</template>' for f in program.kernels),
    )


def framed(page: str) -> str:
    """`page` as an element for a notebook. The frame keeps its styles, names and script to itself."""
    style = "width: 100%; height: 640px; border: 1px solid #8884; border-radius: 6px"
    return f'<iframe title="fusetrace" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _source_rows(ids: _LineIds, groups: Sequence[GroupReport]) -> Iterator[str]:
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
            yield f'<div class="row"{link}>{margin}{code}{_tags(numbers.get(source, ()))}</div>'


def _ir_rows(graph: Graph, ids: _LineIds, groups: Mapping[Op, Sequence[int]]) -> Iterator[str]:
    for text, op in list_graph(graph).lines:
        numbers = groups.get(op, ()) if op else ()
        links = f' data-groups="{_words(numbers)}" tabindex="0"' if op else ""
        links += f' data-line="{ids[op.source]}"' if op and op.source else ""
        yield f'<div class="row"{links}>{_code(text)}{_tags(numbers)}</div>'


def _facts(facts: Mapping[str, str]) -> str:
    return f"<dl>{''.join(f'<dt>{heading}</dt><dd>{_text(text)}</dd>' for heading, text in facts.items())}</dl>"


def _loop_card(title: str, facts: Mapping[str, str]) -> str:
    return f'<article class="loop"><span class="tag more">{title}</span>{_facts(facts)}</article>'


def _card(group: GroupReport) -> str:
    kernels = _words(launch.kernel.name for launch in group.launches)
    loops = f'<details data-kernels="{kernels}"><summary>loops</summary><pre></pre></details>'
    link = f'data-group="{group.number}" style="--hue:{group_hue(group.number)}" tabindex="0"'
    return f"<article {link}>{_tags([group.number])}{_facts(group.facts)}{loops}</article>"


def _bars(groups: Sequence[GroupReport], live: Sequence[Bytes]) -> Iterator[str]:
    """A bar for each launch, in the colour of its group."""
    peak = max([1, *(amount.count for amount in live)])
    launches = [(group.number, launch) for group in groups for launch in group.launches]
    for (number, launch), amount in zip(launches, live, strict=True):
        title = f"{group_name(number)}, {launch.kernel.name}: {amount} live"
        style = f"--hue:{group_hue(number)};--height:{amount.count / peak:.1%}"
        yield f'<div data-group="{number}" title="{title}" style="{style}"><span>{group_name(number)}</span></div>'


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
