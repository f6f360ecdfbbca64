"""Which arguments of a call are differentiated, and the tree that their derivatives come back in.

argnums=0                       dx
argnums=(0, 1)                  (dx, dy)
argnames="y"                    (None, {"y": dy})
argnums=0, argnames=["y"]       (dx, {"y": dy})
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import cast

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.tracer.capture.call_trace import name_of
from fusetrace.tracer.function import parameter_names
from fusetrace.tracer.sources import user_source

Argnums = int | Sequence[int]
Key = int | str  # of an argument: its position, or its keyword


class Variables:
    """The choice, for a call of `fun` with `count` positional arguments and these `keywords`."""

    def __init__(
        self,
        fun: Callable[..., object],
        count: int,
        keywords: Collection[str],
        argnums: Argnums | None,
        argnames: Sequence[str],
    ) -> None:
        if argnums is None:
            argnums = () if argnames else 0
        self.is_single = not isinstance(argnums, tuple | list | range)
        numbers = [operator.index(n) for n in cast(Sequence[int], [argnums] if self.is_single else argnums)]
        if not all(-count <= n < count for n in numbers):
            message = f"argnums={argnums}, but {name_of(fun)} is called with {count} positional arguments"
            advice = "Pass what is differentiated by position, counted from 0, or give grad its name in argnames."
            raise InvalidTypeError(f"{message}. {advice}", user_source())
        self.positions = [n % count for n in numbers]
        known: dict[str, Key] = {name: n for n, name in enumerate(parameter_names(fun)[:count])} if argnames else {}
        known |= {name: name for name in keywords}
        if missing := [name for name in argnames if name not in known]:
            message = f"argnames has {missing[0]!r}, but {name_of(fun)} is called with no such argument"
            raise InvalidTypeError(f"{message}. Pass it, even if it has a default.", user_source())
        self.named = {name: known[name] for name in argnames}
        if len({*self.positions, *self.named.values()}) < len(numbers) + len(argnames):
            choice = f"argnums={argnums}" + (f" with argnames={list(argnames)}" if argnames else "")
            raise InvalidValueError(f"{choice} names an argument twice", user_source())

    def take(self, arguments: Mapping[Key, object]) -> object:
        """The tree of the chosen `arguments`."""
        positional = tuple(arguments[n] for n in self.positions)
        first = positional[0] if self.is_single else positional
        if not self.named:
            return first
        return first if positional else None, {name: arguments[key] for name, key in self.named.items()}

    def places(self, tree: object) -> dict[Key, object]:
        """The inverse of `take`."""
        first, named = cast(tuple[object, Mapping[str, object]], tree) if self.named else (tree, {})
        positional = [first] if self.is_single else cast(Sequence[object], first or ())
        return {**dict(zip(self.positions, positional)), **{key: named[name] for name, key in self.named.items()}}
