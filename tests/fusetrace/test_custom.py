"""Custom rules and checkpoints."""

import numpy as np
import pytest
from oracle import assert_same, normal
from processes import run as run_script

import fusetrace as ft

X = np.array([1.0, 2.0])


def five_with(kind):
    f = ft.custom_function(lambda x: 5 * x)
    f.vjp(lambda x, g, y: 7 * g) if kind == "vjp" else f.jvp(lambda x, t: 7 * t)
    return f


WRAPPERS = {
    "bare": lambda f: f,
    "jit": ft.jit,
    "checkpoint": ft.checkpoint,
    "scan": lambda f: lambda x: ft.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: ft.cond(x > 0, f, lambda x: x, x),
    "while": lambda f: (
        lambda x: ft.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x), max_steps=3)[1]
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_no_transform_drops_a_rule(kind, wrapper, run):
    f = WRAPPERS[wrapper](five_with(kind))
    assert run(ft.vmap(ft.grad(f)), X).tolist() == [7, 7]
    assert run(ft.grad(lambda x: ft.vmap(f)(x).sum()), X).tolist() == [7, 7]
    assert run(lambda x: ft.jvp(f, (x,), (1.0,)), X[0]) == (5, 7)
    square = lambda x: f(x) ** 2  # whose derivative is 14 f(x)
    assert [run(outer(inner(square)), X[0]) for outer in (ft.grad, ft.jacfwd) for inner in (ft.grad, ft.jacfwd)] == [
        98
    ] * 4


def test_each_mode_uses_its_own_rule(run):
    f = five_with("vjp")
    f.jvp(lambda x, t: 9 * t)
    assert (run(ft.grad(f), 1.0), run(ft.jacfwd(f), 1.0)) == (7, 9)


def test_a_vmap_rule_and_a_vjp_rule_in_both_nestings(run):
    f, seen = ft.custom_vjp(lambda x: x * x, lambda x, g, y: 10 * g), []
    f.vmap(lambda x, axis: (seen.append(axis) or x * x + 100, axis))
    assert run(ft.vmap(ft.value_and_grad(f)), X)[1].tolist() == [10, 10]
    assert_same(run(ft.value_and_grad(lambda x: ft.vmap(f)(x).sum()), X), (np.float64(205), np.full(2, 10.0)))
    assert seen == [0, 0]


def test_captured_values_get_the_bodys_derivative(run):
    def g(w, x):
        return ft.custom_vjp(lambda x: x * w, lambda x, g, y: g * w * 10)(x)

    assert run(ft.vmap(g, (0, None)), np.array([1.0, 2, 3]), 2.0).tolist() == [2, 4, 6]
    assert run(ft.grad(g, (0, 1)), 3.0, 2.0) == (2, 30)
    assert run(ft.grad(lambda w: ft.checkpoint(lambda x: x * w)(2.0)), 3.0) == 2


def test_a_rule_reads_arrays_that_the_body_does_not(run):
    mask = np.array([1.0, 0.0])
    f = ft.grad(lambda x: ft.custom_vjp(lambda x: x, lambda x, g, y: g * mask)(x).sum())
    assert run(f, X).tolist() == [1, 0]


def test_integers_trees_and_other_arguments(run):
    f = ft.custom_vjp(lambda x, n: x * n, lambda p, g, y: (g * p[1], None))
    assert run(ft.grad(f), 1.0, np.int32(3)) == 3

    @ft.custom_function
    def h(p, act=np.tanh, mode="a"):
        return {"y": act(p["x"])}

    @h.vjp
    def _(primals, g, y, mode):
        p, act = primals
        return {"x": g["y"] * act(p["x"]) * len(mode)}, None

    assert run(ft.grad(lambda x: h({"x": x}, np.square, mode="abc")["y"]), 2.0) == 12


def test_a_rule_may_call_its_own_function(run):
    @ft.custom_function
    def power(x, n):
        return x**n

    power.jvp(lambda p, t: p[1] * power(p[0], p[1] - 1) * t[0])
    assert run(ft.grad(ft.grad(ft.grad(lambda x: power(x, 5)))), 2.0) == 240


def test_a_rule_with_a_loop_is_transposed(run):
    f = ft.custom_function(lambda x: x)
    f.jvp(lambda x, t: ft.scan(lambda c, _: (c * x + t, None), t, length=2)[0])
    assert run(ft.grad(f), 3.0) == 13


