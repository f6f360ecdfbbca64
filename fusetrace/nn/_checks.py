"""What layers and losses ask of their options and inputs."""

from collections.abc import Collection
from types import EllipsisType
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, counterpart
from fusetrace.ir.types import dtype_kind
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.numpy import base
from fusetrace.tracer.numpy.dispatch import guarded
from fusetrace.tracer.sizes import same_size
from fusetrace.tracer.sources import user_source

# Sizes, in which a string names any one size, and `...` stands for any number of axes.
Pattern = tuple[int | str | EllipsisType, ...]


def name_of(user: object) -> str:
    """What to call a layer in a message. A function gives its own name."""
    return user if isinstance(user, str) else type(user).__name__


def refuse(user: object, complaint: str) -> InvalidValueError:
    """The error for the user's line."""
    return InvalidValueError(f"{name_of(user)} {complaint}", user_source())


def count(user: object, name: str, value: Any, least: int = 1) -> int:
    """An option that is a size."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise refuse(user, f"needs an int from {least} up as {name}, not {value!r}")
    return int(value)


def fraction(user: object, name: str, value: float) -> float:
    """An option that is a probability."""
    if not 0 <= value <= 1:
        raise refuse(user, f"needs {name} from 0 to 1, not {value!r}")
    return float(value)


def choice(user: object, name: str, value: str, choices: Collection[str]) -> str:
    """An option that is one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise refuse(user, f"takes {' or '.join(map(repr, choices))} as {name}, not {value!r}")
    return value


def shaped(user: object, name: str, x: Any, *patterns: Pattern) -> Any:
    """`x` as an array, which must fit one of the patterns."""
    if isinstance(x, tuple) and any(isinstance(part, np.ndarray) for part in x):
        advice = "Attention and recurrent layers return a pair: pass on its first part."
        raise InvalidTypeError(f"{name_of(user)} takes an array as {name}, not a tuple. {advice}", user_source())
    x = np.asarray(x)
    if not any(_fits(x.shape, pattern) for pattern in patterns):
        raise refuse(user, f"takes {name} of shape {' or '.join(map(_shown, patterns))}, not {_shown(x.shape)}")
    return x


def _fits(shape: tuple[int, ...], pattern: Pattern) -> bool:
    spare = len(shape) - len(pattern) + 1
    sizes = [size for part in pattern for size in (["any"] * spare if part is ... else [part])]
    return len(sizes) == len(shape) and all(
        isinstance(size, str) or same_size(base.size_argument(size), base.size_argument(own))
        for size, own in zip(sizes, shape)
    )


def _shown(pattern: Pattern) -> str:
    return f"({', '.join('...' if size is ... else str(size) for size in pattern)}{',' * (len(pattern) == 1)})"


def of_kind(user: object, name: str, x: Any, kinds: str, described: str) -> Any:
    """`x`, whose dtype must be of one of NumPy's `kinds`."""
    if dtype_kind(x.dtype) not in kinds:
        message = f"{name_of(user)} takes {described} as {name}, not {x.dtype}. Convert with `astype`."
        raise InvalidTypeError(message, user_source())
    return x


def require(user: object, ok: Any, error: type[Exception], complaint: str, detail: Any = 0) -> None:
    """Raise unless the scalar `ok` holds, which compiled code learns as it runs. `{}` stands for the int `detail`."""
    message = f"{name_of(user)} {complaint}"
    if isinstance(ok, Tracer):
        guarded(name_of(user), base.check, (ok, error, message, detail), {})
    elif not ok:
        raise counterpart(error)(message.replace("{}", str(detail)), user_source())


def positions(user: object, name: str, ids: Any, size: int) -> None:
    """Refuse int64 `ids` outside `range(size)`. Unlike an index of NumPy's, a negative one does not wrap around."""
    is_outside, lowest = (ids < 0) | (ids >= size), -(2**63)
    culprit = np.where(is_outside, ids, lowest).max(initial=lowest)
    limit = "their number" if isinstance(size, Tracer) else size  # to print a varying size would fix it
    require(user, ~is_outside.any(), IndexError, f"got {{}}, but {name} are from 0 to below {limit}", culprit)
