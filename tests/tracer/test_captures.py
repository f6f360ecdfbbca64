"""What a function reads besides its arguments is read again on every call."""

import collections
import dataclasses
import functools
import threading
import types

import numpy as np
import pytest

import fusetrace as ft

X = np.ones(2)


def module(source, **names):
    result = types.ModuleType("users_module")
    vars(result).update(np=np, ft=ft, **names)
    exec(source, vars(result))
    return result


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda i: W[i]",
        "def helper(i): return np.take(W, i)\nf = lambda i: helper(i)",
        "def make(w): return lambda i: w[i]\nf = make(W)",
        "def f(i, w=W): return w[i]",
        "def f(i, *, w=W): return w[i]",
        "import functools\nf = functools.partial(lambda w, i: w[i], W)",
        "P = {'layers': [(None, W)]}\nf = lambda i: P['layers'][0][1][i]",
        "class M:\n  def __init__(s): s.w = W\n  def __call__(s, i): return s.w[i]\nf = M()",
        "class M:\n  __slots__ = 'w'\n  def get(s, i): return s.w[i]\nm = M(); m.w = W; f = m.get",
        "class M:\n  w = W\nclass N(M): pass\nn = N(); f = lambda i: n.w[i]",
        "class M:\n  @property\n  def w(s): return W\n  @staticmethod\n  def g(i): return M().w[i]\nf = M.g",
        "import types\nother = types.ModuleType('other'); other.table = W\nf = lambda i: other.table[i]",
        "inner = ft.jit(lambda i: W[i])\nf = lambda i: inner(i) + 0 * inner(0)",
        "take = W.take\nf = lambda i: take(i)",
        "def f(i, n=2): return f(i, n - 1) if n else W[i]",
        "@np.errstate(all='ignore')\ndef f(i): return [W[j] for j in [i]][0]",
    ],
)
def test_a_captured_array_is_live_and_can_be_indexed(source):
    m = module(source, W=np.arange(3.0))
    f, ids = ft.jit(m.f), np.array([2, 0])
    assert f(ids).tolist() == [2, 0]
    m.W += 10
    assert f(ids).tolist() == [12, 10]
    assert f.cache_info().traces == 1
    assert type(m.f(ids)) is np.ndarray


def test_rebinding_a_global_array_or_function_is_seen():
    m = module("act = np.negative\nf = ft.jit(lambda x: act(x * W))", W=np.array([1.0, 2]))
    m.f(X)
    m.W = np.array([3.0, 4])
    assert (m.f(X).tolist(), m.f.cache_info().traces) == ([-3, -4], 1)
    m.act = np.square
    assert m.f(X).tolist() == [9, 16]
    assert "act" in m.f.cache_info().last_retrace


def test_a_redefined_method_is_seen():
    m = module("class M:\n  def k(s): return 2\nm = M()\nf = ft.jit(lambda x: x * m.k())")
    m.f(X)
    m.M.k = lambda self: 3
    assert m.f(X)[0] == 3


def test_a_captured_array_whose_value_is_needed_is_guarded_on_it():
    m = module(
        "f = ft.jit(lambda x: x[mask].sum() * np.median(W))", mask=np.array([True, False]), W=np.array([1.0, 2, 9])
    )
    assert (m.f(X), m.f(X), m.f.cache_info().traces) == (2, 2, 1)
    m.mask[1] = True
    assert m.f(X) == 4
    m.W[1] = 3
    assert m.f(X) == 6


def test_writes_and_assignments_to_captured_state_happen_once_a_call():
    source = """
def make():
    total = np.zeros(2)
    @ft.jit
    def step(x):
        global W, last
        nonlocal total
        V[0] += 1
        W = W * 2
        total = total + x
        last = x + 1
    return step, lambda: total
"""
    m = module(source, W=np.ones(2), V=np.zeros(1))
    step, total = m.make()
    first = m.W
    for _ in range(3):
        step(X)
    assert (m.W[0], m.V[0], total()[0], m.last[0], first[0]) == (8, 3, 3, 2, 1)
    assert step.cache_info().traces <= 2


def test_bookkeeping_happens_only_when_tracing():
    m = module(
        "calls = 0\nlog = []\n@ft.jit\ndef f(x):\n  global calls\n  calls += 1\n  log.append('traced')\n  return x * W",
        W=X * 2,
    )
    for _ in range(3):
        m.f(X)
    assert (m.calls, m.log, m.f.cache_info().traces) == (1, ["traced"], 1)


def test_a_counter_that_is_read_is_never_frozen():
    m = module("t = 0\n@ft.jit\ndef f(x):\n  global t\n  t += 1\n  return x * t")
    assert [m.f(X)[0] for _ in range(3)] == [1, 2, 3]


@dataclasses.dataclass
class Model:
    w: np.ndarray
    scale: float = 1.0

    @ft.jit
    def step(self, g):
        self.w = self.w - self.scale * g
        return self


def test_an_instance_is_a_tree_of_its_arrays():
    model = Model(np.zeros(2))
    model.step(X)
    returned = model.step(X)
    assert (model.w[0], returned.w[0], Model.step.cache_info().traces) == (-2, -2, 1)
    assert returned is model
    model.scale = 3.0
    assert model.step(X).w[0] == -5
    assert "self.scale" in Model.step.cache_info().last_retrace


def test_rebinding_entries_reaches_the_caller():
    @ft.jit
    def f(state):
        state["a"], state["b"][0] = state["b"][0], state["a"] + 1

    for _ in range(2):
        state = {"a": np.zeros(1), "b": [second := np.ones(1) * 5]}
        f(state)
        assert state["a"] is second and state["b"][0] == 1


