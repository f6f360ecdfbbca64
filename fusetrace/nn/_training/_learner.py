"""A step that checks its gradients: in one call, or in two halves so that they can be accumulated and averaged."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusetrace import tree
from fusetrace._jit.jitted import jit
from fusetrace._jit.nans import NanCheck, arguments_of
from fusetrace._jit.tracing import checked_trace
from fusetrace._parameters.paths import parameters_of
from fusetrace.ir.errors import Error
from fusetrace.ir.types import Array, is_float
from fusetrace.nn._gradients import value_and_grad
from fusetrace.nn._module import Module
from fusetrace.nn._training._arguments import require, require_type
from fusetrace.nn._training._data import Batch
from fusetrace.nn._training._ranks import join
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.sources import recording_calls

if TYPE_CHECKING:
    from fusetrace.optim import Optimizer

Scores = dict[str, float]
Metrics = Mapping[str, Callable[..., Any]]


class Objective(NamedTuple):
    """What is trained, by what, and towards what."""

    model: Module
    optimizer: "Optimizer"
    loss: Callable[..., Any]
    clip_grad_norm: float | None

    def check(self) -> None:
        """Refuse arguments that are out of order or out of range."""
        from fusetrace.optim import Optimizer

        model, optimizer, loss, limit = self
        require_type(isinstance(model, Module), f"the model must be an nn.Module, not {model!r}")
        require_type(
            isinstance(optimizer, Optimizer), f"expected an optimizer, such as optim.Adam(), not {optimizer!r}"
        )
        require_type(callable(loss), f"the loss must be a function of the model and a batch, not {loss!r}")
        require(limit is None or limit > 0, f"clip_grad_norm must be positive or None, not {limit}")


def gradients_of(objective: Objective, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """What the loss returns, and its gradient."""
    model = objective.model
    require(model.trainable_parameters(), f"{type(model).__name__} has no parameter to train. Unfreeze some.")
    return value_and_grad(model, objective.loss)(model, *args, **kwargs)  # type: ignore[no-any-return]


def descend(objective: Objective, gradients: Any) -> None:
    """Clip the gradients, and update the weights."""
    from fusetrace import optim

    if objective.clip_grad_norm is not None:
        gradients, _ = optim.clip_grad_norm(gradients, objective.clip_grad_norm)
    converted(objective.optimizer.update)(objective.model, gradients)


def compiled(function: Callable[..., Any], loss: Callable[..., Any], compile: bool) -> Callable[..., Any]:
    """`function` as a wrapper of `loss`, so that `jit` searches the loss's package even if that is installed."""
    function.__wrapped__ = loss  # type: ignore[attr-defined]
    return jit(function) if compile else function


class Outcome(NamedTuple):
    """What one batch gave, over all ranks."""

    size: int
    scores: Scores
    is_finite: bool  # of the loss and the gradients


class _Share(NamedTuple):
    """What one rank's part of a batch gave."""

    size: int
    scores: Scores
    is_finite: bool
    buffers: dict[str, Array]  # those that changed


