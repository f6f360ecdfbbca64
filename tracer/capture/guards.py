"""The conditions that a trace rests on, as a table that the runtime runs before each call.

Registers 0 and 1 hold the call's arguments and keywords. Each further row either steps from a register to another
object, or tests a register. For `f(x, {"n": 3})`, some of the rows are:

    ("length", 0, 2)        there are two arguments
    ("item", 0, 1)          register 5 = the second of them
    ("lookup", 5, "n")      register 10 = its entry "n"
    ("equal", 10, 3)        which is still 3
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, cast

from fusetrace.tracer.trees.statics import static_key

_PASSING = ("object", 0, None)  # a row that tests nothing
_BETWEEN_REGISTERS = ("same", "differs", "matches")  # the kinds whose argument is a register too


class Place(NamedTuple):
    """An object, the register that holds it when the guards run, and how the user would name it."""

    obj: Any
    register: int
    path: str


class Guards:
    """A table for the runtime's guard machine, whose row `n` fills register `n`.

    It also keeps what each register holds in this call, and what it means if a row fails in another.
    """

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs = args, kwargs
        self.rows: list[tuple[str, int, object]] = [("", 0, None)] * 2
        self.objects: list[object] = [args, kwargs]
        self.reasons = ["", ""]

    def root(self, obj: object, path: str) -> Place:
        """Start from an object that is the same in every call."""
        return self.step(Place(None, 0, ""), "object", obj, obj, path)

    def is_root(self, place: Place) -> bool:
        """Whether `place` is where a chain of steps starts."""
        return place.register < 2 or self.rows[place.register][0] == "object"

    def step(self, source: Place, kind: str, argument: object, result: object, path: str | None = None) -> Place:
        """Go from `source` to `result`, which is what a row of this kind gives in this call."""
        self.test(source, kind, argument, "changed")
        self.objects[-1] = result
        return Place(result, len(self.rows) - 1, source.path if path is None else path)

    def apply(self, source: Place, function: Callable[..., object]) -> Place:
        """Go from `source` to a function of it."""
        return self.step(source, "apply", function, function(source.obj))

    def test(self, source: Place, kind: str, argument: object, failure: str) -> None:
        """Require something of `source`. After its path, `failure` tells the user why the function is traced again."""
        self.rows.append((kind, source.register, argument))
        self.objects.append(None)
        self.reasons.append(f"{source.path} {failure}")

    def fail(self, source: Place, failure: str) -> None:
        """Let no later call pass, as no object differs from itself."""
        self.test(source, "differs", source.register, failure)

    def same_type(self, source: Place) -> None:
        """Require the type that `source` has now."""
        self.test(source, "type", type(source.obj), f"is no longer of type {type(source.obj).__name__}")

    def same_value(self, source: Place, failure: str) -> None:
        """Require the type and bits that `source` has now."""
        place = source if type(source.obj) in (int, float, str, bytes) else self.apply(source, static_key)
        self.test(place, "equal", place.obj, failure)

    def is_dropped(self, rows: Iterable[int]) -> bool:
        """Whether `drop` has been given these rows."""
        return all(self.rows[n] is _PASSING for n in rows)

    def drop(self, rows: Iterable[int]) -> None:
        """Make some rows, which no others read, always pass."""
        for n in rows:
            self.rows[n] = _PASSING

    def forget(self, rows: Collection[int], needed: Iterable[int]) -> None:
        """Drop `rows` and all that go on from them, but for the ways to `needed` registers and to those compared.

        A root that nothing goes on from is dropped too.
        """
        kept = {0, 1}
        for n in (*needed, *[argument for kind, _, argument in self.rows if kind in _BETWEEN_REGISTERS]):
            while isinstance(n, int) and n not in kept:
                kept.add(n)
                n = self.rows[n][1]
        gone = set(rows) - kept
        for n in range(min(gone, default=len(self.rows)), len(self.rows)):
            if self.rows[n][1] in gone:
                gone.add(n)
        self.drop(gone)
        sources = kept.union(source for _, source, _ in self.rows)
        self.drop(n for n, (kind, _, _) in enumerate(self.rows) if kind == "object" and n not in sources)

    def compact(self) -> dict[int, int]:
        """Take out the rows that were dropped. Returns the new register of each other."""
        moved = {old: new for new, old in enumerate(n for n, row in enumerate(self.rows) if row is not _PASSING)}
        self.objects, self.reasons = [self.objects[n] for n in moved], [self.reasons[n] for n in moved]
        self.rows = [
            (kind, moved[source], moved[cast(int, argument)] if kind in _BETWEEN_REGISTERS else argument)
            for kind, source, argument in map(self.rows.__getitem__, moved)
        ]
        return moved
