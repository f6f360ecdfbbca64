"""Brings a function's body into a form with fewer kinds of statement, and with fewer paths that meet.

    assert x > 0, "no"              if not x > 0:
    if x < 1:                           raise <assertion>("no")
        return x            ->      if x < 1:
    y: float = g(x)                     return x
                                    else:
                                        y = g(x)
                                        return None

What follows an `if` moves into the one side that reaches it, so that it needs no second test when the `if` is traced.
A `match` against plain values becomes a chain of `if`. Declarations of `global` and `nonlocal` go, since each part that
is compiled gets its own.
"""

import ast
import sys
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

Jump: TypeAlias = ast.Break | ast.Continue | ast.Return
Loop: TypeAlias = ast.For | ast.While
BlockField: TypeAlias = Literal["body", "orelse", "finalbody"]

ASSERTION = "<assertion>"  # stands for AssertionError, which a name could hide
SUBJECT = "<subject>"  # the variable that holds that of a `match`
_FIELDS: tuple[BlockField, ...] = ("body", "orelse", "finalbody")


def normalize(definition: ast.FunctionDef) -> None:
    """Change the body of `definition`."""
    last = ast.Return(ast.Constant(None), lineno=definition.body[-1].lineno, col_offset=0)
    last.end_lineno, last.end_col_offset = last.lineno, 0
    definition.body = _block([*definition.body, last])


def blocks_of(statement: ast.stmt) -> Iterator[tuple[ast.AST, BlockField]]:
    """Where the lists of statements are that run in the scope of `statement`: each is a field of a node."""
    if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        for node in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            yield from ((node, field) for field in _FIELDS if getattr(node, field, None))


def jumps_out(statements: Sequence[ast.stmt]) -> Iterator[Jump]:
    """The jumps that leave `statements`."""
    for statement in statements:
        if isinstance(statement, Jump):
            yield statement
        for node, field in blocks_of(statement):
            is_loop_body = isinstance(statement, Loop) and field == "body"
            yield from (x for x in jumps_out(getattr(node, field)) if isinstance(x, ast.Return) or not is_loop_body)


def ends_block(statements: Sequence[ast.stmt]) -> bool:
    """Whether control never comes to the end of `statements`."""
    match statements[-1] if statements else None:
        case ast.Break() | ast.Continue() | ast.Return() | ast.Raise():
            return True
        case ast.If(body=body, orelse=orelse):
            return ends_block(body) and ends_block(orelse)
        case ast.While(test=ast.Constant(value=goes_on), body=body):
            return bool(goes_on) and not any(isinstance(jump, ast.Break) for jump in jumps_out(body))
    return False


def _block(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    result: list[ast.stmt] = []
    statements = [part for statement in statements for part in _without_match(statement)]
    for position, given in enumerate(statements):
        statement, rest = _simple(given), statements[position + 1 :]
        if isinstance(statement, ast.If) and rest and any(jumps_out([statement])):
            ends = ends_block(statement.body), ends_block(statement.orelse)
            if ends[0] != ends[1]:
                (statement.orelse if ends[0] else statement.body).extend(rest)
                rest = []
        for node, field in blocks_of(statement):
            setattr(node, field, _block(getattr(node, field)))
        result.append(statement)
        if not rest or ends_block(result):
            break
    return result


def _without_match(statement: ast.stmt) -> list[ast.stmt]:
    if not isinstance(statement, ast.Match):
        return [statement]
    chain: list[ast.stmt] = []
    for case in reversed(statement.cases):
        if (test := _test_of(case.pattern)) is None:
            return [statement]
        test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
        chain = [ast.fix_missing_locations(ast.copy_location(ast.If(test, case.body, chain), case.pattern))]
    naming = ast.Assign([ast.Name(SUBJECT, ast.Store())], statement.subject, lineno=statement.lineno)
    return [ast.fix_missing_locations(ast.copy_location(naming, statement.subject)), *chain]


def _test_of(pattern: ast.pattern) -> ast.expr | None:
    """The condition under which `pattern` matches, or None if it binds a name or looks into the subject."""
    subject = ast.Name(SUBJECT, ast.Load())
    match pattern:
        case ast.MatchValue(value=value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(value=constant):
            return ast.Compare(subject, [ast.Is()], [ast.Constant(constant)])
        case ast.MatchAs(pattern=None, name=None):
            return ast.Constant(True)
        case ast.MatchOr(patterns=patterns) if None not in (tests := list(map(_test_of, patterns))):
            return ast.BoolOp(ast.Or(), list(filter(None, tests)))
    return None


def _simple(statement: ast.stmt) -> ast.stmt:
    simpler: ast.stmt
    match statement:
        case ast.Assert(test=test, msg=message) if not sys.flags.optimize:
            error = ast.Call(ast.Name(ASSERTION, ast.Load()), [message] if message else [], [])
            raising = ast.copy_location(ast.Raise(ast.copy_location(error, statement), None), statement)
            simpler = ast.If(ast.copy_location(ast.UnaryOp(ast.Not(), test), statement), [raising], [])
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            simpler = ast.Assign([target], value, lineno=statement.lineno)
        case ast.Assert() | ast.AnnAssign() | ast.Global() | ast.Nonlocal():
            simpler = ast.Pass()
        case _:
            return statement
    return ast.copy_location(simpler, statement)
