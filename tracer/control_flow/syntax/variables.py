"""Python's rules of scope, on the syntax tree: which names a function binds, reads and lets others capture."""

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeAlias, TypeGuard

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

# A generator expression that is the first argument of one of these is used up at once.
CONSUMERS = ("sum", "min", "max", "any", "all", "list", "tuple", "next")


def signature(names: Iterable[str] = ()) -> ast.arguments:
    """Plain positional parameters."""
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def parameters_of(function: Function) -> list[str]:
    """The names of all its parameters."""
    given = function.args
    return [x.arg for x in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if x]


def children(node: ast.AST) -> list[ast.AST]:
    """`ast.iter_child_nodes` without contexts and operators. It takes half the time, which shows in a first call."""
    found: list[ast.AST] = []
    for field in node._fields:
        value = getattr(node, field, None)
        if type(value) is list:
            found += [x for x in value if isinstance(x, ast.AST)]
        elif isinstance(value, ast.AST) and field not in ("ctx", "op"):
            found.append(value)
    return found


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and all within them, but for the bodies of functions and classes, and the targets of comprehensions."""
    stack = list(nodes)
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Function):
            stack += [*getattr(node, "decorator_list", ()), *node.args.defaults, *filter(None, node.args.kw_defaults)]
        elif isinstance(node, ast.ClassDef):
            stack += [*node.decorator_list, *node.bases, *node.keywords]
        elif isinstance(node, ast.comprehension):
            stack += [node.iter, *node.ifs]
        else:
            stack += children(node)


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that `nodes` assign, define, import or delete in their own scope."""
    names: set[str | None] = set()
    for node in in_scope(nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
                names.add(node.name)
            case ast.MatchAs() | ast.MatchStar():
                names.add(node.name)
            case ast.MatchMapping():
                names.add(node.rest)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
    return set(filter(None, names))


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    """The names in the `global` or the `nonlocal` statements."""
    return {name for node in in_scope(nodes) if isinstance(node, kind) for name in node.names}


def local_names(function: Function) -> set[str]:
    """The variables that belong to `function`."""
    body: list[ast.AST] = [function.body] if isinstance(function, ast.Lambda) else [*function.body]
    elsewhere = declared(body, ast.Global) | declared(body, ast.Nonlocal)
    return bound_names(body).union(parameters_of(function)) - elsewhere


def read_names(nodes: Iterable[ast.AST | None]) -> set[str]:
    """The names of this scope, or of outer ones, that `nodes` and the scopes within them need a value for."""
    names: set[str] = set()
    stack = list(filter(None, nodes))
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Nonlocal):
            names.update(node.names)
        if isinstance(node, Function):
            names |= read_names([node.body] if isinstance(node, ast.Lambda) else node.body) - local_names(node)
            stack += [*getattr(node, "decorator_list", ()), *node.args.defaults, *filter(None, node.args.kw_defaults)]
        elif isinstance(node, Comprehension):
            names |= read_names(children(node)) - bound_names(part.target for part in node.generators)
            stack.append(node.generators[0].iter)
        else:
            stack += children(node)
    return names


def captured_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that code which may run later can see: functions, classes and generator expressions."""
    every = list(in_scope(nodes))
    consumed = {node.args[0] for node in every if consumes_generator(node)}
    return read_names(
        x for x in every if isinstance(x, Function | ast.ClassDef | ast.GeneratorExp) and x not in consumed
    )


def consumes_generator(node: ast.AST) -> TypeGuard[ast.Call]:
    """Whether `node` is like `sum(x for x in xs)`."""
    match node:
        case ast.Call(func=ast.Name(id=name), args=[ast.GeneratorExp(), *_]):
            return name in CONSUMERS
    return False


def suspends(nodes: Iterable[ast.AST]) -> bool:
    """Whether `nodes` yield or await, so that they cannot move into a function of their own."""
    return any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in in_scope(nodes))


def mangled(definition: ast.FunctionDef, qualified_name: str) -> ast.FunctionDef:
    """A copy in which `__x` is `_C__x`, as Python has it within a class `C`. It can then be compiled anywhere."""
    parts = qualified_name.split(".")
    classes = [part for part, after in itertools.pairwise(parts) if "<" not in part and after != "<locals>"]
    owner = classes[-1].lstrip("_") if classes else ""
    if definition.name == "<lambda>":  # its nodes are shared, by way of the cache of parsed files
        definition = copy.deepcopy(definition)

    def private(name: str) -> str:
        return f"_{owner}{name}" if name.startswith("__") and not name.endswith("__") else name

    stack: list[ast.AST] = [definition] if owner else []
    while stack:
        match node := stack.pop():
            case ast.Name():
                node.id = private(node.id)
            case ast.Attribute():
                node.attr = private(node.attr)
            case ast.arg():
                node.arg = private(node.arg)
            case ast.Global() | ast.Nonlocal():
                node.names = list(map(private, node.names))
        stack += () if isinstance(node, ast.ClassDef) else children(node)
    return definition
