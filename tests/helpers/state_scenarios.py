"""Ways in which ordinary Python changes state between calls. `tests/tracer/test_state.py` runs them.

Each has a module with a function `f(x)`, in which `;;` is a new line, and a statement that runs after each call. If
the module has a function `state`, its result must agree too. `cfg` is another module of the user's, and `lib` is an
installed library's.
"""

from typing import NamedTuple

CONFIG = """
import numpy as np
from numpy import zeros

K, W, SETTINGS = 2.0, np.ones(2), {"k": 2.0}
TABLE = zeros(2)

def scaled(x):
    return x * K

def filled(x):
    out = zeros(2)
    out[0] = x[0]
    return out + TABLE
"""

LIBRARY = """
SETTING, OPTIONS, _registry = 2.0, {"k": 2.0}, {}

class Settings:
    level = 2.0

class Box:
    def __init__(self, value):
        self.value = value
    @property
    def doubled(self):
        return 2 * self.value
    @property
    def view(self):
        return Box(self.value)
    def get(self):
        return self.value
    def keep(self, value):
        self.value = value
    def __float__(self):
        return float(self.value)

class Chain:
    def __init__(self, *steps):
        self.steps = list(steps)
    def __getitem__(self, n):
        return self.steps[n]

def setting():
    return SETTING

def register(name, value):
    _registry[name] = value

def find(name):
    return _registry[name]

def twice(k):
    return 2 * k
"""


class Scenario(NamedTuple):
    source: str
    change: str = ""
    outcome: str = "agrees"  # or "warns", or "refused"
    traces: int | None = None  # the most for five calls
    needs_source: bool = False  # whether it takes the front end to see what happens


def s(source, change="", **options):
    return Scenario(source.replace(";;", "\n"), change, **options)


def warns(source, change="", **options):
    return s(source, change, outcome="warns", **options)


FRESH = "def f(x):;; new = {}().random(2);; differs = new != seen;; seen[:] = new;; return differs"
LAYER = "class L:;; def __init__(s, k=1.0): s.w, s.k = np.ones(2), k;;"
SIM = (
    "class Sim:;; def __init__(s): s.u, s.t = np.zeros(2), 0.0;;"
    " def step(s, x):;;  s.u += x;;  s.t += 0.5;;  return s.u * s.t;;sim = Sim();;state = lambda: (sim.u, sim.t);;"
)
BIG = "T = {n: float(n) for n in range(1000)};;"
PIPELINE = (
    "from sklearn.linear_model import LinearRegression;;from sklearn.pipeline import make_pipeline;;"
    "from sklearn.preprocessing import StandardScaler;;A, y = np.array([[0, 1.0], [1, 0], [2, 2]]), np.arange(3.0);;"
    "model = make_pipeline(StandardScaler(), LinearRegression()).fit(A, y);;"
)
REFIT = "y = y * 2; model.fit(A, y)"

