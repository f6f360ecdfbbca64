"""What the user's code finds in `x.shape` for a size that varies."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusetrace.ir.errors import DivisionError
from fusetrace.ir.sizes import Size, bounds_of
from fusetrace.tracer.array import VaryingSize, as_number
from fusetrace.tracer.dispatch import implements
from fusetrace.tracer.numpy import reductions
from fusetrace.tracer.numpy.operators import OPERATORS
from fusetrace.tracer.sizes import example_of, same_size, solver_of
from fusetrace.tracer.sources import user_source


def _size_of(x: object) -> Size | None:
    if isinstance(x, VaryingSize):
        return x.count
    return int(x) if type(x) in (int, bool, np.int64) else None  # type: ignore[call-overload]


def _floor_divide(a: Size, b: Size) -> Size:
    if not b:
        raise DivisionError("integer division by zero", user_source())
    return a // b if b > 0 else -a // -b


def _power(a: Size, b: Size) -> Any:
    return math.prod([a] * b) if isinstance(b, int) and 0 <= b <= 4 else None


def _decided(compare: Callable[[Size, Size], bool]) -> Callable[[Size, Size], bool]:
    """Python needs an answer. It becomes a condition of the trace, and there is none without an example."""

    def decide(a: Size, b: Size) -> bool:
        gap, solver = a - b, solver_of(a - b)
        if solver and example_of(gap) is None:
            low, high = (int(np.sign(bound)) for bound in bounds_of(gap))
            answers = {compare(sign, 0) for sign in range(low, high + 1)}
            return answers.pop() if len(answers) == 1 else compare(solver.reveal(gap), 0)
        return compare(a, b)

    return decide


def _equal(a: Size, b: Size) -> bool:
    return same_size(a, b) if example_of(a - b) == 0 else not (a > b or a < b)


_ARITHMETIC: dict[str, Callable[[Size, Size], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": _floor_divide,
    "mod": lambda a, b: a - b * _floor_divide(a, b) if b < 1 else a % b,
    "pow": _power,
}
_COMPARISONS: dict[str, Callable[[Size, Size], bool]] = {
    "eq": _equal,
    "ne": lambda a, b: not _equal(a, b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def _method(name: str, function: Callable[[Size, Size], Any], reflected: bool = False) -> Callable[..., Any]:
    """With another size or an int, the result is a size. With anything else, this is a traced number."""

    def method(self: VaryingSize, other: Any) -> Any:
        size = _size_of(other)
        result = None if size is None else function(*((size, self.count) if reflected else (self.count, size)))
        if result is None:
            return OPERATORS[name](self, other)
        is_strong = isinstance(self, np.generic) or isinstance(other, np.generic)
        return result if type(result) is bool else as_number(result, "scalar" if is_strong else "python")

    return method


for _name, _function in _ARITHMETIC.items():
    setattr(VaryingSize, f"__{_name}__", _method(f"__{_name}__", _function))
    setattr(VaryingSize, f"__r{_name}__", _method(f"__r{_name}__", _function, reflected=True))
for _name, _function in _COMPARISONS.items():
    setattr(VaryingSize, f"__{_name}__", _method(f"__{_name}__", _decided(_function)))
for _name, _member in {
    "__neg__": lambda n: n * -1,
    "__bool__": lambda n: n != 0,
    "__divmod__": lambda n, other: (n // other, n % other),
}.items():
    setattr(VaryingSize, _name, _member)


@implements(np.prod)
def _product(a: Any, *args: Any, **kwargs: Any) -> Any:
    """The product of a shape is still a size."""
    sizes = [_size_of(x) for x in a] if type(a) in (tuple, list) and not (args or kwargs) else [None]
    return reductions.prod(a, *args, **kwargs) if None in sizes else as_number(math.prod(sizes), "scalar")
