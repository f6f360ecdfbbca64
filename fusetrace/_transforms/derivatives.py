"""Derivatives and `vmap`. They nest in any order, with or without `jit`."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, cast

from fusetrace._jit.tracing import derived, in_trace
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.transforms import derivatives, mapping
from fusetrace.tracer.transforms.derivatives import Differentiated, Pullback
from fusetrace.tracer.transforms.variables import Argnums
from fusetrace.tracer.trees import structure as tree

UserFunction = Callable[..., Any]


def value_and_grad(
    fun: UserFunction,
    argnums: Argnums | None = None,
    argnames: str | Sequence[str] = (),
    *,
    has_aux: bool = False,
    memory: int | None = None,
) -> UserFunction:
    """A function that gives `(value, grad)`, or with `has_aux`, `((value, aux), grad)`. See `grad` for `memory`.

    >>> value_and_grad(lambda x: (x * x).sum())(np.array([1.0, 2.0]))
    (np.float64(5.0), array([2., 4.]))
    """
    return _gradient(fun, argnums, _names(argnames), has_aux, _bytes(memory), with_value=True)


def grad(
    fun: UserFunction,
    argnums: Argnums | None = None,
    argnames: str | Sequence[str] = (),
    *,
    has_aux: bool = False,
    memory: int | None = None,
) -> UserFunction:
    """The gradient of a function that returns one float, shaped like the argument(s) at `argnums`, by default 0.

    With `argnames` it is a pair, as in MLX: the gradient for `argnums`, or None, and a dict with one for each name.
    With `has_aux`, `fun` returns `(value, aux)` and the result is `(grad, aux)`.

    Loops keep about `memory` bytes for the backward pass at most, and past that are run again in blocks. The default
    is FUSETRACE_GRADIENT_MEMORY, or 512 MiB. The gradient does not depend on it.

    >>> grad(np.sin)(0.0)
    np.float64(1.0)
    >>> grad(lambda x, scale: x * scale, argnames="scale")(3.0, scale=2.0)
    (None, {'scale': np.float64(3.0)})
    """
    return _gradient(fun, argnums, _names(argnames), has_aux, _bytes(memory), with_value=False)


def _gradient(
    fun: UserFunction,
    argnums: Argnums | None,
    names: Sequence[str],
    has_aux: bool,
    budget: int | None,
    with_value: bool,
) -> UserFunction:
    def body(*args: object, **kwargs: object) -> object:
        traced = Differentiated(fun, args, kwargs, argnums, has_aux, names)
        value, gradient = derivatives.value_and_grad(traced, budget)
        if with_value:
            return (value, traced.aux) if has_aux else value, gradient
        return (gradient, traced.aux) if has_aux else gradient

    return derived(fun, body)


def _names(argnames: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(argnames) if isinstance(argnames, tuple | list) else (argnames,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(f"argnames must be a name or a list of names, not {argnames!r}", user_source())
    return cast(tuple[str, ...], names)


def _bytes(memory: int | None) -> int | None:
    if memory is None:
        return None
    if not (isinstance(memory, numbers.Real) and 0 <= memory < math.inf):
        raise InvalidValueError(f"memory must be a number of bytes, not {memory!r}", user_source())
    return max(int(memory), 1)


def _of_all(fun: UserFunction, primals: Sequence[Any]) -> Differentiated:
    if type(primals) not in (tuple, list):
        raise InvalidTypeError("primals must be a tuple of arguments, such as (x,)", user_source())
    return Differentiated(fun, primals, {}, range(len(primals)), has_aux=False)


@in_trace
def jvp(fun: UserFunction, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fun(*primals)`, and its derivative in the direction `tangents`, which is a tuple like `primals`.

    >>> jvp(np.square, (3.0,), (1.0,))
    (np.float64(9.0), np.float64(6.0))
    """
    return derivatives.push_forward(_of_all(fun, primals), tangents)


@in_trace
def vjp(fun: UserFunction, primals: Sequence[Any], cotangents: Any) -> tuple[Any, tuple[Any, ...]]:
    """`fun(*primals)`, and a gradient for each primal, given `cotangents` shaped like the outputs.

    >>> vjp(np.multiply, (2.0, 3.0), 1.0)
    (np.float64(6.0), (np.float64(3.0), np.float64(2.0)))
    """
    outputs, backward = _of_all(fun, primals).pull_back()
    return outputs, backward.apply(cotangents)


class _CallablePullback(Pullback):
    @in_trace
    def __call__(self, cotangents: Any) -> Any:
        return self.apply(cotangents)


@in_trace
def pullback(fun: UserFunction, *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`fun(*primals)`, and a function from its cotangents to the primals' gradients, for any number of uses.

    >>> y, backward = pullback(np.square, 3.0)
    >>> backward(10.0)
    (np.float64(60.0),)
    """
    outputs, backward = _of_all(fun, primals).pull_back()
    return outputs, _CallablePullback(backward.residuals, backward.patterns, backward.backward)


def _jacobian(fun: UserFunction, argnums: Argnums, has_aux: bool, forward: bool) -> UserFunction:
    def body(*args: Any, **kwargs: Any) -> Any:
        result = derivatives.jacobian(traced := Differentiated(fun, args, kwargs, argnums, has_aux), forward)
        return (result, traced.aux) if has_aux else result

    return derived(fun, body)


def jacfwd(fun: UserFunction, argnums: Argnums = 0, *, has_aux: bool = False) -> UserFunction:
    """The Jacobian by forward mode, which suits few inputs. Each block has the output's axes first.

    >>> jacfwd(np.cumsum)(np.ones(2))
    array([[1., 0.],
           [1., 1.]])
    """
    return _jacobian(fun, argnums, has_aux, forward=True)


def jacrev(fun: UserFunction, argnums: Argnums = 0, *, has_aux: bool = False) -> UserFunction:
    """The same Jacobian as `jacfwd`, by reverse mode, which suits few outputs."""
    return _jacobian(fun, argnums, has_aux, forward=False)


def hessian(fun: UserFunction, argnums: Argnums = 0, *, has_aux: bool = False) -> UserFunction:
    """The second derivatives: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(fun, argnums, has_aux=has_aux), argnums, has_aux=has_aux)


def stop_gradient(x: Any) -> Any:
    """An array or tree with the same values, which derivatives treat as constants.

    >>> grad(lambda x: x * stop_gradient(x))(3.0)
    np.float64(3.0)
    """
    leaves, structure = tree.flatten(x, tree.is_array)
    return structure.build(map(derivatives.stop_gradient, leaves))


def vmap(fun: UserFunction, in_axes: Any = 0, out_axes: Any = 0) -> UserFunction:
    """`fun` mapped over an axis of its arguments, as one vectorized computation.

    `in_axes` is an axis, None for an argument that is not mapped, or a tuple of trees of those, in which
    one entry may stand for a whole subtree. `out_axes` places the mapped axis in the results likewise.

    >>> vmap(np.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """
    return derived(fun, lambda *args, **kwargs: mapping.vmap(fun, args, kwargs, in_axes, out_axes))
