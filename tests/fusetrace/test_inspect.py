"""The summary, the DOT graph and the HTML page say what the compiler did, whatever the user's names are."""

import gc
import io
import json
import os
import re
import runpy
import subprocess
import tempfile
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import processes
import pytest
from oracle import without_source
from system_tools import require

import fusetrace as ft
from fusetrace.ir.builder import build
from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops import checks, elementwise, movement, reduction
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.params import NO_PARAMS
from fusetrace.ir.sizes import Symbol
from fusetrace.ir.types import BOOL, FLOAT64, INT64, ArrayType
from fusetrace.tracer.trace import Unrolled, current

SQUARE = np.ones((256, 256))  # 512 KiB
AWKWARD = ['a"b', "a\\N\\", "a\nb", "</script>", "<b>", "{|}", "größe 名", "&lt;", "$name", "a\0\udc80"]

MODEL = """\
import numpy as np

def model(x, w):
    h = np.tanh(x @ w)
    g = h @ w
    return g @ w
"""


@ft.custom_function
def squash(x):
    return np.tanh(x)


def nested(w, xs):
    def step(h, x):
        return ft.cond(h.sum() > 0, lambda h: squash(h @ w), np.negative, h + x), None

    h, _ = ft.scan(step, xs[0], xs)
    return ft.while_loop(lambda h: h.sum() < 9, np.exp, h)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return ft.lower(runpy.run_path(tmp_path / "model.py")["model"], SQUARE, SQUARE.copy())


def shown(text):
    """`text` as the views show it."""
    return text.replace("\n", "\\n").replace("\0", "\\x00").replace("\udc80", "\\udc80")


def facts(lowered, title="G"):
    """The summary, as a dict for each group, or for each paragraph with another title."""
    paragraphs = lowered.summary().replace("\n" + " " * 14, " ").split("\n\n")[1:]
    groups = [paragraph for paragraph in paragraphs if paragraph.startswith(title)]
    return [dict(line.split(maxsplit=1) for line in paragraph.splitlines()[1:]) for paragraph in groups]


def graphviz(text, form):
    require("dot")
    done = subprocess.run(["dot", f"-T{form}"], input=text.encode(), capture_output=True, timeout=60, check=True)
    assert not done.stderr
    return done.stdout


def drawn_text(text):
    """Each line of text that Graphviz draws."""
    return [e.text for e in ElementTree.fromstring(graphviz(text, "svg")).iterfind(".//{*}text")]


class Drawing:
    """A graph as Graphviz understands it. A node goes by the first line of its label."""

    def __init__(self, text):
        parsed = json.loads(graphviz(text, "json0"))
        names = {x["_gvid"]: x["label"].split("\\n")[0] for x in parsed["objects"]}
        self.nodes = {names[x["_gvid"]]: x for x in parsed["objects"] if "nodes" not in x}
        self.clusters = {x["label"]: {names[n] for n in x["nodes"]} for x in parsed["objects"] if "nodes" in x}
        self.edges = {(names[e["tail"]], names[e["head"]]): e.get("style") for e in parsed.get("edges", ())}


