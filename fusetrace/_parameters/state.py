"""How models and optimizers keep arrays that outlive a trace."""

from typing import Any, TypeVar

import numpy as np

from fusetrace.runtime.cuda.arrays import DeviceView, to_device
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.capture.call_trace import CallTrace, captured
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.structure import flatten

T = TypeVar("T")


def live(obj: T) -> T:
    """`obj`, but inside a trace, its stand-in, whose arrays are hidden arguments however the trace came by it."""
    trace = active()
    if trace is None:
        return obj
    root = trace.root
    assert isinstance(root, CallTrace)
    if id(obj) in root.captures.reached:
        return captured(obj)
    if id(obj) in root.own or any(isinstance(leaf, Tracer) for leaf in flatten(obj)[0]):
        return made_here(obj)
    return captured(obj)


def made_here(obj: T) -> T:
    """Note that the current trace, if there is one, made `obj`, which is therefore not to be captured."""
    if (trace := active()) and isinstance(trace.root, CallTrace):
        trace.root.own[id(obj)] = obj
    return obj


def lasting(shape: Any, dtype: Any, fill: float = 0) -> Any:
    """A plain array even inside a trace, for state that is first needed there. Reach it through `live`.

    It is on the GPU if the trace works on arrays that are there.
    """
    array, root = np.full(tuple(map(int, shape)), fill, dtype), (trace := active()) and trace.root
    on_gpu = isinstance(root, CallTrace) and any(isinstance(x.place.obj, DeviceView) for x in root.inputs.all)
    return to_device(array) if on_gpu else array
