"""The loop IR by itself: `If` from hand-built loops to running code, the generic traversal, and the dumps."""

import re
import typing

import numpy as np
import pytest
from hand_built import PROGRAMS, loops_as_program

import fusetrace as ft
from fusetrace.codegen.cpu import schedule as cpu
from fusetrace.codegen.loop_ir.loops import (
    FIELDS,
    Buffer,
    If,
    Load,
    Position,
    Statement,
    Store,
    Temp,
    counter,
    if_positive,
)
from fusetrace.codegen.loop_ir.printer import format_body
from fusetrace.codegen.loop_ir.traversal import free_symbols, substitute_body, walk, without_unused
from fusetrace.ir.errors import InternalError
from fusetrace.ir.graph import Constant
from fusetrace.ir.sizes import Symbol
from fusetrace.ir.types import BOOL, FLOAT64, INT64, ArrayType

A = Buffer(ArrayType(FLOAT64, (8,)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_branches_run(name, monkeypatch):
    build, expected, x = PROGRAMS[name]
    function = loops_as_program(monkeypatch, build, x, expected(x))
    np.testing.assert_allclose(ft.jit(function)(x), expected(x), rtol=1e-12)


def loops_of(name, monkeypatch, stage="loops"):
    build, expected, x = PROGRAMS[name]
    return ft.lower(loops_as_program(monkeypatch, build, x, expected(x)), x).dump(stage)


def test_a_loop_that_holds_a_branch_gets_threads_but_no_vectors(monkeypatch):
    text = loops_of("either side", monkeypatch)
    assert "parallel for" in text and "vector for" not in text
    assert re.search(r"if t\d:\n.*\n.*\n +else:", text)


def test_a_loop_within_a_branch_gets_vectors(monkeypatch):
    assert re.search(r"if t\d:\n(.*\n)*? +vector for", loops_of("a sum in a branch", monkeypatch))


def test_a_guarded_load_stays_in_its_branch(monkeypatch):
    """Its address is the same in every iteration, so outside a branch it would move in front of the loop."""
    text = loops_of("a load far out of bounds", monkeypatch, "llvm")
    assert text.index("fcmp olt") < text.index(f"i64 {2**40}")


def test_every_field_of_every_statement_has_a_kind():
    assert {s: len(s._fields) for s in typing.get_args(Statement)} == {s: len(kinds) for s, kinds in FIELDS.items()}


def test_symbols_are_found_and_replaced_in_both_branches():
    m, n, ok, zero = Symbol("m"), Symbol("n"), Constant(True, BOOL), Constant(0, FLOAT64)
    body = (If(ok, (Store(A, (m.size,), zero),), (Store(A, (n.size,), zero),)),)
    assert free_symbols(body) == {m, n}
    assert [s.at for s, _ in walk(substitute_body(body, {m: 1, n: 2})) if isinstance(s, Store)] == [(1,), (2,)]


def test_dead_code_goes_from_branches_and_their_condition_stays():
    ok, used, unused = Temp(BOOL), Temp(FLOAT64), Temp(INT64)
    before, store = (Position(ok, 1), Load(used, A, (0,))), Store(A, (1,), used)
    assert without_unused((*before, If(ok, (Position(unused, 3),), (store,)))) == (*before, If(ok, (), (store,)))


def test_a_size_that_is_proved_positive_needs_no_branch():
    i, store = counter("i", 8), Store(A, (0,), Constant(0, FLOAT64))
    assert if_positive(i.size + 1, [store]) == (store,)
    assert "t1 = less(0:i64, t0)\nif t1:\n  m0[0] = 0.0" in format_body(if_positive(i.size, [store]))


def test_every_loop_pass_is_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSETRACE_DUMP", str(tmp_path))
    ft.lower(lambda x: np.exp(1j * x).real.sum(), np.ones(200)).dump("loops")
    dumps = {path.stem.split("-")[-1]: path for path in sorted(tmp_path.iterdir())}
    steps = ["without_complex", "lower", "prepack", "fuse", "prepare", "shrink_buffers", "merge_kernels", *cpu.PASSES]
    assert list(dumps)[-len(steps) :] == steps
    assert "vector for" in dumps["vectorize"].read_text() and "vector for" not in dumps["promote"].read_text()


def test_a_faulty_pass_is_named(monkeypatch):
    monkeypatch.setitem(cpu.PASSES, "promote", lambda body, _: body[0].body)
    with pytest.raises(InternalError, match="outside its loop") as caught:
        ft.lower(np.exp, np.ones(100)).dump("loops")
    assert "after the pass promote" in caught.value.__notes__[0]