class Page(HTMLParser):
    """The elements of a page, each as a dict of its attributes, its `tag`, its `text` and the `pane` that it is in."""

    def __init__(self, text):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(text)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        pane = next((outer["id"] for outer in self.open if "id" in outer), None)
        self.elements.append(dict(attributes, tag=tag, text="", pane=pane))
        if tag not in ("meta", "input", "hr"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self.open:
            element["text"] += data

    def having(self, attribute, pane):
        return [e for e in self.elements if attribute in e and e["pane"] == pane]


def page_text(lowered):
    with tempfile.TemporaryDirectory() as folder:
        lowered.save_html(path := os.path.join(folder, "page.html"))
        with open(path, encoding="utf-8") as file:
            return file.read()


def live_memory(lowered):
    return [bar["title"].split(": ")[1] for bar in Page(page_text(lowered)).having("title", "memory")]


def test_summary_describes_each_group(model):
    assert model.summary().startswith("model: 3 groups, 3 launches, 1 MiB of temporaries at the peak\n")
    first, second, _ = facts(model)
    assert (first["operations"], first["source"]) == ("contract, tanh", "model.py:4")
    assert first["moves"] == "1 MiB read, 512 KiB written"
    assert (second["source"], second["fusion"]) == ("model.py:5", "a new group because a product starts one")


def test_the_views_say_which_loops_were_unrolled():
    def f(x):
        inner, outer = Source("sim.py", 4), Source("sim.py", 3)
        current().findings.unrolled += [Unrolled(outer, 2, "it is <short>"), *[Unrolled(inner, 700, "it prints")] * 2]
        return x + 1

    lowered = ft.lower(f, np.ones(3))
    assert facts(lowered, "Unrolled") == [
        {"source": "sim.py:4", "steps": "1,400 in 2 runs", "because": "it prints"},
        {"source": "sim.py:3", "steps": "2", "because": "it is <short>"},
    ]
    cards = [e["text"] for e in Page(page_text(lowered)).elements if e.get("class") == "loop"]
    assert len(cards) == 2 and "it is <short>" in cards[1]


def test_summary_gives_the_reason_that_fusion_recorded():
    lowered = ft.lower(lambda x: x - x.max(), np.ones(2**20))
    assert facts(lowered)[1]["fusion"] == "a new group because it needs the loop before it to have finished"


def _accumulate(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "moves"),
    [
        (lambda x: x[3] * 2, "2 KiB read, 2 KiB written"),
        (lambda x: x[:, 1:] - x[:, :-1], "512 KiB read, 510 KiB written"),
        (lambda x: np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), "512 KiB read, 512 KiB written"),
        (lambda x: x[0, :, None] * x[1], "4 KiB read, 512 KiB written"),
        (_accumulate, "512 KiB read, 512 KiB written"),
    ],
    ids=["slice", "stencil", "row in cache", "broadcast", "in place"],
)
def test_bytes_moved(function, moves):
    assert [group["moves"] for group in facts(ft.lower(function, SQUARE))] == [moves]


def test_summary_places_groups_in_control_flow():
    lowered = ft.lower(nested, np.ones((600, 600)), np.ones((5, 600, 600)))
    places = {re.sub(r" at test_inspect.py:\d+", "", group.get("inside", "")) for group in facts(lowered)}
    assert {"a loop of 5 steps, the true branch", "a loop of 5 steps, the false branch", "a while loop"} <= places
    assert len(facts(lowered)) == lowered.num_kernels


def test_a_program_without_groups():
    lowered = ft.lower(lambda x: None, 1.0)
    assert lowered.summary() == "<lambda>: 0 groups, 0 launches, no temporaries"
    assert live_memory(lowered) == []
    assert set(Drawing(lowered.to_dot("optimized")).nodes) == {"x"}


def test_dot_follows_the_data():
    def update(w, g):
        w -= g * np.array([1.0, 2.0])
        return 3.0 * g

    assert set(Drawing(ft.lower(update, np.ones(2), np.ones(2)).to_dot()).edges) == {
        ("g", product := "%3 = multiply(%g, const2:f64[2])"),
        ("const2:f64[2]", product),
        ("w", difference := "%4 = subtract(%w, %3)"),
        (product, difference),
        (difference, "written to w"),
        ("g", scaled := "%5 = multiply(3.0:f64, %g)"),
        (scaled, "result 0"),
    }


def test_dot_nests_regions_as_clusters():
    drawing = Drawing(ft.lower(nested, np.ones((8, 8)), np.ones((5, 8))).to_dot())
    clusters = drawing.clusters
    assert clusters["custom_call squash"] < clusters["if_true"] < clusters["cond"] < clusters["scan"]
    assert clusters["if_false"] < clusters["cond"] - clusters["if_true"]
    assert clusters["while"].isdisjoint(clusters["scan"]) and "w" not in clusters["scan"]
    assert any("tanh" in node for node in clusters["custom_call squash"])
    carried = [tail.split(" = ")[1].split("(")[0] for (tail, _), style in drawing.edges.items() if style == "dashed"]
    assert sorted(carried) == ["cond", "exp", "less"]
    fed = {head for _, head in drawing.edges}
    assert set(drawing.nodes) - fed == {"w", "xs"}


def test_optimized_dot_colours_by_group(model):
    nodes = [node for name, node in Drawing(model.to_dot("optimized")).nodes.items() if " = " in name]
    assert [node["label"].split()[-1] for node in nodes] == ["G1", "G1", "G2", "G3"]
    colours = [node["fillcolor"] for node in nodes]
    assert colours[0] == colours[1] and len(set(colours)) == 3
    with pytest.raises(ValueError, match="'traced' and 'optimized'"):
        model.to_dot("llvm")