@pytest.mark.parametrize("state", [{"a": X}, {}, collections.OrderedDict(n=1)])
def test_a_new_entry_reaches_the_caller(state):
    f, before = ft.jit(lambda d, x: d.update(new=x + 1)), list(state)
    for n in range(2):
        f(given := state.copy(), X * n)
        assert list(given) == [*before, "new"] and given["new"].tolist() == [n + 1] * 2
    assert f.cache_info().traces == 1


def test_objects_that_point_back_at_their_parent():
    parent = types.SimpleNamespace(w=np.ones(2))
    parent.child = types.SimpleNamespace(parent=parent)
    assert ft.jit(lambda p: p.child.parent.w * (p.child.parent is p))(parent)[0] == 1


def test_a_new_lambda_with_the_same_code_does_not_retrace():
    apply = ft.jit(lambda g, x: g(x))
    assert [apply(lambda x: x * w, X)[0] for w in (X * 2, X * 3)] == [2, 3]  # noqa: B023
    assert apply.cache_info().traces == 1


def test_other_threads_see_the_real_arrays_during_a_trace():
    m = module("class M:\n  w = W\ndef f(x):\n  look()\n  return x * W * M.w", W=X * 2)
    seen = []

    @functools.cache  # which hides it from the walk
    def look():
        thread = threading.Thread(target=lambda: seen.extend(map(type, [m.W, m.M.w, np.zeros(1)])))
        thread.start()
        thread.join()

    m.look = look
    assert ft.jit(m.f)(X)[0] == 4
    assert seen == [np.ndarray] * 3
    assert vars(m.M)["w"] is m.W


@pytest.mark.parametrize("draw", ["np.random.rand(2)", "rng.random(2)", "rand(2)"])
def test_numpys_random_numbers_are_new_in_each_call(draw):
    m = module(f"f = ft.jit(lambda x: x + {draw})", rng=np.random.default_rng(0), rand=np.random.rand)
    assert (m.f(X) != m.f(X)).all()


LAYERS = "class L:\n  def __init__(s): s.w = np.ones(2)\nls = [L(), L()]\n"
CHANGES = [  # a module with a function f, and what happens to it between calls
    ("first = True\ndef f(x):\n  global first\n  if first:\n    first = False\n    return x * 0\n  return x", ""),
    ("q = [1.0, 2.0, 3.0, 4.0]\nf = lambda x: x * q.pop()", ""),
    ("c = {}\nf = lambda x: x * c.setdefault('k', 3.0)", "c['k'] += 1"),
    ("done = False\ndef f(x):\n  global done\n  done = True\n  return x", "assert done; done = False"),
    (
        LAYERS
        + "frozen = {ls[0]}\ndef f(x):\n  for l in ls:\n    l.w -= x * (l not in frozen)\n  return ls[0].w + ls[1].w",
        "",
    ),
    (LAYERS + "rates = {ls[1]: 2.0}\nf = lambda x: sum(l.w * rates.get(l, 0) for l in ls)", "rates[ls[1]] += 1"),
    (LAYERS + "rates = {id(ls[1].w): 2.0}\nf = lambda x: sum(l.w * rates.get(id(l.w), 0) for l in ls)", ""),
    ("import argparse\nargs = argparse.Namespace(lr=1.0)\nf = lambda x: x * args.lr", "args.lr += 1"),
    ("import threading\nmine = threading.local()\nmine.k = 1\nf = lambda x: x * mine.k", "mine.k += 1"),
    ("import types\nd = {'k': 1}\np = types.MappingProxyType(d)\nf = lambda x: x * p['k']", "d['k'] += 1"),
    ("class B: k = 1\nclass D(B): pass\nd = D()\nf = lambda x: x * d.k", "D.k = d.k + 1"),
    ("class C: w1 = 1\nf = lambda x, i=1: x * getattr(C, f'w{i}')", "C.w1 += 1"),
    ("w = 1\nf = lambda x: x * globals()['w']", "w += 1"),
    (
        "import enum\nk = 1\nclass E(enum.Enum):\n  A = 1\n  def g(s): return k\na = E.A\nf = lambda x: x * a.g()",
        "k += 1",
    ),
    (
        "import sys, types\ncfg = sys.modules['users_cfg'] = types.ModuleType('users_cfg')\ncfg.W = np.ones(2)\n"
        "def f(x):\n  from users_cfg import W\n  return x * W",
        "cfg.W += 1",
    ),
    (
        "closed = []\nclass R:\n  def __del__(s): closed.append(1)\nr = R(); r.w = np.ones(2)\nf = lambda x: x * r.w",
        "import gc; gc.collect(); assert not closed",
    ),
]


@pytest.mark.parametrize(("source", "change"), CHANGES)
def test_a_compiled_function_follows_the_plain_one_as_things_change(source, change):
    def history(wrap):
        m = module(source)
        f = wrap(m.f)
        return [(f(X).tolist(), exec(change, vars(m))) for _ in range(3)]

    assert history(ft.jit) == history(lambda f: f)


def test_containers_that_turn_out_to_be_one():
    @ft.jit
    def f(p, q):
        p["w"] = p["w"] + 1
        return q["w"] * 1

    assert (f({"w": X}, {"w": X + 0})[0], f(d := {"w": X}, d)[0]) == (1, 2)


def test_a_captured_masked_array_is_guarded_with_its_mask():
    table, missing = np.ma.array([1, 999999], mask=[False, False]), np.ma.masked
    f = ft.jit(lambda x: x * table.count() * (missing is not None))
    assert f(1.0) == 2
    table[1] = np.ma.masked
    assert f(1.0) == 1
