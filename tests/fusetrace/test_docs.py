"""The code in the docs, docstrings and examples runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from oracle import normal

import fusetrace as ft

ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, scope)
    assert "ft" in scope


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
    ],
)
def test_example(name, capsys):
    """Each example checks its own result."""
    runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
    assert capsys.readouterr().out
