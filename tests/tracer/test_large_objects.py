"""Large and deep objects around a function: what it does not read is free, and what it reads is never stale."""

import copy
import dataclasses
import json
import pickle
import sys
from collections.abc import Hashable, Iterator, Reversible, Sequence, Sized
from contextlib import AbstractContextManager

import numpy as np
import pytest

import fusetrace as ft


class Model:
    def __init__(self, table):
        self.w, self.table = np.arange(3.0), table

    def scale(self, x):
        return x * self.w

    def look_up(self, x):
        return x * self.table[7]


@dataclasses.dataclass
class Node:
    value: float
    next: object = None


def chain(depth):
    node = None
    for _ in range(depth):
        node = Node(1.0, node)
    return node


def guards(jitted):
    ((plan, _),) = jitted._plans._traces
    return len(plan.mapping.guards)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {n: n for n in range(600_000)},
        lambda: {"words": [str(n) for n in range(5000)]},
        lambda: {n: set(range(1000)) for n in range(3)},
        lambda: [np.ones(2) for _ in range(1000)],
        lambda: chain(5000),
    ],
    ids=["dict", "nested", "sets", "arrays", "chain"],
)
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_large_attribute_that_is_not_read_is_not_guarded(make, is_captured):
    counts = []
    for model in (Model(None), Model(make())):
        f, args = (ft.jit(model.scale), ()) if is_captured else (ft.jit(Model.scale), (model,))
        assert [f(*args, 2.0).tolist() for _ in range(2)] == [[0, 2, 4]] * 2
        model.w = model.w + 1
        assert f(*args, 2.0).tolist() == [2, 4, 6]
        counts.append(guards(f))
    assert counts[1] <= counts[0]
    assert "__getattribute__" not in vars(Model)


def test_a_loop_that_closes_over_the_instance_does_not_read_it():
    model = Model(dict.fromkeys(range(5000)))
    f = ft.jit(lambda x: ft.fori_loop(0, 2, lambda _, y: model.scale(y), x))
    assert f(np.ones(3)).tolist() == [0, 1, 4]
    assert guards(f) < 200


NAME = "".join(["tab", "le"])


def swallowing(model):
    try:
        return getattr(model, NAME)[7]
    except BaseException:
        return 0.0


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.look_up(1.0),
        lambda model: getattr(model, NAME)[7],
        lambda model: vars(model)[NAME][7],
        lambda model: object.__getattribute__(model, NAME)[7],
        lambda model: dict(copy.copy(model).__dict__)[NAME][7],
        lambda model: ft.tree.leaves(model)[8],
        swallowing,
    ],
    ids=["named", "getattr", "vars", "object", "copy", "leaves", "swallowed"],
)
@pytest.mark.parametrize("shapeless", [False, True])
def test_a_large_attribute_that_is_read_is_never_stale(read, shapeless):
    model = Model([np.full((), float(n)) for n in range(300)])
    f = ft.jit(lambda x: x * read(model), shapeless=shapeless)
    assert f(np.ones(2)).tolist() == [7, 7]
    model.table[7] += 2
    assert f(np.ones(2)).tolist() == [9, 9]


@pytest.mark.parametrize("table", [list(range(300)), dict.fromkeys(range(300))], ids=["list", "dict"])
def test_a_large_container_passes_for_no_function_or_iterator(table):
    def kinds():
        return callable(table), isinstance(table, Iterator), isinstance(table, AbstractContextManager)

    assert ft.jit(kinds)() == (False, False, False)


def test_a_large_attribute_that_is_callable_stays_so():
    class Doubler(Model):
        def __call__(self, x):
            return 2 * x

    model = Model(Doubler(list(range(300))))
    del model.table.w  # an array would make it a part of the model, which is always opened
    f = ft.jit(lambda x: getattr(model, NAME)(x) if callable(getattr(model, NAME)) else x)
    assert f(np.ones(2)).tolist() == [2, 2]


def test_pickling_reads_every_attribute():
    model = Model(list(range(300)))
    del model.w
    f = ft.jit(lambda x: x * len(pickle.dumps(model)))
    f(1.0)
    model.table.append(0)
    assert f(1.0) == len(pickle.dumps(model))


def test_a_chain_past_the_recursion_limit_is_refused_and_left_whole():
    head = chain(600)
    with pytest.raises(ft.Error, match=r"(?s)`head\.next\.next.*recursion limit of 1,000.*test_large_objects"):
        ft.jit(lambda x: x * head.next.value)(1.0)
    depth, node = 0, head
    while node:
        depth, node = depth + 1, node.next
    assert depth == 600


def test_a_higher_recursion_limit_lets_a_deep_chain_through():
    head, limit = chain(600), sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        assert ft.jit(lambda x: x * head.next.value)(3.0) == 3.0
    finally:
        sys.setrecursionlimit(limit)


def test_a_handler_does_not_hide_that_c_code_needs_the_container():
    table = list(range(400))

    def f(x):
        try:
            return x * len(json.dumps(table))
        except TypeError:
            return x

    assert ft.jit(f)(1.0) == f(1.0) > 1


@pytest.mark.parametrize("make", [list, tuple, set, frozenset, dict.fromkeys])
def test_a_large_container_has_its_own_protocols(make):
    table = make(range(400))

    def f(x):
        return x * np.array([isinstance(table, protocol) for protocol in (Hashable, Reversible, Sequence, Sized)])

    assert ft.jit(f)(1.0).tolist() == f(1.0).tolist()
