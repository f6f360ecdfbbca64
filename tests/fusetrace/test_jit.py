"""`jit` and `lower` as users meet them."""

import collections
import inspect
import math
import pickle
import sys

import cloudpickle
import numpy as np
import pytest
from oracle import check, without_source
from processes import run

import fusetrace as ft

X = np.arange(3.0)
Point = collections.namedtuple("Point", "x y")


@ft.jit
def scaled(x, k=2, *, shift=0.0):
    """Scale and shift."""
    return x * k + shift


def test_it_looks_like_the_function():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scale and shift.")
    assert str(inspect.signature(scaled)) == "(x, k=2, *, shift=0.0)"
    assert scaled(shift=1.0, x=X).tolist() == [1, 3, 5]


def test_it_pickles_as_a_plain_function_does():
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    local = ft.jit(lambda x: x * X)
    local(X)
    assert pickle.loads(cloudpickle.dumps(local))(X).tolist() == [0, 1, 4]


def test_trees_go_in_and_out():
    tree = {"b": [X, None, "text"], "a": Point(X + 1, 2.5), "o": collections.OrderedDict(n=3)}
    check(lambda t: {"z": t["a"]._replace(x=t["b"][0] * t["a"].y), "rest": (t["o"], t["b"][1:], list(t))}, tree)


def test_a_float_becomes_static_only_when_its_value_is_needed():
    f = ft.jit(without_source(lambda x, a, b: x * math.sqrt(a) + b if a > 1 else -x))
    assert [f(X, a, b)[1] for a, b in [(4.0, 1.0), (4.0, 2.0), (9.0, 0.0), (0.5, 0.0)]] == [3, 4, 3, -1]
    assert f.cache_info().traces == 3
    assert f.cache_info().last_retrace.startswith("a has another value")


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "sizes"}])
def test_a_static_array_may_be_branched_on(options):
    f = ft.jit(**options)(lambda x, sizes: x[: sizes[0]])
    assert [len(f(X, np.array([n]))) for n in (1, 2)] == [1, 2]
    assert len(f(X, sizes=np.array([3]))) == 3


def test_bad_options_are_refused():
    for options in [{"static_argnums": 2}, {"static_argnames": "y"}, {"device": "tpu"}]:
        with pytest.raises(ValueError, match=r"no argument|unknown device"):
            ft.jit(lambda x: x, **options)


def test_many_retraces_warn_once_with_the_cause():
    f = ft.jit(lambda x, step: x + len("." * step))
    with pytest.warns(UserWarning, match="because step is no longer") as caught:
        for step in range(40):
            f(X, step)
    assert len(caught) == 1


def test_a_failed_trace_leaves_the_function_usable():
    f = ft.jit(lambda x: x.reshape(2, 2))
    with pytest.raises(ValueError, match="reshape"):
        f(X)
    assert (f(np.ones(4)).shape, f.cache_info().traces) == ((2, 2), 1)


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("FUSETRACE_DISABLE_JIT", "1")
    f = ft.jit(lambda x: x[x > 0])
    assert (f(X).tolist(), f.cache_info().traces) == ([1, 2], 0)


def test_lower_shows_five_stages_and_runs_nothing():
    def step(w):
        w += np.exp(w) * 1

    lowered = ft.lower(step, w := np.zeros(64))
    assert not w.any()
    assert str(lowered) == lowered.dump("traced")
    assert f"test_jit.py:{step.__code__.co_firstlineno + 1}" in str(lowered)
    assert "multiply" in lowered.dump("traced") and "multiply" not in lowered.dump("optimized")
    for stage, text in {"loops": "vector for", "llvm": "x double>", "asm": "kernel0"}.items():
        assert text in lowered.dump(stage)
    with pytest.raises(ValueError, match="'loops'"):
        lowered.dump("machine")


def test_every_pass_can_be_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSETRACE_DUMP", str(tmp_path))
    ft.jit(np.negative)(X)
    steps = [path.name.split("-")[-1] for path in sorted(tmp_path.iterdir())]
    assert [step for step in steps if step.startswith(("traced", "simplify", "loops", "llvm"))] == [
        "traced.ir",
        "simplify.ir",
        "loops.txt",
        "llvm.ll",
    ]


def test_a_function_jitted_under_another_name_pickles():
    assert pickle.loads(pickle.dumps(ft.jit(np.sum)))(X) == 3


def test_a_function_of_main_goes_by_value_with_cloudpickle(tmp_path):
    path = tmp_path / "f.pickle"
    run(f"import cloudpickle\n@ft.jit\ndef f(x): return x + 1\ncloudpickle.dump(f, open({str(path)!r}, 'wb'))")
    assert pickle.loads(path.read_bytes())(X)[0] == 1


def test_static_results_are_not_shared_and_never_the_text_of_a_traced_array():
    f = ft.jit(lambda x: (x, {1}))
    f(X)[1].add(2)
    assert f(X)[1] == {1}
    with pytest.raises(ft.TracingError, match="format it outside"):
        ft.jit(lambda x: f"{x.sum():.2f}")(X)


def test_llvm_is_loaded_only_to_compile():
    assert run("import sys; ft.grad(np.sin)(1.0); ft.jit(np.sin); print('llvmlite' in sys.modules)") == "False"


def test_a_later_call_runs_no_python():
    f, x, frames = ft.jit(lambda x, y=1.0: x + y), np.ones(3), []
    f(x), f(x, y=2.0)
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code) if event == "call" else None)
    results = f(x), f(x, y=3.0)
    sys.setprofile(None)
    assert frames == []
    assert [results[0][0], results[1][0], type(f).__call__(f, x, y=4.0)[0]] == [2, 4, 5]
