"""Where batches come from, and how one becomes the arguments of a loss."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fusetrace import random, tree
from fusetrace.nn._training._arguments import count, require, require_type

Data = Iterable[Any] | Callable[..., Iterable[Any]]


class Batch(NamedTuple):
    """What the loss gets after the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, item: Any) -> Self:
        """A mapping gives keywords, a tuple or list gives positional arguments, and anything else is one."""
        if isinstance(item, Mapping):
            return cls((), dict(item))
        return cls(tuple(item) if isinstance(item, tuple | list) else (item,), {})

    def lengths(self) -> list[int]:
        """The length of each array that has one."""
        return [int(leaf.shape[0]) for leaf in tree.leaves(self) if _has_rows(leaf)]

    def size(self) -> int:
        """The examples in it, going by its first array. With none, it counts as one."""
        size = next(iter(self.lengths()), 1)
        require(size, "a batch has no examples")
        return size

    def rows(self, part: range) -> Self:
        """Some of its examples."""
        lengths = self.lengths()
        advice = "Let the loss capture any array that does not have a row for each example."
        require(len(set(lengths)) <= 1, f"cannot share out a batch of arrays with the lengths {lengths}. {advice}")
        return tree.map(lambda x: x[part.start : part.stop] if _has_rows(x) else x, self)  # type: ignore[no-any-return]


def _has_rows(leaf: Any) -> bool:
    return bool(getattr(leaf, "shape", ()))


class Batches:
    """What `batches` returns."""

    def __init__(self, arrays: Any, starts: range, length: int, seed: int | None) -> None:
        self._arrays, self._starts, self._length, self._seed = arrays, starts, length, seed
        self._epochs = itertools.count(1)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Any]:
        return self(next(self._epochs))

    def __call__(self, epoch: int) -> Iterator[Any]:
        """The batches of one epoch."""
        order = np.arange(self._length)
        if self._seed is not None:  # by our own generator, whose bits no release changes
            order = np.argsort(random.default_rng([self._seed, epoch]).random(self._length), kind="stable")
        for start in self._starts:
            rows = order[start : start + self._starts.step]
            yield tree.map(lambda x, rows=rows: x[rows], self._arrays)


def batches(
    *arrays: Any, batch_size: int, shuffle: bool = True, seed: int = 0, drop_last: bool = False, **named: Any
) -> Batches:
    """Cut arrays of one length into batches: tuples, or dicts if the arrays are given by keyword.

    >>> list(batches(np.arange(3), np.arange(3) * 10, batch_size=2, shuffle=False))
    [(array([0, 1]), array([ 0, 10])), (array([2]), array([20]))]

    The order depends only on `seed` and the epoch, so a resumed run repeats it. Each `for` loop over the result
    is the next epoch, from 1, and calling it with a number gives that epoch.
    """
    require_type(bool(arrays) != bool(named), "batches takes arrays, either all by position or all by keyword")
    columns = [np.asarray(x) for x in arrays or named.values()]
    shapes = [x.shape for x in columns]
    require(all(shapes) and len({s[0] for s in shapes}) == 1, f"arrays of the shapes {shapes} have no common length")
    length, batch_size, seed = shapes[0][0], count("batch_size", batch_size), count("seed", seed, 0)
    starts = range(0, length - batch_size + 1 if drop_last else length, batch_size)
    require(starts, f"{length} examples give no batch of {batch_size}")
    return Batches(dict(zip(named, columns)) if named else tuple(columns), starts, length, seed if shuffle else None)


def check_data(name: str, data: Any) -> None:
    """Refuse what is not a source of batches, and what can be iterated but is surely meant as one batch."""
    is_source = callable(data) or isinstance(data, Iterable) or hasattr(data, "__getitem__")
    require_type(
        is_source and not isinstance(data, np.ndarray | Mapping | str),
        f"{name} must be an iterable of batches or a function that makes one, not a {type(data).__name__}. "
        "To cut arrays into batches, use nn.batches.",
    )
    require_type(
        not (isinstance(data, tuple) and data and all(map(_has_rows, data))),
        f"{name} is a tuple of arrays, which looks like one batch. Put it in a list, or use nn.batches.",
    )


def epoch_of(data: Any, epoch: int) -> tuple[Iterable[Any], int | None]:
    """The batches of an epoch, and their number if it is known."""
    if callable(data) and not isinstance(data, Batches):
        data = _call(data, epoch)
        check_data("the result of a function that makes data", data)
    try:
        total = len(data)
    except TypeError:
        total = None
    return data(epoch) if isinstance(data, Batches) else data, total


def _call(function: Callable[..., Any], epoch: int) -> Any:
    """Give `function` the epoch, if it has a parameter of that name or needs an argument."""
    parameters = inspect.signature(function).parameters
    if "epoch" in parameters and parameters["epoch"].kind is not inspect.Parameter.POSITIONAL_ONLY:
        return function(epoch=epoch)
    needs_one = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
    return function(epoch) if needs_one else function()
