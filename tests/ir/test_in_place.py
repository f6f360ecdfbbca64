"""Writes in branches and loops that need no copy of the array."""

import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusetrace as ft

SHAPE = (48, 80)


def planned_bytes(function, *args):
    return ft.lower(function, *args).peak_bytes


def descend(w, g):
    w -= 0.5 * g


def ascend(w, g):
    w += g
    w *= 2


def poke(w, g):
    w[3] = g[4]


def leave(w, g):
    pass


def overwrite(w, g):
    w[...] = 2 * g


def mirror(w, g):
    w += w[::-1] + g


def exchange(w, g):
    old = w.copy()
    w -= g
    g += old


@pytest.mark.parametrize("branches", [(descend, leave), (leave, ascend), (descend, ascend), (poke, descend)])
def test_a_branch_replaces_an_array_in_place(branches):
    def step(flag, w, g):
        ft.cond(flag, *branches, w, g)

    w, g = sample(*SHAPE), sample(*SHAPE, seed=1)
    assert planned_bytes(step, np.True_, w, g) < w.nbytes // 8
    for flag in (np.True_, np.False_):
        check(step, flag, w, g)


@pytest.mark.parametrize("branches", [(descend, leave), (mirror, poke), (exchange, leave), (overwrite, exchange)])
def test_a_replaced_array_is_not_overwritten_while_it_is_needed(branches):
    def program(choose, flags, w, g):
        before, scaled = w.copy(), w * 3
        choose(flags[0], *branches, w, g)
        choose(flags[1], *branches, scaled, g)
        choose(flags[0], lambda: choose(flags[1], *branches, g, scaled), lambda: descend(g, w))
        both = choose(flags[1], lambda: (scaled + 1, scaled), lambda: (scaled, scaled - g))
        return before, both, choose(flags[0], lambda: w + 1, lambda: w * 1)

    def plain_cond(flag, if_true, if_false, *operands):
        return (if_true if flag else if_false)(*operands)

    compiled = ft.jit(lambda *args: program(ft.cond, *args))
    for flags in np.array([[False, False], [False, True], [True, False], [True, True]]):
        got, want = ([sample(*SHAPE), sample(*SHAPE, seed=1)] for _ in range(2))
        assert_same((compiled(flags, *got), got), (program(plain_cond, flags, *want), want))


def through_ravel(i, u):
    u.ravel()[7 * i] += i


def through_rows(i, u):
    u.reshape(-1, 3)[5 * i] = u.reshape(-1, 3)[i] + 1


def swap(i, u):
    flat = u.ravel()
    flat[i], flat[-1 - i] = flat[-1 - i], flat[i]


def through_several_shapes(i, u):
    u.ravel()[100:90:-3] += i
    u[2, i] -= 1
    u.reshape(4, -1, 2)[-3, i] *= 2
    np.add.at(u.ravel(), i * np.array([1, 5, 1]), 1.0)


def in_a_loop(write):
    def run(u):
        ft.fori_loop(0, 40, lambda i, _: write(i, u), None)

    return run


@pytest.mark.parametrize("shape", [SHAPE, (6, 8, 80)])
@pytest.mark.parametrize("write", [through_ravel, through_rows, swap])
def test_a_loop_writes_through_a_reshape_in_place(write, shape):
    assert_loop_is_in_place(write, sample(*shape))


def test_a_loop_writes_through_several_shapes_in_place():
    assert_loop_is_in_place(through_several_shapes, sample(*SHAPE))


def assert_loop_is_in_place(write, u):
    assert planned_bytes(in_a_loop(write), u) < u.nbytes // 8
    want = u.copy()
    for i in range(40):
        write(i, want)
    ft.jit(in_a_loop(write))(u)
    assert_same(u, want)


def test_a_write_through_a_reshape_follows_varying_sizes_and_checks_its_index():
    compiled = ft.jit(in_a_loop(through_ravel), shapeless=True)
    for shape in [SHAPE, (31, 17)]:
        u, want = sample(*shape), sample(*shape)
        want.ravel()[:280:7] += np.arange(40)
        compiled(u)
        assert_same(u, want)
    with pytest.raises(IndexError):
        compiled(sample(9, 11))


def along_a_row(i, table):
    table[1, i + 1] = table[-1, i] + table[0, i]
    table[0, i], table[2, i] = table[2, i], table[0, i]


def test_an_int_beside_a_traced_index_copies_no_row():
    assert_loop_is_in_place(along_a_row, sample(3, 2000))


def test_an_int_beside_a_traced_index_follows_varying_sizes_and_is_checked():
    def corners(x, i):
        x[-1, i] += x[x.shape[0] - 2, i]
        return x[0, i], x[None, 1, ..., i].copy(), x[i, -1]

    compiled = ft.jit(corners, shapeless=True)
    for shape in [(4, 5), (7, 3)]:
        got, want = sample(*shape), sample(*shape)
        assert_same((compiled(got, np.int64(2)), got), (corners(want, 2), want))
    with pytest.raises(IndexError, match="index 4 is out of bounds for axis 0"):
        ft.jit(lambda x, i: x[4, i])(sample(4, 5), np.int64(0))
