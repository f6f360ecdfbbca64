"""Each rule has NumPy's parameters, or refuses them, and docs/functions.md says which."""

import dis
import inspect

import list_functions as table
import numpy as np
import pytest
from oracle import sample

import fusetrace as ft

ENTRIES = [*table.functions(), *table.ufunc_methods(), *table.array_methods()]
LEFT_OUT = np._NoValue


def test_the_page_is_current():
    text = table.PAGE.read_text()
    if f"{table.NUMPY} and {table.SCIPY}" not in " ".join(text.split()):
        pytest.skip("the page holds the signatures of another release of NumPy or SciPy")
    assert text == table.page(), "Run `python tools/list_functions.py`."


def faults_of(entry):
    ours, theirs = ([p for p in given if p.kind in table.BY_POSITION] for given in (entry.ours, entry.theirs))
    gathers = any(p.kind is p.VAR_POSITIONAL for p in entry.theirs)
    for n, own in enumerate(ours):
        if n < len(theirs) and theirs[n].kind is not own.POSITIONAL_ONLY and theirs[n].name != own.name:
            yield f"has `{own.name}` where NumPy has `{theirs[n].name}`"
        if n >= len(theirs) and not gathers:
            yield f"takes `{own.name}` by position, and NumPy does not"
    for parameter in entry.theirs:
        own = entry.receiver(parameter)
        has_default = parameter.default is not parameter.empty and parameter.default is not LEFT_OUT
        if own and own.kind not in table.GATHERING and has_default and own.default != parameter.default:
            yield f"has the default {own.default!r} for `{own.name}`, and NumPy has {parameter.default!r}"


def test_rules_have_numpys_order_names_and_defaults():
    # For as long as it took `newshape`, np.reshape declared its `shape` optional, and once `order` as a keyword only.
    current = [entry for entry in ENTRIES if entry.theirs and "newshape" not in [p.name for p in entry.theirs]]
    faults = [f"{entry.name} {fault}" for entry in current for fault in faults_of(entry)]
    # A rule has one signature for all releases, and np.trim_zeros got its `axis` in 2.2.
    is_older = np.lib.NumpyVersion(np.__version__) < "2.2.0"
    assert faults == ["np.trim_zeros takes `axis` by position, and NumPy does not"] * is_older


def unread(rule):
    code = table.bare(rule).__code__
    loads = [x.argval for x in dis.get_instructions(code) if "LOAD_FAST" in x.opname]
    read = {name for names in loads for name in (names if type(names) is tuple else [names])} | set(code.co_cellvars)
    arguments = inspect.getargs(code)
    return {*arguments.args, arguments.varargs, arguments.varkw} - {None, *read}


def test_rules_read_every_parameter():
    ours = [entry for entry in ENTRIES if entry.rule is not entry.original]
    ignored = {entry.name: unread(entry.rule) - table.NO_EFFECT.keys() for entry in ours}
    assert not {name: names for name, names in ignored.items() if names}, "Use each, or refuse it with `only`."


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda x: np.clip(x, 0, 1, max=2), ValueError),
        (lambda x: np.var(x, ddof=1, correction=1), ValueError),
        (lambda x: np.concatenate([x], out=x * 1, dtype="f4"), TypeError),
        (lambda x: np.add(x, x, x * 1, out=x * 2), TypeError),
        (lambda x: np.astype(x, "f4", "F"), TypeError),
        (lambda x: np.any(x, initial=True), TypeError),
        (lambda x: np.pad(x, 1, reflect_type="even"), ValueError),
        (lambda x: np.choose(x.astype(int), [x, x]), ValueError),
        (lambda x: np.unravel_index(x.astype(int), (2, 2)), ValueError),
        (lambda x: x.copy().fill(x[0]), ValueError),
        (lambda x: np.copyto(x.copy(), 1, where=x), TypeError),
        (lambda x: np.isposinf(x * 1j), TypeError),
        (lambda x: np.geomspace(x * 0, 1), ValueError),
        (lambda x: np.asarray_chkfinite(x + np.inf), ValueError),
    ],
)
def test_what_numpy_refuses_is_refused(call, kind):
    with pytest.raises(kind):
        call(sample(3, 4))
    with pytest.raises((kind, ft.TracingError)):
        ft.jit(call)(sample(3, 4))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: np.matmul(x, x, axes=[(1, 0)] * 3), "np.matmul with the argument 'axes'"),
        (lambda x: np.add(x, x, signature="dd->d"), "np.add with the argument 'signature'"),
        (lambda x: np.ravel(x, "K"), "np.ravel with order='K'"),
    ],
)
def test_a_refusal_names_the_argument(call, text):
    with pytest.raises(ft.TracingError, match=text):
        ft.jit(call)(sample(3, 3))