def test_dot_of_a_wide_operation_and_a_long_name():
    lowered = ft.lower(lambda **xs: np.concatenate([*xs.values()] * 500), **{"n" * 20_000: np.ones(2)})
    assert "and 488 more" in " ".join(drawn_text(lowered.to_dot()))


def test_export_to_dot_writes_to_paths_and_streams(tmp_path):
    def function(**xs):
        return xs["file"] + xs["fun"] + xs["größe"]

    inputs = {"file": np.ones(2), "fun": np.ones(2), "größe": 2.0}
    path, text, data = tmp_path / "new" / "graph.dot", io.StringIO(), io.BytesIO()
    with tempfile.NamedTemporaryFile(dir=tmp_path) as wrapped:
        for file in (path, str(path) + "2", text, data, wrapped):
            ft.export_to_dot(file, function, **inputs)
        wrapped.seek(0)
        assert wrapped.read() == data.getvalue() == text.getvalue().encode() == path.read_bytes()
    assert path.with_suffix(".dot2").read_bytes() == path.read_bytes()
    assert text.getvalue() == ft.lower(function, **inputs).to_dot()
    assert set(inputs) <= set(Drawing(text.getvalue()).nodes)


def test_export_to_dot_fails_cleanly(tmp_path):
    with pytest.raises(ft.Error, match="a path or a writable object"):
        ft.export_to_dot(np.exp, np.ones(2))
    with pytest.raises(ValueError, match="broadcast"):
        ft.export_to_dot(tmp_path / "graph.dot", np.add, np.ones(2), np.ones(3))
    assert not list(tmp_path.iterdir())


def test_page_links_source_operations_and_groups(model):
    page = Page(page_text(model))
    lines = {row["data-line"]: row["text"] for row in page.having("data-line", "source")}
    rows = page.having("data-groups", "optimized")
    assert [(re.search(r"= (\w+)", r["text"])[1], r["data-groups"], lines[r["data-line"]]) for r in rows] == [
        ("contract", "1", "4h = np.tanh(x @ w)G1"),
        ("tanh", "1", "4h = np.tanh(x @ w)G1"),
        ("contract", "2", "5g = h @ wG2"),
        ("contract", "3", "6return g @ wG3"),
    ]
    for pane in ("groups", "memory"):
        assert [part["data-group"] for part in page.having("data-group", pane)] == ["1", "2", "3"]
    loops = {e["id"]: e["text"] for e in page.elements if e["tag"] == "template"}
    for card in page.having("data-kernels", "groups"):
        assert loops[card["data-kernels"]] in model.dump("loops")


def test_live_memory_follows_lifetimes(model):
    assert live_memory(model) == ["512 KiB live", "1 MiB live", "512 KiB live"]


def test_what_a_loop_reads_is_live_all_through_it():
    def function(x):
        w = x @ x
        return ft.fori_loop(0, 3, lambda _, h: h @ w @ x @ x, x)

    live = live_memory(ft.lower(function, SQUARE))
    assert live[-3:] == ["1 MiB live", "1.5 MiB live", "1 MiB live"]


def test_page_needs_no_network_and_names_no_folder(model, tmp_path):
    text = page_text(model)
    assert not re.search(r"https?:|src=|href=|url\(|@import", text)
    assert str(tmp_path) not in text


def test_page_quotes_only_the_lines_nearby(tmp_path):
    (tmp_path / "long.py").write_text("private = 1" + "\n" * 10 + "def f(x):\n    return -x\n")
    text = page_text(ft.lower(runpy.run_path(tmp_path / "long.py")["f"], 1.0))
    assert "def f(x):" in text and "private" not in text


def test_notebooks_get_the_page_in_a_sandbox(model):
    (frame,) = Page(model._repr_html_()).elements
    assert (frame["tag"], frame["sandbox"], frame["srcdoc"]) == ("iframe", "allow-scripts", page_text(model))


