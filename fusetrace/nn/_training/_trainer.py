"""The public face of the training loop, which checks its arguments."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from fusetrace.ir.errors import InvalidTypeError
from fusetrace.nn._module import File, Module
from fusetrace.nn._training._arguments import count, require, require_type
from fusetrace.nn._training._checkpoints import Checkpoints, find, restore
from fusetrace.nn._training._data import Data, check_data
from fusetrace.nn._training._fit import Fit, evaluate
from fusetrace.nn._training._hooks import FitState, hooks_by_event
from fusetrace.nn._training._learner import Learner, Metrics, Objective
from fusetrace.nn._training._monitor import VALIDATION, Monitor
from fusetrace.tracer.sources import user_source

if TYPE_CHECKING:
    from fusetrace.optim import Optimizer


class Trainer:
    """Trains a model on `loss(model, *batch)`, which returns a mean over the batch, or that and a dict of metrics.

    >>> from fusetrace import nn, optim
    >>> model = nn.Module()
    >>> model.w = np.zeros(1)
    >>> trainer = Trainer(model, optim.SGD(lr=0.25), lambda model, y: ((model.w - y) ** 2).mean())
    >>> trainer.fit([np.array([4.0])], epochs=2, progress=False)
    [{'loss': 16.0, 'epoch': 1}, {'loss': 4.0, 'epoch': 2}]

    `metrics` names more functions like `loss`, which run in eval mode. Each step takes `accumulate` batches.
    Under `mpiexec`, every rank passes the same batches and works on its share of each.
    """

    def __init__(
        self,
        model: Module,
        optimizer: "Optimizer",
        loss: Callable[..., Any],
        clip_grad_norm: float | None = None,
        compile: bool = True,
        *,
        metrics: Metrics | None = None,
        accumulate: int = 1,
    ) -> None:
        self._objective = Objective(model, optimizer, loss, clip_grad_norm)
        self._objective.check()
        is_named = metrics is None or (isinstance(metrics, Mapping) and all(map(callable, metrics.values())))
        require_type(is_named, f"metrics must be a dict of functions of the model and a batch, not {metrics!r}")
        self._accumulate = count("accumulate", accumulate)
        self._learner = Learner(self._objective, dict(metrics or {}), compile)

    @property
    def model(self) -> Module:
        """What is trained."""
        return self._objective.model

    @property
    def optimizer(self) -> "Optimizer":
        """What updates the model."""
        return self._objective.optimizer

    @property
    def rank(self) -> int:
        """This process's number under `mpiexec`, and otherwise 0."""
        return self._learner.ranks.rank

    @property
    def world_size(self) -> int:
        """How many processes train together."""
        return self._learner.ranks.size

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        *,
        validation: Data | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        checkpoint_dir: File | None = None,
        keep_last: int = 0,
        metadata: Mapping[str, Any] | None = None,
        resume_from: File | bool | None = None,
        hooks: Any = (),
        progress: bool | None = None,
    ) -> list[dict[str, float]]:
        """Train until `epochs` are complete, and return a dict of mean scores for each.

        `data` and `validation` are iterables of batches, or functions that make one and may take the epoch.
        Training stops early after `patience` epochs in which `monitor` has not improved by more than `min_delta`.
        `checkpoint_dir` gets the latest, the best and the `keep_last` newest checkpoints, with JSON `metadata`.
        `resume_from` is a checkpoint, its folder, or True for the latest in `checkpoint_dir` if there is one.
        `hooks` names functions of a `FitState`. The progress bar shows on a terminal, unless `progress` decides.
        """
        epochs, events = count("epochs", epochs, 0), hooks_by_event(hooks)
        watcher = Monitor(monitor or ("loss" if validation is None else "val_loss"), mode, patience, min_delta)
        check_data("data", data)
        if validation is None:
            require(not watcher.name.startswith(VALIDATION), f"to monitor {monitor!r}, pass validation data")
        else:
            check_data("validation", validation)
        checkpoints = _checkpoints(checkpoint_dir, keep_last, metadata, resume_from)
        state = self._start(checkpoints, resume_from)
        fit = Fit(self._learner, state, data, validation, self._accumulate, watcher, checkpoints, events, progress)
        # A model in training mode may have parts that were put in eval mode on purpose.
        with contextlib.nullcontext() if self.model.training else self.model.train_mode():
            try:
                fit.run(epochs)
            finally:
                self._learner.discard()
        return state.history

    def evaluate(self, data: Data) -> dict[str, float]:
        """The loss and the metrics in eval mode, as means over the examples of `data`."""
        check_data("data", data)
        self._learner.ranks.follow_first(self.model)
        return evaluate(self._learner, data, 1, "")

    def _start(self, checkpoints: Checkpoints | None, resume_from: File | bool | None) -> FitState:
        state, ranks = FitState(self), self._learner.ranks
        path = ranks.gather("looking for a checkpoint", find(resume_from, checkpoints))[0]
        if checkpoints and ranks.rank == 0:
            checkpoints.prepare(path)
        if path:
            restore(path, state)
        if checkpoints and ranks.rank == 0:
            checkpoints.prune(state.epoch)  # in case a kill came between saving and pruning
        ranks.follow_first(self.model)
        return state


def _checkpoints(
    folder: File | None, keep_last: int, metadata: Mapping[str, Any] | None, resume_from: object
) -> Checkpoints | None:
    if folder is None:
        for name, is_given in {
            "keep_last": keep_last,
            "metadata": metadata,
            "resume_from": resume_from is True,
        }.items():
            require(not is_given, f"this {name} needs a checkpoint_dir")
        return None
    metadata = dict(metadata or {})
    require(not {"epoch", "step"} & metadata.keys(), "the trainer writes 'epoch' and 'step' in the metadata itself")
    try:
        json.dumps(metadata, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"metadata must be JSON: {error}", user_source()) from error
    return Checkpoints(folder, count("keep_last", keep_last, 0), metadata)
