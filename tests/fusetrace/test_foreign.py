"""`kernel`, `callback` and `to_numba`."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from oracle import assert_same, check, normal, without_source

import fusetrace as ft
from fusetrace.runtime import foreign

X = normal(5)


def like(x, *_, **__):
    return ft.Spec(x.shape, x.dtype)


@ft.kernel(out=like)
def smooth(x, rate, y):
    level = 0.0
    for n in range(len(x)):
        if x[n] > 1e6:
            raise OverflowError("too large", n)
        y[n] = level = level + rate * (x[n] - level)


@smooth.vjp
def smooth_vjp(primals, cotangent, output):
    return smooth(cotangent[::-1], primals[1])[::-1], None


def plain_smooth(x, rate):
    lags = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    return np.tril(rate * (1 - rate) ** abs(lags)) @ x


called_smooth = ft.callback(plain_smooth, out=like)
called_smooth.vjp(lambda primals, cotangent, output: (called_smooth(cotangent[::-1], primals[1])[::-1], None))


@pytest.mark.parametrize("foreign", [smooth, called_smooth])
def test_every_transform_and_control_flow(foreign):
    def everything(f, x):
        g = lambda x: np.sin(f(x * x, 0.25))
        return (
            g(x),
            ft.vmap(g)(np.stack([x, -2 * x])),
            ft.jacrev(ft.grad(lambda x: g(x).sum()))(x),
            ft.grad(lambda x: ft.scan(lambda c, _: (g(c), None), x, length=3)[0].sum())(x),
            ft.cond(x[0] > 0, g, np.cos, x),
            ft.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, g(c[1])), (0, x))[1],
        )

    want = everything(plain_smooth, X)
    assert_same(everything(foreign, X), want, rtol=1e-12)
    assert_same(ft.jit(everything)(foreign, X), want, rtol=1e-12)


@pytest.mark.parametrize("foreign", [smooth, called_smooth])
def test_varying_sizes_and_threads(foreign):
    f = ft.jit(lambda x: foreign(x + 1, 0.5) * 2, shapeless=True)
    inputs = [normal(n) for n in (4, 0, 1, 300)] * 20
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(f, inputs)), [plain_smooth(x + 1, 0.5) * 2 for x in inputs], rtol=1e-9)
    assert f.cache_info().traces == 1


def test_a_kernel_with_several_outputs_that_start_as_zeros():
    @ft.kernel(out=lambda x, keep, n: (ft.Spec((), np.int64), ft.Spec((n, x.shape[1]), x.dtype)))
    def compact(x, keep, n, count, rows):
        for i in range(len(x)):
            if keep[i]:
                for j in range(x.shape[1]):
                    rows[count[()], j] = x[i, j]
                count[()] += 1

    x = normal(3, 4, dtype=np.float32).T
    keep = np.array([True, False, False, True])
    assert_same(compact(x, keep, 3), (np.int64(2), np.stack([x[0], x[3], 0 * x[0]])))
    check(lambda x, keep: [y * 2 for y in compact(x, keep, 3)], x, keep)
    with pytest.raises(IndexError):
        ft.jit(compact)(x, keep, 1)


def test_a_kernel_is_called_without_python():
    f, calls = ft.jit(lambda x: smooth(x, 0.5)), []
    f(X)
    sys.setprofile(lambda frame, event, arg: event == "call" and calls.append(frame.f_code.co_name))
    f(X)
    sys.setprofile(None)
    assert calls == []


def test_a_numba_function_is_a_kernel_too():
    @numba.njit
    def twice(x, y):
        for n in range(len(x)):
            y[n] = 2 * x[n]

    f = ft.kernel(twice, out=like)
    assert_same(ft.jit(f)(X), 2 * X)
    with pytest.raises(ValueError, match=r"(?s)ft.kernel `twice` has no derivative rule.*test_foreign.py"):
        ft.grad(lambda x: f(x).sum())(X)
    f.jvp(lambda x, t: 2 * t)
    f.vmap(lambda x, axis: (3 * x, axis))
    assert_same(ft.grad(lambda x: f(x).sum())(X), np.full(5, 2.0))
    assert_same(ft.vmap(f)(X[None]), 3 * X[None])


def test_a_kernel_cannot_write_to_its_inputs():
    def vandal(x, y):
        x[0] = 1

    with pytest.raises(ft.TracingError, match="`vandal`, whose inputs are read-only"):
        ft.kernel(vandal, out=like)(X)


def test_a_kernel_that_returns_its_result_is_refused():
    with pytest.raises(TypeError, match="must write its outputs and return nothing"):
        ft.kernel(lambda x, y: x[0], out=like)(X)


def test_an_exception_stops_the_program():
    after = []
    note = ft.callback(after.append, out=None)
    f = ft.jit(lambda x: note(smooth(x, 0.5)))
    with pytest.raises(OverflowError, match="'too large', 1"):
        f(np.array([0, 1e7]))
    assert not after
    f(np.zeros(2))
    assert len(after) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt(), KeyError("mine")])
def test_a_callback_raises_its_own_exception(error):
    seen = []

    @ft.callback(out=like)
    def step(n):
        seen.append(n)
        if n == 2:
            raise error
        return n + 1

    with pytest.raises(type(error)) as caught:
        ft.jit(lambda n: ft.fori_loop(0, 9, lambda _, n: step(n), n))(np.int64(0))
    assert caught.value is error
    assert seen == [0, 1, 2]


def test_ctrl_c_stops_a_loop_of_callbacks(request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    same = ft.callback(np.positive, out=like)
    f = ft.jit(lambda x: ft.while_loop(lambda x: x > 0, same, x))
    f(np.float64(0))
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        f(np.float64(1))


def test_callbacks_run_in_order_and_own_their_arrays():
    kept = []

    @ft.callback(out=None)
    def keep(tree, label):
        kept.append((label, tree["x"]))
        tree["x"] += 1

    def body(x):
        keep({"x": x}, label="a")
        keep({"x": x}, label="a")
        ft.scan(lambda c, _: (c, keep({"x": x * 2}, "b")), 0.0, length=2)
        return x.sum()

    for f in (body, ft.grad(body), jitted := ft.jit(body), jitted, ft.jit(ft.grad(body))):
        kept.clear()
        f(x := X.copy())
        assert_same(x, X)
        assert_same(kept, [("a", X + 1)] * 2 + [("b", 2 * X + 1)] * 2)
    assert jitted.cache_info().traces == 1


def test_a_callback_reads_what_it_captures_when_it_runs():
    state = np.zeros(2)

    def advance():
        state[:] += 1
        return state

    tick = ft.callback(advance, out=ft.Spec(2, float))
    f = ft.jit(lambda: tick() * 10 + tick())
    assert_same([f(), f()], [np.full(2, 12.0), np.full(2, 34.0)])
    with pytest.raises(ft.TracingError, match=r"comes from an ft\.callback"):
        ft.jit(without_source(lambda: 1 if tick()[0] else 2))()
    assert ft.jit(lambda: 1 if tick()[0] else 2)() == 1
    with pytest.raises(ft.TracingError, match="captures an array that is being traced"):
        ft.jit(lambda x: ft.callback(lambda: x, out=like(x))())(X)


def test_a_callback_that_is_made_while_tracing_reaches_the_callers_objects():
    def f(log, x):
        ft.callback(log.append, out=None)(x)
        return ft.callback(lambda y: log.append(y * X), out=None)(x)

    jitted, first, second = ft.jit(f), [], []
    for log in (first, second, second):
        jitted(log, X.copy())
    assert_same((first, second), ([X, X * X], [X, X * X] * 2))


def test_a_callback_takes_a_selection():
    flipped = ft.callback(lambda x: x[::-1].copy(), out=like)
    check(lambda x: flipped(x[x > 0]), np.array([1.0, -1, 2]))


def test_a_callback_may_run_compiled_code():
    inner = ft.callback(ft.jit(lambda x: np.exp(x)), out=like)
    check(lambda x: inner(np.sin(x)) + 1, normal(300_000), rtol=1e-14)


@pytest.mark.parametrize(
    ("fun", "out", "message"),
    [
        (lambda x: x[1:], like, r"returned float64 of shape \(4,\), but its `out` says float64 of shape \(5,\)"),
        (lambda x: x > 0, like, "returned bool"),
        (lambda x: x, lambda x: (like(x), like(x)), "must return a tuple of 2"),
        (lambda x: x, None, "must return None"),
        (lambda x: x, lambda x: x.shape, "must give an ft.Spec"),
    ],
)
def test_results_are_checked(fun, out, message):
    for f in (foreign := ft.callback(fun, out=out), ft.jit(foreign)):
        with pytest.raises(ft.Error, match=message):
            f(X)


@pytest.mark.parametrize("foreign", [smooth, called_smooth])
def test_files_and_libraries_refuse_them(foreign, tmp_path):
    for write, name in ((ft.export_function, "f.ftfn"), (ft.compile_library, "f.so")):
        with pytest.raises(ft.TracingError, match=r"(?s)the ft\.\w+ `\w*smooth`.*test_foreign.py"):
            write(tmp_path / name, lambda x: foreign(x, 0.5), X)
    assert not list(tmp_path.iterdir())


def test_cached_code_holds_no_address(tmp_path):
    script = """if True:
        import sys, numpy as np, fusetrace as ft
        assert "numba" not in sys.modules
        k = float(sys.argv[1])
        def scale(x, y): y[0] = k * x[0]
        f, g = (make(fun, out=ft.Spec(1, float)) for make, fun in ((ft.kernel, scale), (ft.callback, lambda x: x + k)))
        print(ft.jit(lambda x: g(f(x)))(np.ones(1)))"""
    entries = []
    for k in (2, 3):
        env = os.environ | {"FUSETRACE_CACHE_DIR": str(tmp_path)}
        assert subprocess.check_output([sys.executable, "-c", script, str(k)], env=env, text=True) == f"[{2 * k}.]\n"
        entries.append(sorted(tmp_path.iterdir()))
    assert entries[0] == entries[1]


def test_pickling():
    assert_same(pickle.loads(pickle.dumps(ft.callback(np.sin, out=like)))(X), np.sin(X))


@pytest.mark.parametrize("f", [lambda x, n: 1 if x[0] else 2, lambda x, n: range(n)])
def test_errors_point_to_kernels(f):
    with pytest.raises(ft.TracingError, match=r"ft\.kernel"):
        ft.jit(without_source(f))(X, np.int64(2))


def test_to_numba():
    w = normal(200, 200)

    def fun(x, n, scale):
        y = np.tanh(np.outer(x, x) @ w) * scale
        return y[n], (called_smooth(x[:3], 0.5), y.max() > 0)

    f = ft.to_numba(fun, ft.Spec(200, float), 0, 1.0)
    caller = numba.njit(nogil=True)(lambda xs, n: f(xs[:, 1], n, 2.0))
    xs = normal(200, 2)
    row, (smoothed, flag) = caller(xs, 3)
    assert_same((row, (smoothed, np.bool_(flag))), fun(xs[:, 1], 3, 2.0), rtol=1e-9)
    with pytest.raises(IndexError, match=r"(?s)index 200 is out of bounds.*test_foreign.py"):
        caller(xs, 200)
    with pytest.raises(ValueError, match=r"`x` of shape \(200,\)"):
        caller(xs[1:], 0)
    with pytest.raises(numba.TypingError):
        caller(xs.astype(np.float32), 0)


def test_to_numba_draws_and_passes_exceptions_on():
    f = ft.to_numba(lambda x: smooth(x + ft.random.random(2), 0.5), np.ones(2))
    assert f(np.ones(2))[0] != f(np.ones(2))[0]
    with pytest.raises(OverflowError, match="'too large', 0"):
        f(np.full(2, 1e7))


@pytest.mark.parametrize(
    ("fun", "example", "message"),
    [
        (lambda x: {"y": x}, X, "plain tuples"),
        (lambda x: x.fill(0), X, "not write"),
        (lambda x: x, ft.Spec("n", float), "fixed sizes"),
        (lambda x: x["a"], {"a": X}, "only arrays and numbers"),
        (lambda x: x.astype(np.float16), X, "float16"),
    ],
)
def test_to_numba_refuses(fun, example, message):
    with pytest.raises(TypeError, match=message):
        ft.to_numba(fun, example)


def test_a_kernel_keeps_the_types_of_its_locals():
    @numba.njit(locals={"narrow": numba.float32})
    def rounded(x, out):
        narrow = x
        out[()] = narrow

    assert ft.kernel(rounded, out=ft.Spec((), np.float64))(0.1) == np.float64(np.float32(0.1))


def test_arguments_are_checked_before_out_sees_them():
    def copy(x, out):
        out[:] = x

    like = lambda x: ft.Spec(x.shape, x.dtype)
    kernel, masked = ft.kernel(copy, out=like), np.ma.array([1.0, 2.0], mask=[True, False])
    for f in (kernel, ft.callback(np.sum, out=like), lambda x: ft.callback(lambda _: x, out=like)(x.data)):
        with pytest.raises(TypeError, match="masked array"):
            f(masked)
    with pytest.raises(TypeError, match="only arrays and numbers"):
        kernel([1.0])
    with pytest.raises(TypeError, match=r"ft.callback takes any other"):
        ft.kernel(np.sin, out=like)(np.ones(2))
    assert ft.jit(lambda x: kernel(x[x > 0]))(np.array([1.0, -1, 2])).tolist() == [1, 2]


def test_to_numba_neither_rounds_nor_wraps_an_integer():
    f = ft.to_numba(lambda n: n + 1, np.int8(0))
    assert f(3) == 4
    for call in (lambda: f(300), numba.njit(lambda: f(2.5))):
        with pytest.raises(ValueError, match="int8, which cannot hold"):
            call()


def test_the_summary_counts_all_that_a_routine_moves():
    for f in (np.linalg.inv, np.sort):
        assert "800 B read, 800 B written" in ft.lower(f, np.eye(10)).summary()


def test_numpy_reads_an_operand_where_it_lies(monkeypatch):
    a, seen, real = np.eye(8) + 2, [], foreign._Server.call

    def watched(server, types, words):
        inner = server.primitive.call
        server.primitive = SimpleNamespace(call=lambda arrays, *more: seen.extend(arrays) or inner(arrays, *more))
        return real(server, types, words)

    monkeypatch.setattr(foreign._Server, "call", watched)
    ft.jit(lambda a, rng: rng.zipf(a))(a, np.random.default_rng(0))
    assert a.ctypes.data in [x.ctypes.data for x in seen]
