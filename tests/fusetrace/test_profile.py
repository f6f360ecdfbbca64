"""`ft.profile`, repeats in the summary, the map for perf, and the line of progress. No test depends on a time."""

import io
import os
import re
import threading
from pathlib import Path

import numpy as np
import processes
import pytest
from oracle import assert_same

import fusetrace as ft
from fusetrace import nn
from fusetrace._inspect.timings import Timings
from fusetrace._io import progress

X = np.ones((256, 256))
LAYERS = [{"up": X.copy(), "down": X.copy()} for _ in range(30)]


def linear(x, w):
    return x @ w


def block(x, layer):
    h = linear(x, layer["up"])
    return linear(h, layer["down"])


def model(x, layers):
    for layer in layers:
        x = block(x, layer)
    return x


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def test_repeats_are_listed_once_by_their_calls_and_arrays():
    up, down = ft.lower(model, X, LAYERS).summary().split("\n\n")[-2:]
    assert up.startswith("G1, G3, G5, ... (30 times)\n")
    assert f"model:{line_of(model, 2)} > block:{line_of(block, 1)} > linear:{line_of(linear, 1)}\n" in up
    assert f"block:{line_of(block, 2)} >" in down
    assert "layers[*]['up']" in up and "down" not in up and "layers[*]['down']" in down


def test_the_backward_pass_is_named():
    summary = ft.lower(ft.grad(lambda x: np.sin(block(x, LAYERS[0])).sum()), X).summary()
    assert [line.endswith("(backward)") for line in re.findall("calls .*", summary)] == [False, False, True, True]


def with_times(profile, nanoseconds):
    """The rows of both tables, if each run of launch n took `nanoseconds(n)`."""
    old, groups = profile._timings, profile._lowered._groups
    launches = np.array([[nanoseconds(n) * runs, runs] for n, (_, runs) in enumerate(sum(old.measured, []))])  # noqa: RUF017
    _, *tables = Timings(old.program, groups, launches, old.sizes).text(1.0, None).split("\n\n")
    return [[line.split() for line in table.splitlines()[1:]] for table in tables]


def test_the_slowest_come_first_with_their_rates():
    profile = ft.profile(model, X / 256, [{key: x / 256 for key, x in layer.items()} for layer in LAYERS[:3]])
    assert profile._timings.seconds > 0 and min(time for own in profile._timings.measured for time, _ in own) > 0
    (first, arrays, second, _), (line,) = with_times(profile, lambda n: 3e6 if n % 2 else 1e6)
    assert first[:7] == ["9.00", "ms", "75.0%", "3", f"{3 * X.nbytes / 3e6:.2f}", f"{2 * 256**3 / 3e6:.1f}", "G2"]
    assert (second[:4], arrays[-1]) == (["3.00", "ms", "25.0%", "3"], "layers[*]['down']")
    assert line == ["12.0", "ms", "100.0%", f"test_profile.py:{line_of(linear, 1)}", "return", "x", "@", "w"]
    assert "in 1 more" in profile.summary(rows=1) and "more" not in str(profile)


def test_loops_and_branches_count_their_runs():
    def settle(x):
        for n in range(100):
            x = np.tanh(x @ X) if n % 10 == 0 else np.exp(-x @ X)
        return x

    runs = {timing.repeats.facts["operations"]: timing.runs for timing in ft.profile(settle, X)._timings.by_group}
    assert [count for name in ("tanh", "exp") for ops, count in runs.items() if name in ops] == [10, 90]


def labels(profile):
    """The two lines of text of each group, in the order of the program."""
    rows = with_times(profile, lambda _: 1e3)[0]
    return [label[1:] for label in sorted((a[6], " ".join(a[7:]), " ".join(b)) for a, b in zip(rows[::2], rows[1::2]))]


def test_packing_and_copies_say_what_they_are_for():
    def repeat(x, w):
        for _ in range(50):
            x = np.tanh(x @ w)
        return x

    loop, body = (f"test_profile.py:{line_of(repeat, n)}" for n in (1, 2))
    found = labels(ft.profile(repeat, X, X.copy()))
    assert found[:3] == [(f"for the loop at {loop}", "copy of x"), (body, "packing of w"), (body, "matmul")]
    assert labels(ft.profile(lambda x: (x, x.copy()), X)) == [("for the result", "copy of x")]


