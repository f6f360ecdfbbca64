"""Schedules and gradient clipping."""

import numpy as np
import pytest
from oracle import assert_same

import fusetrace as ft
from fusetrace import optim


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.linear_schedule(1, 4, 3), [1, 2, 3, 4, 4]),
        (optim.cosine_decay(5, 3, end=1), [5, 4, 2, 1, 1]),
        (optim.step_decay(8, 0.5, 2), [8, 8, 4, 4, 2]),
        (optim.exponential_decay(16, 0.5), [16, 8, 4, 2, 1]),
        (optim.join_schedules([7, lambda step: 1 / (1 + step), optim.step_decay(3, 2, 1)], [1, 3]), [7, 1, 0.5, 3, 6]),
    ],
)
def test_schedules(schedule, rates):
    w, optimizer = np.zeros(()), optim.SGD(schedule)
    update = ft.jit(optimizer.update)
    for step, rate in enumerate(rates):
        w[...] = 0
        assert schedule(step) == optimizer.lr == pytest.approx(rate)
        update(w, -1.0)
        assert w == pytest.approx(rate)
    assert update.cache_info().traces == 1


def test_what_a_schedule_captures_is_never_stale():
    table, w = np.array([1.0, 2.0]), np.zeros(())
    update = ft.jit(optim.SGD(optim.join_schedules([lambda step: table[step]], [])).update)
    update(w, -1.0)
    table[1] = 5
    update(w, -1.0)
    assert (w, update.cache_info().traces) == (6, 1)


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit])
def test_clipping(wrap):
    grads = {"a": np.array([300], "f2"), "b": [np.array(-400, "f4")], "count": np.array([9])}
    like = lambda a, b: {"a": np.array([a], "f2"), "b": [np.array(b, "f4")], "count": np.array([9])}
    by_norm = wrap(optim.clip_grad_norm)
    assert_same(by_norm(grads, 5.0), (like(3, -4), np.float32(500)), rtol=1e-6)
    assert_same(by_norm(grads, 501.0), (like(300, -400), np.float32(500)))
    assert_same(by_norm(like(0, 0), 1.0), (like(0, 0), np.float32(0)))
    assert_same(by_norm({}, 1.0), ({}, np.float32(0)))
    assert_same(wrap(optim.clip_grad_value)(grads, 350.0), like(300, -350))


def test_mistakes():
    for make, message in [
        (lambda: optim.cosine_decay(1, 0), "decay_steps must be at least 1, not 0"),
        (lambda: optim.join_schedules([1, 2], []), "one more schedule than boundaries, not 2 and 0"),
        (lambda: optim.join_schedules([1, 2, 3], [5, 2]), "the next boundary must be at least 5"),
        (lambda: optim.clip_grad_norm({}, -1), "max_norm must be at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize(("mode", "worst"), [("min", np.inf), ("max", -np.inf)])
def test_a_plateau_forgets_its_best_when_it_loads_a_state_without_one(mode, worst):
    scheduler = optim.ReduceLROnPlateau(optim.SGD(lr=1.0), mode)
    fresh = scheduler.state_dict()
    scheduler.step(1.0)
    scheduler.load_state_dict(fresh)
    assert (scheduler.best, scheduler.last_epoch) == (worst, 0)
