"""The mistakes that people make when they come from NumPy, JAX or PyTorch. Each message says what to do."""

import functools
from types import SimpleNamespace

import numba
import numpy as np
import pandas as pd
import pytest
from oracle import assert_same, without_source
from scipy.signal import detrend

import fusetrace as ft
from fusetrace import nn, optim

X = np.arange(6.0).reshape(2, 3)


def jit(function):
    return ft.jit(function)(X)


class WithForward(nn.Module):
    def forward(self, x):
        return x


MISTAKES = [
    (lambda: jit(lambda x: x.at[0].set(1)), AttributeError, r"x\[i\] = v"),
    (lambda: jit(lambda x: x.detach()), AttributeError, r"ft\.stop_gradient"),
    (lambda: jit(lambda x: x.sum().backward()), AttributeError, r"ft\.grad"),
    (lambda: jit(lambda x: x.sum(dim=0)), TypeError, "no argument 'dim'. Use 'axis'"),
    (lambda: jit(lambda x: x.sum(keepdim=True)), TypeError, "no argument 'keepdim'. Use 'keepdims'"),
    (lambda: jit(lambda x: np.roots(x[0])), TypeError, r"np\.roots.*ft\.callback"),
    (lambda: jit(lambda x: x.strides), TypeError, r"ft\.callback"),
    (lambda: ft.grad(np.sin)(X), TypeError, r"Sum it.*ft\.jacrev"),
    (lambda: ft.grad(np.square)(3), TypeError, r"1\.0, not 1"),
    (lambda: ft.grad(lambda x: x.sum())(x=X), TypeError, "by position"),
    (lambda: ft.vmap(np.add)(X, X[0]), ValueError, r"has 2, argument 1 has 3.*in_axes=\(0, None\)"),
    (lambda: ft.vmap(np.add)(X, 2.0), ValueError, "None for what is not mapped"),
    (lambda: ft.jit(np.sin(X)), TypeError, r"shape \(2, 3\).*ft\.jit\(f\)\(x\)"),
    (lambda: ft.grad(X.sum()), TypeError, r"ft\.grad\(f\)\(x\)"),
    (lambda: ft.cond(True, X, -X), TypeError, r"takes a function.*np\.where"),
    (lambda: ft.jit(lambda s: s.std())(pd.Series(X[0])), TypeError, r"`s` is a Series.*\.to_numpy\(\)"),
    (lambda: ft.jit(lambda t: t["a"])(pd.DataFrame({"a": X[0]})), TypeError, r"DataFrame.*\.to_numpy\(\)"),
    (lambda: ft.numpy, AttributeError, "import numpy as np"),
    (lambda: ft.lax, AttributeError, r"ft\.scan"),
    (lambda: ft.random.PRNGKey(0), AttributeError, "default_rng"),
    (lambda: nn.CrossEntropyLoss(), AttributeError, r"nn\.losses"),
    (lambda: WithForward()(X), TypeError, "Rename its `forward`"),
    (lambda: nn.ReLU().state_dict(), AttributeError, r"parameters\(\)"),
    (lambda: optim.Adam(nn.Linear(1, 1).parameters(), lr=0.1), TypeError, "takes no parameter list"),
    (lambda: optim.Adam().zero_grad(), AttributeError, r"optimizer\.update"),
    (lambda: ft.to_numba(np.sin, ft.Spec((2**28, 2**28), "f4")), MemoryError, "Give a large size a name"),
    (lambda: ft.to_numba(np.sin, ft.Spec((2**40, 2**40), "f4")), MemoryError, "Give a large size a name"),
]


@pytest.mark.parametrize(("mistake", "kind", "advice"), MISTAKES)
def test_the_error_gives_the_line_and_the_way_out(mistake, kind, advice):
    with pytest.raises(kind, match=advice) as caught:
        mistake()
    assert isinstance(caught.value, ft.Error)
    assert f'test_mistakes.py", line {mistake.__code__.co_firstlineno}\n' in str(caught.value)


@pytest.mark.parametrize("function", [detrend, lambda x: detrend(x), functools.partial(detrend)])
def test_a_library_is_named(function):
    with pytest.raises(ft.TracingError, match=r"code of scipy.*ft\.callback"):
        jit(function)


def test_the_callback_that_is_advised_works():
    level = ft.callback(detrend, out=ft.Spec(X.shape, X.dtype))
    assert_same(jit(lambda x: level(x + 1)), detrend(X + 1))


def test_calling_numba():
    double = numba.njit(lambda x: x * 2)
    assert (jit(lambda x: double(x)) == X * 2).all()
    with pytest.raises(ft.TracingError, match=r"ft\.kernel.*ft\.to_numba"):
        jit(without_source(lambda x: double(x)))
    ours = ft.to_numba(lambda x: x * 2, X)
    with pytest.raises(ft.TracingError, match=r"ft\.kernel.*ft\.to_numba"):
        jit(lambda x: ours(x))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"comes from `x`.*ft\.cond.*np\.where.*ft\.kernel"),
        (lambda x: float(x.sum()), "return it and convert it outside"),
        (lambda x: complex(x[0, 0], x[0, 1]), r"a \+ 1j \* b"),
        (lambda x: range(x.argmax()), r"ft\.fori_loop"),
    ],
)
def test_without_its_source_a_function_cannot_branch_on_data(function, advice):
    with pytest.raises(ft.TracingError, match=advice) as caught:
        jit(without_source(function))
    assert "its source was not found" in caught.value.__notes__[0]


def test_numpys_random_numbers_under_vmap():
    with pytest.raises(ft.TracingError, match=r"ft\.random"):
        jit(ft.vmap(lambda x: x + np.random.rand(3)))


def test_printing(capsys):
    jit(lambda x: print(x, f"{x.sum():.2f}"))
    assert capsys.readouterr().out.count("ft.callback(print, out=None)(x)") == 2
    jit(lambda x: ft.callback(print, out=None)(x))
    assert capsys.readouterr().out == f"{X}\n"


def test_logging_to_a_list():
    losses = []
    f = ft.jit(lambda x: losses.append(x.sum()))
    f(X), f(2 * X)
    assert_same(losses, [X.sum(), 2 * X.sum()], rtol=1e-14)


def test_a_table_in_an_attribute_keeps_its_own_methods():
    holder = SimpleNamespace(column=pd.Series([0.0, 3.0, np.nan]))
    with pytest.warns(UserWarning, match="`h.column` is read only while the function is traced"):
        assert_same(ft.jit(lambda x, h: x * h.column.std())(X, holder), X * holder.column.std())


def test_a_checkpoint_has_its_modules_attributes():
    layer = nn.Dropout()
    wrapped = ft.checkpoint(layer)
    assert wrapped.training
    wrapped.eval()
    assert not layer.training
    assert_same(jit(lambda x: wrapped(x) + wrapped.training), X)
    wrapped.training = True
    assert layer.training


def test_other_missing_names_keep_pythons_error():
    class Broken(nn.Module):
        size = property(lambda self: self.widht)

    with pytest.raises(AttributeError, match=r"^'Broken' object has no attribute 'widht'$"):
        _ = Broken().size
    assert not hasattr(ft, "nothing")
    assert not hasattr(optim.SGD(), "nothing")
