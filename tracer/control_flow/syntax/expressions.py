"""Rewrites the expressions that Python gives a traced value no say in.

| Written | Becomes |
|---|---|
| `f(x)` | `frame.call(f)(x)` |
| `a[i]` | `frame.indexed(a)[i]` |
| `a.b`, `len(a)` | `frame.owner(a).b`, `frame.call(len)(frame.owner(a))` |
| `a == b` | `frame.compared(a) == b` |
| `a and b` | `frame.both(a, lambda: b)` |
| `a if c else b` | `frame.choose(c, lambda: a, lambda: b)` |
| `not a`, `a is b`, `a in b` | `frame.negate(a)`, `frame.compare(a, "Is", b)`, `frame.compare(a, "In", b)` |
| `a < b < c` | `frame.chain(a, (lambda: b, lambda x, y: x < y), ...)` |
| `[f(x) for x in xs]` | a function with a `for` statement, which is converted in turn |

Functions and lambdas of the user's are left alone. They are converted if they are called.
"""

import ast
import copy
from collections.abc import Collection, Sequence

from fusetrace.tracer.control_flow.syntax.normal_form import ASSERTION
from fusetrace.tracer.control_flow.syntax.sites import ComprehensionSite, Sites, hook
from fusetrace.tracer.control_flow.syntax.variables import (
    Comprehension,
    bound_names,
    consumes_generator,
    in_scope,
    read_names,
    signature,
    suspends,
)

# The parameters of a comprehension's function: what it iterates over, and what takes its items.
_ITERABLE, _COLLECTOR, _TOTAL = "<iterable>", "<collector>", "<total>"
_ACCESSORS = ("getattr", "hasattr", "setattr", "vars", "len")  # these read from their first argument, like `a.b`
THUNK = "<thunk>"  # a parameter that takes nothing, and tells our lambdas from the user's


def thunk(body: ast.expr, *parameters: str) -> ast.expr:
    """`lambda *parameters: body`."""
    marked = signature(parameters)
    marked.vararg = ast.arg(THUNK)
    return ast.copy_location(ast.Lambda(marked, body), body)


def capturing(names: Collection[str]) -> ast.expr:
    """A lambda whose closure has the cells of those `names` that are variables."""
    return ast.Lambda(signature(), ast.Tuple([ast.Name(name, ast.Load()) for name in sorted(names)], ast.Load()))


