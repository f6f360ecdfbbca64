"""Whatever changes between calls, a compiled function agrees with the plain one, warns, or is refused."""

import copy
import gc
import importlib
import linecache
import os
import queue
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import scipy.sparse.linalg
from oracle import assert_same
from state_scenarios import CONFIG, LIBRARY, SCENARIOS

import fusetrace as ft
from fusetrace.tracer import sources
from fusetrace.tracer.array import Tracer

X = np.array([1.0, 2.0])
PRELUDE = "import functools, os, sys\nimport numpy as np\nimport fusetrace as ft\nimport lib\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Makes a module from a scenario's text, in a world that earlier ones have left no trace in."""
    (installed := tmp_path / "installed").mkdir()
    (installed / "lib.py").write_text(LIBRARY)
    (tmp_path / "cfg.py").write_text(CONFIG)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(installed)
    folders = (*sources._library_folders(), str(installed))
    monkeypatch.setattr(sources, "_library_folders", lambda: folders)

    def forget():
        os.environ.pop("FT_K", None)
        for name in ("cfg", "lib", "late_cfg"):
            sys.modules.pop(name, None)

    def load(source, has_source=True):
        forget()
        importlib.invalidate_caches()
        module, file = types.ModuleType("scenario"), tmp_path / "scenario.py"
        file.write_text(PRELUDE + source + "\n")
        linecache.checkcache()
        exec(compile(file.read_text(), str(file) if has_source else "<no source>", "exec"), vars(module))
        return module

    yield load
    forget()


def history(module, f, change):
    """The results of five calls, with the module's state after each."""
    seen = []
    for n in range(5):
        result = f(X + n)
        assert not tracers_in(module), "a traced array was left behind"
        seen.append(copy.deepcopy([result, getattr(module, "state", list)()]))
        exec(change, vars(module))
    return seen


def tracers_in(module):
    """Those that the user's two modules lead to, other than through a library's code."""
    own, seen = [module, sys.modules.get("cfg")], set()
    stack = [x for m in own if m for name, x in vars(m).items() if not name.startswith("__")]
    while stack:
        obj = stack.pop()
        if issubclass(type(obj), Tracer):
            return [obj]
        is_foreign = issubclass(type(obj), type) and obj.__module__ not in ("scenario", "cfg", "lib")
        if id(obj) in seen or is_foreign or type(obj) is types.ModuleType or "fusetrace" in str(type(obj)):
            continue
        seen.add(id(obj))
        stack += (
            [vars(obj), obj.__closure__, obj.__defaults__] if type(obj) is types.FunctionType else gc.get_referents(obj)
        )
    return []


CASES = [(name, has_source) for name, x in SCENARIOS.items() for has_source in (True, False)[: 2 - x.needs_source]]


@pytest.mark.parametrize(("name", "has_source"), CASES)
def test_a_change_between_calls(name, has_source, load):
    source, change, outcome, most_traces, _ = SCENARIOS[name]
    module = load(source, has_source)
    expected = history(module, module.f, change)
    module = load(source, has_source)
    f = ft.jit(module.f)
    if outcome == "refused":
        with pytest.raises(ft.TracingError):
            f(X)
        assert not tracers_in(module)
    elif outcome == "warns":
        with pytest.warns(UserWarning, match="traced") as caught:
            for _ in range(3):
                f(X)
                exec(change, vars(module))
        assert len(caught) == 1
        assert "Snapshot" in summary_of(load(source, has_source).f)
    else:
        assert_same(history(module, f, change), expected, rtol=1e-12)
        assert f.cache_info().traces <= (most_traces or 5)


def summary_of(f):
    with warnings.catch_warnings(action="ignore"):
        return ft.lower(f, X).summary()


