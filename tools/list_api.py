"""Writes docs/api.md from the public names and their docstrings: `python tools/list_api.py`.

Signatures are shown without annotations, which print differently from one Python release to the next.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import fusetrace as ft
from fusetrace import nn, optim

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = {
    "ft": ft,
    "ft.random": ft.random,
    "ft.tree": ft.tree,
    "nn": nn,
    "nn.init": nn.init,
    "nn.losses": nn.losses,
    "optim": optim,
}
INTRODUCTION = """\
# API reference

This is the whole public interface, after `import fusetrace as ft` and `from fusetrace import nn, optim`. The packages
`fusetrace.ir`, `fusetrace.tracer`, `fusetrace.codegen` and `fusetrace.runtime` are internal, and may change in any
release. `help(name)` has the rest of a description. `python tools/list_api.py` writes this page."""
PROPERTIES = (property, functools.cached_property)


class Shown(str):
    """A default value that prints as this text."""

    def __repr__(self) -> str:
        return str(self)


def _default(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, np.generic):
        return Shown(f"np.{value.__name__}")
    is_literal = value is None or isinstance(value, int | float | str | tuple)
    return value if is_literal or value is Parameter.empty else Shown("...")


def signature(function: Any, *, is_method: bool = False) -> str:
    """The parameters and their defaults, in brackets."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    return str(inspect.Signature([p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]))


def constructor(cls: type) -> str:
    """A class's signature, or nothing if only the library makes its instances."""
    if issubclass(cls, Exception | tuple) or cls in (ft.tree.Structure, nn.FitState) or _is_result(cls):
        return ""
    if cls.__init__ is nn.Module.__init__:  # it takes the options that a subclass declares
        return "(**options)" if cls is nn.Module else "()"
    return signature(cls.__init__, is_method=True)


def _is_result(cls: type) -> bool:
    return re.match(r"What `[\w.]+` returns", summary(cls)) is not None


def summary(value: Any) -> str:
    """The first paragraph of a docstring."""
    return " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The methods and properties that a class adds to those of its public bases."""
    if cls is ft.tree.Structure:  # it is only for passing to `unflatten`
        return
    public = [getattr(module, name) for module in MODULES.values() for name in module.__all__]
    bases = [base for base in cls.__mro__[1:] if any(base is value for value in public)]
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        if name.startswith("_") or any(hasattr(base, name) for base in bases):
            continue
        if isinstance(member, PROPERTIES):
            yield name, member
        elif inspect.isfunction(member):
            yield name + signature(member, is_method=True), member


def entries(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Each public name as it is called, with what it names. A class's members follow it."""
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield name + constructor(value), value
            yield from ((f"{name}.{call}", member) for call, member in members(value))
        elif not inspect.ismodule(value):
            yield name + signature(value), value


def _table(module: ModuleType) -> str:
    cells = [(f"`{call}`", summary(value).replace("|", "\\|")) for call, value in entries(module)]
    return "\n".join(["| Name | Summary |", "|---|---|", *[f"| {call} | {text} |" for call, text in cells]])


def page() -> str:
    """The text of docs/api.md."""
    contents = ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    sections = [f"## `{name}`\n\n{summary(module)}\n\n{_table(module)}" for name, module in MODULES.items()]
    return "\n\n".join([INTRODUCTION, f"Modules: {contents}.", *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
