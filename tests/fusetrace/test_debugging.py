"""`debug_nans`, `disable_jit`, and `print` under a transform."""

import threading

import numpy as np
import processes
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same

import fusetrace as ft
from fusetrace import nn, optim

X = np.array([4.0, -1.0, 9.0])
both_ways = pytest.mark.parametrize("wrap", [ft.jit, lambda f: f], ids=["jit", "plain"])


def blame(function, *args):
    with ft.debug_nans(), pytest.raises(FloatingPointError) as caught:
        function(*args)
    assert isinstance(caught.value, ft.Error)
    return str(caught.value)


def root(x):
    return np.sqrt(x)


def harmless_first(x):
    logs = np.where(x > 0, np.log(x), 0)
    return logs + root(x)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, bfloat16])
def test_the_nan_that_reaches_the_result_is_the_one_that_is_named(dtype):
    message = blame(ft.jit(harmless_first), X.astype(dtype))
    assert message.startswith("the result of harmless_first holds a NaN. It comes from sqrt(-1")
    assert "at [1], in the forward pass" in message
    assert message.splitlines()[2::2] == ["    return logs + root(x)", "    return np.sqrt(x)"]


def stepped(x):
    out = np.zeros(100)
    out[0] = np.log(x[1])  # overwritten below
    for n in range(100):
        if n % 2:
            out[n] = np.arccos(x[0] * n / 200)
        else:
            out[n] = 1
    return np.sort(np.exp(out.astype(np.float32))) @ np.ones((100, 2))


@pytest.mark.parametrize(
    ("function", "origin"),
    [
        (stepped, "arccos(1.02)"),
        (lambda x: np.stack([np.log(x), np.sqrt(x)])[1].sum(), "sqrt(-1.0)"),
        (lambda x: np.sqrt(x)[x < 5], "sqrt(-1.0)"),
        (lambda x: np.fft.fft(np.sqrt(x) * 1j), "sqrt(-1.0)"),
        (lambda x: np.where(x > 0, x, np.nan), "where(False, -1.0, nan)"),
        (lambda x: np.full(3, np.nan), "a NaN"),
        (ft.vmap(lambda x: np.sqrt(x[None]) @ np.ones(1)), "sqrt(-1.0)"),
        (lambda x: ft.jvp(root, (x * x - 1,), (x * 0,))[1] * 0 + np.log(x), "log(-1.0)"),
    ],
)
@pytest.mark.parametrize("shapeless", [False, True])
def test_it_is_followed_through_any_program(function, origin, shapeless):
    assert origin in blame(ft.jit(function, shapeless=shapeless), X)


@both_ways
def test_the_backward_pass_and_the_infinity_behind_a_nan(wrap):
    def loss(x):
        return (root(x) - 2 * root(x + x)).sum()

    message = blame(wrap(ft.grad(loss)), np.array([1.0, 0.0]))
    assert "in the backward pass" in message.splitlines()[0]
    assert "infinite operand comes from divide(" in message and "for the derivative of sqrt:" in message
    assert "forward pass" not in message and message.endswith("return np.sqrt(x)")
    assert "exp(4000.0) at [0], in the forward pass" in blame(wrap(ft.vmap(lambda x: np.sin(np.exp(x * 1e3)))), X)


@both_ways
def test_a_custom_rule_is_in_the_backward_pass(wrap):
    f = ft.custom_function(lambda x: x * 2)
    f.vjp(lambda x, g, y: g * np.log(x))
    assert "log(-1.0) at [1], in the backward pass:" in blame(wrap(ft.grad(lambda x: f(x).sum())), X)


def test_the_line_and_the_element_are_those_that_reach_the_result():
    def twice(x):
        guarded = np.where(x > 0, np.log(x), 0)
        bare = np.log(x)
        return guarded + bare

    assert blame(ft.jit(twice), X).endswith("bare = np.log(x)")
    later = ft.jit(lambda x: np.where(np.arange(len(x)) >= 2, np.log(x), 0))
    assert "log(-7.0) at [2]," in blame(later, np.array([-1.0, 1, -7]))
    past_many = ft.jit(lambda x: np.where(np.arange(len(x)) >= 2000, np.log(x), 0))
    assert "comes from log, in the forward pass" in blame(past_many, -np.ones(3000))


def test_an_infinity_is_blamed_only_without_doubt():
    def shifted(p):
        scores = np.where(np.array([[True], [False]]), np.log(p), -np.inf)
        return np.exp(scores - scores.max(1, keepdims=True))

    assert "infinite operand comes from where(False, 0.0, -inf)" in blame(ft.jit(shifted), np.ones((2, 2)))
    doubtful = blame(ft.jit(shifted), np.array([[0.0, 1], [1, 1]]))
    unrelated = blame(ft.jit(lambda x: np.log(x / (1 - x))), np.array([1.0, -1]))
    assert "infinite" not in doubtful + unrelated


@pytest.mark.parametrize("mode", [ft.debug_nans, ft.disable_jit])
def test_a_mode_that_could_have_no_effect_is_refused(mode):
    with pytest.raises(TypeError, match="as a decorator"):
        mode(root)
    with pytest.raises(ft.TracingError, match="outermost call"):
        ft.jit(mode()(root))(X)


def test_an_argument_that_held_a_nan():
    message = blame(ft.jit(lambda p: p["a"] * p["b"]), {"a": X, "b": np.array([0, 0, np.nan])})
    assert "`p['b']`, which held a NaN at [2] before the call" in message


