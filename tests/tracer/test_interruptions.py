"""However a trace ends, by Ctrl-C or by a fork, the process and the user's objects are left as they were."""

import collections
import contextlib
import gc
import inspect
import itertools
import sys
from types import ModuleType

import numpy as np
import pytest
from processes import run

import fusetrace as ft
from fusetrace.runtime import activity
from fusetrace.tracer.trace import active


def watched(call, at_each_moment):
    """Run `call`, and `at_each_moment` wherever Python looks for signals: as a function starts, and after a C call."""

    def profile(frame, event, _):
        # Python drops an exception in a finalizer, and a generator that is resumed may be in one.
        is_droppable = frame.f_code.co_name == "__del__" or frame.f_code.co_flags & inspect.CO_GENERATOR
        if event in ("call", "c_return") and not is_droppable:
            at_each_moment(frame)

    try:
        sys.setprofile(profile)
        call()
    finally:
        sys.setprofile(None)


def distinct_moments(call):
    """The first and the last time that `call` passes each of the places where it may be interrupted."""
    times, clock = collections.defaultdict(list), itertools.count()
    watched(call, lambda frame: times[frame.f_code, frame.f_lasti].append(next(clock)))
    return sorted({moment for passes in times.values() for moment in (passes[0], passes[-1])})


def interrupt(call, moment):
    clock = itertools.count()

    def strike(_):
        if next(clock) == moment:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        watched(call, strike)


def assert_process_is_as_usual():
    assert (type(np), gc.isenabled(), active(), activity.is_diverted.value) == (ModuleType, True, None, 0)


class Stop(Exception):
    pass


@pytest.fixture
def _no_collections():
    """A collection runs callbacks and finalizers at moments that differ from run to run."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.usefixtures("_no_collections")
def test_ctrl_c_at_every_moment_of_tracing(monkeypatch):
    class C:
        W = np.arange(3.0)

    class Model:
        def __init__(self):
            self.rate, self.words = 2.0, list(range(300))

    weights, model, state = C.W, Model(), {"last": 0.0, "name": "s"}
    members = dict(vars(C)), dict(vars(Model))

    def f(x, options):
        state["last"] = x * C.W * model.rate
        return state["last"]

    def stop(*_):
        raise Stop

    def trace():
        with contextlib.suppress(Stop):
            ft.jit(f)(np.ones(3), options)

    options = {"a": 1, "b": [2]}
    with monkeypatch.context() as patch:
        patch.setattr("fusetrace._jit.plans.Plans.compile", stop)
        trace()
        moments = distinct_moments(trace)
        for moment in moments:
            interrupt(trace, moment)
            assert_process_is_as_usual()
            assert (dict(vars(C)), dict(vars(Model))) == members and C.W is weights, moment
            assert type(state["last"]) is float and options == {"a": 1, "b": [2]}, moment
    assert len(moments) > 300
    assert ft.jit(f)(np.ones(3), options).tolist() == [0, 2, 4]


def test_a_collector_that_the_user_paused_stays_paused():
    gc.disable()
    try:
        ft.jit(np.negative)(1.0)
        assert not gc.isenabled()
    finally:
        gc.enable()


FORK = """
import gc, os, signal, sys, threading, time, types
class C:
    W = np.ones(3)
weights, inside, may_go_on = C.W, threading.Event(), threading.Event()
def wait_here(*_):
    if threading.current_thread().name == "compiler":
        inside.set()
        may_go_on.wait(PATIENCE)
def f(x):
    return x * C.W
jitted = ft.jit(f)
SET_UP
thread = threading.Thread(target=lambda: jitted(np.ones(3)), name="compiler")
thread.start()
assert inside.wait(50)
if not (child := os.fork()):
    signal.alarm(40)
    assert gc.isenabled() and type(np) is types.ModuleType and vars(C)["W"] is weights
    assert jitted(np.ones(3)).sum() == 3 and ft.jit(np.sum)(ft.random.random(2) * 0) == 0
    os._exit(0)
may_go_on.set()
thread.join()
print(os.waitpid(child, 0)[1], jitted(np.ones(3)).sum(), gc.isenabled())
"""
WRAP = "import {0} as m; usual = m.{1}; m.{1} = lambda *args: (wait_here(), usual(*args))[1]"
FINDER = """
class Finder:
    def find_spec(self, name, *_):
        if name == "fusetrace.runtime.native.entry":
            wait_here()
sys.meta_path.insert(0, Finder())
"""
FORGET_SYSCONFIG = "import sysconfig as s; s._CONFIG_VARS, s._CONFIG_VARS_INITIALIZED = None, False; "


@pytest.mark.parametrize(
    ("set_up", "patience"),
    [
        (WRAP.format("fusetrace.tracer.function", "collect_rebindings"), 50),
        (WRAP.format("fusetrace.codegen.pipeline", "plan"), 50),
        (WRAP.format("fusetrace.codegen.llvm.machine", "_cleaned"), 0.5),  # the fork waits for these three
        (FINDER, 0.5),
        (FORGET_SYSCONFIG + WRAP.format("sysconfig", "_init_posix"), 0.5),
    ],
    ids=["tracing", "planning", "in LLVM", "importing", "in sysconfig"],
)
def test_a_fork_while_another_thread_compiles(set_up, patience, tmp_path):
    script = FORK.replace("SET_UP", set_up).replace("PATIENCE", str(patience))
    assert run(script, FUSETRACE_CACHE_DIR=tmp_path) == "0 3.0 True"
