"""`raise` and `assert` under a traced condition: the exception is made while tracing, and raised by the program.

    with formatting_at_run_time():
        error = AssertionError(f"step {t}")         its text is "step <traced i64[] #0>"
    raise_unless(ok, error)                         check(%ok, %t, raises=Recipe(AssertionError, Text("step ", ...)))

Each traced value that the exception shows or holds becomes details of the check. See `ir.exceptions`.
"""

import copyreg
import math
import re
from collections.abc import Mapping

import numpy as np

from fusetrace.ir.errors import Source, TracingError
from fusetrace.ir.exceptions import MOST_DETAILS, Recipe, Reported, Shown, Text, builtin_base, map_leaves, wide_dtype
from fusetrace.ir.graph import Constant, Operand
from fusetrace.ir.ops import checks, elementwise
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.types import INT64
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy.base import apply, cast, lift
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.numpy.members.conversions import has_value, value_to_show
from fusetrace.tracer.numpy.members.placeholders import Placeholder, placeholder_text, split_text
from fusetrace.tracer.numpy.members.placeholders import formatting_at_run_time as formatting_at_run_time
from fusetrace.tracer.python.numbers import truth
from fusetrace.tracer.refusals.log import forgive
from fusetrace.tracer.trace import active, current

_CONVERSION = re.compile(r"%(?:\((?P<key>[^)]*)\))?(?P<spec>[-+ #0]*\d*(?:\.\d*)?[hlL]?[a-zA-Z%])")


def raise_unless(ok: Tracer | bool, error: BaseException, source: Source | None = None) -> None:
    """Make the program raise an exception like `error`, from this line or from `source`, unless `ok` is true."""
    if ok is not True:
        guarded("assert", _record, (ok, error, source), {})


def _record(ok: Tracer | bool, error: BaseException, source: Source | None) -> None:
    trace, report, base = current(), _Report(), builtin_base(type(error))
    trace.source = source or trace.source
    condition = truth(lift(ok)).read()
    # The base's way to pickle gives all that its constructor took, such as the file name of an OSError.
    _, given, *state = tuple(base.__reduce__(error))
    attributes = {**(state[0] if state else {}), **_slots(error)}  # type: ignore[dict-item]
    if error.__suppress_context__:
        attributes["__cause__"] = error.__cause__
    args = tuple(map_leaves(report.described, x) for x in given)
    attributes = {name: map_leaves(report.described, x) for name, x in attributes.items()}
    message = ", ".join("?" if isinstance(x, Reported) else str(x) for x in args) or type(error).__name__
    params = CheckParams(
        error=base.__name__, message=message, raises=Recipe(type(error), args, attributes, trace.source)
    )
    trace.apply(checks.check, [condition, *(report.details or [Constant(0, INT64)])], params)


def _slots(error: BaseException) -> dict[str, object]:
    names: list[str] = copyreg._slotnames(type(error))  # type: ignore[attr-defined]
    return {name: getattr(error, name) for name in names if hasattr(error, name)}


class _Report:
    """Collects the details of one check."""

    def __init__(self) -> None:
        self.details: list[Operand] = []
        self._reported: dict[tuple[object, str], Reported] = {}

    def described(self, x: object) -> object:
        """What stands for `x` in a recipe. A value that cannot be reported stays a placeholder."""
        if isinstance(x, Tracer):
            return x.as_concrete().copy() if x.is_concrete else self._add(x) or f"<traced {x.array_type}>"
        if type(x) is not str:
            return x
        parts = tuple(part if isinstance(part, str) else self._shown(part) for part in split_text(x))
        return Text(parts) if any(isinstance(part, Shown) for part in parts) else "".join(map(str, parts))

    def _shown(self, placeholder: Placeholder) -> Shown | str:
        x, how, spec = placeholder
        if (reported := self._add(x)) is None:
            return f"<traced {x.array_type}>"
        shown = Shown(reported, how, spec)
        shown.text([0] * MOST_DETAILS)  # a spec that does not suit the type fails now
        return shown

    def _add(self, x: Tracer) -> Reported | None:
        """None if `x` is too large, or was made in a branch or a loop that has ended."""
        shape = tuple(n for n in x.array_type.shape if isinstance(n, int))
        reported = Reported(len(self.details), x.dtype, shape, x.form)
        if len(shape) < x.ndim:
            return None
        try:
            key = x.read().key, x.form
        except TracingError as error:
            forgive(error)
            return None
        if key not in self._reported and reported.end <= MOST_DETAILS:
            self._reported[key] = reported
            flat = cast(x, wide_dtype(x.dtype)).reshape(-1)
            for n in range(math.prod(shape)):
                parts = (flat[n].real, flat[n].imag) if x.dtype.kind == "c" else (flat[n],)
                self.details += [apply(elementwise.bitcast, part, dtype=INT64).read() for part in parts]
        return self._reported.get(key)


def interpolate(template: object, values: object) -> object:
    """`template % values`. Python would ask a traced value for its number, so here that gives a placeholder."""
    given = values.values() if type(values) is dict else values if type(values) is tuple else (values,)
    if type(template) is not str or "*" in template or not active() or not any(map(_lacks_value, given)):
        return template % values  # type: ignore[operator]
    positional = iter(given)

    def converted(match: re.Match[str]) -> str:
        if match["spec"] == "%":
            return "%"
        is_named = match["key"] is not None and isinstance(values, Mapping)
        x = values[match["key"]] if is_named else next(positional)  # type: ignore[index]
        spec = f"%{match['spec']}"
        if not _lacks_value(x):
            return spec % (x,)
        return placeholder_text(x, "%", spec) if (value := value_to_show(x)) is None else spec % (value,)

    # Python's own errors come first, as for the wrong number of values.
    template % map_leaves(lambda x: np.zeros((), x.dtype)[()] if _lacks_value(x) else x, values)  # type: ignore[attr-defined]
    return _CONVERSION.sub(converted, template)


def _lacks_value(x: object) -> bool:
    return isinstance(x, Tracer) and not has_value(x, is_discrete=False)