def test_the_summary_lists_each_snapshot_with_its_line(load):
    module = load("import time\ndef f(x):\n  x = x * lib.twice(2)\n  return x * time.time()")
    paragraphs = [" ".join(p.split()) for p in summary_of(module.f).split("\n\n") if p.startswith("Snapshot")]
    assert paragraphs == [
        "Snapshot source scenario.py:7 of lib.twice() which is taken to give the same in every call",
        "Snapshot source scenario.py:8 of time.time() which may change, and is not read again",
    ]
    assert "Snapshot" not in summary_of(lambda x: x * np.sqrt(2.0) * len(os.path.join("a", "b")))


def test_a_snapshot_warns_once_at_its_line_however_many_traces_there_are():
    f = ft.jit(lambda x: x * time.time())
    with pytest.warns(UserWarning, match="pass the value as an argument") as caught:
        f(X), f(X[:1])
    assert [(x.filename, x.lineno) for x in caught] == [(__file__, f.__wrapped__.__code__.co_firstlineno)]


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("LR = 1.0", "LR"),
        ("D = {'lr': 1.0}", "D['lr']"),
        ("D = {'lr': 1.0, 'w': np.ones(2)}", "D['lr']"),
        ("class C: lr = 1.0", "C.lr"),
        ("class C: lr = np.ones(2)", "C.lr"),
        ("class C: pass\nc = C()\nc.lr = 1.0", "c.lr"),
        ("import cfg\ncfg.K = 1.0", "cfg.K"),
    ],
)
def test_another_threads_write_is_kept_and_never_replayed(source, place, load):
    module = load(f"{source}\ndef f(x):\n  y = x * {place}\n  reached.set()\n  written.wait()\n  return y")
    module.reached, module.written = threading.Event(), threading.Event()
    first = eval(place, vars(module))

    def write():
        module.reached.wait()
        exec(f"{place} = 5.0", vars(module))
        module.written.set()

    (thread := threading.Thread(target=write)).start()
    f = ft.jit(module.f)
    assert_same(f(X), X)
    thread.join()
    assert eval(place, vars(module)) == 5
    assert_same(f(X), 5 * X)
    module.first = first
    exec(f"{place} = first", vars(module))
    for _ in range(2):
        assert_same(f(X), X)
        assert eval(place, vars(module)) is first


def test_another_threads_write_to_a_global_during_a_loop(load):
    source = "LR = 1.0\nclass C:\n  def rate(s): return LR\nc = C()\ndef f(x):\n  for _ in range(300):\n"
    module = load(source + "    x = x + LR * bool(c)\n    go.put(1)\n    with gate: pass\n  return x")
    module.go, module.gate = queue.SimpleQueue(), threading.Lock()
    module.gate.acquire()
    thread = threading.Thread(target=lambda: (module.go.get(), setattr(module, "LR", 5.0), module.gate.release()))
    thread.start()
    f = ft.jit(module.f)
    assert_same(f(X), X + 300)
    assert module.LR == 5
    module.LR = 1.0
    assert_same((f(X), module.LR), (X + 300, 1.0))


@pytest.mark.parametrize(
    "source",
    [
        "T = dict.fromkeys(range({n}), 1.0)\nf = lambda x: x * T[3]",
        "T = [1.0] * {n}\nf = lambda x: x * T[3]",
        "T = [np.ones(2) for _ in range({n})]\nf = lambda x: x * T[3] if x.ndim > 5 else x",
    ],
)
def test_the_guards_of_a_call_do_not_grow_with_what_it_does_not_read(source, load):
    counts = []
    for n in (300, 30_000):
        (f := ft.jit(load(source.format(n=n)).f))(X)
        counts.append(len(f._plans._traces[0][0].mapping.guards))
    assert counts[0] == counts[1] < 30


def test_c_code_that_rejects_a_traced_array_is_still_named_when_its_call_is_watched():
    factors = scipy.sparse.linalg.splu(scipy.sparse.csc_array(np.eye(2)))
    with pytest.raises(ft.TracingError, match="solve cannot be traced"):
        ft.jit(lambda x: factors.solve(x))(X)
