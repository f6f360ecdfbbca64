"""`scan`, `cond`, `fori_loop` and `while_loop`."""

import numpy as np
import pytest
from oracle import assert_same, normal, sample
from processes import run as run_script

import fusetrace as ft
from fusetrace._jit.jitted import trace
from fusetrace.codegen.loop_ir.program import Launch
from fusetrace.codegen.pipeline import plan
from fusetrace.codegen.target import host
from fusetrace.ir.ops import indexing
from fusetrace.ir.passes.optimize import optimize


def python_scan(f, carry, xs, reverse=False):
    ys = {}
    for n in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[n] = f(carry, xs[n])
    return carry, np.stack([ys[n] for n in sorted(ys)])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("width", [1, 5, 300])
def test_a_recurrent_net_and_its_gradient(width, reverse, run):
    def loss(scan):
        def f(w, h, xs):
            (h, previous), ys = scan(
                lambda c, x: ((np.tanh(c[0] @ w + x - c[1]), c[0]), c[1].sum(0)), (h, h), xs, reverse=reverse
            )
            return (h * previous).sum() + (ys * ys).sum()

        return ft.value_and_grad(f, (0, 1, 2))

    args = normal(width, width) / width, normal(9, width, seed=1), normal(6, 9, width, seed=2)
    assert_same(run(loss(ft.scan), *args), loss(python_scan)(*args), rtol=1e-9, atol=1e-11)


def test_init_and_xs_never_change_but_outer_arrays_do(run):
    def f(z, xs, log):
        def step(carry, x):
            carry[0][0] += 1
            x *= 2
            log[x.argmax()] += x.sum()
            return (carry[0], carry[1] + carry[0]), {"x": x, "none": None}

        return ft.scan(step, (z, z), xs)

    z, xs, log = np.zeros(1), np.eye(3)[[0, 2, 2]], np.zeros(3)
    assert_same(run(f, z, xs, log), ((z + 3, z + 6), {"x": xs * 2, "none": None}))
    assert (z[0], xs.max(), log.tolist()) == (0, 1, [2, 0, 4])


def test_a_python_number_adapts_and_no_steps_are_fine(run):
    total = lambda xs: ft.scan(lambda c, x: (c + x, c), 0, xs)
    assert_same(run(total, np.ones(2, np.float32)), (np.float32(2), np.array([0, 1], np.float32)))
    assert_same(run(total, np.ones(0)), (np.float64(0), np.ones(0)))
    assert run(lambda n: ft.fori_loop(2, n, lambda i, c: c + i, 0.5), np.int32(5)) == 9.5


def test_cond_runs_one_branch_and_carries_its_writes(run):
    def f(x, i, hits):
        def inside():
            hits[0] += 1
            return x[i] ** 2

        return ft.cond(i < len(x), inside, lambda: -1.0)

    x, hits = sample(4, dtype=np.float32), np.zeros(1)
    assert_same([run(f, x, np.int64(i), hits) for i in (1, 9)], [x[1] ** 2, np.float32(-1)])
    assert hits[0] == 1
    assert_same(run(ft.grad(f), x, np.int64(1), hits), 2 * x * (np.arange(4) == 1))
    assert run(ft.vmap(lambda i: f(x, i, np.zeros(1))), np.array([9, 1])).tolist() == [-1, x[1] ** 2]


def halvings(x, **options):
    return ft.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0), **options)


def test_while_with_each_transform(run):
    assert run(halvings, np.float64(6)) == (0.75, 3)
    assert_same(run(ft.vmap(halvings), np.array([6, 0.5, 40])), (np.array([0.75, 0.5, 0.625]), np.array([3, 0, 6])))
    assert run(ft.jacfwd(lambda x: halvings(x)[0]), 6.0) == 1 / 8
    bounded = lambda x: halvings(x, max_steps=6)[0]
    for gradient in (ft.vmap(ft.grad(bounded)), ft.grad(lambda x: ft.vmap(bounded)(x).sum())):
        assert run(gradient, np.array([6, 0.5, 40])).tolist() == [1 / 8, 1, 1 / 64]
    for f in (bounded, ft.grad(bounded)):
        with pytest.raises(ValueError, match="more than max_steps=6"):
            run(f, 65.0)
    assert run(ft.grad(lambda x: halvings(x)[0]), 6.0) == 1 / 8
    assert run(ft.grad(lambda x: x * halvings(x)[1] + ft.stop_gradient(halvings(x)[0])), 6.0) == 3


