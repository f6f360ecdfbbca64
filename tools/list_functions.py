"""Writes docs/functions.md from the tracer's rules: `python tools/list_functions.py`.

What a rule refuses is read from the rule itself: the parameters of NumPy's that it lacks, its calls of `only`,
and the text of each `UnsupportedError` that it raises.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
from numpy._core import _methods

from fusetrace.ir.foreign import slopes, special
from fusetrace.ir.types import NUMPY_DTYPES
from fusetrace.tracer import routing
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.dispatch import RULES
from fusetrace.tracer.numpy.functions.arrays.grids import INDEXERS
from fusetrace.tracer.numpy.members.methods import OWN_RULES
from fusetrace.tracer.numpy.ufuncs.calls import METHODS, ufunc_rule
from fusetrace.tracer.numpy.ufuncs.formulas import FORMULAS
from fusetrace.tracer.random import methods as draws
from fusetrace.tracer.scipy import distributions, sparse, spatial

PAGE = Path(__file__).parents[1] / "docs" / "functions.md"
NUMPY = "NumPy " + ".".join(np.__version__.split(".")[:2])
SCIPY = "SciPy " + ".".join(scipy.__version__.split(".")[:2])
HOMES = {"np": np, "np.linalg": np.linalg, "np.fft": np.fft, "np.lib.stride_tricks": np.lib.stride_tricks}
ALWAYS_REFUSED = (np.shares_memory, np.may_share_memory)  # their rule only says why
NO_EFFECT = {
    "subok": "a traced array has no subclass",
    "optimize": "the compiler chooses the order of a contraction",
    "overwrite_input": "the input is left as it is",
    "assume_unique": "repeated values do no harm",
    **dict.fromkeys(["overwrite_a", "overwrite_b", "overwrite_ab", "overwrite_x"], "the input is left as it is"),
    "lwork": "the compiler finds the room",
    "workers": "the program has its own threads",
    "use_umfpack": "SuperLU is used",
}
CHOICES = {"order": ["C", "F", "A", "K"], "mode": ["raise", "wrap", "clip"], "copy": [None, True, False]}
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
GATHERING = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@functools.cache
def parameters_of(function: Any) -> list[Parameter] | None:
    """None if it does not say, as for the functions written in C before NumPy 2.4."""
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return None


@dataclass(frozen=True)
class Entry:
    """One of NumPy's functions or methods, with our rule for it."""

    name: str
    original: Any
    rule: Callable[..., Any]

    @property
    def theirs(self) -> list[Parameter]:
        """NumPy's parameters. Those that it gathers are spelt out, as far as the rule has names for them."""
        given = parameters_of(self.original) or []
        if not any(p.kind is Parameter.VAR_KEYWORD for p in given):
            return given
        if all(p.kind in GATHERING for p in given):  # all that a ufunc says before NumPy 2.4
            return self.ours
        named = [p for p in given if p.kind is not Parameter.VAR_KEYWORD]
        count = sum(p.kind in BY_POSITION for p in named)
        extra = [p for n, p in enumerate(self.ours) if n >= count and p.name not in {p.name for p in named}]
        return [*named, *[p for p in extra if p.kind is not Parameter.VAR_POSITIONAL]]

    @property
    def ours(self) -> list[Parameter]:
        """The rule's parameters."""
        return parameters_of(self.rule) or []

    def receiver(self, parameter: Parameter) -> Parameter | None:
        """The rule's parameter that gets one of NumPy's."""
        kinds = {p.kind: p for p in self.ours}
        if parameter.kind in GATHERING:
            return kinds.get(parameter.kind, parameter)  # or the rule has a name for each that it takes
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            in_order = [p for p in self.ours if p.kind in BY_POSITION][self.theirs.index(parameter) :]
            return in_order[0] if in_order else kinds.get(Parameter.VAR_POSITIONAL)
        return next((p for p in self.ours if p.name == parameter.name), kinds.get(Parameter.VAR_KEYWORD))

    @property
    def taken(self) -> list[Parameter]:
        """NumPy's parameters that the rule takes, for more than their default."""
        fixed = {name for name, values in self.limits.items() if len(values) == 1}
        return [p for p in self.theirs if self.receiver(p) and p.name not in fixed]

    @functools.cached_property
    def limits(self) -> dict[str, list[Any]]:
        """The values that it allows, for each parameter that has a list of them."""
        found = {p.name: _allowed(self.rule, p.name, set()) for p in self.ours}
        return {name: values for name, values in found.items() if values}

    def refusals(self) -> list[str]:
        """What it refuses, as text."""
        lacking = [p.name for p in self.theirs if p not in self.taken]
        limited = [
            text for name, values in self.limits.items() if name not in lacking for text in _others(name, values)
        ]
        forms = [_text(node.args[0]) for node in _calls(self.rule, "UnsupportedError") if node.args]
        return [*[f"`{name}`" for name in lacking], *limited, *dict.fromkeys(f"a call {form}" for form in forms)]