class Expressions(ast.NodeTransformer):
    """Rewrites the expressions of one function. Loads of the `doubtful` names are checked, as they may be unbound."""

    def __init__(self, sites: Sites, doubtful: Collection[str], instance: str | None) -> None:
        self.sites, self.doubtful = sites, set(doubtful)
        self.instance = instance  # the first parameter of a method that can use `super()`

    def of(self, node: ast.expr) -> ast.expr:
        """`node`, rewritten."""
        result: ast.expr = self.visit(node)
        return result

    def test(self, node: ast.expr) -> ast.expr:
        """`node`, of which only the truth matters. So the operands of its `and` and `or` need not have one type."""
        if isinstance(node, ast.BoolOp) and not suspends([node]):
            return self._short_circuit(node, [hook("truth", x, self.test(x)) for x in node.values])
        return self.of(node)

    def iterable(self, node: ast.expr) -> ast.expr:
        """`node`, which only a `for` will see. So a call such as `zip(a, b)` can give something that can be rolled."""
        if not isinstance(node, ast.Call) or consumes_generator(node) or self._is_bare_super(node):
            return self.of(node)
        arguments = [self.of(x) if isinstance(x, ast.Starred) else self.iterable(x) for x in node.args]
        call = ast.Call(hook("deferring", node, self.of(node.func)), arguments, [self.visit(x) for x in node.keywords])
        return ast.copy_location(call, node)

    def message(self, node: ast.expr) -> ast.expr:
        """`node`, whose text is only shown. So `"step %d" % i` need not have the value of `i`."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and isinstance(node.left, ast.Constant):
            return hook("interpolate", node, node.left, self.of(node.right))
        return self.of(node)

    def exception(self, node: ast.expr) -> ast.expr:
        """`node`, which is raised."""
        if not isinstance(node, ast.Call) or suspends([node]):
            return self.of(node)
        return hook("exception", node, thunk(self._call(node, list(map(self.message, node.args)))))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id == ASSERTION:
            return hook("assertion", node)
        is_doubtful = node.id in self.doubtful and isinstance(node.ctx, ast.Load)
        return hook("bound", node, node, ast.Constant(node.id)) if is_doubtful else node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.generic_visit(node.args)
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        """It may end up in one of our lambdas, where it would bind a variable of that lambda."""
        return hook("assign", node, capturing([node.target.id]), ast.Constant(node.target.id), self.of(node.value))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        node.value, node.slice = hook("indexed", node, self.of(node.value)), self.of(node.slice)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        node.value = hook("owner", node, self.of(node.value))
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        value = self.of(node.value)
        node.value = hook("expanded", node, value) if isinstance(node.ctx, ast.Load) else value
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if self.instance and self._is_bare_super(node):
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(self.instance, ast.Load())]
            return node
        first = node.args[0] if node.args else None
        if consumes_generator(node) and isinstance(first, ast.GeneratorExp) and _can_be_function(first):
            as_generator = thunk(self.of(copy.deepcopy(first)))
            others = [self.of(x) for x in node.args[1:]]
            consuming = hook("consuming", node, self.of(node.func), *self._as_function(first), as_generator)
            return ast.copy_location(ast.Call(consuming, others, [self.visit(x) for x in node.keywords]), node)
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        arguments = list(map(self.message if name == "print" else self.of, node.args))
        if name in _ACCESSORS and first and not isinstance(first, ast.Starred):
            arguments[0] = hook("owner", node, arguments[0])
        return self._call(node, arguments)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if suspends([node]):
            return self.generic_visit(node)
        return self._short_circuit(node, list(map(self.of, node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_not = isinstance(node.op, ast.Not)
        return hook("negate", node, self.test(node.operand)) if is_not else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if suspends([node]):
            return self.generic_visit(node)
        return hook("choose", node, self.test(node.test), thunk(self.of(node.body)), thunk(self.of(node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if suspends([node]):
            return self.generic_visit(node)
        left, *others = map(self.of, (node.left, *node.comparators))
        if len(others) == 1:
            return _comparison(node, left, node.ops[0], others[0])
        pair = ast.Name("x", ast.Load()), ast.Name("y", ast.Load())
        links: list[ast.expr] = [
            ast.Tuple([thunk(x), thunk(_comparison(node, pair[0], op, pair[1]), "x", "y")], ast.Load())
            for op, x in zip(node.ops, others)
        ]
        return hook("chain", node, left, *links)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if not _can_be_function(node):
            return self._comprehension(node)
        return ast.copy_location(ast.Call(hook("listing", node, *self._as_function(node)), [], []), node)

    def _comprehension(self, node: Comprehension) -> ast.AST:
        """Python runs the loop. Its targets hide the function's own variables, and are never unbound."""
        outer, self.doubtful = self.doubtful, self.doubtful - bound_names(part.target for part in node.generators)
        self.generic_visit(node)
        self.doubtful = outer
        return node

    def visit_SetComp(self, node: Comprehension) -> ast.AST:
        return self._comprehension(node)

    visit_DictComp = visit_GeneratorExp = visit_SetComp

    def _call(self, node: ast.Call, arguments: list[ast.expr]) -> ast.expr:
        call = ast.Call(hook("call", node, self.of(node.func)), arguments, [self.visit(x) for x in node.keywords])
        return ast.copy_location(call, node)

    def _is_bare_super(self, node: ast.Call) -> bool:
        return isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args

    def _short_circuit(self, node: ast.BoolOp, values: Sequence[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = hook("both" if isinstance(node.op, ast.And) else "either", node, value, thunk(result))
        return result

    def _as_function(self, node: ast.ListComp | ast.GeneratorExp) -> list[ast.expr]:
        """The arguments by which the frame can run `node` as a function: its site, its closure and its iterable."""
        site = self.sites.add(ComprehensionSite(_definition(node)))
        return [site, capturing(read_names([node])), thunk(self.iterable(node.generators[0].iter))]


def _comparison(at: ast.Compare, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
        right = hook("owner", at, right) if isinstance(op, ast.In | ast.NotIn) else right
        return hook("compare", at, left, ast.Constant(type(op).__name__), right)
    if not any(isinstance(x, ast.Constant) for x in (left, right)):
        left = hook("compared", at, left)
    return ast.copy_location(ast.Compare(left, [op], [right]), at)


def _can_be_function(node: ast.ListComp | ast.GeneratorExp) -> bool:
    binds = any(isinstance(x, ast.NamedExpr) or (isinstance(x, ast.Name) and x.id == "super") for x in in_scope([node]))
    return not (binds or suspends([node]) or any(part.is_async for part in node.generators))


def _definition(node: ast.ListComp | ast.GeneratorExp) -> ast.FunctionDef:
    """The loops of `node` as statements. The collector says how an item joins the total, and whether that is final.

    def f(iterable, collector, total):
        for x in iterable:
            if condition:
                total = collector.add(total, item)
                if collector.is_final(total):
                    return total
        return total
    """

    def name(identifier: str) -> ast.expr:
        return ast.Name(identifier, ast.Load())

    def method(called: str, *args: ast.expr) -> ast.expr:
        return ast.Call(ast.Attribute(name(_COLLECTOR), called, ast.Load()), list(args), [])

    adding = ast.Assign([ast.Name(_TOTAL, ast.Store())], method("add", name(_TOTAL), node.elt), lineno=node.lineno)
    body: list[ast.stmt] = [adding]
    if isinstance(node, ast.GeneratorExp):
        body.append(ast.If(method("is_final", name(_TOTAL)), [ast.Return(name(_TOTAL))], []))
    for part in reversed(node.generators):
        for condition in reversed(part.ifs):
            body = [ast.copy_location(ast.If(condition, body, []), condition)]
        iterable = name(_ITERABLE) if part is node.generators[0] else part.iter
        body = [ast.copy_location(ast.For(part.target, iterable, body, [], None), node)]
    title = "<listcomp>" if isinstance(node, ast.ListComp) else "<genexpr>"
    parameters = signature([_ITERABLE, _COLLECTOR, _TOTAL])
    definition = ast.FunctionDef(title, parameters, [*body, ast.Return(name(_TOTAL))], [], None)
    return ast.fix_missing_locations(ast.copy_location(definition, node))
