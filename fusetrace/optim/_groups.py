"""Different optimizers for different parameters of one model."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fusetrace._parameters.paths import Matcher, Model, parameters_of, predicate
from fusetrace._parameters.state import live
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.optim._optimizer import Optimizer
from fusetrace.optim._pairs import pairs_of
from fusetrace.optim._store import Arrays
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.sources import user_source

Group = tuple[Matcher | None, Optimizer]


class MultiOptimizer(Optimizer):
    """One optimizer from `(matcher, optimizer)` pairs. The first match wins, and the last group takes the rest.

    >>> from fusetrace import optim
    >>> optimizer = MultiOptimizer(("bias", optim.SGD(lr=1.0)), (None, optim.SGD(lr=0.5)))
    >>> model = {"weight": np.ones(1), "bias": np.ones(1)}
    >>> optimizer.update(model, {"weight": np.ones(1), "bias": np.ones(1)})
    >>> model
    {'weight': array([0.5]), 'bias': array([0.])}

    `optimizers` holds those of the groups, in order.
    """

    def __init__(self, *groups: Group) -> None:
        if not groups or not all(map(_is_group, groups)):
            raise InvalidTypeError(f"expected one or more (matcher, optimizer) pairs, not {groups!r}", user_source())
        if any(matcher is None for matcher, _ in groups[:-1]):
            raise InvalidValueError("the matcher None takes every parameter, so it must come last", user_source())
        self.optimizers: tuple[Optimizer, ...] = ()  # so that the base class sets no group's rate
        super().__init__(0.0)
        self.optimizers = tuple(optimizer for _, optimizer in groups)
        self._matchers = tuple(_checked(matcher) for matcher, _ in groups)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, zip(self._matchers, self.optimizers)))})"

    @property
    def lr(self) -> Any:
        """The rate of the first group. Assigning sets that of every group."""
        return live(self).optimizers[0].lr

    @lr.setter
    def lr(self, lr: Any) -> None:
        for optimizer in live(self).optimizers:
            optimizer.lr = lr

    @property
    def state(self) -> dict[str, Arrays]:
        """The state of all groups."""
        return {path: state for optimizer in live(self).optimizers for path, state in optimizer.state.items()}

    def update(self, model: Any, grads: Any) -> None:
        """Take one step of each group's optimizer, on its own parameters."""
        for optimizer, *share in self._shares(model, grads):
            converted(optimizer.update)(*share)
        self._store.counters()["step"][...] += 1

    def _written(self, model: Any, grads: Any) -> list[Any]:
        arrays = [array for optimizer, *share in self._shares(model, grads) for array in optimizer._written(*share)]
        return [*arrays, self._store.counters()["step"]]

    def _shares(self, model: Any, grads: Any) -> Iterator[tuple[Optimizer, Arrays, Arrays]]:
        """Each optimizer once, with its parameters and their gradients."""
        groups, pairs = live(self), pairs_of(model, grads)
        owners = [groups._owner(pair.paths) for pair in pairs]
        for optimizer in {id(x): x for x in groups.optimizers}.values():
            share = {pair.paths[0]: pair for pair, owner in zip(pairs, owners) if owner is optimizer}
            yield optimizer, {at: x.parameter for at, x in share.items()}, {at: x.grad for at, x in share.items()}

    def _owner(self, paths: list[str]) -> Optimizer:
        return self.optimizers[self._group_of(paths)]

    def _group_of(self, paths: list[str]) -> int:
        """The first that matches, or else -1."""
        return next((n for n, matcher in enumerate(self._matchers) if any(map(predicate(matcher), paths))), -1)


def from_groups(model: Model, groups: Sequence[Group]) -> MultiOptimizer:
    """A `MultiOptimizer` whose matchers are checked against `model`."""
    optimizer = MultiOptimizer(*groups)
    for matcher in optimizer._matchers:
        if matcher and isinstance(matcher, str | tuple):
            model._matching(matcher, strict=True)
    if rest := [p.path for p in parameters_of(model) if p.is_trainable and optimizer._group_of(p.paths) < 0]:
        taken = f"the last group also takes what no group matches, such as {rest[0]!r}"
        warnings.warn(f"{taken}. Give it the matcher None to say so, or freeze the rest.", stacklevel=3)
    return optimizer


def _is_group(group: Any) -> bool:
    return isinstance(group, tuple | list) and len(group) == 2 and isinstance(group[1], Optimizer)


def _checked(matcher: Matcher | None) -> Matcher | None:
    """The matcher, in a form that can be used again and again."""
    matcher = tuple(matcher) if isinstance(matcher, Iterable) and not isinstance(matcher, str) else matcher
    predicate(matcher)
    return matcher