def bare(rule: Any) -> Any:
    """The Python function behind a rule."""
    return bare(rule.func) if isinstance(rule, functools.partial) else rule


@functools.cache
def _calls(rule: Any, name: str) -> list[ast.Call]:
    """Where a rule's own source calls a name."""
    if not inspect.isfunction(function := bare(rule)) or function.__name__ == "<lambda>":
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    return [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == name]


def _allowed(rule: Any, name: str, seen: set[Any]) -> list[Any] | None:
    """The list that `only` gets for a parameter, in the rule or in the helpers that have one of that name too."""
    if not inspect.isfunction(function := bare(rule)) or function in seen:
        return None
    seen.add(function)
    if name not in [p.name for p in parameters_of(function) or []]:
        return None
    for node in _calls(function, "only"):
        if ast.unparse(node.args[0]) == repr(name):
            return list(eval(ast.unparse(node.args[2]), function.__globals__))
    helpers = [function.__globals__.get(used) for used in function.__code__.co_names]
    modules = [module for module in helpers if inspect.ismodule(module)]
    helpers += [vars(module).get(used) for module in modules for used in function.__code__.co_names]
    ours = [f for f in helpers if inspect.isfunction(f) and f.__module__.startswith("fusetrace")]
    return next(filter(None, (_allowed(helper, name, seen) for helper in ours)), None)


def _others(name: str, allowed: list[Any]) -> list[str]:
    """The values of a parameter that are not allowed."""
    if name in CHOICES and set(allowed) <= {None, *CHOICES[name]}:
        return [f"`{name}={value!r}`" for value in CHOICES[name] if value not in allowed]
    return [f"`{name}` other than {', '.join(f'`{value!r}`' for value in allowed)}"]


def _text(message: ast.expr) -> str:
    """A message, without the values that are formatted into it."""
    parts = message.values if isinstance(message, ast.JoinedStr) else [message]
    text = "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)
    return re.sub(r"(\w+)=…", r"some values of `\1`", text.partition(", such as")[0])


def names_of(function: Any) -> list[str]:
    """All that a user may call a function, with its own name first."""
    homes = HOMES | {"scipy.special": scipy.special}
    names = [f"{home}.{name}" for home, module in homes.items() for name, x in vars(module).items() if x is function]
    return sorted(names, key=lambda name: (name.rpartition(".")[2] != function.__name__, name))


def functions() -> list[Entry]:
    """The functions that are not elementwise ufuncs, besides the scalar types."""
    listed = [f for f in RULES if f not in ALWAYS_REFUSED and not RULES[f].name]
    entries = [Entry(names_of(f)[0], f, RULES[f].function) for f in listed]
    return sorted(entries, key=lambda entry: (entry.name.count("."), entry.name))


def routed_functions() -> list[Entry]:
    """The functions and methods of SciPy and `np.polynomial`, besides those of sparse matrices."""
    for library in routing.LIBRARIES:
        routing.load(library)
    entries = [Entry(rule.name, f, rule.function) for f, rule in RULES.items() if rule.name.startswith(("scipy", "np"))]
    return sorted(entries, key=lambda entry: entry.name)


def differentiable(ufunc: np.ufunc) -> str:
    """The name of one of SciPy's ufuncs, with the arguments that it has derivatives by, unless that is all or none."""
    rules = slopes.slopes_of(ufunc.__name__, 0, special._call)
    known = [n + 1 for n, rule in enumerate(rules) if rule]
    if ufunc.__name__ in FORMULAS or len(known) == ufunc.nin:
        return f"`{ufunc.__name__}`"
    return f"`{ufunc.__name__}` (by argument {', '.join(map(str, known))})" if known else ""


def scalar_types() -> list[Any]:
    """Those of NumPy's own that convert a traced array."""
    return [dtype.type for dtype in NUMPY_DTYPES]


def ufuncs(module: Any) -> list[np.ufunc]:
    """The elementwise ufuncs of NumPy or `scipy.special` that are traced."""
    found = {f for f in vars(module).values() if isinstance(f, np.ufunc) and not f.signature}
    return sorted((f for f in found if ufunc_rule(f, "__call__")), key=lambda f: f.__name__)


def ufunc_methods() -> list[Entry]:
    """The call of a ufunc, and its methods."""
    return [
        Entry(f"ufunc.{name}", np.add if name == "__call__" else getattr(np.add, name), functools.partial(rule, np.add))
        for name, rule in sorted(METHODS.items())
    ]


def array_members() -> list[str]:
    """The public methods and attributes of an ndarray that a traced one has."""
    return [name for name in dir(np.ndarray) if hasattr(Tracer, name) and not name.startswith("_")]


def array_methods() -> list[Entry]:
    """The methods that have a rule of their own."""
    names = [name for name in array_members() if name in OWN_RULES]
    # The signatures of `any` and `all` leave out a parameter that the functions behind them have.
    originals = vars(np.ndarray) | {"any": _methods._any, "all": _methods._all}
    return [Entry(f"ndarray.{name}", originals[name], OWN_RULES[name].function) for name in names]


