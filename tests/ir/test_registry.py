"""Every primitive has a case here, which checks its lowering, export, batching and derivatives to second order."""

import numpy as np
import pytest
import scipy.sparse.linalg
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from oracle import assert_same

import fusetrace as ft
from fusetrace._jit.jitted import trace
from fusetrace.ir.graph import PRIMITIVES
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.ops import elementwise
from fusetrace.tracer.numpy.base import each
from fusetrace.tracer.numpy.functions.algebra.convolutions import convolve

X = np.array([[0.31, 0.83, 0.47], [0.66, 0.22, 0.59]])
NUMBERS = np.array([[5, 12, 7], [3, 2, 9]], np.uint64)


def float_operands(name, x):
    """Operands within the primitive's domain, on which its result is neither constant nor its first operand."""
    if name == "arccosh":
        return [x + 1]
    if name in ("absolute", "sign", "copysign", "floor", "ceil", "trunc", "rint"):
        return [x * 7 - 3.5, 0.4 - x[::-1]]
    if name in ("equal", "not_equal"):
        return [np.floor(x * 2.5), np.floor(x[::-1] * 2.5)]
    return [x, x[::-1] * 0.7]


def elementwise_case(primitive):
    def case(x):
        if "f" not in primitive.kinds:
            whole = (x * 0 + NUMBERS).astype(np.uint64)
            return x * x * (each(primitive, *[whole, whole[::-1], whole][: len(primitive.partials)]) % 7)
        return each(primitive, *float_operands(primitive.name, x)[: len(primitive.partials)]) * x

    return case


def written(index, ufunc=None):
    def case(x):
        y, place = x * x, index(x)
        y.__setitem__(place, np.sin(x[place][::-1])) if ufunc is None else ufunc.at(
            y, place, x[place][::-1] ** 3 * [2, 0.5]
        )
        return y

    return case


def through_complex(x):
    z = np.exp(x * (1 + 2j))
    z.imag[0] *= x[1]
    return (z.conj() / (x + 1j)).imag * abs(z) + z.real


def sparse(x, name):
    return scipy.sparse.coo_array((x[0] + x[1], ([0, 1, 1], [0, 0, 1]))).asformat(name)


custom = ft.custom_vjp(np.sin, lambda x, g, y: g * np.cos(x))
positions = lambda x: (x[0, :2] > 0.5) * 2
CASES = (
    {name: [elementwise_case(p)] for name, p in PRIMITIVES.items() if isinstance(p, elementwise.Elementwise)}
    | {
        "select": [lambda x: np.where(x > 0.5, x * x, np.sin(x))],
        "convert": [lambda x: x * x * (x * 10).astype(int)],
        "bitcast": [lambda x: x * x * ((x.view(np.int64) >> 48) % 11)],  # the bits that a small step leaves alone
        "stop_gradient": [lambda x: x * x * ft.stop_gradient(np.round(x))],
        "graft": [lambda x: np.nextafter(x, 9) * x],
        **{name: [through_complex] for name in ("real", "imag", "complex", "conjugate", "modulus")},
        "erf": [lambda x: scipy.special.erf(x)],
        "broadcast": [lambda x: x[:, None] * x],
        "reshape": [lambda x: x.reshape(3, 2) ** 2],
        "transpose": [lambda x: x.T**2],
        "iota": [lambda x: np.triu(x) ** 2],
        "count": [lambda x: x * x / x.shape[0]],
        "concatenate": [lambda x: np.concatenate([x, X, x * x], 1) ** 2],
        "slice": [lambda x: x[::-1, 1:] * x[1, :2]],
        "windows": [
            lambda x: sliding_window_view(x * x, (2, 2)) ** 2,
            lambda x: sliding_window_view(np.tile(x, 12), 34, 1) ** 2,
        ],
        "update": [written(lambda x: np.s_[1, ::2])],
        "gather": [lambda x: x[:, [2, 2]] * x[1, positions(x)] * np.asarray(X + 0 * x)[0, positions(x)]],
        "scatter": [
            *[written(lambda x: (0, [1, 1]), ufunc) for ufunc in (None, np.add, np.maximum)],
            *[written(lambda x: np.s_[:, positions(x)], ufunc) for ufunc in (None, np.add)],
        ],
        "check": [lambda x: x[1, positions(x)] ** 2],
        "checked": [lambda x: x * x * ft.fori_loop(0, 3, lambda k, total: total + k * k, 0)],
        "reduce": [lambda x, f=f: f.reduce(x * x, 1) for f in (np.add, np.multiply, np.maximum, np.minimum)],
        "accumulate": [lambda x, f=f: f.accumulate(x * x, 1) for f in (np.add, np.multiply, np.maximum)],
        "sort": [lambda x: np.sort(x * x, 0) * np.sort(x) ** 2],
        "partition": [lambda x: np.partition(x * x, 1)[:, 1] * np.median(x)],
        "argpartition": [lambda x: x * x * x.argpartition(1)[:, 1:2]],
        "argsort": [lambda x: x * x * x.argsort()],
        "contract": [lambda x: x @ x.T @ X, lambda x: np.einsum("ij,ij->j", x, x)],
        "convolve": [
            lambda x: convolve(
                x.reshape(1, 1, 2, 3), (x * x).reshape(1, 1, 2, 3), [3], before=[1], strides=[2], spacings=[2]
            ),
            lambda x: convolve(
                x.reshape(1, 2, 1, 3), np.sin(x[:, 1:]).reshape(2, 1, 1, 2), [2], before=[-1], dilations=[2]
            ),
        ],
        "linalg": [lambda x: np.linalg.solve(x[:, :2], x)],
        "sparse_product": [lambda x, name=name: sparse(x, name) @ (x * x) for name in ("csr", "csc", "coo")],
        "sparse_solve": [lambda x: scipy.sparse.linalg.spsolve(sparse(x, "csr"), x * x)],
        "fft": [lambda x: np.fft.irfft(np.fft.rfft(x) ** 2, 3)],
        "scan": [lambda x: ft.scan(lambda c, row: (c * row + x[0], c * c), x[1], x, reverse=True)[1]],
        "cond": [lambda x: ft.cond(x[0, 0] > 0.5, np.sin, lambda y: y * x, x)],
        "while": [lambda x: ft.while_loop(lambda y: y[0, 0] < 2, lambda y: y * (x + 2), x, max_steps=4)],
        "custom_call": [lambda x: custom(x) * x],
        "barrier": [ft.grad(lambda x: ft.checkpoint(np.sin)(x * x).sum())],
        "lanes": [lambda x: x * x * ft.random.default_rng(0).random(3)],
    }
)
INTERNAL = {"custom_tangent"}  # exists only within reverse mode, which the case for custom_call goes through
INTERNAL |= {"bind_size", "cast_shape"}  # their sizes come from data: see test_scopes.py
INTERNAL |= {"without_derivative"}  # see test_random.py
INTERNAL |= {"nonzero"}  # likewise: see test_compaction.py
INTERNAL |= {"kernel", "callback", "draw"}  # cannot be exported: see test_foreign.py and test_generators.py


