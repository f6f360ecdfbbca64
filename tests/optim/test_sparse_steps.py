"""A compiled step on an embedding touches only the rows that were used, and gives what the dense one does."""

import copy
import tracemalloc

import numpy as np
import pytest
from oracle import assert_same
from plans import Plan

import fusetrace as ft
from fusetrace import nn, optim

ROWS, WIDTH = 40_000, 16
IDS = np.random.default_rng(0).integers(0, 50, (3, 8, 6)) * 777  # with repeats
SPARSE = [optim.SGD, optim.Adagrad, optim.SparseAdam, lambda lr: optim.SGD(lr, maximize=True)]
DENSE = [optim.Adam, lambda lr: optim.SGD(lr, momentum=0.9), lambda lr: optim.SGD(lr, weight_decay=0.1)]


def loss(model, ids):
    return (np.sin(model(ids)) * model(ids[::-1])).sum()


def sweeps_the_table(step, ids):
    """Whether a step lacks the sorted ids of a sparse update, or stores anything nearly as large as the table."""
    plan = Plan(step, ids)
    return "argsort" not in plan.primitives or plan.program.arena_bytes > ROWS * WIDTH


def assert_steps_agree(model, make, clip=None, rtol=1e-12):
    twin, optimizers = copy.deepcopy(model), [make(0.1), make(0.1)]
    steps = [m.train_step(o, loss, clip, compile=m is model) for m, o in zip((model, twin), optimizers)]
    for ids in IDS:
        assert_same(*[step(ids) for step in steps], rtol=rtol)
    assert_same((model.weight, optimizers[0].state), (twin.weight, optimizers[1].state), rtol=rtol, atol=rtol)
    return steps[0]


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("make", SPARSE + DENSE)
def test_each_optimizer(make, clip):
    step = assert_steps_agree(nn.Embedding(ROWS, WIDTH, padding_idx=0, dtype=np.float64), make, clip)
    assert sweeps_the_table(step, IDS[0]) == (make in DENSE)


@pytest.mark.parametrize("make", SPARSE[:3])
def test_bags_and_narrow_tables(make):
    assert not sweeps_the_table(assert_steps_agree(nn.EmbeddingBag(ROWS, WIDTH, dtype=np.float64), make), IDS[0])
    assert not sweeps_the_table(assert_steps_agree(nn.Embedding(ROWS, WIDTH, dtype="f2"), make, rtol=2e-2), IDS[0])


@pytest.mark.parametrize("rate", [0.25, np.inf, np.nan])
def test_by_hand_and_with_a_rate_that_spoils_every_row(rate):
    def step(table, ids, rate):
        table -= rate * ft.grad(lambda table: (table[ids] ** 2).sum())(table)

    tables = np.ones((2, ROWS, WIDTH))
    assert "argsort" in Plan(step, tables[0], IDS[0], rate).primitives
    ft.jit(step)(tables[0], IDS[0] - 9, rate)
    with np.errstate(invalid="ignore"):
        step(tables[1], IDS[0] - 9, rate)
    assert_same(*tables)


def test_a_gradient_that_is_returned_stays_whole():
    def step(table, ids):
        grad = ft.grad(lambda table: (table[ids] ** 2).sum())(table)
        return table - grad, grad

    assert_same(ft.jit(step)(table := np.ones((ROWS, WIDTH)), IDS[0]), step(table, IDS[0]))


def test_making_a_table_takes_its_own_size():
    nn.Embedding(ROWS, WIDTH)  # which compiles the draws
    tracemalloc.start()
    table = nn.Embedding(10 * ROWS, WIDTH).weight
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.nbytes <= peak < 1.01 * table.nbytes


def test_an_array_given_as_init_is_still_copied():
    class Holder(nn.Module):
        w = nn.param(3, lambda shape, dtype: SHARED)

    SHARED = np.ones(3, np.float32)
    assert not np.shares_memory(Holder().w, SHARED)
