"""Random programs give exactly NumPy's results and leave exactly its arguments."""

import collections
import random

from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from oracle import assert_same, plainly
from plans import Plan
from random_programs import heavy_program, random_program

import fusetrace as ft
from fusetrace.codegen.routines.microkernel import Tile
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.passes.optimize import optimize
from fusetrace.tracer.function import trace_call

# A seed, and not Hypothesis's own choices, which favour the simplest and so give short programs.
seeds = st.integers(0, 2**32).map(random.Random)


def compare(run, generator, large=False):
    source, program, makers = random_program(generator, large)
    note(source)
    expected_arguments, arguments = ([make() for make in makers] for _ in range(2))
    expected = plainly(program, *expected_arguments)
    try:
        assert_same(plainly(run, program, arguments), expected)
    except ft.TracingError as error:
        assume("view or a copy" not in str(error))
        raise
    assert_same(arguments, expected_arguments)


def compiled(program, arguments):
    return ft.jit(program)(*arguments)


def interpreted(program, arguments):
    traced = trace_call(program, tuple(arguments), {})
    leaves = [leaf.obj for leaf in traced.leaves]
    outputs = [x.copy() for x in interpret(optimize(traced.graph), leaves)]
    for position in reversed(traced.written):
        leaves[position][...] = outputs.pop()
    return traced.complete(outputs)


@settings(max_examples=300)
@given(seeds)
def test_interpreted(generator):
    compare(interpreted, generator)


@settings(max_examples=200)
@given(seeds)
def test_small(every_width, generator):
    compare(compiled, generator)


@settings(max_examples=60)
@given(seeds)
def test_large(every_width, generator):
    compare(compiled, generator, large=True)


def test_threads_tiles_and_split_sums(every_width):
    """Each width has seeds of its own. Most programs must really use all three, or this would show nothing."""
    count, seen = 12, collections.Counter()
    for seed in range(100 * every_width.vector_bytes, 100 * every_width.vector_bytes + count):
        source, program, makers = heavy_program(random.Random(seed))
        expected_arguments, arguments = ([make() for make in makers] for _ in range(2))
        try:
            plan = plainly(Plan, program, *arguments, target=every_width)
            assert_same(plainly(compiled, program, arguments), plainly(program, *expected_arguments))
            assert_same(arguments, expected_arguments)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{source}")
            if "view or a copy" not in str(error):
                raise
        else:
            seen.update(threads=plan.is_threaded, tiles=bool(plan.calls(Tile)), split_sums=plan.splits_a_reduction)
    assert min(seen["threads"], seen["tiles"]) >= 0.8 * count
    assert seen["split_sums"] >= count / 2
