"""Finds the definition that a code object was compiled from.

A file may have been edited since it was imported, and a line may hold several lambdas. So each candidate is compiled,
and counts only if it gives the same instructions at the same places.
"""

import __future__

import ast
import dis
import functools
import inspect
import linecache
import tokenize
import warnings
from collections.abc import Collection, Iterator, Sequence
from types import CodeType

from fusetrace.tracer.control_flow.syntax.variables import children, mangled, signature

_WRAPPER = "<wrapper>"
# These depend on how a call is set up, which Python chooses by what the rest of the module imports.
_INCIDENTAL = ("PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "RESUME", "COPY_FREE_VARS", "MAKE_CELL")
# pytest compiles each `assert` into many statements, which changes the jumps and the exits around it too.
_AROUND_ASSERTS = ("JUMP", "RETURN", "NOT_TAKEN", "POP_", "END_", "RERAISE", "SWAP", "COPY")


def definition_of(code: CodeType, module: dict[str, object]) -> ast.FunctionDef | None:
    """The definition of `code` with private names mangled, or None if its source is lost. A lambda becomes a def."""
    for _ in range(2):
        for node in _candidates(code, linecache.getlines(code.co_filename, module)):
            definition = mangled(_as_def(node), code.co_qualname)
            if _compiles_to(definition, code):
                return definition
        linecache.checkcache(code.co_filename)  # the module may have been reloaded since its lines were read
    return None


def compiled(definition: ast.FunctionDef, like: CodeType, outer: Collection[str]) -> CodeType:
    """The code of `definition`, in the file of `like`. The names in `outer` are variables of a function around it."""
    name, definition.name = definition.name, "<function>"  # so that its own name still means what it did within it
    wrapper = ast.FunctionDef(_WRAPPER, signature(sorted(outer)), [definition], [], None, lineno=1, col_offset=0)
    module = ast.fix_missing_locations(ast.Module([wrapper], []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # the user has had those
            top = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    finally:
        definition.name = name
    (code,) = nested_codes(*nested_codes(top))
    return _requalified(code.replace(co_name=name), code.co_qualname, like.co_qualname)


def nested_codes(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that stand directly in `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    constants = tuple(_requalified(x, old, new) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_qualname=code.co_qualname.replace(old, new, 1), co_consts=constants)


def _candidates(code: CodeType, lines: Sequence[str]) -> Iterator[ast.FunctionDef | ast.Lambda]:
    first = code.co_firstlineno
    if not 0 < first <= len(lines):
        return
    try:
        if code.co_name == "<lambda>":  # which may stand in the middle of any statement
            yield from _lambdas(_parsed_file("".join(lines)), first)
            return
        # Parsing only the function keeps the first call quick in a long file. Blank lines keep its line
        # numbers, and an `if` its indentation.
        block = "".join(inspect.getblock(lines[first - 1 :]))
        above = "\n" * (first - 2) + "if 1:\n" if block[0].isspace() else "\n" * (first - 1)
        node = _parsed(above + block).body[0]
    except (SyntaxError, ValueError, IndexError, tokenize.TokenError):
        return
    if isinstance(node := node.body[0] if isinstance(node, ast.If) else node, ast.FunctionDef):
        yield node


def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


_parsed_file = functools.lru_cache(maxsize=16)(_parsed)


def _lambdas(node: ast.AST, line: int) -> Iterator[ast.Lambda]:
    """Those that start on `line`, the outer ones first."""
    if isinstance(node, ast.Lambda) and node.lineno == line:
        yield node
    for child in children(node):
        # A definition's line is that of its `def`, which its decorators come before.
        if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line) or _is_decorated(child):
            yield from _lambdas(child, line)


def _is_decorated(node: ast.AST) -> bool:
    return bool(getattr(node, "decorator_list", None))


def _as_def(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    """Without all that was evaluated when the function was made: decorators, defaults and annotations."""
    given = node.args

    def bare(parameter: ast.arg) -> ast.arg:
        return ast.arg(parameter.arg)

    parameters = ast.arguments(
        [*map(bare, given.posonlyargs)],
        [*map(bare, given.args)],
        given.vararg and bare(given.vararg),
        [*map(bare, given.kwonlyargs)],
        [None] * len(given.kwonlyargs),
        given.kwarg and bare(given.kwarg),
        [],
    )
    if isinstance(node, ast.Lambda):
        result = ast.copy_location(ast.Return(node.body), node.body)
        return ast.copy_location(ast.FunctionDef("<lambda>", parameters, [result], [], None), node)
    return ast.copy_location(ast.FunctionDef(node.name, parameters, node.body, [], None), node)


def _compiles_to(definition: ast.FunctionDef, code: CodeType) -> bool:
    try:
        candidate = compiled(definition, code, code.co_freevars)
    except SyntaxError:
        return False
    if _essence(candidate) == _essence(code):  # as is usual, and much quicker to see
        return True
    asserts: set[int] = set()
    if any(name.startswith("@py") for part in _codes_in(code) for name in (*part.co_varnames, *part.co_names)):
        statements = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
        asserts = {line for node in statements for line in range(node.lineno, (node.end_lineno or 0) + 1)}

    def header(code: CodeType) -> tuple[object, ...]:
        return code.co_name, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    return header(candidate) == header(code) and _fingerprint(candidate, asserts) == _fingerprint(code, asserts)


def _essence(code: CodeType) -> tuple[object, ...]:
    """All that a function's source decides, wherever that stands."""
    constants = [_essence(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    names = code.co_name, code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    parameters = code.co_argcount, code.co_kwonlyargcount
    places = [(line, column) for _, line, _, column in code.co_positions() if column]
    return code.co_code, code.co_exceptiontable, constants, names, parameters, places


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in nested_codes(code):
        yield from _codes_in(inner)


def _fingerprint(code: CodeType, asserts: Collection[int]) -> set[tuple[object, ...]]:
    """What `code` does, and where each of those things ends in the source, apart from the lines of `asserts`."""
    found: set[tuple[object, ...]] = set()
    for part in _codes_in(code):
        instructions = [x for x in dis.get_instructions(part) if x.opname != "EXTENDED_ARG"]
        for instruction, following in zip(instructions, [*instructions[1:], instructions[-1]]):
            name, at, argument = instruction.opname, instruction.positions, instruction.argval
            if following.opname == "CALL_KW":  # the keywords' own place depends on whether the callee was imported
                at = following.positions
            if at is None or at.end_col_offset == 0:
                continue  # it has no place of its own
            if name in _INCIDENTAL or at.lineno in asserts or name.startswith(("RETURN_VALUE", "RETURN_GENERATOR")):
                continue
            if asserts and (name.startswith(_AROUND_ASSERTS) or argument is None):
                continue
            if name.startswith(("LOAD_FAST", "STORE_FAST")) and isinstance(argument, tuple):
                name = "two variables"
            is_incidental = instruction.opcode in dis.hasjrel or isinstance(argument, CodeType | frozenset)
            what = None if is_incidental or _is_qualified_name(argument) else repr(argument)
            found.add((at.end_lineno, at.end_col_offset, _plain_name(name), what))
    return found


def _is_qualified_name(argument: object) -> bool:
    return isinstance(argument, str) and ".<locals>." in argument


def _plain_name(name: str) -> str:
    return "LOAD_ATTR" if name == "LOAD_METHOD" else name.replace("_BORROW", "").removesuffix("_CHECK")
