"""The base of all optimizers."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fusetrace._migration_hints import OPTIMIZER_HINTS
from fusetrace._parameters.paths import is_module
from fusetrace._parameters.state import live, made_here
from fusetrace.ir.errors import InvalidTypeError
from fusetrace.ir.types import dtype_kind
from fusetrace.optim._checks import number
from fusetrace.optim._pairs import Pair, pairs_of
from fusetrace.optim._schedules import Schedule
from fusetrace.optim._store import Arrays, Store
from fusetrace.tracer.control_flow.context import allowing_promotion
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.function import parameter_names
from fusetrace.tracer.refusals.advice import missing_attribute
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.structure import flatten


class Optimizer:
    """Updates parameters in place. A subclass defines `apply`, and `initial_state` if it keeps any.

    >>> from fusetrace import optim
    >>> class SignMomentum(optim.Optimizer):
    ...     def initial_state(self, shape):
    ...         return {"total": 0}
    ...
    ...     def apply(self, parameter, grad, state, lr):
    ...         state["total"] += grad
    ...         return parameter - lr * np.sign(state["total"])
    >>> model = {"w": np.ones(2)}
    >>> SignMomentum(lr=0.5).update(model, {"w": np.array([3.0, -3.0])})
    >>> model
    {'w': array([0.5, 1.5])}

    Settings are plain attributes. Changing one retraces a compiled step, except that `lr` is traced.
    """

    _holds_arrays = True

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        # Python would only say that `lr` is given twice.
        if args and "lr" in kwargs and parameter_names(cls.__init__)[1:2] == ["lr"]:
            _refuse_parameters(args[0])
        return super().__new__(cls)

    def __init__(self, lr: float | Schedule) -> None:
        made_here(self)
        self._store = Store()
        self._schedule: Schedule | None = None
        self.lr = lr

    def __repr__(self) -> str:
        settings = {"lr": self._schedule or self.lr, **self._attributes()}
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in settings.items())})"

    if not TYPE_CHECKING:  # which would accept any name

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # a property has failed, so let it say why
                return object.__getattribute__(self, name)
            raise missing_attribute(f"{type(self).__name__!r} object", name, OPTIMIZER_HINTS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate" and self._is_ours():  # MLX's and Keras's name, which nothing would read
            raise InvalidTypeError(f"{type(self).__name__} has no `learning_rate`. Assign to `lr`.", user_source())
        super().__setattr__(name, value)

    @property
    def lr(self) -> Any:
        """The rate of the next update. Assign a number, or a schedule: any function of `step`."""
        schedule = live(self)._schedule
        with allowing_promotion():
            rate = np.asarray(self._store.counters()["lr"] if schedule is None else converted(schedule)(self.step))
        if rate.shape or dtype_kind(rate.dtype) not in "fiu":
            message = f"a schedule must return one number, not {rate.dtype}{list(rate.shape)}"
            raise InvalidTypeError(message, user_source())
        return rate.astype(np.float64)[()] if active() else float(rate)

    @lr.setter
    def lr(self, lr: Any) -> None:
        _refuse_parameters(lr)
        if not callable(lr):
            self._store.counters()["lr"][...] = number("lr", lr, below=math.inf)
        live(self)._schedule = lr if callable(lr) else None

    @property
    def step(self) -> Any:
        """The number of updates so far."""
        return self._store.counters()["step"][()]

    @property
    def state(self) -> dict[str, Arrays]:
        """By dotted path, the arrays that are kept for each parameter that has been updated, and its own "step"."""
        return self._store.states()

    def initial_state(self, shape: tuple[int, ...]) -> Mapping[str, Any]:
        """What the state of a parameter of this shape starts as, by name. A number fills an array of that shape."""
        return {}

    def apply(self, parameter: Any, grad: Any, state: Arrays, lr: Any) -> Any:
        """The new value of one parameter. Write to the entries of `state`, or assign to them.

        `state["step"]` counts this parameter's updates, this one included. The other floats all have the
        parameter's dtype, or float32 in place of a half. `grad` is the caller's, and must not be written to.
        """
        raise InvalidTypeError(f"{type(self).__name__} has no `apply` method. Give it one.", user_source())

    def update(self, model: Any, grads: Any) -> None:
        """Take one step. `model` is a Module or any tree of arrays, and `grads` has gradients at the same paths.

        A parameter that is frozen, or has no gradient, is left alone.
        """
        optimizer, pairs, lr = live(self), pairs_of(model, grads), self.lr
        states = [optimizer._state_for(pair) for pair in pairs]  # all first, since one may not fit
        for pair, state in zip(pairs, states):
            optimizer._update_one(pair, state, lr)
        self._store.counters()["step"][...] += 1

    def _written(self, model: Any, grads: Any) -> list[Any]:
        """Every array that `update` would write, if `_is_ours`."""
        optimizer, pairs = live(self), pairs_of(model, grads)
        arrays = [array for pair in pairs for array in (pair.parameter, *optimizer._state_for(pair).values())]
        return [*arrays, self._store.counters()["step"]]

    def _is_ours(self) -> bool:
        """Whether no user's subclass takes part in an update. One could write anywhere."""
        return all(type(member).__module__.startswith("fusetrace.optim.") for member in self._members())

    def _state_for(self, pair: Pair) -> Arrays:
        shape = tuple(map(int, pair.parameter.shape))
        return self._store.state(pair.paths[0], shape, _working_dtype(pair.parameter), self.initial_state(shape))

    def _update_one(self, pair: Pair, state: Arrays, lr: Any) -> None:
        dtype, entries = _working_dtype(pair.parameter), dict(state)
        parameter, grad = (x.astype(dtype, copy=False) for x in (pair.parameter, pair.grad))
        entries["step"] = state["step"] + 1
        new = converted(self.apply)(parameter, grad, entries, np.asarray(lr).astype(dtype)[()])
        if new is None or entries.keys() != state.keys():
            duty = "return the parameter's new value, and keep to the entries that `initial_state` names"
            raise InvalidTypeError(f"{type(self).__name__}.apply must {duty}", user_source())
        # What was assigned may be the parameter or another entry, so all is read before any is written.
        assigned = [(state[name], x) for name, x in entries.items() if x is not state[name]]
        for array, value in [(array, np.copy(x)) for array, x in [*assigned, (pair.parameter, new)]]:
            array[...] = value

    def _attributes(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if not name.startswith("_")}

    def _members(self) -> list["Optimizer"]:
        """This optimizer, and once each, those that it holds."""
        held = flatten(vars(self), lambda x: isinstance(x, Optimizer))[0]
        inner = [member for x in held if isinstance(x, Optimizer) for member in x._members()]
        return list({id(member): member for member in [self, *inner]}.values())


def _working_dtype(parameter: Any) -> Any:
    """In float16, `eps` and most squared gradients would be 0."""
    return np.promote_types(parameter.dtype, np.float32)


def _refuse_parameters(lr: Any) -> None:
    if is_module(lr) or isinstance(lr, Mapping | list | Iterator):
        advice = "An optimizer takes no parameter list: pass the model to its `update`."
        raise InvalidTypeError(f"lr is a number or a function of the step. {advice}", user_source())
