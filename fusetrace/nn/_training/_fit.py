"""The loop over epochs and batches."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetrace._parameters.paths import parameters_of
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.nn._training._arguments import require
from fusetrace.nn._training._checkpoints import Checkpoints
from fusetrace.nn._training._data import Batch, Data, epoch_of
from fusetrace.nn._training._hooks import FitState, Hooks
from fusetrace.nn._training._learner import Learner, Mean, Outcome, Scores
from fusetrace.nn._training._monitor import VALIDATION, Monitor
from fusetrace.tracer.sources import user_source


@dataclass
class Fit:
    """One call of `Trainer.fit`. Every rank runs it, and all come to the same decisions."""

    learner: Learner
    state: FitState
    data: Data
    validation: Data | None
    accumulate: int
    monitor: Monitor
    checkpoints: Checkpoints | None
    hooks: Hooks
    progress: bool | None

    def run(self, epochs: int) -> None:
        """Train until `epochs` are complete, or there is cause to stop."""
        state = self.state
        state.best = self.monitor.best(state.history)
        self._call("before_fit")
        while state.epoch < epochs and not state.stop and not self.monitor.is_out_of_patience(state.history):
            state.epoch, state.batch, state.scores = state.epoch + 1, 0, {}
            self._call("before_epoch")
            self._epoch(epochs)
            self._call("after_epoch")
            self._record()
        self._call("after_fit")

    def _epoch(self, epochs: int) -> None:
        from tqdm.auto import tqdm

        state, mean = self.state, Mean()
        items, total = epoch_of(self.data, state.epoch)
        is_shown = False if self.learner.ranks.rank else self.progress
        is_hidden = None if is_shown is None else not is_shown  # with None, tqdm looks for a terminal
        with tqdm(desc=f"epoch {state.epoch}/{epochs}", total=total, unit="batch", disable=is_hidden) as bar:
            for state.batch, item in enumerate(items, 1):
                outcome = self._batch(item)
                mean.add(outcome.scores, outcome.size)
                bar.set_postfix(mean.scores(), refresh=False)
                bar.update()
                if state.stop:
                    break
            _finish(self.learner, state.batch, f"epoch {state.epoch}, batch 1")
            if state.batch % self.accumulate:
                self.learner.apply()
                state.step += 1
            state.scores = mean.scores()
            self._validate()
            bar.set_postfix(state.scores, refresh=False)

    def _batch(self, item: Any) -> Outcome:
        state, place = self.state, f"epoch {self.state.epoch}, batch {self.state.batch}"
        state.scores = {}
        self._call("before_batch")
        is_last = state.batch % self.accumulate == 0
        with _noting(place):
            outcome = self.learner.learn(batch := Batch.of(item), is_last)
        advice = "This batch has not changed the model. Look for NaN in the data, or lower the learning rate."
        if not outcome.is_finite:
            raise _not_finite(outcome, place, advice, self.learner.explain(batch, has_gradient=True))
        if state.batch == 1 and not (self.hooks["after_validation"] or self.hooks["after_epoch"]):  # which add scores
            prefixes = ("",) if self.validation is None else ("", VALIDATION)
            self.monitor.check([prefix + name for prefix in prefixes for name in outcome.scores], place)
        state.step += is_last
        state.scores = dict(outcome.scores)
        self._call("after_batch")
        return outcome

    def _validate(self) -> None:
        if self.validation is not None:
            self._call("before_validation")
            scores = evaluate(self.learner, self.validation, self.state.epoch, f"epoch {self.state.epoch}, validation ")
            self.state.scores |= {VALIDATION + name: score for name, score in scores.items()}
            self._call("after_validation")

    def _record(self) -> None:
        state, ranks = self.state, self.learner.ranks
        scores = ranks.gather("ending an epoch", {name: _number(name, x) for name, x in state.scores.items()})[0]
        state.history.append(scores | {"epoch": state.epoch})
        state.best = self.monitor.best(state.history)
        if self.checkpoints and ranks.rank == 0:
            self._require_finite_weights()
            self.checkpoints.save(state)
        ranks.gather("saving", None)  # so that any rank may now read the files
        self.monitor.check(scores, f"the end of epoch {state.epoch}")

    def _require_finite_weights(self) -> None:
        """An update can overflow though its gradient is finite, and no later batch has looked at the last one."""
        for p in parameters_of(self.learner.model):
            message = f"{p.path!r} is not finite after epoch {self.state.epoch}, batch {self.state.batch}"
            is_sound = not p.is_trainable or np.isfinite(p.array).all()
            require(is_sound, f"{message}, so the last checkpoint is kept. Lower the learning rate.")

    def _call(self, event: str) -> None:
        for hook in self.hooks[event]:
            hook(self.state)
        self.state.stop = any(self.learner.ranks.gather(f"at {event}", bool(self.state.stop)))


def evaluate(learner: Learner, data: Data, epoch: int, prefix: str) -> Scores:
    """The mean scores of `data` in eval mode. `prefix` begins the place that an error names."""
    mean, number = Mean(), 0
    with learner.model.eval_mode():
        for number, item in enumerate(epoch_of(data, epoch)[0], 1):
            with _noting(place := f"{prefix}batch {number}"):
                outcome = learner.judge(batch := Batch.of(item))
            if not outcome.is_finite:
                advice = "Look for NaN in the data and in the weights."
                raise _not_finite(outcome, place, advice, learner.explain(batch, has_gradient=False))
            mean.add(outcome.scores, outcome.size)
    _finish(learner, number, f"{prefix}batch 1")
    return mean.scores()


def _number(name: str, score: Any) -> float:
    try:
        return float(score)
    except (TypeError, ValueError):
        message = f"a hook set the score {name!r} to {score!r}, but a score is one number"
        raise InvalidTypeError(message, user_source()) from None


def _finish(learner: Learner, batches: int, first: str) -> None:
    learner.ranks.gather(f"at the end of its data, after {batches} batches", None)
    advice = "An iterator serves only once, so pass a list, nn.batches, or a function that makes one for each epoch."
    require(batches, f"the data is empty or exhausted at {first}. {advice}")


def _not_finite(outcome: Outcome, place: str, advice: str, origin: str | None) -> InvalidValueError:
    loss = outcome.scores["loss"]
    cause = "the gradient is not finite" if np.isfinite(loss) else f"the loss is {loss}"
    if origin:
        return InvalidValueError(f"{cause} at {place}, and that batch has not changed the model. {origin}")
    return InvalidValueError(f"{cause} at {place}. {advice}", user_source())


@contextlib.contextmanager
def _noting(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened at {place}.")
        raise