def test_a_bare_layer_goes_by_its_name():
    profile = ft.profile(nn.Linear(256, 8, bias=False), X)
    assert {place for place, _ in labels(profile)} == {"Linear"}
    assert with_times(profile, lambda _: 1e3)[1][0][3:] == ["inside", "Linear"]


def test_sizes_that_vary_have_their_real_values():
    profile = ft.profile(ft.jit(lambda x: x * 2 + 1, shapeless=True), np.ones(500_000))
    assert with_times(profile, lambda _: 1e6)[0][0][4:6] == ["8.00", "1.00"]


def test_work_that_cannot_be_counted_has_no_rate():
    def halve(x):
        while x > 1:
            x /= 2
        return x

    for profile in (ft.profile(np.sort, np.ones(999)), ft.profile(halve, np.float64(99))):
        assert with_times(profile, lambda _: 1e3)[0][0][5] == "-"


def test_a_profile_changes_nothing():
    rng, state = np.random.default_rng(0), {"count": np.zeros(1)}

    def step(x):
        x += rng.normal(size=x.shape) + ft.random.normal()
        state["count"] = state["count"] + 1
        return x[x > 0]

    ft.random.seed(3)
    ft.profile(step, (x := np.zeros(8))[::2])
    drawn = rng.normal(), ft.random.normal()
    ft.random.seed(3)
    assert_same((x, state["count"]), (np.zeros(8), np.zeros(1)))
    assert drawn == (np.random.default_rng(0).normal(), ft.random.normal())


def test_errors_and_empty_programs():
    with pytest.raises(IndexError):
        ft.profile(lambda x, n: x[n], X, np.int64(999))
    with pytest.raises(ValueError, match="nsys"):
        ft.profile(ft.jit(np.sin, device="cuda"), X)
    assert "in 0 launches" in str(ft.profile(lambda x: None, 1.0))


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_the_perf_map_names_the_code_at_each_address(cache, tmp_path):
    script = """
        import ctypes, os
        f = ft.jit(lambda x: np.tanh(x @ x))
        f(np.ones((300, 300)))
        print(os.getpid(), f._plans._traces[0][0].executable.address)
    """
    if cache == "warm":
        pid, _ = processes.run(script, FUSETRACE_CACHE_DIR=tmp_path).split()
        assert not os.path.exists(f"/tmp/perf-{pid}.map")
    pid, address = processes.run(script, FUSETRACE_PERF_MAP=1, FUSETRACE_CACHE_DIR=tmp_path).split()
    path = Path(f"/tmp/perf-{pid}.map")
    rows = [line.split(" ", 2) for line in path.read_text().splitlines()]
    path.unlink()
    spans = {name: range(int(start, 16), int(start, 16) + int(size, 16)) for start, size, name in rows}
    assert spans["<lambda>: fusetrace_program"].start == int(address)
    assert {"<lambda>: kernel0 (<string>:4)", "fusetrace: fusetrace_run_table"} <= spans.keys()
    ordered = sorted(spans.values(), key=lambda span: span.start)
    assert all(a.stop <= b.start for a, b in zip(ordered, ordered[1:]))  # noqa: RUF007


class Terminal(io.StringIO):
    written = None

    def isatty(self):
        return True

    def write(self, text):
        self.written.set()
        return super().write(text)


class Notebook(Terminal):
    __module__ = "ipykernel.iostream"

    def isatty(self):
        return False


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_long_compilation_shows_its_phase_and_erases_that(kind, monkeypatch):
    from fusetrace.codegen.llvm import machine

    def slow(*args, original=machine.object_files):
        while "machine code" not in stream.getvalue():
            assert stream.written.wait(60)
            stream.written.clear()
        return original(*args)

    (stream := kind()).written = threading.Event()
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(machine, "object_files", slow)
    monkeypatch.setattr(progress, "_DELAY", 0)
    ft.jit(linear)(np.ones((len(kind.__module__), 77)), np.ones(77))
    *_, shown, blank, end = stream.getvalue().split("\r")
    assert re.fullmatch(r"fusetrace: compiling linear, \d+ s: generating machine code *", shown)
    assert (blank, end) == (" " * len(shown), "")


@pytest.mark.parametrize(("kind", "delay"), [(io.StringIO, 0), (Terminal, 1000)], ids=["a log", "a quick one"])
def test_no_progress_elsewhere(kind, delay, monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := kind())
    monkeypatch.setattr(progress, "_DELAY", delay)
    ft.jit(linear)(X, X)
    assert not stream.getvalue()
