"""Losses, as functions of `(input, target)` and as modules that hold the options.

>>> mse_loss(np.array([1.0, 3.0]), np.zeros(2))
np.float64(5.0)

`reduction` is "mean", "sum" or "none". A loss has the dtype of its input, and a target never broadcasts.
"""

from typing import Any

import numpy as np

from fusetrace._transforms.custom import custom_function
from fusetrace.ir.types import is_float
from fusetrace.nn import _checks as checks
from fusetrace.nn._layers.activations import log_softmax, logsigmoid
from fusetrace.nn._module import Module
from fusetrace.nn._precision import mean_of, narrowed, sum_of, widened

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "NLLLoss",
    "SmoothL1Loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
]

_REDUCTIONS = ("mean", "sum", "none")


def _floats(user: str, input: Any, pattern: checks.Pattern = (...,)) -> Any:
    return checks.of_kind(user, "input", checks.shaped(user, "input", input, pattern), "f", "floats")


def _pair(user: str, input: Any, target: Any) -> tuple[Any, Any]:
    """The input, and a target of its shape in its dtype."""
    x = _floats(user, input)
    return x, checks.shaped(user, "target", target, x.shape).astype(x.dtype, copy=False)


def _weighted(user: str, name: str, values: Any, weight: Any) -> Any:
    """`values` times a weight that broadcasts to them, if there is one."""
    if weight is None:
        return values
    weight = np.asarray(weight, values.dtype)
    sizes = zip(weight.shape[::-1], values.shape[::-1])
    if weight.ndim > values.ndim or any(own != size and own != 1 for own, size in sizes):
        raise checks.refuse(user, f"takes a {name} that broadcasts to {values.shape}, not {weight.shape}")
    return values * weight


def _reduced(user: str, losses: Any, reduction: str) -> Any:
    checks.choice(user, "reduction", reduction, _REDUCTIONS)
    return losses if reduction == "none" else sum_of(losses) if reduction == "sum" else mean_of(losses)


def _class_axis(scores: Any) -> int:
    return 1 if scores.ndim > 1 else 0


def _by_class(values: Any, scores: Any) -> Any:
    """A vector, laid along the class axis of `scores`."""
    return values.reshape(values.shape[0], *[1] * (scores.ndim - 2))


def _class_weights(user: str, weight: Any, scores: Any) -> Any:
    weight = checks.shaped(user, "weight", weight, (scores.shape[_class_axis(scores)],))
    return _by_class(weight.astype(scores.dtype), scores)


def _label_loss(user: str, logs: Any, target: Any, weight: Any, ignored: int, reduction: str, smoothing: float) -> Any:
    """The loss of log-probabilities for integer labels. A mean is weighted, and leaves out ignored labels."""
    axis = _class_axis(logs)
    classes, labels = logs.shape[axis], checks.of_kind(user, "labels", np.asarray(target), "iu", "integers")
    labels = checks.shaped(user, "labels", labels, logs.shape[:axis] + logs.shape[axis + 1 :]).astype(np.int64)
    is_counted = labels != ignored
    checks.positions(user, "labels of classes", np.where(is_counted, labels, 0), classes)
    # A comparison and not a gather, whose gradient would be a serial scatter.
    is_label = np.expand_dims(labels, axis) == _by_class(np.arange(classes), logs)
    shares = is_counted.astype(logs.dtype)
    if weight is not None:
        weights = _class_weights(user, weight, logs)
        logs, shares = logs * weights, shares * np.where(is_label, weights, 0).sum(axis)
    picked = np.where(is_label, logs, 0).sum(axis)
    if smoothing:
        picked = (1 - smoothing) * picked + smoothing * mean_of(logs, axis)
    losses = np.where(is_counted, -picked, 0)
    if reduction != "mean":
        return _reduced(user, losses, reduction)
    with np.errstate(invalid="ignore"):  # the mean of no labels is NaN
        return (widened(losses).sum() / widened(shares).sum()).astype(logs.dtype)


def nll_loss(input: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> Any:
    """`cross_entropy` with integer labels, of an input that is log-probabilities already."""
    logs = _floats("nll_loss", input, (..., "classes"))
    return _label_loss("nll_loss", logs, target, weight, ignore_index, reduction, 0.0)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """The cross-entropy of logits of shape (classes,) or (batch, classes, ...). `weight` has one entry a class.

    `target` is integer labels, without the class axis, or probabilities of the input's shape. A label that
    is neither a class nor `ignore_index` raises `IndexError`.

    >>> cross_entropy(np.zeros((3, 2)), np.array([0, 1, -100])).round(4)
    np.float64(0.6931)
    """
    user = "cross_entropy"
    smoothing = checks.fraction(user, "label_smoothing", label_smoothing)
    logits, target = _floats(user, input, (..., "classes")), np.asarray(target)
    logs = log_softmax(logits, axis := _class_axis(logits))
    if not is_float(target.dtype) or target.ndim < logs.ndim:
        return _label_loss(user, logs, target, weight, ignore_index, reduction, smoothing)
    if ignore_index != -100:
        raise checks.refuse(user, "takes ignore_index only with integer labels, not with probabilities")
    logs, chances = _pair(user, logs, target)
    if smoothing:
        chances = (1 - smoothing) * chances + smoothing / logs.shape[axis]
    if weight is not None:
        chances = chances * _class_weights(user, weight, logs)
    return _reduced(user, -sum_of(chances * logs, axis), reduction)


def _floored_logs(p: Any) -> tuple[Any, Any]:
    """`log(p)` and `log(1 - p)`, no lower than -100, so that a sure and wrong answer has a finite loss."""
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)


