"""A load that happens completely or not at all."""

import difflib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.types import Array, is_bfloat16
from fusetrace.nn._module import overflows
from fusetrace.tracer.sources import user_source

_MOST_HINTS = 8  # each compares one name with all the others


class Loading:
    """Gathers the changes to make, and all the reasons not to."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.faults: list[str] = []
        self.changes: list[Callable[[], object]] = []

    def differs(self, fault: str) -> None:
        """Note something that only a strict load minds."""
        if self.strict:
            self.faults.append(fault)

    def fill(self, kind: str, targets: Sequence[tuple[Sequence[str], Array]], saved: Mapping[str, Array]) -> None:
        """Plan to copy into each target what is `saved` under any of its names."""
        missing = [names[0] for names, _ in targets if saved.keys().isdisjoint(names)]
        for name in missing:
            self.differs(f"the file has no {kind} {name!r}")
        for n, name in enumerate(sorted(saved.keys() - {name for names, _ in targets for name in names})):
            close = difflib.get_close_matches(name, missing, 1) if self.strict and n < _MOST_HINTS else []
            self.differs(f"the file has an unexpected {kind} {name!r}" + "".join(f" (is it {x!r}?)" for x in close))
        for names, target in targets:
            self._fill_one(target, {name: saved[name] for name in names if name in saved})

    def finish(self, path: Path, into: object) -> None:
        """Make the changes, or if anything does not fit, none."""
        if self.faults:
            heading = f"cannot load {path} into {type(into).__name__}, so nothing was changed:"
            raise InvalidValueError("\n- ".join([heading, *self.faults]), user_source())
        for change in self.changes:
            change()

    def _fill_one(self, target: Array, saved: Mapping[str, Array]) -> None:
        values = {}
        for name, array in saved.items():
            if isinstance(value := _converted(array, target), str):
                self.faults.append(f"{name!r} {value}")
            else:
                values[name] = value
        if len(values) > 1 and len({value.tobytes() for value in values.values()}) > 1:
            self.faults.append(f"{' and '.join(map(repr, values))} are tied, but differ in the file")
        elif values:
            self.changes.append(functools.partial(operator.setitem, target, ..., values.popitem()[1]))


def _converted(array: Array, target: Array) -> Array | str:
    """`array` in the dtype of `target`, or why it does not fit."""
    if array.shape != target.shape:
        return f"has the shape {target.shape}, but {array.shape} in the file"
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        return "is read-only"
    if array.dtype == target.dtype:
        return array
    given, wanted = (np.dtype(np.float32) if is_bfloat16(x.dtype) else x.dtype for x in (array, target))
    if given.kind not in "biufc" or not np.can_cast(given, wanted, "same_kind"):
        return f"is {target.dtype}, but {array.dtype} in the file"
    if overflows(array := array.astype(given, copy=False), target.dtype):
        return f"is {target.dtype}, which is too small for its values in the file"
    return array.astype(target.dtype, copy=False)
