"""Rewrites the statements of a function in normal form, so that the frame gets to see each branch and loop.

    while a < b:                     for _ in frame.repeat(2, lambda: a < b):
        if c:                            if taken := frame.branch(0, c):
            if d: break                      if taken := frame.branch(...): break
        a = 2 * a            ->          if frame.proceeds(1):
                                             a = 2 * a

Python's own jumps stay, for as long as conditions are known. When a traced `if` holds a jump, the frame only notes
that it may have been made. So whatever follows such a statement is itself a branch, on whether the block `proceeds`.
"""

import ast
import copy
from collections.abc import Sequence
from typing import NamedTuple

from fusetrace.tracer.control_flow.syntax.expressions import Expressions, thunk
from fusetrace.tracer.control_flow.syntax.liveness import Liveness, Names
from fusetrace.tracer.control_flow.syntax.normal_form import Jump, Loop, blocks_of, jumps_out
from fusetrace.tracer.control_flow.syntax.sites import ITEM, JumpSite, LoopSite, Site, Sites, hook
from fusetrace.tracer.control_flow.syntax.variables import bound_names, read_names, suspends

_TAKEN = "<taken>"


class Place(NamedTuple):
    """Which jumps the frame can take over at some point in a function, by setting its flags.

    It cannot take one whose target is not converted: a `break` from a loop that yields, or a generator's `return`.
    """

    can_return: bool
    can_break: bool = False
    can_convert: bool = True  # not so in a `finally`, which runs even if a jump is pending


class Statements:
    """Rewrites the statements of one function."""

    def __init__(self, sites: Sites, liveness: Liveness, expressions: Expressions) -> None:
        self.sites, self.liveness, self.expressions = sites, liveness, expressions

    def block(self, statements: Sequence[ast.stmt], place: Place) -> list[ast.stmt]:
        """`statements`, rewritten."""
        result: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            may_be_pending = rest and _may_leave_a_jump_pending(statement, place)
            result += self._statement(statement, place)
            if may_be_pending:
                return [*result, self._guarded("proceeds", rest, place)]
        return result

    def _guarded(self, test: str, statements: Sequence[ast.stmt], place: Place, skipped: Names = frozenset()) -> ast.If:
        """`statements`, which run only if no jump has been made. `skipped` is live otherwise, besides the exits."""
        first, exits = statements[0], self.liveness.exits[statements[0]].on_any
        names, live = _names(statements), [self.liveness.after[statements[-1]] | exits, exits | skipped]
        body = self.block(statements, place)
        site = self.sites.add(Site(first.lineno, [body, []], names, live))
        return ast.copy_location(ast.If(hook(test, first, site), body, []), first)

    def _statement(self, s: ast.stmt, place: Place) -> list[ast.stmt]:
        if isinstance(s, ast.If | Loop) and _can_convert(s, place):
            return [self._branch(s, place) if isinstance(s, ast.If) else self._loop(s, place)]
        if isinstance(s, Jump):
            self.sites.of_jump[s] = self.sites.add(self._jump(s))
        if isinstance(s, ast.Try) and s.handlers:
            return [self._try(s, place)]
        self._own_expressions(s)
        for node, field in blocks_of(s):
            inner = place._replace(can_break=False) if isinstance(s, Loop) and field == "body" else place
            inner = inner._replace(can_return=False) if isinstance(s, Loop) else inner
            inner = inner._replace(can_convert=False) if field == "finalbody" else inner
            setattr(node, field, self.block(getattr(node, field), inner))
        if isinstance(s, ast.AugAssign) and isinstance(s.target, ast.Name) and s.target.id in self.expressions.doubtful:
            load = self.expressions.of(ast.copy_location(ast.Name(s.target.id, ast.Load()), s))
            return [ast.copy_location(ast.Assign([copy.copy(s.target)], load, lineno=s.lineno), s), s]
        return [s]

    def _own_expressions(self, s: ast.stmt) -> None:
        """Rewrite the expressions of `s` that lie in none of its blocks."""
        e = self.expressions
        match s:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                pass
            case ast.Raise(exc=ast.expr() as error):
                s.exc, s.cause = e.exception(error), s.cause and e.of(s.cause)
            case ast.Match():
                s.subject = hook("single", s, e.of(s.subject))
                for case in s.cases:
                    case.guard = case.guard and e.of(case.guard)
            case ast.If() | ast.While():
                s.test = e.of(s.test)
            case ast.For():
                s.target, s.iter = e.of(s.target), hook("expanded", s, e.of(s.iter))
            case ast.With():
                s.items = [e.visit(item) for item in s.items]
                for item in s.items:
                    names = ast.Tuple([ast.Constant(name) for name in sorted(self.liveness.after[s])], ast.Load())
                    item.context_expr = hook("entering", s, item.context_expr, names)
            case ast.Assign(targets=targets) if any(isinstance(x, ast.Tuple | ast.List) for x in targets):
                is_display = isinstance(s.value, ast.Tuple)
                e.generic_visit(s)
                s.value = s.value if is_display else hook("expanded", s, s.value)
            case _ if not any(blocks_of(s)):
                e.generic_visit(s)

    def _jump(self, s: Jump) -> JumpSite:
        exits = self.liveness.exits[s]
        if isinstance(s, ast.Return):
            return JumpSite("return", exits.always)
        if isinstance(s, ast.Break):
            return JumpSite("break", exits.on_break | exits.always)
        return JumpSite("continue", exits.on_continue | exits.always)

    def _branch(self, s: ast.If, place: Place) -> ast.stmt:
        names, after, exits = _names(s.body + s.orelse), self.liveness.after[s], self.liveness.exits[s].on_any
        live = [after | exits if any(jumps_out(side)) else after for side in (s.body, s.orelse)]
        test = self.expressions.test(s.test)
        sides = [self.block(side, place) for side in (s.body, s.orelse)]
        asking = hook("branch", s, self.sites.add(Site(s.lineno, sides, names, live)), test)
        if not sides[1]:
            return ast.copy_location(ast.If(asking, sides[0], []), s)
        is_plain = ast.Compare(ast.Name(_TAKEN, ast.Load()), [ast.IsNot()], [ast.Constant(None)])
        first = ast.NamedExpr(ast.Name(_TAKEN, ast.Store()), asking)
        return ast.copy_location(ast.If(first, sides[0], [ast.If(is_plain, sides[1], [])]), s)

    def _loop(self, s: Loop, place: Place) -> ast.stmt:
        header, after = s.target if isinstance(s, ast.For) else s.test, self.liveness.after[s]
        at_head = self.liveness.at_head[s]
        site = LoopSite(s.lineno, [], _names([header, *s.body]), [at_head], at_head=at_head)
        site.assigned = frozenset(bound_names([header, *s.body]))
        site.inner_depth = _depth_of_loops(s.body)
        site.may_leave = any(not isinstance(jump, ast.Continue) for jump in jumps_out(s.body))
        site.owns_iterable = isinstance(s, ast.For) and isinstance(s.iter, ast.Call | ast.GeneratorExp)
        if site.may_leave:
            site.live = [at_head | after | self.liveness.exits[s].always]
        body, number = self.block(s.body, place._replace(can_break=True)), self.sites.add(site)
        if isinstance(s, ast.For):
            target, steps = self.expressions.of(s.target), hook("iterate", s, number, self.expressions.iterable(s.iter))
            taking = ast.Assign([target], ast.Name(ITEM, ast.Load()), lineno=s.lineno)
            site.blocks = [[ast.copy_location(taking, s.target), *body]]
        else:
            target, steps = ast.Name(ITEM, ast.Store()), hook("repeat", s, number, thunk(self.expressions.test(s.test)))
            site.blocks = [body]
        orelse: list[ast.stmt] = [self._guarded("completed", s.orelse, place, after)] if s.orelse else []
        return ast.copy_location(ast.For(target, steps, body, orelse, None), s)

    def _try(self, s: ast.Try, place: Place) -> ast.stmt:
        """The frame is told what the handlers catch, since they cannot catch what the program raises."""
        kinds = [copy.deepcopy(handler.type) or ast.Constant(None) for handler in s.handlers]
        trying = ast.withitem(hook("trying", s, thunk(ast.copy_location(ast.Tuple(kinds, ast.Load()), s))), None)
        may_be_pending = any(_may_leave_a_jump_pending(statement, place) for statement in s.body)
        s.body = [ast.copy_location(ast.With([trying], self.block(s.body, place), None), s)]
        for handler in s.handlers:
            handler.body = self.block(handler.body, place)
        if s.orelse:
            s.orelse = [self._guarded("proceeds", s.orelse, place)] if may_be_pending else self.block(s.orelse, place)
        s.finalbody = self.block(s.finalbody, place._replace(can_convert=False))
        return s