SCENARIOS = {
    # Globals
    "a global number": s("K = 1.0;;f = lambda x: x * K", "K += 1", traces=2),
    "a global array, rebound": s("W = np.ones(2);;f = lambda x: x * W", "W = W + 1", traces=1),
    "a global string": s("M = 'a';;f = lambda x: x * len(M)", "M += 'a'"),
    "a global that comes to hide a built-in": s("f = lambda x: x * abs(-2)", "abs = lambda k: 7"),
    "a global that comes to exist": s("def f(x):;; try: return x * K;; except NameError: return x", "K = 3"),
    "a global that is deleted": s(
        "K = 3;;def f(x):;; try: return x * K;; except NameError: return x", "globals().pop('K', 0)"
    ),
    "a global whose value is its name": s("K = 'K';;f = lambda x: x * ('K' in globals())", "globals().pop('K', 0)"),
    "globals() by a computed name": s("k1 = 1;;f = lambda x: x * globals()['k' + str(1)]", "k1 += 1"),
    "globals().get of an absent name": s("f = lambda x: x * globals().get('K', 2)", "K = 3"),
    "all of globals()": s(
        "k_a = 1;;f = lambda x: x * sum(v for n, v in globals().items() if n[:2] == 'k_')", "k_b = k_a = k_a + 1"
    ),
    "eval": s("K = 1;;f = lambda x: x * eval('K')", "K += 1"),
    "a class body in the function": s("K = 1;;def f(x):;; class C: k = K;; return x * C.k", "K += 1"),
    "a global in a branch not taken": s(
        "ON, L = False, [];;f = lambda x: x * len(L) if ON else x", "L.append(1)", traces=1
    ),
    "a helper that is never called": s(
        "L = [];;g = lambda: len(L);;H = [g];;f = lambda x: x * len(H)", "L.append(1)", traces=1
    ),
    "a global that is only written": s(
        "D = True;;def f(x):;; global D;; D = True;; return x;;state = lambda: D", "D = False", traces=1
    ),
    "a global that the function deletes": s(
        "D = 1;;def f(x):;; global D;; del D;; return x;;state = lambda: 'D' in globals()", "D = 1"
    ),
    "a global that is set on first use": s(
        "W = None;;def f(x):;; global W;; if W is None: W = np.ones(2);; return x * W", "W += 1", traces=2
    ),
    "a global clock": s("T = 0.0;;def f(x):;; global T;; T += 0.5;; return x * T;;state = lambda: T", traces=2),
    "a tally that later code reads": s(
        "N = 0;;g = lambda: N;;def f(x):;; global N;; for _ in range(300):;;  N += 1;;  x = x + 1;; return x * g()"
    ),
    # Functions
    "a helper, redefined": s("g = lambda x: x;;f = lambda x: g(x)", "g = lambda x: x + 1"),
    "a helper's code, replaced": s("g = lambda x: x;;f = lambda x: g(x)", "g.__code__ = (lambda x: x + 1).__code__"),
    "a helper's defaults": s(
        "g = lambda x, k=1: x * k;;f = lambda x: g(x)", "g.__defaults__ = (g.__defaults__[0] + 1,)"
    ),
    "a helper's attribute, absent at first": s("g = lambda: 0;;f = lambda x: x * getattr(g, 'k', 2)", "g.k = 3"),
    "the function's own attribute": s("f = lambda x: x * getattr(f, 'k', 2)", "f.k = 3"),
    "a helper by globals()": s("K = 1;;helper = lambda x: x * K;;f = lambda x: globals()['helper'](x)", "K += 1"),
    "singledispatch": s(
        "K = 1;;@functools.singledispatch;;def g(x): return 0;;@g.register(np.ndarray);;def _(x): return x * K;;"
        "g(np.ones(1));;f = lambda x: g(x)",
        "K += 1",
    ),
    "singledispatch, with a new rule": s(
        "@functools.singledispatch;;def g(x): return x;;f = lambda x: g(x)", "g.register(np.ndarray, lambda x: x + 1)"
    ),
    "singledispatchmethod": s(
        "K = 1;;class C:;; @functools.singledispatchmethod;; def g(s, x): return x * K;;c = C();;f = lambda x: c.g(x)",
        "K += 1",
    ),
    "partialmethod": s(
        "K = 1;;class C:;; g = functools.partialmethod(lambda s, a, x: x * K * a, 2);;c = C();;f = lambda x: c.g(x)",
        "K += 1",
    ),
    "a partial's keywords": s(
        "g = functools.partial(lambda x, k: x * k, k=1);;f = lambda x: g(x)", "g.keywords['k'] += 1"
    ),
    "np.vectorize": s("K = 1;;g = np.vectorize(lambda n: n * K);;f = lambda x: x * g([1, 2])", "K += 1"),
    "a context manager": s(
        "import contextlib;;K = 1;;@contextlib.contextmanager;;def c(): yield K;;def f(x):;;"
        " with c() as k: return x * k",
        "K += 1",
    ),
    "a generator function": s("K = 1;;def g(): yield K;;f = lambda x: x * sum(g())", "K += 1"),
    "a key for sorted": s("K = 1;;key = lambda n: n * K;;f = lambda x: x * sorted([1, 2], key=key)[0]", "K = -K"),
    "a registry of functions": s("K = 1;;R = {'a': lambda x: x * K};;f = lambda x: R['a'](x)", "K += 1"),
    "a function from a library's registry": s(
        "K = 1;;lib.register('g', lambda x: x * K);;f = lambda x: lib.find('g')(x)", "K += 1", needs_source=True
    ),
    "a nonlocal counter": s(
        "def make():;; n = 0;; def g(x):;;  nonlocal n;;  n += 1;;  return x * n;; return g;;f = make()", traces=2
    ),
    "a mutable default": s("def f(x, seen=[]):;; seen.append(1);; return x * len(seen)"),
    "an inner jit": s("K = 1;;g = ft.jit(lambda x: x * K);;f = lambda x: g(x)", "K += 1"),
    "under grad": s("K = 1.0;;g = lambda x: (x * x * K).sum();;f = lambda x: ft.grad(g)(x)", "K += 1"),
    "in a rolled loop": s(
        "K = 1.0;;g = lambda x: x + K;;def f(x):;; for _ in range(300): x = g(x);; return x", "K += 1"
    ),
    # Imports and modules
    "an import of a name": s(
        "def f(x):;; from cfg import SETTINGS;; return x * SETTINGS['k']",
        "import cfg; cfg.SETTINGS = {'k': cfg.SETTINGS['k'] + 1}",
    ),
    "an import of an array": s("def f(x):;; from cfg import W;; return x * W", "import cfg; cfg.W += 1", traces=1),
    "an import of a function": s("def f(x):;; from cfg import scaled;; return scaled(x)", "import cfg; cfg.K += 1"),
    "an import of a module": s("def f(x):;; import cfg;; return x * cfg.K", "import cfg; cfg.K += 1", traces=2),
    "a module that is first imported there": s(
        "def f(x):;; import cfg;; return cfg.filled(x)", "import cfg; cfg.TABLE += 1"
    ),
    "an import from NumPy": s("def f(x):;; from numpy import zeros;; y = zeros(2);; y[0] = x[0];; return y"),
    "an import that fails at first": s(
        "def f(x):;; try: import late_cfg;; except ImportError: return x;; return x * 2",
        "sys.modules['late_cfg'] = sys",
    ),
    "import_module": s(
        "import importlib;;f = lambda x: x * importlib.import_module('cfg').K",
        "import cfg; cfg.K += 1",
        needs_source=True,
    ),
    "sys.modules": s("import cfg;;f = lambda x: x * sys.modules['cfg'].K", "cfg.K += 1"),
    "a module's absent attribute": s("import cfg;;f = lambda x: x * getattr(cfg, 'J', 2)", "cfg.J = 3"),
    "a module's __getattr__": s(
        "import cfg;;K = 1;;cfg.__getattr__ = lambda name: K;;f = lambda x: x * cfg.J", "K += 1"
    ),
    "a module, reloaded": s("import cfg, importlib;;cfg.K = 9;;f = lambda x: cfg.scaled(x)", "importlib.reload(cfg)"),
    "an assignment to a module": s(
        "import cfg;;def f(x):;; cfg.W = cfg.W + x;; return x;;state = lambda: cfg.W", traces=1
    ),
    "an import in a loop that changes it": s(
        "def f(x):;; for _ in range(300):;;  from cfg import SETTINGS;;  SETTINGS['k'] += 1;;"
        "  x = x + SETTINGS['k'];; return x"
    ),
    # Classes
    "a class's absent attribute": s("class C: pass;;f = lambda x: x * getattr(C, 'k', 2.0)", "C.k = 3.0"),
    "hasattr of an instance, by its class": s("class C: pass;;c = C();;f = lambda x: x * hasattr(c, 'k')", "C.k = 3.0"),
    "an inherited attribute, overridden": s("class B: k = 1;;class D(B): pass;;f = lambda x: x * D.k", "D.k = D.k + 1"),
    "a class attribute by attrgetter": s(
        "import operator;;class C: k1 = 1;;f = lambda x: x * operator.attrgetter('k' + str(1))(C)", "C.k1 += 1"
    ),
    "a singleton by __new__": s(
        "class S:;; it = None;; def __new__(c):;;  if c.it is None:;;   c.it = super().__new__(c);;"
        "   c.it.k = 1;;  return c.it;;"
        "f = lambda x: x * S().k",
        "S().k += 1",
    ),
    "a singleton by a metaclass": s(
        "class M(type):;; made = {};; def __call__(c):;;  if c not in M.made: M.made[c] = super().__call__();;"
        "  return M.made[c];;"
        "class S(metaclass=M):;; def __init__(s): s.w = np.ones(2);;f = lambda x: x * S().w",
        "S().w += 1",
    ),
    "shared state": s(
        "class B:;; shared = {'k': 1};; def __init__(s): s.__dict__ = s.shared;;f = lambda x: x * B().k", "B().k += 1"
    ),
    "a class's clock": s("class C: t = 0.0;;def f(x):;; C.t += 0.5;; return x * C.t;;state = lambda: C.t", traces=2),
    "a class's flag": s(
        "class C: on = False;;def f(x):;; C.on = True;; return x;;state = lambda: C.on", "C.on = False"
    ),
    "a property": s("K = 1;;class C:;; @property;; def k(s): return K;;c = C();;f = lambda x: x * c.k", "K += 1"),
    "cached_property": s(
        "class C:;; w = np.ones(2);; @functools.cached_property;; def v(s): return s.w * 2;;c = C();;"
        "f = lambda x: x * c.v",
        "C.w = C.w + 1; c.v[0] += 1",
    ),
    "__getattr__": s(
        "D = {'k': 1};;class C:;;"
        " def __getattr__(s, n): return D[n] if n in D else object.__getattribute__(s, n);;c = C();;"
        "f = lambda x: x * c.k",
        "D['k'] += 1",
    ),
    "an instance that changes class": s(
        "class A: k = 1;;class B: k = 2;;a = A();;f = lambda x: x * a.k", "a.__class__ = B"
    ),
    # Instances and containers
    "a captured simulation": s(SIM + "f = lambda x: sim.step(x)", traces=2),
    "a simulation's bound method": s(SIM + "f = sim.step", traces=2),
    "an instance's absent attribute": s(LAYER + "a = L();;f = lambda x: x * getattr(a, 'j', 2)", "a.j = 3"),
    "slots": s("class C: __slots__ = ('k',);;c = C();;f = lambda x: x * getattr(c, 'k', 2)", "c.k = 3"),
    "an unread list": s(LAYER + "a = L();;a.log = [];;f = lambda x: x * a.w", "a.log.append(np.ones(3))", traces=1),
    "an unread array": s(
        LAYER + "a = L();;a.data = np.ones(1);;f = lambda x: x * a.w", "a.data = np.ones(a.data.size + 1)", traces=1
    ),
    "an unread name": s(LAYER + "a = L();;a.title = '';;f = lambda x: x * a.w", "a.title += 'a'", traces=1),
    "an unread attribute that another path reads": s(
        LAYER + "a = L();;a.first = a.second = {'k': 1};;f = lambda x: x * a.second['k']", "a.second['k'] += 1"
    ),
    "an attribute by a computed name": s(
        LAYER + "a = L();;a.k1 = 'a';;f = lambda x: x * len(getattr(a, 'k' + str(1)))", "a.k1 += 'a'"
    ),
    "vars of an instance": s(LAYER + "a = L();;f = lambda x: x * sum(vars(a).values())", "a.k += 1"),
    "an attribute in a format string": s(LAYER + "a = L();;f = lambda x: x * len('{0.k}'.format(a))", "a.k *= 10"),
    "a weak reference to a parent": s(
        LAYER + "import weakref;;p, c = L(), L();;c.up = weakref.ref(p);;f = lambda x: x * c.up().w",
        "p.w += 1",
        traces=1,
    ),
    "a weak proxy": s(
        LAYER + "import weakref;;p = L();;q = weakref.proxy(p);;f = lambda x: x * q.w * q.k", "p.w += 1; p.k += 1"
    ),
    "a weak table by instance": s(
        LAYER + "import weakref;;a = L();;R = weakref.WeakKeyDictionary({a: 1});;f = lambda x: x * a.w * R[a]",
        "R[a] += 1",
        needs_source=True,
    ),
    "an object array of layers": s(
        LAYER + "ls = np.array([L(), L()]);;f = lambda x: x * ls[1].w * ls[0].k", "ls[1].w += 1; ls[0].k += 1"
    ),
    "an object array, with a new item": s(
        LAYER + "ls = np.array([L(), L()]);;f = lambda x: x * ls[1].k", "ls[1] = L(ls[1].k + 1)"
    ),
    "a dict's absent key": s("D = {};;f = lambda x: x * D.get('k', 2)", "D['k'] = 3"),
    "a defaultdict that is counted in": s(
        "import collections;;D = collections.defaultdict(int);;def f(x):;; D['n'] += 1;; return x * D['n']"
    ),
    "a queue that is refilled": s("Q = [1.0];;f = lambda x: x * Q.pop();;state = lambda: Q", "Q.append(1.0)", traces=2),
    "a set": s("S = {1};;f = lambda x: x * (2 in S)", "S ^= {2}"),
    "a bounded deque": s(
        "import collections;;D = collections.deque([np.ones(2)], 1);;def f(x):;; D.append(D[0] + x);; return D[0]",
        traces=1,
    ),
    "an entry of a large dict": s(BIG + "f = lambda x: x * T[7]", "T[7] += 1"),
    "an unread entry of a large dict": s(
        BIG + "f = lambda x: x * T[7] * T.get(8)", "T[len(T)] = T[9] = -1.0", traces=1
    ),
    "an absent key of a large dict": s(BIG + "f = lambda x: x * T.get(-1, 2) * (1 + (-2 in T))", "T[-1] = T[-2] = 3"),
    "a caught KeyError of a large dict": s(
        BIG + "def f(x):;; try: return x * T[-1];; except KeyError: return x", "T[-1] = 3"
    ),
    "all of a large dict": s(BIG + "f = lambda x: x * sum(T.values())", "T[7] += 1"),
    "the end of a large list": s("L = list(range(1000));;f = lambda x: x * L[-1] * len(L)", "L.append(L[-1] + 1)"),
    "a large list in NumPy": s("L = list(range(1000));;f = lambda x: x * np.array(L).sum()", "L[3] += 1"),
    "a large list in C code": s(
        "import json;;L = list(range(1000));;f = lambda x: x * len(json.dumps(L))", "L.append(1)"
    ),
    "a large list of arrays": s("L = [np.ones(2) for _ in range(1000)];;f = lambda x: x * L[5]", "L[5] += 1", traces=1),
    "a write to a large dict": s(BIG + "def f(x):;; T[3] = T[3] + 1;; return x * T[3];;state = lambda: T[3]"),
    # What the function leaves behind
    "a new key": s("S = {};;def f(x):;; S['y'] = x + 1;; return x;;state = lambda: S", traces=2),
    "a new key beside an array": s(
        "S = {'w': np.ones(2)};;def f(x):;; S['y'] = x + S['w'];; return x;;state = lambda: S", "del S['y']", traces=1
    ),
    "a key that is removed": s(
        "S = {'w': np.ones(2)};;f = lambda x: x * S.pop('w');;state = lambda: S", "S['w'] = np.ones(2)", traces=1
    ),
    "a new attribute": s(LAYER + "a = L();;def f(x):;; a.last = x * a.w;; return x;;state = lambda: vars(a)"),
    "a new attribute of a class": s("class C: pass;;def f(x):;; C.last = x + 1;; return x;;state = lambda: C.last"),
    "a new attribute of a function": s("g = lambda: 0;;def f(x):;; g.last = x + 1;; return x;;state = lambda: g.last"),
    "a new global": s("def f(x):;; global Y;; Y = x + 1;; return x;;state = lambda: Y", traces=1),
    "a history": s("H = [];;def f(x):;; H.append(x.sum());; return x;;state = lambda: H", traces=1),
    "an instance's history": s(
        LAYER + "a = L();;a.h = [];;def f(x):;; a.h.append(x * a.w);; return x;;state = lambda: a.h", traces=1
    ),
    "a history from a loop": s(
        "H = [];;def f(x):;; for _ in range(200):;;  x = x + 1;;  H.append(x[0]);; return x;;state = lambda: H",
        traces=1,
    ),
    "a history from a branch": warns("H = [];;def f(x):;; if x[0] > 0: H.append(x + 1);; return x", needs_source=True),
    "a memo of the user's": s(
        "M = {};;def f(x):;; if 2 not in M: M[2] = np.ones(2);; return x * M[2];;state = lambda: M",
        "M[2] += 1",
        traces=2,
    ),
    "a stored closure": s("S = {};;def f(x):;; y = x + 1;; S['g'] = lambda: y;; return x", outcome="refused"),
    "an attribute of a library's object": s(
        "b = lib.Box(0);;def f(x):;; b.value = x + 1;; return x;;state = lambda: b.value"
    ),
    "a library's object that keeps an array": warns(
        "b = lib.Box(0);;def f(x):;; b.keep(x + 1);; return x", "b.keep(0)"
    ),
    # Caches
    "a cached array": s(
        "@functools.cache;;def g(n): return np.ones(n);;f = lambda x: x * g(2)", "g(2)[0] += 1", traces=1
    ),
    "a cache that is cleared": s(
        "K = 1;;@functools.lru_cache;;def g(): return K;;f = lambda x: x * g()", "K += 1; g.cache_clear()"
    ),
    "a cache that is not cleared": s(
        "K = 1;;@functools.lru_cache;;def g(): return K;;f = lambda x: x * g()", "K += 1", traces=1
    ),
    "cached settings": s(LAYER + "get = functools.cache(lambda: L());;f = lambda x: x * get().k", "get().k += 1"),
    "a cached method": s(
        "class C:;; w = np.ones(2);; @functools.cache;; def g(s): return s.w * 2;;c = C();;c.v = np.ones(2);;"
        "f = lambda x: x * c.g() * c.v",
        "c.g()[0] += 1",
    ),
    # Libraries' objects, and the world outside
    "a refitted pipeline": s(PIPELINE + "f = lambda x: x * model[-1].coef_", REFIT, traces=1),
    "a pipeline's step by name": s(
        PIPELINE + "f = lambda x: x * model.named_steps['linearregression'].intercept_", REFIT
    ),
    "a library's setting": s("f = lambda x: x * lib.SETTING", "lib.SETTING += 1"),
    "a library's options": s("f = lambda x: x * lib.OPTIONS['k']", "lib.OPTIONS['k'] += 1"),
    "a library's setting, imported there": s(
        "def f(x):;; from lib import SETTING;; return x * SETTING", "lib.SETTING += 1"
    ),
    "a library's function, patched": s("f = lambda x: x * lib.twice(1)", "lib.twice = lambda k: 5"),
    "a library's class": s("f = lambda x: x * lib.Settings.level", "lib.Settings.level += 1"),
    "a library's property": s("b = lib.Box(1);;f = lambda x: x * b.doubled", "b.value += 1"),
    "a property that makes an object": s("b = lib.Box(1);;f = lambda x: x * b.view.value", "pass", traces=1),
    "through such an object": s("b = lib.Box(1);;f = lambda x: x * b.view.value", "b.value += 1", needs_source=True),
    "a library's chain": s(
        "c = lib.Chain(lib.Box(1));;f = lambda x: x * c[0].value", "c[0].value += 1", needs_source=True
    ),
    "a library's absent attribute": s(
        "b = lib.Box(1);;f = lambda x: x * getattr(b, 'k', 2)", "b.k = 3", needs_source=True
    ),
    "a counter in a library's object": s(
        "b = lib.Box(1);;def f(x):;; b.value += 1;; return x * b.value;;state = lambda: b.value"
    ),
    "the length of a library's object": warns(
        "import weakref;;R = weakref.WeakSet();;f = lambda x: x * len(R)", "R.add(f)", needs_source=True
    ),
    "a library's table, by a traced index": warns(
        "c = lib.Chain();;c.steps = range(9);;c.__class__.__getitem__ = staticmethod(abs);;f = lambda x: c[x]",
        needs_source=True,
    ),
    "a library's function that changes a global in a loop": s(
        "T = 0.0;;def g(x):;; global T;; T += 1;; return x + T;;lib.register('g', g);;"
        "def f(x):;; x = x + T;; for _ in range(300): x = lib.find('g')(x);; return x;;state = lambda: T",
        needs_source=True,
    ),
    "a library's getter": warns("b = lib.Box(1);;f = lambda x: x * b.get()", "b.value += 1"),
    "a library's object as a number": warns("b = lib.Box(1);;f = lambda x: x * float(b)", "b.value += 1"),
    "a library's function of nothing": warns("f = lambda x: x * lib.setting()", "lib.SETTING += 1"),
    "a library's registry": warns(
        "lib.register('s', [1]);;f = lambda x: x * lib.find('s')[0]", "lib.find('s')[0] += 1"
    ),
    "a thread's own array": s(
        "import threading;;t = threading.local();;t.w = np.ones(2);;f = lambda x: x * t.w", "t.w = t.w + 1", traces=1
    ),
    "a context variable": s(
        "import contextvars;;v = contextvars.ContextVar('v');;f = lambda x: x * v.get(2)", "v.set(v.get(2) + 1)"
    ),
    "an entry of the environment": s(
        "os.environ['FT_K'] = '1';;f = lambda x: x * int(os.environ['FT_K'])",
        "os.environ['FT_K'] += '1'",
        needs_source=True,
    ),
    "the environment, with a default": s(
        "f = lambda x: x * int(os.environ.get('FT_K', 2))", "os.environ['FT_K'] = '3'", needs_source=True
    ),
    "a test of the environment": s(
        "f = lambda x: x * ('FT_K' in os.environ)", "os.environ['FT_K'] = '3'", needs_source=True
    ),
    "getenv": s("f = lambda x: x * int(os.getenv('FT_K', '2'))", "os.environ['FT_K'] = '3'"),
    "a copy of the environment": warns("f = lambda x: x * len(dict(os.environ))", "os.environ['FT_K'] = '3'"),
    "a config parser": s(
        "import configparser;;c = configparser.ConfigParser();;c['a'] = {'k': '1'};;f = lambda x: x * int(c['a']['k'])",
        "c['a']['k'] += '1'",
        needs_source=True,
    ),
    "a C number": s("import ctypes;;k = ctypes.c_double(1);;f = lambda x: x * k.value", "k.value += 1"),
    "a C array": s(
        "import array;;a = array.array('d', [1, 2]);;f = lambda x: x * np.frombuffer(a) * a[0]", "a[1] += 1"
    ),
    "a C function": warns("import ctypes;;rand = ctypes.CDLL(None).rand;;f = lambda x: x * rand()"),
    "a pandas table": warns(
        "import pandas;;t = pandas.DataFrame({'a': [1.0, 2]});;f = lambda x: x * t['a'].to_numpy()", "t['a'] += 1"
    ),
    "an iterator": warns("import itertools;;c = itertools.count(1);;f = lambda x: x * next(c)"),
    "a generator": warns("g = (n for n in range(99));;def f(x):;; for n in g: return x * n"),
    "an iterator's method": warns("take = iter(range(99)).__next__;;f = lambda x: x * take()"),
    "a queue": warns("import queue;;q = queue.SimpleQueue();;q.put(1);;f = lambda x: x * q.get()", "q.put(2)"),
    "the clock": warns("import time;;f = lambda x: x * time.time()"),
    "the clock, by name": warns("from time import perf_counter;;f = lambda x: x * perf_counter()"),
    "the date": warns("from datetime import datetime;;f = lambda x: x * datetime.now().microsecond", needs_source=True),
    "a file": warns("def f(x):;; with open(os.__file__) as file: return x * len(file.read())", needs_source=True),
    "a path's text": warns(
        "import pathlib;;p = pathlib.Path(os.__file__);;f = lambda x: x * len(p.read_text())", needs_source=True
    ),
    "np.loadtxt": warns("f = lambda x: x * np.loadtxt(['1 2'])", needs_source=True),
    "a logger, a lock and a pattern": s(
        "import logging, re, threading;;log, lock, p = logging.getLogger('a'), threading.Lock(), re.compile('a');;"
        "def f(x):;; log.debug('%s', x.shape);; print(end='', file=sys.stderr);;"
        " with lock: return x * len(p.findall('aa'))",
        traces=1,
    ),
    "a polynomial": s("p = np.poly1d([1.0, 2]);;f = lambda x: x * p(2.0)", "p[0] += 1"),
    "a spline": s(
        "from scipy.interpolate import CubicSpline;;c = CubicSpline([0, 1, 2], [0, 1, 4.0]);;f = lambda x: x * c(0.5)",
        "c.c *= 2",
    ),
    "a library's counter in a loop": s(
        "b = lib.Box(0);;def f(x):;; for _ in range(200):;;  b.value += 1;;  x = x + b.value;; return x"
    ),
    "a library's object that is set in a branch": s(
        "b = lib.Box(0);;def f(x):;; if x[0] > 2: b.value = 5;; return x * b.value", outcome="refused"
    ),
    "a changing number that a library keeps": s(
        "b, N = lib.Box(0), 1;;def f(x):;; b.keep((N,));; return x;;state = lambda: b.value", "N += 1"
    ),
    "a number that goes through a library's object": s(
        "b = lib.Box(1.0);;def f(x):;; b.keep(b.value + 1);; return x * b.value;;state = lambda: b.value"
    ),
    "a context variable that the function sets": s(
        "import contextvars;;v = contextvars.ContextVar('v');;def f(x):;; t = v.set(x * 2);; y = v.get();;"
        " v.reset(t);; return y",
        traces=1,
    ),
    "a large list that a library keeps": s(
        "b, L = lib.Box(0), list(range(300));;def f(x):;; b.keep(L);; return x;;state = lambda: sum(b.value)"
    ),
    # What a copy of a function or of its globals could get wrong
    "a global that another thread reads": s(
        "from concurrent.futures import ThreadPoolExecutor;;K, W = 1, np.ones(2);;g = lambda n: n * K * W;;"
        "def f(x):;; with ThreadPoolExecutor(1) as p: return x * sum(p.map(g, [1, 2]))",
        "W += 1",
    ),
    "annotations": s("K = 1;;def g(a: int): return K;;f = lambda x: x * len(g.__annotations__)"),
    "a function in an enum": s(
        "import enum;;g = lambda x: np.abs(x);;class E(enum.Enum): A = (g, 2);;"
        "f = lambda x: x * E((g, 2)).value[1] * (E.A.value[0] is g)"
    ),
    "a default of a class that is met twice": s(
        "K = 1;;g = lambda: K;;class C:;; def __init__(s, a=g): s.k = a();;c = C();;f = lambda x: x * c.k * C().k",
        "K += 1",
    ),
    "a descriptor": s(
        "K = 1;;class D:;; def __get__(s, o, t): return K;;class C: k = D();;c = C();;f = lambda x: x * c.k", "K += 1"
    ),
    "globals().setdefault": s("K = 2;;f = lambda x: x * globals().setdefault('K', 5);;state = lambda: K"),
    "a cache that reads an assigned global": s(
        "K = 1;;g = functools.cache(lambda: K);;def f(x):;; global K;; K = 5;; return x * g();;state = lambda: K"
    ),
    "a cache that sets a global": s(
        "W = None;;@functools.cache;;def init():;; global W;; W = np.ones(2);;def f(x):;; if W is None: init();;"
        " return x * W",
        traces=2,
    ),
    "a cached method of a new object": s(
        "class C:;; def __init__(s, x): s.x = x;; @functools.cache;; def g(s): return s.x * 2;;f = lambda x: C(x).g()"
    ),
    "a clock in a dict": s("S = {'t': 0.0};;def f(x):;; S['t'] += 0.5;; return x;;state = lambda: S", traces=2),
    "a dict of histories": s(
        "H = {'a': [], 'b': []};;def f(x):;; H['a'].append(x.sum());; H['b'].append('text');; return x;;"
        "state = lambda: H",
        traces=2,
    ),
    # Random numbers
    "from numpy import random": s(
        "from numpy import random;;random.seed(1);;f = lambda x: x + random.rand(2)", traces=1
    ),
    "default_rng": s(
        "from numpy.random import default_rng;;seen = np.zeros(2);;" + FRESH.format("default_rng"), traces=1
    ),
    "random.default_rng": s(
        "from numpy import random;;seen = np.zeros(2);;" + FRESH.format("random.default_rng"), traces=1
    ),
    "a seeded generator": s(
        "from numpy.random import default_rng;;f = lambda x: x + default_rng(1).random(2)", traces=1
    ),
    "rvs": s(
        "import scipy.stats;;np.random.seed(1);;f = lambda x: x + scipy.stats.norm.rvs(size=2)", needs_source=True
    ),
    "a frozen distribution": s(
        "import scipy.stats;;np.random.seed(1);;d = scipy.stats.norm();;f = lambda x: x + d.rvs(2)"
    ),
    "Python's random": warns("import random;;f = lambda x: x + random.random()"),
    "a captured generator": s("rng = np.random.default_rng(0);;f = lambda x: x + rng.random(2)", traces=1),
}