class Learner:
    """`accumulate` takes batches, and `apply` takes one step on the mean gradient of all their examples."""

    def __init__(self, objective: Objective, metrics: Metrics, compile: bool) -> None:
        self.model, self.ranks = objective.model, join()
        self._objective = objective
        self._mean: Any = None  # of this rank's gradients since the last step
        self._examples = 0  # behind that mean
        self._can_fuse = compile and self.ranks.size == 1 and objective.optimizer._is_ours()

        def measure(*args: Any, **kwargs: Any) -> Any:
            return _checked_gradients(objective, metrics, args, kwargs)

        def step(*args: Any, **kwargs: Any) -> Any:
            return _checked_step(objective, metrics, args, kwargs)

        def judge(*args: Any, **kwargs: Any) -> Any:
            measured = _measured(objective.model, metrics, args, kwargs)
            return _scores(converted(objective.loss)(objective.model, *args, **kwargs), measured)

        def update(gradients: Any) -> None:
            descend(objective, gradients)

        def blend(mean: Any, gradients: Any, weight: float) -> None:
            for old, new in zip(tree.leaves(mean), tree.leaves(gradients)):
                old += weight * (new - old)

        parts = (compiled(f, objective.loss, compile) for f in (measure, step, judge, update, blend))
        self.measure, self._step, self._judge, self._update, self._blend = parts

    def learn(self, batch: Batch, is_last: bool) -> Outcome:
        """Take in a batch, and if it is finite and the last of its group, update the weights."""
        if is_last and self._can_fuse and not self._examples:
            size = batch.size()
            scores, is_finite, before = self._step(*batch.args, **batch.kwargs)
            if not is_finite:
                self._put(before)
            return Outcome(size, _floats(scores), bool(is_finite))
        outcome = self.accumulate(batch)
        if is_last and outcome.is_finite:
            self.apply()
        return outcome

    def accumulate(self, batch: Batch) -> Outcome:
        """Take in the gradient of a batch. One that is not finite leaves the buffers as they were."""
        size, mine = self._split(batch)
        share, before = _Share(0, {}, True, {}), {}
        with self.ranks.drawing_apart(self.model):
            if size:
                scores, is_finite, gradients, before = self.measure(*mine.args, **mine.kwargs)
                self._add(gradients, size)
                share = _Share(size, _floats(scores), bool(is_finite), self._changed(before))
        shares = self.ranks.gather(f"training on {batch.size()} examples", share)
        outcome = _combined(shares)
        if buffers := _merged_buffers(shares) if outcome.is_finite else before:
            self._put(buffers)
        return outcome

    def apply(self) -> None:
        """Update the weights by what has been accumulated."""
        mine = self._mean if self._examples else tree.map(np.zeros_like, self.model.trainable_parameters())
        gradients = self.ranks.mean(mine, self._examples)
        self.discard()
        self._update(gradients)

    def discard(self) -> None:
        """Forget what has been accumulated."""
        self._mean, self._examples = None, 0

    def judge(self, batch: Batch) -> Outcome:
        """The scores of a batch, with no gradient."""
        size, mine = self._split(batch)
        with self.ranks.drawing_apart(self.model):
            scores = _floats(self._judge(*mine.args, **mine.kwargs)) if size else {}
        share = _Share(size, scores, bool(np.isfinite(scores.get("loss", 0))), {})
        return _combined(self.ranks.gather(f"evaluating {batch.size()} examples", share))

    def explain(self, batch: Batch, has_gradient: bool) -> str | None:
        """What made this rank's part of a batch not finite, if running it again on NumPy shows that."""
        objective, (size, mine) = self._objective, self._split(batch)

        def again(_model: Module, /, *args: object, **kwargs: object) -> object:  # as the loss has them, for its names
            if has_gradient:
                value, gradients = gradients_of(objective, args, kwargs)
                return _scores(value, {})["loss"], gradients
            return _scores(converted(objective.loss)(objective.model, *args, **kwargs), {})["loss"]

        if size:
            # It is only a hint, and must not hide the error that it belongs to.
            with contextlib.suppress(Error, MemoryError), recording_calls():
                function = compiled(again, objective.loss, compile=False)
                traced = checked_trace(function, (objective.model, *mine.args), mine.kwargs)
                return NanCheck(traced).explain(arguments_of(traced.graph, [leaf.obj for leaf in traced.leaves]))
        return None

    def _split(self, batch: Batch) -> tuple[int, Batch]:
        part = self.ranks.share(batch.size())
        return len(part), batch if self.ranks.size == 1 else batch.rows(part)

    def _add(self, gradients: Any, size: int) -> None:
        self._examples += size
        if self._mean is None:
            self._mean = tree.map(np.asarray, gradients)
            return
        is_alike = tree.paths(gradients) == tree.paths(self._mean)
        require(is_alike, "the trainable parameters changed during an accumulation. Freeze them between steps.")
        self._blend(self._mean, gradients, size / self._examples)

    def _changed(self, before: dict[str, Array]) -> dict[str, Array]:
        """The buffers that other ranks need to hear of."""
        now = _buffers(self.model) if self.ranks.size > 1 else {}
        return {path: x for path, x in now.items() if x.tobytes() != before[path].tobytes()}

    def _put(self, values: dict[str, Array]) -> None:
        for path, array in _buffers(self.model).items():
            if path in values and array.flags.writeable:
                array[...] = values[path]


