"""What the body of a Module's class can declare: options, layers, parameters and buffers."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace import random
from fusetrace._parameters.paths import is_module, parameters_of, reachable
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.types import as_dtype
from fusetrace.nn import init as initializers
from fusetrace.tracer.sources import package_of, user_source

_REQUIRED: Any = object()


class Declaration:
    """Makes an attribute of each instance. It does so on first use, so declarations may read each other."""

    name = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        pending = vars(module).setdefault("_pending", [])
        if self.name in pending:
            cycle = " -> ".join([*pending[pending.index(self.name) :], self.name])
            raise InvalidValueError(f"the declarations of {type(module).__name__} need each other: {cycle}")
        pending.append(self.name)
        try:
            setattr(module, self.name, self)
        finally:
            pending.pop()
            if not pending:
                del vars(module)["_pending"]
        return vars(module)[self.name]

    def make(self, module: Any, name: str) -> Any:
        """The attribute's value."""
        raise NotImplementedError


def _required_parameters(function: Any) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


def _resolved(value: Any, module: Any) -> Any:
    """`value`, unless it is a plain function of one argument, which is given the instance."""
    if not inspect.isfunction(value) or _required_parameters(value) != 1:
        return value
    is_named_by_a_library = (
        package_of(value.__module__) in ("fusetrace", "numpy", "scipy") and "<" not in value.__name__
    )
    return value if is_named_by_a_library else value(module)


def holds_modules(what: str, value: Any) -> bool:
    """Whether a value in a class's body has modules, of which each instance needs copies. Weights are refused.

    Shared weights would train together, and copies of them would start out equal.
    """
    modules = [x for _, x in reachable(value) if is_module(x)]
    if weighted := [type(x).__name__ for x in modules if parameters_of(x)]:
        advice = "Every instance would share it, so make it in a function: nn.layer(lambda self: ...)."
        raise InvalidTypeError(f"{what} holds a {weighted[0]} that is already made. {advice}", user_source())
    return bool(modules)


def declared(name: str, value: Any) -> Any:
    """A public attribute of a class. A module there would be outside every instance's tree, so it becomes a layer."""
    if isinstance(value, Declaration):
        return value
    if any(isinstance(x, Declaration) for _, x in reachable(value)):
        advice = "Declare each under its own name, or write nn.layer(lambda self: [...])."
        raise InvalidTypeError(f"{name!r} has declarations inside a {type(value).__name__}. {advice}", user_source())
    if holds_modules(f"the class attribute {name!r}", value):
        (value := Layer(functools.partial(copy.deepcopy, value), (), {})).name = name
    return value


def _own(value: Any, module: Any) -> Any:
    """An argument or a default, as one instance gets it."""
    return copy.deepcopy(value) if holds_modules("a declaration", value) else _resolved(value, module)


class Option(Declaration):
    """See `option`."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def make(self, module: Any, name: str) -> Any:
        if self.default is _REQUIRED:
            raise InvalidTypeError(f"{type(module).__name__} needs the option {name!r}", user_source())
        is_mutable = isinstance(self.default, list | dict | set | np.ndarray)
        return _own(copy.copy(self.default) if is_mutable else self.default, module)


class Layer(Declaration):
    """See `layer`."""

    def __init__(self, factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.factory, self.args, self.kwargs = factory, args, kwargs

    def make(self, module: Any, name: str) -> Any:
        args = [_own(arg, module) for arg in self.args]
        kwargs = {key: _own(arg, module) for key, arg in self.kwargs.items()}
        takes_instance = (
            inspect.isfunction(self.factory) and not (args or kwargs) and _required_parameters(self.factory)
        )
        made = self.factory(module) if takes_instance else self.factory(*args, **kwargs)
        if not (callable(made) or isinstance(made, list | tuple | dict | None) or hasattr(made, "parameters")):
            raise InvalidTypeError(f"the layer {name!r} should be a Module, but is {made!r}", user_source())
        return made


class State(Declaration):
    """See `param` and `buffer`."""

    def __init__(self, shape: Any, init: Any, dtype: Any, is_buffer: bool) -> None:
        self.shape, self.init, self.dtype, self.is_buffer = shape, init, dtype, is_buffer

    def make(self, module: Any, name: str) -> Any:
        sizes, dtype = _resolved(self.shape, module), as_dtype(_resolved(self.dtype, module))
        shape = tuple(_resolved(size, module) for size in (sizes if np.iterable(sizes) else [sizes]))
        if not all(hasattr(size, "__index__") and size >= 0 for size in shape):
            raise InvalidValueError(f"the shape of {name!r} must be ints from 0 up, not {sizes!r}", user_source())
        value = _resolved(self.init, module)
        if value is None:
            value = 0 if self.is_buffer else random.uniform(-0.05, 0.05, shape)
        is_new = getattr(getattr(value, "func", value), "__module__", None) == initializers.__name__
        value = value(shape, dtype) if callable(value) else value
        if dtype.kind in "biu" and np.any(np.mod(value, 1)):
            message = f"{name!r} has the dtype {dtype}, which cannot hold the fractions that its init gives"
            raise InvalidTypeError(message, user_source())
        if np.shape(value) not in (shape, ()):
            message = f"{name!r} has the shape {shape}, but its init gives {np.shape(value)}"
            raise InvalidValueError(message, user_source())
        if is_new and np.shape(value) == shape:  # nothing else holds what our own make, and a table may be huge
            return np.asarray(value, dtype, order="C")
        return np.array(np.broadcast_to(value, shape), dtype, order="C")


def option(default: Any = _REQUIRED) -> Any:
    """A keyword of the constructor, which is required unless it has a default.

    Here and in the other declarations, a plain function of one argument is called with the instance. To pass
    such a function itself, write `lambda self: function`.
    """
    return Option(default)


def layer(factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A submodule: `factory(instance)`, or for a class or with arguments, `factory(*args, **kwargs)`.

    >>> from fusetrace import nn
    >>> class Net(nn.Module):
    ...     width = nn.option(default=4)
    ...     first = nn.layer(nn.Linear, 2, lambda self: self.width)
    >>> Net(width=3).first.weight.shape
    (3, 2)
    """
    if not callable(factory) or (hasattr(factory, "parameters") and not isinstance(factory, type)):
        advice = "Every instance would share it, so write nn.layer(lambda self: ...) or nn.layer(cls, *args)."
        raise InvalidTypeError(f"nn.layer takes a class or a function, not {factory!r}. {advice}", user_source())
    return Layer(factory, args, kwargs)


def param(shape: Any, init: Any = None, dtype: Any = np.float32) -> Any:
    """A trainable array. `init` is an array, a number or `f(shape, dtype)`; by default, uniform within 0.05 of 0."""
    return State(shape, init, dtype, is_buffer=False)


def buffer(shape: Any, init: Any = None, dtype: Any = np.float32) -> Any:
    """An array that is saved and never trained. By default it is zeros."""
    return State(shape, init, dtype, is_buffer=True)
