"""A learning rate that follows a metric, and not the step."""

import math
from collections.abc import Mapping, Sequence

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, TracingError
from fusetrace.optim._checks import number
from fusetrace.optim._groups import MultiOptimizer
from fusetrace.optim._optimizer import Optimizer
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active

_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class ReduceLROnPlateau:
    """Multiplies an optimizer's `lr` by `factor` once a metric has not improved for more than `patience` steps.

    >>> from fusetrace import optim
    >>> optimizer = optim.SGD(lr=1.0)
    >>> scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    >>> for loss in (3.0, 2.0, 2.0, 2.0):
    ...     scheduler.step(loss)
    >>> optimizer.lr
    0.5

    A compiled step follows without a new trace. For a `MultiOptimizer`, `min_lr` may have an entry for each group.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InvalidTypeError(f"ReduceLROnPlateau takes an optimizer first, not {optimizer!r}", user_source())
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            message = f"mode is 'min' or 'max', and threshold_mode 'rel' or 'abs', not {mode!r} and {threshold_mode!r}"
            raise InvalidValueError(message, user_source())
        self.optimizer, self.mode, self.threshold_mode = optimizer, mode, threshold_mode
        self.factor, self.threshold = number("factor", factor, below=1), number("threshold", threshold)
        self.patience, self.cooldown = number("patience", patience), number("cooldown", cooldown)
        self.eps = number("eps", eps)
        groups = self._groups()
        floors = min_lr if isinstance(min_lr, Sequence) else [min_lr] * len(groups)
        self.min_lrs = [number("min_lr", floor) for floor in floors]
        if len(self.min_lrs) != len(groups):
            raise InvalidValueError(f"min_lr needs {len(groups)} entries, one for each group", user_source())
        self.best = self._worst
        self.num_bad_epochs = self.last_epoch = 0
        self.cooldown_counter: float = 0

    def step(self, metrics: float) -> None:
        """Take note of the metric after an epoch, and lower the rate if it is time."""
        if active():
            raise TracingError("call a scheduler's step between compiled steps, and not inside one", user_source())
        value, self.last_epoch = float(metrics), self.last_epoch + 1
        if self._is_better(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            rates = [(group, group.lr) for group in self._groups()]  # all first, since two groups may share one
            for (group, old), least in zip(rates, self.min_lrs):
                if old - (new := max(old * self.factor, least)) > self.eps:
                    group.lr = new
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def get_last_lr(self) -> list[float]:
        """The rate of each group."""
        return [group.lr for group in self._groups()]

    def state_dict(self) -> dict[str, float | None]:
        """Its progress, for a checkpoint's `metadata`. The rate itself is saved with the optimizer."""
        return {name: value if math.isfinite(value := getattr(self, name)) else None for name in _PROGRESS}

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        """Go on from a `state_dict`."""
        vars(self).update({name: state[name] for name in _PROGRESS if state[name] is not None})
        if state["best"] is None:  # JSON has no infinity
            self.best = self._worst

    @property
    def _worst(self) -> float:
        """The value of `best` before any metric."""
        return math.inf if self.mode == "min" else -math.inf

    def _is_better(self, value: float) -> bool:
        sign = -1 if self.mode == "min" else 1
        if self.threshold_mode == "rel":
            bar = self.best * (1 + sign * self.threshold)
        else:
            bar = self.best + sign * self.threshold
        return bool(sign * value > sign * bar)

    def _groups(self) -> Sequence[Optimizer]:
        groups = self.optimizer.optimizers if isinstance(self.optimizer, MultiOptimizer) else [self.optimizer]
        if any(group._schedule for group in groups):
            raise InvalidValueError("ReduceLROnPlateau needs a constant lr, and this one is a schedule", user_source())
        return groups