def outlined(statements: Sequence[ast.stmt], sites: Sites, in_loop: bool = False) -> list[ast.stmt]:
    """A copy of converted `statements` for a function of their own, which returns the jump that leaves them."""
    result: list[ast.stmt] = []
    for s in statements:
        if isinstance(s, ast.Return) or (isinstance(s, Jump) and not in_loop):
            value = getattr(s, "value", None) or ast.Constant(None)
            result.append(ast.copy_location(ast.Return(hook("jump", s, sites.of_jump[s], value)), s))
            continue
        result.append(twin := copy.copy(s))
        for field in ("handlers", "cases"):
            if hasattr(twin, field):
                setattr(twin, field, list(map(copy.copy, getattr(twin, field))))
        for node, field in blocks_of(twin):
            is_loop_body = isinstance(s, Loop) and field == "body"
            setattr(node, field, outlined(getattr(node, field), sites, in_loop or is_loop_body))
    return result


def _depth_of_loops(statements: Sequence[ast.stmt]) -> int:
    blocks = [(isinstance(s, Loop), getattr(node, field)) for s in statements for node, field in blocks_of(s)]
    return max((is_loop + _depth_of_loops(block) for is_loop, block in blocks), default=0)


def _names(nodes: Sequence[ast.AST]) -> Names:
    return frozenset(read_names(nodes) | bound_names(nodes))


def _can_convert(s: ast.stmt, place: Place) -> bool:
    if not place.can_convert or suspends([s]):
        return False
    return all(place.can_return if isinstance(jump, ast.Return) else place.can_break for jump in jumps_out([s]))


def _may_leave_a_jump_pending(s: ast.stmt, place: Place) -> bool:
    jumps = [] if isinstance(s, Jump) or not place.can_convert else jumps_out([s])
    return any(place.can_return if isinstance(jump, ast.Return) else place.can_break for jump in jumps)
