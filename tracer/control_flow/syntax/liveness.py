"""Liveness analysis: the variables that may be read after each point, before they are assigned again.

Only those have to be merged after a branch, or carried by a loop. Here `t` is dead at the loop's head, so it may have
any type, and a new one in each step:

    for row in rows:           live at the head: total
        t = row[row > 0]
        total += t.sum()
"""

import ast
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from fusetrace.tracer.control_flow.syntax.normal_form import Loop
from fusetrace.tracer.control_flow.syntax.variables import bound_names, read_names

Names: TypeAlias = frozenset[str]
NONE: Names = frozenset()


class Exits(NamedTuple):
    """What is live where each kind of jump leads. What a handler reads is live at every point of its `try`."""

    on_break: Names = NONE
    on_continue: Names = NONE
    always: Names = NONE

    @property
    def on_any(self) -> Names:
        """What is live if some jump has been made."""
        return self.on_break | self.on_continue | self.always


class Liveness:
    """The analysis of one function's body, in normal form."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.exits: dict[ast.stmt, Exits] = {}  # around each statement
        self.at_head: dict[ast.stmt, Names] = {}  # of each loop
        self._exposed: dict[ast.stmt, Names] = {}  # what one step of a loop reads before it assigns it
        self.at_entry = self._block(body, NONE, Exits())

    def _block(self, statements: Sequence[ast.stmt], live: Names, exits: Exits) -> Names:
        for statement in reversed(statements):
            self.after[statement], self.exits[statement] = live | exits.always, exits
            live = self._before(statement, live, exits) | exits.always
        return live

    def _before(self, s: ast.stmt, live: Names, exits: Exits) -> Names:
        match s:
            case ast.If():
                return self._block(s.body, live, exits) | self._block(s.orelse, live, exits) | read_names([s.test])
            case ast.For() | ast.While():
                return self._loop(s, live, exits)
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.Return() | ast.Raise():
                return frozenset(read_names([s]))
            case ast.With():
                if any(map(_suppresses, s.items)):  # like a `try`, it may skip the rest of its body at any point
                    exits = exits._replace(always=exits.always | live)
                return (self._block(s.body, live, exits) - bound_names(s.items)) | read_names(s.items)
            case ast.Try() | ast.TryStar():
                exits = exits._replace(always=exits.always | self._block(s.finalbody, NONE, exits))
                handled = [
                    self._block(handler.body, live, exits) | read_names([handler.type]) for handler in s.handlers
                ]
                trying = exits._replace(always=exits.always.union(*handled))
                return self._block(s.body, self._block(s.orelse, live, exits), trying)
            case ast.Match():
                cases = [
                    self._block(case.body, live, exits) | read_names([case.pattern, case.guard]) for case in s.cases
                ]
                return live.union(*cases, read_names([s.subject]))
            case ast.Assign():  # of which a `:=` may not be reached
                return (live - bound_names(s.targets)) | read_names([s])
            case ast.FunctionDef():
                return (live - {s.name}) | read_names([s])
        return live | read_names([s])

    def _loop(self, loop: Loop, live: Names, exits: Exits) -> Names:
        is_endless = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant) and bool(loop.test.value)
        at_end = self._block(loop.orelse, live, exits)
        targets, header = (bound_names([loop.target]), loop.target) if isinstance(loop, ast.For) else (set(), loop.test)

        def before_step(head: Names, on_break: Names, always: Names) -> Names:
            return (self._block(loop.body, head, Exits(on_break, head, always)) - targets) | read_names([header])

        if loop not in self._exposed:
            self._exposed[loop] = before_step(NONE, NONE, NONE)
        head = self._exposed[loop] | exits.always | (NONE if is_endless else at_end)
        self.at_head[loop] = head | before_step(head, live, exits.always)
        if self.at_head[loop] != head:  # by what a `break` needs, and may find unassigned
            before_step(self.at_head[loop], live, exits.always)
        return self.at_head[loop] | read_names([loop.iter] if isinstance(loop, ast.For) else [])


def _suppresses(item: ast.withitem) -> bool:
    """Whether it reads `suppress(...)`. To suspect each `with` would make loops carry all that one assigns."""
    match item.context_expr:
        case ast.Call(func=ast.Name(id="suppress") | ast.Attribute(attr="suppress")):
            return True
    return False