def differences(f, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = np.stack([(f(x + step) - f(x - step)) / 2e-6 for step in steps], -1)
    return slopes.reshape(slopes.shape[:-1] + x.shape)


@pytest.mark.parametrize("name", sorted(PRIMITIVES.keys() - INTERNAL))
def test_primitive(name, tmp_path):
    for f in CASES[name]:
        assert name in {op.primitive.name for op in trace(ft.jit(f, shapeless=name == "count"), (X,), {}).graph.walk()}
        modes = (ft.jacfwd, ft.jacrev)
        first, second = [mode(f) for mode in modes], [outer(inner(f)) for outer in modes for inner in modes]
        everything = lambda x: (ft.vmap(f)(np.stack([x, x[::-1]])), [g(x) for g in first], [g(x) for g in second])  # noqa: B023
        compiled, interpreted = ft.jit(everything)(X), ft.jvp(lambda _: everything(X), (0.0,), (0.0,))[0]  # noqa: B023
        assert_same(compiled, interpreted, rtol=1e-12, atol=1e-13)
        ft.export_function(tmp_path / "f.ftfn", f, X, shapeless=name == "count")
        stored = ft.import_function(tmp_path / "f.ftfn").call
        imported = ft.vmap(stored)(np.stack([X, X[::-1]])), ft.hessian(stored)(X)
        assert_same(imported, (interpreted[0], interpreted[2][1]), rtol=1e-12, atol=1e-13)
        value, slope = ft.jit(f), ft.jit(first[0])
        assert_same(compiled[0], np.stack([value(X), value(X[::-1])]), rtol=1e-13)
        assert_same(compiled[1], [differences(value, X)] * 2, rtol=1e-6, atol=1e-7)
        assert_same(compiled[2], [differences(slope, X)] * 4, rtol=1e-6, atol=1e-7)


# `check` has no result, the interpreter writes in place without `evaluate`, and `count` needs a size that varies.
@pytest.mark.parametrize("name", sorted(PRIMITIVES.keys() - INTERNAL - {"check", "update", "scatter", "count"}))
def test_a_case_notices_a_wrong_result(name, monkeypatch):
    """A case such as `x * (random(3) < 2)` would hold the primitive, and pass whatever it computed."""
    primitive, evaluate = PRIMITIVES[name], PRIMITIVES[name].evaluate

    def spoiled(result):
        if isinstance(result, list | tuple):
            return [spoiled(x) for x in result]
        return np.roll(result, 1) if np.size(result) > 1 else result + 1

    for f in CASES[name]:
        traced = trace(f, (X,), {})
        arguments = [leaf.obj for leaf in traced.leaves]
        (right,) = interpret(traced.graph, arguments)
        with monkeypatch.context() as patch:
            patch.setattr(primitive, "evaluate", lambda *args, **params: spoiled(evaluate(*args, **params)))
            (wrong,) = interpret(traced.graph, arguments)
        assert not np.allclose(right, wrong)
