"""Checks that a body of the loop IR is well formed, by the rules that `loops.py` states.

It does not prove that accesses are in bounds, or that a loop's role is true.
"""

from collections.abc import Iterable
from typing import NamedTuple

from fusetrace.codegen.loop_ir.loops import (
    TASK_MODES,
    Bind,
    Body,
    BreakUnless,
    Call,
    Check,
    Compute,
    Counter,
    If,
    Indirect,
    Load,
    Loop,
    Path,
    Poll,
    Position,
    Statement,
    Store,
    Temp,
)
from fusetrace.codegen.loop_ir.traversal import accesses, bodies_of, merged_after_branches, operands_of, sizes_of
from fusetrace.ir.errors import InternalError
from fusetrace.ir.ops.elementwise import Convert, Elementwise
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Symbol, atoms_of, symbols_of
from fusetrace.ir.types import BOOL, INT64

_IN_ORDER = ("plain", "steps", "endless", "unrolled")


class _Scope(NamedTuple):
    """What a statement can see. A loop's body and a branch each get a copy of `temps`."""

    temps: set[Temp]
    counters: frozenset[Symbol]  # and the symbols of `Bind` statements
    path: Path
    is_flat: bool
    may_hold_tasks: bool  # nothing but loops over tasks lies around it or beside it


def verify(body: Body, outer: Iterable[Symbol] = (), is_flat: bool = True) -> None:
    """Raise `InternalError` unless `body` is well formed.

    `outer` has the counters of the loops that launch it. If it `is_flat`, every index has one position.
    """
    _verify_body(body, _Scope(set(), frozenset(outer), (), is_flat, may_hold_tasks=True))
    merged = merged_after_branches(body)
    _require(all(b.space != "register" for b in merged), "a register that a branch writes is used outside that branch")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InternalError(fault)


def _verify_body(body: Body, scope: _Scope) -> None:
    scope = scope._replace(temps=set(scope.temps), may_hold_tasks=scope.may_hold_tasks and len(body) == 1)
    for s in body:
        _verify_names(s, scope)
        _verify_dtypes(s)
        _verify_place(s, scope.path)
        for buffer, at, _ in accesses(s):
            _require(len(at) == (1 if scope.is_flat else buffer.type.ndim), "an index has the wrong rank")
        if isinstance(s, Loop):
            _verify_loop(s, scope)
        elif isinstance(s, If):
            for branch in bodies_of(s):
                _verify_body(branch, scope._replace(may_hold_tasks=False))
        elif isinstance(s, Load | Position | Compute):
            _require(s.result not in scope.temps, "a temporary is set twice")
            scope.temps.add(s.result)
        elif isinstance(s, Bind):
            _require(s.symbol not in scope.counters, f"the symbol {s.symbol} is bound twice")
            scope = scope._replace(counters=scope.counters | {s.symbol})


def _verify_names(s: Statement, scope: _Scope) -> None:
    for x in operands_of(s):
        _require(not isinstance(x, Temp) or x in scope.temps, "a temporary is read where it is not set")
    for size in sizes_of(s):
        for symbol in symbols_of(size) - scope.counters:
            _require(not isinstance(symbol, Counter), f"the counter {symbol} is used outside its loop")
            _require(not isinstance(symbol, Local), f"the symbol {symbol} is used where it is not bound")
        for atom in atoms_of(size):
            _require(not isinstance(atom, Indirect) or atom.temp.dtype == INT64, "an indirect index is not an int64")


def _verify_dtypes(s: Statement) -> None:
    match s:
        case Load():
            _require(s.result.dtype == s.buffer.type.dtype, "a load has another dtype than its buffer")
        case Store():
            _require(s.value.dtype == s.buffer.type.dtype, "a store has another dtype than its buffer")
            _require(s.start is None or s.start.dtype == s.value.dtype, "a reduction starts from another dtype")
            _require(s.start is None or s.combine is not None, "a store has a start, but does not combine")
        case Position():
            _require(s.result.dtype in (INT64, BOOL), "a position is neither an int64 nor a bool")
        case Compute():
            _verify_compute(s)
        case Bind():
            _require(s.value.dtype == INT64, "a symbol is bound to what is not an int64")
        case Check(ok=condition) | BreakUnless(ok=condition) | If(condition=condition):
            _require(condition.dtype == BOOL, "a condition is not a bool")


def _verify_compute(s: Compute) -> None:
    primitive, dtypes = s.primitive, [x.dtype for x in s.args]
    if not isinstance(primitive, Elementwise):
        raise InternalError(f"{primitive} is not elementwise")
    _require(len(dtypes) == len(primitive.partials), f"{primitive} has the wrong number of operands")
    if not isinstance(primitive, Convert):  # whose result has the dtype that the statement asks for
        _require(s.result.dtype == primitive.result_dtype(*dtypes), f"{primitive} has a result of the wrong dtype")


def _verify_place(s: Statement, path: Path) -> None:
    """That the loops around `s` can run it."""
    if isinstance(s, BreakUnless):
        is_breakable = bool(path) and path[-1].role == "serial" and path[-1].mode != "unrolled"
        _require(is_breakable, "the innermost loop around a break is not a plain serial one")
    if isinstance(s, Call) or (isinstance(s, Loop) and s.mode in ("vector", "masked")):
        _require(all(loop.mode != "masked" for loop in path), "a masked loop holds a call, or a loop in lanes")
    if isinstance(s, If | Call | Check | Bind | Poll) or (isinstance(s, Loop) and s.mode != "unrolled"):
        _require(all(loop.mode != "vector" for loop in path), f"a vector loop holds a {type(s).__name__} statement")


def _verify_loop(loop: Loop, scope: _Scope) -> None:
    around, is_tasks = [outer.mode for outer in scope.path], loop.mode in TASK_MODES
    _require(loop.counter not in scope.counters, f"the counter {loop.counter} is bound twice")
    _require(loop.role != "serial" or loop.mode in _IN_ORDER, f"a serial loop has the mode {loop.mode}")
    _require(loop.start == 0 or loop.mode in ("steps", "masked"), f"a {loop.mode} loop has a start")
    if loop.mode == "unrolled":
        _require(isinstance(loop.extent, int), "an unrolled loop's extent is not a number")
    if loop.mode in ("vector", "masked", "grid", "blocks"):
        _require(min(loop.widths, default=0) > 0, f"a {loop.mode} loop has no width")
    if loop.mode == "threads":
        _require("blocks" in around and "threads" not in around, "a loop over threads does not have a block to itself")
    if is_tasks:
        _require(scope.may_hold_tasks and set(around) <= {loop.mode}, f"a {loop.mode} loop is not outermost and alone")
    counters, path = scope.counters | {loop.counter}, (*scope.path, loop)
    _verify_body(loop.body, scope._replace(counters=counters, path=path, may_hold_tasks=is_tasks))