def test_lanes_not_taken_do_not_loop_for_ever(run):
    f = lambda x: ft.cond(x < np.inf, lambda: halvings(x)[1], lambda: -1)
    assert run(ft.vmap(f), np.array([np.inf, 6])).tolist() == [-1, 3]


def test_the_gradient_of_a_branch_not_taken_is_no_nan(run):
    f = lambda x: ft.cond(x > 0, np.sqrt, np.negative, x)
    assert run(ft.grad(lambda x: ft.vmap(f)(x).sum()), np.array([-1.0, 4])).tolist() == [-1, 0.25]


def fill(buffer, loop):
    def step(i, buffer):
        buffer[i] = buffer[i - 1] + 1
        return buffer

    buffer = buffer.copy()
    if loop == "fori_loop":
        return ft.fori_loop(1, len(buffer), step, buffer).sum()
    for i in range(1, len(buffer)):
        step(i, buffer)
    return buffer.sum()


@pytest.mark.parametrize("loop", ["fori_loop", "python"])
@pytest.mark.parametrize("function", [fill, ft.grad(fill)])
def test_writes_in_a_loop_are_in_place(function, loop, monkeypatch):
    def work(n):
        return plan(optimize(trace(function, (np.zeros(n), loop), {}).graph), [], host(), {}).run_cost

    monkeypatch.setattr(Launch, "may_be_long", False)  # or else a kernel that polls for Ctrl-C counts as endless
    assert work(1000) < 12 * work(100)
    assert_same(ft.jit(function)(np.zeros(9), loop), np.float64(36) if function is fill else np.eye(9)[0] * 9)
    copies = []
    for primitive in (indexing.update, indexing.scatter):
        monkeypatch.setattr(
            primitive, "write", lambda x, *a, real=primitive.write, **k: copies.append(x) or real(x, *a, **k)
        )
    ft.grad(fill)(np.zeros(100), loop)
    assert len(copies) >= 99 and len(set(map(id, copies))) < 9


def test_a_small_loop_runs_inside_a_kernel():
    step = lambda s, _: ((s[0] + 0.01 * s[1], s[1] - 0.01 * np.sin(s[0])), None)
    kernels, launches = (
        ft.lower(lambda q: ft.scan(step, (q, q), length=5000)[0], np.ones(16)).dump("loops").split("\nprogram")
    )
    assert "for t < 5000" in kernels and "for t" not in launches


@pytest.mark.parametrize(
    "loop", ["ft.while_loop(lambda x: x > 0, np.sqrt, x)", "ft.fori_loop(0, 10**14, lambda i, x: np.cos(x), x)"]
)
def test_ctrl_c_stops_a_loop(loop):
    script = f"""
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(2)
    try:
        ft.jit(lambda x: {loop})(np.float64(2))
    except KeyboardInterrupt:
        print("stopped")
    """
    assert run_script(script) == "stopped"


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda x: ft.scan(lambda c, x: (np.append(c, x), None), x, x),
            TypeError,
            r"starts as f64\[2\], but .* f64\[3\]",
        ),
        (lambda x: ft.scan(lambda c, x: ([c], None), (x, x), x), ValueError, "should be like tuple"),
        (lambda x: ft.scan(lambda c, x: c, x, x), TypeError, "pair"),
        (lambda x: ft.scan(lambda c, x: (c, c), x, x, length=3), ValueError, "one number of steps"),
        (lambda x: ft.scan(lambda c, x: (c * len([0] * int(x)), c), x, x), ft.TracingError, "xs of scan"),
        (lambda x: ft.cond(x > 0, np.sin, np.cos, x), TypeError, "one truth value"),
        (lambda x: ft.cond(True, np.sin, np.sum, x), TypeError, "same types"),
        (lambda x: ft.fori_loop(0, 2.5, lambda i, c: c, x), TypeError, "must be integers"),
    ],
)
def test_errors(call, kind, message, run):
    with pytest.raises(kind, match=message):
        run(call, np.ones(2))


def test_lanes_not_taken_add_no_nan_through_products_and_rules(run):
    root = ft.custom_vjp(np.sqrt, lambda x, g, y: g / (2 * y))
    f = lambda w, x: ft.cond(x[0] > 0, lambda: root(x * w) @ w, lambda: x @ w)
    xs = np.array([[-1.0, -1], [4, 4]])
    assert run(ft.grad(lambda w: ft.vmap(f, (None, 0))(w, xs).sum()), np.ones(2)).tolist() == [2, 2]
    assert run(ft.grad(lambda w: ft.vmap(f, (None, 0))(w, xs[:1]).sum()), np.ones(2)).tolist() == [-1, -1]


