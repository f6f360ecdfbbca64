"""NumPy's functions and ndarray's methods against NumPy, on cases that must reach every rule and parameter."""

import collections
import functools
import inspect

import list_functions as table
import numpy as np
import pytest
from function_cases import ARGUMENTS, DTYPES, EXPRESSIONS, SELECTING, SIZED, arrays_of, function_of
from oracle import assert_same, check, normal, plainly, sample

import fusetrace as ft
from fusetrace._jit.tracing import in_trace
from fusetrace.tracer.numpy import dispatch
from fusetrace.tracer.numpy.ufuncs.calls import METHODS

ENTRIES = [*table.functions(), *table.ufunc_methods(), *table.array_methods()]
short = lambda line: line[:24]


def tolerances(dtype):
    return [1e-6 if dtype == "float32" else 1e-14] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("line", EXPRESSIONS, ids=short)
def test_expression(line, dtype):
    rtol, atol = tolerances(dtype)
    check(function_of(line), *arrays_of(dtype), rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("line", ARGUMENTS + SELECTING + SIZED, ids=short)
def test_arguments(line, dtype):
    f, arrays = function_of(line), arrays_of(dtype)
    assert_same(ft.jit(f, shapeless=line in SIZED)(*arrays), plainly(f, *arrays), *tolerances(dtype))


@pytest.mark.parametrize("line", ARGUMENTS, ids=short)
def test_batches_and_derivatives(line):
    def f(*arrays):
        leaves = ft.tree.leaves(function_of(line)(*arrays))
        return [x for x in leaves if isinstance(x, np.ndarray | np.generic)]

    def smooth(*floats):
        return [x for x in f(*floats[:5], first[5], *floats[5:]) if x.dtype.kind == "f"]

    first = arrays_of("float64")
    second = (first[0][::-1], first[1] * 2, -first[2], *first[3:])
    wanted = [np.stack(pair) for pair in zip(plainly(f, *first), plainly(f, *second))]
    assert_same(ft.vmap(f)(*map(np.stack, zip(first, second))), wanted, 1e-6, 1e-12)

    # The two modes are each other's transpose. Values that are no whole numbers keep clear of the poles.
    floats = tuple(x + 0.25 for x in (*first[:5], *first[6:]))
    steps = tuple(normal(*x.shape, seed=n)[()] for n, x in enumerate(floats))
    slopes = ft.jvp(smooth, floats, steps)[1]
    grads = ft.vjp(smooth, floats, slopes)[1]
    np.testing.assert_allclose(
        sum(map(np.vdot, grads, steps)), sum(np.sum(np.square(x, dtype=float)) for x in slopes), 1e-3
    )


def entries_for(rule):
    """The entries of the table that have this rule. That of a ufunc's method is the same for every ufunc."""
    is_method = getattr(rule, "func", None) in METHODS.values()
    return [entry for entry in ENTRIES if (table.bare(entry.rule) is rule.func if is_method else entry.rule is rule)]


def parameters_given(entry, args, kwargs):
    in_order = [p for p in entry.theirs if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    named = {p.name for p in entry.theirs}
    gathering = [p.name for p in entry.theirs if p.kind is p.VAR_KEYWORD and kwargs.keys() - named]
    given = [(p.name, x) for p, x in zip(in_order, args)] + list(kwargs.items())
    defaults = {p.name: p.default for p in entry.theirs}
    return {name for name, x in given if x is not defaults.get(name, inspect)} | set(gathering)


def through_out(run, entry, args, kwargs):
    """The result of a call, by way of `out` if the function takes one."""
    result = run(args, kwargs)
    position = [p.name for p in entry.theirs].index("out")
    is_free = "out" not in kwargs and (len(args) <= position or entry.theirs[position].kind not in table.BY_POSITION)
    if entry.name == "ufunc.__call__":  # whose signature does not place `out` before NumPy 2.4
        is_free = "out" not in kwargs and len(args) == run.args[1].args[0].nin
    is_excluded = "dtype" in kwargs and entry.name in ("np.concatenate", "np.stack")
    if not is_free or is_excluded or not isinstance(result, np.ndarray | np.generic):
        return result, False
    out = np.ones_like(result)
    assert run(args, {**kwargs, "out": out}) is out
    return out if isinstance(result, np.ndarray) else out[()], True


def test_the_cases_reach_every_function_and_parameter(monkeypatch):
    reached, guarded = collections.defaultdict(set), dispatch.guarded

    def watched(name, rule, args, kwargs):
        run, entries = functools.partial(guarded, name, rule), entries_for(rule)
        takes_out = entries and "out" in [p.name for p in entries[0].taken]
        result, has_out = through_out(run, entries[0], args, kwargs) if takes_out else (run(args, kwargs), False)
        reached[name] |= set()
        for entry in entries:
            reached[entry.name] |= parameters_given(entry, args, kwargs) | ({"out"} if has_out else set())
        return result

    monkeypatch.setattr(dispatch, "guarded", watched)
    arrays = arrays_of("float64")
    for line in EXPRESSIONS + ARGUMENTS + SELECTING + SIZED:
        f = function_of(line)
        traced = ft.jit(f, shapeless=True) if line in SELECTING + SIZED else in_trace(f)
        assert_same(traced(*arrays), plainly(f, *arrays), *tolerances("float64"))

    others = [f"np.{kind.__name__}" for kind in table.scalar_types()]
    others += [f"ndarray.{name}" for name in table.borrowed_methods()]
    missing = [name for name in [*[entry.name for entry in ENTRIES], *others] if name not in reached]
    for entry in ENTRIES:
        untried = [p.name for p in entry.taken if p.name not in {*reached[entry.name], *table.NO_EFFECT}]
        missing += [f"{entry.name}({', '.join(untried)})"] if untried and entry.name not in missing else []
    assert not missing, f"Add a line to ARGUMENTS in tests/helpers/function_cases.py that calls: {'; '.join(missing)}"


def test_reductions_write_to_out():
    def f(x, out):
        x.sum(0, out=out[0])
        np.mean(x, 0, out=out[1])
        np.cumsum(x[0], out=out[2])
        np.matmul(x.T, x[:, 0], out=out[3])
        np.clip(out, -3, 3, out=out)

    check(f, sample(4, 5), np.zeros((4, 5)))


def test_half_precision_sums_do_not_stall():
    check(lambda x: (x.sum(), x.mean(), x @ x, x.var()), np.ones(5000, np.float16))
