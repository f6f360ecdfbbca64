"""Describes an exception of the user's, so that a failed check can make a new one from the values that it reports.

A check reports int64 words, its *details*. For `raise Diverged(f"step {t}", error)`, with an int and a float:

    Recipe(kind=Diverged, args=(Text("step ", Shown(Reported(0, i64, ...), ...)), Reported(1, f64, ...)))

A recipe holds ordinary objects, with `Reported` and `Text` in place of what is only known when the program runs.
"""

import builtins
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fusetrace.ir.errors import Source
from fusetrace.ir.types import COMPLEX128, FLOAT64, INT64, DType, dtype_kind

MOST_DETAILS = 15  # the words that a program's frame has for them


def wide_dtype(dtype: DType) -> DType:
    """The dtype, of one or two words, in which a value is reported. Converting to it and back keeps the value."""
    return {"f": FLOAT64, "c": COMPLEX128}.get(dtype_kind(dtype), INT64)


@dataclass(frozen=True)
class Reported:
    """An array, a NumPy scalar or a Python number, according to its `form`, in the details from `first` on."""

    first: int
    dtype: DType
    shape: tuple[int, ...]
    form: str

    @property
    def end(self) -> int:
        """The position after its last word."""
        return self.first + math.prod(self.shape) * wide_dtype(self.dtype).itemsize // INT64.itemsize

    def value(self, details: Sequence[int]) -> object:
        """The object that Python would have had."""
        wide = np.array(details[self.first : self.end], INT64).view(wide_dtype(self.dtype))
        array = wide.astype(self.dtype).reshape(self.shape)
        return array if self.form == "array" else array.item() if self.form == "python" else array[()]


@dataclass(frozen=True)
class Shown:
    """The text of a value. `how` is "str", "repr", "format" or "%", and the last two take a `spec`."""

    reported: Reported
    how: str
    spec: str

    def text(self, details: Sequence[int]) -> str:
        """The text that Python would have made."""
        value = self.reported.value(details)
        if self.how == "%":
            return self.spec % (value,)
        return format(value, self.spec) if self.how == "format" else repr(value) if self.how == "repr" else str(value)


@dataclass(frozen=True)
class Text:
    """A string, of which some parts show reported values."""

    parts: tuple[str | Shown, ...]

    def __str__(self) -> str:
        """The string, with `?` for each value."""
        return "".join(part if isinstance(part, str) else "?" for part in self.parts)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make an exception. `args` are those of its built-in base, and `attributes` are set afterwards."""

    kind: type[BaseException]
    args: tuple[object, ...]
    attributes: Mapping[str, object] = field(default_factory=dict)
    source: Source | None = None

    @property
    def details(self) -> int:
        """The number of words that it reads."""
        ends = [0]

        def note(leaf: object) -> None:
            for part in leaf.parts if isinstance(leaf, Text) else [leaf]:
                if isinstance(reported := part.reported if isinstance(part, Shown) else part, Reported):
                    ends.append(reported.end)

        map_leaves(note, (self.args, dict(self.attributes)))
        return max(ends)

    def make(self, details: Sequence[int], source: Source | None) -> BaseException:
        """A new exception. The user's `__init__` is not run again: it ran while tracing, and its effects are here."""

        def filled(leaf: object) -> object:
            if isinstance(leaf, Text):
                return "".join(part if isinstance(part, str) else part.text(details) for part in leaf.parts)
            return leaf.value(details) if isinstance(leaf, Reported) else leaf

        base, args = builtin_base(self.kind), [map_leaves(filled, x) for x in self.args]
        error = base.__new__(self.kind, *args)
        base.__init__(error, *args)
        for name, x in self.attributes.items():
            object.__setattr__(error, name, map_leaves(filled, x))  # which a frozen dataclass allows too
        if source := source or self.source:
            vars(error).setdefault("__notes__", []).append(f"Raised by compiled code, from:\n{source.excerpt()}")
        return error

    def __repr__(self) -> str:
        return f"<{self.kind.__name__}>"


def builtin_base(kind: type[BaseException]) -> type[BaseException]:
    """The nearest of Python's own exception classes that `kind` is or inherits from."""
    bases: list[type[BaseException]] = [x for x in kind.__mro__ if issubclass(x, BaseException)]
    return next(x for x in bases if x in vars(builtins).values())


def builtin_named(name: str) -> type[Exception]:
    """The built-in exception class with this name, or the nearest base of it that takes just a message."""
    kind = getattr(builtins, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(kind, BaseExceptionGroup):
        return Exception
    return UnicodeError if issubclass(kind, UnicodeError) else kind


def map_leaves(change: Callable[[object], object], x: object) -> object:
    """A copy of the plain tuples, lists and dicts of `x`, with `change` applied to all else."""
    if type(x) is tuple or type(x) is list:
        return type(x)(map_leaves(change, item) for item in x)
    if type(x) is dict:
        return {key: map_leaves(change, item) for key, item in x.items()}
    return change(x)
