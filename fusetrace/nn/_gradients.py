"""The gradient of a function by the parameters of a model that it uses."""

import functools
from collections.abc import Callable
from typing import Any

from fusetrace._jit.tracing import in_trace
from fusetrace._parameters import paths
from fusetrace._parameters.state import live
from fusetrace._transforms import derivatives
from fusetrace.nn._module import Module
from fusetrace.tracer.control_flow.frame import converted


def value_and_grad(model: Module, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives `fn`'s value, and its gradient in a tree like `model.trainable_parameters()`.

    `fn` may take the model as an argument, or capture it. If it returns a tuple, the loss comes first.

    >>> from fusetrace import nn
    >>> model = nn.Module()
    >>> model.w = np.array([3.0])
    >>> value_and_grad(model, lambda x: (model.w * x).sum())(2.0)
    (np.float64(6.0), {'w': array([2.])})
    """

    @in_trace
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        parameters = [p for p in paths.parameters_of(model) if p.is_trainable]
        arrays = [p.array for p in parameters]

        def loss(variables: list[Any]) -> tuple[Any, Any]:
            paths.replace_arrays(live(model), dict(zip(map(id, arrays), variables)))
            try:
                value = converted(fn)(*args, **kwargs)
            finally:
                paths.replace_arrays(live(model), dict(zip(map(id, variables), arrays)))
            return (value[0], value) if isinstance(value, tuple | list) else (value, value)

        loss.__name__ = getattr(fn, "__name__", "loss")
        gradients, value = derivatives.grad(loss, has_aux=True)(arrays)
        return value, paths.nested(p._replace(array=g) for p, g in zip(parameters, gradients))

    return functools.update_wrapper(differentiated, fn, updated=())
