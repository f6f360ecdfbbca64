"""Modules that put other modules together."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from fusetrace._parameters.paths import is_module
from fusetrace.ir.errors import InvalidIndexError, InvalidTypeError, MissingKeyError
from fusetrace.nn import _checks as checks
from fusetrace.nn._module import Module
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.sources import user_source

Block = Callable[..., Any]


def _block(user: Module, block: Any) -> Any:
    if isinstance(block, type) or not callable(block):
        advice = "Make an instance of the class." if isinstance(block, type) else "Unpack a list with `*`."
        message = f"{checks.name_of(user)} takes modules and functions, not {block!r}. {advice}"
        raise InvalidTypeError(message, user_source())
    return block


def _sum(user: Module, terms: list[Any]) -> Any:
    """Broadcasting would hide a branch of the wrong width, so the shapes must be the same."""
    first = checks.shaped(user, "a branch's result", terms[0], (...,))
    others = [checks.shaped(user, "results to add, all", term, first.shape) for term in terms[1:]]
    return functools.reduce(operator.add, others, first)


class _Blocks(Module):
    """Blocks in order, each an attribute, so that its name alone is its part of a path."""

    _names: tuple[str, ...] = ()

    def __init__(self, *blocks: Block | Mapping[str, Block]) -> None:
        if len(blocks) == 1 and isinstance(blocks[0], Mapping):
            for name, block in blocks[0].items():
                self._add(name, block)
        else:
            for position, unnamed in enumerate(blocks):
                self._add(str(position), unnamed)

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, self._name(key))

    def __setitem__(self, key: int | str, block: Block) -> None:
        setattr(self, self._name(key), _block(self, block))

    def append(self, module: Block) -> Self:
        """Add a block at the end, named by its position, or by the next number that is free."""
        self._add(next(name for name in map(str, itertools.count(len(self))) if name not in self._names), module)
        return self

    def _add(self, name: Any, block: Any) -> None:
        if not isinstance(name, str) or name[:1] in ("", "_") or "." in name or hasattr(self, name):
            rule = "a string with no dot or leading underscore, which is not already an attribute"
            raise checks.refuse(self, f"cannot name a block {name!r}. A name is {rule}.")
        setattr(self, name, _block(self, block))
        self._names = (*self._names, name)

    def _name(self, key: int | str) -> str:
        if isinstance(key, str):
            if key not in self._names:
                raise MissingKeyError(f"{checks.name_of(self)} has {list(self._names)}, and no {key!r}", user_source())
            return key
        if not -len(self) <= operator.index(key) < len(self):
            raise InvalidIndexError(f"{checks.name_of(self)} has {len(self)} blocks, and none at {key}", user_source())
        return self._names[key]


class Sequential(_Blocks):
    """Calls each block on the result of the one before. They are named "0", "1", ..., or by the keys of a dict.

    >>> from fusetrace import nn
    >>> net = Sequential(nn.Linear(3, 8), nn.ReLU()).append(nn.Linear(8, 1, bias=False))
    >>> len(net), net.parameter_paths()
    (3, ['0.bias', '0.weight', '2.weight'])

    A slice is a Sequential of the same blocks, under the same names.
    """

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            part = Sequential({name: getattr(self, name) for name in self._names[key]})
            part.training = self.training
            return part
        return super().__getitem__(key)

    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        """Further arguments, such as a mask, go to every block."""
        for block in self:
            input = converted(block)(input, *args, **kwargs)
        return input


class Repeat(Sequential):
    """A Sequential of `n` blocks, each made by its own call of `factory(*args, **kwargs)`.

    >>> from fusetrace import nn
    >>> Repeat(2, nn.Linear, 4, 4, bias=False).parameter_paths()
    ['0.weight', '1.weight']
    """

    def __init__(self, n: int, factory: Callable[..., Block], /, *args: Any, **kwargs: Any) -> None:
        if not callable(factory) or is_module(factory):
            advice = "Write Repeat(n, cls, *args) or Repeat(n, lambda: ...), so that each block has its own weights."
            raise InvalidTypeError(f"Repeat takes what makes a block, not a block. {advice}", user_source())
        super().__init__(*[factory(*args, **kwargs) for _ in range(checks.count(self, "n", n, least=0))])


class Parallel(_Blocks):
    """Calls each branch on the same input, and joins the results by "sum", or by "concat" along `dim` (by default -1).

    >>> Parallel(np.sin, np.cos, join="concat")(np.zeros(1))
    array([0., 1.])

    Branches are named as in a Sequential.
    """

    def __init__(self, *branches: Block | Mapping[str, Block], join: str = "sum", dim: int | None = None) -> None:
        self.join, self.dim = checks.choice(self, "join", join, ("sum", "concat")), dim
        if join == "sum" and dim is not None:
            raise checks.refuse(self, "takes `dim` only with join='concat'")
        super().__init__(*branches)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (results := [converted(branch)(*args, **kwargs) for branch in self]):
            raise checks.refuse(self, "has no branches to call")
        if self.join == "sum":
            return _sum(self, results)
        return np.concatenate(results, -1 if self.dim is None else self.dim)


class Residual(Module):
    """`x + body(x)`, or `shortcut(x) + body(x)`. Further arguments of a call go to the body.

    >>> Residual(np.square)(np.array([3.0]))
    array([12.])
    """

    def __init__(self, body: Block, shortcut: Block | None = None) -> None:
        self.body, self.shortcut = _block(self, body), None if shortcut is None else _block(self, shortcut)

    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        skipped = input if self.shortcut is None else converted(self.shortcut)(input)
        return _sum(self, [skipped, converted(self.body)(input, *args, **kwargs)])


class Lambda(Module):
    """A plain function as a module. Arrays that it captures are not parameters.

    >>> Lambda(lambda x: x.mean(-1))(np.ones((2, 3)))
    array([1., 1.])
    """

    def __init__(self, function: Block) -> None:
        self.function = _block(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return converted(self.function)(*args, **kwargs)
