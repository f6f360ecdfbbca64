"""Makes a traced value show the attributes of the type that it stands for, and no others.

Our own code treats a traced Python float as an array with no axes, so it has a `shape`. Code that tells its arguments
apart with `hasattr` must not see that.
"""

import inspect
import itertools
import sys
from types import FrameType

import numpy as np

from fusetrace.ir.errors import MissingAttributeError, TracingError
from fusetrace.tracer.array import ON_NEW_STAND_IN, STAND_IN_CLASSES, Tracer, in_form
from fusetrace.tracer.bytecode.callees import asks_by_name, running_callee
from fusetrace.tracer.bytecode.instructions import ATTRIBUTE_LOADS, bytecode_of, running
from fusetrace.tracer.interface import MEMBERS, member_user
from fusetrace.tracer.numpy.creation import stand_in
from fusetrace.tracer.numpy.dispatch import RULES, call
from fusetrace.tracer.numpy.members.methods import method_of
from fusetrace.tracer.numpy.releases import REMOVED_MEMBERS
from fusetrace.tracer.refusals.advice import ARRAY_HINTS, CALLBACK, missing_attribute
from fusetrace.tracer.refusals.libraries import steps_from
from fusetrace.tracer.sources import is_machinery, user_source
from fusetrace.tracer.trace import active, current
from fusetrace.tracer.trees.containers import is_users

# Our own methods of `Tracer` that are hidden, since other libraries' objects have such names too. Hiding a member
# slows every use of it, so the rest stay visible.
_INTERNAL = ("read", "write", "value", "layout")
# Libraries ask for these by name, and without them would take a traced number's value.
_PROTOCOLS = ("__array", "__copy__", "__deepcopy__")
_NEVER_WITHHELD = ("__getattr__", "__slots__", "__module__", "__annotations__", "__annotate__")
_SAME_FOR_EVERY_SCALAR = ("denominator", "strides", "base", "flags")


class _Withheld:
    """A member that the real type lacks. Our code, and the C code behind operators, still find it."""

    def __init__(self, name: str, member: object) -> None:
        self.name, self.member = name, member
        self.bind = getattr(member, "__get__", None)

    def __get__(self, instance: Tracer | None, owner: type | None = None) -> object:
        frame = sys._getframe(1)
        if instance is not None and not is_machinery(frame) and self._is_hidden_from(frame):
            raise AttributeError(self.name)  # `_other_attribute` is tried next, and words the error
        return self.bind(instance, owner) if self.bind else self.member

    def _is_hidden_from(self, frame: FrameType) -> bool:
        """Whether code that is neither ours nor NumPy's must get an `AttributeError`."""
        if self.name.startswith(_PROTOCOLS) and not is_users(frame.f_globals.get("__name__")):
            return False
        if self.name.startswith("__"):
            return asks_by_name(frame, self.name)
        return not _takes_for_an_array(frame)


def _takes_for_an_array(frame: FrameType) -> bool:
    """Whether a transform's function reads an attribute outside any `try`, where hiding it could only be an error.

    Rules and loop bodies get Python numbers from us, and are often written for arrays, as in `ft.Spec(x.shape, ...)`.
    """
    trace, (bytecode, index) = active(), running(frame)
    if trace is None or trace.parent is None or bytecode.instructions[index].name not in ATTRIBUTE_LOADS:
        return False
    callers = itertools.takewhile(lambda step: not is_machinery(step.frame), steps_from(frame))
    return not any(bytecode_of(step.frame.f_code).has_handlers for step in callers)


def _has(real_type: type, name: str) -> bool:
    """Whether instances have an attribute. `hasattr` of the type would also find those of its metaclass."""
    return name not in REMOVED_MEMBERS and any(name in vars(base) for base in real_type.__mro__)


def _other_attribute(x: Tracer, name: str) -> object:
    """`__getattr__`: an attribute that has no traced version, or that is withheld."""
    real_type, frame = x.__class__, member_user()
    # NumPy and other libraries try for memory, as through `__array_interface__`, before they call `__array__`.
    is_probe = name.startswith("_") and not (is_users(frame.f_globals.get("__name__")) and asks_by_name(frame, name))
    if is_probe or not _has(real_type, name):
        owner = f"{real_type.__name__!r} object"
        if x.form == "python" and not name.startswith("_") and hasattr(np.generic, name):
            advice = "It is a Python number: np.asarray makes an array of it."
            raise MissingAttributeError(f"{owner} has no attribute {name!r}. {advice}", user_source())
        raise missing_attribute(owner, name, ARRAY_HINTS)
    if callable(getattr(real_type, name)):
        return method_of(name, lambda: None).__get__(x)
    if name == "numerator":
        return x
    if x.form != "array" and name in _SAME_FOR_EVERY_SCALAR:
        return getattr(in_form(np.zeros((), x.dtype), x.form), name)
    if x.is_concrete:
        return getattr(x.lend(), name)
    if running_callee(frame).function is hasattr:
        return None  # the real array has it, and its value is not needed
    advice = f"Code that needs it can be called through {CALLBACK}."
    raise TracingError(f"a traced array has no memory, and so no `{name}`. {advice}", user_source())


def _set_shape(x: Tracer, shape: object) -> None:
    """`x.shape = shape`, which changes this array object and none of its views."""
    trace = current()
    # A body's changes to Python objects happen once, whichever branch is taken and however many steps run.
    if trace.parent and (x.storage.trace is not trace or trace.is_input(x)):
        message = "inside a transform, a loop or a branch, `shape` can be set only on an array that was made there"
        raise TracingError(f"{message}. Write `x = x.reshape(...)`.", user_source())
    view = call(np.reshape, RULES[np.reshape], (x, shape), {})
    if view.storage is not x.storage:
        if x.layout() is None:
            message = "whether this array can take another shape in place depends on a layout that is not known"
            raise TracingError(f"{message}. Write `x = x.reshape(...)`.", user_source())
        message = "Incompatible shape for in-place modification. Use `.reshape()` to make a copy."
        raise MissingAttributeError(message, user_source())
    trace.findings.depends_on_layout |= x.storage.layout_matters
    trace.findings.reshaped[id(x)] = x
    x.become(view)


def _refuse_dtype(x: Tracer, dtype: object) -> None:
    raise TracingError("a traced array's `dtype` cannot be set. Write `x = x.view(dtype)`.", user_source())


def withhold_extras() -> None:
    """Hide, on the class that stands in for each real type, the members that the real type lacks."""
    for cls in STAND_IN_CLASSES:
        _withhold_extras_of(cls)
    ON_NEW_STAND_IN.append(_withhold_extras_of)


def _withhold_extras_of(cls: type[Tracer]) -> None:
    real_type = vars(cls)["real_type"]
    public = [n for n in dir(cls.__base__) if n in _INTERNAL or n.startswith("__") or _has(np.ndarray, n)]
    withheld = [name for name in public if not _has(real_type, name) and name not in _NEVER_WITHHELD]
    members = {name: _Withheld(name, inspect.getattr_static(cls.__base__, name)) for name in withheld}
    construct = stand_in(real_type) if issubclass(real_type, np.ndarray | np.generic) else real_type
    for name, member in {**members, "withheld": withheld, "construct": construct}.items():
        setattr(cls, name, member)


MEMBERS |= {"__getattr__": _other_attribute, "set shape": _set_shape, "set dtype": _refuse_dtype}