def test_an_assignment_in_a_body_is_refused(run):
    def f(x):
        def body(i, carry):
            nonlocal x
            x = x + 1
            return carry + x

        return ft.fori_loop(0, 3, body, x)

    with pytest.raises(ft.TracingError, match=r"assigns to (a nonlocal name|the outer entry 'x')"):
        run(lambda x: f(x), np.zeros(2))
    state = {"v": -1.0}
    with pytest.raises(ft.TracingError, match="assigns to the outer entry 'v'"):
        run(lambda x: ft.cond(x > 0, lambda: state.update(v=0.0), lambda: None), np.float64(0))
    assert state == {"v": -1}


def test_a_python_int_must_fit_the_other_branch(run):
    with pytest.raises(OverflowError):
        run(lambda x: ft.cond(x > 5, lambda: x, lambda: -1), np.uint8(1))


EMPTY = np.zeros(0)
BODIES_THAT_FAIL = [
    lambda x, k, t: t + x[k],
    lambda x, k, t: t + x[k] * x[k - 1],
    lambda x, k, t: t + x[0],
    lambda x, k, t: t + x.max(),
    lambda x, k, t: t + x.argmin(),
    lambda x, k, t: t + 1 / len(x),
    lambda x, k, t: t + np.take(x, k) + x[:, None][k, 0],
    lambda x, k, t: (x.__setitem__(k, t), t)[1],
    lambda x, k, t: t + [][0],
    lambda x, k, t: t + np.arange(3.0)[x.size + np.int64(9) + 0 * k] + 1 // (k - k),
]


@pytest.mark.parametrize("body", BODIES_THAT_FAIL)
def test_a_body_that_never_runs_raises_nothing(body, run):
    loops = [
        lambda x, t: ft.fori_loop(0, len(x), lambda k, t: body(x, k, t), t),
        lambda x, t: ft.fori_loop(3, 1, lambda k, t: body(x, k, t), t),
        lambda x, t: ft.scan(lambda t, k: (body(x, k, t), None), t, np.arange(len(x)))[0],
        lambda x, t: ft.while_loop(lambda c: c[0] < len(x), lambda c: (c[0] + 1, body(x, *c)), (0, t))[1],
        lambda x, t: ft.cond(len(x) > 0, lambda: body(x, 0, t), lambda: t),
        lambda x, t: ft.cond(len(x) == 0, lambda t: t, lambda t: body(x, 0, t), t),
    ]
    for loop in loops:
        assert run(loop, EMPTY, 1.5) == 1.5
        assert run(ft.jacfwd(loop, 1), EMPTY, 1.5) == 1
    assert_same(run(ft.grad(loops[0], (0, 1)), EMPTY, 1.5), (EMPTY, np.float64(1)))


def test_an_index_into_an_empty_array_raises_only_if_it_runs(run):
    total = lambda x, n: ft.fori_loop(0, n, lambda k, t: t + x[k], 1.5)
    assert run(total, EMPTY, np.int64(0)) == 1.5
    with pytest.raises(IndexError, match=r"(?s)index 0 is out of bounds for axis 0 with size 0.*test_control.py"):
        run(total, EMPTY, np.int64(1))
    with pytest.raises(IndexError):
        run(lambda x: ft.fori_loop(0, 1, lambda k, t: t + x[0], 1.5), EMPTY)
    rows = lambda x: ft.scan(lambda t, k: (t, x[k] * 2), 0, np.arange(len(x)))[1]
    assert_same(run(rows, np.zeros((0, 3), np.float32)), np.zeros((0, 3), np.float32))
    assert_same(run(lambda x: ft.scan(lambda t, v: (t, x.max()), 1.5, x), EMPTY), (1.5, EMPTY))


@pytest.mark.parametrize("lengths", [(3, 0, 2), (0, 3, 0)])
def test_a_varying_number_of_steps_may_be_zero(lengths):
    f = ft.jit(lambda x: ft.fori_loop(0, x.shape[0], lambda k, t: t + x[k] * x.max() * x[0], 1.5), shapeless=True)
    assert [f(np.ones(n)) for n in lengths] == [1.5 + n for n in lengths]
