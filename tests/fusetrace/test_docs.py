"""The code in the docs, docstrings and examples runs, and the manual's links and names lead somewhere."""

import doctest
import functools
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import list_api
import numpy as np
import pytest
from oracle import normal
from plans import AVX2
from system_tools import require

import fusetrace as ft

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page):
    return FENCE.findall(page.read_text())


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """The file and the anchor of each link within the project."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / name).resolve() if name else page.resolve(), anchor) for name, _, anchor in parts]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([page for page in PAGES if "```python" in page.read_text()])
def test_page(page, tmp_path, monkeypatch, capsys):
    """A page's Python blocks run in order, and a text block is what the block before it prints."""
    monkeypatch.chdir(tmp_path)
    scope, printed = {"__name__": "page"}, None
    for number, (language, block) in enumerate(blocks(page)):
        if language == "python":
            if "compile_library(" in block:
                require("cc")
            (file := tmp_path / str(number) / "example.py").parent.mkdir()
            file.write_text(block)
            exec(compile(block, str(file), "exec"), scope)
            printed = capsys.readouterr().out
        elif language == "text":
            assert block.strip() == printed.strip()
    assert "ft" in scope


@each(PAGES)
def test_no_python_block_escapes_the_run(page):
    assert 2 * len(blocks(page)) == page.read_text().count("```")
    for language, block in blocks(page):
        assert language in ("python", "text", "sh", "c") or not (language or re.search(r"\b(ft|np|nn)\.", block))


@each(PAGES)
def test_links(page):
    assert not [file for file, _ in links(page) if not file.exists()]
    assert not [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)]


@each(PAGES)
def test_the_names_and_files_that_a_page_mentions_exist(page):
    for module, path in re.findall(r"`(ft|nn|optim)\.(\w+(?:\.\w+)*)", prose(page)):
        functools.reduce(getattr, path.split("."), list_api.MODULES[module])
    folders = "benchmarks|codegen|docs|examples|fusetrace|ir|runtime|tests|tools|tracer"
    paths = re.findall(rf"[` ]((?:{folders})/[\w/]*(?:\.\w+)?)[` ]", prose(page))
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_architecture_pages_listings_are_real(tmp_path, monkeypatch):
    text = (ROOT / "docs" / "architecture.md").read_text()
    (_, source), *listings = FENCE.findall(text[text.index("## One softmax") : text.index("## Glossary")])
    monkeypatch.setenv("FUSETRACE_DUMP", str(tmp_path))
    monkeypatch.setattr("fusetrace.codegen.pipeline.host", lambda: AVX2)
    texts = []
    monkeypatch.setattr(ft, "jit", lambda f: lambda x: texts.extend(map(ft.lower(f, x).dump, ["loops", "llvm"])))
    exec(compile(source, "example.py", "exec"), {"__name__": "page"})
    texts += [path.read_text() for path in tmp_path.iterdir()]
    dumps = [[line.partition("  #")[0].rstrip() for line in text.splitlines()] for text in texts]
    assert len(listings) == 6
    for _, listing in listings:
        lines = [line for line in listing.splitlines() if line.strip() not in ("", "...")]
        assert any(all(line in rest for line in lines) for rest in map(iter, dumps)), listing


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


def test_the_api_reference_is_current():
    assert list_api.PAGE.read_text() == list_api.page(), "run `python tools/list_api.py`"


def test_every_public_name_has_a_summary():
    entries = [entry for module in list_api.MODULES.values() for entry in list_api.entries(module)]
    assert not [call for call, value in entries if not list_api.summary(value)]


def test_docstrings():
    names = [m.name for m in pkgutil.walk_packages(ft.__path__, "fusetrace.")]
    modules = [importlib.import_module(name) for name in names if ".tracer" not in name]  # it borrows NumPy's
    results = [doctest.testmod(module, extraglobs={"np": np}) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


def small_gpt2():
    layers = {"ln_1": (24,), "attn.c_attn": (24, 72), "attn.c_proj": (24, 24), "ln_2": (24,)}
    layers |= {"mlp.c_fc": (24, 96), "mlp.c_proj": (96, 24)}
    shapes = {f"h.{n}.{name}": shape for n in range(2) for name, shape in layers.items()} | {"ln_f": (24,)}
    shapes = {
        f"{name}.{part}": s[-1:] if part == "bias" else s for name, s in shapes.items() for part in ("weight", "bias")
    }
    shapes |= {"wte.weight": (101, 24), "wpe.weight": (32, 24)}
    return {name: normal(*shape, dtype=np.float32, seed=n) / 3 for n, (name, shape) in enumerate(shapes.items())}


@pytest.mark.needs("cc")
def test_a_c_program_gives_numpys_tokens(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example, w = runpy.run_path(ROOT / "examples" / "gpt2_library.py"), small_gpt2()
    plain = lambda ids: example["gpt2"].forward.__wrapped__(w, ids, 2, 3)
    program = example["build"](tmp_path, w, 2, 3)
    for prompt in ([5], [9, 0, 100]):
        assert example["run"](program, prompt, 25) == example["gpt2"].generate(plain, prompt, 25, 32)


def test_gpt2_gives_numpys_tokens_with_small_weights():
    example, w = runpy.run_path(ROOT / "examples" / "gpt2.py"), small_gpt2()
    compiled, plain = (lambda ids, f=f: f(w, ids, 2, 3) for f in (example["forward"], example["forward"].__wrapped__))
    np.testing.assert_allclose(compiled(np.arange(17)), plain(np.arange(17)), atol=1e-4)
    assert example["generate"](compiled, [5, 7], 20, 17) == example["generate"](plain, [5, 7], 20, 17)


@pytest.mark.parametrize(
    "name",
    [
        "demo",
        "straight_through",
        "implicit_gradient",
        "per_example_gradients",
        "fit_ode",
        "numba_kernel",
        "gaussian_process",
        pytest.param("kalman_library", marks=pytest.mark.needs("cc")),
        "hamiltonian_sampler",
        "sparse_inverse_problem",
    ],
)
def test_example(name, capsys):
    """Each example checks its own result."""
    runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
    assert capsys.readouterr().out