@pytest.mark.parametrize("file", ["<model.py>", "<string>", "/no/such/folder/model.py"])
def test_missing_source(file):
    exec(compile(MODEL, file, "exec"), scope := {})
    lowered = ft.lower(scope["model"], SQUARE, SQUARE.copy())
    rows = Page(page_text(lowered)).having("data-line", "source")
    assert [row["text"] for row in rows] == [f"{n + 3}source not availableG{n}" for n in (1, 2, 3)]
    assert facts(lowered)[0]["source"] == f"{os.path.basename(file)}:4"
    assert f"{os.path.basename(file)}:4" in drawn_text(lowered.to_dot())


def assert_stays_text(lowered, in_dot, in_page):
    assert set(in_dot) <= set(drawn_text(lowered.to_dot()))
    page = Page(page_text(lowered))
    tags = [element["tag"] for element in page.elements]
    assert tags.count("script") == 1 and "b" not in tags
    assert [text for text in in_page if text not in page.elements[0]["text"]] == []
    assert Page(lowered._repr_html_()).elements[0]["srcdoc"] == page_text(lowered)


@pytest.mark.parametrize("name", AWKWARD, ids=ascii)
def test_names_stay_text(name):
    def inner(x):
        return -x

    def function(tree, **keywords):
        return custom(tree[name]) + keywords[name + "2"]

    function.__name__, inner.__name__ = name, name + "1"
    custom = ft.custom_function(inner)
    tree, keywords, text = {name: np.ones(2)}, {name + "2": np.ones(2)}, shown(name)
    lowered = ft.lower(function, tree, **keywords)
    assert_stays_text(lowered, [text, f"custom_call {text}1"], [f"func {text}(", repr(name + "1")])
    assert lowered.summary().startswith(f"{text}: ")
    ft.export_to_dot(file := io.StringIO(), function, tree, **keywords)
    assert f"{text}2" in drawn_text(file.getvalue())


@pytest.mark.parametrize("name", AWKWARD[:-1], ids=ascii)
def test_files_and_their_lines_stay_text(name, tmp_path):
    path, line = tmp_path / f"{name.replace('/', '')}.py", f"f = lambda x: -x  # {shown(name)}"
    path.write_text(line, encoding="utf-8")
    place = f"{shown(path.name)}:1"
    assert_stays_text(ft.lower(runpy.run_path(path)["f"], np.ones(2)), [place], [place, line])


@pytest.mark.parametrize("message", AWKWARD, ids=ascii)
def test_check_messages_stay_text(message):
    def body(b, xs):
        return b.apply(checks.check, [xs[0], Constant(0, INT64)], CheckParams(error="ValueError", message=message))

    params = f"error='ValueError', message={message!r}"
    assert_stays_text(ft.Lowered(build("f", [ArrayType(BOOL, ())], body), []), [params], [params])


def test_sizes_that_vary_are_marked_as_estimates():
    def body(b, xs):
        sums = b.emit(reduction.reduce, xs[0], combine="add", axes=(1,))
        return [b.emit(elementwise.exp, *b.apply(movement.barrier, [sums], NO_PARAMS))]

    lowered = ft.Lowered(build("f", [ArrayType(FLOAT64, (Symbol("n", 1).size, 512))], body), [])
    assert facts(lowered)[0]["moves"] == "~4 MiB read, ~8 KiB written"
    assert live_memory(lowered)[0] == "~8 KiB live"
    assert "f64[n,512]" in drawn_text(lowered.to_dot("optimized"))


def test_long_traces_take_linear_time():
    @without_source
    def chain(x, steps):
        for _ in range(steps):
            x = np.tanh(x) + 1
        return x

    def seconds(ops):
        lowered = ft.lower(chain, np.ones(100), ops // 2)
        assert lowered.num_kernels > 1  # planning is not what is timed
        gc.collect()
        start = time.process_time()
        views = lowered.summary(), lowered.to_dot(), lowered.to_dot("optimized"), lowered._repr_html_()
        elapsed = time.process_time() - start
        assert views[1].count("->") == ops + 1
        return elapsed

    assert seconds(20_000) < 4 * 10 * seconds(2_000)


def test_drawing_a_trace_loads_no_back_end():
    script = """
        import io, sys
        print(any("_views" in name for name in sys.modules))
        ft.export_to_dot(io.StringIO(), np.exp, np.ones(2))
        print(any("codegen" in name or "llvmlite" in name for name in sys.modules))
    """
    assert processes.run(script).split() == ["False", "False"]