def _checked_gradients(objective: Objective, metrics: Metrics, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """The scores, whether the loss and the gradients are finite, the gradients, and the buffers as they were."""
    before = {path: array.copy() for path, array in _buffers(objective.model).items()}
    measured = _measured(objective.model, metrics, args, kwargs)
    value, gradients = gradients_of(objective, args, kwargs)
    scores = _scores(value, measured)
    checks = [np.isfinite(x).all() for x in (scores["loss"], *tree.leaves(gradients))]
    return scores, functools.reduce(np.logical_and, checks), gradients, before


def _checked_step(objective: Objective, metrics: Metrics, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """A whole step: its scores, whether it was finite, and the buffers as they were. If not, it changes only those.

    Each array gets its new value or its old one in the update's own pass, where `cond` would copy them all.
    """
    scores, is_finite, gradients, before = _checked_gradients(objective, metrics, args, kwargs)
    olds = [(array, array.copy()) for array in objective.optimizer._written(objective.model, gradients)]
    descend(objective, gradients)
    for array, old in olds:
        array[...] = np.where(is_finite, array, old)
    return scores, is_finite, before


def _buffers(model: Module) -> dict[str, Array]:
    """The state that a forward pass may write."""
    return {
        p.path: p.array
        for p in parameters_of(model)
        if not is_float(p.array.dtype) or any(place.name in place.owner._buffers for place in p.places)
    }


def _measured(model: Module, metrics: Metrics, args: Any, kwargs: Any) -> dict[str, Any]:
    """The metrics, in eval mode, so that they move no batch statistics and draw no masks."""
    if not metrics:
        return {}
    with model.eval_mode():
        return {name: converted(metric)(model, *args, **kwargs) for name, metric in metrics.items()}


def _scores(value: Any, measured: dict[str, Any]) -> dict[str, Any]:
    """The loss, what came with it, and the metrics."""
    loss, *rest = value if isinstance(value, tuple | list) else (value,)
    is_named = len(rest) <= 1 and all(isinstance(x, Mapping) for x in rest)
    require_type(is_named, "the loss function must return a loss, or a loss and a dict of metrics")
    scores = {"loss": loss}
    for name, score in [*(rest[0].items() if rest else ()), *measured.items()]:
        require(name not in (*scores, "epoch"), f"the name {name!r} is taken, so give that metric another")
        scores[name] = score
    for name, score in scores.items():
        require(np.ndim(score) == 0, f"{name!r} must be one number for a batch, but has the shape {np.shape(score)}")
    return scores


def _floats(scores: dict[str, Any]) -> Scores:
    return {name: float(score) for name, score in scores.items()}


def _combined(shares: list[_Share]) -> Outcome:
    mean = Mean()
    for share in shares:
        mean.add(share.scores, share.size)
    return Outcome(sum(share.size for share in shares), mean.scores(), all(share.is_finite for share in shares))


def _merged_buffers(shares: list[_Share]) -> dict[str, Array]:
    """For floats, the weighted mean over the ranks that changed them. For others, the first such rank's."""
    merged = {}
    for path in {path for share in shares for path in share.buffers}:
        values, sizes = zip(*[(share.buffers[path], share.size) for share in shares if path in share.buffers])
        merged[path] = np.average(values, 0, sizes) if is_float(values[0].dtype) else values[0]
    return merged


class Mean:
    """The means of named scores, weighted by the examples behind each."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, scores: Scores, size: int) -> None:
        """Count scores that are means over `size` examples."""
        for name, score in scores.items():
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + score * size, count + size

    def scores(self) -> Scores:
        """The means so far."""
        return {name: total / count for name, (total, count) in self._sums.items()}
