"""The arrays of an optimizer, most of which are first needed in the middle of a trace."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusetrace._parameters.state import lasting, live
from fusetrace.ir.errors import InvalidValueError, TracingError
from fusetrace.ir.types import is_float
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.capture.call_trace import CallTrace
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Storage, active

Arrays = dict[str, Any]


class Store:
    """A dict of arrays for each parameter, and one of counters.

    A compiled function may not add entries to what it captures. So the capture walk does not look in here, and
    a trace captures each dict when it comes to need it. Compiled steps hold on to those dicts, which is why none is
    ever replaced. One whose step is 0 counts as absent, so a trace that is never run leaves nothing to be seen.
    """

    def __init__(self) -> None:
        self._home = active()  # a store that a trace makes starts afresh in each call
        self._counters = {"step": self._array((), np.int64, 0), "lr": self._array((), np.float64, 0)}
        self._states: dict[str, Arrays] = {}
        self._initial: dict[str, Arrays] = {}  # what each state starts from

    def counters(self) -> Arrays:
        """The number of updates so far, and the rate if it is constant."""
        return self._reach(self._counters)

    def states(self) -> dict[str, Arrays]:
        """By path, the state of each parameter that has been updated."""
        if (trace := active()) and isinstance(trace.root, CallTrace) and self._home is None:
            guards = trace.root.guards  # nothing else would notice a parameter that gets its state later
            guards.test(guards.root(self._states, "an optimizer"), "keys", tuple(self._states), "has more state")
        return {path: dict(self._reach(x)) for path, x in self._states.items() if trace or x.get("step")}

    def state(self, path: str, shape: tuple[int, ...], dtype: Any, initial: Mapping[str, Any]) -> Arrays:
        """The state of one parameter, with all that `initial` names, and with its floats in `dtype`."""
        state = self._states.setdefault(path, {})
        is_new = self._home is None and not state.get("step")
        fills = self._initial[path] = {name: _concrete(fill) for name, fill in initial.items()} | {"step": 0}
        for name in state.keys() - fills.keys() if is_new else ():
            del state[name]
        for name, fill in fills.items():
            if name == "step":
                own_shape, own_dtype = (), np.dtype(np.int64)
            elif isinstance(fill, np.ndarray):
                own_shape, own_dtype = fill.shape, dtype if is_float(fill.dtype) else fill.dtype
            else:
                own_shape, own_dtype = shape, dtype  # type: ignore[assignment]
            if name not in state or is_new:
                _put(state, name, self._array(own_shape, own_dtype, fill))
            elif state[name].shape != own_shape:
                raise InvalidValueError(
                    f"the optimizer's {name} for {path!r} has the shape {state[name].shape}, not {own_shape}. "
                    "State goes by path, so give each model an optimizer of its own.",
                    user_source(),
                )
            elif state[name].dtype != own_dtype:
                state[name] = state[name].astype(own_dtype)
        return self._reach(state)

    def restore(self, states: Mapping[str, Arrays]) -> None:
        """Take over what `states()` gave, in place, so that compiled steps stay valid."""
        for path in dict.fromkeys([*self._states, *states]):
            state, saved = self._states.setdefault(path, {}), states.get(path, {})
            initial = self._initial.get(path, {"step": 0})
            for name in state.keys() - saved.keys():
                if name in initial:
                    state[name][...] = initial[name]
                else:
                    del state[name]
            for name, array in saved.items():
                _put(state, name, np.array(array))

    def _array(self, shape: Any, dtype: Any, fill: Any) -> Any:
        """An array that lasts as long as the store, even if the body of a loop is what asks for it."""
        if self._home is None:
            return lasting(shape, dtype, fill)
        return Tracer(Storage(self._home, array := np.full(tuple(map(int, shape)), fill, dtype), array.strides))

    def _reach(self, arrays: Arrays) -> Arrays:
        if self._home is None:
            return live(arrays)
        if not self._home.is_open:
            message = "this optimizer was made inside a traced function, and cannot outlive it. Make it outside."
            raise TracingError(message, user_source())
        return arrays


def _concrete(fill: Any) -> Any:
    if not isinstance(fill, Tracer):
        return fill
    value = fill.value("an optimizer's initial state").copy()
    return value if fill.form == "array" else value[()]


def _put(state: Arrays, name: str, array: Any) -> None:
    """Keep the array that is there if it fits, since a trace may have captured it."""
    if name in state and (state[name].shape, state[name].dtype) == (array.shape, array.dtype):
        state[name][...] = array
    else:
        state[name] = array
