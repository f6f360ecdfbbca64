"""A value whose very kind depends on the path that the program takes, such as None or an array.

    best = None
    for x in xs:
        if best is None or x < best:         `best` is OneOf(selector, [None, a number])
            best = x

Whatever is done with it is done with each alternative, in a branch on the selector. Where that raises, as `x < None`
does, the program raises if it gets there. One that is returned becomes the alternative that the selector names.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from fusetrace.tracer.array import Tracer
from fusetrace.tracer.bytecode.text_flow import only_shown
from fusetrace.tracer.numpy.dispatch import Overriding
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import MergeError
from fusetrace.tracer.trees.containers import KINDS, Registered

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = "lt le gt ge eq ne neg pos abs invert getitem setitem call"


class OneOf(Overriding):
    """`alternatives[selector]`, for a traced int64. Its attributes are theirs, so its own methods go by the class."""

    __slots__ = ("_alternatives", "_selector")
    __hash__ = None  # type: ignore[assignment]

    # `branches.select`, which is written with this class.
    select: ClassVar[Callable[[object, Callable[[], object], Callable[[], object]], object]]

    def __init__(self, selector: Tracer, alternatives: Sequence[object]) -> None:
        object.__setattr__(self, "_selector", selector)
        object.__setattr__(self, "_alternatives", tuple(alternatives))

    def call(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return for_each(self, lambda x: function(*replaced(args, self, x), **replaced(dict(kwargs), self, x)))

    def refuse(self, what: str) -> NoReturn:
        kinds = " or ".join("None" if x is None else f"a {x.__class__.__name__}" for x in alternatives_of(self))
        advice = "Give it one type on all paths, as by starting with 0.0 or np.inf in place of None."
        raise MergeError(
            f"a value that is {kinds}, by the path that is taken, does not allow {what}. {advice}", user_source()
        )

    def __getattribute__(self, name: str) -> object:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        return for_each(self, lambda x: getattr(x, name))

    def __setattr__(self, name: str, value: object) -> None:
        for_each(self, lambda x: setattr(x, name, value))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> object:
        return OneOf.call(self, getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, _: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
        return OneOf.call(self, function, args, kwargs)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        OneOf.refuse(self, "converting it to a plain array")

    def __bool__(self) -> NoReturn:
        OneOf.refuse(self, "a test in code that is not converted")

    def __iter__(self) -> NoReturn:
        OneOf.refuse(self, "iterating over it")

    def __index__(self) -> NoReturn:
        OneOf.refuse(self, "using it as a size or a Python index")

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return only_shown("<traced value of several types>", functools.partial(OneOf.refuse, self))


def _forwarding(name: str, is_reflected: bool = False) -> Callable[..., object]:
    function = getattr(operator, f"__{name}__")

    def method(self: OneOf, *args: object, **kwargs: object) -> object:
        return OneOf.call(self, function, (*args, self) if is_reflected else (self, *args), kwargs)

    return method


for _name in _OPERATORS.split():
    setattr(OneOf, f"__r{_name}__", _forwarding(_name, is_reflected=True))
for _name in (*_OPERATORS.split(), *[f"i{name}" for name in _OPERATORS.split()], *_OTHERS.split()):
    setattr(OneOf, f"__{_name}__", _forwarding(_name))


def selector_of(x: OneOf) -> Tracer:
    """The position of the alternative that `x` is."""
    selector: Tracer = object.__getattribute__(x, "_selector")
    return selector


def alternatives_of(x: object) -> tuple[object, ...]:
    """All that `x` may be, which for any other object is itself."""
    return tuple(object.__getattribute__(x, "_alternatives")) if type(x) is OneOf else (x,)


def for_each(x: OneOf, function: Callable[[Any], object], first: int = 0) -> object:
    """`function(x)`, for an `x` that is known to be none of its `first` alternatives."""
    alternative = alternatives_of(x)[first]
    if first == len(alternatives_of(x)) - 1:
        return function(alternative)
    return OneOf.select(
        selector_of(x) == first, lambda: function(alternative), lambda: for_each(x, function, first + 1)
    )


def replaced(tree: Any, old: object, new: object) -> Any:
    """Arguments in which `old` is `new`, within tuples, lists and dicts too. What does not hold it is not copied."""
    if tree is old:
        return new
    if type(tree) not in (tuple, list, dict):
        return tree
    items = list(tree.values() if type(tree) is dict else tree)
    changed = [replaced(item, old, new) for item in items]
    if all(map(operator.is_, items, changed)):
        return tree
    return dict(zip(tree, changed)) if type(tree) is dict else type(tree)(changed)


def _flattened(x: OneOf) -> tuple[Iterable[object], None]:
    return (selector_of(x), *alternatives_of(x)), None


def _unflattened(_: None, children: tuple[Any, ...]) -> object:
    selector, *alternatives = children
    if np.ndim(selector):
        OneOf.refuse(OneOf(selector, alternatives), "a batch of them")
    return OneOf(selector, alternatives) if isinstance(selector, Tracer) else alternatives[int(selector)]


KINDS[OneOf] = Registered(_flattened, _unflattened)
