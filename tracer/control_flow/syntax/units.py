"""Compiles a converted function, and on demand the blocks of it that are traced.

Every variable of a converted function lives in a cell, and the frame has those cells. So a block can be compiled as a
function of its own, with `nonlocal` for its variables, and then runs on the same ones:

    def f(x):                                          def f():              the block of site 0
        frame = enter(lambda: (x, y))                      nonlocal x, y
        if frame.branch(0, x > 0):                         y = 2 * x
            y = 2 * x
"""

import ast
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from types import CellType, CodeType, FunctionType

from fusetrace.tracer.bytecode.origins import record_origin
from fusetrace.tracer.control_flow.syntax.expressions import THUNK, Expressions, capturing
from fusetrace.tracer.control_flow.syntax.liveness import Liveness
from fusetrace.tracer.control_flow.syntax.normal_form import SUBJECT, normalize
from fusetrace.tracer.control_flow.syntax.sites import FRAME, ITEM, ComprehensionSite, Site, Sites, hook
from fusetrace.tracer.control_flow.syntax.source import compiled, definition_of, nested_codes
from fusetrace.tracer.control_flow.syntax.statements import Place, Statements, outlined
from fusetrace.tracer.control_flow.syntax.variables import (
    bound_names,
    captured_names,
    declared,
    local_names,
    parameters_of,
    signature,
    suspends,
)

ENTER = "<enter>"  # the free variable that makes the frame, given a lambda that captures all variables
# These see the variables by name, and would find ours among them, or only those of a block.
_INTROSPECTING = frozenset(["locals", "eval", "exec", "dir", "breakpoint"])


class Unit:
    """The converted code of `definition`, which stands in the function `original` and has the variables `outer`."""

    def __init__(self, definition: ast.FunctionDef, original: CodeType, outer: Collection[str]) -> None:
        self.original, self.name, self.sites = original, definition.name, Sites()
        parameters, self.locals = parameters_of(definition), frozenset(local_names(definition))
        self.globals = declared(definition.body, ast.Global)
        self.captured = frozenset(captured_names(definition.body) & self.locals)
        normalize(definition)
        self.locals |= bound_names(definition.body) & {SUBJECT}
        self.variables = self.locals.union(outer)
        liveness, is_generator = Liveness(definition.body), suspends(definition.body)
        doubtful = (liveness.at_entry & self.locals).difference(parameters).union(outer, self.captured)
        instance = parameters[0] if "__class__" in outer and parameters else None
        expressions = Expressions(self.sites, doubtful, instance)
        body = Statements(self.sites, liveness, expressions).block(definition.body, Place(can_return=not is_generator))

        # A name is a variable if something assigns it, even if that never runs.
        names: list[ast.expr] = [ast.Name(name, ast.Store()) for name in sorted(self.locals)]
        binding = ast.If(ast.Constant(False), [ast.Assign([ast.Tuple(names, ast.Store())], ast.Constant(None))], [])
        entering = ast.Call(ast.Name(ENTER, ast.Load()), [capturing(self.variables)], [])
        ending = [] if is_generator else [ast.Return(hook("result", definition))]
        definition.body = [binding, ast.Assign([ast.Name(FRAME, ast.Store())], entering), *body, *ending]
        self.code = self._compiled(definition, outer, [ENTER], is_part=False)
        self.block = functools.cache(self._block)
        self.comprehension = functools.cache(self._comprehension)

    def _block(self, site: Site, number: int) -> CodeType:
        """The code of a site's block. It takes the item of a `for`, and returns the jump that it made, if any."""
        body = outlined(site.blocks[number], self.sites) or [ast.Pass()]
        definition = ast.FunctionDef(self.name, signature([ITEM]), body, [], None, lineno=site.line, col_offset=0)
        definition.end_lineno, definition.end_col_offset = site.line, 0
        return self._compiled(definition, self.variables & (site.names | {"__class__"}), [FRAME], is_part=True)

    def _comprehension(self, site: ComprehensionSite, outer: tuple[str, ...]) -> "Unit":
        return Unit(site.definition, self.original, outer)

    def _compiled(
        self, definition: ast.FunctionDef, shared: Collection[str], ours: Sequence[str], is_part: bool
    ) -> CodeType:
        declarations: list[ast.stmt] = [ast.Global(sorted(self.globals))] if self.globals else []
        declarations += [ast.Nonlocal(sorted(shared))] if shared else []
        definition.body = declarations + definition.body
        code = compiled(definition, self.original, {*self.variables, *ours} if is_part else {*shared, *ours})
        _record(code, self.original, is_part)
        return code


def _record(code: CodeType, original: CodeType, is_part: bool) -> None:
    """The lambdas that the rewriting has made are parts of the function. The user's own are functions themselves."""
    record_origin(code, original, is_part)
    for inner in nested_codes(code):
        _record(inner, original, is_part=THUNK in inner.co_varnames)


def function_of(code: CodeType, cells: Mapping[str, CellType], module: dict[str, object]) -> FunctionType:
    """`code` as a function, whose free variables are among `cells`."""
    return FunctionType(code, module, closure=tuple(cells[name] for name in code.co_freevars))


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """The cells of a closure, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


_units: dict[tuple[CodeType, str], Unit | None] = {}  # code objects are equal whatever their files
_MOST_UNITS = 4096


def unit_of(function: FunctionType) -> Unit | None:
    """The converted code of `function`, or None if it has to run as it is."""
    code = function.__code__
    if (key := (code, code.co_filename)) not in _units:
        if len(_units) >= _MOST_UNITS:
            _units.clear()
        unit = _units[key] = _convert(code, function.__globals__)
        return unit
    return _units.get(key)


def why_unconverted(function: FunctionType) -> str:
    """A clause that says why `function` has no unit."""
    if (definition := definition_of(function.__code__, function.__globals__)) is None:
        return "its source was not found, or has been edited since it was loaded"
    if _looks_at_its_variables(definition):
        return "it looks at its own variables, as `locals()` and `eval` do"
    return "Python cannot compile its converted form"


def _convert(code: CodeType, module: dict[str, object]) -> Unit | None:
    if FRAME in (*code.co_freevars, *code.co_varnames, *code.co_cellvars):
        return None
    if (definition := definition_of(code, module)) is None or _looks_at_its_variables(definition):
        return None
    try:
        unit = Unit(definition, code, code.co_freevars)
    except SyntaxError:  # as for more blocks within each other than Python allows
        return None
    return None if (unit.code.co_flags ^ code.co_flags) & inspect.CO_GENERATOR else unit  # its `yield` was dead code


def _looks_at_its_variables(definition: ast.FunctionDef) -> bool:
    calls = [node for node in ast.walk(definition) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    names = [(getattr(call.func, "id", ""), call.args) for call in calls]
    return any(name in _INTROSPECTING or (name == "vars" and not args) for name, args in names)
