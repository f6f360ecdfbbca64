"""Leads the calls of SciPy and of `np.polynomial` to our rules.

Unlike NumPy's own functions, these never dispatch on the types of their arguments. So a call is caught on its way in:

| The call | Is caught |
|---|---|
| `solve(a, b)` | by the front end, or as the global is read |
| `scipy.linalg.solve(a, b)` | as the attribute is read: during the trace, the module has a class of ours |
| `norm.pdf(x)`, `matrix @ x` | by an attribute of the class, which is ours for the tracing thread |

From there on it is like a call of NumPy's: the library itself does it if no argument is traced.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import NamedTuple, TypeVar

from fusetrace.ir.forking import postponing_forks
from fusetrace.tracer.bytecode.instructions import ATTRIBUTE_LOADS, running
from fusetrace.tracer.numpy.creation import FUNCTION_TYPES, has_rule, stand_in
from fusetrace.tracer.numpy.dispatch import RULES, Rule, call, has_tracers
from fusetrace.tracer.process import Override, Switch, class_switch
from fusetrace.tracer.sources import is_machinery
from fusetrace.tracer.trace import active, suspended
from fusetrace.tracer.trees.containers import is_users

F = TypeVar("F", bound=Callable[..., object])

ONLY_PASSES_CALLS_ON = True  # which `refusals/libraries.py` looks for


class Library(NamedTuple):
    """A subpackage that has rules."""

    rules: str  # their module, under `tracer`
    inner: tuple[str, ...]  # its modules that the user reads functions from, besides itself
    methods: dict[tuple[type, str], Callable[..., object]]  # what stands in for each, by class and name


_INNER = {"sparse": ("linalg",), "spatial": ("distance",)}
LIBRARIES = {
    "numpy.polynomial": Library(
        "polynomials", ("polynomial", "chebyshev", "legendre", "hermite", "hermite_e", "laguerre"), {}
    ),
    **{
        f"scipy.{name}": Library(f"scipy.{name}", _INNER.get(name, ()), {})
        for name in ("fft", "interpolate", "linalg", "ndimage", "signal", "sparse", "spatial", "special", "stats")
    },
}


def _library_of(path: str) -> str:
    return ".".join(path.split(".")[:2])


def _modules(library: str) -> list[ModuleType]:
    inner = LIBRARIES[library].inner if library in LIBRARIES else ()
    return [importlib.import_module(name) for name in (library, *[f"{library}.{name}" for name in inner])]


def implements_path(*paths: str) -> Callable[[F], F]:
    """Register our version of functions such as "scipy.linalg.solve", or of methods by way of their class.

    One that this release of the library lacks is left out.
    """

    def register(rule: F) -> F:
        for path in paths:
            *home, name = path.split(".")[2:]
            owner = functools.reduce(getattr, home, _modules(_library_of(path))[0])
            named = Rule(rule, name=path.replace("numpy", "np"))
            if isinstance(owner, type):
                implement_method(_library_of(path), owner, name, named)
            elif function := getattr(owner, name, None):
                RULES[function] = named
                FUNCTION_TYPES.add(type(function))
        return rule

    return register


def implements_scipy(*paths: str) -> Callable[[F], F]:
    """The same, for paths within SciPy."""
    return implements_path(*[f"scipy.{path}" for path in paths])


def implement_method(library: str, cls: type, name: str, rule: Rule) -> None:
    """Have `rule` serve a method, in whichever of the bases of `cls` defines it."""
    owner, methods = next((base for base in cls.__mro__ if name in vars(base)), object), LIBRARIES[library].methods
    if owner is object or (owner, name) in methods:
        return
    found = vars(owner)[name]
    original: Callable[..., object] = found.__func__ if isinstance(found, classmethod) else found
    RULES[original] = rule

    def method(*args: object, **kwargs: object) -> object:
        is_traced = has_tracers([args, *kwargs.values()])
        return call(original, rule, args, kwargs) if is_traced else original(*args, **kwargs)

    methods[owner, name] = classmethod(method) if isinstance(found, classmethod) else method  # type: ignore[assignment]


def meet(obj: object) -> None:
    """If `obj` comes from one of the `LIBRARIES`, catch the calls of that for the rest of the trace."""
    cls = type(obj)
    is_named = cls is FunctionType or issubclass(cls, type) or cls.__module__ == "uarray"
    module = getattr(obj, "__name__", "") if issubclass(cls, ModuleType) else (obj if is_named else cls).__module__
    if not (type(module) is str and module.startswith(("scipy", "numpy.polynomial")) and (trace := active())):
        return
    for library in (module.partition(".")[0], _library_of(module)):
        if library not in trace.findings.libraries and (library == "scipy" or library in LIBRARIES):
            trace.findings.libraries.add(library)
            with suspended(), postponing_forks:
                switch = load(library)
            switch.hold()
            if library in LIBRARIES:
                for (owner, name), method in LIBRARIES[library].methods.items():
                    Override.install(owner, name, method)


@functools.cache
def load(library: str) -> Switch:
    """Register the rules of a library, and give the switch that watches its modules. "scipy" only leads to others."""
    if library in LIBRARIES:
        importlib.import_module(f"fusetrace.tracer.{LIBRARIES[library].rules}")
    return class_switch(_modules(library), _WatchedModule)


def is_routed(function: object) -> bool:
    """Whether this is a function of one of the `LIBRARIES` that has a rule."""
    return type(function) in FUNCTION_TYPES and function in RULES and bool(RULES[function].name)


def routed(function: F) -> F:
    """What the front end calls for a library's function."""
    meet(function)
    chosen: F = stand_in(function) if is_routed(function) else function
    return chosen


class _WatchedModule(ModuleType):
    """The class of a library's modules during a trace. All but the user's traced code gets the real attributes."""

    def __getattribute__(self, name: str) -> object:
        value, trace, frame = ModuleType.__getattribute__(self, name), active(), sys._getframe(1)
        if trace is None or trace.in_numpy or name.startswith("__") or is_machinery(frame):
            return value
        if not is_users(frame.f_globals.get("__name__")):
            return value
        meet(value)
        bytecode, index = running(frame)
        read = bytecode.instructions[index]
        is_called = read.name in ATTRIBUTE_LOADS and read.argument == name and bytecode.is_called(index)
        return stand_in(value) if is_called and has_rule(value) else value
