"""The recipes of exceptions, as a file holds them.

A file names no code and holds no objects. So an exception keeps its built-in base class, the name of its own, and those
of its arguments that are text, numbers or reported values. Any other argument becomes its `repr`.
"""

import re
from collections.abc import Callable

from fusetrace.ir.exceptions import MOST_DETAILS, Recipe, Reported, Shown, Text, builtin_base, builtin_named
from fusetrace.ir.files.fields import expect, integer, items, typed
from fusetrace.ir.types import DType, dtype_name

_FORMS = ("array", "scalar", "python")
_HUGE_WIDTH = re.compile(r"\d{5}")


def encode_recipe(recipe: Recipe) -> list[object]:
    """`[base class, class, arguments]`."""
    return [builtin_base(recipe.kind).__name__, recipe.kind.__name__, list(map(_encode, recipe.args))]


def _encode(x: object) -> object:
    if isinstance(x, Reported):
        return ["value", x.first, dtype_name(x.dtype), list(x.shape), _FORMS.index(x.form)]
    if isinstance(x, Shown):
        return [_encode(x.reported), x.how, x.spec]
    if isinstance(x, Text):
        return ["text", *map(_encode, x.parts)]
    if type(x) is float:  # JSON has no infinity
        return ["float", x.hex()]
    return x if x is None or type(x) in (bool, int, str) else repr(x)


def decode_recipe(stored: object, read_dtype: Callable[[object], DType]) -> Recipe:
    """The inverse of `encode_recipe`. A class of the user's becomes an empty subclass of its base."""

    def reported(_: object, first: object, dtype: object, shape: object, form: object) -> Reported:
        sizes = tuple(integer(n, 0, MOST_DETAILS) for n in items(shape, MOST_DETAILS))
        return Reported(integer(first, 0, MOST_DETAILS), read_dtype(dtype), sizes, _FORMS[integer(form, 0, 2)])

    def shown(value: object, how: object, spec: object) -> Shown:
        expect(not _HUGE_WIDTH.search(typed(spec, str)) and len(str(spec)) < 32, "a message has an absurd format")
        return Shown(reported(*items(value)), typed(how, str), str(spec))

    def argument(x: object) -> object:
        match x:
            case ["text", *parts]:
                return Text(tuple(part if isinstance(part, str) else shown(*items(part)) for part in parts))
            case ["float", digits]:
                return float.fromhex(typed(digits, str))
            case list():
                return reported(*x)
        return x

    base_name, name, args = items(stored)
    base = builtin_named(typed(base_name, str))
    kind = base if name == base.__name__ else type(typed(name, str), (base,), {"__module__": "builtins"})
    recipe = Recipe(kind, tuple(map(argument, items(args))))
    recipe.make([0] * MOST_DETAILS, None)  # so that what does not fit together fails now
    return recipe
