"""Complex values under transforms, in control flow and in exported functions."""

import numpy as np
import pytest
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import optim

Z = normal(2, 3) + 1j * normal(2, 3, seed=1)
W = normal(2, 3, seed=2) + 1j * normal(2, 3, seed=3)
HOLOMORPHIC = """sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh
arccosh arctanh square reciprocal"""


def parts_written(z):
    y = z * z
    y.real[0] = abs(z[1])
    y[1, [0, 0]] = z.imag[0, :2]
    return y.view(float) ** 2


def looped(z):
    carry, rows = ft.scan(lambda c, row: (c * row + 1j, c.conj()), z[0], z)
    grown = ft.while_loop(lambda y: abs(y).sum() < 30, lambda y: y * (2 + z[0, 0]), z, max_steps=8)
    return ft.cond(z[0, 0].real > 0, lambda y: y * carry, np.conj, rows) + grown


def everything(z):
    others = [z**3, z**z, 2**z, z / z[::-1], abs(z), np.angle(z), np.sign(z), z.conj(), z.real * 1j, z @ z.conj().T]
    others += [z.prod(1), z.cumprod(1), z.var(), np.linalg.norm(z), np.where(z.real > 0, z * z, 1), np.vdot(z, W)]
    others += [parts_written(z), looped(z), ft.checkpoint(np.sin)(z * z)]
    return [getattr(np, name)(z) for name in HOLOMORPHIC.split()] + others


def test_jvp_is_the_slope_and_vjp_its_transpose():
    value = ft.jit(everything)
    slopes = [(a - b) / 2e-6 for a, b in zip(value(Z + 1e-6 * W), value(Z - 1e-6 * W))]
    seeds = [1 / (y + 0.5) for y in slopes]

    def both(z, w):
        return ft.jvp(everything, (z,), (w,))[1], ft.vjp(everything, (z,), seeds)[1][0]

    for tangents, cotangent in (both(Z, W), ft.jit(both)(Z, W)):
        assert_same(tangents, slopes, rtol=1e-6)
        paired = sum((seed * t).real.sum() for seed, t in zip(seeds, tangents))
        assert (cotangent * W).real.sum() == pytest.approx(paired, rel=1e-12)


def test_gradients():
    assert_same(ft.jit(ft.grad(lambda z: (abs(z) ** 2).sum()))(Z), 2 * Z.conj(), rtol=1e-15)
    assert ft.grad(lambda z: np.sin(z).real)(1 + 2j) == pytest.approx(np.cos(1 + 2j))
    assert ft.jit(ft.grad(abs))(0j) == 0
    x = Z.real.astype(np.float32)
    assert_same(ft.jit(ft.grad(lambda x: (x * W).imag.sum()))(x), W.imag.astype(np.float32))
    guarded = ft.grad(lambda z: np.where(z == 0, 0, 1 / z).real.sum())
    assert_same(ft.jit(guarded)(np.array([0, 1j])), np.array([0, 1 + 0j]))


def test_jacobians_take_real_directions_only():
    assert_same(ft.jacfwd(lambda x: x * W[0])(Z[0].real), np.diag(W[0]))
    assert_same(ft.jacrev(lambda z: (z * W[0]).real)(Z[0]), np.diag(W[0]))
    for transform, message in ((ft.grad, "real result.*abs"), (ft.jacrev, "real results"), (ft.jacfwd, "real var")):
        with pytest.raises(TypeError, match=message):
            transform(np.sin)(1j)


def test_loops_and_branches():
    def f(z, c):
        def step(n, state):
            made, given, total = state
            made[n], given[n] = given[n] * c, made[n - 1] + 1j
            return made, given, total * c + made[n, 0]

        state = ft.fori_loop(0, 2, step, (z * 2, z, 0j))
        return state, looped(z), ft.cond((z[0, 0].real * 0 + 1j).imag > 0, lambda: z, lambda: z * c)

    for start in (Z, -Z):
        given, expected = start.copy(), start.copy()
        assert_same(ft.jit(f)(given, 2 - 1j), f(expected, 2 - 1j), rtol=1e-14)
        assert_same(given, expected, rtol=1e-14)


def test_vmap():
    def f(z):
        return looped(z), parts_written(z), z @ z.T, z.prod(0)

    expected = tuple(map(np.stack, zip(f(Z), f(-Z))))
    assert_same(ft.jit(ft.vmap(f))(np.stack([Z, -Z])), expected, rtol=1e-14)


def test_custom_rules():
    backward = ft.custom_vjp(np.sin, lambda z, g, y: g * 2j)
    forward = ft.custom_function(np.sin)
    forward.jvp(lambda z, t: t * 2j)
    for f in (backward, forward):
        assert_same(ft.jit(ft.grad(lambda z: (f(z) * W).real.sum()))(Z), W * 2j)  # noqa: B023


def test_varying_sizes():
    def f(z):
        z[0] *= 1j
        z.imag[-1] = 2
        return z.conj().T @ z, z.prod(0), np.concatenate([z, np.exp(z)]).mean(1)

    compiled = ft.jit(f, shapeless=True)
    for rows in (3, 9):
        z = np.resize(Z, (rows, rows + 2))
        assert_same(compiled(z.copy()), f(z), rtol=1e-13)
    assert compiled.cache_info().traces == 1


def test_optimizers_refuse_complex_parameters():
    with pytest.raises(ValueError, match="'z' is complex"):
        optim.SGD(0.1).update({"z": Z.copy()}, {"z": W})
    with pytest.raises(TypeError, match="complex gradient"):
        optim.clip_grad_norm([W], 1.0)


def test_export(tmp_path):
    def f(z, c):
        return abs(z * W + 2j * c).sum() * c.imag

    ft.export_function(tmp_path / "f.ftfn", f, Z, 1j)
    stored = ft.import_function(tmp_path / "f.ftfn").call
    assert_same(ft.value_and_grad(stored)(Z, 2 + 1j), ft.value_and_grad(f)(Z, 2 + 1j), rtol=1e-14)