@pytest.mark.parametrize(
    ("kind", "rule", "transform", "message"),
    [
        ("vjp", lambda p, g, y: g, ft.jacrev, r"vjp rule of f should be like tuple\(\*, \*\)"),
        ("vjp", lambda p, g, y: (g, g, g), ft.jacrev, "vjp rule of f should be like"),
        ("vjp", lambda p, g, y: (g, g.sum()), ft.jacrev, r"vjp rule of f\[1\] should be one array of shape \(2,\)"),
        ("jvp", lambda p, t: t, ft.jacfwd, "jvp rule of f should be one array"),
        ("vjp", lambda p, g, y: (np.clip(g, -1, 1), g), ft.jacfwd, "`f` needs a jvp rule.*not linear"),
        ("jvp", lambda p, t: t[0] + 1, ft.jacrev, "`f` needs a vjp rule.*adds a term"),
        ("jvp", lambda p, t: t[0] + p[0], ft.jacrev, "`f` needs a vjp rule.*adds a term"),
        ("vmap", lambda p, axes: (p[0], 1), ft.vmap, "vmap rule of f has 1 dimensions"),
        ("vmap", lambda p, axes: (p[0][:1], 0), ft.vmap, "vmap rule of f is f64.1."),
        ("vmap", lambda p, axes: p[0], ft.vmap, "vmap rule of f must return a pair"),
    ],
)
def test_a_bad_rule_is_named(kind, rule, transform, message, run):
    @ft.custom_function
    def f(x, y):
        return x * y

    getattr(f, kind)(rule)
    with pytest.raises(ValueError, match=message):
        run(transform(f), X, X + 1)
    assert run(f, X, X).tolist() == [1, 4]


def test_what_is_refused(run):
    with pytest.raises(ValueError, match="no outputs"):
        run(ft.custom_function(lambda x: None), X)
    with pytest.raises(ft.TracingError, match="must not write"):
        run(ft.grad(ft.custom_vjp(lambda x: x.__imul__(2).sum(), lambda x, g, y: x)), X.copy())
    with pytest.raises(ft.TracingError, match="vjp rule of <lambda> writes"):
        run(ft.grad(ft.custom_vjp(lambda x: x.sum(), lambda x, g, y: x.__imul__(g))), X.copy())
    with pytest.raises(KeyError, match="mine"):
        run(ft.grad(ft.custom_vjp(np.sum, lambda *_: {}["mine"])), X)


def test_a_checkpoint_repeats_its_draws_and_updates_state_once(run):
    def history(wrap):
        rng, calls = ft.random.default_rng(1), np.zeros(1)

        def dropout(x):
            calls[0] += 1
            return x * (rng.random(x.shape) < 0.5) * 2

        gradient, y = run(ft.grad(lambda x: ((y := wrap(dropout)(x)).sum(), y), has_aux=True), np.ones(64))
        assert (gradient == y).all() and 0 < y.sum() < 128
        return y.tolist(), calls[0], rng.random()

    assert history(lambda f: ft.checkpoint(ft.checkpoint(f))) == history(lambda f: f)


NETWORK = """
def loss(wrap):
    def block(x, w):
        for _ in range(8):
            x = np.tanh(x @ w)
        return x
    def network(w, x):
        for _ in range(8):
            x = wrap(block)(x, w)
        return (x * x).sum()
    return ft.grad(network)
"""


def test_checkpoints_save_planned_memory_and_change_nothing_else(run):
    exec(NETWORK, scope := {"np": np, "ft": ft, "__name__": __name__})
    saving, plain = scope["loss"](ft.checkpoint), scope["loss"](lambda f: f)
    w, x = normal(32, 32) / 5, normal(4096, 32)
    assert ft.lower(saving, w, x).peak_bytes <= min(0.4 * ft.lower(plain, w, x).peak_bytes, 20 * x.nbytes)
    assert_same(run(saving, w, x[:50]), run(plain, w, x[:50]), rtol=1e-10)


@pytest.mark.parametrize("compiled", ["ft.jit", ""])
def test_checkpoints_save_the_memory_of_a_process(compiled):
    def growth(wrap):
        script = f"""
import resource
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
w, x = np.eye(16, dtype="f4"), np.ones((2**17, 16), "f4")
f = {compiled}(loss({wrap}))
f(w, x[:2000])
before = peak()
f(w, x)
print(peak() - before)"""
        return int(run_script(NETWORK + script))

    assert growth("ft.checkpoint") <= 0.4 * growth("lambda f: f")


def test_the_nodes_and_their_passes_can_be_seen(tmp_path, monkeypatch):
    f = lambda x: ft.checkpoint(np.sin)(five_with("vjp")(x))
    text = str(ft.lower(f, 1.0))
    assert text.count("custom_call") == 2 and "name='sin'" in text
    assert "custom_call" not in ft.lower(f, 1.0).dump("optimized")
    assert ft.lower(ft.checkpoint(np.sin), X).dump("llvm") == ft.lower(np.sin, X).dump("llvm")
    monkeypatch.setenv("FUSETRACE_DUMP", str(tmp_path))
    ft.jit(ft.vmap(ft.grad(f)))(X)
    steps = {path.stem.split("-")[-1] for path in tmp_path.iterdir()}
    assert steps >= {"jvp", "linearize", "transpose", "vjp_rule", "replay", "vmap", "inline_calls"}


def test_a_rule_sees_its_names_as_they_were_at_the_call(run):
    def f(x, w):
        total = 0
        for k in (2.0, 3.0, w * 1):
            total += ft.custom_vjp(lambda x: x * k, lambda x, g, y: g * k)(x)  # noqa: B023
        k = None
        return total

    assert run(ft.grad(f), 1.0, np.float64(10)) == 15


def test_a_checkpoint_returns_a_view_as_a_view(run):
    def f(x):
        ft.checkpoint(lambda a: a[:1])(y := x * 1)[...] *= 3
        return y.sum()

    assert run(ft.grad(f), X).tolist() == [3, 1]