@custom_function
def _binary_entropy(p: Any, target: Any) -> Any:
    log_yes, log_no = _floored_logs(p)
    return (target - 1) * log_no - target * log_yes


@_binary_entropy.jvp
def _binary_entropy_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> Any:
    """The floor is flat, and the gradient there must still point away from the wrong answer."""
    (p, target), (log_yes, log_no) = primals, _floored_logs(primals[0])
    return (p - target) / np.maximum(p * (1 - p), 1e-12) * tangents[0] + (log_no - log_yes) * tangents[1]


def binary_cross_entropy(input: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Any:
    """The cross-entropy of probabilities, each of its own yes or no. `weight` broadcasts to the input."""
    user = "binary_cross_entropy"
    p, target = _pair(user, input, target)
    is_valid = ((p >= 0) & (p <= 1) & (target >= 0) & (target <= 1)).all()
    checks.require(user, is_valid, ValueError, f"takes values from 0 to 1. For logits, use {user}_with_logits.")
    losses = _binary_entropy(widened(p), widened(target)).astype(p.dtype)
    return _reduced(user, _weighted(user, "weight", losses, weight), reduction)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    """`binary_cross_entropy` of `sigmoid(input)`, accurate at any size. `pos_weight` scales the loss of a yes."""
    user = "binary_cross_entropy_with_logits"
    x, target = _pair(user, input, target)
    losses = (target - 1) * logsigmoid(-x) - _weighted(user, "pos_weight", target, pos_weight) * logsigmoid(x)
    return _reduced(user, _weighted(user, "weight", losses, weight), reduction)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    """The squared error."""
    x, target = _pair("mse_loss", input, target)
    return _reduced("mse_loss", np.square(x - target), reduction)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    """The absolute error."""
    x, target = _pair("l1_loss", input, target)
    return _reduced("l1_loss", abs(x - target), reduction)


def _rounded_distance(user: str, input: Any, target: Any, width: float) -> Any:
    """The absolute error less `width / 2`, with a parabola in place of the part within `width` of 0."""
    x, target = _pair(user, input, target)
    error = x - target
    if not width:
        return abs(error)
    is_near = abs(error) < width
    return np.where(is_near, np.square(np.where(is_near, error, 0)) * (0.5 / width), abs(error) - 0.5 * width)


def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Any:
    """`error**2 / (2 * beta)` within `beta` of 0, and `|error| - beta / 2` beyond."""
    if beta < 0:
        raise checks.refuse("smooth_l1_loss", f"needs beta from 0 up, not {beta}")
    return _reduced("smooth_l1_loss", _rounded_distance("smooth_l1_loss", input, target, float(beta)), reduction)


def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Any:
    """`error**2 / 2` within `delta` of 0, and `delta * (|error| - delta / 2)` beyond."""
    if delta <= 0:
        raise checks.refuse("huber_loss", f"needs delta above 0, not {delta}")
    losses = float(delta) * _rounded_distance("huber_loss", input, target, float(delta))
    return _reduced("huber_loss", losses, reduction)


def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Any:
    """`target * (log(target) - input)`, for an input of log-probabilities, and with `log_target` a target too.

    The Kullback-Leibler divergence is `reduction="batchmean"`: the sum, over the size of the first axis.
    """
    checks.choice("kl_div", "reduction", reduction, (*_REDUCTIONS, "batchmean"))
    logs, target = _pair("kl_div", input, target)
    chances = np.exp(target) if log_target else target
    target_logs = target if log_target else np.log(np.where(target == 0, 1, target))
    losses = chances * (np.where(chances == 0, 0, target_logs) - np.where(chances == 0, 0, logs))
    if reduction == "batchmean":
        return narrowed(widened(losses).sum() / (logs.shape[0] if logs.ndim else 1), losses)
    return _reduced("kl_div", losses, reduction)


class _Loss(Module):
    """Holds the reduction."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = checks.choice(self, "reduction", reduction, _REDUCTIONS)


class _WeightedLoss(_Loss):
    """Holds a weight too, as a buffer."""

    weight: Any

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class NLLLoss(_WeightedLoss):
    """`nll_loss` as a module."""

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def __call__(self, input: Any, target: Any) -> Any:
        return nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class CrossEntropyLoss(_WeightedLoss):
    """`cross_entropy` as a module."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index
        self.label_smoothing = checks.fraction(self, "label_smoothing", label_smoothing)

    def __call__(self, input: Any, target: Any) -> Any:
        ignored, smoothing = self.ignore_index, self.label_smoothing
        return cross_entropy(
            input, target, self.weight, ignore_index=ignored, reduction=self.reduction, label_smoothing=smoothing
        )


class BCELoss(_WeightedLoss):
    """`binary_cross_entropy` as a module."""

    def __call__(self, input: Any, target: Any) -> Any:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """`binary_cross_entropy_with_logits` as a module."""

    pos_weight: Any

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def __call__(self, input: Any, target: Any) -> Any:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class MSELoss(_Loss):
    """`mse_loss` as a module."""

    def __call__(self, input: Any, target: Any) -> Any:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`l1_loss` as a module."""

    def __call__(self, input: Any, target: Any) -> Any:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    """`smooth_l1_loss` as a module."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = float(beta)

    def __call__(self, input: Any, target: Any) -> Any:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    """`huber_loss` as a module."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = float(delta)

    def __call__(self, input: Any, target: Any) -> Any:
        return huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(Module):
    """`kl_div` as a module."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = checks.choice(self, "reduction", reduction, (*_REDUCTIONS, "batchmean"))
        self.log_target = log_target

    def __call__(self, input: Any, target: Any) -> Any:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