def borrowed_methods() -> list[str]:
    """The methods that use the rule for the function of their name."""
    names = [name for name in array_members() if callable(getattr(np.ndarray, name)) and name not in OWN_RULES]
    return [name for name in names if getattr(np, name, None) in RULES]


def _table(entries: list[Entry]) -> str:
    def is_routed(entry: Entry) -> bool:
        return entry.original in RULES and bool(RULES[entry.original].name)

    def row(entry: Entry) -> str:
        names = (
            [entry.name]
            if entry.name.startswith(("ufunc", "ndarray")) or is_routed(entry)
            else names_of(entry.original)
        )
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
        listed = [p for p in entry.taken[entry.name.startswith("ndarray") :] if p.name not in ("self", "cls")]
        taken = ", ".join(stars.get(p.kind, "") + p.name for p in listed)
        return f"| {_quoted(names)} | {taken and f'`{taken}`'} | {'; '.join(entry.refusals())} |"

    return "\n".join(["| Name | Takes | Refuses |", "|---|---|---|", *map(row, entries)])


def _quoted(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def page() -> str:
    """The text of docs/functions.md."""
    callables = [name for name in array_members() if callable(getattr(np.ndarray, name)) and name not in OWN_RULES]
    borrowed = borrowed_methods()
    attributes = [name for name in array_members() if not callable(getattr(np.ndarray, name))]
    laws = [
        f"| `{name}` | {'yes' if law.cdf else ''} | {'yes' if law.ppf else ''} |"
        for name, law in sorted((distributions.CONTINUOUS | distributions.DISCRETE).items())
    ]
    blocks = [
        "# Supported functions",
        _paragraph(
            f"`python tools/list_functions.py` writes this page from the tracer's rules and the signatures of "
            f"{NUMPY} and {SCIPY}. "
            "What it lists can be compiled, differentiated and batched. Any other function, and any form under "
            '"Refuses", raises `ft.TracingError`, unless its arguments are known while tracing: NumPy then runs it. '
            "A size, an axis or a count must always be known while tracing. "
            "`np.linalg` and `np.fft` have [further limits](limits.md#linear-algebra-and-ffts)."
        ),
        "These parameters are accepted and cannot change a result:",
        "\n".join(
            f"- {_quoted(name for name in NO_EFFECT if NO_EFFECT[name] == reason)}: {reason}."
            for reason in dict.fromkeys(NO_EFFECT.values())
        ),
        "## Functions",
        _table(functions()),
        _paragraph(f"The scalar types convert: {_quoted(f'np.{kind.__name__}' for kind in scalar_types())}."),
        _paragraph(f"These can be indexed: {_quoted(f'np.{index.__qualname__}' for index, _ in INDEXERS.values())}."),
        _paragraph(
            "`np.argsort` is always stable. `np.vectorize` compiles its function into a loop. Searching and "
            "histograms take real numbers. A `minlength` fixes the length of "
            "`np.bincount` of traced values, and a larger value raises `ValueError`. "
            "The `bins` of a histogram are a number or edges, not the name of a method."
        ),
        "## Ufuncs",
        _paragraph(f"NumPy's, with their aliases and operators: {_quoted(f.__name__ for f in ufuncs(np))}."),
        _table(ufunc_methods()),
        "## Methods and attributes of an array",
        _table(array_methods()),
        _paragraph(f"These methods take what the function of the same name does: {_quoted(borrowed)}."),
        _paragraph(f"The other methods are {_quoted(name for name in callables if name not in borrowed)}."),
        _paragraph(f"The attributes are {_quoted(attributes)}."),
        "## Random numbers",
        _paragraph(f"The methods of an `np.random.Generator`: {_quoted(sorted(draws.METHODS))}."),
        _paragraph(
            "A `RandomState`, and so `np.random` itself, has those of them that it has in NumPy, and "
            f"{_quoted(sorted(draws.LEGACY_METHODS.keys() - draws.METHODS.keys()))}."
        ),
        "## SciPy and np.polynomial",
        _paragraph(
            "[The guide](scipy.md) says how these run. A method of `Polynomial` is one of its five siblings too."
        ),
        _table(routed_functions()),
        _paragraph(
            f"All {len(ufuncs(scipy.special))} ufuncs of `scipy.special` have values. `digamma` is `psi`. These have "
            f"derivatives too: {', '.join(filter(None, map(differentiable, ufuncs(scipy.special))))}."
        ),
        _paragraph(f"The metrics of `cdist` and `pdist`: {_quoted(spatial.METRICS)}."),
        _paragraph(
            f"The methods of a sparse matrix or array: {_quoted(sorted(sparse.METHODS))}. SciPy runs any other, if the "
            "matrix is known while tracing."
        ),
        "Each of these distributions has its density and the logarithm of that, frozen or not:",
        "\n".join(["| `scipy.stats` | `cdf`, `sf` and their logarithms | `ppf` and `isf` |", "|---|---|---|", *laws]),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
