"""Cuts a module into several that LLVM can compile at the same time, and that the linker joins again.

Most of a first call is LLVM's code generator, which takes one function after another. No pass that we run looks across
functions, so the machine code is the same wherever a function goes:

    kernel0 (900 lines), kernel1 (500), tile (450), entry (13)    ->    kernel0, entry  |  kernel1, tile
"""

import re

from fusetrace.codegen.llvm.builder import Module

_LEAST_LINES = 120  # setting LLVM up for one more module takes about as long as compiling so many


def split(module: Module, most: int) -> list[str]:
    """The text of at most `most` modules of like size.

    Each gets its own copy of the globals that it uses, so those must be constant or external.
    """
    texts = {name: str(function) for name, function in module.functions.items()}
    lines = {name: text.count("\n") for name, text in texts.items()}
    for count in range(min(most, len(texts), sum(lines.values()) // _LEAST_LINES), 1, -1):
        parts: list[list[str]] = [[] for _ in range(count)]
        loads = [0] * count
        for name in sorted(lines, key=lambda name: -lines[name]):
            lightest = loads.index(min(loads))
            parts[lightest].append(name)
            loads[lightest] += lines[name]
        if min(loads) >= _LEAST_LINES:
            return [_text_of(module, {name: texts[name] for name in part}) for part in parts]
    return [str(module)]


def _text_of(module: Module, own: dict[str, str]) -> str:
    """A module that defines and exports its `own` functions, and declares the others."""
    definitions = [text.replace("define internal ", "define ", 1) for text in own.values()]
    named = {name for text in definitions for name in re.findall(r"@([\w.]+)", text)}
    declarations = [text for name, text in module.declarations.items() if name in named - module.functions.keys()]
    for name, function in module.functions.items():
        if name not in own:
            params = ", ".join(str(x.type) for x in function.params)
            declarations.append(f"declare {module.results[name]} @{name}({params}) nounwind")
    return module.text_with(definitions, declarations)