def test_a_call_that_raises_changes_nothing_and_old_nans_are_no_news():
    state = {"calls": np.zeros(1)}

    @ft.jit
    def step(cache, n, value):
        cache[n] = np.sqrt(value) + ft.random.normal()
        state["calls"] = state["calls"] + 1

    cache = np.full(6, np.nan)[::2]
    with ft.debug_nans():
        step(cache, np.int64(0), 4.0)
    before, random_state = cache.copy(), ft.random._default._state.copy()
    assert "`cache` now holds a NaN. It comes from sqrt(-4.0)" in blame(step, cache, np.int64(0), -4.0)
    assert_same((cache, state["calls"], ft.random._default._state), (before, np.ones(1), random_state))


def test_sound_calls_are_the_same_and_compile_once(capsys):
    @ft.jit
    def f(x):
        print("tracing")
        return {"kept": x[x > 0], "logs": np.where(x > 0, np.log(x), 0).sum(), "n": 3}

    wanted = f(X)
    for _ in range(3):
        with ft.debug_nans():
            assert_same(f(X), wanted)
    assert capsys.readouterr().out == "tracing\n" * 2


def test_a_block_holds_for_its_thread_and_for_functions_that_are_compiled_already():
    f, results = ft.jit(root), []
    assert np.isnan([f(X)[1], f(X)[1]]).all()
    with ft.debug_nans():
        (other := threading.Thread(target=lambda: results.append(f(X)))).start()
        other.join()
        with ft.debug_nans(False):
            results.append(f(X))
        with pytest.raises(FloatingPointError):
            f(X)
    assert np.isnan([*results, f(X)]).sum() == 3 and f.cache_info().traces == 1


def test_the_environment_variable():
    script = """
        f = ft.jit(np.sqrt)
        with ft.debug_nans(False):
            f(-1.0)
        try:
            f(-1.0)
        except FloatingPointError as error:
            print(error)
    """
    assert "sqrt(-1.0)" in processes.run(script, FUSETRACE_DEBUG_NANS=1)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    ("x", "y", "origin"),
    [
        (1.0, 0.0, r"(?s)gradient is not finite.*backward pass, for the derivative of sqrt.*return np.sqrt"),
        (np.nan, 1.0, r"(?s)loss is nan.*`x`, which held a NaN at \[0, 0\]"),
        (1.0, -1.0, r"(?s)loss is nan.*sqrt\(-1.0\).*forward pass"),
    ],
)
def test_the_trainer_explains(x, y, origin, compile):
    def loss(model, x, y):
        return root((out := model(x)) - ft.stop_gradient(out) + y).sum()

    trainer = nn.Linear(1, 1).trainer(optim.SGD(0.1), loss, compile=compile)
    with pytest.raises(ValueError, match=origin):
        trainer.fit([(np.full((2, 1), x), np.full((2, 1), y))])


def test_disable_jit_at_any_time():
    kinds = []

    @ft.jit
    def f(x):
        kinds.append(type(x) is np.ndarray)
        return x + 1

    f(X), f(X)
    with ft.disable_jit():
        assert_same(f(X), X + 1)
        with ft.disable_jit(False):
            f(X)
    hits = f.cache_info().hits
    with pytest.raises(KeyError), ft.disable_jit():
        raise KeyError
    f(X)
    assert kinds.count(True) == 1 and f.cache_info().hits == hits + 1


@pytest.mark.parametrize("transform", [ft.grad, ft.hessian, lambda f: lambda x: ft.jvp(f, (x,), (x,))])
def test_print_shows_values_without_jit(transform, capsys):
    def f(x):
        for step in range(3):
            x = x * 2
            print(step, x, f"{x.sum():.2f}", [x[:1]], "%.1f %s" % (x[0], x))  # noqa: UP031
        return (x**2).sum()

    f(X)
    wanted = capsys.readouterr().out
    result = transform(f)(X)
    assert capsys.readouterr().out == wanted
    assert_same(result, ft.jit(transform(f))(X))
    assert "<traced f64[3]" in capsys.readouterr().out


def test_print_under_vmap_has_no_one_value(capsys):
    ft.vmap(ft.grad(lambda x: print(x) or x * x))(X)
    assert "<traced f64[]" in capsys.readouterr().out


@both_ways
def test_argnames(wrap):
    def f(x, y, *, scale):
        return (x * y * scale["by"]).sum()

    by = {"by": 2.0}
    assert_same(wrap(ft.grad(f, argnames="y"))(X, y=X + 1, scale=by), (None, {"y": 2 * X}))
    assert_same(
        wrap(ft.grad(f, 0, ["scale", "y"]))(X, X, scale=by), (2 * X, {"scale": {"by": np.float64(98)}, "y": 2 * X})
    )
    value, (positional, named) = wrap(ft.value_and_grad(f, (0, 1), "scale"))(X, X, scale=by)
    assert (value, len(positional), named) == (196, 2, {"scale": {"by": 98}})
    for options, message in [({"argnames": "z"}, "no such argument"), ({"argnums": 0, "argnames": "x"}, "twice")]:
        with pytest.raises(ft.Error, match=message):
            wrap(ft.grad(f, **options))(X, X, scale=by)
    with pytest.raises(TypeError, match="a name or a list"):
        ft.grad(f, 0, True)
