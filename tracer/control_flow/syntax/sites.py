"""What the rewriting records about each statement that it hands to the frame. Converted code has only its number."""

import ast
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from fusetrace.tracer.control_flow.syntax.liveness import NONE, Names

FRAME = "<frame>"  # the variable that holds the frame; no name of the user's can be like it
ITEM = "<item>"  # the parameter by which the block of a `for` gets its item
JumpKind: TypeAlias = Literal["break", "continue", "return"]


@dataclass(eq=False)
class Site:
    """A branch or a loop. Its `blocks` are converted already, and get functions of their own if they are traced."""

    line: int
    blocks: list[list[ast.stmt]]  # the two sides, or the body
    names: Names  # the variables that it mentions
    live: list[Names]  # at the end of each block


@dataclass(eq=False)
class LoopSite(Site):
    """A loop. Its block finds the item of a `for` in the variable `ITEM`."""

    assigned: Names = NONE
    at_head: Names = NONE  # what is live there
    inner_depth: int = 0  # of the loops within it
    may_leave: bool = False  # whether it has a `break` or a `return`
    owns_iterable: bool = False  # whether the `for` statement itself makes what it iterates over


@dataclass(eq=False)
class JumpSite:
    """A `break`, `continue` or `return`, with what is live where it leads."""

    kind: JumpKind
    live: Names


@dataclass(eq=False)
class ComprehensionSite:
    """A comprehension, as a function whose first parameter is the outermost iterable."""

    definition: ast.FunctionDef


@dataclass
class Sites:
    """Those of one function."""

    all: list[Site | JumpSite | ComprehensionSite] = field(default_factory=list)
    of_jump: dict[ast.stmt, ast.Constant] = field(default_factory=dict)

    def add(self, site: Site | JumpSite | ComprehensionSite) -> ast.Constant:
        """The number of a new site."""
        self.all.append(site)
        return ast.Constant(len(self.all) - 1)


def hook(name: str, at: ast.AST, *args: ast.expr) -> ast.expr:
    """`frame.name(*args)`, on the first line of `at`. It has no width, so it is taken for nothing of the user's."""
    method = ast.Attribute(ast.Name(FRAME, ast.Load()), name, ast.Load())
    call = ast.Call(method, list(args), [])
    for node in (method.value, method, call):
        node.lineno = node.end_lineno = getattr(at, "lineno", 1)
        node.col_offset = node.end_col_offset = 0
    return call
